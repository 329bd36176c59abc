/*
 * A handler may rightly take long (a lock, a large fsync), so the deadline is on silence: while calls wait for a node
 * it is pinged, and they fail when it has sent nothing for nearly the job's timeout. Silence is counted in ticks, so
 * that a pause of this node does not count against another.
 *
 * One system call may need several nodes in turn, and must not wait out a timeout for each. So a call that is held up
 * has the other nodes pinged too, and their silence is counted side by side in what is left of the timeout.
 *
 * One connection may get stuck while the other carries pings, as when a switch drops large frames. So a connection on
 * which calls wait in silence is pinged itself, and ended if that does not get through. Such a ping may have to wait
 * behind large requests, so the node says over the other connection whether it is still taking those in.
 *
 * A large job closes the connections that it has stopped using, so that no node collects some from every other.
 */
#include "fs/net/peer.h"

#include <sodium.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/base/log.h"
#include "fs/cluster/job.h"
#include "fs/cluster/tree.h"
#include "fs/loop/shortage.h"
#include "fs/net/conn.h"

#define TICK_NS MIN(job.timeout_ns / 20, NS_PER_S / 2)
#define QUIET_TICKS 2U
#define LOST_TICKS ((unsigned int)(job.timeout_ns / TICK_NS) - QUIET_TICKS - 1)
/* In a larger job, only silence has others pinged, and only those that we are connected to. */
#define SMALL_JOB_NODES 64
#define CHECK_WIDTH 256
/* A connection is closed after once to twice this time. Leases and sessions are renewed more often. */
#define IDLE_NS MIN(job.timeout_ns / 2, 5 * NS_PER_S)

#define FIRST_PAUSE_NS (20 * NS_PER_MS)
#define SILENT_PAUSE_NS NS_PER_S
/* A new daemon greets us by itself. */
#define DEAD_PAUSE_NS (30 * NS_PER_S)
/* Short, since the kernel sends its SYNs ever more rarely. */
#define PROBE_NS MIN(job.timeout_ns, 2 * NS_PER_S)
/* Once in a while a call gives the probe a moment, so that the first one after a node's return succeeds. */
#define AWAIT_PROBE_NS MIN(TICK_NS, 50 * NS_PER_MS)
#define AWAIT_PROBE_EVERY_NS (10 * AWAIT_PROBE_NS)

static struct {
	struct peer **all;
	struct list hooks;
	struct waitq returned;
	struct peer_calls calls;
	uint64_t boot;
	bool rejoined;
	int64_t swept_ns;
	struct timer idle;
} peers;

void peers_start(struct peer_calls calls)
{
	peers.calls = calls;
}

struct peer *peer_of(uint32_t node)
{
	struct peer *peer;

	if (!peers.all)
		peers.all = xcalloc(job.nr_nodes, sizeof(void *));
	if (peers.all[node])
		return peers.all[node];
	peer = peers.all[node] = xcalloc(1, sizeof(*peer));
	peer->node = node;
	peer->channels[0].peer = peer->channels[1].peer = peer;
	return peer;
}

static const struct peer *find(uint32_t node)
{
	return peers.all && node < job.nr_nodes ? peers.all[node] : NULL;
}

enum node_state node_state(uint32_t node)
{
	return find(node) ? find(node)->state : NODE_UP;
}

int64_t node_dead_for_ns(uint32_t node)
{
	return node_state(node) == NODE_DEAD ? monotonic_ns() - find(node)->lost_ns : 0;
}

bool node_is_quiet(uint32_t node)
{
	return find(node) && (find(node)->state != NODE_UP || find(node)->silent_ticks >= QUIET_TICKS);
}

bool node_stands_in(uint32_t node)
{
	return node == job.self ? job.stands_in : find(node) && find(node)->stands_in;
}

void nodes_watch(struct node_hooks *hooks)
{
	list_append(&peers.hooks, &hooks->link);
}

static bool is_usable(const struct conn *conn)
{
	return conn && !conn->broken;
}

static void hang_up(struct peer *peer)
{
	list_for_each(call, &peer->calls, struct peer_call, link)
		conn_break(call->conn);
	for (size_t i = 0; i < ARRAY_SIZE(peer->channels); i++)
		if (peer->channels[i].conn)
			conn_break(peer->channels[i].conn);
}

static void start_dialling(struct channel *channel);

