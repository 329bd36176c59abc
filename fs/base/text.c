/* Values as users type and read them. Nothing here depends on the locale. */
#include "fs/base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static bool is_digit(char c)
{
	return c >= '0' && c <= '9';
}

int parse_count(const char *text, uint64_t most, uint64_t *count)
{
	uint64_t value = 0;

	if (!*text || text[strspn(text, "0123456789")])
		return -EINVAL;
	for (; *text; text++)
		if (__builtin_mul_overflow(value, 10, &value) || __builtin_add_overflow(value, *text - '0', &value))
			return -ERANGE;
	if (value > most)
		return -ERANGE;
	*count = value;
	return 0;
}

/* Reads digits with an optional point, and returns the unit after them, or NULL. strtod() would take "0x1p3" and "inf".
 */
static const char *read_decimal(const char *text, long double *value)
{
	long double digits = 0, scale = 1;
	bool any = false;

	for (; is_digit(*text); text++, any = true)
		digits = digits * 10 + (*text - '0');
	if (*text == '.')
		for (text++; is_digit(*text); text++, any = true) {
			if (scale > 1e15L)
				continue;
			digits = digits * 10 + (*text - '0');
			scale *= 10;
		}
	*value = digits / scale;
	return any ? text + strspn(text, " ") : NULL;
}

int parse_size(const char *text, uint64_t *bytes)
{
	static const char prefixes[] = "kmgtpe";
	long double value;
	const char *unit = read_decimal(text, &value), *prefix;

	if (!unit)
		return -EINVAL;
	prefix = *unit ? strchr(prefixes, *unit | 0x20) : NULL;
	if (prefix) {
		value *= (long double)(1ULL << (10 * (prefix - prefixes + 1)));
		unit++;
		if (*unit == 'i' || *unit == 'I')
			unit++;
	}
	if (*unit && strcasecmp(unit, "b") != 0)
		return -EINVAL;
	if (value >= 0x1p63L)
		return -ERANGE;
	*bytes = (uint64_t)value;
	return 0;
}

int parse_share(const char *text, double *share)
{
	long double value;
	const char *unit = read_decimal(text, &value);

	if (!unit || strcmp(unit, "%") != 0)
		return -EINVAL;
	if (value <= 0 || value > 100)
		return -ERANGE;
	*share = (double)(value / 100);
	return 0;
}

int parse_time(const char *text, int64_t *ns)
{
	static const struct {
		const char *name;
		int64_t ns;
	} units[] = {
		{ "", NS_PER_S },	{ "ms", NS_PER_MS },	  { "s", NS_PER_S },
		{ "m", 60 * NS_PER_S }, { "min", 60 * NS_PER_S }, { "h", 3600 * NS_PER_S },
	};
	long double value;
	const char *unit = read_decimal(text, &value);

	for (size_t i = 0; unit && i < ARRAY_SIZE(units); i++) {
		if (strcmp(unit, units[i].name) != 0)
			continue;
		value *= (long double)units[i].ns;
		/* Half the range is left, so that adding the clock cannot overflow. */
		if (value >= 0x1p62L)
			return -ERANGE;
		*ns = (int64_t)(value + 0.5L);
		return 0;
	}
	return -EINVAL;
}

static bool read_cpu(const char **at, unsigned long *number)
{
	char *end;

	if (**at < '0' || **at > '9')
		return false;
	*number = strtoul(*at, &end, 10);
	*at = end;
	return *number < MAX_CPUS;
}

/* If `mark` comes next, reads the number after it. */
static bool read_cpu_after(const char **at, char mark, unsigned long *number)
{
	if (**at != mark)
		return true;
	++*at;
	return read_cpu(at, number);
}

int parse_cpus(const char *text, bool *cpus)
{
	memset(cpus, 0, MAX_CPUS * sizeof(*cpus));
	for (;; text++) {
		unsigned long first, last, stride = 1;

		text += strspn(text, " ");
		if (!read_cpu(&text, &first))
			return -EINVAL;
		last = first;
		if (!read_cpu_after(&text, '-', &last) || !read_cpu_after(&text, ':', &stride) || last < first ||
		    !stride)
			return -EINVAL;
		for (; first <= last; first += stride)
			cpus[first] = true;
		if (*text != ',')
			return *text ? -EINVAL : 0;
	}
}

ssize_t read_text_line(FILE *file, bool cr_ends, char *line, size_t most)
{
	size_t len = 0;
	int byte;

	while ((byte = getc_unlocked(file)) != EOF && byte != '\n' && !(cr_ends && byte == '\r')) {
		if (!byte)
			return -EILSEQ;
		if (len == most)
			return -E2BIG;
		line[len++] = (char)byte;
	}
	line[len] = '\0';
	if (ferror(file))
		return -EIO;
	return byte == EOF && !len ? 0 : (ssize_t)len + 1;
}

char *skip_byte_order_mark(char *line)
{
	return strncmp(line, "\xef\xbb\xbf", 3) == 0 ? line + 3 : line;
}

struct size_text size_text(uint64_t bytes)
{
	struct size_text size;
	double value = (double)bytes / 1024;
	const char *prefix = "KMGTPE";

	for (; value >= 1023.95; prefix++)
		value /= 1024;
	if (bytes < 1024)
		snprintf(size.text, sizeof(size.text), "%u B", (unsigned int)bytes);
	else
		snprintf(size.text, sizeof(size.text), "%.1f %ciB", value, *prefix);
	return size;
}

char *printable(const char *text)
{
	char *result = xmalloc(4 * strlen(text) + 1), *end = result;

	for (; *text; text++) {
		unsigned char c = (unsigned char)*text;

		if (c == '\n')
			end = stpcpy(end, "\\n");
		else if (c == '\t')
			end = stpcpy(end, "\\t");
		else if (c < ' ' || c == 0x7f)
			end += snprintf(end, 5, "\\x%02x", c);
		else
			*end++ = (char)c;
	}
	*end = '\0';
	return result;
}

char *shell_quote(const char *word)
{
	static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+.,/:@%";
	char *inner, *quoted;

	if (*word && !word[strspn(word, plain)])
		return xstrdup(word);
	inner = replace_all(word, "'", "'\\''");
	quoted = xasprintf("'%s'", inner);
	free(inner);
	return quoted;
}

char *replace_all(const char *text, const char *mark, const char *with)
{
	size_t mark_len = strlen(mark), count = 0;
	char *result, *end;
	const char *at;

	for (at = strstr(text, mark); at; at = strstr(at + mark_len, mark))
		count++;
	end = result = xmalloc(strlen(text) + count * strlen(with) + 1);
	for (; (at = strstr(text, mark)); text = at + mark_len)
		end = stpcpy(mempcpy(end, text, (size_t)(at - text)), with);
	memcpy(end, text, strlen(text) + 1);
	return result;
}
