/* A node's first open and last close of a file, the pin, and what concerns all of a file's owners at once. */
#ifndef STAGEFS_META_OPEN_H
#define STAGEFS_META_OPEN_H

#include "fs/base/util.h"
#include "fs/proto/protocol.h"

void open_serve(void);

/* Puts the open files among `rows`, which it sorts, in place of all that the node has open. Waits. */
int open_restore(uint32_t node, struct holding *rows, size_t count);

#endif
