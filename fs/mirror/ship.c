#include "fs/mirror/ship.h"

#include <string.h>
#include <unistd.h>

#include "fs/base/log.h"
#include "fs/cluster/job.h"
#include "fs/loop/loop.h"
#include "fs/mirror/editions.h"
#include "fs/mirror/link.h"
#include "fs/mirror/protocol.h"
#include "fs/net/gate.h"

/* When a whole job is killed, no node that dies a moment later gives up its copy. */
#define GRACE_NS MIN(job.timeout_ns / 40, NS_PER_S / 4)
#define RETRY_NS MIN(job.timeout_ns / 10, NS_PER_S)
/* Attempts that fail take at most 1 / RETRY_SHARE of the time. */
#define RETRY_SHARE 10
#define LONGEST_PAUSE_NS (60 * NS_PER_S)

static struct {
	uint32_t told[1 + MAX_WITNESSES]; /* the partner, and the witnesses */
	size_t nr_told;
	uint64_t edition;		/* of the next whole copy, and so at least every floor */
	uint64_t data_link, whole_link; /* the last link that has carried data, and that has made the copy whole */
	bool is_behind;			/* that is on record */
	bool has_news;			/* one who is told has returned, or did not take the floor */
	bool is_stopped;
	bool has_failed; /* the last link ended before the copy was whole */
	struct mutex turn, deciding;
	struct waitq changed, news;
} ship;

int (*mirror_catch_up_data)(void);

static uint32_t partner(void)
{
	return ship.told[0];
}

static bool is_holding(void)
{
	return !ship.is_behind && !gate.is_cut_off;
}

static int tell_one(void *nr_heard, size_t i)
{
	const struct floor_req req = { .floor = ship.edition, .node = job.self };

	if (!rpc_ask(ship.told[i], OP_MIRROR_FLOOR, &req, NULL))
		++*(size_t *)nr_heard;
	else if (!node_is_lost(ship.told[i]))
		ship.has_news = true;
	return 0;
}

/* For the holder of `deciding`. Returns whether anyone has the floor. */
static bool tell_floor(void)
{
	size_t nr_heard = 0;

	ship.has_news = false;
	fiber_each(ship.nr_told, ship.nr_told, tell_one, &nr_heard);
	return nr_heard;
}

/* For the holder of `deciding`. */
static void give_up_copy(int err)
{
	const bool was_cut_off = gate.is_cut_off;

	/* Its own store is thrown away, so whatever it answered from here on would be forgotten. */
	if (job.stands_in && !ship.is_stopped) {
		log_error("the stand-in for node %u ends, since its second copy takes no changes: %s", job.self,
			  strerror(-err));
		_exit(1);
	}
	ship.edition++;
	ship.is_behind = !ship.is_stopped && tell_floor();
	gate.nr_cuts += !ship.is_behind && !gate.is_cut_off;
	gate.is_cut_off = !ship.is_behind;
	/* A link that has begun meanwhile may lack what failed. */
	link_break(err);
	if (ship.has_news)
		waitq_wake_all(&ship.news);
	if (ship.is_stopped || (was_cut_off && gate.is_cut_off))
		return;
	log_error("node %u (%s) does not take the second copy: %s; %s", partner(), job.nodes[partner()].host,
		  strerror(-err),
		  ship.is_behind ? "going on unprotected" : "no other node can witness that, so changes are refused");
}

static void await_grace(void)
{
	if ((link_error() == -EHOSTDOWN || link_error() == -ESHUTDOWN) && !ship.is_stopped)
		fiber_sleep(GRACE_NS);
}

/* The partner will lack something, for the reason `err`. Returns as mirror_send(). */
static int fall_behind(int err)
{
	link_break(err);
	mutex_lock(&ship.deciding);
	if (is_holding()) {
		await_grace();
		give_up_copy(err);
	}
	mutex_unlock(&ship.deciding);
	return gate_check();
}

/* Commits are sent again by the next link, so one that comes in time spares the copy. */
static void go_on_without_link(void)
{
	mutex_lock(&ship.deciding);
	if (is_holding())
		await_grace();
	if (is_holding() && link_state() == LINK_DOWN)
		give_up_copy(link_error());
	mutex_unlock(&ship.deciding);
}

/* The first in line sends what has gathered, and most of those behind it then find that done. */
static void wait_at_gate(void)
{
	const uint64_t commits = link_commits();

	mutex_lock(&ship.turn);
	while (is_holding() && !link_has(commits))
		if (link_state() == LINK_DOWN)
			go_on_without_link();
		else
			link_advance();
	mutex_unlock(&ship.turn);
}

static bool carries_data(void)
{
	return link_state() == LINK_UP && ship.data_link == link_id();
}

bool mirror_is_linked(void)
{
	return !ship.is_behind || carries_data();
}

int mirror_send(uint32_t op, struct rpc *call)
{
	int err;

	while (is_holding() && link_state() != LINK_DOWN && !carries_data())
		waitq_wait(&ship.changed, NO_DEADLINE);
	if (!carries_data())
		return is_holding() ? fall_behind(link_error()) : gate_check();
	err = rpc_call(partner(), op, call);
	return err < 0 ? fall_behind(call->delivery == RPC_ANSWERED ? err : -EHOSTDOWN) : gate_check();
}

