/*
 * The FUSE session: mounting, reading requests into fibers, and unmounting.
 *
 * Several threads may read at once, and nothing tells which of them got the earlier request. That matters where no
 * caller waits for the earlier one: a RELEASE comes before what its process does next, an INTERRUPT after its request,
 * and the pieces of an asynchronous append are queued all at once. So a request starts only when the reads that
 * overlapped its own have ended. A RELEASE starts at once, and so does a large WRITE that is no append, whose copies
 * are worth making side by side.
 */
#include "fs/fuse/mount.h"

#include <fcntl.h>
#include <fuse_lowlevel.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/base/log.h"
#include "fs/base/memory.h"
#include "fs/fuse/arrival.h"
#include "fs/fuse/dispatch.h"
#include "fs/fuse/file_table.h"
#include "fs/fuse/inode_table.h"
#include "fs/fuse/interrupt.h"
#include "fs/fuse/isize.h"
#include "fs/fuse/notifier.h"
#include "fs/fuse/notify.h"
#include "fs/fuse/outbox.h"
#include "fs/fuse/passthrough.h"
#include "fs/loop/buffer.h"
#include "fs/net/quota.h"

/* A request up to this size is copied, so that a waiting one holds no large buffer. */
#define COPIED_BYTES (32 * KIB)
/* Requests are read to here, so that a WRITE's data starts on a page: the kernel copies it page by page. */
#define REQUEST_OFFSET (4096 - 80)
#define REQUEST_BYTES (BUFFER_POOLED_BYTES - REQUEST_OFFSET)
/* Under steady load the queue is never empty. No more than this can have been in it when a drain began. */
#define MAX_QUEUED 8192
/* A held request has taken neither its stack nor its buffer yet, so memory_is_short() cannot tell of too many. */
#define MAX_HELD 16
#define STOP_NS (2 * NS_PER_S)

struct reader {
	struct list link;
	uint64_t number;
};

struct mount_request {
	struct list release_link; /* of a RELEASE, until it has been carried out */
	uint64_t serial;
	struct list held_link;
	uint64_t last_reader; /* that had begun when it was read */
	const struct fuse_op *op;
	struct fuse_request fuse;
	struct ticket *ticket; /* if memory was short */
	char *buffer;	       /* if it is too large for a copy */
	char copy[];
};

static struct {
	struct fuse_session *session; /* NULL if the mount was made for us */
	int fd;
	bool mounted, was_ended;
	struct watch watch;
	void (*ended)(void);
	char *buffer;	       /* for the next request */
	struct ticket *ticket; /* the same */
	uint64_t nr_read, last_reader;
	struct list readers, held; /* oldest first */
	size_t nr_held;
	bool awaits_ticket, is_paused;
	struct waitq read_ended;
	struct list releases;
	struct waitq released;
	bool passthrough;
	const char *path_reason;
} mnt = { .path_reason = "nothing is mounted" };

static void await_abandoned(struct mount_request *request)
{
	/* An abandoned write may be looking for room, and so draining: it must not wait for its own release. */
	if (request->fuse.opcode == FUSE_RELEASE && interrupt_must_wait(&request->fuse, false)) {
		list_remove(&request->release_link);
		waitq_wake_all(&mnt.released);
		interrupt_wait(&request->fuse, false);
		request->serial = mnt.nr_read;
		list_append(&mnt.releases, &request->release_link);
	}
	interrupt_wait(&request->fuse, true);
}

static void serve(void *arg)
{
	struct mount_request *request = arg;
	int64_t began_ns = request->op->kind == CALL_UNCOUNTED ? 0 : monotonic_ns();

	await_abandoned(request);
	if (!request->fuse.abandoned)
		dispatch_run(request->op, &request->fuse);
	interrupt_remove(&request->fuse);
	if (request->op->kind != CALL_UNCOUNTED) {
		counters_call(request->op->kind, began_ns);
		/* One call on a name is several requests in a row. For data, looking costs more than it saves. */
		loop_expect_event();
	}
	if (request->fuse.opcode == FUSE_RELEASE) {
		list_remove(&request->release_link);
		waitq_wake_all(&mnt.released);
	}
	if (request->buffer)
		buffer_put(request->buffer, BUFFER_POOLED_BYTES);
	if (request->ticket)
		ticket_return(request->ticket);
	free(request->ticket);
	free(request);
}

static void keep_buffer(char *buffer)
{
	if (mnt.buffer)
		buffer_put(mnt.buffer, BUFFER_POOLED_BYTES);
	mnt.buffer = buffer;
}

