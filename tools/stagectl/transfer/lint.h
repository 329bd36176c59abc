/*
 * Paths and patterns that were written for a shell or for rsync, and that would mean something else here. Taken as
 * they are, they would put results in a directory called $SCRATCH, or leave them out.
 */
#ifndef STAGEFS_STAGECTL_TRANSFER_LINT_H
#define STAGEFS_STAGECTL_TRANSFER_LINT_H

#include "fs/base/util.h"

/* Each returns 0, or -EINVAL with the mistake and how to fix it. */

/*
 * A name passes if it exists, or if it is in `other` too, which may be NULL. No shell has seen a path `from_file`, so
 * more is refused of it.
 */
int lint_path(const char *typed, const char *other, bool from_file, struct reason *why);
/* Also whether it is well formed. `mount`, unless it is NULL, is where the files to be judged lie. */
int lint_pattern(const char *typed, const char *mount, struct reason *why);

#endif
