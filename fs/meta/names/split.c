#include "fs/meta/names/split.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/base/crash.h"
#include "fs/base/log.h"
#include "fs/base/table.h"
#include "fs/db/journal.h"
#include "fs/meta/coherence/lease.h"
#include "fs/meta/inode.h"
#include "fs/meta/names/entry.h"
#include "fs/meta/names/pending.h"
#include "fs/meta/names/shard.h"
#include "fs/meta/names/tally.h"
#include "fs/net/broadcast.h"
#include "fs/proto/protocol.h"

/* A directory splits when so many nodes have made so many changes in so short a time. A split calls every node. */
#define CROWD_NODES 8
#define CROWD_CHANGES (128 + job.nr_nodes / 4)
#define CROWD_NS (10 * NS_PER_S)
/* What is staged in is listed more often than it is filled, and that is cheaper in one place. */
#define STAGED_PER_CHANGE 16
#define NR_CROWDS 1024

#define PAGE_BYTES (32 * KIB)
#define DRAIN_PAUSE_NS NS_PER_MS
#define FIRST_RETRY_NS NS_PER_S
#define MOST_DOUBLINGS 8

/* Who has changed a directory lately. */
struct crowd {
	uint64_t dir;
	int64_t since_ns;
	uint32_t weight, nr_nodes, nodes[CROWD_NODES];
};

/* A directory that a fiber is splitting, or clearing up after. */
struct split {
	struct table_link by_dir;
	uint64_t attempt;
	struct share *hold; /* NULL once changes go on */
	struct lease *names;
	struct timer patience;
	int64_t deadline_ns;
	struct name_holder *holders;
	size_t nr_holders;
};

static struct {
	struct crowd crowds[NR_CROWDS];
	struct table running;
	uint64_t last_attempt;
	unsigned int nr_failures; /* in a row */
	unsigned long test_changes;
} splits;

/* At every node */

/* Returns 0 once the record is that of `req`'s attempt. Home's own entries are the originals. */
static int join_attempt(const struct split_req *req, struct shard *shard)
{
	int err = shard_get(req->dir, shard);

	if (unless_absent(err))
		return err;
	if (!err && (shard->is_final || shard->attempt >= req->attempt))
		return shard->is_final || shard->attempt > req->attempt ? -ESTALE : 0;
	while ((err = shard_prune(req->dir, false)) > 0)
		continue;
	*shard = (struct shard){ .attempt = req->attempt };
	return err ? err : shard_save(req->dir, shard, true);
}

static int take_entries(const struct split_req *req, const char *rows, size_t len)
{
	struct shard shard;
	int err = join_attempt(req, &shard);

	if (err || (err = db_begin(DB_GROWS)))
		return err;
	while (len && !err) {
		char name[NAME_BYTES + 1];
		struct listed listed;

		err = listed_unpack(&rows, &len, &listed, name);
		if (!err && shard_of(listed.cookie, job.nr_nodes) == job.self)
			entry_set(req->dir, name, (struct entry){ .ino = listed.ino, .type = listed.type });
	}
	if (err) {
		db_abort();
		return err;
	}
	crash_point("split-taking");
	err = db_commit();
	crash_point("split-taken");
	return err;
}

static int take_holders(uint64_t dir, const char *rows, size_t len)
{
	struct name_holder holder;

	for (; len >= sizeof(holder); rows += sizeof(holder), len -= sizeof(holder)) {
		memcpy(&holder, rows, sizeof(holder));
		if (holder.node >= 2 * job.nr_nodes || holder.hash < FIRST_COOKIE || holder.hash > INT64_MAX)
			return -EPROTO;
		if (shard_of(holder.hash, job.nr_nodes) == job.self)
			lease_force_name(dir, holder.hash, holder.node, holder.for_ms * NS_PER_MS);
	}
	return 0;
}

static int make_final(const struct split_req *req)
{
	struct shard shard;
	const int err = shard_get(req->dir, &shard);

	if (err || shard.attempt != req->attempt)
		return unless_absent(err);
	dir_learn_split(req->dir, true);
	shard.is_final = true;
	crash_point("split-told");
	return shard_save(req->dir, &shard, false);
}

