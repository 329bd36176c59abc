/* Finding the folders (folder.h) that jobs with this --mount have left. Everything here blocks. */
#ifndef STAGEFS_STAGEFSD_FIND_STORES_H
#define STAGEFS_STAGEFSD_FIND_STORES_H

#include "fs/base/util.h"
#include "fs/control/json.h"

/* How long a daemon that was killed a moment ago may take to let go of its store. */
#define DYING_NS NS_PER_S
#define DYING_POLL_US 50000

/*
 * A row for each store that this host sees, this node's own first: "path", "job_id", "node", "nr_nodes",
 * "started_ns", "store_number" (see node.h), "in_use", its marks, its "evidence" (evidence.h), and "error" if it cannot
 * be resumed. With `anywhere`, it also looks where --store leads for other nodes' numbers. It changes node.store_bases.
 */
json_t *stores_list(bool anywhere);

/* Sets job.store_path and job.disk_paths to this node's kept folders of job.id, in node.store_bases. */
int stores_take(struct reason *why);
/* The same for removing them: an incomplete set will do, under any number. Fails if a daemon has one open. */
int stores_find_for_removal(struct reason *why);
/* Removes what rebuilds of this node that were cut short have left in node.store_bases. */
void stores_remove_unfinished(void);

#endif
