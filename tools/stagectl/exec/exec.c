/* stagectl exec: becomes a command, with the preload library in its environment. It needs no job. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/text.h"
#include "fs/control/client.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/exec/enter.h"
#include "tools/stagectl/exec/srun.h"

#define LIBRARY "libstagefs-preload.so"

static bool print;

static int take_option(size_t index, const char *value)
{
	(void)index;
	(void)value;
	print = true;
	return 0;
}

/* Cuts `path` at its last slash, and returns what followed. */
static const char *cut_name(char *path)
{
	char *slash = strrchr(path, '/');

	if (!slash)
		return "";
	*slash = '\0';
	return slash + 1;
}

/* The library that belongs to this program, wherever the two were moved. Fills in PATH_MAX bytes. */
static int find_library(const char *name, char *library)
{
	static const char *const places[] = { "../fs/preload", "../" STAGEFS_LIBDIR, ".", STAGEFS_FULL_LIBDIR };
	char own[PATH_MAX] = "";
	bool found = false;

	if (readlink("/proc/self/exe", own, sizeof(own) - 1) < 0)
		return failure("cannot find %s, since /proc/self/exe cannot be read; mount /proc", name);
	cut_name(own);
	for (size_t i = 0; i < ARRAY_SIZE(places) && !found; i++) {
		char *path = xasprintf("%s/%s/%s", places[i][0] == '/' ? "" : own, places[i], name);

		found = realpath(path, library) && access(library, R_OK) == 0;
		free(path);
	}
	if (!found)
		return failure("cannot find %s in %s/../" STAGEFS_LIBDIR "; install StageFS again", name, own);
	if (strpbrk(library, ": $"))
		return failure("LD_PRELOAD cannot name %s; install StageFS in a path with no space, colon or '$'",
			       library);
	return 0;
}

static bool list_has(const char *list, const char *separators, const char *item)
{
	while (*list) {
		size_t len = strcspn(list, separators);

		if (len == strlen(item) && strncmp(list, item, len) == 0)
			return true;
		list += len + (list[len] != '\0');
	}
	return false;
}

static void add_to_variable(const char *name, const char *separators, const char *item)
{
	const char *old = getenv(name);
	char *value;

	if (old && list_has(old, separators, item))
		return;
	value = old && *old ? xasprintf("%s%c%s", old, separators[0], item) : xstrdup(item);
	setenv(name, value, 1);
	free(value);
}

int preload_library(const char *name)
{
	char library[PATH_MAX];

	if (find_library(name, library))
		return EXIT_FAILED;
	/* Last, so that a profiler which is there already still sees every call. */
	add_to_variable("LD_PRELOAD", ": ", library);
	return EXIT_DONE;
}

/* Where execvp() will find `name`, with links followed. Fills in PATH_MAX bytes. */
static bool find_program(const char *name, char *program)
{
	const char *path = getenv("PATH");
	bool found = false;

	if (strchr(name, '/'))
		return realpath(name, program);
	while (path && *path && !found) {
		int len = (int)strcspn(path, ":");
		char *candidate = xasprintf("%.*s%s%s", len, path, len ? "/" : "", name);

		found = access(candidate, X_OK) == 0 && realpath(candidate, program);
		free(candidate);
		path += len + (path[len] != '\0');
	}
	return found;
}

static bool is_open_mpi(const char *command)
{
	char program[PATH_MAX], *neighbour;
	const char *name;
	bool found;

	if (!find_program(command, program))
		return false;
	name = cut_name(program);
	if (strcmp(name, "mpirun") != 0)
		return strcmp(name, "orterun") == 0;
	neighbour = xasprintf("%s/ompi_info", program);
	found = access(neighbour, X_OK) == 0;
	free(neighbour);
	return found;
}