/* Where the request goes in mnt.held. The kernel numbers the pieces of an append in order. */
static struct list *place_among_held(const struct fuse_request *request)
{
	if (request_is_append(request))
		list_for_each(other, &mnt.held, struct mount_request, held_link)
			if (request_is_append(&other->fuse) && other->fuse.handles[0] == request->handles[0] &&
			    other->fuse.unique > request->unique)
				return &other->held_link;
	return &mnt.held;
}

/* Takes over the buffer. */
static void start_request(char *buffer, size_t len)
{
	struct mount_request *request = xmalloc(sizeof(*request) + (len <= COPIED_BYTES ? len : 0));
	char *bytes = buffer + REQUEST_OFFSET;

	loop_count_copied(len);
	*request = (struct mount_request){ .serial = ++mnt.nr_read, .last_reader = mnt.last_reader };
	if (len <= COPIED_BYTES) {
		bytes = memcpy(request->copy, bytes, len);
		keep_buffer(buffer);
	} else {
		request->buffer = buffer;
	}
	request->op = dispatch_parse(bytes, len, &request->fuse);
	if (request->fuse.opcode == FUSE_RELEASE)
		list_append(&mnt.releases, &request->release_link);
	request->ticket = mnt.ticket;
	mnt.ticket = NULL;
	interrupt_add(&request->fuse);
	if (request->fuse.opcode == FUSE_RELEASE || (request->buffer && !request_is_append(&request->fuse))) {
		fiber_spawn(serve, request);
	} else {
		list_append(place_among_held(&request->fuse), &request->held_link);
		mnt.nr_held++;
	}
}

/* During a pause, requests stay with the kernel. */
static void pause_or_resume(void)
{
	const bool is_paused = mnt.awaits_ticket || mnt.nr_held >= MAX_HELD;

	if (is_paused != mnt.is_paused)
		watch_change(&mnt.watch, is_paused ? 0 : EPOLLIN);
	mnt.is_paused = is_paused;
}

static bool readers_have_ended(uint64_t last)
{
	const struct reader *oldest = list_first(&mnt.readers, struct reader, link);

	return !oldest || oldest->number > last;
}

static void start_held(void)
{
	list_for_each(request, &mnt.held, struct mount_request, held_link) {
		if (!readers_have_ended(request->last_reader))
			break;
		list_remove(&request->held_link);
		mnt.nr_held--;
		fiber_spawn(serve, request);
	}
	pause_or_resume();
	waitq_wake_all(&mnt.read_ended);
}

static void await_readers(void)
{
	const uint64_t last = mnt.last_reader;

	while (!readers_have_ended(last))
		waitq_wait(&mnt.read_ended, NO_DEADLINE);
}

static void await_ticket(void *arg)
{
	struct ticket *ticket = xcalloc(1, sizeof(*ticket));

	(void)arg;
	ticket_take(ticket, &short_memory_quota);
	mnt.ticket = ticket;
	mnt.awaits_ticket = false;
	pause_or_resume();
}

static void on_request(struct watch *watch, uint32_t events)
{
	struct reader reader = { 0 };
	char *buffer;
	ssize_t len;
	bool has_ended;

	if (events == EPOLLIN && !mnt.ticket && memory_is_short()) {
		mnt.awaits_ticket = true;
		pause_or_resume();
		fiber_spawn(await_ticket, NULL);
		return;
	}
	buffer = mnt.buffer ? mnt.buffer : buffer_get(BUFFER_POOLED_BYTES);
	mnt.buffer = NULL;
	reader.number = ++mnt.last_reader;
	list_append(&mnt.readers, &reader.link);
	loop_hold_begin();
	len = read(watch->fd, buffer + REQUEST_OFFSET, REQUEST_BYTES);
	loop_hold_end();
	has_ended = len == 0 || (len < 0 && (errno == ENODEV || errno == ECONNABORTED));
	list_remove(&reader.link);
	if (len > 0)
		start_request(buffer, (size_t)len);
	else
		keep_buffer(buffer);
	start_held();
	if (has_ended && !mnt.was_ended) {
		log_warning("the mount was ended from outside");
		mnt.was_ended = true;
		watch_stop(watch);
		kernel_hooks = NULL;
		mnt.ended();
	}
}

static bool has_queued_requests(void)
{
	struct pollfd device = { .fd = mnt.watch.fd, .events = POLLIN };

	/* A reply may release the next request, as that to a write-back does. */
	outbox_flush();
	return kernel_hooks && poll(&device, 1, 0) > 0 && device.revents == POLLIN;
}

static void drain(void)
{
	uint64_t last = mnt.nr_read + MAX_QUEUED;
	const struct mount_request *oldest;

	while (mnt.nr_read < last && has_queued_requests())
		fiber_yield();
	await_readers();
	last = mnt.nr_read;
	/* Now none of those is held any longer. */
	await_readers();
	while ((oldest = list_first(&mnt.releases, struct mount_request, release_link)) && oldest->serial <= last)
		waitq_wait(&mnt.released, NO_DEADLINE);
	outbox_flush();
	file_table_check_mapped();
}

