/* The form of a journal, and the writing of one: the node's own (journal.h), or the one that it keeps for its ward. */
#ifndef STAGEFS_DB_JOURNAL_FILE_H
#define STAGEFS_DB_JOURNAL_FILE_H

#include <sodium.h>

#include "fs/db/db.h"

#define JOURNAL_FILE "journal"
#define JOURNAL_NEXT_FILE "journal.new"
/* Beside the journal of a second copy: 64 bits, which say how long that is at least. */
#define JOURNAL_END_FILE "journal.end"
#define JOURNAL_MAX_KEY_BYTES 511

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

/* The length beyond which a journal that began with `bytes` is written anew. */
static inline uint64_t journal_most_bytes(uint64_t bytes)
{
	return bytes + MAX(bytes, 2 * MIB);
}

/* The entries of a batch. Zeroed, it is empty. */
struct journal_buffer {
	char *data;
	size_t len, room;
};

void journal_add_bytes(struct journal_buffer *buffer, const void *data, size_t len);
/* `value` is NULL for a delete. */
void journal_add_change(struct journal_buffer *buffer, enum db_table table, struct db_bytes key,
			const struct db_bytes *value);

/*
 * A copy of all records up to `last_table`, in pieces. A record that changes meanwhile is appended again, so the copy
 * need not be of one moment.
 */
struct journal_copy {
	enum db_table last_table, table;
	char key[JOURNAL_MAX_KEY_BYTES];
	size_t key_len;
};

/* Adds the next piece, and after the last JOURNAL_COPIED. Returns 1 if more is to come, 0, or -EIO. Does not wait. */
int journal_add_records(struct journal_buffer *buffer, struct journal_copy *copy);

struct journal_file {
	int fd;
	int err; /* a batch is missing, so no more can follow */
	uint64_t bytes, flushed_bytes, last_sum;
};

#define NO_JOURNAL_FILE                  \
	{                                \
		.fd = -1, .err = -ENOENT \
	}

/* Under the node lock, like a commit: both only go to the page cache. Returns `file->err`. */
int journal_file_append(struct journal_file *file, const void *entries, size_t len);

/* These wait. */

/* Begins JOURNAL_NEXT_FILE anew. */
int journal_file_create(struct journal_file *file, int dir_fd);
int journal_file_flush(struct journal_file *file);
void journal_file_close(struct journal_file *file);
/* Returns a descriptor, or -errno. */
int journal_open(int dir_fd, const char *name, int flags);

#endif
