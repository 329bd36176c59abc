/* What survives of lost nodes' directories and shards, as the leader has gathered it from the others. */
#ifndef STAGEFS_STAGING_TRANSFER_DISCONNECTED_H
#define STAGEFS_STAGING_TRANSFER_DISCONNECTED_H

#include "fs/base/table.h"
#include "staging/copy/mover.h"

/* Paths start with this if the way to them from the root is not known. The next name is "#" and an inode number. */
#define SOMEWHERE "/..."

/* A living inode that has lost a name, or where a directory is. */
struct disconnected_inode {
	struct table_link by_ino;
	struct disconnected_inode *next;
	uint64_t ino, parent;
	uint32_t mode;
	char name[];
};

/* By parent and name, once all are there. */
struct inode_list {
	struct disconnected_inode **inodes;
	size_t count;
};

struct disconnected {
	struct mover *mover;
	struct inode_list exact, strays; /* see `is_exact` in struct inode_link */
	struct table dirs;		 /* directories, by inode */
	struct disconnected_inode *all;
};

/* What a path leads to. */
struct trace {
	enum {
		TRACE_NOTHING,	    /* certainly no such file */
		TRACE_LIVING,	    /* `ino`, whose home answers */
		TRACE_DISCONNECTED, /* files of that name in a lost directory, among the strays from `first` */
		TRACE_LOST,	    /* an inode of a lost node */
		TRACE_UNKNOWN,	    /* a name on the way is lost */
	} kind;
	uint64_t ino, parent;
	uint32_t mode;
	size_t first, end;
};

/* Scans the living nodes. */
int disconnected_gather(struct disconnected *disconnected);
/* Takes in the payload of OP_DISCONNECTED. */
int disconnected_add(struct disconnected *disconnected, const struct rpc *call);
void disconnected_clear(struct disconnected *disconnected);

/* The index of the first that is not before that name. */
size_t inode_list_seek(const struct inode_list *list, uint64_t parent, const char *name);

/* The path that `dir` had. The caller frees it. */
char *disconnected_path(struct disconnected *disconnected, uint64_t dir);
struct trace disconnected_trace(const struct disconnected *disconnected, const char *path);

#endif
