/*
 * A log takes its name while it is still open, so what had the name is kept, as for a file that is torn. So is a copy
 * of a file that is overwritten in place. Such a backup is in the backing index under an inode number that names
 * nothing, and goes once the file is whole again.
 *
 * Where no directory above the file is open to us, the copy lies in the user's home, and its record has its path.
 */
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "staging/writeback/compare.h"
#include "staging/writeback/in_place.h"
#include "staging/writeback/oplog_apply.h"
#include "staging/writeback/pass.h"

#define BACKUP_FLAGS (REVISION_TWIN | REVISION_UNREAD | REVISION_NEWCOMER)

/* The first byte of a copy's record. The numbers are stored. */
enum {
	COPY_INDEXED = 'c',
	COPY_BEGUN_AT_HOME = 'h',
	COPY_AT_HOME = 'H',
};

static char kind_of(struct db_bytes value)
{
	return value.len ? *(const char *)value.data : '\0';
}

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
		if (kind_of(value) == COPY_AT_HOME ||
		    (index_dir_name(numbers[1], &name) && !name_is_hidden(name.name.text)))
			return true;
	return false;
}

/* While the copy has a hidden name, the next pass takes it for garbage. */
static int copy_into(struct flush_pass *pass, uint64_t dir, const struct backing_dentry *name,
		     const struct outside_file *file, uint64_t number)
{
	const struct index_key key = index_key(KEY_LOG_BACKUP, name->ino, number, 0);
	struct queued_op naming = { .record = { .kind = NSOP_RENAME, .flags = NSOP_OURS } };
	struct revision revision = { .ino = number };
	struct outside_file copy = { 0 };
	int err = hidden_file_make(pass, dir, &revision, &naming.record.from);

	if (!err) {
		copy = (struct outside_file){ .path = oplog_path_at(&naming.record.from), .stamp = revision.stamp };
		err = copy.path ? copy_data(file, &copy) : -E_CHANGED;
		free((char *)copy.path);
	}
	pass->again |= err != 0;
	if (err || (err = index_begin()))
		return err;
	revision.flags = BACKUP_FLAGS | REVISION_FRESH;
	revision.stamp = copy.stamp;
	revision_put(&revision);
	db_put(DB_BACKING, DB_BYTES(key), (struct db_bytes){ &(char){ COPY_INDEXED }, 1 });
	err = db_commit();
	naming.record.to =
		dentry_make(dir, conflict_name(name->name.text, randombytes_random()).text, number, 0, S_IFREG);
	return err ? err : oplog_run_now(&naming);
}

static int note_at_home(const struct index_key *key, char kind, const char *path)
{
	char *value = xasprintf("%c%s", kind, path);
	int err = index_begin();

	if (!err) {
		db_put(DB_BACKING, DB_BYTES(*key), (struct db_bytes){ value, strlen(value) });
		err = db_commit();
	}
	free(value);
	return err;
}

static int copy_to_home(const struct backing_dentry *name, const struct outside_file *file, uint64_t number)
{
	const struct index_key key = index_key(KEY_LOG_BACKUP, name->ino, number, 0);
	struct nsop making = { .kind = NSOP_WRITE, .flags = NSOP_MAKES };
	const char *home = getenv("HOME");
	struct outside_file copy = { 0 };
	int err;

	if (!home || *home != '/')
		return -EACCES;
	copy.path = path_join(home, conflict_name(name->name.text, randombytes_random()).text);
	err = note_at_home(&key, COPY_BEGUN_AT_HOME, copy.path);
	err = err ? err : outside_run(&copy, &making, NULL);
	copy.stamp = making.result;
	err = err ? err : copy_data(file, &copy);
	err = err ? err : note_at_home(&key, COPY_AT_HOME, copy.path);
	free((char *)copy.path);
	return err;
}

/* Sets `dir` to the nearest directory above the name in which we may make a file, or to 0. */
static int find_open_dir(struct backing_dentry name, uint64_t *dir)
{
	struct stat_query query;

	do {
		query = (struct stat_query){ .path = oplog_path_at(&name), .dir = name.dir };
		if (!query.path)
			return -E_CHANGED;
		backing_stat(&query, 1, NSOP_PROBE);
		free((char *)query.path);
		*dir = query.probed & NSOP_CLOSED_DIR ? 0 : name.dir;
	} while (!query.err && !*dir && name.dir != ROOT_INO && index_dir_name(name.dir, &name));
	return query.err;
}

