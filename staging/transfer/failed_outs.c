/*
 * The paths that failed stage-outs have not saved, for which `down` keeps the stores. If the stage-out ran to its end,
 * those are the files that failed; otherwise they are all its sources. A later stage-out clears each path that it
 * covers, whatever its target, and on whichever node the path is recorded.
 */
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/paths.h"
#include "fs/client/vfs.h"
#include "staging/transfer/staging.h"
#include "staging/transfer/transfer.h"

#define SOURCES_A_MESSAGE 65536
#define MOST_FOLLOWED 4096 /* of one transfer's sources */

static const enum key_kind failure_kinds[] = { KEY_PAIR, KEY_FAILED_OUT };
static char *unrecorded;

/* One source of the later stage-out. */
struct source_key {
	uint64_t hash, into;
};

struct coverage {
	const struct options *options;
	uint64_t sources_digest;
	struct source_key *sources;
	size_t count;
};

int64_t rules_digest(const struct options *options)
{
	const json_t *rules = options->rules;
	char *text = json_array_size(rules) ? json_dumps(rules, JSON_COMPACT | JSON_SORT_KEYS) : NULL;
	int64_t digest = text ? (int64_t)(path_hash(text) >> 1 | 1) : 0;

	free(text);
	return digest;
}

static int by_hash(const void *a, const void *b)
{
	const uint64_t x = ((const struct source_key *)a)->hash, y = ((const struct source_key *)b)->hash;

	return (x > y) - (x < y);
}

/* A source that cannot be read covers nothing. */
static void gather_sources(struct coverage *coverage, const struct transfer *transfer)
{
	struct pair pair;

	coverage->sources = xcalloc(transfer->nr_pairs + 1, sizeof(*coverage->sources));
	for (uint64_t serial = 0; !history_next_pair(KEY_PAIR, transfer->id, &serial, &pair); serial++) {
		if ((pair.flags & PAIR_REQUIRED) && coverage->count < transfer->nr_pairs)
			coverage->sources[coverage->count++] =
				(struct source_key){ path_hash(pair.path[SOURCE]), !!(pair.flags & PAIR_INTO) };
		pair_clear(&pair);
	}
	qsort(coverage->sources, coverage->count, sizeof(*coverage->sources), by_hash);
}

const char *path_for_patterns(const char *path, const char *source, bool into)
{
	const char *below =
		path + (into || !strcmp(source, path) ? (size_t)(strrchr(source, '/') - source) : strlen(source));

	return below + (*below == '/');
}

bool path_go_up(char *path)
{
	char *slash = strrchr(path, '/');
	const bool moved = path[1];

	slash[slash == path] = '\0';
	return moved;
}

/* With other patterns than those of the transfer that failed, only a file that they let through is covered. */
static bool passes_patterns(const struct coverage *coverage, const struct source_key *source, const char *top,
			    const char *path)
{
	struct found found;

	return !vfs_resolve(path, &found) && !S_ISDIR(found.attr.mode) &&
	       filter_reaches(&coverage->options->filter, path_for_patterns(path, top, source->into), false);
}

/* How the failed stage-out had chosen its files. */
struct choice {
	bool same_rules, same_sources;
	bool followed_more; /* it followed links, and the later one does not */
};

static bool source_covers(const struct coverage *coverage, const struct source_key *source, const char *top,
			  const struct pair *failed, const struct choice *choice)
{
	if (choice->followed_more && top[1])
		return false;
	if (!coverage->options->filter.count)
		return true;
	/* Equal patterns choose equal files only from the same top. */
	if (choice->same_rules && (choice->same_sources || (!strcmp(top, failed->path[SOURCE]) &&
							    source->into == !!(failed->flags & PAIR_INTO))))
		return true;
	return passes_patterns(coverage, source, top, failed->path[SOURCE]);
}

static bool covers(const struct coverage *coverage, const struct pair *failed, const struct choice *choice)
{
	char *top = xstrdup(failed->path[SOURCE]);
	/* What could not be read is taken to be the manifest that has now been staged out. */
	bool covered = (failed->flags & PAIR_UNKNOWN) && coverage->options->manifest;

	for (bool more = true; more && !covered; more = path_go_up(top)) {
		const struct source_key key = { .hash = path_hash(top) };
		const struct source_key *source =
			bsearch(&key, coverage->sources, coverage->count, sizeof(key), by_hash);

		covered = source && source_covers(coverage, source, top, failed, choice);
	}
	free(top);
	return covered;
}

static ssize_t read_link_in_mount(const char *path, char *target)
{
	const char *in_mount = path_below(path, job.mount_path);
	struct found found;

	if (!in_mount || !*in_mount || vfs_resolve(in_mount, &found) || !S_ISLNK(found.attr.mode))
		return 0;
	return vfs_readlink(found.attr.ino, target);
}

