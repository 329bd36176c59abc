#include "tools/stagectl/exec/srun.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/cluster/job.h"
#include "fs/control/mounts.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/exec/enter.h"
#include "tools/stagectl/exec/streams.h"
#include "tools/stagectl/run/run.h"

#define LETTERS_WITHOUT_VALUE "EHlOQsuvXZ"

/* What srun's options say, up to its program. */
struct srun_request {
	const char *directory;
	const char *streams[NR_STREAMS], *open_mode;
	const char *obstacle;  /* an option that needs the program to be the user's own */
	const char *container; /* it has its own directory, and no stagectl */
	bool has_list;	       /* the program is a list of programs */
};

static bool starts_with(const char *text, const char *start)
{
	return strncmp(text, start, strlen(start)) == 0;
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

/* The value of an option that is `letter`, or `name` from its first `least` characters on; else `old`. */
static const char *value_of(const char *option, const char *next, char letter, const char *name, size_t least,
			    const char *old)
{
	const size_t len = strcspn(option, "=");

	if (option[1] == '-' && len >= least && strncmp(option, name, len) == 0)
		return option[len] ? option + len + 1 : next;
	option += 1 + strspn(option + 1, LETTERS_WITHOUT_VALUE);
	if (!letter || *option != letter)
		return old;
	return option[1] ? option + 1 : next;
}

static const char *either_variable(const char *name, const char *older)
{
	return getenv(name) ? getenv(name) : getenv(older);
}

/* Copies srun's options to `words`, and returns what follows them. */
static char **read_options(const char *srun, char **argv, struct word_list *words, struct srun_request *asked)
{
	const char **streams = asked->streams;

	asked->directory = getenv("SLURM_REMOTE_CWD");
	asked->open_mode = getenv("SLURM_OPEN_MODE");
	streams[0] = either_variable("SRUN_INPUT", "SLURM_STDINMODE");
	streams[1] = either_variable("SRUN_OUTPUT", "SLURM_STDOUTMODE");
	streams[2] = either_variable("SRUN_ERROR", "SLURM_STDERRMODE");
	for (; *argv && (*argv)[0] == '-' && (*argv)[1]; argv++) {
		const char *option = *argv, *next = NULL;

		if (strcmp(option, "--") == 0)
			return argv + 1;
		word_add(words, option);
		if (argv[1] && takes_next_word(srun, option))
			word_add(words, next = *++argv);
		asked->has_list |= starts_with(option, "--mu");
		asked->obstacle = starts_with(option, "--bcast") ? option : asked->obstacle;
		asked->container = starts_with(option, "--container") ? option : asked->container;
		asked->directory = value_of(option, next, 'D', "--chdir", strlen("--ch"), asked->directory);
		asked->open_mode = value_of(option, next, 0, "--open-mode", strlen("--op"), asked->open_mode);
		streams[0] = value_of(option, next, 'i', "--input", strlen("--inp"), streams[0]);
		streams[1] = value_of(option, next, 'o', "--output", strlen("--ou"), streams[1]);
		streams[2] = value_of(option, next, 'e', "--error", strlen("--er"), streams[2]);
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

static void add_made(struct word_list *words, char *word)
{
	word_add(words, word);
	free(word);
}

/* Whether slurmstepd would open this file itself, in the bare directory. */
static bool bypasses_cache(const char *pattern, const char *directory, const char *place)
{
	char *typed, *path = NULL;
	bool does;

	if (!pattern || !*place || !stream_is_opened_on_node(pattern))
		return false;
	typed = *pattern == '/' ? xstrdup(pattern) : xasprintf("%s/%s", directory ? directory : ".", pattern);
	does = path_follow(typed, NULL, &path) == 0 && path_below(path, place);
	free(path);
	free(typed);
	return does;
}

/* Of two such options, srun takes the last. */
static void take_over_streams(const struct srun_request *asked, const char *place, struct word_list *words,
			      struct word_list *entrance)
{
	const bool appends = asked->open_mode && (*asked->open_mode == 'a' || *asked->open_mode == 'A');

	for (int fd = 0; fd < NR_STREAMS; fd++) {
		const char *pattern =
			fd == STDERR_FILENO && !asked->streams[fd] ? asked->streams[STDOUT_FILENO] : asked->streams[fd];

		if (!bypasses_cache(pattern, asked->directory, place))
			continue;
		add_made(words, xasprintf("%s%s", stream_options[fd], fd == STDIN_FILENO ? "none" : "all"));
		add_made(entrance, xasprintf("%s%s", stream_options[fd], pattern));
		if (appends)
			word_add(entrance, STREAMS_APPEND);
	}
}

/* Slurm splits such a line at blanks and fills in what follows a percent sign, unless a backslash comes first. */
static void put_listed(FILE *list, const struct word_list *entrance)
{
	for (size_t i = 0; i < entrance->count; i++) {
		fputc(' ', list);
		for (const char *at = entrance->words[i]; *at; at++)
			fprintf(list, "%s%c", strchr(" \t'\\%#", *at) ? "\\" : "", *at);
	}
}

/* A copy of --multi-prog's file, with the entrance after each line's ranks. Returns its path, or NULL. */
static char *rewrite_list(const char *path, const struct word_list *entrance)
{
	FILE *old = fopen(path, "re"), *list = old ? fdopen(memfd_create("programs", 0), "w") : NULL;
	char *line = NULL;
	bool goes_on = false;
	size_t room = 0;

	while (list && getline(&line, &room, old) > 0) {
		const size_t blanks = strspn(line, " \t"), ranks = strcspn(line + blanks, " \t\r\n\\");
		const size_t head = goes_on || !ranks || line[blanks] == '#' ? 0 : blanks + ranks;

		fwrite(line, 1, head, list);
		if (head)
			put_listed(list, entrance);
		fputs(line + head, list);
		goes_on = strstr(line, "\\\n") != NULL;
	}
	free(line);
	if (old)
		fclose(old);
	return list && fflush(list) == 0 ? xasprintf("/proc/self/fd/%d", fileno(list)) : NULL;
}

/* Adds `program` too. `directory` is NULL if Slurm can enter it. Returns whether it could. */
static bool add_entrance(struct word_list *words, const struct srun_request *asked, const char *directory,
			 const char *program)
{
	const char *outside = getenv("STAGEFS_RUN_DIRECTORY"), *place = "";
	char *self = realpath("/proc/self/exe", NULL), *list = NULL;
	struct word_list entrance = { 0 };
	struct tag tag;

	/* The first word, so that the user's own name for the step wins. */
	if (words->count > 1 && strcmp(words->words[1], "--job-name=") == 0) {
		free(words->words[1]);
		words->words[1] = xasprintf("--job-name=%s", basename(program));
	}
	if (directory) {
		word_add(words, "--chdir");
		word_add(words, outside ? outside : "/");
	}
	add_made(&entrance, self ? self : xstrdup("stagectl"));
	word_add(&entrance, ARGUMENT_ENTER);
	if (enter_is_needed(&tag, &place))
		add_made(&entrance, xasprintf(ENTER_JOB "%s", tag.text));
	take_over_streams(asked, place, words, &entrance);
	word_add(&entrance, directory ? directory : ".");
	if (!asked->has_list)
		word_add_all(words, &entrance);
	else if (!(list = rewrite_list(program, &entrance)))
		failure("cannot read %s: %s", program, strerror(errno));
	word_add(words, list ? list : program);
	word_list_clear(&entrance);
	free(list);
	return list || !asked->has_list;
}

/* Adds the program if it needs an entrance. Returns whether it did, or -1 if it should and cannot. */
static int rewrite_part(const struct srun_request *asked, const char *program, struct word_list *words)
{
	char *directory = in_mount(asked->directory ? asked->directory : ".");
	const char *place = "", *obstacle = asked->obstacle ? asked->obstacle : asked->container;
	struct tag tag;
	const bool has_namespace = enter_is_needed(&tag, &place);
	int result = -1;

	if (!has_namespace && (!directory || asked->container))
		result = 0;
	else if (has_namespace && obstacle)
		failure("the tasks of srun %s would not see the job's files; %s", obstacle,
			asked->obstacle ? "leave that option out"
					: "let each task start its container, as Apptainer does");
	else if (obstacle)
		failure("srun %s cannot start its tasks in %s; run it from elsewhere, and have them change directory, "
			"as in 'env -C DIR PROGRAM'",
			obstacle, directory);
	else if (add_entrance(words, asked, directory, program))
		result = 1;
	free(directory);
	return result;
}

/* Returns whether it changed anything, or -1 if it should and cannot. A colon starts the next part of the job. */
static int rewrite(const char *srun, char **argv, struct word_list *words)
{
	int changed = 0;

	word_add(words, srun);
	word_add(words, "--job-name=");
	while (*argv) {
		struct srun_request asked = { 0 };
		const size_t first = words->count;
		int result;

		argv = read_options(srun, argv, words, &asked);
		changed |= srun_hosts_add(words, first);
		result = *argv && strcmp(*argv, ":") != 0 ? rewrite_part(&asked, *argv, words) : 0;
		if (result < 0)
			return -1;
		changed |= result;
		for (argv += result; *argv;) {
			word_add(words, *argv);
			if (strcmp(*argv++, ":") == 0)
				break;
		}
	}
	return changed;
}

int srun_exec(char **argv)
{
	struct word_list words = { 0 };
	int changed, err = EINVAL;
	char *srun;

	if (strcmp(basename(argv[0]), "srun") != 0)
		return execvp(argv[0], argv);
	if (!(srun = real_program(argv[0]))) {
		errno = ENOENT;
		return -1;
	}
	setenv(REWRITTEN_VARIABLE, "1", 1);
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
	char *here = getcwd(NULL, 0);

	if (here)
		setenv("STAGEFS_RUN_DIRECTORY", here, 1);
	stand_in_for("srun", "");
	free(here);
}

int srun_main(char **argv)
{
	argv[0] = "srun";
	srun_exec(argv);
	return cannot_run("srun");
}

int adopt_main(char **argv)
{
	if (!argv[1] || !argv[2])
		return usage_error(ARGUMENT_ADOPT " is for stagectl's own use");
	if (enter_if_outside())
		return EXIT_CANNOT_ENTER;
	if (strcmp(basename(argv[1]), "srun") == 0) {
		argv[2] = argv[1];
		srun_exec(argv + 2);
	} else if (strcmp(basename(argv[1]), "ssh") == 0) {
		ssh_exec(argv[1], argv + 2);
	} else {
		execv(argv[1], argv + 2);
	}
	return cannot_run(argv[1]);
}
