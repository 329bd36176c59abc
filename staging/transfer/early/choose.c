/*
 * What may leave in an early pass, and what may go at the target. The mount does not say which files make a checkpoint,
 * so this goes by what programs do:
 *
 *   - A file may be a marker for those that were closed before it, in its directory or below. It never overtakes them.
 *   - Files whose paths differ only in numbers, and that are written at the same time, are one set.
 *   - So are files of one directory that are rewritten at the same time.
 *   - A file that has shrunk by half may be one that its writers have yet to open again.
 *   - A file that was made after a removed one, or soon after the removal, may be meant to take its place.
 *
 * A log stays open for ever, and may look like any of these. So there is a limit to the wait: the pass's patience.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "staging/copy/mount_ops.h"
#include "staging/transfer/early/pass.h"

/* More than the nodes' clocks differ, and than lies between making a file and opening it. */
#define FILE_QUIET_NS (200 * NS_PER_MS)
#define LEAST_PATIENCE_NS (10 * NS_PER_S)
/* A file that has shrunk rests for this part of the patience. */
#define SHRUNK_REST 5

/* A file that the latest pass of its pair has held back, or found being rewritten. To forget it only makes it wait
 * longer. */
struct waiter {
	struct table_link by_target; /* and pair */
	struct list link;
	int64_t since_ns;
};

static struct table waiters_by_target;
static struct list waiters;

static int64_t waited_ns(const struct early_pass *pass, const struct early_file *file)
{
	return file->waiting_ns ? pass->begun_ns - file->waiting_ns : 0;
}

static bool is_overdue(const struct early_pass *pass, const struct early_file *file)
{
	return waited_ns(pass, file) > pass->patience_ns;
}

/* Early copies replace each other without a backup, and a program may empty its file first and fill it later. */
static int64_t rest_ns(const struct early_pass *pass, const struct early_file *file, const struct early_entry *copy)
{
	const bool has_shrunk = copy && file->size < copy->record.size / 2 && !is_overdue(pass, file);

	return has_shrunk ? MAX(pass->patience_ns / SHRUNK_REST, FILE_QUIET_NS) : FILE_QUIET_NS;
}

static bool is_at_target(const struct scan_dir *dir, const char *name, const struct attr *attr,
			 const struct early_entry *entry)
{
	const uint64_t mark = mount_copy_mark_of(path_hash(dir->path[TARGET]), path_hash(name));

	if (is_unfinished(attr))
		return false;
	if (entry)
		return entry->record.ino == attr->ino && entry->record.version == attr->version &&
		       entry->record.ctime_ns == attr->ctime_ns;
	return attr_is_saved(attr) && (attr->saved_version & SAVED_COPY) == mark;
}

static void add_file(struct early_pass *pass, struct early_file file, const char *const name[2],
		     const struct attr *attr, const struct early_entry *copy)
{
	const struct waiter *waiter = table_find(&waiters_by_target, file.target_hash, pass->transfer->options.run_pair,
						 struct waiter, by_target);

	file.name[SOURCE] = xstrdup(name[SOURCE]);
	file.name[TARGET] = xstrdup(name[TARGET]);
	file.ino = attr->ino;
	file.version = attr->version;
	file.size = attr->size;
	file.shape = path_shape(file.dir->path[SOURCE], name[SOURCE]);
	file.ctime_ns = attr->ctime_ns;
	file.mtime_ns = attr->mtime_ns;
	file.born_ns = born_ns(attr);
	file.time_ns = MAX(attr->ctime_ns, file.dir->moved_ns);
	file.waiting_ns = waiter ? waiter->since_ns : 0;
	file.is_link = S_ISLNK(attr->mode);
	file.is_abandoned = attr->torn && !attr->writers;
	file.state = attr->torn || attr->writers || file.time_ns > pass->begun_ns - rest_ns(pass, &file, copy)
			     ? FILE_OPEN
			     : FILE_CHOSEN;
	if (!(pass->nr_files & (pass->nr_files + 1)))
		pass->files = xrealloc(pass->files, 2 * (pass->nr_files + 1) * sizeof(file));
	pass->files[pass->nr_files++] = file;
}

/* A directory that was staged in as read-only would stay writable at the target, if a pass made it. */
static bool is_in_sealed_input(const struct scan_dir *dir)
{
	for (; dir->parent; dir = dir->parent)
		if ((dir->attr.mode & S_IRWXU) != S_IRWXU && !(dir->attr.marks & MARK_MODE_CHOSEN))
			return true;
	return false;
}

