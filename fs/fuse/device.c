#include "fs/fuse/device.h"

#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "fs/fuse/outbox.h"
#include "fs/loop/buffer.h"
#include "fs/loop/loop.h"
#include "fs/proto/backing.h"
#include "fs/proto/timing.h"
#include "fs/proto/types.h"
#include "fs/storage/disk.h"

#define LARGE_REPLY_BYTES (64 * KIB)
#define PROTOCOL_MINOR 31
/* That of Linux 5.10, the first that is sure to have it: see struct features. */
#define OVERTAKING_MINOR 32
#define MAX_BACKGROUND 1024
#define LATE_NS (KERNEL_NAME_NS / 2)

/*
 * Never the write-back cache: it writes whole pages, and so undoes what other nodes wrote beside ours. With
 * AUTO_INVAL_DATA a cached read() needs valid attributes, so it ends with their lease even if the daemon is stopped.
 */
#define WANTED_FLAGS                                                                                              \
	(FUSE_ASYNC_READ | FUSE_ASYNC_DIO | FUSE_ATOMIC_O_TRUNC | FUSE_BIG_WRITES | FUSE_POSIX_LOCKS |            \
	 FUSE_FLOCK_LOCKS | FUSE_DO_READDIRPLUS | FUSE_READDIRPLUS_AUTO | FUSE_DONT_MASK | FUSE_AUTO_INVAL_DATA | \
	 INIT_MAX_PAGES)
/* A link's target never changes, and no inode number is used twice. */
#define WANTED_NAME_FLAGS (FUSE_PARALLEL_DIROPS | INIT_CACHE_SYMLINKS)
#define WANTED_NEW_FLAGS (INIT_KILLPRIV_V2 | INIT_EXTENDED | INIT_DIRECT_MMAP | INIT_PASSTHROUGH)

/* A descriptor of our own, whose number is never reused: threads may be about to write to it when the mount ends. */
static int device_fd = -1;
static int spare_fd = -1;
static bool defers_replies;

/* `code` is the error of a reply, or the kind of notification. A notification follows all earlier replies. */
static int send_message(uint64_t unique, int code, const void *first, size_t first_len, const void *second,
			size_t second_len)
{
	struct fuse_out_header header = { (uint32_t)(sizeof(header) + first_len + second_len), code, unique };
	const struct iovec pieces[] = {
		{ &header, sizeof(header) },
		{ (void *)first, first_len },
		{ (void *)second, second_len },
	};

	if (!unique) {
		outbox_flush();
	} else if (first_len + second_len < LARGE_REPLY_BYTES && defers_replies) {
		outbox_put(device_fd, pieces, ARRAY_SIZE(pieces), (struct deadline){ 0 });
		return 0;
	}
	return writev(device_fd, pieces, ARRAY_SIZE(pieces)) < 0 ? -errno : 0;
}

void device_defer_replies(bool defers)
{
	defers_replies = defers;
	if (!defers)
		outbox_flush();
}

static uint64_t choose_flags(const struct init_in *init, bool want_passthrough)
{
	const uint64_t offered =
		init->flags & INIT_EXTENDED ? (uint64_t)init->flags_high << 32 | init->flags : init->flags;
	/* For the tests, which cannot all boot a kernel from before 6.6. */
	const uint64_t wanted =
		WANTED_FLAGS | WANTED_NAME_FLAGS | (getenv("STAGEFS_TEST_OLD_KERNEL") ? 0 : WANTED_NEW_FLAGS);

	return offered & (wanted | (has_backing() ? FUSE_POSIX_ACL : 0)) & ~(want_passthrough ? 0 : INIT_PASSTHROUGH);
}

int device_start(int fd, bool want_passthrough, struct features *features)
{
	/* The kernel gives no request to a reader with less room. */
	union {
		struct {
			struct fuse_in_header header;
			struct init_in init;
		};
		char room[4 * FUSE_MIN_READ_BUFFER];
	} request = { .room = { 0 } };
	struct init_out reply = {
		.major = FUSE_KERNEL_VERSION,
		.minor = PROTOCOL_MINOR,
		.max_background = MAX_BACKGROUND,
		.congestion_threshold = MAX_BACKGROUND * 3 / 4,
		.max_write = CHUNK_BYTES,
		.time_gran = 1,
		.max_pages = (uint16_t)(CHUNK_BYTES / (size_t)getpagesize()),
	};
	uint64_t flags;

	device_fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	if (device_fd < 0 || read(fd, &request, sizeof(request)) < 0)
		return -errno;
	if (request.header.opcode != FUSE_INIT || request.init.major != FUSE_KERNEL_VERSION)
		return -EPROTO;
	flags = choose_flags(&request.init, want_passthrough);
	reply.max_readahead = request.init.max_readahead;
	reply.flags = (uint32_t)flags;
	reply.flags_high = (uint32_t)(flags >> 32);
	reply.max_stack_depth = flags & INIT_PASSTHROUGH ? 1 : 0;
	*features = (struct features){ flags & INIT_PASSTHROUGH, flags & INIT_DIRECT_MMAP,
				       request.init.minor >= OVERTAKING_MINOR && !getenv("STAGEFS_TEST_OLD_KERNEL") };
	/* Before Linux 3.15 the reply ends after max_write. */
	return device_reply(request.header.unique, &reply,
			    request.init.minor < 23 ? offsetof(struct init_out, time_gran) : sizeof(reply));
}

int device_reply(uint64_t unique, const void *body, size_t len)
{
	return send_message(unique, 0, body, len, NULL, 0);
}

