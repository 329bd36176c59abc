#include <inttypes.h>
#include <stdio.h>

#include "fs/cluster/job.h"
#include "staging/copy/wait_group.h"
#include "staging/writeback/temp_file.h"

static struct semaphore copiers = { .free = NR_OWN_CHANNELS / 2 - 2 };

int copier_begin(struct worker_channel **channel)
{
	int err;

	semaphore_down(&copiers);
	err = backing_io_begin(channel);
	if (err)
		semaphore_up(&copiers);
	return err;
}

void copier_end(struct worker_channel *channel)
{
	backing_io_end(channel);
	semaphore_up(&copiers);
}

/* The worker makes the temporary name from this. No real name can be the same. */
static struct name stand_in(uint64_t ino, uint32_t revision)
{
	struct name name;

	snprintf(name.text, sizeof(name.text), ".stagefs-draft-%" PRIx64 "-%" PRIx32, ino, revision);
	return name;
}

struct name temp_file_name(uint64_t ino, uint32_t revision)
{
	return temp_name(job_tag(job.id), stand_in(ino, revision).text);
}

struct item *temp_file_add(struct batch *batch, uint64_t ino, uint32_t revision)
{
	const struct name name = stand_in(ino, revision);
	struct item *item = batch_add_named(batch, name.text, name.text);

	item->flags = ITEM_TEMP;
	item->stamp[SOURCE].ino = ino;
	return item;
}

struct batch *temp_file_batch(const char *dir, uint64_t ino, uint32_t revision)
{
	struct batch *batch = backing_io_batch(dir);

	temp_file_add(batch, ino, revision);
	return batch;
}

int temp_file_check_length(struct worker_channel *channel, const char *dir, const char *name, uint64_t length)
{
	struct batch *batch = backing_io_batch(dir);
	int err;

	batch_add_named(batch, name, name);
	backing_io_run(channel, batch, &(struct request){ .op = DO_STAT, .end = SOURCE });
	err = batch->items[0].err;
	if (!err && batch->items[0].stamp[SOURCE].size < length)
		err = -E_TAMPERED;
	batch_free(batch);
	return err;
}

const char *content_dir(const struct rpc *call, size_t head_len)
{
	const char *payload = call->in;

	return call->in_len > head_len && !payload[call->in_len - 1] && path_valid(payload + head_len)
		       ? payload + head_len
		       : NULL;
}
