/* `stagectl rescue`: its options, and what it prints. staging/rescue does the work. */
#include "staging/rescue/rescue.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/base/text.h"
#include "fs/cluster/batch.h"
#include "fs/cluster/options.h"
#include "tools/stagectl/command.h"

#define RANGES_SHOWN 3

enum {
	TAKE_HOSTS,
	TAKE_LAUNCHER,
	TAKE_FAN_OUT,
	TAKE_TIMEOUT,
	TAKE_JOB,
	TAKE_OVERWRITE,
	TAKE_JSON,
};

static const struct command_option options[] = {
	[TAKE_HOSTS] = { "hosts", "LIST",
			 "read the stores on these hosts: a,b or n[01-16,20] or @FILE;\nDST must be on a file system "
			 "that they share with this one" },
	[TAKE_LAUNCHER] = { "launcher", "WORDS", "as for 'up' (default: srun in a Slurm job, else ssh)" },
	[TAKE_FAN_OUT] = { "fan-out", "N|all", "as for 'up'" },
	[TAKE_TIMEOUT] = { "start-timeout", "TIME", "go on without a host that is silent for so long (default: 20s)" },
	[TAKE_JOB] = { "job", "ID", "take only the stores of the job whose ID starts so" },
	[TAKE_OVERWRITE] = { "overwrite", NULL, "replace what is in DST, and keep no copy of it" },
	[TAKE_JSON] = { "json", NULL, "print the result as JSON" },
	{ 0 },
};

static struct job_options launching;
static struct rescue_request request;
static bool as_json;
static uint64_t nr_problems;

static int take_option(size_t index, const char *value)
{
	static const enum job_option as_for_up[] = { [TAKE_HOSTS] = OPTION_HOSTS,
						     [TAKE_LAUNCHER] = OPTION_LAUNCHER,
						     [TAKE_FAN_OUT] = OPTION_FAN_OUT,
						     [TAKE_TIMEOUT] = OPTION_START_TIMEOUT };
	struct reason why;

	if (index < ARRAY_SIZE(as_for_up))
		return option_set(&launching, as_for_up[index], value, &why) ? usage_error("%s", why.text) : 0;
	if (index == TAKE_JSON)
		as_json = true;
	else if (index == TAKE_OVERWRITE)
		request.overwrite = true;
	else if (!*value || value[strspn(value, "0123456789abcdef")])
		return usage_error("--job takes the start of the ID in a store's identity file, not '%s'", value);
	else
		request.job = value;
	return 0;
}

static void warn(const char *text)
{
	warning("%s", text);
}

static void print_member(const char *format, const json_t *object, const char *key)
{
	char *text = json_get_bytes(object, key), *safe = text ? printable(text) : NULL;

	if (safe)
		printf(format, safe);
	free(safe);
	free(text);
}

static void print_ranges(const json_t *missing)
{
	size_t count = json_array_size(missing);

	for (size_t i = 0; i < MIN(count, RANGES_SHOWN); i++) {
		const json_t *range = json_array_get(missing, i);
		int64_t offset = json_get_int(range, "offset");

		printf("%s%" PRId64 "-%" PRId64 " (", i ? ", " : ": ", offset,
		       offset + json_get_int(range, "length") - 1);
		if (json_object_get(range, "node"))
			printf("node %d: ", (int)json_get_int(range, "node"));
		printf("%s)", json_get_word(range, "cause"));
	}
	if (count > RANGES_SHOWN)
		printf(" and %zu more ranges", count - RANGES_SHOWN);
}

/* Each is printed as it comes, since there may be millions. */
static void print_problem(const json_t *problem)
{
	if (as_json) {
		fputs(nr_problems++ ? "," : "{\"problems\": [\n", stdout);
		json_print(stdout, problem);
		return;
	}
	fputs(strcmp(json_get_word(problem, "kind"), "failed") ? "incomplete" : "failed", stdout);
	print_member(": %s", problem, "path");
	print_member(": %s", problem, "reason");
	print_ranges(json_object_get(problem, "missing"));
	print_member("; what is left is in %s", problem, "saved_as");
	putchar('\n');
}

static void print_json(const struct rescue_result *result, bool complete)
{
	printf("%s],\n\"complete\": %s, \"files\": %" PRIu64 ", \"directories\": %" PRIu64 ", \"bytes\": %" PRIu64
	       ", \"lost_and_found\": %" PRIu64 ",\n\"backed\": %" PRIu64 ", \"incomplete\": %" PRIu64
	       ", \"conflicts\": %" PRIu64 ", \"failed\": %" PRIu64 ", \"damaged_stores\": %" PRIu64
	       ", \"unclean\": %s,\n\"missing_stores\": ",
	       nr_problems ? "" : "{\"problems\": [", complete ? "true" : "false", result->files, result->directories,
	       result->bytes, result->found, result->backed, result->incomplete, result->conflicts, result->failed,
	       result->damaged_stores, result->unclean ? "true" : "false");
	json_print(stdout, result->missing_stores);
	puts("}");
}

static const char *plural(uint64_t count)
{
	return count == 1 ? "" : "s";
}

