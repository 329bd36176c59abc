#include "fs/client/caller.h"

#include <ctype.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/base/proc.h"
#include "fs/client/growth.h"
#include "fs/client/locate.h"
#include "fs/net/rpc.h"

/* A full request has 32 pages or more. Each part of a writev() takes one, however short it is. */
#define LEAST_FULL_BYTES 32
#define LARGE_BYTES (31 * 4096UL)
#define MAX_CALL_BYTES (2048 * MIB)
/* For a caller that is slow to send its next request, or of which /proc tells nothing. */
#define PATIENCE_NS (2 * NS_PER_S)
#define LOOK_NS (NS_PER_MS / 5)
/* A request with O_DIRECT may be asynchronous, and then its thread does not wait. */
#define ASYNC_PATIENCE_NS NS_PER_MS
#define FLAGS_ARGUMENT 5
#ifndef RWF_NOAPPEND
#define RWF_NOAPPEND 0x20
#endif

static uint64_t last_id;

static bool look_at(pid_t thread, const char *name, char *text, size_t size)
{
	bool shown;

	blocking_begin(BLOCKING_BRIEF);
	shown = proc_read(thread, name, text, size);
	blocking_end();
	return shown;
}

/* Opening costs more than reading, and the same thread mostly calls again. The file never shows a later thread. */
static bool look_at_call(pid_t thread, char *text, size_t size)
{
	static struct kept_file {
		pid_t thread;
		int fd;
	} kept = { .fd = -1 };
	int fd = kept.fd;
	const bool is_same = kept.thread == thread;
	bool shown;

	kept.fd = -1;
	blocking_begin(BLOCKING_BRIEF);
	shown = is_same && proc_read_open(fd, text, size);
	if (!shown) {
		if (fd >= 0)
			close(fd);
		fd = proc_open(thread, "syscall");
		shown = proc_read_open(fd, text, size);
	}
	blocking_end();
	if (kept.fd >= 0)
		close(kept.fd);
	kept = (struct kept_file){ thread, fd };
	return shown;
}

/* A thread's arguments show only once it has gone to sleep. */
struct system_call caller_look(pid_t thread, int64_t patience_ns)
{
	const int64_t deadline_ns = awake_ns() + patience_ns;
	struct system_call call = { .number = -1 };
	char text[256], *at;

	while (look_at_call(thread, text, sizeof(text)) && text[0] == 'r' && awake_ns() < deadline_ns) {
		blocking_begin(BLOCKING_BRIEF);
		sched_yield();
		blocking_end();
	}
	if (!isdigit((unsigned char)text[0]))
		return call;
	call.number = strtol(text, &at, 10);
	for (size_t i = 0; i < ARRAY_SIZE(call.arguments); i++)
		call.arguments[i] = strtoul(at, &at, 16);
	/* A worker of io_uring has no stack pointer, and shows whatever call its maker was in (copy_thread). */
	if (!strtoul(at, NULL, 16))
		call.number = -1;
	return call;
}

struct system_call caller_find_call(pid_t thread, int flags)
{
	return caller_look(thread, flags & O_DIRECT ? ASYNC_PATIENCE_NS : PATIENCE_NS);
}

static bool has_flag(pid_t thread, int flags, unsigned long flag)
{
	const struct system_call call = caller_find_call(thread, flags);

	return call.number == SYS_pwritev2 && call.arguments[FLAGS_ARGUMENT] & flag;
}

bool caller_appends(struct handle *handle, pid_t thread, uint64_t offset, size_t len, int flags)
{
	struct open_file *file = handle->file;
	const bool may_follow = file->append.may_go_on && offset == file->append.next_offset;
	struct located_range piece;

	if (flags & O_APPEND)
		return offset == file->growth.least || may_follow || !has_flag(thread, flags, RWF_NOAPPEND);
	if (growth_is_inflated_end(handle, offset))
		return true;
	if (thread && thread == handle->appending_thread)
		return true;
	if (offset < file->growth.append_floor && !may_follow)
		return false;
	/* Only a writer hears whether the file is shared. The write will report any failure. */
	if (!file->is_writer && len)
		locate_for_writing(handle, offset, len, &piece);
	/* Another node may have appended and closed the file since the kernel took the offset. */
	if (!growth_is_shared(file) && offset >= file->growth.least && !may_follow && len < LARGE_BYTES)
		return false;
	return has_flag(thread, flags, RWF_APPEND);
}

