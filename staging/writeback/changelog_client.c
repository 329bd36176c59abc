/* The flusher's side of changelog.h. */
#include <stdlib.h>
#include <string.h>

#include "fs/net/broadcast.h"
#include "fs/proto/names.h"
#include "fs/proto/protocol.h"
#include "staging/writeback/changelog.h"

#define PAGE_BYTES (256 * KIB)

int changelog_mark(uint32_t node, struct changelog_mark *mark)
{
	return rpc_ask(node, OP_WB_MARK, NULL, mark);
}

static int unpack(const char *at, size_t len, void (*take)(void *arg, const struct change *change, const char *name),
		  void *arg)
{
	while (len) {
		char name[NAME_BYTES + 1] = "";
		struct change change;

		if (len < sizeof(change))
			return -EPROTO;
		memcpy(&change, at, sizeof(change));
		at += sizeof(change);
		len -= sizeof(change);
		if (len < change.name_len || (change.hash && entry_copy_name(name, at, change.name_len)))
			return -EPROTO;
		take(arg, &change, name);
		at += change.name_len;
		len -= change.name_len;
	}
	return 0;
}

int changelog_collect(uint32_t node, bool pin, void (*take)(void *arg, const struct change *change, const char *name),
		      void *arg)
{
	struct collect_req req = { .pin = pin };
	char *all = NULL;
	int more = 1;

	while (more > 0) {
		struct rpc call = { .req = &req, .out_cap = PAGE_BYTES };

		all = xrealloc(all, req.offset + PAGE_BYTES);
		call.out = all + req.offset;
		more = rpc_call(node, OP_WB_COLLECT, &call);
		req.offset += call.out_len;
	}
	if (!more)
		more = unpack(all, req.offset, take, arg);
	free(all);
	return more;
}

int changelog_unpin(uint32_t node)
{
	return rpc_ask(node, OP_WB_UNPIN, NULL, NULL);
}

void changelog_describe(const uint64_t *inos, size_t count, struct inode_state *state, char **names)
{
	struct described *all = xcalloc(count, sizeof(*all));
	struct rpc call = { .in = inos, .in_len = count * sizeof(*inos), .out = all, .out_cap = count * sizeof(*all) };
	const bool failed = home_call(inos[0], OP_WB_DESCRIBE, &call) || call.out_len != call.out_cap;

	for (size_t i = 0; i < count; i++) {
		state[i] = failed ? (struct inode_state){ .err = -EHOSTDOWN } : all[i].state;
		all[i].name[NAME_BYTES] = '\0';
		names[i] = state[i].attr.mode ? xstrdup(all[i].name) : NULL;
	}
	free(all);
}

int changelog_forget(uint32_t node, const struct change_ack *acks, size_t count)
{
	int err = 0;

	for (size_t done = 0; done < count && !err; done += FORGET_MOST) {
		const size_t len = MIN(count - done, FORGET_MOST) * sizeof(*acks);

		err = rpc_call(node, OP_WB_FORGET, &(struct rpc){ .in = acks + done, .in_len = len });
		fiber_yield();
	}
	return err;
}

int changelog_renote(uint64_t dir, bool uncovered)
{
	struct renote_req req = { dir, 0, uncovered };
	uint64_t *todo = NULL;
	size_t nr_todo = 0;
	int noted = 0, err;

	for (;;) {
		struct renote_rep rep;
		struct rpc call = { .req = &req, .out = &rep, .out_cap = sizeof(rep) };

		err = entry_call(req.dir, req.cookie + 1, OP_WB_RENOTE, &call);
		if (!err && call.out_len != sizeof(rep))
			err = -EPROTO;
		if (err)
			break;
		noted += (int)rep.noted;
		if (uncovered && rep.nr_dirs && rep.nr_dirs <= RENOTE_MOST) {
			todo = xrealloc(todo, (nr_todo + rep.nr_dirs) * sizeof(*todo));
			memcpy(todo + nr_todo, rep.dirs, rep.nr_dirs * sizeof(*todo));
			nr_todo += rep.nr_dirs;
		}
		req.cookie = rep.cookie;
		if (!req.cookie && !nr_todo)
			break;
		if (!req.cookie)
			req.dir = todo[--nr_todo];
		fiber_yield();
	}
	free(todo);
	return err ? err : noted;
}

int changelog_renote_name(uint64_t dir, const char *name)
{
	struct rpc call = { .req = &(struct ino_req){ dir }, .in = name, .in_len = strlen(name) };

	return home_call(dir, OP_WB_RENOTE_NAME, &call);
}

int changelog_rewrite(uint64_t ino)
{
	return home_ask(ino, OP_WB_REWRITE, &(struct ino_req){ ino }, NULL);
}

static int ask_if_noted(uint32_t node, uint64_t id, const char *name, uint64_t *ino)
{
	struct number_rep rep = { 0 };
	struct rpc call = {
		.req = &(struct ino_req){ id }, .rep = &rep, .in = name, .in_len = name ? strlen(name) : 0
	};
	const int noted = rpc_call(node, OP_WB_IS_NOTED, &call);

	*ino = rep.value;
	return noted;
}

int changelog_ask_shard(uint64_t dir, const char *name, uint64_t *ino)
{
	const int noted = ask_if_noted(shard_of(entry_hash(name), job.nr_nodes), dir, name, ino);

	/* The directory has been removed meanwhile. */
	return noted == -EREMOTE ? 1 : noted;
}

int changelog_is_noted(uint64_t id, const char *name)
{
	uint64_t ino;
	const int noted = ask_if_noted(ino_node(id), id, name, &ino);

	return noted == -EREMOTE && name ? changelog_ask_shard(id, name, &ino) : noted;
}

int changelog_hold(uint64_t ino)
{
	return home_ask(ino, OP_WB_HOLD, &(struct ino_req){ ino }, NULL);
}

void changelog_release(uint64_t ino)
{
	home_ask(ino, OP_WB_RELEASE, &(struct ino_req){ ino }, NULL);
}

struct dirty_count changelog_count_dirty(void)
{
	/* What a lost node holds is unknown, which is not nothing. */
	static const struct dirty_count unknown = { .changes = 1 };
	struct broadcast all = broadcast_begin();
	struct dirty_count total = { 0 };

	broadcast_call(&all, &(struct broadcast_call){ .op = OP_WB_COUNT_DIRTY, .end = job.nr_nodes });
	for (uint32_t node = 0; node < job.nr_nodes; node++) {
		const struct dirty_count *count = all.nodes[node].reply ? all.nodes[node].reply : &unknown;

		total.changes += count->changes;
		total.files += count->files;
		total.bytes += count->bytes;
	}
	broadcast_end(&all);
	return total;
}
