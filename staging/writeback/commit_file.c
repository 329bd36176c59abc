/* Commits anything but a directory: gives it its names, from a revision that has the right content. */
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/crash.h"
#include "fs/base/paths.h"
#include "fs/client/vfs.h"
#include "staging/writeback/pass.h"
#include "staging/writeback/watch.h"

#define COMMITTED_WIDTH 32
#define SEVERAL_CLOSES 3
#define LATELY_NS (5 * NS_PER_S)

/* A program may make a file, close it, and only then fill it. So a resting one must not replace anything. */
bool file_is_open(const struct dirty_inode *file)
{
	struct backing_dentry there;

	if (file->busy)
		return false;
	if (!file->state.attr.resting)
		return file->state.attr.writers;
	inode_for_each_entry(entry, file)
		if (index_lookup(entry->dir->ino, entry->name, &there))
			return true;
	return false;
}

bool file_is_in_flux(const struct dirty_inode *file)
{
	return S_ISREG(file->state.attr.mode) && file_is_open(file) && !(file->state.flags & INODE_BACKED);
}

bool file_is_reopened(const struct flush_pass *pass, const struct dirty_inode *file)
{
	return file->note.closes >= SEVERAL_CLOSES && file->note.first_closed_ns &&
	       file->note.closed_ns + LATELY_NS > pass->collected_ns;
}

bool file_is_overdue(const struct flush_pass *pass, const struct dirty_inode *file)
{
	struct revision latest;

	if (!file_is_reopened(pass, file) || !file->in_scope || file->state.flags & INODE_BACKED ||
	    (revision_latest(file->ino, &latest) && latest.version == file->state.attr.version))
		return false;
	return pass->flushing || file->note.first_closed_ns + OVERDUE_NS < pass->collected_ns;
}

static bool has_content(const struct dirty_inode *file, const struct backing_dentry *name, struct revision *revision)
{
	return name->ino == file->ino && revision_get(file->ino, name->revision, revision) &&
	       revision->version == file->version && !(revision->flags & (REVISION_TEMP | REVISION_MISSING));
}

/* In whichever revision. */
static bool has_name(const struct dirty_inode *file, uint64_t dir, const char *name, struct backing_dentry *there)
{
	return index_lookup(dir, name, there) && there->ino == file->ino;
}

static bool is_fulfilled(const struct dirty_inode *file, const struct dirty_entry *entry, struct backing_dentry *there)
{
	struct revision revision;

	return index_lookup(entry->dir->ino, entry->name, there) && has_content(file, there, &revision);
}

static bool find_gaps(const struct dirty_inode *file, struct backing_dentry *name)
{
	for (struct revision at = { 0 }; revision_next(file->ino, &at);)
		if (at.flags & REVISION_GAPS && at.version == file->version)
			return index_revision_name(file->ino, at.number, name);
	return false;
}

/* From worse to better. */
enum use {
	NO_USE,
	STAYS,
	IS_REPLACED, /* by something closed, so it should not be missing meanwhile */
	LEAVES,
};

static enum use use_of(struct flush_pass *pass, const struct dirty_inode *file, const struct backing_dentry *name)
{
	const struct dirty_entry *entry = pass_find_entry(pass, name->dir, name->hash);
	struct revision revision;

	if (!has_content(file, name, &revision) || revision.flags & (REVISION_UNSHARED | REVISION_GAPS))
		return NO_USE;
	if (name_is_hidden(name->name.text))
		return LEAVES;
	if (entry && entry->target == file && !entry->idle)
		return STAYS;
	if (dirty_name_is_excluded(pass, name))
		return NO_USE;
	if (!entry || entry->idle)
		return STAYS;
	return entry->target && !entry->target->name && !file_is_in_flux(entry->target) ? IS_REPLACED : LEAVES;
}

/* Goes on from one name of a file to the next, since it may have thousands. Zeroed at first. */
struct source_search {
	struct backing_dentry at, source;
};

static enum use search_on(struct flush_pass *pass, const struct dirty_inode *file, struct source_search *search,
			  enum use best)
{
	for (; best != LEAVES && index_next_name_of(file->ino, &search->at); pass_yield()) {
		const enum use use = use_of(pass, file, &search->at);

		if (use > best) {
			best = use;
			search->source = search->at;
		}
	}
	return best;
}

