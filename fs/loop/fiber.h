/* What the files behind loop.h share. */
#ifndef STAGEFS_LOOP_FIBER_H
#define STAGEFS_LOOP_FIBER_H

#include <sys/epoll.h>

#include "fs/loop/loop.h"

struct fiber;

struct fiber *fiber_self(void);
/* Sleeps until fiber_wake(), which is called once. */
void fiber_park(void);
void fiber_wake(struct fiber *fiber);

enum poll_mode {
	POLL_AGAIN, /* as the next, but may spare the system call by giving the batch's last event again */
	POLL_LOOK,  /* returns at once */
	POLL_SPIN,  /* looks for some microseconds */
	POLL_SLEEP, /* until an event or a timer is due: for one thread at a time */
};

struct event_batch {
	struct epoll_event ready[32];
	int count, nr_repeats;
};

int events_open(void);
/* Gives up the node lock meanwhile. */
void events_collect(enum poll_mode mode, struct event_batch *batch);
/* Calls the batch's watches, and the timers that are due. */
void events_dispatch(const struct event_batch *batch);
/* Whether a descriptor is ready now. Needs no node lock. */
bool events_pending(void);
/* Ends the sleep of events_collect(), if a thread sleeps there. */
void events_interrupt(void);

#endif
