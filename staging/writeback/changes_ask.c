/* The keeper's side of changes.h. */
#include <stdlib.h>
#include <string.h>

#include "fs/net/rpc.h"
#include "fs/proto/names.h"
#include "fs/proto/protocol.h"
#include "staging/writeback/changes_wire.h"

#define PAGE_BYTES (256 * KIB)

static int ask(uint32_t node, uint64_t kind, struct rpc *call)
{
	const struct nothing req = { kind };
	int result;

	call->req = &req;
	result = rpc_call(node, OP_BACKING, call);
	call->req = NULL;
	return result;
}

/* For an answer of exactly `out_len` bytes. */
static int ask_fixed(uint32_t node, uint64_t kind, const void *in, size_t in_len, void *out, size_t out_len)
{
	struct rpc call = { .in = in, .in_len = in_len, .out = out, .out_cap = out_len };
	int err = ask(node, kind, &call);

	return err || call.out_len == out_len ? err : -EPROTO;
}

int changes_mark(uint32_t node, struct mark *mark)
{
	return ask_fixed(node, ASK_MARK, NULL, 0, mark, sizeof(*mark));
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
		struct rpc call = { .in = &req, .in_len = sizeof(req), .out_cap = PAGE_BYTES };

		all = xrealloc(all, req.offset + PAGE_BYTES);
		call.out = all + req.offset;
		more = ask(node, ASK_COLLECT, &call);
		req.offset += call.out_len;
	}
	if (!more)
		more = unpack(all, req.offset, take, arg);
	free(all);
	return more;
}

int changes_unpin(uint32_t node)
{
	return ask_fixed(node, ASK_UNPIN, NULL, 0, NULL, 0);
}

void changes_describe(const uint64_t *inos, size_t count, struct facts *facts, char **names)
{
	struct described *all = xcalloc(count, sizeof(*all));
	int err = ask_fixed(ino_node(inos[0]), ASK_DESCRIBE, inos, count * sizeof(*inos), all, count * sizeof(*all));

	for (size_t i = 0; i < count; i++) {
		facts[i] = err ? (struct facts){ .err = -EHOSTDOWN } : all[i].facts;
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

		err = ask_fixed(node, ASK_FORGET, receipts + done, len, NULL, 0);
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

		err = ask_fixed(ino_node(req.dir), ASK_RENOTE, &req, sizeof(req), &rep, sizeof(rep));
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
	struct name_req req = { .dir = dir };

	memcpy(req.name, name, strlen(name) + 1);
	return ask_fixed(ino_node(dir), ASK_NOTE, &req, sizeof(req), NULL, 0);
}

static int ask_about(uint64_t ino, uint64_t kind)
{
	return ask_fixed(ino_node(ino), kind, &ino, sizeof(ino), NULL, 0);
}

int changes_rewrite(uint64_t ino)
{
	return ask_about(ino, ASK_REWRITE);
}

int changes_hold(uint64_t ino)
{
	return ask_about(ino, ASK_HOLD);
}

void changes_release(uint64_t ino)
{
	ask_about(ino, ASK_RELEASE);
}

int changes_tally(uint32_t node, struct tally *tally)
{
	return ask_fixed(node, ASK_TALLY, NULL, 0, tally, sizeof(*tally));
}
