#include "fs/client/relay.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/client/answers.h"
#include "fs/client/borrowers.h"
#include "fs/cluster/tree.h"
#include "fs/proto/timing.h"

/* An answer that many have had raises a home's score by one, and any other lowers it. */
#define LIKELY_SCORE 3
#define MOST_SCORE 12
#define UNPOPULAR_COST 4
#define MOST_FOLLOWED 4
/* A relay renews sooner than its borrowers, whose terms end with its own. */
#define DUE_NS (LEASE_NS / 2)
#define DUE_FOR_BORROWERS_NS (LEASE_NS / 4 * 3)
#define LOOK_NS (LEASE_NS / 8)
/* With a source that answers pings, and nothing else. */
#define PATIENCE_NS (4 * LEASE_NS)
/* A node that has passed over its parent stays away for so long, since each change costs all that it has borrowed. */
#define STAY_NS (10 * LEASE_NS)
#define MOST_TRIES 6

/* What comes from one home. */
struct supply {
	uint32_t home, source;
	int64_t chosen_ns, until_ns;
	uint64_t heard;	       /* of the source's exclusions */
	uint64_t first_serial; /* what was asked for before it does not count */
	int score;
	unsigned int nr_followed; /* answers that a second node has wanted: see is_popular() */
};

struct question {
	struct borrow_req req;
	const void *in;
	size_t in_len;
	struct digest digest;
};

/* A call to a source, which all share who want the same, and which goes on by itself if they give up. */
struct errand {
	struct table_link by_digest;
	struct supply *supply;
	struct digest digest;
	uint32_t source, asker;
	uint64_t first_serial; /* the supply's, when it began */
	unsigned int refs;
	int err;
	bool is_listed, is_shared, is_done;
	struct waitq ended;
	struct borrow_req req; /* with no `op`, it asks for a term */
	size_t in_len;
	char in[];
};

static struct supply *supplies;
static struct table errands;
static struct term_user cache;
static int (*recall_from_cache)(const struct lease_key *key, const struct rpc *call);

static struct supply *supply_of(uint32_t home)
{
	if (!supplies) {
		supplies = xcalloc(job.nr_nodes, sizeof(*supplies));
		for (uint32_t i = 0; i < job.nr_nodes; i++)
			supplies[i] = (struct supply){ .home = i, .source = tree_parent(job.self, i) };
		/* All paths begin there. */
		supplies[ino_node(ROOT_INO)].score = LIKELY_SCORE + UNPOPULAR_COST;
	}
	return &supplies[home];
}

bool relay_is_likely(uint32_t home)
{
	return supply_of(home)->score >= LIKELY_SCORE;
}

void relay_note_answer(uint32_t home, bool is_popular)
{
	struct supply *supply = tree_is_used() && home < job.nr_nodes ? supply_of(home) : NULL;

	if (supply)
		supply->score =
			is_popular ? MIN(supply->score + 1, MOST_SCORE) : MAX(supply->score - UNPOPULAR_COST, 0);
}

void relay_expect(uint32_t home)
{
	if (tree_is_used() && home < job.nr_nodes)
		supply_of(home)->score = MAX(supply_of(home)->score, LIKELY_SCORE);
}

static void restart(struct supply *supply)
{
	supply->until_ns = 0;
	supply->first_serial = cache.next_serial();
	borrowers_restart(supply->home);
}

static void change_source(struct supply *supply, uint32_t source)
{
	if (source == supply->source)
		return;
	supply->source = source;
	supply->chosen_ns = monotonic_ns();
	supply->heard = 0;
	restart(supply);
}

uint32_t relay_source(uint32_t home)
{
	struct supply *supply = supply_of(home);
	uint32_t source = monotonic_ns() < supply->chosen_ns + STAY_NS ? supply->source : tree_parent(job.self, home);

	while (source != home && node_is_quiet(source))
		source = tree_parent(source, home);
	change_source(supply, source);
	return source;
}

static bool is_current(const struct errand *errand)
{
	return errand->first_serial == errand->supply->first_serial;
}

