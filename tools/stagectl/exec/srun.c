#include "tools/stagectl/exec/srun.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/control/mounts.h"
#include "staging/common/path.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/run/run.h"

#define SHIM "stagefs-shim"
#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127

/* What srun's options say, up to its program. */
struct srun_request {
	const char *directory;
	const char *obstacle; /* an option that needs the program to be the user's own */
	bool contained;	      /* a container has its own directory, and no stagectl */
};

static bool starts_with(const char *text, const char *start)
{
	return strncmp(text, start, strlen(start)) == 0;
}

/* The caller frees it. */
static char *real_srun(const char *typed)
{
	const char *path = getenv("PATH");

	if (strchr(typed, '/'))
		return xstrdup(typed);
	while (path && *path) {
		const int len = (int)strcspn(path, ":");
		char *candidate = xasprintf("%.*s%ssrun", len, path, len ? "/" : "");

		if (!strstr(candidate, "/" SHIM "/") && access(candidate, X_OK) == 0)
			return candidate;
		free(candidate);
		path += len + (path[len] != '\0');
	}
	return NULL;
}

/* Versions and plug-ins add options, so srun is asked. Without a program it only complains. */
static bool takes_next_word(const char *srun, const char *option)
{
	char said[1024] = "";
	size_t len = 0;
	int ends[2];
	pid_t pid;

	if ((option[1] == '-' && strchr(option, '=')) || pipe2(ends, O_CLOEXEC) != 0)
		return false;
	pid = fork();
	if (pid == 0) {
		dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
		dup2(ends[1], STDOUT_FILENO);
		dup2(ends[1], STDERR_FILENO);
		setenv("LC_ALL", "C", 1);
		execl(srun, srun, option, NULL);
		_exit(EXIT_NOT_FOUND);
	}
	close(ends[1]);
	for (ssize_t got; (got = read(ends[0], said + len, sizeof(said) - 1 - len)) > 0;)
		len += (size_t)got;
	close(ends[0]);
	if (pid > 0)
		waitpid(pid, NULL, 0);
	return strstr(said, "requires an argument") != NULL;
}

/* Copies srun's options to `words`, and returns what follows them. */
static char **read_options(const char *srun, char **argv, struct word_list *words, struct srun_request *asked)
{
	for (; *argv && (*argv)[0] == '-' && (*argv)[1]; argv++) {
		const char *option = *argv;

		if (strcmp(option, "--") == 0)
			return argv + 1;
		word_add(words, option);
		if (starts_with(option, "--multi") || starts_with(option, "--bcast"))
			asked->obstacle = option;
		asked->contained |= starts_with(option, "--container");
		if (argv[1] && takes_next_word(srun, option)) {
			word_add(words, *++argv);
			if (strcmp(option, "-D") == 0 || starts_with(option, "--chd"))
				asked->directory = *argv;
		} else if (starts_with(option, "-D")) {
			asked->directory = option + strlen("-D");
		} else if (starts_with(option, "--chd") && strchr(option, '=')) {
			asked->directory = strchr(option, '=') + 1;
		}
	}
	return argv;
}

/* The directory with its links followed if it is in a mount, which the caller frees; else NULL. */
static char *in_mount(const char *directory)
{
	struct mount_table table = mounts_read();
	const struct mount_entry *entry = NULL;
	char *path = NULL;

	if (path_follow(directory, NULL, &path) == 0)
		entry = mounts_find(&table, path);
	if (!entry || strcmp(entry->type, "fuse.stagefs") != 0) {
		free(path);
		path = NULL;
	}
	mounts_free(&table);
	return path;
}

static void add_entrance(struct word_list *words, const char *directory, const char *program)
{
	const char *outside = getenv("STAGEFS_RUN_DIRECTORY");
	char *self = realpath("/proc/self/exe", NULL);

	/* The first word, so that the user's own name for the step wins. */
	if (words->count > 1 && strcmp(words->words[1], "--job-name=") == 0) {
		free(words->words[1]);
		words->words[1] =
			xasprintf("--job-name=%s", strrchr(program, '/') ? strrchr(program, '/') + 1 : program);
	}
	word_add(words, "--chdir");
	word_add(words, outside ? outside : "/");
	word_add(words, self ? self : "stagectl");
	word_add(words, ARGUMENT_ENTER);
	word_add(words, directory);
	free(self);
}