static int drop(const struct split_req *req)
{
	struct shard shard;
	int err = shard_get(req->dir, &shard);

	if (err || shard.attempt > req->attempt)
		return unless_absent(err);
	while ((err = shard_prune(req->dir, false)) > 0)
		continue;
	crash_point("split-dropping");
	dir_learn_split(req->dir, false);
	tally_forget_announced(req->dir);
	return err ? err : shard_delete(req->dir);
}

static int serve_split(struct rpc *call)
{
	const struct split_req *req = call->req;

	if (home_is_here(req->dir))
		return 0;
	switch (req->action) {
	case SPLIT_ENTRIES:
		return take_entries(req, call->in, call->in_len);
	case SPLIT_HOLDERS:
		return take_holders(req->dir, call->in, call->in_len);
	case SPLIT_FLUSH:
		return journal_sync();
	case SPLIT_FINAL:
		return make_final(req);
	case SPLIT_DROP:
		return drop(req);
	default:
		return -EPROTO;
	}
}

/* At home */

static int serve_is_split(struct rpc *call)
{
	return dir_is_split(((const struct ino_req *)call->req)->ino);
}

static void release(struct split *split)
{
	if (split->hold)
		pending_end(split->hold);
	if (split->names)
		lease_unbar(split->names);
	split->hold = NULL;
	split->names = NULL;
	timer_cancel(&split->patience);
}

static void on_patience_over(struct timer *timer)
{
	release(container_of(timer, struct split, patience));
}

/* A silent node holds changes up for as long as it would with a lease. A job that is only slow gets longer next time.
 */
static int renew_patience(struct split *split)
{
	if (!split->hold)
		return -ETIMEDOUT;
	timer_set(&split->patience, MIN(awake_ns() + (LEASE_NS << MIN(splits.nr_failures, 1)), split->deadline_ns),
		  on_patience_over);
	return 0;
}

/* `call` has the nodes and the payload. */
static int tell(const struct split *split, enum split_action action, struct broadcast_call call)
{
	const struct split_req req = { split->by_dir.key, split->attempt, .action = action };
	struct broadcast broadcast = broadcast_begin();
	int err = 0;

	call.op = OP_SPLIT;
	call.req = &req;
	broadcast_call(&broadcast, &call);
	for (uint32_t node = call.first; node < call.end && !err; node++)
		err = broadcast.nodes[node].result;
	broadcast_end(&broadcast);
	return err;
}

static int tell_all(const struct split *split, enum split_action action)
{
	return tell(split, action, (struct broadcast_call){ .end = job.nr_nodes });
}

/* Each node gets at least one page, from which it takes what is in its range. */
static int send_entries(struct split *split)
{
	struct list_req req = { .dir = split->by_dir.key, .most = UINT32_MAX };
	struct rpc page = { .out = xmalloc(PAGE_BYTES), .out_cap = PAGE_BYTES };
	bool ends = false;
	int err = 0;

	while (!err && !ends) {
		struct broadcast_call call = { .first = shard_of(req.cookie, job.nr_nodes), .in = page.out };

		page.out_len = 0;
		err = MIN(entry_list(&req, &page, false, &ends, &req.cookie), 0);
		call.in_len = page.out_len;
		call.end = ends ? job.nr_nodes : shard_of(req.cookie, job.nr_nodes) + 1;
		err = err ? err : tell(split, SPLIT_ENTRIES, call);
		err = err ? err : renew_patience(split);
	}
	free(page.out);
	return err;
}

static void add_holder(void *arg, uint64_t hash, uint32_t node, int64_t for_ns)
{
	struct split *split = arg;

	if (!(split->nr_holders & (split->nr_holders - 1)))
		split->holders = xrealloc(split->holders, (2 * split->nr_holders + 1) * sizeof(*split->holders));
	split->holders[split->nr_holders++] = (struct name_holder){ hash, node, (uint32_t)howmany(for_ns, NS_PER_MS) };
}

static int by_hash(const void *a, const void *b)
{
	const uint64_t left = ((const struct name_holder *)a)->hash, right = ((const struct name_holder *)b)->hash;

	return (left > right) - (left < right);
}

