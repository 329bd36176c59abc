/*
 * A node's private folder in the --store directory: "stagefs-UID-nodeN-XXXXXX". The random end keeps jobs apart, and
 * others from taking the name first. Its file "origin" says which job and --mount it was made for, which is how
 * --resume finds it. Everything here blocks.
 */
#ifndef STAGEFS_STAGEFSD_FOLDER_H
#define STAGEFS_STAGEFSD_FOLDER_H

#include "fs/base/util.h"
#include "fs/control/json.h"

/* Sets node.store_base, from --store or the environment; job.mount_path is known. Adds to `warnings`, if not NULL. */
int folder_choose_base(json_t *warnings, struct reason *why);

/*
 * The folders there that were made for this --mount: objects with "name", "job_id", "node", "nr_nodes" and
 * "started_ns"; and, for those of this node's number, "in_use", and "error" if it cannot be resumed.
 */
json_t *folder_list(void);

/* Each sets job.store_path. */
int folder_make(int64_t started_ns, struct reason *why);
int folder_take(const char *name, struct reason *why);

/* Brings the files that are the folder's own, not the store's, to the disk. */
int folder_flush(const char *path, struct reason *why);
int folder_remove(const char *path, struct reason *why);

#endif
