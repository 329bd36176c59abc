#include "staging/rescue/evidence.h"

#include <unistd.h>

#include "fs/control/startup.h"
#include "fs/fsck/scan.h"
#include "fs/mirror/editions.h"
#include "staging/rescue/lineage.h"

static bool read_identity(int store_fd, struct superblock *superblock)
{
	const int fd = store_open_file(store_fd, SUPERBLOCK_FILE, 0);
	struct reason why;
	const bool is_sound = fd >= 0 && !superblock_read(fd, "", superblock, &why);

	if (fd >= 0)
		close(fd);
	return is_sound;
}

json_t *evidence_read(int store_fd)
{
	struct superblock superblock;
	struct editions editions;
	json_t *evidence;

	if (!read_identity(store_fd, &superblock) || !superblock.mirrored || superblock.is_second)
		return NULL;
	evidence = json_pack("{s:i, s:i, s:I, s:o}", "node", (int)superblock.node, "nr_nodes", (int)superblock.nr_nodes,
			     "epoch", (json_int_t)superblock.epoch, "lineage", lineage_read(store_fd));
	if (*superblock.backing)
		json_object_set_new(evidence, "backing", json_bytes(superblock.backing));
	if (!editions_read(store_fd, &editions))
		json_object_set_new(evidence, "editions", json_hex((const uint8_t *)&editions, sizeof(editions)));
	return evidence;
}

static uint32_t node_of(const json_t *evidence)
{
	return (uint32_t)json_get_int(evidence, "node");
}

json_t *evidence_sum(json_t *all)
{
	json_t *lineage = json_object();
	const json_t *evidence;
	size_t i;

	json_array_foreach(all, i, evidence) {
		lineage_merge(lineage, json_object_get(evidence, "lineage"));
		lineage_raise(lineage, node_of(evidence),
			      (struct least_epochs){ .daemon = (uint32_t)json_get_int(evidence, "epoch") });
	}
	return json_pack("{s:o, s:o}", "lineage", lineage, "stores", all);
}

enum standing evidence_standing(const json_t *sum, const json_t *evidence)
{
	const struct least_epochs least = lineage_get(json_object_get(sum, "lineage"), node_of(evidence));
	const int64_t epoch = json_get_int(evidence, "epoch");

	return !evidence || epoch >= least.names ? STORE_CURRENT : epoch >= least.data ? STORE_BEHIND : STORE_GIVEN_UP;
}

struct hearing {
	const json_t *sum;
	struct editions heard[1 + MAX_WITNESSES];
	size_t count;
};

static const struct editions *editions_of(void *arg, uint32_t node)
{
	struct hearing *hearing = arg;
	struct editions *editions = &hearing->heard[hearing->count++ % ARRAY_SIZE(hearing->heard)];
	const json_t *evidence;
	size_t i;

	json_array_foreach(json_object_get(hearing->sum, "stores"), i, evidence)
		if (node_of(evidence) == node && evidence_standing(hearing->sum, evidence) != STORE_GIVEN_UP &&
		    json_get_hex(evidence, "editions", (uint8_t *)editions, sizeof(*editions)))
			return editions;
	return NULL;
}

const char *evidence_against_copy(const json_t *sum, uint32_t node, uint32_t nr_nodes)
{
	const enum copy_verdict verdict = editions_judge(node, nr_nodes, editions_of, &(struct hearing){ .sum = sum });

	if (verdict == COPY_CURRENT)
		return NULL;
	return verdict == COPY_BEHIND ? "is out of date, since the job was not protected when the node was lost"
				      : "may be out of date, and the nodes that would know are lost too";
}
