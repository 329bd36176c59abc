/*
 * A store's seal: the database's heads, and a checksum of each of its pages, as of a clean stop. It shows damage that
 * leaves the database well formed. A store is whole without one.
 */
#ifndef STAGEFS_FSCK_SEAL_H
#define STAGEFS_FSCK_SEAL_H

#include "fs/fsck/btree.h"

#define SEAL_FILE "seal"

/* `db` has been walked with `fills_sums`. Leaves no seal if it fails. */
int seal_write(int dir_fd, const struct btree_file *db);

/*
 * If there is a seal, and the database has not been used since: has `db` use its head and sums, and returns true.
 * `heads_match` says whether the database's own heads are as they were.
 */
bool seal_apply(int dir_fd, struct btree_file *db, bool *heads_match);

#endif
