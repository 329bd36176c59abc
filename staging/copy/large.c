/*
 * Copies one large file. This node makes and sizes the temporary file, hands its pieces to the nodes, and sets
 * its attributes once every one of them has flushed. Pieces that hold no data are never visited.
 */
#include <sodium.h>
#include <sys/stat.h>

#include "fs/base/crash.h"
#include "fs/client/vfs.h"
#include "staging/copy/engine.h"
#include "staging/copy/sync_state.h"

#define PIECES_PER_NODE 8
#define MOST_IN_FLIGHT 512
#define WORTH_ASKING_FOR_SPACE (64 * MIB)

struct driver {
	struct mover *mover;
	struct batch *batch;
	uint64_t old_nonce;
	uint64_t next; /* where the next piece is sought */
	struct mutex seeking;
	struct piece_result result; /* the first failure */
};

/* Multiples of every usual stripe size, so that no two nodes write into one stripe. */
uint64_t piece_bytes(uint64_t file_bytes)
{
	return file_bytes > 1024 * MIB ? PIECE_MOST_BLOCKS * BLOCK_BYTES : 16 * MIB;
}

static int find_data(struct driver *driver, uint64_t *offset)
{
	struct request request = { .end = SOURCE };
	int err = dispatch_open(driver->mover, driver->batch, &request);

	if (err)
		return err;
	request.op = DO_SEEK;
	request.offset = *offset;
	err = dispatch(driver->mover, driver->batch, &request, NULL);
	*offset = request.next;
	request.op = DO_CLOSE;
	dispatch(driver->mover, driver->batch, &request, NULL);
	return err;
}

/* Room that was allocated and never written counts as used. It mostly lies at the end, or else in the middle. */
static void probe_for_holes(struct driver *driver)
{
	struct item *item = &driver->batch->items[0];
	const uint64_t size = item->stamp[SOURCE].size, probes[] = { size - 1, size / 2 };

	item->flags |= ITEM_HOLED;
	if (!stamp_is_dense(&item->stamp[SOURCE]))
		return;
	for (size_t i = 0; size > piece_bytes(size) && i < ARRAY_SIZE(probes); i++) {
		uint64_t found = probes[i];

		if (find_data(driver, &found) || found != probes[i])
			return;
	}
	item->flags &= ~ITEM_HOLED;
}

static bool next_piece(struct driver *driver, uint64_t *offset)
{
	const struct item *item = &driver->batch->items[0];
	const uint64_t size = item->stamp[SOURCE].size, len = piece_bytes(size);
	int err = 0;

	mutex_lock(&driver->seeking);
	*offset = driver->next;
	if (driver->mover->stop && *offset < size)
		err = -ECANCELED;
	else if (!driver->result.err && *offset < size && size > len && item->flags & ITEM_HOLED)
		err = find_data(driver, offset);
	if (err && !driver->result.err)
		driver->result = (struct piece_result){ err, STEP_READING };
	*offset = driver->result.err || *offset >= size ? size : *offset - *offset % len;
	if (!driver->result.err && !(item->flags & ITEM_CURRENT))
		driver->mover->counts[COUNT_DONE_BYTES] += *offset - driver->next;
	driver->next = MIN(*offset + len, size);
	mutex_unlock(&driver->seeking);
	return *offset < size;
}

static int drive(void *arg, size_t unused)
{
	struct driver *driver = arg;
	uint64_t offset;

	(void)unused;
	while (next_piece(driver, &offset)) {
		struct piece_result result = piece_run(driver->mover, driver->batch, offset, driver->old_nonce);

		if (!driver->result.err)
			driver->result = result;
	}
	return 0;
}

static struct piece_result run_pieces(struct mover *mover, struct batch *batch, uint64_t old_nonce)
{
	const uint64_t size = batch->items[0].stamp[SOURCE].size;
	const size_t width =
		MIN(size / piece_bytes(size) + 1, MIN((size_t)PIECES_PER_NODE * job.nr_nodes, MOST_IN_FLIGHT));
	struct driver driver = { .mover = mover, .batch = batch, .old_nonce = old_nonce };

	probe_for_holes(&driver);
	fiber_each(width, width, drive, &driver);
	return driver.result;
}

bool large_compare(struct mover *mover, struct batch *batch)
{
	return !run_pieces(mover, batch, 0).err;
}

static int run_item(struct mover *mover, struct batch *batch, enum end end, enum request_op op, uint32_t flags)
{
	int err;

	dispatch_op(mover, batch, end, op, flags, NULL);
	err = batch->items[0].err;
	batch->items[0].err = 0;
	return err;
}

