#include <inttypes.h>
#include <stdio.h>

#include "fs/cluster/job.h"
#include "staging/copy/wait_group.h"
#include "staging/writeback/content_calls.h"

static struct semaphore copiers = { .free = NR_OWN_CHANNELS / 2 - 2 };

int copier_begin(struct worker_channel **channel)
{
	int err;

	semaphore_down(&copiers);
	err = outside_begin(channel);
	if (err)
		semaphore_up(&copiers);
	return err;
}

void copier_end(struct worker_channel *channel)
{
	outside_end(channel);
	semaphore_up(&copiers);
}

/* The worker makes the temporary name from this. No real name can be the same. */
static struct name stand_in(uint64_t ino, uint32_t edition)
{
	struct name name;

	snprintf(name.text, sizeof(name.text), ".stagefs-draft-%" PRIx64 "-%" PRIx32, ino, edition);
	return name;
}

struct name draft_name(uint64_t ino, uint32_t edition)
{
	return temp_name(job_tag(job.id), stand_in(ino, edition).text);
}

struct item *draft_add(struct batch *batch, uint64_t ino, uint32_t edition)
{
	const struct name name = stand_in(ino, edition);
	struct item *item = batch_add_named(batch, name.text, name.text);

	item->flags = ITEM_TEMP;
	item->stamp[SOURCE].ino = ino;
	return item;
}

struct batch *draft_batch(const char *dir, uint64_t ino, uint32_t edition)
{
	struct batch *batch = outside_batch(dir);

	draft_add(batch, ino, edition);
	return batch;
}

int draft_check_length(struct worker_channel *channel, const char *dir, const char *name, uint64_t length)
{
	struct batch *batch = outside_batch(dir);
	int err;

	batch_add_named(batch, name, name);
	outside_run(channel, batch, &(struct request){ .op = DO_STAT, .end = SOURCE });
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