static void lose(struct peer *peer, enum node_state state, const char *why)
{
	hang_up(peer);
	peer->silent_ticks = 0;
	start_dialling(&peer->channels[0]);
	if (peer->state >= state)
		return;
	log_error("cannot reach node %u (%s): %s", peer->node, job.nodes[peer->node].host, why);
	peer->state = state;
	peer->awaited_ns = peer->lost_ns = monotonic_ns();
	waitq_wake_all(&peer->changed);
	list_for_each(hooks, &peers.hooks, struct node_hooks, link)
		if (hooks->lost)
			hooks->lost(peer->node);
}

void node_pause(uint32_t node)
{
	waitq_wait(&peers.returned,
		   node_is_lost(node) ? NO_DEADLINE : monotonic_ns() + MIN(NS_PER_S, job.timeout_ns / 8));
}

void node_give_up(uint32_t node)
{
	if (node != job.self && node < job.nr_nodes && !node_is_lost(node))
		lose(peer_of(node), NODE_SILENT, "it was given up");
}

static void break_all(struct peer *peer)
{
	for (size_t i = 0; i < ARRAY_SIZE(peer->channels); i++) {
		if (peer->channels[i].conn)
			conn_break(peer->channels[i].conn);
		if (peer->channels[i].incoming)
			conn_break(peer->channels[i].incoming);
	}
}

void node_fence(uint32_t node, uint32_t epoch)
{
	/* As if killed: an orderly stop would go on writing, and a dead mount keeps programs off the bare directory. */
	if (node == job.self && epoch > job.epoch) {
		log_error("the job has given node %u up, so this daemon ends; its store is kept", node);
		_exit(1);
	}
	if (node == job.self || node >= job.nr_nodes || epoch <= job.nodes[node].epoch)
		return;
	job.nodes[node].epoch = epoch;
	break_all(peer_of(node));
	lose(peer_of(node), NODE_DEAD, "it was given up");
}

void peer_heard(struct peer *peer, int64_t now_ns)
{
	peer->heard_ns = now_ns;
	if (peer->state == NODE_UP)
		return;
	log_info("node %u (%s) is back", peer->node, job.nodes[peer->node].host);
	peer->state = NODE_UP;
	peer->silent_ticks = 0;
	waitq_wake_all(&peer->changed);
	waitq_wake_all(&peer->probe_wanted);
	waitq_wake_all(&peers.returned);
	list_for_each(hooks, &peers.hooks, struct node_hooks, link)
		if (hooks->returned)
			hooks->returned(peer->node);
}

static void ping(void *arg)
{
	struct peer *peer = arg;
	struct number_rep arriving = { 0 };

	peers.calls.ping(peer->node, &arriving);
	if (arriving.value)
		peer->channels[1].stuck_ticks = 0;
	peer->pinging = false;
}

void node_suspect(uint32_t node)
{
	struct peer *peer = node == job.self || node >= job.nr_nodes ? NULL : peer_of(node);

	if (!peer || peer->pinging || peer->state != NODE_UP)
		return;
	peer->pinging = true;
	fiber_spawn(ping, peer);
}

static bool was_just_heard(uint32_t node)
{
	const struct peer *peer = find(node);

	return node == job.self ||
	       (peer && is_usable(peer->channels[0].conn) && monotonic_ns() - peer->heard_ns < TICK_NS);
}

bool node_answers(uint32_t node)
{
	/* The first may only find that an old connection has ended. */
	return was_just_heard(node) || !peers.calls.ping(node, NULL) ||
	       (!node_is_lost(node) && !peers.calls.ping(node, NULL));
}

static int check_one(void *nodes, size_t i)
{
	uint32_t node = ((const uint32_t *)nodes)[i];

	return !node_is_lost(node) && node_answers(node) ? 0 : -EIO;
}

bool nodes_answer(const uint32_t *nodes, size_t count)
{
	size_t nr_unsure = 0;

	for (size_t i = 0; i < count; i++)
		nr_unsure += !node_is_lost(nodes[i]) && !was_just_heard(nodes[i]);
	return !fiber_each(count, MIN(nr_unsure, CHECK_WIDTH), check_one, (void *)nodes);
}

static void suspect_all(void)
{
	if (peers.swept_ns && monotonic_ns() - peers.swept_ns < job.timeout_ns / 2)
		return;
	peers.swept_ns = monotonic_ns();
	for (uint32_t node = 0; node < job.nr_nodes; node++)
		if (job.nr_nodes <= SMALL_JOB_NODES || (find(node) && is_usable(find(node)->channels[0].conn)))
			node_suspect(node);
}

