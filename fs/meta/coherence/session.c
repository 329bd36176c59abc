#include "fs/meta/coherence/session.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/log.h"
#include "fs/cluster/tree.h"
#include "fs/loop/loop.h"
#include "fs/meta/coherence/term.h"
#include "fs/net/multicast.h"

#define OVERDUE_NS (job.timeout_ns / 3)
#define REMIND_WIDTH 1024
#define OUTWAIT_WIDTH 64

struct home_session {
	uint32_t node;
	long nr_opens;
	int64_t heard_ns;
	struct timer overdue;
	bool checking;
	uint64_t epoch;
	uint64_t last_serial, live_serial; /* the highest that has come, and the one that may still be carried out */
	bool suspended;
	enum locks_fate locks;
	/* What the node has listed so far. */
	struct holding *rows;
	size_t nr_rows;
	struct mutex restoring;
};

static struct {
	struct session_parts parts;
	struct home_session **all;
	uint32_t nr_in_use;
	bool rejoined, in_grace;
	struct waitq changed;
} sessions;

static struct home_session *session_of(uint32_t node)
{
	struct home_session *session;

	if (!sessions.all)
		sessions.all = xcalloc(job.nr_nodes, sizeof(void *));
	if (sessions.all[node])
		return sessions.all[node];
	session = sessions.all[node] = xcalloc(1, sizeof(*session));
	session->node = node;
	/* No epoch of an earlier daemon's may fit. */
	session->epoch = (uint64_t)realtime_ns();
	session->suspended = sessions.rejoined && node != job.self;
	session->locks = session->suspended ? LOCKS_FORGOTTEN : LOCKS_KEPT;
	return session;
}

static void suspend(struct home_session *session)
{
	session->suspended = true;
	session->epoch++;
	session->live_serial = 0;
	free(session->rows);
	session->rows = NULL;
	session->nr_rows = 0;
	sessions.parts.end_waits(session->node);
	waitq_wake_all(&sessions.changed);
}

static void lose_locks(struct home_session *session)
{
	suspend(session);
	session->locks = LOCKS_LOST;
	sessions.parts.restore_locks(session->node, NULL, 0);
}

/* Does nothing if the node has begun to restore its session meanwhile, since that replaces them. */
static void drop_opens(void *arg)
{
	struct home_session *session = arg;
	uint64_t epoch = session->epoch;

	mutex_lock(&session->restoring);
	if (session->suspended && session->epoch == epoch)
		sessions.parts.restore_opens(session->node, NULL, 0);
	mutex_unlock(&session->restoring);
}

static void expire(struct home_session *session)
{
	if (session->locks != LOCKS_LOST)
		log_warning("node %u (%s) has lost its locks here", session->node, job.nodes[session->node].host);
	lose_locks(session);
	if (node_state(session->node) == NODE_DEAD)
		drop_opens(session);
}

static void on_overdue(struct timer *timer);

/* Silence is judged by the call, so that a pause of this node does not count against the other. */
static void check(void *arg)
{
	struct home_session *session = arg;
	int64_t heard_ns = session->heard_ns;
	bool cannot_renew = rpc_ask(session->node, OP_REMIND, NULL, NULL) == -EHOSTUNREACH;

	if ((cannot_renew || node_is_lost(session->node)) && session->heard_ns == heard_ns)
		fiber_sleep(heard_ns + job.timeout_ns - monotonic_ns());
	if ((cannot_renew || node_is_lost(session->node)) && session->heard_ns == heard_ns)
		expire(session);
	session->checking = false;
	if (session->nr_opens && (!node_is_lost(session->node) || session->locks != LOCKS_LOST))
		timer_set(&session->overdue, monotonic_ns() + OVERDUE_NS, on_overdue);
}

static void on_overdue(struct timer *timer)
{
	struct home_session *session = container_of(timer, struct home_session, overdue);

	if (monotonic_ns() < session->heard_ns + OVERDUE_NS) {
		timer_set(timer, session->heard_ns + OVERDUE_NS, on_overdue);
	} else if (!session->checking) {
		session->checking = true;
		fiber_spawn(check, session);
	}
}

