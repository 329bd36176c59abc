/*
 * Extends all of a node's leases from this home with one call, so that they last for as long as nothing changes.
 *
 * A holder asks only when it uses a lease, and then has a term of LEASE_NS. The reply lists the leases that are left
 * out, since what they cover has changed. So a change need not call a holder whose term has run out. A holder that
 * falls too far behind is told to start afresh. Nothing here waits.
 */
#ifndef STAGEFS_META_COHERENCE_TERM_H
#define STAGEFS_META_COHERENCE_TERM_H

#include "fs/base/list.h"
#include "fs/cluster/job.h"
#include "fs/proto/messages.h"

/* A holder's number is its node's. As a relay (relayed.h) the node is another holder, which stands for all below it. */
static inline uint32_t holder_as_relay(uint32_t node)
{
	return job.nr_nodes + node;
}

static inline bool holder_is_relay(uint32_t holder)
{
	return holder >= job.nr_nodes;
}

static inline uint32_t nr_holder_numbers(void)
{
	return 2 * job.nr_nodes;
}

void terms_serve(void);
/* This daemon does not know what its predecessor granted. */
void terms_rejoin(void);

/* When home has outwaited every extension so far of a lease that was last granted at `granted_ns`. */
int64_t term_until_ns(uint32_t holder, int64_t granted_ns);
/* No later term extends the lease. */
void term_exclude(uint32_t holder, struct lease_key key);

/* No term extends a lease while its recall is on the way. One that was not answered is excluded afterwards. */
struct term_recall {
	struct list link;
	struct lease_key key;
};

/* `is_extended` if only the term has kept the lease alive. */
void term_begin_recall(uint32_t holder, struct term_recall *recall, bool is_extended);
void term_end_recall(struct term_recall *recall);

#endif
