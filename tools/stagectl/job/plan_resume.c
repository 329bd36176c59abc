/* Which kept job `up --resume` opens, and which host becomes which of its nodes. */
#include <stdlib.h>
#include <string.h>

#include "fs/control/startup.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/job/plan.h"

#define RESCUE_ADVICE "'stagectl rescue' copies out the files that can still be read"

static const char *host_of(const json_t *hosts, size_t n)
{
	return json_get_word(json_array_get(hosts, n), "host");
}

static void note_row(json_t *jobs, const json_t *row, size_t holder)
{
	static const char *const flags[] = { "in_use", "starting", "removing" };
	const char *id = json_get_word(row, "job_id");
	char number[24];
	json_t *old_job;

	if (!json_object_get(jobs, id))
		json_object_set_new(jobs, id,
				    json_pack("{s:O, s:i, s:{}}", "row", row, "holder", (int)holder, "nodes"));
	old_job = json_object_get(jobs, id);
	for (size_t i = 0; i < ARRAY_SIZE(flags); i++)
		if (json_get_bool(row, flags[i]))
			json_object_set_new(old_job, flags[i], json_true());
	snprintf(number, sizeof(number), "%lld", (long long)json_get_int(row, "node"));
	if (!json_object_get(row, "error"))
		json_object_set_new(json_object_get(old_job, "nodes"), number, json_true());
}

/* By ID: one "row" and its "holder", the "nodes" that have a sound store, and what is true of any of its stores. */
static json_t *list_jobs(const json_t *hosts)
{
	json_t *jobs = json_object(), *host, *row;
	size_t n, i;

	json_array_foreach(hosts, n, host)
		json_array_foreach(json_object_get(host, "kept"), i, row)
			note_row(jobs, row, n);
	return jobs;
}

static const json_t *row_of(const json_t *old_job)
{
	return json_object_get(old_job, "row");
}

/* What a killed `up` or `down` left must not hide an older job that was kept. */
static bool is_leftover(const json_t *old_job)
{
	const bool whole = (int64_t)json_object_size(json_object_get(old_job, "nodes")) ==
			   json_get_int(row_of(old_job), "nr_nodes");

	return !json_get_bool(old_job, "in_use") &&
	       (json_get_bool(old_job, "starting") || (json_get_bool(old_job, "removing") && !whole));
}

/* Whether `a` is the better job to resume: one that is not in use, and then the newer. */
static bool is_better(const json_t *a, const json_t *b)
{
	if (!b || json_get_bool(a, "in_use") != json_get_bool(b, "in_use"))
		return !b || json_get_bool(b, "in_use");
	return json_get_int(row_of(a), "started_ns") > json_get_int(row_of(b), "started_ns");
}

static const json_t *best_job(json_t *jobs, const char *except, bool leftover)
{
	const json_t *best = NULL, *old_job;
	const char *id;

	json_object_foreach(jobs, id, old_job)
		if (!(except && strcmp(id, except) == 0) && is_leftover(old_job) == leftover &&
		    is_better(old_job, best))
			best = old_job;
	return best;
}

static void warn_of(const json_t *hosts, const json_t *old_job, const char *what, const char *advice)
{
	char *path = json_get_bytes(row_of(old_job), "path");

	warning("node %d (%s): %s, such as %s; they are left alone, %s", (int)json_get_int(row_of(old_job), "node"),
		host_of(hosts, (size_t)json_get_int(old_job, "holder")), what, path, advice);
	free(path);
}

void plan_warn_of_old_stores(const json_t *hosts, const char *except)
{
	json_t *jobs = list_jobs(hosts);
	const json_t *old_job = best_job(jobs, except, false), *leftover = best_job(jobs, except, true);

	if (old_job && !json_get_bool(old_job, "in_use"))
		warn_of(hosts, old_job, "an earlier job with this --mount kept its stores",
			except ? "for a later --resume" : "and --resume opens them");
	if (leftover)
		warn_of(hosts, leftover,
			json_get_bool(leftover, "starting")
				? "a job that was killed while it started left folders"
				: "a job that was killed while 'down' removed it left folders",
			"and you may remove them");
	json_decref(jobs);
}

json_t *find_store_row(const json_t *host, const char *job_id, int64_t node)
{
	json_t *found = NULL, *row;
	size_t i;

	json_array_foreach(json_object_get(host, "kept"), i, row)
		if (json_get_int(row, "node") == node && strcmp(json_get_word(row, "job_id"), job_id) == 0 &&
		    (!found || json_object_get(found, "error")))
			found = row;
	return found;
}

struct assignment {
	json_t *hosts;
	const char *job_id;
	size_t count;
	size_t *holders; /* by node: 1 + the index of its host, or 0 */
};

static bool is_open_to(const struct assignment *assignment, const json_t *row)
{
	const uint64_t node = (uint64_t)json_get_int(row, "node");

	return strcmp(json_get_word(row, "job_id"), assignment->job_id) == 0 && node < assignment->count &&
	       !assignment->holders[node];
}

/* Hosts may share a directory, and so have a choice. Those that have none go first. */
enum turn {
	TURN_NO_CHOICE,
	TURN_AS_TYPED,
	TURN_ANY,
	NR_TURNS,
};

