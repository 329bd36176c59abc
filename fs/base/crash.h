/* Crash points, by which tests kill the daemon between two steps of an operation. */
#ifndef STAGEFS_BASE_CRASH_H
#define STAGEFS_BASE_CRASH_H

/*
 * With STAGEFS_TEST_CRASH=NAME in its environment, the process kills itself here; with NAME:N, when it gets here for
 * the Nth time. Any thread may call.
 */
void crash_point(const char *name);

#endif
