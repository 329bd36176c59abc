/* Reads a database's journal (fs/db/journal.h), as far as it has reached the disk. Any bytes at all may be given. */
#ifndef STAGEFS_FSCK_REPLAY_H
#define STAGEFS_FSCK_REPLAY_H

#include "fs/db/db.h"

typedef void replay_visitor(void *arg, enum db_table table, struct db_bytes key, struct db_bytes value);

/*
 * Visits the records as they were after the last whole batch, table by table and in the order of their keys. Returns
 * false, having visited none, if the journal does not hold all of them.
 */
bool journal_replay(int fd, replay_visitor *visit, void *arg);
/* The same for the second copy in that folder, whose journal has all tables, and must not have lost its end. */
bool journal_replay_second(int dir_fd, replay_visitor *visit, void *arg);

#endif
