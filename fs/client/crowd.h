/*
 * Remembers the files that many nodes have open for writing, as their homes have last said. Requests about those
 * go through relays (fs/net/funnel.h). It is only advice: either way is always right.
 */
#ifndef STAGEFS_CLIENT_CROWD_H
#define STAGEFS_CLIENT_CROWD_H

#include "fs/net/rpc.h"

/* Neither waits. */
void crowd_note(uint64_t ino, uint32_t nr_writable);
bool crowd_writes(uint64_t ino);
/* As home_ask(), for a call that does no harm if it comes twice or late. */
int crowd_ask(uint64_t ino, uint32_t op, const void *req, void *rep);

/*
 * Relays take a few milliseconds, which is too long for a call that each of a stream of writes may need. So such a call
 * goes directly while it closely follows the last, unless home is slow. Zeroed, this is ready for use.
 */
struct crowd_pace {
	int64_t direct_until_ns;
};

/* Whether the call is to go through relays. */
bool crowd_may_delay(uint64_t ino, const struct crowd_pace *pace);
/* After it, whichever way it went. */
void crowd_time(struct crowd_pace *pace, int64_t began_ns);

#endif
