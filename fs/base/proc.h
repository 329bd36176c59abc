/* What /proc shows of another process's thread. */
#ifndef STAGEFS_BASE_PROC_H
#define STAGEFS_BASE_PROC_H

#include <stdbool.h>
#include <sys/types.h>

/* Reads the thread's file `name` into `text`, as a string. Some of them block while the process is in exec(). */
bool proc_read(pid_t thread, const char *name, char *text, size_t size);
/* The same in two steps, of which the second may be repeated. The first returns a descriptor, or -1. */
int proc_open(pid_t thread, const char *name);
bool proc_read_open(int fd, char *text, size_t size);

#endif
