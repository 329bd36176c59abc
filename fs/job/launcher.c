/* Builds a launcher's command line and starts it. For single-threaded callers. No shell of ours reads the words. */
#include "fs/job/launcher.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/job/text.h"

#define BLANKS " \t\r\n"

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

/* These hand their words to a shell on the other host, which splits them again. */
static bool is_remote_shell(const char *word)
{
	const char *name = basename(word);

	return strcmp(name, "ssh") == 0 || strcmp(name, "rsh") == 0 || strcmp(name, "pjrsh") == 0;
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

void close_inherited(void)
{
	DIR *listing = opendir("/proc/self/fd");
	const struct dirent *entry;

	if (!listing)
		return;
	while ((entry = readdir(listing))) {
		int fd = (int)strtol(entry->d_name, NULL, 10);

		if (fd > STDERR_FILENO && fd != dirfd(listing))
			close(fd);
	}
	closedir(listing);
}

static _Noreturn void become_launcher(char **words, const char *directory, const int *standard_fds)
{
	sigset_t none;

	/* In its own session, it gets neither the Ctrl-C nor the hang-up that is meant for the caller. */
	setsid();
	for (int fd = 0; fd < 3; fd++)
		dup2(standard_fds[fd], fd);
	close_inherited();
	signal(SIGPIPE, SIG_DFL);
	sigemptyset(&none);
	sigprocmask(SIG_SETMASK, &none, NULL);
	if (directory && chdir(directory) != 0 && chdir("/") != 0)
		_exit(127);
	execvp(words[0], words);
	dprintf(STDERR_FILENO, "cannot run %s: %s\n", words[0], strerror(errno));
	_exit(127);
}

int launcher_start(const struct launch *launch, struct child *child)
{
	int ours[3] = { -1, -1, -1 }, theirs[3] = { -1, -1, -1 }, ends[2];
	char **words = command_line(launch);
	int err = words ? 0 : -EINVAL;
	pid_t pid = 0;

	for (int fd = 0; !err && fd < 3; fd++) {
		if (pipe2(ends, O_CLOEXEC) != 0) {
			err = -errno;
			break;
		}
		ours[fd] = ends[fd == STDIN_FILENO];
		theirs[fd] = ends[fd != STDIN_FILENO];
		fcntl(ours[fd], F_SETFL, O_NONBLOCK);
	}
	if (words && !err) {
		pid = fork();
		if (pid == 0)
			become_launcher(words, launch->directory, theirs);
		err = pid < 0 ? -errno : 0;
	}
	for (int fd = 0; fd < 3; fd++) {
		close_once(&theirs[fd]);
		if (err)
			close_once(&ours[fd]);
	}
	words_free(words);
	*child = (struct child){ err ? 0 : pid, ours[0], ours[1], ours[2] };
	return err;
}