static int send_holders(struct split *split)
{
	const size_t most = PAGE_BYTES / sizeof(*split->holders);
	int err = 0;

	if (split->nr_holders)
		qsort(split->holders, split->nr_holders, sizeof(*split->holders), by_hash);
	for (size_t done = 0; done < split->nr_holders && !err; done += most) {
		const struct name_holder *page = split->holders + done;
		const size_t count = MIN(split->nr_holders - done, most);

		err = tell(split, SPLIT_HOLDERS,
			   (struct broadcast_call){ .in = page,
						    .in_len = count * sizeof(*page),
						    .first = shard_of(page[0].hash, job.nr_nodes),
						    .end = shard_of(page[count - 1].hash, job.nr_nodes) + 1 });
		err = err ? err : renew_patience(split);
	}
	return err;
}

/* The step that removes a directory conflicts with every change in it. */
static int hold_changes(struct split *split)
{
	const uint64_t dir = split->by_dir.key;
	const struct txn_req req = { .coordinator = job.self, .decider = job.self };

	if (pending_is_held(&(struct step){ .kind = STEP_LINK, .ino = dir }))
		return -EAGAIN;
	split->hold = pending_add(&req, &(struct step){ .kind = STEP_UNLINK, .ino = dir }, 1);
	split->deadline_ns = awake_ns() + job.timeout_ns;
	renew_patience(split);
	while (split->hold && pending_changes_entries(dir))
		fiber_sleep(DRAIN_PAUSE_NS);
	if (split->hold)
		split->names = lease_bar_names(dir, add_holder, split);
	return renew_patience(split);
}

static int commit(const struct split *split)
{
	const uint64_t dir = split->by_dir.key;
	struct inode inode;
	struct shard own;
	int err = inode_get(dir, &inode);

	if (err || !inode.attr.nlink || (err = db_begin(DB_FREES)))
		return err ? err : -ENOENT;
	own = (struct shard){ split->attempt, inode.attr.version, .subdirs = (int32_t)inode.attr.nlink - 2 };
	shard_put(dir, &own);
	inode.flags |= INODE_SPLIT;
	inode_put(&inode);
	crash_point("split-sent");
	err = db_commit();
	if (err)
		return err;
	log_info("directory %" PRIu64 " is split over all nodes", dir);
	crash_point("split-recorded");
	dir_set_split(dir, true);
	tally_create(dir, &own);
	return 0;
}

static int try_to_split(struct split *split)
{
	int err = shard_save(split->by_dir.key, &(struct shard){ .attempt = split->attempt }, true);

	crash_point("split-begun");
	err = err ? err : hold_changes(split);
	err = err ? err : send_entries(split);
	err = err ? err : send_holders(split);
	/* What fsync has promised of the originals holds for the copies. */
	if (!err && journal_is_begun())
		err = tell_all(split, SPLIT_FLUSH);
	err = err ? err : renew_patience(split);
	return err ? err : commit(split);
}

/* Only saves the nodes a question, and tells a rescue that has lost the home which entries count. */
static void announce(struct split *split)
{
	struct shard own;

	if (!tell_all(split, SPLIT_FINAL) && !shard_get(split->by_dir.key, &own) && !own.is_final) {
		own.is_final = true;
		shard_save(split->by_dir.key, &own, false);
	}
}

static uint32_t first_lost_node(void)
{
	for (uint32_t node = 0; node < job.nr_nodes; node++)
		if (node_is_lost(node))
			return node;
	return NO_NODE;
}

static void pause_after_failure(unsigned int nr_failures)
{
	if (first_lost_node() != NO_NODE)
		node_pause(first_lost_node());
	else
		fiber_sleep(FIRST_RETRY_NS << MIN(nr_failures, MOST_DOUBLINGS));
}

/* Deletes what the outcome has made needless: the originals; or the copies, also once the directory is removed. */
static void clear_up(void *arg)
{
	struct split *split = arg;
	const uint64_t dir = split->by_dir.key;
	unsigned int nr_failures = 0;

	if (dir_is_split(dir) && !shard_is_final(dir))
		announce(split);
	release(split);
	crash_point("split-announced");
	while (dir_is_split(dir) && shard_prune_home(dir))
		pause_after_failure(nr_failures++);
	/* After a power cut, the directory must not be split still, with its shards gone. */
	while (!dir_is_split(dir) && (journal_sync_if_begun() || tell_all(split, SPLIT_DROP) || shard_delete(dir)))
		pause_after_failure(nr_failures++);
	table_remove(&splits.running, &split->by_dir);
	free(split->holders);
	free(split);
}

