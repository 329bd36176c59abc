/*
 * The whole job's file system, as a client on this node sees it. The mount and staging both go through here, so each
 * sees the other's changes at once. Every function runs in a fiber, may wait, and fails with -errno.
 *
 * Permissions are not checked here: the kernel does that for the mount. An inode that is gone gives -ESTALE.
 * struct attr, struct attr_change and struct extent are in fs/proto/types.h.
 */
#ifndef STAGEFS_CLIENT_VFS_H
#define STAGEFS_CLIENT_VFS_H

#include <sys/types.h>

#include "fs/proto/names.h"

/* Who asks for a change. This node's kernel knows of the changes that it makes; of all others it must be told. */
enum origin {
	FROM_DAEMON,
	FROM_KERNEL,
};

/* An inode's attributes, and until when (monotonic_ns) they and the name that led to them may be cached. */
struct found {
	struct attr attr;
	int64_t attr_until_ns, name_until_ns;
	bool links_in_doubt; /* only a lost node knows whether attr.nlink is still true; never leased */
	bool written_unseen; /* another node may change it before this one's pages are dropped; never leased */
	bool is_popular;     /* several other nodes have the lease too */
};

/* Names */

int vfs_lookup(uint64_t dir, const char *name, struct found *found);
/* Until when the name may be cached as `ino`, or 0. Does not wait. */
int64_t vfs_name_until_ns(uint64_t dir, const char *name, uint64_t ino);
/* Follows a path from the root, through no symbolic link (-ELOOP); a link at its end is itself the result. */
int vfs_resolve(const char *path, struct found *found);

struct new_inode {
	uint32_t mode; /* with the type */
	uint32_t uid, gid;
	uint64_t rdev;
	const char *target; /* of a symbolic link */
	uint32_t umask;
	bool is_copy; /* of an outside file */
};

/* Makes a file, directory, link or special file, whose home is this node. -EEXIST if the name is taken. */
int vfs_make(enum origin origin, uint64_t dir, const char *name, const struct new_inode *what, struct found *found);
int vfs_link(enum origin origin, uint64_t ino, uint64_t dir, const char *name, struct found *found);
int vfs_unlink(enum origin origin, uint64_t dir, const char *name);
int vfs_rmdir(enum origin origin, uint64_t dir, const char *name);
/* `flags` may be RENAME_NOREPLACE or RENAME_EXCHANGE. */
int vfs_rename(enum origin origin, uint64_t dir, const char *name, uint64_t new_dir, const char *new_name,
	       unsigned int flags);
/* Removes a file's name only if it is still `ino`, at `version`, and no node has it open for writing; else -EBUSY. */
int vfs_unlink_unchanged(uint64_t dir, const char *name, uint64_t ino, uint64_t version);

/* Any change that the caller has put together: see txn.h. It never waits for room. */
struct txn;
int vfs_change_names(struct txn *txn);

struct dir_entry {
	uint64_t ino;
	uint64_t cookie; /* where the listing goes on after this entry: at least FIRST_COOKIE, and below 2^63 */
	uint32_t type;	 /* S_IFMT bits */
	char name[NAME_BYTES + 1];
};

/* Lists up to `most` entries after `cookie` (0 at first), without "." and "..". Returns how many; 0 at the end. */
int vfs_list(uint64_t dir, uint64_t cookie, struct dir_entry *entries, size_t most);
/* The same, but goes on past the shards that fail, and then sets `has_gaps`. */
int vfs_list_readable(uint64_t dir, uint64_t cookie, struct dir_entry *entries, size_t most, bool *has_gaps);
/* The same, with leases. An entry's `found` holds only if its name_until_ns is not 0. */
int vfs_list_with_attrs(uint64_t dir, uint64_t cookie, struct dir_entry *entries, struct found *found, size_t most);

/* Attributes */

int vfs_getattr(uint64_t ino, struct found *found);
/* Has the lease on the attributes go on without a gap, if there is one. */
void vfs_keep_lease(uint64_t ino);
/* The same, but a directory's times and link count may be out of date, and then attr_until_ns is 0. */
int vfs_get_rights(uint64_t ino, struct found *found);
/* Attributes of many inodes, with one call to each home. An inode that could not be had gets attr.ino 0. */
void vfs_getattr_many(const uint64_t *inos, size_t count, struct found *found);
/* Caches the attributes of the entries whose names are leased, if home need not wait, with one call to each home. */
void vfs_lease_attrs(uint64_t dir, const struct dir_entry *entries, size_t count);
/* As vfs_getattr(), once every node has worked off the closes that its kernel has queued: attr.writers is exact. */
int vfs_getattr_settled(uint64_t ino, struct found *found);
/* `found` may be NULL. */
int vfs_setattr(enum origin origin, uint64_t ino, const struct attr_change *change, struct found *found);
/* Returns the length; `target` has PATH_MAX bytes, and ends in a NUL. */
int vfs_readlink(uint64_t ino, char *target);

