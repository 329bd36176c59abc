#include "fs/fuse/device.h"

#include <fcntl.h>
#include <linux/fuse.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <unistd.h>

#include "fs/loop/buffer.h"
#include "fs/loop/loop.h"

/* Linux's own header has these only from the version that brought each. */
#define INIT_KILLPRIV_V2 (1ULL << 28)
#define INIT_EXTENDED (1ULL << 30)
#define INIT_DIRECT_MMAP (1ULL << 36)
#define INIT_PASSTHROUGH (1ULL << 37)
#define OPEN_PARALLEL_WRITES (1U << 6)
#define OPEN_PASSTHROUGH (1U << 7)
#define WRITE_DROPS_SETID (1U << 2)
#define SETATTR_DROPS_SETID (1U << 11)
#define OPEN_DROPS_SETID (1U << 0)
#define OPCODE_COPY 47
#define OPCODE_TMPFILE 51

#define LARGE_REPLY_BYTES (64 * KIB)

struct init_in {
	uint32_t major, minor, max_readahead, flags, flags_high;
};

struct init_out {
	uint32_t major, minor, max_readahead, flags;
	uint16_t max_background, congestion_threshold;
	uint32_t max_write, time_gran;
	uint16_t max_pages, map_alignment;
	uint32_t flags_high, max_stack_depth, unused[6];
};

struct open_in {
	uint32_t flags, open_flags;
};

struct create_in {
	uint32_t flags, mode, umask, open_flags;
};

struct open_out {
	uint64_t fh;
	uint32_t flags;
	int32_t backing_id;
};

struct copy_in {
	uint64_t from_fh, from_offset, to_node_id, to_fh;
};

struct backing_map {
	int32_t fd;
	uint32_t flags;
	uint64_t unused;
};

#define IOCTL_BACKING_OPEN _IOW(229, 1, struct backing_map)
#define IOCTL_BACKING_CLOSE _IOW(229, 2, uint32_t)

/* A descriptor of our own, whose number is never reused: threads may be about to write to it when the mount ends. */
static int device_fd = -1;

/* `code` is 0 for a reply, or the kind of notification. */
static int send_message(uint64_t unique, int code, const void *first, size_t first_len, const void *second,
			size_t second_len)
{
	struct fuse_out_header header = { (uint32_t)(sizeof(header) + first_len + second_len), code, unique };
	const struct iovec pieces[] = {
		{ &header, sizeof(header) },
		{ (void *)first, first_len },
		{ (void *)second, second_len },
	};

	return writev(device_fd, pieces, ARRAY_SIZE(pieces)) < 0 ? -errno : 0;
}

/* Lets libfuse write its reply into a pipe. Returns the reply's length, or -errno. */
static ssize_t capture_reply(struct fuse_session *session, const struct fuse_buf *request, void *reply, size_t size)
{
	int session_fd = fuse_session_fd(session), ends[2];
	ssize_t len = -1;

	if (pipe2(ends, O_CLOEXEC | O_NONBLOCK))
		return -errno;
	if (dup3(ends[1], session_fd, O_CLOEXEC) >= 0) {
		fuse_session_process_buf(session, request);
		if (dup3(device_fd, session_fd, O_CLOEXEC) >= 0)
			len = read(ends[0], reply, size);
	}
	if (len < 0)
		len = -errno;
	close(ends[0]);
	close(ends[1]);
	return len;
}

static uint64_t offered_flags(const struct fuse_buf *request)
{
	struct init_in in = { 0 };

	if (request->size > sizeof(struct fuse_in_header))
		memcpy(&in, (const char *)request->mem + sizeof(struct fuse_in_header),
		       MIN(sizeof(in), request->size - sizeof(struct fuse_in_header)));
	return in.flags & INIT_EXTENDED ? (uint64_t)in.flags_high << 32 | in.flags : in.flags;
}

int device_start(struct fuse_session *session, const struct fuse_buf *request, bool want_passthrough,
		 struct features *features)
{
	uint64_t added =
		offered_flags(request) & (INIT_KILLPRIV_V2 | INIT_EXTENDED | INIT_DIRECT_MMAP | INIT_PASSTHROUGH);
	struct {
		struct fuse_out_header header;
		struct init_out init;
	} reply = { 0 };
	ssize_t len;

