/*
 * Finds, on every living node, the inodes that had a name in a directory or a shard of a lost node.
 *
 * The leader sends OP_SCAN_ENTRIES to all nodes. Each tells the homes of its entries' inodes, in OP_COUNT_ENTRIES, one
 * inode number for each entry. Then the leader sends OP_SCAN_INODES. What either scan finds goes to the leader in
 * OP_DISCONNECTED.
 */
#ifndef STAGEFS_STAGING_COPY_INODE_SCAN_H
#define STAGEFS_STAGING_COPY_INODE_SCAN_H

#include "staging/copy/mover.h"

/* An inode and where it was: a living one that has lost a name, or a lost directory whose entry lives. */
struct inode_link {
	uint64_t ino, parent;
	uint32_t mode;
	uint32_t is_exact; /* it certainly has this name, and of the living directory only that shard is lost */
	char name[NAME_BYTES + 1];
};

void inode_scan_init(void);

#endif
