/* The end of lend.h at which a store is made. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/crash.h"
#include "fs/base/log.h"
#include "fs/cluster/job.h"
#include "fs/cluster/launcher.h"
#include "fs/loop/buffer.h"
#include "fs/loop/loop.h"
#include "fs/storage/disk.h"
#include "fs/storage/gaps.h"
#include "tools/stagefsd/lend.h"

#define PIECE_BYTES MIB
#define OBJECTS_AT_ONCE 16
#define PIECES_AT_ONCE 4
#define LIST_BYTES MIB

struct fetch {
	uint32_t lender, disk, folder;
	int store_fd, scratch_fd, folder_fd;
	struct lent_object *objects; /* of that folder */
	size_t count, room;
	bool link_failed;
	int err; /* the first; the others then stop */
};

struct lost_range {
	uint64_t first, end;
};

struct arriving_object {
	struct fetch *fetch;
	const struct lent_object *lent;
	int fd;
	uint64_t next; /* where the piece begins that nobody has taken */
	struct lost_range *losses;
	size_t nr_losses;
};

struct object_name {
	char text[20];
};

static struct object_name name_of(uint64_t ino)
{
	struct object_name name;

	snprintf(name.text, sizeof(name.text), "%" PRIx64, ino);
	return name;
}

static int ask(struct fetch *fetch, uint32_t op, struct rpc *call)
{
	const int result = rpc_call(fetch->lender, op, call);

	fetch->link_failed |= result < 0;
	return MIN(result, 0);
}

static int refuse_reply(struct fetch *fetch)
{
	fetch->link_failed = true;
	return -EPROTO;
}

static int write_all_at(int fd, const char *data, size_t len, uint64_t offset)
{
	for (size_t done = 0; done < len;) {
		const ssize_t written = pwrite(fd, data + done, len - done, (off_t)(offset + done));

		if (written <= 0)
			return written ? -errno : -ENOSPC;
		done += (size_t)written;
	}
	return 0;
}

static bool is_zeros(const char *data, size_t left)
{
	return left >= SUMMED_BYTES && !data[0] && !memcmp(data, data + 1, SUMMED_BYTES - 1);
}

/* Into a new file, in which whole blocks of zeros stay holes. The caller sets its length. */
static int write_at(int fd, const char *data, size_t len, uint64_t offset)
{
	int err = 0;

	blocking_begin(BLOCKING_LONG);
	for (size_t first = 0, end; !err && first < len; first = end + SUMMED_BYTES) {
		for (end = first; end < len && !is_zeros(data + end, len - end);)
			end = MIN(end + SUMMED_BYTES, len);
		err = write_all_at(fd, data + first, end - first, offset + first);
	}
	/* So that the disk works while the link does, and the flush at the end has little left. */
	if (len == PIECE_BYTES)
		sync_file_range(fd, (off_t)offset, (off_t)len, SYNC_FILE_RANGE_WRITE);
	blocking_end();
	return err;
}

static void note_loss(struct arriving_object *object, uint64_t first, uint64_t end)
{
	object->losses = xrealloc(object->losses, (object->nr_losses + 1) * sizeof(*object->losses));
	object->losses[object->nr_losses++] = (struct lost_range){ first, end };
}

static int fetch_piece(struct arriving_object *object, uint64_t at, uint64_t end, char *buffer)
{
	struct fetch *fetch = object->fetch;
	int err = 0;

	while (!err && at < end) {
		const struct lend_read_req req = { .ino = object->lent->ino, .offset = at, .disk = fetch->disk };
		struct lend_read_rep rep = { 0 };
		struct rpc call = { .req = &req, .rep = &rep, .out = buffer, .out_cap = end - at };

		err = ask(fetch, OP_LEND_READ, &call);
		if (err)
			return err;
		if (rep.zeros >= end - at) {
			at += MIN(rep.zeros, object->lent->state.length - at);
			object->next = MAX(object->next, at - at % PIECE_BYTES);
			return 0;
		}
		at += rep.zeros;
		if (!rep.lost == !call.out_len || MAX(rep.lost, call.out_len) > end - at)
			return refuse_reply(fetch);
		if (rep.lost)
			note_loss(object, at, at + rep.lost);
		else
			err = write_at(object->fd, buffer, call.out_len, at);
		at += rep.lost + call.out_len;
	}
	return err;
}

static int fetch_pieces(void *arg, size_t unused)
{
	struct arriving_object *object = arg;
	const uint64_t length = object->lent->state.length;
	char *buffer = buffer_get(PIECE_BYTES);
	int err = 0;

	(void)unused;
	while (!err && !object->fetch->err && object->next < length) {
		const uint64_t at = object->next;

		object->next += MIN(PIECE_BYTES, length - at);
		err = fetch_piece(object, at, object->next, buffer);
	}
	buffer_put(buffer, PIECE_BYTES);
	object->fetch->err = object->fetch->err ? object->fetch->err : err;
	return object->fetch->err;
}

