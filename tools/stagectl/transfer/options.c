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

const struct command_option transfer_options[NR_OPTIONS + 1] = {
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
	[OPT_PLACE] = { "place", "RULE", "in: spread (default), node:N, block:K or cyclic" },
	[OPT_REPLICATE] = { "replicate", NULL, "in: also put a read-only copy on every node" },
	[OPT_BWLIMIT] = { "bwlimit", "RATE", "at most so many bytes a second over all nodes (500M)" },
	[OPT_MAX_WRITERS] = { "max-writers", "N", "out: at most N nodes write to the target (256)" },
	[OPT_ASYNC] = { "async", NULL, "print the transfer's ID, and return; see 'stagectl wait'" },
	[OPT_PROGRESS] = { "progress", NULL, "print a line of progress now and then, even to a log" },
	[OPT_JSON] = { "json", NULL, "print the result as JSON" },
};

struct transfer_args typed;

static int take_rule(bool include, const char *pattern)
{
	json_t *rules = json_object_get(typed.spec, "rules");
	struct reason why;

	typed.rules_bytes += strlen(pattern);
	if (strlen(pattern) > PATTERN_MOST_BYTES || json_array_size(rules) == FILTER_MOST_RULES ||
	    typed.rules_bytes > RULES_MOST_BYTES)
		return usage_error("the limits are %d patterns, %d bytes each and %s in all; use --manifest",
				   FILTER_MOST_RULES, PATTERN_MOST_BYTES, size_text(RULES_MOST_BYTES).text);
	if (lint_pattern(pattern, NULL, &why))
		return usage_error("%s", why.text);
	return json_array_append_new(rules,
				     json_pack("{s:b, s:o}", "include", include, "pattern", json_bytes(pattern)));
}

static int take_place(const char *rule)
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
	json_object_set_new(typed.spec, "place", json_string(kind));
	return json_object_set_new(typed.spec, "place_number", json_integer((json_int_t)number));
}

static int take_rate(const char *rate)
{
	const size_t len = strlen(rate);
	char *size = xasprintf("%.*s", (int)(len > 2 && !strcmp(rate + len - 2, "/s") ? len - 2 : len), rate);
	uint64_t bytes;
	int err = parse_size(size, &bytes);

	free(size);
	if (err || !bytes || bytes > INT64_MAX)
		return usage_error("--bwlimit takes bytes a second, such as 500M or 1.5G, not '%s'", rate);
	return json_object_set_new(typed.spec, "bwlimit", json_integer((json_int_t)bytes));
}

json_t *transfer_spec(void)
{
	if (!typed.spec)
		typed.spec = json_pack("{s:[]}", "rules");
	return typed.spec;
}

int transfer_take_option(size_t index, const char *value)
{
	uint64_t count;

	transfer_spec();
	if (index == OPT_MANIFEST && typed.manifest)
		return usage_error("--manifest can be given only once; join the files with cat");
	typed.given[index] = true;
	switch (index) {
	case OPT_MANIFEST:
		typed.manifest = value;
		return 0;
	case OPT_INCLUDE:
	case OPT_EXCLUDE:
		return take_rule(index == OPT_INCLUDE, value);
	case OPT_PLACE:
		return take_place(value);
	case OPT_BWLIMIT:
		return take_rate(value);
	case OPT_MAX_WRITERS:
		if (parse_count(value, INT32_MAX, &count) || !count)
			return usage_error("--max-writers takes a number of nodes from 1 up, not '%s'", value);
		return json_object_set_new(typed.spec, "max_writers", json_integer((json_int_t)count));
	default:
		return 0;
	}
}

int transfer_check(enum direction direction, int argc, char **argv)
{
	const bool *given = typed.given;

	if (typed.manifest && (argc || given[OPT_INTO]))
		return usage_error("--manifest names the sources and targets: give no others, and no --into");
	if (!typed.manifest && argc < 2)
		return usage_error("a source and a target are needed");
	for (int i = 0; i < argc; i++)
		if (!*argv[i])
			return usage_error("a path is empty; is a variable not set?");
	if (given[OPT_REMOVE] && direction == DIRECTION_IN)
		return usage_error("--remove frees files on the mount, so it goes with 'out'; a stage-in never removes "
				   "its source");
	if (given[OPT_PLACE] && direction == DIRECTION_OUT)
		return usage_error("--place goes with 'in'; a stage-out runs where the data lies");
	if (given[OPT_REPLICATE] && direction == DIRECTION_OUT)
		return usage_error("--replicate makes copies on the nodes, so it goes with 'in'");
	if (given[OPT_ASYNC] && given[OPT_DRY_RUN])
		return usage_error("--dry-run prints its list as it goes, so it cannot be --async");
	return 0;
}

