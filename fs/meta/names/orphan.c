/*
 * The inode's record goes first, so that nothing can open it any more. The record of the orphan goes last, when every
 * owner has dropped its part, so that a crash or a silent owner leaves the work to be found again.
 */
#include "fs/meta/names/orphan.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "fs/base/crash.h"
#include "fs/cluster/counters.h"
#include "fs/cluster/job.h"
#include "fs/db/db.h"
#include "fs/loop/expiry.h"
#include "fs/meta/file.h"
#include "fs/meta/layout/chunkmap.h"
#include "fs/meta/names/intent.h"
#include "fs/meta/sync.h"
#include "fs/net/rpc.h"

#define GRACE_NS (200 * NS_PER_MS)
#define BATCH 32
#define DROP_WIDTH 16
#define LOOK_AGAIN_NS (50 * NS_PER_MS)
#define FIRST_RETRY_NS (200 * NS_PER_MS)
#define LAST_RETRY_NS (60 * NS_PER_S)

struct orphan {
	struct expiry_link grace; /* then in `due` */
	uint64_t ino;
};

/* The parts that one site drops. */
struct errand {
	uint32_t site;
	size_t count;
	uint64_t inos[BATCH];
};

/* An errand in a fiber of its own, which goes on alone if its node falls silent. */
struct runner {
	struct errand errand;
	bool done, left;
	struct waitq ended;
};

static void on_grace_over(struct expiry_link *item);

static struct expiry graces = { .life_ns = GRACE_NS, .expire = on_grace_over };
static struct list due;
static struct rounds purges;
static bool purge_planned;
/* After a failed errand, all orphans are looked at again: when a lost node returns, or else after a pause. */
static struct {
	bool on_return;
	struct timer timer;
	int64_t pause_ns;
} retry;

static bool is_orphan(uint64_t ino)
{
	struct db_key key = db_key(ino, 0);
	struct db_bytes value;

	return db_get(DB_ORPHANS, DB_BYTES(key), &value);
}

static bool has_owners(uint64_t ino)
{
	struct db_bytes value;
	uint64_t site;

	return db_seek_within(DB_OWNERS, ino, 0, &site, &value);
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

int orphan_make(const struct inode *inode)
{
	int err = db_begin(DB_GROWS);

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
	expiry_renew(&graces, &orphan->grace);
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

	list_for_each(orphan, &due, struct orphan, grace.link) {
		const struct file *file = file_find(orphan->ino);

		if (count == BATCH)
			break;
		if (file ? !file->nr_openers
			 : intent_is_held(&(struct step){ .kind = STEP_LINK, .ino = orphan->ino })) {
			expiry_renew(&graces, &orphan->grace);
			continue;
		}
		if (!file && is_orphan(orphan->ino))
			inos[count++] = orphan->ino;
		expiry_remove(&orphan->grace);
		free(orphan);
	}
	return count;
}

/* Deletes the inodes, and leaves in `inos` those that have parts. Returns how many, or -errno. */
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

static struct errand *plan_errands(const uint64_t *inos, size_t count, size_t *nr_errands)
{
	struct errand *errands = NULL;

	*nr_errands = 0;
	for (size_t i = 0; i < count; i++) {
		size_t nr_owners;
		struct owner *owners = owner_list(inos[i], true, &nr_owners);

		for (size_t j = 0; j < nr_owners; j++) {
			size_t at = 0;

			while (at < *nr_errands && errands[at].site != owners[j].site)
				at++;
			if (at == *nr_errands) {
				errands = xrealloc(errands, ++*nr_errands * sizeof(*errands));
				errands[at] = (struct errand){ .site = owners[j].site };
			}
			errands[at].inos[errands[at].count++] = inos[i];
		}
		free(owners);
	}
	return errands;
}

static int drop_parts(const struct errand *errand)
{
	const struct part_req req = { .disk = site_disk(errand->site) };
	struct rpc call = { .req = &req, .in = errand->inos, .in_len = errand->count * sizeof(errand->inos[0]) };
	int err = node_is_lost(site_node(errand->site)) ? -EIO : rpc_call(site_node(errand->site), OP_PART_DROP, &call);

	crash_point("purge-dropped");
	if (!err)
		err = db_begin(DB_FREES);
	if (err)
		return err;
	for (size_t j = 0; j < errand->count; j++) {
		owner_delete(errand->inos[j], errand->site);
		if (!has_owners(errand->inos[j]))
			orphan_forget(errand->inos[j]);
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

	if (drop_parts(&runner->errand))
		plan_retry(site_node(runner->errand.site));
	runner->done = true;
	waitq_wake_all(&runner->ended);
	if (runner->left)
		free(runner);
}

static int run_errand(void *errands, size_t i)
{
	struct runner *runner = xcalloc(1, sizeof(*runner));

	runner->errand = ((const struct errand *)errands)[i];
	fiber_spawn(run, runner);
	while (!runner->done && !node_is_quiet(site_node(runner->errand.site)))
		waitq_wait(&runner->ended, monotonic_ns() + LOOK_AGAIN_NS);
	runner->left = true;
	if (runner->done)
		free(runner);
	return 0;
}

static void purge_batch(uint64_t *inos, size_t count)
{
	uint32_t nodes[BATCH + 1];
	const size_t nr_nodes = sync_list_nodes(inos, count, nodes);
	int left = delete_inodes(inos, count);
	struct errand *errands;
	size_t nr_errands;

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
	errands = plan_errands(inos, (size_t)left, &nr_errands);
	fiber_each(nr_errands, DROP_WIDTH, run_errand, errands);
	free(errands);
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
	purge_planned = false;
	rounds_join(&purges, purge_due, arg);
}

static void on_grace_over(struct expiry_link *item)
{
	list_append(&due, &item->link);
	if (!purge_planned)
		fiber_spawn(purge_in_background, NULL);
	purge_planned = true;
}

/* Frees at once the space that is waiting for its grace to end. */
static int serve_purge(struct rpc *call)
{
	(void)call;
	list_for_each(orphan, &graces.items, struct orphan, grace.link) {
		if (has_owners(orphan->ino)) {
			expiry_remove(&orphan->grace);
			list_append(&due, &orphan->grace.link);
		}
	}
	return rounds_join(&purges, purge_due, NULL);
}

void orphan_serve(void)
{
	static struct node_hooks hooks = { .returned = on_return, .restarted = on_return };

	nodes_watch(&hooks);
	rpc_serve(OP_PURGE, serve_purge);
}

void orphan_recover(void)
{
	struct db_bytes key, value;

	for (bool more = db_seek(DB_ORPHANS, (struct db_bytes){ 0 }, &key, &value); more;
	     more = db_next(DB_ORPHANS, &key, &value))
		queue(db_key_first(key));
}
