/* Finds, on every living node, what has lost its name with a directory of a lost node. */
#ifndef STAGEFS_STAGING_COPY_INODE_SCAN_H
#define STAGEFS_STAGING_COPY_INODE_SCAN_H

#include "staging/copy/mover.h"

/* MSG_CENSUS's first argument. The leader has all nodes count, and then all find. */
enum census_verb {
	CENSUS_COUNT,
	CENSUS_FIND,  /* answered through MSG_REMAINS */
	CENSUS_NAMED, /* to a home: one inode number for each entry that leads there */
	CENSUS_PLACE, /* args: an inode -> its struct inode_link */
};

/* An inode and where it was: a living one that has lost a name, or a lost directory whose entry lives. */
struct inode_link {
	uint64_t ino, parent;
	uint32_t mode, unused;
	char name[NAME_BYTES + 1];
};

void inode_scan_init(void);

#endif
