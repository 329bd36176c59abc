/*
 * The shadow tree: what the backing directory holds, as far as the keeper knows, in its table DB_BACKING. Nothing here
 * waits, and what writes is called within a change of the database.
 *
 * To a lookup that returns a bool, a record that cannot be read looks missing. So nobody acts on lookups without first
 * making sure that no read has failed: the keeper with shadow_check(), and others with unless_misread().
 */
#ifndef STAGEFS_STAGING_WRITEBACK_SHADOW_H
#define STAGEFS_STAGING_WRITEBACK_SHADOW_H

#include "fs/db/db.h"
#include "staging/worker/deed.h"
#include "staging/writeback/changes.h"

/* The keeper starts over: it holds no conclusion from an earlier read. */
void shadow_trust(void);
/* -EIO if a read of the database has failed since. */
int shadow_check(void);
/* db_begin() for a change that the keeper has decided on; refused as by shadow_check(). */
int shadow_begin(void);

/* A key is one of these and three numbers. */
enum shadow_kind {
	KEY_NAME = 'n',	     /* directory, hash: struct shadow */
	KEY_NAME_OF = 'o',   /* inode, directory, hash */
	KEY_HIDDEN = 'h',    /* directory, hash: of each name that draft_name() made */
	KEY_EDITION = 'e',   /* inode, number: struct edition */
	KEY_LINKED = 'l',    /* device and inode number of a file there with several names: our inode */
	KEY_ACT = 'a',	     /* place in the row: struct act, while it is under way */
	KEY_UNFLUSHED = 'u', /* directory */
	KEY_DISTURBED = 'd', /* directory: write-back has changed its time or mode, and is to set them again */
	KEY_ANCHOR = 'm',    /* struct anchor */
	KEY_CONFLICT = 'c',  /* serial number: a line for the user */
	KEY_PATTERNS = 'x',  /* the sum of those of --exclude; 0 while names are still to be judged by new ones */
};

struct shadow_key {
	uint8_t bytes[25];
};

struct shadow_key shadow_key(enum shadow_kind kind, uint64_t first, uint64_t second, uint64_t third);
/* Finds the first record of that kind at or after `numbers`, and sets them to its own. */
bool shadow_seek(enum shadow_kind kind, uint64_t numbers[3], struct db_bytes *value);

/* A name there. Stored, up to the end of the name. */
struct shadow {
	uint64_t dir, hash, ino;
	uint32_t edition, type;
	struct name name;
};

struct shadow shadow_make(uint64_t dir, const char *name, uint64_t ino, uint32_t edition, uint32_t type);
bool shadow_at(uint64_t dir, const char *name, struct shadow *shadow);
/* Each steps to the next after `*at`, which is zeroed at first. */
bool shadow_next_in(uint64_t dir, struct shadow *at);
bool shadow_next_of(uint64_t ino, struct shadow *at);
bool shadow_next_hidden(struct shadow *at);
/* The name of a directory. */
bool shadow_of(uint64_t ino, struct shadow *shadow);
/* A name of that edition; a hidden one only if it has no other. Returns how many it has, counting up to 2. */
int shadow_of_edition(uint64_t ino, uint32_t edition, struct shadow *shadow);
bool name_is_hidden(const char *name);

/* Takes the place of what had that name. */
void shadow_put(const struct shadow *shadow);
void shadow_drop(const struct shadow *shadow);
/* A change of its own, for a name that is not there any more. */
int shadow_rename(const struct shadow *shadow, const char *name);

bool shadow_has_dir(uint64_t dir);
/* Whether `dir` is `above`, or lies below it. */
bool shadow_within(uint64_t dir, uint64_t above);
/* Absolute, for the caller to free; NULL if the directory is not there. `name` may be ".". */
char *shadow_path(uint64_t dir, const char *name);
/* Both drop what shadow_path() has cached: of an inode whose name changes, and of all. */
void shadow_forget_path(uint64_t ino);
void shadow_forget_paths(void);

/* The attributes on the mount that an edition was last given. */
struct given {
	int64_t mtime_ns;
	uint64_t xattr_sum;
	uint32_t mode, uid, gid, marks;
};

/* The mode that it has there until the job ends: see modes.c. */
uint32_t mode_for_now(uint32_t mode);

/* For the mtime of a directory that write-back itself changes. */
#define TIME_DISTURBED INT64_MIN

struct given given_of(const struct attr *attr, uint64_t xattr_sum);

enum {
	EDITION_DRAFT = 1 << 0,	   /* is not whole yet */
	EDITION_FRESH = 1 << 1,	   /* has only ever had its hidden name */
	EDITION_GAPS = 1 << 2,	   /* lacks what was lost in a conflict, and goes under a conflict name */
	EDITION_UNSHARED = 1 << 3, /* cannot get another name: that takes a new edition */
	EDITION_LOST = 1 << 4,	   /* someone else has changed or removed it */
	EDITION_TWIN = 1 << 5,	   /* is another inode's too, which had lost its names before this one was seen */
	EDITION_SPARE = 1 << 6,	   /* a draft that is given up, since the latest edition has all that is in it */
	EDITION_MISSING = 1 << 7,  /* an audit has not found it as it was, and a new one is to be written */
	EDITION_YIELDS = 1 << 8,   /* ... under a conflict name, since someone else's later work has the name */
	EDITION_FOUND = 1 << 9,	   /* descends from one that the job did not write */
	EDITION_TORN = 1 << 10,	   /* was not closed in good order, so what it replaces is kept */
	EDITION_PRIVATE = 1 << 15, /* is closed to others until its first name, when it takes after its elder */
};

/* One file there, with all its names. A directory has number 0 alone. Stored. */
struct edition {
	uint64_t ino;
	uint32_t number, flags;
	uint64_t version;   /* of the inode, whose content it is */
	struct stamp stamp; /* of a draft, only the size: it is at least that long */
	struct given given;
	/* Of a directory that is not listed yet: */
	uint32_t unseen_subdirs;
	uint32_t listing_tries;
};

/* Whether the file was there before the job had it. Directories that the job makes have no version. */
static inline bool edition_was_found(const struct edition *edition)
{
	return edition->flags & EDITION_FOUND || (!edition->number && edition->version);
}

/* Unlike stamp_unchanged(), this lets a chmod pass. */
static inline bool stamp_has_content(const struct stamp *now, const struct stamp *known)
{
	return (known->mode & S_IFMT) == (now->mode & S_IFMT) && known->size == now->size &&
	       known->mtime_ns == now->mtime_ns;
}

/* What stamp_unchanged() is to expect. What is done to a twin moves the ctime, so its link count matches none. */
struct stamp edition_expects(const struct edition *edition);
/* 0, -ENOENT or -EIO. */
int edition_read(uint64_t ino, uint32_t number, struct edition *edition);
bool edition_get(uint64_t ino, uint32_t number, struct edition *edition);
/* Steps upwards from `*at`, which is zeroed at first. */
bool edition_next(uint64_t ino, struct edition *at);
/* The one that chunks are read from: the latest that is whole and has no gaps. */
bool edition_latest(uint64_t ino, struct edition *edition);
/* A number above all that the inode has had. */
uint32_t edition_new_number(uint64_t ino);
void edition_put(const struct edition *edition);
/* Drops those that have no name and that nothing refers to; with `gone`, nothing does. */
void editions_prune(uint64_t ino, bool gone);
/* A change of its own. */
int edition_add_flags(uint64_t ino, uint32_t number, uint32_t flags);

#endif
