/*
 * Remembers what programs have read lately, and so tells when they read it again. Its memory is fixed, and a wrong
 * answer costs only time. Nothing here waits.
 */
#ifndef STAGEFS_CLIENT_REREAD_H
#define STAGEFS_CLIENT_REREAD_H

#include "fs/proto/types.h"

#define MARK_SPACING (CHUNK_BYTES / 32)

struct reread {
	uint64_t offset;  /* of a byte that has been read twice */
	uint32_t version; /* the low bits of the file's at the first time, or 0 if that was not known */
	int64_t first_ns; /* about then (monotonic_ns) */
};

/*
 * A bit for each of a chunk's 32 evenly spaced bytes that the range has. So a file that is read once, in whatever
 * pieces, never seems to be read again.
 */
uint32_t reread_marks(uint64_t offset, uint64_t len);
/*
 * Notes a read within one chunk. `version` is 0 if it is not known. Returns whether some of it has been read before,
 * and then forgets the chunk.
 */
bool reread_note(uint64_t ino, uint64_t version, uint64_t offset, uint64_t len, struct reread *reread);

#endif
