/* Staging's keys in the database. docs/internals/store-format.md describes them; all are part of the store's format. */
#ifndef STAGEFS_STAGING_COPY_KEYS_H
#define STAGEFS_STAGING_COPY_KEYS_H

#include <endian.h>
#include <string.h>

#include "fs/db/db.h"

/* Stored. What the key's three numbers are. */
enum key_kind {
	/* The sync state, on any node: hashes of an external file's directory and name */
	KEY_COPIES = 1, /* and the hash of its path in the mount */
	KEY_TEMP = 2,
	KEY_PIECE = 3, /* and the offset */
	/* On the leader: the transfer's ID */
	KEY_LAST_ID = 4, /* under ID 0 */
	KEY_TRANSFER = 5,
	KEY_UNWAITED = 6,
	KEY_PAIR = 7,	    /* and a serial number */
	KEY_FAILED_OUT = 8, /* and a serial number */
	KEY_LINK = 9,	    /* and the file's link key */
	KEY_SPEC = 10,	    /* while it is one to resume */
	KEY_TURNS = 11,	    /* under ID 0 */
	/* On the leader, whatever the transfer */
	KEY_RULES = 12,	   /* the digest of patterns */
	KEY_LEFT_OUT = 13, /* the hash of a source, that digest, and whether patterns saw the source's name */
	/* Sync state too */
	KEY_BACKUP = 14, /* and the inode of a file on the mount whose copy has become NAME.prev */
	/* On node 0: the hash of a target's path */
	KEY_EARLY = 15,
	KEY_ORIGINAL = 16,
};

/* Big-endian, so that keys sort. */
struct key {
	uint64_t kind, first, second, third;
};

static inline struct key key_of(enum key_kind kind, uint64_t first, uint64_t second, uint64_t third)
{
	return (struct key){ htobe64(kind), htobe64(first), htobe64(second), htobe64(third) };
}

/* A change of its own. It may use the database's reserve, since files must get out of a full store too. */
static inline int key_put(const struct key *key, struct db_bytes value)
{
	const int err = db_begin(DB_FREES);

	if (err)
		return err;
	db_put(DB_STAGING, DB_BYTES(*key), value);
	return db_commit();
}

/*
 * Finds the first record from `key` on whose key begins with the same `shared` bytes, and leaves its key there. Returns
 * what db_seek() does.
 */
static inline int key_seek(struct key *key, size_t shared, struct db_bytes *value)
{
	struct db_bytes found;
	const int err = db_seek(DB_STAGING, DB_BYTES(*key), &found, value);

	if (err || found.len != sizeof(*key) || memcmp(found.data, key, shared) != 0)
		return err ? err : -ENOENT;
	memcpy(key, found.data, sizeof(*key));
	return 0;
}

#endif