/* Open MPI passes a variable to other hosts only if each program on its line asks. The caller frees the array. */
static char **ask_open_mpi_to_export(int argc, char **argv)
{
	char **words = xcalloc(3 * (size_t)argc + 1, sizeof(*words)), **next = words;
	bool has_list = getenv("OMPI_MCA_mca_base_env_list");

	/* It refuses -x beside such a list. */
	if (has_list)
		add_to_variable("OMPI_MCA_mca_base_env_list", ";", "LD_PRELOAD");
	for (int i = 0; i < argc; i++)
		has_list |= strcmp(argv[i], "mca_base_env_list") == 0;
	for (int i = 0; i < argc; i++) {
		*next++ = argv[i];
		if (!has_list && (i == 0 || strcmp(argv[i], ":") == 0)) {
			*next++ = "-x";
			*next++ = "LD_PRELOAD";
		}
	}
	return words;
}

static int become(int argc, char **argv)
{
	char **words = is_open_mpi(argv[0]) ? ask_open_mpi_to_export(argc, argv) : NULL;
	int err;

	srun_exec(words ? words : argv);
	err = errno;
	free(words);
	failure("cannot run '%s': %s", argv[0], strerror(err));
	return err == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

static void add_bind(const json_t *name, bool parent)
{
	char *path = json_bytes_dup(name);

	if (path && parent)
		cut_name(path);
	if (path && *path)
		add_to_variable("STAGEFS_BIND", ",", path);
	free(path);
}

/* A node's private folders have names of their own, but the directories around them are the same on every host. */
static int add_job_binds(const char *mount)
{
	const json_t *node, *folder;
	struct job_handle *handle;
	struct reason why;
	json_t *status;
	size_t n, disk;

	if (job_find(mount, &handle, &why) || job_request(handle, "status", NULL, &status, &why)) {
		if (mount)
			return failure("%s", why.text);
		warning("STAGEFS_BIND names neither mount nor stores: %s", why.text);
		return 0;
	}
	json_array_foreach(json_object_get(status, "nodes"), n, node) {
		add_bind(json_object_get(node, "mount"), false);
		add_bind(json_object_get(node, "store"), true);
		json_array_foreach(json_object_get(node, "stores"), disk, folder)
			add_bind(folder, true);
	}
	json_decref(status);
	return 0;
}

static void print_variable(const char *name, const char *value)
{
	char *word = shell_quote(value);

	printf("%s=%s\n", name, word);
	free(word);
}

static int print_needs(const char *library, const char *mount)
{
	setenv("STAGEFS_BIND", library, 1);
	if (add_job_binds(mount))
		return EXIT_FAILED;
	print_variable("STAGEFS_PRELOAD", library);
	print_variable("STAGEFS_BIND", getenv("STAGEFS_BIND"));
	return EXIT_DONE;
}

static int run_exec(int argc, char **argv)
{
	char library[PATH_MAX];

	if (print && argc > 1)
		return usage_error("--print runs no command, and takes one mount, not also '%s'", argv[1]);
	if (!print && !argc)
		return usage_error("'exec' needs a command");
	if (print)
		return find_library(LIBRARY, library) ? EXIT_FAILED : print_needs(library, argv[0]);
	if (enter_if_outside())
		return EXIT_CANNOT_ENTER;
	return preload_library(LIBRARY) ? EXIT_FAILED : become(argc, argv);
}

static const struct command_option options[] = {
	{ "print", NULL,
	  "print what a container needs, as shell assignments: STAGEFS_PRELOAD, the\n"
	  "library; and STAGEFS_BIND, the paths that must have the same names inside" },
	{ 0 },
};

const struct command exec_command = {
	.name = "exec",
	.operands = "COMMAND [ARGUMENT]... | --print [MOUNT]",
	.summary = "Run a command so that it reads and writes its node's disks directly.",
	.details = "Adds the preload library to LD_PRELOAD, and becomes COMMAND. The exit status is COMMAND's;\n"
		   "or 127 if it is not found, and 126 if it cannot be run.\n",
	.examples = "  stagectl exec mpiexec -n 8 ./simulation /tmp/bb/case1\n"
		    "  mpiexec -n 8 stagectl exec ./simulation /tmp/bb/case1\n"
		    "  eval \"$(stagectl exec --print)\"\n"
		    "  apptainer exec --bind \"$STAGEFS_BIND\" --env LD_PRELOAD=\"$STAGEFS_PRELOAD\" app.sif "
		    "./simulation\n",
	.options = options,
	.take_option = take_option,
	.run = run_exec,
	.runs_operands = true,
};
