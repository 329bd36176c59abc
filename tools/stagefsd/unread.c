/*
 * The report's list of what was staged in and never opened for reading. The node that is asked gathers what all nodes
 * have opened, and gives the sum to each; each then judges the files that it has staged in.
 */
#include <stdlib.h>

#include "fs/cluster/inputs.h"
#include "fs/control/server.h"
#include "fs/meta/inode.h"
#include "staging/common/path.h"
#include "tools/stagefsd/node.h"

#define ASKED_AT_ONCE 64
#define BLOCKS_A_MESSAGE 16384
#define NR_NAMED 20
#define INPUTS_PER_TURN 65536

/* Each block is two numbers. */
static json_t *blocks_from(size_t first)
{
	json_t *numbers = json_array();
	const struct inode_block *block;

	for (size_t i = first; i - first < BLOCKS_A_MESSAGE && (block = inputs_opened(i)); i++) {
		json_array_append_new(numbers, json_integer((json_int_t)block->first));
		json_array_append_new(numbers, json_integer(block->bits));
	}
	return numbers;
}

/* Returns how many they are. */
static size_t merge_blocks(const json_t *numbers)
{
	for (size_t i = 0; i + 1 < json_array_size(numbers); i += 2)
		inputs_merge((struct inode_block){ (uint64_t)json_integer_value(json_array_get(numbers, i)),
						   (uint32_t)json_integer_value(json_array_get(numbers, i + 1)) });
	return json_array_size(numbers) / 2;
}

/* Takes "blocks" in, or else gives its own "from" that one on. */
static int serve_opened(struct control_call *call, json_t *args, json_t *reply)
{
	(void)call;
	if (!merge_blocks(json_object_get(args, "blocks")))
		json_object_set_new(reply, "blocks", blocks_from((size_t)json_get_int(args, "from")));
	return json_object_set_new(reply, "restarted_ns", json_integer(inode_reopened_ns()));
}

static bool is_among_largest(const json_t *largest, int64_t bytes)
{
	return json_array_size(largest) < NR_NAMED ||
	       bytes > json_get_int(json_array_get(largest, NR_NAMED - 1), "bytes");
}

/* Takes the row over. */
static void rank(json_t *largest, json_t *row)
{
	size_t place = json_array_size(largest);

	while (place && json_get_int(json_array_get(largest, place - 1), "bytes") < json_get_int(row, "bytes"))
		place--;
	json_array_insert_new(largest, place, row);
	json_array_remove(largest, NR_NAMED);
}

/* Of the files that were staged in "since_ns". */
static int serve_unread(struct control_call *call, json_t *args, json_t *reply)
{
	const int64_t since_ns = json_get_int(args, "since_ns");
	json_int_t files = 0, bytes = 0;
	json_t *largest = json_array();
	const struct input *input;

	(void)call;
	for (size_t i = 0; (input = inputs_staged(i)); i++) {
		const bool is_unread = input->staged_ns >= since_ns && !inputs_was_opened(input->ino);

		files += is_unread;
		bytes += is_unread ? (json_int_t)input->bytes : 0;
		if (is_unread && is_among_largest(largest, (int64_t)input->bytes)) {
			char *path = path_join(input->dir, input->name);

			rank(largest,
			     json_pack("{s:o, s:I}", "path", json_bytes(path), "bytes", (json_int_t)input->bytes));
			free(path);
		}
		if (i % INPUTS_PER_TURN == INPUTS_PER_TURN - 1)
			fiber_yield();
	}
	json_object_set_new(reply, "files", json_integer(files));
	json_object_set_new(reply, "bytes", json_integer(bytes));
	return json_object_set_new(reply, "largest", largest);
}

struct unread {
	int64_t restarted_ns; /* a daemon has forgotten what was opened before */
	json_int_t files, bytes;
	json_t *largest;
};

/* Takes `args` over. */
static int ask(size_t n, const char *name, json_t *args, json_t **reply)
{
	const int err = control_ask((uint32_t)n, name, args, reply, NULL);

	json_decref(args);
	return err;
}

static int gather_opened(void *arg, size_t n)
{
	struct unread *unread = arg;

	for (size_t from = 0, count = BLOCKS_A_MESSAGE; count == BLOCKS_A_MESSAGE; from += count) {
		json_t *said;
		const int err = ask(n, "node-opened", json_pack("{s:I}", "from", (json_int_t)from), &said);

		if (err)
			return err;
		count = merge_blocks(json_object_get(said, "blocks"));
		unread->restarted_ns = MAX(unread->restarted_ns, json_get_int(said, "restarted_ns"));
		json_decref(said);
	}
	return 0;
}

static int gather_unread(void *arg, size_t n)
{
	struct unread *unread = arg;
	json_t *said, *row;
	size_t i;
	int err = 0;

	for (size_t from = 0; !err && n != job.self && inputs_opened(from); from += BLOCKS_A_MESSAGE)
		err = ask(n, "node-opened", json_pack("{s:o}", "blocks", blocks_from(from)), NULL);
	if (!err)
		err = ask(n, "node-unread", json_pack("{s:I}", "since_ns", (json_int_t)unread->restarted_ns), &said);
	if (err)
		return err;
	unread->files += json_get_int(said, "files");
	unread->bytes += json_get_int(said, "bytes");
	json_array_foreach(json_object_get(said, "largest"), i, row)
		rank(unread->largest, json_incref(row));
	json_decref(said);
	return 0;
}

json_t *unread_gather(void)
{
	struct unread unread = { .largest = json_array() };

	if (!fiber_each(job.nr_nodes, ASKED_AT_ONCE, gather_opened, &unread) &&
	    !fiber_each(job.nr_nodes, ASKED_AT_ONCE, gather_unread, &unread))
		return json_pack("{s:I, s:I, s:o}", "files", unread.files, "bytes", unread.bytes, "largest",
				 unread.largest);
	json_decref(unread.largest);
	return json_null();
}

void unread_init(void)
{
	control_serve("node-opened", serve_opened);
	control_serve("node-unread", serve_unread);
}
