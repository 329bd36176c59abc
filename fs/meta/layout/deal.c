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

/* The nodes among which chunks are to be even: those that have the file open for writing, or all. */
struct takers {
	bool are_all;
	uint32_t count, most_percent;
	uint64_t nr_chunks;
};

void deal_count(struct file *file, uint32_t node, uint64_t nr_chunks)
{
	struct opener *opener = file_opener(file, node);

	if (file->shares)
		file->shares[node] += nr_chunks;
	else if (opener)
		opener->nr_chunks += nr_chunks;
}

static bool is_taker(struct file *file, const struct takers *takers, uint32_t node)
{
	const struct opener *opener = takers->are_all ? NULL : file_opener(file, node);

	return (takers->are_all || (opener && opener->writable)) && !node_is_quiet(node) && !node_stands_in(node);
}

static struct takers find_takers(struct file *file, const struct claim_req *req)
{
	/* One that claims ahead expects to write little of any chunk. */
	struct takers takers = { .are_all = req->nr_interleaved >= job.nr_nodes,
				 .most_percent = req->ahead ? 100 : MOST_SHARE_PERCENT };

	if (!file->shares) {
		file->shares = xcalloc(job.nr_nodes, sizeof(*file->shares));
		for (uint32_t i = 0; i < file->nr_openers; i++)
			file->shares[file->openers[i].node] = file->openers[i].nr_chunks;
	}
	for (uint32_t node = 0; node < job.nr_nodes; node++) {
		if (is_taker(file, &takers, node)) {
			takers.count++;
			takers.nr_chunks += file->shares[node];
		}
	}
	return takers;
}

static bool may_take(struct file *file, const struct takers *takers, uint32_t node)
{
	return is_taker(file, takers, node) &&
	       file->shares[node] * takers->count * 100 <= takers->nr_chunks * takers->most_percent;
}

static uint32_t next_taker(struct file *file, struct takers *takers, uint32_t claimer)
{
	uint32_t node = claimer;

	for (uint32_t tries = 0; !may_take(file, takers, node); tries++) {
		if (tries == job.nr_nodes)
			return claimer;
		node = file->last_dealt = (file->last_dealt + 1) % job.nr_nodes;
	}
	file->shares[node]++;
	takers->nr_chunks++;
	return node;
}

bool deal_plan(struct file *file, uint32_t claimer, const struct claim_req *req, struct deal *deal)
{
	const uint64_t end = MIN(req->end + MIN(req->ahead, MAX_SPREAD_AHEAD), FILE_MAX_CHUNKS);
	struct extent holes;
	struct inode inode;
	struct takers takers = { 0 };
	bool is_striped;

	if (inode_get(file->ino, &inode))
		return false;
	is_striped = inode.attr.layout == LAYOUT_STRIPE;
	if (!is_striped && (inode.attr.layout != LAYOUT_AUTO || !req->nr_interleaved ||
			    (file->nr_writable < 2 && !req->expects_all) || req->disk >= job.nr_disks))
		return false;
	deal->claimer = claimer;
	deal->count = 0;
	for (uint64_t at = req->first; chunkmap_find_holes(&inode, at, end, &holes); at = holes.first + 1) {
		/* This looks at every node, and in a large job most claims find no hole. */
		if (!is_striped && !deal->count)
			takers = find_takers(file, req);
		deal->chunks[deal->count] = holes.first;
		deal->nodes[deal->count++] = is_striped ? stripe_node(holes.first) : next_taker(file, &takers, claimer);
	}
	/* A chunk that went to a lost node could never be written. */
	nodes_answer(deal->nodes, deal->count);
	return true;
}

uint32_t deal_volume(const struct inode *inode, const struct deal *deal, size_t i)
{
	const uint64_t chunk = deal->chunks[i];
	const bool is_striped = inode->attr.layout == LAYOUT_STRIPE;
	const uint32_t node = is_striped ? stripe_node(chunk) : deal->nodes[i];
	/* Outside a stripe, a node's turns may come at any regular distance. */
	const uint64_t turn = is_striped ? chunk / job.nr_nodes : table_hash(inode->attr.ino, chunk);

	return volume_of(node_is_lost(node) || node_stands_in(node) ? deal->claimer : node, turn % job.nr_disks);
}
