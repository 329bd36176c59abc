#include "fs/meta/pages.h"

#include <stdlib.h>

#include "fs/meta/session.h"

#define TELL_WIDTH 64

struct telling {
	enum op op;
	const void *req;
	uint32_t *nodes;
	uint32_t spared;
};

static int tell_one(void *arg, size_t i)
{
	const struct telling *telling = arg;

	if (telling->nodes[i] != telling->spared && rpc_ask(telling->nodes[i], telling->op, telling->req, NULL))
		session_outwait(telling->nodes[i]);
	return 0;
}

/* A node whose session has lapsed neither writes nor keeps pages, so its silence is no failure. */
static void tell(const struct file *file, bool writable, struct telling telling)
{
	size_t count;

	telling.nodes = file_list_nodes(file, writable, &count);
	fiber_each(count, TELL_WIDTH, tell_one, &telling);
	free(telling.nodes);
}

void pages_drop(struct file *file, uint64_t offset, uint64_t len, uint32_t spared)
{
	const struct pages_req req = { .ino = file->ino, .offset = offset, .len = len };

	if (file->nr_caching)
		tell(file, false, (struct telling){ .op = OP_DROP_PAGES, .req = &req, .spared = spared });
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
