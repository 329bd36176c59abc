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
	OPT_PLACE,
	OPT_REPLICATE,
	OPT_BWLIMIT,
	OPT_MAX_WRITERS,
	OPT_ASYNC,
	OPT_PROGRESS,
	OPT_JSON,
	NR_OPTIONS,
};

struct transfer_args {
	bool given[NR_OPTIONS];
	const char *manifest;
	json_t *spec; /* what the job is told of the options; see transfer_spec() */
	size_t rules_bytes;
};

extern const struct command_option transfer_options[NR_OPTIONS + 1];
extern struct transfer_args typed;

int transfer_take_option(size_t index, const char *value);
/* Returns the exit status of a usage error, or 0. */
int transfer_check(enum direction direction, int argc, char **argv);
/* Says why, and fills in `refusal`, if the transfer cannot start. */
void transfer_gather_pairs(enum direction direction, int argc, char **argv, struct pair_list *list,
			   struct reason *refusal);
/* Made if need be. */
json_t *transfer_spec(void);
/* Adds the flags, and what the pairs have shown. */
void transfer_complete_spec(const struct pair_list *list);

#endif
