#include "fs/mirror/catch_up.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/mirror/link.h"
#include "fs/mirror/pieces.h"
#include "fs/mirror/ship_data.h"
#include "fs/proto/records.h"
#include "fs/storage/object_index.h"

#define ROWS_PER_CALL 16384
#define WIDTH 32
#define LOOK_NS (10 * NS_PER_MS)

/* Objects in the order of their numbers. */
struct listing {
	struct listed_object *rows;
	size_t count;
};

struct folder {
	uint64_t link;
	uint32_t disk, number;
	uint64_t next_there; /* the partner's folders before this one are empty */
	uint64_t *differing;
	size_t nr_differing;
};

static bool is_allowed;

void catch_up_allow(void)
{
	is_allowed = true;
}

static int list_theirs(struct folder *folder, struct listing *theirs)
{
	struct list_objects_req req = { .disk = folder->disk, .folder = folder->number };
	size_t count = ROWS_PER_CALL;

	while (count == ROWS_PER_CALL && folder->number >= folder->next_there) {
		struct number_rep next;
		struct rpc call = { .req = &req, .rep = &next, .out_cap = ROWS_PER_CALL * sizeof(*theirs->rows) };
		int err;

		theirs->rows = xrealloc(theirs->rows, theirs->count * sizeof(*theirs->rows) + call.out_cap);
		call.out = theirs->rows + theirs->count;
		err = partner_call(folder->link, OP_SECOND_LIST, &call);
		if (err < 0)
			return err;
		folder->next_there = next.value;
		count = call.out_len / sizeof(*theirs->rows);
		theirs->count += count;
		req.ino = count ? theirs->rows[theirs->count - 1].ino + 1 : 0;
	}
	return 0;
}

static int list_ours(const struct folder *folder, int dir_fd, struct listing *ours)
{
	uint64_t *inos;
	int err;

	blocking_begin(BLOCKING_BRIEF);
	err = objects_list(dir_fd, DATA_FOLDER, folder->number, &inos, &ours->count);
	ours->rows = xcalloc(ours->count + 1, sizeof(*ours->rows));
	for (size_t i = 0; i < ours->count; i++) {
		char path[PATH_MAX];
		struct stat file;

		ours->rows[i].ino = inos[i];
		if (disk_path(folder->disk, inos[i], path, sizeof(path)) && !lstat(path, &file))
			ours->rows[i] =
				(struct listed_object){ inos[i], (uint64_t)file.st_size, timespec_to_ns(file.st_mtim) };
	}
	blocking_end();
	free(inos);
	return err;
}

/* Either may be NULL. */
static bool may_differ(uint32_t disk, const struct listed_object *ours, const struct listed_object *theirs)
{
	if (!ours || object_index_is_cached(disk, ours->ino))
		return theirs;
	return !theirs || ship_data_is_pending(ours->ino, disk) ||
	       !ship_data_is_same(disk, theirs, ours->length, ours->mtime_ns);
}

static void find_differing(struct folder *folder, const struct listing *ours, const struct listing *theirs)
{
	folder->differing = xcalloc(ours->count + theirs->count + 1, sizeof(*folder->differing));
	folder->nr_differing = 0;
	for (size_t i = 0, j = 0; i < ours->count || j < theirs->count;) {
		const uint64_t ino = MIN(i < ours->count ? ours->rows[i].ino : UINT64_MAX,
					 j < theirs->count ? theirs->rows[j].ino : UINT64_MAX);
		const struct listed_object *our = i < ours->count && ours->rows[i].ino == ino ? &ours->rows[i++] : NULL;
		const struct listed_object *their =
			j < theirs->count && theirs->rows[j].ino == ino ? &theirs->rows[j++] : NULL;

		if (may_differ(folder->disk, our, their))
			folder->differing[folder->nr_differing++] = ino;
		else
			object_index_set_copied(folder->disk, ino, their);
	}
}

static int send_object(void *arg, size_t i)
{
	const struct folder *folder = arg;

	return folder->link == link_id() ? ship_data_object(folder->differing[i], folder->disk, folder->link)
					 : -ECONNRESET;
}

static int catch_up_folder(struct folder *folder, int dir_fd)
{
	struct listing ours = { 0 }, theirs = { 0 };
	int err = list_theirs(folder, &theirs);

	err = err ? err : list_ours(folder, dir_fd, &ours);
	if (!err) {
		find_differing(folder, &ours, &theirs);
		err = fiber_each(folder->nr_differing, WIDTH, send_object, folder);
		free(folder->differing);
	}
	free(ours.rows);
	free(theirs.rows);
	return err;
}

/* It goes on past a full partner, since what it drops later may make room for the next attempt. */
static int catch_up_disk(void *link, size_t disk)
{
	struct folder folder = { .link = *(const uint64_t *)link, .disk = (uint32_t)disk };
	const int dir_fd = open(job.disk_paths[disk], O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	int err = dir_fd < 0 ? -errno : 0;

	for (; folder.number < OBJECT_FOLDERS && (!err || err == -ENOSPC); folder.number++) {
		const int result = folder.link == link_id() ? catch_up_folder(&folder, dir_fd) : -ECONNRESET;

		err = result ? result : err;
	}
	if (dir_fd >= 0)
		close(dir_fd);
	return err;
}

int catch_up_data(void)
{
	uint64_t link = link_id();
	int err;

	while (!is_allowed && job.incarnation > 1 && link == link_id())
		fiber_sleep(LOOK_NS);
	err = partner_change(link, OP_SECOND_PUT, &(struct rpc){ 0 });
	err = err ? err : fiber_each(job.nr_disks, job.nr_disks, catch_up_disk, &link);
	if (!err)
		ship_data_caught_up(link);
	return err;
}
