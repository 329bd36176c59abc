/*
 * An object that ends early reads as a hole, so the loss of a data file would be served as zeros. Only a file's home
 * knows how long each object was. So at a resume every home sends those lengths to the owners, which compare.
 *
 * A node that returns to a running job serves no object before its home has done so. Damage that is found during the
 * start fails the start. What is found later, since the home was out of reach, gives those files EIO.
 */
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/log.h"
#include "fs/cluster/job.h"
#include "fs/loop/loop.h"
#include "fs/meta/layout/chunkmap.h"
#include "fs/net/rpc.h"
#include "fs/proto/protocol.h"
#include "fs/storage/disk.h"
#include "fs/storage/object_table.h"
#include "fs/storage/write_error.h"
#include "staging/rescue/rescue.h"
#include "staging/rescue/rows.h"

#define BATCH 8192
#define WIDTH 32

/* Keyed by the owner's node and the inode. */
struct expected {
	struct row_key key;
	uint64_t length;
	uint32_t disk, generation;
};

struct check {
	uint32_t only_node; /* or NO_NODE */
	struct rows batch;
	struct rows shares; /* keyed by where a node's rows start, and how many they are */
	bool *is_silent;    /* by node */
	struct reason *why;
};

struct home {
	bool has_checked;
	struct group_commit checks;
};

/* Of a node that returns to a running job. */
static struct {
	struct home *homes;
	bool has_started;
	struct reason damage;
} lone;

/* How long the volume's object must be at least. A cache gives chunks up, and their object with the last of them. */
static uint64_t least_length(const struct inode *inode, const struct owner *owner)
{
	uint64_t length = owner->vacant ? 0 : MIN(owner->length, inode->attr.size);
	struct extent extent = { .first = chunks_for(length) };

	if (!job.backing_path)
		return length;
	while (!chunkmap_find_before(inode, extent.first, &extent))
		if (extent.volume == owner->volume)
			return MIN(length, extent.end * CHUNK_BYTES);
	return 0;
}

static bool expect(uint64_t ino, uint32_t volume, struct inode *inode, struct expected *expected)
{
	struct owner owner;

	if (inode_get(ino, inode) || !inode->attr.nlink || owner_get(ino, volume, &owner))
		return false;
	*expected = (struct expected){
		{ volume_node(volume), ino }, least_length(inode, &owner), volume_disk(volume), inode->attr.generation
	};
	return expected->length;
}

/* Returns whether there are more. */
static bool collect(struct check *check, struct db_key *from)
{
	check->batch.count = check->batch.nr_sorted = check->shares.count = 0;
	for (size_t i = 0; i < BATCH; i++) {
		struct db_bytes key, value;
		struct expected expected;
		struct inode inode;
		uint64_t ino;
		uint32_t volume;

		if (db_seek(DB_OWNERS, DB_BYTES(*from), &key, &value))
			return false;
		ino = db_key_first(key);
		volume = (uint32_t)db_key_second(key);
		*from = db_key(ino, volume + 1ULL);
		if ((check->only_node == NO_NODE || check->only_node == volume_node(volume)) &&
		    expect(ino, volume, &inode, &expected))
			*(struct expected *)rows_add(&check->batch, 0, 0) = expected;
	}
	return true;
}

/* Returns 0 if the file has been truncated or removed meanwhile. */
static int name_damage(const struct check *check, const struct expected *sent, const char *words)
{
	uint32_t node = (uint32_t)sent->key.first;
	struct expected now;
	struct inode inode;

	if (!expect(sent->key.second, volume_of(node, sent->disk), &inode, &now) ||
	    now.generation != sent->generation || now.length < sent->length)
		return 0;
	return reason_set(check->why, -EUCLEAN,
			  "the store of node %u (%s) is damaged: %s, and should hold %" PRIu64 " bytes of the file "
			  "'%s'; 'stagectl rescue' copies out what is whole",
			  node, job.nodes[node].host, words, sent->length, inode.name);
}

static int ask_owner(void *arg, size_t i)
{
	struct check *check = arg;
	const struct row_key *share = rows_at(&check->shares, i);
	const struct expected *rows = rows_at(&check->batch, share->first);
	uint32_t node = (uint32_t)rows->key.first;
	int err = 0;

	for (size_t done = 0; !err && done < share->second && !check->is_silent[node];) {
		struct reason words = { "" };
		struct rpc call = { .req = &(struct nothing){ 0 },
				    .in = rows + done,
				    .in_len = (share->second - done) * sizeof(*rows),
				    .out = words.text,
				    .out_cap = sizeof(words.text) - 1 };
		int nr_sound = rpc_call(node, OP_CHECK_OBJECTS, &call);

		if (nr_sound < 0) {
			log_warning("node %u has not checked its data files: %s", node, strerror(-nr_sound));
			check->is_silent[node] = true;
			break;
		}
		done += (size_t)nr_sound;
		if (done < share->second)
			err = name_damage(check, &rows[done++], words.text);
	}
	return err;
}

