/*
 * Where the command of `stagectl run` finds the mount. In place, the job has a mount point like any other, which `run`
 * and its steps use. Only the command enters the namespace in which that mount also covers the backing directory.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/base/text.h"
#include "fs/cluster/options.h"
#include "fs/control/jobs.h"
#include "fs/control/namespace.h"
#include "staging/common/path.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/exec/enter.h"
#include "tools/stagectl/run/run.h"

/* The job, if the command must enter its namespace. */
static struct job_handle *enclosing;

int in_place_choose(struct run_plan *plan, struct job_options *options)
{
	char *typed, *word;
	int err;

	setenv(FOR_RUN_VARIABLE, "1", 1);
	if (options->text[OPTION_MOUNT] || !options->text[OPTION_BACKING])
		return 0;
	setenv(IN_PLACE_VARIABLE, "1", 1);
	typed = pattern_expand(options->text[OPTION_BACKING], 0, batch_job_id());
	err = path_follow(typed, NULL, &plan->place);
	if (err)
		failure("cannot use --backing %.200s: %s", typed, path_strerror(err));
	free(typed);
	if (err)
		return EXIT_FAILED;
	/* Jobs that share a node may share the directory; and --resume finds its stores by these very words. */
	options->text[OPTION_MOUNT] = xasprintf("/tmp/stagefs-%u-cache-%08x%s-{node}", geteuid(),
						(uint32_t)path_hash(plan->place), batch_job_id() ? "-{job}" : "");
	word = xasprintf("--mount=%s", options->text[OPTION_MOUNT]);
	word_add(&plan->up_options, word);
	free(word);
	return 0;
}

static void translate(const struct run_plan *plan, char **word)
{
	char *path = NULL;
	const char *rest = path_follow(*word, NULL, &path) ? NULL : path_below(path, plan->place);

	if (rest) {
		char *inside = xasprintf("%s%s%s", plan->mount, rest, (*word)[strlen(*word) - 1] == '/' ? "/" : "");

		free(*word);
		*word = inside;
	}
	free(path);
}

void in_place_translate(struct run_plan *plan)
{
	for (struct run_pair *pair = plan->pairs; plan->place && pair < plan->pairs + plan->nr_pairs; pair++)
		for (size_t i = 0; i < pair->paths.count; i++)
			if ((i + 1 == pair->paths.count) == (pair->direction == DIRECTION_IN))
				translate(plan, &pair->paths.words[i]);
}

static bool is_launcher(char **command)
{
	char *word;
	bool is;

	if (strcmp(basename(command[0]), "stagectl") == 0 && command[1] && strcmp(command[1], "exec") == 0 &&
	    command[2])
		command += 2;
	word = shell_quote(command[0]);
	is = is_remote_shell(command[0]) || launcher_is_in_clear(word);
	free(word);
	return is;
}

static int enter_here(const struct run_plan *plan, const struct job_handle *handle)
{
	char *path = NULL;
	int status;

	stand_in_for("ssh", "/remote");
	if (!handle->nr_nodes_here && plan->place && !is_launcher(plan->command))
		return failure("this host is none of the job's nodes, so %s would use %s itself and not the cache; run "
			       "stagectl on a node, or let the command be srun or mpiexec",
			       plan->command[0], plan->place);
	if (!handle->nr_nodes_here)
		return enter_pass_on(&handle->tag, plan->place);
	status = enter_namespace(&handle->tag);
	if (!status && plan->directory && path_follow(plan->directory, NULL, &path) == 0 &&
	    path_below(path, plan->place ? plan->place : plan->mount))
		make_directories(path, true);
	free(path);
	return status;
}

int command_find_mount(const struct run_plan *plan)
{
	json_t *reply = NULL;
	struct reason why;

	if (job_find(plan->mount, &enclosing, &why) ||
	    (!plan->place && job_request(enclosing, "namespace-anywhere", NULL, &reply, &why)))
		return failure("%s", why.text);
	if (!plan->place && !json_get_bool(reply, "any"))
		enclosing = NULL;
	json_decref(reply);
	return 0;
}

int command_enter(const struct run_plan *plan)
{
	unsetenv(FOR_RUN_VARIABLE);
	unsetenv(IN_PLACE_VARIABLE);
	setenv("STAGEFS_MOUNT", plan->place ? plan->place : plan->mount, 1);
	return enclosing ? enter_here(plan, enclosing) : 0;
}

bool command_has_strayed(const struct run_plan *plan)
{
	json_t *reply = NULL;
	struct reason why;
	char *name;

	if (enclosing)
		job_request(enclosing, "namespace-anywhere", json_pack("{s:b}", "outsiders", true), &reply, &why);
	name = json_get_bytes(reply, "outsider");
	if (name)
		failure("%s on %s was killed: its launcher had started it outside the job's namespace, where it used "
			"%s "
			"itself; have the launcher run 'stagectl exec %s'",
			name, json_get_word(reply, "host"), plan->place ? plan->place : plan->mount, name);
	json_decref(reply);
	if (!name)
		return false;
	free(name);
	return true;
}