static void print_summary(const struct rescue_result *result)
{
	printf("saved %" PRIu64 " file%s (%s) and %" PRIu64 " director%s", result->files, plural(result->files),
	       size_text(result->bytes).text, result->directories, result->directories == 1 ? "y" : "ies");
	if (result->found)
		printf(", with %" PRIu64 " file%s under lost+found", result->found, plural(result->found));
	if (result->backed)
		printf("; the backing directory has %" PRIu64 " more", result->backed);
	putchar('\n');
}

static void tell_missing(const json_t *missing)
{
	const json_t *first = json_array_get(missing, 0);
	size_t more = json_array_size(missing) - 1;
	char disk[32] = "", others[48] = "";

	if (json_object_get(first, "disk"))
		snprintf(disk, sizeof(disk), "disk %d of ", (int)json_get_int(first, "disk"));
	if (more)
		snprintf(others, sizeof(others), ", and %zu more", more);
	failure("the store of %snode %d is missing%s; files of which only missing stores knew cannot be listed", disk,
		(int)json_get_int(first, "node"), others);
}

static int conclude(const struct rescue_result *result, int err, const struct reason *why)
{
	bool lacks_stores = json_array_size(result->missing_stores) != 0;
	bool found_all = !err && !result->interrupted && !lacks_stores && !result->damaged_stores &&
			 !result->incomplete && !result->failed;

	if (result->missing_stores && as_json)
		print_json(result, found_all && !result->unclean);
	else if (result->missing_stores)
		print_summary(result);
	if (lacks_stores)
		tell_missing(result->missing_stores);
	if (err)
		return failure("%s", why->text);
	if (result->interrupted)
		return failure("interrupted; the files that were saved are whole");
	if (!found_all)
		return failure("%" PRIu64 " incomplete and %" PRIu64 " failed%s; keep the stores", result->incomplete,
			       result->failed, result->damaged_stores ? ", and a store is damaged" : "");
	if (result->unclean)
		return failure("all that the stores hold is saved, but the job's latest files may be missing or short");
	return EXIT_DONE;
}

static bool is_launched(const char *host)
{
	char own[HOST_NAME_MAX + 1] = "";

	if (launching.text[OPTION_LAUNCHER] || batch_launches())
		return true;
	gethostname(own, sizeof(own) - 1);
	if (!strcmp(host, "localhost") || !strcmp(host, own))
		return false;
	own[strcspn(own, ".")] = '\0';
	return strcmp(host, own) != 0;
}

static int settle_hosts(void)
{
	const char *list = launching.text[OPTION_HOSTS], *launcher = launching.text[OPTION_LAUNCHER];
	struct reason why;

	if (!list)
		return launcher ? usage_error("--launcher needs --hosts") : 0;
	if (*list != '@' && hosts_parse(list, &request.hosts, &why))
		return usage_error("bad --hosts: %s", why.text);
	if (*list == '@' && hosts_read_file(list + 1, &request.hosts, &why))
		return failure("%s", why.text);
	request.launch.program = daemon_path();
	if (!request.launch.program)
		return EXIT_FAILED;
	request.launch.directory = getcwd(NULL, 0);
	/* Once for each host, since a launcher for all of them starts nothing if one is down. */
	request.launch.launcher = launcher ? launcher : batch_host_launcher();
	request.is_launched = is_launched;
	request.timeout_ns = options_start_timeout_ns(&launching);
	request.fan_out = options_fan_out(&launching);
	return 0;
}

static int settle_stores(char **typed, size_t count)
{
	const char *batch_id = batch_job_id();

	request.stores = xcalloc(count, sizeof(*request.stores));
	for (size_t i = 0; i < count; i++) {
		char *expanded = replace_all(typed[i], "{job}", batch_id ? batch_id : "{job}");
		int err = path_absolute(expanded, &request.stores[request.nr_stores++]);

		free(expanded);
		if (err)
			return failure("cannot use %.200s: %s", typed[i], strerror(-err));
	}
	return 0;
}

static int run(int argc, char **argv)
{
	struct rescue_result result;
	struct reason why;
	int status, err;

	if (argc < 2)
		return usage_error("'rescue' needs at least one STORE, and then DST");
	for (int i = 0; i < argc; i++)
		if (!*argv[i])
			return usage_error("a directory's name is empty");
	request.destination = argv[argc - 1];
	request.warn = warn;
	request.problem = print_problem;
	status = settle_hosts();
	if (!status)
		status = settle_stores(argv, (size_t)argc - 1);
	if (status)
		return status;
	err = rescue_run(&request, &result, &why);
	status = conclude(&result, err, &why);
	json_decref(result.missing_stores);
	return status;
}

const struct command rescue_command = {
	.name = "rescue",
	.operands = "[OPTION]... STORE... DST",
	.summary = "Copy files out of stores, with no daemon and no mount.",
	.details = "A STORE is a --store directory, or a job's private folder in one; {node} stands for any number.\n"
		   "No store is changed. DST becomes a copy of the job's whole mount. If stores are missing or\n"
		   "damaged, files that have lost their directory go to DST/lost+found, each file that is not\n"
		   "whole is listed, what is left of it goes to DST/lost+found/incomplete, and the status is 1.\n",
	.examples = "  stagectl rescue /nvme /lustre/rescued\n"
		    "  stagectl rescue --hosts 'n[01-16]' /nvme /lustre/rescued\n",
	.options = options,
	.take_option = take_option,
	.run = run,
};
