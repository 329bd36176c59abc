/* What /proc shows of other processes and their threads. */
#ifndef STAGEFS_BASE_PROC_H
#define STAGEFS_BASE_PROC_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Reads the thread's file `name` into `text`, as a string. Some of them block while the process is in exec(). */
bool proc_read(pid_t thread, const char *name, char *text, size_t size);
/* The same in two steps, of which the second may be repeated. The first returns a descriptor, or -1. */
int proc_open(pid_t thread, const char *name);
bool proc_read_open(int fd, char *text, size_t size);

#define PROC_GONE '\0'
#define PROC_UNKNOWN '?'

/* The thread's letter in ps, or one of those. Unlike a read of `stat`, this and the next wait for no lock. */
char proc_state(pid_t thread);
/* How long it has run, as of the last tick or switch; or -1. */
int64_t proc_ran_ns(pid_t thread);

/* The IDs of all processes but the caller's, and of one's threads: up to a 0, in an array to be freed. */
pid_t *proc_processes(void);
pid_t *proc_threads(pid_t process);
/* Whether its files in /proc are the caller's. */
bool proc_is_own(pid_t process);
/* A descriptor that no later process with the same ID can take over, or -1. */
int proc_open_directory(pid_t process);

#endif
