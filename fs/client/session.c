#include "fs/client/session.h"

#include <stdlib.h>

#include "fs/base/log.h"
#include "fs/client/epochs.h"
#include "fs/client/growth.h"
#include "fs/client/note.h"
#include "fs/client/pages.h"
#include "fs/client/revoke.h"
#include "fs/cluster/tree.h"
#include "fs/net/funnel.h"
#include "fs/proto/backing.h"
#include "fs/proto/lockset.h"
#include "fs/proto/timing.h"

#define ROWS_PER_CALL (RPC_MAX_PAYLOAD / sizeof(struct holding))
#define RETRY_NS (SESSION_RENEW_NS / 8)
/* The first try may only find that an old connection has ended. */
#define RENEW_TRIES 2

/* Home may have had news for us. A writer asks for its chunks again, and so waits for a truncation under way. */
static void distrust_caches(struct session *session)
{
	list_for_each(file, &session->files, struct open_file, session_link) {
		grant_revoke(file->ino);
		if (file->is_writer || has_backing())
			map_forget(&file->map);
		if (file->caches_pages && !file->leased.until_ns)
			open_file_repair(file, REPAIR_PAGES);
	}
}

static bool is_leased(struct session *session)
{
	if (session->until_ns && monotonic_ns() >= session->until_ns) {
		session->until_ns = 0;
		distrust_caches(session);
	}
	return session->until_ns != 0;
}

static void on_timer(struct timer *timer);

static void extend(struct session *session, int64_t asked_ns)
{
	session->until_ns = MAX(session->until_ns, asked_ns + SESSION_LEASE_NS);
	if (!timer_is_set(&session->timer) && !list_empty(&session->files))
		timer_set(&session->timer, asked_ns + SESSION_RENEW_NS, on_timer);
}

static int call_home(struct session *session, uint32_t op, struct rpc *call, bool through_relays)
{
	int64_t asked_ns = monotonic_ns();
	int result;

	session->nr_calls++;
	result = (through_relays ? funnel_call : rpc_call)(session->home, op, call);
	if (!--session->nr_calls)
		waitq_wake_all(&session->idle);
	if (call->delivery != RPC_ANSWERED || result == -ENOLINK || (result == -EIO && op == OP_LOCK))
		session->in_doubt = true;
	else if (result != -EIO)
		extend(session, asked_ns);
	return result;
}

static void lose_locks(struct session *session)
{
	list_for_each(file, &session->files, struct open_file, session_link) {
		list_for_each(lock, &file->locks, struct lock, link)
			list_for_each(handle, &file->locking, struct handle, locking_link)
				handle->lost_lock |= handle->id == lock->handle || handle->is_for_mapping;
		if (list_empty(&file->locks))
			continue;
		log_warning("locks on inode %llu are lost; their descriptors give EIO until they are closed",
			    (unsigned long long)file->ino);
		lockset_drop(&file->locks, job.self, 0);
		revoke_soon(file);
	}
}

static struct holding describe_file(struct open_file *file)
{
	file->leased.is_listed = true;
	return (struct holding){
		.lock.ino = file->ino,
		.written_ns = note_take(file->ino).written_ns,
		.writable = file->nr_writable != 0,
		.writes = file->is_writer,
		.caches = file->caches_pages,
		.pin = (uint8_t)file->pin,
		.pin_disk = (uint16_t)(file->pin ? file->pin_disk : 0),
		.by_kernel = file->growth.nr_kernel_handles != 0,
	};
}

static struct holding describe_lock(const struct open_file *file, const struct lock *lock)
{
	return (struct holding){ .lock = { .ino = file->ino,
					   .owner = lock->owner,
					   .handle = lock->handle,
					   .range = lock->range,
					   .is_flock = lock->is_flock } };
}

/* Returns how many rows there are. `rows` may be NULL. */
static size_t describe(struct session *session, struct holding *rows)
{
	size_t count = 0;

	list_for_each(file, &session->files, struct open_file, session_link) {
		if (!file->nr_handles)
			continue;
		if (rows)
			rows[count] = describe_file(file);
		count++;
		list_for_each(lock, &file->locks, struct lock, link) {
			if (rows)
				rows[count] = describe_lock(file, lock);
			count++;
		}
	}
	return count;
}

static int send_holdings(struct session *session, uint64_t epoch)
{
	size_t count = describe(session, NULL), sent = 0;
	struct holding *rows = xcalloc(count + 1, sizeof(*rows));
	int err;

	describe(session, rows);
	do {
		size_t part = MIN(count - sent, ROWS_PER_CALL);
		const struct restore_req req = { .epoch = epoch, .more = sent + part < count };
		struct rpc call = { .req = &req, .in = rows + sent, .in_len = part * sizeof(*rows) };

		err = rpc_call(session->home, OP_RESTORE, &call);
		sent += part;
	} while (!err && sent < count);
	free(rows);
	return err;
}

static int restore(struct session *session)
{
	int64_t asked_ns = monotonic_ns();
	struct suspend_rep rep;
	int err = rpc_ask(session->home, OP_SUSPEND, &(struct number_rep){ session->serial }, &rep);

	if (err)
		return err;
	while (session->nr_calls)
		waitq_wait(&session->idle, NO_DEADLINE);
	/* Unless the old daemon died during our lease, it may have given our locks away, and the new one cannot know.
	 */
	if (rep.locks != LOCKS_KEPT && (rep.locks == LOCKS_LOST || (!session->died_in_lease && !is_leased(session))))
		lose_locks(session);
	err = send_holdings(session, rep.epoch);
	if (err)
		return err;
	session->in_doubt = session->died_in_lease = false;
	distrust_caches(session);
	list_for_each(file, &session->files, struct open_file, session_link) {
		if (file->is_writer)
			open_file_watched(file);
		growth_distrust(file);
	}
	extend(session, asked_ns);
	return 0;
}

