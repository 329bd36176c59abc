/*
 * A log takes its name while it is still open, so what had the name is kept, as for a file that is torn. That copy is
 * in the backing index under an inode number that names nothing, and goes once the log has been closed in good order.
 */
#include <stdlib.h>
#include <string.h>

#include "staging/writeback/oplog_apply.h"
#include "staging/writeback/pass.h"

bool log_backup_note(const struct oplog_record *record, const struct nsop *op, const struct backing_dentry *old)
{
	const struct index_key key = index_key(KEY_LOG_BACKUP, record->to.ino, record->version, 0);
	struct name name = conflict_name(record->to.name.text, op->mark);
	struct backing_dentry backup;
	struct revision revision;

	if (record->kind != NSOP_RENAME || !record->version || op->err ||
	    !revision_get(old->ino, old->revision, &revision) || revision.flags & (REVISION_UNREAD | REVISION_LOG) ||
	    !(op->flags & NSOP_AS_EXPECTED))
		return false;
	if (op->flags & NSOP_KEPT_PREV)
		backup_name(record->to.name.text, &name);
	backup = dentry_make(record->to.dir, name.text, record->version, 0, S_IFREG);
	revision = (struct revision){ .ino = backup.ino,
				      .flags = REVISION_TWIN | REVISION_UNREAD | REVISION_NEWCOMER,
				      .stamp = revision.stamp,
				      .applied = revision.applied };
	revision_put(&revision);
	index_put(&backup);
	db_put(DB_BACKING, DB_BYTES(key), (struct db_bytes){ "", 0 });
	return true;
}

static void forget(const uint64_t numbers[3], const char *log_path)
{
	const struct index_key key = index_key(KEY_LOG_BACKUP, numbers[0], numbers[1], 0);
	struct backing_dentry backup;

	if (index_begin())
		return;
	if (index_dir_name(numbers[1], &backup)) {
		char *path = oplog_path_at(&backup);

		report_conflict("%s was not closed in good order; the version before it is kept as %s",
				log_path ? log_path : "a log", path ? path : backup.name.text);
		index_drop(&backup);
		free(path);
	}
	revisions_prune(numbers[1], true);
	db_delete(DB_BACKING, DB_BYTES(key));
	db_commit();
}

static void settle(struct flush_pass *pass, const uint64_t numbers[3])
{
	struct queued_op removal = { .record.kind = NSOP_REMOVE };
	struct backing_dentry log;
	struct revision latest;
	char *path = NULL;

	if (revision_latest(numbers[0], &latest) && index_revision_name(numbers[0], latest.number, &log)) {
		if (!pass->tidying && latest.flags & (REVISION_LOG | REVISION_FRESH))
			return;
		path = oplog_path_at(&log);
	}
	/* If the job has removed the log, it has removed that name's earlier content too. */
	if ((!path || !(latest.flags & (REVISION_TORN | REVISION_LOG | REVISION_FRESH))) &&
	    index_dir_name(numbers[1], &removal.record.to)) {
		dirs_enter(pass, removal.record.to.dir);
		if (oplog_run_now(&removal) == -E_WORKER) {
			free(path);
			return;
		}
	}
	forget(numbers, path);
	free(path);
}

void log_backups_settle(struct flush_pass *pass)
{
	struct db_bytes value;

	for (uint64_t numbers[3] = { 0 }; !pace.stopped && index_seek(KEY_LOG_BACKUP, numbers, &value);
	     numbers[1]++, pass_yield())
		settle(pass, numbers);
}