	device_fd = fcntl(fuse_session_fd(session), F_DUPFD_CLOEXEC, 0);
	len = device_fd < 0 ? -errno : capture_reply(session, request, &reply, sizeof(reply));
	if (len < 0 || reply.header.error)
		return len < 0 ? (int)len : reply.header.error;
	if (!want_passthrough)
		added &= ~INIT_PASSTHROUGH;
	/* For the tests, which cannot boot a kernel from before 6.6. */
	if (getenv("STAGEFS_TEST_OLD_KERNEL"))
		added = 0;
	reply.init.flags |= (uint32_t)added;
	reply.init.flags_high |= (uint32_t)(added >> 32);
	reply.init.max_stack_depth = added & INIT_PASSTHROUGH ? 1 : 0;
	features->passthrough = added & INIT_PASSTHROUGH;
	features->direct_mmap = added & INIT_DIRECT_MMAP;
	return write(device_fd, &reply, (size_t)len) < 0 ? -errno : 0;
}

void device_stop(void)
{
	int nowhere = open("/dev/null", O_WRONLY | O_CLOEXEC);

	if (device_fd >= 0 && (nowhere < 0 || dup3(nowhere, device_fd, O_CLOEXEC) < 0))
		close(device_fd);
	if (nowhere >= 0)
		close(nowhere);
}

static enum call_kind kind_of(uint32_t opcode)
{
	switch (opcode) {
	case FUSE_LOOKUP:
		return CALL_LOOKUP;
	case FUSE_GETATTR:
		return CALL_STAT;
	case FUSE_OPEN:
		return CALL_OPEN;
	case FUSE_CREATE:
	case FUSE_MKNOD:
	case FUSE_MKDIR:
	case FUSE_SYMLINK:
	case FUSE_LINK:
		return CALL_CREATE;
	case FUSE_FLUSH:
		return CALL_CLOSE;
	case FUSE_UNLINK:
	case FUSE_RMDIR:
		return CALL_REMOVE;
	case FUSE_RENAME:
	case FUSE_RENAME2:
		return CALL_RENAME;
	case FUSE_READDIR:
	case FUSE_READDIRPLUS:
		return CALL_LIST;
	case FUSE_SETATTR:
		return CALL_SET_ATTRIBUTES;
	case FUSE_FSYNC:
	case FUSE_FSYNCDIR:
		return CALL_SYNC;
	case FUSE_GETLK:
	case FUSE_SETLK:
	case FUSE_SETLKW:
		return CALL_LOCK;
	case FUSE_READ:
	case FUSE_WRITE:
	case OPCODE_COPY:
	case FUSE_RELEASE:
	case FUSE_RELEASEDIR:
	case FUSE_FORGET:
	case FUSE_BATCH_FORGET:
	case FUSE_INTERRUPT:
		return CALL_UNCOUNTED;
	default:
		return CALL_OTHER;
	}
}

static bool starts_with_handle(uint32_t opcode)
{
	return opcode == FUSE_READ || opcode == FUSE_WRITE || opcode == FUSE_FLUSH || opcode == FUSE_RELEASE ||
	       opcode == FUSE_FSYNC || opcode == FUSE_IOCTL || opcode == FUSE_FALLOCATE || opcode == FUSE_LSEEK ||
	       opcode == FUSE_GETLK || opcode == FUSE_SETLK || opcode == FUSE_SETLKW || opcode == OPCODE_COPY;
}

static bool is_change(uint32_t opcode, enum call_kind kind)
{
	return kind == CALL_CREATE || kind == CALL_REMOVE || kind == CALL_RENAME || kind == CALL_SET_ATTRIBUTES ||
	       opcode == FUSE_WRITE || opcode == FUSE_FALLOCATE || opcode == OPCODE_COPY || opcode == FUSE_SETXATTR ||
	       opcode == FUSE_REMOVEXATTR;
}

struct request_info device_inspect(void *request, size_t len)
{
	struct {
		struct fuse_in_header header;
		union {
			struct fuse_read_in read;
			struct fuse_write_in write;
			struct fuse_setattr_in setattr;
			struct open_in open;
			struct create_in create;
			struct copy_in copy;
			struct fuse_interrupt_in interrupt;
		};
	} in = { 0 };
	struct request_info info = { 0 };

