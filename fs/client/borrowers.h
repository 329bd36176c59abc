/*
 * The nodes to which this one has lent a home's leases (relay.h). Each has a term that ends no later than this node's
 * own, and hears with the next one of all that has been recalled or excluded here. Only borrowers_recall() waits.
 */
#ifndef STAGEFS_CLIENT_BORROWERS_H
#define STAGEFS_CLIENT_BORROWERS_H

#include "fs/proto/protocol.h"

/* Answers a RELAY_EXTEND, which came at `arrived_ns`, with a term that ends at `until_ns`. */
void borrowers_extend(struct rpc *call, int64_t arrived_ns, int64_t until_ns);
/* Notes that the sender of a RELAY gets these. -ESTALE if its term is not one that may cover them. */
int borrowers_lend(const struct rpc *call, const struct lease_key *keys, size_t count);
/* No later term extends that lease, or any lease of that home. */
void borrowers_exclude(uint32_t home, struct lease_key key);
void borrowers_restart(uint32_t home);
/*
 * Passes a RELAY_RECALL on, and excludes its lease. Returns when each borrower has answered or been outwaited: whether
 * some node that may have had the lease was not reached.
 */
bool borrowers_recall(const struct rpc *call);

#endif
