/*
 * Temporary files that several nodes fill. Each must be sure to have opened the very file, and whoever finishes it must
 * be sure that nobody has shortened it: a later write would hide that behind a hole. So until it is finished it is
 * longer than its content, by a number of bytes that no write restores and that no other file is likely to share.
 */
#ifndef STAGEFS_STAGING_POSIX_TEMP_H
#define STAGEFS_STAGING_POSIX_TEMP_H

#include "staging/posix/posix.h"

#define TEMP_MODE (S_IRUSR | S_IWUSR)

/* Makes room for `size` bytes of content. `mark` is zeroed for a new file, and else must have passed temp_check(). */
int temp_resize(int fd, uint64_t size, struct temp_mark *mark);
/* -E_TAMPERED unless the file, which looks like `now`, is the marked one and has its length. A zeroed mark passes. */
int temp_check(int fd, const struct stamp *now, const struct temp_mark *mark);
/* Whether one whose mark is not known any more may have been made for `size` bytes. */
bool temp_fits(const struct stamp *now, uint64_t size);
/* Checks it, and cuts it to its content. `fd` is open for writing. */
int temp_finish(int fd, uint64_t size, struct temp_mark *mark);

#endif
