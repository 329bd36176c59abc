/*
 * `stagectl run`: up, in, the command, out, down.
 *
 * After the loss of a node, the command may get further turns, with an `up --resume` before each.
 * Until the command starts, a signal or the time limit gives the run up. Once it has started, every --out is tried
 * whatever happens, then what they missed is saved, and the stores are removed only if all that succeeded.
 */
#include "tools/stagectl/run/run.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/base/paths.h"
#include "fs/control/jobs.h"
#include "tools/stagectl/command.h"

/* To bring the lost nodes back on the same hosts. */
#define MOST_TRIES 2

static struct {
	const struct run_plan *plan;
	struct time_limit limit;
	bool ending;	/* past the command: signals no longer stop a step */
	bool given_up;	/* before the command */
	bool missed;	/* a pattern could not be matched everywhere */
	int signal;	/* the one that gave it up, or 0 */
	int interrupts; /* while ending */
	pid_t *steps;	/* those that run */
	size_t nr_steps;
} run;

/* Returns whether the steps that run are to stop. */
static bool heed(int signal)
{
	if (signal == SIGCHLD || (signal == 0 && !limit_is_near(run.plan, &run.limit)))
		return false;
	if (run.ending) {
		if (signal == SIGINT && ++run.interrupts == 1)
			notice("saving the results; interrupt again to give that up and keep the stores");
		return signal == SIGINT && run.interrupts > 1;
	}
	if (run.given_up)
		return signal == SIGINT;
	run.given_up = true;
	run.signal = signal;
	notice("%s: giving up", signal ? strsignal(signal) : "only the reserve is left of the time limit");
	return true;
}

/* Waits for the steps from this one on. Returns whether all succeeded. */
static bool await_steps(size_t first)
{
	bool succeeded = true;

	while (run.nr_steps > first) {
		int status;

		if (child_reap(run.steps[run.nr_steps - 1], &status)) {
			succeeded &= status == 0;
			run.nr_steps--;
		} else if (heed(child_next_signal(run.ending || run.given_up ? NEVER : run.limit.stop_ns))) {
			for (size_t i = 0; i < run.nr_steps; i++)
				if (run.steps[i] > 0)
					kill(run.steps[i], SIGINT);
		}
	}
	return succeeded;
}

/* Clears `words`. */
static void start_step(struct word_list *words, int output_fd, int error_fd)
{
	run.steps = xrealloc(run.steps, (run.nr_steps + 1) * sizeof(*run.steps));
	run.steps[run.nr_steps++] = child_start_step(words, output_fd, error_fd);
	word_list_clear(words);
}

/* Runs `stagectl NAME [OPTION] [OTHER] MOUNT`. */
static bool ask_job(const char *name, const char *option, const char *other, int output_fd, int error_fd)
{
	struct word_list words = { 0 };

	word_add(&words, name);
	if (option)
		word_add(&words, option);
	if (other)
		word_add(&words, other);
	word_add(&words, run.plan->mount);
	start_step(&words, output_fd, error_fd);
	return await_steps(0);
}

static bool bring_up(bool again)
{
	struct word_list words = { 0 };

	word_add(&words, "up");
	word_add_all(&words, &run.plan->up_options);
	hosts_add_option(&words);
	if (again)
		word_add(&words, "--resume");
	if (again && run.plan->rebuilds)
		word_add(&words, "--rebuild");
	start_step(&words, STDERR_FILENO, STDERR_FILENO);
	return await_steps(0);
}

/* Only a stage-out can find what survives of a directory that is lost. It also makes `down` keep the stores. */
static void start_salvage(const struct run_pair *pair, const char *source)
{
	struct word_list words = { 0 };

	word_add(&words, "out");
	word_add_all(&words, &pair->options);
	word_add(&words, "--backup");
	pattern_as_filter(source, &words);
	word_add(&words, pair->paths.words[pair->paths.count - 1]);
	setenv(MADE_UP_PATTERNS_VARIABLE, "1", 1);
	start_step(&words, STDERR_FILENO, STDERR_FILENO);
	unsetenv(MADE_UP_PATTERNS_VARIABLE);
}

/* The shell saw the sources of an --out before they existed. Returns whether this one was a pattern that matched. */
static bool add_source(struct word_list *words, const struct run_pair *pair, const char *source)
{
	const size_t before = words->count;
	const bool complete = pattern_match(source, words);

	run.missed |= !complete;
	if (!complete && pair->direction == DIRECTION_OUT)
		start_salvage(pair, source);
	if (words->count > before)
		return true;
	word_add(words, source);
	return false;
}