/* Counts a tick for each call, and returns whether one that should be quick has just become slow. */
static bool age_calls(struct peer *peer)
{
	bool slow = false;

	list_for_each(call, &peer->calls, struct peer_call, link)
		slow |= ++call->ticks == QUIET_TICKS && !call->may_be_slow;
	return slow;
}

static void ping_channel(void *arg)
{
	struct channel *channel = arg;

	if (is_usable(channel->conn))
		peers.calls.ping_over(channel->peer, channel->conn);
	channel->pinging = false;
}

static bool is_waited_on(const struct channel *channel)
{
	list_for_each(call, &channel->peer->calls, struct peer_call, link)
		if (call->conn == channel->conn)
			return is_usable(channel->conn);
	return false;
}

static void count_stuck_tick(struct channel *channel)
{
	if (++channel->stuck_ticks >= LOST_TICKS) {
		log_error("node %u (%s) answers, but one connection to it carries nothing; ending that. Check the MTU",
			  channel->peer->node, job.nodes[channel->peer->node].host);
		conn_break(channel->conn);
	} else if (channel->stuck_ticks >= QUIET_TICKS) {
		node_suspect(channel->peer->node);
		if (!channel->pinging)
			fiber_spawn(ping_channel, channel);
		channel->pinging = true;
	}
}

/* Returns whether the node has sent anything since the last tick. */
static bool listen_to_channels(struct peer *peer)
{
	bool heard[ARRAY_SIZE(peer->channels)] = { false };

	for (size_t i = 0; i < ARRAY_SIZE(heard); i++)
		if (peer->channels[i].conn) {
			heard[i] = peer->channels[i].conn->heard;
			peer->channels[i].conn->heard = false;
		}
	for (size_t i = 0; i < ARRAY_SIZE(heard); i++)
		if (heard[i] || !is_waited_on(&peer->channels[i]))
			peer->channels[i].stuck_ticks = 0;
		else if (heard[!i])
			count_stuck_tick(&peer->channels[i]);
	return heard[0] || heard[1];
}

static void on_tick(struct timer *timer)
{
	struct peer *peer = container_of(timer, struct peer, tick);

	peer->silent_ticks = listen_to_channels(peer) ? 0 : peer->silent_ticks + 1;
	if (list_empty(&peer->calls) && !peer->nr_connecting) {
		peer->silent_ticks = 0;
		return;
	}
	if (((age_calls(peer) && job.nr_nodes <= SMALL_JOB_NODES) || peer->silent_ticks == QUIET_TICKS) &&
	    peer->state == NODE_UP)
		suspect_all();
	if (peer->silent_ticks >= LOST_TICKS)
		lose(peer, NODE_SILENT, "it does not answer");
	else if (peer->silent_ticks)
		node_suspect(peer->node);
	timer_set(timer, monotonic_ns() + TICK_NS, on_tick);
}

static void start_ticking(struct peer *peer)
{
	if (timer_is_set(&peer->tick))
		return;
	for (size_t i = 0; i < ARRAY_SIZE(peer->channels); i++)
		if (peer->channels[i].conn)
			peer->channels[i].conn->heard = false;
	timer_set(&peer->tick, monotonic_ns() + TICK_NS, on_tick);
}

void peer_add_call(struct peer *peer, struct peer_call *call)
{
	list_append(&peer->calls, &call->link);
	start_ticking(peer);
}

uint32_t peer_patient_until_ms(const struct peer *peer)
{
	int64_t passed_ns = monotonic_ns() - peer->clock_read_ns;
	const unsigned int ticks =
		MAX(peer->silent_ticks, MAX(peer->channels[0].stuck_ticks, peer->channels[1].stuck_ticks));
	int64_t left_ns = ((int64_t)LOST_TICKS - ticks - QUIET_TICKS) * TICK_NS;

	/* Its clock may run a little slower than ours. */
	return peer->clock_ms + (uint32_t)((passed_ns - passed_ns / 1024 + left_ns) / NS_PER_MS);
}

static bool is_wanted(const struct channel *channel)
{
	const struct peer *peer = channel->peer;

	return !is_usable(channel->conn) &&
	       (peer->state == NODE_UP ? peer->nr_connecting != 0 : channel == peer->channels);
}

