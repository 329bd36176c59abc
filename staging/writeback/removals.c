/*
 * All that destroys. A file that still exists on the mount may have chunks in its latest revision alone, so the last
 * name of that is never removed, but hidden until the inode is gone.
 */
#include <stdlib.h>
#include <string.h>

#include "staging/writeback/pass.h"

/* A directory that is to go. */
struct dir_removal {
	uint64_t ino;
	size_t path_len;
	struct item_status *status;
};

static uint32_t flags_of(const struct backing_dentry *name)
{
	struct revision revision;

	return revision_get(name->ino, name->revision, &revision) ? revision.flags : 0;
}

static bool is_needed(struct flush_pass *pass, const struct backing_dentry *name)
{
	const struct dirty_inode *inode = pass_get_inode(pass, name->ino);
	struct revision latest;
	struct backing_dentry other;

	if (S_ISDIR(name->type) || dirty_inode_is_gone(inode) || !revision_latest(name->ino, &latest))
		return false;
	/* It is to be set aside, and not hidden. */
	if (latest.flags & REVISION_UNREAD && inode->described && !inode->alive && !inode->state.is_open)
		return false;
	/* A link can be made anew, but one from before the job must outlast an excluded name. */
	if (!S_ISREG(name->type) && !(inode->alive && revision_was_found(&latest)))
		return false;
	return latest.number == name->revision && !(latest.flags & REVISION_LOST) &&
	       index_revision_name(name->ino, name->revision, &other) == 1;
}

static struct queued_op removing(struct flush_pass *pass, const struct backing_dentry *name)
{
	struct queued_op queued = { .record = { .kind = NSOP_REMOVE, .to = *name }, .arg = pass };

	if (S_ISDIR(name->type) ? name_is_hidden(name->name.text) : flags_of(name) & (REVISION_TEMP | REVISION_FRESH))
		queued.record.flags = NSOP_OURS;
	dirs_enter(pass, name->dir);
	return queued;
}

/* A directory that the job has made may hold older files. */
static struct name hidden_name(const struct backing_dentry *name)
{
	struct revision revision;
	const bool may_be_older = S_ISDIR(name->type) || (revision_get(name->ino, name->revision, &revision) &&
							  revision_was_found(&revision) &&
							  !(revision.flags & (REVISION_TEMP | REVISION_FRESH)));

	return (may_be_older ? name_for_keeping : temp_file_name)(name->ino, name->revision);
}

static struct queued_op hiding(struct flush_pass *pass, const struct backing_dentry *name, uint64_t dir)
{
	struct queued_op queued = { .record = { .kind = NSOP_RENAME, .from = *name }, .arg = pass };

	queued.record.to = dentry_make(dir, hidden_name(name).text, name->ino, name->revision, name->type);
	queued.record.flags = flags_of(name) & (REVISION_TEMP | REVISION_FRESH) ? NSOP_OURS : 0;
	dirs_enter(pass, name->dir);
	dirs_enter(pass, dir);
	return queued;
}

static struct item_status status_of(int err)
{
	return (struct item_status){ err ? FAILED : DONE, err };
}

/* One that someone else has changed is set aside instead. */
static struct item_status hide(struct flush_pass *pass, const struct backing_dentry *name, uint64_t dir)
{
	struct queued_op queued;
	struct backing_dentry twin;
	int err = -E_CHANGED;

	if (S_ISDIR(name->type) ? !writes_await_below(pass, name->ino)
				: flags_of(name) & REVISION_TEMP && !writes_await_file(pass, name->ino))
		return (struct item_status){ HELD, 0 };
	queued = hiding(pass, name, dir);
	if (S_ISDIR(name->type) && dir != name->dir)
		dirs_enter(pass, name->ino);
	if (!index_lookup(dir, queued.record.to.name.text, &twin))
		err = oplog_run_now(&queued);
	if (err != -E_CHANGED || S_ISDIR(name->type))
		return status_of(err);
	queued = removing(pass, name);
	return status_of(oplog_run_now(&queued));
}