int backup_by_copy(struct flush_pass *pass, const struct backing_dentry *name, const struct outside_file *file)
{
	uint64_t dir = 0, number;
	int err;

	if (!file->stamp.size || has_backup(name->ino))
		return 0;
	err = outside_run(file, &(struct nsop){ .kind = NSOP_READ }, NULL);
	if (err)
		return err == -EACCES ? 0 : err;
	number = inode_next_number();
	err = number ? find_open_dir(*name, &dir) : -ENOSPC;
	if (err)
		return err;
	return dir ? copy_into(pass, dir, name, file, number) : copy_to_home(name, file, number);
}

/* `kept_at_home` is the path of a copy that stays there, or NULL. */
static void forget(const uint64_t numbers[3], const char *log_path, const char *kept_at_home)
{
	const struct index_key key = index_key(KEY_LOG_BACKUP, numbers[0], numbers[1], 0);
	const char *kept = kept_at_home;
	struct backing_dentry backup;
	char *path = NULL;

	if (index_begin())
		return;
	if (index_dir_name(numbers[1], &backup) && !name_is_hidden(backup.name.text)) {
		path = oplog_path_at(&backup);
		kept = path ? path : backup.name.text;
		index_drop(&backup);
	}
	if (kept)
		report_conflict("%s was not closed in good order; the version before it is kept as %s",
				log_path ? log_path : "a removed file", kept);
	revisions_prune(numbers[1], true);
	db_delete(DB_BACKING, DB_BYTES(key));
	db_commit();
	free(path);
}

static int remove_backup(struct flush_pass *pass, uint64_t number, const char *at_home)
{
	struct queued_op removal = { .record.kind = NSOP_REMOVE };

	if (at_home)
		return outside_run(&(struct outside_file){ .path = at_home, .is_as_recorded = true },
				   &(struct nsop){ .kind = NSOP_REMOVE, .flags = NSOP_OURS }, NULL);
	if (!index_dir_name(number, &removal.record.to) || name_is_hidden(removal.record.to.name.text))
		return 0;
	dirs_enter(pass, removal.record.to.dir);
	return oplog_run_now(&removal);
}

static void settle(struct flush_pass *pass, const uint64_t numbers[3], char kind, const char *at_home)
{
	struct backing_dentry log;
	struct revision latest;
	char *path = NULL;
	/* Who removes a log removes that name's earlier content too. An overwritten file may have other links. */
	bool may_go = !kind || kind == COPY_BEGUN_AT_HOME;
	int err;

	if (kind != COPY_BEGUN_AT_HOME && revision_latest(numbers[0], &latest) &&
	    index_revision_name(numbers[0], latest.number, &log)) {
		const bool is_under_way = latest.flags & (REVISION_LOG | REVISION_FRESH) ||
					  latest.version == VERSION_PARTIAL ||
					  in_place_is_under_way(numbers[0], &(uint64_t){ 0 });

		if (is_under_way && !pass->tidying)
			return;
		may_go = !is_under_way && !(latest.flags & REVISION_TORN);
		path = oplog_path_at(&log);
	}
	err = may_go ? remove_backup(pass, numbers[1], at_home) : 0;
	if (err != -E_WORKER)
		forget(numbers, path, kind == COPY_AT_HOME && (err || !may_go) ? at_home : NULL);
	free(path);
}

void log_backups_settle(struct flush_pass *pass)
{
	struct db_bytes value;

	for (uint64_t numbers[3] = { 0 }; !pace.stopped && index_seek(KEY_LOG_BACKUP, numbers, &value);
	     numbers[1]++, pass_yield()) {
		char *at_home =
			value.len > 1 ? xasprintf("%.*s", (int)value.len - 1, (const char *)value.data + 1) : NULL;

		settle(pass, numbers, kind_of(value), at_home);
		free(at_home);
	}
}
