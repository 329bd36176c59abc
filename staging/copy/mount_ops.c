/* Requests on the job's own file system: names and directories. Staging is a client like any other. */
#include "staging/copy/mount_ops.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/table.h"
#include "fs/client/lookup.h"
#include "fs/db/journal.h"
#include "fs/node/store.h"
#include "staging/copy/dispatch.h"

#define LIST_STEP 256
#define LIST_STEPS 16
#define REMOTE_WIDTH 16
#define ITEMS_PER_TURN 16

int mount_stamp(struct found *found, struct stamp *stamp)
{
	const struct attr *attr = &found->attr;
	struct found settled;
	int err = attr->writers ? vfs_getattr_settled(attr->ino, &settled) : 0;

	/* A writer that is lost cannot say whether it had closed the file, which then counts as open. */
	if (err && err != -EIO)
		return err;
	if (!err && attr->writers)
		*found = settled;
	*stamp = (struct stamp){
		.ino = attr->ino,
		.size = attr->size,
		.used_bytes = attr->used_bytes,
		.version = attr->version,
		.atime_ns = attr->atime_ns,
		.mtime_ns = attr->mtime_ns,
		.ctime_ns = attr->ctime_ns,
		.mode = attr->mode,
		.nlink = attr->nlink,
		.uid = attr->uid,
		.gid = attr->gid,
		.writers = attr->writers,
		.unsaved = !attr_is_saved(attr),
		.torn = attr->torn,
		.marks = attr->marks,
	};
	return 0;
}

int mount_restamp(uint64_t ino, struct stamp *stamp)
{
	struct found found;
	int err = vfs_getattr(ino, &found);

	return err ? err : mount_stamp(&found, stamp);
}

int mount_look_up(uint64_t dir, const char *name, struct found *found)
{
	return strcmp(name, ".") ? vfs_lookup(dir, name, found) : vfs_getattr(dir, found);
}

/* With `what`, makes those that are missing. */
static int find_dir(struct folder *dir, const struct new_inode *what)
{
	const char *path = dir->path;
	char name[NAME_BYTES + 1];
	uint64_t ino = ROOT_INO;

	if (dir->ino)
		return 0;
	while (path_step(&path, name)) {
		struct found found;
		int err = vfs_lookup(ino, name, &found);

		if (err == -ENOENT && what)
			err = vfs_make(FROM_DAEMON, ino, name, what, &found);
		if (err == -EEXIST)
			err = vfs_lookup(ino, name, &found);
		if (err || !S_ISDIR(found.attr.mode))
			return err ? err : -ENOTDIR;
		ino = found.attr.ino;
	}
	dir->ino = ino;
	return 0;
}

int mount_find_dir(struct folder *dir)
{
	return find_dir(dir, NULL);
}

static int make_parents(struct folder *dir, uint32_t umask)
{
	return find_dir(dir, &(struct new_inode){ S_IFDIR | ACCESSPERMS, geteuid(), getegid(), .umask = umask });
}

static int list(struct mount_task *task)
{
	struct dir_entry *entries = xmalloc(LIST_STEP * sizeof(*entries));
	struct request *request = task->request;
	bool has_gaps = false;
	int count = 1;

	request->next = request->offset;
	for (int step = 0; step < LIST_STEPS && count > 0; step++) {
		count = vfs_list_readable(task->dir, request->next, entries, LIST_STEP, &has_gaps);
		for (int i = 0; i < count; i++)
			listed_put(request, task->buffer, entries[i].ino, entries[i].name);
		request->next = count > 0 ? entries[count - 1].cookie : 0;
	}
	request->has_gaps = has_gaps;
	free(entries);
	return MIN(count, 0);
}

_Static_assert((size_t)LIST_STEP *LIST_STEPS * sizeof(struct dir_entry) <= BLOCK_BYTES, "a listing fits the buffer");

