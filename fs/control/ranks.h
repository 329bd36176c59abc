/*
 * The processes that one `stagectl run` started on this host, and signalling the ranks among them.
 *
 * Launchers cannot be asked to do that: srun answers SIGTERM by killing its tasks, and Open MPI follows it with SIGKILL
 * within a second. So the command gets a random mark in its environment, which launchers hand on. A process belongs to
 * the run if it is this user's and has the mark, or descends from one that belongs. No other is ever signalled. The
 * mark does not count in another batch job, which has it if the command has submitted that.
 */
#ifndef STAGEFS_CONTROL_RANKS_H
#define STAGEFS_CONTROL_RANKS_H

#include <sys/types.h>

#include "fs/base/util.h"

#define RANKS_MARK_LEN 32

struct ranks_order {
	const char *mark;
	pid_t command; /* the process that `run` started, if that is on this host and not yet reaped; else 0 */
	int signal;    /* 0 only counts */
	bool everyone; /* launchers and wrappers too */
};

struct ranks_count {
	int64_t running, signalled;
};

/* Puts the mark in this process's environment. */
void ranks_mark(const char *mark);
/* Blocks. */
struct ranks_count ranks_signal(const struct ranks_order *order);
/* Equal for those who see the same processes, of whom only one should signal them. The caller frees it. */
char *ranks_space(void);

/* Whether a process of this name only starts others. */
bool ranks_is_launcher(const char *name);
/* The entries of a file of /proc, as of openat(). They end with NULL, and words_free() frees them. */
char **ranks_read_entries(int dir_fd, const char *name, int separator);

#endif
