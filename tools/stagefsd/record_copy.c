/* Each host keeps the job's record, so that stagectl works there when its own daemon, or the host of `up`, is dead. */
#include <string.h>

#include "fs/control/record.h"
#include "fs/control/startup.h"
#include "tools/stagefsd/node.h"

static json_t *ours;
static bool is_there;

static bool both_have(const json_t *record, const char *key)
{
	return json_equal(json_object_get(record, key), json_object_get(ours, key));
}

static void check_record(const struct tag *tag, json_t *record)
{
	const json_t *copier = json_object_get(record, "copied_by");

	if (tag_equal(tag, &node.tag)) {
		is_there = true;
		node.wrote_record |= copier != NULL;
	} else if (both_have(record, "job_id") ||
		   (copier && both_have(record, "mount") &&
		    !daemon_lives(daemon_name(tag, (uint32_t)json_integer_value(copier)).text))) {
		if (both_have(record, "job_id"))
			json_object_set(ours, RECORD_UNSUBMITTED, json_object_get(record, RECORD_UNSUBMITTED));
		/* This job has taken over that job's stores or mount point. */
		record_remove(tag);
	}
}

void node_leave_record(json_t *record, const json_t *table)
{
	json_t *nodes, *row;
	size_t n;

	/* Without a launcher, every node is on the host of `up`. */
	if (!json_is_string(json_object_get(record, "launcher")))
		return;
	ours = record;
	records_each(check_record);
	if (is_there)
		return;
	nodes = json_array();
	json_array_foreach(table, n, row)
		json_array_append_new(nodes,
				      json_pack("{s:s, s:b, s:I}", "host", json_get_word(row, "host"), "launched",
						n != job.self, "pid", (json_int_t)json_get_int(row, "pid")));
	json_object_set_new(record, "nodes", nodes);
	json_object_set_new(record, "copied_by", json_integer(job.self));
	node.wrote_record = record_write(&node.tag, record) == 0;
}
