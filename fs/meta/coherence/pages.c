#include "fs/meta/coherence/pages.h"

#include <stdlib.h>

#include "fs/meta/coherence/session.h"

static void tell(const struct file *file, bool writable, struct telling telling)
{
	size_t count;

	telling.nodes = file_list_nodes(file, writable, &count);
	session_tell(&telling, count);
	free(telling.nodes);
}

void pages_drop(struct file *file, uint64_t offset, uint64_t len, uint32_t spared)
{
	const struct pages_req req = { .ino = file->ino, .offset = offset, .len = len };

	if (file->nr_caching)
		tell(file, false, (struct telling){ .op = OP_DROP_PAGES, .req = &req, .spared = spared });
}

static bool writes_unseen(const struct file *file, uint32_t node)
{
	return file->pin >= PIN_MAP && volume_node(file->pin_volume) == node;
}

void pages_drop_unseen(struct file *file, uint32_t node)
{
	if (writes_unseen(file, node))
		pages_drop(file, 0, 0, node);
}

uint32_t *pages_before_lock(uint64_t ino, uint32_t node, size_t *count)
{
	const struct ino_req req = { ino };
	struct file *file = file_get(ino);
	struct telling telling = { OP_WRITE_BACK, &req, NULL, node };
	size_t nr_asked = 0;

	if (file->nr_caching || file->pin >= PIN_MAP)
		telling.nodes = xcalloc(file->nr_openers + 1, sizeof(*telling.nodes));
	for (uint32_t i = 0; telling.nodes && i < file->nr_openers; i++)
		if ((file->openers[i].caches && file->openers[i].writable) ||
		    writes_unseen(file, file->openers[i].node))
			telling.nodes[nr_asked++] = file->openers[i].node;
	session_tell(&telling, nr_asked);
	if (file->was_pinned)
		pages_drop(file, 0, 0, NO_NODE);
	file_put(file);
	*count = 0;
	for (size_t i = 0; i < nr_asked; i++)
		if (telling.nodes[i] != NO_NODE)
			telling.nodes[(*count)++] = telling.nodes[i];
	return telling.nodes;
}

void pages_tell_setid(const struct file *file)
{
	const struct ino_req req = { file->ino };

	tell(file, true, (struct telling){ .op = OP_SETID, .req = &req, .spared = NO_NODE });
}

void pages_watch(struct file *file, uint32_t node)
{
	const struct ino_req req = { file->ino };
	struct opener *opener = file_add_opener(file, node);

	file->nr_caching += !opener->caches;
	opener->caches = true;
	if (file->nr_writers)
		tell(file, true, (struct telling){ .op = OP_WATCHED, .req = &req, .spared = NO_NODE });
}

static int serve_watch(struct rpc *call)
{
	struct file *file;
	int err = session_admit(call->from);

	if (err)
		return err;
	file = file_get(((const struct ino_req *)call->req)->ino);
	pages_watch(file, call->from);
	file_put(file);
	return 0;
}

/* Returns 1 while writes must still be reported. */
static int serve_wrote(struct rpc *call)
{
	const struct pages_req *req = call->req;
	struct file *file = file_get(req->ino);
	bool watched;

	pages_drop(file, req->offset, req->len, req->spare_sender ? call->from : NO_NODE);
	watched = file->nr_caching != 0;
	file_put(file);
	return watched;
}

void pages_serve(void)
{
	rpc_serve(OP_WATCH, serve_watch);
	rpc_serve(OP_WROTE, serve_wrote);
}
