/* What each descriptor number means to the library, and the library's own descriptors. */
#ifndef STAGEFS_PRELOAD_DESCRIPTORS_H
#define STAGEFS_PRELOAD_DESCRIPTORS_H

#include <stddef.h>

#include "fs/preload/file.h"

#define NR_FDS 65536
/* A call of this size repays a request to the daemon by itself. */
#define LARGE_CALL_BYTES (64 * 1024)

void descriptors_start(void);

/* The file for a call of `len` bytes, to be put afterwards; NULL if the call is none of the library's business. */
struct preload_file *descriptors_get(int fd, bool write, size_t len);
void descriptors_put(struct preload_file *file);
/* False if the number is known to be none of the library's business. */
bool descriptors_may_matter(int fd);

/* Before a number is closed: waits for calls under way, and keeps the library off it until it is forgotten. */
void descriptors_bar(int fd);
void descriptors_bar_range(unsigned first, unsigned last);
/* After a number was closed, handed out or changed. Any number may be forgotten at any time. */
void descriptors_forget(int fd);
void descriptors_forget_range(unsigned first, unsigned last);
/* Lets go of all files, and so closes the library's own descriptors. Returns whether there were any files. */
bool descriptors_let_go(void);

/* False in a child of vfork(), which shares our memory but not our descriptors, and must leave the table alone. */
bool descriptors_are_ours(void);

/* Copies `fd` to a high number that belongs to `file`. Returns that, or -errno. */
int descriptors_keep(struct preload_file *file, int fd);

#endif
