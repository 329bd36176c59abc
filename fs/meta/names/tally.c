#include "fs/meta/names/tally.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/table.h"
#include "fs/meta/coherence/lease.h"
#include "fs/meta/inode.h"
#include "fs/meta/names/entry.h"
#include "fs/meta/names/pending.h"
#include "fs/meta/names/shard.h"
#include "fs/net/broadcast.h"
#include "fs/proto/backing.h"
#include "fs/proto/protocol.h"

/* Home asks so many shards itself. For more, it asks all nodes along the tree. */
#define MOST_ASKED_DIRECTLY MAX(2, job.nr_nodes / 8)
#define ASK_WIDTH 64
#define REFRESH_NS (500 * NS_PER_MS)

/* What home knows of a shard. */
struct shard_view {
	uint64_t nr_changes;
	int32_t subdirs;
	bool may_change; /* without telling */
	bool is_asked;
	bool has_entries;
};

struct tally {
	struct table_link by_dir;
	unsigned int refs, nr_removals;
	uint32_t nr_may_change;
	bool is_asking, is_unsaved;
	bool was_calm;	    /* the last round found no change */
	int64_t changed_ns; /* the latest of the changes that are not in the inode, or were found during a doubt */
	int64_t doubt_ns;   /* 0 unless the last round has missed a shard */
	struct group_commit rounds;
	struct timer refresh;
	struct shard_view shards[];
};

struct round {
	struct tally *tally;
	struct tally_req req;
	bool found_change, found_busy, missed;
};

/* At homes, and at shards the directories whose homes have been told. */
static struct table tallies, announced;

int tally_announce(uint64_t dir)
{
	int err;

	if (table_find_item(&announced, dir, 0, 0))
		return 0;
	err = home_ask(dir, OP_SHARD_ANNOUNCE, &(struct ino_req){ dir }, NULL);
	if (!err && !table_find_item(&announced, dir, 0, 0))
		table_insert(&announced, xcalloc(1, sizeof(struct table_link)), dir, 0);
	return err;
}

void tally_forget_announced(uint64_t dir)
{
	struct table_link *link = table_find_item(&announced, dir, 0, 0);

	if (link)
		table_remove(&announced, link);
	free(link);
}

static int serve_report(struct rpc *call)
{
	const struct tally_req *req = call->req;
	const bool is_busy = pending_changes_entries(req->dir);
	struct tally_rep *rep = call->rep;
	struct shard shard;
	int err = shard_get(req->dir, &shard);

	if (!err)
		err = entry_check_empty(req->dir);
	if (err && err != -ENOTEMPTY)
		return err;
	if (req->rearms && !is_busy)
		tally_forget_announced(req->dir);
	*rep = (struct tally_rep){ shard.nr_changes, shard.changed_ns, shard.subdirs, .has_entries = err != 0,
				   .may_change = is_busy || table_find_item(&announced, req->dir, 0, 0) };
	return 0;
}

static struct tally *find(uint64_t dir)
{
	return table_find(&tallies, dir, 0, struct tally, by_dir);
}

static void put(struct tally *tally)
{
	if (!--tally->refs)
		free(tally);
}

static void set_may_change(struct tally *tally, uint32_t node, bool may_change)
{
	tally->nr_may_change += may_change - tally->shards[node].may_change;
	tally->shards[node].may_change = may_change;
}

void tally_create(uint64_t dir, const struct shard *own)
{
	struct tally *tally = xcalloc(1, sizeof(*tally) + job.nr_nodes * sizeof(*tally->shards));

	tally->refs = 1;
	table_insert(&tallies, &tally->by_dir, dir, 0);
	if (own)
		tally->shards[job.self] = (struct shard_view){ .nr_changes = own->nr_changes, .subdirs = own->subdirs };
	for (uint32_t node = 0; node < job.nr_nodes && !own; node++)
		set_may_change(tally, node, true);
}