struct item_status removals_displace(struct flush_pass *pass, const struct dirty_entry *entry,
				     const struct dirty_inode *incoming)
{
	struct backing_dentry there;
	struct queued_op queued;
	struct item_status status;
	int err;

	if (!index_lookup(entry->dir->ino, entry->name, &there))
		return status_of(0);
	if (S_ISDIR(there.type) || incoming->name) {
		if (list_empty(&pass_get_inode(pass, there.ino)->entries) &&
		    !pass_may_destroy(pass, incoming->commit_ns))
			return (struct item_status){ HELD, 0 };
		status = hide(pass, &there, there.dir);
		/* Someone else has removed it. */
		if (status.err == -E_CHANGED)
			status = status_of(index_rename(&there, temp_file_name(there.ino, 0).text));
		return status;
	}
	if (!is_needed(pass, &there))
		return status_of(0);
	/* A second name, so that this one is never missing. */
	queued = hiding(pass, &there, there.dir);
	queued.record.kind = NSOP_LINK;
	err = oplog_run_now(&queued);
	return err == -E_CANNOT_KEEP ? hide(pass, &there, there.dir) : status_of(err == -E_CHANGED ? 0 : err);
}

static bool may_remove(struct flush_pass *pass, struct dirty_entry *entry, const struct dirty_inode *victim)
{
	const bool has_not_moved = !list_empty(&victim->entries) && victim->status.outcome > OPEN;
	/* Its new name will be in the next pass's notes. */
	const bool is_to_move = victim->name && victim->alive && !victim->excluded;
	enum outcome outcome = entry->young || is_to_move ? AGAIN : DONE;

	if (!entry->young &&
	    (!entry->in_scope || pace.stopped || !pass_may_destroy(pass, entry->time_ns) || has_not_moved))
		outcome = HELD;
	pass_set_status(pass, &entry->status, outcome, 0);
	return !outcome;
}

static void on_removed(const struct queued_op *queued, int err)
{
	struct flush_pass *pass = queued->arg;
	const struct backing_dentry *name = &queued->record.to;
	struct dirty_entry *entry = pass_find_entry(pass, name->dir, name->hash);

	if (err)
		pass_set_status(pass, entry ? &entry->status : &pass_get_inode(pass, name->ino)->status, FAILED, err);
	else if (flags_of(name) & REVISION_TEMP)
		content_forget(name->ino);
}

static void queue_removal(struct flush_pass *pass, const struct backing_dentry *name)
{
	struct queued_op queued = removing(pass, name);

	queued.done = on_removed;
	oplog_queue(&queued);
}

static void remove_file(struct flush_pass *pass, struct dirty_entry *entry)
{
	struct item_status status;
	struct backing_dentry there;

	oplog_run_if_related(0, entry->dir->ino, entry->name);
	if (!index_lookup(entry->dir->ino, entry->name, &there) || S_ISDIR(there.type) ||
	    !may_remove(pass, entry, pass_get_inode(pass, there.ino)))
		return;
	if (!is_needed(pass, &there)) {
		queue_removal(pass, &there);
		return;
	}
	status = hide(pass, &there, there.dir);
	pass_set_status(pass, &entry->status, status.outcome, status.err);
}

/* What is hidden may be the last good version of something whose successor has not been committed. */
static bool may_collect(struct flush_pass *pass, struct dirty_inode *inode)
{
	const bool may = !pass->scope.count || inode->in_scope || !inode->path;

	if (may && !pace.stopped && pass_may_destroy(pass, dirty_inode_removed_ns(inode)))
		return true;
	pass_set_status(pass, &inode->status, HELD, 0);
	return false;
}

/* While no write is under way, nothing can be evicted to the temporary file after the file's home has answered. */
static bool give_up_temp(const struct dirty_inode *file, const struct backing_dentry *name)
{
	struct dirty_inode now = { .ino = file->ino }, *asked = &now;

	if (file->status.outcome || file->state.attr.writers)
		return false;
	dirty_describe(&asked, 1);
	free(now.name);
	return now.state.flags & INODE_BACKED && !revision_add_flags(name->ino, name->revision, REVISION_SPARE);
}

static bool is_garbage(struct flush_pass *pass, const struct backing_dentry *name)
{
	struct dirty_inode *inode = pass_get_inode(pass, name->ino);
	const uint32_t flags = flags_of(name);
	struct revision revision;

	if (writes_include(name->ino)) {
		inode->keeps_note = true;
		pass->again |= dirty_inode_is_gone(inode);
		return false;
	}
	if (dirty_inode_is_gone(inode) ||
	    (inode->described && !inode->state.err && !S_ISREG(name->type) && !inode->alive))
		return flags & (REVISION_TEMP | REVISION_FRESH) || may_collect(pass, inode);
	if (flags & REVISION_GAPS)
		return revision_get(name->ino, name->revision + 1, &revision) && !(revision.flags & REVISION_TEMP) &&
		       !(revision.flags & REVISION_GAPS);
	if (flags & REVISION_TEMP)
		return flags & REVISION_SPARE || give_up_temp(inode, name);
	return !is_needed(pass, name) && inode->status.outcome <= OPEN;
}

