/*
 * The changelog: what has changed on the mount and is not yet in the backing directory. Each home keeps a note (struct
 * change) in DB_CHANGES for each of its dirty entries and inodes, until the flusher acknowledges it.
 *
 * An entry is noted at the node that changes it, which in a split directory is its shard. Notes never move, since a
 * pass could miss one on its way. So the home may still have a note of an entry that now lies elsewhere.
 */
#ifndef STAGEFS_STAGING_WRITEBACK_CHANGELOG_H
#define STAGEFS_STAGING_WRITEBACK_CHANGELOG_H

#include "fs/meta/backing.h"
#include "staging/writeback/protocol.h"

/* Stored under `id` and `hash`, with an entry's name after it. Times are realtime_ns at its node. */
struct change {
	uint64_t id, hash; /* a directory and entry_hash(); or an inode and 0 */
	uint64_t seq;	   /* rises with each note at the node */
	int64_t first_ns, last_ns;
	union {
		uint64_t ino; /* of an entry, as it is when it is collected */
		struct {
			uint32_t closes;   /* of an inode: how often it has been changed and closed */
			uint32_t torn_seq; /* the low half of `seq` when a change last ended otherwise; or 0 */
		};
	};
	uint32_t name_len;
	/* An inode has had another name since the first note; an entry's directory may have, and it is as it was. */
	uint32_t moved;
	/* Of an inode: */
	uint64_t place;			    /* the name that it had then */
	int64_t first_closed_ns, closed_ns; /* with content that has not been committed; or 0 */
	uint64_t closed_seq, closed_version;
	int64_t removed_ns;
};

/* In place of an entry's inode: the entry has gone to another node's shard. */
#define IN_SHARD UINT64_MAX

struct stored_change {
	struct change change;
	char name[NAME_BYTES + 1];
};

/* Makes room for one more in an array that has `count` items, and has only ever grown this way. */
static inline void *array_grow(void *items, size_t count, size_t size)
{
	return count & (count - 1) ? items : xrealloc(items, (2 * count + 1) * size);
}

/* `result`, or -EIO if a read of the database has failed since db_misreads() gave `misreads`. */
static inline int unless_misread(uint64_t misreads, int result)
{
	return db_misreads() == misreads ? result : -EIO;
}

/* Stands for one name in one directory. */
uint64_t place_of(uint64_t dir, const char *name);
/* Both of an inode whose home this is. The sum is of its user attributes, and of the ACLs that the job has set. */
bool changelog_has_chosen_acls(uint64_t ino);
uint64_t changelog_xattr_sum(uint64_t ino);

/* At a home. */
void changelog_init(void);
void changelog_recover(void);
void changelog_stop(void);
/* The flusher may have missed the last wake-up. */
void changelog_wake_again(void);
void changelog_note_entry(uint64_t dir, const char *name);
void changelog_note_inode(uint64_t ino);
bool changelog_has_entry(uint64_t dir, const char *name);

/* For changelog_server.c and changelog_snapshot.c. */
bool change_parse(struct db_bytes value, struct stored_change *record);
bool change_get(uint64_t id, uint64_t hash, struct stored_change *record);
void change_put(const struct stored_change *record);
/* Of an entry that was excluded when it was made. */
void changelog_note_uncovered(uint64_t dir, const char *name);
bool lacks_backing(const struct inode *inode);
bool changelog_are_in_order(const struct inode *inode);
uint64_t changelog_latest_seq(void);
/* If set, hears of each note that is made or renewed. Must not wait. */
extern void (*changelog_watcher)(uint64_t id, uint64_t hash);
/* The next note wake-ups the flusher again. */
void changelog_collected(void);

rpc_handler changelog_serve_collect, changelog_serve_unpin;
/* Returns whether there is nothing to collect, and then counts as collecting. */
rpc_handler changelog_serve_is_clean;

/* At the flusher. All wait. */

/* Has the node work off the closes that its kernel has queued. Later notes are above the mark. */
int changelog_mark(uint32_t node, struct changelog_mark *mark);
/*
 * Passes on all the node's notes, as of one moment. With `pin`, its files that are not backed outlast their removal
 * until the next call, or changelog_unpin().
 */
int changelog_collect(uint32_t node, bool pin, void (*take)(void *arg, const struct change *change, const char *name),
		      void *arg);
int changelog_unpin(uint32_t node);

#define DESCRIBE_MOST 512

/* Of inodes with one home. Their latest names come too, which the caller frees. */
void changelog_describe(const uint64_t *inos, size_t count, struct inode_state *state, char **names);

/* Drops the notes, unless they were renewed since. */
int changelog_forget(uint32_t node, const struct change_ack *acks, size_t count);
/*
 * Has every entry of the directory noted. With `uncovered`, all below it too, as names that may have been excluded so
 * far. Returns how many were not noted yet.
 */
int changelog_renote(uint64_t dir, bool uncovered);
/* The same for one name, which need not have an entry. */
int changelog_renote_name(uint64_t dir, const char *name);
/* Has a regular file count as not written back. -ENODATA if the stores hold none of its content. */
int changelog_rewrite(uint64_t ino);
/* Whether the directory's entry has a note, or with NULL the inode: 1, 0 or -errno. */
int changelog_is_noted(uint64_t id, const char *name);
/* The same at the entry's shard alone, which also tells its inode, or 0. */
int changelog_ask_shard(uint64_t dir, const char *name, uint64_t *ino);
/* hold_begin() and hold_end(), at the file's home. */
int changelog_hold(uint64_t ino);
void changelog_release(uint64_t ino);
/* Of all nodes. */
struct dirty_count changelog_count_dirty(void);

#endif
