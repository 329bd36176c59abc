/*
 * What a share does about lost nodes. A pass of a transfer knows which nodes were lost when it began, and works around
 * them. If it loses another, nobody can say what that node had taken on; so the pass stops, and the leader starts over.
 */
#include "fs/client/vfs.h"
#include "fs/net/nodes.h"
#include "staging/copy/share.h"

#define ASK_WIDTH 256

bool share_knows_lost(const struct share *share, uint32_t node)
{
	return share->options.lost && node < job.nr_nodes && share->options.lost[node];
}

uint32_t share_living(const struct share *share, uint32_t node)
{
	return node >= job.nr_nodes || share_knows_lost(share, node) ? job.self : node;
}

void share_meet_loss(struct share *share)
{
	if (share->stop || share->options.last_pass)
		return;
	/* The leader's answer stops this share; so it knows before any node hears of work that was dropped. */
	share->counts[COUNT_LOSSES]++;
	share_report(share);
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

bool share_blames_loss(struct share *share)
{
	static struct group_commit asking;

	/* A connection that has just broken does not yet say so. */
	if (!share->options.lost && !share->stop)
		group_commit_join(&asking, ask_all, NULL);
	for (uint32_t node = 0; !share->stop && node < job.nr_nodes; node++) {
		if (node_is_lost(node) && !share_knows_lost(share, node)) {
			share_meet_loss(share);
			return true;
		}
	}
	return share->options.lost || share->stop;
}

bool share_misses_data(const struct share *share, uint64_t ino)
{
	struct extent extents[64];
	int count = share->options.lost ? 1 : 0;

	for (uint64_t first = 0; count > 0; first = count > 0 ? extents[count - 1].end : 0) {
		count = vfs_extents(ino, first, extents, ARRAY_SIZE(extents));
		for (int i = 0; i < count; i++)
			if (!volume_is_backing(extents[i].volume) &&
			    share_knows_lost(share, volume_node(extents[i].volume)))
				return true;
	}
	return count < 0;
}