static void collect_garbage(struct flush_pass *pass)
{
	for (struct backing_dentry name = { 0 }; index_next_hidden(&name); pass_yield()) {
		oplog_run_if_related(name.ino, 0, NULL);
		if (!S_ISDIR(name.type) && is_garbage(pass, &name))
			queue_removal(pass, &name);
	}
}

static struct item_status forget_name(const struct backing_dentry *name)
{
	int err = index_begin();

	if (!err) {
		index_drop(name);
		revisions_prune(name->ino, true);
		err = db_commit();
	}
	return status_of(err);
}

static struct item_status remove_dir(struct flush_pass *pass, const struct backing_dentry *dir)
{
	struct item_status status = { DONE, 0 };
	struct queued_op queued;

	for (struct backing_dentry name = { 0 }; index_next_in(dir->ino, &name); pass_yield()) {
		const struct dirty_entry *entry = pass_find_entry(pass, name.dir, name.hash);

		if (name_is_hidden(name.name.text) || flags_of(&name) & REVISION_GAPS)
			continue;
		if (!entry || (entry->target && entry->idle))
			return (struct item_status){ AGAIN, 0 };
		if (!entry->idle)
			return (struct item_status){ dirty_entry_status(entry).outcome > OPEN ? HELD : AGAIN, 0 };
	}
	/* What is left is excluded and stays, or is hidden and moves up. */
	for (struct backing_dentry name = { 0 }; !status.outcome && index_next_in(dir->ino, &name); pass_yield())
		status = name_is_hidden(name.name.text) ? hide(pass, &name, dir->dir) : forget_name(&name);
	if (status.outcome)
		return status;
	queued = removing(pass, dir);
	return status_of(oplog_run_now(&queued));
}

static int by_longest_path(const void *a, const void *b)
{
	const struct dir_removal *left = a, *right = b;

	return (left->path_len < right->path_len) - (left->path_len > right->path_len);
}

static void add_removal(struct dir_removal *removals, size_t *count, uint64_t ino, struct item_status *status)
{
	char *path = index_path(ino, ".");

	removals[(*count)++] = (struct dir_removal){ ino, path ? strlen(path) : 0, status };
	free(path);
}

static void remove_dirs(struct flush_pass *pass)
{
	struct dir_removal *removals = xcalloc(pass->inodes_by_ino.count + 1, sizeof(*removals));
	struct backing_dentry name;
	size_t count = 0;

	pass_for_each_inode(dir, pass) {
		struct dirty_entry *entry;

		if (!dir->path || !index_dir_name(dir->ino, &name) || !S_ISDIR(name.type) || name.ino != dir->ino)
			continue;
		entry = pass_find_entry(pass, name.dir, name.hash);
		if (entry && !entry->target && !entry->idle && may_remove(pass, entry, dir))
			add_removal(removals, &count, dir->ino, &entry->status);
		else if (name_is_hidden(name.name.text) && !dir->alive &&
			 (!dir->state.err || dirty_inode_is_gone(dir)) && may_collect(pass, dir))
			add_removal(removals, &count, dir->ino, &dir->status);
	}
	pass_sort(removals, count, sizeof(*removals), by_longest_path);
	for (size_t i = 0; i < count; i++, pass_yield()) {
		const struct dirty_inode *dir = pass_get_inode(pass, removals[i].ino);
		struct item_status status;

		if (!index_dir_name(dir->ino, &name))
			continue;
		status = dir->alive ? hide(pass, &name, name.dir) : remove_dir(pass, &name);
		if (status.err == -E_CHANGED)
			status = status_of(index_rename(&name, temp_file_name(name.ino, 0).text));
		pass_set_status(pass, removals[i].status, status.outcome, status.err);
	}
	free(removals);
}

void removals_run(struct flush_pass *pass)
{
	struct backing_dentry there;

	pass_for_each_entry(entry, pass)
		if (!entry->target && !entry->idle)
			remove_file(pass, entry);
	oplog_run_queued();
	collect_garbage(pass);
	oplog_run_queued();
	remove_dirs(pass);
	pass_for_each_entry(entry, pass)
		if (!entry->target && !entry->idle && !entry->status.outcome &&
		    index_lookup(entry->dir->ino, entry->name, &there))
			pass_set_status(pass, &entry->status, AGAIN, 0);
}

void removals_drop_temps(struct flush_pass *pass)
{
	for (struct backing_dentry name = { 0 }; index_next_hidden(&name);)
		if (flags_of(&name) & (REVISION_TEMP | REVISION_FRESH))
			queue_removal(pass, &name);
	oplog_run_queued();
}