static void watch(struct home_session *session)
{
	if (session->nr_opens && !timer_is_set(&session->overdue))
		timer_set(&session->overdue, session->heard_ns + OVERDUE_NS, on_overdue);
}

void session_count_opens(uint32_t node, int more)
{
	struct home_session *session;

	if (node == job.self)
		return;
	session = session_of(node);
	sessions.nr_in_use -= session->nr_opens != 0;
	session->nr_opens += more;
	sessions.nr_in_use += session->nr_opens != 0;
	if (session->nr_opens)
		watch(session);
	else
		timer_cancel(&session->overdue);
}

int session_admit(uint32_t node)
{
	struct home_session *session = session_of(node);

	while (sessions.in_grace && !session->suspended)
		waitq_wait(&sessions.changed, NO_DEADLINE);
	if (node != job.self && !session->suspended)
		session->heard_ns = monotonic_ns();
	return session->suspended ? -ENOLINK : 0;
}

int session_admit_once(uint32_t node, uint64_t serial)
{
	struct home_session *session = session_of(node);
	const int err = session_admit(node);

	if (err || !serial)
		return err;
	if (serial > session->last_serial) {
		session->last_serial = session->live_serial = serial;
		return 0;
	}
	if (serial == session->live_serial)
		session->live_serial = 0;
	return -EALREADY;
}

int session_check_serial(uint32_t node, uint64_t serial)
{
	return !serial || serial == session_of(node)->live_serial ? 0 : -EALREADY;
}

uint64_t session_epoch(uint32_t node)
{
	return session_of(node)->epoch;
}

void session_suspend(uint32_t node)
{
	suspend(session_of(node));
}

void session_outwait(uint32_t node)
{
	struct home_session *session = session_of(node);
	int64_t left_ns = session->heard_ns + SESSION_LEASE_NS + SESSION_RENEW_NS / 2 - monotonic_ns();

	if (node == job.self)
		return;
	suspend(session);
	if (left_ns > 0)
		fiber_sleep(left_ns);
}

static int outwait_one(void *nodes, size_t i)
{
	session_outwait(((const uint32_t *)nodes)[i]);
	return 0;
}

void session_tell(struct telling *telling, size_t count)
{
	uint32_t *nodes = xcalloc(count + 1, sizeof(*nodes));
	int *results = xcalloc(count + 1, sizeof(*results));
	size_t nr_told = 0, nr_failed = 0;

	for (size_t i = 0; i < count; i++)
		if (telling->nodes[i] != telling->spared)
			nodes[nr_told++] = telling->nodes[i];
	multicast_ask(nodes, nr_told, telling->op, telling->req, results, NULL);
	for (size_t i = 0, told = 0; i < count; i++) {
		const int result = telling->nodes[i] == telling->spared ? 0 : results[told++];

		if (result < 0)
			nodes[nr_failed++] = telling->nodes[i];
		if (result <= 0)
			telling->nodes[i] = NO_NODE;
	}
	fiber_each(nr_failed, OUTWAIT_WIDTH, outwait_one, nodes);
	free(results);
	free(nodes);
}

/* Returns whether so many nodes renew here that they should do so through relays. */
static int serve_keep(struct rpc *call)
{
	struct home_session *session = session_of(call->from);

	if (session->suspended)
		return -ENOLINK;
	session->heard_ns = monotonic_ns();
	return sessions.nr_in_use > wide_tree_fan_out();
}

static int serve_suspend(struct rpc *call)
{
	struct home_session *session = session_of(call->from);

	if (session->locks == LOCKS_FORGOTTEN && !sessions.in_grace)
		session->locks = LOCKS_LOST;
	suspend(session);
	session->last_serial = MAX(session->last_serial, ((const struct number_rep *)call->req)->value);
	session->heard_ns = monotonic_ns();
	*(struct suspend_rep *)call->rep = (struct suspend_rep){ .epoch = session->epoch, .locks = session->locks };
	return 0;
}

