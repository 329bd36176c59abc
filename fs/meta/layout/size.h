/*
 * A file's size, and truncation. The size is the larger of what home recorded and the length of the longest object.
 * While there are writers home asks owners for it; when the last one leaves, home asks them all and records it.
 */
#ifndef STAGEFS_META_LAYOUT_SIZE_H
#define STAGEFS_META_LAYOUT_SIZE_H

#include "fs/meta/file.h"
#include "fs/meta/layout/chunkmap.h"
#include "fs/net/rpc.h"

/* Takes the mutex and reads the inode, first completing a truncation that was cut short. On failure, holds nothing. */
int file_lock(struct file *file, struct inode *inode);
void file_unlock(struct file *file);
/* Serves a request that starts with a regular file's inode number, between file_lock() and file_unlock(). */
int file_serve_locked(struct rpc *call, int (*handler)(struct file *file, struct inode *inode, struct rpc *call));

/* Reads the inode as it is now, with the true size and what is known of the time of the last write. */
int size_read(struct file *file, struct inode *inode);
/* The same, for the holder of the mutex. */
int size_read_locked(struct file *file, struct inode *inode);
/* The room that a file with writers takes; or -1 if size_read() has that right, or an owner is lost. */
int64_t size_count_used(const struct file *file);
/*
 * For the holder of the mutex, before the file ceases to be INODE_BACKED: with two copies, gives the chunks that were
 * only cached a second one.
 */
int file_adopt_cached(struct file *file);
/* For the holder of the mutex, which has barred the attributes' leases. */
int size_set_locked(struct file *file, uint64_t size, int64_t time_ns);

#endif
