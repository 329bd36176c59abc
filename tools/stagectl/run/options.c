/* The command line of `stagectl run`. Its options are up's, in's and out's and a few more; all are checked at once. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/paths.h"
#include "fs/base/text.h"
#include "fs/cluster/options.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/run/run.h"

#define DEFAULT_EVERY_NS (300 * NS_PER_S)

enum {
	OPT_IN,
	OPT_OUT,
	OPT_EVERY,
	OPT_DISCARD,
	OPT_CHDIR,
	OPT_REPORT,
	OPT_TIME_LIMIT,
	OPT_RESERVE,
	OPT_SIGNAL,
	OPT_GRACE,
	OPT_SPARES,
	OPT_RESTARTS,
	NR_OWN_OPTIONS,
	FIRST_PAIR_OPTION = NR_OWN_OPTIONS + NR_JOB_OPTIONS,
};

static struct command_option options[FIRST_PAIR_OPTION + NR_TRANSFER_OPTIONS + 1] = {
	[OPT_IN] = { "in", "SRC DST", "stage in before the command; repeat it for more" },
	[OPT_OUT] = { "out", "SRC DST", "stage out after the command, in the order given" },
	[OPT_EVERY] = { "every", "TIME",
			"after an --out: how often closed files leave while the command runs\n(default: 5m), or "
			"never" },
	[OPT_DISCARD] = { "discard", NULL, "drop what no --out took, rather than save it in stagefs-unsaved-XXXXXXXX" },
	[OPT_CHDIR] = { "chdir", "DIR", "run the command there; inside the mount, it is made if missing" },
	[OPT_REPORT] = { "report", "FILE", "keep the job's report: HTML for .html, JSON for .json, else text" },
	[OPT_TIME_LIMIT] = { "time-limit", "TIME", "the time that is left: 90m, 12h, 1-12:00:00 (default: Slurm's)" },
	[OPT_RESERVE] = { "reserve", "TIME", "stop the command so long before the time limit (default: 5% of it)" },
	[OPT_SIGNAL] = { "signal", "SIG", "what the ranks get when they are to stop (default: TERM)" },
	[OPT_GRACE] = { "grace", "TIME",
			"how long they then have before they are killed\n(default: half the reserve, at least 10s; 10s "
			"after SIGTERM or SIGINT);\nalso how long the command may go on after a node is lost (10s)" },
	[OPT_SPARES] = { "spares", "N",
			 "hold the last N hosts back; rebuild a lost node on one of them, and\nstart the command again "
			 "(implies --copies 2)" },
	[OPT_RESTARTS] = { "restarts", "N", "start it again at most N times (default: the number of spares)" },
};

static struct run_plan plan = {
	.reserve_ns = NOT_GIVEN, .time_limit_ns = NOT_GIVEN, .grace_ns = NOT_GIVEN, .signal = SIGTERM
};
static struct job_options job_options;
static int64_t nr_spares, nr_restarts = NOT_GIVEN;

void word_add(struct word_list *list, const char *word)
{
	if (!(list->count & (list->count + 1)))
		list->words = xrealloc(list->words, 2 * (list->count + 1) * sizeof(*list->words));
	list->words[list->count++] = xstrdup(word);
	list->words[list->count] = NULL;
}

void word_add_all(struct word_list *list, const struct word_list *more)
{
	for (size_t i = 0; i < more->count; i++)
		word_add(list, more->words[i]);
}

void word_list_clear(struct word_list *list)
{
	for (size_t i = 0; i < list->count; i++)
		free(list->words[i]);
	free(list->words);
	*list = (struct word_list){ 0 };
}

static void borrow_options(void)
{
	struct command_option *pair_options = options + FIRST_PAIR_OPTION;

	memcpy(options + NR_OWN_OPTIONS, up_command.options, NR_JOB_OPTIONS * sizeof(*options));
	memcpy(pair_options, transfer_options, NR_TRANSFER_OPTIONS * sizeof(*options));
	options[NR_OWN_OPTIONS + OPTION_EXCLUDE].help = "before any --in or --out: what matches is scratch, and may be "
							"dropped;\nafter one: leave what matches out of that transfer";
	pair_options[OPT_ASYNC].help = "go on to the next pair while this one runs";
	pair_options[OPT_MANIFEST].help = "straight after --in or --out: take 'SOURCE TARGET' lines from FILE";
}

static bool hides_option(size_t index)
{
	return index == FIRST_PAIR_OPTION + OPT_EXCLUDE || index == FIRST_PAIR_OPTION + OPT_DRY_RUN;
}

static char *expand(const char *path)
{
	return pattern_expand(path, 0, batch_job_id());
}

void word_add_option(struct word_list *list, const char *name, const char *value)
{
	char *word = xasprintf("--%s%s%s", name, value ? "=" : "", value ? value : "");

	word_add(list, word);
	free(word);
}

static int take_operand(const char *word)
{
	struct run_pair *pair = plan.nr_pairs ? &plan.pairs[plan.nr_pairs - 1] : NULL;
	char *path;

	if (!pair)
		return usage_error("'%s' follows no --in or --out; put the command after '--'", word);
	if (!*word)
		return usage_error("a path is empty; is a variable not set?");
	path = expand(word);
	if (pair->manifest && !*pair->manifest) {
		free(pair->manifest);
		pair->manifest = path;
		return 0;
	}
	word_add(&pair->paths, path);
	free(path);
	return 0;
}

static int take_pair(enum direction direction, const char *word)
{
	const char *after = strncmp(word, "--manifest", strlen("--manifest")) ? NULL : word + strlen("--manifest");

	plan.pairs = xrealloc(plan.pairs, (plan.nr_pairs + 1) * sizeof(*plan.pairs));
	plan.pairs[plan.nr_pairs++] =
		(struct run_pair){ .direction = direction,
				   .every_ns = direction == DIRECTION_OUT ? DEFAULT_EVERY_NS : NEVER };
	if (after && (!*after || *after == '=')) {
		plan.pairs[plan.nr_pairs - 1].manifest = expand(*after ? after + 1 : "");
		return 0;
	}
	if (strncmp(word, "--", 2) == 0)
		return usage_error("--%s needs a source and a target before '%s'",
				   direction == DIRECTION_IN ? "in" : "out", word);
	return take_operand(word);
}

static int take_pair_option(size_t index, const char *value)
{
	struct run_pair *pair = plan.nr_pairs ? &plan.pairs[plan.nr_pairs - 1] : NULL;
	const char *name = transfer_options[index].name;

	if (!pair)
		return usage_error("--%s applies to the --in or --out before it, and there is none", name);
	if (index == OPT_DRY_RUN)
		return usage_error("with --dry-run the command would lack its input or lose its results; use it with "
				   "'stagectl in' or 'out'");
	if (index == OPT_MANIFEST)
		return usage_error("a manifest takes the place of SRC and DST: write --in --manifest FILE, or --out "
				   "--manifest FILE");
	if (pair->direction == DIRECTION_IN && index == OPT_REMOVE)
		return usage_error("--remove goes after --out; a stage-in never removes its source");
	if (pair->direction == DIRECTION_IN && index == OPT_DELETE)
		return usage_error("--delete goes after --out; a stage-in deletes nothing");
	if (pair->direction == DIRECTION_OUT && (index == OPT_PLACE || index == OPT_REPLICATE))
		return usage_error("--%s goes after --in; a stage-out runs where the data lies", name);
	if (index != OPT_ASYNC)
		word_add_option(&pair->options, name, value);
	return transfer_take_option(&pair->args, index, value);
}

/* [DAYS-]H:MM:SS, as schedulers write it. Their shorter forms mean different things to each. */
static bool parse_clock(const char *text, int64_t *ns)
{
	static const struct {
		char end;
		int64_t seconds, most;
	} parts[] = { { '-', 86400, 10000 }, { ':', 3600, 100000 }, { ':', 60, 59 }, { '\0', 1, 59 } };

	*ns = 0;
	for (size_t i = strchr(text, '-') ? 0 : 1; i < ARRAY_SIZE(parts); i++) {
		char *end;
		const long long number = strtoll(text, &end, 10);

		if (*text < '0' || *text > '9' || *end != parts[i].end || number > parts[i].most)
			return false;
		*ns += number * parts[i].seconds * NS_PER_S;
		text = end + 1;
	}
	return true;
}