static void visit(void *arg, struct scan_dir *dir, const char *const name[2], const struct attr *attr)
{
	struct early_pass *pass = arg;
	const struct options *options = &pass->transfer->options;
	char *source = path_join(dir->path[SOURCE], name[SOURCE]), *target = path_join(dir->path[TARGET], name[TARGET]);
	struct early_entry *entry = ledger_find(&pass->ledger, target);
	struct early_file file = { .dir = dir, .target_hash = path_hash(target) };
	const bool is_its_own = entry && !(entry->record.flags & EARLY_DIR) && !strcmp(entry->path[SOURCE], source);
	/* Which of two pairs has the last word at one target is for the end. So is where a link leads. */
	const bool is_left = (entry && !is_its_own && entry->record.run_pair != options->run_pair) ||
			     (S_ISLNK(attr->mode) && options->dereference) || is_in_sealed_input(dir);

	free(source);
	free(target);
	if (is_its_own)
		entry->seen = true;
	file.is_rewrite = is_its_own || !(attr->marks & MARK_MADE);
	/* With a node lost, the rest of the set that it would join may never come. */
	if (is_left || (options->lost && file.is_rewrite))
		return;
	if (!is_at_target(dir, name[TARGET], attr, is_its_own ? entry : NULL))
		add_file(pass, file, name, attr, is_its_own ? entry : NULL);
	else if (is_its_own)
		pass->newest_ns = MAX(pass->newest_ns, entry->record.born_ns);
}

static int by_shape(const void *one, const void *other)
{
	const struct early_file *a = one, *b = other;

	/* Open files come first. */
	return a->shape != b->shape ? (a->shape > b->shape) - (a->shape < b->shape) : (int)a->state - (int)b->state;
}

static struct early_file *end_of_shape(const struct early_pass *pass, struct early_file *first)
{
	struct early_file *end = first;

	while (end < pass->files + pass->nr_files && end->shape == first->shape)
		end++;
	return end;
}

/* Files that were begun together wait for each other however long it takes. */
static bool waits_for(const struct early_pass *pass, const struct early_file *file, const struct early_file *open)
{
	const bool is_patient = !is_overdue(pass, file) && !is_overdue(pass, open);

	if (open->is_abandoned && file->born_ns > open->ctime_ns)
		return false;
	if (open->is_rewrite && file->is_rewrite)
		return MAX(waited_ns(pass, file), waited_ns(pass, open)) / LONG_PATIENCE <= pass->patience_ns;
	if (open->born_ns > file->mtime_ns)
		return open->is_rewrite && is_patient;
	return is_patient || (!open->is_rewrite && file->mtime_ns - open->born_ns < pass->patience_ns);
}

static void hold_sets(struct early_pass *pass)
{
	for (struct early_file *first = pass->files, *end; first && first < pass->files + pass->nr_files; first = end) {
		end = end_of_shape(pass, first);
		for (struct early_file *file = first; file < end; file++)
			file->has_closed_peer = end[-1].state != FILE_OPEN;
		for (struct early_file *file = first; file < end; file++)
			for (const struct early_file *open = first;
			     file->state == FILE_CHOSEN && open->state == FILE_OPEN; open++)
				file->state = waits_for(pass, file, open) ? FILE_HELD : FILE_CHOSEN;
	}
}

static void hold_dirs(struct early_pass *pass)
{
	find_filling_dirs(pass);
	files_for_each(file, pass)
		pass_dir(pass, file->dir)->has_rewrite |=
			file->state == FILE_OPEN && file->is_rewrite && !is_overdue(pass, file);
	/* Where files are being rewritten, the target would hold some old ones and some new. */
	files_for_each(file, pass) {
		const struct early_dir *dir = pass_dir(pass, file->dir);

		if (file->state == FILE_CHOSEN &&
		    (dir->is_filling || (dir->has_rewrite && file->is_rewrite && !is_overdue(pass, file))))
			file->state = FILE_HELD;
	}
}

void raise_barrier(struct early_pass *pass, const struct early_file *file)
{
	for (const struct scan_dir *dir = file->dir; dir && pass_dir(pass, dir)->barrier_ns > file->time_ns;
	     dir = dir->parent)
		pass_dir(pass, dir)->barrier_ns = file->time_ns;
	pass->barrier_ns = MIN(pass->barrier_ns, file->time_ns);
}

bool is_behind_barrier(const struct early_pass *pass, const struct early_file *file)
{
	return file->time_ns >= (file->dir->parent ? pass_dir(pass, file->dir)->barrier_ns : pass->barrier_ns);
}

static bool keeps_order(const struct early_pass *pass, const struct early_file *file)
{
	return file->state == FILE_FAILED || file->state == FILE_CHANGED ||
	       (file->state == FILE_HELD && !is_overdue(pass, file));
}

