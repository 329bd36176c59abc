/* The batch job that this process is in, as its scheduler describes it: Slurm, Flux, PBS, LSF or Fujitsu TCS. */
#ifndef STAGEFS_CLUSTER_BATCH_H
#define STAGEFS_CLUSTER_BATCH_H

#include "fs/cluster/hosts.h"

/* An instance of Flux has nodes, but an ID only if another has started it. */
bool batch_is_flux(void);
/*
 * The job's nodes, in the scheduler's order. Only inside a batch job, or Flux. If it leaves LSF's launch node out, it
 * sets `launch_node`, unless that is NULL, and the caller frees the name.
 */
int batch_hosts(struct host_list *hosts, char **launch_node, struct reason *why);

/* The default launcher with {host}, inside a batch job or not. The caller frees it. */
char *batch_host_launcher(void);
/* One that starts all of `hosts` at once, or NULL if there is none. `named` says that they are the user's choice. */
char *batch_whole_launcher(const struct host_list *hosts, bool named);
/* Whether the scheduler starts the daemons, this host's too. */
bool batch_launches(void);

/* The variables that may name a node's local disk, best first, and then NULL. */
extern const char *const store_variables[4];
/* The first of those directories that can be written to; NULL if none, or outside a batch job. The caller frees it. */
char *batch_directory(void);
/*
 * The memory on a node at which Slurm would end the job, if that counts the page cache and nothing makes the kernel
 * shrink it; else 0.
 */
uint64_t batch_fatal_memory_bytes(void);

#endif
