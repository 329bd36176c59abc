/*
 * Collects the dirty entries and inodes. All nodes first set a mark, and only then is any asked for its notes. So
 * whatever happened before a change that lies below its node's mark is among the notes, on whichever node.
 */
#include <stdlib.h>
#include <string.h>

#include "fs/cluster/tree.h"
#include "fs/net/broadcast.h"
#include "fs/proto/names.h"
#include "staging/writeback/pass.h"
#include "staging/writeback/watch.h"

#define NODE_WIDTH 64
#define SKEW_NS (5 * NS_PER_MS)
/* A removed file that nobody has open goes within a moment. */
#define DYING_TRIES 6
#define DYING_PAUSE_NS (75 * NS_PER_MS)

struct home {
	struct flush_pass *pass;
	uint32_t node;
	struct ack_list *superseded; /* for each node */
	struct changelog_mark mark;
	int64_t ahead_ns; /* its clock, of ours */
	bool is_clean;
	int err;
};

/* Dirty inodes with one home. */
struct home_batch {
	struct dirty_inode **inodes;
	size_t count;
};

static int mark_and_compare_clocks(struct home *home, size_t node, struct changelog_mark *mark)
{
	const int64_t asked_ns = realtime_ns();
	const int err = changelog_mark((uint32_t)node, mark);

	home->ahead_ns = mark->now_ns < asked_ns ? mark->now_ns - asked_ns : MAX(mark->now_ns - realtime_ns(), 0);
	return err;
}

static int set_mark(void *homes, size_t node)
{
	struct home *home = (struct home *)homes + node;

	home->err = mark_and_compare_clocks(home, node, &home->mark);
	return 0;
}

/* Sets the marks through relays, and then finds the nodes that the flusher need not call itself. */
static void set_marks_and_find_clean(struct home *homes)
{
	struct broadcast all = broadcast_begin();

	broadcast_call(&all, &(struct broadcast_call){ .op = OP_WB_MARK, .end = job.nr_nodes, .insists = true });
	for (uint32_t node = 0; node < job.nr_nodes; node++) {
		homes[node].err = all.nodes[node].result;
		if (!homes[node].err)
			homes[node].mark = *(const struct changelog_mark *)all.nodes[node].reply;
	}
	broadcast_call(&all, &(struct broadcast_call){ .op = OP_WB_IS_CLEAN, .end = job.nr_nodes });
	for (uint32_t node = 0; node < job.nr_nodes; node++)
		homes[node].is_clean = all.nodes[node].result > 0;
	broadcast_end(&all);
}

/* Relays take too long for that. */
static int compare_clocks(void *homes, size_t node)
{
	struct home *home = (struct home *)homes + node;

	if (!home->err && !home->is_clean)
		home->err = mark_and_compare_clocks(home, node, &(struct changelog_mark){ 0 });
	return 0;
}

static struct dirty_inode *add_with_ancestors(struct flush_pass *pass, uint64_t ino)
{
	struct dirty_inode *inode = pass_get_inode(pass, ino);
	struct backing_dentry name;

	for (size_t known = 0; known != pass->inodes_by_ino.count && index_dir_name(ino, &name); ino = name.dir) {
		known = pass->inodes_by_ino.count;
		pass_get_inode(pass, name.dir);
	}
	return inode;
}

struct dirty_entry *dirty_add_entry(struct flush_pass *pass, uint64_t dir, const char *name)
{
	const size_t len = strlen(name) + 1;
	struct dirty_entry *entry = xcalloc(1, sizeof(*entry) + len);
	struct backing_dentry there;

	memcpy(entry->name, name, len);
	entry->dir = add_with_ancestors(pass, dir);
	table_insert(&pass->entries_by_name, &entry->by_name, dir, entry_hash(name));
	list_append(&pass->entries, &entry->link);
	if (index_lookup(dir, name, &there))
		pass_get_inode(pass, there.ino);
	return entry;
}

static void to_our_clock(int64_t *time_ns, const struct home *home)
{
	if (*time_ns)
		*time_ns -= home->ahead_ns;
}

