/* The user's jobs, as seen from this host: find.c gathers it, reach.c connects with it, and `up` and `down` read it. */
#ifndef STAGEFS_CONTROL_JOBS_H
#define STAGEFS_CONTROL_JOBS_H

#include <sys/stat.h>

#include "fs/cluster/launcher.h"
#include "fs/control/client.h"
#include "fs/control/lines.h"
#include "fs/control/mounts.h"

/* To one daemon: its socket, or the pipes of a launcher that runs a relay on its host. */
struct connection {
	bool open;
	int read_fd, write_fd;
	struct child relay; /* pid 0 if there is none */
	struct lines lines;
};

/* request.c: `args` is borrowed, and may be NULL. */
int connection_send(struct connection *connection, const char *name, json_t *args, int64_t deadline_ns);
/* The next line, or NULL with *err set. `said`, unless it is NULL, gets the launcher's latest output. */
const char *connection_line(struct connection *connection, int64_t deadline_ns, struct reason *said, int *err);
void connection_close(struct connection *connection);

struct job_handle {
	struct job_handle *next;
	struct tag tag;
	json_t *record;	      /* from `up` or a daemon, if either ran on this host; else NULL */
	json_t *about;	      /* the reply to "hello", once connected */
	uint32_t *nodes_here; /* those with a mount or a socket on this host */
	size_t nr_nodes_here;
	const char *mount_here; /* one that is in the mount table, or NULL */
	char **mounts;		/* the paths that name it without being mounted here, once needed; ends with NULL */
	bool node_named;	/* a path led to `first_node`, so that is the one to ask */
	uint32_t first_node;
	struct connection connection;
	bool unreachable; /* tried in vain, for this reason: */
	struct reason why;
};

/* All of them, alive or not, in a list. */
struct job_handle *jobs_list(void);
/* Among those, or NULL. */
struct job_handle *job_with_tag(const struct tag *tag);
/* For one that has got new daemons since the list was made. */
struct job_handle *job_just_started(const struct tag *tag);
/* The StageFS mount, anyone's, that `path` lies in; or NULL. */
const struct mount_entry *stagefs_mount_of(const char *path);
/* Inside a batch job, only what it started counts. */
bool job_counts(const struct job_handle *handle);
/* Every node's mount point, as it is spelt on this host. A job that is mounted here is not asked for the others. */
char **job_mounts(struct job_handle *handle);
/* After a long pause: forgets which daemons answered, and which paths were no links. */
void jobs_refresh(void);
/* A mount point to call the job by. */
const char *job_label(struct job_handle *handle);
/* Whether `path`, which has its links followed, is one of the job's mount points. */
bool job_has_mount(struct job_handle *handle, const char *path);

/* For a command that saves files: if set, a lost node on the way of a path is given up, and gets a stand-in. */
extern bool jobs_want_stand_ins;
/* Fills in the job and the inner path from `place->path` alone, if that lies in a mount of the user's on this host. */
bool resolve_in_local_mount(struct resolved_path *resolved);
/* As stat(2), which would hang on a stopped daemon's mount. Of a file in a mount it tells only st_mode and st_uid. */
int resolved_stat(const struct resolved_path *resolved, struct stat *info);

/* Whether it runs, as far as can be told without launching anything for a job whose launchers have all ended. */
bool job_seems_alive(struct job_handle *handle);

/* Its --timeout, or the default while that is not known. */
int64_t job_timeout_ns(const struct job_handle *handle);
/* If set, job_connect() waits only a few seconds for a daemon, whatever the timeout. */
extern bool jobs_short_timeout;

/* Returns 0 if a daemon has answered, now or before; else -EHOSTDOWN, with known->why. */
int job_connect(struct job_handle *handle);
/* Waits a little for the daemon to exit, which it does after `down`. */
void job_await_exit(struct job_handle *handle);

#endif
