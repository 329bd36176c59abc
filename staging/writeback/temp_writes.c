/*
 * Temporary files that are being written. A write goes on by itself if its pass ends first, and a temporary file that
 * comes out whole becomes a revision under its hidden name, where any later pass finds it.
 */
#include <stdlib.h>
#include <unistd.h>

#include "fs/base/crash.h"
#include "staging/writeback/pass.h"

#define FILES_PER_CHANGE 8
#define OPEN_GROUP_MOST 256
/* Files that are open for less than this never get a temporary file in the background. */
#define LONG_OPEN_NS (3 * NS_PER_S)

struct write_member {
	struct table_link by_ino;
	struct temp_write *write;
	uint64_t dir;
	struct applied_attrs applied;
	bool was_open;
};

struct temp_write {
	struct list link;
	unsigned int refs;
	bool running, polling;
	int64_t began_ns;
	uint64_t stamp_sum; /* what its temporary files last looked like, summed up */
	char *first_path;
	size_t count;
	struct temp_file *temps;
	struct write_member *members;
};

static struct list writes;
static struct table members;

bool writes_include(uint64_t ino)
{
	return table_find(&members, ino, 0, struct write_member, by_ino);
}

char *writes_busy_path(void)
{
	const struct temp_write *write = list_first(&writes, struct temp_write, link);

	return write ? xasprintf("%s%s", job.backing_path, write->first_path) : NULL;
}

void writes_list_slow(struct message_list *lines)
{
	list_for_each(write, &writes, struct temp_write, link)
		if (monotonic_ns() - write->began_ns > LONG_OPEN_NS)
			messages_add(lines, "%s%s has been on its way for %lld s", job.backing_path, write->first_path,
				     (monotonic_ns() - write->began_ns) / NS_PER_S);
}

const struct temp_file *write_result(const struct temp_write *write, size_t i)
{
	return &write->temps[i];
}

void write_put(struct temp_write *write)
{
	if (--write->refs)
		return;
	for (size_t i = 0; i < write->count; i++)
		free((char *)write->temps[i].dir);
	free(write->temps);
	free(write->members);
	free(write->first_path);
	free(write);
}

static void promote(struct temp_file *temp, const struct write_member *member)
{
	struct revision revision = { .ino = temp->ino, .number = temp->revision, .version = temp->version };
	struct revision latest;
	int err = db_begin(DB_FREES);

	revision.flags = REVISION_FRESH | (temp->with_gaps ? REVISION_GAPS : 0) | (temp->torn ? REVISION_TORN : 0);
	if (revision_latest(temp->ino, &latest) && revision_was_found(&latest))
		revision.flags |= REVISION_FOUND;
	revision.stamp = temp->stamp;
	revision.applied = member->applied;
	revision.flags |= temp->stays_private ? REVISION_PRIVATE : 0;
	/* A mode that nobody has chosen is right as the directory has made it. */
	if (!temp->stays_private && revision.applied.marks & MARK_MODE_CHOSEN)
		revision.applied.mode = temp->stamp.mode;
	if (!temp->stays_private && revision.applied.marks & MARK_OWNER_CHOSEN)
		revision.applied.gid = temp->stamp.gid;
	if (!err) {
		revision_put(&revision);
		err = db_commit();
	}
	temp->err = err;
	temp->whole = !err;
}

/*
 * An open file may be closed unchanged. As the latest revision, its temporary file could then neither get a name nor
 * go. And whether a file is to be changed in place is decided when it has been closed.
 */
static bool is_redundant(const struct temp_file *temp, const struct write_member *member)
{
	struct revision latest;

	return member->was_open && revision_latest(temp->ino, &latest) &&
	       (latest.version == temp->version || latest.version == VERSION_PARTIAL || latest.stamp.nlink > 1);
}

static void run_write(void *arg)
{
	struct temp_write *write = arg;
	bool freed = false;

	content_write(write->temps, write->count);
	crash_point("backing-temps-written");
	for (size_t i = 0; i < write->count; i++) {
		struct temp_file *temp = &write->temps[i];

		pace.written_bytes += temp->written_bytes;
		freed |= temp->freed_bytes != 0;
		if (temp->err == -E_CHANGED_EXTERNALLY && !temp->with_gaps) {
			temp->with_gaps = true;
			content_write(temp, 1);
			pace.written_bytes += temp->written_bytes;
		}
		temp->whole &= !is_redundant(temp, &write->members[i]);
		if (temp->whole)
			promote(temp, &write->members[i]);
		table_remove(&members, &write->members[i].by_ino);
	}
	write->running = false;
	list_remove(&write->link);
	report_progress();
	if (freed)
		pace_note_freeing();
	waitq_wake_all(&pace.changed);
	write_put(write);
}

/*
 * The temporary file that it has, or else the one that it is to get: beside its name, whose striping and quota it
 * inherits.
 */
static struct backing_dentry temp_of(struct flush_pass *pass, const struct dirty_inode *file)
{
	const struct dirty_entry *entry = file_needs_temp(pass, file);
	const uint32_t number = revision_new_number(file->ino);
	struct revision revision;
	struct backing_dentry name;

