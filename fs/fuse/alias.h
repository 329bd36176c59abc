/*
 * The numbers by which the kernel knows directories.
 *
 * The kernel keeps a directory in one place. Shown one that another node has moved, it tries to move its own record,
 * which puts ".." and getcwd() right for whoever is inside. But that fails if any rename is under way, the caller's
 * own included; the kernel then asks once more, and after that gives the caller ESTALE. So when it asks again, the
 * directory gets a new node id: its inode number with an alias in the top bits. The old one goes on working.
 *
 * rename() looks up both names, and returns 0 unasked if they are one inode. So whatever a thread finds under a second
 * name right after finding it under a first gets an alias too. A file's is never cached, and cannot be opened.
 *
 * Only one alias at a time is cached, so there is only one to tell of changes. Nothing here waits.
 */
#ifndef STAGEFS_FUSE_ALIAS_H
#define STAGEFS_FUSE_ALIAS_H

#include "fs/client/vfs.h"

#define ALIAS_SHIFT 60

static inline uint64_t ino_of(uint64_t node_id)
{
	return node_id & ((1ULL << ALIAS_SHIFT) - 1);
}

/* Returns the node id for the inode at that place, and counts one entry for it. `pid` is 0 in a listing. */
uint64_t alias_add(uint64_t parent_id, const char *name, const struct attr *attr, pid_t pid);
/* The thread's next lookup is not the second half of a rename. */
void alias_end_sighting(pid_t pid);
/* The process uses the node id, so the lookup that gave it one has succeeded. */
void alias_used(uint64_t node_id, pid_t pid);
void alias_forget(uint64_t node_id, uint64_t count);
/* After this kernel's own rename. */
void alias_renamed(uint64_t parent_id, const char *name, uint64_t new_parent_id, const char *new_name, bool exchange);

/* Until when the kernel may cache the attributes of `node_id`, or a name in it: `until_ns`, or 0. */
int64_t alias_cache_until_ns(uint64_t node_id, int64_t until_ns);
/* The node id under which the kernel may have cached something of `ino`. */
uint64_t alias_cached(uint64_t ino);
/* A change that is made through an uncached alias is news to the cached one. */
enum origin alias_origin(uint64_t node_id);

#endif
