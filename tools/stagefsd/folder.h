/*
 * A node's private folder in each --store directory: "stagefs-UID-nodeN-XXXXXX". The random end keeps jobs apart, and
 * others from taking the name first. Its file "origin" says which job, --mount and disk it was made for, which is
 * how --resume finds it. Everything here blocks.
 */
#ifndef STAGEFS_STAGEFSD_FOLDER_H
#define STAGEFS_STAGEFSD_FOLDER_H

#include "fs/base/util.h"
#include "fs/control/json.h"

#define ORIGIN_FILE "origin"
#define ORIGIN_FORMAT 1
/* Empty files in a node's first folder. They tell the leftovers of a killed `up` or `down` from a kept job. */
#define MARK_STARTING "starting"
#define MARK_REMOVING "removing"
/* This one is in each folder of a store that a rebuild has yet to finish, which counts for nothing. */
#define MARK_REBUILDING "rebuilding"

/*
 * Sets node.store_bases, from --store and node.store_number or the environment; job.mount_path is known. Adds to
 * `warnings`, if not NULL. One that cannot be used is left out, and gives an error; ENOENT only if there is no other.
 */
int folder_choose_bases(json_t *warnings, struct reason *why);
/* Makes node.other_base the base, if the kept store that is to be resumed lies there. `kept_path` may be NULL. */
void folder_follow_kept(const json_t *kept_path);
/* Whether a base is on the same file system as an earlier one. */
bool folder_base_shares_disk(uint32_t base);

/* Sets job.store_path and job.disk_paths to new folders, with that mark; find_stores.h does so for kept ones. */
int folders_make(int64_t started_ns, const char *mark, struct reason *why);
/* Takes over `path`, as the folder of the next disk. */
void folder_add(char *path);
/* Sets or clears a mark. A failure, as on a full disk, is ignored. */
void folders_mark(const char *mark, bool set);

/* Flushes the files "origin" and "identity", without which a store cannot be resumed. */
int folders_flush(struct reason *why);
int folders_remove(struct reason *why);
/* Removes the folder of that name from each, as far as it can. */
void folders_remove_inside(const char *name);
/* Any folder of the user's own, with all that it holds. */
int folder_remove(const char *path, struct reason *why);

#endif
