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

#define ASKED_AT_ONCE 128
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

/* Takes `args` over. Returns whether all nodes have replied. */
static bool ask_all(struct control_group *group, const char *name, json_t *args)
{
	control_ask_all(group, name, args);
	json_decref(args);
	return !group->nr_lost && !json_array_size(group->errors);
}

/* A daemon has forgotten what was opened before `restarted_ns`. */
static bool gather_opened(struct control_group *group, json_int_t *restarted_ns)
{
	for (size_t from = 0, most = BLOCKS_A_MESSAGE; most == BLOCKS_A_MESSAGE; from += BLOCKS_A_MESSAGE) {
		most = 0;
		for (uint32_t first = 0, end; first < job.nr_nodes; first = end) {
			json_t *args = json_pack("{s:I}", "from", (json_int_t)from);

			end = MIN(first + ASKED_AT_ONCE, job.nr_nodes);
			control_ask_range(group, first, end, "node-opened", args);
			json_decref(args);
			for (uint32_t n = first; n < end; n++) {
				json_t *said = group->replies[n];
				const size_t count = merge_blocks(json_object_get(said, "blocks"));

				if (!said)
					return false;
				most = MAX(most, count);
				*restarted_ns = MAX(*restarted_ns, json_get_int(said, "restarted_ns"));
				json_object_clear(said);
			}
		}
	}
	return true;
}

static bool spread_opened(struct control_group *group)
{
	for (size_t from = 0; job.nr_nodes > 1 && inputs_opened(from); from += BLOCKS_A_MESSAGE)
		if (!ask_all(group, "node-opened", json_pack("{s:o}", "blocks", blocks_from(from))))
			return false;
	return true;
}

static json_t *sum_unread(const struct control_group *group)
{
	json_t *largest = json_array(), *row;
	json_int_t files = 0, bytes = 0;
	size_t i;

	for (uint32_t n = 0; n < job.nr_nodes; n++) {
		files += json_get_int(group->replies[n], "files");
		bytes += json_get_int(group->replies[n], "bytes");
		json_array_foreach(json_object_get(group->replies[n], "largest"), i, row)
			rank(largest, json_incref(row));
	}
	return json_pack("{s:I, s:I, s:o}", "files", files, "bytes", bytes, "largest", largest);
}

json_t *unread_gather(void)
{
	struct control_group group = control_group_begin();
	json_int_t restarted_ns = 0;
	const bool is_known = gather_opened(&group, &restarted_ns) && spread_opened(&group) &&
			      ask_all(&group, "node-unread", json_pack("{s:I}", "since_ns", restarted_ns));
	json_t *unread = is_known ? sum_unread(&group) : json_null();

	control_group_end(&group);
	return unread;
}

void unread_init(void)
{
	control_serve("node-opened", serve_opened);
	control_serve("node-unread", serve_unread);
}
