#include "fs/client/borrowers.h"

#include <stdlib.h>

#include "fs/base/table.h"
#include "fs/loop/loop.h"
#include "fs/proto/exclusions.h"
#include "fs/proto/timing.h"

/* What has been lent is a set of hashes that only grows, so a recall may go to a node that has no such lease. */
#define LENT_BITS (4 << 20)
#define RECALL_WIDTH 64

struct borrower {
	struct table_link by_home; /* and node */
	struct list link;
	uint32_t home, node;
	int64_t until_ns;
	struct exclusions excluded;
	uint64_t restart_heard; /* what it has heard, at least, if it knows of its last fresh start */
};

struct relayed_recall {
	const struct rpc *call;
	struct borrower **borrowers;
	bool is_unsure;
};

static struct table by_home;
static struct list borrowers;
static uint8_t lent[LENT_BITS / NBBY];

static struct borrower *find(const struct rpc *call)
{
	return table_find(&by_home, ((const struct borrow_req *)call->req)->home, call->from, struct borrower, by_home);
}

static size_t bit_of(const struct borrower *borrower, struct lease_key key)
{
	return table_hash(table_hash(key.ino, key.part), (uint64_t)borrower->home << 32 | borrower->node) % LENT_BITS;
}

void borrowers_extend(struct rpc *call, int64_t arrived_ns, int64_t until_ns)
{
	const struct borrow_req *req = call->req;
	struct extend_rep *rep = call->rep;
	struct borrower *borrower = find(call);

	if (!borrower) {
		borrower = xmalloc(sizeof(*borrower));
		/* An earlier daemon's numbers must not pass for ours. */
		*borrower = (struct borrower){ .home = req->home,
					       .node = call->from,
					       .excluded = { .first = (uint64_t)realtime_ns(), .must_restart = true } };
		table_insert(&by_home, &borrower->by_home, req->home, call->from);
		list_append(&borrowers, &borrower->link);
	}
	exclusions_forget_heard(&borrower->excluded, req->heard);
	exclusions_tell(&borrower->excluded, call);
	if (rep->restart)
		borrower->restart_heard = rep->heard;
	rep->for_ns = until_ns - arrived_ns;
	borrower->until_ns = MAX(borrower->until_ns, until_ns + KERNEL_LETS_GO_NS);
}

/* A term from before this node's own fresh start may end later than the one that it has now. */
int borrowers_lend(const struct rpc *call, const struct lease_key *keys, size_t count)
{
	const uint64_t heard = ((const struct borrow_req *)call->req)->heard;
	const struct borrower *borrower = find(call);

	if (!borrower || borrower->excluded.must_restart || heard < borrower->restart_heard ||
	    heard > borrower->excluded.first + borrower->excluded.count)
		return -ESTALE;
	for (size_t i = 0; i < count; i++)
		setbit(lent, bit_of(borrower, keys[i]));
	return 0;
}

static bool may_hold(const struct borrower *borrower, uint32_t home, struct lease_key key)
{
	return borrower->home == home && isset(lent, bit_of(borrower, key));
}

void borrowers_exclude(uint32_t home, struct lease_key key)
{
	list_for_each(borrower, &borrowers, struct borrower, link)
		if (may_hold(borrower, home, key))
			exclusions_add(&borrower->excluded, key);
}

void borrowers_restart(uint32_t home)
{
	list_for_each(borrower, &borrowers, struct borrower, link)
		if (borrower->home == home)
			exclusions_give_up(&borrower->excluded);
}

static int recall_from(void *arg, size_t i)
{
	struct relayed_recall *recall = arg;
	const struct borrower *borrower = recall->borrowers[i];
	const int64_t until_ns = borrower->until_ns;
	struct relay_recall_req req = *(const struct relay_recall_req *)recall->call->req;
	struct rpc call = { .req = &req, .in = recall->call->in, .in_len = recall->call->in_len };
	int result = -ETIMEDOUT;

	req.home = borrower->home;
	if (until_ns > monotonic_ns())
		result = rpc_call_until(borrower->node, OP_RELAY_RECALL, &call, until_ns);
	if (result < 0 && until_ns > monotonic_ns())
		fiber_sleep(until_ns - monotonic_ns());
	recall->is_unsure |= result != 0;
	return 0;
}

bool borrowers_recall(const struct rpc *call)
{
	const struct relay_recall_req *req = call->req;
	/* A directory's home hands the leases on its names to other nodes when it splits. */
	const uint32_t first_home = call->from == req->home ? ino_node(req->key.ino) : req->home;
	struct relayed_recall recall = { .call = call, .borrowers = xcalloc(by_home.count + 1, sizeof(void *)) };
	size_t count = 0;

	list_for_each(borrower, &borrowers, struct borrower, link) {
		if (may_hold(borrower, req->home, req->key) || may_hold(borrower, first_home, req->key)) {
			exclusions_add(&borrower->excluded, req->key);
			recall.borrowers[count++] = borrower;
		}
	}
	fiber_each(count, RECALL_WIDTH, recall_from, &recall);
	free(recall.borrowers);
	return recall.is_unsure;
}
