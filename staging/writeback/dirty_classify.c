/* Sorts a pass's dirty entries: those that are excluded or out of date, removals, and names that an inode is to get. */
#include <stdlib.h>
#include <string.h>

#include "staging/writeback/pass.h"

/* Marks a directory whose path is being worked out. Nodes describe at different moments, so there may be a loop. */
static char on_the_way[] = "";

/* A directory that is removed, or whose home is lost, goes by its name in the backing directory. */
static struct dirty_inode *parent_of(struct flush_pass *pass, const struct dirty_inode *dir, struct name *name)
{
	struct backing_dentry there = { .dir = ROOT_INO, .name.text = "?" };

	if (dir->alive && dir->name) {
		there = dentry_make(dir->state.attr.parent, dir->name, 0, 0, 0);
	} else {
		struct backing_dentry found;

		there = index_dir_name(dir->ino, &found) ? found : there;
	}
	*name = there.name;
	return pass_get_inode(pass, there.dir);
}

static void find_path(struct flush_pass *pass, struct dirty_inode *dir)
{
	struct dirty_inode **way = NULL, *above = dir;
	size_t depth = 0;
	struct name name;

	for (; !above->path; above = parent_of(pass, above, &name)) {
		way = array_grow(way, depth, sizeof(struct dirty_inode *));
		way[depth++] = above;
		above->path = on_the_way;
	}
	if (above->path == on_the_way)
		above = pass_get_inode(pass, ROOT_INO);
	for (; depth--; above = way[depth]) {
		dir = way[depth];
		parent_of(pass, dir, &name);
		dir->path = path_join(above->path, name.text);
		dir->depth = above->depth + 1;
		dir->below_moved = above->below_moved || excluded_may_uncover(above);
		dir->excluded = dir->alive && (above->excluded || !filter_admits(pass->filter, dir->path + 1, true));
		dir->in_scope = scope_concerns(&pass->scope, dir->path);
	}
	free(way);
}

static bool is_excluded(struct flush_pass *pass, const char *whole, bool is_dir)
{
	char *path = xstrdup(whole), *end = path + strlen(path);
	bool excluded = false;

	for (; *path && !excluded; is_dir = true) {
		if (is_dir && pass->admitted_dir && path_within(pass->admitted_dir, path))
			break;
		end = memrchr(path, '/', (size_t)(end - path));
		excluded = !name_is_hidden(end + 1) && !filter_admits(pass->filter, path + 1, is_dir);
		*end = '\0';
	}
	free(path);
	if (!excluded) {
		free(pass->admitted_dir);
		pass->admitted_dir = path_parent(whole);
	}
	return excluded;
}

bool dirty_name_is_excluded(struct flush_pass *pass, const struct backing_dentry *name)
{
	const size_t top_len = strcmp(job.backing_path, "/") ? strlen(job.backing_path) : 0;
	char *path = pass->filter->count ? index_path(name->dir, name->name.text) : NULL;
	const bool spared = path && is_excluded(pass, path + top_len, S_ISDIR(name->type));

	free(path);
	return spared;
}

static bool is_dead(const struct dirty_inode *inode)
{
	return inode->described && !inode->alive && (!inode->state.err || dirty_inode_is_gone(inode));
}

/* At the job's end, what is only on the mount is as good as gone. */
static void give_up_on(struct dirty_inode *inode)
{
	inode->described = true;
	inode->alive = false;
	inode->state = (struct inode_state){ .err = -ESTALE };
}

/* Whatever the backing index still has in a directory that is to go, goes too. */
static void remove_contents(struct flush_pass *pass, struct dirty_inode *dir, int64_t time_ns)
{
	struct revision revision;

	dir->emptied = true;
	for (struct backing_dentry name = { 0 }; index_next_in(dir->ino, &name); pass_yield()) {
		struct dirty_entry *entry = pass_find_entry(pass, name.dir, name.hash);

		if (name_is_hidden(name.name.text) || (entry && entry->seq) ||
		    (revision_get(name.ino, name.revision, &revision) && revision.flags & REVISION_GAPS))
			continue;
		entry = entry ? entry : dirty_add_entry(pass, name.dir, name.name.text);
		entry->target = NULL;
		entry->time_ns = time_ns;
		if (pass->tidying)
			give_up_on(pass_get_inode(pass, name.ino));
	}
}

static bool empty_dead_dirs(struct flush_pass *pass)
{
	bool any = false;

	pass_for_each_inode(inode, pass) {
		const struct dirty_entry *entry;
		struct backing_dentry name;

		if (inode->emptied || !is_dead(inode) || !index_dir_name(inode->ino, &name) || !S_ISDIR(name.type))
			continue;
		entry = pass_find_entry(pass, name.dir, name.hash);
		if (!name_is_hidden(name.name.text) && (!entry || entry->target == inode))
			continue;
		remove_contents(pass, inode, entry ? entry->time_ns : dirty_inode_removed_ns(inode));
		any = true;
	}
	return any;
}

