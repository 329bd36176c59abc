/*
 * What staging does to files. Both sides of a copy take the same requests: mount_ops.c carries them out on the job's
 * file system, and the worker process on users' paths. So one engine stages both in and out.
 *
 * A request acts on one end of a batch, and leaves each item's result in the item. Data passes through one buffer.
 */
#ifndef STAGEFS_STAGING_COMMON_REQUEST_H
#define STAGEFS_STAGING_COMMON_REQUEST_H

#include "fs/cluster/job.h"
#include "fs/proto/acl.h"
#include "staging/common/batch.h"

#define BLOCK_BYTES (2 * MIB) /* the buffer */
#define SMALL_BYTES MIB	      /* the largest file that goes in a batch */
#define MOST_SEGMENTS 257
#define NO_MORE_DATA UINT64_MAX

enum request_op {
	/* On a batch's directory, or on no file at all */
	DO_LIST, /* puts struct list_entry entries, from cookie `offset`, in the buffer; `next` is 0 at the end */
	DO_MAKE_PARENTS, /* as mkdir -p */
	DO_FLUSH,	 /* redeems the batch's ticket */
	DO_MOUNTS,	 /* outside: puts the mount points, each with its NUL, in the buffer */
	DO_PROBE,	 /* outside: see probe.c */
	DO_RESOLVE,	 /* outside: as realpath(), on the path in the buffer */
	DO_FIND_MOUNT,	 /* outside: sets `anchor` for the directory */
	DO_NSOPS,	 /* outside: see worker/nsop.h; `next` is the errno of a flush that failed */
	/* On each item */
	DO_STAT,       /* a missing target is no error */
	DO_READ,       /* a small file or a link into the buffer, with its attributes; renews the stamp */
	DO_WRITE,      /* the same from the buffer, under the temporary name */
	DO_VERIFY,     /* reads a small file past the cache, and compares its sum */
	DO_MAKE_DIR,   /* replaces a symbolic link as DO_COMMIT would, and leaves the directory writable */
	DO_CREATE,     /* an empty temporary file for the source's size; outside, sets the item's `temp` */
	DO_SET_ATTRS,  /* the source's mode, times and attributes, where they differ */
	DO_LINK,       /* gives the file whose path is in the buffer the temporary name, unless it has the real one */
	DO_COMMIT,     /* renames the temporary file */
	DO_DISCARD,    /* removes the temporary file */
	DO_MARK_SAVED, /* inside: records that this version has a copy outside */
	DO_REMOVE,     /* inside: removes the source, unless it has changed or is open for writing */
	DO_RETRACT, /* outside: removes the target if it is still `old`, or an empty directory; see worker/retract.c */
	DO_SETTLE_ASIDE, /* outside: does with what was set aside as DO_COMMIT would have done with `old` */
	/* On a batch's only item, and then on its `handle` */
	DO_OPEN,	/* for the range `offset`, `len` */
	DO_SEEK,	/* sets `next` to the first data at or after `offset` */
	DO_READ_BLOCK,	/* reads the data in `offset`, `len`; sets the segments, and `next` as above for what follows */
	DO_WRITE_BLOCK, /* writes the segments */
	DO_CLONE_BLOCK, /* outside: takes the range from `other_handle`, if that spares the network */
	DO_CLEAR_RANGE, /* outside: makes zeros, if it can a hole, from `offset` to `next` */
	DO_CLOSE,	/* flushes first, if the file was opened for writing */
	NR_REQUEST_OPS,
};

enum {
	WITH_FOLLOW = 1 << 0, /* follows symbolic links, outside the mount */
	WITH_TICKET = 1 << 1, /* may leave flushing to DO_FLUSH, where that is as safe */
	WITH_SUMS = 1 << 2,
	WITH_TEMPS_ONLY = 1 << 3, /* DO_LIST */
	WITH_SETTLING = 1 << 4,	  /* DO_STAT: returns once any further change is sure to show in the stamp */
	WITH_ATTRS_ONLY = 1 << 5, /* DO_READ: no content, and the stamp stays */
	WITH_RESUME = 1 << 6,	  /* DO_CREATE: -ENOENT unless the file with the target's inode number is still there */
	WITH_WRITING = 1 << 7,	  /* DO_OPEN */
	WITH_NO_CACHE = 1 << 8,	  /* DO_OPEN */
	WITH_SPARING =
		1 << 9, /* outside, DO_COMMIT: -E_NEWER for a target that has been written since it was examined */
	WITH_ORDER = 1 << 10,  /* outside, DO_COMMIT: after a failure the rest get -EAGAIN */
	WITH_FINISH = 1 << 19, /* outside, WITH_RESUME: cuts it to its content, since nobody writes to it for now */
	WITH_ANY_STAMP =
		1 << 20, /* outside, DO_OPEN and WITH_RESUME: whatever the file looks like; the second resizes it */
	WITH_SAME_STAMP = 1 << 21, /* outside, DO_READ_BLOCK and DO_SEEK: -E_CHANGED if it has changed since DO_OPEN */
	WITH_GROWTH = 1 << 23, /* outside, DO_OPEN: the file may have changed, if it is the same one and no shorter */
	WITH_HOLE = 1 << 22,   /* outside, DO_SEEK: finds a hole instead */
	WITH_TEMPS_TOO = 1 << 28, /* DO_LIST */
	WITH_DIRS_ONLY = 1 << 29, /* outside, DO_LIST: of the real names, only those that are known to be directories */
};