/* Returns whether the channel had a connection that no call is using. The next call opens it again. */
static bool close_if_free(struct channel *channel)
{
	if (!channel->conn || !list_empty(&channel->peer->calls) || channel->peer->nr_connecting)
		return false;
	conn_break(channel->conn);
	conn_put(channel->conn);
	channel->conn = NULL;
	return true;
}

static bool close_one(void)
{
	for (uint32_t node = 0; node < job.nr_nodes; node++)
		for (size_t i = ARRAY_SIZE(peers.all[node]->channels); find(node) && i-- > 0;)
			if (close_if_free(&peers.all[node]->channels[i]))
				return true;
	return false;
}

static void close_idle(struct timer *timer)
{
	bool any_left = false;

	for (uint32_t node = 0; node < job.nr_nodes; node++)
		for (size_t i = 0; find(node) && i < ARRAY_SIZE(peers.all[node]->channels); i++) {
			struct channel *channel = &peers.all[node]->channels[i];

			if (!channel->used)
				close_if_free(channel);
			channel->used = false;
			any_left |= channel->conn != NULL;
		}
	if (any_left)
		timer_set(timer, monotonic_ns() + IDLE_NS, close_idle);
}

/* Returns false if the node has moved meanwhile, and so another fiber dials. */
static bool dial_once(struct channel *channel)
{
	struct peer *peer = channel->peer;
	unsigned int nr_moves = peer->nr_moves;
	int64_t deadline_ns = awake_ns() + (peer->state == NODE_UP ? job.timeout_ns : PROBE_NS);
	struct conn *conn;

	channel->connecting = true;
	conn = peers.calls.connect(peer, channel != peer->channels, deadline_ns);
	if (nr_moves != peer->nr_moves) {
		if (conn) {
			conn_break(conn);
			conn_put(conn);
		}
		return false;
	}
	channel->connecting = false;
	if (conn) {
		if (channel->conn)
			conn_put(channel->conn);
		channel->conn = conn;
		channel->overdue = false;
		channel->used = true;
		if (wide_tree_is_used() && !timer_is_set(&peers.idle))
			timer_set(&peers.idle, monotonic_ns() + IDLE_NS, close_idle);
		channel->stuck_ticks = 0;
		peer_heard(peer, monotonic_ns());
		waitq_wake_all(&peer->changed);
	} else if (errno == ECONNREFUSED || errno == EACCES) {
		lose(peer, NODE_DEAD, strerror(errno));
	} else if (errno == EPROTONOSUPPORT) {
		lose(peer, NODE_SILENT, strerror(errno));
	}
	return true;
}

/* Any other failure may pass, as when a link is down for a moment: the ticks decide when it has lasted too long. */
static void dial(void *arg)
{
	struct channel *channel = arg;
	struct peer *peer = channel->peer;

	/* A call that has taken the other channel does not wait for this one, but asks for one try. */
	if (channel->overdue && !is_wanted(channel) && !dial_once(channel))
		return;
	for (int64_t pause_ns = FIRST_PAUSE_NS; is_wanted(channel); pause_ns *= 2) {
		int64_t began_ns = monotonic_ns();

		if (!dial_once(channel))
			return;
		if (peer->state == NODE_UP)
			pause_ns = MIN(pause_ns, TICK_NS);
		else
			pause_ns = MIN(pause_ns, peer->state == NODE_DEAD ? DEAD_PAUSE_NS : SILENT_PAUSE_NS);
		if (is_wanted(channel))
			waitq_wait(&peer->probe_wanted, began_ns + pause_ns);
	}
	channel->dialling = false;
}

static void start_dialling(struct channel *channel)
{
	static struct reclaimer reclaimer = { .close_one = close_one, .is_costly = true };

	descriptors_add_reclaimer(&reclaimer);
	if (!channel->dialling)
		fiber_spawn(dial, channel);
	channel->dialling = true;
}

static void await_probe(struct peer *peer)
{
	int64_t now = monotonic_ns();

	if (now - peer->awaited_ns >= AWAIT_PROBE_EVERY_NS) {
		peer->awaited_ns = now + AWAIT_PROBE_NS;
		waitq_wake_all(&peer->probe_wanted);
	}
	if (now < peer->awaited_ns)
		waitq_wait(&peer->changed, peer->awaited_ns);
}

/*
 * Either node may lack the descriptor for a second connection. While the first answers pings, no silence would end the
 * wait; so a call whose own channel is overdue takes the other.
 */
static struct conn *choose_connection(struct peer *peer, bool bulk)
{
	struct channel *own = &peer->channels[bulk], *other = &peer->channels[!bulk];

