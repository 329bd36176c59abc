/* The data folder on each of the node's disks: where each inode's file lies, and how much room is used and left. For
 * fibers. */
#ifndef STAGEFS_STORAGE_DISK_H
#define STAGEFS_STORAGE_DISK_H

#include "fs/loop/loop.h"
#include "fs/proto/local.h"

/* Opens the folder below `store_fd`, and counts what it holds. */
int disk_open(uint32_t disk, int store_fd);
/* Callers use flush_all_objects(), which remembers a failure. */
int disk_sync(uint32_t disk);
/* `visit` may wait. */
int disk_each_file(uint32_t disk, void (*visit)(uint32_t disk, uint64_t ino));
/* In a node's folder on each disk, until its start is over: its objects that its second copy lacked, by their names. */
#define UNLISTED_FOLDER "unlisted"
/* Returns whether the object was there, and is now back in its place. */
bool disk_take_back(uint32_t disk, uint64_t ino);

/* errno, as a caller of the file system should get it. Needs no node lock. */
int disk_error(void);
/* 0, or the error with which the disk is failing. */
int disk_fault(uint32_t disk);

/* Returns a descriptor, or -ENOENT if the file is missing and `create` is not set; -EIO if it was deleted. Waits. */
int disk_open_file(uint32_t disk, uint64_t ino, bool create);
/* The same, for a disk that takes no writes. */
int disk_open_for_reading(uint32_t disk, uint64_t ino);
/* How to give up the node lock for a copy to or from the page cache. */
enum blocking disk_blocking_for(size_t bytes);
/* For a fiber that has done so. Returns how many bytes it read, which are fewer only at the file's end, or -errno. */
ssize_t disk_read(int fd, void *buffer, size_t len, uint64_t offset);
/* For use without the node lock: returns a new file's descriptor, or -1. disk_count_new_file() follows, with the lock.
 */
int disk_create_file(uint32_t disk, uint64_t ino);
void disk_count_new_file(uint32_t disk, uint64_t ino, uint64_t used_bytes);
/*
 * Once a file is this long, XFS sets as much again aside beyond each write that extends it. That counts as used, and
 * stays for good when the next write skips the chunks of other nodes.
 */
#define SPECULATION_BYTES (64 * KIB)
bool disk_speculates(uint32_t disk);
/* Stops that until the file is next truncated, with one block far beyond its end. Needs no node lock. */
void disk_mark_end(int fd);
/* Writes the path of the file to `path`. Returns whether it fits. */
bool disk_path(uint32_t disk, uint64_t ino, char *path, size_t size);
/* Returns the first error, a missing file being none. `used_bytes[i]` is what was counted for it, or UNCOUNTED. */
#define UNCOUNTED UINT64_MAX
int disk_remove_files(uint32_t disk, const uint64_t *inos, const uint64_t *used_bytes, size_t count);

/* Notes that a file takes `now_bytes`, no longer `before_bytes`. */
void disk_count(uint32_t disk, uint64_t before_bytes, uint64_t now_bytes);
/* Whether the disk's own free space is not enough to go by, so that each write is to be counted at once. */
bool disk_needs_exact_count(uint32_t disk);
/* What replicas take of the node's capacity, and of one disk. */
uint64_t replicas_bytes(void);
uint64_t replicas_bytes_on(uint32_t disk);
void disk_count_replicas(uint32_t disk, int64_t more_bytes);

/*
 * With two copies, half of a node's room is kept for its ward. So its own data may take half of its capacity and of
 * each disk, and no more than its partner keeps for it. Then what a write was admitted for has room at both.
 */
struct shares {
	uint64_t capacity_bytes; /* 0 if there is no such limit */
	uint64_t disk_bytes[JOB_MAX_DISKS];
};

struct shares disk_shares_for_ward(void);
void disk_take_shares(const struct shares *at_partner);
/* What the ward's data takes here. */
uint64_t second_bytes(void);
/* Has data leave room for what a stand-in makes of a second copy's journal of that size: a database, and the next. */
void disk_spare_for_stand_in(uint64_t journal_bytes);
void disk_count_second(uint32_t disk, int64_t more_bytes);
/* Whether so much more of it would leave the database some room. */
bool disk_takes_second(uint32_t disk, uint64_t bytes);

/* Sets aside room for a write that is about to start, if capacity and disk allow; disk_unreserve() follows it. */
bool disk_reserve(uint32_t disk, uint64_t bytes);
void disk_unreserve(uint32_t disk, uint64_t bytes);
/* Whether that would succeed, and a new file could be made. */
bool disk_fits(uint32_t disk, uint64_t bytes);
/* Whether the database's disk has no more free than what data must leave to it. */
bool disk_is_down_to_spared(void);
/* The next disk in turn that works and has room for `bytes`, or NO_VOLUME. Sets `failing` to one that only has room. */
uint32_t disk_next(uint64_t bytes, uint32_t *failing);
/* Whether a write through a mapping can leave a file's modification time as it was. */
bool disk_hides_mapped_writes(uint32_t disk);
/* Whether a store lies on tmpfs or its like. */
bool disk_any_is_memory(void);
/* Whether a file's inode number and modification time are known to change only when someone changes the file. */
bool disk_has_steady_attrs(uint32_t disk);
struct space disk_space(void);

#endif
