/*
 * Keeps a leader that is cut off, and may not know it, from replacing what a later command has saved under another.
 * That shows at the target, which has then changed since this command was given. Only for such a target is the leader
 * asked whether it can rule out another.
 */
#include "fs/cluster/job.h"
#include "staging/copy/engine.h"

static enum rivals ask_leader(struct mover *mover)
{
	struct rpc call = { .req = &(struct pass_req){ mover->id } };
	const int answer = mover_call(mover, leader_of(mover->id), OP_RIVALS, &call);

	return answer < 0 ? RIVALS_UNKNOWN : (enum rivals)answer;
}

static bool is_recent(const struct mover *mover, const struct item *item)
{
	return item->old.mode && item->old.ctime_ns > mover->options.begun_ns &&
	       !looks_alike(&item->stamp[SOURCE], &item->old);
}

static bool is_in_doubt(const struct mover *mover, const struct item *item)
{
	return !item->err && item->flags & ITEM_TEMP && (is_recent(mover, item) || item->history == TARGET_OTHERS_COPY);
}

static bool applies(const struct batch *batch)
{
	return job.nr_nodes > 1 && !batch->dir[TARGET].in_mount;
}

void fence_check(struct mover *mover, struct batch *batch)
{
	enum rivals rivals = RIVALS_NONE;
	bool any = false;

	batch_for_each(item, batch)
		any |= is_in_doubt(mover, item);
	if (any && applies(batch))
		rivals = ask_leader(mover);
	batch_for_each(item, batch) {
		/* A pass that began in that knowledge has judged the sync state's word by the other leader's times. */
		const bool doubts_ledger = rivals == RIVALS_LED && !mover->options.overtaken;

		if (rivals == RIVALS_NONE || !is_in_doubt(mover, item))
			continue;
		if (is_recent(mover, item) && (target_is_foreign(item) || doubts_ledger))
			item->err = -E_NEWER;
		/* The later command may have found it in place, and so left no mark on it. */
		else if (item->history == TARGET_OTHERS_COPY)
			item->history = TARGET_UNCHECKED;
	}
}

void fence_commit(struct mover *mover, struct batch *batch)
{
	const uint32_t flags = mover_flush_policy(mover, 0);
	bool any = false;

	dispatch_op(mover, batch, TARGET, DO_COMMIT, flags | (applies(batch) ? WITH_SPARING : 0), NULL);
	batch_for_each(item, batch)
		any |= item->err == -E_NEWER;
	if (!any || mover->options.overtaken || ask_leader(mover) != RIVALS_NONE)
		return;
	batch_for_each(item, batch)
		item->err = item->err == -E_NEWER ? 0 : item->err;
	dispatch_op(mover, batch, TARGET, DO_COMMIT, flags, NULL);
}
