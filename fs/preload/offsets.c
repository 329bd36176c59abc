#include "fs/preload/offsets.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>

#include "fs/preload/descriptors.h"
#include "fs/preload/sizes.h"
#include "fs/preload/system.h"

#define NR_TICKETS 4096
#define PRIVATE 0x80000000U

/* Copies of a descriptor have one serial number. With it goes PRIVATE, until the offset is shared. */
static _Atomic uint32_t serials[NR_FDS], last_serial;
static _Atomic unsigned serials_end;
static _Atomic bool in_use[NR_TICKETS];
static _Thread_local bool is_in_call __attribute__((tls_model("initial-exec")));

static uint32_t serial_of(int fd)
{
	return (unsigned)fd < NR_FDS ? serials[fd] : 0;
}

static void set_serial(int fd, uint32_t serial)
{
	if ((unsigned)fd >= NR_FDS)
		return;
	system_raise(&serials_end, (unsigned)fd + 1);
	serials[fd] = serial;
}

/* A child of vfork() has other descriptors under our numbers. */
void offsets_opened(int fd)
{
	if (fd >= 0 && descriptors_are_ours())
		set_serial(fd, ++last_serial | PRIVATE);
}

void offsets_copied(int from, int fd)
{
	if (descriptors_are_ours())
		set_serial(fd, serial_of(from));
	else
		offsets_share(from);
}

void offsets_closed(int fd)
{
	if (serial_of(fd) && descriptors_are_ours())
		serials[fd] = 0;
}

bool offsets_is_private(int fd)
{
	return serial_of(fd) & PRIVATE;
}

void offsets_share(int fd)
{
	const uint32_t serial = serial_of(fd);

	if (!(serial & PRIVATE))
		return;
	for (unsigned other = 0; other < serials_end; other++)
		if (serials[other] == serial)
			serials[other] &= ~PRIVATE;
	sizes_deflate(fd);
}

void offsets_share_all(void)
{
	for (unsigned fd = 0; fd < serials_end; fd++)
		if (serials[fd] & PRIVATE && atomic_fetch_and(&serials[fd], ~PRIVATE))
			sizes_deflate((int)fd);
}

void offsets_share_inherited(void)
{
	for (unsigned fd = 0; fd < serials_end; fd++)
		if (serials[fd] & PRIVATE && SYS(fcntl, fd, F_GETFD) == 0)
			offsets_share((int)fd);
}

static void wait_for_call(unsigned ticket)
{
	for (int naps = 0; in_use[ticket]; naps++) {
		if (naps == MAX_NAPS)
			in_use[ticket] = false;
		system_nap();
	}
}

bool offsets_begin_call(int fd, unsigned *ticket)
{
	const uint32_t serial = serial_of(fd);

	/* A signal handler cannot wait for the call that it has interrupted. */
	if (!serial || is_in_call)
		return false;
	*ticket = serial % NR_TICKETS;
	is_in_call = true;
	if (serial & PRIVATE && !atomic_exchange(&in_use[*ticket], true)) {
		if (offsets_is_private(fd))
			return true;
		in_use[*ticket] = false;
	}
	offsets_share(fd);
	wait_for_call(*ticket);
	is_in_call = false;
	return false;
}

void offsets_end_call(unsigned ticket)
{
	in_use[ticket] = false;
	is_in_call = false;
}

static void after_fork(void)
{
	for (unsigned fd = 0; fd < serials_end; fd++) {
		if (serials[fd])
			in_use[serials[fd] % NR_TICKETS] = false;
	}
}

void offsets_start(void)
{
	pthread_atfork(offsets_share_all, NULL, after_fork);
}
