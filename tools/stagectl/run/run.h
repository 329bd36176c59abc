/* What the files behind `stagectl run` share. */
#ifndef STAGEFS_STAGECTL_RUN_RUN_H
#define STAGEFS_STAGECTL_RUN_RUN_H

#include <sys/types.h>

#include "tools/stagectl/transfer/options.h"

#define EXIT_RUN_FAILED 125
#define EXIT_SIGNAL_BASE 128
#define NEVER INT64_MAX
#define NOT_GIVEN (-1)
/* How long a silent node is waited for when we may be killed at any moment. */
#define HURRIED_NS (3 * NS_PER_S)

/* options.c: the command line. */

/* Zeroed, it is empty. Otherwise it ends with NULL. It owns its words. */
struct word_list {
	char **words;
	size_t count;
};

/* One --in or --out, with the options after it. */
struct run_pair {
	enum direction direction;
	struct word_list paths;	   /* the sources, then the target; none with a manifest */
	struct word_list options;  /* to pass on to `in` or `out` */
	struct transfer_args args; /* the same, parsed */
	char *manifest;
	int64_t every_ns; /* or NEVER */
};

struct run_plan {
	struct word_list up_options;
	char *mount; /* node 0's, from the root */
	char *place; /* the backing directory, with links followed, if the command runs in place; else NULL */
	bool resume, discard, backed;
	struct run_pair *pairs;
	size_t nr_pairs;
	char *directory, *report;		     /* or NULL */
	int64_t reserve_ns, time_limit_ns, grace_ns; /* or NOT_GIVEN */
	int signal;
	unsigned int nr_restarts; /* at most */
	bool rebuilds;		  /* the job may have second copies */
	char **command;
};

void word_add(struct word_list *list, const char *word);
void word_add_all(struct word_list *list, const struct word_list *more);
/* --NAME=VALUE; `value` may be NULL. */
void word_add_option(struct word_list *list, const char *name, const char *value);
void word_list_clear(struct word_list *list);

/* run.c: carries it out, and returns the exit status. */
int run_job(const struct run_plan *plan);
/* Makes those that are missing. Whoever uses the path next tells of a failure. */
void make_directories(const char *path, bool last_too);

/* unsaved.c: the directory in which stagefs-unsaved-XXXXXXXX is to be made. The caller frees it. */
char *unsaved_parent(const struct run_plan *plan);
/* down.c: names the files in a daemon's account of what is unsaved, if there are any. */
void down_tell_unsaved(const json_t *unsaved, const char *mount, const char *before);

/*
 * glob.c: adds what `source` matches, if it is a pattern and not a file's name. Returns false, having said why, if
 * there may be more.
 */
bool pattern_match(const char *source, struct word_list *found);
/* Adds the options and source with which `out` takes all that the pattern may match, and perhaps more. */
void pattern_as_filter(const char *source, struct word_list *words);

/* in_place.c: where the command finds the mount. Those that return an exit status have said why. */

struct job_options;
/* Tells `up` that it serves `run`. With --backing alone, sets plan->place and makes up a mount point. */
int in_place_choose(struct run_plan *plan, struct job_options *options);
/* In place, has the pairs name the mount where they name the backing directory for its sake. */
void in_place_translate(struct run_plan *plan);
/* The first learns where the mount is. The second, in the command's process, brings it there. */
int command_find_mount(const struct run_plan *plan);
int command_enter(const struct run_plan *plan);
/* Afterwards: whether a daemon had to end one of its processes, which had stayed outside. Says so. */
bool command_has_strayed(const struct run_plan *plan);

/* every.c: early passes of the --out pairs, in a child, from the first call until the second. Neither waits. */
void every_start(const struct run_plan *plan);
void every_stop(void);
/* The end may be near: begins a round at once, after the one that runs. It goes on without nodes that are lost. */
void every_hurry(void);
/* For when node 0, which alone knows what the passes have set aside, was lost to the stage-out. */
void every_tell_of_asides(void);
/* Sets RUN_PAIR_VARIABLE. */
void every_name_pair(const struct run_pair *pair);

