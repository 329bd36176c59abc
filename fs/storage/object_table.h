/* The objects that are open: while they are in use, and some for a while after. */
#ifndef STAGEFS_STORAGE_OBJECT_TABLE_H
#define STAGEFS_STORAGE_OBJECT_TABLE_H

#include "fs/proto/local.h"
#include "fs/storage/object.h"

/* If set, object_get() asks it first, and fails unless the inode's objects are known to be whole. May wait. */
extern int (*object_vouch)(uint64_t ino);

/* The caller puts the object. Without `create`, its fd may be -1, or for reading only. Waits. */
int object_get(uint64_t ino, uint32_t disk, bool create, struct object **result);
/* The same without `create`, and without object_vouch(), so that it waits for no node. If someone has deleted the store
 * file, the object comes with a write error. */
int object_get_unchecked(uint64_t ino, uint32_t disk, struct object **result);
void object_put(struct object *object);
/* For an object that was got without `create`: returns the disk's error if it cannot be written. Waits. */
int object_make_writable(struct object *object);
/* As object_get(), but neither looks for the store file nor waits. */
struct object *object_take(uint64_t ino, uint32_t disk);
bool object_is_locked_by_stray(uint64_t ino, uint32_t disk);
/* As spans_find() on the granted chunks. Does not wait. */
struct span object_find_granted(uint64_t ino, uint32_t disk, struct span range);
/* As object_get() and object_put(), for as long as someone uses the store file behind the daemon's back. */
int object_hold(uint64_t ino, uint32_t disk, struct object **object);
void object_unhold(struct object *object);
/* object_hold() for what is only a faster way: -EMFILE long before the daemon runs out of descriptors. */
int object_lend(uint64_t ino, uint32_t disk, struct object **object);

/* Looks at the store file, and counts the space that it takes. */
int object_stat(struct object *object, struct object_rep *rep);
/* Returns -EIO if a process that has the store file open might get wrong bytes from it. */
int object_check(struct object *object);
/* Before a write that may extend a long file: see disk_mark_end(). The caller shares the object. Waits. */
void object_mark_end(struct object *object);
/*
 * A write within the same tick of the clock leaves a file's time alone. So this sets a time that is still `written_ns`
 * back to one that no write gives, and returns that; or 0 if it cannot. Does not wait.
 */
int64_t object_backdate(struct object *object, int64_t written_ns);
/* After a write: counts its space, at once if disk_needs_exact_count() and else when someone asks. */
void object_changed(struct object *object);
void object_count_all(void);

/* For the holder of its lock: gives an empty object's store file back to the disk, unless someone else uses it. */
void object_discard(struct object *object);

int object_drop(uint32_t disk, const uint64_t *inos, size_t count);

/* object_lend() for passthrough. */
int object_lend_pinned(uint64_t ino, uint32_t disk, struct object **object);

#endif
