/* Finds the files that would be lost with the stores, by a walk of the whole mount. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/client/vfs.h"
#include "fs/db/db.h"
#include "fs/meta/inode.h"
#include "staging/transfer/staging.h"
#include "staging/transfer/transfer.h"

#define LIST_STEP 256
#define DIRS_AT_ONCE 32
#define MOST_NAMED 10

struct unsaved_search {
	const struct filter *scratch;
	bool marks;
	struct failed_outs_set failed;
	struct table rules;
	struct list todo;
	uint64_t count, nr_unreadable;
	json_t *names;
};

struct searched_dir {
	struct list link;
	struct unsaved_search *search;
	struct searched_dir *parent;
	char *path;
	struct attr attr;
	int64_t moved_ns;  /* when it, or one above it, was last renamed */
	size_t unfinished; /* itself, and the directories in it */
	bool holds_unsaved;
};

static void mark(const struct attr *attr, bool saved)
{
	const struct attr_change change = { .what = SET_SAVED, .saved_version = saved ? attr->version : 0 };

	if (saved != attr_is_saved(attr))
		vfs_setattr(FROM_DAEMON, attr->ino, &change, NULL);
}

void unsaved_pass_links(const json_t *paths)
{
	for (size_t i = 0; i < json_array_size(paths); i++) {
		char *path = json_bytes_dup(json_array_get(paths, i));
		struct found found;

		if (path && path_valid(path) && !vfs_resolve(path, &found) && S_ISLNK(found.attr.mode))
			mark(&found.attr, true);
		free(path);
	}
}

/* One stage-out may leave a file to another, so its patterns do not count for what a failed one was to save. */
static bool is_left_out(struct unsaved_search *search, const char *path, int64_t changed_ns)
{
	char *top = xstrdup(path);
	bool left_out = false, failed = false;

	for (bool more = true; more && !failed; more = path_go_up(top)) {
		failed = failed_outs_set_has(&search->failed, top);
		left_out = left_out || left_out_of(&search->rules, top, path, changed_ns);
	}
	free(top);
	return left_out && !failed;
}

static bool is_scratch(const struct unsaved_search *search, const char *path, bool is_dir)
{
	uint64_t hash;
	uint32_t tag;

	return !filter_admits(search->scratch, path + 1, is_dir) ||
	       (!is_dir && temp_name_parse(path_name(path), &tag, &hash));
}

bool dir_is_unvisited(uint64_t dir)
{
	struct db_bytes value;
	struct inode inode;
	uint64_t cookie;

	return job.backing_path && !inode_get(dir, &inode) && inode.flags & INODE_UNLISTED &&
	       db_seek_within(DB_ENTRIES, dir, 1, &cookie, &value) == -ENOENT;
}

static void count(struct searched_dir *dir, const char *path)
{
	struct unsaved_search *search = dir->search;

	dir->holds_unsaved = true;
	if (search->count++ < MOST_NAMED)
		json_array_append_new(search->names, json_bytes(path));
}

static void count_unreadable(struct searched_dir *dir, const char *path)
{
	dir->search->nr_unreadable++;
	count(dir, path);
}

static void judge_file(struct searched_dir *dir, const char *path, struct found *found)
{
	struct unsaved_search *search = dir->search;
	const struct attr *attr = &found->attr;
	struct found settled;

	if (attr->writers && !vfs_getattr_settled(attr->ino, &settled))
		*found = settled;
	/* A file that a stage-out has failed for counts even with an earlier copy, as it does in that one's report. */
	if (attr_is_saved(attr) && !attr->writers && (search->marks || !failed_outs_set_has(&search->failed, path)))
		return;
	if (!is_scratch(search, path, false) && !is_left_out(search, path, MAX(attr->ctime_ns, dir->moved_ns)))
		count(dir, path);
	else if (search->marks && attr->nlink == 1)
		mark(attr, true);
}

