/* What import.c and import_list.c do for each other, and for the files behind watch.h. */
#ifndef STAGEFS_STAGING_WRITEBACK_IMPORT_INTERNAL_H
#define STAGEFS_STAGING_WRITEBACK_IMPORT_INTERNAL_H

#include "fs/base/util.h"

#define GROUP_MOST 32

bool import_is_unlisted(uint64_t dir);
/* Gives the directory's path, or NULL if it is not there, and oplog_move_clock(), once no directory is on the move. */
int import_settled_path(uint64_t dir, char **path, uint64_t *clock);
int import_group(uint64_t dir, const char *const *names, size_t count);

struct inode;
struct stat_query;
/* Within a change: fills in an inode that has its number, and stores all but its own record. */
void import_shape(struct inode *inode, const struct stat_query *query, uint32_t revision_flags);
/* Reads all the directory's names in the backing directory, and imports none. `take` may wait. */
int import_each_name(uint64_t dir, void (*take)(void *arg, const char *name), void *arg);

#endif
