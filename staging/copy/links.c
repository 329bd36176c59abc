/*
 * Hard links. The first of a file's names that any node meets is copied, and the leader notes its target. The other
 * names wait until all copies have been committed, and are then linked to it; where that cannot be, they are copied
 * too.
 */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/table.h"
#include "staging/copy/engine.h"
#include "staging/copy/keys.h"

typedef int link_handler(struct rpc *call, const struct batch *batch, const struct item *item, const struct key *key);

/* Answers with a byte: whether the item is the first name. */
static int claim_one(struct rpc *call, const struct batch *batch, const struct item *item, const struct key *key)
{
	char *path = path_join(batch->dir[TARGET].path, item->name[TARGET]);
	struct db_bytes value;
	const int err = db_get(DB_STAGING, DB_BYTES(*key), &value);
	const bool first = err == -ENOENT;

	if (first && strlen(path) < PATH_MAX)
		key_put(key, (struct db_bytes){ path, strlen(path) + 1 });
	free(path);
	return unless_absent(err) ? err : rpc_answer(call, &first, 1);
}

static int give_up_one(struct rpc *call, const struct batch *batch, const struct item *item, const struct key *key)
{
	(void)call, (void)batch, (void)item;
	return key_put(key, (struct db_bytes){ "", 1 });
}

/* Answers with the first name's target and its NUL; empty if there is none. */
static int find_one(struct rpc *call, const struct batch *batch, const struct item *item, const struct key *key)
{
	struct db_bytes value;
	const int err = db_get(DB_STAGING, DB_BYTES(*key), &value);

	(void)batch, (void)item;
	if (err)
		return err == -ENOENT ? rpc_answer(call, "", 1) : err;
	return rpc_answer(call, value.data, value.len);
}

/* The payload is a batch. */
static int serve_each(struct rpc *call, link_handler *handler)
{
	const struct pass_req *req = call->req;
	struct batch *batch = batch_unpack(call->in, call->in_len);
	int err = batch ? 0 : -EPROTO;

	for (size_t i = 0; !err && i < batch->count; i++) {
		const struct key key = key_of(KEY_LINK, req->pass, batch->items[i].link_key, 0);

		err = handler(call, batch, &batch->items[i], &key);
	}
	batch_free(batch);
	return err;
}

static int serve_claim(struct rpc *call)
{
	return serve_each(call, claim_one);
}

static int serve_give_up(struct rpc *call)
{
	return serve_each(call, give_up_one);
}

static int serve_find(struct rpc *call)
{
	return serve_each(call, find_one);
}

void links_init(void)
{
	staging_serve(OP_LINKS_CLAIM, serve_claim);
	staging_serve(OP_LINKS_GIVE_UP, serve_give_up);
	staging_serve(OP_LINKS_FIND, serve_find);
}

static bool has_other_names(const struct item *item, const void *unused)
{
	(void)unused;
	return item->stamp[SOURCE].nlink > 1;
}

/* Names that were seen with different content are different files. Device numbers differ from node to node. */
static uint64_t link_key(const struct batch *batch, const struct stamp *source)
{
	if (batch->dir[SOURCE].in_mount)
		return table_hash(source->ino, source->version);
	return table_hash(table_hash(source->ino, source->size + batch->dir[TARGET].in_mount),
			  table_hash(source->mtime_ns, source->ctime_ns));
}

void links_claim(struct mover *mover, struct batch *batch)
{
	struct batch *linked = batch_take(batch, has_other_names, NULL);
	char first[BATCH_MOST_ITEMS];
	struct rpc call = { .req = &(struct pass_req){ mover->id }, .out = first, .out_cap = sizeof(first) };
	bool answered;

	if (!linked)
		return;
	batch_for_each(item, linked)
		item->link_key = link_key(linked, &item->stamp[SOURCE]);
	answered = !mover_call_with_batch(mover, leader_of(mover->id), OP_LINKS_CLAIM, &call, linked) &&
		   call.out_len == linked->count;
	for (size_t i = 0; i < linked->count; i++)
		linked->items[i].flags |= !answered || first[i] ? ITEM_FIRST_NAME : ITEM_OTHER_NAME;
	spool_put(&mover->other_names, batch_take_flagged(linked, ITEM_OTHER_NAME));
	batch_for_each(item, linked)
		batch_add(batch, item);
	batch_free(linked);
}

void links_give_up(struct mover *mover, const struct batch *batch)
{
	struct rpc call = { .req = &(struct pass_req){ mover->id } };
	struct batch *firsts = batch_like(batch);

	batch_for_each(item, batch)
		if (item->flags & ITEM_FIRST_NAME)
			batch_add(firsts, item);
	/* Were the leader not to hear of it, other names would be linked to an old target. */
	if (firsts->count && mover_call_with_batch(mover, leader_of(mover->id), OP_LINKS_GIVE_UP, &call, firsts))
		mover->err = -EHOSTDOWN;
	batch_free(firsts);
}

/* Puts each item's first name in the buffer. */
static int find_firsts(struct mover *mover, struct batch *batch, struct request *request, char *buffer)
{
	struct rpc call = { .req = &(struct pass_req){ mover->id }, .out = buffer, .out_cap = BLOCK_BYTES };
	int err = mover_call_with_batch(mover, leader_of(mover->id), OP_LINKS_FIND, &call, batch);

	batch_for_each(item, batch) {
		const char *path = buffer + request->data_in;
		const size_t left = err ? 0 : call.out_len - request->data_in, len = strnlen(path, left);

		item->data_at = request->data_in;
		item->data_len = len < left ? len + 1 : 0;
		item->xattrs_len = 0;
		request->data_in += item->data_len;
		if (item->data_len < 2 || !path_valid(path))
			item->err = -E_CHANGED;
	}
	return err;
}

static void link_batch(struct mover *mover, struct batch *batch)
{
	struct request request = { .op = DO_LINK, .end = TARGET };
	struct worker_channel *channel;
	int err = mover->stop ? -ECANCELED : channel_get(mover, false, &channel);

	if (!err) {
		err = find_firsts(mover, batch, &request, channel_memory(channel)->buffer);
		if (!err)
			dispatch(mover, batch, &request, channel);
		channel_put(channel);
	}
	batch_fail(batch, err);
}

static void copy_instead(struct mover *mover, struct batch *batch)
{
	if (batch)
		batch_for_each(item, batch)
			item->flags &= ~ITEM_OTHER_NAME;
	place_and_copy(mover, batch);
}

void links_make(struct mover *mover, struct batch *batch)
{
	struct batch *unlinkable;

	link_batch(mover, batch);
	unlinkable = batch_take_failed(batch, -E_CANNOT_KEEP);
	if (unlinkable)
		note_lost(mover, unlinkable, LOST_HARD_LINKS);
	copy_instead(mover, unlinkable);
	copy_instead(mover, batch_take_failed(batch, -E_CHANGED));
	drop_failed(mover, batch, "linking");
	batch_for_each(item, batch) {
		if (!(item->flags & ITEM_CURRENT) && S_ISREG(item->stamp[SOURCE].mode))
			mover->counts[COUNT_DONE_BYTES] += item->stamp[SOURCE].size;
		if ((item->flags & ITEM_TEMP) && (item->flags & ITEM_UNPROVEN))
			item->flags &= ~ITEM_CURRENT;
		/* The sums under this name, if it was once the first, tell of other content. */
		if ((item->flags & ITEM_TEMP) || !(item->flags & ITEM_CURRENT))
			item->nonce = 0;
	}
	mover_flush_policy(mover, batch->count);
	commit_add(mover, batch);
}
