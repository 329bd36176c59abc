#include "tools/stagectl/transfer/lint.h"

#include <limits.h>
#include <regex.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/paths.h"
#include "fs/control/jobs.h"
#include "staging/common/filter.h"

/* In UTF-8: curly quotes, and blanks that do not look like any. */
#define CURLY "\xe2\x80[\x98\x99\x9c\x9d]"
#define HIDDEN "\xc2\xa0|\xe2\x80[\x8b\xaf]|\xef\xbb\xbf"
#define NAME "[A-Za-z_][A-Za-z0-9_]*"
#define HOST "[A-Za-z0-9_.-]"
#define SUFFIX "\\.[A-Za-z][A-Za-z0-9]*"
/* No mistake in a path is without one of these. */
#define PATH_SIGNS "$`~:\r*?{'#,;\\ \xc2\xe2\xef"

enum {
	IN_WORD = 1 << 0, /* a name of a path on the command line */
	IN_FILE = 1 << 1, /* a name of a path in a manifest */
	IN_PATTERN = 1 << 2,
	FIRST_ONLY = 1 << 3, /* at the start of a relative path */
};

static const struct mistake {
	unsigned int where;
	const char *expression, *message;
} mistakes[] = {
	{ IN_WORD, "^\\$" NAME "$|\\$([A-Z][A-Z_]|\\{" NAME "\\}|\\(.*\\))",
	  "a variable that no shell has expanded; write its value" },
	{ IN_FILE | IN_PATTERN, "\\$[A-Za-z_{(]|^`", "a variable, which is not expanded here; write its value" },
	{ IN_WORD | IN_FILE | FIRST_ONLY, "^~[A-Za-z0-9_.-]*$",
	  "a '~' that no shell has expanded; write the full path" },
	{ IN_PATTERN, "^(~|\\.\\.?)/", "a directory before it that no path has here; begin it with '/' for the top" },
	/* A colon between digits is more likely a time of day. */
	{ IN_WORD | IN_FILE | FIRST_ONLY, "^" HOST "+:([^0-9]|$)|^" HOST "*([A-Za-z]|@" HOST "+):",
	  "a host's name, but only paths of this host can be staged; if it is none, put ./ before it" },
	{ IN_WORD | IN_PATTERN, "\r$", "a carriage return at its end; save the script with line feeds" },
	{ IN_FILE, "[*?]", "a wildcard, which is not expanded here; name the directory, and give --include" },
	{ IN_FILE, "\\{.*\\}", "braces, which are not expanded here; write each path out" },
	{ IN_PATTERN, "(^|[^[\\])\\{.*(,|\\.\\.).*\\}",
	  "braces, which are not expanded here; give an option for each" },
	{ IN_FILE, "^'|'$|" CURLY, "quotes that protect nothing here; use plain double quotes" },
	{ IN_PATTERN, "^'.*'$|^\".*\"$|" CURLY, "quotes that no shell has removed" },
	{ IN_FILE | FIRST_ONLY, "^#", "a '#', which begins a comment only in the first column" },
	{ IN_FILE, "[,;\\]$", "a separator or a backslash at its end; only white space separates names" },
	{ IN_FILE | IN_PATTERN, "^[ \t]|[ \t]$|" HIDDEN, "a blank at one end, or an invisible character" },
	{ IN_PATTERN, "^!", "a '!', which negates nothing here; give --include before --exclude" },
	{ IN_PATTERN, "[ ,;]\\*\\.|[^[\\]\\||" SUFFIX "[ ,;]+[^ /]+" SUFFIX "$",
	  "several patterns in one; give an option for each" },
	{ IN_PATTERN, "^\\^|[^\\]\\$$|\\.\\*\\\\\\.", "the form of a regular expression; write it as in '*.h5'" },
};

/* Returns the message for the first mistake that `text` shows, or NULL. */
static const char *find_mistake(const char *text, unsigned int where, bool is_first)
{
	static regex_t compiled[ARRAY_SIZE(mistakes)];
	static bool ready;

	for (size_t i = 0; !ready && i < ARRAY_SIZE(mistakes); i++)
		if (regcomp(&compiled[i], mistakes[i].expression, REG_EXTENDED | REG_NOSUB) != 0)
			abort();
	ready = true;
	for (size_t i = 0; i < ARRAY_SIZE(mistakes); i++)
		if ((mistakes[i].where & where) && (is_first || !(mistakes[i].where & FIRST_ONLY)) &&
		    regexec(&compiled[i], text, 0, NULL, 0) == 0)
			return mistakes[i].message;
	return NULL;
}

static bool has_name(const char *path, const char *name)
{
	char *padded = xasprintf("/%s/", path), *wanted = xasprintf("/%s/", name);
	const bool has = strstr(padded, wanted);

	free(wanted);
	free(padded);
	return has;
}

/* What is out of reach may well exist. */
static bool is_missing(const char *typed, size_t len)
{
	char *path = xasprintf("%.*s", (int)len, typed);
	struct resolved_path resolved = { 0 };
	struct reason unused;
	struct stat info;
	const bool missing =
		resolve_path(path, &resolved, &unused) == 0 && resolved_stat(&resolved, &info) != 0 && errno == ENOENT;

	resolved_free(&resolved);
	free(path);
	return missing;
}

int lint_path(const char *typed, const char *other, bool from_file, struct reason *why)
{
	int err = 0;

	for (const char *at = typed; !err && strpbrk(at, PATH_SIGNS); at += strspn(at, "/")) {
		const size_t len = strcspn(at, "/");
		char *name = xasprintf("%.*s", (int)MIN(len, NAME_MAX), at);
		const char *mistake = find_mistake(name, from_file ? IN_FILE : IN_WORD, at == typed);

		at += len;
		if (mistake && !(other && has_name(other, name)) && is_missing(typed, (size_t)(at - typed)))
			err = reason_set(why, -EINVAL, "%.400s: the name \"%s\" does not exist, and has %s", typed,
					 name, mistake);
		free(name);
	}
	return err;
}

int lint_pattern(const char *typed, const char *mount, struct reason *why)
{
	const char *pattern = typed + filter_sign_len(typed), *mistake,
		   *below = mount ? path_below(pattern, mount) : NULL;
	struct filter trial = { 0 };
	const int err = filter_add(&trial, false, typed);

	filter_clear(&trial);
	if (err == -E2BIG)
		return reason_set(why, -EINVAL, "a pattern has at most %d bytes", PATTERN_MOST_BYTES);
	if (err)
		return reason_set(why, err, "the pattern '%.800s' is empty, or has a '[' without its ']'", typed);
	if (below && below[0] && below[1])
		mistake = "the mount point in it, but patterns see only the path below the top; leave that part out";
	else
		mistake = find_mistake(pattern, IN_PATTERN, true);
	return mistake ? reason_set(why, -EINVAL, "the pattern '%.700s' has %s", typed, mistake) : 0;
}