static int check_batch(struct check *check)
{
	struct row_key *share = NULL;

	rows_sort(&check->batch);
	for (size_t i = 0; i < check->batch.count; i++) {
		const struct expected *row = rows_at(&check->batch, i);

		if (!share || row[-1].key.first != row->key.first)
			share = rows_add(&check->shares, i, 0);
		share->second++;
	}
	fiber_yield();
	return fiber_each(check->shares.count, WIDTH, ask_owner, check);
}

static int check_as_home(uint32_t only_node, struct reason *why)
{
	struct check check = { only_node, ROWS_OF(struct expected), ROWS_OF(struct row_key),
			       xcalloc(job.nr_nodes, sizeof(bool)), why };
	struct db_key from = db_key(0, 0);
	int err = 0;

	for (bool more = true; more && !err;) {
		more = collect(&check, &from);
		err = check_batch(&check);
	}
	if (!err && only_node != NO_NODE && check.is_silent[only_node])
		err = -EIO;
	rows_free(&check.batch);
	rows_free(&check.shares);
	free(check.is_silent);
	return err;
}

static bool object_is_sound(const struct expected *expected, struct reason *words)
{
	char path[PATH_MAX];
	struct stat file;

	if (expected->disk >= job.nr_disks || !disk_path(expected->disk, expected->key.second, path, sizeof(path)))
		return true;
	if (lstat(path, &file))
		return reason_set(words, false, "its data file %s %s", path,
				  errno == ENOENT ? "is missing" : "cannot be read");
	return (S_ISREG(file.st_mode) && (uint64_t)file.st_size >= expected->length) ||
	       reason_set(words, false, "its data file %s has %lld bytes", path, (long long)file.st_size);
}

static size_t count_sound(const struct expected *rows, size_t count, struct reason *words)
{
	size_t nr_sound = 0;

	blocking_begin(BLOCKING_LONG);
	while (nr_sound < count && object_is_sound(&rows[nr_sound], words))
		nr_sound++;
	blocking_end();
	return nr_sound;
}

static void condemn(const struct expected *row)
{
	struct object *object = object_take(row->key.second, row->disk);

	write_error_tampered(object, "shortened or deleted");
	object_put(object);
}

/*
 * Returns how many of the payload's objects are sound or give EIO, up to the first of the others. Without a payload,
 * checks the caller's objects as a home, and returns 1 if all are. Either way the reply's payload describes the damage.
 */
static int serve_check(struct rpc *call)
{
	const struct expected *rows = call->in;
	const size_t count = call->in_len / sizeof(*rows);
	struct reason words = { "" };
	const int err = count ? 0 : check_as_home(call->from, &words);
	size_t done = count ? count_sound(rows, count, &words) : !err;

	while (done < count && lone.has_started && !lone.homes[call->from].has_checked) {
		condemn(&rows[done++]);
		done += count_sound(rows + done, count - done, &words);
	}
	call->out_len = MIN(strlen(words.text), call->out_cap);
	if (call->out_len)
		memcpy(call->out, words.text, call->out_len);
	return err == -EIO ? err : (int)done;
}

void rescue_init(void)
{
	rpc_serve(OP_CHECK_OBJECTS, serve_check);
}

static int ask_home(void *arg)
{
	struct home *home = arg;
	const uint32_t node = (uint32_t)(home - lone.homes);
	struct reason words = { "" };
	struct rpc call = { .req = &(struct nothing){ 0 }, .out = words.text, .out_cap = sizeof(words.text) - 1 };
	int is_sound;

	if (home->has_checked)
		return 0;
	is_sound = node_answers(node) ? rpc_call(node, OP_CHECK_OBJECTS, &call) : -EIO;
	if (!is_sound)
		lone.damage = words;
	home->has_checked = is_sound > 0;
	return home->has_checked ? 0 : -EIO;
}

static int await_check(void *arg, size_t node)
{
	struct home *home = &lone.homes[node];

	(void)arg;
	return home->has_checked ? 0 : group_commit_join(&home->checks, ask_home, home);
}

static int vouch(uint64_t ino)
{
	return ino_node(ino) < job.nr_nodes ? await_check(NULL, ino_node(ino)) : 0;
}

void rescue_distrust_objects(void)
{
	lone.homes = xcalloc(job.nr_nodes, sizeof(*lone.homes));
	object_vouch = vouch;
}

int rescue_check_objects(struct reason *why)
{
	if (!lone.homes)
		return check_as_home(NO_NODE, why);
	fiber_each(job.nr_nodes, WIDTH, await_check, NULL);
	lone.has_started = !*lone.damage.text;
	return lone.has_started ? 0 : reason_set(why, -EUCLEAN, "%s", lone.damage.text);
}
