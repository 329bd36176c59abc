/* Builds a launcher's command line and starts it. For single-threaded callers. No shell of ours reads the words. */
#include "fs/cluster/launcher.h"

#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/base/text.h"
#include "fs/cluster/job.h"

#define BLANKS " \t\r\n"
#define COMMAND_WAIT_NS (15 * NS_PER_S)

/* Copies one word without its quoting, and returns where it ended; NULL if a quote is left open. */
static const char *read_word(const char *at, char *word)
{
	char quote = '\0';

	for (; *at && (quote || !strchr(BLANKS, *at)); at++) {
		if (*at == quote)
			quote = '\0';
		else if (!quote && (*at == '\'' || *at == '"'))
			quote = *at;
		else if (*at == '\\' && at[1] && (!quote || (quote == '"' && strchr("\"\\$`", at[1]))))
			*word++ = *++at;
		else
			*word++ = *at;
	}
	*word = '\0';
	return quote ? NULL : at;
}

char **words_split(const char *text)
{
	char **words = xcalloc(strlen(text) / 2 + 2, sizeof(*words)), *word = xmalloc(strlen(text) + 1);

	for (size_t count = 0; text && *(text += strspn(text, BLANKS)); count++) {
		text = read_word(text, word);
		words[count] = xstrdup(word);
	}
	free(word);
	if (text)
		return words;
	words_free(words);
	return NULL;
}

void words_free(char **words)
{
	for (size_t i = 0; words && words[i]; i++)
		free(words[i]);
	free(words);
}

bool launcher_is_whole(const char *launcher)
{
	return launcher && !strstr(launcher, "{host}");
}

bool is_remote_shell(const char *word)
{
	const char *name = basename(word);

	return strcmp(name, "ssh") == 0 || strcmp(name, "rsh") == 0 || strcmp(name, "pjrsh") == 0;
}

bool launcher_is_in_clear(const char *launcher)
{
	static const char *const programs[] = { "aprun",     "blaunch", "flux",	 "jsrun", "mpiexec", "mpirun",
						"pbs_tmrsh", "pbsdsh",	"pjrsh", "qrsh",  "rsh",     "srun" };
	char **words = words_split(launcher ? launcher : "");
	bool found = false;

	for (size_t i = 0; words && words[i]; i++) {
		char *name = basename(words[i]);

		name[strcspn(name, ".")] = '\0'; /* mpiexec.mpich */
		for (size_t k = 0; k < ARRAY_SIZE(programs); k++)
			found |= strcmp(name, programs[k]) == 0;
	}
	words_free(words);
	return found;
}

static char **command_line(const struct launch *launch)
{
	char **words = words_split(launch->launcher ? launch->launcher : "");
	bool remote_shell = false;
	size_t count = 0;

	if (!words)
		return NULL;
	for (; words[count]; count++) {
		char *typed = words[count];

		remote_shell |= is_remote_shell(typed);
		words[count] = replace_all(typed, "{host}", launch->host);
		free(typed);
	}
	words = xrealloc(words, (count + 3) * sizeof(*words));
	words[count++] = remote_shell ? shell_quote(launch->program) : xstrdup(launch->program);
	words[count++] = xstrdup(launch->argument);
	words[count] = NULL;
	return words;
}

void close_once(int *fd)
{
	if (*fd >= 0)
		close(*fd);
	*fd = -1;
}

void close_above(int last)
{
	DIR *listing = opendir("/proc/self/fd");
	const struct dirent *entry;

	if (!listing)
		return;
	while ((entry = readdir(listing))) {
		int fd = (int)strtol(entry->d_name, NULL, 10);

		if (fd > last && fd != dirfd(listing))
			close(fd);
	}
	closedir(listing);
}

void close_inherited(void)
{
	close_above(STDERR_FILENO);
}

static void become_child(const struct launch *launch, const int *standard_fds)
{
	sigset_t none;

	/* In its own session, it gets neither the Ctrl-C nor the hang-up that is meant for the caller. */
	if (!launch->same_session)
		setsid();
	for (int fd = 0; fd < 3; fd++)
		dup2(standard_fds[fd], fd);
	close_inherited();
	signal(SIGPIPE, SIG_DFL);
	sigemptyset(&none);
	sigprocmask(SIG_SETMASK, &none, NULL);
	if (launch->directory && chdir(launch->directory) != 0 && chdir("/") != 0)
		_exit(127);
}

