#include "staging/rescue/choose.h"

#include <stdlib.h>

#include "staging/rescue/evidence.h"

/* The folders of one node, or those of its second copy. */
struct candidate {
	uint32_t disks_found, nr_disks;
	bool is_unclean, is_damaged, is_behind;
};

struct choice {
	struct candidate own, second;
	bool takes_second;
};

static bool is_second(const struct catalog_volume *store)
{
	return json_get_bool(store->about, "is_second");
}

/* For a second copy, that of the store around it. */
static enum standing standing_of(const json_t *sum, const struct catalog_volume *store)
{
	return evidence_standing(sum, json_object_get(store->about, "evidence"));
}

static void add_folder(struct choice *choice, const json_t *sum, const struct catalog_volume *store)
{
	struct candidate *candidate = is_second(store) ? &choice->second : &choice->own;

	candidate->disks_found |= 1U << volume_disk((uint32_t)store->key.first);
	candidate->nr_disks = store->nr_disks;
	candidate->is_unclean |= json_get_bool(store->about, "unclean");
	candidate->is_damaged |= json_object_get(store->about, "damage") || json_get_bool(store->about, "unreadable");
	candidate->is_behind |= !is_second(store) && standing_of(sum, store) == STORE_BEHIND;
}

/* The higher, the more it is sure to hold. */
static int grade(const struct candidate *candidate)
{
	if (!candidate->disks_found)
		return 0;
	if (candidate->disks_found + 1 != 1U << candidate->nr_disks || candidate->is_damaged || candidate->is_behind)
		return 1;
	return candidate->is_unclean ? 2 : 3;
}

static void tell(void (*warn)(const char *text), char *text)
{
	warn(text);
	free(text);
}

static void decide(struct choice *choice, const json_t *sum, uint32_t node, uint32_t nr_nodes,
		   void (*warn)(const char *text))
{
	const bool is_better = grade(&choice->second) > grade(&choice->own);
	const char *doubt = is_better ? evidence_against_copy(sum, node, nr_nodes) : NULL;

	choice->takes_second = is_better && !doubt;
	if (doubt)
		tell(warn, xasprintf("the second copy of node %u %s, so it is not used", node, doubt));
	if (choice->takes_second)
		tell(warn, xasprintf("the store of node %u is %s, so its second copy is used", node,
				     !choice->own.disks_found ? "missing"
				     : choice->own.is_behind  ? "out of date"
							      : "not sound"));
	else if (choice->own.is_behind)
		tell(warn, xasprintf("the store of node %u lacks the changes that a stand-in has made", node));
}

static json_t *sum_up(const struct rows *stores)
{
	json_t *all = json_array();

	for (size_t i = 0; i < stores->count; i++) {
		const struct catalog_volume *store = rows_at(stores, i);

		if (!is_second(store))
			json_array_append(all, json_object_get(store->about, "evidence"));
	}
	return evidence_sum(all);
}

static void tell_given_up(const struct catalog_volume *store, void (*warn)(const char *text))
{
	char *path = json_get_bytes(store->about, "path");

	tell(warn, xasprintf("the store %s was given up when its node was rebuilt, so it is not used", path));
	free(path);
}

bool choose_copies(struct catalog *catalog, void (*warn)(const char *text))
{
	struct catalog_volume *stores = (struct catalog_volume *)catalog->stores.data;
	const uint32_t nr_nodes = catalog->superblock.nr_nodes;
	struct choice *choices = xcalloc(nr_nodes, sizeof(*choices));
	json_t *sum = sum_up(&catalog->stores);
	bool any_behind = false;
	size_t kept = 0;

	for (size_t i = 0; i < catalog->stores.count; i++)
		if (standing_of(sum, &stores[i]) != STORE_GIVEN_UP)
			add_folder(&choices[volume_node((uint32_t)stores[i].key.first)], sum, &stores[i]);
		else if (!is_second(&stores[i]))
			tell_given_up(&stores[i], warn);
	for (uint32_t node = 0; node < nr_nodes; node++) {
		decide(&choices[node], sum, node, nr_nodes, warn);
		any_behind |= choices[node].own.is_behind && !choices[node].takes_second;
	}
	for (size_t i = 0; i < catalog->stores.count; i++)
		if (standing_of(sum, &stores[i]) != STORE_GIVEN_UP &&
		    is_second(&stores[i]) == choices[volume_node((uint32_t)stores[i].key.first)].takes_second)
			stores[kept++] = stores[i];
	catalog->stores.count = kept;
	json_decref(sum);
	free(choices);
	return any_behind;
}
