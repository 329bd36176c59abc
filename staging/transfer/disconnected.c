/* A directory has one name, which both its inode and its entry record: either is enough to tell where it is. */
#include "staging/transfer/disconnected.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/client/lookup.h"
#include "staging/copy/inode_scan.h"

#define NODES_AT_ONCE 256

static struct disconnected_inode *remember(struct disconnected *disconnected, const struct inode_link *link)
{
	const size_t len = strnlen(link->name, NAME_BYTES);
	struct disconnected_inode *inode = xcalloc(1, sizeof(*inode) + len + 1);

	inode->next = disconnected->all;
	inode->ino = link->ino;
	inode->parent = link->parent;
	inode->mode = link->mode;
	memcpy(inode->name, link->name, len);
	disconnected->all = inode;
	if (S_ISDIR(inode->mode) && !table_find(&disconnected->dirs, inode->ino, 0, struct disconnected_inode, by_ino))
		table_insert(&disconnected->dirs, &inode->by_ino, inode->ino, 0);
	return inode;
}

static void add_to(struct inode_list *list, struct disconnected_inode *inode)
{
	if (!(list->count & (list->count + 1)))
		list->inodes = xrealloc(list->inodes, 2 * (list->count + 1) * sizeof(struct disconnected_inode *));
	list->inodes[list->count++] = inode;
}

int disconnected_add(struct disconnected *disconnected, const struct rpc *call)
{
	struct inode_link link;

	for (size_t at = 0; at + sizeof(link) <= call->in_len; at += sizeof(link)) {
		char name[NAME_BYTES + 1];
		struct disconnected_inode *inode;
		uint64_t hash;
		uint32_t tag;

		memcpy(&link, (const char *)call->in + at, sizeof(link));
		/* Half-written files are no part of a source. */
		if (entry_copy_name(name, link.name, strnlen(link.name, NAME_BYTES)) ||
		    temp_name_parse(name, &tag, &hash))
			continue;
		inode = remember(disconnected, &link);
		if (!mover_knows_lost(disconnected->mover, ino_node(link.ino)))
			add_to(link.is_exact ? &disconnected->exact : &disconnected->strays, inode);
	}
	return 0;
}

static int compare(const struct disconnected_inode *inode, uint64_t parent, const char *name)
{
	return inode->parent == parent ? strcmp(inode->name, name) : inode->parent < parent ? -1 : 1;
}

/* Of those with one name, a directory is the true one, and comes first. */
static int by_parent_and_name(const void *one, const void *other)
{
	const struct disconnected_inode *a = *(struct disconnected_inode *const *)one,
					*b = *(struct disconnected_inode *const *)other;
	int order = compare(a, b->parent, b->name);

	if (!order)
		order = S_ISDIR(b->mode) - S_ISDIR(a->mode);
	return order ? order : (a->ino < b->ino) - (a->ino > b->ino);
}

static void sort(struct inode_list *list)
{
	if (list->count)
		qsort(list->inodes, list->count, sizeof(struct disconnected_inode *), by_parent_and_name);
}

/* A node that has come back may change names during the scan. If two inodes have one name, neither is believed. */
static void doubt_rivals(struct disconnected *disconnected)
{
	struct inode_list *exact = &disconnected->exact;
	size_t kept = 0;

	for (size_t first = 0, end = 0; first < exact->count; first = end) {
		struct disconnected_inode *inode = exact->inodes[first];

		while (end < exact->count && !compare(exact->inodes[end], inode->parent, inode->name))
			end++;
		for (size_t i = first; end > first + 1 && i < end; i++)
			add_to(&disconnected->strays, exact->inodes[i]);
		if (end == first + 1)
			exact->inodes[kept++] = inode;
	}
	exact->count = kept;
}

struct scan_call {
	struct mover *mover;
	uint32_t op;
};

static int scan_node(void *arg, size_t node)
{
	const struct scan_call *scan = arg;
	struct rpc call = { .req = &(struct pass_req){ scan->mover->id } };

	return mover_knows_lost(scan->mover, node) ? 0 : mover_call(scan->mover, node, scan->op, &call);
}

int disconnected_gather(struct disconnected *disconnected)
{
	struct scan_call scan = { disconnected->mover, OP_SCAN_ENTRIES };
	int err = fiber_each(job.nr_nodes, NODES_AT_ONCE, scan_node, &scan), found;

	/* With entries missing from the count, too much is found, and not too little. */
	scan.op = OP_SCAN_INODES;
	found = fiber_each(job.nr_nodes, NODES_AT_ONCE, scan_node, &scan);
	sort(&disconnected->exact);
	doubt_rivals(disconnected);
	sort(&disconnected->strays);
	return err ? err : found;
}