/* As the system calls, a size of 0 included. */
int vfs_getxattr(uint64_t ino, const char *name, void *value, size_t size);
int vfs_listxattr(uint64_t ino, char *names, size_t size);
int vfs_setxattr(enum origin origin, uint64_t ino, const char *name, const void *value, size_t size, int flags);
int vfs_removexattr(enum origin origin, uint64_t ino, const char *name);

/* Data */

struct handle;

/* `flags` are open(2)'s access mode and O_TRUNC. The file outlives its names until vfs_close(). */
int vfs_open(enum origin origin, uint64_t ino, int flags, struct handle **handle);
/* vfs_make() and vfs_open() of a regular file in one. */
int vfs_create(enum origin origin, uint64_t dir, const char *name, const struct new_inode *what, int flags,
	       struct found *found, struct handle **handle);
/* Always frees the handle. */
int vfs_close(struct handle *handle);

/* Any length. A read is short only at the end of the file; a write, only if the rest met an error. */
ssize_t vfs_read(struct handle *handle, void *buffer, size_t len, uint64_t offset);
ssize_t vfs_write(struct handle *handle, const void *buffer, size_t len, uint64_t offset);

/* Bytes that were lost with a node. */
struct gap {
	uint64_t first, end;
};

/*
 * The first gap from `offset` to before `end`, which it may pass; -ENXIO if there is none. After another error,
 * `gap->first` is how far the search has come.
 */
int vfs_find_gap(struct handle *handle, uint64_t offset, uint64_t end, struct gap *gap);
/* After a read has failed with EIO: how many of those bytes come before the first gap; 0 if none is found. */
size_t vfs_readable(struct handle *handle, uint64_t offset, size_t len);

/* The whole content of a new file, which `handle` has open for writing unless `len` is 0. */
struct fill {
	struct handle *handle;
	const void *data;
	size_t len;
	bool done;
};

/* A quicker way to write many small files. What it leaves undone is for vfs_write(), which also tells the error. */
void vfs_fill(struct fill *fills, size_t count);

int vfs_fsync(struct handle *handle);
int vfs_fsync_dir(uint64_t dir);
/* `whence` is SEEK_DATA or SEEK_HOLE. Returns the offset, or -ENXIO. */
int64_t vfs_seek(struct handle *handle, uint64_t offset, int whence);
/* `mode` is fallocate(2)'s: 0, or KEEP_SIZE, PUNCH_HOLE and ZERO_RANGE. */
int vfs_fallocate(struct handle *handle, int mode, uint64_t offset, uint64_t len);

/* The backing directory */

/* Brings those chunks of the range that lie there into this node's store. -ENOSPC if evicting makes no room. */
int vfs_load(struct handle *handle, uint64_t offset, uint64_t len);
/* As vfs_read(), but brings nothing into the store, and so needs no room. */
ssize_t vfs_read_in_passing(struct handle *handle, void *buffer, size_t len, uint64_t offset);

/* This node's share of a file */

/* Starts to write its share of the range to the disk, and does not wait for that. */
int vfs_flush_range(struct handle *handle, uint64_t offset, uint64_t len);
/* Brings its share of the range to the disk and out of memory, so that the next read comes from the disk. */
int vfs_drop_cache(struct handle *handle, uint64_t offset, uint64_t len);

/* Where data lies */

/*
 * Lists up to `most` runs of claimed chunks, in order, that end after chunk `first`. Returns how many; 0 at the end.
 * Mind volume_is_backing().
 */
int vfs_extents(uint64_t ino, uint64_t first, struct extent *extents, size_t most);
/* Sets held[n], for each of the job's nodes; holes are not counted. */
int vfs_where(uint64_t ino, struct held_bytes *held);

/* The sum over all stores, once removals that have returned have freed their space. Up to 1 s old if many ask. */
int vfs_space(struct space *space);
/* The same, but what the backing directory holds too counts as free. */
int vfs_statfs(struct space *space);

#endif
