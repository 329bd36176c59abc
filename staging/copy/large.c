/*
 * Sees one large file through. This node makes and sizes the temporary file, hands its pieces to the nodes, and sets
 * its attributes once every one of them has flushed. Pieces that hold no data are never visited.
 */
#include <sodium.h>
#include <sys/stat.h>

#include "fs/base/crash.h"
#include "fs/client/vfs.h"
#include "staging/copy/engine.h"
#include "staging/copy/ledger.h"

#define PIECES_PER_NODE 8
#define MOST_IN_FLIGHT 512
#define WORTH_ASKING_FOR_SPACE (64 * MIB)

struct driver {
	struct share *share;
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
	int err = side_open(driver->share, driver->batch, &request);

	if (err)
		return err;
	request.op = DO_SEEK;
	request.offset = *offset;
	err = side_run(driver->share, driver->batch, &request, NULL);
	*offset = request.next;
	request.op = DO_CLOSE;
	side_run(driver->share, driver->batch, &request, NULL);
	return err;
}

static bool next_piece(struct driver *driver, uint64_t *offset)
{
	const struct item *item = &driver->batch->items[0];
	const uint64_t size = item->stamp[SOURCE].size, len = piece_bytes(size);
	int err = 0;

	mutex_lock(&driver->seeking);
	*offset = driver->next;
	if (driver->share->stop && *offset < size)
		err = -ECANCELED;
	else if (!driver->result.err && *offset < size && size > len)
		err = find_data(driver, offset);
	if (err && !driver->result.err)
		driver->result = (struct piece_result){ err, STEP_READING };
	*offset = driver->result.err || *offset >= size ? size : *offset - *offset % len;
	if (!driver->result.err && !(item->flags & ITEM_CURRENT))
		driver->share->counts[COUNT_DONE_BYTES] += *offset - driver->next;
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
		struct piece_result result = piece_run(driver->share, driver->batch, offset, driver->old_nonce);

		if (!driver->result.err)
			driver->result = result;
	}
	return 0;
}

static struct piece_result run_pieces(struct share *share, struct batch *batch, uint64_t old_nonce)
{
	const uint64_t size = batch->items[0].stamp[SOURCE].size;
	const size_t width =
		MIN(size / piece_bytes(size) + 1, MIN((size_t)PIECES_PER_NODE * job.nr_nodes, MOST_IN_FLIGHT));
	struct driver driver = { .share = share, .batch = batch, .old_nonce = old_nonce };

	fiber_each(width, width, drive, &driver);
	return driver.result;
}

bool large_compare(struct share *share, struct batch *batch)
{
	return !run_pieces(share, batch, 0).err;
}

static int run_item(struct share *share, struct batch *batch, enum end end, enum request_op op, uint32_t flags)
{
	int err;

	side_do(share, batch, end, op, flags, NULL);
	err = batch->items[0].err;
	batch->items[0].err = 0;
	return err;
}

static bool resume(struct share *share, struct batch *batch)
{
	struct item *item = &batch->items[0];
	struct part_record part;

	ledger_get_part(batch, &part);
	if (!part.temp_ino || part.source.ino != item->stamp[SOURCE].ino || part.place != ledger_place(batch, item) ||
	    part.source.writers || item->stamp[SOURCE].writers ||
	    !stamp_same(&part.source, &item->stamp[SOURCE], batch->dir[SOURCE].inside))
		return false;
	if (batch->dir[TARGET].inside && share_misses_data(share, part.temp_ino))
		return false;
	item->stamp[TARGET].ino = part.temp_ino;
	item->temp = (struct temp_mark){ 0 };
	item->nonce = part.nonce;
	return !run_item(share, batch, TARGET, DO_CREATE, WITH_RESUME);
}

/* Better to say so now than after filling every store. */
static bool fits_job(const struct stamp *source)
{
	const uint64_t bytes = MIN(source->size, source->used_bytes);
	struct space space;

	return bytes < WORTH_ASKING_FOR_SPACE || vfs_space(&space) || bytes <= space.free_bytes;
}

/* Makes the temporary file, or finds the one that an interrupted transfer left. */
static int prepare(struct share *share, struct batch *batch)
{
	struct item *item = &batch->items[0];
	const struct stamp *source = &item->stamp[SOURCE];
	const bool resumable = source->size > piece_bytes(source->size) && batch->dir[batch_inner_end(batch)].inside;
	struct part_record part = { .place = ledger_place(batch, item), .source = *source };
	int err;

	item->flags = (item->flags & ~ITEM_RESUMABLE) | (resumable ? ITEM_RESUMABLE : 0);
	if (resumable && resume(share, batch))
		return 0;
	item->nonce = 0;
	if (resumable) {
		randombytes_buf(&part.nonce, sizeof(part.nonce));
		item->nonce = part.nonce |= 1;
		/* First, since a new file may get the old one's inode number, and with it the old one's pieces. */
		if (ledger_put_part(batch, &part)) {
			item->flags &= ~ITEM_RESUMABLE;
			item->nonce = 0;
		}
	}
	err = run_item(share, batch, TARGET, DO_CREATE, 0);
	crash_point("stage-created");
	if (!err && batch->dir[TARGET].inside && !fits_job(source))
		err = -E_NO_SPACE_IN_JOB;
	part.temp_ino = item->stamp[TARGET].ino;
	if (!err && item->nonce)
		ledger_put_part(batch, &part);
	return err;
}

static struct piece_result attempt(struct share *share, struct batch *batch, uint64_t old_nonce)
{
	struct item *item = &batch->items[0];
	const struct stamp before = item->stamp[SOURCE];
	struct piece_result result = { prepare(share, batch), STEP_WRITING };

	if (result.err)
		return result;
	result = run_pieces(share, batch, batch->dir[TARGET].inside ? 0 : old_nonce);
	if (result.err)
		return result;
	crash_point("stage-pieces");
	result = (struct piece_result){ run_item(share, batch, SOURCE, DO_STAT, 0), STEP_READING };
	if (!result.err && (before.ino != item->stamp[SOURCE].ino ||
			    !stamp_same(&before, &item->stamp[SOURCE], batch->dir[SOURCE].inside)))
		result.err = -E_CHANGED;
	item->stamp[SOURCE].writers |= before.writers;
	return result;
}

const char *large_copy(struct share *share, struct batch *batch)
{
	static const char *const steps[] = { "reading", "writing", "flushing", "verifying" };
	struct item *item = &batch->items[0];
	const uint64_t old_nonce = item->nonce;

	item->flags |= ITEM_IN_PIECES;
	item->err = share->stop ? -ECANCELED : run_item(share, batch, SOURCE, DO_STAT, WITH_SETTLING);
	while (!item->err) {
		struct piece_result result = { -E_CHANGED, STEP_READING };

		if (S_ISREG(item->stamp[SOURCE].mode))
			result = attempt(share, batch, old_nonce);
		item->err = result.err;
		if (result.err == -E_CHANGED && result.step == STEP_READING) {
			copy_again(share, batch, WITH_SETTLING);
		} else if (result.err) {
			return steps[MIN(result.step, STEP_VERIFYING)];
		} else {
			copy_attrs(share, batch, share_flush_policy(share, 1));
			return "setting attributes";
		}
	}
	return steps[STEP_READING];
}
