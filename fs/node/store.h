/* A node's store: one private folder with an identity file, the database, and a sparse file for each inode. */
#ifndef STAGEFS_NODE_STORE_H
#define STAGEFS_NODE_STORE_H

#include "fs/base/util.h"
#include "fs/cluster/job.h"
#include "fs/node/identity.h"

/*
 * In a fiber, once job.id, self, nr_nodes, root_layout and capacity_bytes are set. `path` is a folder that the caller
 * has made: an empty one becomes a new store, and a store of this job and node is opened again. The caller may keep
 * files of its own there, under names other than "identity", "meta.db", "epochs" and "data". The other folders of
 * job.disk_paths, whose first is `path`, are opened in the same way.
 */
int store_open(const char *path, struct reason *why);

/* In a fiber. From here on the database refuses changes, and the partner has those that it could be sent. */
void store_freeze(void);
/*
 * In a fiber, last of all: freezes the store, and with `keep`, flushes it to the disk and marks it as cleanly stopped.
 * The caller removes the folder of a store that is not kept.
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

/* Brings all that it holds to the disk. */
int store_sync(void);

#endif
