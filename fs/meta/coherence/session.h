/*
 * What a node holds at a home (opens, the right to write, pins, cached pages, locks) is its session there.
 *
 * A node renews its session while it has a file open, and relies on it only for SESSION_LEASE_NS after it last asked.
 * Home ends the session of a node that is lost, a whole timeout after it last heard. That frees its locks. Its opens,
 * pins and place among the writers go only if its daemon is dead: a node that is silent may come back, and meanwhile
 * its processes may be using a pin or a grant, which nothing can recall.
 *
 * Whenever the two sides may differ, the session is suspended: its requests get -ENOLINK, until the node has restored
 * it by listing all that it holds. At a home that has restarted, every session begins that way.
 */
#ifndef STAGEFS_META_COHERENCE_SESSION_H
#define STAGEFS_META_COHERENCE_SESSION_H

#include "fs/proto/protocol.h"
#include "fs/proto/timing.h"

/* What a session consists of: see lock.h and open.h. */
struct session_parts {
	void (*end_waits)(uint32_t node);
	bool (*restore_locks)(uint32_t node, const struct holding *rows, size_t count);
	int (*restore_opens)(uint32_t node, struct holding *rows, size_t count);
};

void session_serve(struct session_parts parts);
/* See fs_rejoin(). */
void session_rejoin(void);
/* False from a restart until each node has restored its session or is lost, and so writes no more. */
bool sessions_are_known(void);
/* Whether a silent node may have files open of which only an earlier daemon knew. */
bool sessions_may_be_hidden(void);

/* First in the handler of each request that changes what a node holds. Waits only just after a restart. */
int session_admit(uint32_t node);
/*
 * The same for an open, a claim or a close, which has a serial other than 0 if it may have come through relays, and so
 * twice or late. Only the first copy of the node's latest such request counts. Any other gets -EALREADY, as does the
 * first if it has not got the file's mutex by then. The node then repeats it directly, which changes nothing if it has
 * been done.
 */
int session_admit_once(uint32_t node, uint64_t serial);
/* With that mutex. Does not wait. */
int session_check_serial(uint32_t node, uint64_t serial);
/* Changes whenever the session is suspended. */
uint64_t session_epoch(uint32_t node);
void session_count_opens(uint32_t node, int more);
/* The node may hold something other than home believes. */
void session_suspend(uint32_t node);
/* For a node that has missed news: suspends its session, and waits until it no longer relies on it. */
void session_outwait(uint32_t node);

struct telling {
	uint32_t op;
	const void *req;
	uint32_t *nodes;
	uint32_t spared;
};

/*
 * Sends news to `nodes`, and leaves there only those that answer 1. One that does not take it is outwaited: a node
 * whose session has lapsed neither writes nor keeps pages. News may come twice or late, as it goes along a tree.
 */
void session_tell(struct telling *telling, size_t count);

#endif