static void start_transfer(const struct run_pair *pair, bool backup)
{
	struct word_list words = { 0 }, paths = { 0 };
	bool into = false;

	for (size_t i = 0; i < pair->paths.count; i++)
		if (i + 1 < pair->paths.count)
			into |= add_source(&paths, pair, pair->paths.words[i]);
		else
			word_add(&paths, pair->paths.words[i]);
	word_add(&words, pair->direction == DIRECTION_IN ? "in" : "out");
	word_add_all(&words, &pair->options);
	if (backup && !pair->args.given[OPT_OVERWRITE])
		word_add(&words, "--backup");
	if (into)
		word_add(&words, "--into");
	word_add(&words, pair->manifest ? "--manifest" : "--");
	if (pair->manifest)
		word_add(&words, pair->manifest);
	word_add_all(&words, &paths);
	word_list_clear(&paths);
	/* Standard output is the command's. */
	every_name_pair(pair);
	start_step(&words, pair->args.given[OPT_JSON] ? STDOUT_FILENO : STDERR_FILENO, STDERR_FILENO);
	unsetenv(RUN_PAIR_VARIABLE);
}

/* One stage-out that fails does not hold back the others. */
static bool stage(enum direction direction, bool backup)
{
	bool succeeded = true;

	for (size_t i = 0; i < run.plan->nr_pairs; i++) {
		const struct run_pair *pair = &run.plan->pairs[i];

		if (pair->direction != direction)
			continue;
		if (run.interrupts > 1 || (direction == DIRECTION_IN && (!succeeded || run.given_up))) {
			succeeded = false;
			break;
		}
		start_transfer(pair, backup);
		if (!pair->args.given[OPT_ASYNC])
			succeeded &= await_steps(run.nr_steps - 1);
	}
	return await_steps(0) && succeeded && !run.missed;
}

void make_directories(const char *path, bool last_too)
{
	char *copy = xstrdup(path);

	for (char *slash = copy; (slash = strchr(slash + 1, '/'));) {
		*slash = '\0';
		mkdir(copy, 0777);
		*slash = '/';
	}
	if (last_too)
		mkdir(copy, 0777);
	free(copy);
}

static void make_working_directory(void)
{
	struct resolved_path resolved = { 0 };
	struct reason why;

	if (run.plan->directory && resolve_path(run.plan->directory, &resolved, &why) == 0 && resolved.job)
		make_directories(resolved.path, true);
	resolved_free(&resolved);
}

static bool may_start(void)
{
	int signal;

	while ((signal = child_next_signal(0)))
		heed(signal);
	if (!run.given_up)
		heed(0);
	return !run.given_up;
}

static bool prepare(void)
{
	if (run.given_up || run_try(run.plan) != 0 || !stage(DIRECTION_IN, false))
		return false;
	make_working_directory();
	return may_start();
}

/* Returns whether any has got another host. */
static bool place_lost_nodes(void)
{
	bool moved = false;

	for (size_t i = 0; i < loss_count(); i++)
		if (hosts_replace(loss_node(i))) {
			notice("the spare %s takes the place of node %zu", hosts_of_node(loss_node(i)), loss_node(i));
			moved = true;
		}
	return moved;
}

/* A node that gets no spare is tried on its own host. A spare may have failed too, and then the next has its turn. */
static bool restore_nodes(void)
{
	for (int tries = 0; loss_count() && may_start(); tries++) {
		if (place_lost_nodes())
			tries = 0;
		if (tries == MOST_TRIES)
			return false;
		/* A daemon that has just been killed may still hold its store. */
		if (tries)
			sleep(1);
		bring_up(true);
		hosts_learn(run.plan->mount);
		loss_look_now(run.given_up ? HURRIED_NS : NEVER);
	}
	return may_start();
}

static struct outcome run_with_restarts(void)
{
	struct outcome outcome = command_run(run.plan, run.limit, 0);

	for (unsigned int restart = 1; outcome.cut_short && !outcome.is_last && run.plan->nr_restarts; restart++) {
		struct outcome next;

		if (restart > run.plan->nr_restarts) {
			notice("no restart is left; saving what there is");
			break;
		}
		if (!restore_nodes()) {
			notice("the command cannot be started again; saving what there is");
			break;
		}
		notice("starting the command again (restart %u of at most %u)", restart, run.plan->nr_restarts);
		next = command_run(run.plan, run.limit, restart);
		if (!next.started)
			break;
		outcome = next;
	}
	return outcome;
}

static bool ends_with(const char *text, const char *end)
{
	return strlen(text) >= strlen(end) && strcasecmp(text + strlen(text) - strlen(end), end) == 0;
}