static int look_nowhere(const char *path, struct stat *info)
{
	(void)path, (void)info;
	return -1;
}

/* A source may have links that were out of stagectl's reach. When its command is repeated, they are followed. */
static bool covers_followed(const struct coverage *coverage, const struct pair *failed, const struct choice *choice)
{
	char *typed = xasprintf("%s%s", job.mount_path, failed->path[SOURCE]), *path = NULL;
	const char *in_mount = path_follow_with(typed, read_link_in_mount, look_nowhere, &path)
				       ? NULL
				       : path_below(path, job.mount_path);
	const bool covered =
		in_mount &&
		covers(coverage, &(struct pair){ failed->flags, { *in_mount ? (char *)in_mount : "/" } }, choice);

	free(path);
	free(typed);
	return covered;
}

static void clear_covered(const struct coverage *coverage, enum key_kind kind, uint64_t id)
{
	struct transfer_record record;
	const int err = unless_absent(history_load(id, &record));
	const struct choice choice = {
		.same_rules = rules_digest(coverage->options) == record.rules_digest,
		.same_sources = coverage->sources_digest == record.sources_digest,
		.followed_more = json_get_bool(record.spec, "dereference") && !coverage->options->dereference,
	};
	struct pair pair;

	json_decref(record.json);
	for (uint64_t serial = 0; !err && !history_next_pair(kind, id, &serial, &pair); serial++) {
		const bool follows = kind == KEY_PAIR && serial < MOST_FOLLOWED;

		if ((pair.flags & PAIR_REQUIRED) &&
		    (covers(coverage, &pair, &choice) || (follows && covers_followed(coverage, &pair, &choice))))
			history_drop_row(kind, id, serial);
		pair_clear(&pair);
		if (serial % 1024 == 1023)
			fiber_yield();
	}
}

/* Finds the first transfer from `*id` on that has ended, and has rows of a kind. */
static int next_failure(enum key_kind kind, uint64_t *id)
{
	int err;

	for (; !(err = history_next_with(kind, id)); ++*id) {
		const struct transfer *transfer = transfer_find(*id);

		if (!transfer || transfer_ended(transfer))
			break;
	}
	return err;
}

bool failed_outs_any(void)
{
	uint64_t ids[2] = { 0, 0 };

	return next_failure(KEY_PAIR, &ids[0]) != -ENOENT || next_failure(KEY_FAILED_OUT, &ids[1]) != -ENOENT;
}

static void add_failed(struct failed_outs_set *set, enum key_kind kind, uint64_t id)
{
	struct pair pair;
	int err;

	for (uint64_t serial = 0; !(err = history_next_pair(kind, id, &serial, &pair)); serial++) {
		if (!(set->count & (set->count + 1)))
			set->paths = xrealloc(set->paths, 2 * (set->count + 1) * sizeof(*set->paths));
		if (pair.flags & PAIR_REQUIRED)
			set->paths[set->count++] = (struct source_key){ .hash = path_hash(pair.path[SOURCE]) };
		pair_clear(&pair);
		if (serial % 1024 == 1023)
			fiber_yield();
	}
	set->unreadable |= err != -ENOENT;
}

struct failed_outs_set failed_outs_set(void)
{
	struct failed_outs_set set = { 0 };
	int err;

	for (size_t i = 0; i < ARRAY_SIZE(failure_kinds); i++) {
		for (uint64_t id = 0; !(err = next_failure(failure_kinds[i], &id)); id++)
			add_failed(&set, failure_kinds[i], id);
		set.unreadable |= err != -ENOENT;
	}
	if (set.count)
		qsort(set.paths, set.count, sizeof(*set.paths), by_hash);
	return set;
}

bool failed_outs_set_has(const struct failed_outs_set *set, const char *path)
{
	if (set->unreadable)
		return true;
	return set->count && bsearch(&(struct source_key){ .hash = path_hash(path) }, set->paths, set->count,
				     sizeof(*set->paths), by_hash);
}

static void clear_all(const struct coverage *coverage, uint64_t below_id)
{
	for (size_t i = 0; i < ARRAY_SIZE(failure_kinds); i++)
		for (uint64_t id = 0; !next_failure(failure_kinds[i], &id) && id < below_id; id++)
			clear_covered(coverage, failure_kinds[i], id);
}

