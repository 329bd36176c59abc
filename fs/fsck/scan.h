/* Reads a whole store's database, however damaged, and changes nothing. It blocks, and needs no daemon. */
#ifndef STAGEFS_FSCK_SCAN_H
#define STAGEFS_FSCK_SCAN_H

#include "fs/fsck/record.h"

/* Each may be NULL. */
struct scan_sink {
	/* Table by table, and in the order of their keys bar doubtful ones. Only well-formed records come. */
	void (*record)(void *arg, const struct record *record);
	/* Records whose first number is from `first` to `last` may be missing or wrong. */
	void (*gap)(void *arg, enum store_table table, uint64_t first, uint64_t last);
	void *arg;
};

/* `dir_fd` is a node's first folder. Returns 0, or -EUCLEAN with the first damage that it has met in `why`. */
int store_scan(int dir_fd, const char *path, const struct superblock *superblock, const struct scan_sink *sink,
	       struct reason *why);
/* Whether its daemon ended while the disk was failing. */
bool store_disk_failed(int dir_fd, const struct superblock *superblock);
/* Seals a database that is flushed and will change no more. */
int store_seal(int dir_fd, const struct superblock *superblock);

/* For reading, without following a link, waiting for a FIFO or, where that is allowed, setting the time of access. */
int store_open_file(int dir_fd, const char *name, int more_flags);

#endif
