/*
 * Whether a directory is still being filled, so that none of its files may leave.
 *
 * Any directory is while it is young and busy. One that the job has made, and that no pass has brought to the target,
 * is also for as long as it looks like a checkpoint that is slow, or that pauses. A directory of results with a log in
 * it may look like that too, so this has its limit.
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

/* `series` is in the order of by_series(). */
static void compare_series(struct early_pass *pass, const struct sibling *series, size_t count)
{
	int64_t first_done_ns = INT64_MAX;

	if (count > 1 && series[1].nr_files > series[0].nr_files)
		pass_dir(pass, series[0].dir)->fuller = series[1].dir;
	for (size_t i = 0; i < count; i++)
		first_done_ns = MIN(first_done_ns, pass_dir(pass, series[i].dir)->below.latest_ns);
	for (size_t i = 0; count > 1 && i < count; i++) {
		struct early_dir *state = pass_dir(pass, series[i].dir);

		state->looks_whole = !state->fuller && first_done_ns < born_ns(&series[i].dir->attr);
	}
}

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
	for (size_t first = 0, end = 0; first < count; first = end) {
		while (end < count && all[end].series == all[first].series)
			end++;
		compare_series(pass, all + first, end - first);
	}
	free(all);
}

static bool has_number(const struct scan_dir *dir)
{
	return strpbrk(path_name(dir->path[SOURCE]), "0123456789");
}

static bool has_arrived(const struct early_pass *pass, const struct scan_dir *dir)
{
	const struct early_entry *entry = ledger_find(&pass->ledger, dir->path[TARGET]);

	return !(dir->attr.marks & MARK_MADE) || (entry && entry->record.flags & EARLY_NAMED);
}

/*
 * Nothing tells a pause from the end but what follows: a marker, a newer checkpoint or the removal of an older one.
 * Failing that, it must have as many files as an earlier one, or be a part of one that has.
 */
static bool awaits_more_files(const struct early_pass *pass, const struct scan_dir *dir, bool is_young)
{
	const struct early_dir *state = pass_dir(pass, dir);

	if (state->looks_whole || pass->begun_ns - state->below.latest_ns >= pass->patience_ns)
		return false;
	for (const struct scan_dir *above = dir->parent; above->parent; above = above->parent) {
		if (above->attr.mtime_ns > state->below.latest_ns)
			return false;
		if (has_arrived(pass, above))
			break;
		if (pass_dir(pass, above)->looks_whole)
			return false;
	}
	return is_young || (state->fuller ? state->fuller->attr.marks & MARK_MADE : has_number(dir));
}

/* A file that stays open while others come long after it is a log. */
static bool has_slow_writer(const struct early_pass *pass, const struct scan_dir *dir)
{
	const struct activity *below = &pass_dir(pass, dir)->below;

	return below->first_open_ns != INT64_MAX && below->last_born_ns - below->first_open_ns < pass->patience_ns &&
	       (below->has_large_open || has_number(dir));
}

static bool is_filling(const struct early_pass *pass, const struct scan_dir *dir)
{
	const struct activity *below = &pass_dir(pass, dir)->below;
	const int64_t age_ns = pass->begun_ns - MAX(dir->attr.atime_ns, dir_moved_ns(&dir->attr));
	const bool is_young = age_ns < pass->patience_ns;

	if (!dir->parent || dir->is_top)
		return false;
	if (pass_dir(pass, dir->parent)->is_filling)
		return true;
	if (is_young && (below->first_open_ns != INT64_MAX || below->latest_ns > pass->begun_ns - DIR_QUIET_NS))
		return true;
	if (has_arrived(pass, dir) || age_ns / LONG_PATIENCE >= pass->patience_ns)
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
