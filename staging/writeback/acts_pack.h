/* Acts, and their form as requests to the worker. */
#ifndef STAGEFS_STAGING_WRITEBACK_ACTS_PACK_H
#define STAGEFS_STAGING_WRITEBACK_ACTS_PACK_H

#include "staging/writeback/outside.h"
#include "staging/writeback/shadow.h"

#define ROW_MOST 64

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

/* The caller frees it. */
char *acts_path_at(const struct shadow *where);
/* Both append to the `*used` bytes of a lane's buffer, and give 0 or false if there is no room. */
uint32_t acts_put_path(char *buffer, size_t *used, const struct shadow *where);
bool acts_pack(char *buffer, size_t *used, const struct errand *errand, struct deed *deed);
int acts_run_deeds(struct worker_channel *channel, size_t count, size_t len, struct request *request);

#endif
