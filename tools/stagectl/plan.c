#include "tools/stagectl/plan.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "fs/control/startup.h"
#include "fs/job/address.h"
#include "tools/stagectl/command.h"

static const char *host_of(const json_t *nodes, size_t n)
{
	return json_get_word(json_array_get(nodes, n), "host");
}

/* Warnings that differ only in their digits are one: the stores of --nodes differ by {node}. */
static char *without_digits(const char *text)
{
	char *key = xstrdup(text), *end = key;

	for (; *text; text++)
		if (*text < '0' || *text > '9')
			*end++ = *text;
	*end = '\0';
	return key;
}

void plan_warn(const json_t *nodes)
{
	json_t *groups = json_object(), *node, *text, *group;
	const char *name;
	size_t n, i;

	json_array_foreach(nodes, n, node)
		json_array_foreach(json_object_get(node, "warnings"), i, text) {
			char *key = without_digits(json_is_string(text) ? json_string_value(text) : "");

			if (!json_object_get(groups, key))
				json_object_set_new(groups, key, json_pack("{s:i, s:O}", "node", (int)n, "text", text));
			group = json_object_get(groups, key);
			json_object_set_new(group, "count", json_integer(json_get_int(group, "count") + 1));
			free(key);
		}
	json_object_foreach(groups, name, group) {
		char *words = json_get_bytes(group, "text"), others[32] = "";

		n = (size_t)json_get_int(group, "node");
		if (json_get_int(group, "count") > 1)
			snprintf(others, sizeof(others), " and %d more", (int)json_get_int(group, "count") - 1);
		warning("node %zu (%s)%s: %s", n, host_of(nodes, n), others, words ? words : "");
		free(words);
	}
	json_decref(groups);
}

int plan_check_mounts(const json_t *nodes)
{
	json_t *taken = json_object(), *node;
	int status = 0;
	size_t n;

	json_array_foreach(nodes, n, node) {
		char *key = xasprintf("%s %s", json_get_word(node, "mount_namespace"), json_get_word(node, "mount"));

		if (!status && json_object_get(taken, key)) {
			size_t other = (size_t)json_get_int(taken, key);
			char *mount = json_get_bytes(node, "mount");

			status = failure("node %zu (%s) and node %zu (%s) are one host, and would both mount on %s; "
					 "name each host once, or put {node} in --mount",
					 other, host_of(nodes, other), n, host_of(nodes, n), mount);
			free(mount);
		}
		json_object_set_new(taken, key, json_integer((json_int_t)n));
		free(key);
	}
	json_decref(taken);
	return status;
}

static bool on_one_host(const json_t *nodes)
{
	const char *first = json_get_word(json_array_get(nodes, 0), "network_namespace");

	for (size_t n = 1; n < json_array_size(nodes); n++)
		if (strcmp(json_get_word(json_array_get(nodes, n), "network_namespace"), first) != 0)
			return false;
	return true;
}

static struct address_list addresses_of(const json_t *node)
{
	const json_t *texts = json_object_get(node, "addresses"), *text;
	struct address_list list = { .items = xcalloc(json_array_size(texts), sizeof(struct address)) };
	size_t i;

	json_array_foreach(texts, i, text)
		list.count +=
			json_is_string(text) && address_parse(json_string_value(text), &list.items[list.count]) == 0;
	return list;
}

static int choose_addresses(json_t *nodes)
{
	size_t count = json_array_size(nodes), *chosen = xcalloc(count, sizeof(*chosen));
	struct address_list *lists = xcalloc(count, sizeof(*lists));
	int status = 0;

	for (size_t n = 0; n < count && !status; n++) {
		lists[n] = addresses_of(json_array_get(nodes, n));
		if (lists[n].count == 0)
			status = failure("node %zu (%s): it has no network address that other hosts could reach; bring "
					 "an interface up",
					 n, host_of(nodes, n));
	}
	if (!status)
		addresses_choose(lists, count, chosen);
	for (size_t n = 0; n < count; n++) {
		if (!status)
			json_object_set_new(json_array_get(nodes, n), "address",
					    json_string(address_text(&lists[n].items[chosen[n]]).text));
		free(lists[n].items);
	}
	free(lists);
	free(chosen);
	return status;
}

int plan_addresses(json_t *nodes)
{
	json_t *node;
	size_t n;

	if (!on_one_host(nodes))
		return choose_addresses(nodes);
	json_array_foreach(nodes, n, node)
		json_object_set_new(node, "address", json_string(LOOPBACK_ADDRESS));
	return 0;
}

