/* Runs a launcher without {host}, and learns which of its processes is on which host (see tunnel.h). It blocks. */
#ifndef STAGEFS_CONTROL_GATHER_H
#define STAGEFS_CONTROL_GATHER_H

#include "fs/cluster/launcher.h"
#include "fs/control/json.h"

/* The caller's to end and to free, after a failure too. */
struct gather_result {
	struct child launcher; /* pid 0 if it was not started */
	json_t *tickets;       /* one for each host, or null for those that a failure is about */
};

/*
 * `hosts` is an array of names. Gives up when no process has arrived for `timeout_ns`, and with -EINTR when `stop_fd`,
 * which may be -1, can be read.
 */
int gather(const struct launch *launch, const json_t *hosts, int64_t timeout_ns, int stop_fd,
	   struct gather_result *gathered, struct reason *why);

/* As launcher_start(), for a launcher without {host}: the child leads to the process on hosts[index]. */
int gather_one(const struct launch *launch, const json_t *hosts, size_t index, int64_t timeout_ns, struct child *child);

#endif
