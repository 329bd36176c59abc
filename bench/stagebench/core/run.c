/* The run that all ranks share. After run_place_ranks(), every rank holds the same map of ranks to nodes. */
#include "bench/stagebench/core/run.h"

#include <errno.h>
#include <mpi.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define MESSAGE_BYTES (2 * PATH_MAX)
#define BUFFER_ALIGN 65536 /* the largest page size in use */

struct bench_run run = { .repeats = 1 };

typedef char host_name[HOST_NAME_MAX + 1];

static struct {
	host_name *names; /* by rank */
	int *host_rank;	  /* by host: one rank on it */
	int *node;	  /* by rank */
	int *order;	  /* the ranks, node by node */
	int *position;	  /* by rank: its index in order */
	int widest_node, ranks_here;
} map;

static char objection[MESSAGE_BYTES];
static char *buffer;

void run_start_mpi(void)
{
	int started, provided;

	MPI_Initialized(&started);
	if (started)
		return;
	MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided); /* a workload's thread may call run_fail() */
	MPI_Comm_rank(MPI_COMM_WORLD, &run.rank);
	MPI_Comm_size(MPI_COMM_WORLD, &run.nr_ranks);
}

void run_refuse(const char *format, ...)
{
	char message[MESSAGE_BYTES];
	va_list args;

	va_start(args, format);
	vsnprintf(message, sizeof(message), format, args);
	va_end(args);
	run_start_mpi();
	if (run.rank == 0)
		fprintf(stderr, "stagebench: %s%s\nTry 'stagebench %s%s--help'.\n", run.place, message,
			run.workload ? run.workload : "", run.workload ? " " : "");
	MPI_Finalize();
	exit(2);
}

static void complain(const char *message)
{
	host_name host = "";

	gethostname(host, sizeof(host) - 1);
	fprintf(stderr, "stagebench: rank %d on %s: %s\n", run.rank, host, message);
}

void run_fail(const char *format, ...)
{
	static pthread_mutex_t failing = PTHREAD_MUTEX_INITIALIZER;
	char message[MESSAGE_BYTES];
	va_list args;

	pthread_mutex_lock(&failing); /* for good: one thread reports */
	va_start(args, format);
	vsnprintf(message, sizeof(message), format, args);
	va_end(args);
	complain(message);
	if (run.nr_ranks > 1) {
		/* Launchers drop output that they have not yet forwarded when the abort arrives. */
		run_sleep_until(run_now() + 0.2);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
	_exit(1); /* exit handlers would try to close the file that failed */
}

void run_fail_errno(const char *action, const char *path)
{
	run_fail("cannot %s %s: %s", action, path, strerror(errno));
}

void run_object(const char *format, ...)
{
	va_list args;

	if (objection[0])
		return;
	va_start(args, format);
	vsnprintf(objection, sizeof(objection), format, args);
	va_end(args);
}

void run_agree(void)
{
	int64_t first = run.nr_ranks - run_max(objection[0] ? run.nr_ranks - run.rank : 0);

	if (first == run.nr_ranks)
		return;
	if (first == run.rank)
		complain(objection);
	MPI_Finalize();
	exit(1);
}

double run_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

void run_sleep_until(double deadline)
{
	struct timespec until = { .tv_sec = (time_t)deadline };

	until.tv_nsec = (long)((deadline - (double)until.tv_sec) * 1e9);
	while (run_now() < deadline && clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR)
		continue;
}

void run_barrier(void)
{
	double spin_until = run_now() + 50e-6;
	MPI_Request request;
	int done;

	MPI_Ibarrier(MPI_COMM_WORLD, &request);
	for (;;) {
		MPI_Request_get_status(request, &done, MPI_STATUS_IGNORE);
		if (done)
			break;
		if (run_now() > spin_until)
			run_sleep_until(run_now() + 250e-6);
	}
	MPI_Wait(&request, MPI_STATUS_IGNORE);
}

int64_t run_max(int64_t value)
{
	int64_t max;

	run_barrier();
	MPI_Allreduce(&value, &max, 1, MPI_INT64_T, MPI_MAX, MPI_COMM_WORLD);
	return max;
}

double run_max_seconds(double seconds)
{
	return (double)run_max((int64_t)(seconds * 1e9)) * 1e-9;
}

void *run_alloc(size_t count, size_t size)
{
	void *memory = calloc(count ? count : 1, size);

	if (!memory)
		run_fail("out of memory");
	return memory;
}

void *run_resize(void *old, size_t count, size_t size)
{
	void *memory = reallocarray(old, count, size);

	if (!memory)
		run_fail("out of memory");
	return memory;
}

static void check_memory(double bytes)
{
	double host_bytes = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);

	if (run_max(bytes * map.ranks_here > host_bytes))
		run_refuse("these sizes need %.1f GiB of memory a rank, more than a host has for its ranks",
			   bytes / (1 << 30));
}

