/*
 * Commits files, and renames of directories, in order of time. Files go in groups: the temporary files of several
 * groups are written side by side, while the first group gets its names.
 */
#include <stdlib.h>

#include "staging/writeback/in_place.h"
#include "staging/writeback/pass.h"

#define GRACE_NS NS_PER_S
/* Between making a file and opening it, it looks closed and empty. */
#define EMPTY_GRACE_NS (20 * NS_PER_MS)
#define GATHER_NS (100 * NS_PER_MS)
/* A close reaches the daemon after the call has returned, so perhaps after later ones. Its last write does not. */
#define LATE_CLOSE_NS (100 * NS_PER_MS)
#define GROUP_MOST 256
#define GROUP_BYTES (8 * MIB)
#define AHEAD_BYTES_PER_NODE (16 * MIB)
#define AHEAD_SMALL_GROUPS 4
#define AHEAD_MOST 256
#define PLAN_WIDTH 16

struct commit_group {
	struct list link;
	struct dirty_inode **files;
	size_t count;
	uint64_t bytes;
	struct dirty_inode *with_temp[GROUP_MOST];
	size_t nr_with_temp;
	struct temp_write *write;
	struct flush_pass *pass;
	struct in_place *plans; /* by the place in `files` */
};

struct commit_queue {
	struct flush_pass *pass;
	struct dirty_inode **inodes;
	size_t count, next;
	struct list groups; /* begun, in order */
	size_t nr_groups;
	uint64_t bytes;
};

static bool is_dirty(const struct dirty_inode *inode)
{
	return S_ISREG(inode->state.attr.mode) && !(inode->state.flags & INODE_BACKED);
}

static void hold_above(struct flush_pass *pass, uint64_t dir, bool files_too)
{
	for (struct backing_dentry name = { .dir = dir }; name.dir;) {
		struct dirty_inode *above = pass_get_inode(pass, name.dir);

		if (above->holds_files || (above->holds_moves && !files_too))
			return;
		above->holds_moves = true;
		above->holds_files = files_too;
		index_dir_name(above->ino, &name);
	}
}

void commit_missed(struct flush_pass *pass, struct dirty_inode *inode, enum outcome outcome, int err)
{
	pass_set_status(pass, &inode->status, outcome, err);
	if (outcome != OPEN || (inode->note.first_closed_ns && !pass->flushing))
		pass_lower_barrier(pass, inode);
	if (outcome == OPEN)
		return;
	inode_for_each_entry(entry, inode)
		hold_above(pass, entry->dir->ino, inode->in_scope);
}

/*
 * A file may be a marker, which says that earlier ones in its directory or below are complete, so it waits for them.
 * During a flush, or when space is short, it goes ahead of one that has failed, unless it is empty or would replace
 * something.
 */
bool commit_is_held(const struct flush_pass *pass, const struct dirty_inode *file)
{
	const bool presses =
		pass->failed && (pass->flushing || pace.wants_room) && is_dirty(file) && file->state.attr.size;
	struct backing_dentry there;

	inode_for_each_entry(entry, file)
		if (entry->dir->holds_files && (!presses || index_lookup(entry->dir->ino, entry->name, &there)))
			return true;
	return false;
}

static int64_t closed_ns(const struct dirty_inode *file)
{
	const int64_t noted_ns = file->note.closed_ns ? file->note.closed_ns : file->note.last_ns;

	return noted_ns ? MAX(MIN(noted_ns, file->state.attr.ctime_ns), noted_ns - LATE_CLOSE_NS) : 0;
}

static int64_t named_ns(const struct dirty_entry *entry, const struct dirty_inode *file)
{
	return entry->uncovered ? MIN(entry->time_ns, file->state.attr.ctime_ns) : entry->time_ns;
}

static void time_file(struct dirty_inode *file)
{
	file->commit_ns = is_dirty(file) && !file_is_in_flux(file) ? closed_ns(file) : file->note.first_ns;
	inode_for_each_entry(entry, file)
		file->commit_ns = MAX(file->commit_ns, named_ns(entry, file));
}

