/*
 * Patterns among the sources of `stagectl run`. In a mount the job lists the directories: this host's daemon may be
 * dead or stopped, and glob(3) would pass over a directory whose node is lost as if it were empty.
 */
#include <fnmatch.h>
#include <glob.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#include "fs/control/jobs.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/run/run.h"

#define WILDCARDS "*?["

static int list_names(const struct resolved_path *resolved, json_t *names, struct reason *why)
{
	json_t *cookie = json_integer(0), *reply = NULL;
	int err = 0;

	while (cookie && !err) {
		reply = NULL;
		err = job_request(resolved->job, "list",
				  json_pack("{s:o, s:o}", "path", json_bytes(resolved->inside), "cookie", cookie),
				  &reply, why);
		json_array_extend(names, json_object_get(reply, "names"));
		cookie = json_incref(json_object_get(reply, "cookie"));
		json_decref(reply);
	}
	return err;
}

static void glob_outside(const char *directory, const char *rest, struct word_list *found)
{
	char *pattern = xmalloc(2 * strlen(directory) + strlen(rest) + 1), *end = pattern;
	glob_t matches = { 0 };

	for (; *directory; *end++ = *directory++)
		if (strchr(WILDCARDS "\\", *directory))
			*end++ = '\\';
	memcpy(end, rest, strlen(rest) + 1);
	if (glob(pattern, 0, NULL, &matches) == 0)
		for (size_t i = 0; i < matches.gl_pathc; i++)
			word_add(found, matches.gl_pathv[i]);
	globfree(&matches);
	free(pattern);
}

static bool match_below(const char *directory, const char *rest, struct word_list *found);

static bool match_names(const char *directory, const json_t *names, const char *rest, struct word_list *found)
{
	const size_t len = strcspn(rest, "/");
	char *pattern = xasprintf("%.*s", (int)len, rest);
	const bool dots = strcmp(pattern, ".") == 0 || strcmp(pattern, "..") == 0;
	bool complete = true;

	for (size_t i = 0; i < (dots ? 1 : json_array_size(names)); i++) {
		char *name = dots ? xstrdup(pattern) : json_bytes_dup(json_array_get(names, i));
		char *path = xasprintf("%s%s%s", directory, name, rest[len] ? "/" : "");

		if (fnmatch(pattern, name, FNM_PERIOD) == 0 && rest[len])
			complete &= match_below(path, rest + len + strspn(rest + len, "/"), found);
		else if (fnmatch(pattern, name, FNM_PERIOD) == 0)
			word_add(found, path);
		free(path);
		free(name);
	}
	free(pattern);
	return complete;
}

/* `directory` is empty, or ends with a slash. */
static bool match_below(const char *directory, const char *rest, struct word_list *found)
{
	json_t *names = json_array();
	struct resolved_path resolved;
	struct reason why;
	bool complete = true;
	int err = resolve_path(*directory ? directory : ".", &resolved, &why);

	if (err || !resolved.job)
		glob_outside(directory, rest, found);
	else if ((err = list_names(&resolved, names, &why)) == 0 && !*rest)
		word_add(found, directory);
	else if (!err)
		complete = match_names(directory, names, rest, found);
	else if (err != -ENOENT && err != -ENOTDIR)
		complete = !failure("cannot list %s to match %s: %s", resolved.path, *rest ? rest : "it", why.text);
	resolved_free(&resolved);
	json_decref(names);
	return complete;
}

static bool exists(const char *path)
{
	struct resolved_path resolved;
	struct reason why;
	struct stat info;
	bool found = resolve_path(path, &resolved, &why) == 0 && resolved_stat(&resolved, &info) == 0;

	resolved_free(&resolved);
	return found;
}

/* The length of the directory before the first wildcard. */
static size_t fixed_len(const char *source)
{
	size_t len = strcspn(source, WILDCARDS "\\");

	while (len > 0 && source[len - 1] != '/')
		len--;
	return len;
}

bool pattern_match(const char *source, struct word_list *found)
{
	const size_t len = fixed_len(source);
	char *directory;
	bool complete;

	if (!strpbrk(source, WILDCARDS) || exists(source))
		return true;
	directory = xasprintf("%.*s", (int)len, source);
	complete = match_below(directory, source + len, found);
	free(directory);
	return complete;
}

void pattern_as_filter(const char *source, struct word_list *words)
{
	char *whole = xstrdup(source), *directory = xasprintf("%.*s.", (int)fixed_len(source), source);
	const char *last = basename(whole);
	char *rules[] = { xstrdup("--include=*/"), xasprintf("--include=+ %s", last),
			  xasprintf("--include=+ %s/***", last), xstrdup("--exclude=*") };

	for (size_t i = 0; i < ARRAY_SIZE(rules); i++) {
		word_add(words, rules[i]);
		free(rules[i]);
	}
	word_add(words, "--");
	word_add(words, directory);
	free(directory);
	free(whole);
}
