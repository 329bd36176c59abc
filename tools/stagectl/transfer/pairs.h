/* From the paths as typed, to the pairs of source and target that the job is asked to copy. */
#ifndef STAGEFS_STAGECTL_TRANSFER_PAIRS_H
#define STAGEFS_STAGECTL_TRANSFER_PAIRS_H

#include <sys/types.h>

#include "fs/control/client.h"
#include "staging/common/pair.h"

struct typed_pair {
	char *source, *target; /* each from the job's root, or absolute */
	unsigned int flags;    /* PAIR_ bits */
	unsigned int line;     /* in the manifest, or 0 */
};

/* Zeroed, it is empty. */
struct pair_list {
	struct typed_pair *pairs;
	size_t count;
	struct job_handle *job;
	char *mount;
	json_t *witnesses; /* outside directories as this process sees them */
	json_t *links;	   /* in the mount, that were followed to sources */
	bool has_out;
};

enum direction {
	DIRECTION_IN,
	DIRECTION_OUT,
	DIRECTION_EITHER, /* whichever side is in the mount decides */
};

/*
 * With `into`, the source goes inside the target. After an error the list has the source all the same, if that is in
 * the mount, so that the job can be told of a stage-out that failed.
 */
int pairs_add(struct pair_list *list, const char *source, const char *target, enum direction direction, bool into,
	      unsigned int line, struct reason *why);
/* Adds a source that lies, as typed, in a mount on this host. Asks no daemon, and so follows no link. */
void pairs_add_unresolved(struct pair_list *list, const char *source);
/* Sorts the pairs and drops repeats. Fails if two of them have one target. */
int pairs_check(struct pair_list *list, bool *sources_overlap, struct reason *why);
/* After that, for a manifest: fails if one line's backup is another line's target. */
int pairs_check_backups(const struct pair_list *list, struct reason *why);
/* Stands for the sources of a manifest that could not be read, in the list's job or else the user's only one. */
void pairs_add_unknown(struct pair_list *list);
void pairs_clear(struct pair_list *list);
/* For path_follow(), to take a path as it was typed. */
ssize_t no_link(const char *path, char *target);

#endif
