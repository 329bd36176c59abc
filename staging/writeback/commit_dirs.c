/*
 * Commits directories. A new one that was renamed already, or whose name is taken, is filled under a hidden name and
 * renamed in commit order, so that what the mount published in one step appears in one step.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "staging/writeback/import.h"
#include "staging/writeback/pass.h"

#define NAMES_PER_CHANGE 8
#define KEYS_PER_CHANGE 64

static struct dirty_entry *entry_of(const struct dirty_inode *dir)
{
	return list_first(&dir->entries, struct dirty_entry, of_target);
}

static struct backing_dentry name_of(uint64_t dir)
{
	struct backing_dentry name = { .ino = ROOT_INO, .type = S_IFDIR, .name.text = "." };

	index_dir_name(dir, &name);
	return name;
}

/* Records that write-back is changing the directory, so that this pass or a later one restores its attributes. */
static int touch(struct flush_pass *pass, uint64_t dir)
{
	const struct index_key key = index_key(KEY_TOUCHED, dir, 0, 0);
	struct dirty_inode *inode = pass_get_inode(pass, dir);
	struct revision revision;
	int err = revision_get(dir, 0, &revision) ? index_begin() : -ESTALE;

	inode->touched = inode->in_scope = true;
	if (err)
		return err;
	revision.applied.mtime_ns = TIME_TOUCHED;
	revision_put(&revision);
	db_put(DB_BACKING, DB_BYTES(key), (struct db_bytes){ "", 0 });
	return db_commit();
}

bool dirs_next_touched(uint64_t *dir)
{
	uint64_t numbers[3] = { *dir + 1, 0, 0 };
	struct db_bytes value;
	const bool found = index_seek(KEY_TOUCHED, numbers, &value);

	*dir = numbers[0];
	return found;
}

static void open_up(struct flush_pass *pass, uint64_t dir, uint32_t needed)
{
	struct queued_op queued = { .record = { .kind = NSOP_SETATTR, .flags = NSOP_MODE, .to = name_of(dir) } };
	struct revision revision;

	if (!revision_get(dir, 0, &revision) || (revision.applied.mode & needed) == needed ||
	    revision.stamp.uid != geteuid())
		return;
	queued.record.applied = revision.applied;
	queued.record.applied.mode |= S_IRWXU;
	if (!touch(pass, dir))
		oplog_run_now(&queued);
}

/* From `dir` up, until the root or one that is `done`. The caller frees it. */
static struct dirty_inode **way_up(struct flush_pass *pass, uint64_t dir, bool (*done)(const struct dirty_inode *dir),
				   size_t *count)
{
	struct dirty_inode **way = NULL;

	for (*count = 0; dir && !done(pass_get_inode(pass, dir)); dir = name_of(dir).dir) {
		way = array_grow(way, *count, sizeof(struct dirty_inode *));
		way[(*count)++] = pass_get_inode(pass, dir);
	}
	return way;
}

static bool is_searchable(const struct dirty_inode *dir)
{
	return dir->searchable;
}

void dirs_enter(struct flush_pass *pass, uint64_t dir)
{
	struct dirty_inode *inode = pass_get_inode(pass, dir);
	struct dirty_inode **way;
	size_t depth;

	if (inode->entered)
		return;
	inode->entered = true;
	touch(pass, dir);
	if (!geteuid())
		return;
	way = way_up(pass, name_of(dir).dir, is_searchable, &depth);
	while (depth--) {
		open_up(pass, way[depth]->ino, S_IXUSR);
		way[depth]->searchable = true;
	}
	open_up(pass, dir, S_IRWXU);
	free(way);
}

static bool is_new_dir(const struct dirty_inode *inode)
{
	return inode->name && entry_of(inode) && !index_has_dir(inode->ino);
}

