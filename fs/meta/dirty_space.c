#include "fs/meta/dirty_space.h"

#include <stdlib.h>

#include "fs/base/clock.h"
#include "fs/meta/inode.h"
#include "fs/meta/layout/chunkmap.h"
#include "fs/meta/layout/size.h"
#include "fs/proto/protocol.h"

#define MEASURE_WIDTH 16
#define INODES_PER_YIELD 1024
/* MPI-IO asks at every open, so more files than this are not all measured each time. */
#define FEW_FILES 64
#define MAX_LAG_NS NS_PER_S

struct dirty_file {
	struct table_link by_ino, unsure; /* the second while `bytes` may be out of date */
	uint64_t bytes;
	bool is_unsure;
};

static struct {
	struct table files, unsure;
	uint64_t bytes;
	int64_t measured_ns;
	struct group_commit rounds;
} dirty;

static struct dirty_file *find(uint64_t ino)
{
	return table_find(&dirty.files, ino, 0, struct dirty_file, by_ino);
}

static void set_unsure(struct dirty_file *file, bool is_unsure)
{
	if (is_unsure && !file->is_unsure)
		table_insert(&dirty.unsure, &file->unsure, file->by_ino.key, 0);
	else if (!is_unsure && file->is_unsure)
		table_remove(&dirty.unsure, &file->unsure);
	file->is_unsure = is_unsure;
}

static void note(uint64_t ino, const struct inode *inode)
{
	struct dirty_file *file = find(ino);

	if (inode && S_ISREG(inode->attr.mode) && !(inode->flags & INODE_BACKED)) {
		if (!file) {
			file = xcalloc(1, sizeof(*file));
			table_insert(&dirty.files, &file->by_ino, ino, 0);
		}
		set_unsure(file, true);
	} else if (file) {
		dirty.bytes -= file->bytes;
		set_unsure(file, false);
		table_remove(&dirty.files, &file->by_ino);
		free(file);
	}
}

static void note_all(void)
{
	struct db_key from = db_key(0, 0);
	struct db_bytes key, value;

	inode_watcher = note;
	for (size_t count = 1; !db_seek(DB_INODES, DB_BYTES(from), &key, &value); count++) {
		const uint64_t ino = db_key_first(key);
		struct inode inode;

		from = db_key(ino + 1, 0);
		if (!inode_get(ino, &inode))
			note(ino, &inode);
		if (count % INODES_PER_YIELD == 0)
			fiber_yield();
	}
}

static int measure(void *inos, size_t i)
{
	const uint64_t ino = ((const uint64_t *)inos)[i];
	struct file *in_use = file_get(ino);
	struct inode inode;
	const int err = size_read(in_use, &inode);
	const int64_t all_owners = err || !in_use->nr_writers ? -1 : size_count_used(in_use);
	const int64_t outside = err ? -1 : chunkmap_backing_bytes(&inode);
	struct dirty_file *file = find(ino);

	if (file && outside >= 0) {
		const uint64_t used = all_owners < 0 ? inode.attr.used_bytes : (uint64_t)all_owners;

		dirty.bytes -= file->bytes;
		file->bytes = used - MIN(used, (uint64_t)outside);
		dirty.bytes += file->bytes;
		set_unsure(file, inode.flags & INODE_UNSETTLED || in_use->nr_writable);
	}
	file_put(in_use);
	return 0;
}

static int measure_unsure(void *arg)
{
	uint64_t *inos;
	size_t count;

	(void)arg;
	if (!inode_watcher)
		note_all();
	if (dirty.unsure.count > FEW_FILES && monotonic_ns() < dirty.measured_ns + MAX_LAG_NS)
		return 0;
	inos = table_keys(&dirty.unsure, &count);
	fiber_each(count, MEASURE_WIDTH, measure, inos);
	free(inos);
	dirty.measured_ns = monotonic_ns();
	return 0;
}

static int serve_dirty_space(struct rpc *call)
{
	group_commit_join(&dirty.rounds, measure_unsure, NULL);
	*(struct space *)call->rep = (struct space){ .used_bytes = dirty.bytes };
	return 0;
}

void dirty_space_serve(void)
{
	rpc_serve(OP_DIRTY_SPACE, serve_dirty_space);
}
