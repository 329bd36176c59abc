/* A transfer's options, with what the leader has added to them. They travel and are stored as JSON. */
#ifndef STAGEFS_STAGING_COPY_OPTIONS_H
#define STAGEFS_STAGING_COPY_OPTIONS_H

#include "fs/control/json.h"
#include "staging/common/filter.h"

enum placement {
	PLACE_SPREAD,
	PLACE_NODE,
	PLACE_BLOCK, /* cyclic is blocks of one */
};

struct options {
	bool verify, remove, atomic, backup, overwrite, dereference, dry_run, replicate;
	bool delete;
	bool early;	   /* a pass of `run --every`: see transfer/early/early.h */
	uint64_t run_pair; /* names the --out of `stagectl run` that this is a pass or the end of; or 0 */
	bool hurried;	   /* the pass may be the last before the end */
	bool keeps_early;  /* early copies that are replaced may be the last whole set */
	int64_t every_ns;
	int64_t round_ns;   /* when that round of passes began with its first pair, by the clock of stagectl's host */
	bool manifest;	    /* the pairs are from one */
	bool after_failure; /* of the command of `stagectl run`, which wrote the sources */
	bool made_up_patterns; /* by `stagectl run`, so what they leave out still counts as unsaved */
	bool remove_late;      /* a source may be needed twice, so none is removed until all are copied */
	bool unsaved_only;     /* goes by the marks of staging_unsaved(), and leaves the top directory as it is */
	bool sweep;	       /* copies nothing, and only clears this job's temporary files */
	bool again;	       /* some of the work may be done already, by a pass or a transfer that was cut short */
	bool last_pass;	       /* a node that is lost now is a failure */
	bool *lost;	       /* by node; NULL if none was lost when the pass began */
	bool resumed;	       /* a target on the mount that was written since `begun_ns` stays */
	int64_t begun_ns;
	/* Whether another leader may have run a transfer that was begun after this one; and when, or 0. */
	bool overtaken;
	int64_t overtaken_since_ns, overtaken_until_ns;
	enum placement place;
	uint64_t place_number; /* the node, or ranks a node */
	uint64_t bytes_per_s;  /* 0 for no limit */
	uint32_t max_writers;
	uint32_t origin; /* the node that was asked, whose view of external paths is the one that counts */
	uint64_t view;	 /* view_of_mounts() of stagectl */
	bool same_view;	 /* ... which the origin has too */
	uint32_t conflict_mark;
	uint32_t umask; /* of the command */
	struct filter filter;
	char *mount;	/* as the user knows it */
	json_t *probes; /* see probe.c; NULL until the pass has chosen them */

	json_t *json;		 /* what was parsed. These are borrowed from it: */
	const json_t *rules;	 /* the patterns of `filter` */
	const json_t *witnesses; /* see probe_witnesses() */
	const json_t *links;	 /* see unsaved_pass_links() */
};

/* Keeps a reference to `json`. Whatever it returns, options_clear() follows. */
int options_parse(json_t *json, struct options *options, struct reason *why);
/* A new object: the one that was parsed, with the fields that have changed since. */
json_t *options_dump(const struct options *options);
int options_parse_rules(const json_t *rules, struct filter *filter, struct reason *why);
void options_clear(struct options *options);

#endif
