/*
 * Keeps a leader that is cut off, and may not know it, from replacing what a later command has saved under another.
 * That shows at the target, which has then changed since this command was given. Only for such a target is the leader
 * asked whether it can rule out another.
 */
#include "fs/cluster/job.h"
#include "staging/copy/engine.h"

static enum rivals ask_leader(struct share *share)
{
	const int answer = share_send(share, leader_of(share->id), &(struct message){ .kind = MSG_RIVALS });

	return answer < 0 ? RIVALS_UNKNOWN : (enum rivals)answer;
}

static bool is_recent(const struct share *share, const struct item *item)
{
	return item->old.mode && item->old.ctime_ns > share->options.begun_ns &&
	       !looks_alike(&item->stamp[SOURCE], &item->old);
}

static bool is_in_doubt(const struct share *share, const struct item *item)
{
	return !item->err && item->flags & ITEM_TEMP && (is_recent(share, item) || item->history == TARGET_OTHERS_COPY);
}

static bool applies(const struct batch *batch)
{
	return job.nr_nodes > 1 && !batch->dir[TARGET].inside;
}

void fence_check(struct share *share, struct batch *batch)
{
	enum rivals rivals = RIVALS_NONE;
	bool any = false;

	batch_for_each(item, batch)
		any |= is_in_doubt(share, item);
	if (any && applies(batch))
		rivals = ask_leader(share);
	batch_for_each(item, batch) {
		/* A pass that began in that knowledge has judged the ledger's word by the other leader's times. */
		const bool doubts_ledger = rivals == RIVALS_LED && !share->options.overtaken;

		if (rivals == RIVALS_NONE || !is_in_doubt(share, item))
			continue;
		if (is_recent(share, item) && (target_is_foreign(item) || doubts_ledger))
			item->err = -E_NEWER;
		/* The later command may have found it in place, and so left no mark on it. */
		else if (item->history == TARGET_OTHERS_COPY)
			item->history = TARGET_UNCHECKED;
	}
}

void fence_land(struct share *share, struct batch *batch)
{
	const uint32_t flags = share_flush_policy(share, 0);
	bool any = false;

	side_do(share, batch, TARGET, DO_LAND, flags | (applies(batch) ? WITH_SPARING : 0), NULL);
	batch_for_each(item, batch)
		any |= item->err == -E_NEWER;
	if (!any || share->options.overtaken || ask_leader(share) != RIVALS_NONE)
		return;
	batch_for_each(item, batch)
		item->err = item->err == -E_NEWER ? 0 : item->err;
	side_do(share, batch, TARGET, DO_LAND, flags, NULL);
}
