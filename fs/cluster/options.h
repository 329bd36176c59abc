/*
 * The options of `up`. One table gives their names and help; one function reads them, in stagectl to refuse what is
 * wrong and again in each daemon, which gets them as they were typed.
 */
#ifndef STAGEFS_CLUSTER_OPTIONS_H
#define STAGEFS_CLUSTER_OPTIONS_H

#include "fs/base/util.h"
#include "fs/cluster/job.h"

#define JOB_MAX_LOCAL_NODES 1000 /* fusermount3's own limit on mounts */
#define JOB_FAN_OUT 64U
#define JOB_TIMEOUT_NS (10 * NS_PER_S)
#define JOB_MIN_TIMEOUT_NS (200 * NS_PER_MS)
#define JOB_MAX_TIMEOUT_NS (86400 * NS_PER_S)

/* Identifier, name, what its value is called (NULL for none), whether `up --resume` needs it again, and help. */
#define JOB_OPTIONS(X)                                                                                                 \
	X(MOUNT, "mount", "DIR", true, "the mount point on every node; made if missing, refused if not empty")         \
	X(STORE, "store", "DIR", true,                                                                                 \
	  "where each node keeps its data, in a private folder\n(default: $SLURM_TMPDIR, $PJM_LOCALTMP, $TMPDIR or "   \
	  "/tmp);\nrepeat it for several disks")                                                                       \
	X(NODES, "nodes", "N", true, "start N nodes on this host; --mount then needs {node}")                          \
	X(HOSTS, "hosts", "LIST", true,                                                                                \
	  "start a node on each host: a,b or n[01-16,20] or @FILE\n(default: the batch job's nodes)")                  \
	X(LAUNCHER, "launcher", "WORDS", true,                                                                         \
	  "the command that starts a program on {host}; without {host}, on\nevery node at once (default: srun in a "   \
	  "Slurm job, flux exec in Flux,\nelse ssh)")                                                                  \
	X(FAN_OUT, "fan-out", "N|all", true,                                                                           \
	  "the most launchers that one host runs; nodes start the rest\n(default: 64)")                                \
	X(NETWORK, "network", "IFACE|CIDR", true,                                                                      \
	  "which of a node's addresses to use (default: the fastest\nnetwork that all hosts share)")                   \
	X(TRANSPORT, "transport", "NAME", true, "how nodes talk: tcp (default), or fabric for RDMA through libfabric") \
	X(TRUST_NETWORK, "trust-network", NULL, true,                                                                  \
	  "neither encrypt nor sign what hosts send to each other;\n--transport fabric implies it")                    \
	X(LAYOUT, "layout", "NAME", false, "where new data goes: auto (default), local or stripe")                     \
	X(COPIES, "copies", "1|2", true,                                                                               \
	  "with 2, names and closed files survive the loss of any one node\n(default: 1)")                             \
	X(CAPACITY, "capacity", "SIZE", true, "the most that one node stores: 64M, 1.5T, or 80% of its disk")          \
	X(CPUS, "cpus", "LIST", true, "the cores that the daemon may use: 0,1 or 48-51")                               \
	X(NO_PASSTHROUGH, "no-passthrough", NULL, true, "move all data through the daemon")                            \
	X(ALLOW_OTHER, "allow-other", NULL, true, "let other users into the mount, where the site permits it")         \
	X(LOG, "log", "DIR", true, "keep the daemons' logs there")                                                     \
	X(RESUME, "resume", NULL, false, "open the stores that a job with this --mount and --store kept")              \
	X(REBUILD, "rebuild", NULL, false,                                                                             \
	  "with --resume: remake each store that is gone from its second\ncopy, on the host that now has its place "   \
	  "in --hosts")                                                                                                \
	X(TIMEOUT, "timeout", "TIME", true, "how long a silent node is waited for (default: 10s)")                     \
	X(BACKING, "backing", "DIR", true,                                                                             \
	  "make the mount a write-back cache of DIR: what you change or\nremove on the mount is changed or removed "   \
	  "in DIR")                                                                                                    \
	X(EXCLUDE, "exclude", "PATTERN", true, "what matches is scratch: never unsaved, never written back")           \
	X(START_TIMEOUT, "start-timeout", "TIME", true, "give up when no node has answered for so long (default: 20s)")

#define OPTION_ID(id, name, value, again, help) OPTION_##id,
enum job_option {
	JOB_OPTIONS(OPTION_ID) NR_JOB_OPTIONS
};
#undef OPTION_ID

/* Zeroed, it holds the defaults. */
struct job_options {
	char *text[NR_JOB_OPTIONS];  /* as typed: NULL if not given, "" for one that takes no value */
	char *stores[JOB_MAX_DISKS]; /* every --store; text[OPTION_STORE] stays NULL */
	uint32_t nr_stores;
	char *batch_directory; /* batch_directory() where `up` ran, for daemons whose launcher drops the variables */
	uint32_t nr_local_nodes;
	uint32_t fan_out;
	uint32_t copies; /* 0 if not given */
	bool fabric;
	enum layout layout;
	uint64_t capacity_bytes;
	double capacity_share;
	int64_t start_timeout_ns, timeout_ns;
	char **excludes; /* every --exclude; text[OPTION_EXCLUDE] stays NULL */
	size_t nr_excludes;
	uint64_t fatal_memory_bytes; /* see batch_fatal_memory_bytes() */
	bool for_run;		     /* its command can be brought into a namespace, so a mount may be made in one */
	bool in_place;		     /* that command is to find the mount at the path of --backing */
};

const char *option_name(enum job_option option);
/* Checks the words alone: it looks at no file, host or network. The last value counts, but --store and --exclude add
 * up. */
int option_set(struct job_options *options, enum job_option option, const char *value, struct reason *why);
/* Checks that the options fit together. */
int options_check(const struct job_options *options, struct reason *why);
int64_t options_start_timeout_ns(const struct job_options *options);
int64_t options_timeout_ns(const struct job_options *options);
bool options_trust_network(const struct job_options *options);
uint32_t options_fan_out(const struct job_options *options);
/* The shell command that opens this job's stores again. The caller frees it. */
char *options_resume_command(const struct job_options *options, const char *batch_id);

/* The ID of the batch job that this process is in, or NULL. */
const char *batch_job_id(void);
/* The variable that holds it, or NULL. */
const char *batch_job_variable(void);
/* As getenv() and batch_job_id(), for another process's environment. */
const char *environment_get(char *const *environment, const char *name);
const char *batch_job_id_in(char *const *environment);
/* `pattern` with {node} and, unless `batch_id` is NULL, {job} filled in. The caller frees it. */
char *pattern_expand(const char *pattern, uint32_t node, const char *batch_id);

#endif
