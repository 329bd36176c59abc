#include "fs/fuse/outbox.h"

#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "fs/loop/loop.h"

/* A write that takes longer than this many yields has lost its core. */
#define EAGER_LOOKS 50
#define PAUSE_US 50

/* Each thread has one, which holds one message. */
struct outbox {
	struct outbox *next;
	atomic_uint turn; /* odd while it is full */
	int fd;
	char *bytes;
	size_t len, cap, first_len;
	struct deadline deadline;
};

static struct outbox *_Atomic outboxes;

/* Not inlined, since fibers change threads. */
static __attribute__((noinline)) struct outbox **own_outbox(void)
{
	static _Thread_local struct outbox *own;

	__asm__ volatile("" ::: "memory");
	return &own;
}

static void write_out(void *arg)
{
	struct outbox *outbox = arg;

	if (!outbox || outbox->turn % 2 == 0)
		return;
	if (outbox->deadline.amend && monotonic_ns() > outbox->deadline.due_ns)
		outbox->deadline.amend(outbox->bytes + outbox->first_len, outbox->len - outbox->first_len);
	while (write(outbox->fd, outbox->bytes, outbox->len) < 0 && errno == EINTR)
		continue;
	outbox->turn++;
}

void outbox_put(int fd, const struct iovec *pieces, size_t count, struct deadline deadline)
{
	struct outbox *outbox = *own_outbox();

	if (!outbox) {
		*own_outbox() = outbox = xcalloc(1, sizeof(*outbox));
		outbox->next = outboxes;
		outboxes = outbox;
	}
	write_out(outbox);
	outbox->fd = fd;
	outbox->deadline = deadline;
	outbox->first_len = pieces->iov_len;
	outbox->len = 0;
	for (const struct iovec *piece = pieces; piece < pieces + count; piece++) {
		if (outbox->len + piece->iov_len > outbox->cap) {
			outbox->cap = outbox->len + piece->iov_len;
			outbox->bytes = xrealloc(outbox->bytes, outbox->cap);
		}
		if (piece->iov_len)
			memcpy(outbox->bytes + outbox->len, piece->iov_base, piece->iov_len);
		outbox->len += piece->iov_len;
	}
	outbox->turn++;
	loop_defer(write_out, outbox);
}

/* Another thread whose outbox is full needs no lock to empty it, or holds that lock and is about to give it up. */
void outbox_flush(void)
{
	write_out(*own_outbox());
	for (const struct outbox *outbox = outboxes; outbox; outbox = outbox->next) {
		const unsigned int turn = outbox->turn;

		for (int looks = 0; turn % 2 && outbox->turn == turn; looks++)
			if (looks < EAGER_LOOKS)
				sched_yield();
			else
				usleep(PAUSE_US);
	}
}
