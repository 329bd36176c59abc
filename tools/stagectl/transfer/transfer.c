/* stagectl in and out: hands the transfer to the job, and watches it. The daemons do the copying. */
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/control/jobs.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/transfer/options.h"
#include "tools/stagectl/transfer/unsubmitted.h"
#include "tools/stagectl/transfer/watch.h"

/* Of paths in one request. Even if every byte needs an escape, that fits a message between nodes. */
#define REQUEST_BYTES (256 * KIB)
#define PAIR_OVERHEAD_BYTES 16
#define MOST_TRIES 8
#define PAUSE_US 500000

static struct transfer_args typed;
static struct job_handle *volatile watched_job;
static volatile sig_atomic_t interrupted;

static bool saves_results(const struct pair_list *list)
{
	return list->has_out && !typed.given[OPT_DRY_RUN] && !json_get_bool(typed.spec, "early");
}

/* The request that carries the next pairs. */
static json_t *next_request(const struct pair_list *list, size_t *sent, int64_t id)
{
	json_t *pairs = json_array();
	json_t *args = json_pack("{s:I, s:o, s:b}", "id", (json_int_t)id, "pairs", pairs, "out", saves_results(list));

	for (size_t bytes = 0; *sent < list->count && bytes < REQUEST_BYTES; ++*sent) {
		const struct typed_pair *pair = &list->pairs[*sent];

		json_array_append_new(pairs, json_pack("{s:o, s:o, s:i}", "source", json_bytes(pair->source), "target",
						       json_bytes(pair->target), "flags", (int)pair->flags));
		bytes += strlen(pair->source) + strlen(pair->target) + PAIR_OVERHEAD_BYTES;
	}
	if (!id)
		json_object_set(args, "options", typed.spec);
	json_object_set_new(args, "start", json_boolean(*sent == list->count));
	return args;
}

/* Sends all pairs but the last few, and gives the request that has those and starts the transfer. */
static int send_pairs(const struct pair_list *list, json_t **args, struct reason *why)
{
	size_t sent = 0;

	for (*args = next_request(list, &sent, 0); sent < list->count;) {
		json_t *reply;
		const int err = job_request(list->job, "transfer-add", *args, &reply, why);

		if (err)
			return err;
		*args = next_request(list, &sent, json_get_int(reply, "id"));
		json_decref(reply);
	}
	return 0;
}

static json_t *failed_pair(const char *source, unsigned int flags)
{
	return json_pack("{s:o, s:s, s:i}", "source", json_bytes(source), "target", "/", "flags", (int)flags);
}

/* For a stage-out that the job may not have recorded. A manifest may be too long to keep. */
static json_t *unsubmitted_request(const struct pair_list *list, const char *why)
{
	static const char *const choices[] = { "mount", "rules", "manifest", "dereference" };
	json_t *pairs = json_array(), *chosen = json_object();

	for (size_t i = 0; i < ARRAY_SIZE(choices); i++)
		json_object_set(chosen, choices[i], json_object_get(typed.spec, choices[i]));
	if (typed.manifest)
		json_array_append_new(pairs, failed_pair("/", PAIR_OUT | PAIR_UNKNOWN));
	for (size_t i = 0; !typed.manifest && i < list->count; i++)
		json_array_append_new(pairs, failed_pair(list->pairs[i].source, list->pairs[i].flags));
	return json_pack("{s:o, s:o, s:o, s:b, s:b}", "options", chosen, "pairs", pairs, "refusal", json_bytes(why),
			 "start", true, "follow", true);
}

static void keep_unsubmitted(const struct pair_list *list, const struct reason *why)
{
	if (saves_results(list))
		unsubmitted_add(list->job, unsubmitted_request(list, why->text));
}

/* Following the paths may wait for a node as long as the timeout, and the command may be ended meanwhile. */
static void announce(int argc, char **argv)
{
	struct pair_list list = { 0 };

	for (int i = 0; i < argc - 1; i++)
		pairs_add_unresolved(&list, argv[i]);
	if (saves_results(&list)) {
		transfer_complete_spec(&typed, &list);
		unsubmitted_announce(list.job, unsubmitted_request(&list, "it was ended before it could start"));
	}
	pairs_clear(&list);
}

/* Whether a living daemon says that the leader is lost, so that a stage-out starts over under a new one. */
static bool starts_over(const struct pair_list *list, int err)
{
	if (err != -EHOSTDOWN || !list->job->connection.open || !saves_results(list) || interrupted)
		return false;
	/* Daemons often die together, and then a resume does better than a salvage. */
	usleep(PAUSE_US);
	json_object_set_new(typed.spec, "again", json_true());
	return true;
}

/* Hanging up is what stops the transfer, as it does when this process is killed. A second signal ends the process. */
static void interrupt(int signal_number)
{
	const int saved_errno = errno, null = open("/dev/null", O_RDONLY | O_CLOEXEC);

	(void)signal_number;
	if (!interrupted && watched_job->connection.open)
		dup2(null, watched_job->connection.read_fd);
	interrupted = true;
	close(null);
	errno = saved_errno;
}

