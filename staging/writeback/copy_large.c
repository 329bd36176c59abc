/*
 * The flusher's side of large temporary files. What it knows of one is in memory only. Without that it starts afresh,
 * or, if chunks were evicted to the temporary file, clears everything else in it.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/crash.h"
#include "fs/base/table.h"
#include "fs/client/vfs.h"
#include "fs/net/nodes.h"
#include "staging/copy/mount_ops.h"
#include "staging/copy/wait_group.h"
#include "staging/writeback/backing_index.h"
#include "staging/writeback/compare.h"
#include "staging/writeback/content.h"
#include "staging/writeback/report.h"

#define PIECES_PER_NODE 8
#define MAX_PIECES 512
#define EXTENTS_PER_CALL 256
/* After a longer pass, another one catches up before writers are held. */
#define BRIEF_PASS_NS NS_PER_S

struct piece_state {
	struct table_link by_place; /* the inode, and the piece's number */
	struct list link;
	uint64_t sums[PIECE_CHUNKS];
	uint64_t copied_len;
	bool visited; /* in this pass */
};

struct copy_progress {
	struct table_link by_ino;
	uint32_t revision;
	uint64_t size;
	struct temp_mark mark; /* zeroed after a call that may or may not have changed its length */
	struct list records;
	uint32_t *doubted; /* nodes that may still be writing a piece */
	size_t nr_doubted;
};

struct copy_pass {
	struct temp_file *temp;
	struct copy_progress *progress;
	struct stamp source;
	struct wait_group crew;
	bool holding; /* the file's writers */
	int err;
};

struct piece_work {
	struct copy_pass *pass;
	struct piece_state *record;
};

static struct table progresses, records;
static struct semaphore piece_slots;

static struct piece_state *record_get(struct copy_progress *progress, uint64_t number)
{
	struct piece_state *record = table_find(&records, progress->by_ino.key, number, struct piece_state, by_place);

	if (!record) {
		record = xcalloc(1, sizeof(*record));
		table_insert(&records, &record->by_place, progress->by_ino.key, number);
		list_append(&progress->records, &record->link);
	}
	return record;
}

/* The temporary file now ends at `size`. */
static void cut_records(struct copy_progress *progress, uint64_t size)
{
	list_for_each(record, &progress->records, struct piece_state, link) {
		const uint64_t start = record->by_place.subkey * PIECE_BYTES;

		record->visited = false;
		if (size >= progress->size || start + PIECE_BYTES <= size)
			continue;
		record->copied_len = 0;
		for (uint64_t i = 0; i < PIECE_CHUNKS; i++)
			if (start + (i + 1) * CHUNK_BYTES > size)
				record->sums[i] = start + i * CHUNK_BYTES < size ? SUM_UNKNOWN : SUM_HOLE;
		if (start < size)
			continue;
		list_remove(&record->link);
		table_remove(&records, &record->by_place);
		free(record);
	}
	progress->size = size;
}

void content_forget(uint64_t ino)
{
	struct copy_progress *progress = table_find(&progresses, ino, 0, struct copy_progress, by_ino);

	if (!progress)
		return;
	progress->size = UINT64_MAX;
	cut_records(progress, 0);
	table_remove(&progresses, &progress->by_ino);
	free(progress->doubted);
	free(progress);
}

static void note_mark(struct copy_progress *progress, const struct item *item)
{
	if (item->err != -E_TAMPERED)
		progress->mark = item->err ? (struct temp_mark){ 0 } : item->temp;
}

static int on_temp(struct copy_pass *pass, enum request_op op, uint32_t flags)
{
	struct batch *batch = temp_file_batch(pass->temp->dir, pass->temp->ino, pass->temp->revision);
	int err;

	batch->items[0].stamp[SOURCE] = pass->source;
	batch->items[0].temp = pass->progress->mark;
	backing_io_run(NULL, batch, &(struct request){ .op = op, .end = TARGET, .flags = flags });
	note_mark(pass->progress, batch->items);
	err = batch->items[0].err;
	batch_free(batch);
	return err;
}