static void split_and_clear_up(void *arg)
{
	struct split *split = arg;
	const int err = try_to_split(split);

	if (!err) {
		splits.nr_failures = 0;
	} else {
		log_info("directory %" PRIu64 " stays whole for now: %s", split->by_dir.key, strerror(-err));
		release(split);
		/* The directory is not tried again meanwhile. */
		pause_after_failure(splits.nr_failures++);
	}
	clear_up(split);
}

static void start(uint64_t dir, uint64_t attempt, void (*work)(void *split))
{
	struct split *split;

	if (table_find(&splits.running, dir, 0, struct split, by_dir))
		return;
	split = xcalloc(1, sizeof(*split));
	split->attempt = attempt;
	table_insert(&splits.running, &split->by_dir, dir, 0);
	fiber_spawn(work, split);
}

static void start_clearing_up(uint64_t dir)
{
	struct shard own;

	if (!shard_get(dir, &own))
		start(dir, own.attempt, clear_up);
}

/* Returns whether there is a crowd now, and then starts to count afresh. */
static bool join_crowd(uint64_t dir, const struct txn_req *req)
{
	struct crowd *crowd = &splits.crowds[table_hash(dir, 0) % NR_CROWDS];
	const int64_t now = monotonic_ns();
	uint32_t at = 0;

	if (crowd->dir != dir && req->coordinator == job.self)
		return false;
	if (crowd->dir != dir || crowd->since_ns < now - CROWD_NS)
		*crowd = (struct crowd){ .dir = dir, .since_ns = now };
	while (at < crowd->nr_nodes && crowd->nodes[at] != req->coordinator)
		at++;
	if (at == crowd->nr_nodes && at < CROWD_NODES)
		crowd->nodes[crowd->nr_nodes++] = req->coordinator;
	crowd->weight += req->from_kernel ? STAGED_PER_CHANGE : 1;
	if (crowd->nr_nodes < CROWD_NODES || crowd->weight < CROWD_CHANGES * STAGED_PER_CHANGE)
		return false;
	crowd->dir = 0;
	return true;
}

/* The backing directory's names are brought in at home, so all of them must be there first. */
static bool should_split(uint64_t dir, const struct txn_req *req)
{
	struct inode inode;

	if (!splits.test_changes && (job.nr_nodes < CROWD_NODES || !join_crowd(dir, req)))
		return false;
	return !inode_get(dir, &inode) && !(inode.flags & INODE_UNLISTED) && inode.attr.version > splits.test_changes &&
	       first_lost_node() == NO_NODE && !job.stands_in;
}

void split_consider(const struct step *step, const struct txn_req *req)
{
	if (step->kind == STEP_ENTRY && !held_as_shard(step->dir) && should_split(step->dir, req))
		start(step->dir, (uint64_t)job.incarnation << ID_COUNTER_BITS | ++splits.last_attempt,
		      split_and_clear_up);
	if (step->kind == STEP_UNLINK && dir_is_split(step->ino)) {
		dir_set_split(step->ino, false);
		tally_destroy(step->ino);
		start_clearing_up(step->ino);
	}
}

static int load(uint64_t dir)
{
	struct inode inode = { 0 };
	struct shard shard = { 0 };
	const int err = home_is_here(dir) ? inode_get(dir, &inode) : shard_get(dir, &shard);

	if (err)
		return err == -ESTALE ? 0 : err;
	dir_set_split(dir, inode.flags & INODE_SPLIT || shard.is_final);
	if (home_is_here(dir) && dir_is_split(dir))
		tally_create(dir, NULL);
	return 0;
}

int split_serve(void)
{
	const char *changes = getenv("STAGEFS_TEST_SPLIT");
	uint64_t dir = 0;
	int err;

	splits.test_changes = changes ? strtoul(changes, NULL, 10) : 0;
	rpc_serve(OP_SPLIT, serve_split);
	rpc_serve(OP_IS_SPLIT, serve_is_split);
	do
		err = shard_next(&dir);
	while (!err && !(err = load(dir)));
	return unless_absent(err);
}

void split_recover(void)
{
	for (uint64_t dir = 0; !shard_next(&dir);)
		if (home_is_here(dir))
			start_clearing_up(dir);
}
