/* What passes between the file system and the mount, beyond vfs.h: the kernel's caches, pins, and locks. */
#ifndef STAGEFS_CLIENT_KERNEL_H
#define STAGEFS_CLIENT_KERNEL_H

#include "fs/client/vfs.h"
#include "fs/proto/grant.h"

/* Each is called in a fiber, and may wait. */
struct kernel_hooks {
	/* The kernel has let go of the name by `deadline_ns` in any case. Returns whether it did so earlier. */
	bool (*drop_name)(uint64_t dir, const char *name, int64_t deadline_ns);
	/* Must not wait for any page. */
	void (*drop_attr)(uint64_t ino);
	/* A length of 0 reaches to the end. Returns false if the kernel is still at it after a few seconds. */
	bool (*drop_pages)(uint64_t ino, uint64_t offset, uint64_t len);
	/* Returns when every close that the kernel has queued so far has been carried out. */
	void (*drain)(void);
	/* See fs/fuse/passthrough.h. */
	bool (*revoke)(uint64_t ino);
	bool (*find_mapping)(pid_t pid, uint64_t ino, uint64_t *first, uint64_t *last);
	/* The first never lowers the kernel's size of the file. The second has the kernel ask for it. */
	void (*raise_size)(uint64_t ino, uint64_t size);
	void (*refresh_size)(uint64_t ino);
	/* Before the reply to the kernel's own change of a directory, or of a ctime alone. Does not wait. */
	void (*outdate_attr)(uint64_t ino);
	/* Last in the recall of a name: deals with threads that were slow to take in a reply. Does not wait. */
	void (*catch_up)(void);
};

/* NULL while nothing is mounted. */
extern const struct kernel_hooks *kernel_hooks;

/* As vfs_lookup(). Once several in one directory have cost a call, it fetches that directory's other files ahead. */
int vfs_lookup_ahead(uint64_t dir, const char *name, struct found *found);
/*
 * The kernel is told before the next wait that the name is `ino`, or with 0 absent. Returns until when it may keep
 * that, or 0. Dropping a name needs the directory's lock, whose holder may be waiting for the very change, so that a
 * recall has to outwait the name. So it is kept for long only in a directory that has been quiet.
 */
int64_t vfs_lend_name(uint64_t dir, const char *name, uint64_t ino);

/*
 * After vfs_lookup() gave -EIO: finds a file whose size a lost node keeps from being known, so that it can still be
 * removed or replaced. Nothing of the result may be cached or shown.
 */
int vfs_lookup_damaged(uint64_t dir, const char *name, struct found *found);

/*
 * As vfs_unlink() or vfs_rmdir(), and vfs_rename(), but -EPERM where a sticky directory forbids it to `caller`, unless
 * that is 0. The kernel has checked what the names were when it looked, and another node may have changed them since.
 */
int vfs_remove_for(uid_t caller, enum origin origin, uint64_t dir, const char *name, bool directory);
int vfs_rename_for(uid_t caller, enum origin origin, uint64_t dir, const char *name, uint64_t new_dir,
		   const char *new_name, unsigned int flags);

/* As vfs_getattr(), but a file's times and blocks include the writes that home has yet to hear of. */
int vfs_stat(uint64_t ino, pid_t thread, struct found *found);
/* `known_mode`, unless a set-ID bit has been set since the file was opened. */
uint32_t vfs_mode_for_writing(struct handle *handle, uint32_t known_mode);

/* For O_TMPFILE: a regular file that vfs_link() can give its first name. The caller opens it at once. */
int vfs_make_unnamed(uint64_t dir, const struct new_inode *what, struct found *found);

/* As vfs_open(), and asks for a pin. The node keeps a pin until its last handle is closed. */
int vfs_open_pinned(enum origin origin, uint64_t ino, int flags, enum pin wanted, struct handle **result);

/* What the kernel may have of a file from earlier opens: see fs/fuse/kept_pages.h. */
struct kept_pages {
	uint64_t version;
	uint64_t read_bytes; /* of that version, through the daemon */
	uint32_t stored_generation;
	bool exist, has_version;
	bool was_stored; /* vfs_is_stored() was true at a close, in that generation */
};

/*
 * The same for a kernel that would read through its cache. If nobody is changing the file and there is no pin, the
 * handle is quiet: it has the file's version, and any change from then on has the pages dropped.
 */
