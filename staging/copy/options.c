/* Reads a transfer's options. stagectl has checked the words; this checks what only the job knows. */
#include "staging/copy/options.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/cluster/job.h"
#include "staging/common/path.h"

#define DEFAULT_MAX_WRITERS 256

static int parse_place(const json_t *json, struct options *options, struct reason *why)
{
	const char *place = json_get_word(json, "place");

	options->place = !strcmp(place, "node") ? PLACE_NODE : !strcmp(place, "block") ? PLACE_BLOCK : PLACE_SPREAD;
	options->place_number = json_get_int(json, "place_number");
	if (options->place == PLACE_NODE && options->place_number >= job.nr_nodes)
		return reason_set(why, -EINVAL, "--place node:%" PRIu64 ": this job's nodes are numbered 0 to %" PRIu32,
				  options->place_number, job.nr_nodes - 1);
	if (options->place == PLACE_BLOCK && !options->place_number)
		return reason_set(why, -EINVAL, "--place block:K needs at least one rank a node");
	return 0;
}

int options_parse_rules(const json_t *rules, struct filter *filter, struct reason *why)
{
	for (size_t i = 0; i < json_array_size(rules); i++) {
		const json_t *rule = json_array_get(rules, i);
		char *pattern = json_get_bytes(rule, "pattern");
		int err = pattern ? filter_add(filter, json_get_bool(rule, "include"), pattern) : -EINVAL;

		free(pattern);
		if (err)
			return reason_set(why, err, "pattern %zu is malformed", i + 1);
	}
	return 0;
}

static bool *parse_lost(const json_t *nodes)
{
	bool *lost = json_array_size(nodes) ? xcalloc(job.nr_nodes, sizeof(*lost)) : NULL;

	for (size_t i = 0; lost && i < json_array_size(nodes); i++)
		lost[(uint64_t)json_integer_value(json_array_get(nodes, i)) % job.nr_nodes] = true;
	return lost;
}

int options_parse(const json_t *json, struct options *options, struct reason *why)
{
	const int64_t max_writers = json_get_int(json, "max_writers");
	int err;

	*options = (struct options){
		.verify = json_get_bool(json, "verify"),
		.remove = json_get_bool(json, "remove"),
		.atomic = json_get_bool(json, "atomic"),
		.backup = json_get_bool(json, "backup"),
		.overwrite = json_get_bool(json, "overwrite"),
		.after_failure = json_get_bool(json, "after_failure"),
		.dereference = json_get_bool(json, "dereference"),
		.dry_run = json_get_bool(json, "dry_run"),
		.replicate = json_get_bool(json, "replicate"),
		.remove_late = json_get_bool(json, "dereference") || json_get_bool(json, "sources_overlap"),
		.unsaved_only = json_get_bool(json, "unsaved_only"),
		.sweep = json_get_bool(json, "sweep"),
		.again = json_get_bool(json, "again"),
		.last_pass = json_get_bool(json, "last_pass"),
		.lost = parse_lost(json_object_get(json, "lost")),
		.resumed = json_get_bool(json, "resumed"),
		.begun_ns = json_get_int(json, "begun_ns"),
		.overtaken = json_get_bool(json, "overtaken"),
		.overtaken_since_ns = json_get_int(json, "overtaken_since_ns"),
		.overtaken_until_ns = json_get_int(json, "overtaken_until_ns"),
		.bytes_per_s = json_get_int(json, "bwlimit"),
		.max_writers = max_writers > 0 ? MIN(max_writers, JOB_MAX_NODES) : DEFAULT_MAX_WRITERS,
		.origin = json_get_int(json, "origin"),
		.conflict_mark = json_get_int(json, "conflict_mark"),
		.umask = ~json_get_int(json, "umask_allows") & (S_IRWXG | S_IRWXO),
		.mount = json_get_bytes(json, "mount"),
	};
	if (!options->mount || !path_valid(options->mount) || options->origin >= job.nr_nodes)
		return reason_set(why, -EPROTO,
				  "the request is malformed; is stagectl of the same release as stagefsd?");
	err = parse_place(json, options, why);
	return err ? err : options_parse_rules(json_object_get(json, "rules"), &options->filter, why);
}

void options_clear(struct options *options)
{
	filter_clear(&options->filter);
	free(options->mount);
	free(options->lost);
	options->mount = NULL;
	options->lost = NULL;
}
