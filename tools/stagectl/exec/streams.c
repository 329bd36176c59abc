#include "tools/stagectl/exec/streams.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "fs/control/namespace.h"
#include "tools/stagectl/command.h"

#define DIGITS "0123456789"
#define MOST_WIDTH 10

const char *const stream_options[NR_STREAMS] = { "--input=", "--output=", "--error=" };

static bool has_field(const char *pattern, const char *letters)
{
	for (const char *at = pattern; (at = strchr(at, '%')); at += *at != '\0') {
		at += 1 + strspn(at + 1, DIGITS);
		if (*at && strchr(letters, *at))
			return true;
	}
	return false;
}

/* A backslash switches all fields off. */
bool stream_is_opened_on_node(const char *pattern)
{
	return !strchr(pattern, '\\') && has_field(pattern, "tnNu");
}

static const char *variable(const char *name, const char *otherwise)
{
	return getenv(name) ? getenv(name) : otherwise;
}

static void put_number(FILE *name, int width, const char *text, unsigned long modulus)
{
	const unsigned long number = strtoul(text, NULL, 10);

	fprintf(name, "%0*lu", width, modulus ? number % modulus : number);
}

/* Returns whether Slurm has such a field. */
static bool put_field(FILE *name, char letter, int width)
{
	const char *job_id = variable("SLURM_JOB_ID", "0"), *step = variable("SLURM_STEP_ID", "0");
	const char *index = variable("SLURM_ARRAY_TASK_ID", "4294967294");
	const char *numbers[] = { variable("SLURM_PROCID", "0"),
				  variable("SLURM_NODEID", "0"),
				  job_id,
				  job_id,
				  step,
				  index,
				  index,
				  variable("SLURM_ARRAY_JOB_ID", job_id) };
	const char *words[] = { variable("SLURMD_NODENAME", ""), variable("SLURM_JOB_USER", ""),
				variable("SLURM_JOB_NAME", ""), "%" };
	static const char number_letters[] = "tnjJsabA", word_letters[] = "Nux%";

	if (!letter)
		return false;
	if (strchr(word_letters, letter))
		return fputs(words[strchr(word_letters, letter) - word_letters], name) >= 0;
	if (!strchr(number_letters, letter))
		return false;
	put_number(name, width, numbers[strchr(number_letters, letter) - number_letters], letter == 'b' ? 10 : 0);
	if (letter == 'J')
		fprintf(name, ".%s", step);
	return true;
}

/* The caller frees it. */
static char *expand(const char *pattern)
{
	char *text = NULL;
	size_t len;
	FILE *name = open_memstream(&text, &len);

	if (!name)
		abort();
	for (const char *at = pattern; *at; at++) {
		const char *letter = at + 1 + strspn(at + 1, DIGITS);

		if (*at == '%' && put_field(name, *letter, (int)MIN(strtoul(at + 1, NULL, 10), MOST_WIDTH)))
			at = letter;
		else
			fputc(*at, name);
	}
	fclose(name);
	return text;
}

/* A node's tasks may share a file, which only the first may empty. The lock keeps the others back until it has. */
static int empty_once(int fd, const char *path, const struct tag *tag)
{
	char *word = xasprintf("%s %s", variable("SLURM_STEP_ID", ""), path);
	json_t *args = json_pack("{s:o}", "first", json_bytes(word)), *reply = NULL;
	struct reason why;
	int err = flock(fd, LOCK_EX) ? -errno : namespace_find(tag, args, true, &reply, &why);

	if (!err && json_get_bool(reply, "first") && ftruncate(fd, 0) != 0)
		err = -errno;
	flock(fd, LOCK_UN);
	json_decref(reply);
	json_decref(args);
	free(word);
	return err;
}

static int open_stream(int number, const char *pattern, bool append, const struct tag *tag)
{
	const bool empties = number != STDIN_FILENO && !append, is_own = has_field(pattern, "t");
	const int flags = number == STDIN_FILENO ? O_RDONLY : O_WRONLY | O_CREAT | O_APPEND;
	char *path = expand(pattern);
	const int fd = open(path, flags | O_CLOEXEC | (empties && is_own ? O_TRUNC : 0), 0666);
	int err = fd < 0 || dup2(fd, number) < 0 ? -errno : 0;

	if (!err && empties && !is_own)
		err = empty_once(fd, path, tag);
	if (err)
		failure("cannot open %s for srun %.*s: %s", path, (int)strlen(stream_options[number]) - 1,
			stream_options[number], strerror(-err));
	free(path);
	return err ? EXIT_FAILED : 0;
}

int streams_open(const char *const *patterns, bool append, const struct tag *tag)
{
	for (int fd = 0; fd < NR_STREAMS; fd++)
		if (patterns[fd] && open_stream(fd, patterns[fd], append, tag))
			return EXIT_FAILED;
	return 0;
}