static int64_t count_writes(pid_t thread)
{
	char text[512];
	const char *at = look_at(thread, "io", text, sizeof(text)) ? strstr(text, "syscw:") : NULL;

	return at ? strtoll(at + strlen("syscw:"), NULL, 10) : -1;
}

static bool may_go_on(const struct append_call *call)
{
	return call->may_go_on && (!call->give_way_ns || awake_ns() < call->give_way_ns);
}

int caller_begin_append(struct open_file *file, pid_t thread, uint64_t offset, size_t len, uint64_t *id)
{
	struct append_call *call = &file->append;
	const bool may_follow = call->may_go_on && call->thread == thread && call->next_offset == offset;
	int64_t nr_calls;

	call->busy = true;
	nr_calls = may_follow || len >= LEAST_FULL_BYTES ? count_writes(thread) : -1;
	*id = call->id;
	if (may_follow && nr_calls == call->nr_earlier_calls && (may_go_on(call) || nr_calls >= 0))
		return may_go_on(call) ? 0 : -EIO;
	*call = (struct append_call){ ++last_id, thread, nr_calls, .next_offset = offset, .busy = true };
	*id = len >= (nr_calls < 0 ? LARGE_BYTES : LEAST_FULL_BYTES) ? call->id : 0;
	return 0;
}

void caller_end_append(struct open_file *file, size_t len, ssize_t result)
{
	struct append_call *call = &file->append;

	call->busy = false;
	call->bytes += len;
	call->next_offset += len;
	call->may_go_on = result == (ssize_t)len && len >= LEAST_FULL_BYTES && call->bytes < MAX_CALL_BYTES;
	if (call->give_way_ns && len >= LARGE_BYTES)
		call->give_way_ns = awake_ns() + PATIENCE_NS;
}

static bool is_write(long number)
{
	return number == SYS_write || number == SYS_writev || number == SYS_pwrite64 || number == SYS_pwritev ||
	       number == SYS_pwritev2;
}

/* AIO, io_uring and splice are not counted as writes. But a thread that sleeps, not for us or its buffer, is in none.
 */
static bool has_ended(const struct append_call *call)
{
	const struct append_call before = *call;
	char text[512];

	if (count_writes(before.thread) == before.nr_earlier_calls) {
		if (!look_at(before.thread, "status", text, sizeof(text)) || !strstr(text, "\nState:\tS") ||
		    is_write(caller_look(before.thread, 0).number) || !kernel_hooks)
			return false;
		kernel_hooks->drain();
		fiber_sleep(LOOK_NS);
	}
	return !call->busy && call->id == before.id && call->bytes == before.bytes;
}

static void await_end(struct append_call *call, uint64_t id)
{
	if (call->id == id)
		call->give_way_ns = awake_ns() + PATIENCE_NS;
	while (call->id == id && (call->busy || may_go_on(call))) {
		if (!call->busy && has_ended(call))
			call->may_go_on = false;
		else
			fiber_sleep(LOOK_NS);
	}
}

/* Returns when the call has ended or, for call 0, the writes that began while the file was not shared. */
static int serve_append_end(struct rpc *call)
{
	const struct append_req *req = call->req;
	struct open_file *file = open_file_find(req->ino);

	if (!file)
		return 0;
	file->refs++;
	if (req->call)
		await_end(&file->append, req->call);
	while (!req->call && file->nr_unshared_writes && growth_is_shared(file))
		fiber_sleep(LOOK_NS);
	open_file_put(file);
	return 0;
}

void caller_serve(void)
{
	rpc_serve(OP_APPEND_END, serve_append_end);
}
