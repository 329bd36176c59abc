/* A look at the sources of a stage-out, from its leader. It touches nothing outside the mount. */
#ifndef STAGEFS_STAGING_TRANSFER_SCAN_H
#define STAGEFS_STAGING_TRANSFER_SCAN_H

#include "staging/transfer/transfer.h"

/* All times are realtime_ns(). */

struct scan_dir {
	struct scan_dir *parent; /* NULL for one that only holds a pair's source */
	char *path[2];
	size_t index;	 /* in the scan; one above it has a lower one */
	size_t nr_files; /* that were visited */
	uint32_t top_len;
	bool is_top; /* patterns do not judge it, or for one without a parent, what it holds */
	struct attr attr;
	int64_t moved_ns; /* when it, or one above it, was last renamed */
};

struct scan {
	/* Called for each file and link that the patterns admit. The name is borrowed. Must not wait. */
	void (*visit)(void *arg, struct scan_dir *dir, const char *const name[2], const struct attr *attr);
	void *arg;
	const struct transfer *transfer;
	struct scan_dir **dirs;
	size_t nr_dirs;
};

/* A source that does not exist is passed over. After an error, part of the sources has not been seen. */
int scan_run(struct scan *scan);
void scan_clear(struct scan *scan);

/* The mount sets the access time when it makes a file, and then only on request. */
static inline int64_t born_ns(const struct attr *attr)
{
	return attr->marks & MARK_ATIME_SET ? attr->ctime_ns : attr->atime_ns;
}

/* Its content may be only a part of what is meant. */
static inline bool is_unfinished(const struct attr *attr)
{
	return attr->torn || (attr->writers && !attr->resting);
}

/* The same for paths that differ only in their numbers, as those of ranks and of steps do. */
uint64_t path_shape(const char *dir, const char *name);
/* Whether write-back looks after a target, or a part of it. */
bool target_is_backed(const char *target);

#endif