/* With 0 it holds nothing, and so lacks nothing. */
static int record_least_length(const struct temp_file *temp, uint64_t length)
{
	struct revision revision;
	int err = revision_read(temp->ino, temp->revision, &revision);

	if (err || revision.stamp.size == length)
		return unless_absent(err);
	revision.stamp.size = length;
	if (!length)
		revision.flags &= ~REVISION_LOST;
	err = db_begin(DB_FREES);
	if (err)
		return err;
	revision_put(&revision);
	return db_commit();
}

/* Gives the temporary file that is there the file's size, which must not hide that someone has shortened it. */
static int resume(struct copy_pass *pass)
{
	const struct temp_file *temp = pass->temp;
	struct revision revision = { 0 };
	int err = unless_absent(revision_read(temp->ino, temp->revision, &revision));

	if (err)
		return err;
	if (revision.flags & REVISION_LOST)
		return -E_TAMPERED;
	err = record_least_length(temp, MIN(revision.stamp.size, pass->source.size));
	if (!err && !pass->progress->mark.ino)
		err = temp_file_check_length(NULL, temp->dir, temp_file_name(temp->ino, temp->revision).text,
					     MIN(revision.stamp.size, pass->source.size));
	return err ? err : on_temp(pass, DO_CREATE, WITH_RESUME | WITH_ANY_STAMP);
}

static int clear_range(const struct copy_pass *pass, uint64_t offset, uint64_t end)
{
	const struct temp_file *temp = pass->temp;
	struct request request = { .op = DO_OPEN, .end = TARGET, .flags = WITH_WRITING | WITH_ANY_STAMP };
	struct batch *batch = temp_file_batch(temp->dir, temp->ino, temp->revision);
	struct worker_channel *channel;
	int closed, err = offset < end ? copier_begin(&channel) : 1;

	batch->items[0].temp = pass->progress->mark;
	if (!err) {
		err = backing_io_run(channel, batch, &request);
		if (!err) {
			request.op = DO_CLEAR_RANGE;
			request.offset = offset;
			request.next = end;
			err = backing_io_run(channel, NULL, &request);
			request.op = DO_CLOSE;
			closed = backing_io_run(channel, NULL, &request);
			err = err ? err : closed;
		}
		copier_end(channel);
	}
	batch_free(batch);
	return MIN(err, 0);
}

/*
 * Finds the first run of chunks from `first` on that only the temporary file holds. Returns whether there is one, or
 * -errno.
 */
static int find_evicted(const struct temp_file *temp, uint64_t first, struct extent *found)
{
	struct extent extents[EXTENTS_PER_CALL];
	int count;

	for (; (count = vfs_extents(temp->ino, first, extents, ARRAY_SIZE(extents))) > 0;
	     first = extents[count - 1].end)
		for (int i = 0; i < count; i++)
			if (extents[i].volume == backing_volume(temp->revision)) {
				*found = extents[i];
				found->first = MAX(found->first, first);
				return 1;
			}
	return count;
}

static int begin_afresh(struct copy_pass *pass)
{
	struct extent evicted = { 0 };
	uint64_t done = 0;
	int err, found = find_evicted(pass->temp, 0, &evicted);

	cut_records(pass->progress, 0);
	pass->progress->size = pass->source.size;
	if (found <= 0) {
		err = found ? found : record_least_length(pass->temp, 0);
		return err ? err : on_temp(pass, DO_CREATE, 0);
	}
	err = resume(pass);
	if (err == -ENOENT || err == -E_TAMPERED)
		return flusher_root_is_there() ? -E_TEMP_LOST : -EIO;
	for (; !err && found > 0; found = find_evicted(pass->temp, done, &evicted)) {
		err = clear_range(pass, done * CHUNK_BYTES, evicted.first * CHUNK_BYTES);
		for (done = evicted.first; done < evicted.end; done++)
			record_get(pass->progress, done / PIECE_CHUNKS)->sums[done % PIECE_CHUNKS] = SUM_UNKNOWN;
	}
	return err || found ? MIN(err, found) : clear_range(pass, done * CHUNK_BYTES, pass->source.size);
}

