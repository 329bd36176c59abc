#include "fs/client/growth.h"

#include <stdlib.h>

#include "fs/client/epochs.h"
#include "fs/client/note.h"
#include "fs/net/rpc.h"
#include "fs/proto/timing.h"

/* A program that asks for the size after every write or two gains nothing by inflation. */
#define NOTES_BEFORE_INFLATING 4

static struct growth *follow(struct open_file *file, uint32_t generation)
{
	struct growth *growth = &file->growth;

	generation = MAX(generation, file->map.generation);
	if (generation > growth->generation) {
		growth->generation = generation;
		growth->least = growth->raised = growth->reported = growth->append_floor = 0;
	}
	return growth;
}

uint32_t growth_generation(struct open_file *file)
{
	return follow(file, 0)->generation;
}

/* A granted write is either in the length that is taken here, or finds its epoch changed and sends a note. */
static void end_inflation(struct open_file *file)
{
	struct growth *growth = follow(file, 0);

	if (!growth->inflated)
		return;
	growth->inflated = false;
	growth->notes_awaited = growth->was_deflated ? NOTES_BEFORE_INFLATING : 0;
	growth->was_deflated = true;
	grant_revoke(file->ino);
	growth->least = MAX(growth->least, grant_written_length(file));
}

bool growth_is_shared(const struct open_file *file)
{
	return file->growth.times_shared != file->growth.times_unshared;
}

void growth_share(struct open_file *file)
{
	file->growth.times_shared++;
	end_inflation(file);
}

bool growth_may_inflate(const struct open_file *file)
{
	return file->growth.nr_kernel_handles == 1 && !growth_is_shared(file) && !file->caches_pages &&
	       !file->growth.notes_awaited && file->is_writer;
}

bool vfs_inflate(struct handle *handle)
{
	if (!growth_may_inflate(handle->file))
		return false;
	handle->file->growth.inflated = handle->was_inflated = true;
	return true;
}

bool growth_is_inflated_end(const struct handle *handle, uint64_t offset)
{
	return handle->was_inflated && offset - GRANT_INFLATED_BYTES < GRANT_INFLATED_SPAN;
}

uint64_t vfs_size_for_kernel(const struct attr *attr)
{
	struct open_file *file = open_file_find(attr->ino);

	if (!file)
		return attr->size;
	follow(file, attr->generation);
	end_inflation(file);
	return MAX(attr->size, file->growth.least);
}

uint64_t growth_known_everywhere(struct open_file *file)
{
	const struct growth *growth = follow(file, 0);

	return growth_is_shared(file) ? MIN(growth->raised, growth->reported) : growth->raised;
}

static void raise_kernel(struct open_file *file, uint32_t generation, uint64_t size)
{
	struct growth *growth = follow(file, generation);

	if (generation != growth->generation)
		return;
	growth->least = MAX(growth->least, size);
	if (!growth->nr_kernel_handles || size <= growth->raised || !kernel_hooks)
		return;
	kernel_hooks->raise_size(file->ino, size);
	if (growth_generation(file) == generation)
		growth->raised = MAX(growth->raised, size);
	else if (kernel_hooks)
		kernel_hooks->refresh_size(file->ino);
}

void vfs_raise_again(uint64_t ino)
{
	struct open_file *file = open_file_find(ino);

	if (!file)
		return;
	file->refs++;
	follow(file, 0)->raised = 0;
	raise_kernel(file, file->growth.generation, file->growth.least);
	open_file_put(file);
}

