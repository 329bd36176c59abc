/*
 * Gaps: the bytes of an object that were lost with a node, since its second copy lacked them or failed their sums.
 * Reading one gives EIO until it is written over, punched or cut off. A gap up to FILE_MAX_BYTES is a lost end: nobody
 * knows how long the object was. For fibers, bar gaps_hand_over(); nothing waits.
 */
#ifndef STAGEFS_STORAGE_GAPS_H
#define STAGEFS_STORAGE_GAPS_H

#include "fs/proto/messages.h"
#include "fs/storage/spans.h"

/* For whoever fills a new store's folder on one disk, before a daemon opens it. Blocks, and may run on any thread. */
int gaps_hand_over(int store_dir_fd, uint64_t ino, uint64_t first, uint64_t end);

/* Reads the database's records, and adds to them what was handed over. */
int gaps_load(void);
/* A stand-in records none, since the node's own store may yet come back. */
int gaps_add(uint64_t ino, uint32_t disk, struct span lost);

/* As spans_find(). */
struct span gaps_find(uint64_t ino, uint32_t disk, struct span range);
bool gaps_exist(uint64_t ino, uint32_t disk);
bool gaps_hide_end(uint64_t ino, uint32_t disk);
void gaps_describe(uint64_t ino, uint32_t disk, struct object_rep *rep);
/* The range has got new content, or is no part of the object any more. */
int gaps_fill(uint64_t ino, uint32_t disk, struct span range);

#endif
