/*
 * Time by which to judge another's silence. A scheduler may suspend a whole job for hours, and a process must not hold
 * its own pause against those whom it waits for.
 *
 * So a deadline is on one of two clocks. Leases end by monotonic_ns(), which is real time. Patience ends by awake_ns(),
 * which leaves out the time in which this process was stopped or frozen. The clocks' values lie decades apart, so
 * whatever takes a deadline takes either kind; but values of different clocks cannot be compared.
 *
 * No call tells of a cgroup's freezer. A pause shows only as a gap between two readings, so awake_ns() keeps time only
 * while the process waits for a deadline on it, and wakes to read it.
 */
#ifndef STAGEFS_BASE_CLOCK_H
#define STAGEFS_BASE_CLOCK_H

#include "fs/base/util.h"

int64_t awake_ns(void);
/* Has a thread read it from now on, so that it also counts the time spent in calls that block. */
void awake_keep_time(void);

/* 0 once the deadline has passed. */
int64_t time_left_ns(int64_t deadline_ns);
/* How long one may sleep before asking again. 0 once the deadline has passed. */
int64_t sleep_time_ns(int64_t deadline_ns);
/* The same as a reading of monotonic_ns(). */
int64_t wake_time_ns(int64_t deadline_ns);

#endif
