#include "tools/stagectl/job/plan.h"

#include <stdlib.h>
#include <string.h>

#include "fs/cluster/address.h"
#include "fs/control/startup.h"
#include "tools/stagectl/command.h"

static const char *host_of(const json_t *nodes, size_t n)
{
	return json_get_word(json_array_get(nodes, n), "host");
}

static size_t number_of(const json_t *nodes, size_t n)
{
	return (size_t)json_get_int(json_array_get(nodes, n), "node");
}

/* Warnings that differ only in their digits are one: the stores of --nodes differ by {node}. */
static char *without_digits(const char *text)
{
	char *key = xstrdup(text), *end = key;

	for (; *text; text++)
		if (*text < '0' || *text > '9')
			*end++ = *text;
	*end = '\0';
	return key;
}

void plan_warn(const json_t *nodes)
{
	json_t *groups = json_object(), *node, *text, *group;
	const char *name;
	size_t n, i;

	json_array_foreach(nodes, n, node)
		json_array_foreach(json_object_get(node, "warnings"), i, text) {
			char *key = without_digits(json_is_string(text) ? json_string_value(text) : "");

			if (!json_object_get(groups, key))
				json_object_set_new(groups, key, json_pack("{s:i, s:O}", "node", (int)n, "text", text));
			group = json_object_get(groups, key);
			json_object_set_new(group, "count", json_integer(json_get_int(group, "count") + 1));
			free(key);
		}
	json_object_foreach(groups, name, group) {
		char *words = json_get_bytes(group, "text"), others[32] = "";

		n = (size_t)json_get_int(group, "node");
		if (json_get_int(group, "count") > 1)
			snprintf(others, sizeof(others), " and %d more", (int)json_get_int(group, "count") - 1);
		warning("node %zu (%s)%s: %s", number_of(nodes, n), host_of(nodes, n), others, words ? words : "");
		free(words);
	}
	json_decref(groups);
}

int plan_check_mounts(const json_t *nodes)
{
	json_t *taken = json_object(), *node;
	int status = 0;
	size_t n;

	json_array_foreach(nodes, n, node) {
		char *key = xasprintf("%s %s", json_get_word(node, "mount_namespace"), json_get_word(node, "mount"));

		if (!status && json_object_get(taken, key)) {
			size_t other = (size_t)json_get_int(taken, key);
			char *mount = json_get_bytes(node, "mount");

			status = failure("node %zu (%s) and node %zu (%s) are one host, and would both mount on %s; "
					 "name each host once, or put {node} in --mount",
					 number_of(nodes, other), host_of(nodes, other), number_of(nodes, n),
					 host_of(nodes, n), mount);
			free(mount);
		}
		json_object_set_new(taken, key, json_integer((json_int_t)n));
		free(key);
	}
	json_decref(taken);
	return status;
}

static bool on_one_host(const json_t *nodes)
{
	const char *first = json_get_word(json_array_get(nodes, 0), "network_namespace");

	for (size_t n = 1; n < json_array_size(nodes); n++)
		if (strcmp(json_get_word(json_array_get(nodes, n), "network_namespace"), first) != 0)
			return false;
	return true;
}

int plan_check_partners(const json_t *nodes, bool only_warns)
{
	const uint32_t count = on_one_host(nodes) ? 0 : (uint32_t)json_array_size(nodes);

	for (uint32_t n = 0; n < count; n++) {
		const uint32_t partner = partner_of(n, count);
		char *text;

		if (!json_equal(json_object_get(json_array_get(nodes, n), "network_namespace"),
				json_object_get(json_array_get(nodes, partner), "network_namespace")))
			continue;
		text = xasprintf("node %u (%s) and node %u (%s), which keeps its second copy, are one host", n,
				 host_of(nodes, n), partner, host_of(nodes, partner));
		if (only_warns)
			warning("%s", text);
		else
			failure("%s; name each host once, or list the nodes of one host together", text);
		free(text);
		return only_warns ? 0 : EXIT_FAILED;
	}
	return 0;
}

static struct address_list addresses_of(const json_t *node)
{
	const json_t *texts = json_object_get(node, "addresses"), *text;
	struct address_list list = { .items = xcalloc(json_array_size(texts), sizeof(struct address)) };
	size_t i;

	json_array_foreach(texts, i, text)
		list.count +=
			json_is_string(text) && address_parse(json_string_value(text), &list.items[list.count]) == 0;
	return list;
}

static int choose_addresses(json_t *nodes)
{
	size_t count = json_array_size(nodes), *chosen = xcalloc(count, sizeof(*chosen));
	struct address_list *lists = xcalloc(count, sizeof(*lists));
	int status = 0;

	for (size_t n = 0; n < count && !status; n++) {
		lists[n] = addresses_of(json_array_get(nodes, n));
		if (lists[n].count == 0)
			status = failure("node %zu (%s): it has no network address that other hosts could reach; bring "
					 "an interface up",
					 number_of(nodes, n), host_of(nodes, n));
	}
	if (!status)
		addresses_choose(lists, count, chosen);
	for (size_t n = 0; n < count; n++) {
		if (!status)
			json_object_set_new(json_array_get(nodes, n), "address",
					    json_string(address_text(&lists[n].items[chosen[n]]).text));
		free(lists[n].items);
	}
	free(lists);
	free(chosen);
	return status;
}

int plan_addresses(json_t *nodes)
{
	json_t *node;
	size_t n;

	if (!on_one_host(nodes))
		return choose_addresses(nodes);
	json_array_foreach(nodes, n, node)
		json_object_set_new(node, "address", json_string(LOOPBACK_ADDRESS));
	return 0;
}

static bool has_address(const json_t *node, const json_t *address)
{
	const json_t *text;
	size_t i;

	json_array_foreach(json_object_get(node, "addresses"), i, text)
		if (json_equal(text, address))
			return true;
	return false;
}

int plan_return_address(json_t *node, json_t *old, const json_t *running)
{
	json_t *pair;
	int status;

	if (has_address(node, old) || strncmp(json_string_value(old), LOOPBACK_ADDRESS, strlen(LOOPBACK_ADDRESS)) == 0)
		return json_object_set(node, "address", old);
	pair = json_pack("[O, {s:[O]}]", node, "addresses", running);
	status = choose_addresses(pair);
	json_decref(pair);
	return status;
}