/* Returns -EAGAIN if there is another source to try. */
static int pass_over_source(const struct errand *errand)
{
	struct supply *supply = errand->supply;

	if (errand->source == supply->source)
		change_source(supply, tree_parent(errand->source, supply->home));
	return errand->source == supply->source ? -EIO : -EAGAIN;
}

static void take_term(struct supply *supply, const struct rpc *call, int64_t asked_ns)
{
	const struct extend_rep *rep = call->rep;
	const struct lease_key *keys = call->out;

	for (size_t i = 0; i < call->out_len / sizeof(*keys); i++) {
		answers_void(keys[i], cache.next_serial());
		borrowers_exclude(supply->home, keys[i]);
		cache.exclude(keys[i]);
	}
	if (rep->restart)
		restart(supply);
	supply->heard = rep->heard;
	supply->until_ns =
		MAX(supply->until_ns, MIN(asked_ns + MIN(rep->for_ns, PATIENCE_NS), monotonic_ns() + LEASE_NS));
}

static int ask_for_term(struct errand *errand)
{
	const int64_t asked_ns = monotonic_ns();
	struct extend_rep rep;
	struct rpc call = { .req = &errand->req, .rep = &rep, .out_cap = MAX_EXCLUDED * sizeof(struct lease_key) };
	int err;

	call.out = xmalloc(call.out_cap);
	err = rpc_call(errand->source, errand->source == errand->req.home ? OP_EXTEND_LENT : OP_RELAY_EXTEND, &call);
	if (!err && is_current(errand))
		take_term(errand->supply, &call, asked_ns);
	free(call.out);
	return err;
}

static int ask_for_answer(struct errand *errand)
{
	const uint64_t serial = cache.next_serial();
	struct borrow_rep rep;
	struct rpc call = { .req = &errand->req, .rep = &rep, .in = errand->in, .in_len = errand->in_len };
	int err;

	call.out_cap = borrow_reply_bytes(&errand->req);
	call.out = xmalloc(call.out_cap);
	err = rpc_call(errand->source, errand->source == errand->req.home ? OP_LEND : OP_RELAY, &call);
	if (!err && is_current(errand)) {
		rep.popular |= errand->is_shared;
		err = answers_put(errand->digest, &call, serial, errand->asker);
	} else if (err == -ESTALE && is_current(errand)) {
		restart(errand->supply);
	}
	free(call.out);
	return err == -ESTALE ? 0 : err;
}

static void unlist(struct errand *errand)
{
	if (errand->is_listed)
		table_remove(&errands, &errand->by_digest);
	errand->is_listed = false;
}

static void errand_put(struct errand *errand)
{
	if (!--errand->refs)
		free(errand);
}

static void run_errand(void *arg)
{
	struct errand *errand = arg;

	errand->err = errand->req.op ? ask_for_answer(errand) : ask_for_term(errand);
	if (errand->err && errand->err != -ENODATA)
		errand->err = pass_over_source(errand);
	errand->is_done = true;
	unlist(errand);
	waitq_wake_all(&errand->ended);
	errand_put(errand);
}

static struct errand *send_errand(struct supply *supply, const struct question *question, uint32_t asker)
{
	const uint32_t source = relay_source(supply->home);
	const struct digest digest = question->digest;
	struct errand *errand = table_find(&errands, digest.words[0], digest.words[1], struct errand, by_digest);

	if (errand && is_current(errand)) {
		errand->is_shared |= asker != errand->asker;
		return errand;
	}
	if (errand)
		unlist(errand);
	errand = xmalloc(sizeof(*errand) + question->in_len);
	*errand = (struct errand){ .supply = supply,
				   .digest = digest,
				   .source = source,
				   .asker = asker,
				   .first_serial = supply->first_serial,
				   .refs = 1,
				   .is_listed = true,
				   .req = question->req,
				   .in_len = question->in_len };
	errand->req.heard = supply->heard;
	if (question->in_len)
		memcpy(errand->in, question->in, question->in_len);
	table_insert(&errands, &errand->by_digest, digest.words[0], digest.words[1]);
	fiber_spawn(run_errand, errand);
	return errand;
}

