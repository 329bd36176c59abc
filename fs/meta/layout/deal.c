#include "fs/meta/layout/deal.h"

#include "fs/cluster/job.h"
#include "fs/meta/layout/chunkmap.h"
#include "fs/net/nodes.h"

/* Nodes that are roughly in step keep what they claim, since each may write whole chunks between the gaps. */
#define MOST_SHARE_PERCENT 125

static uint32_t stripe_node(uint64_t chunk)
{
	uint32_t node = (uint32_t)((job.self + chunk) % job.nr_nodes);

	while (node_is_lost(node))
		node = (node + 1) % job.nr_nodes;
	return node;
}

static uint64_t count_chunks(const struct file *file)
{
	uint64_t total = 0;

	for (uint32_t i = 0; i < file->nr_openers; i++)
		total += file->openers[i].writable ? file->openers[i].nr_chunks : 0;
	return total;
}

static bool may_take(const struct file *file, const struct opener *opener, uint64_t total, uint32_t percent)
{
	return opener && opener->writable && !node_is_quiet(opener->node) &&
	       opener->nr_chunks * file->nr_writable * 100 <= total * percent;
}

/* `total` is what count_chunks() would give. */
static uint32_t next_writer(struct file *file, uint32_t claimer, const struct claim_req *req, uint64_t total)
{
	/* One that claims ahead expects to write little of any chunk. */
	const uint32_t percent = req->ahead ? 100 : MOST_SHARE_PERCENT;
	struct opener *opener = file_opener(file, claimer);

	for (uint32_t tries = 0; !may_take(file, opener, total, percent); tries++) {
		if (tries == file->nr_openers)
			return claimer;
		opener = &file->openers[file->next_dealt++ % file->nr_openers];
	}
	opener->nr_chunks++;
	return opener->node;
}

bool deal_plan(struct file *file, uint32_t claimer, const struct claim_req *req, struct deal *deal)
{
	const uint64_t end = MIN(req->end + MIN(req->ahead, MAX_SPREAD_AHEAD), FILE_MAX_CHUNKS);
	struct extent holes;
	struct inode inode;
	uint64_t total;
	bool is_striped;

	if (inode_get(file->ino, &inode))
		return false;
	is_striped = inode.attr.layout == LAYOUT_STRIPE;
	if (!is_striped && (inode.attr.layout != LAYOUT_AUTO || !req->interleaved || file->nr_writable < 2 ||
			    req->disk >= job.nr_disks))
		return false;
	total = is_striped ? 0 : count_chunks(file);
	deal->claimer = claimer;
	deal->count = 0;
	for (uint64_t at = req->first; chunkmap_find_holes(&inode, at, end, &holes); at = holes.first + 1) {
		deal->chunks[deal->count] = holes.first;
		deal->nodes[deal->count++] =
			is_striped ? stripe_node(holes.first) : next_writer(file, claimer, req, total++);
	}
	/* A chunk that went to a lost node could never be written. */
	nodes_answer(deal->nodes, deal->count);
	return true;
}

uint32_t deal_volume(const struct inode *inode, const struct deal *deal, size_t i)
{
	const uint64_t chunk = deal->chunks[i];

	if (inode->attr.layout == LAYOUT_STRIPE)
		return volume_of(stripe_node(chunk), chunk / job.nr_nodes % job.nr_disks);
	/* A node's turns may come at any regular distance. */
	return volume_of(node_is_lost(deal->nodes[i]) ? deal->claimer : deal->nodes[i],
			 table_hash(inode->attr.ino, chunk) % job.nr_disks);
}
