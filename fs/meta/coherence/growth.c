#include "fs/meta/coherence/growth.h"

#include <stdlib.h>

#include "fs/meta/coherence/session.h"

bool growth_is_open_elsewhere(const struct file *file, uint32_t node)
{
	for (uint32_t i = 0; i < file->nr_openers; i++)
		if (file->openers[i].by_kernel && file->openers[i].node != node)
			return true;
	return false;
}

bool growth_is_reported_by(struct file *file, uint32_t node)
{
	struct opener *opener = file_opener(file, node);

	if (opener)
		opener->reports_growth = growth_is_open_elsewhere(file, node);
	return opener && opener->reports_growth;
}

void growth_add_kernel(struct file *file, uint32_t node)
{
	uint32_t *nodes;
	size_t count = 0;

	file_add_opener(file, node)->by_kernel = true;
	file_opener(file, node)->truncated_to = 0;
	nodes = xcalloc(file->nr_openers, sizeof(*nodes));
	for (struct opener *opener = file->openers; opener < file->openers + file->nr_openers; opener++) {
		if (opener->node == node || !opener->writes || opener->reports_growth)
			continue;
		opener->reports_growth = true;
		nodes[count++] = opener->node;
		/* A write that it has under way may be an append that it took for none. */
		if (opener->by_kernel && !file->append.held)
			file->append = (struct append_turn){ .held = true, .node = opener->node };
	}
	session_tell(&(struct telling){ OP_SHARED, &(struct ino_req){ file->ino }, nodes, NO_NODE }, count);
	free(nodes);
}

static void tell_kernels(const struct file *file, const struct size_req *req, uint32_t spared)
{
	uint32_t *nodes = xcalloc(file->nr_openers + 1, sizeof(*nodes));
	size_t count = 0;

	for (uint32_t i = 0; i < file->nr_openers; i++)
		if (file->openers[i].by_kernel)
			nodes[count++] = file->openers[i].node;
	session_tell(&(struct telling){ OP_SIZE, req, nodes, spared }, count);
	free(nodes);
}

/* `source` has told its own kernel. Those who wait here meanwhile are served by one more round of calls. */
static void spread(struct file *file, uint32_t generation, uint64_t size, uint32_t source)
{
	struct kernel_sizes *sizes = &file->sizes;

	if (generation > sizes->generation) {
		sizes->generation = generation;
		sizes->wanted = sizes->told = 0;
	}
	if (size > sizes->wanted) {
		sizes->wanted = size;
		sizes->source = source;
	}
	mutex_lock(&sizes->mutex);
	if (sizes->told < MIN(size, sizes->wanted)) {
		const struct size_req req = { file->ino, sizes->wanted, sizes->generation, false };

		tell_kernels(file, &req, sizes->source);
		sizes->told = sizes->generation == req.generation ? req.size : 0;
	}
	mutex_unlock(&sizes->mutex);
}

/* Each of many nodes may set the same size, and only the first has news for all. */
static void tell_truncation(struct file *file, const struct size_req *req, uint32_t origin)
{
	uint32_t *nodes = xcalloc(file->nr_openers + 1, sizeof(*nodes));
	size_t count = 0;

	for (uint32_t i = 0; i < file->nr_openers; i++) {
		struct opener *opener = &file->openers[i];

		if (req->shrunk)
			opener->truncated_to = 0;
		if (!opener->by_kernel || opener->node == origin || (!req->shrunk && opener->truncated_to >= req->size))
			continue;
		opener->truncated_to = req->size;
		nodes[count++] = opener->node;
	}
	session_tell(&(struct telling){ OP_SIZE, req, nodes, NO_NODE }, count);
	free(nodes);
}

void growth_truncated(struct file *file, uint32_t origin)
{
	struct inode inode;

	mutex_lock(&file->sizes.mutex);
	if (!inode_get(file->ino, &inode)) {
		const struct size_req req = { file->ino, inode.attr.size, inode.attr.generation, file->sizes.shrunk };

		file->sizes.shrunk = false;
		tell_truncation(file, &req, origin);
	}
	mutex_unlock(&file->sizes.mutex);
}

/* -EAGAIN if a truncation may have undone the write. */
static int serve_grew(struct rpc *call)
{
	const struct size_req *req = call->req;
	struct grew_rep *rep = call->rep;
	struct inode inode;
	struct file *file;
	int err = inode_get(req->ino, &inode);

	if (err || inode.attr.generation != req->generation)
		return err ? err : -EAGAIN;
	file = file_get(req->ino);
	spread(file, req->generation, MAX(req->size, inode.attr.size),
	       req->size < inode.attr.size ? NO_NODE : call->from);
	rep->told = file->sizes.generation == req->generation ? file->sizes.told : 0;
	rep->shared = growth_is_reported_by(file, call->from);
	file_put(file);
	return 0;
}

void growth_serve(void)
{
	rpc_serve(OP_GREW, serve_grew);
}