/* -EAGAIN if the source has changed. A home that is silent has its timeout run meanwhile, for the caller's own call. */
static int await(struct errand *errand)
{
	const uint32_t home = errand->supply->home;
	const int64_t began_ns = awake_ns();
	int err = 0;

	errand->refs++;
	while (!err && !errand->is_done) {
		if (node_is_quiet(home))
			err = -EIO;
		else if (relay_source(home) != errand->source)
			err = -EAGAIN;
		else if (awake_ns() > began_ns + PATIENCE_NS)
			err = -ETIMEDOUT;
		else if (waitq_wait(&errand->ended, monotonic_ns() + LOOK_NS) && awake_ns() > began_ns + 2 * LOOK_NS)
			node_suspect(home);
	}
	err = err ? err : errand->err;
	errand_put(errand);
	return err;
}

static struct errand *send_for_term(struct supply *supply)
{
	const struct question question = { .req.home = supply->home, .digest = { { supply->home } } };

	return send_errand(supply, &question, job.self);
}

static bool has_term(const struct supply *supply, int64_t for_ns)
{
	return supply->until_ns > monotonic_ns() + for_ns;
}

/* Returns whether there is a term. */
static bool renew(struct supply *supply)
{
	for (int tries = 0; tries < MOST_TRIES && !node_is_quiet(supply->home); tries++) {
		const int err = await(send_for_term(supply));

		if (err ? err != -EAGAIN : has_term(supply, 0))
			break;
	}
	return has_term(supply, 0);
}

int64_t relay_covers_until_ns(uint32_t home, uint64_t serial)
{
	const struct supply *supply = supply_of(home);

	return serial < supply->first_serial ? 0 : supply->until_ns;
}

/* Does not wait. */
static void renew_if_due(struct supply *supply)
{
	if (!has_term(supply, DUE_NS) && !node_is_lost(supply->home))
		send_for_term(supply);
}

void relay_extend(uint32_t home)
{
	struct supply *supply = supply_of(home);

	if (has_term(supply, 0))
		renew_if_due(supply);
	else
		renew(supply);
}

static struct digest digest_of(const struct question *question)
{
	const uint32_t head[] = { question->req.home, question->req.op, question->req.out_cap };
	crypto_generichash_state state;
	struct digest digest;

	crypto_generichash_init(&state, NULL, 0, sizeof(digest));
	crypto_generichash_update(&state, (const unsigned char *)head, sizeof(head));
	crypto_generichash_update(&state, question->in, question->in_len);
	crypto_generichash_final(&state, (unsigned char *)&digest, sizeof(digest));
	return digest;
}

/* An answer that counts now, or NULL. */
static struct answer *borrow(struct question *question, uint32_t asker)
{
	struct supply *supply = supply_of(question->req.home);
	int err = 0;

	question->digest = digest_of(question);
	for (int tries = 0; tries < MOST_TRIES && (!err || err == -EAGAIN); tries++) {
		struct answer *answer;

		if (!has_term(supply, 0) && !renew(supply))
			break;
		answer = answers_find(question->digest, supply->first_serial);
		if (answer) {
			if (asker != answer->asker && !answer->rep.popular)
				supply->nr_followed = MIN(supply->nr_followed + 1, MOST_FOLLOWED);
			answer->rep.popular |= asker != answer->asker;
			return answer;
		}
		/* Only the source that has given the term may lend under it. */
		relay_source(supply->home);
		if (has_term(supply, 0))
			err = node_is_quiet(supply->home) ? -EIO : await(send_errand(supply, question, asker));
	}
	return NULL;
}

/* Some node is always the first to ask. While others follow it, it is not told that it is alone. */
static bool is_popular(uint32_t home, const struct answer *answer)
{
	struct supply *supply = supply_of(home);

	if (answer->rep.popular || !supply->nr_followed)
		return answer->rep.popular;
	supply->nr_followed--;
	return true;
}

static bool unpack(const struct answer *answer, size_t rep_len, struct rpc *call)
{
	const char *rep = (const char *)&answer->keys[answer->rep.nr_keys];
	const size_t len = answer->len - answer->rep.nr_keys * sizeof(*answer->keys);

	call->out_len = 0;
	if (answer->rep.result < 0)
		return true;
	if (len < rep_len || len - rep_len > call->out_cap)
		return false;
	if (call->rep)
		memcpy(call->rep, rep, rep_len);
	call->out_len = len - rep_len;
	if (call->out_len)
		memcpy(call->out, rep + rep_len, call->out_len);
	return true;
}

