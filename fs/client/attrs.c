/* The client's side of attributes, extended attributes and symbolic links. */
#include <linux/limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/filetime.h"
#include "fs/client/cache.h"
#include "fs/client/crowd.h"
#include "fs/client/kernel.h"
#include "fs/client/leased_open.h"
#include "fs/client/note.h"
#include "fs/client/relay.h"
#include "fs/client/walk.h"
#include "fs/net/rpc.h"
#include "fs/proto/local.h"
#include "fs/proto/reclaim.h"

#define HOME_WIDTH 16
#define INODES_PER_CALL 4096

static bool borrow(uint64_t ino, uint32_t op, struct rpc *call, struct cache_stamp *stamp, int *result)
{
	return cache_borrow(ino_node(ino), (struct lease_key){ ino, LEASE_ATTR }, op, call, stamp, result);
}

/* A lease shows that the file has no writers, and then OP_STAT is the same as OP_GETATTR. */
static int ask_for_attr(uint64_t ino, uint32_t op, struct found *found)
{
	struct note_req note = note_take(ino);
	struct cache_stamp stamp = cache_stamp();
	struct attr_rep rep;
	struct rpc call = { .req = &note, .rep = &rep };
	int err;

	if (note.written_ns || op == OP_GETATTR_SETTLED ||
	    !borrow(ino, op == OP_STAT ? OP_GETATTR : op, &call, &stamp, &err)) {
		err = (op == OP_STAT ? crowd_ask : home_ask)(ino, op, &note, &rep);
		if (!err)
			relay_note_answer(ino_node(ino), rep.popular);
	}
	if (err)
		return err;
	note_delivered(&note);
	cache_put_attr(&rep, stamp, found);
	return 0;
}

int vfs_getattr(uint64_t ino, struct found *found)
{
	cache_extend(ino, LEASE_ATTR);
	return cache_get_attr(ino, found) && found->attr_until_ns ? 0 : ask_for_attr(ino, OP_GETATTR, found);
}

void vfs_keep_lease(uint64_t ino)
{
	struct found unused;

	if (!cache_extend(ino, LEASE_ATTR))
		ask_for_attr(ino, OP_GETATTR, &unused);
}

int vfs_get_rights(uint64_t ino, struct found *found)
{
	cache_extend(ino, LEASE_ATTR);
	return cache_get_attr(ino, found) ? 0 : ask_for_attr(ino, OP_GETATTR_RIGHTS, found);
}

/* The kernel asks before each change in a directory just as it does for stat(), and home need not hear of that. */
int vfs_stat(uint64_t ino, pid_t thread, struct found *found)
{
	bool is_cached;

	cache_extend(ino, LEASE_ATTR);
	is_cached = cache_get_attr(ino, found);
	if (is_cached && found->attr_until_ns)
		return 0;
	if ((dir_is_split(ino) || (is_cached && !home_is_here(ino))) && walk_needs_no_times(thread, ino))
		return vfs_get_rights(ino, found);
	return ask_for_attr(ino, OP_STAT, found);
}

uint32_t vfs_mode_for_writing(struct handle *handle, uint32_t known_mode)
{
	struct open_file *file = handle->file;
	struct found found;

	if (!file->may_be_setid)
		return known_mode;
	file->may_be_setid = false;
	if (!vfs_getattr(file->ino, &found))
		return found.attr.mode;
	file->may_be_setid = true;
	return known_mode | S_ISUID;
}

int vfs_getattr_settled(uint64_t ino, struct found *found)
{
	return ask_for_attr(ino, OP_GETATTR_SETTLED, found);
}

struct wanted {
	uint64_t ino;
	struct found *found;
};

/* Runs of `wanted` that have one home. */
struct getattr_batch {
	const struct wanted *wanted;
	size_t count;
	struct getattr_many_req req;
};

static int by_ino(const void *a, const void *b)
{
	uint64_t left = ((const struct wanted *)a)->ino, right = ((const struct wanted *)b)->ino;

	return (left > right) - (left < right);
}

static int get_batch(void *arg, size_t index)
{
	const struct getattr_batch *batch = (const struct getattr_batch *)arg + index;
	uint64_t *inos = xcalloc(batch->count, sizeof(*inos));
	struct attr_rep *reps = xcalloc(batch->count, sizeof(*reps));
	struct rpc call = { .req = &batch->req, .in = inos, .in_len = batch->count * sizeof(*inos), .out = reps };
	struct cache_stamp stamp = cache_stamp();
	int err;

	call.out_cap = batch->count * sizeof(*reps);
	for (size_t i = 0; i < batch->count; i++)
		inos[i] = batch->wanted[i].ino;
	if (!batch->req.at_once || !borrow(inos[0], OP_GETATTR_MANY, &call, &stamp, &err))
		err = home_call(inos[0], OP_GETATTR_MANY, &call);
	for (size_t i = 0; !err && i < batch->count; i++)
		cache_put_attr(&reps[i], stamp, batch->wanted[i].found);
	free(reps);
	free(inos);
	return 0;
}

static void ask_homes(struct wanted *wanted, size_t count, bool at_once)
{
	struct getattr_batch *batches = xcalloc(count + 1, sizeof(*batches));
	size_t nr_batches = 0;

	qsort(wanted, count, sizeof(*wanted), by_ino);
	for (size_t i = 0; i < count; i++) {
		if (!i || ino_node(wanted[i].ino) != ino_node(wanted[i - 1].ino) ||
		    batches[nr_batches - 1].count == INODES_PER_CALL)
			batches[nr_batches++] = (struct getattr_batch){ .wanted = &wanted[i], .req.at_once = at_once };
		batches[nr_batches - 1].count++;
	}
	fiber_each(nr_batches, HOME_WIDTH, get_batch, batches);
	free(batches);
}

