#include "fs/client/secure.h"

#include <stdlib.h>

#include "fs/proto/protocol.h"

#define SECURE_WIDTH 64

struct securing {
	struct open_file *file;
	uint32_t *volumes;
	uint64_t nr_restarts;
};

static uint64_t nr_restarts;

static void on_restart(uint32_t node)
{
	(void)node;
	nr_restarts++;
}

void secure_serve(void)
{
	static struct node_hooks hooks = { .restarted = on_restart };

	nodes_watch(&hooks);
}

void secure_later(struct open_file *file, uint32_t volume)
{
	struct unsecured *unsecured = &file->unsecured;

	if (!job_is_mirrored())
		return;
	for (size_t i = unsecured->count; i--;)
		if (unsecured->volumes[i] == volume)
			return;
	if (!unsecured->count)
		unsecured->nr_restarts = nr_restarts;
	unsecured->volumes = xrealloc(unsecured->volumes, (unsecured->count + 1) * sizeof(volume));
	unsecured->volumes[unsecured->count++] = volume;
}

/* Gaps that were there before this node wrote are not its concern. */
static int secure_volume(void *arg, size_t i)
{
	const struct securing *securing = arg;
	struct open_file *file = securing->file;
	struct object_rep rep;
	const int err = volume_ask(securing->volumes[i],
				   (struct object_req){ .ino = file->ino, .action = OBJECT_SECURE }, &rep);

	if (err) {
		secure_later(file, securing->volumes[i]);
		file->unsecured.nr_restarts = securing->nr_restarts;
		return err;
	}
	if (!rep.has_gaps || securing->nr_restarts == nr_restarts)
		return 0;
	open_file_spoil(file, -EIO);
	return -EIO;
}

static int secure_volumes(void *arg)
{
	struct open_file *file = arg;
	struct securing securing = { file, file->unsecured.volumes, file->unsecured.nr_restarts };
	const size_t count = file->unsecured.count;
	int err;

	file->unsecured.volumes = NULL;
	file->unsecured.count = 0;
	err = fiber_each(count, SECURE_WIDTH, secure_volume, &securing);
	free(securing.volumes);
	file->torn |= err != 0;
	return err;
}

int secure_after_sync(struct open_file *file)
{
	return job_is_mirrored() && file->unsecured.nr_restarts != nr_restarts
		       ? group_commit_join(&file->unsecured.rounds, secure_volumes, file)
		       : 0;
}

int secure_writes(const struct handle *handle)
{
	struct open_file *file = handle->file;

	if (!job_is_mirrored() || !handle->writable)
		return 0;
	if (file->pin >= PIN_MAP)
		secure_later(file, volume_of(job.self, file->pin_disk));
	return group_commit_join(&file->unsecured.rounds, secure_volumes, file);
}
