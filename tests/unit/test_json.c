/* Any file name survives JSON, and is printed as Python's file system encoding would have it. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdlib.h>

#include "fs/control/lines.h"

/* Every string of four of the bytes at which UTF-8's rules, or the escapes', change. */
static void names_survive(void **state)
{
	static const char edges[] = "\x01\n\"\x7f\x80\x8f\x90\x9f\xa0\xbd\xbe\xbf\xc0\xc2\xe0\xed\xee\xf0\xf4\xf5\xff";
	const size_t count = sizeof(edges) - 1;

	(void)state;
	for (size_t n = 0; n < count * count * count * count; n++) {
		const char name[] = { edges[n % count], edges[n / count % count], edges[n / count / count % count],
				      edges[n / count / count / count], 0 };
		json_t *sent = json_pack("{s:o}", "name", json_bytes(name));
		char *line = line_encode("", sent);
		json_t *received = line_decode("", line);
		char *back = json_get_bytes(received, "name");

		assert_non_null(back);
		assert_string_equal(back, name);
		free(back);
		json_decref(received);
		free(line);
		json_decref(sent);
	}
}

static void names_are_printed(void **state)
{
	static const char *const cases[][2] = {
		{ "caf\xc3\xa9", "\"caf\xc3\xa9\"\n" },
		{ "caf\xe9\n", "\"caf\\udce9\\n\"\n" },
		{ "\xee\xbe\x80", "\"\xee\xbe\x80\"\n" },
		{ "\xee\xbe", "\"\\udcee\\udcbe\"\n" },
		{ "\xed\xa0\x80", "\"\\udced\\udca0\\udc80\"\n" },
	};

	(void)state;
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		json_t *value = json_bytes(cases[i][0]);
		char *text = NULL;
		size_t len;
		FILE *stream = open_memstream(&text, &len);

		json_print(stream, value);
		fclose(stream);
		assert_string_equal(text, cases[i][1]);
		free(text);
		json_decref(value);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(names_survive), cmocka_unit_test(names_are_printed) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
