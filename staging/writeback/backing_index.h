/*
 * The backing index: what the backing directory holds, as far as the flusher knows, in its table DB_BACKING. Nothing
 * here waits, and what writes is called within a change of the database.
 *
 * To a lookup that returns a bool, a record that cannot be read looks missing. So nobody acts on lookups without
 * first making sure that no read has failed: the flusher with index_check(), and others with unless_misread().
 */
#ifndef STAGEFS_STAGING_WRITEBACK_BACKING_INDEX_H
#define STAGEFS_STAGING_WRITEBACK_BACKING_INDEX_H

#include "fs/db/db.h"
#include "staging/worker/nsop.h"
#include "staging/writeback/changelog.h"

/* The flusher starts over: it holds no conclusion from an earlier read. */
void index_trust(void);
/* -EIO if a read of the database has failed since. */
int index_check(void);
/* db_begin() for a change that the flusher has decided on; refused as by index_check(). */
int index_begin(void);

/* A key is one of these and three numbers. */
enum index_kind {
	KEY_NAME = 'n',	      /* directory, hash: struct backing_dentry */
	KEY_NAME_OF = 'o',    /* inode, directory, hash */
	KEY_HIDDEN = 'h',     /* directory, hash: of each name that name_is_hidden() knows */
	KEY_REVISION = 'e',   /* inode, number: struct revision */
	KEY_LINKED = 'l',     /* device and inode number of a file there with several names: our inode */
	KEY_OPLOG = 'a',      /* place in the batch: struct oplog_record, while it is under way */
	KEY_UNFLUSHED = 'u',  /* directory */
	KEY_TOUCHED = 'd',    /* directory: write-back has changed its time or mode, and is to set them again */
	KEY_ANCHOR = 'm',     /* struct anchor */
	KEY_CONFLICT = 'c',   /* serial number: a line for the user */
	KEY_IN_PLACE = 'w',   /* inode: the block that is being written in place */
	KEY_LOG_BACKUP = 'p', /* a log's inode, and the number under which what it has replaced is kept */
	KEY_ADOPTING = 'i',   /* a new inode: the struct backing_dentry that it gets, if the mount takes it in */
	KEY_PATTERNS = 'x',   /* the sum of those of --exclude; 0 while names are still to be judged by new ones */
};

struct index_key {
	uint8_t bytes[25];
};

struct index_key index_key(enum index_kind kind, uint64_t first, uint64_t second, uint64_t third);
/* Finds the first record of that kind at or after `numbers`, and sets them to its own. */
bool index_seek(enum index_kind kind, uint64_t numbers[3], struct db_bytes *value);

/* A name in the backing directory. Stored, up to the end of the name. */
struct backing_dentry {
	uint64_t dir, hash, ino;
	uint32_t revision, type;
	struct name name;
};

struct backing_dentry dentry_make(uint64_t dir, const char *name, uint64_t ino, uint32_t revision, uint32_t type);
bool index_lookup(uint64_t dir, const char *name, struct backing_dentry *dentry);
/* Each steps to the next after `*at`, which is zeroed at first. */
bool index_next_in(uint64_t dir, struct backing_dentry *at);
bool index_next_name_of(uint64_t ino, struct backing_dentry *at);
bool index_next_hidden(struct backing_dentry *at);
/* The name of a directory. */
bool index_dir_name(uint64_t ino, struct backing_dentry *dentry);
/* A name of that revision; a hidden one only if it has no other. Returns how many it has, counting up to 2. */
int index_revision_name(uint64_t ino, uint32_t revision, struct backing_dentry *dentry);
/* For what the job did not write. If the job dies, nobody takes it for a temporary file, and later jobs show it. */
struct name name_for_keeping(uint64_t ino, uint32_t revision);
/* Whether name_for_keeping() or temp_file_name() made it. */
bool name_is_hidden(const char *name);

/* Takes the place of what had that name. */
void index_put(const struct backing_dentry *dentry);
void index_drop(const struct backing_dentry *dentry);
/* A change of its own, for a name that is not there any more. */
int index_rename(const struct backing_dentry *dentry, const char *name);

bool index_has_dir(uint64_t dir);
/* Whether `dir` is `above`, or lies below it. */
bool index_within(uint64_t dir, uint64_t above);
/* Absolute, for the caller to free; NULL if the directory is not there. `name` may be ".". */
char *index_path(uint64_t dir, const char *name);
/* Both drop what index_path() has cached: of an inode whose name changes, and of all. */
void index_forget_path(uint64_t ino);
void index_forget_paths(void);

/* The attributes on the mount that were last applied to a revision. */
struct applied_attrs {
	int64_t mtime_ns;
	uint64_t xattr_sum;
	uint32_t mode, uid, gid, marks;
};

