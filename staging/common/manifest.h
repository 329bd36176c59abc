/* Manifests, in UnifyFS's syntax: a source and a target on each line. */
#ifndef STAGEFS_STAGING_COMMON_MANIFEST_H
#define STAGEFS_STAGING_COMMON_MANIFEST_H

#include <stdio.h>

#include "fs/base/util.h"

#define MANIFEST_LINE_MOST_BYTES (66 * KIB)
#define MANIFEST_MOST_LINES 4000000U
#define MANIFEST_MOST_BYTES (512 * MIB)

/* Zeroed but for `file`, it is at the start. */
struct manifest {
	FILE *file;
	unsigned int line; /* the one last read */
	uint64_t bytes;
	const char *names[2]; /* good until the next call */
	char text[MANIFEST_LINE_MOST_BYTES + 1];
};

/*
 * Returns 1 with the next pair in `names`, or 0 at the end. -EINVAL is a bad line, after which reading can go on; any
 * other error ends it. `why` does not repeat the line's number.
 */
int manifest_next(struct manifest *manifest, struct reason *why);

#endif
