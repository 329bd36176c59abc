/*
 * An object that ends early reads as a hole, so the loss of a data file would be served as zeros. Only a file's home
 * knows how long each object was. So at a resume every home sends those lengths to the owners, which compare.
 *
 * A node that returns to a running job serves no object before its home has done so. Damage that is found during the
 * start fails the start. What is found later, since the home was out of reach, gives those files EIO.
 */
#include "fs/node/object_check.h"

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
#include "fs/storage/gaps.h"
#include "fs/storage/object_table.h"
#include "fs/storage/write_error.h"

#define BATCH 8192
#define WIDTH 32

struct expected {
	uint64_t ino, length;
	uint32_t volume, generation;
	uint32_t is_backed, unused;
};

struct object_check {
	uint32_t only_node;	      /* or NO_NODE */
	struct expected batch[BATCH]; /* by the owner's node, once sorted */
	size_t count;
	size_t starts[BATCH + 1]; /* of each node's rows, and then their end */
	bool *is_silent;	  /* by node */
	struct reason *why;
};

struct home_check {
	bool has_checked;
	struct group_commit checks;
};

/* Of a node that returns to a running job. */
static struct {
	struct home_check *homes;
	bool has_started;
	struct reason damage;
} rejoin;

/* How long the volume's object must be at least. A cache gives chunks up, and their object with the last of them. */
static int least_length(const struct inode *inode, const struct owner *owner, uint64_t *length)
{
	struct extent extent;
	int err;

	*length = owner->vacant ? 0 : MIN(owner->length, inode->attr.size);
	if (!job.backing_path)
		return 0;
	extent.first = chunks_for(*length);
	while (!(err = chunkmap_find_before(inode, extent.first, &extent)) && extent.volume != owner->volume)
		;
	*length = err ? 0 : MIN(*length, extent.end * CHUNK_BYTES);
	return unless_absent(err);
}

/* Gives a length of 0 if there need be no object. */
static int expect(uint64_t ino, uint32_t volume, struct inode *inode, struct expected *expected)
{
	struct owner owner;
	int err = inode_get(ino, inode);

	*expected = (struct expected){ .ino = ino, .volume = volume };
	if (err || !inode->attr.nlink)
		return err == -ESTALE ? 0 : err;
	expected->generation = inode->attr.generation;
	expected->is_backed = (inode->flags & INODE_BACKED) != 0;
	err = owner_get(ino, volume, &owner);
	return err ? unless_absent(err) : least_length(inode, &owner, &expected->length);
}

/* Fills the batch. Returns -ENOENT if it is the last. */
static int collect(struct object_check *check, struct db_key *from)
{
	int err = 0;

	check->count = 0;
	for (size_t i = 0; i < BATCH && !err; i++) {
		struct expected *row = &check->batch[check->count];
		struct db_bytes key, value;
		struct inode inode;
		uint64_t ino;
		uint32_t volume;

		err = db_seek(DB_OWNERS, DB_BYTES(*from), &key, &value);
		if (err)
			break;
		ino = db_key_first(key);
		volume = (uint32_t)db_key_second(key);
		*from = db_key(ino, volume + 1ULL);
		if (check->only_node != NO_NODE && check->only_node != volume_node(volume))
			continue;
		err = expect(ino, volume, &inode, row);
		check->count += !err && row->length;
	}
	return err;
}

static int fail_to_read(const struct object_check *check, int err)
{
	return reason_set(check->why, err,
			  "cannot read the database of the store %s; 'stagectl rescue' copies out what is intact",
			  job.store_path);
}

/* Returns 0 if the file has been truncated or removed meanwhile. */
static int name_damage(const struct object_check *check, const struct expected *sent, const char *words)
{
	const uint32_t node = volume_node(sent->volume);
	struct expected now;
	struct inode inode;
	const int err = expect(sent->ino, sent->volume, &inode, &now);

	if (err)
		return fail_to_read(check, err);
	if (now.generation != sent->generation || now.length < sent->length)
		return 0;
	return reason_set(check->why, -EUCLEAN,
			  "the store of node %u (%s) is damaged: %s, and should hold %" PRIu64 " bytes of the file "
			  "'%s'; 'stagectl rescue' copies out what is intact",
			  node, job.nodes[node].host, words, sent->length, inode.name);
}

static int ask_owner(void *arg, size_t i)
{
	struct object_check *check = arg;
	const struct expected *rows = &check->batch[check->starts[i]];
	const size_t count = check->starts[i + 1] - check->starts[i];
	const uint32_t node = volume_node(rows->volume);
	int err = 0;

	for (size_t done = 0; !err && done < count && !check->is_silent[node];) {
		struct reason words = { "" };
		struct rpc call = { .req = &(struct nothing){ 0 },
				    .in = rows + done,
				    .in_len = (count - done) * sizeof(*rows),
				    .out = words.text,
				    .out_cap = sizeof(words.text) - 1 };
		int nr_sound = rpc_call(node, OP_CHECK_OBJECTS, &call);

		if (nr_sound < 0) {
			log_warning("node %u has not checked its data files: %s", node, strerror(-nr_sound));
			check->is_silent[node] = true;
			break;
		}
		done += (size_t)nr_sound;
		if (done < count)
			err = name_damage(check, &rows[done++], words.text);
	}
	return err;
}

static int by_node_and_inode(const void *one, const void *other)
{
	const struct expected *a = one, *b = other;
	const uint32_t x = volume_node(a->volume), y = volume_node(b->volume);

	return x != y ? (x > y) - (x < y) : (a->ino > b->ino) - (a->ino < b->ino);
}

