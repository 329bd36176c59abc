/*
 * The database's journal: what `rescue` reads after a power cut. The kernel writes the database's pages back in any
 * order, and later changes reuse them, so flushing that file promises nothing. The journal holds a copy of all records,
 * and then every change. It is only appended to, so whatever part of it has reached the disk is a true state.
 *
 * A job that never flushes has none. One that has grown to twice its first size is written anew. For fibers.
 */
#ifndef STAGEFS_DB_JOURNAL_H
#define STAGEFS_DB_JOURNAL_H

#include <sodium.h>

#include "fs/db/db.h"

#define JOURNAL_FILE "journal"
/* The tables after it describe a backing directory, and a rescue has no use for them. */
#define JOURNAL_LAST_TABLE DB_STAGING

/* Stored, with `bytes` of entries after it. A batch counts whole or not at all. */
struct journal_batch {
	uint64_t sum; /* see journal_sum() */
	uint64_t bytes;
};

enum journal_verb {
	JOURNAL_PUT,
	JOURNAL_DELETE,
	JOURNAL_COPIED, /* every record has been put by now */
};

/* Stored, with the key and the value after it. */
struct journal_entry {
	uint8_t verb, table;
	uint16_t key_len;
	uint32_t value_len;
};

/* `last_sum` is that of the batch before, or 0. */
static inline uint64_t journal_sum(uint64_t last_sum, const void *entries, size_t bytes)
{
	const uint64_t key[2] = { last_sum, bytes };
	uint64_t sum;

	crypto_shorthash_siphash24((uint8_t *)&sum, entries, bytes, (const uint8_t *)key);
	return sum;
}

/* Makes every committed change outlast a power cut. Waits. */
int journal_sync(void);
/* The same, if anything has been promised: that is, if this has been asked for before. */
int journal_sync_if_begun(void);
/* For a database that is closed and flushed. */
void journal_remove(void);

#endif
