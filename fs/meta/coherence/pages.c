#include "fs/meta/coherence/pages.h"

#include <stdlib.h>

#include "fs/meta/coherence/session.h"

static void tell_writable(const struct file *file, uint32_t op)
{
	struct telling telling = { .op = op, .req = &(struct ino_req){ file->ino }, .spared = NO_NODE };
	size_t count;

	telling.nodes = file_list_nodes(file, true, &count);
	session_tell(&telling, count);
	free(telling.nodes);
}

static void unwatch(struct file *file, uint32_t node)
{
	struct opener *opener = file_opener(file, node);

	if (opener && opener->caches) {
		opener->caches = false;
		file->nr_caching--;
	}
}

/* A node answers 1 while it has pages left. Its word that it caches again may overtake its answer. */
void pages_drop(struct file *file, uint64_t offset, uint64_t len, uint32_t spared)
{
	const struct pages_req req = { .ino = file->ino, .offset = offset, .len = len };
	const uint64_t times_watched = file->times_watched;
	struct telling telling = { .op = OP_DROP_PAGES, .req = &req, .spared = spared };
	uint32_t *asked;
	size_t count;

	if (!file->nr_caching)
		return;
	asked = file_list_nodes(file, false, &count);
	telling.nodes = file_list_nodes(file, false, &count);
	session_tell(&telling, count);
	for (size_t i = 0; i < count && times_watched == file->times_watched; i++)
		if (telling.nodes[i] == NO_NODE && asked[i] != spared)
			unwatch(file, asked[i]);
	free(telling.nodes);
	free(asked);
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
	tell_writable(file, OP_SETID);
}

void pages_watch(struct file *file, uint32_t node)
{
	struct opener *opener = file_add_opener(file, node);

	file->times_watched++;
	file->nr_caching += !opener->caches;
	opener->caches = true;
	if (file->nr_writers)
		tell_writable(file, OP_WATCHED);
}

bool pages_are_written_unseen(uint64_t ino, uint32_t reader)
{
	const struct file *file = file_find(ino);

	if (!file || !file->nr_writers)
		return false;
	for (uint32_t i = 0; file->nr_caching && i < file->nr_openers; i++)
		if (file->openers[i].node != reader && file->openers[i].writes && file->openers[i].caches)
			return true;
	return file->pin >= PIN_MAP && volume_node(file->pin_volume) != reader;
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