static bool resume(struct mover *mover, struct batch *batch)
{
	struct item *item = &batch->items[0];
	struct temp_record temp_record;

	sync_state_get_temp(batch, &temp_record);
	if (!temp_record.temp_ino || temp_record.source.ino != item->stamp[SOURCE].ino ||
	    temp_record.path_hash_in_mount != sync_state_path_hash(batch, item) || temp_record.source.writers ||
	    item->stamp[SOURCE].writers ||
	    !stamp_same(&temp_record.source, &item->stamp[SOURCE], batch->dir[SOURCE].in_mount))
		return false;
	if (batch->dir[TARGET].in_mount && mover_misses_data(mover, temp_record.temp_ino))
		return false;
	item->stamp[TARGET].ino = temp_record.temp_ino;
	item->temp = (struct temp_mark){ 0 };
	item->nonce = temp_record.nonce;
	return !run_item(mover, batch, TARGET, DO_CREATE, WITH_RESUME);
}

/* Better to say so now than after filling every store. */
static bool fits_job(const struct stamp *source)
{
	const uint64_t bytes = MIN(source->size, source->used_bytes);
	struct space space;

	return bytes < WORTH_ASKING_FOR_SPACE || vfs_space(&space) || bytes <= space.free_bytes;
}

/* Makes the temporary file, or finds the one that an interrupted transfer left. */
static int prepare(struct mover *mover, struct batch *batch)
{
	struct item *item = &batch->items[0];
	const struct stamp *source = &item->stamp[SOURCE];
	const bool resumable = source->size > piece_bytes(source->size) && batch->dir[batch_mount_end(batch)].in_mount;
	struct temp_record temp_record = { .path_hash_in_mount = sync_state_path_hash(batch, item), .source = *source };
	int err;

	item->flags = (item->flags & ~ITEM_RESUMABLE) | (resumable ? ITEM_RESUMABLE : 0);
	if (resumable && resume(mover, batch))
		return 0;
	item->nonce = 0;
	if (resumable) {
		randombytes_buf(&temp_record.nonce, sizeof(temp_record.nonce));
		item->nonce = temp_record.nonce |= 1;
		/* First, since a new file may get the old one's inode number, and with it the old one's pieces. */
		if (sync_state_put_temp(batch, &temp_record)) {
			item->flags &= ~ITEM_RESUMABLE;
			item->nonce = 0;
		}
	}
	err = run_item(mover, batch, TARGET, DO_CREATE, 0);
	crash_point("stage-created");
	if (!err && batch->dir[TARGET].in_mount && !fits_job(source))
		err = -E_NO_SPACE_IN_JOB;
	temp_record.temp_ino = item->stamp[TARGET].ino;
	if (!err && item->nonce)
		sync_state_put_temp(batch, &temp_record);
	return err;
}

static struct piece_result attempt(struct mover *mover, struct batch *batch, uint64_t old_nonce)
{
	struct item *item = &batch->items[0];
	const struct stamp before = item->stamp[SOURCE];
	struct piece_result result = { prepare(mover, batch), STEP_WRITING };

	if (result.err)
		return result;
	result = run_pieces(mover, batch, batch->dir[TARGET].in_mount ? 0 : old_nonce);
	if (result.err)
		return result;
	crash_point("stage-pieces");
	result = (struct piece_result){ run_item(mover, batch, SOURCE, DO_STAT, 0), STEP_READING };
	if (!result.err && (before.ino != item->stamp[SOURCE].ino ||
			    !stamp_same(&before, &item->stamp[SOURCE], batch->dir[SOURCE].in_mount)))
		result.err = -E_CHANGED;
	item->stamp[SOURCE].writers |= before.writers;
	return result;
}

const char *large_copy(struct mover *mover, struct batch *batch)
{
	static const char *const steps[] = { "reading", "writing", "flushing", "verifying" };
	struct item *item = &batch->items[0];
	const uint64_t old_nonce = item->nonce;

	item->flags |= ITEM_IN_PIECES;
	item->err = mover->stop ? -ECANCELED : run_item(mover, batch, SOURCE, DO_STAT, WITH_SETTLING);
	while (!item->err) {
		struct piece_result result = { -E_CHANGED, STEP_READING };

		if (S_ISREG(item->stamp[SOURCE].mode))
			result = attempt(mover, batch, old_nonce);
		item->err = result.err;
		if (result.err == -E_CHANGED && result.step == STEP_READING) {
			copy_again(mover, batch, WITH_SETTLING);
		} else if (result.err) {
			return steps[MIN(result.step, STEP_VERIFYING)];
		} else {
			copy_attrs(mover, batch, mover_flush_policy(mover, 1));
			return "setting attributes";
		}
	}
	return steps[STEP_READING];
}
