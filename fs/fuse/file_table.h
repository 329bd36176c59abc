/*
 * The kernel's open files, and the way that each takes to the data.
 *
 * The kernel lets an inode enter passthrough only while it has no other handle, and then wants every handle to name
 * the same backing file until the last is released.
 */
#ifndef STAGEFS_FUSE_FILE_TABLE_H
#define STAGEFS_FUSE_FILE_TABLE_H

#include "fs/client/kernel.h"
#include "fs/fuse/device.h"
#include "fs/fuse/writers.h"

/* Tries whether passthrough works here, and returns why or why not. */
const char *file_table_start(struct features features, bool *passthrough);

int file_table_open(uint64_t ino, int flags, pid_t thread, struct opened *opened);
void file_table_release(uint64_t fh);
struct handle *file_table_handle(uint64_t fh);
struct writers *file_table_writers(uint64_t fh);
bool file_table_is_passthrough(uint64_t fh);
/* Before the kernel is given pages of the file: see watchdog.h. Does not wait. */
void file_table_guard_pages(uint64_t fh);
/* Before a read or write that goes past the kernel's cache: only from Linux 6.6 on has it written its dirty pages. */
int file_table_before_direct_io(uint64_t fh, uint64_t offset, size_t len);

/* Closes the files that only a mapping had kept open, if that has ended. */
void file_table_check_mapped(void);
uint64_t file_table_count(void);
/* Brings the count of what passthrough has written up to now. Does not wait. */
void file_table_count_passthrough(void);

#endif
