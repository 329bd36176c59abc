/*
 * Changes of the backing directory, each of which the shadow tree follows. They are queued, written to the database,
 * done in order by the worker, and flushed. After a crash the directory itself tells which were done.
 *
 * Only the keeper's fiber makes changes; any may look and wait.
 */
#ifndef STAGEFS_STAGING_WRITEBACK_ACTS_H
#define STAGEFS_STAGING_WRITEBACK_ACTS_H

#include "staging/writeback/shadow.h"

/* Stored. */
struct act {
	uint32_t kind, flags; /* of its deed */
	uint32_t mark, unused;
	struct shadow from, to; /* `to` names the inode and edition that it is about; ROOT_INO has the name "." */
	uint64_t version;	/* DEED_MAKE */
	int64_t atime_ns;
	struct given given; /* DEED_MAKE and DEED_ATTRS; else only the uid, on whose behalf it is done */
};

struct errand {
	struct act act;
	char *data; /* a link's text, or else attributes; it is freed with the errand */
	uint32_t data_len, xattrs_len;
	bool exact_mode; /* and not mode_for_now() */
	/* Optional. After an earlier one has failed: whether to leave this one, with -EAGAIN. */
	bool (*is_held)(const struct errand *errand);
	/* Optional. It must not queue. */
	void (*done)(const struct errand *errand, int err);
	void *arg;
};

/* The caller has planned it after acts_clear_way(). */
void acts_queue(const struct errand *errand);
/* Does what is queued if it bears on the inode, or on the name, which may be NULL. */
void acts_clear_way(uint64_t ino, uint64_t dir, const char *name);
void acts_finish(void);
/* After all that is queued. */
int acts_do(const struct errand *errand);
/* Before any request is served: if acts were cut short, no path can be trusted yet. */
int acts_init(void);
/* Settles what was cut short, and repeats flushes that failed. No act succeeds until this has. */
int acts_recover(void);
/* How many acts it has found to be done. */
uint64_t acts_nr_recovered(void);

/* Why the outcome of some acts is unknown; or 0. */
int acts_doubt(void);
/* The first name of those under way, for the caller to free; or NULL. */
char *acts_busy_path(void);
/* Rises when a directory begins to move, and when it has. */
uint64_t acts_move_clock(void);
/* Whether acts under way bear on the inode's names, stamp or path. With 0, on any path. */
bool acts_touch(uint64_t ino);
/* Waits until those under way have ended. Fails if their outcome cannot be found out. */
int acts_wait(void);

struct look {
	const char *path;
	uint64_t dir; /* that it is to lie in; or 0 */
	int err;
	struct stamp stamp;
	char *data; /* with DEED_ALL_ABOUT, for the caller to free */
	uint32_t data_len, xattrs_len;
	uint32_t granted; /* as in struct deed */
};

/* Waits. */
void acts_look(struct look *looks, size_t count, uint32_t flags);

#endif
