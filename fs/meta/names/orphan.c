/*
 * The inode's record goes first, so that nothing can open it any more. The record of the orphan goes last, when every
 * owner has dropped its object, so that a crash or a silent owner leaves the work to be found again.
 */
#include "fs/meta/names/orphan.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "fs/base/clock.h"
#include "fs/base/crash.h"
#include "fs/cluster/counters.h"
#include "fs/cluster/job.h"
#include "fs/db/db.h"
#include "fs/loop/expiry.h"
#include "fs/meta/file.h"
#include "fs/meta/layout/chunkmap.h"
#include "fs/meta/names/pending.h"
#include "fs/meta/sync.h"
#include "fs/net/rpc.h"
#include "fs/proto/protocol.h"

#define GRACE_NS (200 * NS_PER_MS)
#define BUSY_NS (500 * NS_PER_MS)
#define BUSY_PAUSE_NS (2 * NS_PER_MS)
#define BATCH 32
#define DROP_WIDTH 16
#define LOOK_AGAIN_NS (50 * NS_PER_MS)
#define FIRST_RETRY_NS (200 * NS_PER_MS)
#define LAST_RETRY_NS (60 * NS_PER_S)

struct orphan {
	struct expiry_link grace; /* then in `orphans.due` */
	uint64_t ino;
};

/* The objects that one volume drops. */
struct drop_request {
	uint32_t volume;
	size_t count;
	uint64_t inos[BATCH];
};

/* A request in a fiber of its own, which goes on alone if its node falls silent. */
struct runner {
	struct drop_request drop_request;
	bool done, left;
	struct waitq ended;
};

static void on_grace_over(struct expiry_link *item);

static struct {
	struct expiry graces;
	struct list due;
	struct group_commit purges;
	bool purge_planned;
} orphans = { .graces = { .life_ns = GRACE_NS, .expire = on_grace_over } };
/* After a failed request, all orphans are looked at again: when a lost node returns, or else after a pause. */
static struct {
	bool on_return;
	struct timer timer;
	int64_t pause_ns;
} retry;

static bool is_orphan(uint64_t ino)
{
	struct db_key key = db_key(ino, 0);
	struct db_bytes value;

	return !db_get(DB_ORPHANS, DB_BYTES(key), &value);
}

static bool has_owners(uint64_t ino)
{
	struct db_bytes value;
	uint64_t volume;

	return db_seek_within(DB_OWNERS, ino, 0, &volume, &value) != -ENOENT;
}

void orphan_forget(uint64_t ino)
{
	struct db_key key = db_key(ino, 0);

	db_delete(DB_ORPHANS, DB_BYTES(key));
}

void orphan_record(uint64_t ino)
{
	struct db_key key = db_key(ino, 0);

	db_put(DB_ORPHANS, DB_BYTES(key), (struct db_bytes){ "", 0 });
}

/* Stores a new inode of this node's own client that has no name. It is queued at its last close, or after a crash. */
static int serve_make(struct rpc *call)
{
	const struct inode *inode = call->in;
	const bool is_valid = call->from == job.self && call->in_len == sizeof(*inode) && !inode->name_len;
	int err = is_valid ? db_begin(DB_GROWS) : -EPROTO;

	if (err)
		return err;
	inode_put(inode);
	orphan_record(inode->attr.ino);
	return db_commit();
}

static void queue(uint64_t ino)
{
	struct orphan *orphan = xcalloc(1, sizeof(*orphan));

	orphan->ino = ino;
	expiry_renew(&orphans.graces, &orphan->grace);
}

void orphan_consider(uint64_t ino)
{
	if (is_orphan(ino))
		queue(ino);
}

/* Takes due orphans that are neither in use nor getting a name. One that is open comes back at its last close. */
static size_t take_batch(uint64_t *inos)
{
	size_t count = 0;

	list_for_each(orphan, &orphans.due, struct orphan, grace.link) {
		const struct file *file = file_find(orphan->ino);

		if (count == BATCH)
			break;
		if (file ? !file->nr_openers
			 : pending_is_held(&(struct step){ .kind = STEP_LINK, .ino = orphan->ino })) {
			expiry_renew(&orphans.graces, &orphan->grace);
			continue;
		}
		if (!file && is_orphan(orphan->ino))
			inos[count++] = orphan->ino;
		expiry_remove(&orphan->grace);
		free(orphan);
	}
	return count;
}

/* Deletes the inodes, and leaves in `inos` those that have objects. Returns how many, or -errno. */
static int delete_inodes(uint64_t *inos, size_t count)
{
	int left = 0, err = db_begin(DB_FREES);

	if (err)
		return err;
	for (size_t i = 0; i < count; i++) {
		struct inode inode;

		if (!inode_get(inos[i], &inode))
			counters_removed(inos[i], S_ISDIR(inode.attr.mode), inode.attr.parent, inode.name);
		inode_delete(inos[i]);
		if (has_owners(inos[i]))
			inos[left++] = inos[i];
		else
			orphan_forget(inos[i]);
	}
	err = db_commit();
	return err ? err : left;
}

static int drop_objects(const struct drop_request *drop_request)
{
	const struct object_req req = { .disk = volume_disk(drop_request->volume) };
	struct rpc call = { .req = &req,
			    .in = drop_request->inos,
			    .in_len = drop_request->count * sizeof(drop_request->inos[0]) };
	int err = node_is_lost(volume_node(drop_request->volume))
			  ? -EIO
			  : rpc_call(volume_node(drop_request->volume), OP_OBJECT_DROP, &call);

	crash_point("purge-dropped");
	if (!err)
		err = db_begin(DB_FREES);
	if (err)
		return err;
	for (size_t j = 0; j < drop_request->count; j++) {
		owner_delete(drop_request->inos[j], drop_request->volume);
		if (!has_owners(drop_request->inos[j]))
			orphan_forget(drop_request->inos[j]);
	}
	return db_commit();
}

