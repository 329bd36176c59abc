#include "fs/loop/shortage.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "fs/base/log.h"
#include "fs/loop/loop.h"

#define MAX_RESERVED 16
#define REFILL_NS NS_PER_S
#define RETRY_NS (20 * NS_PER_MS)

static struct {
	struct list reclaimers;
	int reserved[MAX_RESERVED];
	size_t nr_reserved;
	struct timer refill;
	bool told;
} descriptors;

void descriptors_add_reclaimer(struct reclaimer *reclaimer)
{
	if (!list_linked(&reclaimer->link))
		list_append(&descriptors.reclaimers, &reclaimer->link);
}

static void on_refill(struct timer *timer)
{
	(void)timer;
	descriptors_reserve();
}

void descriptors_reserve(void)
{
	struct rlimit files = { 0 };

	getrlimit(RLIMIT_NOFILE, &files);
	while (descriptors.nr_reserved < MIN(MAX_RESERVED, files.rlim_cur / 16)) {
		const int fd = eventfd(0, EFD_CLOEXEC);

		if (fd < 0) {
			timer_set(&descriptors.refill, monotonic_ns() + REFILL_NS, on_refill);
			return;
		}
		descriptors.reserved[descriptors.nr_reserved++] = fd;
	}
}

static bool close_one(bool costly)
{
	list_for_each(reclaimer, &descriptors.reclaimers, struct reclaimer, link)
		if (reclaimer->is_costly == costly && reclaimer->close_one())
			return true;
	return false;
}

bool descriptors_reclaim(int err)
{
	if (!descriptors_ran_out(err))
		return false;
	if (!descriptors.told)
		log_warning("out of descriptors, so this node is slower; raise 'ulimit -Hn'");
	descriptors.told = true;
	if (!close_one(false) && !close_one(true))
		return false;
	/* A connection is closed by a fiber. */
	fiber_yield();
	return true;
}

bool descriptors_make_room(int err)
{
	if (descriptors_reclaim(err))
		return true;
	if (!descriptors_ran_out(err) || !descriptors.nr_reserved)
		return false;
	close(descriptors.reserved[--descriptors.nr_reserved]);
	timer_set(&descriptors.refill, monotonic_ns() + REFILL_NS, on_refill);
	return true;
}

int accept_with_room(int listen_fd)
{
	for (;;) {
		int fd;

		/* With no descriptor free, accept() fails whether or not anyone is there. */
		fiber_wait_fd(listen_fd, POLLIN, NO_DEADLINE);
		do
			fd = accept4(listen_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
		while (fd < 0 && descriptors_make_room(-errno));
		if (fd >= 0)
			return fd;
		if (errno != EAGAIN)
			fiber_sleep(RETRY_NS);
	}
}