static void clear_attr_timeout(char *bytes, size_t len)
{
	(void)len;
	memset(bytes, 0, offsetof(struct fuse_attr_out, dummy));
}

/* The entry in the reply to a lookup has no name after it. */
static void clear_entry_timeouts(char *bytes, size_t len)
{
	const size_t first = offsetof(struct fuse_entry_out, entry_valid), end = offsetof(struct fuse_entry_out, attr);
	struct fuse_direntplus row;

	for (size_t at = 0; at < len; at += FUSE_DIRENTPLUS_SIZE(&row)) {
		memset(bytes + at + first, 0, end - first);
		if (len - at < sizeof(row))
			break;
		memcpy(&row, bytes + at, sizeof(row));
	}
}

int device_reply_leased(uint64_t unique, void *body, size_t len, bool has_entries, int64_t began_ns)
{
	struct fuse_out_header header = { (uint32_t)(sizeof(header) + len), 0, unique };
	const struct iovec pieces[] = { { &header, sizeof(header) }, { body, len } };
	const struct deadline deadline = { began_ns + LATE_NS,
					   has_entries ? clear_entry_timeouts : clear_attr_timeout };

	if (len < LARGE_REPLY_BYTES && defers_replies) {
		outbox_put(device_fd, pieces, ARRAY_SIZE(pieces), deadline);
		return 0;
	}
	if (monotonic_ns() > deadline.due_ns)
		deadline.amend(body, len);
	return device_reply(unique, body, len);
}

void device_stop(void)
{
	int nowhere = open("/dev/null", O_WRONLY | O_CLOEXEC);

	outbox_flush();
	if (device_fd >= 0 && (nowhere < 0 || dup3(nowhere, device_fd, O_CLOEXEC) < 0))
		close(device_fd);
	if (nowhere >= 0)
		close(nowhere);
}

int device_reply_open(uint64_t unique, const struct fuse_entry_out *entry, struct opened opened)
{
	static const uint32_t flags[] = {
		[OPEN_DAEMON] = FOPEN_DIRECT_IO | OPEN_PARALLEL_WRITES,
		[OPEN_CACHED] = 0,
		[OPEN_KEPT] = FOPEN_KEEP_CACHE,
		[OPEN_MAP_THROUGH] = FOPEN_DIRECT_IO | OPEN_PASSTHROUGH,
		[OPEN_THROUGH] = OPEN_PASSTHROUGH,
	};
	const struct open_out out = { opened.fh, flags[opened.mode], opened.backing_id };

	return send_message(unique, 0, entry, entry ? sizeof(*entry) : 0, &out, sizeof(out));
}

int device_reply_data(uint64_t unique, const void *const data[2], const size_t len[2])
{
	bool large = len[0] + len[1] >= LARGE_REPLY_BYTES;
	int err;

	loop_count_copied(len[0] + len[1]);
	if (large)
		blocking_begin(disk_blocking_for(len[0] + len[1]));
	err = send_message(unique, 0, data[0], len[0], data[1], len[1]);
	if (large)
		blocking_end();
	return err;
}

void device_reply_error(uint64_t unique, int err)
{
	send_message(unique, -err, NULL, 0, NULL, 0);
}

void device_give_spare(int fd)
{
	spare_fd = fd;
}

int device_clone(void)
{
	uint32_t original = (uint32_t)device_fd;
	int err, fd = spare_fd >= 0 ? spare_fd : open("/dev/fuse", O_RDWR | O_NONBLOCK | O_CLOEXEC);

	spare_fd = -1;
	if (fd >= 0 && !ioctl(fd, FUSE_DEV_IOC_CLONE, &original))
		return fd;
	err = -errno;
	if (fd >= 0)
		close(fd);
	return err;
}

void device_adopt(int fd)
{
	device_fd = fd;
}

void device_refuse_request(int timeout_ms)
{
	static union {
		struct fuse_in_header header;
		char room[BUFFER_POOLED_BYTES];
	} request;
	struct pollfd device = { .fd = device_fd, .events = POLLIN };

	if (poll(&device, 1, timeout_ms) > 0 && read(device_fd, &request, sizeof(request)) > 0)
		device_reply_error(request.header.unique, ENOTCONN);
}

int device_drop_inode(uint64_t ino, int64_t offset, int64_t len)
{
	const struct fuse_notify_inval_inode_out out = { ino, offset, len };

	return send_message(0, FUSE_NOTIFY_INVAL_INODE, &out, sizeof(out), NULL, 0);
}

int device_drop_name(uint64_t dir, const char *name)
{
	const struct fuse_notify_inval_entry_out out = { .parent = dir, .namelen = (uint32_t)strlen(name) };

	return send_message(0, FUSE_NOTIFY_INVAL_ENTRY, &out, sizeof(out), name, out.namelen + 1);
}

/* The kernel raises the size before it copies the byte. That is at no valid address, so no page is changed. */
int device_raise_size(uint64_t ino, uint64_t size)
{
	const struct fuse_notify_store_out out = { .nodeid = ino, .offset = size - 1, .size = 1 };
	const int err = send_message(0, FUSE_NOTIFY_STORE, &out, sizeof(out), NULL, 1);

	return err == -EFAULT ? 0 : err;
}

int device_backing_open(int fd)
{
	struct backing_map map = { .fd = fd };
	int id = ioctl(device_fd, IOCTL_BACKING_OPEN, &map);

	return id < 0 ? -errno : id;
}

void device_backing_close(int id)
{
	ioctl(device_fd, IOCTL_BACKING_CLOSE, &id);
}
