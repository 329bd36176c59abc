/*
 * The keeper's side of large drafts. What it knows of one is in memory only. Without that it starts afresh, or, if
 * chunks were evicted to the draft, clears everything else in it.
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
#include "staging/writeback/content.h"
#include "staging/writeback/news.h"
#include "staging/writeback/shadow.h"

#define PIECES_PER_NODE 8
#define MAX_PIECES 512
#define EXTENTS_PER_CALL 256
/* After a longer pass, another one catches up before writers are held. */
#define BRIEF_PASS_NS NS_PER_S

struct record {
	struct table_link by_place; /* the inode, and the piece's number */
	struct list link;
	uint64_t sums[PIECE_CHUNKS];
	uint64_t copied_len;
	bool visited; /* in this pass */
};

struct progress {
	struct table_link by_ino;
	uint32_t edition;
	uint64_t size;
	struct temp_mark mark; /* zeroed after a call that may or may not have changed its length */
	struct list records;
	uint32_t *doubted; /* nodes that may still be writing a piece */
	size_t nr_doubted;
};

struct pass {
	struct draft *draft;
	struct progress *progress;
	struct stamp source;
	struct wait_group crew;
	bool holding; /* the file's writers */
	int err;
};

struct errand {
	struct pass *pass;
	struct record *record;
};

static struct table progresses, records;
static struct semaphore piece_slots;

static struct record *record_get(struct progress *progress, uint64_t number)
{
	struct record *record = table_find(&records, progress->by_ino.key, number, struct record, by_place);

	if (!record) {
		record = xcalloc(1, sizeof(*record));
		table_insert(&records, &record->by_place, progress->by_ino.key, number);
		list_append(&progress->records, &record->link);
	}
	return record;
}