static int take_time(size_t index, const char *value, int64_t *ns)
{
	if ((parse_time(value, ns) != 0 && !parse_clock(value, ns)) || (index == OPT_TIME_LIMIT && *ns == 0))
		return usage_error("bad --%s '%s': give a time such as 90s, 10m, 1.5h or 1:30:00", options[index].name,
				   value);
	return 0;
}

static int take_every(const char *value)
{
	struct run_pair *pair = plan.nr_pairs ? &plan.pairs[plan.nr_pairs - 1] : NULL;

	if (!pair || pair->direction != DIRECTION_OUT)
		return usage_error("--every goes after the --out that it applies to");
	if (strcmp(value, "never") == 0)
		pair->every_ns = NEVER;
	else if ((parse_time(value, &pair->every_ns) != 0 && !parse_clock(value, &pair->every_ns)) || !pair->every_ns)
		return usage_error("bad --every '%s': give a time above 0, such as 90s, 10m or 1:30:00, or never",
				   value);
	return 0;
}

static int take_signal(const char *value)
{
	static const struct {
		const char *name;
		int number;
	} names[] = { { "HUP", SIGHUP },   { "INT", SIGINT },	 { "QUIT", SIGQUIT }, { "ABRT", SIGABRT },
		      { "KILL", SIGKILL }, { "USR1", SIGUSR1 },	 { "USR2", SIGUSR2 }, { "ALRM", SIGALRM },
		      { "TERM", SIGTERM }, { "CONT", SIGCONT },	 { "TSTP", SIGTSTP }, { "URG", SIGURG },
		      { "XCPU", SIGXCPU }, { "WINCH", SIGWINCH } };
	const char *name = strncasecmp(value, "SIG", 3) == 0 ? value + 3 : value;
	uint64_t number = 0;

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		if (strcasecmp(name, names[i].name) == 0)
			number = (uint64_t)names[i].number;
	if (!number && (parse_count(value, (uint64_t)SIGRTMAX, &number) != 0 || !number))
		return usage_error("bad --signal '%s': give a name such as TERM or USR1, or a number", value);
	plan.signal = (int)number;
	return 0;
}

