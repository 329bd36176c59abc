/*
 * Objects whose flush has failed. The kernel tells that once, and then takes the pages for clean: the next flush would
 * succeed, and a page that has left the cache would be read as whatever the disk held before. So such an object has a
 * write error, until it is emptied or removed. So has one that someone else has changed (tamper.h). For fibers.
 */
#ifndef STAGEFS_STORAGE_WRITE_ERROR_H
#define STAGEFS_STORAGE_WRITE_ERROR_H

#include "fs/storage/object.h"

int write_error_load(void);
/* Brings the object to its disk, or returns the error of its write error. Waits. */
int write_error_flush(struct object *object);

/* Records a write-back that has failed since the kernel was last asked. The second returns its error, once. */
void write_error_ask_kernel(struct object *object);
int write_error_take_unreported(void);

/* Whether some of the object's bytes may be in the page cache alone, or nowhere. */
bool write_error_lost_writes(struct object *object);
/* Returns -EIO if a read of the range, or a write to it, might bring in stale bytes. */
int write_error_check(struct object *object, uint64_t offset, uint64_t len, bool writes);
/* `how` completes "has been ... by someone else". */
void write_error_tampered(struct object *object, const char *how);
/* Whether none of its bytes can be trusted. Makes no system call. */
bool write_error_is_lost(const struct object *object);
void write_error_clear(uint64_t ino, uint32_t disk);
size_t write_error_count(void);

#endif