static void on_retry(struct timer *timer)
{
	(void)timer;
	orphan_recover();
}

static void plan_retry(uint32_t node)
{
	if (node_is_lost(node)) {
		retry.on_return = true;
	} else if (!timer_is_set(&retry.timer)) {
		retry.pause_ns = MIN(MAX(2 * retry.pause_ns, FIRST_RETRY_NS), LAST_RETRY_NS);
		timer_set(&retry.timer, monotonic_ns() + retry.pause_ns, on_retry);
	}
}

static void on_return(uint32_t node)
{
	(void)node;
	if (retry.on_return || timer_is_set(&retry.timer))
		timer_set(&retry.timer, monotonic_ns(), on_retry);
	retry.on_return = false;
	retry.pause_ns = 0;
}

static void run(void *arg)
{
	struct runner *runner = arg;

	if (drop_objects(&runner->drop_request))
		plan_retry(volume_node(runner->drop_request.volume));
	runner->done = true;
	waitq_wake_all(&runner->ended);
	if (runner->left)
		free(runner);
}

static int send_request(void *requests, size_t i)
{
	struct runner *runner = xcalloc(1, sizeof(*runner));

	runner->drop_request = ((const struct drop_request *)requests)[i];
	fiber_spawn(run, runner);
	while (!runner->done && !node_is_quiet(volume_node(runner->drop_request.volume)))
		waitq_wait(&runner->ended, monotonic_ns() + LOOK_AGAIN_NS);
	runner->left = true;
	if (runner->done)
		free(runner);
	return 0;
}

static struct drop_request *plan_requests(const uint64_t *inos, size_t count, size_t *nr_requests)
{
	struct drop_request *requests = NULL;

	*nr_requests = 0;
	for (size_t i = 0; i < count; i++) {
		struct owners owners;

		if (owners_list(inos[i], true, &owners))
			plan_retry(job.self);

		for (size_t j = 0; j < owners.count; j++) {
			size_t at = 0;

			while (at < *nr_requests && requests[at].volume != owners.rows[j].volume)
				at++;
			if (at == *nr_requests) {
				requests = xrealloc(requests, ++*nr_requests * sizeof(*requests));
				requests[at] = (struct drop_request){ .volume = owners.rows[j].volume };
			}
			requests[at].inos[requests[at].count++] = inos[i];
		}
		owners_free(&owners);
	}
	return requests;
}

static void purge_batch(uint64_t *inos, size_t count)
{
	uint32_t nodes[2 * BATCH + 1];
	const size_t nr_nodes = sync_list_nodes(inos, count, nodes);
	int left = delete_inodes(inos, count);
	struct drop_request *requests;
	size_t nr_requests;

	if (left < 0)
		plan_retry(job.self);
	if (left <= 0)
		return;
	crash_point("purge-deleted");
	sync_nodes(nodes, nr_nodes);
	for (int i = 0; i < left; i++) {
		if (chunkmap_cut(&(struct inode){ .attr.ino = inos[i] }, 0, NULL, 0)) {
			plan_retry(job.self);
			return;
		}
	}
	requests = plan_requests(inos, (size_t)left, &nr_requests);
	fiber_each(nr_requests, DROP_WIDTH, send_request, requests);
	free(requests);
}

static int purge_due(void *arg)
{
	uint64_t inos[BATCH] = { 0 };

	(void)arg;
	for (size_t count; (count = take_batch(inos)); fiber_yield())
		purge_batch(inos, count);
	return 0;
}

static void purge_in_background(void *arg)
{
	orphans.purge_planned = false;
	group_commit_join(&orphans.purges, purge_due, arg);
}

static void on_grace_over(struct expiry_link *item)
{
	list_append(&orphans.due, &item->link);
	if (!orphans.purge_planned)
		fiber_spawn(purge_in_background, NULL);
	orphans.purge_planned = true;
}

static int purge_early(void)
{
	list_for_each(orphan, &orphans.graces.items, struct orphan, grace.link) {
		if (has_owners(orphan->ino)) {
			expiry_remove(&orphan->grace);
			list_append(&orphans.due, &orphan->grace.link);
		}
	}
	return group_commit_join(&orphans.purges, purge_due, NULL);
}

/* Whether one with data is not open, but in use for the moment, as while a node is asked for its opens. */
static bool is_any_busy(void)
{
	list_for_each(orphan, &orphans.graces.items, struct orphan, grace.link) {
		const struct file *file = file_find(orphan->ino);

		if (file && !file->nr_openers && has_owners(orphan->ino))
			return true;
	}
	return false;
}

/* Frees at once the space that is waiting for its grace to end. */
static int serve_purge(struct rpc *call)
{
	const int64_t deadline_ns = awake_ns() + BUSY_NS;

	(void)call;
	while (is_any_busy() && awake_ns() < deadline_ns)
		fiber_sleep(BUSY_PAUSE_NS);
	return purge_early();
}

void orphan_serve(void)
{
	static struct node_hooks hooks = { .returned = on_return, .restarted = on_return };

	nodes_watch(&hooks);
	rpc_serve(OP_PURGE, serve_purge);
	rpc_serve(OP_MAKE_UNNAMED, serve_make);
}

void orphan_recover(void)
{
	struct db_bytes key, value;

	for (bool more = !db_seek(DB_ORPHANS, (struct db_bytes){ 0 }, &key, &value); more;
	     more = !db_next(DB_ORPHANS, &key, &value))
		queue(db_key_first(key));
}
