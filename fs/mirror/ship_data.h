/*
 * Sends the changes of this node's objects to its partner: the hooks of fs/storage/second_copy.h.
 *
 * An object is secured up to the length that it had at its last close or fsync. A change below that reaches the partner
 * before it returns. One beyond it only needs the partner to know that the object is open, and follows behind the
 * writer. So a second copy is right below its length at every moment, and what lies beyond is known to be in doubt.
 * A process writes unseen only beyond that length, and under a grant whose range counts as changed. For fibers.
 */
#ifndef STAGEFS_MIRROR_SHIP_DATA_H
#define STAGEFS_MIRROR_SHIP_DATA_H

#include "fs/mirror/protocol.h"

void ship_data_start(void);

/* For catch_up.c. Only ship_data_object() waits, and never for another link. */

/* Whether the partner's row shows that it has the object, which has that length and time of last write. */
bool ship_data_is_same(uint32_t disk, const struct listed_object *theirs, uint64_t length, int64_t mtime_ns);
/* Whether some of its changes have yet to be sent. */
bool ship_data_is_pending(uint64_t ino, uint32_t disk);
/* Makes the partner's copy of the object, which may be missing on either side, equal to it. */
int ship_data_object(uint64_t ino, uint32_t disk, uint64_t link);
/* While that link lasts, the partner has all objects but for their pending changes. */
void ship_data_caught_up(uint64_t link);

#endif