static enum use find_source(struct flush_pass *pass, const struct dirty_inode *file, struct source_search *search)
{
	enum use use = NO_USE;

	if (search->source.ino) {
		if (index_lookup(search->source.dir, search->source.name.text, &search->source))
			use = use_of(pass, file, &search->source);
		use = search_on(pass, file, search, use);
	}
	if (use)
		return use;
	*search = (struct source_search){ 0 };
	return search_on(pass, file, search, NO_USE);
}

struct dirty_entry *file_needs_temp(struct flush_pass *pass, const struct dirty_inode *file)
{
	struct source_search search = { 0 };
	struct backing_dentry name;

	if (!S_ISREG(file->state.attr.mode) || find_gaps(file, &name))
		return NULL;
	inode_for_each_entry(entry, file)
		if (!is_fulfilled(file, entry, &name))
			return find_source(pass, file, &search) ? NULL : entry;
	return NULL;
}

static struct dirty_inode *inode_of(const struct queued_op *queued)
{
	return pass_get_inode(queued->arg, queued->record.to.ino);
}

static bool is_held(const struct queued_op *queued)
{
	return commit_is_held(queued->arg, inode_of(queued));
}

/* Whether looking again has taken in someone else's change. */
static bool was_renewed(const struct backing_dentry *name)
{
	struct revision before, after;

	return S_ISREG(name->type) && revision_get(name->ino, name->revision, &before) && !flusher_recheck(name->ino) &&
	       revision_get(name->ino, name->revision, &after) &&
	       memcmp(&before.stamp, &after.stamp, sizeof(before.stamp)) != 0;
}

static void tell_of(const struct backing_dentry *name, const char *before, const char *after)
{
	char *path = index_path(name->dir, name->name.text);

	if (path && !db_begin(DB_FREES)) {
		report_conflict("%s%s%s", before, path, after);
		db_commit();
	}
	free(path);
}

static void on_committed(const struct queued_op *queued, int err)
{
	const struct oplog_record *record = &queued->record;
	const bool far = record->from.dir != record->to.dir || !name_is_hidden(record->from.name.text);
	const bool unshared = (err == -EXDEV && far) || (err == -E_CANNOT_KEEP && record->kind == NSOP_LINK);
	struct flush_pass *pass = queued->arg;

	if (!err) {
		if (queued->data && S_ISLNK(record->to.type) && *queued->data == '/' &&
		    path_below(queued->data, job.mount_path))
			tell_of(&record->to, "",
				" is a link into the mount, so it leads nowhere after the job; make it relative");
		pace.written_files += record->flags & NSOP_OURS && record->kind == NSOP_RENAME;
		return;
	}
	if (record->kind == NSOP_CREATE || (!unshared && err != -E_CHANGED)) {
		commit_missed(pass, inode_of(queued), err == -EAGAIN ? HELD : FAILED, err);
		return;
	}
	if (err == -E_CANNOT_KEEP)
		report_lost(LOST_HARD_LINKS);
	err = !unshared && was_renewed(&record->from)
		      ? 0
		      : revision_add_flags(record->to.ino, record->from.revision, REVISION_UNSHARED);
	pass->widened = true;
	pass->in_vain |= !unshared && record->flags & NSOP_OURS && record->kind == NSOP_RENAME;
	commit_missed(pass, inode_of(queued), err ? FAILED : AGAIN, err);
}

static ssize_t list_acls(void *ino, char *names, size_t size)
{
	(void)ino;
	if (size >= sizeof(XATTR_ACL_NAMES))
		memcpy(names, XATTR_ACL_NAMES, sizeof(XATTR_ACL_NAMES));
	return sizeof(XATTR_ACL_NAMES);
}

static ssize_t list_xattrs(void *ino, char *names, size_t size)
{
	return vfs_listxattr(*(uint64_t *)ino, names, size);
}

static ssize_t list_xattrs_and_acls(void *ino, char *names, size_t size)
{
	const ssize_t len = list_xattrs(ino, names, size);

	if (len < 0 || (size && size - (size_t)len < sizeof(XATTR_ACL_NAMES)))
		return len < 0 ? len : -E2BIG;
	return len + list_acls(ino, size ? names + len : NULL, size);
}

static ssize_t get_xattr(void *ino, const char *name, void *value, size_t size)
{
	return vfs_getxattr(*(uint64_t *)ino, name, value, size);
}

