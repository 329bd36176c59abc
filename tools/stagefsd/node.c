/* The node's settings, and the paths that its options give. */
#include "tools/stagefsd/node.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/paths.h"
#include "fs/control/mounts.h"
#include "fs/control/startup.h"

struct node node;

/* "discover" comes before "prepare", and may have had another node's number. */
static void forget_settings(void)
{
	for (enum job_option option = 0; option < NR_JOB_OPTIONS; option++)
		free(node.options.text[option]);
	for (uint32_t disk = 0; disk < node.options.nr_stores; disk++)
		free(node.options.stores[disk]);
	for (size_t i = 0; i < node.options.nr_excludes; i++)
		free(node.options.excludes[i]);
	free(node.options.excludes);
	free(node.options.batch_directory);
	node.options = (struct job_options){ 0 };
	free(node.host);
	free(node.batch_id);
	free(job.mount_path);
	job.mount_path = NULL;
}

int node_learn(const json_t *order, struct reason *why)
{
	int64_t self = json_get_int(order, "node"), nr_nodes = json_get_int(order, "nr_nodes");

	if (self < 0 || self >= nr_nodes || nr_nodes > JOB_MAX_NODES ||
	    !tag_parse(json_get_word(order, "tag"), &node.tag))
		return reason_set(why, -EPROTO, "stagefsd did not understand stagectl");
	forget_settings();
	job.self = node.store_number = (uint32_t)self;
	job.nr_nodes = (uint32_t)nr_nodes;
	node.host = xstrdup(json_get_word(order, "host"));
	node.batch_id = json_get_bytes(order, "batch_id");
	return options_from_json(json_object_get(order, "options"), &node.options, why);
}

int node_path(enum job_option option, const char *pattern, char **path, struct reason *why)
{
	char *typed = pattern_expand(pattern, option == OPTION_STORE ? node.store_number : job.self, node.batch_id);
	int err = path_follow(typed, option == OPTION_MOUNT ? read_link_outside : NULL, path);

	if (err)
		reason_set(why, err, "cannot use --%s %.800s: %s", option_name(option), typed, path_strerror(err));
	free(typed);
	return err;
}

bool node_has_mount(const char *path, uint32_t number)
{
	char *typed = pattern_expand(node.options.text[OPTION_MOUNT], number, node.batch_id), *ours = NULL;
	bool same = path && path_follow(typed, read_link_outside, &ours) == 0 && strcmp(ours, path) == 0;

	free(ours);
	free(typed);
	return same;
}