/* A name may have a note at its shard, and one from before the split at its directory's home. The shard's counts. */
static void take_entry(const struct home *home, const struct change *change, const char *name)
{
	struct flush_pass *pass = home->pass;
	struct dirty_entry *entry = pass_find_entry(pass, change->id, change->hash);
	const uint32_t dir_node = ino_node(change->id);

	if (entry) {
		ack_list_add(&home->superseded[dir_node], change->id, change->hash,
			     home->node == dir_node ? change->seq : entry->seq);
		if (home->node == dir_node)
			return;
	} else {
		entry = dirty_add_entry(pass, change->id, name);
	}
	entry->node = home->node;
	entry->seq = change->seq;
	entry->uncovered = change->moved;
	entry->first_ns = change->first_ns - home->ahead_ns;
	entry->time_ns = change->last_ns - home->ahead_ns;
	/* A pinned pass is not kept waiting by a name that changes again and again. */
	entry->young = change->seq > home->mark.seq && (!pass->pinned || change->first_ns >= home->mark.now_ns);
	entry->in_shard = change->ino == IN_SHARD;
	entry->target = change->ino && !entry->in_shard ? add_with_ancestors(pass, change->ino) : NULL;
}

static void take_change(void *arg, const struct change *change, const char *name)
{
	const struct home *home = arg;
	struct flush_pass *pass = home->pass;
	struct dirty_inode *inode;

	if (change->hash) {
		take_entry(home, change, name);
	} else {
		inode = add_with_ancestors(pass, change->id);
		inode->note = *change;
		inode->young = change->seq > home->mark.seq;
		inode->closed_young = change->closed_ns ? change->closed_seq > home->mark.seq : inode->young;
		to_our_clock(&inode->note.first_ns, home);
		to_our_clock(&inode->note.last_ns, home);
		to_our_clock(&inode->note.first_closed_ns, home);
		to_our_clock(&inode->note.closed_ns, home);
		to_our_clock(&inode->note.removed_ns, home);
	}
	pass_yield();
}

static int collect(void *homes, size_t node)
{
	struct home *home = (struct home *)homes + node;

	if (!home->err && !home->is_clean)
		home->err = changelog_collect((uint32_t)node, home->pass->pinned, take_change, home);
	return 0;
}

/* The entries that are still to be looked up at their shards. */
struct shard_queries {
	struct home *homes;
	struct dirty_entry **entries;
};

/* A note that the shard has by now was made after it was asked, so the entry is young. */
static int ask_shard(void *arg, size_t i)
{
	const struct shard_queries *queries = arg;
	struct dirty_entry *entry = queries->entries[i];
	struct home *shard = &queries->homes[shard_of(entry->by_name.subkey, job.nr_nodes)];
	struct flush_pass *pass = shard->pass;
	uint64_t ino = 0;
	const int noted = shard->err ? shard->err : changelog_ask_shard(entry->dir->ino, entry->name, &ino);

	if (noted < 0) {
		shard->err = noted;
		table_remove(&pass->entries_by_name, &entry->by_name);
		list_remove(&entry->link);
		free(entry);
		return 0;
	}
	entry->young |= noted;
	entry->time_ns = noted ? realtime_ns() : entry->time_ns;
	entry->target = ino ? add_with_ancestors(pass, ino) : NULL;
	return 0;
}

static void find_targets(struct flush_pass *pass, struct home *homes)
{
	struct shard_queries queries = { homes, NULL };
	size_t count = 0;

	pass_for_each_entry(entry, pass) {
		if (!entry->in_shard)
			continue;
		queries.entries = array_grow(queries.entries, count, sizeof(struct dirty_entry *));
		queries.entries[count++] = entry;
	}
	fiber_each(count, NODE_WIDTH, ask_shard, &queries);
	free(queries.entries);
	pass_for_each_entry(entry, pass)
		if (entry->target)
			entry->target->named = true;
}