static int load_xattrs(uint64_t ino, ssize_t (*list)(void *ino, char *names, size_t size), struct queued_op *queued)
{
	char *buffer = xmalloc(BLOCK_BYTES);
	struct request request = { 0 };
	struct item item = { 0 };
	int err = xattrs_load(&request, &item, buffer, &(struct xattr_source){ list, get_xattr, &ino });

	queued->xattrs_len = err ? 0 : item.xattrs_len;
	if (queued->xattrs_len)
		queued->data = memcpy(xmalloc(item.xattrs_len), buffer, item.xattrs_len);
	free(buffer);
	return err;
}

bool attrs_defy_dir(const struct dirty_inode *inode)
{
	const struct dirty_entry *entry = list_first(&inode->entries, struct dirty_entry, of_target);
	const struct attr *attr = &inode->state.attr;

	return entry && attr->marks & MARK_MADE && entry->dir->state.attr.mode & S_ISGID &&
	       entry->dir->state.attr.gid != attr->gid;
}

struct applied_attrs attrs_for_new(const struct dirty_inode *inode, uint64_t xattr_sum)
{
	struct applied_attrs applied = applied_of(&inode->state.attr, xattr_sum);

	if (attrs_defy_dir(inode))
		applied.marks |= MARK_OWNER_CHOSEN | (applied.mode & S_ISGID ? 0 : MARK_SETGID_CLEARED);
	return applied;
}

int attrs_add_acls(struct queued_op *queued)
{
	return queued->record.applied.marks & MARK_ACL ? load_xattrs(queued->record.to.ino, list_acls, queued) : 0;
}

static int plan_making(const struct dirty_inode *file, struct queued_op *queued)
{
	struct oplog_record *record = &queued->record;
	int len;

	record->kind = NSOP_CREATE;
	record->version = file->version;
	record->to.revision = revision_new_number(file->ino);
	if (!S_ISLNK(record->to.type))
		return 0;
	queued->data = xmalloc(PATH_MAX);
	len = vfs_readlink(file->ino, queued->data);
	queued->data_len = (uint32_t)len + 1;
	if (len < 0)
		free(queued->data);
	return MIN(len, 0);
}

/* A file stays torn when a part is changed in good order. That needs no further copy each time. */
static bool follows_in_order(const struct dirty_inode *file, const struct backing_dentry *name)
{
	struct revision revision;
	struct backing_dentry there;

	return file->state.in_order && has_name(file, name->dir, name->name.text, &there) &&
	       revision_get(there.ino, there.revision, &revision) && revision.flags & REVISION_TORN;
}

/* An open or torn file takes another's name along with the version that is there, which may be only a beginning. */
static bool supplants_unfinished(const struct dirty_inode *file, const struct revision *revision,
				 const struct backing_dentry *name)
{
	struct backing_dentry there;

	return (file_is_in_flux(file) || file->state.attr.torn) && revision->version != file->state.attr.version &&
	       !has_name(file, name->dir, name->name.text, &there);
}

static int plan_from(struct flush_pass *pass, struct queued_op *queued, enum use use)
{
	struct oplog_record *record = &queued->record;
	struct revision revision = { 0 };

	revision_get(record->from.ino, record->from.revision, &revision);
	record->kind = use == LEAVES ? NSOP_RENAME : NSOP_LINK;
	record->flags = revision.flags & REVISION_FRESH ? NSOP_OURS : 0;
	if ((revision.flags & REVISION_TORN && !follows_in_order(inode_of(queued), &record->to)) ||
	    supplants_unfinished(inode_of(queued), &revision, &record->to))
		record->flags |= NSOP_TORN;
	if (revision.flags & REVISION_LOG && revision.flags & REVISION_FRESH) {
		record->flags |= NSOP_TORN;
		record->version = inode_next_number();
	}
	record->to.revision = record->from.revision;
	if (use != STAYS)
		dirs_enter(pass, record->from.dir);
	return revision.flags & REVISION_PRIVATE ? attrs_add_acls(queued) : 0;
}