static int set_length_and_time(int fd, const struct second_state *state)
{
	const struct timespec times[] = { { .tv_nsec = UTIME_OMIT }, ns_to_timespec(state->mtime_ns) };

	return ftruncate(fd, (off_t)state->length) || (state->mtime_ns && futimens(fd, times)) ? -errno : 0;
}

/* What is lost is on record before the object has its name, so that it is never read as zeros. */
static int install(const struct arriving_object *object)
{
	const struct fetch *fetch = object->fetch;
	const struct lent_object *lent = object->lent;
	const struct object_name name = name_of(lent->ino);
	int err = 0;

	for (size_t i = 0; !err && i < object->nr_losses; i++)
		err = gaps_hand_over(fetch->store_fd, lent->ino, object->losses[i].first, object->losses[i].end);
	if (!err && lent->state.is_open)
		err = gaps_hand_over(fetch->store_fd, lent->ino, lent->state.length, FILE_MAX_BYTES);
	if (err)
		return err;
	blocking_begin(BLOCKING_BRIEF);
	err = set_length_and_time(object->fd, &lent->state);
	if (!err && renameat(fetch->scratch_fd, name.text, fetch->folder_fd, name.text))
		err = -errno;
	blocking_end();
	return err;
}

/*
 * A node's own object has all that the copy has, unless it is shorter. It may have more: what was being written, what a
 * mapping has changed, and what the copy has lost. But a copy that is closed has had the last word on the length.
 * Returns 1 if it stays.
 */
static int keep_own(const struct fetch *fetch, const struct lent_object *lent)
{
	const struct object_name name = name_of(lent->ino);
	struct stat own;
	int fd, result;

	if (fstatat(fetch->folder_fd, name.text, &own, AT_SYMLINK_NOFOLLOW) || !S_ISREG(own.st_mode) ||
	    (uint64_t)own.st_size < lent->state.length)
		return 0;
	if (lent->state.is_open || (uint64_t)own.st_size == lent->state.length)
		return 1;
	fd = openat(fetch->folder_fd, name.text, O_WRONLY | O_NOFOLLOW | O_CLOEXEC);
	result = fd < 0 || ftruncate(fd, (off_t)lent->state.length) ? -errno : 1;
	close_once(&fd);
	return result;
}

