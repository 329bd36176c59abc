/* Reading and setting an inode's attributes, at its home. */
#ifndef STAGEFS_META_ATTR_H
#define STAGEFS_META_ATTR_H

#include "fs/base/util.h"
#include "fs/proto/protocol.h"

void attr_serve(void);

/* Answers for `node`, with a lease if it can, unless the answer would have to wait. */
bool attr_get_at_once(uint64_t ino, uint32_t node, struct attr_rep *rep);

#endif
