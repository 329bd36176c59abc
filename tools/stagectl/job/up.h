/* What the files behind `stagectl up` share. Each function that returns an int is a step: 0 goes on to the next. */
#ifndef STAGEFS_STAGECTL_JOB_UP_H
#define STAGEFS_STAGECTL_JOB_UP_H

#include <limits.h>

#include "fs/cluster/hosts.h"
#include "fs/cluster/options.h"
#include "fs/control/jobs.h"
#include "fs/launch/spawner.h"

/* Besides an exit status. These are reported only after the launchers have ended, so as to quote their output. */
#define SPAWNER_FAILED (-1)
#define NONE_TO_RESTART (-2)
/* No failure yet: the kept job has one node more, so LSF's launch node may have a store. */
#define LACKS_LAUNCH_NODE (-3)

#define UP_MOST_LINES 10 /* of one kind */

struct start {
	struct job_options options;
	const char *batch_id;
	char this_host[HOST_NAME_MAX + 1];
	struct host_list hosts; /* empty for a job on this host */
	bool hosts_named;
	char *launch_node; /* LSF's, if it was left out of those */
	char *launcher;	   /* NULL if every daemon is started directly */
	char *program, *directory;
	char *mount; /* node 0's, as this host spells it */
	struct tag tag;
	uint8_t job_id[JOB_ID_BYTES];
	char *resume_command;
	struct spawner spawner;		/* a member for each host, in the order typed */
	struct spawned_node **starting; /* those whose nodes are to start, in the order of their numbers */
	size_t nr_starting;
	json_t *nodes;	     /* what each of those has said of itself, and what was planned for it */
	json_t *made;	     /* the directories that any node has made */
	json_t *discoveries; /* for --resume: each member's answer to "discover" */
	json_t *running;     /* to restart nodes: the running job's reply to "rejoin" */
	json_t *evidence;    /* the evidence_sum() of each job with two copies in the discoveries, by its ID */
	int64_t *vacated_ns; /* by node: since when one that was given up has had no daemon, or 0; or NULL for all */
};

extern struct start up;

/* up.c: the job that seems to run on our mount and hosts, or NULL; and the error for starting a second one. */
struct job_handle *up_running_job(void);
int up_refuse_second_job(void);
/* `about` is a daemon's reply to "hello". */
int up_refuse_running(const json_t *about);

/* up_steps.c */
int up_launch(void);
/* The options as daemons get them. */
json_t *up_daemon_options(void);
/* These two are those of the running job, if there is one. */
json_t *up_job_options(void);
json_t *up_batch_id(void);
/* Sets up.starting and up.job_id for a new job. */
int up_choose_new(void);
int up_start_nodes(void);

/* up_resume.c: the same for --resume, with up.running and up.tag if the job runs. */
int up_choose_stores(void);
/* Says which nodes were restarted, and why others were not. Returns the exit status. */
int up_tell_restart(bool done);
/* Sets up.discoveries, and judges their stores. Returns as spawner_await(). */
int up_discover(void);
json_t *up_discovery(const struct spawned_node *member);
/* Passes a request on to the running job. Takes over `args`. The reply is the member's answer. */
int up_ask(struct spawned_node *contact, const char *command, json_t *args);

/* up_restore.c: gives an "error" to each store in up.discoveries that is outdated. */
void up_judge_stores(void);
/* Borrowed. NULL unless the job that starts has had two copies before. */
json_t *up_lineage(void);
/* Makes the stores that need it from their second copies, or says why not. `contact` is NULL unless the job runs. */
int up_restore_stores(const char *job_id, struct spawned_node *contact);
/* After a rebuild: waits until every node has its second copy again. Returns the exit status. */
int up_await_protection(void);

#endif
