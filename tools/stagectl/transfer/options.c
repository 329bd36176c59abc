#include "tools/stagectl/transfer/options.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/paths.h"
#include "fs/base/text.h"
#include "staging/common/filter.h"
#include "staging/common/manifest.h"
#include "staging/common/view.h"
#include "tools/stagectl/transfer/lint.h"

#define RULES_MOST_BYTES (128 * KIB)
#define MOST_BAD_LINES 20

const struct command_option transfer_options[NR_TRANSFER_OPTIONS + 1] = {
	[OPT_INTO] = { "into", NULL, "put the sources inside DST, however many they are" },
	[OPT_MANIFEST] = { "manifest", "FILE", "take 'SOURCE TARGET' lines from FILE ('-' for standard input)" },
	[OPT_INCLUDE] = { "include", "PATTERN", "copy what matches, despite a later --exclude" },
	[OPT_EXCLUDE] = { "exclude", "PATTERN", "leave out what matches; patterns are rsync's" },
	[OPT_DEREFERENCE] = { "dereference", NULL, "copy what symbolic links lead to" },
	[OPT_DRY_RUN] = { "dry-run", NULL, "list what would be copied, and change nothing" },
	[OPT_VERIFY] = { "verify", NULL, "read each target back from the disk, and compare" },
	[OPT_ATOMIC] = { "atomic", NULL, "replace nothing until every file is flushed" },
	[OPT_BACKUP] = { "backup", NULL, "keep each replaced file as NAME.prev" },
	[OPT_OVERWRITE] = { "overwrite", NULL, "replace whatever is at the target, and keep no copy of it" },
	[OPT_REMOVE] = { "remove", NULL, "out: free each file on the mount once its copy is safe" },
	[OPT_DELETE] = { "delete", NULL, "out: remove from DST what the job had there and has removed or renamed" },
	[OPT_PLACE] = { "place", "RULE", "in: spread (default), node:N, block:K or cyclic" },
	[OPT_REPLICATE] = { "replicate", NULL, "in: also put a read-only copy on every node" },
	[OPT_BWLIMIT] = { "bwlimit", "RATE", "at most so many bytes a second over all nodes (500M)" },
	[OPT_MAX_WRITERS] = { "max-writers", "N", "out: at most N nodes write to the target (256)" },
	[OPT_ASYNC] = { "async", NULL, "print the transfer's ID, and return; see 'stagectl wait'" },
	[OPT_PROGRESS] = { "progress", NULL, "print a line of progress now and then, even to a log" },
	[OPT_JSON] = { "json", NULL, "print the result as JSON" },
};

static int take_rule(struct transfer_args *args, bool include, const char *pattern)
{
	json_t *rules = json_object_get(args->spec, "rules");
	struct reason why;

	args->rules_bytes += strlen(pattern);
	if (strlen(pattern) > PATTERN_MOST_BYTES || json_array_size(rules) == FILTER_MOST_RULES ||
	    args->rules_bytes > RULES_MOST_BYTES)
		return usage_error("the limits are %d patterns, %d bytes each and %s in all; use --manifest",
				   FILTER_MOST_RULES, PATTERN_MOST_BYTES, size_text(RULES_MOST_BYTES).text);
	if (lint_pattern(pattern, NULL, &why))
		return usage_error("%s", why.text);
	return json_array_append_new(rules,
				     json_pack("{s:b, s:o}", "include", include, "pattern", json_bytes(pattern)));
}

static int take_place(struct transfer_args *args, const char *rule)
{
	const char *kind = "block";
	uint64_t number = 1;
	int err = 0;

	if (!strcmp(rule, "spread")) {
		kind = rule;
	} else if (!strncmp(rule, "node:", strlen("node:"))) {
		kind = "node";
		err = parse_count(rule + strlen("node:"), UINT32_MAX, &number);
	} else if (!strncmp(rule, "block:", strlen("block:"))) {
		err = parse_count(rule + strlen("block:"), UINT32_MAX, &number) || !number;
	} else {
		err = strcmp(rule, "cyclic");
	}
	if (err)
		return usage_error("--place takes spread, node:N, block:K (K ranks a node) or cyclic, not '%s'", rule);
	json_object_set_new(args->spec, "place", json_string(kind));
	return json_object_set_new(args->spec, "place_number", json_integer((json_int_t)number));
}