/* The results matter more, so a report that fails changes no exit status. */
static void keep_report(const char *path)
{
	char *followed = NULL;
	bool written;
	int fd;

	if (path_follow(path, NULL, &followed) == 0)
		make_directories(followed, false);
	free(followed);
	if (ends_with(path, ".html") || ends_with(path, ".htm")) {
		fd = open("/dev/null", O_WRONLY | O_CLOEXEC);
		written = ask_job("report", "--html", path, fd, STDERR_FILENO);
		close(fd);
	} else if ((fd = path_open(path, O_WRONLY | O_CREAT | O_TRUNC)) >= 0) {
		written = ask_job("report", ends_with(path, ".json") ? "--json" : NULL, NULL, fd, STDERR_FILENO);
		written &= close(fd) == 0;
	} else {
		written = !failure("cannot open %s: %s", path, path_strerror(fd));
	}
	if (!written)
		warning("the report %s was not written", path);
}

/* `status` prints something for as long as any of the job is left, even if no node is up. */
static bool job_remains(void)
{
	const int null = open("/dev/null", O_WRONLY | O_CLOEXEC), said = memfd_create("status", MFD_CLOEXEC);
	const bool remains = ask_job("status", NULL, NULL, said, null) || lseek(said, 0, SEEK_END) > 0;

	close(said);
	close(null);
	return remains;
}

/* Another program may keep the mount busy, or a daemon may be stopped; and nobody would be left to end the job. */
static bool bring_down(bool keep)
{
	const char *down = run.plan->discard ? STEP_DROP_UNSAVED : "down";

	if (ask_job(down, keep ? "--keep" : NULL, NULL, STDERR_FILENO, STDERR_FILENO))
		return true;
	if (!job_remains())
		return false;
	notice("stopping the job by force");
	return ask_job(down, "--force", keep || run.interrupts > 1 ? "--keep" : NULL, STDERR_FILENO, STDERR_FILENO);
}

static bool save_unsaved(void)
{
	struct word_list words = { 0 };
	char *parent;

	if (run.plan->discard)
		return true;
	if (run.interrupts > 1)
		return run.plan->backed;
	parent = unsaved_parent(run.plan);
	word_add(&words, STEP_SAVE_UNSAVED);
	word_add(&words, run.plan->mount);
	word_add(&words, parent);
	free(parent);
	start_step(&words, STDERR_FILENO, STDERR_FILENO);
	/* With a backing directory `down` tries write-back again, and keeps the stores if it fails. */
	return await_steps(0) || run.plan->backed;
}

/* Stores that were resumed hold an earlier job's results. */
static int abandon(int status)
{
	bool saved;

	notice("the command was not started");
	run.ending = true;
	saved = !run.plan->resume || save_unsaved();
	if (!bring_down(run.plan->resume) || !saved)
		return EXIT_RUN_FAILED;
	return run.signal ? EXIT_SIGNAL_BASE + run.signal : status;
}

static bool stages_out(void)
{
	for (size_t i = 0; i < run.plan->nr_pairs; i++)
		if (run.plan->pairs[i].direction == DIRECTION_OUT)
			return true;
	return false;
}

static int finish(struct outcome outcome)
{
	bool saved;

	run.ending = true;
	jobs_refresh();
	/* After a loss, there may be no time to wait for an answer. */
	if (!loss_count() && command_has_strayed(run.plan))
		outcome.status = EXIT_RUN_FAILED;
	if (outcome.status && stages_out())
		notice("the command ended with status %d; files that the stage-out replaces are kept as NAME.prev",
		       outcome.status);
	if (outcome.status || outcome.cut_short)
		setenv(AFTER_FAILURE_VARIABLE, "1", 1);
	loss_start_stand_ins();
	saved = stage(DIRECTION_OUT, outcome.status != 0 || outcome.stopped);
	if (!saved && loss_count() && loss_node(0) == 0)
		every_tell_of_asides();
	saved &= save_unsaved();
	if (run.plan->report)
		keep_report(run.plan->report);
	return bring_down(!saved) && saved && !outcome.cut_short ? outcome.status : EXIT_RUN_FAILED;
}

int run_job(const struct run_plan *plan)
{
	struct outcome outcome;

	run.plan = plan;
	child_init();
	limit_check_caller();
	run.limit = limit_find(plan);
	if (run.limit.end_ns == NEVER && plan->reserve_ns != NOT_GIVEN)
		warning("--reserve does nothing, since no time limit is known; give --time-limit");
	if (!time_left_ns(run.limit.stop_ns)) {
		failure("no more than the reserve is left of the job's time limit; give a shorter --reserve");
		return EXIT_RUN_FAILED;
	}
	if (!bring_up(false))
		return run.signal ? EXIT_SIGNAL_BASE + run.signal : EXIT_RUN_FAILED;
	hosts_learn(plan->mount);
	if (!prepare())
		return abandon(EXIT_RUN_FAILED);
	every_start(plan);
	outcome = run_with_restarts();
	every_stop();
	return outcome.started ? finish(outcome) : abandon(outcome.status);
}