	memcpy(&in, request, MIN(len, sizeof(in)));
	if (in.header.opcode == OPCODE_TMPFILE) {
		in.header.opcode = FUSE_CREATE;
		memcpy(request, &in.header, sizeof(in.header));
	}
	info.unique = in.header.unique;
	info.kind = kind_of(in.header.opcode);
	info.node_id = in.header.opcode == OPCODE_COPY ? in.copy.to_node_id : in.header.nodeid;
	info.handles[0] = starts_with_handle(in.header.opcode) ? in.read.fh : 0;
	info.handles[1] = in.header.opcode == OPCODE_COPY ? in.copy.to_fh : 0;
	if (in.header.opcode == FUSE_SETATTR && in.setattr.valid & FATTR_FH)
		info.handles[0] = in.setattr.fh;
	info.interrupts = in.header.opcode == FUSE_INTERRUPT ? in.interrupt.unique : 0;
	info.pid = (pid_t)in.header.pid;
	info.changes =
		is_change(in.header.opcode, info.kind) || (in.header.opcode == FUSE_OPEN && in.open.flags & O_TRUNC);
	info.is_flush = in.header.opcode == FUSE_FLUSH;
	info.is_release = in.header.opcode == FUSE_RELEASE;
	info.fills_cache = in.header.opcode == FUSE_READ && !(in.read.read_flags & FUSE_READ_LOCKOWNER);
	info.drops_setid = (in.header.opcode == FUSE_WRITE && in.write.write_flags & WRITE_DROPS_SETID) ||
			   (in.header.opcode == FUSE_SETATTR && in.setattr.valid & SETATTR_DROPS_SETID) ||
			   (in.header.opcode == FUSE_OPEN && in.open.open_flags & OPEN_DROPS_SETID) ||
			   (in.header.opcode == FUSE_CREATE && in.create.open_flags & OPEN_DROPS_SETID);
	return info;
}

static struct fuse_entry_out pack_entry(const struct fuse_entry_param *entry)
{
	const struct stat *st = &entry->attr;
	struct timespec name_for = ns_to_timespec((int64_t)(entry->entry_timeout * NS_PER_S));
	struct timespec attr_for = ns_to_timespec((int64_t)(entry->attr_timeout * NS_PER_S));

	return (struct fuse_entry_out){
		.nodeid = entry->ino,
		.entry_valid = (uint64_t)name_for.tv_sec,
		.entry_valid_nsec = (uint32_t)name_for.tv_nsec,
		.attr_valid = (uint64_t)attr_for.tv_sec,
		.attr_valid_nsec = (uint32_t)attr_for.tv_nsec,
		.attr = {
			.ino = st->st_ino,
			.size = (uint64_t)st->st_size,
			.blocks = (uint64_t)st->st_blocks,
			.atime = (uint64_t)st->st_atim.tv_sec,
			.mtime = (uint64_t)st->st_mtim.tv_sec,
			.ctime = (uint64_t)st->st_ctim.tv_sec,
			.atimensec = (uint32_t)st->st_atim.tv_nsec,
			.mtimensec = (uint32_t)st->st_mtim.tv_nsec,
			.ctimensec = (uint32_t)st->st_ctim.tv_nsec,
			.mode = st->st_mode,
			.nlink = (uint32_t)st->st_nlink,
			.uid = st->st_uid,
			.gid = st->st_gid,
			.blksize = (uint32_t)st->st_blksize,
		},
	};
}

int device_reply_open(fuse_req_t req, uint64_t unique, const struct fuse_entry_param *entry, struct opened opened)
{
	static const uint32_t flags[] = {
		[OPEN_DAEMON] = FOPEN_DIRECT_IO | OPEN_PARALLEL_WRITES,
		[OPEN_CACHED] = 0,
		[OPEN_MAP_THROUGH] = FOPEN_DIRECT_IO | OPEN_PASSTHROUGH,
		[OPEN_THROUGH] = OPEN_PASSTHROUGH,
	};
	const struct open_out out = { opened.fh, flags[opened.mode], opened.backing_id };
	struct fuse_entry_out packed = { 0 };

	if (entry)
		packed = pack_entry(entry);
	fuse_reply_none(req);
	return send_message(unique, 0, &packed, entry ? sizeof(packed) : 0, &out, sizeof(out));
}

int device_reply_data(fuse_req_t req, uint64_t unique, const void *const data[2], const size_t len[2])
{
	bool large = len[0] + len[1] >= LARGE_REPLY_BYTES;
	int err;

	fuse_reply_none(req);
	if (large)
		blocking_begin(BLOCKING_COPY);
	err = send_message(unique, 0, data[0], len[0], data[1], len[1]);
	if (large)
		blocking_end();
	return err;
}

void device_reply_error(uint64_t unique, int err)
{
	send_message(unique, -err, NULL, 0, NULL, 0);
}

int device_clone(void)
{
	uint32_t original = (uint32_t)device_fd;
	int err, fd = open("/dev/fuse", O_RDWR | O_NONBLOCK | O_CLOEXEC);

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