/* The payload is the options of the stage-out that has ended, and then some of its sources. */
static int serve_clear(struct rpc *call)
{
	const struct clear_req *req = call->req;
	const size_t spec_len = MIN(req->options_len, call->in_len);
	json_t *spec = json_loadb(call->in, spec_len, 0, NULL);
	struct options options;
	struct coverage coverage = { &options, req->sources_digest, xmalloc(call->in_len - spec_len + 1),
				     (call->in_len - spec_len) / sizeof(struct source_key) };
	struct reason why;
	const int err = options_parse(spec, &options, &why);

	memcpy(coverage.sources, (const char *)call->in + spec_len, call->in_len - spec_len);
	/* Leaders take turns, so what has ended here did so before the later stage-out ran. */
	if (!err)
		clear_all(&coverage, UINT64_MAX);
	free(coverage.sources);
	options_clear(&options);
	json_decref(spec);
	return err;
}

static void clear_elsewhere(const struct coverage *coverage, uint32_t node)
{
	json_t *spec = options_dump(coverage->options);
	const size_t spec_len = json_dumpb(spec, NULL, 0, JSON_COMPACT);
	const struct clear_req req = { coverage->sources_digest, spec_len };
	char *body = xmalloc(spec_len + SOURCES_A_MESSAGE * sizeof(struct source_key));

	json_dumpb(spec, body, spec_len, JSON_COMPACT);
	json_decref(spec);
	for (size_t done = 0; done < coverage->count; done += SOURCES_A_MESSAGE) {
		const size_t len = MIN(coverage->count - done, SOURCES_A_MESSAGE) * sizeof(struct source_key);

		memcpy(body + spec_len, &coverage->sources[done], len);
		staging_call(node, OP_CLEAR_FAILED_OUTS,
			     &(struct rpc){ .req = &req, .in = body, .in_len = spec_len + len });
	}
	free(body);
}

void failed_outs_clear(const struct transfer *transfer)
{
	struct coverage coverage = { &transfer->options, transfer->sources_digest, NULL, 0 };

	if (!transfer->nr_failed_out_nodes && !failed_outs_any())
		return;
	gather_sources(&coverage, transfer);
	clear_all(&coverage, transfer->id);
	for (size_t i = 0; i < transfer->nr_failed_out_nodes; i++)
		clear_elsewhere(&coverage, transfer->failed_out_nodes[i]);
	free(coverage.sources);
}

void failed_outs_init(void)
{
	staging_serve(OP_CLEAR_FAILED_OUTS, serve_clear);
}

void failed_outs_unrecorded(const char *why)
{
	if (!unrecorded)
		unrecorded = xasprintf("a stage-out could not start: %s", why);
}

static int describe_failure(json_t *lines, uint64_t id, enum key_kind kind)
{
	struct transfer_record record;
	int err = history_load(id, &record);
	char *mount = json_get_bytes(record.spec, "mount"), *first = NULL, *line;
	uint64_t count = 0;
	struct pair pair;

	for (uint64_t serial = 0; mount && !(err = history_next_pair(kind, id, &serial, &pair)); serial++) {
		if ((pair.flags & PAIR_REQUIRED) && !count++)
			first = pair.flags & PAIR_UNKNOWN
					? xstrdup("what its manifest names")
					: xasprintf("%s%.1000s", mount, pair.path[SOURCE][1] ? pair.path[SOURCE] : "");
		pair_clear(&pair);
	}
	if (count) {
		char *more = count > 1 ? xasprintf(" and %" PRIu64 " more were", count - 1) : xstrdup(" was");

		line = xasprintf("transfer %" PRIu64 " (%s): %s%s not staged out", id, record.state, first, more);
		json_array_append_new(lines, json_bytes(line));
		free(line);
		free(more);
	}
	free(first);
	free(mount);
	json_decref(record.json);
	return unless_absent(err);
}

/* One line for each transfer: its pairs, while it has any, cover its failed files. */
static int describe_failures(json_t *lines, enum key_kind kind)
{
	int err, described = 0;

	for (uint64_t id = 0; !(err = history_next_with(kind, &id)); id++) {
		uint64_t with_pairs = id;

		if (kind == KEY_PAIR || history_next_with(KEY_PAIR, &with_pairs) || with_pairs != id)
			described = describe_failure(lines, id, kind) ? -EIO : described;
	}
	return described ? described : unless_absent(err);
}

json_t *staging_failed_outs(void)
{
	json_t *lines = json_array();
	bool unreadable = false;

	for (size_t i = 0; i < ARRAY_SIZE(failure_kinds); i++)
		unreadable |= describe_failures(lines, failure_kinds[i]) != 0;
	if (unreadable)
		json_array_append_new(
			lines, json_pack("s+", job.nodes[job.self].host,
					 ": cannot read the records of transfers, so a stage-out may have failed"));
	if (unrecorded)
		json_array_append_new(lines, json_bytes(unrecorded));
	return lines;
}
