/* A node's store: one private folder with an identity file, the database, and a sparse file for each inode. */
#ifndef STAGEFS_NODE_STORE_H
#define STAGEFS_NODE_STORE_H

#include "fs/base/util.h"
#include "fs/cluster/job.h"

#define STORE_FORMAT 1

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

/*
 * In a fiber, once job.id, self, nr_nodes, root_layout and capacity_bytes are set. `path` is a folder that the caller
 * has made: an empty one becomes a new store, and a store of this job and node is opened again. The caller may keep
 * files of its own there, under names other than "identity", "meta.db", "epochs" and "data". The other folders of
 * job.disk_paths, whose first is `path`, are opened in the same way.
 */
int store_open(const char *path, struct reason *why);

/*
 * In a fiber, last of all: from here on the database refuses changes. With `keep`, flushes the store to the disk and
 * marks it as cleanly stopped. The caller removes the folder of a store that is not kept.
 */
int store_close(bool keep);

/* For this node's store, when it is removed unopened: removes what it may have outside its folder. Needs no loop. */
void store_forget(void);

struct store_health {
	int err; /* 0, or the -errno with which `disk` is failing */
	uint32_t disk;
	bool names_in_memory, names_unreadable;
	uint64_t flawed_files; /* whose flush has failed, and that have not been emptied or removed since */
};

struct store_health store_health(void);

/* What the node holds, and what more it can take. */
struct store_space {
	uint64_t used_bytes, free_bytes;
	uint64_t used_inodes, free_inodes;
};

struct store_space store_space(void);

#endif
