/* What survives of the directories that were lost with their nodes, as the leader has gathered it from the others. */
#ifndef STAGEFS_STAGING_TRANSFER_REMAINS_H
#define STAGEFS_STAGING_TRANSFER_REMAINS_H

#include "fs/base/table.h"
#include "staging/copy/share.h"

/* Paths start with this if the way to them from the root is not known. The next name is "#" and an inode number. */
#define SOMEWHERE "/..."

/* A living inode that has lost a name, or where a directory is. */
struct orphan {
	struct table_link by_ino;
	struct orphan *next;
	uint64_t ino, parent;
	uint32_t mode;
	char name[];
};

struct remains {
	struct share *share;
	struct orphan **orphans; /* by parent and name, once all are there */
	size_t count;
	struct table places; /* directories, by inode */
	struct orphan *all;
};

/* What a path leads to. */
struct trace {
	enum {
		TRACE_NOTHING, /* certainly no such file */
		TRACE_LIVING,  /* `ino`, whose home answers */
		TRACE_ORPHANS, /* files of that name in a lost directory, from index `first` */
		TRACE_LOST,    /* an inode of a lost node */
		TRACE_UNKNOWN, /* a name on the way is lost */
	} kind;
	uint64_t ino, parent;
	uint32_t mode;
	size_t first, end;
};

/* Takes a census of the living nodes. */
int remains_gather(struct remains *remains);
/* The body of a MSG_REMAINS. */
int remains_add(struct remains *remains, const struct message *message);
void remains_clear(struct remains *remains);

/* Where the orphans of `dir` were. The caller frees it. */
char *remains_path(struct remains *remains, uint64_t dir);
struct trace remains_trace(const struct remains *remains, const char *path);

#endif