static int check_batch(struct object_check *check)
{
	size_t nr_nodes = 0;

	qsort(check->batch, check->count, sizeof(*check->batch), by_node_and_inode);
	for (size_t i = 0; i < check->count; i++)
		if (!i || volume_node(check->batch[i - 1].volume) != volume_node(check->batch[i].volume))
			check->starts[nr_nodes++] = i;
	check->starts[nr_nodes] = check->count;
	fiber_yield();
	return fiber_each(nr_nodes, WIDTH, ask_owner, check);
}

static int check_as_home(uint32_t only_node, struct reason *why)
{
	struct object_check *check = xmalloc(sizeof(*check));
	struct db_key from = db_key(0, 0);
	int err = 0;

	check->only_node = only_node;
	check->is_silent = xcalloc(job.nr_nodes, sizeof(bool));
	check->why = why;
	for (int collected = 0; !collected && !err;) {
		collected = collect(check, &from);
		err = unless_absent(collected) ? fail_to_read(check, collected) : check_batch(check);
	}
	if (!err && only_node != NO_NODE && check->is_silent[only_node])
		err = -EIO;
	free(check->is_silent);
	free(check);
	return err;
}

static bool object_is_sound(const struct expected *expected, struct reason *words)
{
	const uint32_t disk = volume_disk(expected->volume);
	char path[PATH_MAX];
	struct stat file;

	if (disk >= job.nr_disks || !disk_path(disk, expected->ino, path, sizeof(path)))
		return true;
	if (lstat(path, &file))
		return reason_set(words, false, "its data file %s %s", path,
				  errno == ENOENT ? "is missing" : "cannot be read");
	return (S_ISREG(file.st_mode) && (uint64_t)file.st_size >= expected->length) ||
	       reason_set(words, false, "its data file %s has %lld bytes", path, (long long)file.st_size);
}

/* One that was only cached may have changed in the backing directory meanwhile. */
static bool take_back(const struct expected *expected, struct reason *words)
{
	return job_is_mirrored() && !expected->is_backed &&
	       disk_take_back(volume_disk(expected->volume), expected->ino) && object_is_sound(expected, words);
}

static size_t count_sound(const struct expected *rows, size_t count, struct reason *words)
{
	size_t nr_sound = 0;

	for (;; nr_sound++) {
		blocking_begin(BLOCKING_LONG);
		while (nr_sound < count && object_is_sound(&rows[nr_sound], words))
			nr_sound++;
		blocking_end();
		if (nr_sound == count || !(take_back(&rows[nr_sound], words) ||
					   gaps_exist(rows[nr_sound].ino, volume_disk(rows[nr_sound].volume))))
			return nr_sound;
	}
}

static void mark_damaged(const struct expected *row)
{
	struct object *object = object_take(row->ino, volume_disk(row->volume));

	write_error_tampered(object, "shortened or deleted");
	object_put(object);
}

/*
 * Returns whether the damage can be left to give EIO. A second copy lacks what was only cached, and one that has lost
 * a file is still all that is left of the others.
 */
static bool put_up_with(const struct expected *row, uint32_t home)
{
	if (job_is_mirrored() && row->is_backed)
		return !gaps_add(row->ino, volume_disk(row->volume), (struct span){ 0, FILE_MAX_BYTES });
	if (!job.epoch && !job.stands_in && (!rejoin.has_started || rejoin.homes[home].has_checked))
		return false;
	mark_damaged(row);
	return true;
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

	while (done < count && put_up_with(&rows[done], call->from)) {
		done++;
		done += count_sound(rows + done, count - done, &words);
	}
	call->out_len = MIN(strlen(words.text), call->out_cap);
	if (call->out_len)
		memcpy(call->out, words.text, call->out_len);
	return err == -EIO ? err : (int)done;
}

void object_check_serve(void)
{
	rpc_serve(OP_CHECK_OBJECTS, serve_check);
}

static int ask_home(void *arg)
{
	struct home_check *home = arg;
	const uint32_t node = (uint32_t)(home - rejoin.homes);
	struct reason words = { "" };
	struct rpc call = { .req = &(struct nothing){ 0 }, .out = words.text, .out_cap = sizeof(words.text) - 1 };
	int is_sound;

	if (home->has_checked)
		return 0;
	is_sound = node_answers(node) ? rpc_call(node, OP_CHECK_OBJECTS, &call) : -EIO;
	if (!is_sound)
		rejoin.damage = words;
	home->has_checked = is_sound > 0;
	return home->has_checked ? 0 : -EIO;
}

static int await_check(void *arg, size_t node)
{
	struct home_check *home = &rejoin.homes[node];

	(void)arg;
	return home->has_checked ? 0 : group_commit_join(&home->checks, ask_home, home);
}

static int vouch(uint64_t ino)
{
	return ino_node(ino) < job.nr_nodes ? await_check(NULL, ino_node(ino)) : 0;
}

void object_check_require(void)
{
	rejoin.homes = xcalloc(job.nr_nodes, sizeof(*rejoin.homes));
	object_vouch = vouch;
}

int object_check_run(struct reason *why)
{
	if (!rejoin.homes)
		return check_as_home(NO_NODE, why);
	fiber_each(job.nr_nodes, WIDTH, await_check, NULL);
	rejoin.has_started = !*rejoin.damage.text;
	return rejoin.has_started ? 0 : reason_set(why, -EUCLEAN, "%s", rejoin.damage.text);
}
