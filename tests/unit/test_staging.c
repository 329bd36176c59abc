/* Staging's parsers: patterns, manifests, paths and packed batches. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>
#include <string.h>

#include "staging/common/filter.h"
#include "staging/common/manifest.h"
#include "staging/common/request.h"

static bool matches(const char *pattern, const char *path, bool is_dir)
{
	struct filter filter = { 0 };
	bool admitted;

	assert_int_equal(filter_add(&filter, false, pattern), 0);
	admitted = filter_admits(&filter, path, is_dir);
	filter_clear(&filter);
	return !admitted;
}

static void patterns_mean_what_they_do_in_rsync(void **state)
{
	static const struct {
		const char *pattern, *path;
		bool is_dir, matches;
	} cases[] = {
		{ "a", "x/a", false, true },
		{ "a", "xa", false, false },
		{ "/a", "x/a", false, false },
		{ "a/", "a", false, false },
		{ "a/", "x/a", true, true },
		{ "x/*", "x/a/b", false, false },
		{ "x/**", "y/x/a/b", false, true },
		{ "**/a", "a", false, true },
		{ "/x/***", "x", true, true },
		{ "/x/***", "x", false, false },
		{ "/x/***", "x/a/b", false, true },
		{ "a?c", "a/c", false, false },
		{ "[![:digit:]]", "x", false, true },
		{ "[![:digit:]]", "7", false, false },
		{ "[]]", "]", false, true },
		{ "\\**", "*x", false, true },
		{ "\\**", "x", false, false },
		{ "a\\b", "a\\b", false, true },
		{ "?", "\xff", false, true },
		/* Backtracking would never finish this one. */
		{ "*a*a*a*a*a*a*a*a*a*a*a*a*a*a*a*a*a*a*a*a*b",
		  "aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa", false, false },
	};

	(void)state;
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		if (matches(cases[i].pattern, cases[i].path, cases[i].is_dir) != cases[i].matches)
			fail_msg("'%s' is wrong about '%s'", cases[i].pattern, cases[i].path);
	assert_int_equal(filter_add(&(struct filter){ 0 }, false, "[a"), -EINVAL);
	assert_int_equal(filter_add(&(struct filter){ 0 }, false, ""), -EINVAL);
}

static bool admits_each_step(const struct filter *filter, const char *path, bool is_dir)
{
	char above[16];
	bool admits = filter_admits(filter, path, is_dir);

	snprintf(above, sizeof(above), "%s", path);
	for (char *slash; (slash = strrchr(above, '/'));) {
		*slash = '\0';
		admits &= filter_admits(filter, above, true);
	}
	return admits;
}

static void a_path_is_reached_if_each_step_to_it_is_admitted(void **state)
{
	static const char *const patterns[] = { "a", "/a", "b/", "*", "*/", "a/***", "/a/b", "a/**", "b/***/", "a/*" };
	static const char *const paths[] = { "a", "b", "a/a", "a/b", "b/a", "a/b/c", "c/a/b", "c/b/c/c" };
	const size_t count = ARRAY_SIZE(patterns);

	(void)state;
	for (size_t pair = 0; pair < count * count; pair++) {
		struct filter filter = { 0 };

		filter_add(&filter, true, patterns[pair / count]);
		filter_add(&filter, false, patterns[pair % count]);
		for (size_t i = 0; i < 2 * ARRAY_SIZE(paths); i++)
			assert_int_equal(filter_reaches(&filter, paths[i / 2], i % 2),
					 admits_each_step(&filter, paths[i / 2], i % 2));
		filter_clear(&filter);
	}
}

/* Each pair as "source|target;", and each bad line as its number. */
static void assert_manifest(const char *text, size_t len, const char *expected)
{
	struct manifest *manifest = xcalloc(1, sizeof(*manifest));
	char got[256] = "";
	struct reason why;

	manifest->file = fmemopen((void *)text, len, "r");
	for (int result = 1; (result > 0 || result == -EINVAL) && (result = manifest_next(manifest, &why));) {
		if (result > 0)
			snprintf(got + strlen(got), sizeof(got) - strlen(got), "%s|%s;", manifest->names[0],
				 manifest->names[1]);
		else
			snprintf(got + strlen(got), sizeof(got) - strlen(got), "%u;", manifest->line);
	}
	assert_string_equal(got, expected);
	fclose(manifest->file);
	free(manifest);
}

