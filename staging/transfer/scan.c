#include "staging/transfer/scan.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/client/vfs.h"
#include "staging/copy/real_place.h"

#define LIST_STEP 256
/* Few, since the job's own requests come first. */
#define DIRS_AT_ONCE 8

static uint64_t add_shape(uint64_t shape, const char *name)
{
	for (; *name; name++)
		if (!isdigit((unsigned char)*name) || !isdigit((unsigned char)name[1]))
			shape = table_hash(shape, isdigit((unsigned char)*name) ? '0' : (unsigned char)*name);
	return shape;
}

uint64_t path_shape(const char *dir, const char *name)
{
	return add_shape(add_shape(add_shape(0, dir), "/"), name);
}

static bool overlap(const char *one, const char *other)
{
	return path_within(one, other) || path_within(other, one);
}

bool target_is_backed(const char *target)
{
	char *real_target, *real_backing;
	bool is;

	if (!job.backing_path || overlap(target, job.backing_path))
		return job.backing_path;
	real_target = real_place_of(target);
	real_backing = real_place_of(job.backing_path);
	is = overlap(real_target, real_backing);
	free(real_backing);
	free(real_target);
	return is;
}

/* Takes the paths over. */
static struct scan_dir *add_dir(struct scan *scan, struct scan_dir *parent, char *source, char *target)
{
	struct scan_dir *dir = xcalloc(1, sizeof(*dir));

	if (!(scan->nr_dirs & (scan->nr_dirs + 1)))
		scan->dirs = xrealloc(scan->dirs, 2 * (scan->nr_dirs + 1) * sizeof(struct scan_dir *));
	dir->parent = parent;
	dir->path[SOURCE] = source;
	dir->path[TARGET] = target;
	dir->index = scan->nr_dirs;
	scan->dirs[scan->nr_dirs++] = dir;
	return dir;
}

static void meet(struct scan *scan, struct scan_dir *dir, const char *const name[2], const struct attr *attr)
{
	const bool is_dir = S_ISDIR(attr->mode), is_top = is_dir && !dir->parent && dir->is_top;
	char *source = path_join(dir->path[SOURCE], name[SOURCE]), *target = path_join(dir->path[TARGET], name[TARGET]);
	const char *below = target + dir->top_len + (target[dir->top_len] == '/');
	const bool admitted = path_valid(source) && path_valid(target) &&
			      (is_top || filter_admits(&scan->transfer->options.filter, below, is_dir));

	if (admitted && is_dir) {
		struct scan_dir *found = add_dir(scan, dir, source, target);

		found->is_top = is_top;
		found->top_len = is_top ? strlen(target) : dir->top_len;
		found->attr = *attr;
		found->moved_ns = MAX(dir->moved_ns, dir_moved_ns(attr));
		return;
	}
	if (admitted && (S_ISREG(attr->mode) || S_ISLNK(attr->mode))) {
		dir->nr_files++;
		scan->visit(scan->arg, dir, name, attr);
	}
	free(source);
	free(target);
}

/* A pass that knows of lost nodes takes what is left. */
static int unless_lost(const struct scan *scan, int err)
{
	return err == -EIO && scan->transfer->options.early && scan->transfer->options.lost ? 0 : err;
}

static int meet_entry(struct scan *scan, struct scan_dir *dir, const struct dir_entry *entry, struct found *found)
{
	int err = found->attr.ino ? 0 : vfs_getattr(entry->ino, found);
	uint64_t hash;
	uint32_t tag;

	if (!err && !temp_name_parse(entry->name, &tag, &hash))
		meet(scan, dir, (const char *const[]){ entry->name, entry->name }, &found->attr);
	return err == -ESTALE ? 0 : unless_lost(scan, err);
}

struct listing {
	struct scan *scan;
	size_t first;
};

static int list_dir(void *arg, size_t index)
{
	const struct listing *listing = arg;
	struct scan *scan = listing->scan;
	struct scan_dir *dir = scan->dirs[listing->first + index];
	struct dir_entry *entries;
	struct found *found;
	uint64_t inos[LIST_STEP], cookie = 0;
	bool has_gaps = false;
	int got, err = 0;

	if (!dir->parent || dir_is_unvisited(dir->attr.ino))
		return 0;
	entries = xmalloc(LIST_STEP * sizeof(*entries));
	found = xmalloc(LIST_STEP * sizeof(*found));
	while (!err && (got = vfs_list_readable(dir->attr.ino, cookie, entries, LIST_STEP, &has_gaps)) > 0) {
		for (int i = 0; i < got; i++)
			inos[i] = entries[i].ino;
		vfs_getattr_many(inos, (size_t)got, found);
		for (int i = 0; i < got && !err; i++)
			err = meet_entry(scan, dir, &entries[i], &found[i]);
		cookie = entries[got - 1].cookie;
		fiber_yield();
		err = scan->transfer->stop ? -ECANCELED : err;
	}
	free(found);
	free(entries);
	return err || got == -ESTALE || got == -ENOENT ? err : unless_lost(scan, has_gaps ? -EIO : got);
}

/* Pairs come sorted, so those between the same two directories mostly share this. */
static struct scan_dir *holder_for(struct scan *scan, struct scan_dir *last, const struct pair *pair)
{
	char *source = path_parent(pair->path[SOURCE]), *target = path_parent(pair->path[TARGET]);
	const bool is_top = !(pair->flags & PAIR_INTO);

	if (last && last->is_top == is_top && !strcmp(last->path[SOURCE], source) &&
	    !strcmp(last->path[TARGET], target)) {
		free(source);
		free(target);
		return last;
	}
	last = add_dir(scan, NULL, source, target);
	last->is_top = is_top;
	last->top_len = strlen(target);
	return last;
}

static int meet_pair(struct scan *scan, struct scan_dir **holder, const struct pair *pair)
{
	const char *const name[] = { path_name(pair->path[SOURCE]), path_name(pair->path[TARGET]) };
	struct found found;
	int err;

	/* stagectl has not seen the source of a loose pair, so its target is not certain. */
	if (!(pair->flags & PAIR_OUT) ||
	    (scan->transfer->options.early && (pair->flags & PAIR_LOOSE || target_is_backed(pair->path[TARGET]))))
		return 0;
	err = vfs_resolve(pair->path[SOURCE], &found);
	if (err)
		return err == -ENOENT || err == -ESTALE || err == -ENOTDIR || err == -ELOOP ? 0
											    : unless_lost(scan, err);
	*holder = holder_for(scan, *holder, pair);
	meet(scan, *holder, name, &found.attr);
	return 0;
}

int scan_run(struct scan *scan)
{
	struct listing listing = { scan, 0 };
	struct scan_dir *holder = NULL;
	struct pair pair;
	int err = 0;

	for (uint64_t serial = 0; !err && serial < scan->transfer->nr_pairs; serial++) {
		err = history_next_pair(KEY_PAIR, scan->transfer->id, &serial, &pair);
		if (err)
			return err;
		err = meet_pair(scan, &holder, &pair);
		pair_clear(&pair);
		if (serial % LIST_STEP == LIST_STEP - 1)
			fiber_yield();
	}
	for (size_t count; !err && (count = scan->nr_dirs - listing.first); listing.first += count)
		err = fiber_each(count, DIRS_AT_ONCE, list_dir, &listing);
	return err;
}

void scan_clear(struct scan *scan)
{
	for (size_t i = 0; i < scan->nr_dirs; i++) {
		free(scan->dirs[i]->path[SOURCE]);
		free(scan->dirs[i]->path[TARGET]);
		free(scan->dirs[i]);
	}
	free(scan->dirs);
}
