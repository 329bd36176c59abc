/*
 * The same path may name different things on different nodes: /tmp does. Reading the wrong one would stage in the
 * wrong data, and writing to it would scatter results over disks that are about to be wiped.
 *
 * So before a node touches an external file system itself, it proves that it sees what the node that was asked sees.
 * For a source, it finds the same directory with the same times. For a target, it finds a file that the other has just
 * made. Any doubt sends its requests through that other node, which is slower and always right.
 *
 * In a large job it first tries its guide, a node that has joined earlier: what that has proved holds for it too.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "staging/copy/dispatch.h"

#define MOST_PROBES 16

struct probe_set {
	char *mounts; /* paths, each with its NUL */
	size_t len;
	bool *probed[2]; /* by offset in `mounts` */
	json_t *probes;	 /* NULL once they are too many, or unknown */
};

static struct batch *batch_at(const char *path)
{
	const struct folder dir = { .path = (char *)path };
	struct batch *batch = batch_new(&dir, &dir);

	batch_add_named(batch, ".", ".");
	return batch;
}

struct probe_set *probe_set_begin(struct mover *mover)
{
	struct probe_set *set = xcalloc(1, sizeof(*set));
	struct request request = { .op = DO_MOUNTS };
	struct batch *batch = batch_at("/");
	struct worker_channel *channel;

	if (job.nr_nodes > 1 && !channel_get(mover, false, &channel)) {
		if (!dispatch(mover, batch, &request, channel)) {
			set->len = request.data_out;
			set->mounts = memcpy(xcalloc(set->len + 1, 1), channel_memory(channel)->buffer, set->len);
			set->probed[SOURCE] = xcalloc(set->len + 1, sizeof(bool));
			set->probed[TARGET] = xcalloc(set->len + 1, sizeof(bool));
			set->probes = json_array();
		}
		channel_put(channel);
	}
	batch_free(batch);
	return set;
}

static void add_probe(struct probe_set *set, size_t mount, enum end end, const char *path)
{
	if (!set->probes || set->probed[end][mount])
		return;
	set->probed[end][mount] = true;
	json_array_append_new(set->probes, json_pack("{s:i, s:o}", "end", end, "path", json_bytes(path)));
	if (json_array_size(set->probes) > MOST_PROBES) {
		json_decref(set->probes);
		set->probes = NULL;
	}
}

void probe_set_add(struct probe_set *set, enum end end, const char *path)
{
	size_t holder = set->len, holder_len = 0;

	for (size_t at = 0, len; set->probes && at < set->len; at += len + 1) {
		const char *mount = set->mounts + at;

		len = strlen(mount);
		if (path_within(path, mount) && len >= holder_len) {
			holder = at;
			holder_len = len;
		} else if (path_within(mount, path)) {
			add_probe(set, at, end, mount);
		}
	}
	add_probe(set, holder, end, path);
}

json_t *probe_set_end(struct probe_set *set)
{
	json_t *probes = set->probes;

	free(set->mounts);
	free(set->probed[SOURCE]);
	free(set->probed[TARGET]);
	free(set);
	return probes ? probes : json_null();
}

static int run_on(struct mover *mover, uint32_t node, struct batch *batch, enum end end, enum request_op op)
{
	int err;

	mover->via[end] = node;
	batch->items[0].err = 0;
	err = dispatch_op(mover, batch, end, op, 0, NULL);
	return err ? err : batch->items[0].err;
}

static bool sees_source(struct mover *mover, struct batch *batch)
{
	const struct stamp *stamp = &batch->items[0].stamp[SOURCE];
	const struct stamp theirs = *stamp;
	const size_t len = strlen(batch->dir[SOURCE].path);

	return !run_on(mover, job.self, batch, SOURCE, DO_PROBE) && strlen(batch->dir[SOURCE].path) == len &&
	       stamp_same(stamp, &theirs, false) && stamp->version == theirs.version;
}

