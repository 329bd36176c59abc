#include "fs/meta/names/named.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/meta/inode.h"
#include "fs/meta/names/pending.h"
#include "fs/proto/protocol.h"

#define ROWS_A_TURN 1024
#define INDEX_LIFE_NS (30 * NS_PER_S)

struct row {
	uint64_t dir, hash, ino;
};

/* The inodes whose names fall into one shard's range. It only tells where to look, and so may be out of date. */
struct name_index {
	struct mutex building;
	struct timer life; /* set once it is built */
	struct row *rows;
	size_t nr_rows;
};

/* By shard. */
static struct name_index *indexes;

static int by_name(const void *a, const void *b)
{
	const struct row *left = a, *right = b;

	if (left->dir != right->dir)
		return left->dir < right->dir ? -1 : 1;
	return (left->hash > right->hash) - (left->hash < right->hash);
}

static void forget(struct timer *life)
{
	struct name_index *index = container_of(life, struct name_index, life);

	free(index->rows);
	index->rows = NULL;
	index->nr_rows = 0;
}

static void consider(uint32_t shard, uint64_t ino)
{
	struct name_index *index = &indexes[shard];
	struct inode inode;
	uint64_t hash;

	if (inode_get(ino, &inode))
		return;
	hash = entry_hash(inode.name);
	if (shard_of(hash, job.nr_nodes) != shard || !name_is_sure(&inode))
		return;
	if (!(index->nr_rows & (index->nr_rows - 1)))
		index->rows = xrealloc(index->rows, (2 * index->nr_rows + 1) * sizeof(*index->rows));
	index->rows[index->nr_rows++] = (struct row){ inode.attr.parent, hash, ino };
}

static void build(uint32_t shard)
{
	struct name_index *index = &indexes[shard];
	struct db_key from = db_key(0, 0);
	struct db_bytes key, value;

	for (size_t count = 1; !db_seek(DB_INODES, DB_BYTES(from), &key, &value); count++) {
		from = db_key(db_key_first(key) + 1, 0);
		consider(shard, db_key_first(key));
		if (count % ROWS_A_TURN == 0)
			fiber_yield();
	}
	if (index->nr_rows)
		qsort(index->rows, index->nr_rows, sizeof(*index->rows), by_name);
	timer_set(&index->life, monotonic_ns() + INDEX_LIFE_NS, forget);
}

/* Returns 0 if there is none. Waits. */
static uint64_t find_candidate(uint64_t dir, uint64_t hash)
{
	const uint32_t shard = shard_of(hash, job.nr_nodes);
	const struct row wanted = { .dir = dir, .hash = hash }, *row = NULL;
	struct name_index *index;

	if (!indexes)
		indexes = xcalloc(job.nr_nodes, sizeof(*indexes));
	index = &indexes[shard];
	mutex_lock(&index->building);
	if (!timer_is_set(&index->life))
		build(shard);
	if (index->nr_rows)
		row = bsearch(&wanted, index->rows, index->nr_rows, sizeof(*row), by_name);
	mutex_unlock(&index->building);
	return row ? row->ino : 0;
}

static int serve_find_named(struct rpc *call)
{
	const uint64_t dir = ((const struct ino_req *)call->req)->ino;
	char name[NAME_BYTES + 1];
	struct inode inode;
	uint64_t ino;
	const int err = entry_copy_name(name, call->in, call->in_len);

	if (err)
		return err;
	ino = find_candidate(dir, entry_hash(name));
	if (!ino || inode_get(ino, &inode) || inode.attr.parent != dir || strcmp(inode.name, name) != 0 ||
	    !name_is_sure(&inode))
		return -ENOENT;
	*(struct lookup_rep *)call->rep = (struct lookup_rep){ .ino = ino, .type = inode.attr.mode & S_IFMT };
	return 0;
}

/* Its range may have gained names since it was last away. */
static void on_node_changed(uint32_t node)
{
	if (indexes && node < job.nr_nodes && timer_is_set(&indexes[node].life)) {
		timer_cancel(&indexes[node].life);
		forget(&indexes[node].life);
	}
}

void named_serve(void)
{
	static struct node_hooks hooks = { .lost = on_node_changed, .restarted = on_node_changed };

	nodes_watch(&hooks);
	rpc_serve(OP_FIND_NAMED, serve_find_named);
}
