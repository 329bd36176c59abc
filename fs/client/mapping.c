#include "fs/client/mapping.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "fs/client/session.h"
#include "fs/client/write.h"
#include "fs/loop/buffer.h"
#include "fs/net/rpc.h"
#include "fs/proto/lockset.h"

/* The drop that makes room may need a page that this very read has locked. */
#define ROOM_WAIT_NS NS_PER_S
#define MAX_CHECKED_PROCESSES 8

static bool is_evicting;
static struct waitq evicted;

void vfs_allow_mapping(struct handle *handle)
{
	handle->mappable = true;
	handle->file->nr_mappable++;
	handle->file->twins.ino = handle->file->ino;
}

void mapping_end(struct handle *handle)
{
	struct open_file *file = handle->file;

	if (!handle->mappable || --file->nr_mappable)
		return;
	mutex_lock(&file->twins.mutex);
	if (!file->nr_mappable)
		twins_clear(&file->twins);
	mutex_unlock(&file->twins.mutex);
}

/* Returns whether the kernel has dropped the pages, and those that were dirty are written. */
static bool write_and_drop(struct open_file *file, uint64_t offset, uint64_t len)
{
	if (!kernel_hooks || !kernel_hooks->drop_pages(file->ino, offset, len))
		return false;
	/* Before Linux 6.16 a page counts as clean once its copy is queued, and a second copy may wait for the first.
	 */
	for (int copies = 0; copies < 2 && kernel_hooks; copies++) {
		kernel_hooks->drain();
		fiber_yield();
		open_file_await_write_backs(file);
	}
	return true;
}

/* Write-backs wait for a lapsed session, and that for our own lock request, which may be waiting likewise. */
static int write_and_drop_patiently(struct open_file *file, uint64_t offset, uint64_t len)
{
	while (kernel_hooks && !list_empty(&file->twins.blocks) && !write_and_drop(file, offset, len))
		if (!session_is_leased(file))
			return -EIO;
	return 0;
}

int vfs_take_stores(struct handle *handle, uint64_t offset, size_t len)
{
	return write_and_drop_patiently(handle->file, offset, len);
}

static void evict(void *arg)
{
	(void)arg;
	while (kernel_hooks && twins_are_too_many(false)) {
		uint64_t ino, offset, len = twins_pick(&ino, &offset);
		struct open_file *file = open_file_find(ino);

		file->refs++;
		if (write_and_drop(file, offset, len)) {
			mutex_lock(&file->twins.mutex);
			twins_drop_picked(&file->twins, offset, len);
			mutex_unlock(&file->twins.mutex);
		}
		open_file_put(file);
		waitq_wake_all(&evicted);
	}
	is_evicting = false;
	waitq_wake_all(&evicted);
}

static int put_twins(struct open_file *file, const char *data, size_t len, uint64_t offset, bool is_new)
{
	int err = 0;

	mutex_lock(&file->twins.mutex);
	if (file->nr_mappable)
		err = twins_put(&file->twins, data, len, offset, is_new);
	mutex_unlock(&file->twins.mutex);
	if (!is_evicting && twins_are_too_many(false)) {
		is_evicting = true;
		fiber_spawn(evict, NULL);
	}
	return err;
}

/* Pages from before the file could be mapped need no twins: the kernel drops them in the open. */
int vfs_note_pages(struct handle *handle, const struct loan *pages, size_t len, uint64_t offset)
{
	const int64_t deadline_ns = monotonic_ns() + ROOM_WAIT_NS;
	struct open_file *file = handle->file;
	size_t done = 0;
	int err = 0;

	if (!file->nr_mappable)
		return 0;
	while (twins_are_too_many(true) && !waitq_wait(&evicted, deadline_ns))
		continue;
	for (size_t i = 0; i < ARRAY_SIZE(pages->len) && !err; done += pages->len[i++])
		err = put_twins(file, pages->data[i], pages->len[i], offset + done, true);
	return err ? err : put_twins(file, NULL, len - done, offset + done, true);
}

/* `twin` has `len` bytes of room before it. The pages are the source, so there is no news for this kernel. */
static int write_changes(struct handle *handle, const char *data, char *twin, size_t len, uint64_t offset)
{
	struct open_file *file = handle->file;
	size_t first = 0;

	while (first < len && data[first] == twin[first])
		first++;
	while (len > first && data[len - 1] == twin[len - 1])
		len--;
	if (first == len)
		return 0;
	file->stored_outside_locks |=
		!list_empty(&file->locks) && !lockset_covers(&file->locks, offset + first, offset + len - 1);
	len -= first;
	return handle_merge(handle, memcpy(twin + first - len, data + first, len), len, offset + first);
}