static bool sees_target(struct mover *mover, uint32_t guide, struct batch *batch)
{
	struct item *item = &batch->items[0];
	bool sees;

	if (mover->options.dry_run)
		return false;
	snprintf(item->name[TARGET], sizeof(item->name[TARGET]), "probe %" PRIu32 " %" PRId64, job.self, realtime_ns());
	sees = !run_on(mover, guide, batch, TARGET, DO_CREATE) && !run_on(mover, job.self, batch, TARGET, DO_STAT) &&
	       S_ISREG(item->stamp[TARGET].mode);
	if (item->flags & ITEM_TEMP)
		run_on(mover, guide, batch, TARGET, DO_DISCARD);
	return sees;
}

static bool sees_as(struct mover *mover, uint32_t guide, const json_t *probes, enum end end)
{
	bool sees = true, any = false;

	for (size_t i = 0; sees && i < json_array_size(probes); i++) {
		const json_t *probe = json_array_get(probes, i);
		char *path = json_get_bytes(probe, "path");

		if (path && path_valid(path) && json_get_int(probe, "end") == end) {
			struct batch *batch = batch_at(path);

			any = true;
			sees = !run_on(mover, guide, batch, end, DO_PROBE) &&
			       (end == SOURCE ? sees_source(mover, batch) : sees_target(mover, guide, batch));
			batch_free(batch);
		}
		free(path);
	}
	return sees && any;
}

/* A bit for each end. */
static int seen_by(struct mover *mover, uint32_t node)
{
	const int ends = mover_call(mover, node, OP_SEES, &(struct rpc){ .req = &(struct pass_req){ mover->id } });

	return MAX(ends, 0);
}

static bool sees_all(struct mover *mover, uint32_t guide, int guide_sees, const json_t *probes, enum end end)
{
	return (guide_sees & 1 << end && sees_as(mover, guide, probes, end)) ||
	       sees_as(mover, mover->options.origin, probes, end);
}

char *probe_witnesses(struct mover *mover, const json_t *witnesses)
{
	for (size_t i = 0; i < json_array_size(witnesses); i++) {
		const json_t *witness = json_array_get(witnesses, i);
		char *path = json_get_bytes(witness, "path");
		struct batch *batch = batch_at(path && path_valid(path) ? path : "/");
		const struct stamp *seen = &batch->items[0].stamp[SOURCE];
		bool same = !run_on(mover, mover->options.origin, batch, SOURCE, DO_PROBE) &&
			    seen->ino == (uint64_t)json_get_int(witness, "ino");

		if (seen->version)
			same &= seen->version == (uint64_t)json_get_int(witness, "host") &&
				seen->dev == (uint64_t)json_get_int(witness, "dev");
		batch_free(batch);
		if (!same)
			return path;
		free(path);
	}
	return NULL;
}

uint32_t probe_writer_for(const struct options *options, uint32_t node)
{
	const uint32_t place = (node + job.nr_nodes - options->origin) % job.nr_nodes;

	return (options->origin + place % options->max_writers) % job.nr_nodes;
}

void probe_choose_ways(struct mover *mover, const json_t *probes, uint32_t guide)
{
	const uint32_t origin = mover->options.origin, writer = probe_writer_for(&mover->options, job.self);
	bool sees[2] = { false, false };

	if (job.self != origin && json_is_array(probes)) {
		const int guide_sees = guide == origin ? 0 : seen_by(mover, guide);

		sees[SOURCE] = sees_all(mover, guide, guide_sees, probes, SOURCE);
		sees[TARGET] = writer == job.self ? sees_all(mover, guide, guide_sees, probes, TARGET)
						  : seen_by(mover, writer) & 1 << TARGET;
	}
	mover->via[SOURCE] = sees[SOURCE] ? job.self : origin;
	mover->via[TARGET] = sees[TARGET] ? writer : origin;
}
