/*
 * Whether a directory is still being filled, so that none of its files may leave.
 *
 * Any directory is while it is young and busy. One that the job has made, and that no pass has brought to the target,
 * is also for as long as it looks like a checkpoint that is slow. A directory of results with a log in it may look
 * like that too, so this has its limit.
 */
#include <stdlib.h>
#include <string.h>

#include "fs/proto/records.h"
#include "staging/transfer/early/pass.h"

/* More than lies between one file of a checkpoint and the next. */
#define DIR_QUIET_NS NS_PER_S

static void sum_up(struct early_pass *pass)
{
	for (size_t i = 0; i < pass->scan.nr_dirs; i++)
		pass->dirs[i].below =
			(struct activity){ .first_open_ns = INT64_MAX, .nr_files = pass->scan.dirs[i]->nr_files };
	files_for_each(file, pass) {
		struct activity *below = &pass_dir(pass, file->dir)->below;

		below->latest_ns = MAX(below->latest_ns, file->time_ns);
		below->last_born_ns = MAX(below->last_born_ns, file->born_ns);
		if (file->state != FILE_OPEN)
			continue;
		below->first_open_ns = MIN(below->first_open_ns, file->born_ns);
		below->has_large_open |= file->size >= SMALL_BYTES && !file->has_closed_peer;
	}
	for (size_t i = pass->scan.nr_dirs; i-- > 0;) {
		const struct scan_dir *parent = pass->scan.dirs[i]->parent;
		const struct activity *below = &pass->dirs[i].below;
		struct activity *sum = parent ? &pass_dir(pass, parent)->below : NULL;

		if (!sum)
			continue;
		sum->latest_ns = MAX(sum->latest_ns, below->latest_ns);
		sum->last_born_ns = MAX(sum->last_born_ns, below->last_born_ns);
		sum->first_open_ns = MIN(sum->first_open_ns, below->first_open_ns);
		sum->has_large_open |= below->has_large_open;
		sum->nr_files += below->nr_files;
	}
}

struct sibling {
	const struct scan_dir *dir;
	uint64_t series; /* the same for directories side by side whose names differ only in numbers */
	size_t nr_files;
};

static int by_series(const void *one, const void *other)
{
	const struct sibling *a = one, *b = other;

	if (a->series != b->series)
		return a->series > b->series ? 1 : -1;
	return (a->nr_files > b->nr_files) - (a->nr_files < b->nr_files);
}

/* Sets `fuller` for each directory that has fewer files than all others of its series. */
static void compare_siblings(struct early_pass *pass)
{
	struct sibling *all = xcalloc(pass->scan.nr_dirs + 1, sizeof(*all));
	size_t count = 0;

	for (size_t i = 0; i < pass->scan.nr_dirs; i++) {
		const struct scan_dir *dir = pass->scan.dirs[i];

		if (dir->parent && pass->dirs[i].below.nr_files)
			all[count++] = (struct sibling){
				dir, table_hash(dir->parent->index, path_shape("", path_name(dir->path[SOURCE]))),
				pass->dirs[i].below.nr_files
			};
	}
	qsort(all, count, sizeof(*all), by_series);
	for (size_t i = 0; i + 1 < count; i++)
		if ((!i || all[i - 1].series != all[i].series) && all[i + 1].series == all[i].series &&
		    all[i + 1].nr_files > all[i].nr_files)
			pass_dir(pass, all[i].dir)->fuller = all[i + 1].dir;
	free(all);
}

/* A marker, a newer checkpoint or the removal of an older one shows that the program has gone on. */
static bool awaits_more_files(const struct early_pass *pass, const struct scan_dir *dir, bool is_young)
{
	const struct early_dir *state = pass_dir(pass, dir);

	return state->fuller && (is_young || state->fuller->attr.marks & MARK_MADE) &&
	       dir->parent->attr.mtime_ns <= state->below.latest_ns &&
	       pass->begun_ns - state->below.latest_ns < pass->patience_ns;
}

/* A file that stays open while others come long after it is a log. */
static bool has_slow_writer(const struct early_pass *pass, const struct scan_dir *dir)
{
	const struct activity *below = &pass_dir(pass, dir)->below;

	return below->first_open_ns != INT64_MAX && below->last_born_ns - below->first_open_ns < pass->patience_ns &&
	       (below->has_large_open || strpbrk(path_name(dir->path[SOURCE]), "0123456789"));
}

static bool is_filling(const struct early_pass *pass, const struct scan_dir *dir)
{
	const struct activity *below = &pass_dir(pass, dir)->below;
	const int64_t age_ns = pass->begun_ns - MAX(dir->attr.atime_ns, dir_moved_ns(&dir->attr));
	const bool is_young = age_ns < pass->patience_ns;
	const struct early_entry *entry;

	if (!dir->parent || dir->is_top)
		return false;
	if (pass_dir(pass, dir->parent)->is_filling)
		return true;
	if (is_young && (below->first_open_ns != INT64_MAX || below->latest_ns > pass->begun_ns - DIR_QUIET_NS))
		return true;
	entry = ledger_find(&pass->ledger, dir->path[TARGET]);
	if (!(dir->attr.marks & MARK_MADE) || (entry && entry->record.flags & EARLY_NAMED) ||
	    age_ns / LONG_PATIENCE >= pass->patience_ns)
		return false;
	return has_slow_writer(pass, dir) || awaits_more_files(pass, dir, is_young);
}

void find_filling_dirs(struct early_pass *pass)
{
	sum_up(pass);
	compare_siblings(pass);
	for (size_t i = 0; i < pass->scan.nr_dirs; i++)
		pass->dirs[i].is_filling = is_filling(pass, pass->scan.dirs[i]);
}
