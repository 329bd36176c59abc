#include "fs/meta/names/pending.h"

#include <stdlib.h>
#include <string.h>

#include "fs/meta/coherence/lease.h"
#include "fs/meta/names/shard.h"
#include "fs/net/nodes.h"

#define LOOK_AGAIN_NS MIN(100 * NS_PER_MS, job.timeout_ns / 20)

/* Few changes are under way at a node at once, so a list will do. */
static struct list shares;

struct list *pending_shares(void)
{
	return &shares;
}

static struct share *find_conflict(const struct step *steps, size_t count, bool prepared_only)
{
	list_for_each(share, &shares, struct share, link)
		for (size_t i = 0; i < share->nr_steps && (share->prepared || !prepared_only); i++)
			for (size_t j = 0; j < count; j++)
				if (step_conflicts(&share->intent.steps[i], &steps[j]))
					return share;
	return NULL;
}

/* Begins to find out whether the nodes that the share waits for are there. Returns whether it is stuck for now. */
static bool is_stuck(const struct share *share)
{
	if (!share->prepared)
		return false;
	node_suspect(share->intent.req.coordinator);
	node_suspect(share->intent.req.decider);
	return node_is_lost(share->intent.req.decider);
}

/* Time is counted in short waits, so that a pause of this node is not taken for a long one. */
static int wait_for_conflicts(const struct step *steps, size_t count, bool prepared_only)
{
	int64_t waited_ns = 0;
	struct share *other;

	while ((other = find_conflict(steps, count, prepared_only))) {
		if ((waited_ns || node_is_lost(other->intent.req.decider)) && is_stuck(other))
			return -EIO;
		if (waited_ns > 2 * job.timeout_ns)
			return -EIO;
		waited_ns = waitq_wait(&other->ended, monotonic_ns() + LOOK_AGAIN_NS) ? waited_ns + LOOK_AGAIN_NS : 0;
	}
	return 0;
}

static int refuse_conflicts(const struct step *steps, size_t count)
{
	const struct share *other = find_conflict(steps, count, false);

	if (!other)
		return 0;
	return other->prepared && node_is_lost(other->intent.req.decider) ? -EIO : -EAGAIN;
}

int pending_admit(const struct step *steps, size_t count, bool may_wait)
{
	return may_wait ? wait_for_conflicts(steps, count, false) : refuse_conflicts(steps, count);
}

bool pending_changes_links(uint64_t ino)
{
	list_for_each(share, &shares, struct share, link)
		for (size_t i = 0; i < share->nr_steps && share->prepared; i++)
			if (share->intent.steps[i].ino == ino &&
			    (share->intent.steps[i].kind == STEP_LINK || share->intent.steps[i].kind == STEP_UNLINK))
				return true;
	return false;
}

bool pending_changes_entries(uint64_t dir)
{
	list_for_each(share, &shares, struct share, link)
		for (size_t i = 0; i < share->nr_steps; i++)
			if (share->intent.steps[i].kind == STEP_ENTRY && share->intent.steps[i].dir == dir)
				return true;
	return false;
}

static struct share *find_overdue(uint64_t dir)
{
	list_for_each(share, &shares, struct share, link)
		for (size_t i = 0; i < share->nr_steps && share->prepared && !timer_is_set(&share->overdue); i++)
			if (share->intent.steps[i].kind == STEP_ENTRY && share->intent.steps[i].dir == dir &&
			    !node_is_lost(share->intent.req.decider))
				return share;
	return NULL;
}

void pending_catch_up(uint64_t dir)
{
	struct share *share;

	for (int64_t waited_ns = 0; waited_ns < job.timeout_ns && (share = find_overdue(dir));
	     waited_ns += LOOK_AGAIN_NS)
		waitq_wait(&share->ended, monotonic_ns() + LOOK_AGAIN_NS);
}

int pending_wait(const struct step *probe)
{
	return wait_for_conflicts(probe, 1, true);
}

bool pending_is_held(const struct step *probe)
{
	return find_conflict(probe, 1, false);
}

struct share *pending_add(const struct txn_req *req, const struct step *steps, size_t count)
{
	struct share *share = xcalloc(1, sizeof(*share));

	share->intent.req = *req;
	share->intent.req.newborn_bytes = 0;
	share->nr_steps = count;
	memcpy(share->intent.steps, steps, count * sizeof(*steps));
	list_append(&shares, &share->link);
	return share;
}

void pending_end(struct share *share)
{
	while (share->nr_bars)
		lease_unbar(share->bars[--share->nr_bars]);
	timer_cancel(&share->overdue);
	list_remove(&share->link);
	waitq_wake_all(&share->ended);
	free(share);
}

void pending_bar_leases(struct share *share)
{
	const struct txn_req *req = &share->intent.req;
	uint32_t origin = req->from_kernel ? req->coordinator : NO_NODE;

	for (size_t i = 0; i < share->nr_steps; i++) {
		const struct step *step = &share->intent.steps[i];

		if (step->kind == STEP_ENTRY)
			share->bars[share->nr_bars++] =
				lease_bar_name(step->dir, entry_hash(step->name), step->name, origin);
		/* For a shard, tally_announce() has home recall these. */
		if (step->kind == STEP_ENTRY && !held_as_shard(step->dir)) {
			share->bars[share->nr_bars++] = lease_bar_listing(step->dir, origin);
			share->bars[share->nr_bars++] = step_changes_links(step) ? lease_bar_attr(step->dir, origin)
										 : lease_bar_times(step->dir, origin);
		}
		if (step->kind == STEP_LINK || step->kind == STEP_UNLINK || step->kind == STEP_MOVE)
			share->bars[share->nr_bars++] = lease_bar_attr(step->ino, origin);
	}
}

bool name_is_sure(const struct inode *inode)
{
	return inode->attr.nlink && inode_has_its_name(inode) &&
	       !pending_is_held(&(struct step){ .kind = STEP_LINK, .ino = inode->attr.ino });
}