/* The gate holds again before the copy can be taken for current. */
static int declare_whole(uint64_t link)
{
	int err = -ECONNRESET;

	mutex_lock(&ship.deciding);
	if (link_id() == link) {
		ship.is_behind = false;
		err = job.stands_in ? 0 : link_set_edition(ship.edition);
	}
	mutex_unlock(&ship.deciding);
	return err;
}

static void make_whole(uint64_t link)
{
	const int err = mirror_catch_up_data && !job.stands_in ? mirror_catch_up_data() : 0;

	if (err && link_id() == link && !ship.is_stopped)
		link_break(node_is_lost(partner()) ? -EHOSTDOWN : err);
	if (err || declare_whole(link))
		return;
	if (ship.whole_link || ship.has_failed)
		log_info("the second copy on node %u (%s) is current", partner(), job.nodes[partner()].host);
	ship.whole_link = link;
	ship.has_failed = false;
	waitq_wake_all(&ship.changed);
}

/* It may wait for whoever is at the gate, which may wait for the next link. So another fiber opens that. */
static void keep_whole(void *arg)
{
	(void)arg;
	for (;;) {
		while (link_state() != LINK_UP || carries_data())
			waitq_wait(&ship.changed, NO_DEADLINE);
		ship.data_link = link_id();
		waitq_wake_all(&ship.changed);
		make_whole(ship.data_link);
	}
}

static bool has_to_tell(void)
{
	return ship.has_news && !is_holding();
}

/* The partner or a witness may have been away, or rebuilt. */
static void tell_again(void)
{
	mutex_lock(&ship.deciding);
	if (ship.is_behind && !ship.is_stopped)
		tell_floor();
	else if (gate.is_cut_off && link_state() == LINK_DOWN)
		give_up_copy(link_error());
	mutex_unlock(&ship.deciding);
}

static void pause_after_failure(int64_t spent_ns)
{
	const int64_t pause_ns = link_error() == -EHOSTDOWN ? 0 : MIN(RETRY_SHARE * spent_ns, LONGEST_PAUSE_NS);

	if (node_is_lost(partner()) && !has_to_tell())
		waitq_wait(&ship.news, NO_DEADLINE);
	else
		waitq_wait(&ship.news, monotonic_ns() + MAX(pause_ns, RETRY_NS));
}

/* Returns when it has ended, and whether it had made the copy whole. */
static bool run_link(void)
{
	uint64_t link;

	if (link_open())
		return false;
	link = link_id();
	gate.is_cut_off = false;
	waitq_wake_all(&ship.changed);
	while (link_id() == link)
		waitq_wait(&ship.changed, NO_DEADLINE);
	return ship.whole_link == link;
}

static void keep_linked(void *arg)
{
	(void)arg;
	while (!ship.is_stopped) {
		int64_t began_ns;

		if (has_to_tell())
			tell_again();
		began_ns = monotonic_ns();
		ship.has_failed = !run_link() && link_state() == LINK_DOWN;
		if (ship.has_failed)
			pause_after_failure(monotonic_ns() - began_ns);
	}
}

static void on_link_ended(void)
{
	waitq_wake_all(&ship.changed);
	if (link_state() == LINK_WANTED)
		waitq_wake_all(&ship.news);
}

static void on_lost(uint32_t node)
{
	if (node == partner())
		link_break(-EHOSTDOWN);
}

/* This comes before any of the node's requests, which must find the gate at work. */
static void on_returned(uint32_t node)
{
	for (size_t i = 0; i < ship.nr_told && !ship.is_stopped; i++) {
		if (ship.told[i] != node)
			continue;
		gate.is_cut_off = false;
		ship.has_news = true;
		waitq_wake_all(&ship.news);
		if (node == partner() && link_state() == LINK_DOWN)
			link_want();
	}
}

static void on_restarted(uint32_t node)
{
	if (node == partner() && !ship.is_stopped)
		link_want();
	on_returned(node);
}

void ship_start(void)
{
	static struct node_hooks hooks = { .lost = on_lost, .returned = on_returned, .restarted = on_restarted };

	ship.told[0] = partner_of(job.self, job.nr_nodes);
	ship.nr_told = 1 + witnesses_of(job.self, job.nr_nodes, ship.told + 1);
	ship.edition = ((uint64_t)job.epoch << 48) + ((uint64_t)job.incarnation << 24);
	link_start(on_link_ended);
	nodes_watch(&hooks);
	gate.wait = wait_at_gate;
	fiber_spawn(keep_linked, NULL);
	fiber_spawn(keep_whole, NULL);
}

void ship_stop(void)
{
	ship.is_stopped = true;
	if (gate.wait && link_state() == LINK_WANTED)
		link_break(-ESHUTDOWN);
	gate_pass();
}

enum protection mirror_protection(int *err)
{
	*err = link_error();
	if (gate.is_cut_off)
		return CUT_OFF;
	if (link_state() == LINK_UP && ship.whole_link == link_id())
		return PROTECTED;
	/* The attempts on a partner that keeps failing are no news. */
	return link_state() == LINK_DOWN || (ship.has_failed && *err != -EHOSTDOWN && *err != -ESHUTDOWN) ? UNPROTECTED
													  : CATCHING_UP;
}

bool mirror_is_protected(void)
{
	int err;

	return mirror_protection(&err) == PROTECTED;
}

int mirror_await_protected(void)
{
	while (!mirror_is_protected() && link_state() != LINK_DOWN)
		waitq_wait(&ship.changed, NO_DEADLINE);
	return mirror_is_protected() ? 0 : link_error();
}
