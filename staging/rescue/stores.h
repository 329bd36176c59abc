/* The stores on this host that a rescue reads: finding them, keeping daemons out, and what they hold. All blocks. */
#ifndef STAGEFS_STAGING_RESCUE_STORES_H
#define STAGEFS_STAGING_RESCUE_STORES_H

#include "fs/control/json.h"
#include "fs/fsck/scan.h"

struct store_sink {
	/* As in struct scan_sink. */
	void (*record)(void *arg, const struct record *record);
	void (*gap)(void *arg, enum store_table table, uint64_t first, uint64_t last);
	/* `is_open`: it is a second copy of one that was being written, so what lies beyond its end is lost. */
	void (*object)(void *arg, uint64_t ino, uint64_t length, int64_t written_ns, bool is_open);
	void *arg;
};

/*
 * Opens the stores that `request` leads to: "paths", and maybe "job", the start of an id. Fills in `answer`:
 *   "stores"    for each, "path", "superblock" (its text), "mount", "is_ours", "unclean", and "damage"; with two
 *               copies also its "evidence", and whether it "is_second" or its records are "unreadable"
 *   "missing"   why a path has led to none
 *   "refusal"   why one must not be read
 */
void stores_open(const json_t *request, json_t *answer);
/* Returns an object: "damage" if it has met some, and "objects_unknown" if not all data files could be listed. */
json_t *stores_scan(size_t index, const struct store_sink *sink);
/* Any thread may call. Returns a descriptor or -errno. */
int stores_open_object(size_t index, uint64_t ino);
/* The folder of a store that is a second copy, whose objects are read with their sums; else -1. Any thread may call. */
int stores_second_fd(size_t index);
void stores_close(void);

/* Whether a directory is a private folder of any job. */
bool is_store_folder(int dir_fd);
/* Whether such a folder of that job is directly in it. */
bool holds_store_of(int dir_fd, const uint8_t *job_id);

#endif