enum relayed relay_call(uint32_t home, uint32_t op, struct rpc *call, int *result)
{
	const struct rpc_op *row = rpc_find_op(op);
	const uint64_t serial = cache.next_serial();
	struct question question = { .req = { .home = home, .op = op, .out_cap = (uint32_t)call->out_cap },
				     .in_len = row->req_len + call->in_len };
	char *in = memcpy(xmalloc(question.in_len), call->req, row->req_len);
	const struct answer *answer;
	bool is_for_many;

	if (call->in_len)
		memcpy(in + row->req_len, call->in, call->in_len);
	question.in = in;
	/* Not afterwards: it may change the source, whose terms must not cover this answer. */
	renew_if_due(supply_of(home));
	answer = borrow(&question, job.self);
	free(in);
	is_for_many = answer && is_popular(home, answer);
	/* To have asked the same before tells nothing of other nodes. */
	if (!answer || answer->asker != job.self || answer->serial > serial)
		relay_note_answer(home, is_for_many);
	if (!answer || !unpack(answer, row->rep_len, call))
		return RELAYED_NOT;
	*result = answer->rep.result;
	return is_for_many ? RELAYED_TO_MANY : RELAYED_TO_ONE;
}

static bool is_relayable(const struct borrow_req *req)
{
	return req->home < job.nr_nodes && req->home != job.self;
}

static int serve_relay(struct rpc *call)
{
	struct question question = { .req = *(const struct borrow_req *)call->req,
				     .in = call->in,
				     .in_len = call->in_len };
	const struct answer *answer;
	int err;

	if (!is_relayable(&question.req) || !question.req.op || call->out_cap < borrow_reply_bytes(&question.req))
		return -EPROTO;
	answer = borrow(&question, call->from);
	if (!answer)
		return -ENODATA;
	err = borrowers_lend(call, answer->keys, answer->rep.nr_keys);
	if (err)
		return err;
	*(struct borrow_rep *)call->rep = answer->rep;
	((struct borrow_rep *)call->rep)->popular = is_popular(question.req.home, answer);
	call->out_len = answer->len;
	memcpy(call->out, answer->keys, answer->len);
	return 0;
}

static int serve_extend(struct rpc *call)
{
	const struct borrow_req *req = call->req;
	const int64_t arrived_ns = monotonic_ns();
	struct supply *supply;

	if (!is_relayable(req))
		return -EPROTO;
	supply = supply_of(req->home);
	if (!has_term(supply, DUE_FOR_BORROWERS_NS) && !renew(supply))
		return -ENODATA;
	borrowers_extend(call, arrived_ns, supply->until_ns);
	return 0;
}

struct recall_parts {
	const struct rpc *call;
	bool is_unsure;
};

/* The node that asked for the change drops its own copy, and home makes it a holder for what its kernel keeps. */
static int recall_part(void *arg, size_t is_here)
{
	struct recall_parts *parts = arg;
	const struct relay_recall_req *req = parts->call->req;

	if (!is_here)
		parts->is_unsure |= borrowers_recall(parts->call);
	else if (req->origin == job.self)
		cache.exclude(req->key);
	else
		return recall_from_cache(&req->key, parts->call);
	return 0;
}

/* A new daemon gets this only when the terms that its predecessor gave are over, and does not know who had them. */
static int serve_recall(struct rpc *call)
{
	struct recall_parts parts = { call, job.incarnation > 1 };
	int err;

	answers_void(((const struct relay_recall_req *)call->req)->key, cache.next_serial());
	err = fiber_each(2, 2, recall_part, &parts);
	return err ? err : parts.is_unsure;
}

void relay_serve_client(struct term_user user, int (*recall)(const struct lease_key *key, const struct rpc *call))
{
	cache = user;
	recall_from_cache = recall;
	rpc_serve(OP_RELAY, serve_relay);
	rpc_serve(OP_RELAY_EXTEND, serve_extend);
	rpc_serve(OP_RELAY_RECALL, serve_recall);
}