static bool take_rows(struct home_session *session, const struct holding *rows, size_t len)
{
	size_t count = len / sizeof(*rows);

	for (size_t i = 0; i < count; i++)
		if (!home_is_here(rows[i].lock.ino) || rows[i].pin > PIN_MAP || rows[i].pin_disk >= job.nr_disks)
			return false;
	session->rows = xrealloc(session->rows, (session->nr_rows + count + 1) * sizeof(*rows));
	if (count)
		memcpy(session->rows + session->nr_rows, rows, count * sizeof(*rows));
	session->nr_rows += count;
	return len % sizeof(*rows) == 0;
}

static bool lists_locks(const struct holding *rows, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (rows[i].lock.handle)
			return true;
	return false;
}

/* A node that cannot have its locks is sent back to the start, where it is told so until it has surely heard. */
static int restore(struct home_session *session, struct holding *rows, size_t count)
{
	bool too_late = session->locks == LOCKS_LOST || (session->locks == LOCKS_FORGOTTEN && !sessions.in_grace);
	uint64_t epoch = session->epoch;
	int err;

	if ((too_late && lists_locks(rows, count)) || !sessions.parts.restore_locks(session->node, rows, count)) {
		lose_locks(session);
		return -ENOLINK;
	}
	session->locks = LOCKS_KEPT;
	mutex_lock(&session->restoring);
	err = sessions.parts.restore_opens(session->node, rows, count);
	mutex_unlock(&session->restoring);
	if (err || session->epoch != epoch)
		return err ? err : -ENOLINK;
	session->suspended = false;
	session->heard_ns = monotonic_ns();
	watch(session);
	return 0;
}

static int serve_restore(struct rpc *call)
{
	const struct restore_req *req = call->req;
	struct home_session *session = session_of(call->from);
	struct holding *rows;
	size_t count;
	int err;

	if (!session->suspended || req->epoch != session->epoch)
		return -ENOLINK;
	if (!take_rows(session, call->in, call->in_len))
		return -EPROTO;
	if (req->more)
		return 0;
	rows = session->rows;
	count = session->nr_rows;
	session->rows = NULL;
	session->nr_rows = 0;
	err = restore(session, rows, count);
	free(rows);
	return err;
}

static void on_change(uint32_t node)
{
	if (sessions.all && sessions.all[node])
		watch(sessions.all[node]);
}

static void on_restart(uint32_t node)
{
	if (sessions.all && sessions.all[node]) {
		lose_locks(sessions.all[node]);
		fiber_spawn(drop_opens, sessions.all[node]);
	} else if (wide_tree_is_used()) {
		/* A relay may still hold the old daemon's first open. */
		suspend(session_of(node));
	}
}

static int remind(void *arg, size_t node)
{
	(void)arg;
	if (node != job.self && rpc_ask((uint32_t)node, OP_REMIND, NULL, NULL) && !node_is_lost((uint32_t)node))
		rpc_ask((uint32_t)node, OP_REMIND, NULL, NULL);
	return 0;
}

void session_rejoin(void)
{
	int64_t leases_end_ns = monotonic_ns() - job.vacant_ns + LEASE_NS + KERNEL_LETS_GO_NS;

	sessions.rejoined = sessions.in_grace = true;
	terms_rejoin();
	nodes_rejoin();
	rpc_hold(true);
	fiber_each(job.nr_nodes, REMIND_WIDTH, remind, NULL);
	fiber_sleep(leases_end_ns - monotonic_ns());
	sessions.in_grace = false;
	rpc_hold(false);
	waitq_wake_all(&sessions.changed);
}

bool sessions_are_known(void)
{
	return !sessions.in_grace;
}

bool sessions_may_be_hidden(void)
{
	for (uint32_t node = 0; sessions.rejoined && node < job.nr_nodes; node++)
		if (node_state(node) == NODE_SILENT && session_of(node)->locks == LOCKS_FORGOTTEN)
			return true;
	return false;
}

void session_serve(struct session_parts parts)
{
	static struct node_hooks hooks = { .lost = on_change, .returned = on_change, .restarted = on_restart };

	sessions.parts = parts;
	nodes_watch(&hooks);
	rpc_serve(OP_KEEP, serve_keep);
	rpc_serve(OP_SUSPEND, serve_suspend);
	rpc_serve(OP_RESTORE, serve_restore);
}