	if (revision_get(file->ino, number - 1, &revision) && revision.flags & REVISION_TEMP &&
	    !(revision.flags & REVISION_SPARE) && index_revision_name(file->ino, revision.number, &name))
		return name;
	entry = entry ? entry : list_first(&file->entries, struct dirty_entry, of_target);
	return dentry_make(entry->dir->ino, temp_file_name(file->ino, number).text, file->ino, number, S_IFREG);
}

static int record_temps(const struct temp_write *write)
{
	int err = 0;

	for (size_t i = 0; i < write->count && !err; i++) {
		const struct temp_file *temp = &write->temps[i];
		const struct backing_dentry name =
			dentry_make(write->members[i].dir, temp_file_name(temp->ino, temp->revision).text, temp->ino,
				    temp->revision, S_IFREG);

		if (i % FILES_PER_CHANGE == 0 && (err = index_begin()))
			break;
		if (!revision_get(temp->ino, temp->revision, &(struct revision){ 0 }))
			revision_put(&(struct revision){
				.ino = temp->ino, .number = temp->revision, .flags = REVISION_TEMP });
		index_put(&name);
		if ((i + 1) % FILES_PER_CHANGE == 0 || i + 1 == write->count)
			err = db_commit();
	}
	return err;
}

static bool yields_name(const struct dirty_inode *file)
{
	struct revision latest;

	return revision_latest(file->ino, &latest) && latest.flags & REVISION_YIELDS &&
	       latest.version == file->state.attr.version && !file->state.attr.writers;
}

struct temp_write *write_start(struct flush_pass *pass, struct dirty_inode **files, size_t count)
{
	struct temp_write *write = xcalloc(1, sizeof(*write));
	int err = 0;

	*write = (struct temp_write){ .refs = 1, .began_ns = monotonic_ns(), .count = count };
	write->first_path = dirty_entry_path(list_first(&files[0]->entries, struct dirty_entry, of_target));
	write->temps = xcalloc(count, sizeof(*write->temps));
	write->members = xcalloc(count, sizeof(*write->members));
	for (size_t i = 0; i < count; i++) {
		const struct backing_dentry name = temp_of(pass, files[i]);

		dirs_enter(pass, name.dir);
		modes_lend(files[i]->ino);
		write->members[i].write = write;
		write->members[i].dir = name.dir;
		write->members[i].was_open = file_is_in_flux(files[i]);
		write->members[i].applied = attrs_for_new(files[i], files[i]->state.xattr_sum);
		write->temps[i] = (struct temp_file){ .ino = files[i]->ino, .revision = name.revision };
		write->temps[i].dir = index_path(name.dir, ".");
		write->temps[i].stays_private =
			revision_latest(files[i]->ino, &(struct revision){ 0 }) || attrs_defy_dir(files[i]);
		write->temps[i].evict = pace.wants_sweep;
		write->temps[i].may_rest =
			files[i]->state.attr.resting && !write->members[i].was_open && !files[i]->busy;
		write->temps[i].may_hold = files[i]->busy;
		write->temps[i].with_gaps = yields_name(files[i]);
		write->temps[i].quick = !pass->flushing && !files[i]->busy;
		if (!write->temps[i].dir)
			err = -ENOENT;
	}
	err = err ? err : oplog_doubt() ? oplog_doubt() : record_temps(write);
	for (size_t i = 0; i < count; i++)
		if (err)
			commit_missed(pass, files[i], FAILED, err);
		else
			table_insert(&members, &write->members[i].by_ino, files[i]->ino, 0);
	if (err) {
		write_put(write);
		return NULL;
	}
	write->refs++;
	write->running = true;
	list_append(&writes, &write->link);
	fiber_spawn(run_write, write);
	return write;
}

/*
 * A long write says nothing until it ends, so its temporary files have to show that the backing directory does not
 * hang.
 */
static void poll_progress(struct temp_write *write)
{
	struct stat_query *queries = xcalloc(write->count, sizeof(*queries));
	uint64_t sum = 0;

	for (size_t i = 0; i < write->count; i++)
		queries[i].path = path_join(write->temps[i].dir,
					    temp_file_name(write->temps[i].ino, write->temps[i].revision).text);
	backing_stat(queries, write->count, 0);
	for (size_t i = 0; i < write->count; i++) {
		sum += (uint64_t)queries[i].stamp.mtime_ns + queries[i].stamp.used_bytes;
		free((char *)queries[i].path);
	}
	if (sum != write->stamp_sum)
		report_progress();
	write->stamp_sum = sum;
	free(queries);
}

static void poll_in_background(void *write)
{
	poll_progress(write);
	((struct temp_write *)write)->polling = false;
	write_put(write);
}

bool write_await(struct flush_pass *pass, struct temp_write *write)
{
	int64_t poll_ns = monotonic_ns() + job.timeout_ns / 2;

	while (write->running && pass_wait(pass, poll_ns)) {
		if (monotonic_ns() < poll_ns)
			continue;
		poll_ns = monotonic_ns() + job.timeout_ns / 2;
		if (write->polling)
			continue;
		write->polling = true;
		write->refs++;
		fiber_spawn(poll_in_background, write);
	}
	return !write->running;
}