void disconnected_clear(struct disconnected *disconnected)
{
	for (struct disconnected_inode *inode; (inode = disconnected->all); free(inode))
		disconnected->all = inode->next;
	free(disconnected->exact.inodes);
	free(disconnected->strays.inodes);
	free(disconnected->dirs.buckets);
	*disconnected = (struct disconnected){ 0 };
}

static const struct disconnected_inode *link_of(struct disconnected *disconnected, uint64_t dir)
{
	const struct disconnected_inode *known =
		table_find(&disconnected->dirs, dir, 0, struct disconnected_inode, by_ino);
	struct inode_link link = { 0 };
	struct rpc call = { .req = &(struct inode_link_req){ disconnected->mover->id, dir },
			    .out = &link,
			    .out_cap = sizeof(link) };

	if (known || mover_call(disconnected->mover, ino_node(dir), OP_INODE_LINK, &call))
		return known;
	return remember(disconnected, &link);
}

char *disconnected_path(struct disconnected *disconnected, uint64_t dir)
{
	/* An inode whose recorded parent is alive has lost some other name, whose path is not known. */
	const bool traceable = mover_knows_lost(disconnected->mover, ino_node(dir));
	const struct disconnected_inode *link;
	char *below = xstrdup(""), *path;

	while (traceable && dir != ROOT_INO && strlen(below) < PATH_MOST_BYTES / 2 &&
	       (link = link_of(disconnected, dir))) {
		path = xasprintf("/%s%s", link->name, below);
		free(below);
		below = path;
		dir = link->parent;
	}
	if (traceable && dir == ROOT_INO)
		path = xstrdup(*below ? below : "/");
	else
		path = xasprintf(SOMEWHERE "/#%" PRIx64 "%s", dir, below);
	free(below);
	return path;
}

size_t inode_list_seek(const struct inode_list *list, uint64_t parent, const char *name)
{
	size_t low = 0;

	for (size_t high = list->count; low < high;) {
		const size_t middle = low + (high - low) / 2;

		if (compare(list->inodes[middle], parent, name) < 0)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static void step_among(const struct inode_list *list, struct trace *trace, const char *name)
{
	struct disconnected_inode *const *inodes = list->inodes;

	trace->first = trace->end = inode_list_seek(list, trace->parent, name);
	while (trace->end < list->count && !compare(inodes[trace->end], trace->parent, name))
		trace->end++;
	trace->mode = trace->first < trace->end ? inodes[trace->first]->mode : 0;
	trace->ino = trace->mode ? inodes[trace->first]->ino : 0;
	trace->kind = !trace->mode ? TRACE_UNKNOWN : S_ISDIR(trace->mode) ? TRACE_LIVING : TRACE_DISCONNECTED;
}

static void step(const struct disconnected *disconnected, struct trace *trace, const char *name)
{
	struct lookup_rep entry;
	int err;

	trace->parent = trace->ino;
	if (trace->kind == TRACE_LOST) {
		step_among(&disconnected->strays, trace, name);
		return;
	}
	step_among(&disconnected->exact, trace, name);
	trace->kind = TRACE_LIVING;
	if (trace->mode)
		return;
	err = find_entry(trace->parent, name, &entry);
	trace->ino = err ? 0 : entry.ino;
	trace->mode = err ? 0 : entry.type;
	if (err)
		trace->kind = err == -ENOENT ? TRACE_NOTHING : TRACE_UNKNOWN;
	else if (mover_knows_lost(disconnected->mover, ino_node(entry.ino)))
		trace->kind = TRACE_LOST;
}

struct trace disconnected_trace(const struct disconnected *disconnected, const char *path)
{
	struct trace trace = { .kind = TRACE_LIVING, .ino = ROOT_INO, .mode = S_IFDIR };
	char name[NAME_BYTES + 1];

	if (mover_knows_lost(disconnected->mover, ino_node(ROOT_INO)))
		trace.kind = TRACE_LOST;
	while (trace.mode && path_step(&path, name)) {
		/* It may be a link that stagectl could not follow. */
		if (!S_ISDIR(trace.mode))
			return (struct trace){ .kind = TRACE_UNKNOWN };
		step(disconnected, &trace, name);
	}
	return trace;
}
