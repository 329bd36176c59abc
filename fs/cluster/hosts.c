/*
 * Reads host lists. Entries are parted by commas, semicolons and white space; brackets hold Slurm's ranges; what tells
 * an MPI launcher how many ranks to start is dropped. A name that comes out is safe as a word of a command: it holds
 * nothing that a shell would act on, and does not look like an option. Ranges are counted before they are expanded.
 *
 * Text of several lines may be a table, whose further columns are no hosts. A line that gives an address and a name is
 * one host. Any other line of a table may have several hosts only if their names differ in nothing but numbers.
 */
#include "fs/cluster/hosts.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/cluster/job.h"

#define DIGITS "0123456789"
#define WORD_START "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_" DIGITS
#define BLANKS " \t\v\f"
#define MAX_DIGITS 18

struct host_parser {
	struct host_list *list;
	void *seen; /* a tsearch() tree of the list's names */
	uint64_t mentions;
	const char *entry; /* the one being read */
	bool is_file, is_table;
	struct reason *why;
};

struct range {
	uint64_t first, last;
	int width;
};

static int refuse(struct host_parser *parser, int err, const char *cause)
{
	return reason_set(parser->why, err, "'%.80s%s' %s", parser->entry, strlen(parser->entry) > 80 ? "..." : "",
			  cause);
}

static int refuse_count(struct host_parser *parser)
{
	return refuse(parser, -E2BIG, "makes the list too long: a job has at most 65536 hosts");
}

_Static_assert(JOB_MAX_NODES == 65536 && HOST_NAME_BYTES == 255, "the messages name these limits");

static int compare_names(const void *a, const void *b)
{
	return strcmp(a, b);
}

static bool is_ipv6(const char *text)
{
	struct in6_addr address;

	return inet_pton(AF_INET6, text, &address) == 1;
}

static int add_name(struct host_parser *parser, const char *name)
{
	struct host_list *list = parser->list;

	if (++parser->mentions > HOST_MAX_MENTIONS)
		return refuse(parser, -E2BIG, "makes the list too long: it may have 4194304 names, repeats included");
	if (tfind(name, &parser->seen, compare_names))
		return 0;
	if (!is_ipv6(name) && (strspn(name, WORD_START) == 0 || name[strspn(name, WORD_START ".-@")]))
		return refuse(parser, -EINVAL,
			      "is no host name: use letters, digits, '_' and, after those, '.' and '-'");
	if (list->count == JOB_MAX_NODES)
		return refuse_count(parser);
	if ((list->count & (list->count - 1)) == 0)
		list->names = xrealloc(list->names, 2 * (size_t)MAX(list->count, 1) * sizeof(*list->names));
	list->names[list->count] = xstrdup(name);
	return tsearch(list->names[list->count++], &parser->seen, compare_names) ? 0 : refuse_count(parser);
}

static bool read_number(const char **at, uint64_t *number, int *width)
{
	*at += strspn(*at, BLANKS);
	*width = (int)MIN(strspn(*at, DIGITS), MAX_DIGITS + 1);
	if (*width == 0 || *width > MAX_DIGITS)
		return false;
	*number = strtoull(*at, NULL, 10);
	*at += *width;
	*at += strspn(*at, BLANKS);
	return true;
}

/* `at` points to the '[' or ',' before a range, and is moved to the ',' or ']' after it. */
static bool read_range(const char **at, struct range *range)
{
	int last_width;

	++*at;
	if (!read_number(at, &range->first, &range->width))
		return false;
	range->last = range->first;
	if (**at == '-') {
		++*at;
		if (!read_number(at, &range->last, &last_width))
			return false;
	}
	return range->first <= range->last && (**at == ',' || **at == ']');
}

static int check_ranges(struct host_parser *parser, const char *pattern)
{
	uint64_t product = 1;
	struct range range;

	for (const char *at = pattern; (at = strchr(at, '['));) {
		uint64_t sum = 0;

		do {
			if (!read_range(&at, &range))
				return refuse(parser, -EINVAL,
					      "has a bad range: write numbers that rise, as in n[01-16,20]");
			sum += range.last - range.first + 1;
			if (sum > JOB_MAX_NODES)
				return refuse_count(parser);
		} while (*at == ',');
		product *= sum;
		if (product > JOB_MAX_NODES)
			return refuse_count(parser);
	}
	return 0;
}

