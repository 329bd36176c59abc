#include "fs/base/mountinfo.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>

/* The kernel writes blanks and backslashes as \ooo. Undoes that in place. */
static char *unescape(char *text)
{
	char *end = text;

	for (const char *at = text; *at;) {
		if (*at == '\\' && strspn(at + 1, "01234567") >= 3) {
			*end++ = (char)((at[1] - '0') << 6 | (at[2] - '0') << 3 | (at[3] - '0'));
			at += 4;
		} else {
			*end++ = *at++;
		}
	}
	*end = '\0';
	return text;
}

/* "ID PARENT MAJOR:MINOR ROOT PATH OPTIONS [TAG]... - TYPE SOURCE OPTIONS" */
static bool parse_line(char *line, struct mountinfo *mount)
{
	char *rest = strstr(line, " - "), *fields[5], *type, *source, *colon;
	unsigned long major_number;

	if (!rest)
		return false;
	*rest = '\0';
	rest += 3;
	for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
		fields[i] = strsep(&line, " ");
	type = strsep(&rest, " ");
	source = strsep(&rest, " ");
	if (!fields[2] || !fields[3] || !fields[4] || !source)
		return false;
	major_number = strtoul(fields[2], &colon, 10);
	*mount = (struct mountinfo){
		.dev = makedev(major_number, strtoul(colon + (*colon == ':'), NULL, 10)),
		.root = unescape(fields[3]),
		.path = unescape(fields[4]),
		.type = unescape(type),
		.source = unescape(source),
		.options = rest ? rest : "",
	};
	return true;
}

int mountinfo_each(int (*visit)(const struct mountinfo *mount, void *arg), void *arg)
{
	FILE *table = fopen("/proc/self/mountinfo", "re");
	struct mountinfo mount;
	char *line = NULL;
	size_t size = 0;
	int result = 0;

	if (!table)
		return -errno;
	while (!result && getline(&line, &size, table) > 0)
		if (parse_line(line, &mount))
			result = visit(&mount, arg);
	free(line);
	fclose(table);
	return result;
}

char *mountinfo_option(const struct mountinfo *mount, const char *name)
{
	/* The first option is always "rw" or "ro". */
	char *start = xasprintf(",%s=", name);
	const char *found = strstr(mount->options, start), *value = found ? found + strlen(start) : NULL;

	free(start);
	return value ? unescape(xasprintf("%.*s", (int)strcspn(value, ",\n"), value)) : NULL;
}