static void time_above(struct flush_pass *pass, struct dirty_inode *dir, int64_t commit_ns)
{
	for (struct backing_dentry name; dir->latest_below_ns < commit_ns; dir = pass_get_inode(pass, name.dir)) {
		dir->latest_below_ns = commit_ns;
		if (!index_dir_name(dir->ino, &name))
			break;
	}
}

/* One that takes the place of what was removed does so only when it is complete. */
static void time_dir(struct flush_pass *pass, struct dirty_inode *dir)
{
	struct backing_dentry there;

	inode_for_each_entry(entry, dir) {
		dir->commit_ns = entry->time_ns;
		if (index_lookup(entry->dir->ino, entry->name, &there) && !pass_get_inode(pass, there.ino)->alive)
			dir->commit_ns = MAX(dir->commit_ns, dir->latest_below_ns + 1);
	}
}

static bool needs_commit(const struct dirty_inode *inode)
{
	return !list_empty(&inode->entries) && (!inode->name || dirs_needs_move(inode));
}

static int by_commit_time(const void *a, const void *b)
{
	const struct dirty_inode *left = dirty_inode_at(a), *right = dirty_inode_at(b);

	if (left->commit_ns != right->commit_ns)
		return left->commit_ns < right->commit_ns ? -1 : 1;
	return (left->ino > right->ino) - (left->ino < right->ino);
}

/* Until when, by realtime_ns(), it is left alone, in case it is removed at once. */
static int64_t grace_ends_ns(const struct flush_pass *pass, const struct dirty_inode *file)
{
	const int64_t since_ns = MIN(closed_ns(file) + LATE_CLOSE_NS, pass->collected_ns);

	if (!is_dirty(file) || !file->in_scope || file_is_open(file))
		return 0;
	if (pace.urgent || pace.wants_room || pass->pinned || pass->scope.count)
		return file->state.attr.size || !file->young ? 0 : pass->collected_ns + EMPTY_GRACE_NS;
	return since_ns + GRACE_NS;
}

/* By its latest state. */
static bool may_go_on(struct flush_pass *pass, struct dirty_inode *file)
{
	if (file->status.outcome > OPEN)
		return false;
	if (file->state.err && !dirty_inode_is_gone(file)) {
		commit_missed(pass, file, FAILED, file->state.err);
	} else if (dirty_inode_is_gone(file) || (!file->state.attr.nlink && !pass->pinned)) {
		/* Nothing waits for it but removals. */
		pass_set_status(pass, &file->status, AGAIN, 0);
		pass_lower_barrier(pass, file);
	} else if (!pass->pinned && file->state.place != file->collected_place) {
		commit_missed(pass, file, AGAIN, 0);
	} else if (commit_is_held(pass, file)) {
		commit_missed(pass, file, HELD, 0);
	}
	return file->status.outcome <= OPEN;
}

/* Returns whether its content is to be written. */
static bool prepare(struct flush_pass *pass, struct dirty_inode *file)
{
	struct revision latest;

	if (!file->in_scope) {
		commit_missed(pass, file, file_is_in_flux(file) ? OPEN : HELD, 0);
		pass_set_status(pass, &file->status, HELD, 0);
	}
	inode_for_each_entry(entry, file)
		if (!file->status.outcome && !index_has_dir(entry->dir->ino))
			commit_missed(pass, file, entry->dir->status.outcome ? HELD : AGAIN, 0);
	if (file->status.outcome)
		return false;
	file->version = file->state.attr.version;
	if (file_is_in_flux(file)) {
		file->version = revision_latest(file->ino, &latest) ? latest.version : 0;
		commit_missed(pass, file, OPEN, 0);
	} else if (file->was_in_flux && !pass->pinned) {
		/* Its place in the order is the time of its close, which only the next pass knows. */
		pass_set_status(pass, &file->status, AGAIN, 0);
		if (file->note.first_closed_ns)
			pass_lower_barrier(pass, file);
	} else {
		return may_go_on(pass, file) && file_needs_temp(pass, file);
	}
	return false;
}

static int plan_in_place(void *arg, size_t i)
{
	const struct commit_group *group = arg;

	if (group->with_temp[i])
		in_place_plan(group->pass, group->with_temp[i], &group->plans[i]);
	return 0;
}

