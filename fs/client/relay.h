/*
 * What many nodes ask of one home, they borrow along a tree (fs/cluster/tree.h).
 *
 * A node asks its source: its nearest ancestor that answers. That repeats the answer that it has, or borrows it in
 * turn. Home gives only answers that rest on leases throughout, and names those (fs/meta/coherence/relayed.h). To home,
 * the last relay holds them for all below it.
 *
 * A borrowed lease counts only during the node's term with its source, which ends no later than the source's own. A
 * recall comes down the same way, and each relay outwaits a borrower that does not answer (borrowers.h). So once home
 * has an answer or has outwaited the relay, no node below believes the lease. A node that changes its source, or whose
 * source starts afresh, gives up all that it has borrowed, and so do all below it.
 *
 * Relays are never needed. Whenever they give no answer, the caller asks home itself.
 */
#ifndef STAGEFS_CLIENT_RELAY_H
#define STAGEFS_CLIENT_RELAY_H

#include "fs/client/term.h"
#include "fs/proto/protocol.h"

/* `recall` is the cache's part in one, and may wait. */
void relay_serve_client(struct term_user user, int (*recall)(const struct lease_key *key, const struct rpc *call));

/* Whether this node's last questions to that home were those of many others too. Neither waits. */
bool relay_is_likely(uint32_t home);
void relay_note_answer(uint32_t home, bool is_popular);
/* The next question to that home is likely to be that of many. Does not wait. */
void relay_expect(uint32_t home);
/* The node to ask in place of `home`, which may be home itself. Does not wait. */
uint32_t relay_source(uint32_t home);

enum relayed {
	RELAYED_NOT,
	RELAYED_TO_ONE,
	RELAYED_TO_MANY,
};

/*
 * As rpc_call() to `home`, but returns whether there is an answer, and gives its result apart. The leases in it are
 * borrowed, and hold as if they were asked for just now.
 */
enum relayed relay_call(uint32_t home, uint32_t op, struct rpc *call, int *result);

/* As term_covers_until_ns() and term_extend(), for borrowed leases. */
int64_t relay_covers_until_ns(uint32_t home, uint64_t serial);
void relay_extend(uint32_t home);

#endif