static int by_depth(const void *a, const void *b)
{
	const size_t left = dirty_inode_at(a)->depth, right = dirty_inode_at(b)->depth;

	return left != right ? (left > right) - (left < right)
			     : strcmp(dirty_inode_at(a)->path, dirty_inode_at(b)->path);
}

static void on_made(const struct queued_op *queued, int err)
{
	if (err)
		commit_missed(queued->arg, pass_get_inode(queued->arg, queued->record.to.ino), FAILED, err);
}

static struct queued_op making(const struct dirty_inode *dir, struct backing_dentry name)
{
	return (struct queued_op){ .record = { .kind = NSOP_CREATE, .to = name, .applied = attrs_for_new(dir, 0) } };
}

static void make(struct flush_pass *pass, struct dirty_inode *dir)
{
	const struct dirty_entry *entry = entry_of(dir);
	const uint64_t parent = entry->dir->ino;
	struct queued_op queued;
	struct backing_dentry there;
	bool hidden;
	int err;

	oplog_run_if_related(dir->ino, parent, entry->name);
	if (!dir->in_scope || !index_has_dir(parent) || pace.stopped) {
		commit_missed(pass, dir, !dir->in_scope || entry->dir->status.outcome ? HELD : AGAIN, 0);
		return;
	}
	hidden = dirty_inode_was_moved(dir) || index_lookup(parent, entry->name, &there);
	queued = making(dir, dentry_make(parent, hidden ? temp_file_name(dir->ino, 0).text : entry->name, dir->ino, 0,
					 S_IFDIR));
	queued.done = on_made;
	queued.arg = pass;
	dirs_enter(pass, parent);
	err = attrs_add_acls(&queued);
	if (err)
		commit_missed(pass, dir, err == -ESTALE ? AGAIN : FAILED, err);
	else
		oplog_queue(&queued);
}

void dirs_make(struct flush_pass *pass)
{
	size_t count;
	struct dirty_inode **dirs = pass_pick(pass, is_new_dir, by_depth, &count);

	for (size_t i = 0; i < count; i++, pass_yield())
		make(pass, dirs[i]);
	oplog_run_queued();
	free(dirs);
}

bool dirs_needs_move(const struct dirty_inode *dir)
{
	struct backing_dentry there;

	inode_for_each_entry(entry, dir)
		if (!index_lookup(entry->dir->ino, entry->name, &there) || there.ino != dir->ino)
			return index_has_dir(dir->ino);
	return false;
}

/* Returns whether any was left. */
static bool reparent_some(uint64_t dir, uint64_t stand_in)
{
	struct backing_dentry name = { 0 };
	size_t count = 0;

	for (; count < NAMES_PER_CHANGE && index_next_in(dir, &name); count++) {
		struct backing_dentry moved = name;

		index_drop(&name);
		moved.dir = stand_in;
		index_put(&moved);
	}
	return count;
}

/*
 * Where a directory cannot be moved (EXDEV), the one that is there passes to an inode number that names nothing, and so
 * is removed in due course. Ours is made anew, and its names move one by one. Until all have passed, both numbers lead
 * to the old place, so this can be cut short and done again.
 */
static int leave_behind(struct dirty_inode *dir, const struct backing_dentry *name)
{
	const struct index_key key = index_key(KEY_NAME_OF, dir->ino, name->dir, name->hash);
	struct backing_dentry stand_in = *name;
	struct revision revision = { 0 };
	int err = dir->state.flags & INODE_UNLISTED ? import_names(dir->ino, NULL) : 0;

	err = err ? err : MIN(changelog_renote(dir->ino, false), 0);
	if (!err && stand_in.ino == dir->ino && !(stand_in.ino = inode_next_number()))
		err = -ENOSPC;
	for (bool first = true, more = true; more && !err && !(err = index_begin()); first = false) {
		if (first && revision_get(dir->ino, 0, &revision)) {
			revision.ino = stand_in.ino;
			revision_put(&revision);
			index_put(&stand_in);
			db_put(DB_BACKING, DB_BYTES(key), (struct db_bytes){ "", 0 });
		}
		more = reparent_some(dir->ino, stand_in.ino);
		if (!more) {
			db_delete(DB_BACKING, DB_BYTES(key));
			index_forget_path(dir->ino);
			revisions_prune(dir->ino, true);
		}
		err = db_commit();
	}
	return err;
}

