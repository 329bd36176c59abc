/*
 * Notices that someone else has shortened, replaced, deleted or written to a store file, and records a write error for
 * it. A file is compared with its entry in the object index whenever it is opened or its length is asked for, and
 * once a second while it is open; a read or a write compares only its length. For fibers; nothing waits.
 */
#ifndef STAGEFS_STORAGE_TAMPER_H
#define STAGEFS_STORAGE_TAMPER_H

#include <sys/stat.h>

#include "fs/storage/object.h"

/* From now on, no process of an earlier daemon's mount writes to a store file, bar those of strays. */
void tamper_start(void);

/* Returns the length that the object should have. */
uint64_t tamper_check(struct object *object, const struct statx *file);
/* How long the object is known to be, without a system call. */
uint64_t tamper_least_length(const struct object *object);
/* For an object that has turned out to be shorter than that. Returns -EIO. */
int tamper_found_short(struct object *object);

/* Before the daemon writes, which would make a hole of what has been cut off. Returns 0 or -EIO. */
int tamper_check_length(struct object *object);
/* These surround each change of the daemon's own. `end` is as far as the object now reaches, at least. */
void tamper_begin_change(struct object *object);
void tamper_end_change(struct object *object, uint64_t end);
/* The same, for the holder of the object's lock, around a change of its length. */
void tamper_begin_resize(struct object *object, uint64_t length);
void tamper_end_resize(struct object *object);

#endif
