/* The records of the operation log, and their form as requests to the worker. */
#ifndef STAGEFS_STAGING_WRITEBACK_OPLOG_PACK_H
#define STAGEFS_STAGING_WRITEBACK_OPLOG_PACK_H

#include "staging/writeback/backing_index.h"
#include "staging/writeback/backing_io.h"

#define OPLOG_MAX_OPS 64

/* Stored. */
struct oplog_record {
	uint32_t kind, flags; /* as in struct nsop */
	uint32_t mark, unused;
	struct backing_dentry from,
		to;	  /* `to` names the inode and revision that it is about; ROOT_INO has the name "." */
	uint64_t version; /* NSOP_CREATE; or for a log that gets its name, the number for what it replaces */
	int64_t atime_ns;
	struct applied_attrs applied; /* NSOP_CREATE and NSOP_SETATTR; else only the uid, on whose behalf it is done */
};

struct queued_op {
	struct oplog_record record;
	char *data; /* a link's text, or else attributes; it is freed with the errand */
	uint32_t data_len, xattrs_len;
	bool exact_mode; /* and not mode_for_now() */
	/* Optional. After an earlier one has failed: whether to leave this one, with -EAGAIN. */
	bool (*is_held)(const struct queued_op *queued);
	/* Optional. It must not queue. */
	void (*done)(const struct queued_op *queued, int err);
	void *arg;
};

struct stat_query {
	const char *path;
	uint64_t dir; /* that it is to lie in; or 0 */
	int err;
	struct stamp stamp;
	char *data; /* with NSOP_FULL_STAT, for the caller to free */
	uint32_t data_len, xattrs_len;
	uint32_t probed;  /* NSOP_WRITABLE and NSOP_FIXED */
	uint32_t granted; /* as in struct nsop */
};

/* Waits. */
void backing_stat(struct stat_query *queries, size_t count, uint32_t flags);

/* The caller frees it. */
char *oplog_path_at(const struct backing_dentry *where);
/* Both append to the `*used` bytes of a channel's buffer, and give 0 or false if there is no room. */
uint32_t oplog_put_path(char *buffer, size_t *used, const struct backing_dentry *where);
bool oplog_pack(char *buffer, size_t *used, const struct queued_op *queued, struct nsop *op);
int oplog_send(struct worker_channel *channel, size_t count, size_t len, struct request *request);

#endif
