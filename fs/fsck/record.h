/* The records of a store's database, taken apart and checked. Any bytes at all may be given. */
#ifndef STAGEFS_FSCK_RECORD_H
#define STAGEFS_FSCK_RECORD_H

#include "fs/db/db.h"
#include "fs/proto/names.h"
#include "fs/proto/superblock.h"

/* The tables that every store has. */
enum store_table {
	TABLE_SETTINGS,
	TABLE_INODES,
	TABLE_ENTRIES,
	TABLE_XATTRS,
	TABLE_EXTENTS,
	TABLE_OWNERS,
	TABLE_ORPHANS,
	TABLE_INTENTS,
	TABLE_DECISIONS,
	TABLE_OBJECTS,
	TABLE_STAGING,
	TABLE_OTHER,
};

struct record {
	enum store_table table;
	uint64_t first, second; /* the key's numbers */
	struct db_bytes key, value;
	bool doubtful;		   /* it is well formed, but lies on a damaged page */
	char name[NAME_BYTES + 1]; /* of an entry or an attribute; or an inode's latest, which may be empty */
	union {
		struct inode inode; /* without its name */
		struct entry entry;
		struct extent extent;
		struct owner owner;
		struct {
			struct txn_req req;
			struct step steps[MAX_STEPS];
			size_t nr_steps;
		} intent;
		bool committed;
		struct {
			uint64_t flawed_ino; /* of an object that has lost writes; else 0 */
			uint32_t disk;
			uint64_t split_dir; /* of a shard; else 0 */
			struct shard shard;
		} setting;
	};
};

const char *table_name(enum store_table table);
enum store_table table_named(struct db_bytes name);

/* Returns whether the store of `superblock` could hold that record. `record` borrows the bytes. */
bool record_parse(const struct superblock *superblock, enum store_table table, struct db_bytes key,
		  struct db_bytes value, struct record *record);
/* The second number of an entry's key. */
uint64_t record_name_hash(const uint8_t *job_id, const char *name);

#endif