void vfs_getattr_many(const uint64_t *inos, size_t count, struct found *found)
{
	struct wanted *wanted = xcalloc(count, sizeof(*wanted));
	size_t nr_wanted = 0;

	for (size_t i = 0; i < count; i++) {
		found[i] = (struct found){ 0 };
		/* Only a call of its own carries the note of our last write. */
		if (note_take(inos[i]).written_ns)
			vfs_getattr(inos[i], &found[i]);
		else
			wanted[nr_wanted++] = (struct wanted){ inos[i], &found[i] };
	}
	ask_homes(wanted, nr_wanted, false);
	/* A lease from one home may have been recalled while another answered. */
	for (size_t i = 0; i < count; i++)
		found[i].attr_until_ns = 0;
	free(wanted);
}

void vfs_lease_attrs(uint64_t dir, const struct dir_entry *entries, size_t count)
{
	struct wanted *wanted = xcalloc(count, sizeof(*wanted));
	size_t nr_wanted = 0;
	struct found unused;
	bool lacks_any = false;

	for (size_t i = 0; i < count; i++) {
		const uint64_t ino = entries[i].ino;
		bool is_lacking;

		if (!vfs_name_until_ns(dir, entries[i].name, ino))
			continue;
		cache_extend(ino, LEASE_ATTR);
		is_lacking = !cache_get_attr(ino, &unused);
		lacks_any |= is_lacking;
		/* Relays can repeat an answer only to the very same question, whatever each node has cached. */
		if (is_lacking || cache_would_borrow(ino_node(ino), (struct lease_key){ ino, LEASE_ATTR }))
			wanted[nr_wanted++] = (struct wanted){ ino, &unused };
	}
	ask_homes(wanted, lacks_any ? nr_wanted : 0, true);
	free(wanted);
}

int vfs_setattr(enum origin origin, uint64_t ino, const struct attr_change *change, struct found *found)
{
	const struct setattr_req req = { .note = note_take(ino),
					 .change = *change,
					 .from_kernel = origin == FROM_KERNEL };
	struct attr_rep rep;
	struct cache_stamp stamp;
	struct found unused;
	int err;

	leased_open_report(ino);
	cache_drop_attr(ino);
	stamp = cache_stamp();
	do
		err = home_ask(ino, OP_SETATTR, &req, &rep);
	while (err == -ENODATA && !(err = load_for_writing(ino, change->size)));
	if (!err) {
		note_delivered(&req.note);
		filetime_catch_up(rep.attr.ctime_ns);
		cache_put_attr(&rep, stamp, found ? found : &unused);
	}
	/* The truncation may still be completed, and later writes must come after it: they ask home first. */
	if (err == -EIO && change->what & SET_SIZE && open_file_find(ino))
		map_forget(&open_file_find(ino)->map);
	/* A request that ran beside this one may bring what was there before. */
	cache_drop_attr(ino);
	return err;
}

static int ask_about_xattrs(uint64_t ino, uint32_t op, struct rpc *call)
{
	struct cache_stamp unused;
	int result;

	return borrow(ino, op, call, &unused, &result) ? result : home_call(ino, op, call);
}

int vfs_getxattr(uint64_t ino, const char *name, void *value, size_t size)
{
	const struct xattr_req req = { .ino = ino, .name_len = (uint32_t)strlen(name) };
	struct rpc call = { .req = &req, .in = name, .in_len = req.name_len, .out = value };

	call.out_cap = MIN(size, XATTR_SIZE_MAX);
	return ask_about_xattrs(ino, OP_GETXATTR, &call);
}

int vfs_readlink(uint64_t ino, char *target)
{
	int len = vfs_getxattr(ino, XATTR_TARGET, target, PATH_MAX - 1);

	if (len >= 0)
		target[len] = '\0';
	return len == -ENODATA ? -EINVAL : len;
}

int vfs_listxattr(uint64_t ino, char *names, size_t size)
{
	const struct ino_req req = { ino };
	struct rpc call = { .req = &req, .out = names, .out_cap = MIN(size, XATTR_LIST_MAX) };

	return ask_about_xattrs(ino, OP_LISTXATTR, &call);
}

static int change_xattr(struct xattr_req req, const char *name, const void *value, size_t size)
{
	struct rpc call = { .req = &req, .in_len = strlen(name) + size };
	char *payload;
	int err;

	if (size > XATTR_SIZE_MAX)
		return -E2BIG;
	req.name_len = (uint32_t)strlen(name);
	call.in = payload = xmalloc(call.in_len + 1);
	memcpy(payload, name, req.name_len + 1);
	if (size)
		memcpy(payload + req.name_len, value, size);
	err = reclaim_call(ino_node(req.ino), OP_SETXATTR, &call);
	cache_drop_attr(req.ino);
	if (req.from_kernel && kernel_hooks)
		kernel_hooks->outdate_attr(req.ino);
	free(payload);
	return err;
}

int vfs_setxattr(enum origin origin, uint64_t ino, const char *name, const void *value, size_t size, int flags)
{
	const struct xattr_req req = { .ino = ino, .flags = (uint32_t)flags, .from_kernel = origin == FROM_KERNEL };

	return change_xattr(req, name, value, size);
}

int vfs_removexattr(enum origin origin, uint64_t ino, const char *name)
{
	const struct xattr_req req = { .ino = ino, .from_kernel = origin == FROM_KERNEL, .remove = true };

	return change_xattr(req, name, NULL, 0);
}
