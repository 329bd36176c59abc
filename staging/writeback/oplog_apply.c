#include <stdlib.h>

#include "staging/writeback/oplog_apply.h"
#include "staging/writeback/report.h"

static void tell_conflict(const struct oplog_record *record, const struct nsop *op)
{
	const char *name = record->to.name.text;
	const bool hidden_dir = S_ISDIR(record->to.type) && name_is_hidden(name);
	char *path = oplog_path_at(&record->to), *aside;

	aside = index_path(record->to.dir, conflict_name(hidden_dir ? "stagefs" : name, op->mark).text);
	if (op->flags & NSOP_KEPT_PREV)
		report_conflict("%s was not closed in good order; the version before it is kept as %s" BACKUP_SUFFIX,
				path, path);
	else if (op->flags & NSOP_SET_ASIDE && record->flags & NSOP_TORN)
		report_conflict("%s was not closed in good order; the version before it is kept as %s", path, aside);
	else if (op->flags & NSOP_SET_ASIDE && hidden_dir)
		report_conflict("a directory that left the mount held other names; they are kept in %s", aside);
	else if (op->flags & NSOP_SET_ASIDE)
		report_conflict("someone else changed %s; that version is kept as %s", path, aside);
	else if (record->kind == NSOP_REMOVE)
		report_conflict("%s stays: it holds names that are excluded, or that someone else has put there", path);
	else
		report_conflict("someone else removed the directory %s; it was made again", path);
	free(aside);
	free(path);
}

/* The name under which it is kept has moved its ctime. */
static void note_kept(const struct backing_dentry *old)
{
	struct revision revision;

	if (!revision_get(old->ino, old->revision, &revision))
		return;
	revision.flags |= REVISION_TWIN;
	revision_put(&revision);
}

/*
 * A namespace op that was cut short is done again. Only that it has opened up or closed a directory must not be missed.
 */
static void follow_attrs(struct applied_attrs *applied, const struct oplog_record *record, const struct nsop *op)
{
	const bool in_doubt = op->flags & NSOP_IN_DOUBT;
	const uint32_t wanted = mode_for_now(record->applied.mode) & S_IRWXU;
	const bool shows = wanted == (op->result.mode & S_IRWXU) && wanted != (mode_for_now(applied->mode) & S_IRWXU);

	if (record->flags & NSOP_MODE && (!in_doubt || shows)) {
		applied->mode = record->applied.mode;
		applied->marks = record->applied.marks;
	}
	if (in_doubt)
		return;
	if (record->flags & NSOP_TIMES)
		applied->mtime_ns = record->applied.mtime_ns;
	if (record->flags & NSOP_XATTRS)
		applied->xattr_sum = record->applied.xattr_sum;
	if (record->flags & NSOP_OWNER) {
		applied->uid = record->applied.uid;
		applied->gid = record->applied.gid;
	}
}

static struct revision made_revision(const struct oplog_record *record, const struct nsop *op)
{
	struct revision revision = { .ino = record->to.ino, .number = record->to.revision, .version = record->version };

	revision.applied = record->applied;
	revision.applied.xattr_sum = 0;
	if (S_ISDIR(record->to.type))
		revision.applied.mtime_ns = TIME_TOUCHED;
	/* A new one is open to its owner for now. One that someone else has made keeps its mode. */
	if (S_ISDIR(record->to.type) && !(op->flags & NSOP_WAS_THERE))
		revision.applied.mode =
			record->applied.marks & MARK_MODE_CHOSEN ? op->result.mode : record->applied.mode | S_IRWXU;
	return revision;
}

void oplog_apply(const struct oplog_record *record, const struct nsop *op)
{
	struct backing_dentry old = { 0 };
	const bool replaces = record->to.dir && index_lookup(record->to.dir, record->to.name.text, &old);
	const bool made_again = record->kind == NSOP_CREATE && !op->err && old.ino == record->to.ino &&
				S_ISDIR(old.type) && !(op->flags & NSOP_WAS_THERE);
	const bool kept = op->flags & (NSOP_SET_ASIDE | NSOP_KEPT_PREV);
	const bool for_now = kept && replaces && log_backup_note(record, op, &old);
	struct revision revision;
	bool known;

	if (kept && replaces)
		note_kept(&old);
	known = revision_get(record->to.ino, record->to.revision, &revision);
	if ((kept && !for_now) || made_again || (record->kind == NSOP_REMOVE && op->flags & NSOP_WAS_THERE))
		tell_conflict(record, op);
	if (!op->err && record->kind == NSOP_CREATE && (!known || made_again)) {
		revision = made_revision(record, op);
		known = true;
	}
	if (!op->err && record->kind == NSOP_SETATTR)
		follow_attrs(&revision.applied, record, op);
	if (!op->err && record->kind == NSOP_RENAME && !name_is_hidden(record->to.name.text))
		revision.flags &= ~REVISION_FRESH;
	if (!op->err && (record->kind == NSOP_RENAME || record->kind == NSOP_LINK))
		revision.flags &= ~REVISION_PRIVATE;
	if (known && op->result.mode) {
		if (!S_ISREG(op->result.mode) || !revision.shared.bytes)
			revision.stamp = op->result;
		revision_put(&revision);
	}
	if (op->err || record->kind == NSOP_SETATTR)
		return;
	if (record->kind == NSOP_RENAME)
		index_drop(&record->from);
	if (record->kind == NSOP_REMOVE)
		index_drop(&record->to);
	else
		index_put(&record->to);
	/* Pruning looks through all of a file's names, so it is not done for each one that gets the new revision. */
	if (replaces && (old.ino != record->to.ino || record->kind != NSOP_LINK))
		revisions_prune(old.ino, false);
}
