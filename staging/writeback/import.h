/* Bringing the backing directory's names onto the mount, at the flusher, which is the home of all that it brings. */
#ifndef STAGEFS_STAGING_WRITEBACK_IMPORT_H
#define STAGEFS_STAGING_WRITEBACK_IMPORT_H

#include "fs/base/util.h"

/* The hooks `import` and `list_if_small`. */
int import_names(uint64_t dir, const char *name);
bool import_if_small(uint64_t dir);
/* The mount has changed that name, so what an import under way has found for it is void. Does not wait. */
void import_overtaken(uint64_t dir, const char *name);
/* Make a new job's root stand for the backing directory: before any request is served, and with its attributes. */
int import_ready_root(void);
int import_root(void);

#endif
