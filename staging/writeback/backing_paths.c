/* Paths in the backing index. Those of directories are cached, or each step in a deep tree would climb to its root. */
#include <stdlib.h>
#include <string.h>

#include "fs/base/list.h"
#include "fs/base/table.h"
#include "staging/writeback/backing_index.h"

#define CACHE_MOST_BYTES (16 * MIB)

/* A directory is cached only if its parent is. Its path is the first `len` bytes of `path`. */
struct cached {
	struct table_link by_ino;
	struct list link;
	struct cached *parent;
	size_t nr_children, len;
	const char *path;
	char *own_path; /* which directories above may share */
	char name[];
};

static struct {
	struct table by_ino;
	struct list all; /* with those that have left the table */
	size_t bytes;
} cache;

void index_forget_paths(void)
{
	list_for_each(dir, &cache.all, struct cached, link) {
		free(dir->own_path);
		free(dir);
	}
	free(cache.by_ino.buckets);
	memset(&cache, 0, sizeof(cache));
}

static struct cached *find(uint64_t dir)
{
	return table_find(&cache.by_ino, dir, 0, struct cached, by_ino);
}

void index_forget_path(uint64_t ino)
{
	struct cached *dir = find(ino);

	if (dir && (dir->nr_children || !dir->parent)) {
		index_forget_paths();
	} else if (dir) {
		dir->parent->nr_children--;
		table_remove(&cache.by_ino, &dir->by_ino);
	}
}

static struct cached *add(uint64_t ino, const char *name)
{
	const size_t size = sizeof(struct cached) + strlen(name) + 1;
	struct cached *dir = xcalloc(1, size);

	memcpy(dir->name, name, strlen(name) + 1);
	table_insert(&cache.by_ino, &dir->by_ino, ino, 0);
	list_append(&cache.all, &dir->link);
	cache.bytes += size;
	return dir;
}

/* Gives a path to the new directories from `dir` up to `known`, whose names take `len` bytes with their slashes. */
static void spell(struct cached *dir, const struct cached *known, size_t len)
{
	char *path = dir->own_path = xmalloc(known->len + len);

	len += known->len;
	cache.bytes += len;
	memcpy(path, known->path, known->len);
	for (; dir != known; dir = dir->parent) {
		const size_t name_len = strlen(dir->name);

		dir->parent->nr_children++;
		dir->path = path;
		dir->len = len;
		len -= name_len + 1;
		path[len] = '/';
		memcpy(path + len + 1, dir->name, name_len);
	}
}

static struct cached *look_up(uint64_t ino)
{
	struct cached *dir = NULL, **link = &dir, *known;
	struct backing_dentry name;
	size_t len = 0;

	if (!cache.by_ino.count) {
		known = add(ROOT_INO, "");
		known->path = job.backing_path;
		known->len = strcmp(job.backing_path, "/") ? strlen(job.backing_path) : 0;
	}
	for (; !(known = find(ino)) && index_dir_name(ino, &name); ino = name.dir) {
		*link = add(ino, name.name.text);
		link = &(*link)->parent;
		len += 1 + strlen(name.name.text);
	}
	*link = known;
	if (len && known && known->path)
		spell(dir, known, len);
	else if (len)
		index_forget_paths();
	return cache.by_ino.count ? dir : NULL;
}

char *index_path(uint64_t dir, const char *name)
{
	const struct cached *known;
	char *path, *end;

	if (cache.bytes > CACHE_MOST_BYTES)
		index_forget_paths();
	known = look_up(dir);
	if (!known)
		return NULL;
	path = xcalloc(1, known->len + strlen(name) + 2);
	end = mempcpy(path, known->path, known->len);
	if (strcmp(name, ".") != 0)
		stpcpy(stpcpy(end, "/"), name);
	else if (!known->len)
		*path = '/';
	return path;
}