static void on_event(void *arg, json_t *event)
{
	static const int signals[] = { SIGINT, SIGTERM };

	watcher_event(arg, event);
	if (json_object_get(event, "started"))
		unsubmitted_withdraw();
	for (size_t i = 0; json_object_get(event, "started") && i < ARRAY_SIZE(signals); i++) {
		const struct sigaction action = { .sa_handler = interrupt, .sa_flags = SA_RESETHAND | SA_RESTART };
		struct sigaction before;

		if (!sigaction(signals[i], NULL, &before) && before.sa_handler != SIG_IGN)
			sigaction(signals[i], &action, NULL);
	}
}

static int start_and_follow(const struct pair_list *list, struct watcher *watcher, struct reason *why)
{
	json_t *args;
	const int err = send_pairs(list, &args, why);

	if (err)
		return err;
	json_object_set_new(args, "follow", json_true());
	return job_stream(list->job, "transfer-add", args, on_event, watcher, NULL, why);
}

static int follow_again(struct job_handle *handle, struct watcher *watcher, size_t notes_of_others, struct reason *why)
{
	watcher->notes_to_skip = watcher->notes_shown - notes_of_others;
	return job_stream(handle, "transfer-wait",
			  json_pack("{s:I, s:b}", "id", (json_int_t)watcher->id, "owner", !interrupted), watcher_event,
			  watcher, NULL, why);
}

/* If the daemon that was asked is lost, another tells how the transfer goes on. */
static int see_through(const struct pair_list *list, struct watcher *watcher, struct reason *why)
{
	int err = start_and_follow(list, watcher, why);
	size_t notes_of_others = 0;

	for (int tries = 0; err == -EHOSTDOWN && tries < MOST_TRIES; tries++) {
		struct reason first = *why;

		if (!list->job->connection.open && watcher->id) {
			if (interrupted) {
				watcher_clear_bar(watcher);
				notice("stopping; interrupt again to leave at once");
			}
			err = follow_again(list->job, watcher, notes_of_others, why);
			if (list->job->unreachable)
				return reason_set(why, err, "%s", first.text);
		} else if (starts_over(list, err)) {
			watcher_clear_bar(watcher);
			if (watcher->id)
				warning("the node that led transfer %" PRId64
					" does not answer: starting over without it",
					watcher->id);
			notes_of_others = watcher->notes_shown;
			err = start_and_follow(list, watcher, why);
		}
	}
	return err;
}

static int run_in_foreground(const struct pair_list *list)
{
	struct watcher watcher = { .progress = typed.given[OPT_PROGRESS],
				   .json = typed.given[OPT_JSON],
				   .dry_run = typed.given[OPT_DRY_RUN] };
	struct reason why;
	int err, status;

	watched_job = list->job;
	err = see_through(list, &watcher, &why);
	if (err && !watcher.id)
		keep_unsubmitted(list, &why);
	if (err) {
		watcher_clear_bar(&watcher);
		json_decref(watcher.latest);
		watcher.latest = NULL;
	}
	status = watcher_finish(&watcher, NULL);
	return err ? failure("%s", why.text) : status;
}

/* The job must know of a stage-out that was refused, or `down` would remove what it was to save. */
static void report_refusal(struct pair_list *list, const struct reason *refusal)
{
	struct reason why;
	json_t *args;
	int err;

	if (!saves_results(list))
		return;
	transfer_complete_spec(&typed, list);
	err = send_pairs(list, &args, &why);
	if (!err) {
		json_object_set_new(args, "refusal", json_bytes(refusal->text));
		json_object_set_new(args, "follow", json_true());
		err = job_request(list->job, "transfer-add", args, NULL, &why);
	}
	if (err)
		keep_unsubmitted(list, refusal);
}

/* In a job script, a target that is missing or empty is most often a variable that was not set. */
static void report_usage_error(int argc, char **argv)
{
	struct pair_list list = { 0 };
	struct reason unused;

	for (int i = 0; i < argc - (argc > 1); i++)
		pairs_add(&list, argv[i], "", DIRECTION_OUT, false, 0, &unused);
	report_refusal(&list, &(struct reason){ "the command line was wrong" });
	pairs_clear(&list);
}

static int run_in_background(const struct pair_list *list)
{
	json_t *args, *reply = NULL;
	struct reason why;
	int err, tries = 0;

	do {
		err = send_pairs(list, &args, &why);
		if (!err)
			err = job_request(list->job, "transfer-add", args, &reply, &why);
	} while (tries++ < MOST_TRIES && starts_over(list, err));
	if (err) {
		keep_unsubmitted(list, &why);
		return failure("%s", why.text);
	}
	if (typed.given[OPT_JSON])
		json_print(stdout, reply);
	else
		printf("%" PRId64 "\n", json_get_int(reply, "id"));
	json_decref(reply);
	return EXIT_DONE;
}