/* try.c: finds what would fail only after the command. Says why, and returns an exit status. The job is up. */
int run_try(const struct run_plan *plan);

/* limit.c: the time limit. Its times are deadlines (fs/base/clock.h). */

struct time_limit {
	int64_t end_ns, stop_ns; /* NEVER if there is none */
};

/* Asks Slurm unless the plan has a limit, which counts from now. */
struct time_limit limit_find(const struct run_plan *plan);
/* Whether only the reserve is left. Before it says so, it asks Slurm again, and may move the limit. */
bool limit_is_near(const struct run_plan *plan, struct time_limit *limit);
/* Slurm's KillWait: the time from its SIGTERM to its SIGKILL. NEVER if that is not known. */
int64_t limit_kill_wait_ns(void);
/* Warns if scancel would end the batch script that called us. */
void limit_check_caller(void);

/* child.c: children and signals. From child_init() on, signals are taken only by child_next_signal(). */

void child_init(void);
/* Waits for SIGCHLD or a signal that asks us to stop, and returns it; or 0 at the deadline. */
int child_next_signal(int64_t deadline_ns);
/* As fork(). At `ulimit -u` it waits a while for other processes to end, as a shell does. */
pid_t child_fork_patiently(void);
/* The child is killed when we end. */
pid_t child_fork_dependent(void);
/* Does `work` in such a child, and takes each line of its standard error. Returns what `work` did, or -1. */
int child_hear(int (*work)(const void *arg), const void *arg, void (*take)(const char *line, void *state), void *state);
/* In a new child: the signals as our caller gave them to us. */
void child_restore_signals(void);
/* Runs stagectl with these words, out of reach of the terminal's and the scheduler's signals. Returns -1 on failure. */
pid_t child_start_step(const struct word_list *words, int output_fd, int error_fd);
/* Returns true once it has ended, with the status that a shell would give. */
bool child_reap(pid_t pid, int *status);

/* hosts.c: the hosts in use, and the spares. */

#define HOSTS_VARIABLE "STAGEFS_HOSTS"
#define RESTART_VARIABLE "STAGEFS_RESTART"
#define UNUSED_VARIABLE "STAGEFS_RUN_UNUSED" /* the Slurm job's other hosts */

/* `typed` is the value of --hosts, or NULL. Returns 0, or usage_error(). */
int hosts_hold_back(const char *typed, size_t nr_spares);
/* Adds the --hosts that `up` needs, if any are held back. */
void hosts_add_option(struct word_list *words);
/* After each `up`, whether or not it succeeded. */
void hosts_learn(const char *mount);
size_t hosts_count(void);
const char *hosts_of_node(size_t node);
/* Puts the next spare in that node's place, unless none is left, or the node is on this host, which is not lost. */
bool hosts_replace(size_t node);
/* In the command's process: sets the variables that tell it of all this. */
void hosts_export(unsigned int restart);

/* srun_hosts.c: adds to srun's options, which begin at `first`, those for a job with spares. Returns whether it did. */
bool srun_hosts_add(struct word_list *words, size_t first);

/* loss.c: which nodes are lost. It says so whenever that changes. */

/* Takes all for up, and follows them until the next of the two looks below. */
void loss_watch(const char *mount);
/* After a SIGCHLD. */
void loss_heed(void);
/* Has all nodes asked once more, which may take the job's timeout. */
void loss_begin_last_look(void);
bool loss_is_looking(void);
/* The same, and waits. A node that is silent for `patience_ns` is lost, even if its timeout is not over. */
void loss_look_now(int64_t patience_ns);
/* Has second copies serve for the lost nodes. `out` would do that only after its patterns had been matched. */
void loss_start_stand_ins(void);
size_t loss_count(void);
size_t loss_node(size_t i);

/* command.c: the user's command. */

struct outcome {
	bool started;
	bool stopped;	/* we signalled some of it */
	bool cut_short; /* by the loss of a node */
	bool is_last;	/* a signal or the time limit has ended the run */
	int status;
};

/* Returns when nothing of it runs any more, on any node that answers. `restart` counts from 0. */
struct outcome command_run(const struct run_plan *plan, struct time_limit limit, unsigned int restart);

#endif
