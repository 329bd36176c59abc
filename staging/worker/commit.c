/* Giving finished files their names outside the mount. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "staging/worker/worker.h"

static bool same_file(int dir_fd, const char *name, const struct stat *other)
{
	struct stat st;

	return !fstatat(dir_fd, name, &st, AT_SYMLINK_NOFOLLOW) && st.st_dev == other->st_dev &&
	       st.st_ino == other->st_ino;
}

static int link_from(struct task *task, struct item *item, int dir_fd, const char *name)
{
	const struct name temp = temp_name(task->request->temp_tag, item->name[TARGET]);
	struct stat first;
	int err;

	if (fstatat(dir_fd, name, &first, AT_SYMLINK_NOFOLLOW) || (uint64_t)first.st_size != item->stamp[SOURCE].size)
		return -E_CHANGED;
	if (same_file(task->dir_fd, item->name[TARGET], &first)) {
		item->stamp[TARGET] = stamp_of(&first);
		return 0;
	}
	unlinkat(task->dir_fd, temp.text, 0);
	err = create_hard_link((struct named){ task->dir_fd, temp.text }, (struct named){ dir_fd, name });
	if (!err)
		item->flags |= ITEM_TEMP;
	return err;
}

int name_link(struct task *task, struct item *item)
{
	const char *path = task->buffer + item->data_at;
	char *parent;
	int dir_fd, err;

	if (!item->data_len || path[item->data_len - 1] || !path_valid(path))
		return -EPROTO;
	parent = path_parent(path);
	dir_fd = dir_open(parent, 0);
	free(parent);
	if (dir_fd < 0)
		return -E_CHANGED;
	err = link_from(task, item, dir_fd, path_name(path));
	close(dir_fd);
	return err;
}

static uint32_t replace_flags(const struct item *item)
{
	return (item->flags & ITEM_CONFLICT ? REPLACE_FOREIGN : 0) | (item->flags & ITEM_TORN ? REPLACE_TORN : 0) |
	       (item->flags & ITEM_BACKUP ? REPLACE_BACKUP : 0) |
	       (item->flags & ITEM_DROP_PREV ? REPLACE_DROP_PREV : 0) |
	       (item->flags & ITEM_SHIFT_PREV ? REPLACE_SHIFT_PREV : 0) |
	       (item->flags & ITEM_OVERWRITE ? REPLACE_OVERWRITE : 0);
}

/* Another of its names may have been replaced meanwhile, which moves its change time. */
static int spare_written(const struct replacement *how, struct named name, const struct stamp *found)
{
	const struct stamp *old = &how->expected;

	(void)name;
	return old->mode && old->size == found->size && old->mtime_ns == found->mtime_ns ? 0 : -E_NEWER;
}

int names_clear_link(struct task *task, struct item *item)
{
	struct replacement how = { .expected = item->stamp[TARGET],
				   .flags = replace_flags(item),
				   .mark = task->request->conflict_mark };
	const int left = replace_make_way((struct named){ task->dir_fd, item->name[TARGET] }, &how);

	item->kept = how.kept;
	item->kept_mark = how.mark;
	return left > 0 ? or_errno(unlinkat(task->dir_fd, item->name[TARGET], 0)) : left;
}

struct name name_aside(const struct task *task, const struct item *item, bool is_foreign)
{
	return aside_name(job_tag(task->request->job_id), item->name[TARGET], is_foreign);
}

static int commit(struct task *task, struct item *item)
{
	const struct name temp = request_name(task->request, item);
	const struct name aside = name_aside(task, item, item->flags & ITEM_CONFLICT);
	const struct stamp *source = &item->stamp[SOURCE];
	struct replacement how = { .expected = item->old,
				   .aside = item->flags & ITEM_SET_ASIDE ? aside.text : NULL,
				   .flags = replace_flags(item),
				   .mark = task->request->conflict_mark,
				   .permit = task->request->flags & WITH_SPARING ? spare_written : NULL };
	struct stamp before, *after = &item->stamp[TARGET];
	int err = stamp_now(task->dir_fd, temp.text, &before);

	if (!err && S_ISREG(source->mode) && (!S_ISREG(before.mode) || before.size != source->size))
		err = -E_TAMPERED;
	if (!err)
		err = replace((struct named){ task->dir_fd, temp.text },
			      (struct named){ task->dir_fd, item->name[TARGET] }, &how);
	item->kept = how.kept;
	item->kept_mark = how.mark;
	if (err)
		return err;
	item->flags &= ~ITEM_TEMP;
	err = file_stat(task, item);
	if (!err && S_ISREG(source->mode) && after->size != source->size)
		err = -E_MISMATCH;
	/* A write just after the rename must not pass for part of the copy. */
	if (!err && after->mtime_ns != before.mtime_ns)
		*after = before;
	return err;
}

int names_commit(struct task *task)
{
	const bool later = flush_later(task);
	bool halted = false;

	batch_for_each(item, task->batch) {
		if (!item->err && (item->flags & ITEM_TEMP))
			item->err = halted ? -EAGAIN : commit(task, item);
		halted |= item->err && task->request->flags & WITH_ORDER;
	}
	return later ? 0 : dir_flush(task->dir_fd);
}

/* A later job tells a backup by the time at which its successor arrived. */
static int arrive_again(struct task *task, struct item *item)
{
	struct stamp *copy = &item->stamp[TARGET], now;
	const struct timespec times[] = { { .tv_nsec = UTIME_OMIT }, ns_to_timespec(copy->mtime_ns) };

	if (stamp_now(task->dir_fd, item->name[TARGET], &now) || !stamp_unchanged(copy, &now) ||
	    utimensat(task->dir_fd, item->name[TARGET], times, AT_SYMLINK_NOFOLLOW))
		return 0;
	return stamp_now(task->dir_fd, item->name[TARGET], copy);
}

static int settle_aside(struct task *task, struct item *item, bool is_foreign)
{
	struct replacement how = { .expected = item->old,
				   .flags = replace_flags(item),
				   .mark = task->request->conflict_mark };
	const int err = replace_settle((struct named){ task->dir_fd, item->name[TARGET] },
				       name_aside(task, item, is_foreign).text, &how);

	if (err || !how.kept)
		return err;
	item->kept = how.kept;
	item->kept_mark = how.mark;
	return how.kept == KEPT_PREV ? arrive_again(task, item) : 0;
}

int names_settle_aside(struct task *task)
{
	batch_for_each(item, task->batch)
		for (int is_foreign = 0; is_foreign < 2 && !item->err; is_foreign++)
			item->err = settle_aside(task, item, is_foreign);
	return dir_flush(task->dir_fd);
}

int name_discard(struct task *task, struct item *item)
{
	const struct name name = request_name(task->request, item);
	uint64_t hash;
	uint32_t tag;

	if (!temp_name_parse(name.text, &tag, &hash))
		return -EPROTO;
	return unlinkat(task->dir_fd, name.text, 0) && errno != ENOENT ? -errno : 0;
}