/* -EAGAIN if the write's generation has ended. */
static int spread(struct open_file *file, struct extension write)
{
	const struct size_req req = { file->ino, write.end, write.generation, false };
	struct growth *growth = follow(file, write.generation);
	const uint64_t times_shared = growth->times_shared;
	struct grew_rep rep;
	int64_t began_ns;
	int err;

	if (!growth_is_shared(file) && (write.seen_by_kernel || !growth->nr_kernel_handles)) {
		if (write.generation == growth->generation)
			growth->raised = MAX(growth->raised, write.seen_by_kernel ? write.end : 0);
		growth->least = MAX(growth->least, growth->raised);
		return 0;
	}
	if (write.generation != growth->generation)
		return -EAGAIN;
	raise_kernel(file, write.generation, write.end);
	if (!growth_is_shared(file) || write.end <= growth->reported)
		return 0;
	began_ns = monotonic_ns();
	err = (crowd_may_delay(file->ino, &file->growth_pace) ? crowd_ask : home_ask)(file->ino, OP_GREW, &req, &rep);
	crowd_time(&file->growth_pace, began_ns);
	if (err)
		return err;
	if (growth_generation(file) == write.generation)
		growth->reported = MAX(growth->reported, rep.told);
	if (!rep.shared)
		growth->times_unshared = MAX(growth->times_unshared, times_shared);
	return 0;
}

static int spread_size(struct open_file *file)
{
	int err = -EAGAIN;

	for (int tries = 0; err == -EAGAIN && tries < MAX_REMAPS; tries++) {
		struct found found;

		err = vfs_getattr(file->ino, &found);
		if (!err)
			err = spread(file, (struct extension){ found.attr.size, found.attr.generation, false });
	}
	return err == -EAGAIN ? -EIO : err;
}

int growth_wrote(struct open_file *file, struct extension write)
{
	const int err = spread(file, write);

	return err == -EAGAIN ? spread_size(file) : err;
}

int growth_report_unseen(struct open_file *file)
{
	return file->pin == PIN_WRITE && growth_is_shared(file) ? spread_size(file) : 0;
}

void growth_learn(struct open_file *file, uint32_t generation, uint64_t least)
{
	struct growth *growth = follow(file, generation);

	if (growth->generation != generation)
		return;
	growth->least = MAX(growth->least, least);
	if (!growth->nr_kernel_handles)
		growth->append_floor = least;
}

void growth_opened(struct open_file *file, bool empties)
{
	end_inflation(file);
	/* The kernel takes the size for 0, whatever has been written since the truncation. */
	if (empties)
		file->growth.append_floor = 0;
	file->growth.nr_kernel_handles++;
}

uint64_t vfs_least_size(const struct handle *handle)
{
	return follow(handle->file, 0)->least;
}

void growth_closed(struct open_file *file)
{
	struct growth *growth = &file->growth;

	/* The kernel may now forget the inode, and hears no more of it. */
	if (!--growth->nr_kernel_handles) {
		growth->inflated = false;
		growth->raised = growth->append_floor = 0;
	}
}

static void refresh(void *ino)
{
	if (kernel_hooks)
		kernel_hooks->refresh_size(*(uint64_t *)ino);
	free(ino);
}

static void refresh_later(void *ino)
{
	fiber_sleep(KERNEL_LETS_GO_NS);
	refresh(ino);
}

static void spawn_for(const struct open_file *file, void (*work)(void *ino))
{
	uint64_t *ino = xmalloc(sizeof(*ino));

	*ino = file->ino;
	fiber_spawn(work, ino);
}

void growth_distrust(struct open_file *file)
{
	growth_share(file);
	if (file->growth.nr_kernel_handles)
		open_file_repair(file, REPAIR_SIZE);
}

static int serve_shared(struct rpc *call)
{
	struct open_file *file = open_file_find(((const struct ino_req *)call->req)->ino);

	if (file && file->growth.inflated)
		growth_distrust(file);
	else if (file)
		growth_share(file);
	return 0;
}

static int serve_size(struct rpc *call)
{
	const struct size_req *req = call->req;
	struct open_file *file = open_file_find(req->ino);

	if (!file)
		return 0;
	file->refs++;
	follow(file, req->generation);
	if (req->shrunk && file->growth.nr_kernel_handles && kernel_hooks) {
		kernel_hooks->refresh_size(req->ino);
		/* A writer may have yet to take in our reply, whose end raises the size again. Nothing tells when it
		 * has. */
		if (file->nr_writable)
			spawn_for(file, refresh_later);
	}
	raise_kernel(file, req->generation, req->size);
	open_file_put(file);
	return 0;
}

void growth_serve_client(void)
{
	rpc_serve(OP_SHARED, serve_shared);
	rpc_serve(OP_SIZE, serve_size);
}
