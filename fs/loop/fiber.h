/* What the files behind loop.h share. */
#ifndef STAGEFS_LOOP_FIBER_H
#define STAGEFS_LOOP_FIBER_H

#include "fs/loop/loop.h"

struct fiber;

struct fiber *fiber_self(void);
/* Sleeps until fiber_wake(), which is called once. */
void fiber_park(void);
void fiber_wake(struct fiber *fiber);

int events_open(void);
/* Calls the watches and timers that are due; with `may_sleep`, waits for one. One thread at a time calls this. */
void events_poll(bool may_sleep);
/* Whether a descriptor is ready now. */
bool events_pending(void);
/* Ends the sleep of events_poll(), if it sleeps. */
void events_interrupt(void);

#endif
