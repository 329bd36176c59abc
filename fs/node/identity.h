/* A store's identity file: a few lines of text that say whose store it is, and whether it was stopped cleanly. */
#ifndef STAGEFS_NODE_IDENTITY_H
#define STAGEFS_NODE_IDENTITY_H

#include "fs/base/util.h"
#include "fs/cluster/job.h"

struct store_identity {
	uint8_t job_id[JOB_ID_BYTES];
	uint32_t node, nr_nodes;
	uint32_t disk, nr_disks; /* which of the node's folders this is */
	bool in_use;		 /* a daemon has it open now */
};

/*
 * Reads what a store says of itself, changing nothing; needs no loop. Returns -ENOENT if `path` holds no store, and
 * another error for one that cannot be resumed: of a newer format, damaged, or left unclean by an earlier boot.
 */
int store_identify(const char *path, struct store_identity *identity, struct reason *why);

/* Opens and locks the file in the folder `dir_fd`, and marks the store as running. `is_new` says if it was made. */
int identity_take(uint32_t disk, int dir_fd, const char *path, bool *is_new, struct reason *why);
/* Once everything else in the store is on the disk. */
int identity_mark_stopped(void);

#endif
