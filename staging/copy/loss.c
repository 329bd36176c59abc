/*
 * What a mover does about lost nodes. A pass of a transfer knows which nodes were lost when it began, and works around
 * them. If it loses another, nobody can say what that node had taken on; so the pass stops, and the leader starts over.
 */
#include "fs/client/vfs.h"
#include "fs/net/nodes.h"
#include "staging/copy/mover.h"

#define ASK_WIDTH 256

bool mover_knows_lost(const struct mover *mover, uint32_t node)
{
	return mover->options.lost && node < job.nr_nodes && mover->options.lost[node];
}

uint32_t mover_living(const struct mover *mover, uint32_t node)
{
	return node >= job.nr_nodes || mover_knows_lost(mover, node) ? job.self : node;
}

void mover_meet_loss(struct mover *mover)
{
	if (mover->stop || mover->options.last_pass)
		return;
	/* The leader's answer stops this mover; so it knows before any node hears of work that was dropped. */
	mover->counts[COUNT_LOSSES]++;
	mover_report(mover);
}

static int ask_node(void *unused, size_t node)
{
	(void)unused;
	if (node != job.self)
		node_answers(node);
	return 0;
}

static int ask_all(void *unused)
{
	return fiber_each(job.nr_nodes, ASK_WIDTH, ask_node, unused);
}

static bool has_new_loss(const struct mover *mover)
{
	for (uint32_t node = 0; node < job.nr_nodes; node++)
		if (node_is_lost(node) && !mover_knows_lost(mover, node))
			return true;
	return false;
}

bool mover_blames_loss(struct mover *mover)
{
	static struct group_commit asking;

	/* A connection that has just broken does not yet say so. */
	if (!mover->options.lost && !mover->stop && !has_new_loss(mover))
		group_commit_join(&asking, ask_all, NULL);
	if (!mover->stop && has_new_loss(mover)) {
		mover_meet_loss(mover);
		return true;
	}
	return mover->options.lost || mover->stop;
}

bool mover_misses_data(const struct mover *mover, uint64_t ino)
{
	struct extent extents[64];
	int count = mover->options.lost ? 1 : 0;

	for (uint64_t first = 0; count > 0; first = count > 0 ? extents[count - 1].end : 0) {
		count = vfs_extents(ino, first, extents, ARRAY_SIZE(extents));
		for (int i = 0; i < count; i++)
			if (!volume_is_backing(extents[i].volume) &&
			    mover_knows_lost(mover, volume_node(extents[i].volume)))
				return true;
	}
	return count < 0;
}
