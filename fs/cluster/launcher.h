/* Starting stagefsd on a host, through the site's own command. */
#ifndef STAGEFS_CLUSTER_LAUNCHER_H
#define STAGEFS_CLUSTER_LAUNCHER_H

#include <sys/types.h>

#include "fs/base/util.h"

/* ssh has no terminal here to ask for a password on; without BatchMode it would try empty ones. */
#define DEFAULT_LAUNCHER "ssh -o BatchMode=yes {host}"
/*
 * How the default launcher begins in a Slurm job. The step reserves nothing, and one daemon's death does not end the
 * others. It is run without the options that the job has left in the environment for its application.
 */
#define STEP_LAUNCHER                                                                                            \
	"srun --job-name=stagefsd --ntasks-per-node=1 --overlap --mem=0 --cpu-bind=none --mpi=none --gres=none " \
	"--kill-on-bad-exit=0 --wait=0 --no-kill --export=ALL --chdir=/"

/* Splits at blanks, with a shell's quotes and backslashes but none of its expansions. NULL if a quote is left open. */
char **words_split(const char *text);
void words_free(char **words);

struct launch {
	const char *launcher; /* as typed; NULL starts the program on this host */
	const char *host;
	const char *program;   /* an absolute path */
	const char *argument;  /* nothing secret, and nothing that a shell would act on */
	const char *directory; /* where the launcher starts, if that still exists; may be NULL */
	bool same_session;     /* it stays in the caller's process group */
};

/* Whether it lacks {host}, and so is run once to start all nodes. False for NULL. */
bool launcher_is_whole(const char *launcher);
/* Whether a launcher's word names a program that hands its words to a shell on the other host. */
bool is_remote_shell(const char *word);
/* Whether it names a program that is known to send a process's input and output over the network as they are. */
bool launcher_is_in_clear(const char *launcher);

/* A launcher, which as a rule leads a session. The descriptors are our ends of its standard three, and never block. */
struct child {
	pid_t pid;
	int input_fd, output_fd, error_fd;
};

/* A launcher that cannot be run says so on its standard error, and exits 127. It inherits no other descriptor. */
int launcher_start(const struct launch *launch, struct child *child);

/* The same up to the launcher itself. It returns in the child too, where child->pid is 0. */
int child_fork(const struct launch *launch, struct child *child);
/* The rest of it, in the child. */
_Noreturn void launcher_exec(const struct launch *launch);
/*
 * Puts pipes in place of this process's standard input and output. Another process, which keeps the old ones, runs
 * `carry`: it reads our output from `from_fd`, and writes our input to `to_fd`.
 */
int child_interpose(void (*carry)(void *arg, int from_fd, int to_fd), void *arg);
/* To its whole process group, if it leads one. */
void child_signal(const struct child *child, int number);

/* The end of what a launcher has printed. */
struct output_tail {
	char text[400];
};

void output_tail_add_line(struct output_tail *said, const char *line);
/* Reads once, and closes *fd at its end. Returns whether there was anything. */
bool output_tail_read(struct output_tail *said, int *fd);
/* ', saying "..."' on one line, or nothing. The caller frees it. */
char *output_tail_quote(const struct output_tail *said);

/*
 * Runs one of a scheduler's commands, without the variables that match `unset` unless that is NULL. Returns its output,
 * which the caller frees; or NULL, with the cause, if it fails or takes too long.
 */
char *command_output(const char *const *words, const char *unset, struct reason *why);

/* Closes *fd unless it is -1, and sets it to -1. */
void close_once(int *fd);
/* Closes every descriptor above standard error. */
void close_inherited(void);
/* The same for the descriptors above `last`. */
void close_above(int last);

#endif