static int await_doubted(struct copy_progress *progress)
{
	const struct ino_req req = { progress->by_ino.key };

	for (; progress->nr_doubted; progress->nr_doubted--) {
		const uint32_t node = progress->doubted[progress->nr_doubted - 1];

		if (rpc_ask(node, OP_WB_AWAIT_PIECES, &req, NULL) && node_state(node) != NODE_DEAD)
			return -EIO;
	}
	return 0;
}

/* Makes sure that the temporary file exists at the file's size, and that we know what it holds. */
static int prepare(struct copy_pass *pass)
{
	const struct temp_file *temp = pass->temp;
	struct copy_progress *progress = table_find(&progresses, temp->ino, 0, struct copy_progress, by_ino);
	int err = -ENOENT;

	pass->progress = progress;
	if (progress && progress->revision == temp->revision) {
		err = await_doubted(progress);
		if (!err)
			err = resume(pass);
		/* It may have been cut although that failed. */
		cut_records(progress, err ? MIN(progress->size, pass->source.size) : pass->source.size);
	}
	if (err == -E_TAMPERED) {
		const int evicted = find_evicted(temp, 0, &(struct extent){ 0 });

		/* Later pieces may have made it long again, so readers and later daemons must be told. */
		if (evicted > 0)
			revision_add_flags(temp->ino, temp->revision, REVISION_LOST);
		err = evicted < 0 ? evicted : evicted ? -E_TEMP_LOST : -ENOENT;
	}
	if (err != -ENOENT)
		return err;
	content_forget(temp->ino);
	pass->progress = xcalloc(1, sizeof(*progress));
	pass->progress->revision = temp->revision;
	table_insert(&progresses, &pass->progress->by_ino, temp->ino, 0);
	err = begin_afresh(pass);
	if (err)
		content_forget(temp->ino);
	return err;
}

/* Picks the chunks to leave out. Returns the node that holds most of the others, or -errno. */
static int plan(const struct copy_pass *pass, uint64_t first, struct piece_sums *state, bool *from_backing)
{
	const struct temp_file *temp = pass->temp;
	const bool held_only = temp->with_gaps || (pass->source.writers && (temp->evict || temp->quick));
	struct extent extents[PIECE_CHUNKS];
	uint32_t nodes[PIECE_CHUNKS], best = ino_node(temp->ino), best_count = 0, count = 0;
	const int nr_extents = vfs_extents(temp->ino, first, extents, PIECE_CHUNKS);

	for (const struct extent *extent = extents; extent < extents + MAX(nr_extents, 0); extent++) {
		for (uint64_t at = MAX(extent->first, first); at < MIN(extent->end, first + PIECE_CHUNKS); at++) {
			uint32_t held = 0;

			if (volume_is_backing(extent->volume)) {
				state->skipped |= (held_only || volume_revision(extent->volume) == temp->revision)
						  << (at - first);
				*from_backing |= !(state->skipped >> (at - first) & 1);
				continue;
			}
			nodes[count++] = volume_node(extent->volume);
			for (uint32_t i = 0; i < count; i++)
				held += nodes[i] == nodes[count - 1];
			best = held > best_count ? nodes[count - 1] : best;
			best_count = MAX(held, best_count);
		}
	}
	return nr_extents < 0 ? nr_extents : (int)best;
}

static int copy_piece(struct copy_pass *pass, struct piece_state *record, uint32_t node, struct write_piece_req *req)
{
	struct copy_progress *progress = pass->progress;
	struct piece_sums *state = &req->state;
	struct rpc call = { .req = req, .rep = state, .in = pass->temp->dir, .in_len = strlen(pass->temp->dir) + 1 };
	const int err = rpc_call(node, OP_WB_WRITE_PIECE, &call);

	if (err && call.delivery == RPC_IN_DOUBT) {
		progress->doubted = xrealloc(progress->doubted, (progress->nr_doubted + 1) * sizeof(node));
		progress->doubted[progress->nr_doubted++] = node;
	}
	for (size_t i = 0; i < PIECE_CHUNKS; i++)
		record->sums[i] = err ? SUM_UNKNOWN : state->sums[i];
	record->copied_len = err ? 0 : req->len;
	pass->temp->written_bytes += err ? 0 : state->written_bytes;
	/* A temporary file that needs no change shows no progress itself, however long the comparing takes. */
	if (!err)
		report_progress();
	return err;
}