/* A copy with each bracket of one number written out, so that expand() need not do that for every name. */
static char *fold_ranges(const char *pattern)
{
	char *folded = xstrdup(pattern), *end = folded;

	for (const char *at = pattern; *at; at++) {
		const char *close = at;
		struct range range;

		if (*at == '[' && read_range(&close, &range) && *close == ']' && range.first == range.last) {
			end += snprintf(end, (size_t)range.width + 1, "%0*llu", range.width,
					(unsigned long long)range.first);
			at = close;
		} else {
			*end++ = *at;
		}
	}
	*end = '\0';
	return folded;
}

/* Adds name[0..len) followed by each expansion of `rest`. Every level makes the name longer, which bounds the depth. */
/* NOLINTNEXTLINE(misc-no-recursion) */
static int expand(struct host_parser *parser, char *name, size_t len, const char *rest)
{
	size_t plain = strcspn(rest, "[");
	const char *at = rest + plain, *after;
	struct range range;
	int err = 0;

	if (len + plain > HOST_NAME_BYTES)
		return refuse(parser, -EINVAL, "is too long: a host name has at most 255 bytes");
	memcpy(name + len, rest, plain);
	len += plain;
	name[len] = '\0';
	if (!*at)
		return add_name(parser, name);
	after = strchr(at, ']') + 1;
	while (!err && *at != ']' && read_range(&at, &range))
		for (uint64_t n = range.first; !err && n <= range.last; n++) {
			int digits = snprintf(name + len, MAX_DIGITS + 1, "%0*llu", range.width, (unsigned long long)n);

			err = expand(parser, name, len + (size_t)digits, after);
		}
	return err;
}

static bool is_count(const char *text)
{
	return *text && !text[strspn(text, DIGITS)];
}

static int add_entry(struct host_parser *parser, char *entry)
{
	char name[HOST_NAME_BYTES + MAX_DIGITS + 1], *colon = strrchr(entry, ':'), *folded;
	int err;

	if (colon && colon > entry && !is_ipv6(entry) && is_count(colon + 1))
		*colon = '\0';
	parser->entry = entry;
	err = check_ranges(parser, entry);
	if (err)
		return err;
	folded = fold_ranges(entry);
	err = expand(parser, name, 0, folded);
	free(folded);
	return err;
}

/* Joins "slots = 4" and "host : 4" into one word each. */
static void close_up(char *line)
{
	char *end = line;

	for (const char *at = line; *at;) {
		size_t blanks = strspn(at, BLANKS);
		bool joins = end > line && (at[blanks] == '=' || end[-1] == '=' ||
					    (end[-1] == ':' && end - line > 1 && end[-2] != ':') ||
					    (at[blanks] == ':' && at[blanks + 1] != ':'));

		if (blanks == 0)
			*end++ = *at++;
		else if (!joins)
			*end++ = ' ';
		at += blanks;
	}
	*end = '\0';
}

/* Cuts the next word out of the line, without its quotes. `after_comma` says that more than blanks came before it. */
static char *next_word(char **at, bool *after_comma, char *cut)
{
	size_t skipped = strspn(*at, " ,;");
	char *word = *at + skipped, *end = word;
	bool in_brackets = false;

	*after_comma = *cut != ' ' || strspn(*at, " ") < skipped;
	for (; *end && (in_brackets || !strchr(" ,;", *end)); end++)
		if (*end == '[' || *end == ']')
			in_brackets = *end == '[';
	if (end == word)
		return NULL;
	*cut = *end;
	*at = *end ? end + 1 : end;
	*end = '\0';
	if (end - word >= 2 && (*word == '"' || *word == '\'') && end[-1] == *word) {
		end[-1] = '\0';
		word++;
	}
	return word;
}

static bool is_address(const char *text)
{
	struct in_addr address;

	return inet_pton(AF_INET, text, &address) == 1 || is_ipv6(text);
}

/* Skips a number, a range or a count of ranks. */
static const char *skip_numbers(const char *at)
{
	while (*at && strchr(DIGITS ":[", *at))
		at += *at == '[' ? strcspn(at, "]") + (strchr(at, ']') != NULL) : 1;
	return at;
}