/* Whether `a` is the better store to resume: one that is not in use, and then the newer. */
static bool is_better(const json_t *a, const json_t *b)
{
	if (!b || json_get_bool(a, "in_use") != json_get_bool(b, "in_use"))
		return !b || json_get_bool(b, "in_use");
	return json_get_int(a, "started_ns") > json_get_int(b, "started_ns");
}

static bool same_job(const json_t *a, const json_t *b)
{
	return strcmp(json_get_word(a, "job_id"), json_get_word(b, "job_id")) == 0;
}

/* The best of the stores that lie where their node is, leaving out the job of `except`; else NULL. */
static const json_t *best_kept(const json_t *nodes, const json_t *except, size_t *holder)
{
	const json_t *best = NULL, *node, *kept;
	size_t n, i;

	json_array_foreach(nodes, n, node)
		json_array_foreach(json_object_get(node, "kept"), i, kept)
			if (json_get_int(kept, "node") == (int64_t)n && !(except && same_job(kept, except)) &&
			    is_better(kept, best)) {
				best = kept;
				*holder = n;
			}
	return best;
}

static int refuse_missing(const json_t *nodes, size_t n, const json_t *wanted)
{
	const json_t *node = json_array_get(nodes, n), *other = json_array_get(json_object_get(node, "kept"), 0);
	char *store = json_get_bytes(node, "store");

	if (other && json_get_int(other, "node") != (int64_t)n && (!wanted || same_job(other, wanted)))
		failure("node %zu (%s): %s has no kept store for this node, but has that of node %d; give the hosts in "
			"their first order",
			n, host_of(nodes, n), store, (int)json_get_int(other, "node"));
	else if (wanted)
		failure("node %zu (%s): its part of the kept job is missing from %s; give the same hosts and --store "
			"as then",
			n, host_of(nodes, n), store);
	else
		failure("node %zu (%s): nothing to resume: %s has no store that was kept for this --mount; give the "
			"same --mount and --store as then, or leave out --resume",
			n, host_of(nodes, n), store);
	free(store);
	return EXIT_FAILED;
}

static int assign_folder(json_t *nodes, size_t n, const json_t *wanted)
{
	json_t *node = json_array_get(nodes, n), *kept;
	size_t i;

	json_array_foreach(json_object_get(node, "kept"), i, kept) {
		char *error;

		if (!same_job(kept, wanted) || json_get_int(kept, "node") != (int64_t)n)
			continue;
		if (json_get_bool(kept, "in_use"))
			return failure("node %zu (%s): its store is in use by a daemon that still runs; stop that job "
				       "with 'stagectl down --keep'",
				       n, host_of(nodes, n));
		error = json_get_bytes(kept, "error");
		if (!error)
			return json_object_set(node, "folder", json_object_get(kept, "path"));
		failure("node %zu (%s): %s", n, host_of(nodes, n), error);
		free(error);
		return EXIT_FAILED;
	}
	return refuse_missing(nodes, n, wanted);
}

static void warn_of_kept(const json_t *nodes, const json_t *except)
{
	size_t n = 0;
	const json_t *kept = best_kept(nodes, except, &n);
	char *path;

	if (!kept || json_get_bool(kept, "in_use"))
		return;
	path = json_get_bytes(kept, "path");
	warning("node %zu (%s): an earlier job with this --mount kept its stores, such as %s; they are left alone, "
		"%s",
		n, host_of(nodes, n), path, except ? "for a later --resume" : "and --resume opens them");
	free(path);
}

int plan_stores(json_t *nodes, bool resume, uint8_t *job_id)
{
	size_t holder = 0, count = json_array_size(nodes);
	const json_t *wanted = resume ? best_kept(nodes, NULL, &holder) : NULL;
	int status = 0;

	if (!resume)
		randombytes_buf(job_id, JOB_ID_BYTES);
	else if (!wanted || !json_get_hex(wanted, "job_id", job_id, JOB_ID_BYTES))
		return refuse_missing(nodes, 0, NULL);
	else if (json_get_int(wanted, "nr_nodes") != (int64_t)count)
		return failure(
			"node %zu (%s): the kept job had %d nodes, not %zu; give the same --nodes or --hosts as then",
			holder, host_of(nodes, holder), (int)json_get_int(wanted, "nr_nodes"), count);
	for (size_t n = 0; resume && !status && n < count; n++)
		status = assign_folder(nodes, n, wanted);
	if (!status)
		warn_of_kept(nodes, wanted);
	return status;
}