#define ASSERT_MANIFEST(text, expected) assert_manifest(text, sizeof(text) - 1, expected)

static void manifests_follow_unifyfs(void **state)
{
	char *endless = memset(xmalloc(MIB), 'x', MIB);

	(void)state;
	ASSERT_MANIFEST("a b\n\t c\t\td \r\n\n \n#e f\n #g h", "a|b;c|d;#g|h;");
	ASSERT_MANIFEST("\"a b\" \" c\"\na\"b c\"\n\"a\"b\na \"b c\r\n", "a b| c;a|b c;a|b;a|b c;");
	ASSERT_MANIFEST("'a b'\na\\ b\n", "'a|b';a\\|b;");
	ASSERT_MANIFEST("\xef\xbb\xbf# saved on Windows\r\na b\r\n", "a|b;");
	ASSERT_MANIFEST("a\na b c\na b # no comment\n\"\" b\nx y\n", "1;2;3;4;x|y;");
	ASSERT_MANIFEST("# old Mac\ra b\rc d\r", "1;");
	ASSERT_MANIFEST("\xff\xfe"
			"a\0 \0b\0\n\0",
			"1;");
	assert_manifest(endless, MIB, "1;");
	free(endless);
}

static void paths_and_made_up_names(void **state)
{
	static const char *const bad[] = { "", "a", "/a/", "//", "/a//b", "/.", "/a/../b" };
	char longest[NAME_BYTES + 1] = "", dir[] = "/a/bc/d";
	struct name name;
	uint64_t hash;
	uint32_t tag;

	(void)state;
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		assert_false(path_valid(bad[i]));
	assert_true(path_valid("/") && path_valid("/.../.a"));
	assert_true(path_within("/a", "/") && path_within("/a/b", "/a") && !path_within("/ab", "/a"));
	path_widen(dir, "/a/b");
	assert_string_equal(dir, "/a");

	/* Later releases must find what this one has left. */
	assert_string_equal(temp_name(0xab, "").text, ".stagefs-000000ab-2d06800538d394c2.tmp");
	memset(longest, 'n', NAME_BYTES);
	assert_true(temp_name_parse(temp_name(7, longest).text, &tag, &hash));
	assert_true(tag == 7 && hash == path_hash(longest));
	assert_false(temp_name_parse(".stagefs-notes.tmp", &tag, &hash));
	assert_false(backup_name(longest, &name));
	assert_int_equal(strlen(conflict_name(longest, 1).text), NAME_BYTES);
}

static void damaged_batches_are_refused(void **state)
{
	struct batch *batch = batch_new(&(struct folder){ "/from", 5, true }, &(struct folder){ "/to", 0, false }),
		     *again;
	char packed[2048];
	size_t len;

	(void)state;
	batch_add_named(batch, "one", "uno")->stamp[SOURCE].size = 42;
	batch_add_named(batch, "two", "xy");
	len = batch_pack(batch, packed);
	assert_int_equal(len, batch_packed_len(batch));
	again = batch_unpack(packed, len);
	assert_true(again->count == 2 && again->items[0].stamp[SOURCE].size == 42 && again->dir[SOURCE].ino == 5);
	assert_string_equal(again->items[1].name[TARGET], "xy");
	assert_true(request_valid(&(struct request){ .op = DO_WRITE }, again));
	again->items[1].data_at = again->items[1].data_len = BLOCK_BYTES;
	assert_false(request_valid(&(struct request){ .op = DO_WRITE }, again));
	batch_free(again);

	for (size_t cut = 0; cut < len; cut++)
		assert_null(batch_unpack(packed, cut));
	packed[len - 2] = '/';
	assert_null(batch_unpack(packed, len));
	packed[len - 2] = packed[len - 3] = '.';
	assert_null(batch_unpack(packed, len));
	batch_free(batch);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(patterns_mean_what_they_do_in_rsync),
		cmocka_unit_test(a_path_is_reached_if_each_step_to_it_is_admitted),
		cmocka_unit_test(manifests_follow_unifyfs),
		cmocka_unit_test(paths_and_made_up_names),
		cmocka_unit_test(damaged_batches_are_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
