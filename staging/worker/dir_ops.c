/* Directories outside the mount: listing them, and making them. */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/node/store.h"
#include "staging/common/view.h"
#include "staging/worker/worker.h"

#define LIST_MOST_ENTRIES 32768

/* A store grows as it is copied into its own job; and what is copied into one goes with it at `down`. */
static bool is_own_store(const struct task *task, const char *path)
{
	struct superblock superblock;
	struct reason why;
	bool in_use;

	return !store_identify(path, &superblock, &in_use, &why) &&
	       !memcmp(superblock.job_id, task->request->job_id, JOB_ID_BYTES);
}

static int list_entries(struct task *task, DIR *dir)
{
	struct request *request = task->request;

	request->next = request->offset;
	for (size_t seen = 0; seen < LIST_MOST_ENTRIES; seen++) {
		const struct dirent *entry;

		errno = 0;
		entry = readdir(dir);
		if (!entry) {
			request->next = 0;
			return -errno;
		}
		if (request->end == SOURCE && !strcmp(entry->d_name, "meta.db") &&
		    is_own_store(task, task->batch->dir[SOURCE].path))
			return -E_OURS;
		if (strlen(entry->d_name) > NAME_BYTES)
			return -ENAMETOOLONG;
		if ((!(request->flags & WITH_DIRS_ONLY) || entry->d_type == DT_DIR ||
		     name_is_leftover(entry->d_name)) &&
		    !listed_put(request, task->buffer, entry->d_ino, entry->d_name))
			break;
		request->next = entry->d_off;
	}
	/* Without a place to go on from, the rest would be left out in silence. */
	return request->next && request->next != request->offset ? 0 : -EOVERFLOW;
}

int dir_list(struct task *task)
{
	int fd = openat(task->dir_fd, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	DIR *dir = NULL;
	int err;

	if (fd < 0)
		return -errno;
	if (!task->request->offset || lseek(fd, (off_t)task->request->offset, SEEK_SET) != -1)
		dir = fdopendir(fd);
	if (!dir) {
		err = -errno;
		close(fd);
		return err;
	}
	err = list_entries(task, dir);
	closedir(dir);
	return err;
}

static int open_or_make(int at, const char *name, struct creation how)
{
	int fd = dir_open_below(at, name), err;

	if (fd != -ENOENT)
		return fd;
	err = create_dir((struct named){ at, name }, how);
	if (!err || err == -EEXIST)
		err = dir_flush(at);
	return err ? err : dir_open_below(at, name);
}

/* Nobody knows whom a lost directory let in. lost+found stands for such ones, and so may a new directory around it. */
static struct creation parent_creation(const struct task *task, const char *rest)
{
	const struct batch *batch = task->batch;
	const char *top_end = batch->dir[TARGET].path + batch->top_len;

	if (batch->flags & BATCH_SALVAGED && rest <= top_end &&
	    (rest == top_end || strchrnul(rest + 1, '/') == top_end))
		return PRIVATE_DIR;
	return (struct creation){ ACCESSPERMS, task->request->umask };
}

int dir_make_parents(struct task *task)
{
	const char *whole = task->batch->dir[TARGET].path, *path = whole;
	char name[NAME_BYTES + 1];
	int fd = dir_open("/", 0);

	while (fd >= 0 && path_step(&path, name)) {
		int next = open_or_make(fd, name, parent_creation(task, path));

		if (next >= 0 && !faccessat(next, "meta.db", F_OK, 0)) {
			char *so_far = xasprintf("%.*s", (int)(path - whole), whole);

			if (is_own_store(task, so_far)) {
				close(next);
				next = -E_OURS;
			}
			free(so_far);
		}
		close(fd);
		fd = next;
	}
	return fd < 0 ? fd : or_errno(close(fd));
}

static int make_new(struct task *task, struct item *item)
{
	const struct named name = { task->dir_fd, item->name[TARGET] };
	const int err = attrs_make_dir(name, &item->stamp[SOURCE], task->request->umask, &task->request->lost);

	if (err)
		return err == -EEXIST ? 0 : err;
	item->flags |= ITEM_CREATED;
	/* With a journal, whatever is flushed inside the directory takes the directory along. */
	return fs_traits(task->dir_fd) & FS_SYNCS_WHOLE ? 0 : dir_flush(task->dir_fd);
}

static bool holds_own_store(const struct task *task, int dir_fd, const char *dir, const char *name)
{
	char *path = path_join(dir, name), *database = xasprintf("%s/meta.db", name);
	const bool holds = !faccessat(dir_fd, database, F_OK, 0) && is_own_store(task, path);

	free(database);
	free(path);
	return holds;
}

bool dir_is_stagefs_mount(int parent_fd, const struct stamp *stamp)
{
	struct stat above;

	return !fstat(parent_fd, &above) && above.st_dev != stamp->dev && mount_is_stagefs(stamp->dev);
}

bool dir_is_ours(const struct task *task, int dir_fd, const char *dir, const char *name, const struct stamp *stamp)
{
	return dir_is_stagefs_mount(dir_fd, stamp) || holds_own_store(task, dir_fd, dir, name);
}

int dir_make(struct task *task, struct item *item)
{
	const char *name = item->name[TARGET];
	const struct stamp *found = &item->stamp[TARGET];
	int err = file_stat(task, item);

	if (!err && S_ISLNK(found->mode))
		err = names_clear_link(task, item);
	if (!err && (!found->mode || S_ISLNK(found->mode))) {
		err = make_new(task, item);
		if (!err)
			err = file_stat(task, item);
	}
	if (err)
		return err;
	if (!S_ISDIR(found->mode))
		return -ENOTDIR;
	if (!(item->flags & ITEM_CREATED) && holds_own_store(task, task->dir_fd, task->batch->dir[TARGET].path, name))
		return -E_OURS;
	if ((found->mode & S_IRWXU) == S_IRWXU ||
	    !chmod_no_link(task->dir_fd, name, (found->mode & ALLPERMS) | S_IRWXU))
		return 0;
	/* It may be someone else's, with a mode that lets us in all the same. */
	return errno == EIO ? -EIO : 0;
}

/* Cuts the batch's path down to its nearest directory, and stamps that. The version tells hosts' own disks apart. */
int dir_probe(struct task *task)
{
	char *path = task->batch->dir[task->request->end].path;
	struct stamp *stamp = &task->batch->items[0].stamp[task->request->end];
	int fd, err;

	while ((fd = dir_open(path, 0)) < 0 && path[1]) {
		char *slash = strrchr(path, '/');

		slash[slash == path] = '\0';
	}
	if (fd < 0)
		return fd;
	err = stamp_opened(fd, stamp);
	stamp->version = fs_traits(fd) & FS_LOCAL ? view_of_host() : 0;
	close(fd);
	return err;
}

int link_check(const char *path)
{
	char *followed = NULL;
	const int err = path_follow(path, NULL, &followed);

	free(followed);
	return err == -EPERM ? -E_PLANTED : 0;
}

int dir_resolve(struct task *task)
{
	char resolved[PATH_MAX];

	task->buffer[BLOCK_BYTES - 1] = '\0';
	if (link_check(task->buffer))
		return -E_PLANTED;
	if (!realpath(task->buffer, resolved))
		return -errno;
	task->request->data_out = strlen(resolved) + 1;
	memcpy(task->buffer, resolved, task->request->data_out);
	return 0;
}