int child_fork(const struct launch *launch, struct child *child)
{
	int ours[3] = { -1, -1, -1 }, theirs[3] = { -1, -1, -1 }, ends[2], err = 0;
	pid_t pid = 0;

	for (int fd = 0; fd < 3; fd++) {
		if (pipe2(ends, O_CLOEXEC) != 0) {
			err = -errno;
			break;
		}
		ours[fd] = ends[fd == STDIN_FILENO];
		theirs[fd] = ends[fd != STDIN_FILENO];
		fcntl(ours[fd], F_SETFL, O_NONBLOCK);
	}
	if (!err && (pid = fork()) < 0)
		err = -errno;
	if (!err && pid == 0) {
		become_child(launch, theirs);
		*child = (struct child){ 0, -1, -1, -1 };
		return 0;
	}
	for (int fd = 0; fd < 3; fd++) {
		close_once(&theirs[fd]);
		if (err)
			close_once(&ours[fd]);
	}
	*child = (struct child){ err ? 0 : pid, ours[0], ours[1], ours[2] };
	return err;
}

/* We stay the process that the launcher watches. A grandchild, which nobody need reap, carries the data. */
int child_interpose(void (*carry)(void *arg, int from_fd, int to_fd), void *arg)
{
	int input[2], output[2], status = 0;
	pid_t pid;

	if (pipe2(input, O_CLOEXEC) != 0 || pipe2(output, O_CLOEXEC) != 0 || (pid = fork()) < 0)
		return -errno;
	if (pid == 0) {
		pid = fork();
		if (pid == 0) {
			close(input[0]);
			close(output[1]);
			signal(SIGPIPE, SIG_IGN);
			carry(arg, output[0], input[1]);
		}
		_exit(pid < 0);
	}
	waitpid(pid, &status, 0);
	/* Some launchers take the end of a process's output for the end of the process, so a copy stays open. */
	if (fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 3) < 0 || dup2(input[0], STDIN_FILENO) < 0 ||
	    dup2(output[1], STDOUT_FILENO) < 0)
		return -errno;
	for (int end = 0; end < 2; end++) {
		close(input[end]);
		close(output[end]);
	}
	return status ? -EAGAIN : 0;
}

static void unset_matching(const char *pattern)
{
	for (size_t i = 0; environ[i];) {
		char *name = xasprintf("%.*s", (int)strcspn(environ[i], "="), environ[i]);

		if (fnmatch(pattern, name, 0) != 0 || !strchr(environ[i], '=') || unsetenv(name) != 0)
			i++;
		free(name);
	}
}

/*
 * srun reads most of its options from the environment too. These would clash with ours, narrow the step, take its input
 * or output from us, or run something else in it. What finds the controller, the job and its network must stay.
 */
static void prepare_step(void)
{
	char **patterns = words_split(
		"SRUN_* SLURM_NTASKS* SLURM_NPROCS SLURM_N*_PER_* SLURM_CPUS_PER_* SLURM_CPU_* SLURM_CORE_SPEC "
		"SLURM_THREAD* SLURM_HINT SLURM_MEM_* SLURM_GPU* SLURM_GRES* SLURM_STEP_GRES SLURM_TRES_* SLURM_EXACT "
		"SLURM_EXCLUSIVE SLURM_OVERCOMMIT SLURM_DIST* SLURM_HOSTFILE SLURM_ARBITRARY_NODELIST SLURM_CONSTRAINT "
		"SLURM_SPREAD_* SLURM_USE_MIN_NODES SLURM_RESV_PORTS SLURM_STD*MODE SLURM_OPEN_MODE SLURM_LABELIO "
		"SLURM_UNBUFFEREDIO SLURM_DEBUG SLURMD_DEBUG SLURM_TIMELIMIT SLURM_SIGNAL SLURM_DEPENDENCY SLURM_WAIT "
		"SLURM_KILL_BAD_EXIT SLURM_MPI_TYPE SLURM_EXPORT_ENV SLURM_REMOTE_CWD SLURM_WORKING_DIR SLURM_BCAST* "
		"SLURM_COMPRESS SLURM_SEND_LIBS SLURM_BURST_BUFFER SLURM_SRUN_MULTI SLURM_EXTERNAL_LAUNCHER "
		"SLURM_PROLOG SLURM_EPILOG SLURM_TASK_PROLOG SLURM_TASK_EPILOG SLURM_PROFILE SLURM_ACCTG_FREQ");

	for (size_t i = 0; patterns && patterns[i]; i++)
		unset_matching(patterns[i]);
	words_free(patterns);
	/* Or one node's want of memory could end all daemons. An older srun would refuse this as an option. */
	setenv("SLURM_OOM_KILL_STEP", "0", 1);
}

