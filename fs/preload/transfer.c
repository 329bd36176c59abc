/*
 * Splits a call between the store and the mount. Whatever the store does not do in full is left to the mount, which
 * alone knows the end of the file, and alone reports errors.
 *
 * The file offset stays in the kernel, where dup(), fork() and exec() share it. A call first moves it past its bytes:
 * that is atomic, and FUSE does not tell the daemon. What the call did not use is given back. See offsets.h.
 */
#include "fs/preload/transfer.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/param.h>
#include <unistd.h>

#include "fs/preload/descriptors.h"
#include "fs/preload/grants.h"
#include "fs/preload/offsets.h"
#include "fs/preload/sizes.h"
#include "fs/preload/system.h"
#include "fs/proto/grant.h"

/* The kernel cuts longer calls short, to a length that depends on its page size. */
#define MAX_CALL_BYTES 0x7fff0000UL

/* What is left of a call. */
struct call {
	bool write;
	const struct iovec *part;
	size_t used; /* of that part */
	uint64_t offset, left;
};

/* 0 if the kernel should judge these arguments. */
static size_t total_bytes(const struct iovec *parts, int nr_parts)
{
	size_t total = 0;

	if (!parts || nr_parts > IOV_MAX)
		return 0;
	for (int i = 0; i < nr_parts; i++) {
		if (parts[i].iov_len > MAX_CALL_BYTES - total)
			return 0;
		total += parts[i].iov_len;
	}
	return total;
}

static void advance(struct call *call, size_t len)
{
	call->offset += len;
	call->left -= len;
	call->used += len;
	while (call->left && call->used >= call->part->iov_len)
		call->used -= call->part++->iov_len;
}

/* One system call, for as much of the next `len` bytes as one can take; shortens `len` to that. */
static long move(const struct call *call, int fd, uint64_t *len)
{
	char *start = (char *)call->part->iov_base + call->used;
	size_t whole = 0;
	int count = 0;

	while (!call->used && whole < *len && call->part[count].iov_len <= *len - whole)
		whole += call->part[count++].iov_len;
	if (count > 1) {
		*len = whole;
		return call->write ? SYS(pwritev, fd, call->part, count, call->offset)
				   : SYS(preadv, fd, call->part, count, call->offset);
	}
	*len = MIN(*len, call->part->iov_len - call->used);
	return call->write ? SYS(pwrite64, fd, start, *len, call->offset) : SYS(pread64, fd, start, *len, call->offset);
}

static void add_to_tally(struct grant_tally *tally, bool write, bool is_first_part, long bytes)
{
	if (is_first_part)
		atomic_fetch_add_explicit(&tally->calls[write], 1, memory_order_relaxed);
	atomic_fetch_add_explicit(&tally->bytes[write], (uint64_t)bytes, memory_order_relaxed);
}

static ssize_t move_all(struct preload_file *file, struct call *call)
{
	bool store_failed = false, counted = false;
	ssize_t done = 0;

	advance(call, 0);
	while (call->left) {
		uint64_t len = call->left;
		struct run run;
		int store = store_failed ? -1 : grants_find(file, call->write, call->offset, &len, &run);
		long moved = move(call, store < 0 ? file->fd : store, &len);

		if (store >= 0 && moved > 0 &&
		    !(call->write ? grants_wrote(file, &run, call->offset, (uint64_t)moved) : grants_held(file, &run)))
			moved = 0;
		if (store >= 0 && moved > 0) {
			add_to_tally(file->tally, call->write, !counted, moved);
			counted = true;
		}
		if (moved > 0) {
			advance(call, (size_t)moved);
			done += moved;
		}
		if (moved == (long)len)
			continue;
		if (store < 0)
			return done ? done : moved;
		store_failed = true;
	}
	return done;
}

/*
 * If a signal handler has written on from our end, stepping back would have the next one overwrite it: leave a gap. If
 * someone has read on, the descriptor is shared in a way that no wrapper saw.
 */
static void give_back(int fd, const struct call *call)
{
	if (call->write && SYS(lseek, fd, 0, SEEK_CUR) != (long)(call->offset + call->left))
		return;
	if (SYS(lseek, fd, -(long)call->left, SEEK_CUR) != (long)call->offset)
		offsets_share(fd);
}

static ssize_t move_at_file_offset(struct preload_file *file, struct call *call)
{
	long end = SYS(lseek, file->fd, call->left, SEEK_CUR);
	ssize_t result;

	if (end < (long)call->left)
		return DECLINED;
	call->offset = (uint64_t)end - call->left;
	result = move_all(file, call);
	if (call->left)
		give_back(file->fd, call);
	return result;
}

static ssize_t move_if_exact(struct preload_file *file, struct call *call, bool at_file_offset)
{
	unsigned ticket;
	ssize_t result;

	/* Another process may have set O_APPEND. */
	if (!at_file_offset)
		return call->write && !offsets_is_private(file->fd) && SYS(fcntl, file->fd, F_GETFL) & O_APPEND
			       ? DECLINED
			       : move_all(file, call);
	if (!offsets_begin_call(file->fd, &ticket))
		return DECLINED;
	result = move_at_file_offset(file, call);
	offsets_end_call(ticket);
	return result;
}

ssize_t transfer(int fd, bool write, const struct iovec *parts, int nr_parts, off_t offset)
{
	struct call call = { write, parts, 0, (uint64_t)offset, total_bytes(parts, nr_parts) };
	ssize_t result = DECLINED;
	struct preload_file *file;

	if (!call.left || offset < AT_FILE_OFFSET || offset > LONG_MAX - (long)call.left)
		return DECLINED;
	if (offset == AT_FILE_OFFSET)
		sizes_note_move(fd, write);
	file = descriptors_get(fd, write, call.left);
	if (!file)
		return DECLINED;
	if (file->access[write].allowed)
		result = move_if_exact(file, &call, offset == AT_FILE_OFFSET);
	descriptors_put(file);
	return result;
}
