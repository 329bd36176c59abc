#include "fs/meta/coherence/term.h"

#include "fs/proto/exclusions.h"
#include "fs/proto/timing.h"

/* So that removing a tree which many nodes once read soon stops calling them all for each file. */
#define MAX_EXTENDED_RECALLS 256
/* Within a lease's time, in which a holder asks twice. */
#define CROWDED_TERMS 8

struct term {
	int64_t until_ns;
	struct exclusions excluded;
	struct list recalls;
	uint32_t nr_extended_recalls;
	/* Leases from before the holder's last fresh start ended with the term that it had then. */
	int64_t restarted_ns, earlier_until_ns;
};

static struct term *terms;
static uint64_t first_number;

static void number_from_first(void)
{
	for (uint32_t i = 0; terms && i < nr_holder_numbers(); i++)
		terms[i].excluded.first = first_number;
}

static struct term *term_of(uint32_t holder)
{
	if (!terms) {
		terms = xcalloc(nr_holder_numbers(), sizeof(*terms));
		number_from_first();
	}
	return &terms[holder];
}

void terms_rejoin(void)
{
	first_number = (uint64_t)realtime_ns();
	number_from_first();
}

int64_t term_until_ns(uint32_t holder, int64_t granted_ns)
{
	const struct term *term = term_of(holder);

	return granted_ns < term->restarted_ns ? term->earlier_until_ns : term->until_ns;
}

void term_exclude(uint32_t holder, struct lease_key key)
{
	exclusions_add(&term_of(holder)->excluded, key);
}

void term_begin_recall(uint32_t holder, struct term_recall *recall, bool is_extended)
{
	struct term *term = term_of(holder);

	list_append(&term->recalls, &recall->link);
	if (is_extended && holder != job.self && ++term->nr_extended_recalls == MAX_EXTENDED_RECALLS)
		exclusions_give_up(&term->excluded);
}

void term_end_recall(struct term_recall *recall)
{
	list_remove(&recall->link);
}

static int extend(struct term *term, uint64_t heard, struct rpc *call)
{
	struct extend_rep *rep = call->rep;
	const int64_t now = monotonic_ns();

	exclusions_forget_heard(&term->excluded, heard);
	list_for_each(recall, &term->recalls, struct term_recall, link)
		exclusions_add(&term->excluded, recall->key);
	exclusions_tell(&term->excluded, call);
	if (rep->restart) {
		term->restarted_ns = now;
		term->earlier_until_ns = term->until_ns;
	}
	rep->for_ns = LEASE_NS;
	term->nr_extended_recalls = 0;
	term->until_ns = now + LEASE_NS + KERNEL_LETS_GO_NS;
	return 0;
}

/* Counts another node's term, and returns whether there have been many lately. */
static bool count_term(void)
{
	static int64_t asked_ns[CROWDED_TERMS];
	static size_t oldest;
	const int64_t now = monotonic_ns();
	const bool is_crowded = asked_ns[oldest] > now - LEASE_NS;

	asked_ns[oldest] = now;
	oldest = (oldest + 1) % CROWDED_TERMS;
	return is_crowded;
}

static int serve_extend(struct rpc *call)
{
	((struct extend_rep *)call->rep)->is_crowded = call->from != job.self && count_term();
	return extend(term_of(call->from), ((const struct number_rep *)call->req)->value, call);
}

static int serve_extend_lent(struct rpc *call)
{
	return extend(term_of(holder_as_relay(call->from)), ((const struct borrow_req *)call->req)->heard, call);
}

void terms_serve(void)
{
	rpc_serve(OP_EXTEND, serve_extend);
	rpc_serve(OP_EXTEND_LENT, serve_extend_lent);
}