static int take_rate(struct transfer_args *args, const char *rate)
{
	const size_t len = strlen(rate);
	char *size = xasprintf("%.*s", (int)(len > 2 && !strcmp(rate + len - 2, "/s") ? len - 2 : len), rate);
	uint64_t bytes;
	int err = parse_size(size, &bytes);

	free(size);
	if (err || !bytes || bytes > INT64_MAX)
		return usage_error("--bwlimit takes bytes a second, such as 500M or 1.5G, not '%s'", rate);
	return json_object_set_new(args->spec, "bwlimit", json_integer((json_int_t)bytes));
}

json_t *transfer_spec(struct transfer_args *args)
{
	if (!args->spec)
		args->spec = json_pack("{s:[]}", "rules");
	return args->spec;
}

int transfer_take_option(struct transfer_args *args, size_t index, const char *value)
{
	uint64_t count;

	transfer_spec(args);
	if (index == OPT_MANIFEST && args->manifest)
		return usage_error("--manifest can be given only once; join the files with cat");
	args->given[index] = true;
	switch (index) {
	case OPT_MANIFEST:
		args->manifest = value;
		return 0;
	case OPT_INCLUDE:
	case OPT_EXCLUDE:
		return take_rule(args, index == OPT_INCLUDE, value);
	case OPT_PLACE:
		return take_place(args, value);
	case OPT_BWLIMIT:
		return take_rate(args, value);
	case OPT_MAX_WRITERS:
		if (parse_count(value, INT32_MAX, &count) || !count)
			return usage_error("--max-writers takes a number of nodes from 1 up, not '%s'", value);
		return json_object_set_new(args->spec, "max_writers", json_integer((json_int_t)count));
	default:
		return 0;
	}
}

int transfer_check(const struct transfer_args *args, enum direction direction, int argc, char **argv)
{
	const bool *given = args->given;

	if (args->manifest && (argc || given[OPT_INTO]))
		return usage_error("--manifest names the sources and targets: give no others, and no --into");
	if (!args->manifest && argc < 2)
		return usage_error("a source and a target are needed");
	for (int i = 0; i < argc; i++)
		if (!*argv[i])
			return usage_error("a path is empty; is a variable not set?");
	if (given[OPT_REMOVE] && direction == DIRECTION_IN)
		return usage_error("--remove frees files on the mount, so it goes with 'out'; a stage-in never removes "
				   "its source");
	if (given[OPT_DELETE] && direction == DIRECTION_IN)
		return usage_error("--delete tidies the target of 'out'; a stage-in deletes nothing");
	if (given[OPT_PLACE] && direction == DIRECTION_OUT)
		return usage_error("--place goes with 'in'; a stage-out runs where the data lies");
	if (given[OPT_REPLICATE] && direction == DIRECTION_OUT)
		return usage_error("--replicate makes copies on the nodes, so it goes with 'in'");
	if (given[OPT_ASYNC] && given[OPT_DRY_RUN])
		return usage_error("--dry-run prints its list as it goes, so it cannot be --async");
	return 0;
}

/* Goes on after a bad line, so that all are named at once. Leaves the first in `refusal`. */
static void read_lines(const struct transfer_args *args, struct manifest *manifest, struct pair_list *list,
		       struct reason *refusal)
{
	unsigned int bad = 0;
	struct reason why;

	for (int got; (got = manifest_next(manifest, &why));) {
		if (got > 0 && !pairs_add(list, manifest->names[0], manifest->names[1], DIRECTION_EITHER, false,
					  manifest->line, &why))
			continue;
		if (!bad++)
			reason_set(refusal, 0, "%.200s: line %u: %.780s", args->manifest, manifest->line, why.text);
		failure("%s: line %u: %s", args->manifest, manifest->line, why.text);
		if ((got < 0 && got != -EINVAL) || bad == MOST_BAD_LINES)
			break;
	}
}

