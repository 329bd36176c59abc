/* The inodes that this node's kernel knows, and how attributes are handed to it. Nothing here waits. */
#ifndef STAGEFS_MOUNT_KNOWN_H
#define STAGEFS_MOUNT_KNOWN_H

#include "fs/mount/alias.h"
#include "fs/mount/device.h"

/* Describes and counts an entry for thread `pid`, for a reply that is sent before the next wait. If that fails, the
 * caller forgets it.
 */
struct fuse_entry_param known_entry(pid_t pid, uint64_t parent_id, const char *name, const struct found *found);
/* Counts another entry for an inode that the kernel knows, or returns false. */
bool known_count_again(uint64_t ino);
void known_forget(uint64_t node_id, uint64_t count);
void known_reply_attr(fuse_req_t req, uint64_t node_id, const struct found *found);
/* Before a reply that the kernel is sure to take, as that to SETATTR. */
void known_take_rights(const struct attr *attr);
/* Whether the kernel may trust attributes of it. A drop that begins now gives `mark` back when it has succeeded. */
bool known_may_be_cached(uint64_t ino, uint32_t *mark);
void known_dropped(uint64_t ino, uint32_t mark);

struct known_size {
	/* It lies between these, even if the kernel threw away attributes that something overtook. */
	uint64_t least_bytes, most_bytes;
	int64_t forced_ns; /* of the latest reply whose size the kernel takes even if it has since heard of another */
	uint32_t nr_inflations, nr_deflations; /* it may be inflated while they differ: see fs/base/grant.h */
};

/* NULL if the kernel does not know the inode. Borrowed until the next wait. */
struct known_size *known_size(uint64_t ino);
/* Until when an entry for the inode may still be on its way into the kernel's cache; 0 if there is none. */
int64_t known_arriving_until_ns(uint64_t ino);
/* The mode that the kernel was last told, or 0. */
uint32_t known_mode(uint64_t ino);
/* Directories and special files stay in use without an open that we see. This gives what is left of a removed one. */
bool known_remains(uint64_t ino, struct found *found);

#endif