static struct item_status move(struct flush_pass *pass, struct dirty_inode *dir, const struct dirty_entry *entry)
{
	struct queued_op queued = { .record = { .kind = NSOP_RENAME, .applied.uid = dir->state.attr.uid } };
	struct item_status status;
	int err = -EXDEV;

	if (!writes_await_below(pass, dir->ino))
		return (struct item_status){ HELD, 0 };
	status = removals_displace(pass, entry, dir);
	if (status.outcome)
		return status;
	queued.record.from = name_of(dir->ino);
	queued.record.to = dentry_make(entry->dir->ino, entry->name, dir->ino, 0, S_IFDIR);
	dirs_enter(pass, queued.record.from.dir);
	dirs_enter(pass, queued.record.to.dir);
	dirs_enter(pass, dir->ino);
	if (queued.record.from.ino == dir->ino)
		err = oplog_run_now(&queued);
	if (err != -EXDEV ||
	    (queued.record.from.dir == queued.record.to.dir && name_is_hidden(queued.record.from.name.text)))
		return (struct item_status){ err ? FAILED : DONE, err == -E_CHANGED ? -ENOENT : err };
	err = leave_behind(dir, &queued.record.from);
	pass->widened = true;
	return (struct item_status){ err ? FAILED : AGAIN, err };
}

bool dirs_move(struct flush_pass *pass, struct dirty_inode *dir)
{
	const struct dirty_entry *entry = entry_of(dir);
	const bool current = dir->entries.next == dir->entries.prev &&
			     (pass->pinned || place_of(entry->dir->ino, entry->name) == dir->state.place);
	struct item_status status = { AGAIN, 0 };

	oplog_run_queued();
	if (!dir->in_scope || dir->holds_moves || pass_should_end(pass))
		status.outcome = HELD;
	else if (current && index_within(entry->dir->ino, dir->ino))
		return false;
	else if (current && index_has_dir(entry->dir->ino))
		status = move(pass, dir, entry);
	if (status.outcome)
		commit_missed(pass, dir, status.outcome, status.err);
	return true;
}

static bool is_repaired(const struct dirty_inode *dir)
{
	return dir->repaired || dir->ino == ROOT_INO;
}

static void repair(struct flush_pass *pass, struct dirty_inode *dir)
{
	struct stat_query query = { .path = index_path(dir->ino, ".") };
	struct dirty_inode **way;
	size_t depth;
	int err = 0;

	if (!query.path)
		return;
	backing_stat(&query, 1, 0);
	free((char *)query.path);
	if (query.err || S_ISDIR(query.stamp.mode) || dir->ino == ROOT_INO)
		return;
	way = way_up(pass, dir->ino, is_repaired, &depth);
	while (depth-- && !err) {
		struct dirty_inode *step = way[depth];
		struct queued_op queued = making(step, name_of(step->ino));

		queued.record.applied.mode |= S_IFDIR;
		err = attrs_add_acls(&queued);
		if (!err)
			err = oplog_run_now(&queued);
		step->repaired = !err;
	}
	free(way);
}

static bool repair_once(struct flush_pass *pass, uint64_t ino)
{
	struct dirty_inode *dir = pass_get_inode(pass, ino);

	if (!dir->repaired && !dir->checked)
		repair(pass, dir);
	dir->checked = true;
	return dir->repaired;
}

