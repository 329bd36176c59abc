/* The batch job that this process is in, as its scheduler's environment describes it: Slurm, PBS, LSF or Fujitsu TCS.
 */
#ifndef STAGEFS_CLUSTER_BATCH_H
#define STAGEFS_CLUSTER_BATCH_H

#include "fs/cluster/hosts.h"

/* The job's nodes, in the scheduler's order. Only inside a batch job. */
int batch_hosts(struct host_list *hosts, struct reason *why);

/* The default launcher with {host}, inside a batch job or not. The caller frees it. */
char *batch_host_launcher(void);
/* One that starts all of `hosts` at once, or NULL if there is none. `named` says that they are the user's choice. */
char *batch_whole_launcher(const struct host_list *hosts, bool named);
/* Whether the scheduler starts the daemons, this host's too. */
bool batch_launches(void);

#endif
