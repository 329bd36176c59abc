#include "staging/writeback/pass.h"

#include <stdlib.h>
#include <string.h>

#include "staging/writeback/backing_io.h"

#define NODE_WIDTH 64
#define STEPS_PER_YIELD 1024

struct pace pace;

void pass_yield(void)
{
	static unsigned int steps;

	if (++steps % STEPS_PER_YIELD == 0)
		fiber_yield();
}

void pass_sort(void *items, size_t count, size_t size, int (*order)(const void *a, const void *b))
{
	if (count < 2)
		return;
	blocking_begin(BLOCKING_BRIEF);
	qsort(items, count, size, order);
	blocking_end();
}

struct dirty_inode *pass_get_inode(struct flush_pass *pass, uint64_t ino)
{
	struct dirty_inode *inode = table_find(&pass->inodes_by_ino, ino, 0, struct dirty_inode, by_ino);

	if (!inode) {
		inode = xcalloc(1, sizeof(*inode));
		inode->ino = ino;
		table_insert(&pass->inodes_by_ino, &inode->by_ino, ino, 0);
		list_append(&pass->inodes, &inode->link);
	}
	return inode;
}

struct dirty_entry *pass_find_entry(const struct flush_pass *pass, uint64_t dir, uint64_t hash)
{
	return table_find(&pass->entries_by_name, dir, hash, struct dirty_entry, by_name);
}

struct dirty_inode **pass_pick(struct flush_pass *pass, bool (*chosen)(const struct dirty_inode *inode),
			       int (*order)(const void *a, const void *b), size_t *count)
{
	struct dirty_inode **picked = xcalloc(pass->inodes_by_ino.count + 1, sizeof(struct dirty_inode *));

	*count = 0;
	pass_for_each_inode(inode, pass)
		if (chosen(inode))
			picked[(*count)++] = inode;
	if (order)
		pass_sort(picked, *count, sizeof(struct dirty_inode *), order);
	return picked;
}

/* As while a server of the backing directory fails over. */
static bool may_pass(int err)
{
	return err == -EIO || err == -ETIMEDOUT || err == -ENOTCONN || err == -ESHUTDOWN || err == -E_WORKER ||
	       err == -E_UNMOUNTED;
}

void pass_set_status(struct flush_pass *pass, struct item_status *status, enum outcome outcome, int err)
{
	if (outcome > status->outcome)
		*status = (struct item_status){ outcome, err };
	pass->failed |= outcome == FAILED;
	pass->transient_failure |= outcome == FAILED && may_pass(err);
	pass->again |= outcome == AGAIN;
	pass->has_open |= outcome == OPEN;
}

void pass_error(struct flush_pass *pass, const char *what, const char *path, int err)
{
	messages_add(&pass->general_errors, "%s %s: %s", what, path, report_strerror(err));
	pass->failed = true;
	pass->transient_failure |= may_pass(err);
}

bool pass_walk(uint64_t top, enum walk_step (*visit)(void *arg, const struct backing_dentry *name), void *arg)
{
	uint64_t *todo = array_grow(NULL, 0, sizeof(*todo));
	enum walk_step step = WALK_INTO;
	size_t nr_todo = 1;

	for (todo[0] = top; nr_todo && step != WALK_STOP;) {
		const uint64_t dir = todo[--nr_todo];

		for (struct backing_dentry name = { 0 }; step != WALK_STOP && index_next_in(dir, &name); pass_yield()) {
			step = visit(arg, &name);
			if (step != WALK_INTO || !S_ISDIR(name.type))
				continue;
			todo = array_grow(todo, nr_todo, sizeof(*todo));
			todo[nr_todo++] = name.ino;
		}
	}
	free(todo);
	return step == WALK_STOP;
}

struct item_status dirty_entry_status(const struct dirty_entry *entry)
{
	return entry->target && !entry->idle ? entry->target->status : entry->status;
}

char *dirty_entry_path(const struct dirty_entry *entry)
{
	return path_join(entry->dir->path, entry->name);
}

/* A file that was removed unwritten can be made up for only by what was closed before that removal. */
static void follow_chain(struct flush_pass *pass)
{
	for (; pass->nr_chained < pass->nr_vanished; pass->nr_chained++) {
		const struct dirty_inode *vanished = pass->vanished[pass->nr_chained];

		if (dirty_inode_removed_ns(vanished) + pass->slack_ns < pass->barrier_ns)
			break;
		pass->barrier_ns = MIN(pass->barrier_ns, vanished->note.first_closed_ns);
	}
}

