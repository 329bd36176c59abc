/* A batch: files that go from one directory to one other. All work is handed on in this form. */
#ifndef STAGEFS_STAGING_COMMON_BATCH_H
#define STAGEFS_STAGING_COMMON_BATCH_H

#include "fs/base/list.h"
#include "staging/common/path.h"

#define BATCH_MOST_ITEMS 256
#define BATCH_MOST_BYTES (320 * KIB) /* when packed */

enum end {
	SOURCE,
	TARGET,
};

/* Causes that no errno names. They travel as negative numbers, like the others. */
enum {
	E_CHANGED = 300, /* the source changed while it was read */
	E_NO_ROOM,	 /* not now: the buffer or the table of open files is full */
	E_LARGE,	 /* has holes or has grown, and must go in pieces */
	E_MISMATCH,	 /* the target reads back differently */
	E_OURS,		 /* a mount or a store of StageFS */
	E_SPECIAL,	 /* the target is a device, socket or FIFO */
	E_CANNOT_KEEP,	 /* the target has no such thing as this kind of link */
	E_TOO_DEEP,
	E_WORKER, /* the worker process died, or did not start */
	E_NO_SPACE_IN_JOB,
	E_LOST,	      /* some of it is on a node that does not answer */
	E_LOST_DIR,   /* the same of a directory */
	E_LOST_WAY,   /* the same of a directory on the way to it */
	E_LOST_NAMES, /* the same of some of a split directory's entries */
	E_NEWER,      /* the target of a stage-out that was held up is later work */
	E_UNDRAINED,  /* write-back, which is to bring it there, fails */
	E_PLANTED,    /* --dereference has met a link that path_follow() refuses */
	E_TAMPERED,   /* someone has shortened or replaced a temporary file */
	E_DONE_WITH,  /* no failure: nothing more is to be done for the file */
	E_INCOMPLETE, /* it has gaps: see staging/copy/remains.c */
};

/* What a file looked like at one moment. A mode of 0 says that there is none. */
struct stamp {
	uint64_t ino, dev, size, used_bytes;
	uint64_t version; /* on the mount only, like `writers` */
	int64_t atime_ns, mtime_ns, ctime_ns;
	uint32_t mode, nlink, uid, gid, writers;
	uint8_t unsaved; /* on the mount: this version has no copy outside */
	uint8_t torn;	 /* on the mount: see file_is_torn() */
	uint16_t marks;	 /* on the mount: as in struct attr */
};

/* Whether two stamps of one path show the same content. Inode numbers outside the mount may differ between nodes. */
bool stamp_same(const struct stamp *a, const struct stamp *b, bool in_mount);

/* It takes as much room as its length, so a search for holes would gain nothing. */
static inline bool stamp_is_dense(const struct stamp *stamp)
{
	return stamp->used_bytes >= stamp->size;
}

/* Changes when the job changes who may use the file. Never 0. Stored. */
uint32_t stamp_permissions(const struct stamp *stamp);

enum {
	ITEM_TEMP = 1 << 0,	  /* the target exists under its temporary name, which operations then use */
	ITEM_BACKUP = 1 << 1,	  /* the file that it replaces becomes NAME.prev */
	ITEM_CONFLICT = 1 << 2,	  /* the file that it replaces is kept under conflict_name() */
	ITEM_CURRENT = 1 << 3,	  /* the target already has this content */
	ITEM_FROM_IN = 1 << 4,	  /* ... because it is where the source was staged in from */
	ITEM_FIRST_NAME = 1 << 5, /* other names of the file will be linked to this one */
	ITEM_OTHER_NAME = 1 << 6, /* is one of those */
	ITEM_FOLLOWED = 1 << 7,	  /* was reached through a symbolic link, and so is never removed */
	ITEM_IN_PIECES = 1 << 8,  /* was flushed and verified piece by piece */
	ITEM_CREATED = 1 << 9,	  /* a directory that was not there before */
	ITEM_RESUMABLE = 1 << 10, /* its temporary file is worth keeping after an interruption */
	ITEM_REFRESH = 1 << 11,	  /* is current, but its mode, times or attributes may not be */
	ITEM_UNPROVEN =
		1 << 12, /* the target looks like a copy that no record tells of: current, if it compares equal */
	ITEM_BY_NUMBER = 1 << 13,  /* the source's entry is lost, so it is found by the inode number in its stamp */
	ITEM_SHIFT_PREV = 1 << 14, /* an older NAME.prev makes way, and is kept under conflict_name() */
	ITEM_ALL_OURS =
		1 << 15, /* the target has only attributes that staging gave it, and loses those the source lacks */
	ITEM_BACKED = 1 << 16, /* its external end is its own place in the backing directory, so it is never removed */
	ITEM_LEFT = 1 << 17,   /* ... and it is not to be copied, since the mount shows it, or write-back brings it */
	ITEM_TORN = 1 << 18,   /* the source may be half written, so the file that it replaces is kept */
	ITEM_DROP_PREV = 1 << 19, /* an older NAME.prev may go for that, or for a backup */
	ITEM_OVERWRITE = 1 << 20,
	ITEM_SUPPLANTS = 1 << 21,    /* on the mount it has taken the path of the file that the target is a copy of */
	ITEM_FOREIGN_PREV = 1 << 22, /* NAME.prev is a version that the job never read or wrote */
	ITEM_FROM_OUT = 1 << 23,     /* if it is current, then because it was staged out */
	ITEM_EARLY = 1 << 24,	     /* the target is an early copy, as its pass has left it */
	ITEM_SET_ASIDE = 1 << 25, /* what was at the target before any early copy lies under aside_name(), or is to */
	ITEM_REMAINS = 1 << 26,	  /* the source's gaps count as holes, and it ends where a last one begins */
	ITEM_PRIVATE =
		1 << 28, /* its temporary file stays closed to others; who gives it its name gives it its permissions */
	ITEM_HOLED = 1 << 29, /* the source may have holes, however much room it takes */
};

