/* Threads that take no signal, and that nobody waits for. */
#ifndef STAGEFS_BASE_THREAD_H
#define STAGEFS_BASE_THREAD_H

/*
 * Its stack is 1 MiB, whatever `ulimit -s` says. Returns 0 or -errno. The user's own programs count against `ulimit -u`
 * too, so beyond its first four a process takes no more than a sixteenth of that.
 */
int thread_start(void *(*fn)(void *arg), void *arg);

#endif
