/* Settings are rows of tables. A table parses the command line, prints --help and lists the parameters of a result. */
#ifndef BENCH_OPTIONS_H
#define BENCH_OPTIONS_H

#include <stdbool.h>
#include <stdint.h>

enum setting_type {
	SET_FLAG,    /* bool */
	SET_COUNT,   /* int64_t */
	SET_SIZE,    /* int64_t, in bytes */
	SET_SECONDS, /* double */
	SET_TRIPLE,  /* int64_t[3], typed as X,Y,Z or as one number for all three */
	SET_TEXT,    /* const char * */
	SET_NAME,    /* const char *, a part of a file's name */
	SET_CHOICE,  /* int, an index into the words of `argument` ("a|b|c") */
	SET_LIST,    /* int, a bit for each of those words */
	SET_CALL,    /* handed to `call` */
};

/* A table ends with a row that has no help. */
struct setting {
	const char *name; /* NULL: a letter for a setting that is named elsewhere, or that changes nothing */
	char letter;
	enum setting_type type;
	void *value;
	const char *argument;
	const char *help;
	int64_t min, max;
	void (*call)(const char *text);
};

#define OPT_FLAG(name_, letter_, value_, help_)                                                            \
	{                                                                                                  \
		.name = (name_), .letter = (letter_), .type = SET_FLAG, .value = (value_), .help = (help_) \
	}
#define OPT_WORD(type_, name_, letter_, value_, argument_, help_)                                                  \
	{                                                                                                          \
		.name = (name_), .letter = (letter_), .type = (type_), .value = (value_), .argument = (argument_), \
		.help = (help_)                                                                                    \
	}
#define OPT_RANGE(type_, argument_, name_, letter_, value_, min_, max_, help_)                                     \
	{                                                                                                          \
		.name = (name_), .letter = (letter_), .type = (type_), .value = (value_), .argument = (argument_), \
		.help = (help_), .min = (min_), .max = (max_)                                                      \
	}
#define OPT_COUNT(...) OPT_RANGE(SET_COUNT, "N", __VA_ARGS__)
#define OPT_SIZE(...) OPT_RANGE(SET_SIZE, "SIZE", __VA_ARGS__)
#define OPT_TRIPLE(...) OPT_RANGE(SET_TRIPLE, "X,Y,Z", __VA_ARGS__)
#define OPT_SECONDS(name, letter, value, help) OPT_WORD(SET_SECONDS, name, letter, value, "TIME", help)

/* A named set of options. A table ends with a row that has no name. */
struct preset {
	const char *name, *words, *help;
};

/*
 * Reads argv[1..] into the tables, a list that ends with NULL; a preset goes first, so that other options change it.
 * Refuses what is wrong. Returns false if --help was among the words. *chosen is the preset, or NULL.
 */
bool options_parse(int argc, char **argv, const struct setting *const *tables, const struct preset *presets,
		   const struct preset **chosen);
/* Refuses what is wrong. A flag takes no notice of `text`. */
void options_set(const struct setting *s, const char *text);
void options_print(const struct setting *table);
/* The value as it would be typed; NULL if it has none. The text lasts until the next call. */
const char *options_value(const struct setting *setting);

#endif