static int run_piece(struct copy_pass *pass, struct piece_state *record)
{
	struct temp_file *temp = pass->temp;
	const uint64_t offset = record->by_place.subkey * PIECE_BYTES;
	struct write_piece_req req = { temp->ino, offset, MIN(PIECE_BYTES, pass->source.size - offset), temp->revision,
				       .state = { .mark = pass->progress->mark,
						  .sparse = pass->source.used_bytes < pass->source.size } };
	bool from_backing = false;
	int result = plan(pass, offset / CHUNK_BYTES, &req.state, &from_backing);

	if (result < 0 || req.state.skipped == (1U << chunks_for(req.len)) - 1)
		return MIN(result, 0);
	memcpy(req.state.sums, record->sums, sizeof(record->sums));
	result = copy_piece(pass, record, (uint32_t)result, &req);
	if (result == -EIO && from_backing && flusher_recheck(temp->ino) == -E_CHANGED_EXTERNALLY)
		return -E_CHANGED_EXTERNALLY;
	if (result || !temp->evict || !pass->source.writers)
		return result;
	result = home_ask(temp->ino, OP_WB_EVICT_PIECE, &req, NULL);
	temp->freed_bytes += (uint64_t)MAX(result, 0);
	return MIN(result, 0);
}

static void run_work(void *arg)
{
	struct piece_work *work = arg;
	struct copy_pass *pass = work->pass;
	int err = pass->err ? 0 : run_piece(pass, work->record);

	pass->err = pass->err ? pass->err : err;
	free(work);
}

static void visit(struct copy_pass *pass, struct piece_state *record)
{
	const uint64_t len = MIN(PIECE_BYTES, pass->source.size - record->by_place.subkey * PIECE_BYTES);
	struct piece_work *work;

	if (record->visited ||
	    (pass->temp->quick && !pass->temp->evict && pass->source.writers && record->copied_len == len))
		return;
	record->visited = true;
	work = xmalloc(sizeof(*work));
	*work = (struct piece_work){ pass, record };
	wait_group_start(&pass->crew, &piece_slots, run_work, work);
}

/* The first piece from `offset` on that may hold data; at or beyond the end if there is none. */
static int64_t next_piece(const struct copy_pass *pass, struct handle *handle, uint64_t offset)
{
	int64_t data;

	if (offset >= pass->source.size || pass->source.used_bytes >= pass->source.size)
		return (int64_t)MIN(offset, FILE_MAX_BYTES);
	data = vfs_seek(handle, offset, SEEK_DATA);
	/* Reading will tell what is wrong, if it matters. */
	if (data < 0 && data != -ENXIO)
		return (int64_t)offset;
	return data < 0 ? (int64_t)FILE_MAX_BYTES : data - data % (int64_t)PIECE_BYTES;
}

static int copy_pieces(struct copy_pass *pass)
{
	struct handle *handle;
	int err = vfs_open(FROM_DAEMON, pass->temp->ino, O_RDONLY, &handle);

	if (err)
		return err;
	for (uint64_t at = 0; !pass->err && (at = (uint64_t)next_piece(pass, handle, at)) < pass->source.size;
	     at += PIECE_BYTES)
		visit(pass, record_get(pass->progress, at / PIECE_BYTES));
	/* What has become a hole since. */
	list_for_each(record, &pass->progress->records, struct piece_state, link)
		visit(pass, record);
	wait_group_wait(&pass->crew);
	vfs_close(handle);
	return pass->err;
}

static int stamp_source(const struct temp_file *temp, struct stamp *stamp)
{
	struct found found;
	int err = vfs_getattr(temp->ino, &found);

	if (!err)
		err = mount_stamp(&found, stamp);
	if (!err && found.attr.resting && temp->may_rest)
		stamp->writers = 0;
	return err;
}