static bool are_alike(const char *a, const char *b)
{
	if (is_ipv6(a) && is_ipv6(b))
		return true;
	while (*(a = skip_numbers(a)) == *(b = skip_numbers(b)) && *a) {
		a++;
		b++;
	}
	return *a == *b;
}

/* What /etc/hosts has on every host. */
static bool is_standard_name(const char *name)
{
	return strncmp(name, "localhost", strlen("localhost")) == 0 || strncmp(name, "ip6-", strlen("ip6-")) == 0;
}

/* What sinfo, bhosts and spreadsheets put above and below the hosts. */
static bool is_caption(const char *entry)
{
	static const char *const words[] = {
		"total", "totals", "sum", "hostname", "hostnames", "host_name", "nodelist"
	};
	const size_t len = strcspn(entry, ":");

	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		if (len == strlen(words[i]) && strncasecmp(entry, words[i], len) == 0)
			return true;
	return false;
}

struct host_line {
	char *rest, cut;
	const char *first;
	bool after_comma; /* the last entry */
};

/* Passes over what tells a launcher how many ranks to start. */
static char *next_entry(const struct host_parser *parser, struct host_line *line)
{
	bool after_count = false;
	char *word;

	while ((word = next_word(&line->rest, &line->after_comma, &line->cut))) {
		/* Grid Engine writes "HOST COUNT QUEUE@HOST CORES". */
		if (after_count && !line->after_comma && strchr(word, '@'))
			return NULL;
		after_count = line->first && is_count(word) &&
			      (!line->after_comma || (parser->is_table && !is_count(line->first)));
		if (!after_count && *word && !(line->first && strchr(word, '=')))
			break;
	}
	if (!line->first)
		line->first = word;
	return word;
}

static int refuse_column(struct host_parser *parser, const struct host_line *line, const char *entry)
{
	return reason_set(parser->why, -EINVAL,
			  "cannot tell whether '%.80s' is a host, or says something about '%.80s': write one host on "
			  "each line, and # before a remark",
			  entry, line->first);
}

/* The name is what schedulers and this host know it by. As in /etc/hosts, more names may follow an address. */
static int add_named_address(struct host_parser *parser, struct host_line *line, char *name)
{
	for (const char *alias; (alias = next_entry(parser, line));)
		if (name == line->first || is_address(alias))
			return refuse_column(parser, line, alias);
	return parser->is_table && is_standard_name(name) ? 0 : add_entry(parser, name);
}

static int parse_line(struct host_parser *parser, char *text)
{
	struct host_line line = { .rest = text };
	char *first, *entry;
	int err;

	text[strcspn(text, "#")] = '\0';
	close_up(text);
	first = next_entry(parser, &line);
	if (!first)
		return 0;
	if (parser->is_table && is_caption(first))
		return reason_set(parser->why, -EINVAL,
				  "'%.*s' looks like a table's heading or sum, not a host: remove that line, or put # "
				  "before it",
				  (int)strcspn(first, ":"), first);
	entry = next_entry(parser, &line);
	if (entry && is_address(first) != is_address(entry) && !strpbrk(is_address(first) ? entry : first, "[") &&
	    (parser->is_table || (parser->is_file && !line.after_comma)))
		return add_named_address(parser, &line, is_address(first) ? entry : first);
	for (err = add_entry(parser, first); !err && entry; entry = err ? NULL : next_entry(parser, &line))
		err = parser->is_table && !are_alike(first, entry) ? refuse_column(parser, &line, entry)
								   : add_entry(parser, entry);
	return err;
}

static bool has_several_lines(const char *text)
{
	size_t count = 0;

	for (; count < 2 && *(text += strspn(text, BLANKS "\r\n,;")); text += strcspn(text, "\r\n"))
		count += *text != '#';
	return count > 1;
}

/* Editors and web pages leave these where they cannot be seen: byte-order marks, no-break and zero-width spaces. */
static void blank_invisibles(char *text)
{
	static const char *const marks[] = { "\xef\xbb\xbf", "\xc2\xa0", "\xe2\x80\x8b", "\x1a" };

	for (; *text; text++)
		for (size_t i = 0; i < ARRAY_SIZE(marks); i++)
			if (*text == *marks[i] && strncmp(text, marks[i], strlen(marks[i])) == 0)
				memset(text, ' ', strlen(marks[i]));
}

