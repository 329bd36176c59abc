/* Reads a database's journal (fs/db/journal.h), as far as it has reached the disk. Any bytes at all may be given. */
#ifndef STAGEFS_FSCK_REPLAY_H
#define STAGEFS_FSCK_REPLAY_H

#include "fs/db/db.h"

/*
 * Visits the records as they were after the last whole batch, table by table and in the order of their keys. Returns
 * false, having visited none, if the journal does not hold all of them.
 */
bool journal_replay(int fd, void (*visit)(void *arg, enum db_table table, struct db_bytes key, struct db_bytes value),
		    void *arg);

#endif
