/* Parses and prints settings. Runs before MPI starts, so that --help works where MPI jobs may not. */
#include "bench/stagebench/core/options.h"

#include <assert.h>
#include <ctype.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bench/stagebench/core/run.h"

#define MAX_SETTINGS 96
#define MAX_PRESET_WORDS 32
#define MAX_SECONDS 1e6
#define MAX_NAME_BYTES 100

/* What getopt_long() returns for long options. */
enum {
	CODE_PRESET = 256,
	CODE_FIRST_ROW
};

struct option_parser {
	const struct setting *rows[MAX_SETTINGS];
	struct option longs[MAX_SETTINGS + 3];
	char letters[2 * MAX_SETTINGS + 4];
	int nr_rows;
	const char *preset;
	bool help;
};

static _Noreturn void refuse_value(const struct setting *s, const char *text, const char *wanted)
{
	if (!s->name)
		run_refuse("-%c: '%s' is not %s", s->letter, text, wanted);
	if (s->letter)
		run_refuse("-%c, --%s: '%s' is not %s", s->letter, s->name, text, wanted);
	run_refuse("--%s: '%s' is not %s", s->name, text, wanted);
}

/* Reads plain decimal digits, with a fraction if allowed. Returns what follows, or NULL. */
static const char *read_number(const char *text, bool fraction, double *number)
{
	size_t length = strspn(text, fraction ? "0123456789." : "0123456789");
	char *end;

	*number = strtod(text, &end);
	return length && end == text + length ? end : NULL;
}

static int64_t in_range(const struct setting *s, const char *text, double number)
{
	char wanted[80];

	if (number >= (double)s->min && number <= (double)s->max)
		return (int64_t)number;
	snprintf(wanted, sizeof(wanted), "between %" PRId64 " and %" PRId64, s->min, s->max);
	refuse_value(s, text, wanted);
}

static int64_t parse_count(const struct setting *s, const char *text)
{
	double number;
	const char *rest = read_number(text, false, &number);

	if (!rest || *rest)
		refuse_value(s, text, "a whole number");
	return in_range(s, text, number);
}

static int64_t parse_size(const struct setting *s, const char *text)
{
	static const char units[] = "kmgtp";
	double number;
	const char *rest = read_number(text, true, &number);
	const char *unit = rest && *rest ? strchr(units, tolower((unsigned char)*rest)) : NULL;

	if (unit) {
		number *= (double)(1LL << (10 * (unit - units + 1)));
		rest += strcasecmp(rest + 1, "ib") == 0 ? 2 : 1;
	}
	if (!rest || (*rest && strcasecmp(rest, "b") != 0))
		refuse_value(s, text, "a size such as 47008, 4k or 1.5G");
	if ((double)in_range(s, text, number) != number)
		refuse_value(s, text, "a whole number of bytes");
	return (int64_t)number;
}

static double parse_seconds(const struct setting *s, const char *text)
{
	static const struct {
		const char *name;
		double seconds;
	} units[] = { { "", 1 }, { "us", 1e-6 }, { "ms", 1e-3 }, { "s", 1 }, { "m", 60 }, { "h", 3600 } };
	double number;
	const char *rest = read_number(text, true, &number);

	for (size_t i = 0; rest && i < COUNT_OF(units); i++)
		if (strcmp(rest, units[i].name) == 0 && number * units[i].seconds <= MAX_SECONDS)
			return number * units[i].seconds;
	refuse_value(s, text, "a time such as 20ms, 1.5s or 2m, up to 1000000s");
}

static void parse_triple(const struct setting *s, const char *text)
{
	int64_t *values = s->value;
	const char *rest = text;

	for (int i = 0; i < 3; i++) {
		double number;

		rest = read_number(rest, false, &number);
		if (rest && !*rest && i == 0) {
			values[0] = values[1] = values[2] = in_range(s, text, number);
			return;
		}
		if (!rest || *rest != (i < 2 ? ',' : '\0'))
			refuse_value(s, text, "one whole number, or three such as 64,32,32");
		values[i] = in_range(s, text, number);
		rest++;
	}
}

/* Word number `index` of "a|b|c", or NULL. */
static const char *word_at(const char *words, int index, size_t *length)
{
	for (; words && index > 0; index--) {
		words = strchr(words, '|');
		if (words)
			words++;
	}
	*length = words ? strcspn(words, "|") : 0;
	return words;
}

static int parse_word(const struct setting *s, const char *text, const char *start, size_t length)
{
	char wanted[160];
	const char *word;
	size_t word_length;

	for (int i = 0; (word = word_at(s->argument, i, &word_length)); i++)
		if (word_length == length && strncasecmp(word, start, length) == 0)
			return i;
	snprintf(wanted, sizeof(wanted), "%s %s", s->type == SET_LIST ? "a list, with commas, of" : "one of",
		 s->argument);
	refuse_value(s, text, wanted);
}

static int parse_list(const struct setting *s, const char *text)
{
	int bits = 0;

	for (const char *at = text;; at++) {
		size_t length = strcspn(at, ",");

		bits |= 1 << parse_word(s, text, at, length);
		at += length;
		if (!*at)
			return bits;
	}
}

void options_set(const struct setting *s, const char *text)
{
	switch (s->type) {
	case SET_FLAG:
		if (s->value)
			*(bool *)s->value = true;
		break;
	case SET_COUNT:
		*(int64_t *)s->value = parse_count(s, text);
		break;
	case SET_SIZE:
		*(int64_t *)s->value = parse_size(s, text);
		break;
	case SET_SECONDS:
		*(double *)s->value = parse_seconds(s, text);
		break;
	case SET_TRIPLE:
		parse_triple(s, text);
		break;
	case SET_NAME:
	case SET_TEXT:
		if (!*text)
			refuse_value(s, text, "allowed: the value is empty");
		if (s->type == SET_NAME && (strchr(text, '/') || strlen(text) > MAX_NAME_BYTES))
			refuse_value(s, text, "a name of at most 100 bytes with no '/'");
		*(const char **)s->value = text;
		break;
	case SET_CHOICE:
		*(int *)s->value = parse_word(s, text, text, strlen(text));
		break;
	case SET_LIST:
		*(int *)s->value = parse_list(s, text);
		break;
	case SET_CALL:
		s->call(text);
		break;
	}
}