static int by_time(const void *a, const void *b)
{
	return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

/* When what is still to be destroyed was given up, the earliest first. The caller frees them. */
static int64_t *waiting_times(struct flush_pass *pass, size_t *count)
{
	int64_t *times = xcalloc(pass->entries_by_name.count + pass->inodes_by_ino.count + 1, sizeof(*times));
	struct backing_dentry there;

	*count = 0;
	pass_for_each_entry(entry, pass) {
		if (dirty_entry_status(entry).outcome > OPEN && index_lookup(entry->dir->ino, entry->name, &there))
			times[(*count)++] = entry->target && !entry->idle ? entry->target->commit_ns : entry->time_ns;
	}
	pass_for_each_inode(inode, pass) {
		if (!inode->alive && inode->status.outcome)
			times[(*count)++] = dirty_inode_removed_ns(inode);
	}
	pass_sort(times, *count, sizeof(*times), by_time);
	return times;
}

/* A later pass may have another barrier, and needs each link that leads on from a removal that waits. */
static void keep_chains(struct flush_pass *pass)
{
	size_t count, next = 0;
	int64_t *times = waiting_times(pass, &count), reach_ns = INT64_MIN;

	for (size_t i = pass->nr_vanished; i--;) {
		struct dirty_inode *vanished = pass->vanished[i];

		for (; next < count && times[next] <= dirty_inode_removed_ns(vanished); next++)
			reach_ns = MAX(reach_ns, times[next]);
		/* A lost node may have removals that nobody knows of. */
		if (pass->barrier_ns == INT64_MIN || reach_ns + pass->slack_ns >= vanished->note.first_closed_ns) {
			vanished->keeps_note = true;
			reach_ns = dirty_inode_removed_ns(vanished);
		}
	}
	free(times);
}

void pass_lower_barrier(struct flush_pass *pass, const struct dirty_inode *inode)
{
	const int64_t closed_ns = inode->note.first_closed_ns;
	const int64_t time_ns = closed_ns ? MIN(closed_ns, inode->commit_ns) : inode->commit_ns;

	pass->barrier_ns = MIN(pass->barrier_ns, time_ns);
	if (inode->status.outcome == OPEN || inode->status.outcome == FAILED)
		pass->lasting_barrier_ns = MIN(pass->lasting_barrier_ns, time_ns);
	follow_chain(pass);
}

bool pass_may_destroy(struct flush_pass *pass, int64_t time_ns)
{
	if (time_ns + pass->slack_ns < pass->barrier_ns)
		return true;
	pass->outrun |= time_ns + pass->slack_ns < pass->lasting_barrier_ns;
	return false;
}

bool pass_should_end(struct flush_pass *pass)
{
	const bool asked = pace.express_asks || (pass->scope.count && pace.wants_room);

	pass->interrupted |= pace.stopped || (asked && monotonic_ns() >= pass->patient_until_ns);
	return pass->interrupted;
}

bool pass_wait(struct flush_pass *pass, int64_t deadline_ns)
{
	if (pass_should_end(pass))
		return false;
	if (pass->patient_until_ns > monotonic_ns())
		deadline_ns = MIN(deadline_ns, pass->patient_until_ns);
	waitq_wait(&pace.changed, deadline_ns);
	return true;
}

void pace_note_freeing(void)
{
	pace.freeings++;
	pace.wants_room = false;
	waitq_wake_all(&pace.changed);
}

void ack_list_add(struct ack_list *acks, uint64_t id, uint64_t hash, uint64_t seq)
{
	acks->acks = array_grow(acks->acks, acks->count, sizeof(*acks->acks));
	acks->acks[acks->count++] = (struct change_ack){ id, hash, seq };
}

/* A note that stays is harmless: the next pass finds nothing to do for it. */
static int deliver(void *ack_lists, size_t node)
{
	struct ack_list *acks = (struct ack_list *)ack_lists + node;

	if (!index_check())
		changelog_forget((uint32_t)node, acks->acks, acks->count);
	free(acks->acks);
	return 0;
}

void ack_lists_deliver(struct ack_list *ack_lists)
{
	fiber_each(job.nr_nodes, NODE_WIDTH, deliver, ack_lists);
	free(ack_lists);
}

static bool has_no_use(const struct dirty_inode *inode)
{
	return S_ISREG(inode->state.attr.mode) && inode->alive && inode->named && list_empty(&inode->entries);
}

/* With `early`, only of the files that are excluded, so that they do not count as still to drain meanwhile. */
static void forget(struct flush_pass *pass, bool early)
{
	struct ack_list *ack_lists = xcalloc(job.nr_nodes, sizeof(*ack_lists));

	pass_for_each_entry(entry, pass)
		if (!early && entry->seq && dirty_entry_status(entry).outcome == DONE)
			ack_list_add(&ack_lists[entry->node], entry->dir->ino, entry->by_name.subkey, entry->seq);
	pass_for_each_inode(inode, pass)
		if (inode->note.seq && inode->status.outcome == DONE && !inode->keeps_note &&
		    (!early || has_no_use(inode)))
			ack_list_add(&ack_lists[ino_node(inode->ino)], inode->ino, 0, inode->note.seq);
	ack_lists_deliver(ack_lists);
}

/* What was written with gaps is the user's from now on. */
static void forget_gone(const struct dirty_inode *inode)
{
	struct revision revision = { 0 };

	if (!revision_next(inode->ino, &revision) || index_begin())
		return;
	for (struct backing_dentry name = { 0 }; index_next_name_of(inode->ino, &name);)
		if (!name_is_hidden(name.name.text) && revision_get(name.ino, name.revision, &revision) &&
		    revision.flags & REVISION_GAPS)
			index_drop(&name);
	revisions_prune(inode->ino, true);
	db_commit();
	fiber_yield();
}

static int unpin(void *arg, size_t node)
{
	(void)arg;
	changelog_unpin((uint32_t)node);
	return 0;
}

/* A name whose file is replaced, or is renamed, again and again can only be caught by a pinned pass. */
static void note_overdue(struct flush_pass *pass)
{
	const int64_t since_ns = realtime_ns() - OVERDUE_NS;

	pass_for_each_entry(entry, pass) {
		if (!entry->target || dirty_entry_status(entry).outcome != AGAIN)
			continue;
		pass->outrun |= entry->seq && entry->first_ns < since_ns;
		pass->outrun |= entry->target->note.moved && entry->target->note.first_ns < since_ns;
	}
}

static void take_steps(struct flush_pass *pass)
{
	dirty_collect(pass);
	forget(pass, true);
	dirs_restrict(pass);
	dirs_make(pass);
	commit_in_order(pass);
	dirs_repair(pass);
	removals_run(pass);
	logs_run(pass);
	log_backups_settle(pass);
	writes_for_open_files(pass);
	dirs_set_attrs(pass);
	pass_for_each_inode(inode, pass)
		if (dirty_inode_is_gone(inode))
			forget_gone(inode);
	keep_chains(pass);
	note_overdue(pass);
	forget(pass, false);
	if (pass->pinned)
		fiber_each(job.nr_nodes, NODE_WIDTH, unpin, NULL);
}

void pass_run(struct flush_pass *pass)
{
	int err;

	index_trust();
	err = oplog_recover();

	if (err)
		pass_error(pass, "cannot finish changing", job.backing_path, err);
	if (!err)
		in_place_recover();
	if (!err && pass->tidying)
		excluded_keep_found(pass);
	if (!err && pass->discards)
		removals_drop_temps(pass);
	else if (!pass->failed)
		take_steps(pass);
	if (!pass->interrupted && !oplog_doubt())
		audit_run(pass);
	if (pass->tidying && (pass->discards || !pass->failed))
		modes_take_back(pass);
	if (index_check())
		pass_error(pass, "cannot read node 0's records of", job.backing_path, -EIO);
	if (pass->failed && backing_root_is_gone()) {
		messages_add(&pass->general_errors, "%s is missing, or its file system is not mounted",
			     job.backing_path);
		pass->transient_failure = true;
	}
}

void pass_free(struct flush_pass *pass)
{
	list_for_each(entry, &pass->entries, struct dirty_entry, link)
		free(entry);
	list_for_each(inode, &pass->inodes, struct dirty_inode, link) {
		free(inode->name);
		free(inode->path);
		free(inode);
	}
	free(pass->inodes_by_ino.buckets);
	free(pass->entries_by_name.buckets);
	free(pass->vanished);
	messages_clear(&pass->general_errors);
	pass->inodes_by_ino = pass->entries_by_name = (struct table){ 0 };
	pass->inodes = pass->entries = (struct list){ 0 };
	pass->vanished = NULL;
	pass->last_described = NULL;
	free(pass->admitted_dir);
	pass->admitted_dir = NULL;
}