static int start(struct pair_list *list)
{
	transfer_complete_spec(&typed, list);
	/* Earlier failed stage-outs go first, so that this one can clear them. */
	if (saves_results(list))
		unsubmitted_deliver(list->job);
	return typed.given[OPT_ASYNC] ? run_in_background(list) : run_in_foreground(list);
}

static int run_transfer(enum direction direction, int argc, char **argv)
{
	struct pair_list list = { 0 };
	struct reason refusal = { "" };
	int status = transfer_check(&typed, direction, argc, argv);

	if (status && direction == DIRECTION_OUT)
		report_usage_error(argc, argv);
	if (status)
		return status;
	if (direction == DIRECTION_OUT)
		announce(argc, argv);
	jobs_want_stand_ins =
		direction == DIRECTION_OUT && !typed.given[OPT_DRY_RUN] && !json_get_bool(typed.spec, "early");
	transfer_gather_pairs(&typed, direction, argc, argv, &list, &refusal);
	if (refusal.text[0]) {
		report_refusal(&list, &refusal);
		status = EXIT_FAILED;
	} else if (!list.count && direction == DIRECTION_OUT) {
		status = failure("the manifest %s names no files, so nothing was staged out", typed.manifest);
	} else if (!list.count) {
		warning("%s names no files: nothing to do", typed.manifest);
	} else {
		status = start(&list);
	}
	unsubmitted_withdraw();
	pairs_clear(&list);
	return status;
}

static int run_in(int argc, char **argv)
{
	return run_transfer(DIRECTION_IN, argc, argv);
}

static int run_out(int argc, char **argv)
{
	return run_transfer(DIRECTION_OUT, argc, argv);
}

int stage_out_unsaved(char *mount, char *target)
{
	json_object_set_new(transfer_spec(&typed), "unsaved_only", json_true());
	return run_out(2, (char *[]){ mount, target, NULL });
}

/* The lines of a manifest that stage in wait for the end. */
static void drop_stage_ins(struct pair_list *list)
{
	size_t kept = 0;

	for (size_t i = 0; i < list->count; i++) {
		const struct typed_pair pair = list->pairs[i];

		list->pairs[i] = (struct typed_pair){ 0 };
		if (pair.flags & PAIR_OUT) {
			list->pairs[kept++] = pair;
		} else {
			free(pair.source);
			free(pair.target);
		}
	}
	list->count = kept;
}

enum pass_result stage_out_early(const struct transfer_args *args, int argc, char **argv)
{
	struct pair_list list = { 0 };
	struct watcher watcher = { 0 };
	struct reason why = { "" };

	typed = *args;
	transfer_gather_pairs(&typed, DIRECTION_OUT, argc, argv, &list, &why);
	drop_stage_ins(&list);
	if (!why.text[0] && list.count) {
		transfer_complete_spec(&typed, &list);
		watched_job = list.job;
		/* `run` itself tells of a lost node. */
		if (start_and_follow(&list, &watcher, &why) == -EINVAL)
			failure("%s", why.text);
	}
	pairs_clear(&list);
	if (json_get_int(watcher.latest, "failed"))
		return PASS_FAILED;
	return json_get_int(watcher.latest, "skipped") ? PASS_HELD_BACK : PASS_DONE;
}

static int take_option(size_t index, const char *value)
{
	return transfer_take_option(&typed, index, value);
}

static bool is_only_for_out(size_t index)
{
	return index == OPT_REMOVE || index == OPT_DELETE || index == OPT_MAX_WRITERS;
}

static bool is_only_for_in(size_t index)
{
	return index == OPT_PLACE || index == OPT_REPLICATE;
}

#define SHAPE                                                                                                   \
	"With one SRC, DST becomes a copy of it; a single file goes inside DST if that is a directory\n"        \
	"or ends in '/'. Several go inside DST. Nothing at DST is deleted, except by out --delete. Repeating\n" \
	"the command copies only what is missing or changed.\n"

const struct command in_command = {
	.name = "in",
	.operands = "[OPTION]... SRC... DST",
	.summary = "Copy files and trees into a mount, on all nodes at once",
	.details = SHAPE,
	.examples = "  stagectl in /lustre/case1 /tmp/bb/case1\n"
		    "  stagectl in --place block:48 --into /lustre/init/*.pe* /tmp/bb/init\n",
	.options = transfer_options,
	.take_option = take_option,
	.hides_option = is_only_for_out,
	.run = run_in,
};

const struct command out_command = {
	.name = "out",
	.operands = "[OPTION]... SRC... DST",
	.summary = "Copy files and trees out of a mount, on all nodes at once",
	.details = SHAPE "Exit status 0 means that every byte is on stable storage, under its name.\n",
	.examples = "  stagectl out --verify /tmp/bb/case1 /lustre/results\n"
		    "  stagectl out --async --remove --atomic --backup /tmp/bb/ckpt /lustre/ckpt\n",
	.options = transfer_options,
	.take_option = take_option,
	.hides_option = is_only_for_in,
	.run = run_out,
};