static void commit_name(struct flush_pass *pass, struct dirty_inode *file, const struct dirty_entry *entry,
			const struct backing_dentry *source, enum use use)
{
	const struct attr *attr = &file->state.attr;
	struct queued_op queued = { .record.from = *source, .is_held = is_held, .done = on_committed, .arg = pass };
	const struct item_status status = removals_displace(pass, entry, file);
	int err;

	if (status.outcome) {
		commit_missed(pass, file, status.outcome, status.err);
		return;
	}
	queued.record.to = dentry_make(entry->dir->ino, entry->name, file->ino, 0, attr->mode);
	queued.record.applied = attrs_for_new(file, 0);
	queued.record.atime_ns = attr->atime_ns;
	dirs_enter(pass, entry->dir->ino);
	err = use ? plan_from(pass, &queued, use) : plan_making(file, &queued);
	if (err) {
		commit_missed(pass, file, err == -ESTALE ? AGAIN : FAILED, err);
		return;
	}
	if (use == IS_REPLACED && (err = oplog_run_now(&queued)) != -E_CANNOT_KEEP) {
		on_committed(&queued, err);
		return;
	}
	if (use == IS_REPLACED)
		queued.record.kind = NSOP_RENAME;
	oplog_queue(&queued);
}

/* If the version that is to be committed is torn, finds the whole one before it. */
static bool find_last_whole(const struct dirty_inode *file, struct revision *whole)
{
	struct revision latest;
	bool found = false;

	if (!revision_latest(file->ino, &latest) || latest.version != file->version || !(latest.flags & REVISION_TORN))
		return false;
	for (struct revision at = { 0 }; revision_next(file->ino, &at) && at.number < latest.number;) {
		if (at.flags & (REVISION_TEMP | REVISION_TORN | REVISION_LOG))
			continue;
		*whole = at;
		found = true;
	}
	return found;
}

/* A file that was renamed and then torn would lose its whole version with the old name. So that is renamed first. */
static void bring_last_whole(struct flush_pass *pass, struct dirty_inode *file, const struct dirty_entry *entry)
{
	const uint64_t version = file->version;
	struct source_search search = { 0 };
	struct backing_dentry there;
	struct revision whole;

	if (!find_last_whole(file, &whole) || has_name(file, entry->dir->ino, entry->name, &there))
		return;
	file->version = whole.version;
	if (find_source(pass, file, &search) == LEAVES) {
		commit_name(pass, file, entry, &search.source, LEAVES);
		oplog_run_queued();
	}
	file->version = version;
}

/* Someone else's version keeps the name, and ours gets a conflict name. */
static void commit_with_gaps(struct flush_pass *pass, struct dirty_inode *file, const struct backing_dentry *hidden)
{
	const struct dirty_entry *entry = list_first(&file->entries, struct dirty_entry, of_target);
	struct queued_op queued = { .record = { .kind = NSOP_RENAME, .flags = NSOP_OURS, .from = *hidden } };
	char *ours, *theirs = index_path(entry->dir->ino, entry->name);
	int err;

	queued.record.to = dentry_make(hidden->dir, conflict_name(entry->name, randombytes_random()).text, file->ino,
				       hidden->revision, S_IFREG);
	ours = index_path(hidden->dir, queued.record.to.name.text);
	dirs_enter(pass, hidden->dir);
	err = oplog_run_now(&queued);
	if (err) {
		commit_missed(pass, file, FAILED, err);
	} else if (!db_begin(DB_FREES)) {
		report_conflict("someone else changed or removed %s; the mount's version is kept as %s, with holes "
				"for any part that the stores did not hold",
				theirs, ours);
		db_commit();
	}
	free(ours);
	free(theirs);
}

void commit_file(struct flush_pass *pass, struct dirty_inode *file)
{
	struct source_search search = { 0 };
	struct backing_dentry name;

	oplog_run_if_related(file->ino, 0, NULL);
	if (find_gaps(file, &name)) {
		if (name_is_hidden(name.name.text))
			commit_with_gaps(pass, file, &name);
		return;
	}
	inode_for_each_entry(entry, file) {
		enum use use;

		pass_yield();
		oplog_run_if_related(file->ino, entry->dir->ino, entry->name);
		if (file->status.outcome <= OPEN)
			bring_last_whole(pass, file, entry);
		if (file->status.outcome > OPEN || is_fulfilled(file, entry, &name))
			continue;
		use = find_source(pass, file, &search);
		if (!use && S_ISREG(file->state.attr.mode)) {
			/* An open file's other names get their content when it is closed. */
			if (file->status.outcome != OPEN)
				commit_missed(pass, file, AGAIN, 0);
			return;
		}
		commit_name(pass, file, entry, &search.source, use);
	}
}