static const struct kernel_hooks hooks = {
	notify_drop_name,    arrival_drop_attr,	       notify_drop_pages, drain,
	passthrough_revoke,  passthrough_find_mapping, isize_raise,	  isize_refresh,
	inode_table_outdate, arrival_catch_up,
};

static struct fuse_session *new_session(const char *source)
{
	static const struct fuse_lowlevel_ops ops;
	struct fuse_args args = FUSE_ARGS_INIT(0, NULL);
	char *name = xasprintf("fsname=%s", source), *options = NULL;
	struct fuse_session *session = NULL;

	if (!fuse_opt_add_opt(&options, "default_permissions,noatime,subtype=stagefs") &&
	    !fuse_opt_add_opt_escaped(&options, name) &&
	    !(job.allow_other && fuse_opt_add_opt(&options, "allow_other")) && !fuse_opt_add_arg(&args, "stagefsd") &&
	    !fuse_opt_add_arg(&args, "-o") && !fuse_opt_add_arg(&args, options))
		session = fuse_session_new(&args, &ops, sizeof(ops), NULL);
	fuse_opt_free_args(&args);
	free(options);
	free(name);
	return session;
}

/* libfuse and fusermount3 tell why they failed only on standard error. */
static int mount_and_listen(const char *path, char *said, size_t size)
{
	int saved = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0), memo = memfd_create("stderr", MFD_CLOEXEC), failed;
	bool listening = saved >= 0 && memo >= 0 && dup2(memo, STDERR_FILENO) >= 0;
	ssize_t len = 0;

	failed = fuse_session_mount(mnt.session, path);
	if (listening) {
		dup2(saved, STDERR_FILENO);
		len = pread(memo, said, size - 1, 0);
	}
	while (len > 0 && said[len - 1] == '\n')
		len--;
	said[MAX(len, 0)] = '\0';
	for (char *end; (end = strchr(said, '\n'));)
		*end = ';';
	if (memo >= 0)
		close(memo);
	if (saved >= 0)
		close(saved);
	return failed;
}

static int agree_with_kernel(struct features *features)
{
	int err = fcntl(mnt.fd, F_SETFL, O_NONBLOCK) ? -errno : 0;

	if (!err)
		err = fiber_wait_fd(mnt.fd, POLLIN, awake_ns() + job.timeout_ns);
	return err ? err : device_start(mnt.fd, !job.no_passthrough, features);
}

int mount_make(const char *path, const char *source, struct reason *why)
{
	char said[512];

	mnt.session = new_session(source);
	if (!mnt.session)
		return reason_set(why, -EINVAL, "cannot mount %s: libfuse refused our options", path);
	if (!mount_and_listen(path, said, sizeof(said)))
		return fuse_session_fd(mnt.session);
	fuse_session_destroy(mnt.session);
	mnt.session = NULL;
	return reason_set(why, -EIO, "cannot mount %s: %s", path, *said ? said : "fusermount3 failed");
}

int mount_start(int fd, void (*ended)(void), struct reason *why)
{
	struct features features = { 0 };
	int err;

	mnt.ended = ended;
	mnt.fd = fd;
	mnt.mounted = true;
	err = agree_with_kernel(&features);
	if (!err) {
		arrival_start(features);
		mnt.path_reason = file_table_start(features, &mnt.passthrough);
		err = watch_add(&mnt.watch, fd, EPOLLIN, on_request);
	}
	if (err) {
		mount_stop();
		return reason_set(why, err, "cannot start FUSE on %s: %s", job.mount_path, strerror(-err));
	}
	mnt.watch.is_reentrant = true;
	device_defer_replies(true);
	kernel_hooks = &hooks;
	return 0;
}

void mount_stop(void)
{
	if (!mnt.mounted)
		return;
	mnt.mounted = false;
	kernel_hooks = NULL;
	/* A thread that is inside the kernel keeps the session alive, and may need requests served to get out. */
	notify_wait_idle(awake_ns() + MIN(job.timeout_ns, STOP_NS));
	notifier_stop();
	watch_remove(&mnt.watch);

	device_stop();
	if (mnt.session)
		fuse_session_unmount(mnt.session);
	else
		close(mnt.fd);
}

uint64_t mount_open_files(void)
{
	if (!kernel_hooks)
		return 0;
	drain();
	return file_table_count();
}

bool mount_passthrough(const char **why)
{
	*why = mnt.path_reason;
	return mnt.passthrough;
}
