/* Asks the daemon where a file's bytes are, and remembers its answers. */
#ifndef STAGEFS_PRELOAD_GRANTS_H
#define STAGEFS_PRELOAD_GRANTS_H

#include "fs/preload/file.h"

/*
 * Returns the store's descriptor for the bytes from `offset`, or -1 if they must go through the mount. Shortens `len`
 * to the bytes of which that is true.
 */
int grants_find(struct preload_file *file, bool write, uint64_t offset, uint64_t *len, struct run *run);
/* After a read of the run that grants_find() gave: whether what was read counts. */
bool grants_held(const struct preload_file *file, const struct run *run);
/* After a write to it: whether every kernel knows of those bytes. If not, they must be written through the mount. */
bool grants_wrote(struct preload_file *file, struct run *run, uint64_t offset, uint64_t len);

#endif
