/* Sizes, times, counts, shares and lists of cores, against the C library's reading; and text made safe to print. */
#include <ctype.h>
#include <inttypes.h>
#include <math.h>

#include "fs/base/text.h"
#include "fs/cluster/address.h"
#include "tests/fuzz/fuzz.h"

#define UNTOUCHED 12345

/* The digits in front, by strtold(), and what follows them and any blanks. */
static long double number_in(const char *text, const char **unit)
{
	size_t len = strspn(text, "0123456789.");
	char *digits = xasprintf("%.*s", (int)len, text), *end;
	long double value = strtold(digits, &end);

	MUST(len > 0 && !*end);
	free(digits);
	*unit = text + len + strspn(text + len, " ");
	return value;
}

/* The parsers keep 15 digits after the point. */
static bool is_near(long double got, long double number, long double unit)
{
	return fabsl(got - number * unit) <= 1 + unit * 1e-15L + got * 1e-17L;
}

static void check_size(const char *text)
{
	static const char prefixes[] = "BKMGTPE";
	uint64_t bytes = UNTOUCHED, again;
	const char *unit;
	long double number;
	int err = parse_size(text, &bytes);

	if (err) {
		MUST((err == -EINVAL || err == -ERANGE) && bytes == UNTOUCHED);
		return;
	}
	number = number_in(text, &unit);
	MUST(bytes <= INT64_MAX && strlen(unit) <= 3 && strchr(prefixes, toupper(*unit)));
	MUST(is_near(bytes, number, *unit ? powl(1024, strchr(prefixes, toupper(*unit)) - prefixes) : 1));
	if (bytes < 1ULL << 62) {
		MUST(parse_size(size_text(bytes).text, &again) == 0);
		MUST(fabsl((long double)again - bytes) <= bytes / 19.0L);
	}
}

static void check_time(const char *text)
{
	int64_t ns = UNTOUCHED;
	const char *unit;
	long double number;
	int err = parse_time(text, &ns);

	if (err) {
		MUST((err == -EINVAL || err == -ERANGE) && ns == UNTOUCHED);
		return;
	}
	number = number_in(text, &unit);
	MUST(ns >= 0 && ns <= 1LL << 62);
	MUST(is_near(ns, number, !strcmp(unit, "ms") ? 1e6L : *unit == 'm' ? 60e9L : *unit == 'h' ? 3600e9L : 1e9L));
}

static void check_count(const char *text)
{
	uint64_t count, wanted;
	int err = parse_count(text, UINT64_MAX, &count);

	if (!*text || text[strspn(text, "0123456789")]) {
		MUST(err == -EINVAL);
		return;
	}
	errno = 0;
	wanted = strtoumax(text, NULL, 10);
	MUST(errno ? err == -ERANGE : !err && count == wanted);
	MUST(err || !count || parse_count(text, count - 1, &wanted) == -ERANGE);
}

static void check_share_and_cpus(const char *text)
{
	static bool cpus[MAX_CPUS];
	const char *unit;
	double share;

	if (parse_share(text, &share) == 0)
		MUST(share > 0 && share <= 1 && fabsl(number_in(text, &unit) / 100 - share) < 1e-12L);
	if (parse_cpus(text, cpus) == 0)
		MUST(!text[strspn(text, "0123456789,-: ")] && cpus[strtoul(text, NULL, 10)]);
}

static void check_address(const char *text)
{
	struct address address, again;

	if (address_parse(text, &address) != 0)
		return;
	MUST(address_parse(address_text(&address).text, &again) == 0);
	MUST(strcmp(address_text(&address).text, address_text(&again).text) == 0);
}

/* Reads the word as a shell would, which must meet nothing that it acts on. */
static void check_quoted(const char *word, const char *text)
{
	bool quoted = false;

	MUST(*word);
	for (; *word; word++) {
		if (*word == '\'') {
			quoted = !quoted;
			continue;
		}
		if (!quoted && *word == '\\')
			word++;
		else if (!quoted)
			MUST(isalnum((unsigned char)*word) || strchr("_-+.,/:@%", *word));
		MUST(*word && *word == *text++);
	}
	MUST(!quoted && !*text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = text_of(data, size), *shown = printable(text), *word = shell_quote(text);

	check_size(text);
	check_time(text);
	check_count(text);
	check_share_and_cpus(text);
	check_address(text);
	check_quoted(word, text);
	for (const char *at = shown; *at; at++)
		MUST(!iscntrl((unsigned char)*at));
	free(word);
	free(shown);
	free(text);
	return 0;
}
