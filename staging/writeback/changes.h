/*
 * What has changed on the mount and is not yet in the backing directory. Each home notes its entries and inodes in
 * DB_CHANGES, and keeps a note until the keeper says that it is dealt with. The keeper asks through the calls below.
 */
#ifndef STAGEFS_STAGING_WRITEBACK_CHANGES_H
#define STAGEFS_STAGING_WRITEBACK_CHANGES_H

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
	int64_t first_closed_ns, closed_ns; /* with content that has not landed; or 0 */
	uint64_t closed_seq, closed_version;
	int64_t removed_ns;
};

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
/* Of the user attributes of an inode whose home this is. */
uint64_t changes_xattr_sum(uint64_t ino);

/* At a home. */
void changes_init(void);
void changes_recover(void);
void changes_stop(void);
/* The keeper may have missed the last nudge. */
void changes_nudge_again(void);
void changes_note_entry(uint64_t dir, const char *name);
void changes_note_inode(uint64_t ino);
bool changes_has_entry(uint64_t dir, const char *name);

/* For changes_serve.c and changes_collect.c. */
bool change_parse(struct db_bytes value, struct stored_change *record);
bool change_get(uint64_t id, uint64_t hash, struct stored_change *record);
void change_put(const struct stored_change *record);
/* Of an entry that was excluded when it was made. */
void changes_note_uncovered(uint64_t dir, const char *name);
bool lacks_backing(const struct inode *inode);
bool changes_are_in_order(const struct inode *inode);
uint64_t changes_latest_seq(void);
/* If set, hears of each note that is made or renewed. Must not wait. */
extern void (*changes_watcher)(uint64_t id, uint64_t hash);
/* The next note nudges the keeper again. */
void changes_collected(void);

rpc_handler changes_serve_collect, changes_serve_unpin;

/* At the keeper. All wait. */

/* Has the node work off the closes that its kernel has queued. Later notes are above the mark. */
int changes_mark(uint32_t node, struct mark *mark);
/*
 * Passes on all the node's notes, as of one moment. With `pin`, its files that are not backed outlast their removal
 * until the next call, or changes_unpin().
 */
int changes_collect(uint32_t node, bool pin, void (*take)(void *arg, const struct change *change, const char *name),
		    void *arg);
int changes_unpin(uint32_t node);

#define DESCRIBE_MOST 512

/* Of inodes with one home. Their latest names come too, which the caller frees. */
void changes_describe(const uint64_t *inos, size_t count, struct facts *facts, char **names);

/* Drops the notes, unless they were renewed since. */
int changes_forget(uint32_t node, const struct receipt *receipts, size_t count);
/*
 * Has every entry of the directory noted. With `uncovered`, all below it too, as names that may have been excluded so
 * far. Returns how many were not noted yet.
 */
int changes_renote(uint64_t dir, bool uncovered);
/* The same for one name, which need not have an entry. */
int changes_renote_name(uint64_t dir, const char *name);
/* Has a regular file count as not written back. -ENODATA if the stores hold none of its content. */
int changes_rewrite(uint64_t ino);
/* hold_begin() and hold_end(), at the file's home. */
int changes_hold(uint64_t ino);
void changes_release(uint64_t ino);
int changes_tally(uint32_t node, struct tally *tally);

#endif
