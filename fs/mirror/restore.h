/* Making a database from a second copy. */
#ifndef STAGEFS_MIRROR_RESTORE_H
#define STAGEFS_MIRROR_RESTORE_H

#include "fs/base/util.h"

/* In a fiber: fills the database, which is open and empty, from the journal in the folder `path`. Checks its sums. */
int restore_records(const char *path, struct reason *why);

#endif