void tally_destroy(uint64_t dir)
{
	struct tally *tally = find(dir);

	timer_cancel(&tally->refresh);
	table_remove(&tallies, &tally->by_dir);
	put(tally);
}

/* So that write-back comes for the directory's times. */
static int note_for_backing(uint64_t dir)
{
	const int err = backing_hooks ? db_begin(DB_FREES) : 0;

	if (err || !backing_hooks)
		return err;
	backing_note_inode(dir);
	return db_commit();
}

static int serve_announce(struct rpc *call)
{
	const uint64_t dir = ((const struct ino_req *)call->req)->ino;
	struct tally *tally = find(dir);
	int err = tally ? pending_admit(&(struct step){ .kind = STEP_ENTRY, .dir = dir }, 1, false) : -ENOENT;

	if (!err && !tally->nr_may_change)
		err = note_for_backing(dir);
	if (err)
		return err;
	set_may_change(tally, call->from, true);
	tally_update_soon(dir);
	lease_unbar(lease_bar_times(dir, NO_NODE));
	lease_unbar(lease_bar_listing(dir, NO_NODE));
	return 0;
}

/* `rep` is NULL if the shard has not answered. */
static void take_report(struct round *round, uint32_t node, const struct tally_rep *rep)
{
	struct tally *tally = round->tally;
	struct shard_view *view = &tally->shards[node];

	if (!view->is_asked)
		return;
	if (!rep || rep->may_change)
		set_may_change(tally, node, true);
	round->missed |= !rep;
	view->has_entries = rep && rep->has_entries;
	if (!rep)
		return;
	round->found_busy |= rep->may_change;
	if (rep->nr_changes != view->nr_changes) {
		round->found_change = tally->is_unsaved = true;
		tally->changed_ns = MAX(tally->changed_ns, rep->changed_ns);
	}
	view->nr_changes = rep->nr_changes;
	view->subdirs = rep->subdirs;
}

static int ask_directly(void *arg, size_t node)
{
	struct round *round = arg;
	struct tally_rep rep;

	if (round->tally->shards[node].is_asked)
		take_report(round, (uint32_t)node,
			    rpc_ask((uint32_t)node, OP_SHARD_REPORT, &round->req, &rep) ? NULL : &rep);
	return 0;
}

static void ask_all(struct round *round)
{
	struct broadcast broadcast = broadcast_begin();

	broadcast_call(&broadcast,
		       &(struct broadcast_call){ .op = OP_SHARD_REPORT, .req = &round->req, .end = job.nr_nodes });
	for (uint32_t node = 0; node < job.nr_nodes; node++)
		take_report(round, node, broadcast.nodes[node].reply);
	broadcast_end(&broadcast);
}

/* The version is the sum of the shards' changes, which tells a restarted home whether any of them is new. */
static int save(struct tally *tally)
{
	uint64_t version = 0;
	int64_t links = 2;
	struct inode dir;
	int err = inode_get(tally->by_dir.key, &dir);

	for (uint32_t node = 0; node < job.nr_nodes; node++) {
		version += tally->shards[node].nr_changes;
		links += tally->shards[node].subdirs;
	}
	if (!err && dir.attr.nlink && (version > dir.attr.version || (!tally->doubt_ns && links != dir.attr.nlink))) {
		if (tally->changed_ns > dir.mtime_set_ns)
			dir.attr.mtime_ns = tally->changed_ns + (tally->changed_ns == dir.attr.mtime_ns);
		dir.attr.ctime_ns = MAX(dir.attr.ctime_ns + 1, tally->changed_ns);
		dir.attr.version = MAX(version, dir.attr.version);
		dir.attr.nlink = tally->doubt_ns ? dir.attr.nlink : (uint32_t)MAX(links, 2);
		err = inode_save(&dir);
	}
	if (err)
		return err;
	tally->is_unsaved = false;
	/* A shard that returns may report an earlier change, which must not hide this one. */
	if (!tally->doubt_ns)
		tally->changed_ns = 0;
	return 0;
}

