/* Times phases, and keeps one sample of each for every repeat. Every rank holds the same results. */
#ifndef BENCH_RESULTS_H
#define BENCH_RESULTS_H

#include "bench/stagebench/core/run.h"

#define MAX_RESULTS 32

struct sample {
	double seconds;	     /* of the slowest rank, less what phase_discount() took off */
	double wall_seconds; /* of the slowest rank */
	int64_t bytes, operations;
};

struct phase {
	char name[32];
	bool by_operations; /* its rate is operations, not bytes, a second */
	struct sample *samples;
};

/* A figure that is no phase's rate, such as the share of a run lost to I/O. */
struct metric {
	const char *name, *label;
	double *samples;
};

/* Where reads may be served from; the worst case of a run is reported. */
enum read_cache {
	CACHE_NO_READS,
	CACHE_BYPASSED,
	CACHE_OTHER_NODE,
	CACHE_EARLIER_RUN,
	CACHE_SAME_NODE,
};

struct results {
	struct phase phases[MAX_RESULTS];
	struct metric metrics[MAX_RESULTS];
	int nr_phases, nr_metrics;
	enum read_cache cache; /* of this rank */
	bool cut_short;	       /* on this rank, by a deadline */
};

extern struct results results;

/* Before another test. */
void results_forget(void);

/* Collective: the ranks leave a barrier together, and their clocks start. */
void phase_start(void);
/* Takes time that this rank spent on making or checking data off its clock. */
void phase_discount(double seconds);
/*
 * Collective: each rank's clock stops, then they meet. Amounts are this rank's. A phase that comes again within a
 * repeat adds to its sample. Returns the slowest rank's time.
 */
double phase_end(const char *name, int64_t bytes, int64_t operations);
double phase_end_operations(const char *name, int64_t bytes, int64_t operations);

/* All ranks give the same value. Both strings must last. */
void results_metric(const char *name, const char *label, double value);
void results_note_cache(enum read_cache cache);
/* Notes that this rank reads what rank `writer` wrote. */
void results_note_read(int writer);

#endif