/* What a target turned out unable to keep. */
enum {
	LOST_MODES = 1 << 0,
	LOST_TIMES = 1 << 1,
	LOST_XATTRS = 1 << 2,
	LOST_SYMLINKS = 1 << 3,
	LOST_HARD_LINKS = 1 << 4,
	LOST_HOLES = 1 << 5,
	LOST_GROUPS = 1 << 6,
	LOST_ACLS = 1 << 7,
};

/* Data within a block; the rest is holes. */
struct segment {
	uint32_t at, len;
};

/*
 * Tells a backing directory from what lies beneath its file system's mount. The lengths are those of its path and of
 * the mount point, with which the batch's directory begins. If zeroed, any directory will do. Stored.
 */
struct anchor {
	uint64_t top_ino;
	uint32_t top_len, mount_len;
};

struct request {
	uint32_t op, end, flags;
	int32_t result;
	uint32_t lost;
	uint32_t has_gaps; /* DO_LIST has gone past a shard that it could not read */
	uint32_t conflict_mark;
	uint32_t umask;	   /* the user's, for directories that no program has given a mode */
	uint32_t temp_tag; /* of the temporary names */
	uint8_t job_id[JOB_ID_BYTES];
	uint32_t data_in, data_out; /* how much of the buffer the request, and its answer, fill */
	uint32_t batch_len;	    /* packed, on its way to or from the worker */
	uint32_t nr_segments;
	uint64_t handle, other_handle, offset, len, next;
	struct anchor anchor;
	struct segment segments[MOST_SEGMENTS];
};

static inline bool request_has_batch(const struct request *request)
{
	return request->op <= DO_OPEN;
}

/* Whether every range that the request and its batch name lies within the buffer. `batch` may be NULL. */
bool request_valid(const struct request *request, const struct batch *batch);
uint32_t job_tag(const uint8_t job_id[JOB_ID_BYTES]);
/* The name that an item has at the request's end just now. */
struct name request_name(const struct request *request, const struct item *item);
/* The mode for a copy: set-ID bits go only with their owner. */
uint32_t mode_to_keep(const struct stamp *source, uint32_t uid, uint32_t gid);
/* For a copy that cannot have its group: neither the old group nor the new one gains anything. */
uint32_t mode_for_other_group(uint32_t mode);

/*
 * Finds the holes of an open file. A question about them can cost a walk over all extents, or a message to every
 * stripe. So a dense file is not asked, and another only once for each run of data. To take a hole for data is safe.
 */
struct hole_finder {
	int64_t (*seek)(void *file, uint64_t offset, int whence); /* lseek() with -errno */
	void *file;
	uint64_t data_first, data_end; /* a run that has no hole */
	bool is_dense;		       /* that is the whole file */
};

/* In a file of less than `least_bytes`, blocks that are not its data could hide a hole that is worth keeping. */
void hole_finder_assume(struct hole_finder *finder, const struct stamp *stamp, uint64_t least_bytes);
int64_t hole_finder_seek(struct hole_finder *finder, uint64_t offset, int whence);
/* Fills in a request's segments and `next`. */
int request_find_segments(struct request *request, struct hole_finder *finder);

/* An entry of DO_LIST's answer. */
struct list_entry {
	uint64_t ino;
	const char *name;
};

/* Returns false if the buffer is full. */
bool listed_put(struct request *request, char *buffer, uint64_t ino, const char *name);
/* Steps through an answer. The name is borrowed from it. */
bool listed_next(const char **at, const char *end, struct list_entry *entry);

/* Extended attributes in the buffer: each is a name with its NUL, a 32-bit length, and the value. */
struct xattr {
	const char *name, *value;
	uint32_t len;
};

struct xattr_list {
	const char *data;
	size_t len;
};

/* Beside user attributes, a list may hold those of fs/proto/acl.h. */
bool xattr_is_users(const char *name);
bool xattr_is_acl(const char *name);

struct xattr_source {
	/* As listxattr() and getxattr(), with -errno. */
	ssize_t (*list)(void *file, char *names, size_t size);
	ssize_t (*get)(void *file, const char *name, void *value, size_t size);
	void *file;
};

/* Puts a file's user attributes and ACLs after the item's data, and counts both into `data_out`. */
int xattrs_load(struct request *request, struct item *item, char *buffer, const struct xattr_source *source);
struct xattr_list xattrs_of(const struct item *item, const char *buffer);
/* `*done` starts at 0. */
bool xattrs_next(struct xattr_list list, size_t *done, struct xattr *xattr);
bool xattrs_find(struct xattr_list list, const char *name, struct xattr *xattr);

#endif
