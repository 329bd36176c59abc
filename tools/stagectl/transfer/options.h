/* The options and operands of in and out. */
#ifndef STAGEFS_STAGECTL_TRANSFER_OPTIONS_H
#define STAGEFS_STAGECTL_TRANSFER_OPTIONS_H

#include "tools/stagectl/command.h"
#include "tools/stagectl/transfer/pairs.h"

enum {
	OPT_INTO,
	OPT_MANIFEST,
	OPT_INCLUDE,
	OPT_EXCLUDE,
	OPT_DEREFERENCE,
	OPT_DRY_RUN,
	OPT_VERIFY,
	OPT_ATOMIC,
	OPT_BACKUP,
	OPT_OVERWRITE,
	OPT_REMOVE,
	OPT_DELETE,
	OPT_PLACE,
	OPT_REPLICATE,
	OPT_BWLIMIT,
	OPT_MAX_WRITERS,
	OPT_ASYNC,
	OPT_PROGRESS,
	OPT_JSON,
	NR_TRANSFER_OPTIONS,
};

/* The options of one transfer. Zeroed, it has none. */
struct transfer_args {
	bool given[NR_TRANSFER_OPTIONS];
	const char *manifest;
	json_t *spec; /* what the job is told of the options; see transfer_spec() */
	size_t rules_bytes;
};

extern const struct command_option transfer_options[NR_TRANSFER_OPTIONS + 1];

/* These two return the exit status of a usage error, or 0. */
int transfer_take_option(struct transfer_args *args, size_t index, const char *value);
int transfer_check(const struct transfer_args *args, enum direction direction, int argc, char **argv);
/* As lint_pattern(), for each --include and --exclude. */
int transfer_check_patterns(const struct transfer_args *args, const char *mount, struct reason *why);
/* Says why, and fills in `refusal`, if the transfer cannot start. */
void transfer_gather_pairs(struct transfer_args *args, enum direction direction, int argc, char **argv,
			   struct pair_list *list, struct reason *refusal);
/* Makes args->spec if need be, and returns it. */
json_t *transfer_spec(struct transfer_args *args);
/* Adds the flags, and what the pairs have shown. */
void transfer_complete_spec(struct transfer_args *args, const struct pair_list *list);

enum pass_result {
	PASS_DONE,
	PASS_FAILED,
	PASS_HELD_BACK, /* files that may soon be ready have been left for later */
};

/* transfer.c: one early pass, for a process that does nothing else. `args` has "early" in its spec. */
enum pass_result stage_out_early(const struct transfer_args *args, int argc, char **argv);

#endif