static int take_count(size_t index, const char *value, int64_t *count)
{
	uint64_t number;

	if (parse_count(value, JOB_MAX_NODES, &number) != 0)
		return usage_error("bad --%s '%s': give a number from 0 to %d", options[index].name, value,
				   JOB_MAX_NODES);
	*count = (int64_t)number;
	return 0;
}

static int take_path(size_t index, const char *value, char **path)
{
	free(*path);
	*path = expand(value);
	return *value ? 0 : usage_error("--%s is empty; is a variable not set?", options[index].name);
}

/* Both `up` and the transfers have --exclude: after a pair it is that pair's, and before any it is up's. */
static size_t option_meant(size_t index)
{
	const size_t first = plan.nr_pairs ? FIRST_PAIR_OPTION : NR_OWN_OPTIONS;

	for (size_t i = first; options[i].name; i++)
		if (strcmp(options[i].name, options[index].name) == 0)
			return i;
	return index;
}

static int take_option(size_t index, const char *value)
{
	struct reason why;

	index = option_meant(index);
	switch (index) {
	case OPT_IN:
		return take_pair(DIRECTION_IN, value);
	case OPT_OUT:
		return take_pair(DIRECTION_OUT, value);
	case OPT_EVERY:
		return take_every(value);
	case OPT_DISCARD:
		plan.discard = true;
		return 0;
	case OPT_CHDIR:
		return take_path(index, value, &plan.directory);
	case OPT_REPORT:
		return take_path(index, value, &plan.report);
	case OPT_TIME_LIMIT:
		return take_time(index, value, &plan.time_limit_ns);
	case OPT_RESERVE:
		return take_time(index, value, &plan.reserve_ns);
	case OPT_GRACE:
		return take_time(index, value, &plan.grace_ns);
	case OPT_SPARES:
		return take_count(index, value, &nr_spares);
	case OPT_RESTARTS:
		return take_count(index, value, &nr_restarts);
	case OPT_SIGNAL:
		return take_signal(value);
	default:
		break;
	}
	if (index >= FIRST_PAIR_OPTION)
		return take_pair_option(index - FIRST_PAIR_OPTION, value);
	if (option_set(&job_options, (enum job_option)(index - NR_OWN_OPTIONS), value, &why) != 0)
		return usage_error("%s", why.text);
	word_add_option(&plan.up_options, options[index].name, value);
	return 0;
}

static int check_pair(const struct run_pair *pair)
{
	if (!pair->manifest && pair->paths.count < 2)
		return usage_error("--%s %s needs a target after it", pair->direction == DIRECTION_IN ? "in" : "out",
				   pair->paths.words[0]);
	if (pair->manifest && (!*pair->manifest || strcmp(pair->manifest, "-") == 0))
		return usage_error("--manifest needs a file; standard input is the command's");
	if (pair->manifest && (pair->paths.count || pair->args.given[OPT_INTO]))
		return usage_error("--manifest names the sources and targets: give no others, and no --into");
	return 0;
}

