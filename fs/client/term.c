#include "fs/client/term.h"

#include <stdlib.h>

#include "fs/loop/loop.h"
#include "fs/proto/protocol.h"
#include "fs/proto/timing.h"

struct term {
	int64_t until_ns;
	uint64_t heard;	       /* of home's exclusions */
	uint64_t first_serial; /* leases that were asked for before it are not extended */
	struct group_commit calls;
	bool extends_soon, is_crowded;
};

static struct term *terms;
static struct term_user cache;

void terms_start(struct term_user user)
{
	cache = user;
}

static struct term *term_of(uint32_t home)
{
	if (!terms)
		terms = xcalloc(job.nr_nodes, sizeof(*terms));
	return &terms[home];
}

int64_t term_covers_until_ns(uint32_t home, uint64_t serial)
{
	const struct term *term = term_of(home);

	return serial < term->first_serial ? 0 : term->until_ns;
}

bool term_is_crowded(uint32_t home)
{
	return term_of(home)->is_crowded;
}

/* The kernel keeps nothing beyond the term, so an early call saves it many requests. To this node that is free. */
static bool is_due(uint32_t home, int64_t until_ns)
{
	return until_ns - monotonic_ns() < (home == job.self ? LEASE_NS / 8 * 7 : LEASE_NS / 2);
}

static int ask(void *arg)
{
	struct term *term = arg;
	const uint32_t home = (uint32_t)(term - terms);
	const int64_t asked_ns = monotonic_ns();
	const struct number_rep heard = { term->heard };
	struct extend_rep rep;
	struct rpc call = { .req = &heard, .rep = &rep, .out_cap = MAX_EXCLUDED * sizeof(struct lease_key) };
	int err;

	if (!is_due(home, term->until_ns))
		return 0;
	call.out = xmalloc(call.out_cap);
	err = rpc_call(home, OP_EXTEND, &call);
	if (!err) {
		for (size_t i = 0; i < call.out_len / sizeof(struct lease_key); i++)
			cache.exclude(((const struct lease_key *)call.out)[i]);
		if (rep.restart)
			term->first_serial = cache.next_serial();
		term->heard = rep.heard;
		term->is_crowded = rep.is_crowded;
		term->until_ns = asked_ns + LEASE_NS;
	}
	free(call.out);
	return err;
}

static void ask_in_background(void *arg)
{
	struct term *term = arg;

	group_commit_join(&term->calls, ask, term);
	term->extends_soon = false;
}

void term_extend(uint32_t home, int64_t until_ns)
{
	struct term *term = term_of(home);

	if (!is_due(home, until_ns) || node_is_lost(home))
		return;
	if (home == job.self || until_ns <= monotonic_ns()) {
		group_commit_join(&term->calls, ask, term);
	} else if (!term->extends_soon) {
		term->extends_soon = true;
		fiber_spawn(ask_in_background, term);
	}
}