/* What the job knows of a target that is to be replaced. From TARGET_UNSEEN on, it is not the job's to lose. */
enum history {
	TARGET_OURS,	    /* there is none, or the job has read or written this version */
	TARGET_SAVED_WHOLE, /* it has written it, and from a whole file */
	TARGET_OTHERS_COPY, /* it has read or written it, for another file on the mount */
	TARGET_EQUAL,	    /* it has the source's content */
	TARGET_UNSEEN,
	TARGET_CHANGED,	     /* since the last copy */
	TARGET_BOTH_CHANGED, /* and so has the source */
	TARGET_UNCHECKED,    /* the sync state cannot say */
};

/* What has become of a file that was replaced. */
enum kept {
	KEPT_NOTHING,
	KEPT_PREV,
	KEPT_CONFLICT,
};

/* Tells an unfinished temporary file outside the mount from any other: see staging/posix/temp.h. */
struct temp_mark {
	uint64_t ino, length;
};

struct item {
	struct stamp stamp[2];
	struct stamp old; /* the target, when it was examined */
	struct temp_mark temp;
	uint64_t sum;	     /* XXH3 of a small file */
	uint64_t nonce;	     /* of a large file: names the copy whose pieces the sync state describes */
	uint64_t old_source; /* the inode of another file on the mount whose copy `old` is, or 0 */
	uint64_t link_key;   /* the same for all names of one file */
	uint32_t data_at, data_len, xattrs_len; /* in the buffer: content or a link's text, then attributes */
	uint32_t flags;
	int32_t err; /* operations pass over an item that has one */
	uint32_t attempts;
	uint32_t history;	      /* enum history */
	uint32_t synced_permissions;  /* stamp_permissions() of the source at its last copy to or from `old`; or 0 */
	uint32_t kept, kept_mark;     /* by DO_COMMIT: enum kept, and for conflict_name() */
	char name[2][NAME_BYTES + 1]; /* "." for the directory itself */
};

struct folder {
	char *path;   /* from the job's root, if it is in the mount */
	uint64_t ino; /* in the mount; 0 until it has been looked up */
	bool in_mount;
};

enum {
	BATCH_FRESH = 1 << 0,	   /* this transfer made the target directory, so nothing is in the way */
	BATCH_ROUTED = 1 << 1,	   /* is at the node that holds its data */
	BATCH_FOLLOWED = 1 << 2,   /* the source directory was reached through a symbolic link */
	BATCH_TOP = 1 << 3,	   /* a directory in it is itself the top, which patterns do not judge */
	BATCH_SALVAGED = 1 << 4,   /* goes to lost+found */
	BATCH_UNFILTERED = 1 << 5, /* where it was is not known, so patterns with paths cannot judge it */
	BATCH_OWN_ACLS = 1 << 6,   /* is in or below a directory that was staged in with an ACL */
	BATCH_EARLY = 1 << 7,	   /* for the sync state: these are early copies ... */
	BATCH_MOVED = 1 << 8,	   /* ... or --remove takes their sources */
};

struct batch {
	struct list link;
	struct folder dir[2];
	uint64_t ticket;  /* what DO_FLUSH needs to make the batch's changes safe; 0 if they are */
	uint32_t top_len; /* how much of the target's path lies above what patterns see */
	uint32_t flags;
	size_t count, room;
	struct item *items;
};

#define batch_for_each(each, batch) \
	for (struct item * (each) = (batch)->items; (each) && (each) < (batch)->items + (batch)->count; (each)++)

struct batch *batch_new(const struct folder *source, const struct folder *target);
/* An empty batch between the same directories. */
struct batch *batch_like(const struct batch *model);
/* The same, with a copy of one item. */
struct batch *batch_of(const struct batch *model, const struct item *item);
void batch_free(struct batch *batch);
/* These may move the batch's items. */
struct item *batch_add(struct batch *batch, const struct item *item);
struct item *batch_add_named(struct batch *batch, const char *source_name, const char *target_name);
/* Moves the items that `chosen` picks to a new batch. Returns NULL if there is none. */
struct batch *batch_take(struct batch *batch, bool (*chosen)(const struct item *item, const void *arg),
			 const void *arg);
struct batch *batch_take_flagged(struct batch *batch, uint32_t flags);
/* Takes those with this error, and clears it. */
struct batch *batch_take_failed(struct batch *batch, int err);
/* Gives the error to every item that has none. */
void batch_fail(struct batch *batch, int err);
/* Which end is in the mount; SOURCE if neither is. */
enum end batch_mount_end(const struct batch *batch);

size_t batch_packed_len(const struct batch *batch);
/* Returns batch_packed_len(). */
size_t batch_pack(const struct batch *batch, void *packed);
/* Checks everything. Returns NULL if it is malformed. */
struct batch *batch_unpack(const void *packed, size_t len);

#endif