static void ask_nodes(struct flush_pass *pass, struct home *homes)
{
	struct ack_list *superseded = xcalloc(job.nr_nodes, sizeof(*superseded));

	pass->barrier_ns = pass->lasting_barrier_ns = INT64_MAX;
	for (uint32_t node = 0; node < job.nr_nodes; node++) {
		homes[node] = (struct home){ .pass = pass, .node = node, .superseded = superseded };
		if (strcmp(job.nodes[node].host, job.nodes[FLUSHER].host) != 0)
			pass->slack_ns = SKEW_NS;
	}
	if (wide_tree_is_used()) {
		set_marks_and_find_clean(homes);
		fiber_each(job.nr_nodes, NODE_WIDTH, compare_clocks, homes);
	} else {
		fiber_each(job.nr_nodes, NODE_WIDTH, set_mark, homes);
	}
	fiber_each(job.nr_nodes, NODE_WIDTH, collect, homes);
	ack_lists_deliver(superseded);
	find_targets(pass, homes);
	for (uint32_t node = 0; node < job.nr_nodes; node++) {
		if (!homes[node].err)
			continue;
		messages_add(&pass->general_errors,
			     "node %u (%s) does not answer: its changes, and all removals, wait for it", node,
			     job.nodes[node].host);
		pass->barrier_ns = pass->lasting_barrier_ns = INT64_MIN;
		pass->failed = true;
	}
}

/* New content or attributes go to the names that a file has there already. */
static void add_standing_names(struct flush_pass *pass, struct dirty_inode *inode)
{
	struct revision revision;

	for (struct backing_dentry name = { 0 }; index_next_name_of(inode->ino, &name) && !S_ISDIR(name.type);
	     pass_yield())
		if (!name_is_hidden(name.name.text) && !pass_find_entry(pass, name.dir, name.hash) &&
		    revision_get(name.ino, name.revision, &revision) && !(revision.flags & REVISION_GAPS))
			dirty_add_entry(pass, name.dir, name.name.text)->target = inode;
}

static int describe_at_home(void *batches, size_t i)
{
	const struct home_batch *batch = (const struct home_batch *)batches + i;
	struct inode_state *state = xcalloc(batch->count, sizeof(*state));
	uint64_t inos[DESCRIBE_MOST] = { 0 };
	char *names[DESCRIBE_MOST];

	for (size_t j = 0; j < batch->count; j++)
		inos[j] = batch->inodes[j]->ino;
	changelog_describe(inos, batch->count, state, names);
	for (size_t j = 0; j < batch->count; j++) {
		struct dirty_inode *inode = batch->inodes[j];

		inode->state = state[j];
		inode->described = true;
		free(inode->name);
		inode->name = S_ISDIR(state[j].attr.mode) ? names[j] : NULL;
		if (!inode->name)
			free(names[j]);
	}
	free(state);
	fiber_yield();
	return 0;
}

static int by_ino(const void *a, const void *b)
{
	return (dirty_inode_at(a)->ino > dirty_inode_at(b)->ino) - (dirty_inode_at(a)->ino < dirty_inode_at(b)->ino);
}

void dirty_describe(struct dirty_inode **inodes, size_t count)
{
	struct dirty_inode **sorted = xcalloc(count + 1, sizeof(struct dirty_inode *));
	struct home_batch *batches = xcalloc(count + 1, sizeof(*batches));
	size_t nr_batches = 0;

	if (count)
		memcpy(sorted, inodes, count * sizeof(struct dirty_inode *));
	pass_sort(sorted, count, sizeof(struct dirty_inode *), by_ino);
	for (size_t i = 0; i < count; i++) {
		if (!i || ino_node(sorted[i]->ino) != ino_node(sorted[i - 1]->ino) ||
		    batches[nr_batches - 1].count == DESCRIBE_MOST)
			batches[nr_batches++].inodes = &sorted[i];
		batches[nr_batches - 1].count++;
	}
	fiber_each(nr_batches, NODE_WIDTH, describe_at_home, batches);
	free(batches);
	free(sorted);
}

/* In an array that the caller frees. */
static struct dirty_inode **take_undescribed(struct flush_pass *pass, size_t *count)
{
	const struct list *at = pass->last_described ? &pass->last_described->link : &pass->inodes;
	struct dirty_inode **inodes = NULL;

	for (*count = 0; at->next && at->next != &pass->inodes; at = at->next) {
		pass->last_described = container_of(at->next, struct dirty_inode, link);
		inodes = array_grow(inodes, *count, sizeof(struct dirty_inode *));
		if (!pass->last_described->described)
			inodes[(*count)++] = pass->last_described;
	}
	return inodes;
}

