#include "fs/storage/reclaim.h"

#include <limits.h>

#include "fs/db/db.h"
#include "fs/proto/backing.h"
#include "fs/proto/reclaim.h"
#include "fs/storage/disk.h"
#include "fs/storage/lru.h"
#include "fs/storage/object_table.h"
#include "fs/storage/replicas.h"

#define BATCH 32
/* Beyond what is needed now, this share of the node is freed, so that not every write has to evict. */
#define SPARE_SHARE 64
#define MAX_SPARE_BYTES (64 * MIB)
/* What was refused, being dirty as a rule, is offered again no sooner than this, unless nothing else is left. */
#define OFFER_AGAIN_NS NS_PER_S
#define LOOK_NS (20 * NS_PER_MS)
/* While other nodes keep the flusher busy, it never says no. So many sweeps that free nothing here do. */
#define MAX_VAIN_SWEEPS 10
#define UNHELD_SHARE 4
#define MIN_UNHELD_BYTES (2 * CHUNK_BYTES)

static struct {
	struct mutex evicting;
	bool restoring;
	uint64_t nr_evicted, nr_punched, all_held_bytes;
	int nr_loads;
	int64_t offered_ns;
} reclaim;

/* One request to the flusher serves all of this node's writers. */
static struct {
	bool running;
	int result;
	uint64_t nr_ended, sweeps;
	struct waitq ended;
} hurrying;

bool reclaim_may_hold(uint64_t held_bytes, uint64_t bytes)
{
	return !has_backing() ||
	       reclaim.all_held_bytes - held_bytes + bytes + MAX(disk_total_bytes() / UNHELD_SHARE, MIN_UNHELD_BYTES) <=
		       disk_total_bytes();
}

void reclaim_hold(uint64_t *held_bytes, uint64_t bytes)
{
	reclaim.all_held_bytes += bytes - *held_bytes;
	*held_bytes = bytes;
}

void reclaim_note_punch(void)
{
	reclaim.nr_punched++;
}

void reclaim_count_loads(int more)
{
	reclaim.nr_loads += more;
}

static bool fits(uint32_t disk, uint64_t bytes)
{
	for (uint32_t each = 0; each < job.nr_disks; each++)
		if ((disk == NO_VOLUME || disk == each) && disk_fits(each, bytes))
			return true;
	return false;
}

static bool has_data(const struct evict_req *range)
{
	const struct object_req req = {
		range->ino,	 range->first * CHUNK_BYTES, (range->end - range->first) * CHUNK_BYTES, UINT32_MAX, 0,
		OBJECT_SEEK_DATA
	};
	struct object_rep data;

	return !volume_ask(volume_of(job.self, range->disk), req, &data) && data.value < req.offset + req.len;
}

static void evict_between_grants(struct evict_req gap)
{
	for (struct span rest = { gap.first, gap.end }; rest.first < rest.end;) {
		const struct span granted = object_find_granted(gap.ino, gap.disk, rest);

		gap.first = rest.first;
		gap.end = granted.first;
		if (gap.first < gap.end && has_data(&gap) && home_ask(gap.ino, OP_EVICT, &gap, NULL))
			return;
		rest.first = granted.end;
	}
}

static int evict_unit(void *arg, size_t i)
{
	const struct evict_req *unit = (const struct evict_req *)arg + i;
	int err;

	if (object_find_granted(unit->ino, unit->disk, (struct span){ unit->first, unit->end }).first < unit->end) {
		evict_between_grants(*unit);
		return 0;
	}
	err = home_ask(unit->ino, OP_EVICT, unit, NULL);
	if (err && err != -ESTALE)
		return 0;
	lru_evicted(unit);
	reclaim.nr_evicted++;
	return 0;
}

/* Returns whether anything was left to offer. */
static bool evict_oldest(uint64_t wanted_bytes)
{
	struct evict_req units[BATCH];
	uint64_t bytes, offered_bytes = 0;
	size_t count = 0;

	while (count < BATCH && offered_bytes < wanted_bytes && lru_offer(&units[count], &bytes)) {
		offered_bytes += bytes;
		count++;
	}
	fiber_each(count, BATCH, evict_unit, units);
	return count != 0;
}

static void evict_until_it_fits(uint32_t disk, uint64_t bytes)
{

	const uint64_t spare_bytes = MIN(disk_total_bytes() / SPARE_SHARE, MAX_SPARE_BYTES);
	bool all_offered = monotonic_ns() > reclaim.offered_ns + OFFER_AGAIN_NS;

	lru_recall();
	if (all_offered) {
		lru_offer_again();
		reclaim.offered_ns = monotonic_ns();
	}
	while (!fits(disk, bytes + spare_bytes)) {
		uint64_t room = disk_room(disk == NO_VOLUME ? 0 : disk);

		if (evict_oldest(MAX(bytes + spare_bytes - MIN(room, bytes + spare_bytes), 1)))
			continue;
		if (all_offered || fits(disk, bytes) || !lru_offer_again())
			break;
		all_offered = true;
	}
}

