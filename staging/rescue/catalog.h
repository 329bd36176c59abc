/* All that the stores of a job say of its files, in memory. */
#ifndef STAGEFS_STAGING_RESCUE_CATALOG_H
#define STAGEFS_STAGING_RESCUE_CATALOG_H

#include <string.h>

#include "fs/meta/sync.h"
#include "staging/rescue/rows.h"
#include "staging/rescue/stores.h"

enum trust {
	TRUST_SOUND,
	TRUST_DOUBTFUL, /* its record is on a damaged page */
	TRUST_NONE,	/* it has no record: only a name, entries or data show that it exists */
};

/* An inode. Keyed by its number. */
struct catalog_inode {
	struct row_key key;
	uint64_t parent, size, rdev;
	int64_t atime_ns, mtime_ns, ctime_ns, mtime_set_ns;
	char *name; /* its latest, in `parent`; or NULL */
	uint32_t mode, nlink, uid, gid;
	uint16_t flags, disk, marks;
	uint8_t trust;
	bool is_saved;		      /* unchanged since it was staged in or out, and not renamed */
	bool was_renamed;	      /* see attr_was_renamed() */
	bool has_its_name;	      /* for certain */
	bool is_named;		      /* by an entry */
	uint32_t nr_dentries;	      /* in the tree, and not yet dealt with */
	struct file_outcome *outcome; /* while some of those have been begun */
};

/* An entry. Keyed by the directory and the name's hash. */
struct catalog_entry {
	struct row_key key;
	uint64_t ino; /* 0 once it is removed */
	char *name;
	uint32_t type;
	bool doubtful;
	uint16_t node; /* in whose store it was found */
};

/* Keyed by the directory and the node. */
struct catalog_shard {
	struct row_key key;
	int64_t changed_ns;
	bool is_final;
};

/* Directories whose entries a store may have lost. Keyed by its node and the first of them. */
struct entry_gap {
	struct row_key key;
	uint64_t last;
};

/* Keyed by the inode and the first chunk. */
struct catalog_extent {
	struct row_key key;
	uint64_t end;
	uint32_t volume;
};

/* Keyed by the inode and the volume: an object as its home has recorded it, or as it was found. */
struct object_length {
	struct row_key key;
	uint64_t length;
	int64_t written_ns;
	bool is_open; /* see struct store_sink */
};

/* Keyed by the inode and a serial number. */
struct attribute {
	struct row_key key;
	char *name; /* the value follows it, and then a zero byte */
	size_t value_len;
};

/* Keyed by the volume. */
struct catalog_volume {
	struct row_key key;
	const json_t *about; /* see stores_open() */
	size_t host, index;  /* who reads it, and which of that host's it is */
	uint32_t nr_disks;   /* of its node */
	bool objects_unknown;
};

struct catalog {
	struct superblock superblock; /* of one of its stores */
	bool is_unclean;	      /* some store may have lost what was not flushed */
	struct rows stores;
	struct rows inodes, entries, extents, owners, objects, attributes;
	struct rows write_errors; /* keyed as objects: those whose disk has lost writes */
	struct rows orphans, intents, decisions;
	struct rows shards, split_dirs, entry_gaps;
	struct rows gaps[TABLE_OTHER]; /* keyed by the last inode and the first */
};

/* The argument of catalog_sink(). */
struct intake {
	struct catalog *catalog;
	uint32_t volume;
};

void catalog_init(struct catalog *catalog);
struct store_sink catalog_sink(struct intake *intake);
/* Once all stores are read: takes the others as lost, and sorts the rows. */
void catalog_close(struct catalog *catalog);
/* Once no leftovers are among the entries: ends half-done changes of names as a resume would. */
void catalog_settle(struct catalog *catalog);
void catalog_free(struct catalog *catalog);

int store_superblock(const struct catalog_volume *store, struct superblock *superblock);
/* Whether records of that inode may be missing from the table, or wrong. For entries, see shards.h. */
bool catalog_has_gap(const struct catalog *catalog, enum store_table table, uint64_t ino);

/* Finds what an fsync has promised of the inode. */
bool catalog_mark(const struct catalog *catalog, uint64_t ino, struct sync_mark *mark);

static inline struct catalog_inode *catalog_inode(const struct catalog *catalog, uint64_t ino)
{
	return rows_find(&catalog->inodes, ino, 0);
}

static inline struct catalog_volume *catalog_store(const struct catalog *catalog, uint32_t volume)
{
	return rows_find(&catalog->stores, volume, 0);
}

static inline const char *attribute_value(const struct attribute *attribute)
{
	return attribute->name + strlen(attribute->name) + 1;
}

#endif
