#include "fs/fuse/isize.h"

#include <fcntl.h>
#include <stdlib.h>

#include "fs/base/clock.h"
#include "fs/client/open_file.h"
#include "fs/fuse/inode_table.h"
#include "fs/fuse/notify.h"
#include "fs/fuse/padding.h"
#include "fs/proto/timing.h"

/* A caller has mostly taken in its reply long before KERNEL_LETS_GO_NS, so a raise is repeated early too. */
#define EARLIEST_SHIFT 8

void isize_refresh(uint64_t ino)
{
	struct known_size *kernel = known_size(ino);
	uint64_t most_bytes, unused;
	uint32_t nr_inflations;
	bool looked;

	if (!kernel)
		return;
	nr_inflations = kernel->nr_inflations;
	most_bytes = kernel->most_bytes;
	kernel->most_bytes = 0;
	looked = notify_look_at_inode(ino, 0, awake_ns() + NOTIFY_LOOK_NS, &unused);
	kernel = known_size(ino);
	if (kernel && looked)
		kernel->nr_deflations = nr_inflations;
	else if (kernel)
		kernel->most_bytes = MAX(kernel->most_bytes, most_bytes);
}

static bool may_be_inflated(uint64_t ino)
{
	const struct known_size *kernel = known_size(ino);

	return kernel && kernel->nr_inflations != kernel->nr_deflations;
}

void isize_reached(uint64_t ino, uint64_t size)
{
	struct known_size *kernel = known_size(ino);

	if (!kernel || size >= GRANT_INFLATED_BYTES)
		return;
	kernel->least_bytes = MAX(kernel->least_bytes, size);
	kernel->most_bytes = MAX(kernel->most_bytes, size);
	known_size_may_reach(kernel, size);
}

static void raise_later(void *arg)
{
	const uint64_t ino = *(uint64_t *)arg;

	free(arg);
	for (int shift = EARLIEST_SHIFT; shift >= 0; shift -= 2) {
		fiber_sleep(KERNEL_LETS_GO_NS >> shift);
		if (known_size(ino))
			known_size(ino)->least_bytes = 0;
		vfs_raise_again(ino);
	}
}

/* The caller may have yet to take in that reply, which would undo a raise. Nothing tells when it has. */
static void outlast_forced_size(uint64_t ino)
{
	struct known_size *kernel = known_size(ino);
	uint64_t *copy;

	if (!kernel || monotonic_ns() - kernel->forced_ns > KERNEL_LETS_GO_NS)
		return;
	kernel->forced_ns = 0;
	copy = xmalloc(sizeof(*copy));
	*copy = ino;
	fiber_spawn(raise_later, copy);
}

/* An inflated size is not raised, and a reply that is on its way could then set it to an older one. */
void isize_raise(uint64_t ino, uint64_t size)
{
	if (may_be_inflated(ino))
		isize_refresh(ino);
	if (!padding_drop(ino, size))
		return;
	if (known_size(ino))
		known_size_may_reach(known_size(ino), size);
	outlast_forced_size(ino);
	notify_raise_size(ino, size);
	isize_reached(ino, size);
}

void isize_opened(const struct handle *handle, int flags)
{
	const uint64_t ino = handle->file->ino, size = vfs_least_size(handle);
	struct known_size *kernel = known_size(ino);
	const bool is_first = handle->file->growth.nr_kernel_handles == 1;

	if (kernel && flags & O_TRUNC) {
		kernel->forced_ns = monotonic_ns();
		kernel->least_bytes = kernel->most_bytes = 0;
		/* The kernel will set its size to 0, though another node has written since the truncation. */
		if (size)
			outlast_forced_size(ino);
	}
	if (!kernel || flags & O_TRUNC)
		return;
	if (may_be_inflated(ino) || (is_first && size < kernel->most_bytes))
		isize_refresh(ino);
	kernel = known_size(ino);
	if (kernel && vfs_least_size(handle) > kernel->least_bytes)
		isize_raise(ino, vfs_least_size(handle));
}

int isize_inflate(struct handle *handle)
{
	struct known_size *kernel = known_size(handle->file->ino);

	if (!kernel || !vfs_inflate(handle))
		return -EBUSY;
	kernel->nr_inflations++;
	return 0;
}

ssize_t isize_check_fill(struct handle *handle, uint64_t offset, ssize_t len)
{
	struct found found;
	int err;

	if (len || !may_be_inflated(handle->file->ino))
		return len;
	err = vfs_getattr(handle->file->ino, &found);
	return err ? err : offset > found.attr.size ? -EIO : 0;
}