int reclaim_make(uint32_t disk, uint64_t bytes)
{
	const uint64_t before = reclaim.nr_evicted;

	if (!backing_hooks)
		return -ENOSPC;
	bytes = roundup(bytes, disk_block_bytes());
	if (fits(disk, bytes))
		return 0;
	if (bytes > disk_total_bytes())
		return -ENOSPC;
	while (replicas_shed_unasked(bytes))
		if (fits(disk, bytes))
			return 1;
	mutex_lock(&reclaim.evicting);
	if (!fits(disk, bytes))
		evict_until_it_fits(disk, bytes);
	mutex_unlock(&reclaim.evicting);
	while (!fits(disk, bytes))
		if (!replicas_shed(bytes))
			return -ENOSPC;
	return reclaim.nr_evicted != before;
}

static void hurry(void *arg)
{
	(void)arg;
	hurrying.result = backing_hooks->hurry(&hurrying.sweeps);
	hurrying.running = false;
	hurrying.nr_ended++;
	waitq_wake_all(&hurrying.ended);
}

/* A removal or a long write-back may free space before the flusher answers. Returns -ENOSPC if nothing will. */
static int await_write_back(uint32_t disk, uint64_t bytes)
{
	const uint64_t nr_ended = hurrying.nr_ended;

	if (!hurrying.running)
		fiber_spawn(hurry, NULL);
	hurrying.running = true;
	while (hurrying.nr_ended == nr_ended) {
		if (fits(disk, bytes))
			return 0;
		waitq_wait(&hurrying.ended, monotonic_ns() + LOOK_NS);
	}
	return hurrying.result;
}

static int wait_for_room(uint32_t disk, uint64_t bytes)
{
	uint64_t sweeps = hurrying.sweeps;

	/* The flusher may have begun to look before the last write, so one refusal is not the last word. */
	for (int refusals = 0, vain_sweeps = 0; refusals < 2 && vain_sweeps < MAX_VAIN_SWEEPS;) {
		const uint64_t evicted = reclaim.nr_evicted, punched = reclaim.nr_punched;
		bool stirs;
		int err;

		reclaim_removed_here();
		if (reclaim_make(disk, bytes) >= 0)
			return 1;
		if (bytes > disk_total_bytes())
			break;
		err = await_write_back(disk, roundup(bytes, disk_block_bytes()));
		if (err && err != -ENOSPC)
			return err;
		stirs = reclaim.nr_evicted != evicted || reclaim.nr_loads;
		refusals = err && !stirs ? refusals + 1 : 0;
		vain_sweeps = stirs || reclaim.nr_punched != punched ? 0 : vain_sweeps + (sweeps != hurrying.sweeps);
		sweeps = hurrying.sweeps;
		if (err)
			fiber_sleep(LOOK_NS);
	}
	return reclaim_make(disk, bytes);
}

static int serve_make_room(struct rpc *call)
{
	const struct room_req *req = call->req;
	int result;

	if (req->bytes > FILE_MAX_BYTES || (req->disk != NO_VOLUME && req->disk >= job.nr_disks))
		return -EPROTO;
	result = reclaim_make(req->disk, req->bytes);
	return result == -ENOSPC && backing_hooks && req->may_wait ? wait_for_room(req->disk, req->bytes) : result;
}

/* Once the database can grow, returns a number that changes with each refusal: the room may have come by itself. */
static int serve_names_room(struct rpc *call)
{
	const uint64_t bytes = db_lacking_bytes();

	(void)call;
	if (bytes && backing_hooks) {
		disk_is_down_to_spared();
		/* This may fail and yet be enough, since the database may use what is spared. */
		wait_for_room(0, bytes);
		if (db_fault())
			db_sync();
	}
	return db_lacking_bytes() ? -ENOSPC : (int)(db_refusals() % INT_MAX);
}

/* A change that is under way cannot wait for room, so the database's share is made free again as it is used. */
static void restore_spared(void *arg)
{
	(void)arg;
	if (disk_is_down_to_spared())
		reclaim_make(0, CHUNK_BYTES);
	reclaim.restoring = false;
}

void reclaim_on_db_growth(void)
{
	if (has_backing() && !reclaim.restoring)
		fiber_spawn(restore_spared, NULL);
	reclaim.restoring = true;
}

void reclaim_serve(void)
{

	rpc_serve(OP_MAKE_ROOM, serve_make_room);
	rpc_serve(OP_NAMES_ROOM, serve_names_room);
}