static void build_parser(struct option_parser *p, const struct setting *const *tables)
{
	char *letter = stpcpy(p->letters, "+:h");
	struct option *next = p->longs;

	*next++ = (struct option){ "help", no_argument, NULL, 'h' };
	*next++ = (struct option){ "preset", required_argument, NULL, CODE_PRESET };
	for (; *tables; tables++) {
		for (const struct setting *s = *tables; s->help; s++) {
			assert(p->nr_rows < MAX_SETTINGS);
			if (s->name)
				*next++ = (struct option){ s->name, s->type != SET_FLAG, NULL,
							   CODE_FIRST_ROW + p->nr_rows };
			if (s->letter)
				*letter++ = s->letter;
			if (s->letter && s->type != SET_FLAG)
				*letter++ = ':';
			p->rows[p->nr_rows++] = s;
		}
	}
}

static void apply(const struct option_parser *p, int code, const char *text)
{
	if (code >= CODE_FIRST_ROW) {
		options_set(p->rows[code - CODE_FIRST_ROW], text);
		return;
	}
	for (int i = 0; i < p->nr_rows; i++)
		if (p->rows[i]->letter == code)
			options_set(p->rows[i], text + (*text == '=')); /* IOR takes -t=4k too */
}

static void scan(struct option_parser *p, int argc, char **argv, bool store)
{
	int code;

	optind = 0;
	while ((code = getopt_long(argc, argv, p->letters, p->longs, NULL)) != -1) {
		if (code == '?' && optopt > 0 && optopt < CODE_PRESET)
			run_refuse("%s has no option -%c", run.workload, optopt);
		if (code == '?')
			run_refuse("%s has no option %s", run.workload, argv[optind - 1]);
		if (code == ':')
			run_refuse("%s needs a value", argv[optind - 1]);
		if (code == 'h')
			p->help = true;
		else if (code == CODE_PRESET)
			p->preset = optarg;
		else if (store)
			apply(p, code, optarg ? optarg : "");
	}
	if (optind < argc)
		run_refuse("'%s' is not an option", argv[optind]);
}

static const struct preset *apply_preset(struct option_parser *p, const struct preset *preset)
{
	static char text[256]; /* settings keep pointers into it */
	char *words[MAX_PRESET_WORDS] = { text }, *rest = text;
	int count = 1;

	while (preset->name && strcmp(preset->name, p->preset) != 0)
		preset++;
	if (!preset->name)
		run_refuse("%s has no preset '%s'", run.workload, p->preset);
	snprintf(text, sizeof(text), "%s", preset->words);
	while (rest && count < MAX_PRESET_WORDS - 1)
		words[count++] = strsep(&rest, " ");
	scan(p, count, words, true);
	return preset;
}

bool options_parse(int argc, char **argv, const struct setting *const *tables, const struct preset *presets,
		   const struct preset **chosen)
{
	struct option_parser parser = { 0 };

	build_parser(&parser, tables);
	scan(&parser, argc, argv, false);
	if (parser.help)
		return false;
	*chosen = parser.preset ? apply_preset(&parser, presets) : NULL;
	scan(&parser, argc, argv, true);
	return true;
}

static void format_words(const struct setting *s, char *text, size_t size)
{
	int value = *(int *)s->value;
	size_t length, used = 0;
	const char *word;

	for (int i = 0; used < size && (word = word_at(s->argument, i, &length)); i++)
		if (s->type == SET_LIST ? value & (1 << i) : value == i)
			used += (size_t)snprintf(text + used, size - used, "%s%.*s", used ? "," : "", (int)length,
						 word);
}

const char *options_value(const struct setting *s)
{
	static char text[160];
	const int64_t *numbers = s->value;

	if (!s->value)
		return NULL;
	switch (s->type) {
	case SET_FLAG:
		return *(bool *)s->value ? "true" : "false";
	case SET_TEXT:
	case SET_NAME:
		return *(const char **)s->value;
	case SET_SECONDS:
		snprintf(text, sizeof(text), "%g", *(double *)s->value);
		return text;
	case SET_CHOICE:
	case SET_LIST:
		format_words(s, text, sizeof(text));
		return text;
	case SET_TRIPLE:
		snprintf(text, sizeof(text), "%" PRId64 ",%" PRId64 ",%" PRId64, numbers[0], numbers[1], numbers[2]);
		break;
	default:
		snprintf(text, sizeof(text), "%" PRId64, numbers[0]);
	}
	return numbers[0] < s->min ? NULL : text; /* a value out of range stands for "not given" */
}

void options_print(const struct setting *table)
{
	for (const struct setting *s = table; s->help; s++) {
		const char *value = s->type == SET_FLAG ? NULL : options_value(s);
		int width = s->letter ? printf("  -%c", s->letter) : printf("    ");

		if (s->name)
			width += printf("%s--%s", s->letter ? ", " : "  ", s->name);
		if (s->argument)
			width += printf(" %s", s->argument);
		if (width > 29) {
			putchar('\n');
			width = 0;
		}
		printf("%*s%s", 31 - width, "", s->help);
		if (value && strcmp(value, "0") != 0)
			printf(" (%s)", value);
		putchar('\n');
	}
}