static int fetch_object(void *arg, size_t i)
{
	struct fetch *fetch = arg;
	struct arriving_object object = { .fetch = fetch, .lent = &fetch->objects[i] };
	const struct second_state *state = &object.lent->state;
	const struct object_name name = name_of(object.lent->ino);
	const size_t width = MIN(PIECES_AT_ONCE, state->length / PIECE_BYTES + 1);
	int err = fetch->err ? fetch->err : keep_own(fetch, object.lent);

	if (err)
		return MIN(err, 0);
	blocking_begin(BLOCKING_BRIEF);
	object.fd = openat(fetch->scratch_fd, name.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	blocking_end();
	err = object.fd < 0 ? -errno : fiber_each(width, width, fetch_pieces, &object);
	crash_point("rebuild-fetching");
	if (!err && object.nr_losses)
		log_warning("the second copy of inode %s is damaged", name.text);
	if (!err)
		err = install(&object);
	close_once(&object.fd);
	free(object.losses);
	fetch->err = fetch->err ? fetch->err : err;
	return err;
}

static bool list_is_sound(const struct fetch *fetch, size_t from)
{
	for (size_t i = from; i < fetch->count; i++) {
		const struct lent_object *lent = &fetch->objects[i];

		if (lent->ino <= (i ? lent[-1].ino : 0) || lent->ino == UINT64_MAX ||
		    lent->state.length > FILE_MAX_BYTES)
			return false;
	}
	return true;
}

static int list_folder(struct fetch *fetch)
{
	const size_t most = LIST_BYTES / sizeof(*fetch->objects);

	fetch->count = 0;
	for (size_t got = most; got == most;) {
		const struct lend_list_req req = { fetch->count ? fetch->objects[fetch->count - 1].ino + 1 : 0,
						   fetch->disk, fetch->folder };
		struct rpc call = { .req = &req, .out_cap = most * sizeof(*fetch->objects) };
		int err;

		if (fetch->count + most > fetch->room) {
			fetch->room = fetch->count + most;
			fetch->objects = xrealloc(fetch->objects, fetch->room * sizeof(*fetch->objects));
		}
		call.out = fetch->objects + fetch->count;
		err = ask(fetch, OP_LEND_LIST, &call);
		if (err)
			return err;
		got = call.out_len / sizeof(*fetch->objects);
		fetch->count += got;
		if (!list_is_sound(fetch, fetch->count - got))
			return refuse_reply(fetch);
	}
	return 0;
}

static int set_aside(const struct fetch *fetch, uint64_t ino)
{
	const struct object_name name = name_of(ino);
	char path[sizeof(UNLISTED_FOLDER) + sizeof(name.text)];

	snprintf(path, sizeof(path), UNLISTED_FOLDER "/%s", name.text);
	if (mkdirat(fetch->store_fd, UNLISTED_FOLDER, 0700) && errno != EEXIST)
		return -errno;
	return renameat(fetch->folder_fd, name.text, fetch->store_fd, path) ? -errno : 0;
}

/* They are of writes that were never acknowledged, or are cached; or the copy has lost them, as only their homes know.
 */
static int set_unlisted_aside(const struct fetch *fetch)
{
	uint64_t *inos = NULL;
	size_t count = 0, listed = 0;
	int err;

	blocking_begin(BLOCKING_LONG);
	err = objects_list(fetch->store_fd, DATA_FOLDER, fetch->folder, &inos, &count);
	for (size_t i = 0; !err && i < count; i++) {
		while (listed < fetch->count && fetch->objects[listed].ino < inos[i])
			listed++;
		if (listed == fetch->count || fetch->objects[listed].ino != inos[i])
			err = set_aside(fetch, inos[i]);
	}
	blocking_end();
	free(inos);
	return err;
}

static int fetch_folder(struct fetch *fetch)
{
	char name[sizeof(DATA_FOLDER) + 8];
	int err = list_folder(fetch);

	snprintf(name, sizeof(name), DATA_FOLDER "/%02x", fetch->folder & 0xff);
	if (!err && fetch->count && mkdirat(fetch->store_fd, name, 0700) && errno != EEXIST)
		err = -errno;
	if (err)
		return err;
	fetch->folder_fd = openat(fetch->store_fd, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	if (fetch->folder_fd < 0)
		return errno == ENOENT && !fetch->count ? 0 : -errno;
	err = set_unlisted_aside(fetch);
	if (!err)
		err = fiber_each(fetch->count, OBJECTS_AT_ONCE, fetch_object, fetch);
	close_once(&fetch->folder_fd);
	return err;
}

static int fetch_file(struct fetch *fetch, enum lent_file file)
{
	const int fd = openat(fetch->scratch_fd, lent_file_names[file], O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	struct lend_file_req req = { .file = file };
	struct rpc call = {
		.req = &req, .out = buffer_get(PIECE_BYTES), .out_cap = PIECE_BYTES, .out_len = PIECE_BYTES
	};
	int err = fd < 0 ? -errno : 0;

	for (; !err && call.out_len == PIECE_BYTES; req.offset += call.out_len) {
		err = ask(fetch, OP_LEND_FILE, &call);
		if (!err)
			err = write_at(fd, call.out, call.out_len, req.offset);
	}
	if (!err && ftruncate(fd, (off_t)req.offset))
		err = -errno;
	buffer_put(call.out, PIECE_BYTES);
	if (fd >= 0)
		close(fd);
	return err;
}

static int fetch_disk(struct fetch *fetch, const char *scratch)
{
	const int flags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
	int err = 0;

	fetch->store_fd = open(job.disk_paths[fetch->disk], flags);
	fetch->scratch_fd = fetch->store_fd < 0 ? -1 : openat(fetch->store_fd, scratch, flags);
	if (fetch->scratch_fd < 0 || (mkdirat(fetch->store_fd, DATA_FOLDER, 0700) && errno != EEXIST))
		err = -errno;
	for (enum lent_file file = 0; !err && !fetch->disk && file < NR_LENT_FILES; file++)
		err = fetch_file(fetch, file);
	for (fetch->folder = 0; !err && fetch->folder < OBJECT_FOLDERS; fetch->folder++)
		err = fetch_folder(fetch);
	close_once(&fetch->scratch_fd);
	close_once(&fetch->store_fd);
	free(fetch->objects);
	return err;
}

struct fetch_order {
	uint32_t lender;
	const char *scratch;
	struct reason *why;
};

static int fetch_each_disk(void *arg, size_t disk)
{
	const struct fetch_order *order = arg;
	struct fetch fetch = { .lender = order->lender, .disk = (uint32_t)disk };
	const int err = fetch_disk(&fetch, order->scratch);

	if (err && fetch.link_failed)
		return reason_set(order->why, err, "cannot fetch its second copy from %s: %s",
				  job.nodes[order->lender].host, strerror(-err));
	return err ? reason_set(order->why, err, "cannot write to the store %s: %s", job.disk_paths[disk],
				strerror(-err))
		   : 0;
}

int fetch_copy(uint32_t lender, const char *scratch, struct reason *why)
{
	return fiber_each(job.nr_disks, job.nr_disks, fetch_each_disk, &(struct fetch_order){ lender, scratch, why });
}