static int stat_item(struct mount_task *task, struct item *item)
{
	struct stamp *stamp = &item->stamp[task->request->end];
	const bool by_number = task->request->end == SOURCE && (item->flags & ITEM_BY_NUMBER);
	const struct name name = request_name(task->request, item);
	struct lookup_rep entry;
	struct found found;
	int err = by_number ? vfs_getattr(stamp->ino, &found) : mount_look_up(task->dir, name.text, &found);

	*stamp = (struct stamp){ .ino = by_number ? stamp->ino : 0 };
	if (!err)
		err = mount_stamp(&found, stamp);
	if (!err && task->request->end == SOURCE && item->flags & ITEM_REMAINS)
		err = mount_measure_remains(stamp);
	/* Of a file whose home is lost, its entry still tells the type. */
	if (err == -EIO && !by_number && strcmp(name.text, ".") != 0 && !find_entry(task->dir, name.text, &entry))
		stamp->mode = entry.type;
	return (err == -ENOENT || err == -ESTALE) && task->request->end == TARGET ? 0 : err;
}

static int replace_link(struct mount_task *task, struct item *item)
{
	int err;

	item->old = item->stamp[TARGET];
	err = mount_keep(task, item, &item->old);
	return err ? err : vfs_unlink(FROM_DAEMON, task->dir, item->name[TARGET]);
}

static int make_dir(struct mount_task *task, struct item *item)
{
	const struct stamp *source = &item->stamp[SOURCE], *target = &item->stamp[TARGET];
	const struct new_inode what = mount_new_inode(source, S_IFDIR | (source->mode & ACCESSPERMS) | S_IRWXU);
	struct found found;
	int err = stat_item(task, item);

	if (!err && S_ISLNK(target->mode))
		err = replace_link(task, item);
	if (!err && (!target->mode || S_ISLNK(target->mode))) {
		err = vfs_make(FROM_DAEMON, task->dir, item->name[TARGET], &what, &found);
		item->flags |= err ? 0 : ITEM_CREATED;
		if (!err || err == -EEXIST)
			err = err ? stat_item(task, item) : mount_stamp(&found, &item->stamp[TARGET]);
	}
	return err || S_ISDIR(target->mode) ? err : -ENOTDIR;
}

int mount_discard(struct mount_task *task, struct item *item)
{
	const struct name name = request_name(task->request, item);
	uint64_t hash;
	uint32_t tag;
	int err = temp_name_parse(name.text, &tag, &hash) ? vfs_unlink(FROM_DAEMON, task->dir, name.text) : -EPROTO;

	return err == -ENOENT ? 0 : err;
}

static int link_item(struct mount_task *task, struct item *item)
{
	const char *path = task->buffer + item->data_at;
	struct folder dir = { .path = path_parent(path) };
	struct found first;
	int err = mount_find_dir(&dir);

	free(dir.path);
	if (!err)
		err = vfs_lookup(dir.ino, path_name(path), &first);
	if (err || first.attr.size != item->stamp[SOURCE].size || first.attr.mtime_ns != item->stamp[SOURCE].mtime_ns)
		return -E_CHANGED;
	if (item->stamp[TARGET].ino != first.attr.ino) {
		item->flags |= ITEM_TEMP;
		err = mount_discard(task, item);
		if (!err)
			err = vfs_link(FROM_DAEMON, first.attr.ino, task->dir, request_name(task->request, item).text,
				       &(struct found){ 0 });
	}
	return err ? err : mount_stamp(&first, &item->stamp[TARGET]);
}

uint64_t mount_copy_mark_of(uint64_t dir_hash, uint64_t name_hash)
{
	return (table_hash(dir_hash, name_hash) & SAVED_COPY) | (SAVED_VERSION + 1);
}

uint64_t mount_copy_mark(const struct batch *batch, const struct item *item)
{
	const enum end external = batch_mount_end(batch) == SOURCE ? TARGET : SOURCE;

	return mount_copy_mark_of(path_hash(batch->dir[external].path), path_hash(item->name[external]));
}

