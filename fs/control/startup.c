#include "fs/control/startup.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/control/lines.h"
#include "fs/net/op.h"

json_t *greeting(void)
{
	return json_pack("{s:s, s:i, s:i}", "version", STAGEFS_VERSION, "protocol", PROTOCOL_VERSION, "pid",
			 (int)getpid());
}

/* The first line feed ends any banner that lacks its own. */
void answer_send(int fd, json_t *answer)
{
	char *line = line_encode("\n" MARK_ANSWER, answer);

	write_all(fd, line, strlen(line), INT64_MAX);
	free(line);
	json_decref(answer);
}

json_t *record_hosts(const json_t *record)
{
	json_t *hosts = json_array(), *member;
	size_t n;

	json_array_foreach(json_object_get(record, "nodes"), n, member)
		json_array_append_new(hosts, json_string(json_get_word(member, "host")));
	return hosts;
}

json_t *options_to_json(const struct job_options *options)
{
	json_t *value = json_object(), *stores = json_array(), *excludes = json_array();

	for (enum job_option option = 0; option < NR_JOB_OPTIONS; option++)
		if (options->text[option])
			json_object_set_new(value, option_name(option), json_bytes(options->text[option]));
	for (uint32_t disk = 0; disk < options->nr_stores; disk++)
		json_array_append_new(stores, json_bytes(options->stores[disk]));
	json_object_set_new(value, "stores", stores);
	json_object_set_new(value, "batch_directory", json_bytes(options->batch_directory));
	for (size_t i = 0; i < options->nr_excludes; i++)
		json_array_append_new(excludes, json_bytes(options->excludes[i]));
	json_object_set_new(value, "excludes", excludes);
	json_object_set_new(value, "fatal_memory_bytes", json_integer((json_int_t)options->fatal_memory_bytes));
	json_object_set_new(value, "for_run", json_boolean(options->for_run));
	json_object_set_new(value, "in_place", json_boolean(options->in_place));
	return value;
}

static int take_option(struct job_options *options, enum job_option option, const json_t *value, struct reason *why)
{
	char *text = json_bytes_dup(value);
	int err = text ? option_set(options, option, text, why) : 0;

	free(text);
	return err;
}

int options_from_json(const json_t *value, struct job_options *options, struct reason *why)
{
	const json_t *stores = json_object_get(value, "stores"), *excludes = json_object_get(value, "excludes");
	int err = 0;

	options->batch_directory = json_get_bytes(value, "batch_directory");
	for (enum job_option option = 0; !err && option < NR_JOB_OPTIONS; option++)
		err = take_option(options, option, json_object_get(value, option_name(option)), why);
	for (size_t disk = 0; !err && disk < json_array_size(stores); disk++)
		err = take_option(options, OPTION_STORE, json_array_get(stores, disk), why);
	for (size_t i = 0; !err && i < json_array_size(excludes); i++)
		err = take_option(options, OPTION_EXCLUDE, json_array_get(excludes, i), why);
	options->fatal_memory_bytes = (uint64_t)json_get_int(value, "fatal_memory_bytes");
	options->for_run = json_get_bool(value, "for_run");
	options->in_place = json_get_bool(value, "in_place");
	return err ? err : options_check(options, why);
}

json_t *down_node_row(uint32_t node, const char *host, int64_t pid)
{
	return json_pack(
		"{s:i, s:s, s:I, s:b, s:s, s:i, s:i, s:i, s:i, s:i, s:n, s:n, s:n, s:n, s:n, s:n, s:n, s:n, s:n}",
		"node", (int)node, "host", host, "pid", (json_int_t)pid, "stand_in", false, "state", "down",
		"used_bytes", 0, "free_bytes", 0, "copy_bytes", 0, "second_bytes", 0, "inodes", 0, "mount", "store",
		"stores", "data_path", "data_path_reason", "network", "disk", "second_copy", "cause");
}

json_t *json_hex(const uint8_t *bytes, size_t len)
{
	char *hex = xmalloc(2 * len + 1);
	json_t *value = json_string(sodium_bin2hex(hex, 2 * len + 1, bytes, len));

	free(hex);
	return value;
}

bool json_get_hex(const json_t *object, const char *key, uint8_t *bytes, size_t len)
{
	const char *hex = json_get_word(object, key);

	return strlen(hex) == 2 * len && sodium_hex2bin(bytes, len, hex, 2 * len, NULL, NULL, NULL) == 0;
}