/* Decides how each file's content gets there, and leaves those in `with_temp` that need a temporary file. */
static void plan_group(struct commit_group *group)
{
	group->plans = xcalloc(group->count, sizeof(*group->plans));
	for (size_t i = 0; i < group->count; i++)
		group->with_temp[i] = prepare(group->pass, group->files[i]) ? group->files[i] : NULL;
	fiber_each(group->count, PLAN_WIDTH, plan_in_place, group);
	for (size_t i = 0; i < group->count; i++) {
		const int err = group->plans[i].err;

		if (err)
			commit_missed(group->pass, group->files[i], err == -ESTALE ? AGAIN : FAILED, err);
		else if (group->with_temp[i] && !group->plans[i].how)
			group->with_temp[group->nr_with_temp++] = group->files[i];
	}
}

static bool is_ready(const struct flush_pass *pass, const struct dirty_inode *file)
{
	return grace_ends_ns(pass, file) <= realtime_ns() &&
	       (!file->in_scope || file_is_open(file) || !writes_include(file->ino));
}

static void begin_group(struct commit_queue *queue)
{
	struct commit_group *group = xcalloc(1, sizeof(*group));

	for (group->files = queue->inodes + queue->next; queue->next < queue->count; queue->next++, group->count++) {
		const struct dirty_inode *file = queue->inodes[queue->next];
		const uint64_t bytes = is_dirty(file) && file->in_scope ? file->state.attr.size : 0;

		if (group->count && (file->name || !is_ready(queue->pass, file) || group->count == GROUP_MOST ||
				     group->bytes + bytes > GROUP_BYTES))
			break;
		group->bytes += bytes;
	}
	dirty_describe(group->files, group->count);
	group->pass = queue->pass;
	plan_group(group);
	if (group->nr_with_temp)
		group->write = write_start(queue->pass, group->with_temp, group->nr_with_temp);
	list_append(&queue->groups, &group->link);
	queue->nr_groups++;
	queue->bytes += group->bytes;
}

static void take_temp(struct flush_pass *pass, struct dirty_inode *file, const struct temp_file *temp)
{
	const bool stays_open = file->busy && file->state.attr.writers;

	file->busy &= temp->whole;
	if (temp->whole)
		file->version = temp->version;
	else if (temp->err && temp->err != -ESTALE)
		commit_missed(pass, file, FAILED, temp->err);
	else if (may_go_on(pass, file))
		commit_missed(pass, file, pass->impatient || stays_open ? OPEN : AGAIN, 0);
}

static void end_first_group(struct commit_queue *queue)
{
	struct commit_group *group = list_first(&queue->groups, struct commit_group, link);
	struct flush_pass *pass = queue->pass;
	const bool written = !group->write || write_await(pass, group->write);

	if (written && group->write)
		dirty_describe(group->with_temp, group->nr_with_temp);
	for (size_t i = 0; i < group->count; i++)
		if (!written)
			commit_missed(pass, group->files[i], HELD, 0);
	for (size_t i = 0, next = 0; i < group->count && written; i++) {
		struct dirty_inode *file = group->files[i];

		if (group->write && next < group->nr_with_temp && group->with_temp[next] == file)
			take_temp(pass, file, write_result(group->write, next++));
		/* A file that was closed before it may not be among the notes. */
		if (!file->status.outcome && is_dirty(file) && file->closed_young && !pass->pinned && !file->busy)
			commit_missed(pass, file, AGAIN, 0);
		/* Its change shows at once, so what comes before it must have arrived. */
		if (group->plans[i].how)
			oplog_run_queued();
		if (group->plans[i].how && !file->status.outcome && may_go_on(pass, file))
			in_place_commit(pass, file, &group->plans[i]);
		if (file->version && may_go_on(pass, file))
			commit_file(pass, file);
	}
	commit_files_finish(pass, group->files, group->count);
	if (group->write)
		write_put(group->write);
	list_remove_first(&queue->groups);
	queue->nr_groups--;
	queue->bytes -= group->bytes;
	free(group->plans);
	free(group);
}