static int keep(struct session *session)
{
	const int result = call_home(session, OP_KEEP, &(struct rpc){ 0 }, session->is_one_of_many);

	session->is_one_of_many = result > 0;
	return MIN(result, 0);
}

static int renew(void *arg)
{
	struct session *session = arg;
	int err;

	for (int tries = 0;;) {
		err = session->in_doubt ? restore(session) : keep(session);
		if (err != -ENOLINK && (err != -EIO || node_is_lost(session->home) || ++tries == RENEW_TRIES))
			return err;
	}
}

static int renew_unless_good(void *arg)
{
	struct session *session = arg;

	return !session->in_doubt && is_leased(session) ? 0 : renew(session);
}

static void renew_in_background(void *arg)
{
	struct session *session = arg;

	group_commit_join(&session->renewals, renew, session);
	session->renewing = false;
	if (!list_empty(&session->files))
		timer_set(&session->timer, monotonic_ns() + RETRY_NS, on_timer);
}

/* Sleeps for good once the lease has lapsed and home is lost. */
static void on_timer(struct timer *timer)
{
	struct session *session = container_of(timer, struct session, timer);
	bool leased = is_leased(session);
	int64_t due_ns = session->until_ns - SESSION_LEASE_NS + SESSION_RENEW_NS;

	if (leased && !session->in_doubt && monotonic_ns() < due_ns) {
		timer_set(timer, due_ns, on_timer);
		return;
	}
	if (!session->renewing && !node_is_lost(session->home)) {
		session->renewing = true;
		fiber_spawn(renew_in_background, session);
	}
	if (leased)
		timer_set(timer, session->until_ns, on_timer);
}

bool session_is_leased(struct open_file *file)
{
	return !file->session || is_leased(file->session);
}

int session_check(struct open_file *file)
{
	struct session *session = file->session;
	int err = 0;

	while (!err && session && (!is_leased(session) || session->in_doubt))
		err = group_commit_join(&session->renewals, renew_unless_good, session);
	return err;
}

int64_t session_left_ns(const struct open_file *file)
{
	return MAX(file->session->until_ns - monotonic_ns(), 0);
}

int session_call(struct open_file *file, uint32_t op, struct rpc *call)
{
	struct session *session = file->session;
	int result = -ENOLINK;

	if (!session)
		return home_call(file->ino, op, call);
	while (result == -ENOLINK) {
		result = session->in_doubt ? session_check(file) : 0;
		if (!result)
			result = call_home(session, op, call, false);
	}
	return result;
}

int session_ask(struct open_file *file, uint32_t op, const void *req, void *rep)
{
	struct rpc call = { .req = req, .rep = rep };

	return session_call(file, op, &call);
}

int session_call_once(struct open_file *file, uint32_t op, struct rpc *call, uint64_t *serial, bool is_crowded)
{
	struct session *session = file->session;
	const bool is_relayed = is_crowded && session && !session->in_doubt && wide_tree_is_used();
	int result = -EALREADY;

	if (is_relayed) {
		*serial = ++session->serial;
		result = call_home(session, op, call, true);
		*serial = 0;
	}
	if (result != -EALREADY && result != -ENOLINK)
		return result;
	result = session_call(file, op, call);
	/* The copy that was relayed may have succeeded. */
	if (result == -EIO && is_relayed)
		session->in_doubt = true;
	return result;
}

int session_report(struct open_file *file)
{
	return call_home(file->session, OP_REPORT_OPEN, &(struct rpc){ .req = &(struct ino_req){ file->ino } }, false);
}

void session_doubt(struct open_file *file)
{
	file->session->in_doubt = true;
	open_file_repair(file, REPAIR_PAGES);
	timer_set(&file->session->timer, monotonic_ns(), on_timer);
}

/* Home misses a renewal. If we have nothing open, it has missed a close, or presumes an open. */
static int serve_remind(struct rpc *call)
{
	struct session *session = session_get(call->from);
	int err;

	session->in_doubt |= list_empty(&session->files);
	err = group_commit_join(&session->renewals, renew, session);
	return err && node_is_lost(session->home) ? -EHOSTUNREACH : err;
}

static void on_death(uint32_t node)
{
	struct session *session = session_find(node);

	if (session && is_leased(session))
		session->died_in_lease = true;
}

static void on_lost(uint32_t node)
{
	if (node_state(node) == NODE_DEAD)
		on_death(node);
}

static void on_return(uint32_t node)
{
	struct session *session = session_find(node);

	if (session && !list_empty(&session->files))
		timer_set(&session->timer, monotonic_ns(), on_timer);
}

static void on_restart(uint32_t node)
{
	on_death(node);
	if (session_find(node))
		session_find(node)->in_doubt = true;
}

void sessions_serve(void)
{
	static struct node_hooks hooks = { .lost = on_lost, .returned = on_return, .restarted = on_restart };

	nodes_watch(&hooks);
	rpc_serve(OP_REMIND, serve_remind);
}