int vfs_open_reading(uint64_t ino, enum pin wanted, struct kept_pages kept, struct handle **result);
/* Whether no part of a quiet file lies only in the backing directory, as far as this node knows. */
bool vfs_is_stored(const struct handle *handle);
enum pin vfs_pin(const struct handle *handle);
/* The disk that the pin is on. */
uint32_t vfs_pin_disk(const struct handle *handle);

/* Answer the preload library. */
void vfs_grant(struct handle *handle, struct grant *grant);
int vfs_note(struct handle *handle, pid_t thread, struct grant_note *note);
/* Whether the library may inflate the kernel's size, which it then does. */
bool vfs_inflate(struct handle *handle);

/* The size to give the kernel with `attr`, before the next wait: it may have grown since. Ends an inflation. */
uint64_t vfs_size_for_kernel(const struct attr *attr);
/* Just after the kernel's first open on this node, this is the size. */
uint64_t vfs_least_size(const struct handle *handle);
/* Tells the kernel once more of the size that the file is known to have. */
void vfs_raise_again(uint64_t ino);
/* One request of `thread`'s call. If that appends, `offset` comes from a size that may be out of date. */
ssize_t vfs_write_for(pid_t thread, int flags, struct handle *handle, const void *buffer, size_t len, uint64_t offset);

/* Data that was read ahead, in up to two pieces, which stay valid until vfs_return(). */
struct loan {
	const void *data[2];
	size_t len[2];
	struct readahead_slot *slots[2];
};

/* Call it for each of a process's reads. Returns whether it has the answer; if not, vfs_read() does. Waits. */
bool vfs_borrow(struct handle *handle, size_t len, uint64_t offset, struct loan *loan);
void vfs_return(struct loan *loan);

/* Before the kernel is given pages: writes on any node will have them dropped. */
int vfs_watch_pages(struct handle *handle);
/* Until when no write can return without that drop, even if this daemon stops; NO_DEADLINE if none can. */
int64_t vfs_pages_until_ns(uint64_t ino);
/* Before the open is answered: the kernel's read() will go through its cache. */
void vfs_read_cached(struct handle *handle);
/*
 * Such a read() asks for attributes once the kernel's have run out, and that is all that we see of it. So they are not
 * to be cached while the first is true, and the second answers the question: it returns once the pages are current.
 */
bool vfs_doubts_pages(uint64_t ino);
int vfs_getattr_for_reading(struct handle *handle, struct found *found);
/* Before the open is answered: the kernel may dirty pages of its cache through a mapping of this handle. */
void vfs_allow_mapping(struct handle *handle);
/* Before the kernel's cache is given `pages`, which it fills up to `len` with zeros. */
int vfs_note_pages(struct handle *handle, const struct loan *pages, size_t len, uint64_t offset);
/* Does what a store through a mapping of the file would, once the pages that are there have been written and dropped.
 */
int vfs_store_for_mapping(uint64_t ino, const void *buffer, size_t len, uint64_t offset);
/* Has the kernel write back and drop that part of the file, if a mapping may have changed it. */
int vfs_take_stores(struct handle *handle, uint64_t offset, size_t len);
/* Writes the bytes that have changed in the kernel's dirty pages. Other kernels drop theirs by the next vfs_flush(). */
ssize_t vfs_write_back(struct handle *handle, const void *buffer, size_t len, uint64_t offset);
/* At every close(): shows this node's writes in the file's times everywhere, and ends `lock_owner`'s fcntl locks. */
int vfs_flush(struct handle *handle, uint64_t lock_owner);
/* The writing through this handle has not ended in good order: see file_is_torn(). */
void vfs_tear(struct handle *handle);
/* Bytes written through the handle, none of them twice. A torn file is whole again if they add up to its size. */
void vfs_count_written(struct handle *handle, uint64_t bytes);

/* Sets `req`'s inode and handle, and sends it. `conflict` is for LOCK_TEST. */
int vfs_lock(struct handle *handle, struct lock_req req, struct lock_range *conflict);
/* Before and after I/O: -EIO if the handle has lost a lock, or if home cannot be asked whether it has. */
int vfs_check_locks(struct handle *handle);
/* The same; or why vfs_write_back() has failed while the handle was open for writing. */
int vfs_check(struct handle *handle);
/* The same, before each read or grant. */
int vfs_check_reading(struct handle *handle);
/*
 * For a new handle that stands in for another in a mapping (GRANT_MAPPING_FLAGS): it fails as that would, if this node
 * loses a lock on the file.
 */
void vfs_stand_in(struct handle *handle);
/* Ends all that was locked through the handle. vfs_close() does so too. */
int vfs_end_locks(struct handle *handle);

#endif