static bool may_begin(const struct commit_queue *queue)
{
	const struct dirty_inode *next = queue->next < queue->count ? queue->inodes[queue->next] : NULL;

	if (!next || next->name || !is_ready(queue->pass, next) || queue->nr_groups >= AHEAD_MOST)
		return false;
	return queue->nr_groups < job.nr_nodes || (queue->nr_groups < AHEAD_SMALL_GROUPS * job.nr_nodes &&
						   queue->bytes < AHEAD_BYTES_PER_NODE * job.nr_nodes);
}

static void await_file(struct flush_pass *pass, const struct dirty_inode *file)
{
	const int64_t left_ns = grace_ends_ns(pass, file) - realtime_ns();

	if (left_ns <= 0) {
		writes_await_file(pass, file->ino);
		return;
	}
	pass->patient_until_ns = 0;
	/* Should the clock be set back, the grace does not grow. */
	if (left_ns > GRACE_NS)
		pass->collected_ns = realtime_ns();
	pass_wait(pass, monotonic_ns() + MIN(left_ns, GRACE_NS) + (left_ns > EMPTY_GRACE_NS ? GATHER_NS : 0));
}

/* Moves that had to wait, because the new place still lay within the directory itself. */
static void move_the_rest(struct flush_pass *pass, struct dirty_inode **dirs, size_t count)
{
	for (size_t before = 0; count && count != before;) {
		before = count;
		count = 0;
		for (size_t i = 0; i < before; i++, pass_yield())
			if (!dirs_move(pass, dirs[i]))
				dirs[count++] = dirs[i];
	}
	for (size_t i = 0; i < count; i++)
		commit_missed(pass, dirs[i], pass->failed ? HELD : AGAIN, 0);
}

static void fill_queue(struct commit_queue *queue)
{
	queue->inodes = pass_pick(queue->pass, needs_commit, NULL, &queue->count);
	for (size_t i = 0; i < queue->count; i++, pass_yield()) {
		queue->inodes[i]->collected_place = queue->inodes[i]->state.place;
		queue->inodes[i]->busy = file_is_overdue(queue->pass, queue->inodes[i]);
		queue->inodes[i]->was_in_flux = file_is_in_flux(queue->inodes[i]);
		if (!queue->inodes[i]->name)
			time_file(queue->inodes[i]);
	}
	/* The latest first, so that each directory is climbed through once. */
	pass_sort(queue->inodes, queue->count, sizeof(struct dirty_inode *), by_commit_time);
	for (size_t i = queue->count; i--; pass_yield())
		inode_for_each_entry(entry, queue->inodes[i])
			if (!queue->inodes[i]->name)
				time_above(queue->pass, entry->dir, queue->inodes[i]->commit_ns);
	for (size_t i = 0; i < queue->count; i++, pass_yield())
		if (queue->inodes[i]->name)
			time_dir(queue->pass, queue->inodes[i]);
	pass_sort(queue->inodes, queue->count, sizeof(struct dirty_inode *), by_commit_time);
}

void commit_in_order(struct flush_pass *pass)
{
	struct commit_queue queue = { .pass = pass };
	struct dirty_inode **late;
	size_t nr_late = 0;

	pass->collected_ns = realtime_ns();
	fill_queue(&queue);
	late = xcalloc(queue.count + 1, sizeof(struct dirty_inode *));
	while (queue.nr_groups || (queue.next < queue.count && !pass_should_end(pass))) {
		if (may_begin(&queue) && !pass_should_end(pass))
			begin_group(&queue);
		else if (queue.nr_groups)
			end_first_group(&queue);
		else if (!queue.inodes[queue.next]->name)
			await_file(pass, queue.inodes[queue.next]);
		else if (!dirs_move(pass, queue.inodes[queue.next++]))
			late[nr_late++] = queue.inodes[queue.next - 1];
		pass_yield();
	}
	for (; queue.next < queue.count; queue.next++, pass_yield())
		commit_missed(pass, queue.inodes[queue.next], HELD, 0);
	move_the_rest(pass, late, nr_late);
	free(late);
	free(queue.inodes);
}
