/*
 * A part of libstagefs-enter.so. A static program loads no library that could bring it in, so a launcher that is to
 * start one is given `stagectl --enter` before it.
 */
#ifndef STAGEFS_STAGECTL_EXEC_STATIC_RANKS_H
#define STAGEFS_STAGECTL_EXEC_STATIC_RANKS_H

#include <stdbool.h>

#pragma GCC visibility push(hidden)

/* Any but srun and ssh, whose words stagectl knows. */
bool is_other_launcher(const char *path);
/* Becomes the launcher at `path` with further words, or returns if these need none. `tag` ends at a colon. */
void bring_static_ranks(const char *path, char **words, const char *stagectl, const char *tag);

#pragma GCC visibility pop

#endif
