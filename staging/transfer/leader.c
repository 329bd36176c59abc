/*
 * Who leads. Node 0 does while it answers; else the first of a few standby leaders, spread over the job since
 * neighbours tend to fail together. After a node's return there can be transfers at two leaders, which then take turns.
 */
#include <stdlib.h>
#include <string.h>

#include "fs/control/server.h"
#include "fs/net/nodes.h"
#include "staging/copy/engine.h"
#include "staging/transfer/transfer.h"

#define MOST_STANDBYS 16
#define RETRY_NS (100 * NS_PER_MS)

/* What a node answers to OP_TURN. */
enum {
	TURN_TAKEN = 1 << 0,
	TURN_HAS_FAILED_OUTS = 1 << 1,
	TURN_UNKNOWN = 1 << 2, /* it does not answer, or cannot read when it has led */
};

/* A file system's clock may be behind or ahead of a node's, and may keep whole seconds. */
#define CLOCK_SLACK_NS NS_PER_S

/* Of this node's transfers: those that have the turn, or are asking for it. */
static size_t nr_claims;

size_t leaders_list(uint32_t also, uint32_t nodes[MOST_LEADERS])
{
	const size_t count = MIN(job.nr_nodes, MOST_STANDBYS);
	bool listed = false;

	_Static_assert(MOST_STANDBYS < MOST_LEADERS, "there is room for one more");
	for (size_t i = 0; i < count; i++) {
		nodes[i] = (uint32_t)(i * job.nr_nodes / count);
		listed |= nodes[i] == also;
	}
	nodes[count] = also;
	return count + !listed;
}

uint32_t leader_choose(void)
{
	uint32_t nodes[MOST_LEADERS];
	const size_t count = leaders_list(job.self, nodes);

	for (size_t i = 0; i < count && nodes[i] != job.self; i++) {
		if (node_answers(nodes[i]))
			return nodes[i];
		/* So that their timeouts run side by side. */
		for (size_t j = i + 1; j < count; j++)
			node_suspect(nodes[j]);
	}
	return job.self;
}

static int turns_get(struct turns *turns)
{
	const struct key key = key_of(KEY_TURNS, 0, 0, 0);

	*turns = (struct turns){ 0 };
	return unless_absent(db_read(DB_STAGING, DB_BYTES(key), turns, sizeof(*turns)));
}

static void turns_note(const struct transfer *transfer, bool running)
{
	const struct key key = key_of(KEY_TURNS, 0, 0, 0);
	struct turns turns;

	if (turns_get(&turns))
		return;
	turns.since_ns = turns.since_ns ? turns.since_ns : realtime_ns();
	turns.until_ns = running ? 0 : realtime_ns();
	turns.latest_begun_ns = MAX(turns.latest_begun_ns, transfer->options.begun_ns);
	if (!transfer->options.dry_run && !transfer->options.sweep)
		key_put(&key, DB_BYTES(turns));
}

static int serve_turn(struct rpc *call)
{
	struct turns *turns = call->rep;
	const int err = turns_get(turns);

	turns->until_ns = turns->until_ns ? turns->until_ns : realtime_ns();
	return (err ? TURN_UNKNOWN : 0) | (nr_claims ? TURN_TAKEN : 0) | (failed_outs_any() ? TURN_HAS_FAILED_OUTS : 0);
}

struct poll {
	uint32_t nodes[MOST_LEADERS];
	int answers[MOST_LEADERS];
	struct turns turns[MOST_LEADERS];
};

static int ask_for_turn(void *arg, size_t i)
{
	struct poll *poll = arg;
	struct rpc call = { .rep = &poll->turns[i] };
	const int answer = poll->nodes[i] == job.self ? 0 : staging_call(poll->nodes[i], OP_TURN, &call);

	poll->answers[i] = answer < 0 ? TURN_UNKNOWN : answer;
	return poll->answers[i] & TURN_TAKEN ? -EBUSY : 0;
}

/* What another leader has saved for a later command must not be replaced by this one. */
static void note_if_overtaken(struct options *options, const struct turns *turns)
{
	const int64_t since_ns = options->overtaken_since_ns ? options->overtaken_since_ns : INT64_MAX;

	if (turns->latest_begun_ns <= options->begun_ns)
		return;
	options->overtaken = true;
	options->overtaken_since_ns = MIN(since_ns, turns->since_ns - CLOCK_SLACK_NS);
	options->overtaken_until_ns = MAX(options->overtaken_until_ns, turns->until_ns + CLOCK_SLACK_NS);
}

static bool was_away(const struct options *options)
{
	return options->resumed || mover_latest_pause_ns() > options->begun_ns;
}

