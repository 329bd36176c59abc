/* A directory has one name, which both its inode and its entry record: either is enough to tell where it is. */
#include "staging/transfer/remains.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/client/lookup.h"
#include "staging/copy/census.h"

#define NODES_AT_ONCE 256

static struct orphan *remember(struct remains *remains, const struct remnant *remnant)
{
	const size_t len = strnlen(remnant->name, NAME_BYTES);
	struct orphan *orphan = xcalloc(1, sizeof(*orphan) + len + 1);

	orphan->next = remains->all;
	orphan->ino = remnant->ino;
	orphan->parent = remnant->parent;
	orphan->mode = remnant->mode;
	memcpy(orphan->name, remnant->name, len);
	remains->all = orphan;
	if (S_ISDIR(orphan->mode) && !table_find(&remains->places, orphan->ino, 0, struct orphan, by_ino))
		table_insert(&remains->places, &orphan->by_ino, orphan->ino, 0);
	return orphan;
}

int remains_add(struct remains *remains, const struct message *message)
{
	struct remnant remnant;

	for (size_t at = 0; at + sizeof(remnant) <= message->len; at += sizeof(remnant)) {
		char name[NAME_BYTES + 1];
		struct orphan *orphan;
		uint64_t hash;
		uint32_t tag;

		memcpy(&remnant, (const char *)message->body + at, sizeof(remnant));
		/* Half-written files are no part of a source. */
		if (entry_copy_name(name, remnant.name, strnlen(remnant.name, NAME_BYTES)) ||
		    temp_name_parse(name, &tag, &hash))
			continue;
		orphan = remember(remains, &remnant);
		if (share_knows_lost(remains->share, ino_node(remnant.ino)))
			continue;
		if (!(remains->count & (remains->count + 1)))
			remains->orphans =
				xrealloc(remains->orphans, 2 * (remains->count + 1) * sizeof(struct orphan *));
		remains->orphans[remains->count++] = orphan;
	}
	return 0;
}

static int compare(const struct orphan *orphan, uint64_t parent, const char *name)
{
	return orphan->parent == parent ? strcmp(orphan->name, name) : orphan->parent < parent ? -1 : 1;
}

/* Of those with one name, a directory is the true one, and comes first. */
static int by_place(const void *one, const void *other)
{
	const struct orphan *a = *(struct orphan *const *)one, *b = *(struct orphan *const *)other;
	int order = compare(a, b->parent, b->name);

	if (!order)
		order = S_ISDIR(b->mode) - S_ISDIR(a->mode);
	return order ? order : (a->ino < b->ino) - (a->ino > b->ino);
}

struct canvass {
	struct share *share;
	enum census_verb verb;
};

static int canvass_node(void *arg, size_t node)
{
	const struct canvass *canvass = arg;
	struct message message = { .kind = MSG_CENSUS, .args = { canvass->verb } };

	return share_knows_lost(canvass->share, node) ? 0 : share_send(canvass->share, node, &message);
}

int remains_gather(struct remains *remains)
{
	struct canvass canvass = { remains->share, CENSUS_COUNT };
	int err = fiber_each(job.nr_nodes, NODES_AT_ONCE, canvass_node, &canvass), found;

	/* With entries missing from the count, too much is found, and not too little. */
	canvass.verb = CENSUS_FIND;
	found = fiber_each(job.nr_nodes, NODES_AT_ONCE, canvass_node, &canvass);
	if (remains->count)
		qsort(remains->orphans, remains->count, sizeof(struct orphan *), by_place);
	return err ? err : found;
}

void remains_clear(struct remains *remains)
{
	for (struct orphan *orphan; (orphan = remains->all); free(orphan))
		remains->all = orphan->next;
	free(remains->orphans);
	free(remains->places.buckets);
	*remains = (struct remains){ 0 };
}

static const struct orphan *place_of(struct remains *remains, uint64_t dir)
{
	const struct orphan *known = table_find(&remains->places, dir, 0, struct orphan, by_ino);
	struct remnant remnant = { 0 };
	struct message message = {
		.kind = MSG_CENSUS, .args = { CENSUS_PLACE, dir }, .out = &remnant, .out_cap = sizeof(remnant)
	};

	if (known || share_send(remains->share, ino_node(dir), &message))
		return known;
	return remember(remains, &remnant);
}

char *remains_path(struct remains *remains, uint64_t dir)
{
	/* A living directory's orphans have lost other names than the ones that they record. */
	const bool traceable = share_knows_lost(remains->share, ino_node(dir));
	const struct orphan *place;
	char *below = xstrdup(""), *path;

	while (traceable && dir != ROOT_INO && strlen(below) < PATH_MOST_BYTES / 2 &&
	       (place = place_of(remains, dir))) {
		path = xasprintf("/%s%s", place->name, below);
		free(below);
		below = path;
		dir = place->parent;
	}
	if (traceable && dir == ROOT_INO)
		path = xstrdup(*below ? below : "/");
	else
		path = xasprintf(SOMEWHERE "/#%" PRIx64 "%s", dir, below);
	free(below);
	return path;
}

static void step_among_orphans(const struct remains *remains, struct trace *trace, const char *name)
{
	struct orphan *const *orphans = remains->orphans;

	trace->first = 0;
	for (size_t high = remains->count; trace->first < high;) {
		const size_t middle = trace->first + (high - trace->first) / 2;

		if (compare(orphans[middle], trace->parent, name) < 0)
			trace->first = middle + 1;
		else
			high = middle;
	}
	for (trace->end = trace->first;
	     trace->end < remains->count && !compare(orphans[trace->end], trace->parent, name);)
		trace->end++;
	trace->mode = trace->first < trace->end ? orphans[trace->first]->mode : 0;
	trace->ino = trace->mode ? orphans[trace->first]->ino : 0;
	trace->kind = !trace->mode ? TRACE_UNKNOWN : S_ISDIR(trace->mode) ? TRACE_LIVING : TRACE_ORPHANS;
}

static void step(const struct remains *remains, struct trace *trace, const char *name)
{
	struct lookup_rep entry;
	int err;

	trace->parent = trace->ino;
	if (trace->kind == TRACE_LOST) {
		step_among_orphans(remains, trace, name);
		return;
	}
	err = find_entry(trace->parent, name, &entry);
	trace->ino = err ? 0 : entry.ino;
	trace->mode = err ? 0 : entry.type;
	if (err)
		trace->kind = err == -ENOENT ? TRACE_NOTHING : TRACE_UNKNOWN;
	else if (share_knows_lost(remains->share, ino_node(entry.ino)))
		trace->kind = TRACE_LOST;
}

struct trace remains_trace(const struct remains *remains, const char *path)
{
	struct trace trace = { .kind = TRACE_LIVING, .ino = ROOT_INO, .mode = S_IFDIR };
	char name[NAME_BYTES + 1];

	if (share_knows_lost(remains->share, ino_node(ROOT_INO)))
		trace.kind = TRACE_LOST;
	while (trace.mode && path_step(&path, name)) {
		/* It may be a link that stagectl could not follow. */
		if (!S_ISDIR(trace.mode))
			return (struct trace){ .kind = TRACE_UNKNOWN };
		step(remains, &trace, name);
	}
	return trace;
}
