/*
 * The files of a run: their names, their contents, and which of them the run may remove.
 *
 * A workload claims every name before it writes. Only claimed names, and directories that mkdir() really made, are
 * ever removed.
 */
#ifndef BENCH_FILES_H
#define BENCH_FILES_H

#include "bench/stagebench/core/run.h"

struct bench_file {
	char path[PATH_MAX];
	uint64_t key; /* of the contents: from the name below run.dir, the step, the repeat and --seed */
};

/* Names a file below run.dir, as it is at output number `step`. */
void file_name(struct bench_file *file, int64_t step, const char *format, ...) PRINTF(3, 4);
void file_fill(const struct bench_file *file, int64_t offset, void *data, int64_t bytes);
/* These end the run, naming the file and the offset, unless what was read is right. */
void file_check(const struct bench_file *file, int64_t offset, const void *data, int64_t bytes);
void file_check_equal(const struct bench_file *file, int64_t offset, const void *data, const void *expected,
		      int64_t bytes);
void file_check_size(const struct bench_file *file, int64_t bytes);
/* file_check() for a part of the file that begins at `start` and has its own key; `offset` counts from there. */
void file_check_part(const struct bench_file *file, uint64_t key, int64_t start, int64_t offset, const void *data,
		     int64_t bytes);
/* Bytes that this rank has checked. */
int64_t files_checked_bytes(void);

/* Objects (see run_agree) if the name is taken, or with --overwrite frees it. Does nothing under --read-only. */
void file_claim(const struct bench_file *file);
/* Makes a directory whose parent exists. Any number of ranks may do so at once. */
void files_mkdir(const char *format, ...) PRINTF(1, 2);
/* Collective: makes run.dir if it is missing and its parent is not. */
void files_open_dir(void);
/* Collective: removes what was made since the last call, and after the last repeat run.dir too, if it was made. */
void files_remove(void);
/* Before another test: what is left stays, and nothing counts as checked. */
void files_forget(void);

#endif
