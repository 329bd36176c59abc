/*
 * Parts whose flush has failed. The kernel tells that once, and then takes the pages for clean: the next flush would
 * succeed, and a page that has left the cache would be read as whatever the disk held before. So such a part has a
 * flaw, until it is emptied or removed. So has one that someone else has changed (tamper.h). For fibers.
 */
#ifndef STAGEFS_STORAGE_WRITE_ERROR_H
#define STAGEFS_STORAGE_WRITE_ERROR_H

#include "fs/storage/object.h"

void flaw_load(void);
/* Brings the part to its disk, or returns the error of its flaw. Waits. */
int flaw_flush(struct part *part);
/* The same for all parts: fails if the disks do, or a flaw has come to light since the last call. */
int flaw_flush_all(void);

/* Whether some of the part's bytes may be in the page cache alone, or nowhere. */
bool flaw_lost_writes(struct part *part);
/* Returns -EIO if a read of the range, or a write to it, might bring in stale bytes. */
int flaw_check(struct part *part, uint64_t offset, uint64_t len, bool writes);
/* `how` completes "has been ... by someone else". */
void flaw_tampered(struct part *part, const char *how);
/* Whether none of its bytes can be trusted. Makes no system call. */
bool flaw_is_lost(const struct part *part);
void flaw_clear(uint64_t ino, uint32_t disk);
size_t flaw_count(void);

#endif