static int mark_saved(struct mount_task *task, struct item *item)
{
	const struct stamp *source = &item->stamp[SOURCE];
	/* The latest copy is the one that counts. */
	const bool is_new_copy = !(item->flags & ITEM_CURRENT) && !job.backing_path;
	const uint64_t copy = mount_copy_mark(task->batch, item);
	const struct attr_change change = { .what = SET_SAVED, .saved_version = source->version | copy };

	/* After a failure it still counts as unsaved, which loses nothing. */
	if (!source->writers && (source->unsaved || is_new_copy) && !(item->flags & ITEM_OTHER_NAME))
		vfs_setattr(FROM_DAEMON, source->ino, &change, NULL);
	return 0;
}

static int remove_item(struct mount_task *task, struct item *item)
{
	return vfs_unlink_unchanged(task->dir, item->name[SOURCE], item->stamp[SOURCE].ino,
				    item->stamp[SOURCE].version);
}

static const struct {
	mount_item_fn *each;
	bool in_order; /* the items share the buffer */
} handlers[DO_OPEN] = {
	[DO_STAT] = { stat_item },	  [DO_READ] = { mount_read, true }, [DO_VERIFY] = { mount_verify, true },
	[DO_MAKE_DIR] = { make_dir },	  [DO_CREATE] = { mount_create },   [DO_SET_ATTRS] = { mount_set_attrs },
	[DO_LINK] = { link_item },	  [DO_COMMIT] = { mount_commit },   [DO_DISCARD] = { mount_discard },
	[DO_MARK_SAVED] = { mark_saved }, [DO_REMOVE] = { remove_item },
};

struct item_loop {
	struct mount_task *task;
	mount_item_fn *fn;
};

static int run_item(void *arg, size_t i)
{
	const struct item_loop *loop = arg;
	struct item *item = &loop->task->batch->items[i];

	if (!item->err)
		item->err = loop->fn(loop->task, item);
	return 0;
}

/* A new file's home is the node that makes it. */
static bool is_all_local(const struct mount_task *task)
{
	const enum request_op op = task->request->op;

	return job.nr_nodes == 1 ||
	       ((op == DO_WRITE || op == DO_COMMIT) && home_is_here(task->dir) && !dir_is_split(task->dir));
}

void mount_each(struct mount_task *task, mount_item_fn *fn, bool in_order)
{
	struct item_loop loop = { task, fn };

	/* Calls to other nodes are worth having in flight together. */
	if (!is_all_local(task) && task->batch->count > 1 && !in_order) {
		fiber_each(task->batch->count, REMOTE_WIDTH, run_item, &loop);
		return;
	}
	for (size_t i = 0; i < task->batch->count; i++) {
		run_item(&loop, i);
		/* Other nodes cannot begin their part until this one has answered them. */
		if (i % ITEMS_PER_TURN == ITEMS_PER_TURN - 1)
			fiber_yield();
	}
}

static int run_items(struct mount_task *task)
{
	const struct request *request = task->request;
	int err = 0;

	if (request->op == DO_WRITE)
		mount_write(task);
	else
		mount_each(task, handlers[request->op].each, handlers[request->op].in_order);
	if (request->flags & WITH_TICKET)
		task->batch->ticket = 1;
	else if (request->op == DO_COMMIT && !(err = vfs_fsync_dir(task->dir)) && !home_is_here(task->dir))
		err = journal_sync();
	/* Local calls never wait, and the application's requests must not queue behind a whole transfer. */
	fiber_yield();
	return err;
}

int mount_run(struct request *request, struct batch *batch, char *buffer)
{
	struct mount_task task = { .request = request, .batch = batch, .buffer = buffer };
	struct folder *dir = &batch->dir[request->end];
	int err;

	if (!request_has_batch(request))
		return mount_block_request(request, buffer);
	if (request->op == DO_FLUSH)
		return store_sync();
	err = request->op == DO_MAKE_PARENTS ? make_parents(dir, request->umask) : mount_find_dir(dir);
	task.dir = dir->ino;
	if (err || request->op == DO_MAKE_PARENTS)
		return err;
	if (request->op == DO_OPEN)
		return mount_open(&task);
	return request->op == DO_LIST ? list(&task) : run_items(&task);
}
