#include "bench/stagebench/workloads/ior_deck.h"

#include <errno.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench/stagebench/core/run.h"

#define BLANKS " \t\v\f"
#define MAX_DECK_BYTES (1 << 20)
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* One with no name is a RUN. */
struct directive {
	const char *name, *value;
	int line;
};

static struct {
	const char *path;
	char text[MAX_DECK_BYTES + 1];
	struct directive *directives;
	int count, line;
} deck;

static char *trim(char *text)
{
	size_t length = strlen(text += strspn(text, BLANKS));

	while (length && strchr(BLANKS, text[length - 1]))
		text[--length] = '\0';
	return text;
}

static void split_line(char *line, void (*apply)(const char *name, const char *value))
{
	while (line) {
		char *value = trim(strsep(&line, ",")), *name = strsep(&value, "=");

		if (!value && !*name)
			continue;
		if (!value)
			run_refuse("'%.80s' is not NAME=VALUE", name);
		apply(trim(name), trim(value));
	}
}

void deck_apply_line(const char *line, void (*apply)(const char *name, const char *value))
{
	static char copies[4 * PATH_MAX];
	static size_t used;
	const size_t size = strlen(line) + 1;

	if (size > sizeof(copies) - used)
		run_refuse("the directives are too long");
	used += size;
	split_line(memcpy(copies + used - size, line, size), apply);
}

static void point_at(const char *unit, int number)
{
	snprintf(run.place, sizeof(run.place), "%s, %s %d: ", deck.path, unit, number);
}

static void remember(const char *name, const char *value)
{
	if (deck.count % 64 == 0)
		deck.directives = run_resize(deck.directives, (size_t)deck.count + 64, sizeof(*deck.directives));
	deck.directives[deck.count++] = (struct directive){ name, value, deck.line };
}

static bool is_mark(const char *line, const char *word)
{
	return strncasecmp(line, "ior", 3) == 0 && strcasecmp(line + 3 + strspn(line + 3, BLANKS), word) == 0;
}

static void read_text(void)
{
	int length = 0; /* or -errno */

	if (run.rank == 0) {
		FILE *file = fopen(deck.path, "re");

		length = file ? (int)fread(deck.text, 1, MAX_DECK_BYTES, file) : 0;
		if (!file || ferror(file))
			length = -errno;
		if (file)
			fclose(file);
	}
	MPI_Bcast(&length, 1, MPI_INT, 0, MPI_COMM_WORLD);
	if (length < 0)
		run_refuse("cannot read %s: %s", deck.path, strerror(-length));
	MPI_Bcast(deck.text, length, MPI_CHAR, 0, MPI_COMM_WORLD);
	if (length == MAX_DECK_BYTES || strlen(deck.text) < (size_t)length)
		run_refuse("%s is not plain text of less than 1 MiB", deck.path);
}

void deck_read(const char *path)
{
	bool started = false;
	char *rest;

	deck.path = path;
	run_start_mpi();
	read_text();
	rest = deck.text + (strncmp(deck.text, BYTE_ORDER_MARK, 3) == 0 ? 3 : 0);
	while (rest) {
		const size_t length = strcspn(rest, "\r\n");
		const bool has_both = strncmp(rest + length, "\r\n", 2) == 0;
		char *line = strsep(&rest, "\r\n");

		if (has_both)
			rest++;
		line = trim(strsep(&line, "#"));
		point_at("line", ++deck.line);
		if (!started)
			started = is_mark(line, "start");
		else if (is_mark(line, "stop"))
			break;
		else if (strcasecmp(line, "run") == 0)
			remember(NULL, NULL);
		else
			split_line(line, remember);
	}
	*run.place = '\0';
	if (!started)
		run_refuse("%s has no line IOR START", path);
	/* IOR runs what follows the last RUN too. */
	if (!deck.count || deck.directives[deck.count - 1].name)
		remember(NULL, NULL);
}

bool deck_apply(int number, void (*apply)(const char *name, const char *value))
{
	int test = 0;

	for (const struct directive *at = deck.directives; at < deck.directives + deck.count; at++) {
		point_at("line", at->line);
		if (at->name) {
			apply(at->name, at->value);
		} else if (test++ == number) {
			point_at("test", test);
			return true;
		}
	}
	*run.place = '\0';
	return false;
}