/* The draft now ends at `size`. */
static void cut_records(struct progress *progress, uint64_t size)
{
	list_for_each(record, &progress->records, struct record, link) {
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
	struct progress *progress = table_find(&progresses, ino, 0, struct progress, by_ino);

	if (!progress)
		return;
	progress->size = UINT64_MAX;
	cut_records(progress, 0);
	table_remove(&progresses, &progress->by_ino);
	free(progress->doubted);
	free(progress);
}

static void note_mark(struct progress *progress, const struct item *item)
{
	if (item->err != -E_TAMPERED)
		progress->mark = item->err ? (struct temp_mark){ 0 } : item->temp;
}

static int on_draft(struct pass *pass, enum request_op op, uint32_t flags)
{
	struct batch *batch = draft_batch(pass->draft->dir, pass->draft->ino, pass->draft->edition);
	int err;

	batch->items[0].stamp[SOURCE] = pass->source;
	batch->items[0].temp = pass->progress->mark;
	outside_run(NULL, batch, &(struct request){ .op = op, .end = TARGET, .flags = flags });
	note_mark(pass->progress, batch->items);
	err = batch->items[0].err;
	batch_free(batch);
	return err;
}

/* With 0 it holds nothing, and so lacks nothing. */
static int record_least_length(const struct draft *draft, uint64_t length)
{
	struct edition edition;
	int err = edition_read(draft->ino, draft->edition, &edition);

	if (err || edition.stamp.size == length)
		return unless_absent(err);
	edition.stamp.size = length;
	if (!length)
		edition.flags &= ~EDITION_LOST;
	err = db_begin(DB_FREES);
	if (err)
		return err;
	edition_put(&edition);
	return db_commit();
}

/* Gives the draft that is there the file's size, which must not hide that someone has shortened it. */
static int resume(struct pass *pass)
{
	const struct draft *draft = pass->draft;
	struct edition edition = { 0 };
	int err = unless_absent(edition_read(draft->ino, draft->edition, &edition));

	if (err)
		return err;
	if (edition.flags & EDITION_LOST)
		return -E_TAMPERED;
	err = record_least_length(draft, MIN(edition.stamp.size, pass->source.size));
	if (!err && !pass->progress->mark.ino)
		err = draft_check_length(NULL, draft->dir, draft_name(draft->ino, draft->edition).text,
					 MIN(edition.stamp.size, pass->source.size));
	return err ? err : on_draft(pass, DO_CREATE, WITH_RESUME | WITH_ANY_STAMP);
}

static int clear_range(const struct pass *pass, uint64_t offset, uint64_t end)
{
	const struct draft *draft = pass->draft;
	struct request request = { .op = DO_OPEN, .end = TARGET, .flags = WITH_WRITING | WITH_ANY_STAMP };
	struct batch *batch = draft_batch(draft->dir, draft->ino, draft->edition);
	struct worker_channel *channel;
	int closed, err = offset < end ? copier_begin(&channel) : 1;

	batch->items[0].temp = pass->progress->mark;
	if (!err) {
		err = outside_run(channel, batch, &request);
		if (!err) {
			request.op = DO_CLEAR_RANGE;
			request.offset = offset;
			request.next = end;
			err = outside_run(channel, NULL, &request);
			request.op = DO_CLOSE;
			closed = outside_run(channel, NULL, &request);
			err = err ? err : closed;
		}
		copier_end(channel);
	}
	batch_free(batch);
	return MIN(err, 0);
}

/* Finds the first run of chunks from `first` on that only the draft holds. Returns whether there is one, or -errno. */
static int find_evicted(const struct draft *draft, uint64_t first, struct extent *found)
{
	struct extent extents[EXTENTS_PER_CALL];
	int count;

	for (; (count = vfs_extents(draft->ino, first, extents, ARRAY_SIZE(extents))) > 0;
	     first = extents[count - 1].end)
		for (int i = 0; i < count; i++)
			if (extents[i].volume == backing_volume(draft->edition)) {
				*found = extents[i];
				found->first = MAX(found->first, first);
				return 1;
			}
	return count;
}

static int begin_afresh(struct pass *pass)
{
	struct extent evicted = { 0 };
	uint64_t done = 0;
	int err, found = find_evicted(pass->draft, 0, &evicted);

	cut_records(pass->progress, 0);
	pass->progress->size = pass->source.size;
	if (found <= 0) {
		err = found ? found : record_least_length(pass->draft, 0);
		return err ? err : on_draft(pass, DO_CREATE, 0);
	}
	err = resume(pass);
	if (err == -ENOENT || err == -E_TAMPERED)
		return keeper_top_is_there() ? -E_DRAFT_LOST : -EIO;
	for (; !err && found > 0; found = find_evicted(pass->draft, done, &evicted)) {
		err = clear_range(pass, done * CHUNK_BYTES, evicted.first * CHUNK_BYTES);
		for (done = evicted.first; done < evicted.end; done++)
			record_get(pass->progress, done / PIECE_CHUNKS)->sums[done % PIECE_CHUNKS] = SUM_UNKNOWN;
	}
	return err || found ? MIN(err, found) : clear_range(pass, done * CHUNK_BYTES, pass->source.size);
}

static int await_doubted(struct progress *progress)
{
	const struct ino_req req = { progress->by_ino.key };

	for (; progress->nr_doubted; progress->nr_doubted--) {
		const uint32_t node = progress->doubted[progress->nr_doubted - 1];

		if (rpc_ask(node, OP_WB_AWAIT_PIECES, &req, NULL) && node_state(node) != NODE_DEAD)
			return -EIO;
	}
	return 0;
}

/* Makes sure that the draft exists at the file's size, and that we know what it holds. */
static int prepare(struct pass *pass)
{
	const struct draft *draft = pass->draft;
	struct progress *progress = table_find(&progresses, draft->ino, 0, struct progress, by_ino);
	int err = -ENOENT;

	pass->progress = progress;
	if (progress && progress->edition == draft->edition) {
		err = await_doubted(progress);
		if (!err)
			err = resume(pass);
		/* It may have been cut although that failed. */
		cut_records(progress, err ? MIN(progress->size, pass->source.size) : pass->source.size);
	}
	if (err == -E_TAMPERED) {
		const int evicted = find_evicted(draft, 0, &(struct extent){ 0 });

		/* Later pieces may have made it long again, so readers and later daemons must be told. */
		if (evicted > 0)
			edition_add_flags(draft->ino, draft->edition, EDITION_LOST);
		err = evicted < 0 ? evicted : evicted ? -E_DRAFT_LOST : -ENOENT;
	}
	if (err != -ENOENT)
		return err;
	content_forget(draft->ino);
	pass->progress = xcalloc(1, sizeof(*progress));
	pass->progress->edition = draft->edition;
	table_insert(&progresses, &pass->progress->by_ino, draft->ino, 0);
	err = begin_afresh(pass);
	if (err)
		content_forget(draft->ino);
	return err;
}

/* Picks the chunks to leave out. Returns the node that holds most of the others, or -errno. */
static int plan(const struct pass *pass, uint64_t first, struct piece_sums *state, bool *from_outside)
{
	const struct draft *draft = pass->draft;
	const bool held_only = draft->with_gaps || (pass->source.writers && (draft->evict || draft->quick));
	struct extent extents[PIECE_CHUNKS];
	uint32_t nodes[PIECE_CHUNKS], best = ino_node(draft->ino), best_count = 0, count = 0;
	const int nr_extents = vfs_extents(draft->ino, first, extents, PIECE_CHUNKS);

	for (const struct extent *extent = extents; extent < extents + MAX(nr_extents, 0); extent++) {
		for (uint64_t at = MAX(extent->first, first); at < MIN(extent->end, first + PIECE_CHUNKS); at++) {
			uint32_t held = 0;

			if (volume_is_backing(extent->volume)) {
				state->skipped |= (held_only || volume_edition(extent->volume) == draft->edition)
						  << (at - first);
				*from_outside |= !(state->skipped >> (at - first) & 1);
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

static int copy_piece(struct pass *pass, struct record *record, uint32_t node, struct write_piece_req *req)
{
	struct progress *progress = pass->progress;
	struct piece_sums *state = &req->state;
	struct rpc call = { .req = req, .rep = state, .in = pass->draft->dir, .in_len = strlen(pass->draft->dir) + 1 };
	const int err = rpc_call(node, OP_WB_WRITE_PIECE, &call);

	if (err && call.delivery == RPC_IN_DOUBT) {
		progress->doubted = xrealloc(progress->doubted, (progress->nr_doubted + 1) * sizeof(node));
		progress->doubted[progress->nr_doubted++] = node;
	}
	for (size_t i = 0; i < PIECE_CHUNKS; i++)
		record->sums[i] = err ? SUM_UNKNOWN : state->sums[i];
	record->copied_len = err ? 0 : req->len;
	pass->draft->written_bytes += err ? 0 : state->written_bytes;
	/* A draft that needs no change shows no progress itself, however long the comparing takes. */
	if (!err)
		news_progress();
	return err;
}

static int run_piece(struct pass *pass, struct record *record)
{
	struct draft *draft = pass->draft;
	const uint64_t offset = record->by_place.subkey * PIECE_BYTES;
	struct write_piece_req req = { draft->ino, offset, MIN(PIECE_BYTES, pass->source.size - offset), draft->edition,
				       .state = { .mark = pass->progress->mark,
						  .sparse = pass->source.used_bytes < pass->source.size } };
	bool from_outside = false;
	int result = plan(pass, offset / CHUNK_BYTES, &req.state, &from_outside);

	if (result < 0 || req.state.skipped == (1U << chunks_for(req.len)) - 1)
		return MIN(result, 0);
	memcpy(req.state.sums, record->sums, sizeof(record->sums));
	result = copy_piece(pass, record, (uint32_t)result, &req);
	if (result == -EIO && from_outside && keeper_recheck(draft->ino) == -E_CHANGED_OUTSIDE)
		return -E_CHANGED_OUTSIDE;
	if (result || !draft->evict || !pass->source.writers)
		return result;
	result = home_ask(draft->ino, OP_WB_EVICT_PIECE, &req, NULL);
	draft->freed_bytes += (uint64_t)MAX(result, 0);
	return MIN(result, 0);
}

static void run_errand(void *arg)
{
	struct errand *errand = arg;
	struct pass *pass = errand->pass;
	int err = pass->err ? 0 : run_piece(pass, errand->record);

	pass->err = pass->err ? pass->err : err;
	free(errand);
}

static void visit(struct pass *pass, struct record *record)
{
	const uint64_t len = MIN(PIECE_BYTES, pass->source.size - record->by_place.subkey * PIECE_BYTES);
	struct errand *errand;

	if (record->visited ||
	    (pass->draft->quick && !pass->draft->evict && pass->source.writers && record->copied_len == len))
		return;
	record->visited = true;
	errand = xmalloc(sizeof(*errand));
	*errand = (struct errand){ pass, record };
	wait_group_start(&pass->crew, &piece_slots, run_errand, errand);
}

/* The first piece from `offset` on that may hold data; at or beyond the end if there is none. */
static int64_t next_piece(const struct pass *pass, struct handle *handle, uint64_t offset)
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

static int copy_pieces(struct pass *pass)
{
	struct handle *handle;
	int err = vfs_open(FROM_DAEMON, pass->draft->ino, O_RDONLY, &handle);

	if (err)
		return err;
	for (uint64_t at = 0; !pass->err && (at = (uint64_t)next_piece(pass, handle, at)) < pass->source.size;
	     at += PIECE_BYTES)
		visit(pass, record_get(pass->progress, at / PIECE_BYTES));
	/* What has become a hole since. */
	list_for_each(record, &pass->progress->records, struct record, link)
		visit(pass, record);
	wait_group_wait(&pass->crew);
	vfs_close(handle);
	return pass->err;
}

static int stamp_source(const struct draft *draft, struct stamp *stamp)
{
	struct found found;
	int err = vfs_getattr(draft->ino, &found);

	if (!err)
		err = mount_stamp(&found, stamp);
	if (!err && found.attr.resting && draft->may_rest)
		stamp->writers = 0;
	return err;
}

static int set_attrs(struct pass *pass, const struct stamp *source)
{
	struct draft *draft = pass->draft;
	struct batch *batch = draft_batch(draft->dir, draft->ino, draft->edition);
	struct request request = { .op = DO_SET_ATTRS, .end = TARGET, .flags = WITH_ATTRS_ONLY };
	struct worker_channel *channel;
	int err = copier_begin(&channel);

	batch->items[0].stamp[SOURCE] = *source;
	batch->items[0].flags |= draft->stays_private ? ITEM_PRIVATE : 0;
	batch->items[0].temp = pass->progress->mark;
	if (!err) {
		err = mount_read(&(struct mount_task){ .request = &request, .buffer = outside_buffer(channel) },
				 batch->items);
		request.data_in = request.data_out;
		batch->items[0].stamp[SOURCE].mode = mode_for_now(batch->items[0].stamp[SOURCE].mode);
		if (!err)
			outside_run(channel, batch, &request);
		copier_end(channel);
	}
	note_mark(pass->progress, batch->items);
	draft->stamp = batch->items[0].stamp[TARGET];
	err = err ? err : batch->items[0].err;
	batch_free(batch);
	return err;
}

static void release_writers(struct pass *pass)
{
	if (pass->holding)
		changes_release(pass->draft->ino);
	pass->holding = false;
}

static int finish(struct pass *pass)
{
	struct draft *draft = pass->draft;
	struct stamp after;
	int err = stamp_source(draft, &after);

	release_writers(pass);
	if (err || pass->source.writers || after.writers || !stamp_same(&pass->source, &after, true))
		return err ? err : on_draft(pass, DO_CREATE, WITH_RESUME | WITH_ANY_STAMP | WITH_FINISH);
	err = set_attrs(pass, &after);
	crash_point("draft-whole");
	draft->whole = !err;
	draft->version = after.version;
	draft->torn = after.torn;
	return err;
}

/* A draft that cannot be completed must not keep other files out. Returns whether its records still hold. */
static bool give_quota_back(struct pass *pass)
{
	const int err = pass->draft->err;

	pass->progress = table_find(&progresses, pass->draft->ino, 0, struct progress, by_ino);
	if ((err != -ENOSPC && err != -EDQUOT) || pass->source.writers || !pass->progress || pass->progress->nr_doubted)
		return true;
	return !begin_afresh(pass);
}

/* Returns whether it is worth another, since the file has changed meanwhile. */
static bool run_pass(struct pass *pass)
{
	struct draft *draft = pass->draft;

	pass->err = 0;
	draft->err = stamp_source(draft, &pass->source);
	if (!draft->err)
		draft->err = prepare(pass);
	if (!draft->err)
		draft->err = record_least_length(draft, pass->source.size);
	if (!draft->err)
		draft->err = copy_pieces(pass);
	if (!draft->err)
		draft->err = finish(pass);
	release_writers(pass);
	return !draft->err && !draft->whole;
}

static void run_passes(struct pass *pass)
{
	const int64_t began_ns = monotonic_ns();
	bool behind = run_pass(pass);

	/* The next pass finds out what that means. */
	if (pass->draft->err == -E_TAMPERED)
		behind = run_pass(pass);
	if (behind && pass->draft->may_hold && monotonic_ns() - began_ns > BRIEF_PASS_NS)
		behind = run_pass(pass);
	pass->holding = behind && pass->draft->may_hold && !changes_hold(pass->draft->ino);
	if (pass->holding)
		run_pass(pass);
}

void large_write(struct draft *draft)
{
	static bool ready;
	struct pass pass = { .draft = draft };

	if (!ready)
		piece_slots.free = MIN((size_t)PIECES_PER_NODE * job.nr_nodes, MAX_PIECES);
	ready = true;
	run_passes(&pass);
	if (draft->whole || draft->err == -ESTALE || !give_quota_back(&pass))
		content_forget(draft->ino);
}