static void assign_host(struct assignment *assignment, size_t n, enum turn turn)
{
	json_t *host = json_array_get(assignment->hosts, n), *row;
	int64_t node = -1;
	size_t i;

	json_array_foreach(json_object_get(host, "kept"), i, row) {
		const int64_t number = json_get_int(row, "node");

		if (!is_open_to(assignment, row) || (turn == TURN_AS_TYPED && number != (int64_t)n))
			continue;
		if (turn == TURN_NO_CHOICE && node >= 0 && node != number)
			return;
		if (node < 0)
			node = number;
	}
	if (node < 0)
		return;
	assignment->holders[node] = n + 1;
	json_object_set(host, "row", find_store_row(host, assignment->job_id, node));
}

/* `node` is negative if no job was found at all. */
static int refuse_missing(const json_t *hosts, size_t n, int64_t node)
{
	const json_t *host = json_array_get(hosts, n);
	char *store = json_get_bytes(host, "store"), *error = json_get_bytes(host, "store_error");

	if (node >= 0 && error)
		failure("node %d (%s): its part of the kept job is missing: %s. If it is gone for good, " RESCUE_ADVICE,
			(int)node, host_of(hosts, n), error);
	else if (node >= 0)
		failure("node %d (%s): its part of the kept job is missing from %s; give the same hosts and --store as "
			"then. If it is gone for good, " RESCUE_ADVICE,
			(int)node, host_of(hosts, n), store);
	else if (error)
		failure("node %zu (%s): %s", n, host_of(hosts, n), error);
	else
		failure("node %zu (%s): nothing to resume: %s has no store that was kept for this --mount; give the "
			"same --mount and --store as then, or leave out --resume",
			n, host_of(hosts, n), store);
	free(error);
	free(store);
	return EXIT_FAILED;
}

static int check_row(const json_t *host)
{
	const json_t *row = json_object_get(host, "row");
	const int node = (int)json_get_int(row, "node");
	char *error;

	if (json_get_bool(row, "in_use"))
		return failure("node %d (%s): its store is in use by a daemon that still runs; if that is stopped, let "
			       "it go on, or end its job with 'stagectl down --keep --force'",
			       node, json_get_word(host, "host"));
	error = json_get_bytes(row, "error");
	if (!error)
		return 0;
	failure("node %d (%s): %s%s", node, json_get_word(host, "host"), error,
		json_get_bool(row, "damaged") && !strstr(error, "rescue") ? "; " RESCUE_ADVICE : "");
	free(error);
	return EXIT_FAILED;
}

static int check_assignment(const struct assignment *assignment)
{
	size_t n = 0, node = 0;

	for (size_t i = 0; i < assignment->count; i++)
		if (check_row(json_array_get(assignment->hosts, i)) != 0)
			return EXIT_FAILED;
	while (n < assignment->count && json_object_get(json_array_get(assignment->hosts, n), "row"))
		n++;
	if (n == assignment->count)
		return 0;
	while (assignment->holders[node])
		node++;
	return refuse_missing(assignment->hosts, n, (int64_t)(assignment->holders[n] ? node : n));
}

static int assign_hosts(json_t *hosts, const char *job_id)
{
	const size_t count = json_array_size(hosts);
	struct assignment assignment = { hosts, job_id, count, xcalloc(count, sizeof(size_t)) };
	int status;

	for (enum turn turn = 0; turn < NR_TURNS; turn++)
		for (size_t n = 0; n < count; n++)
			if (!json_object_get(json_array_get(hosts, n), "row"))
				assign_host(&assignment, n, turn);
	status = check_assignment(&assignment);
	free(assignment.holders);
	return status;
}

/* Borrowed from `hosts`, or NULL. */
static const json_t *best_row(const json_t *hosts)
{
	json_t *jobs = list_jobs(hosts);
	const json_t *row = row_of(best_job(jobs, NULL, false));

	json_decref(jobs);
	return row;
}

int64_t plan_count_kept_nodes(const json_t *hosts)
{
	return json_get_int(best_row(hosts), "nr_nodes");
}

const char *plan_job_to_resume(const json_t *hosts)
{
	const json_t *row = best_row(hosts);

	return json_get_int(row, "nr_nodes") == (int64_t)json_array_size(hosts) ? json_get_word(row, "job_id") : NULL;
}

int plan_resume(json_t *hosts, uint8_t *job_id)
{
	json_t *jobs = list_jobs(hosts);
	const json_t *old_job = best_job(jobs, NULL, false), *row = row_of(old_job);
	const size_t count = json_array_size(hosts);
	int status;

	if (!old_job || !json_get_hex(row, "job_id", job_id, JOB_ID_BYTES))
		status = refuse_missing(hosts, 0, -1);
	else if (json_get_int(row, "nr_nodes") != (int64_t)count)
		status = failure(
			"node %d (%s): the kept job had %d nodes, not %zu; give the same --nodes or --hosts as "
			"then%s",
			(int)json_get_int(row, "node"), host_of(hosts, (size_t)json_get_int(old_job, "holder")),
			(int)json_get_int(row, "nr_nodes"), count,
			json_get_int(row, "nr_nodes") > (int64_t)count ? ". If one is gone for good, " RESCUE_ADVICE
								       : "");
	else
		status = assign_hosts(hosts, json_get_word(row, "job_id"));
	plan_warn_of_old_stores(hosts, json_get_word(row, "job_id"));
	json_decref(jobs);
	return status;
}