/* Goes on after a bad line, so that all are named at once. Leaves the first in `refusal`. */
static void read_lines(struct manifest *manifest, struct pair_list *list, struct reason *refusal)
{
	unsigned int bad = 0;
	struct reason why;

	for (int got; (got = manifest_next(manifest, &why));) {
		if (got > 0 && !pairs_add(list, manifest->names[0], manifest->names[1], DIRECTION_EITHER, false,
					  manifest->line, &why))
			continue;
		if (!bad++)
			reason_set(refusal, 0, "%.200s: line %u: %.780s", typed.manifest, manifest->line, why.text);
		failure("%s: line %u: %s", typed.manifest, manifest->line, why.text);
		if ((got < 0 && got != -EINVAL) || bad == MOST_BAD_LINES)
			break;
	}
}

static void read_manifest(struct pair_list *list, struct reason *refusal)
{
	struct manifest *manifest = xcalloc(1, sizeof(*manifest));

	manifest->file = strcmp(typed.manifest, "-") ? path_open_stream(typed.manifest, false) : stdin;
	if (manifest->file) {
		read_lines(manifest, list, refusal);
		fclose(manifest->file);
	} else {
		reason_set(refusal, 0, "cannot read the manifest %.800s: %s", typed.manifest, path_strerror(-errno));
		failure("%s", refusal->text);
	}
	free(manifest);
}

static int check_rules(const char *mount, struct reason *why)
{
	const json_t *rules = json_object_get(typed.spec, "rules");
	int err = 0;

	for (size_t i = 0; !err && i < json_array_size(rules); i++) {
		char *pattern = json_get_bytes(json_array_get(rules, i), "pattern");

		err = lint_pattern(pattern, mount, why);
		free(pattern);
	}
	return err;
}

void transfer_gather_pairs(enum direction direction, int argc, char **argv, struct pair_list *list,
			   struct reason *refusal)
{
	bool overlap = false;
	struct reason why;

	if (typed.manifest)
		read_manifest(list, refusal);
	if (refusal->text[0] && direction == DIRECTION_OUT && !typed.given[OPT_DRY_RUN])
		pairs_add_unknown(list);
	for (int i = 0; i < argc - 1; i++) {
		if (pairs_add(list, argv[i], argv[argc - 1], direction, typed.given[OPT_INTO] || argc > 2, 0, &why) &&
		    !refusal->text[0]) {
			*refusal = why;
			failure("%s", why.text);
		}
	}
	if (!refusal->text[0] && (check_rules(list->mount, refusal) || pairs_check(list, &overlap, refusal) ||
				  (typed.manifest && typed.given[OPT_BACKUP] && pairs_check_backups(list, refusal))))
		failure("%s%s%s", typed.manifest ? typed.manifest : "", typed.manifest ? ": " : "", refusal->text);
	json_object_set_new(transfer_spec(), "sources_overlap", json_boolean(overlap));
}

void transfer_complete_spec(const struct pair_list *list)
{
	static const struct {
		size_t option;
		const char *key;
	} flags[] = { { OPT_MANIFEST, "manifest" }, { OPT_VERIFY, "verify" },	    { OPT_REMOVE, "remove" },
		      { OPT_ATOMIC, "atomic" },	    { OPT_BACKUP, "backup" },	    { OPT_DEREFERENCE, "dereference" },
		      { OPT_DRY_RUN, "dry_run" },   { OPT_REPLICATE, "replicate" }, { OPT_OVERWRITE, "overwrite" } };
	const mode_t mask = umask(0);

	umask(mask);
	json_object_set_new(typed.spec, "umask_allows", json_integer(ACCESSPERMS & ~mask));
	for (size_t i = 0; i < ARRAY_SIZE(flags); i++)
		json_object_set_new(typed.spec, flags[i].key, json_boolean(typed.given[flags[i].option]));
	json_object_set_new(typed.spec, "after_failure", json_boolean(getenv(AFTER_FAILURE_VARIABLE)));
	json_object_set_new(typed.spec, "mount", json_bytes(list->mount));
	json_object_set_new(typed.spec, "view", json_integer((json_int_t)view_of_mounts()));
	json_object_set(typed.spec, "links", list->links);
	json_object_set(typed.spec, "witnesses", list->witnesses);
}