void run_touch_memory(void)
{
	size_t bytes = (size_t)run.touch_bytes;
	void *memory;

	if (!bytes)
		return;
	check_memory((double)bytes);
	memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (memory == MAP_FAILED)
		run_fail("cannot get %zu bytes of memory for --touch-memory", bytes);
	(void)madvise(memory, bytes, MADV_HUGEPAGE); /* the large blocks are the ones that go back to the host */
	memset(memory, 1, bytes);
	run_barrier(); /* or one rank would touch what another has just freed */
	munmap(memory, bytes);
}

char *run_buffer(double bytes)
{
	check_memory(bytes);
	free(buffer);
	if (posix_memalign((void **)&buffer, BUFFER_ALIGN, (size_t)bytes + 1))
		run_fail("cannot get %.0f bytes of memory; choose smaller sizes", bytes);
	memset(buffer, 0, (size_t)bytes);
	return buffer;
}

static void fill_in_dir(void)
{
	size_t used = 0;

	for (const char *at = run.dir_template; *at;) {
		if (used + 16 > sizeof(run.dir) / 2)
			run_refuse("the directory's name is too long");
		if (strncmp(at, "{rank}", 6) != 0 && strncmp(at, "{node}", 6) != 0) {
			run.dir[used++] = *at++;
			continue;
		}
		if (at[1] == 'n' && !run.nodes)
			run_refuse("{node} in the directory needs --nodes N");
		used += (size_t)snprintf(run.dir + used, 16, "%d", at[1] == 'n' ? run.rank % (int)run.nodes : run.rank);
		at += 6;
	}
	while (used > 1 && run.dir[used - 1] == '/')
		used--;
	run.dir[used] = '\0';
}

static int by_host(const void *a, const void *b)
{
	int rank_a = *(const int *)a, rank_b = *(const int *)b;
	int order = strcmp(map.names[rank_a], map.names[rank_b]);

	return order ? order : rank_a - rank_b;
}

static int by_node(const void *a, const void *b)
{
	int rank_a = *(const int *)a, rank_b = *(const int *)b;

	return run_same_node(rank_a, rank_b) ? rank_a - rank_b : map.node[rank_a] - map.node[rank_b];
}

/* By name, not by shared memory: containers and namespaces on one machine can be separate clients. */
static void find_hosts(void)
{
	host_name mine = "";

	gethostname(mine, sizeof(mine) - 1);
	MPI_Allgather(mine, sizeof(mine), MPI_CHAR, map.names, sizeof(mine), MPI_CHAR, MPI_COMM_WORLD);
	for (int rank = 0; rank < run.nr_ranks; rank++)
		map.order[rank] = rank;
	qsort(map.order, (size_t)run.nr_ranks, sizeof(int), by_host);
	for (int i = 0; i < run.nr_ranks; i++) {
		int rank = map.order[i];

		if (i == 0 || strcmp(map.names[rank], map.names[map.order[i - 1]]) != 0)
			map.host_rank[run.nr_hosts++] = rank;
		map.node[rank] = run.nr_hosts - 1;
		map.ranks_here += strcmp(map.names[rank], mine) == 0;
	}
}

static void find_nodes(void)
{
	int width = 0;

	for (int rank = 0; run.nodes && rank < run.nr_ranks; rank++)
		map.node[rank] = rank % (int)run.nodes;
	qsort(map.order, (size_t)run.nr_ranks, sizeof(int), by_node);
	for (int i = 0; i < run.nr_ranks; i++) {
		if (i == 0 || !run_same_node(map.order[i], map.order[i - 1])) {
			run.nr_nodes++;
			width = 0;
		}
		if (++width > map.widest_node)
			map.widest_node = width;
		map.position[map.order[i]] = i;
	}
}

void run_place_ranks(void)
{
	size_t count = (size_t)run.nr_ranks;

	fill_in_dir();
	if (map.names)
		return;
	map.names = run_alloc(count, sizeof(host_name));
	map.host_rank = run_alloc(count, sizeof(int));
	map.node = run_alloc(count, sizeof(int));
	map.order = run_alloc(count, sizeof(int));
	map.position = run_alloc(count, sizeof(int));
	find_hosts();
	find_nodes();
}

const char *run_host_name(int host)
{
	return map.names[map.host_rank[host]];
}

int run_neighbour(int rank, int64_t hops)
{
	int64_t step = run.nr_nodes > 1 ? map.widest_node : 1;

	return map.order[(map.position[rank] + hops * step) % run.nr_ranks];
}

bool run_same_node(int rank_a, int rank_b)
{
	return map.node[rank_a] == map.node[rank_b];
}

int run_source_rank(void)
{
	return run_neighbour(run.rank, run.shift);
}
