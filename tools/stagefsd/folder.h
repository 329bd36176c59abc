/*
 * A node's private folder in each --store directory: "stagefs-UID-nodeN-XXXXXX". The random end keeps jobs apart, and
 * others from taking the name first. Its file "origin" says which job, --mount and disk it was made for, which is
 * how --resume finds it. Everything here blocks.
 */
#ifndef STAGEFS_STAGEFSD_FOLDER_H
#define STAGEFS_STAGEFSD_FOLDER_H

#include "fs/base/util.h"
#include "fs/control/json.h"

/*
 * Sets node.store_bases, from --store or the environment; job.mount_path is known. Adds to `warnings`, if not NULL.
 * One that cannot be used is left out, and gives an error; ENOENT only if there is no other.
 */
int folder_choose_bases(json_t *warnings, struct reason *why);
/* Whether a base is on the same file system as an earlier one. */
bool folder_base_shares_disk(uint32_t base);

/*
 * The jobs that have folders there for this --mount: objects with "path", "job_id", "node", "nr_nodes" and
 * "started_ns"; and, for those of this node's number, "in_use", and "error" if it cannot be resumed.
 */
json_t *folder_list(void);

/* Each sets job.store_path and job.disk_paths: to new folders, or to this node's kept ones of job.id. */
int folders_make(int64_t started_ns, struct reason *why);
int folders_take(struct reason *why);
/* As folders_take(), but it takes what there is, only to remove it. Fails if a daemon has one open. */
int folders_find(struct reason *why);

/* Brings the files that are the folders' own, not the store's, to the disks. */
int folders_flush(struct reason *why);
int folders_remove(struct reason *why);

#endif
