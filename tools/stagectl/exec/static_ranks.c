#include "tools/stagectl/exec/static_ranks.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/util.h"
#include "tools/stagectl/exec/enter.h"

#define ADDED_WORDS 4

static bool is_among(const char *word, const char *const *patterns)
{
	while (*patterns && fnmatch(*patterns, word, 0) != 0)
		patterns++;
	return *patterns;
}

bool is_other_launcher(const char *path)
{
	static const char *const names[] = { "mpiexec*", "mpirun*", "orterun",	 "prterun", "aprun", "jsrun", "flux",
					     "blaunch",	 "pbsdsh",  "pbs_tmrsh", "pjrsh",   "qrsh",  "rsh",   NULL };

	return is_among(basename(path), names);
}

/* How many words after the first are its values, of those that may be named like a program, as in `--map-by node`. */
static size_t count_values(char **words)
{
	static const char *const with_one[] = { "-*-by",       "-*-to",		 "-*launcher",
						"-*bootstrap", "-launcher-exec", "-bootstrap-exec",
						"-*-agent",    "-*file",	 "-f",
						NULL };
	static const char *const with_two[] = { "-*mca", "-env", "-genv", NULL };

	if (words[1] && is_among(*words, with_two))
		return strchr(words[1], '=') ? 1 : 2;
	return is_among(*words, with_one);
}

static bool is_program(const char *path)
{
	struct stat info;

	return stat(path, &info) == 0 && S_ISREG(info.st_mode) && access(path, X_OK) == 0;
}

/* On the PATH, or else here, as launchers look. Fills in PATH_MAX bytes. An option's value may be a library. */
static bool find_program(const char *word, char *path)
{
	const char *at = strchr(word, '/') ? NULL : getenv("PATH");

	if (*word == '-' || fnmatch("*.so", word, 0) == 0 || strstr(basename(word), ".so."))
		return false;
	for (; at; at = strchr(at, ':') ? strchr(at, ':') + 1 : NULL)
		if (snprintf(path, PATH_MAX, "%.*s/%s", (int)strcspn(at, ":"), at, word) < PATH_MAX && is_program(path))
			return true;
	return snprintf(path, PATH_MAX, "%s", word) < PATH_MAX && is_program(path);
}

static bool is_static(const char *path)
{
	const int fd = open(path, O_RDONLY | O_CLOEXEC);
	ElfW(Ehdr) head;
	ElfW(Phdr) part;
	bool is = pread(fd, &head, sizeof(head), 0) == sizeof(head) && memcmp(head.e_ident, ELFMAG, SELFMAG) == 0 &&
		  head.e_phentsize == sizeof(part);

	for (size_t i = 0; is && i < head.e_phnum; i++)
		is = pread(fd, &part, sizeof(part), (off_t)(head.e_phoff + i * sizeof(part))) == sizeof(part) &&
		     part.p_type != PT_INTERP;
	if (fd >= 0)
		close(fd);
	return is;
}

/* Flux's other commands start no rank of this job. */
static bool starts_ranks(const char *path, char **words)
{
	return strcmp(basename(path), "flux") != 0 ||
	       (words[1] && (!strcmp(words[1], "run") || !strcmp(words[1], "submit") || !strcmp(words[1], "exec")));
}

/* Of each part between colons, only the first program counts: later ones are its arguments. Flux's `run` is none. */
void bring_static_ranks(const char *path, char **words, const char *stagectl, const char *tag)
{
	char job[64], program[PATH_MAX], **line, **next;
	bool has_program = false;
	size_t count = 0, nr_values = strcmp(basename(path), "flux") == 0;

	while (words[count])
		count++;
	if (!count || !starts_ranks(path, words) || !(next = line = calloc((1 + ADDED_WORDS) * count, sizeof(*line))))
		return;
	snprintf(job, sizeof(job), ENTER_JOB "%.*s", (int)strcspn(tag, ":"), tag);
	*next++ = *words;
	while (*++words) {
		const bool is_value = nr_values;

		nr_values = is_value ? nr_values - 1 : has_program ? 0 : count_values(words);
		if (!is_value && !has_program && (has_program = find_program(*words, program)) && is_static(program))
			next = mempcpy(next, (const char *[ADDED_WORDS]){ stagectl, ARGUMENT_ENTER, job, "." },
				       ADDED_WORDS * sizeof(*line));
		has_program &= strcmp(*words, ":") != 0;
		*next++ = *words;
	}
	if (next != line + count)
		execv(path, line);
	free(line);
}