/* Also counts what is left in each directory. */
static void hold_followers(struct early_pass *pass)
{
	bool all_chosen = true;

	files_for_each(file, pass) {
		all_chosen &= file->state == FILE_CHOSEN || file->state >= FILE_GONE;
		if (keeps_order(pass, file))
			raise_barrier(pass, file);
	}
	for (size_t i = 0; i < pass->scan.nr_dirs; i++)
		pass->dirs[i].nr_chosen = 0;
	files_for_each(file, pass) {
		if (file->state == FILE_CHOSEN &&
		    (is_behind_barrier(pass, file) || (pass->transfer->options.atomic && !all_chosen)))
			file->state = FILE_HELD;
		pass_dir(pass, file->dir)->nr_chosen += file->state == FILE_CHOSEN;
	}
	for (size_t i = pass->scan.nr_dirs; i-- > 0;)
		if (pass->scan.dirs[i]->parent)
			pass_dir(pass, pass->scan.dirs[i]->parent)->nr_chosen += pass->dirs[i].nr_chosen;
}

/* Notes which of the pair's early copies have lost their files, or have them again. */
static void note_gone(struct early_pass *pass)
{
	const int64_t now_ns = realtime_ns();

	for (size_t i = 0; i < pass->scan.nr_dirs; i++) {
		const struct scan_dir *dir = pass->scan.dirs[i];
		struct early_entry *entry = dir->parent ? ledger_find(&pass->ledger, dir->path[TARGET]) : NULL;

		if (entry && entry->record.flags & EARLY_DIR)
			entry->seen = true;
	}
	entries_for_each(entry, &pass->ledger.all) {
		if (entry->record.run_pair != pass->transfer->options.run_pair || entry->seen == !entry->record.gone_ns)
			continue;
		entry->record.gone_ns = entry->seen ? 0 : now_ns;
		if (entry->record.flags & EARLY_FOUND)
			entry_drop(entry);
		else
			entry_save(entry);
	}
}

static int64_t patience_ns(const struct options *options)
{
	const char *ms = getenv("STAGEFS_TEST_PATIENCE_MS");

	return ms ? strtoll(ms, NULL, 10) * NS_PER_MS : MAX(options->every_ns, LEAST_PATIENCE_NS);
}

int choose_files(struct early_pass *pass)
{
	const struct options *options = &pass->transfer->options;
	int err = ledger_load(&pass->ledger);

	pass->begun_ns = MIN(options->begun_ns, options->round_ns);
	pass->patience_ns = patience_ns(options);
	pass->barrier_ns = INT64_MAX;
	pass->scan = (struct scan){ .visit = visit, .arg = pass, .transfer = pass->transfer };
	if (!err)
		err = scan_run(&pass->scan);
	pass->dirs = xcalloc(pass->scan.nr_dirs + 1, sizeof(*pass->dirs));
	if (err)
		return err;
	for (size_t i = 0; i < pass->scan.nr_dirs; i++)
		pass->dirs[i].barrier_ns = INT64_MAX;
	if (pass->nr_files)
		qsort(pass->files, pass->nr_files, sizeof(*pass->files), by_shape);
	if (!options->lost)
		note_gone(pass);
	hold_sets(pass);
	hold_dirs(pass);
	hold_followers(pass);
	return 0;
}

static void hold_broken_sets(struct early_pass *pass)
{
	for (struct early_file *first = pass->files, *end; first && first < pass->files + pass->nr_files; first = end) {
		int64_t broken_ns = INT64_MAX;

		end = end_of_shape(pass, first);
		for (const struct early_file *file = first; file < end; file++)
			if (file->state == FILE_CHANGED || file->state == FILE_FAILED)
				broken_ns = MIN(broken_ns, file->born_ns);
		for (struct early_file *file = first; file < end; file++)
			if (file->state == FILE_CHOSEN && file->mtime_ns >= broken_ns && !is_overdue(pass, file))
				file->state = FILE_HELD;
	}
}

/* A new directory does not appear without a file that could not be copied. */
static void hold_broken_dirs(struct early_pass *pass)
{
	files_for_each(file, pass)
		for (const struct scan_dir *dir = file->dir;
		     file->state == FILE_FAILED && pass_dir(pass, dir)->new_root && !dir->is_top; dir = dir->parent)
			pass_dir(pass, dir)->is_filling = true;
	for (size_t i = 0; i < pass->scan.nr_dirs; i++)
		if (pass->scan.dirs[i]->parent)
			pass->dirs[i].is_filling |= pass_dir(pass, pass->scan.dirs[i]->parent)->is_filling;
	files_for_each(file, pass)
		if (file->state == FILE_CHOSEN && pass_dir(pass, file->dir)->is_filling)
			file->state = FILE_HELD;
}