static void add_dir(struct unsaved_search *search, struct searched_dir *parent, const char *path,
		    const struct attr *attr)
{
	struct searched_dir *dir = xmalloc(sizeof(*dir));

	*dir = (struct searched_dir){
		.search = search, .parent = parent, .path = xstrdup(path), .attr = *attr, .unfinished = 1
	};
	dir->moved_ns = parent ? MAX(parent->moved_ns, dir_moved_ns(attr)) : 0;
	if (parent)
		parent->unfinished++;
	/* In front, so that memory depends on the tree's depth and not on its size. */
	list_append(list_empty(&search->todo) ? &search->todo : search->todo.next, &dir->link);
}

static void judge(struct searched_dir *dir, const struct dir_entry *entry, struct found *found)
{
	struct unsaved_search *search = dir->search;
	char *path = path_join(dir->path, entry->name);
	const bool is_dir = S_ISDIR(entry->type);
	const int err = found->attr.ino ? 0 : vfs_getattr(entry->ino, found);

	if (err) {
		if (err != -ESTALE && !is_scratch(search, path, is_dir))
			count_unreadable(dir, path);
	} else if (is_dir && !is_scratch(search, path, true) && !dir_is_unvisited(entry->ino)) {
		add_dir(search, dir, path, &found->attr);
	} else if (S_ISREG(entry->type) || S_ISLNK(entry->type)) {
		judge_file(dir, path, found);
	} else if (search->marks) {
		mark(&found->attr, true);
	}
	free(path);
}

static void finish(struct searched_dir *dir)
{
	while (dir && !--dir->unfinished) {
		struct searched_dir *parent = dir->parent;

		if (parent)
			parent->holds_unsaved |= dir->holds_unsaved;
		if (dir->search->marks)
			mark(&dir->attr, !dir->holds_unsaved);
		free(dir->path);
		free(dir);
		dir = parent;
	}
}

static int search_dir(void *dirs, size_t index)
{
	struct searched_dir *dir = ((struct searched_dir **)dirs)[index];
	struct dir_entry *entries = xmalloc(LIST_STEP * sizeof(*entries));
	struct found *found = xmalloc(LIST_STEP * sizeof(*found));
	uint64_t inos[LIST_STEP], cookie = 0;
	bool has_gaps = false;
	int got;

	while ((got = vfs_list_readable(dir->attr.ino, cookie, entries, LIST_STEP, &has_gaps)) > 0) {
		for (int i = 0; i < got; i++)
			inos[i] = entries[i].ino;
		vfs_getattr_many(inos, (size_t)got, found);
		for (int i = 0; i < got; i++)
			judge(dir, &entries[i], &found[i]);
		cookie = entries[got - 1].cookie;
		fiber_yield();
	}
	if (has_gaps || (got < 0 && got != -ESTALE && got != -ENOENT))
		count_unreadable(dir, dir->path);
	free(found);
	free(entries);
	finish(dir);
	return 0;
}

json_t *staging_unsaved(const struct filter *scratch, bool marks)
{
	struct unsaved_search search = {
		.scratch = scratch, .marks = marks, .failed = failed_outs_set(), .names = json_array()
	};
	struct found root = { 0 };

	vfs_getattr(ROOT_INO, &root);
	root.attr.ino = ROOT_INO;
	add_dir(&search, NULL, "/", &root.attr);
	while (!list_empty(&search.todo)) {
		struct searched_dir *dirs[DIRS_AT_ONCE];
		size_t nr_dirs = 0;

		for (; nr_dirs < DIRS_AT_ONCE && !list_empty(&search.todo); list_remove_first(&search.todo))
			dirs[nr_dirs++] = list_first(&search.todo, struct searched_dir, link);
		fiber_each(nr_dirs, nr_dirs, search_dir, dirs);
	}
	left_out_clear(&search.rules);
	free(search.failed.paths);
	return json_pack("{s:I, s:I, s:o}", "count", (json_int_t)search.count, "unreadable",
			 (json_int_t)search.nr_unreadable, "names", search.names);
}
