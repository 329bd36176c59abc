#include "fs/client/pages.h"

#include <stdlib.h>

#include "fs/base/filetime.h"
#include "fs/client/epochs.h"

static int report_write(struct open_file *file, const struct pages_req *req)
{
	uint64_t times_watched = file->times_watched;
	int watched = home_ask(file->ino, OP_WROTE, req, NULL);

	if (!watched)
		file->times_unwatched = times_watched;
	return MIN(watched, 0);
}

static void report_in_background(void *arg)
{
	struct pages_req *req = arg;
	struct open_file *file = open_file_find(req->ino);

	report_write(file, req);
	open_file_end_write_back(file);
	free(req);
}

int open_file_wrote(struct open_file *file, uint64_t offset, uint64_t len, bool written_back)
{
	struct pages_req req = { .ino = file->ino, .offset = offset, .len = len, .spare_sender = written_back }, *copy;
	const int64_t last_ns = file->written_ns;

	file->written_ns = realtime_ns();
	/* Not for each of a stream of writes, since every store file's time would then have to be stored anew. */
	if (last_ns == file->noted_ns || file->written_ns - last_ns > NS_PER_MS)
		filetime_catch_up(file->written_ns);
	if (file->times_watched == file->times_unwatched)
		return 0;
	if (!written_back)
		return report_write(file, &req);
	/* Dropping pages writes dirty ones back, so two nodes that waited here would wait for each other. */
	copy = xmalloc(sizeof(*copy));
	*copy = req;
	open_file_begin_write_back(file);
	fiber_spawn(report_in_background, copy);
	return 0;
}

void open_file_watched(struct open_file *file)
{
	file->times_watched++;
	grant_revoke(file->ino);
}

static int serve_watched(struct rpc *call)
{
	struct open_file *file = open_file_find(((const struct ino_req *)call->req)->ino);

	if (file)
		open_file_watched(file);
	return 0;
}

/*
 * Returns 1 while the kernel may have pages left. Each write costs a drop until it has none, so a node takes only as
 * many drops of a range as it has read pages beside a writer, and then gives up them all.
 */
static int serve_drop_pages(struct rpc *call)
{
	const struct pages_req *req = call->req;
	struct open_file *file = open_file_find(req->ino);
	bool keeps;

	if (!file || !kernel_hooks)
		return 0;
	if (file->caches_pages && (file->spare_drops || file->nr_mappable || file->leased.until_ns)) {
		file->spare_drops -= file->spare_drops != 0;
		kernel_hooks->drop_pages(req->ino, req->offset, req->len);
		return 1;
	}
	file->refs++;
	file->caches_pages = false;
	keeps = !kernel_hooks->drop_pages(req->ino, 0, 0);
	/* It may be held up at an earlier page, whose read waits for a silent node. */
	if (keeps && kernel_hooks && req->offset)
		kernel_hooks->drop_pages(req->ino, req->offset, req->len);
	keeps |= file->caches_pages || file->nr_watching;
	open_file_put(file);
	return keeps;
}

void pages_serve_client(void)
{
	rpc_serve(OP_WATCHED, serve_watched);
	rpc_serve(OP_DROP_PAGES, serve_drop_pages);
}