static void read_manifest(const struct transfer_args *args, struct pair_list *list, struct reason *refusal)
{
	struct manifest *manifest = xcalloc(1, sizeof(*manifest));

	manifest->file = strcmp(args->manifest, "-") ? path_open_stream(args->manifest, false) : stdin;
	if (manifest->file) {
		read_lines(args, manifest, list, refusal);
		fclose(manifest->file);
	} else {
		reason_set(refusal, 0, "cannot read the manifest %.800s: %s", args->manifest, path_strerror(-errno));
		failure("%s", refusal->text);
	}
	free(manifest);
}

int transfer_check_patterns(const struct transfer_args *args, const char *mount, struct reason *why)
{
	const json_t *rules = json_object_get(args->spec, "rules");
	int err = 0;

	for (size_t i = 0; !err && i < json_array_size(rules); i++) {
		char *pattern = json_get_bytes(json_array_get(rules, i), "pattern");

		err = lint_pattern(pattern, mount, why);
		free(pattern);
	}
	return err;
}

void transfer_gather_pairs(struct transfer_args *args, enum direction direction, int argc, char **argv,
			   struct pair_list *list, struct reason *refusal)
{
	bool overlap = false;
	struct reason why;

	if (args->manifest)
		read_manifest(args, list, refusal);
	if (refusal->text[0] && direction == DIRECTION_OUT && !args->given[OPT_DRY_RUN])
		pairs_add_unknown(list);
	for (int i = 0; i < argc - 1; i++) {
		if (pairs_add(list, argv[i], argv[argc - 1], direction, args->given[OPT_INTO] || argc > 2, 0, &why) &&
		    !refusal->text[0]) {
			*refusal = why;
			failure("%s", why.text);
		}
	}
	if (!refusal->text[0] &&
	    (transfer_check_patterns(args, list->mount, refusal) || pairs_check(list, &overlap, refusal) ||
	     (args->manifest && args->given[OPT_BACKUP] && pairs_check_backups(list, refusal))))
		failure("%s%s%s", args->manifest ? args->manifest : "", args->manifest ? ": " : "", refusal->text);
	json_object_set_new(transfer_spec(args), "sources_overlap", json_boolean(overlap));
}

void transfer_complete_spec(struct transfer_args *args, const struct pair_list *list)
{
	static const struct {
		size_t option;
		const char *key;
	} flags[] = { { OPT_MANIFEST, "manifest" }, { OPT_VERIFY, "verify" },	    { OPT_REMOVE, "remove" },
		      { OPT_ATOMIC, "atomic" },	    { OPT_BACKUP, "backup" },	    { OPT_DEREFERENCE, "dereference" },
		      { OPT_DRY_RUN, "dry_run" },   { OPT_REPLICATE, "replicate" }, { OPT_OVERWRITE, "overwrite" },
		      { OPT_DELETE, "delete" } };
	const char *run_pair = getenv(RUN_PAIR_VARIABLE);
	const mode_t mask = umask(0);

	umask(mask);
	transfer_spec(args);
	json_object_set_new(args->spec, "umask_allows", json_integer(ACCESSPERMS & ~mask));
	for (size_t i = 0; i < ARRAY_SIZE(flags); i++)
		json_object_set_new(args->spec, flags[i].key, json_boolean(args->given[flags[i].option]));
	json_object_set_new(args->spec, "after_failure", json_boolean(getenv(AFTER_FAILURE_VARIABLE)));
	json_object_set_new(args->spec, "made_up_patterns", json_boolean(getenv(MADE_UP_PATTERNS_VARIABLE)));
	json_object_set_new(args->spec, "run_pair", json_integer(run_pair ? strtoll(run_pair, NULL, 10) : 0));
	json_object_set_new(args->spec, "mount", json_bytes(list->mount));
	json_object_set_new(args->spec, "view", json_integer((json_int_t)view_of_mounts()));
	json_object_set(args->spec, "links", list->links);
	json_object_set(args->spec, "witnesses", list->witnesses);
}
