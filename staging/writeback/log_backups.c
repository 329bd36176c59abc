/*
 * A log takes its name while it is still open, so what had the name is kept, as for a file that is torn. So is a copy
 * of a file that is overwritten in place. Such a backup is in the backing index under an inode number that names
 * nothing, and goes once the file is whole again.
 */
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "staging/writeback/compare.h"
#include "staging/writeback/in_place.h"
#include "staging/writeback/oplog_apply.h"
#include "staging/writeback/pass.h"

#define BACKUP_FLAGS (REVISION_TWIN | REVISION_UNREAD | REVISION_NEWCOMER)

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
	revision = (struct revision){
		.ino = backup.ino, .flags = BACKUP_FLAGS, .stamp = revision.stamp, .applied = revision.applied
	};
	revision_put(&revision);
	index_put(&backup);
	db_put(DB_BACKING, DB_BYTES(key), (struct db_bytes){ "", 0 });
	return true;
}

/* Holes stay holes. Sets `copy`'s stamp. */
static int copy_data(const struct outside_file *file, struct outside_file *copy)
{
	struct nsop op = { 0 };
	char *block = xmalloc(CHUNK_BYTES);
	int err = 0;

	for (uint64_t at = 0; !err && at < file->stamp.size; at = op.offset + CHUNK_BYTES) {
		op = (struct nsop){ .kind = NSOP_READ, .offset = at };
		err = pace.stopped ? -E_CHANGED : outside_run(file, &op, NULL);
		if (err || op.offset >= file->stamp.size)
			break;
		op = (struct nsop){ .kind = NSOP_READ, .offset = op.offset, .data_len = CHUNK_BYTES };
		err = outside_run(file, &op, block);
		op = (struct nsop){ NSOP_WRITE, NSOP_NO_FLUSH, .offset = op.offset, .data_len = op.data_len };
		err = err ? err : outside_run(copy, &op, block);
	}
	free(block);
	op = (struct nsop){ .kind = NSOP_WRITE, .offset = file->stamp.size };
	err = err ? err : outside_run(copy, &op, NULL);
	copy->stamp = op.result;
	return err;
}

static bool has_backup(uint64_t ino)
{
	uint64_t numbers[3] = { ino };
	struct backing_dentry name;
	struct db_bytes value;

	for (; index_seek(KEY_LOG_BACKUP, numbers, &value) && numbers[0] == ino; numbers[1]++)
		if (index_dir_name(numbers[1], &name) && !name_is_hidden(name.name.text))
			return true;
	return false;
}

/* While the copy has a hidden name, the next pass takes it for garbage. */
int backup_by_copy(struct flush_pass *pass, const struct backing_dentry *name, const struct outside_file *file)
{
	struct queued_op naming = { .record = { .kind = NSOP_RENAME, .flags = NSOP_OURS } };
	struct revision revision = { 0 };
	struct outside_file copy = { 0 };
	struct index_key key;
	int err;

	if (!file->stamp.size || has_backup(name->ino))
		return 0;
	revision.ino = inode_next_number();
	err = revision.ino ? hidden_file_make(pass, name->dir, &revision, &naming.record.from) : -ENOSPC;
	if (!err) {
		copy = (struct outside_file){ .path = oplog_path_at(&naming.record.from), .stamp = revision.stamp };
		err = copy.path ? copy_data(file, &copy) : -E_CHANGED;
		free((char *)copy.path);
	}
	pass->again |= err != 0;
	if (err || (err = index_begin()))
		return err == -EACCES ? 0 : err;
	key = index_key(KEY_LOG_BACKUP, name->ino, revision.ino, 0);
	revision.flags = BACKUP_FLAGS | REVISION_FRESH;
	revision.stamp = copy.stamp;
	revision_put(&revision);
	db_put(DB_BACKING, DB_BYTES(key), (struct db_bytes){ "c", 1 });
	err = db_commit();
	naming.record.to = dentry_make(name->dir, conflict_name(name->name.text, randombytes_random()).text,
				       revision.ino, 0, S_IFREG);
	return err ? err : oplog_run_now(&naming);
}

static void forget(const uint64_t numbers[3], const char *log_path)
{
	const struct index_key key = index_key(KEY_LOG_BACKUP, numbers[0], numbers[1], 0);
	struct backing_dentry backup;

	if (index_begin())
		return;
	if (index_dir_name(numbers[1], &backup) && !name_is_hidden(backup.name.text)) {
		char *path = oplog_path_at(&backup);

		report_conflict("%s was not closed in good order; the version before it is kept as %s",
				log_path ? log_path : "a removed file", path ? path : backup.name.text);
		index_drop(&backup);
		free(path);
	}
	revisions_prune(numbers[1], true);
	db_delete(DB_BACKING, DB_BYTES(key));
	db_commit();
}

static void settle(struct flush_pass *pass, const uint64_t numbers[3], bool is_copy)
{
	struct queued_op removal = { .record.kind = NSOP_REMOVE };
	struct backing_dentry log;
	struct revision latest;
	char *path = NULL;
	/* Who removes a log removes that name's earlier content too. An overwritten file may have other links. */
	bool may_go = !is_copy;

	if (revision_latest(numbers[0], &latest) && index_revision_name(numbers[0], latest.number, &log)) {
		const bool is_under_way = latest.flags & (REVISION_LOG | REVISION_FRESH) ||
					  latest.version == VERSION_PARTIAL ||
					  in_place_is_under_way(numbers[0], &(uint64_t){ 0 });

		if (is_under_way && !pass->tidying)
			return;
		may_go = !is_under_way && !(latest.flags & REVISION_TORN);
		path = oplog_path_at(&log);
	}
	if (may_go && index_dir_name(numbers[1], &removal.record.to) && !name_is_hidden(removal.record.to.name.text)) {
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
		settle(pass, numbers, value.len);
}
