/*
 * The kernel sends one INTERRUPT at the first signal, handled or not, and none at a later kill, or for the flushes of
 * a process that is exiting. So the callers of those requests are looked at in /proc for as long as they wait.
 */
#include "fs/fuse/interrupt.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/client/kernel.h"
#include "fs/fuse/alias.h"
#include "fs/fuse/arrival.h"
#include "fs/fuse/device.h"
#include "fs/fuse/notify.h"
#include "fs/loop/loop.h"

#define LOOK_NS (100 * NS_PER_MS)
/* A process that just exits, or that /proc does not show, has its call waited for this many looks. */
#define PATIENT_LOOKS 10
#define SIGNAL_BIT(number) (1ULL << ((number)-1))

enum fate {
	FATE_LIVES,
	FATE_UNKNOWN,
	FATE_EXITS,
	FATE_KILLED,
};

static struct list running, abandoned;
static struct waitq ended;
static struct timer next_look;
static pid_t last_abandoned;

static uint64_t signal_set(const char *status, const char *label)
{
	const char *at = strstr(status, label);

	return at ? strtoull(at + strlen(label), NULL, 16) : 0;
}

/* Only `status` will do: `stat` takes a lock that a process holds while exec() closes its files. */
static enum fate fate_of(pid_t pid)
{
	static const uint64_t harmless = SIGNAL_BIT(SIGCHLD) | SIGNAL_BIT(SIGCONT) | SIGNAL_BIT(SIGURG) |
					 SIGNAL_BIT(SIGWINCH) | SIGNAL_BIT(SIGSTOP) | SIGNAL_BIT(SIGTSTP) |
					 SIGNAL_BIT(SIGTTIN) | SIGNAL_BIT(SIGTTOU);
	static char status[16 * KIB];
	uint64_t pending, spared;
	ssize_t len;
	int fd;

	snprintf(status, sizeof(status), "/proc/%d/status", (int)pid);
	fd = open(status, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return errno == EMFILE || errno == ENFILE ? FATE_LIVES : FATE_UNKNOWN;
	len = read(fd, status, sizeof(status) - 1);
	close(fd);
	status[MAX(len, 0)] = '\0';
	if (!strstr(status, "\nSigCgt:"))
		return FATE_UNKNOWN;
	pending = signal_set(status, "\nSigPnd:") | signal_set(status, "\nShdPnd:");
	spared = signal_set(status, "\nSigBlk:") | signal_set(status, "\nSigIgn:") | signal_set(status, "\nSigCgt:");
	if (pending & ~spared & ~harmless)
		return FATE_KILLED;
	return strstr(status, "\nVmSize:") ? FATE_LIVES : FATE_EXITS;
}

static bool is_given_up(struct fuse_request *request)
{
	pid_t pid = request->pid;
	bool known = pid && pid == last_abandoned;
	enum fate fate = request->looks++ || known ? fate_of(pid) : FATE_LIVES;

	if (fate == FATE_KILLED || (fate == FATE_EXITS && known))
		return true;
	return request->looks > PATIENT_LOOKS && (fate == FATE_EXITS || (fate == FATE_UNKNOWN && request->interrupted));
}

static void look(struct timer *timer)
{
	list_for_each(request, &running, struct fuse_request, link) {
		if (!request->interrupted && request->opcode != FUSE_FLUSH)
			continue;
		if (!is_given_up(request)) {
			timer_set(timer, monotonic_ns() + LOOK_NS, look);
			continue;
		}
		request->abandoned = true;
		last_abandoned = request->pid;
		list_remove(&request->link);
		list_append(&abandoned, &request->link);
		/* Its handler must see its own reply fail. */
		device_defer_replies(false);
		device_reply_error(request->unique, EINTR);
	}
}

/* The kernel sends it only for a request that has been read, so one that is not found has been answered. */
void interrupt_note(uint64_t unique)
{
	if (!timer_is_set(&next_look))
		timer_set(&next_look, monotonic_ns() + LOOK_NS, look);
	list_for_each(request, &running, struct fuse_request, link) {
		if (request->unique != unique)
			continue;
		request->interrupted = true;
		if (request->on_interrupt)
			request->on_interrupt(request->interrupt_arg);
	}
}

void interrupt_add(struct fuse_request *request)
{
	const bool is_flush = request->opcode == FUSE_FLUSH;

	list_append(&running, &request->link);
	/* A killed process may have thousands of files to close. */
	if (is_flush && request->pid && request->pid == last_abandoned)
		timer_set(&next_look, monotonic_ns() + NS_PER_MS, look);
	else if (is_flush && !timer_is_set(&next_look))
		timer_set(&next_look, monotonic_ns() + LOOK_NS, look);
}

void interrupt_remove(struct fuse_request *request)
{
	list_remove(&request->link);
	if (!request->abandoned)
		return;
	device_defer_replies(list_empty(&abandoned));
	waitq_wake_all(&ended);
	/* The kernel was spared the recall of its own change, and then told that it failed. */
	if (request->changed_id && kernel_hooks) {
		arrival_drop_attr(ino_of(request->changed_id));
		notify_drop_pages(request->changed_id, 0, 0);
	}
}

static bool comes_after(const struct fuse_request *request, const struct fuse_request *earlier)
{
	if (request->opcode == FUSE_RELEASE)
		return earlier->handles[0] == request->handles[0] || earlier->handles[1] == request->handles[0];
	return request->changed_id && request->changed_id == earlier->changed_id;
}

bool interrupt_must_wait(const struct fuse_request *request, bool for_flushes)
{
	if (!request->abandoned)
		list_for_each(other, &abandoned, struct fuse_request, link)
			if ((for_flushes || other->opcode != FUSE_FLUSH) && comes_after(request, other))
				return true;
	return false;
}

void interrupt_wait(const struct fuse_request *request, bool for_flushes)
{
	while (interrupt_must_wait(request, for_flushes))
		waitq_wait(&ended, NO_DEADLINE);
}
