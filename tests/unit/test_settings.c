/* What users type besides host lists: sizes, times, launchers and paths; and the choice of addresses. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/paths.h"
#include "fs/base/text.h"
#include "fs/cluster/address.h"
#include "fs/cluster/launcher.h"

static void sizes(void **state)
{
	static const struct {
		const char *text;
		uint64_t bytes;
	} good[] = {
		{ "4096", 4096 },	{ "64M", 64 * MIB }, { "1.5T", 3ULL << 39 },
		{ "2GiB", 2ULL << 30 }, { "10kb", 10240 },   { "1 G", 1 << 30 },
		{ ".5k", 512 },		{ "7B", 7 },	     { "7E", 7ULL << 60 },
	};
	static const char *const bad[] = { "",	  "M",	  ".",	  "-1",	   "1e3", "0x10",
					   "inf", "1,5G", "64MM", "1.2.3", "5%",  "1ib" };
	uint64_t bytes;

	(void)state;
	for (size_t i = 0; i < ARRAY_SIZE(good); i++) {
		assert_int_equal(parse_size(good[i].text, &bytes), 0);
		assert_int_equal(bytes, good[i].bytes);
	}
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		assert_int_equal(parse_size(bad[i], &bytes), -EINVAL);
	assert_int_equal(parse_size("8E", &bytes), -ERANGE);
	assert_int_equal(parse_count("18446744073709551617", UINT64_MAX, &bytes), -ERANGE);
	assert_string_equal(size_text(1023).text, "1023 B");
	assert_string_equal(size_text(MIB - 1).text, "1.0 MiB");
	assert_string_equal(size_text(UINT64_MAX).text, "16.0 EiB");
}

static void shares_and_times(void **state)
{
	double share;
	int64_t ns;

	(void)state;
	assert_int_equal(parse_share("12.5%", &share), 0);
	assert_true(share == 0.125);
	assert_int_equal(parse_share("0%", &share), -ERANGE);
	assert_int_equal(parse_share("100.1%", &share), -ERANGE);
	assert_int_equal(parse_time("1.5m", &ns), 0);
	assert_int_equal(ns, 90 * NS_PER_S);
	assert_int_equal(parse_time("300ms", &ns), 0);
	assert_int_equal(ns, 300 * NS_PER_MS);
	assert_int_equal(parse_time("3 days", &ns), -EINVAL);
	assert_int_equal(parse_time("9999999999h", &ns), -ERANGE);
}

static void launcher_words(void **state)
{
	static const char *const expected[] = { "ssh", "-o", "A B", "", "a b", "it's", "$x\\n\"", "{host}" };
	char **words = words_split(" ssh\t-o 'A B' '' a\\ b \"it's\" \"$x\\n\\\"\" {host} ");

	(void)state;
	for (size_t i = 0; i < ARRAY_SIZE(expected); i++)
		assert_string_equal(words[i], expected[i]);
	assert_null(words[ARRAY_SIZE(expected)]);
	words_free(words);
	assert_null(words_split("ssh 'open"));
}

static ssize_t read_example_link(const char *path, char *target)
{
	static const char *const links[][2] = { { "/a/up", "../b/c" }, { "/a/root", "/" }, { "/loop", "loop" } };

	for (size_t i = 0; i < ARRAY_SIZE(links); i++)
		if (strcmp(path, links[i][0]) == 0)
			return stpcpy(target, links[i][1]) - target;
	return -1;
}

static void paths(void **state)
{
	static const char *const cases[][2] = {
		{ "//a/./x/", "/a/x" }, { "/a/up/d", "/b/c/d" }, { "/a/up/..", "/b" },
		{ "/a/root", "/" },	{ "/../..", "/" },
	};
	char *path;

	(void)state;
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		assert_int_equal(path_follow(cases[i][0], read_example_link, &path), 0);
		assert_string_equal(path, cases[i][1]);
		free(path);
	}
	assert_int_equal(path_follow("/loop/x", read_example_link, &path), -ELOOP);
	assert_string_equal(path_below("/m/a", "/m"), "/a");
	assert_string_equal(path_below("/m", "/"), "/m");
	assert_null(path_below("/m10", "/m1"));
}

/* Each of two hosts has two addresses; returns the indexes chosen, as two digits. */
static size_t choice(const char *a0, const char *a1, const char *b0, const char *b1)
{
	const char *texts[] = { a0, a1, b0, b1 };
	struct address items[4];
	const struct address_list lists[] = { { items, 2 }, { items + 2, 2 } };
	size_t chosen[2];

	for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
		assert_int_equal(address_parse(texts[i], &items[i]), 0);
	addresses_choose(lists, 2, chosen);
	return 10 * chosen[0] + chosen[1];
}

static void addresses(void **state)
{
	(void)state;
	/* The best that both have; not a bridge that both have; not one that only one has; and across a router. */
	assert_int_equal(choice("10.1.0.1/16", "10.2.0.1/16", "10.2.0.2/16", "10.1.0.2/16"), 1);
	assert_int_equal(choice("172.17.0.1/16", "10.2.0.1/16", "172.17.0.1/16", "10.2.0.2/16"), 11);
	assert_int_equal(choice("10.1.0.1/25", "fd00::1/64", "10.1.0.129/25", "fd00::2/64"), 11);
	assert_int_equal(choice("172.17.0.1/16", "10.1.0.1/24", "10.2.0.1/24", "172.17.0.1/16"), 10);
	assert_true(network_is_valid("ib0") && network_is_valid("10.0.0.0/8") && network_is_valid("fd00::/8"));
	assert_false(network_is_valid("10.0.0.0/33") || network_is_valid("10.0.0") || network_is_valid(""));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(sizes), cmocka_unit_test(shares_and_times), cmocka_unit_test(launcher_words),
		cmocka_unit_test(paths), cmocka_unit_test(addresses),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
