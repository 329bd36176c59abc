/* Host lists, as an option and as a file: names are safe in a command, distinct, and come back when written out. */
#include "fs/cluster/hosts.h"

#include <ctype.h>

#include "fs/cluster/job.h"
#include "tests/fuzz/fuzz.h"

/* Above this, only the count is checked, so that large ranges do not take all the time. */
#define CHECKED_NAMES 300

static void check_same(const struct host_list *a, const struct host_list *b)
{
	MUST(a->count == b->count);
	for (uint32_t i = 0; i < a->count; i++)
		MUST(strcmp(a->names[i], b->names[i]) == 0);
}

static void check_names(const struct host_list *list)
{
	char *joined = hosts_join(list);
	struct host_list again;
	struct reason why;

	for (uint32_t i = 0; i < list->count; i++) {
		const char *name = list->names[i];

		MUST(*name && *name != '-' && strlen(name) <= HOST_NAME_BYTES);
		for (; *name; name++)
			MUST(isalnum((unsigned char)*name) || strchr("_.-@:", *name));
	}
	/* A repeated name would be dropped here. */
	MUST(hosts_parse(joined, &again, &why) == 0);
	check_same(list, &again);
	hosts_free(&again);
	free(joined);
}

static void check_result(int err, const struct host_list *list, const struct reason *why)
{
	MUST(err ? err < 0 && !list->count && *why->text : list->count > 0 && list->count <= JOB_MAX_NODES);
	if (!err && list->count <= CHECKED_NAMES)
		check_names(list);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	int fd = file_of(data, size);
	char *text = text_of(data, size), *path = xasprintf("/proc/self/fd/%d", fd);
	struct host_list from_file, typed;
	struct reason why = { "" };
	int err = hosts_read_file(path, &from_file, &why);
	bool is_plain = strlen(text) == size && (size == 0 || data[0] < 0xfe);

	check_result(err, &from_file, &why);
	if (is_plain && from_file.count <= CHECKED_NAMES && err != -E2BIG) {
		/* A single line with an address and a name is one host in a file, and two where it is typed. */
		const bool may_differ = from_file.count <= 1 && strpbrk(text, ".:");

		MUST(hosts_parse(text, &typed, &why) == err || may_differ);
		if (!may_differ)
			check_same(&from_file, &typed);
		hosts_free(&typed);
	}
	hosts_free(&from_file);
	free(path);
	free(text);
	close(fd);
	return 0;
}