/* The mode that it has there until the job ends: see owner_access.c. */
uint32_t mode_for_now(uint32_t mode);

/* For the mtime of a directory that write-back itself changes. */
#define TIME_TOUCHED INT64_MIN

struct applied_attrs applied_of(const struct attr *attr, uint64_t xattr_sum);

enum {
	REVISION_TEMP = 1 << 0,	    /* is not whole yet */
	REVISION_FRESH = 1 << 1,    /* has only ever had its hidden name */
	REVISION_GAPS = 1 << 2,	    /* lacks what was lost in a conflict, and goes under a conflict name */
	REVISION_UNSHARED = 1 << 3, /* cannot get another name: that takes a new revision */
	REVISION_LOST = 1 << 4,	    /* someone else has changed or removed it */
	REVISION_TWIN = 1 << 5,	    /* is another inode's too, which had lost its names before this one was seen */
	REVISION_SPARE =
		1 << 6, /* a temporary file that is given up, since the latest revision has all that is in it */
	REVISION_MISSING = 1 << 7,  /* an audit has not found it as it was, and a new one is to be written */
	REVISION_YIELDS = 1 << 8,   /* ... under a conflict name, since someone else's later work has the name */
	REVISION_FOUND = 1 << 9,    /* descends from one that the job did not write */
	REVISION_TORN = 1 << 10,    /* was not closed in good order, so what it replaces is kept */
	REVISION_LOG = 1 << 11,	    /* is the start of a file that is still open */
	REVISION_CHANGED = 1 << 12, /* the job has changed it in place */
	REVISION_THEIRS = 1 << 13,  /* someone else has written to it since the job did */
	REVISION_SEALED = 1 << 14,  /* cannot be changed in place */
	REVISION_UNREAD =
		1 << 16, /* the mount has taken it in unasked, so it is kept if it is replaced or removed unread */
	REVISION_NEWCOMER = 1 << 17, /* ... but not if it is removed, since the name was new too */
	REVISION_PRIVATE =
		1 << 15, /* is closed to others until its first name, when it takes after its previous revision */
};

/*
 * A revision: one file in the backing directory, with all its names. Revision 0 of an inode is the file that was found
 * there, and each write-back makes the next. A directory has only revision 0. Stored.
 */
struct revision {
	uint64_t ino;
	uint32_t number, flags;
	uint64_t version;   /* of the inode, whose content it is */
	struct stamp stamp; /* of a temporary file, only the size: it is at least that long */
	struct applied_attrs applied;
	union {
		/* Of a directory that is not listed yet */
		struct {
			uint32_t unseen_subdirs, listing_tries;
		};
		/* Of a file that both we and someone else have appended to: our part after the size in `stamp` */
		struct {
			uint32_t bytes, sum;
		} shared;
	};
};

/* The version of a revision that is being changed in place, and so is none that the mount has had. */
#define VERSION_PARTIAL UINT64_MAX

/* Whether what it holds is the job's work, of which the stores may have the last copy. */
static inline bool revision_is_jobs(const struct revision *revision)
{
	return (revision->number || revision->flags & REVISION_CHANGED) && !(revision->flags & REVISION_THEIRS);
}

/* Whether the file was there before the job had it. Directories that the job makes have no version. */
static inline bool revision_was_found(const struct revision *revision)
{
	return revision->flags & REVISION_FOUND || (!revision->number && revision->version);
}

/* Unlike stamp_unchanged(), this lets a chmod pass. */
static inline bool stamp_has_content(const struct stamp *now, const struct stamp *known)
{
	return (known->mode & S_IFMT) == (now->mode & S_IFMT) && known->size == now->size &&
	       known->mtime_ns == now->mtime_ns;
}

/* What stamp_unchanged() is to expect. What is done to a twin moves the ctime, so its link count matches none. */
struct stamp revision_expects(const struct revision *revision);
/* 0, -ENOENT or -EIO. */
int revision_read(uint64_t ino, uint32_t number, struct revision *revision);
bool revision_get(uint64_t ino, uint32_t number, struct revision *revision);
/* Steps upwards from `*at`, which is zeroed at first. */
bool revision_next(uint64_t ino, struct revision *at);
/* The one that chunks are read from: the latest that is whole and has no gaps. */
bool revision_latest(uint64_t ino, struct revision *revision);
/* A number above all that the inode has had. */
uint32_t revision_new_number(uint64_t ino);
void revision_put(const struct revision *revision);
/* Drops those that have no name and that nothing refers to; with `gone`, nothing does. */
void revisions_prune(uint64_t ino, bool gone);
/* A change of its own. */
int revision_add_flags(uint64_t ino, uint32_t number, uint32_t flags);

#endif
