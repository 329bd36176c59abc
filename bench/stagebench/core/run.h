/*
 * The run that all ranks share: common settings, where the ranks are, and the ways to stop.
 *
 * A benchmark cannot go on after an error, so nothing in stagebench returns one: a function either does its job or
 * ends the whole run. "Collective" means that every rank must make the call.
 */
#ifndef BENCH_RUN_H
#define BENCH_RUN_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PRINTF(format_at, args_at) __attribute__((format(printf, format_at, args_at)))
#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

struct bench_run {
	/* From the command line. */
	const char *dir_template;
	int64_t nodes, repeats, seed, touch_bytes;
	bool keep, fsync, json, shift, overwrite, read_only, write_only, dry_run;

	const char *workload;
	char place[PATH_MAX]; /* where in a file of settings we are, for run_refuse() to begin with */
	bool names_differ;    /* between repeats, so that --keep keeps the files of each */
	int rank, nr_ranks, nr_nodes, nr_hosts;
	int repeat;
	/* Differs between repeats, so that stale data cannot pass; 0 in the last, so that --read-only knows it. */
	int64_t generation;
	char dir[PATH_MAX]; /* dir_template, filled in for this rank */
};

extern struct bench_run run;

void run_start_mpi(void);
/* Collective: fills in run.dir and finds out which ranks share a node. */
void run_place_ranks(void);
const char *run_host_name(int host);

/* The rank `hops` nodes away; a permutation of the ranks for every `hops`. With one node, `hops` ranks away. */
int run_neighbour(int rank, int64_t hops);
bool run_same_node(int rank_a, int rank_b);
/* The rank whose data this one reads back: itself, or with --shift its neighbour. */
int run_source_rank(void);

/* Collective: the command line is wrong. Rank 0 says why, and all exit with status 2. */
_Noreturn void run_refuse(const char *format, ...) PRINTF(1, 2);
/* Any one rank: says why, and ends all ranks with status 1. */
_Noreturn void run_fail(const char *format, ...) PRINTF(1, 2);
/* run_fail() with "cannot ACTION PATH" and errno. */
_Noreturn void run_fail_errno(const char *action, const char *path);
/* Notes a problem that many ranks may have. The next run_agree(), a collective, reports one of them and exits 1. */
void run_object(const char *format, ...) PRINTF(1, 2);
void run_agree(void);

/* Collective, and asleep while it waits: a spinning rank would take the core of a user-space file system. */
void run_barrier(void);
int64_t run_max(int64_t value);
double run_max_seconds(double seconds);

double run_now(void);
void run_sleep_until(double deadline);

/* Zeroed memory that the caller frees. */
void *run_alloc(size_t count, size_t size);
void *run_resize(void *old, size_t count, size_t size);
/* Collective: the rank's one data buffer, aligned for O_DIRECT and touched. Refuses what the host cannot hold. */
char *run_buffer(double bytes);
/*
 * Collective. A virtual machine may hand free memory back to its host, and the next touch of it then costs more than a
 * write to the page cache. This leaves run.touch_bytes a rank free and still backed, for a second or two.
 */
void run_touch_memory(void);

#endif