static void on_attrs_set(const struct queued_op *queued, int err)
{
	struct flush_pass *pass = queued->arg;
	const struct backing_dentry *name = &queued->record.to;

	/* It is someone else's now, and so are its attributes. */
	if (err == -E_CHANGED && (was_renewed(name) || (name->revision && S_ISREG(name->type))) &&
	    queued->record.flags & NSOP_MODE)
		tell_of(name, "someone else changed ", "; that version keeps its own mode and owner");
	else if (err && err != -E_CHANGED)
		pass_set_status(pass, &inode_of(queued)->status, FAILED, err);
}

static uint32_t differences(const struct flush_pass *pass, const struct dirty_inode *inode,
			    const struct applied_attrs *applied)
{
	const struct attr *attr = &inode->state.attr;
	/* A directory's time may have moved only for names that are excluded. */
	const bool by_the_way = inode->name && pass->filter->count && attr->mtime_ns == attr->ctime_ns;
	uint32_t flags = 0;

	if ((applied->mode != attr->mode || (applied->marks ^ attr->marks) & (MARK_MODE_CHOSEN | MARK_MODE_ADJUSTED)) &&
	    !S_ISLNK(attr->mode))
		flags |= NSOP_MODE;
	if (applied->uid != attr->uid || applied->gid != attr->gid)
		flags |= NSOP_OWNER | NSOP_MODE;
	if (applied->mtime_ns != attr->mtime_ns && (!by_the_way || applied->mtime_ns == TIME_TOUCHED))
		flags |= NSOP_TIMES;
	if (applied->xattr_sum != inode->state.xattr_sum)
		flags |= NSOP_XATTRS | (inode->state.has_chosen_acls ? NSOP_MODE : 0);
	return flags;
}

void attrs_follow(struct flush_pass *pass, struct dirty_inode *inode, const struct backing_dentry *name)
{
	struct queued_op queued = { .record = { .kind = NSOP_SETATTR, .to = *name },
				    .done = on_attrs_set,
				    .arg = pass };
	struct revision revision;
	int err = 0;

	if (!revision_get(name->ino, name->revision, &revision))
		return;
	queued.record.flags = differences(pass, inode, &revision.applied);
	queued.record.applied = applied_of(&inode->state.attr, inode->state.xattr_sum);
	queued.record.atime_ns = inode->state.attr.atime_ns;
	if (queued.record.flags & NSOP_MODE && inode->state.attr.marks & MARK_ACL)
		err = load_xattrs(inode->ino, list_xattrs_and_acls, &queued);
	else if (queued.record.flags & NSOP_XATTRS)
		err = load_xattrs(inode->ino, list_xattrs, &queued);
	if (err)
		pass_set_status(pass, &inode->status, err == -ESTALE ? AGAIN : FAILED, err);
	else if (queued.record.flags)
		oplog_queue(&queued);
}

struct commit_batch {
	struct flush_pass *pass;
	struct dirty_inode **files;
};

static int tell_home(void *arg, size_t i)
{
	const struct commit_batch *batch = arg;
	struct dirty_inode *file = batch->files[i];
	struct backing_dentry name;
	int err;

	if (file->status.outcome || !S_ISREG(file->state.attr.mode) || file->state.flags & INODE_BACKED ||
	    !is_fulfilled(file, list_first(&file->entries, struct dirty_entry, of_target), &name))
		return 0;
	watch_note_current(&file->state.attr);
	err = index_check() ? -EIO : backing_committed(file->ino, file->version);
	if (!err)
		pace_note_freeing();
	else if (err != -EBUSY && err != -ESTALE)
		pass_set_status(batch->pass, &file->status, FAILED, err);
	return 0;
}

void commit_files_finish(struct flush_pass *pass, struct dirty_inode **files, size_t count)
{
	struct backing_dentry name;

	oplog_run_queued();
	for (size_t i = 0; i < count; i++) {
		inode_for_each_entry(entry, files[i]) {
			pass_yield();
			oplog_run_if_related(files[i]->ino, 0, NULL);
			if (!files[i]->status.outcome && files[i]->version == files[i]->state.attr.version &&
			    is_fulfilled(files[i], entry, &name))
				attrs_follow(pass, files[i], &name);
		}
	}
	oplog_run_queued();
	crash_point("backing-committed");
	fiber_each(count, COMMITTED_WIDTH, tell_home, &(struct commit_batch){ pass, files });
}