static int run_round(void *arg)
{
	struct tally *tally = arg;
	struct round round = { tally, .req.dir = tally->by_dir.key };
	const uint32_t nr_asked = tally->nr_removals ? job.nr_nodes : tally->nr_may_change;
	const bool is_wide = nr_asked > MOST_ASKED_DIRECTLY;
	int err = 0;

	/* Shards that keep changing would all have to tell home again after each round. */
	round.req.rearms = !is_wide || tally->was_calm || tally->nr_removals;
	/* Cleared beforehand, since a shard's next announcement can overtake its report. */
	for (uint32_t node = 0; node < job.nr_nodes; node++) {
		tally->shards[node].is_asked = tally->shards[node].may_change || tally->nr_removals;
		set_may_change(tally, node, false);
	}
	tally->is_asking = true;
	if (is_wide)
		ask_all(&round);
	else if (nr_asked)
		fiber_each(job.nr_nodes, MIN(nr_asked, ASK_WIDTH), ask_directly, &round);
	tally->is_asking = false;
	tally->was_calm = !round.found_change;
	/* The links were left as they were during a doubt. */
	tally->is_unsaved |= tally->doubt_ns && !round.missed;
	if (!round.missed || round.found_change || !tally->doubt_ns)
		tally->doubt_ns = round.missed ? realtime_ns() : 0;
	if (tally->is_unsaved)
		err = save(tally);
	/* Those who have the other attributes come back for the times. */
	if (nr_asked && !tally->nr_may_change)
		lease_outdate_attr(round.req.dir, false);
	if (!err && round.found_busy)
		err = note_for_backing(round.req.dir);
	return round.missed ? -EIO : err;
}

static bool is_current(const struct tally *tally)
{
	return !tally || !(tally->nr_may_change || tally->is_asking || tally->is_unsaved);
}

bool tally_is_current(uint64_t ino)
{
	return is_current(find(ino));
}

int tally_update(uint64_t ino)
{
	struct tally *tally = find(ino);
	int err;

	if (is_current(tally))
		return 0;
	tally->refs++;
	err = group_commit_join(&tally->rounds, run_round, tally);
	put(tally);
	return err;
}

static void refresh(void *arg)
{
	struct tally *tally = arg;

	if (!tally_update(tally->by_dir.key))
		tally_update_soon(tally->by_dir.key);
	put(tally);
}

static void on_refresh(struct timer *timer)
{
	struct tally *tally = container_of(timer, struct tally, refresh);

	tally->refs++;
	fiber_spawn(refresh, tally);
}

void tally_update_soon(uint64_t ino)
{
	struct tally *tally = find(ino);

	if (!is_current(tally) && !timer_is_set(&tally->refresh))
		timer_set(&tally->refresh, monotonic_ns() + REFRESH_NS, on_refresh);
}

void tally_show_doubt(struct attr *attr)
{
	const struct tally *tally = find(attr->ino);

	if (!tally || !tally->doubt_ns)
		return;
	/* As on other file systems that do not count them, so that find looks at every entry. */
	attr->nlink = 1;
	if (attr->ctime_ns < tally->doubt_ns)
		attr->mtime_ns = attr->ctime_ns = tally->doubt_ns;
}

/* The caller's lock keeps the tally from ending, and announcements from being taken. */
int tally_check_empty(uint64_t ino)
{
	struct tally *tally = find(ino);
	int err = tally ? entry_check_empty(ino) : 0;

	if (err || !tally)
		return err;
	tally->nr_removals++;
	err = group_commit_join(&tally->rounds, run_round, tally);
	tally->nr_removals--;
	for (uint32_t node = 0; node < job.nr_nodes; node++)
		if (tally->shards[node].has_entries)
			return -ENOTEMPTY;
	if (err || tally->nr_may_change)
		return err ? err : -EAGAIN;
	return shard_prune_home(ino);
}

void tally_serve(void)
{
	rpc_serve(OP_SHARD_ANNOUNCE, serve_announce);
	rpc_serve(OP_SHARD_REPORT, serve_report);
}