static int set_attrs(struct copy_pass *pass, const struct stamp *source)
{
	struct temp_file *temp = pass->temp;
	struct batch *batch = temp_file_batch(temp->dir, temp->ino, temp->revision);
	struct request request = { .op = DO_SET_ATTRS, .end = TARGET, .flags = WITH_ATTRS_ONLY };
	struct worker_channel *channel;
	int err = copier_begin(&channel);

	batch->items[0].stamp[SOURCE] = *source;
	batch->items[0].flags |= temp->stays_private ? ITEM_PRIVATE : 0;
	batch->items[0].temp = pass->progress->mark;
	if (!err) {
		err = mount_read(&(struct mount_task){ .request = &request, .buffer = backing_io_buffer(channel) },
				 batch->items);
		request.data_in = request.data_out;
		batch->items[0].stamp[SOURCE].mode = mode_for_now(batch->items[0].stamp[SOURCE].mode);
		if (!err)
			backing_io_run(channel, batch, &request);
		copier_end(channel);
	}
	note_mark(pass->progress, batch->items);
	temp->stamp = batch->items[0].stamp[TARGET];
	err = err ? err : batch->items[0].err;
	batch_free(batch);
	return err;
}

static void release_writers(struct copy_pass *pass)
{
	if (pass->holding)
		changelog_release(pass->temp->ino);
	pass->holding = false;
}

static int finish(struct copy_pass *pass)
{
	struct temp_file *temp = pass->temp;
	struct stamp after;
	int err = stamp_source(temp, &after);

	release_writers(pass);
	if (err || pass->source.writers || after.writers || !stamp_same(&pass->source, &after, true))
		return err ? err : on_temp(pass, DO_CREATE, WITH_RESUME | WITH_ANY_STAMP | WITH_FINISH);
	err = set_attrs(pass, &after);
	crash_point("backing-temp-whole");
	temp->whole = !err;
	temp->version = after.version;
	temp->torn = after.torn;
	return err;
}

/* A temporary file that cannot be completed must not keep other files out. Returns whether its records still hold. */
static bool give_quota_back(struct copy_pass *pass)
{
	const int err = pass->temp->err;

	pass->progress = table_find(&progresses, pass->temp->ino, 0, struct copy_progress, by_ino);
	if ((err != -ENOSPC && err != -EDQUOT) || pass->source.writers || !pass->progress || pass->progress->nr_doubted)
		return true;
	return !begin_afresh(pass);
}

/* Returns whether it is worth another, since the file has changed meanwhile. */
static bool run_pass(struct copy_pass *pass)
{
	struct temp_file *temp = pass->temp;

	pass->err = 0;
	temp->err = stamp_source(temp, &pass->source);
	if (!temp->err)
		temp->err = prepare(pass);
	if (!temp->err)
		temp->err = record_least_length(temp, pass->source.size);
	if (!temp->err)
		temp->err = copy_pieces(pass);
	if (!temp->err)
		temp->err = finish(pass);
	release_writers(pass);
	return !temp->err && !temp->whole;
}

static void run_passes(struct copy_pass *pass)
{
	const int64_t began_ns = monotonic_ns();
	bool behind = run_pass(pass);

	/* The next pass finds out what that means. */
	if (pass->temp->err == -E_TAMPERED)
		behind = run_pass(pass);
	if (behind && pass->temp->may_hold && monotonic_ns() - began_ns > BRIEF_PASS_NS)
		behind = run_pass(pass);
	pass->holding = behind && pass->temp->may_hold && !changelog_hold(pass->temp->ino);
	if (pass->holding)
		run_pass(pass);
}

/* A later append then need not read the file back. */
static void remember_sums(const struct copy_progress *progress)
{
	sums_forget(progress->by_ino.key);
	list_for_each(record, &progress->records, struct piece_state, link)
		for (uint64_t i = 0; i < PIECE_CHUNKS; i++)
			sums_remember(progress->by_ino.key, progress->revision,
				      record->by_place.subkey * PIECE_CHUNKS + i, record->sums[i]);
}

void large_write(struct temp_file *temp)
{
	static bool ready;
	struct copy_pass pass = { .temp = temp };

	if (!ready)
		piece_slots.free = MIN((size_t)PIECES_PER_NODE * job.nr_nodes, MAX_PIECES);
	ready = true;
	run_passes(&pass);
	if (temp->whole && pass.progress)
		remember_sums(pass.progress);
	if (temp->whole || temp->err == -ESTALE || !give_quota_back(&pass))
		content_forget(temp->ino);
}
