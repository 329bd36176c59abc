/* This daemon's settings and state, and the functions that start, stop and describe it. */
#ifndef STAGEFS_STAGEFSD_NODE_H
#define STAGEFS_STAGEFSD_NODE_H

#include "fs/cluster/options.h"
#include "fs/control/json.h"
#include "fs/control/names.h"
#include "fs/control/neighbour.h"
#include "fs/proto/protocol.h"

/* Until the "join" step only the main thread uses this, itself or through loop_call(); afterwards, fibers. */
struct node {
	struct job_options options;
	struct tag tag;
	char *host;
	char *batch_id;			  /* of the shell that ran `up`, which a launcher need not pass on; or NULL */
	char *store_bases[JOB_MAX_DISKS]; /* the directories that hold the private folders, in the order typed */
	uint32_t nr_bases;
	char *other_base; /* this host's own default, if the batch job's has gone first: a kept store may be there */
	uint32_t store_number; /* what {node} stands for in --store: its own number, unless its store has moved */
	char *resume_command;
	json_t *made; /* the directories that the job made for its mount points: see mount_point.h */
	bool resumed;
	bool restarted; /* into a job that runs */
	bool committed;
	bool stopping, leads_down;
	bool leaves_others; /* it stops, or fails to restart, while the job runs on */
	bool wrote_record;
	bool store_is_open;
	bool staging_runs;
	bool mount_started;
	bool mounted; /* false too if someone else has unmounted it */
};

extern struct node node;

/* Takes in what "discover", "prepare" and "clear" have in common: who we are, and the options. */
int node_learn(const json_t *order, struct reason *why);
/* An option's directory for this node, with links followed. The caller frees it. */
int node_path(enum job_option option, const char *pattern, char **path, struct reason *why);
/* Whether `path`, which has its links followed, is what --mount gives for the node of that number. */
bool node_has_mount(const char *path, uint32_t number);

/* limits.c: fails if a limit that this process has inherited is too low to work under. */
int limits_check(json_t *warnings, struct reason *why);

/* cpus.c: confines this process, and all that it starts, to the cores in --cpus. */
int cpus_confine(const char *list, json_t *warnings, struct reason *why);

/* mount.c, on the main thread: once the node serves, and once all have mounted, so that a namespace shows them all. */
int node_mount(struct reason *why);
int node_show_in_place(struct reason *why);

/* outsiders.c: a fiber for a node that has a namespace. */
void outsiders_watch(void *unused);
/* A new value: the name of the last program that it has ended, or null. */
json_t *outsiders_ended(void);

/* shutdown.c: the steps of stopping, in order. Each runs in a fiber, and does nothing if there is nothing to do. */
void node_stop_staging(void);
void node_unmount(void);
/* Also removes the mount point, if the job made it. */
int node_close_store(bool keep, struct reason *why);
/* Removes only the mount point, if the job made it and nothing is mounted there. Blocks. */
void node_remove_mount_point(void);

/* Has the main thread end the process. Any thread may call. */
void node_exit(void);

/* discover.c, start.c and clear.c: each carries out an order (see startup.h) on the main thread, and fills `answer` in.
 */
int order_discover(const json_t *order, json_t *answer, struct reason *why);
int order_ask(const json_t *order, json_t *answer, struct reason *why);
int order_prepare(const json_t *order, json_t *answer, struct reason *why);
int order_open(const json_t *order, json_t *answer, struct reason *why);
int order_join(const json_t *order, json_t *answer, struct reason *why);
int order_commit(const json_t *order, json_t *answer, struct reason *why);
int order_clear(const json_t *order, json_t *answer, struct reason *why);

/* start.c: listens on the order's "address", over the transport that the options ask for, and answers with the "port".
 */
int node_listen(const json_t *order, json_t *answer, struct reason *why);
/* start.c: answers with this host's "addresses" and its "network_namespace". */
int node_list_addresses(json_t *answer, struct reason *why);
/* clear.c: ends this node's daemon, if this host still has one. Blocks. */
int node_end_daemon(bool force, struct reason *why);

/* record_copy.c: leaves the job's record on this host unless it is there. `record` lacks its "nodes". Blocks. */
void node_leave_record(json_t *record, const json_t *table);

/* rejoin.c: fills job.nodes in from the table of "join". Returns whether that was sound. */
bool table_read(const json_t *table);
json_t *table_write(void);
int64_t table_pid(uint32_t number);
bool table_has_stand_in(uint32_t number);
/* Straight after a restarted daemon's rpc_start(): tells all nodes of it. Returns whether any that ran has heard. */
bool rejoin_announce(void);

/* queries.c, report.c, ranks.c, rejoin.c and stop.c register their commands. */
void rejoin_init(void);
void queries_init(void);
void report_init(void);

/* unread.c */
void unread_init(void);
/* What was staged in and never read: "files", "bytes" and the "largest". A JSON null if a node does not answer. */
json_t *unread_gather(void);
void ranks_init(void);
void stop_init(void);

/* watch.c */
struct control_group;
void watch_init(void);
/* For a request that may have "patience_ns". The caller passes that on, and each node calls watch_partner(). */
struct control_group watch_group_begin(const json_t *args);
void watch_partner(const json_t *args);

/* backing.c. Without --backing, all but the last do nothing. */
struct control_call;
/* Sets job.backing_path, once job.mount_path is set. */
int node_find_backing(struct reason *why);
/* Before rpc_start(), and after it: whether node 0 has the same directory. */
int node_start_backing(struct reason *why);
int node_check_backing(struct reason *why);
/* A new value for `status`. */
json_t *node_backing_status(bool flusher_answers);
/* For the leader of `down`, once nothing is mounted. Returns whether all is written back, and tells why not in `reply`.
 */
bool node_drain_job(struct control_call *call, struct control_group *group, const json_t *down, json_t *reply);

/* relay.c: the whole of a run with ARGUMENT_RELAY. Returns the exit status. */
int relay_main(const char *target);
/* probe.c: likewise for ARGUMENT_PROBE, given the words after it. */
int probe_main(int argc, char **argv);

#endif
