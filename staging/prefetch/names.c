/* Links in a path are followed, as the reader's open() would. Links below a directory are not. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "staging/prefetch/prefetch.h"

#define LOOKUP_WIDTH 32
#define LIST_BATCH 128
#define MOST_LINKS 40

struct lookup {
	char *path, *name;
	struct found found;
	int err;
};

/* A directory that is still to be listed. */
struct pending_dir {
	struct list link;
	uint64_t ino;
	char *name;
};

/* Replaces `*path` by the link's target and `rest`. Returns -EXDEV if that leaves the mount. */
static int follow(uint64_t link, uint64_t *dir, char **path, const char *rest)
{
	const size_t mount_len = strlen(job.mount_path);
	char target[PATH_MAX], *old = *path;
	const char *start = target;
	int len = vfs_readlink(link, target);

	if (len < 0)
		return len;
	if (*target == '/') {
		if (strncmp(target, job.mount_path, mount_len) != 0 || (target[mount_len] && target[mount_len] != '/'))
			return -EXDEV;
		start += mount_len;
		*dir = ROOT_INO;
	}
	*path = xasprintf("%s/%s", start, rest ? rest : "");
	free(old);
	return 0;
}

static int step(uint64_t dir, const char *name, struct found *found)
{
	int err;

	if (strcmp(name, "..") != 0)
		return vfs_lookup(dir, name, found);
	err = dir == ROOT_INO ? -EXDEV : vfs_getattr(dir, found);
	return err ? err : vfs_getattr(found->attr.parent, found);
}

static int resolve(char **path, struct found *found)
{
	uint64_t at = ROOT_INO;
	int nr_links = 0;

	for (char *rest = *path, *name; (name = strsep(&rest, "/"));) {
		int err;

		if (!*name || !strcmp(name, "."))
			continue;
		err = step(at, name, found);
		if (!err && S_ISLNK(found->attr.mode)) {
			err = ++nr_links > MOST_LINKS ? -ELOOP : follow(found->attr.ino, &at, path, rest);
			rest = *path;
		} else if (!err) {
			at = found->attr.ino;
		}
		if (err)
			return err;
	}
	return found->attr.ino == at ? 0 : vfs_getattr(at, found);
}

static int look_up(void *arg, size_t i)
{
	struct lookup *lookup = (struct lookup *)arg + i;
	size_t len = lookup->path ? strlen(lookup->path) : 0;
	char *trimmed;

	while (len && strchr(" \t", lookup->path[len - 1]))
		len--;
	trimmed = len && lookup->path[len] && lookup->path[len - 1] != '/' ? xasprintf("%.*s", (int)len, lookup->path)
									   : NULL;
	lookup->err = lookup->path ? resolve(&lookup->path, &lookup->found) : -EINVAL;
	/* Editors leave blanks at the ends of lines, but a name may end in one too. */
	if (lookup->err == -ENOENT && trimmed)
		lookup->err = resolve(&trimmed, &lookup->found);
	free(trimmed);
	return 0;
}

static void note_failure(struct prefetch *prefetch, const char *name, int err)
{
	prefetch_note(prefetch, "failure", name,
		      err == -EXDEV ? "a link leads out of the mount" : strerror(err == -ESTALE ? ENOENT : -err));
}

static int add_found(struct prefetch *prefetch, struct control_call *call, const struct attr *attr, const char *name,
		     struct list *dirs)
{
	int err = prefetch_await_place(prefetch, call);

	if (!err && S_ISDIR(attr->mode)) {
		struct pending_dir *dir = xmalloc(sizeof(*dir));

		*dir = (struct pending_dir){ .ino = attr->ino, .name = xstrdup(name) };
		list_append(dirs, &dir->link);
	} else if (!err && S_ISREG(attr->mode) && attr->size) {
		window_add(prefetch, attr, name);
		fetch_more(prefetch);
	}
	return err;
}

static int add_entries(struct prefetch *prefetch, struct control_call *call, const struct pending_dir *dir,
		       struct list *dirs)
{
	struct dir_entry *entries = xcalloc(LIST_BATCH, sizeof(*entries));
	struct found *found = xcalloc(LIST_BATCH, sizeof(*found));
	uint64_t cookie = 0;
	int count = 0, err = 0;

	while (!err && (count = vfs_list_with_attrs(dir->ino, cookie, entries, found, LIST_BATCH)) > 0) {
		for (int i = 0; i < count && !err; i++) {
			char *name = xasprintf("%s/%s", dir->name, entries[i].name);
			int missed = found[i].name_until_ns ? 0 : vfs_getattr(entries[i].ino, &found[i]);

			if (!missed)
				err = add_found(prefetch, call, &found[i].attr, name, dirs);
			else if (missed != -ESTALE)
				note_failure(prefetch, name, missed);
			free(name);
		}
		cookie = entries[count - 1].cookie;
		fiber_yield();
	}
	if (count < 0)
		note_failure(prefetch, dir->name, count);
	free(found);
	free(entries);
	return err;
}

static int add_tree(struct prefetch *prefetch, struct control_call *call, const struct lookup *top)
{
	struct list dirs = { 0 };
	int err = add_found(prefetch, call, &top->found.attr, top->name, &dirs);

	for (struct pending_dir *dir; (dir = list_first(&dirs, struct pending_dir, link));) {
		if (!err)
			err = add_entries(prefetch, call, dir, &dirs);
		list_remove(&dir->link);
		free(dir->name);
		free(dir);
	}
	return err;
}

int names_add(struct prefetch *prefetch, struct control_call *call, const json_t *paths)
{
	const size_t count = json_array_size(paths);
	struct lookup *lookups = xcalloc(count + 1, sizeof(*lookups));
	int err = 0;

	for (size_t i = 0; i < count; i++) {
		const json_t *path = json_array_get(paths, i);
		char *name = json_get_bytes(path, "name");

		lookups[i] = (struct lookup){ .path = json_get_bytes(path, "path"), .name = name ? name : xstrdup("") };
	}
	if (count)
		fiber_each(count, LOOKUP_WIDTH, look_up, lookups);
	for (size_t i = 0; i < count; i++) {
		if (!err && lookups[i].err)
			note_failure(prefetch, lookups[i].name, lookups[i].err);
		else if (!err)
			err = add_tree(prefetch, call, &lookups[i]);
		free(lookups[i].path);
		free(lookups[i].name);
	}
	free(lookups);
	return err;
}