void dirs_repair(struct flush_pass *pass)
{
	pass_for_each_inode(inode, pass) {
		struct item_status *status = &inode->status;
		bool repaired = false;

		if (status->outcome != FAILED || (status->err != -ENOENT && status->err != -ENOTDIR))
			continue;
		inode_for_each_entry(entry, inode)
			repaired |= repair_once(pass, entry->dir->ino);
		for (struct backing_dentry name = { 0 }; index_next_name_of(inode->ino, &name);)
			repaired |= repair_once(pass, S_ISDIR(name.type) ? name.ino : name.dir);
		if (repaired)
			*status = (struct item_status){ AGAIN, 0 };
		pass->again |= repaired;
		pass->widened |= repaired;
	}
}

static bool may_need_attrs(const struct dirty_inode *inode)
{
	return inode->name && inode->path && inode->alive && (!inode->excluded || inode->touched) &&
	       index_has_dir(inode->ino);
}

/* Nobody gets more rights yet: what the job has removed or closed in there may not have arrived. */
static void restrict_dir(const struct dirty_inode *dir)
{
	const struct attr *attr = &dir->state.attr;
	struct queued_op queued = { .record = { .kind = NSOP_SETATTR, .flags = NSOP_MODE, .to = name_of(dir->ino) } };
	struct applied_attrs *applied = &queued.record.applied;
	struct revision revision;

	if (queued.record.to.ino != dir->ino || !revision_get(dir->ino, 0, &revision))
		return;
	*applied = applied_of(attr, 0);
	applied->mode = (attr->mode & ~ACCESSPERMS) | (revision.applied.mode & (attr->mode | S_IRWXU) & ACCESSPERMS);
	if (applied->gid != revision.applied.gid)
		queued.record.flags |= NSOP_OWNER;
	else if (applied->mode == revision.applied.mode &&
		 !(dir->state.has_chosen_acls && dir->state.xattr_sum != revision.applied.xattr_sum))
		return;
	if (!dir->state.has_chosen_acls || !attrs_add_acls(&queued))
		oplog_queue(&queued);
}

void dirs_restrict(struct flush_pass *pass)
{
	pass_for_each_inode(dir, pass) {
		if (may_need_attrs(dir) && dir->in_scope && !pace.stopped &&
		    dir->state.attr.marks & (MARK_MODE_CHOSEN | MARK_OWNER_CHOSEN))
			restrict_dir(dir);
	}
	oplog_run_queued();
}

static bool is_restored(const struct dirty_inode *dir)
{
	return dir->touched && (!index_has_dir(dir->ino) || dirty_inode_is_gone(dir) ||
				(dir->described && !dir->state.err && !dir->status.outcome));
}

static void forget_touched(struct flush_pass *pass)
{
	size_t count;
	struct dirty_inode **dirs = pass_pick(pass, is_restored, NULL, &count);

	for (size_t done = 0; done < count && !index_begin(); fiber_yield()) {
		for (const size_t end = MIN(done + KEYS_PER_CHANGE, count); done < end; done++) {
			const struct index_key key = index_key(KEY_TOUCHED, dirs[done]->ino, 0, 0);

			db_delete(DB_BACKING, DB_BYTES(key));
		}
		db_commit();
	}
	free(dirs);
}

/* The deepest first, since a mode may shut us out. */
void dirs_set_attrs(struct flush_pass *pass)
{
	size_t count;
	struct dirty_inode **dirs = pass_pick(pass, may_need_attrs, by_depth, &count);

	for (; count--; pass_yield()) {
		struct dirty_inode *dir = dirs[count];
		const struct backing_dentry name = name_of(dir->ino);
		const bool shuts = (dir->state.attr.mode & S_IRWXU) != S_IRWXU;

		if (!dir->in_scope || pace.stopped || (shuts && !writes_await_below(pass, dir->ino)))
			pass_set_status(pass, &dir->status, HELD, 0);
		else if (name.ino == dir->ino)
			attrs_follow(pass, dir, &name);
	}
	oplog_run_queued();
	free(dirs);
	forget_touched(pass);
}