/* Returns whether it changed anything, or -1 if it should and cannot. A colon starts the next part of the job. */
static int rewrite(const char *srun, char **argv, struct word_list *words)
{
	int changed = 0;

	word_add(words, srun);
	word_add(words, "--job-name=");
	while (*argv) {
		struct srun_request asked = { getenv("SLURM_REMOTE_CWD"), NULL, false };
		const size_t first = words->count;
		char *directory;

		argv = read_options(srun, argv, words, &asked);
		changed |= hosts_steer_srun(words, first);
		if (*argv && strcmp(*argv, ":") != 0 && !asked.contained &&
		    (directory = in_mount(asked.directory ? asked.directory : "."))) {
			if (asked.obstacle)
				failure("srun %s cannot start its tasks in %s; run it from elsewhere, and have them "
					"change directory, as in 'env -C DIR PROGRAM'",
					asked.obstacle, directory);
			add_entrance(words, directory, *argv);
			free(directory);
			if (asked.obstacle)
				return -1;
			changed = 1;
		}
		while (*argv) {
			word_add(words, *argv);
			if (strcmp(*argv++, ":") == 0)
				break;
		}
	}
	return changed;
}

int srun_exec(char **argv)
{
	const char *name = strrchr(argv[0], '/') ? strrchr(argv[0], '/') + 1 : argv[0];
	struct word_list words = { 0 };
	int changed, err = EINVAL;
	char *srun;

	if (strcmp(name, "srun") != 0)
		return execvp(argv[0], argv);
	if (!(srun = real_srun(argv[0]))) {
		errno = ENOENT;
		return -1;
	}
	changed = rewrite(srun, argv + 1, &words);
	if (changed >= 0) {
		execv(srun, changed ? words.words : argv);
		err = errno;
	}
	word_list_clear(&words);
	free(srun);
	errno = err;
	return -1;
}

void srun_stand_in(void)
{
	static const char *const places[] = { SHIM, "../share/stagefs/" SHIM };
	char *self = realpath("/proc/self/exe", NULL), *here = getcwd(NULL, 0), *srun = real_srun("srun");
	const char *old = getenv("PATH");

	if (here)
		setenv("STAGEFS_RUN_DIRECTORY", here, 1);
	for (size_t i = 0; self && srun && old && i < ARRAY_SIZE(places); i++) {
		char *directory = xasprintf("%.*s/%s", (int)(path_name(self) - 1 - self), self, places[i]);
		char *path = xasprintf("%s:%s", directory, old);

		if (!strchr(directory, ':') && access(directory, X_OK) == 0) {
			setenv("STAGEFS_RUN_STAGECTL", self, 1);
			setenv("PATH", path, 1);
			old = NULL;
		}
		free(path);
		free(directory);
	}
	free(srun);
	free(here);
	free(self);
}

static int cannot_run(const char *program)
{
	const int err = errno;

	failure("cannot run %s: %s", program, strerror(err));
	return err == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

int srun_main(char **argv)
{
	argv[0] = "srun";
	srun_exec(argv);
	return cannot_run("srun");
}

int enter_main(char **argv)
{
	if (!argv[1] || !argv[2])
		return usage_error(ARGUMENT_ENTER " is for stagectl's own use");
	if (chdir(argv[1]) != 0)
		return failure("cannot enter %s on this node: %s", argv[1], strerror(errno));
	setenv("PWD", argv[1], 1);
	execvp(argv[2], argv + 2);
	/* srun looks in the working directory too. */
	if (errno == ENOENT && !strchr(argv[2], '/'))
		execv(argv[2], argv + 2);
	return cannot_run(argv[2]);
}
