#include "fs/meta/coherence/term.h"

#include <stdlib.h>
#include <string.h>

#include "fs/proto/protocol.h"
#include "fs/proto/timing.h"

/* For all holders together. */
#define MAX_EXCLUDED_BYTES (16 * MIB)
#define LEAST_EXCLUDED 64
/* So that removing a tree which many nodes once read soon stops calling them all for each file. */
#define MAX_EXTENDED_RECALLS 256

struct term {
	int64_t until_ns;
	/* The exclusions that the holder is not known to have heard of. They are numbered from `first` on. */
	struct lease_key *excluded;
	size_t nr_excluded;
	uint64_t first;
	struct list recalls;
	uint32_t nr_extended_recalls;
	bool must_restart;
	/* Leases from before the holder's last fresh start ended with the term that it had then. */
	int64_t restarted_ns, earlier_until_ns;
};

static struct term *terms;
static uint64_t first_number;

static struct term *term_of(uint32_t node)
{
	if (!terms) {
		terms = xcalloc(job.nr_nodes, sizeof(*terms));
		for (uint32_t i = 0; i < job.nr_nodes; i++)
			terms[i].first = first_number;
	}
	return &terms[node];
}

void terms_rejoin(void)
{
	first_number = (uint64_t)realtime_ns();
	for (uint32_t i = 0; terms && i < job.nr_nodes; i++)
		terms[i].first = first_number;
}

int64_t term_until_ns(uint32_t node, int64_t granted_ns)
{
	const struct term *term = term_of(node);

	return granted_ns < term->restarted_ns ? term->earlier_until_ns : term->until_ns;
}

static void give_up(struct term *term)
{
	term->first += term->nr_excluded + 1;
	term->nr_excluded = 0;
	free(term->excluded);
	term->excluded = NULL;
	term->must_restart = true;
}

static void exclude(struct term *term, struct lease_key key)
{
	const size_t most = MIN(MAX(MAX_EXCLUDED_BYTES / sizeof(key) / job.nr_nodes, LEAST_EXCLUDED), MAX_EXCLUDED);

	if (term->nr_excluded >= most)
		give_up(term);
	if (term->must_restart)
		return;
	term->excluded =
		xrealloc(term->excluded, (term->nr_excluded | (LEAST_EXCLUDED - 1)) * sizeof(key) + sizeof(key));
	term->excluded[term->nr_excluded++] = key;
}

void term_exclude(uint32_t node, struct lease_key key)
{
	exclude(term_of(node), key);
}

void term_begin_recall(uint32_t node, struct term_recall *recall, bool is_extended)
{
	struct term *term = term_of(node);

	list_append(&term->recalls, &recall->link);
	if (is_extended && node != job.self && ++term->nr_extended_recalls == MAX_EXTENDED_RECALLS)
		give_up(term);
}

void term_end_recall(struct term_recall *recall)
{
	list_remove(&recall->link);
}

static void forget_heard(struct term *term, uint64_t heard)
{
	const uint64_t count = heard - term->first;

	if (count > term->nr_excluded) {
		give_up(term);
	} else if (count) {
		term->first = heard;
		term->nr_excluded -= count;
		memmove(term->excluded, term->excluded + count, term->nr_excluded * sizeof(*term->excluded));
	}
}

static int serve_extend(struct rpc *call)
{
	struct term *term = term_of(call->from);
	struct extend_rep *rep = call->rep;
	const int64_t now = monotonic_ns();

	forget_heard(term, ((const struct number_rep *)call->req)->value);
	list_for_each(recall, &term->recalls, struct term_recall, link)
		exclude(term, recall->key);
	if (term->nr_excluded * sizeof(*term->excluded) > call->out_cap)
		give_up(term);
	*rep = (struct extend_rep){ .heard = term->first + term->nr_excluded, .restart = term->must_restart };
	if (term->must_restart) {
		term->restarted_ns = now;
		term->earlier_until_ns = term->until_ns;
	}
	call->out_len = term->nr_excluded * sizeof(*term->excluded);
	if (call->out_len)
		memcpy(call->out, term->excluded, call->out_len);
	term->must_restart = false;
	term->nr_extended_recalls = 0;
	term->until_ns = now + LEASE_NS + KERNEL_LETS_GO_NS;
	return 0;
}

void terms_serve(void)
{
	rpc_serve(OP_EXTEND, serve_extend);
}