static bool can_be_written(const struct dirty_inode *inode)
{
	const uint32_t mode = inode->state.attr.mode;

	return S_ISREG(mode) || S_ISDIR(mode) || S_ISLNK(mode) || S_ISFIFO(mode);
}

static void classify_entry(struct flush_pass *pass, struct dirty_entry *entry, const char *path)
{
	struct dirty_inode *target = entry->target;
	struct backing_dentry there = { 0 };

	index_lookup(entry->dir->ino, entry->name, &there);
	if (target && (!target->alive || !entry->dir->alive)) {
		const int err = is_dead(target) ? 0 : target->alive ? entry->dir->state.err : target->state.err;

		entry->idle = true;
		if (err && err != -ESTALE)
			pass_set_status(pass, &entry->status, FAILED, err);
		else if (entry->seq)
			pass_set_status(pass, &entry->status, AGAIN, 0);
		/* Its directory's home is lost. Only the file's own note leads back to a name that it has already. */
		if (target->alive && entry->status.outcome == FAILED) {
			target->keeps_note = true;
			pass->barrier_ns = pass->lasting_barrier_ns = INT64_MIN;
		}
		return;
	}
	if (target && (entry->dir->excluded || !can_be_written(target) ||
		       !filter_admits(pass->filter, path + 1, S_ISDIR(target->state.attr.mode)))) {
		target->named = true;
		entry->idle = there.ino == target->ino;
		entry->target = entry->idle ? target : NULL;
	}
	/* In a directory that is to move, it goes by the path that it will have too. */
	if (!entry->target)
		entry->idle = !there.ino ||
			      (dirty_name_is_excluded(pass, &there) && is_excluded(pass, path, S_ISDIR(there.type)));
	if (!entry->target || entry->idle)
		return;
	list_append(&entry->target->entries, &entry->of_target);
	entry->target->in_scope |= entry->in_scope;
}

static bool has_vanished(const struct dirty_inode *inode)
{
	return is_dead(inode) && inode->note.first_closed_ns;
}

static int by_latest_removal(const void *a, const void *b)
{
	const int64_t left = dirty_inode_removed_ns(dirty_inode_at(a)),
		      right = dirty_inode_removed_ns(dirty_inode_at(b));

	return (left < right) - (left > right);
}

static void classify_inode(struct flush_pass *pass, struct dirty_inode *inode)
{
	const bool unknown = inode->state.err && !dirty_inode_is_gone(inode);

	inode->commit_ns = inode->note.last_ns;
	if (unknown && (inode->note.seq || inode->named)) {
		pass_set_status(pass, &inode->status, FAILED, inode->state.err);
		pass_lower_barrier(pass, inode);
	}
	/* What was closed between its close and its removal may be missing from the notes. */
	if (has_vanished(inode) && (inode->young || inode->named) && !pass->pinned) {
		inode->keeps_note = pass->again = true;
		pass_lower_barrier(pass, inode);
	}
	/* Its entry is at a node that was asked too early, or is lost. */
	if (inode->alive && !inode->named && list_empty(&inode->entries) && !inode->path &&
	    (inode->young || pass->general_errors.count)) {
		inode->keeps_note = true;
		pass->again |= inode->young;
	}
}

void dirty_classify(struct flush_pass *pass)
{
	struct dirty_inode *root = pass_get_inode(pass, ROOT_INO);
	struct backing_dentry name;

	for (struct backing_dentry hidden = { 0 }; pass->tidying && index_next_hidden(&hidden);)
		give_up_on(pass_get_inode(pass, hidden.ino));
	while (empty_dead_dirs(pass))
		dirty_describe_new(pass);
	root->path = xstrdup("/");
	root->in_scope = true;
	pass_for_each_inode(inode, pass)
		if (inode->name || (index_dir_name(inode->ino, &name) && S_ISDIR(name.type)))
			find_path(pass, inode);
	pass_for_each_entry(entry, pass) {
		char *path;

		find_path(pass, entry->dir);
		path = dirty_entry_path(entry);
		entry->in_scope = scope_concerns(&pass->scope, path);
		classify_entry(pass, entry, path);
		free(path);
	}
	pass->vanished = pass_pick(pass, has_vanished, by_latest_removal, &pass->nr_vanished);
	pass_for_each_inode(inode, pass)
		classify_inode(pass, inode);
}