/* With one copy, a restart helps only if no more than a daemon was lost. Stores that are resumed know how many they
 * have. */
static int plan_restarts(void)
{
	plan.nr_restarts = (unsigned int)(nr_restarts == NOT_GIVEN ? nr_spares : nr_restarts);
	plan.rebuilds = job_options.copies != 1;
	if (nr_spares && !plan.rebuilds)
		return usage_error("a spare is filled from the lost node's second copy, so --spares needs --copies 2");
	if (nr_spares && job_options.nr_local_nodes)
		return usage_error("--spares holds hosts back, and --nodes has only this one; give --restarts instead");
	if (plan.nr_restarts && !job_options.copies && !job_options.text[OPTION_RESUME])
		word_add_option(&plan.up_options, option_name(OPTION_COPIES), "2");
	return nr_spares ? hosts_hold_back(job_options.text[OPTION_HOSTS], (size_t)nr_spares) : 0;
}

static int run_run(int argc, char **argv)
{
	struct reason why;
	char *mount;
	int err;

	if (argc == 0)
		return usage_error("the command is missing; put it after '--'");
	if (in_place_choose(&plan, &job_options))
		return EXIT_RUN_FAILED;
	if (options_check(&job_options, &why) != 0)
		return usage_error("%s", why.text);
	for (size_t i = 0; i < plan.nr_pairs; i++)
		if (check_pair(&plan.pairs[i]))
			return EXIT_USAGE;
	if (plan.time_limit_ns != NOT_GIVEN && plan.reserve_ns >= plan.time_limit_ns)
		return usage_error("--reserve leaves nothing of --time-limit for the command");
	if (plan_restarts())
		return EXIT_USAGE;
	plan.command = argv;
	plan.backed = job_options.text[OPTION_BACKING] != NULL;
	plan.resume = job_options.text[OPTION_RESUME] != NULL;
	mount = expand(job_options.text[OPTION_MOUNT]);
	err = path_absolute(mount, &plan.mount);
	if (err)
		failure("cannot use --mount %.200s: %s", mount, strerror(-err));
	free(mount);
	if (!err)
		in_place_translate(&plan);
	/* The stage-out itself would refuse these only after the command. */
	for (size_t i = 0; !err && i < plan.nr_pairs; i++)
		if (transfer_check_patterns(&plan.pairs[i].args, plan.mount, &why))
			return usage_error("%s", why.text);
	return err ? EXIT_RUN_FAILED : run_job(&plan);
}

const struct command run_job_command = {
	.name = "run",
	.operands = "{--backing DIR | --mount DIR} [OPTION]... [--in SRC DST]... [--out SRC DST]... -- COMMAND...",
	.summary = "Mount, stage in, run a command, stage out and unmount.",
	.details =
		"With --backing and no --mount, the command runs in place: it finds the cache at DIR's own path.\n"
		"It takes the options of 'up', and those of 'in' and 'out', which apply to the pair before them.\n"
		"Each --out target is tried before the command starts. The command finds the mount in\n"
		"$STAGEFS_MOUNT. On SIGTERM, SIGINT, SIGHUP, SIGUSR1 or SIGUSR2, or when only the reserve is left,\n"
		"its ranks get --signal. If it failed or was stopped, the stage-out has --backup.\n"
		"So they do if a node is lost and the command has not ended after --grace. With --spares or\n"
		"--restarts it then starts again, with $STAGEFS_RESTART counted up, on the hosts in $STAGEFS_HOSTS.\n"
		"What no --out took is saved in stagefs-unsaved-XXXXXXXX, beside the first target.\n"
		"The exit status is 125 if up, in, out or down failed, and else the command's (128 + N for a\n"
		"signal). In a batch script, put 'exec' before it, so that scancel does not end the shell first.\n",
	.examples = "  exec stagectl run --backing \"$SCRATCH/case\" -- stagectl exec srun ./sim\n"
		    "  exec stagectl run --mount /tmp/bb --in \"$SCRATCH/case\" /tmp/bb --chdir /tmp/bb \\\n"
		    "      --out /tmp/bb \"$SCRATCH/case\" -- srun ./sim\n"
		    "  stagectl run --mount /tmp/bb --out /tmp/bb/ckpt /lustre/ckpt --atomic \\\n"
		    "      --time-limit 12h --reserve 15m --signal USR1 -- mpiexec ./sim /tmp/bb/ckpt\n",
	.options = options,
	.hides_option = hides_option,
	.fill_options = borrow_options,
	.take_option = take_option,
	.take_operand = take_operand,
	.run = run_run,
};