void choose_again(struct early_pass *pass)
{
	hold_broken_sets(pass);
	hold_broken_dirs(pass);
	hold_followers(pass);
}

static int by_gone(const void *one, const void *other)
{
	const int64_t a = (*(struct early_entry *const *)one)->record.gone_ns;
	const int64_t b = (*(struct early_entry *const *)other)->record.gone_ns;

	return (a > b) - (a < b);
}

/*
 * For copies whose files one pass has missed, and which go together. That pass may have come between the removal and
 * the files that follow, so only a later one can say whether those have arrived.
 */
static bool are_stale(const struct early_pass *pass, const struct entry_list *gone)
{
	const int64_t gone_ns = gone->entries[0]->record.gone_ns, horizon_ns = gone_ns + pass->patience_ns;
	int64_t oldest_ns = INT64_MAX, newest_ns = 0;

	entries_for_each(entry, gone) {
		oldest_ns = MIN(oldest_ns, entry->record.born_ns);
		newest_ns = MAX(newest_ns, entry->record.born_ns);
	}
	if (gone_ns >= pass->begun_ns || newest_ns > pass->newest_ns)
		return false;
	files_for_each(file, pass)
		if (file->state != FILE_ARRIVED && ((file->born_ns >= oldest_ns && file->born_ns <= horizon_ns) ||
						    (keeps_order(pass, file) && file->time_ns <= horizon_ns)))
			return false;
	return true;
}

static void keep_dirs_above(const struct early_pass *pass, const struct early_entry *file)
{
	char *path = xstrdup(file->path[TARGET]);

	while (path_go_up(path)) {
		struct early_entry *dir = ledger_find(&pass->ledger, path);

		if (dir)
			dir->is_needed = true;
	}
	free(path);
}

static bool is_gone(const struct early_pass *pass, const struct early_entry *entry, bool is_dir)
{
	return !pass->transfer->options.lost && entry->record.run_pair == pass->transfer->options.run_pair &&
	       !entry->seen && !entry->dropped && !!(entry->record.flags & EARLY_DIR) == is_dir;
}

void choose_stale(struct early_pass *pass, struct entry_list *stale)
{
	struct entry_list gone = { 0 }, together;

	entries_for_each(entry, &pass->ledger.all)
		if (is_gone(pass, entry, false))
			entry_list_add(&gone, entry);
	if (gone.count)
		qsort(gone.entries, gone.count, sizeof(struct early_entry *), by_gone);
	for (size_t i = 0; i < gone.count; i += together.count) {
		bool may_go;

		together = (struct entry_list){ gone.entries + i, 1 };
		while (i + together.count < gone.count && !by_gone(together.entries, together.entries + together.count))
			together.count++;
		may_go = are_stale(pass, &together);
		entries_for_each(entry, &together) {
			if (may_go)
				entry_list_add(stale, entry);
			else
				keep_dirs_above(pass, entry);
		}
	}
	entries_for_each(entry, &pass->ledger.all)
		if (is_gone(pass, entry, true) && entry->record.gone_ns < pass->begun_ns && !entry->is_needed)
			entry_list_add(stale, entry);
	free(gone.entries);
}

uint64_t remember_waiting(struct early_pass *pass)
{
	const uint64_t run_pair = pass->transfer->options.run_pair;
	uint64_t count = 0;

	list_for_each(waiter, &waiters, struct waiter, link) {
		if (waiter->by_target.subkey != run_pair)
			continue;
		table_remove(&waiters_by_target, &waiter->by_target);
		list_remove(&waiter->link);
		free(waiter);
	}
	files_for_each(file, pass) {
		const bool waits = file->state == FILE_HELD || (file->state == FILE_OPEN && file->is_rewrite);
		struct waiter *waiter;

		count += waits && !is_overdue(pass, file);
		if ((!waits && (file->state >= FILE_GONE || !file->waiting_ns)) ||
		    table_find(&waiters_by_target, file->target_hash, run_pair, struct waiter, by_target))
			continue;
		waiter = xcalloc(1, sizeof(*waiter));
		waiter->since_ns = file->waiting_ns ? file->waiting_ns : pass->begun_ns;
		table_insert(&waiters_by_target, &waiter->by_target, file->target_hash, run_pair);
		list_append(&waiters, &waiter->link);
	}
	entries_for_each(entry, &pass->ledger.all)
		count += is_gone(pass, entry, false) && entry->record.gone_ns >= pass->begun_ns;
	return count;
}
