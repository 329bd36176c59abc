/* What import.c does for import_list.c. */
#ifndef STAGEFS_STAGING_WRITEBACK_IMPORT_INTERNAL_H
#define STAGEFS_STAGING_WRITEBACK_IMPORT_INTERNAL_H

#include "fs/base/util.h"

#define GROUP_MOST 32

bool import_is_unlisted(uint64_t dir);
/* Gives the directory's path, or NULL if it is not there, and oplog_move_clock(), once no directory is on the move. */
int import_settled_path(uint64_t dir, char **path, uint64_t *clock);
int import_group(uint64_t dir, const char *const *names, size_t count);

#endif