	own->used = true;
	if (is_usable(own->conn))
		return own->conn;
	start_dialling(own);
	return own->overdue && is_usable(other->conn) ? other->conn : NULL;
}

struct conn *peer_connection(struct peer *peer, bool bulk)
{
	struct conn *conn = NULL;

	if (peer->state != NODE_UP)
		await_probe(peer);
	while (peer->state == NODE_UP && !(conn = choose_connection(peer, bulk))) {
		peer->nr_connecting++;
		start_ticking(peer);
		if (waitq_wait(&peer->changed, monotonic_ns() + QUIET_TICKS * TICK_NS))
			peer->channels[bulk].overdue = !is_usable(peer->channels[bulk].conn);
		peer->nr_connecting--;
	}
	if (conn)
		conn_get(conn);
	return conn;
}

void node_set_address(uint32_t node, const struct sockaddr_storage *address, socklen_t address_len)
{
	struct job_node *known = &job.nodes[node];
	struct peer *peer;

	if (known->address_len == address_len && !memcmp(&known->address, address, address_len))
		return;
	memcpy(&known->address, address, address_len);
	known->address_len = address_len;
	peer = peer_of(node);
	peer->nr_moves++;
	waitq_wake_all(&peer->probe_wanted);
	/* A try at a silent daemon may last a whole timeout. */
	for (size_t i = 0; i < ARRAY_SIZE(peer->channels); i++) {
		if (peer->channels[i].connecting)
			fiber_spawn(dial, &peer->channels[i]);
		peer->channels[i].connecting = false;
	}
}

void nodes_rejoin(void)
{
	peers.rejoined = true;
}

void peer_describe_self(const struct peer *to, struct hello_req *hello, bool bulk)
{
	const struct job_node *self = &job.nodes[job.self];

	while (!peers.boot)
		randombytes_buf(&peers.boot, sizeof(peers.boot));
	*hello = (struct hello_req){ .boot = peers.boot,
				     .rejoined = peers.rejoined,
				     .bulk = bulk,
				     .epoch = job.epoch,
				     .your_epoch = job.nodes[to->node].epoch,
				     .stands_in = job.stands_in };
	hello->address_len = MIN(self->address_len, (uint32_t)sizeof(hello->address));
	memcpy(hello->address, &self->address, hello->address_len);
}

static void note_restart(struct peer *peer, const struct hello_req *hello)
{
	struct sockaddr_storage address = { 0 };

	log_info("node %u (%s) has a new daemon", peer->node, job.nodes[peer->node].host);
	memcpy(&address, hello->address, hello->address_len);
	node_set_address(peer->node, &address, hello->address_len);
	break_all(peer);
	list_for_each(hooks, &peers.hooks, struct node_hooks, link)
		if (hooks->restarted)
			hooks->restarted(peer->node);
}

int peer_greeted(struct peer *peer, const struct hello_req *hello, struct conn *incoming)
{
	struct channel *channel = &peer->channels[hello->bulk != 0];
	bool restarted = hello->boot != peer->boot && (peer->boot || hello->rejoined);

	if (hello->address_len > sizeof(hello->address) || peer->node == job.self)
		return -EPROTO;
	if (job_is_mirrored()) {
		node_fence(job.self, hello->your_epoch);
		if (hello->epoch < job.nodes[peer->node].epoch)
			return -ESTALE;
		job.nodes[peer->node].epoch = hello->epoch;
	}
	peer->boot = hello->boot;
	peer->stands_in = hello->stands_in;
	if (restarted)
		note_restart(peer, hello);
	if (!incoming)
		return 0;
	/* The node has given up whatever is still on its way over the old one. */
	if (channel->incoming && channel->incoming != incoming)
		conn_break(channel->incoming);
	channel->incoming = incoming;
	peer_heard(peer, monotonic_ns());
	return 0;
}

void peer_incoming_closed(struct conn *conn)
{
	struct peer *peer = peer_of(conn->node);

	for (size_t i = 0; i < ARRAY_SIZE(peer->channels); i++)
		if (peer->channels[i].incoming == conn)
			peer->channels[i].incoming = NULL;
}

bool peer_bulk_is_arriving(struct peer *peer)
{
	struct conn *conn = peer->channels[1].incoming;
	const bool is_arriving = conn && (conn->heard || conn->nr_held);

	if (conn)
		conn->heard = false;
	return is_arriving;
}
