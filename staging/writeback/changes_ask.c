/* The keeper's side of changes.h. */
#include <stdlib.h>
#include <string.h>

#include "fs/net/rpc.h"
#include "fs/proto/names.h"
#include "fs/proto/protocol.h"
#include "staging/writeback/changes.h"

#define PAGE_BYTES (256 * KIB)

int changes_mark(uint32_t node, struct mark *mark)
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

int changes_collect(uint32_t node, bool pin, void (*take)(void *arg, const struct change *change, const char *name),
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

int changes_unpin(uint32_t node)
{
	return rpc_ask(node, OP_WB_UNPIN, NULL, NULL);
}

void changes_describe(const uint64_t *inos, size_t count, struct facts *facts, char **names)
{
	struct described *all = xcalloc(count, sizeof(*all));
	struct rpc call = { .in = inos, .in_len = count * sizeof(*inos), .out = all, .out_cap = count * sizeof(*all) };
	const bool failed = home_call(inos[0], OP_WB_DESCRIBE, &call) || call.out_len != call.out_cap;

	for (size_t i = 0; i < count; i++) {
		facts[i] = failed ? (struct facts){ .err = -EHOSTDOWN } : all[i].facts;
		all[i].name[NAME_BYTES] = '\0';
		names[i] = facts[i].attr.mode ? xstrdup(all[i].name) : NULL;
	}
	free(all);
}

int changes_forget(uint32_t node, const struct receipt *receipts, size_t count)
{
	int err = 0;

	for (size_t done = 0; done < count && !err; done += FORGET_MOST) {
		const size_t len = MIN(count - done, FORGET_MOST) * sizeof(*receipts);

		err = rpc_call(node, OP_WB_FORGET, &(struct rpc){ .in = receipts + done, .in_len = len });
		fiber_yield();
	}
	return err;
}

int changes_renote(uint64_t dir, bool uncovered)
{
	struct renote_req req = { dir, 0, uncovered };
	uint64_t *todo = NULL;
	size_t nr_todo = 0;
	int noted = 0, err;

	for (;;) {
		struct renote_rep rep;
		struct rpc call = { .req = &req, .out = &rep, .out_cap = sizeof(rep) };

		err = home_call(req.dir, OP_WB_RENOTE, &call);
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

int changes_renote_name(uint64_t dir, const char *name)
{
	struct rpc call = { .req = &(struct ino_req){ dir }, .in = name, .in_len = strlen(name) };

	return home_call(dir, OP_WB_RENOTE_NAME, &call);
}

int changes_rewrite(uint64_t ino)
{
	return home_ask(ino, OP_WB_REWRITE, &(struct ino_req){ ino }, NULL);
}

int changes_hold(uint64_t ino)
{
	return home_ask(ino, OP_WB_HOLD, &(struct ino_req){ ino }, NULL);
}

void changes_release(uint64_t ino)
{
	home_ask(ino, OP_WB_RELEASE, &(struct ino_req){ ino }, NULL);
}

int changes_tally(uint32_t node, struct tally *tally)
{
	return rpc_ask(node, OP_WB_TALLY, NULL, tally);
}
