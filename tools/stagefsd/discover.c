/* What `up --resume` asks of a host before any node has its number: which stores are here, and does their job run? */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/base/paths.h"
#include "fs/control/lines.h"
#include "fs/control/startup.h"
#include "tools/stagefsd/find_stores.h"
#include "tools/stagefsd/folder.h"
#include "tools/stagefsd/node.h"

/* Another host's daemon does as well as one that is slower to answer. */
#define GREETING_NS (DISCOVER_NS / 3)

static struct daemon_id *daemons;
static size_t nr_daemons;

static void note_daemon(const struct daemon_id *id)
{
	daemons = xrealloc(daemons, (nr_daemons + 1) * sizeof(*daemons));
	daemons[nr_daemons++] = *id;
}

/* With {job} in --mount, the stores of another batch job's mount look like ours. */
static bool is_on_our_mount(const json_t *about, uint32_t number)
{
	char *pattern = json_get_bytes(about, "mount"), *typed = pattern_expand(pattern ? pattern : "", number, NULL);
	char *path = NULL;
	bool ours = path_follow(typed, NULL, &path) == 0 && node_has_mount(path, number);

	free(path);
	free(typed);
	free(pattern);
	return ours;
}

/* Returns the daemon's greeting, with its "tag", if it serves this store on our mount. */
static json_t *greet(const struct daemon_id *id, json_t *row)
{
	json_t *about = NULL;
	struct reason unused;

	if (id->node != json_get_int(row, "node") ||
	    neighbour_ask(daemon_name(&id->tag, id->node).text, "hello", NULL, GREETING_NS, &about, &unused) != 0)
		return NULL;
	if (json_equal(json_object_get(about, "job_id"), json_object_get(row, "job_id"))) {
		json_object_set_new(about, "tag", json_string(id->tag.text));
		/* The leader of a `down` still answers for a moment after its reply. */
		json_object_set_new(about, "is_ending",
				    json_boolean(json_get_bool(about, "stopping") && !json_get_bool(row, "in_use")));
		json_object_set_new(row, "in_use", json_true());
		if (is_on_our_mount(about, id->node))
			return about;
	}
	json_decref(about);
	return NULL;
}

static json_t *find_running(const json_t *rows)
{
	const int64_t deadline_ns = awake_ns() + DISCOVER_NS - GREETING_NS;
	json_t *about = NULL;

	nr_daemons = 0;
	if (json_array_size(rows))
		daemons_here(note_daemon);
	for (size_t i = 0; i < json_array_size(rows); i++)
		for (size_t k = 0; k < nr_daemons && !about && awake_ns() < deadline_ns; k++)
			about = greet(&daemons[k], json_array_get(rows, i));
	return about;
}

static void list_stores(json_t *answer)
{
	const int64_t deadline_ns = awake_ns() + DYING_NS;

	for (;;) {
		json_t *rows = stores_list(true), *running = find_running(rows);
		const bool is_dying = running ? json_get_bool(running, "is_ending")
					      : json_get_bool(json_array_get(rows, 0), "in_use");

		json_object_set_new(answer, "kept", rows);
		json_object_set_new(answer, "running", running ? running : json_null());
		if (!is_dying || awake_ns() >= deadline_ns)
			return;
		usleep(DYING_POLL_US);
	}
}

int order_discover(const json_t *order, json_t *answer, struct reason *why)
{
	int err = node_learn(order, why);
	struct reason cause;

	if (!err)
		err = node_path(OPTION_MOUNT, node.options.text[OPTION_MOUNT], &job.mount_path, why);
	if (err)
		return err;
	/* That is no failure yet: with {node} in --store, this host's may lie under another number. */
	if (folder_choose_bases(NULL, &cause) != 0)
		json_object_set_new(answer, "store_error", json_bytes(cause.text));
	else
		json_object_set_new(answer, "store", json_bytes(node.store_bases[0]));
	list_stores(answer);
	/* For a rebuild. Whoever starts a daemon reports a failure. */
	node_list_addresses(answer, &cause);
	/* It may be a running node's, and so not ours to remove if the start is undone. */
	free(job.mount_path);
	job.mount_path = NULL;
	return 0;
}

int order_ask(const json_t *order, json_t *answer, struct reason *why)
{
	json_t *reply = NULL;
	struct tag tag;
	int err;

	if (!tag_parse(json_get_word(order, "tag"), &tag))
		return reason_set(why, -EPROTO, "stagefsd did not understand stagectl");
	err = neighbour_ask(daemon_name(&tag, (uint32_t)json_get_int(order, "node")).text,
			    json_get_word(order, "command"), json_incref(json_object_get(order, "args")),
			    options_timeout_ns(&node.options) + 2 * NS_PER_S, &reply, why);
	json_object_update(answer, reply);
	json_decref(reply);
	return err;
}