static void keep_name(void *name)
{
	(void)name;
}

/* Changes `text`. On failure, `line_nr` is the line at fault, or 0 if it is the whole. */
static int parse_text(char *text, bool is_file, struct host_list *list, size_t *line_nr, struct reason *why)
{
	struct host_parser parser = { .list = list, .is_file = is_file, .why = why };
	int err = 0;

	*list = (struct host_list){ 0 };
	blank_invisibles(text);
	parser.is_table = has_several_lines(text);
	for (*line_nr = 0; !err && *text; ++*line_nr) {
		char *line = text, *end = text + strcspn(text, "\r\n");

		text = end + (end[0] != '\0') + (end[0] == '\r' && end[1] == '\n');
		*end = '\0';
		err = parse_line(&parser, line);
	}
	tdestroy(parser.seen, keep_name);
	if (!err && list->count == 0) {
		*line_nr = 0;
		err = reason_set(why, -EINVAL, "it names no host");
	}
	if (err)
		hosts_free(list);
	return err;
}

int hosts_parse(const char *text, struct host_list *list, struct reason *why)
{
	char *copy = xstrdup(text);
	size_t line_nr;
	int err = parse_text(copy, false, list, &line_nr, why);

	free(copy);
	return err;
}

/* Reads to the end, since the file may be a pipe. Returns the length, or -errno. The caller frees *text either way. */
static ssize_t read_all(int fd, char **text)
{
	size_t len = 0, room = 0;

	for (*text = NULL;;) {
		ssize_t got;

		if (len == room) {
			room = MIN(2 * room + 4096, HOST_FILE_MAX_BYTES + 1);
			*text = xrealloc(*text, room + 1);
		}
		got = read(fd, *text + len, room - len);
		if (got <= 0)
			return got < 0 ? -errno : (ssize_t)len;
		len += (size_t)got;
		if (len > HOST_FILE_MAX_BYTES)
			return -EFBIG;
	}
}

/* Windows tools save UTF-16. Names are ASCII, so any other character need only stay an invalid one. */
static size_t narrow_utf16(char *text, size_t len)
{
	bool little = len >= 2 && memcmp(text, "\xff\xfe", 2) == 0, big = len >= 2 && memcmp(text, "\xfe\xff", 2) == 0;
	size_t narrow = 0;

	if (!little && !big)
		return len;
	for (size_t i = 2; i + 1 < len; i += 2)
		text[narrow++] = (char)(text[i + little] ? '?' : text[i + big]);
	return narrow;
}

int hosts_read_file(const char *path, struct host_list *list, struct reason *why)
{
	int err, fd = path_open(path, O_RDONLY);
	struct reason cause;
	size_t line_nr = 0;
	char *text = NULL;
	ssize_t len = fd < 0 ? fd : read_all(fd, &text);

	*list = (struct host_list){ 0 };
	if (fd >= 0)
		close(fd);
	if (len == -EFBIG) {
		err = reason_set(&cause, -EFBIG, "it is larger than the limit of 64 MiB");
	} else if (len < 0 || !text) {
		err = reason_set(&cause, (int)len, "%s", path_strerror((int)len));
	} else {
		len = (ssize_t)narrow_utf16(text, (size_t)len);
		text[len] = '\0';
		if (strlen(text) < (size_t)len)
			err = reason_set(&cause, -EINVAL, "it holds a NUL byte; save it as plain text");
		else
			err = parse_text(text, true, list, &line_nr, &cause);
	}
	free(text);
	if (err && line_nr)
		return reason_set(why, err, "host file %s, line %zu: %s", path, line_nr, cause.text);
	return err ? reason_set(why, err, "cannot use the host file %s: %s", path, cause.text) : 0;
}

char *hosts_join(const struct host_list *list)
{
	char *text = xcalloc((size_t)list->count + 1, HOST_NAME_BYTES + 1), *end = text;

	for (uint32_t i = 0; i < list->count; i++)
		end = stpcpy(stpcpy(end, i ? "," : ""), list->names[i]);
	return text;
}

void hosts_free(struct host_list *list)
{
	for (uint32_t i = 0; i < list->count; i++)
		free(list->names[i]);
	free(list->names);
	*list = (struct host_list){ 0 };
}
