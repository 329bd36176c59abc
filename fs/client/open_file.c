#include "fs/client/open_file.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/log.h"
#include "fs/proto/lockset.h"

const struct kernel_hooks *kernel_hooks;
void (*read_follower)(const struct handle *handle, uint64_t offset);

static struct table open_files;
static struct session **sessions; /* by node */
static uint64_t last_handle_id;

struct session *session_find(uint32_t node)
{
	return sessions ? sessions[node] : NULL;
}

struct session *session_get(uint32_t node)
{
	if (!sessions)
		sessions = xcalloc(job.nr_nodes, sizeof(void *));
	if (!sessions[node]) {
		sessions[node] = xcalloc(1, sizeof(struct session));
		sessions[node]->home = node;
		/* It is above all those of an earlier daemon. */
		sessions[node]->serial = (uint64_t)realtime_ns();
	}
	return sessions[node];
}

static void join_session(struct open_file *file)
{
	const uint32_t node = ino_node(file->ino);

	if (node == job.self || node >= job.nr_nodes)
		return;
	file->session = session_get(node);
	list_append(&file->session->files, &file->session_link);
}

static void leave_session(struct open_file *file)
{
	list_remove(&file->session_link);
	if (file->session && list_empty(&file->session->files))
		timer_cancel(&file->session->timer);
}

struct open_file *open_file_find(uint64_t ino)
{
	return table_find(&open_files, ino, 0, struct open_file, by_ino);
}

struct open_file *open_file_get(uint64_t ino)
{
	struct open_file *file = open_file_find(ino);

	if (!file) {
		file = xcalloc(1, sizeof(*file));
		file->ino = ino;
		file->padding.first = NO_PADDING;
		table_insert(&open_files, &file->by_ino, ino, 0);
		join_session(file);
	}
	file->refs++;
	return file;
}

void open_file_put(struct open_file *file)
{
	if (--file->refs)
		return;
	table_remove(&open_files, &file->by_ino);
	leave_session(file);
	lockset_drop(&file->locks, job.self, 0);
	map_free(&file->map);
	free(file->unsecured.volumes);
	free(file);
}

struct handle *handle_new(struct open_file *file, bool writable, bool from_kernel)
{
	struct handle *handle = xmalloc(sizeof(*handle));

	*handle = (struct handle){
		.file = file, .id = ++last_handle_id, .writable = writable, .from_kernel = from_kernel
	};
	return handle;
}

static void end_repair(struct open_file *file)
{
	if (!--file->nr_repairs)
		waitq_wake_all(&file->repaired);
	open_file_put(file);
}

static void repair_pages(void *arg)
{
	struct open_file *file = arg;

	if (kernel_hooks)
		kernel_hooks->drop_pages(file->ino, 0, 0);
	end_repair(file);
}

static void repair_size(void *arg)
{
	struct open_file *file = arg;

	if (kernel_hooks)
		kernel_hooks->refresh_size(file->ino);
	end_repair(file);
}

void open_file_repair(struct open_file *file, enum repair what)
{
	file->refs++;
	file->nr_repairs++;
	fiber_spawn(what == REPAIR_PAGES ? repair_pages : repair_size, file);
}

void open_file_begin_write_back(struct open_file *file)
{
	file->refs++;
	file->nr_writing_back++;
}

void open_file_end_write_back(struct open_file *file)
{
	if (!--file->nr_writing_back)
		waitq_wake_all(&file->written_back);
	open_file_put(file);
}

void open_file_await_write_backs(struct open_file *file)
{
	while (file->nr_writing_back)
		waitq_wait(&file->written_back, NO_DEADLINE);
}

void open_file_spoil(struct open_file *file, int err)
{
	if (file->spoilt_id != last_handle_id)
		log_warning("changes to a mapping of inode %llu are lost: %s", (unsigned long long)file->ino,
			    strerror(-err));
	file->spoilt_id = last_handle_id;
	file->spoilt_err = err;
}