static void prepare_whole(void)
{
	/* Daemons take these for the launcher's word on how many it has started, and in which order. */
	static const char *const stale[] = { "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "PMI_SIZE", "PMI_RANK" };

	for (size_t i = 0; i < ARRAY_SIZE(stale); i++)
		unsetenv(stale[i]);
	/*
	 * A launcher that meets a broken pipe may end all that it started, and may print long after we have
	 * gone: at a time limit, for one. So it holds reading ends of its own.
	 */
	open("/proc/self/fd/1", O_RDONLY | O_NONBLOCK); /* NOLINT(android-cloexec-open): to be inherited */
	open("/proc/self/fd/2", O_RDONLY | O_NONBLOCK); /* NOLINT(android-cloexec-open): likewise */
}

void launcher_exec(const struct launch *launch)
{
	char **words = command_line(launch);

	unsetenv(NAMESPACE_VARIABLE);
	unsetenv(OPEN_MPI_PREFIX NAMESPACE_VARIABLE);
	if (launcher_is_whole(launch->launcher))
		prepare_whole();
	if (launch->launcher && strncmp(launch->launcher, STEP_LAUNCHER, strlen(STEP_LAUNCHER)) == 0)
		prepare_step();
	if (words)
		execvp(words[0], words);
	dprintf(STDERR_FILENO, "cannot run %s: %s\n", words ? words[0] : launch->launcher,
		strerror(words ? errno : EINVAL));
	_exit(127);
}

int launcher_start(const struct launch *launch, struct child *child)
{
	const int err = child_fork(launch, child);

	if (!err && child->pid == 0)
		launcher_exec(launch);
	return err;
}

void child_signal(const struct child *child, int number)
{
	/* The group does not exist until the child has got as far as setsid(). */
	if (child->pid && kill(-child->pid, number) != 0)
		kill(child->pid, number);
}

static void remember(struct output_tail *said, const char *text, size_t len)
{
	size_t room = sizeof(said->text) - 1, old = strlen(said->text);
	size_t new = MIN(len, room), kept = MIN(old, room - new);

	memmove(said->text, said->text + old - kept, kept);
	for (size_t i = 0; i < new; i++)
		said->text[kept + i] = (char)(text[len - new + i] ? text[len - new + i] : ' ');
	said->text[kept + new] = '\0';
}

void output_tail_add_line(struct output_tail *said, const char *line)
{
	if (!*line)
		return;
	remember(said, line, strlen(line));
	remember(said, "\n", 1);
}

bool output_tail_read(struct output_tail *said, int *fd)
{
	char text[4096];
	ssize_t len = *fd < 0 ? 0 : read(*fd, text, sizeof(text));

	if (len > 0)
		remember(said, text, (size_t)len);
	else if (len == 0 || errno != EAGAIN)
		close_once(fd);
	return len > 0;
}

char *output_tail_quote(const struct output_tail *said)
{
	char *words = xmalloc(3 * sizeof(said->text) + 32), *end = words;
	const char *at = said->text;

	*words = '\0';
	while (*(at += strspn(at, "\r\n "))) {
		size_t len = strcspn(at, "\r\n");

		end = mempcpy(stpcpy(end, end == words ? ", saying \"" : " / "), at, len);
		at += len;
	}
	if (end > words)
		memcpy(end, "\"", 2);
	return words;
}

/* Returns whether the output has ended in time. */
static bool collect_output(struct child *child, FILE *output, struct output_tail *said)
{
	const int64_t deadline_ns = awake_ns() + COMMAND_WAIT_NS;

	while ((child->output_fd >= 0 || child->error_fd >= 0) && time_left_ns(deadline_ns)) {
		struct pollfd fds[] = { { child->output_fd, POLLIN, 0 }, { child->error_fd, POLLIN, 0 } };
		char text[4096];
		ssize_t len;

		poll(fds, ARRAY_SIZE(fds), (int)(sleep_time_ns(deadline_ns) / NS_PER_MS) + 1);
		output_tail_read(said, &child->error_fd);
		len = child->output_fd < 0 ? 0 : read(child->output_fd, text, sizeof(text));
		if (len > 0)
			fwrite(text, 1, (size_t)len, output);
		else if (len == 0 || errno != EAGAIN)
			close_once(&child->output_fd);
	}
	return child->output_fd < 0;
}

char *command_output(const char *const *words, const char *unset, struct reason *why)
{
	struct output_tail said = { "" };
	char *text = NULL, *quoted;
	struct child child;
	int status = 0, err = child_fork(&(struct launch){ .same_session = true }, &child);
	FILE *output;
	size_t len;

	if (err) {
		reason_set(why, err, "cannot run %s: %s", words[0], strerror(-err));
		return NULL;
	}
	if (child.pid == 0) {
		if (unset)
			unset_matching(unset);
		execvp(words[0], (char *const *)words);
		dprintf(STDERR_FILENO, "%s\n", strerror(errno));
		_exit(127);
	}
	close_once(&child.input_fd);
	output = open_memstream(&text, &len);
	if (!output || !collect_output(&child, output, &said)) {
		err = -ETIMEDOUT;
		kill(child.pid, SIGKILL);
	}
	close_once(&child.output_fd);
	close_once(&child.error_fd);
	waitpid(child.pid, &status, 0);
	if (output && fclose(output) == 0 && !err && status == 0)
		return text;
	quoted = output_tail_quote(&said);
	reason_set(why, -EIO, "%s %s%s", words[0], err ? "gave no answer" : "failed", quoted);
	free(quoted);
	free(text);
	return NULL;
}
