/* The inodes that this node's kernel knows, and how attributes are handed to it. Nothing here waits. */
#ifndef STAGEFS_FUSE_INODE_TABLE_H
#define STAGEFS_FUSE_INODE_TABLE_H

#include "fs/client/kernel.h"
#include "fs/fuse/alias.h"
#include "fs/fuse/device.h"
#include "fs/fuse/request.h"

/* This part of a time beyond KERNEL_NAME_NS is held back, so that a reply may take as much longer: see arrival.h. */
#define LATENESS_DIVISOR 8

/* Describes and counts an entry for thread `pid`, for a reply that is sent before the next wait. If that fails, the
 * caller forgets it.
 */
struct fuse_entry_out inode_table_entry(pid_t pid, uint64_t parent_id, const char *name, const struct found *found);
/* The same for a lookup or a listing. */
struct fuse_entry_out inode_table_found(pid_t pid, uint64_t parent_id, const char *name, const struct found *found);
/*
 * The same for a new file, whose attributes the kernel takes even after a drop. So a drop first waits until the reply
 * has arrived, which a request about an open file proves. Till then, the second gives its directory, and else 0.
 */
struct fuse_entry_out inode_table_created(uint64_t parent_id, const char *name, const struct found *found);
uint64_t inode_table_created_in(uint64_t ino, int64_t *until_ns);
void inode_table_arrived(uint64_t ino);
/* For a lookup that has found nothing. */
struct fuse_entry_out inode_table_absent(uint64_t parent_id, const char *name);
/* Counts another entry for an inode that the kernel knows, or returns false. */
bool inode_table_count_again(uint64_t ino);
void inode_table_forget(uint64_t node_id, uint64_t count);
struct fuse_attr_out inode_table_attr(const struct fuse_request *request, const struct found *found);
/* Before a reply that the kernel is sure to take, as that to SETATTR. */
void inode_table_take_rights(const struct attr *attr);
/* Whether the kernel may trust attributes of it. A drop that begins now gives `mark` back when it has succeeded. */
bool inode_table_may_be_cached(uint64_t ino, uint32_t *mark);
void inode_table_dropped(uint64_t ino, uint32_t mark);
/*
 * After some changes of its own the kernel only marks attributes as stale, and an earlier reply that another thread
 * takes in later would make them valid again. The first forestalls that; the second spares it a drop.
 */
void inode_table_outdate(uint64_t ino);
void inode_table_taken_in(uint64_t ino, pid_t pid);

struct known_size {
	/* It lies between these, even if the kernel threw away attributes that something overtook. */
	uint64_t least_bytes, most_bytes;
	/* A bound that only a look at the kernel lowers, and the most that it was told since that began: see padding.h.
	 */
	uint64_t peak_bytes, recent_bytes;
	int64_t forced_ns; /* of the latest reply whose size the kernel takes even if it has since heard of another */
	uint32_t nr_inflations, nr_deflations; /* it may be inflated while they differ: see fs/proto/grant.h */
};

static inline void known_size_may_reach(struct known_size *kernel, uint64_t size)
{
	kernel->peak_bytes = MAX(kernel->peak_bytes, size);
	kernel->recent_bytes = MAX(kernel->recent_bytes, size);
}

/* Both give NULL if the kernel does not know the inode. Borrowed until the next wait. */
struct known_size *known_size(uint64_t ino);
struct kept_pages *known_pages(uint64_t ino);
/* Whether a cached read() would return padding if the kernel were given this size: see padding.h. */
bool inode_table_shows_padding(uint64_t ino, uint64_t size);
/* Until when an entry for the inode may still be on its way into the kernel's cache; 0 if there is none. */
int64_t inode_table_arriving_until_ns(uint64_t ino);
/* The mode that the kernel was last told, or 0. */
uint32_t inode_table_mode(uint64_t ino);
/* Directories and special files stay in use without an open that we see. This gives what is left of a removed one. */
bool inode_table_remains(uint64_t ino, struct found *found);

#endif
