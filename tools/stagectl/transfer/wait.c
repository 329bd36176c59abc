/* stagectl wait and cancel. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/text.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/transfer/watch.h"

enum {
	OPT_MOUNT,
	OPT_PROGRESS,
	OPT_JSON
};

static const struct command_option wait_options[] = {
	[OPT_MOUNT] = { "mount", "DIR", "the job; needed only if you have several on this host" },
	[OPT_PROGRESS] = { "progress", NULL, "print a line of progress now and then, even to a log" },
	[OPT_JSON] = { "json", NULL, "print an array with the result of each transfer" },
	{ 0 },
};

static const struct command_option cancel_options[] = {
	[OPT_MOUNT] = { "mount", "DIR", "the job; needed only if you have several on this host" },
	{ 0 },
};

static const char *mount;
static struct watcher settings = { .named = true };

static int take_option(size_t index, const char *value)
{
	if (index == OPT_MOUNT)
		mount = value;
	settings.progress |= index == OPT_PROGRESS;
	settings.json |= index == OPT_JSON;
	return 0;
}

/* Returns an exit status. */
static int prepare(int argc, char **argv, json_t *ids, struct job_handle **job_found)
{
	struct reason why;

	for (int i = 0; i < argc; i++) {
		uint64_t id;

		if (parse_count(argv[i], INT64_MAX, &id))
			return usage_error("'%s' is no transfer's ID, which is the number that --async prints",
					   argv[i]);
		json_array_append_new(ids, json_integer((json_int_t)id));
	}
	return job_find(mount, job_found, &why) ? failure("%s", why.text) : EXIT_DONE;
}

static int wait_for_all(struct job_handle *handle, const json_t *ids)
{
	json_t *results = settings.json ? json_array() : NULL;
	int status = EXIT_DONE;

	for (size_t i = 0; i < json_array_size(ids); i++) {
		struct watcher watcher = settings;
		struct reason why;
		int err = job_stream(handle, "transfer-wait", json_pack("{s:O}", "id", json_array_get(ids, i)),
				     watcher_event, &watcher, NULL, &why);

		watcher_clear_bar(&watcher);
		if (err)
			status = failure("%s", why.text);
		if (watcher_finish(&watcher, results))
			status = EXIT_FAILED;
	}
	if (results)
		json_print(stdout, results);
	json_decref(results);
	return status;
}

static int run_wait(int argc, char **argv)
{
	json_t *ids = json_array(), *reply = NULL;
	struct job_handle *handle = NULL;
	struct reason why;
	int status = prepare(argc, argv, ids, &handle);

	if (!status && !argc && job_request(handle, "transfer-unwaited", NULL, &reply, &why))
		status = failure("%s", why.text);
	if (!status)
		status = wait_for_all(handle, argc ? ids : json_object_get(reply, "ids"));
	if (json_get_bool(reply, "unheard"))
		status = failure("node 0 does not answer, so the transfers that it keeps cannot be waited for; repeat "
				 "the command of a stage-out to save what survives");
	json_decref(reply);
	json_decref(ids);
	return status;
}

static int cancel(struct job_handle *handle, json_t *id)
{
	struct reason why;
	json_t *reply;

	if (job_request(handle, "transfer-cancel", json_pack("{s:O}", "id", id), &reply, &why))
		return failure("%s", why.text);
	if (strcmp(json_get_word(reply, "state"), "cancelled") != 0)
		warning("transfer %" PRId64 " had already ended: %s", (int64_t)json_integer_value(id),
			json_get_word(reply, "state"));
	json_decref(reply);
	return EXIT_DONE;
}

static int run_cancel(int argc, char **argv)
{
	json_t *ids = json_array();
	struct job_handle *handle = NULL;
	const int refused = argc ? prepare(argc, argv, ids, &handle) : usage_error("cancel needs the ID of a transfer");
	int status = refused;

	for (size_t i = 0; !refused && i < json_array_size(ids); i++)
		status |= cancel(handle, json_array_get(ids, i));
	json_decref(ids);
	return status;
}

const struct command wait_command = {
	.name = "wait",
	.operands = "[OPTION]... [ID]...",
	.summary = "Wait for transfers that were started with --async",
	.details = "With no ID, covers every transfer that was not yet waited for, ended ones too.\n"
		   "Exits 1 if any of them did not succeed.\n",
	.examples = "  id=$(stagectl out --async /tmp/bb/step100 /lustre/run/step100)\n"
		    "  stagectl wait \"$id\"\n",
	.options = wait_options,
	.take_option = take_option,
	.run = run_wait,
};

const struct command cancel_command = {
	.name = "cancel",
	.operands = "[OPTION]... ID...",
	.summary = "Stop transfers, and clear their temporary files",
	.details = "Files that have arrived stay, and no target is left half written. A cancelled stage-out\n"
		   "counts as failed: 'stagectl down' keeps the stores until those files have been staged out.\n",
	.examples = "  stagectl cancel --mount /tmp/bb 3\n",
	.options = cancel_options,
	.take_option = take_option,
	.run = run_cancel,
};