static struct temp_write *find(uint64_t ino, uint64_t above)
{
	const struct write_member *member = table_find(&members, ino, 0, struct write_member, by_ino);

	if (!above)
		return member ? member->write : NULL;
	list_for_each(write, &writes, struct temp_write, link)
		for (size_t i = 0; i < write->count; i++)
			if (index_within(write->members[i].dir, above))
				return write;
	return NULL;
}

static bool await_all(struct flush_pass *pass, uint64_t ino, uint64_t above)
{
	bool ended = true;

	for (struct temp_write *write; ended && (write = find(ino, above));) {
		write->refs++;
		ended = write_await(pass, write);
		write_put(write);
	}
	return ended;
}

bool writes_await_file(struct flush_pass *pass, uint64_t ino)
{
	return await_all(pass, ino, 0);
}

bool writes_await_below(struct flush_pass *pass, uint64_t dir)
{
	return await_all(pass, 0, dir);
}

static bool is_open_with_data(const struct dirty_inode *file)
{
	if (file->status.outcome != OPEN || !(file->state.attr.size || file->state.flags & INODE_UNSETTLED))
		return false;
	return index_has_dir(list_first(&file->entries, struct dirty_entry, of_target)->dir->ino);
}

/* A file that only grows will be appended to, so it needs a temporary file only to make room. */
static bool only_grows(const struct dirty_inode *file)
{
	return file->is_shown || (file->state.appends && !(file->state.flags & INODE_CUT) &&
				  revision_latest(file->ino, &(struct revision){ 0 }));
}

static void write_open(struct flush_pass *pass, struct dirty_inode **files, size_t count, bool waits)
{
	struct temp_write *write = write_start(pass, files, count);

	if (!write)
		return;
	if (!waits || !write_await(pass, write))
		count = 0;
	for (size_t i = 0; i < count; i++)
		if (write->temps[i].err && write->temps[i].err != -ESTALE &&
		    !(write->temps[i].err == -EACCES && write->temps[i].stays_private))
			pass_set_status(pass, &files[i]->status, FAILED, write->temps[i].err);
		else if (write->temps[i].whole)
			pass_set_status(pass, &files[i]->status, AGAIN, 0);
	write_put(write);
}

/* The files that were just committed may all lie on other nodes than the one where a writer waits. */
void writes_for_open_files(struct flush_pass *pass)
{
	const bool sweeps = pace.wants_sweep, waits = pass->flushing || sweeps;
	size_t count, due = 0;
	struct dirty_inode **files = pass_pick(pass, is_open_with_data, NULL, &count);

	for (size_t i = 0; i < count; i++, pass_yield())
		if ((sweeps || !only_grows(files[i])) &&
		    (waits ? writes_await_file(pass, files[i]->ino)
			   : pass->temps_due && !writes_include(files[i]->ino) &&
				     files[i]->note.first_ns + LONG_OPEN_NS <= realtime_ns()))
			files[due++] = files[i];
	for (size_t done = 0; done < due && !pass_should_end(pass); done += OPEN_GROUP_MOST)
		write_open(pass, files + done, MIN(due - done, OPEN_GROUP_MOST), waits);
	free(files);
	if (sweeps && !pass->scope.count && !pass->interrupted) {
		pace.sweeps++;
		pace.wants_sweep = pace.wants_room;
	}
}

int hidden_file_record(const struct revision *revision, const struct backing_dentry *name)
{
	const int err = index_begin();

	if (err)
		return err;
	revision_put(revision);
	index_put(name);
	return db_commit();
}

int hidden_file_make(struct flush_pass *pass, uint64_t dir, struct revision *revision, struct backing_dentry *name)
{
	const uint64_t ino = revision->ino;
	struct batch *batch;
	char *path;
	int err;

	*name = dentry_make(dir, temp_file_name(ino, revision->number).text, ino, revision->number, S_IFREG);
	revision->flags = REVISION_TEMP;
	dirs_enter(pass, dir);
	path = index_path(dir, ".");
	err = !path ? -ENOENT : oplog_doubt() ? oplog_doubt() : hidden_file_record(revision, name);
	batch = temp_file_batch(path ? path : "/", ino, revision->number);
	batch->items[0].flags |= ITEM_PRIVATE;
	batch->items[0].stamp[SOURCE] =
		(struct stamp){ .mode = S_IFREG | S_IRUSR | S_IWUSR, .mtime_ns = realtime_ns() };
	if (!err && !backing_io_run(NULL, batch, &(struct request){ .op = DO_WRITE, .end = TARGET }))
		backing_io_run(NULL, batch, &(struct request){ .op = DO_STAT, .end = TARGET });
	err = err ? err : batch->items[0].err;
	revision->stamp = batch->items[0].stamp[TARGET];
	batch_free(batch);
	free(path);
	return err || revision->stamp.mode ? err : -ENOENT;
}
