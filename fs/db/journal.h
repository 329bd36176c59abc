/*
 * The database's journal: what `rescue` reads after a power cut. The kernel writes the database's pages back in any
 * order, and later changes reuse them, so flushing that file promises nothing. The journal holds a copy of all records,
 * and then every change. It is only appended to, so whatever part of it has reached the disk is a true state.
 *
 * A job that never flushes has none. One that has grown to twice its first size is written anew. For fibers.
 */
#ifndef STAGEFS_DB_JOURNAL_H
#define STAGEFS_DB_JOURNAL_H

#include "fs/db/journal_file.h"

/* The tables after it describe a backing directory, and a rescue has no use for them. */
#define JOURNAL_LAST_TABLE DB_STAGING

/* Makes every committed change outlast a power cut. Waits. */
int journal_sync(void);
/* The same, if anything has been promised: that is, if this has been asked for before. */
int journal_sync_if_begun(void);
bool journal_is_begun(void);
/* For a database that is closed and flushed. */
void journal_remove(void);

#endif
