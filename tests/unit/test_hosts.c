/* Host lists: what each spelling means, and what is refused. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fs/cluster/hosts.h"

static void assert_hosts(struct host_list *list, const char *expected)
{
	char joined[1024] = "";

	for (uint32_t i = 0; i < list->count; i++)
		snprintf(joined + strlen(joined), sizeof(joined) - strlen(joined), "%s%s", i ? " " : "",
			 list->names[i]);
	assert_string_equal(joined, expected);
	hosts_free(list);
}

static int read_bytes(const char *bytes, size_t len, struct host_list *list, struct reason *why)
{
	int err, fd = memfd_create("hosts", 0);
	char *path = xasprintf("/proc/self/fd/%d", fd);

	assert_int_equal(write(fd, bytes, len), len);
	err = hosts_read_file(path, list, why);
	free(path);
	close(fd);
	return err;
}

static void spellings(void **state)
{
	static const char *const cases[][2] = {
		{ "a,b", "a b" },
		{ " b , a;c d,", "b a c d" },
		{ "a,b[1-3,7],c", "a b1 b2 b3 b7 c" },
		{ "b04-[09-10]", "b04-09 b04-10" },
		{ "n[8-10]", "n8 n9 n10" },
		{ "n[098-100, 7]", "n098 n099 n100 n7" },
		{ "r[0-1]_b[0-1]", "r0_b0 r0_b1 r1_b0 r1_b1" },
		{ "n[01-02]-ib.site", "n01-ib.site n02-ib.site" },
		{ "b,a,b,n[1-2],n1", "b a n1 n2" },
		{ "0,1", "0 1" },
		{ "10.0.0.[1-2]:4,fd00::1,me@c", "10.0.0.1 10.0.0.2 fd00::1 me@c" },
		{ "a:4\nb : 2\nc slots=4 max_slots=8\nd slots = 4\ne 16", "a b c d e" },
		{ "a 4 b 4", "a b" },
		{ "a 4 all.q@a UNDEFINED\nb 2 all.q@b 0,1", "a b" },
		{ "\xef\xbb\xbf# nodes\r\n\r\na # first\r\n\tb\xc2\xa0\r\n#c\rd", "a b d" },
		{ "\"a\",'b'", "a b" },
		{ "127.0.0.1 localhost\n::1 ip6-localhost ip6-loopback\n10.0.0.1 n1.site n1\n10.0.0.2\tn2",
		  "n1.site n2" },
		{ "n1 10.0.0.1\nn2,fd00::2 slots=4", "n1 n2" },
		{ "n1,4\nn2;4\nn3 0,1", "n1 n2 n3" },
		{ "r1n1 r1n2:4\nr2n[1-2],r10n1", "r1n1 r1n2 r2n1 r2n2 r10n1" },
		{ "10.0.0.1 10.0.0.2\nfd00::a fd00::b", "10.0.0.1 10.0.0.2 fd00::a fd00::b" },
		{ "# all\n10.0.0.1,b gpu1\n\n", "10.0.0.1 b gpu1" },
	};
	struct host_list list;
	struct reason why;

	(void)state;
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		assert_int_equal(hosts_parse(cases[i][0], &list, &why), 0);
		assert_hosts(&list, cases[i][1]);
		assert_int_equal(read_bytes(cases[i][0], strlen(cases[i][0]), &list, &why), 0);
		assert_hosts(&list, cases[i][1]);
	}
}

static void refusals(void **state)
{
	static const char *const cases[][2] = {
		{ "", "no host" },
		{ "# only\n,", "no host" },
		{ "n[1-", "bad range" },
		{ "n[]", "bad range" },
		{ "n[3-1]", "bad range" },
		{ "n[a-c]", "bad range" },
		{ "n[[1-2]]", "bad range" },
		{ "n[1-99999999999999999999]", "bad range" },
		{ "n1 idle\nn2 idle", "whether 'idle' is a host" },
		{ "n1,n1-ib\nn2,n2-ib", "whether 'n1-ib' is a host" },
		{ "n1 np=4 gpu\nn2 np=4", "whether 'gpu' is a host" },
		{ "10.0.0.1 a 10.0.0.2 b\nc", "whether '10.0.0.2' is a host" },
		{ "n1 4\nn2 4\nTotal 8", "'Total' looks like a table's" },
		{ "n1:4\nn2:4\nTOTAL: 8", "'TOTAL' looks like a table's" },
		{ "HOSTNAMES\nn1\nn2", "'HOSTNAMES' looks like a table's" },
		{ "n1]", "no host name" },
		{ "-oProxyCommand", "no host name" },
		{ "a$(b)", "no host name" },
		{ "a/b", "no host name" },
		{ "a:b", "no host name" },
		{ "slots=4", "no host name" },
		{ "n[1-999999999]", "at most 65536" },
		{ "a[1-300]b[1-300]", "at most 65536" },
		{ "n[1-65536],x", "at most 65536" },
	};
	struct host_list list;
	struct reason why;

	(void)state;
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		assert_true(hosts_parse(cases[i][0], &list, &why) < 0);
		if (!strstr(why.text, cases[i][1]))
			fail_msg("%s: %s", cases[i][0], why.text);
		assert_int_equal(list.count, 0);
	}
}

static void limits_are_reachable(void **state)
{
	char name[HOST_NAME_BYTES + 2] = "";
	struct host_list list;
	struct reason why;

	(void)state;
	assert_int_equal(hosts_parse("n[1-65536]", &list, &why), 0);
	assert_string_equal(list.names[65535], "n65536");
	hosts_free(&list);
	memset(name, 'x', HOST_NAME_BYTES);
	assert_int_equal(hosts_parse(name, &list, &why), 0);
	assert_hosts(&list, name);
	name[HOST_NAME_BYTES] = 'x';
	assert_int_equal(hosts_parse(name, &list, &why), -EINVAL);
}

static void files(void **state)
{
	struct host_list list;
	struct reason why;

	(void)state;
	assert_int_equal(read_bytes("\xff\xfen\0\r\0\n\0m\0", 10, &list, &why), 0);
	assert_hosts(&list, "n m");
	assert_int_equal(read_bytes("\xfe\xff\0n\0\n\0m", 8, &list, &why), 0);
	assert_hosts(&list, "n m");
	assert_int_equal(read_bytes("10.0.0.1 n\n", 11, &list, &why), 0);
	assert_hosts(&list, "n");
	assert_int_equal(read_bytes("a\0b", 3, &list, &why), -EINVAL);
	assert_int_equal(read_bytes("a\r\n\r\nb!\r\n", 9, &list, &why), -EINVAL);
	assert_non_null(strstr(why.text, "line 3: 'b!'"));
	assert_int_equal(hosts_read_file("/dev/zero", &list, &why), -EFBIG);
	assert_int_equal(hosts_read_file("/", &list, &why), -EISDIR);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(spellings),
		cmocka_unit_test(refusals),
		cmocka_unit_test(limits_are_reachable),
		cmocka_unit_test(files),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
