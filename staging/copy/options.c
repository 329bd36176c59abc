/* Reads a transfer's options. stagectl has checked the words; this checks what only the job knows. */
#include "staging/copy/options.h"

#include <inttypes.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/cluster/job.h"
#include "staging/common/path.h"

#define DEFAULT_MAX_WRITERS 256

/* A member of struct options that is a bool, or a number of 32 or 64 bits, and its key in JSON. */
struct option_field {
	const char *key;
	size_t offset, size;
};

#define FIELD(member, key)                                                                   \
	{                                                                                    \
		key, offsetof(struct options, member), sizeof(((struct options *)0)->member) \
	}

static const struct option_field fields[] = {
	FIELD(verify, "verify"),
	FIELD(remove, "remove"),
	FIELD(atomic, "atomic"),
	FIELD(backup, "backup"),
	FIELD(overwrite, "overwrite"),
	FIELD(dereference, "dereference"),
	FIELD(dry_run, "dry_run"),
	FIELD(replicate, "replicate"),
	FIELD(delete, "delete"),
	FIELD(early, "early"),
	FIELD(hurried, "hurried"),
	FIELD(keeps_early, "keeps_early"),
	FIELD(run_pair, "run_pair"),
	FIELD(every_ns, "every_ns"),
	FIELD(round_ns, "round_ns"),
	FIELD(manifest, "manifest"),
	FIELD(after_failure, "after_failure"),
	FIELD(made_up_patterns, "made_up_patterns"),
	FIELD(unsaved_only, "unsaved_only"),
	FIELD(sweep, "sweep"),
	FIELD(bytes_per_s, "bwlimit"),
	FIELD(view, "view"),
	FIELD(origin, "origin"),
	FIELD(same_view, "same_view"),
	FIELD(conflict_mark, "conflict_mark"),
	FIELD(begun_ns, "begun_ns"),
	FIELD(again, "again"),
	FIELD(resumed, "resumed"),
	FIELD(last_pass, "last_pass"),
	FIELD(overtaken, "overtaken"),
	FIELD(overtaken_since_ns, "overtaken_since_ns"),
	FIELD(overtaken_until_ns, "overtaken_until_ns"),
};

static int64_t field_in_json(const struct option_field *field, const json_t *json)
{
	return field->size == sizeof(bool) ? json_get_bool(json, field->key) : json_get_int(json, field->key);
}

static int64_t field_get(const struct option_field *field, const struct options *options)
{
	const void *member = (const char *)options + field->offset;

	if (field->size == sizeof(bool))
		return *(const bool *)member;
	return field->size == sizeof(uint32_t) ? *(const uint32_t *)member : *(const int64_t *)member;
}

static void field_set(const struct option_field *field, struct options *options, int64_t value)
{
	void *member = (char *)options + field->offset;

	if (field->size == sizeof(bool))
		*(bool *)member = value;
	else if (field->size == sizeof(uint32_t))
		*(uint32_t *)member = (uint32_t)value;
	else
		*(int64_t *)member = value;
}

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

static json_t *lost_to_json(const bool *lost)
{
	json_t *nodes = json_array();

	for (uint32_t node = 0; node < job.nr_nodes; node++)
		if (lost[node])
			json_array_append_new(nodes, json_integer(node));
	return nodes;
}

int options_parse(json_t *json, struct options *options, struct reason *why)
{
	const int64_t max_writers = json_get_int(json, "max_writers");
	int err;

	*options = (struct options){
		.remove_late = json_get_bool(json, "dereference") || json_get_bool(json, "sources_overlap") ||
			       json_get_bool(json, "delete"),
		.lost = parse_lost(json_object_get(json, "lost")),
		.max_writers = max_writers > 0 ? MIN(max_writers, JOB_MAX_NODES) : DEFAULT_MAX_WRITERS,
		.umask = ~json_get_int(json, "umask_allows") & (S_IRWXG | S_IRWXO),
		.mount = json_get_bytes(json, "mount"),
		.probes = json_incref(json_object_get(json, "probes")),
		.json = json_incref(json),
		.rules = json_object_get(json, "rules"),
		.witnesses = json_object_get(json, "witnesses"),
		.links = json_object_get(json, "links"),
	};
	for (const struct option_field *field = fields; field < fields + ARRAY_SIZE(fields); field++)
		field_set(field, options, field_in_json(field, json));
	if (!options->mount || !path_valid(options->mount) || options->origin >= job.nr_nodes)
		return reason_set(why, -EPROTO,
				  "the request is malformed; is stagectl of the same release as stagefsd?");
	err = parse_place(json, options, why);
	return err ? err : options_parse_rules(options->rules, &options->filter, why);
}

json_t *options_dump(const struct options *options)
{
	json_t *json = json_copy(options->json);

	for (const struct option_field *field = fields; field < fields + ARRAY_SIZE(fields); field++) {
		const int64_t value = field_get(field, options);

		if (value != field_in_json(field, json))
			json_object_set_new(json, field->key,
					    field->size == sizeof(bool) ? json_boolean(value) : json_integer(value));
	}
	if (options->lost)
		json_object_set_new(json, "lost", lost_to_json(options->lost));
	if (options->probes)
		json_object_set(json, "probes", options->probes);
	return json;
}

void options_clear(struct options *options)
{
	filter_clear(&options->filter);
	free(options->mount);
	free(options->lost);
	json_decref(options->probes);
	json_decref(options->json);
}
