/* A spool is a stack of pages, each a run of packed batches that end in their length. A full disk keeps them in memory.
 */
#include "staging/copy/spool.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/cluster/job.h"

#define PAGE_BYTES (512 * KIB)
#define PAGES_IN_MEMORY 8

struct spool_page {
	struct spool_page *below;
	char *data; /* NULL while it is in the file */
	size_t len;
	uint64_t offset;
};

static void page_out(struct spool *spool, struct spool_page *page)
{
	bool written;

	blocking_begin(BLOCKING_BRIEF);
	if (!spool->has_file) {
		spool->fd = open(job.store_path, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
		spool->has_file = spool->fd >= 0;
	}
	written = spool->has_file &&
		  pwrite(spool->fd, page->data, page->len, (off_t)spool->file_bytes) == (ssize_t)page->len;
	blocking_end();
	if (!written)
		return;
	page->offset = spool->file_bytes;
	spool->file_bytes += page->len;
	free(page->data);
	page->data = NULL;
}

static void page_in(struct spool *spool, struct spool_page *page)
{
	bool read;

	page->data = xmalloc(PAGE_BYTES);
	blocking_begin(BLOCKING_BRIEF);
	read = pread(spool->fd, page->data, page->len, (off_t)page->offset) == (ssize_t)page->len;
	blocking_end();
	if (!read) {
		spool->err = -EIO;
		page->len = 0;
	}
}

static void drop_top(struct spool *spool)
{
	struct spool_page *page = spool->top;

	spool->top = page->below;
	spool->nr_pages--;
	free(page->data);
	free(page);
}

void spool_put(struct spool *spool, struct batch *batch)
{
	struct spool_page *page;
	uint32_t len;

	if (!batch || !batch->count) {
		batch_free(batch);
		return;
	}
	len = batch_packed_len(batch);
	mutex_lock(&spool->mutex);
	page = spool->top;
	if (!page || !page->data || page->len + len + sizeof(len) > PAGE_BYTES) {
		if (page && page->data && spool->nr_pages > PAGES_IN_MEMORY)
			page_out(spool, page);
		page = xcalloc(1, sizeof(*page));
		page->data = xmalloc(PAGE_BYTES);
		page->below = spool->top;
		spool->top = page;
		spool->nr_pages++;
	}
	page->len += batch_pack(batch, page->data + page->len);
	memcpy(page->data + page->len, &len, sizeof(len));
	page->len += sizeof(len);
	mutex_unlock(&spool->mutex);
	batch_free(batch);
}

static struct batch *page_pop(struct spool *spool, struct spool_page *page)
{
	struct batch *batch = NULL;
	uint32_t len;

	memcpy(&len, page->data + page->len - sizeof(len), sizeof(len));
	if (len + sizeof(len) <= page->len)
		batch = batch_unpack(page->data + page->len - sizeof(len) - len, len);
	page->len = batch ? page->len - sizeof(len) - len : 0;
	if (!batch)
		spool->err = -EIO;
	return batch;
}

struct batch *spool_take(struct spool *spool)
{
	struct batch *batch = NULL;
	struct spool_page *page;

	mutex_lock(&spool->mutex);
	while (!batch && (page = spool->top)) {
		if (!page->data)
			page_in(spool, page);
		if (page->len >= sizeof(uint32_t))
			batch = page_pop(spool, page);
		else
			drop_top(spool);
	}
	mutex_unlock(&spool->mutex);
	return batch;
}

void spool_clear(struct spool *spool)
{
	while (spool->top)
		drop_top(spool);
	if (spool->has_file)
		close(spool->fd);
	*spool = (struct spool){ 0 };
}