/* Only the first `within` bytes are in the file. */
static int write_back_block(struct handle *handle, const char *data, size_t len, size_t within, uint64_t offset)
{
	struct open_file *file = handle->file;
	char *room = buffer_get(CHUNK_BYTES), *twin = room + len;
	int err;

	mutex_lock(&file->twins.mutex);
	err = twins_get(&file->twins, twin, len, offset);
	mutex_unlock(&file->twins.mutex);
	/* With nothing to compare it to, every byte counts as changed. */
	for (size_t i = 0; err == -ENOENT && i < len; i++)
		twin[i] = (char)~data[i];
	if (!err || err == -ENOENT) {
		const bool has_twin = !err;

		err = write_changes(handle, data, twin, within, offset);
		if (!err && has_twin)
			err = put_twins(file, data, len, offset, false);
	}
	buffer_put(room, CHUNK_BYTES);
	return err;
}

static int write_back(struct handle *handle, const char *data, size_t len, uint64_t offset)
{
	struct found found;
	int err = vfs_check_locks(handle);

	if (!err)
		err = vfs_getattr(handle->file->ino, &found);
	for (uint64_t at = offset, part; at < offset + len && !err; at += part) {
		/* A mapping never grows a file: what lies beyond the end has been truncated by another node. */
		const uint64_t left = found.attr.size - MIN(found.attr.size, at);

		part = MIN(offset + len - at, TWIN_BLOCK_BYTES - at % TWIN_BLOCK_BYTES);
		err = write_back_block(handle, data + (at - offset), part, MIN(part, left), at);
	}
	return err;
}

ssize_t vfs_write_back(struct handle *handle, const void *buffer, size_t len, uint64_t offset)
{
	int err;

	open_file_begin_write_back(handle->file);
	err = write_back(handle, buffer, len, offset);
	if (err)
		open_file_spoil(handle->file, err);
	open_file_end_write_back(handle->file);
	return err ? err : (ssize_t)len;
}

static int store_within_file(struct handle *handle, const void *buffer, size_t len, uint64_t offset)
{
	struct found found;
	ssize_t written;
	int err = write_and_drop_patiently(handle->file, offset, len);

	if (!err)
		err = vfs_getattr(handle->file->ino, &found);
	if (err || offset >= found.attr.size)
		return err;
	len = MIN(len, found.attr.size - offset);
	written = vfs_write(handle, buffer, len, offset);
	return written == (ssize_t)len ? 0 : written < 0 ? (int)written : -EIO;
}

int vfs_store_for_mapping(uint64_t ino, const void *buffer, size_t len, uint64_t offset)
{
	const struct open_file *file = open_file_find(ino);
	struct handle *handle;
	int err;

	if (!file || !file->nr_mappable)
		return 0;
	err = vfs_open(FROM_DAEMON, ino, O_WRONLY, &handle);
	if (err)
		return err;
	err = store_within_file(handle, buffer, len, offset);
	if (err)
		vfs_tear(handle);
	vfs_close(handle);
	return err;
}

/* No daemon sees the stores to a passthrough mapping, so it is enough that a holder of a read lock has one. */
static bool maps_outside_locks(struct open_file *file)
{
	pid_t pids[MAX_CHECKED_PROCESSES];
	uint64_t first, last;
	size_t count = 0;

	list_for_each(lock, &file->locks, struct lock, link)
		if (lock->range.type == F_RDLCK && !lock->is_flock && count < ARRAY_SIZE(pids))
			pids[count++] = (pid_t)lock->range.pid;
	while (count-- && kernel_hooks)
		if (kernel_hooks->find_mapping(pids[count], file->ino, &first, &last) &&
		    !lockset_covers(&file->locks, first, last))
			return true;
	return false;
}

/* Returns 1 if this node's processes use the file as shared memory: see pages_before_lock(). */
static int serve_write_back(struct rpc *call)
{
	struct open_file *file = open_file_find(((const struct ino_req *)call->req)->ino);
	int result;

	if (!file)
		return 0;
	file->refs++;
	result = write_and_drop_patiently(file, 0, 0);
	if (!result && !file->takes_turns)
		result = file->pin >= PIN_MAP ? maps_outside_locks(file) : file->stored_outside_locks;
	open_file_put(file);
	return result;
}

void mapping_serve(void)
{
	rpc_serve(OP_WRITE_BACK, serve_write_back);
}
