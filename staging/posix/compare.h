#ifndef STAGEFS_STAGING_POSIX_COMPARE_H
#define STAGEFS_STAGING_POSIX_COMPARE_H

#include "staging/posix/posix.h"

/*
 * Whether `whole` has all of `part`, which looks like `stamp`: a file that begins with its bytes, a link with its
 * text, or a special file of its kind. False if that cannot be found out, or `part` changes meanwhile.
 */
bool content_within(struct named part, const struct stamp *stamp, struct named whole);

#endif