void dirty_describe_new(struct flush_pass *pass)
{
	for (size_t count = 1; count;) {
		struct dirty_inode **inodes = take_undescribed(pass, &count);

		dirty_describe(inodes, count);
		for (size_t i = 0; i < count; i++) {
			const struct attr *attr = &inodes[i]->state.attr;

			inodes[i]->alive = attr->nlink || (pass->pinned && inodes[i]->named && attr->ino);
			if (S_ISDIR(attr->mode) && inodes[i]->alive)
				add_with_ancestors(pass, attr->parent);
			pass_yield();
		}
		free(inodes);
	}
}

static bool may_lack_entry(const struct dirty_inode *inode)
{
	return inode->note.seq && inode->alive && !inode->named && inode->ino != ROOT_INO &&
	       dir_is_split(inode->state.attr.parent);
}

static void add_recorded_name(struct flush_pass *pass, struct dirty_inode *inode, const char *name)
{
	struct dirty_entry *entry = pass_find_entry(pass, inode->state.attr.parent, entry_hash(name));

	if (entry && (entry->seq || entry->target == inode))
		return;
	entry = entry ? entry : dirty_add_entry(pass, inode->state.attr.parent, name);
	entry->target = inode;
	entry->first_ns = entry->time_ns = MIN(inode->note.last_ns, inode->state.attr.ctime_ns);
	inode->named = true;
}

/* An inode that is sure of its name does without the note of a shard that is lost. */
static void do_without_lost_shards(struct flush_pass *pass, const struct home *homes)
{
	size_t count;
	struct dirty_inode **inodes = pass_pick(pass, may_lack_entry, NULL, &count);

	for (size_t i = 0; i < count && !pace.stopped; i++, pass_yield()) {
		struct inode_state state;
		char *name;

		changelog_describe(&inodes[i]->ino, 1, &state, &name);
		if (name && state.has_sure_name && state.place == inodes[i]->state.place &&
		    homes[shard_of(entry_hash(name), job.nr_nodes)].err)
			add_recorded_name(pass, inodes[i], name);
		free(name);
	}
	dirty_describe_new(pass);
	free(inodes);
}

static bool is_dying(const struct dirty_inode *inode)
{
	struct backing_dentry name;

	return S_ISREG(inode->state.attr.mode) && !inode->alive && !inode->state.is_open &&
	       index_dir_name(inode->ino, &name);
}

/* An open that raced the removal may still come, and read. Waiting that out spares hiding the file. */
static void await_the_dying(struct flush_pass *pass)
{
	for (size_t tries = 0, count = 1; tries < DYING_TRIES && count && !pace.wants_room; tries++) {
		struct dirty_inode **dying = pass_pick(pass, is_dying, NULL, &count);

		if (count)
			fiber_sleep(DYING_PAUSE_NS);
		dirty_describe(dying, count);
		free(dying);
	}
}

static void collect_all(struct flush_pass *pass)
{
	struct home *homes = xcalloc(job.nr_nodes, sizeof(*homes));

	ask_nodes(pass, homes);
	adoptions_settle(0);
	pass_get_inode(pass, ROOT_INO);
	for (uint64_t dir = 0; dirs_next_touched(&dir); pass_yield())
		add_with_ancestors(pass, dir)->touched = true;
	for (struct backing_dentry name = { 0 }; index_next_hidden(&name); pass_yield()) {
		add_with_ancestors(pass, name.dir);
		pass_get_inode(pass, name.ino);
	}
	pass_for_each_inode(inode, pass)
		if (inode->note.seq || inode->named)
			add_standing_names(pass, inode);
	dirty_describe_new(pass);
	if (pass->barrier_ns == INT64_MIN)
		do_without_lost_shards(pass, homes);
	free(homes);
	await_the_dying(pass);
	dirty_classify(pass);
}

void dirty_collect(struct flush_pass *pass)
{
	collect_all(pass);
	if (!excluded_renote(pass))
		return;
	pass_free(pass);
	pass->nr_chained = 0;
	pass->failed = pass->again = false;
	collect_all(pass);
	pass->widened = excluded_renote(pass);
	pass->again |= pass->widened;
}