void turn_take(struct transfer *transfer)
{
	struct poll poll = { 0 };
	const size_t count = leaders_list(transfer->options.origin, poll.nodes);

	/* Two that ask at once both step back, for different times. */
	for (nr_claims++; !transfer->stop && fiber_each(count, count, ask_for_turn, &poll); nr_claims++) {
		nr_claims--;
		waitq_wait(&transfer->changed, monotonic_ns() + RETRY_NS + realtime_ns() % 97 * NS_PER_MS);
	}
	transfer->nr_failed_out_nodes = 0;
	for (size_t i = 0; i < count; i++) {
		if (poll.answers[i] & TURN_HAS_FAILED_OUTS)
			transfer->failed_out_nodes[transfer->nr_failed_out_nodes++] = poll.nodes[i];
		if (poll.answers[i] & TURN_UNKNOWN && was_away(&transfer->options))
			transfer->options.overtaken = true;
		note_if_overtaken(&transfer->options, &poll.turns[i]);
	}
	/* So that what is committed from now on does not pass for the other leader's work. */
	if (realtime_ns() < transfer->options.overtaken_until_ns)
		fiber_sleep(CLOCK_SLACK_NS);
	turns_note(transfer, true);
}

/* A daemon that is dead leads nothing. One that is silent may be on the other side of a broken network. */
static int serve_rivals(struct rpc *call)
{
	const struct pass_req *req = call->req;
	const struct transfer *transfer = transfer_find(transfer_id_of(req->pass));
	enum rivals rivals = RIVALS_NONE;
	struct poll poll = { 0 };
	int64_t begun_ns;
	size_t count;

	if (!transfer)
		return -ECANCELED;
	begun_ns = transfer->options.begun_ns;
	count = leaders_list(transfer->options.origin, poll.nodes);
	fiber_each(count, count, ask_for_turn, &poll);
	for (size_t i = 0; i < count; i++) {
		if (poll.turns[i].latest_begun_ns > begun_ns)
			return RIVALS_LED;
		if (poll.answers[i] & TURN_UNKNOWN && node_state(poll.nodes[i]) != NODE_DEAD)
			rivals = RIVALS_UNKNOWN;
	}
	return rivals;
}

void turn_give(const struct transfer *transfer)
{
	nr_claims--;
	turns_note(transfer, nr_claims != 0);
}

static void take_roll(void *members, uint32_t node, int result)
{
	((struct transfer_node *)members)[node].lost = result != 0;
}

static int serve_lost(struct rpc *call)
{
	uint32_t node;

	for (size_t at = 0; at + sizeof(node) <= call->in_len; at += sizeof(node)) {
		memcpy(&node, (const char *)call->in + at, sizeof(node));
		node_suspect(node);
	}
	return 0;
}

/* A stage-out gives up the nodes that do not answer, as far as their second copies can take their place. */
static void call_stand_ins(struct transfer *transfer)
{
	json_t *reply = NULL, *refusal;
	size_t i;

	if (!job_is_mirrored() || !transfer->directions[true] || transfer->options.dry_run || transfer->options.sweep)
		return;
	control_ask(job.self, "stand-in", NULL, &reply, NULL);
	json_array_foreach(json_object_get(reply, "refusals"), i, refusal) {
		char *line = json_bytes_dup(refusal);

		transfer_warn(transfer, "%s", line ? line : "");
		free(line);
	}
	json_decref(reply);
}

void roll_call(struct transfer *transfer)
{
	bool *lost = NULL;
	size_t nr_lost = 0;
	uint32_t *nodes = xcalloc(job.nr_nodes, sizeof(*nodes));
	struct rpc news = { .in = nodes };
	bool needed = transfer->options.again || transfer->options.dry_run;

	call_stand_ins(transfer);
	for (uint32_t node = 0; node < job.nr_nodes; node++)
		needed |= node_is_lost(node);
	if (needed)
		staging_call_all(OP_ROLL_CALL, (struct rpc){ 0 },
				 (struct staging_round){ .take = take_roll, .arg = transfer->members });
	for (uint32_t node = 0; needed && node < job.nr_nodes; node++) {
		if (transfer->members[node].lost) {
			lost = lost ? lost : xcalloc(job.nr_nodes, sizeof(*lost));
			lost[node] = true;
			nodes[nr_lost++] = node;
		}
	}
	free(transfer->options.lost);
	transfer->options.lost = lost;
	/* Else each node would begin its own timeout only when the walk got to it, one after another. */
	news.in_len = nr_lost * sizeof(*nodes);
	if (news.in_len)
		staging_call_all(OP_NODES_LOST, news, (struct staging_round){ 0 });
	free(nodes);
}

void leader_init(void)
{
	staging_serve(OP_NODES_LOST, serve_lost);
	staging_serve(OP_RIVALS, serve_rivals);
	staging_serve(OP_TURN, serve_turn);
}
