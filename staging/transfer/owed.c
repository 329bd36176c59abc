/*
 * What failed stage-outs still owe, which is why `down` keeps the stores. One that ran to its end owes the files that
 * failed; any other owes all its sources. A later stage-out pays for each path that it covers, whatever its target,
 * and on whichever node it is owed.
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

static const enum key_kind owing_kinds[] = { KEY_PAIR, KEY_OWED };
static char *unrecorded;

/* One source of the transfer that pays. */
struct source {
	uint64_t hash, into;
};

struct payment {
	const json_t *spec;
	const struct options *options;
	uint64_t sources_digest;
	struct source *sources;
	size_t count;
};

int64_t rules_digest(const json_t *spec)
{
	const json_t *rules = json_object_get(spec, "rules");
	char *text = json_array_size(rules) ? json_dumps(rules, JSON_COMPACT | JSON_SORT_KEYS) : NULL;
	int64_t digest = text ? (int64_t)(path_hash(text) >> 1 | 1) : 0;

	free(text);
	return digest;
}

static int by_hash(const void *a, const void *b)
{
	const uint64_t x = ((const struct source *)a)->hash, y = ((const struct source *)b)->hash;

	return (x > y) - (x < y);
}

static void gather_sources(struct payment *payment, const struct transfer *transfer)
{
	struct pair pair;

	payment->sources = xcalloc(transfer->nr_pairs + 1, sizeof(*payment->sources));
	for (uint64_t serial = 0; history_next_pair(KEY_PAIR, transfer->id, &serial, &pair); serial++) {
		if ((pair.flags & PAIR_OWED) && payment->count < transfer->nr_pairs)
			payment->sources[payment->count++] =
				(struct source){ path_hash(pair.path[SOURCE]), !!(pair.flags & PAIR_INTO) };
		pair_clear(&pair);
	}
	qsort(payment->sources, payment->count, sizeof(*payment->sources), by_hash);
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
static bool passes_patterns(const struct payment *payment, const struct source *source, const char *top,
			    const char *path)
{
	struct found found;

	return !vfs_resolve(path, &found) && !S_ISDIR(found.attr.mode) &&
	       filter_reaches(&payment->options->filter, path_for_patterns(path, top, source->into), false);
}

/* How the transfer that owes had chosen its files. */
struct choice {
	bool same_rules, same_sources;
	bool followed_more; /* it followed links, and the one that pays does not */
};

static bool source_covers(const struct payment *payment, const struct source *source, const char *top,
			  const struct pair *owed, const struct choice *choice)
{
	if (choice->followed_more && top[1])
		return false;
	if (!payment->options->filter.count)
		return true;
	/* Equal patterns choose equal files only from the same top. */
	if (choice->same_rules &&
	    (choice->same_sources || (!strcmp(top, owed->path[SOURCE]) && source->into == !!(owed->flags & PAIR_INTO))))
		return true;
	return passes_patterns(payment, source, top, owed->path[SOURCE]);
}

static bool covers(const struct payment *payment, const struct pair *owed, const struct choice *choice)
{
	char *top = xstrdup(owed->path[SOURCE]);
	/* What could not be read is taken to be the manifest that has now been staged out. */
	bool covered = (owed->flags & PAIR_UNKNOWN) && json_get_bool(payment->spec, "manifest");

	for (bool more = true; more && !covered; more = path_go_up(top)) {
		const struct source key = { .hash = path_hash(top) };
		const struct source *source = bsearch(&key, payment->sources, payment->count, sizeof(key), by_hash);

		covered = source && source_covers(payment, source, top, owed, choice);
	}
	free(top);
	return covered;
}

static ssize_t read_link_inside(const char *path, char *target)
{
	const char *inside = path_below(path, job.mount_path);
	struct found found;

	if (!inside || !*inside || vfs_resolve(inside, &found) || !S_ISLNK(found.attr.mode))
		return 0;
	return vfs_readlink(found.attr.ino, target);
}

static int look_nowhere(const char *path, struct stat *info)
{
	(void)path, (void)info;
	return -1;
}

/* A source may have links that were out of stagectl's reach. When its command is repeated, they are followed. */
static bool covers_followed(const struct payment *payment, const struct pair *owed, const struct choice *choice)
{
	char *typed = xasprintf("%s%s", job.mount_path, owed->path[SOURCE]), *path = NULL;
	const char *inside = path_follow_with(typed, read_link_inside, look_nowhere, &path)
				     ? NULL
				     : path_below(path, job.mount_path);
	const bool covered =
		inside && covers(payment, &(struct pair){ owed->flags, { *inside ? (char *)inside : "/" } }, choice);

	free(path);
	free(typed);
	return covered;
}

static void pay(const struct payment *payment, enum key_kind kind, uint64_t id)
{
	json_t *record = history_load(id);
	const struct choice choice = {
		.same_rules = rules_digest(payment->spec) == json_get_int(record, "rules_digest"),
		.same_sources = payment->sources_digest == (uint64_t)json_get_int(record, "sources_digest"),
		.followed_more =
			json_get_bool(json_object_get(record, "spec"), "dereference") && !payment->options->dereference,
	};
	struct pair pair;

	json_decref(record);
	for (uint64_t serial = 0; history_next_pair(kind, id, &serial, &pair); serial++) {
		const bool follows = kind == KEY_PAIR && serial < MOST_FOLLOWED;

		if ((pair.flags & PAIR_OWED) &&
		    (covers(payment, &pair, &choice) || (follows && covers_followed(payment, &pair, &choice))))
			history_drop_row(kind, id, serial);
		pair_clear(&pair);
		if (serial % 1024 == 1023)
			fiber_yield();
	}
}

/* Finds the first transfer from `*id` on that has ended, and has rows of a kind. */
static bool next_debt(enum key_kind kind, uint64_t *id)
{
	for (; history_next_with(kind, id); ++*id) {
		const struct transfer *transfer = transfer_find(*id);

		if (!transfer || transfer_ended(transfer))
			return true;
	}
	return false;
}

bool owed_any(void)
{
	uint64_t ids[2] = { 0, 0 };

	return next_debt(KEY_PAIR, &ids[0]) || next_debt(KEY_OWED, &ids[1]);
}

static void add_owed(struct owed_set *set, enum key_kind kind, uint64_t id)
{
	struct pair pair;

	for (uint64_t serial = 0; history_next_pair(kind, id, &serial, &pair); serial++) {
		if (!(set->count & (set->count + 1)))
			set->paths = xrealloc(set->paths, 2 * (set->count + 1) * sizeof(*set->paths));
		if (pair.flags & PAIR_OWED)
			set->paths[set->count++] = (struct source){ .hash = path_hash(pair.path[SOURCE]) };
		pair_clear(&pair);
		if (serial % 1024 == 1023)
			fiber_yield();
	}
}

struct owed_set owed_set(void)
{
	struct owed_set set = { 0 };

	for (size_t i = 0; i < ARRAY_SIZE(owing_kinds); i++)
		for (uint64_t id = 0; next_debt(owing_kinds[i], &id); id++)
			add_owed(&set, owing_kinds[i], id);
	if (set.count)
		qsort(set.paths, set.count, sizeof(*set.paths), by_hash);
	return set;
}

bool owed_set_has(const struct owed_set *set, const char *path)
{
	return set->count && bsearch(&(struct source){ .hash = path_hash(path) }, set->paths, set->count,
				     sizeof(*set->paths), by_hash);
}

static void pay_all(const struct payment *payment, uint64_t below_id)
{
	for (size_t i = 0; i < ARRAY_SIZE(owing_kinds); i++)
		for (uint64_t id = 0; next_debt(owing_kinds[i], &id) && id < below_id; id++)
			pay(payment, owing_kinds[i], id);
}

/* The arguments are the length of the payer's options, and its sources' digest. Some of its sources follow those. */
static int serve_pay(struct message *message)
{
	const size_t spec_len = MIN(message->args[0], message->len);
	json_t *spec = json_loadb(message->body, spec_len, 0, NULL);
	struct options options;
	struct payment payment = { spec, &options, message->args[1], xmalloc(message->len - spec_len + 1),
				   (message->len - spec_len) / sizeof(struct source) };
	struct reason why;
	const int err = options_parse(spec, &options, &why);

	memcpy(payment.sources, (const char *)message->body + spec_len, message->len - spec_len);
	/* Leaders take turns, so what has ended here did so before the payer ran. */
	if (!err)
		pay_all(&payment, UINT64_MAX);
	free(payment.sources);
	options_clear(&options);
	json_decref(spec);
	return err;
}

static void pay_elsewhere(const struct payment *payment, uint32_t node)
{
	const size_t spec_len = json_dumpb(payment->spec, NULL, 0, JSON_COMPACT);
	char *body = xmalloc(spec_len + SOURCES_A_MESSAGE * sizeof(struct source));

	json_dumpb(payment->spec, body, spec_len, JSON_COMPACT);
	for (size_t done = 0; done < payment->count; done += SOURCES_A_MESSAGE) {
		const size_t len = MIN(payment->count - done, SOURCES_A_MESSAGE) * sizeof(struct source);

		memcpy(body + spec_len, &payment->sources[done], len);
		message_send(node, &(struct message){ .kind = MSG_PAY,
						      .args = { spec_len, payment->sources_digest },
						      .body = body,
						      .len = spec_len + len });
	}
	free(body);
}

void owed_settle(const struct transfer *transfer)
{
	struct payment payment = { transfer->spec, &transfer->options, transfer->sources_digest, NULL, 0 };

	if (!transfer->nr_debtors && !owed_any())
		return;
	gather_sources(&payment, transfer);
	pay_all(&payment, transfer->id);
	for (size_t i = 0; i < transfer->nr_debtors; i++)
		pay_elsewhere(&payment, transfer->debtors[i]);
	free(payment.sources);
}

void owed_init(void)
{
	message_serve(MSG_PAY, serve_pay);
}

void owed_unrecorded(const char *why)
{
	if (!unrecorded)
		unrecorded = xasprintf("a stage-out could not start: %s", why);
}

static void describe_debt(json_t *lines, uint64_t id, enum key_kind kind)
{
	json_t *record = history_load(id);
	char *mount = json_get_bytes(json_object_get(record, "spec"), "mount"), *first = NULL, *line;
	uint64_t count = 0;
	struct pair pair;

	for (uint64_t serial = 0; mount && history_next_pair(kind, id, &serial, &pair); serial++) {
		if ((pair.flags & PAIR_OWED) && !count++)
			first = pair.flags & PAIR_UNKNOWN
					? xstrdup("what its manifest names")
					: xasprintf("%s%.1000s", mount, pair.path[SOURCE][1] ? pair.path[SOURCE] : "");
		pair_clear(&pair);
	}
	if (count) {
		char *more = count > 1 ? xasprintf(" and %" PRIu64 " more were", count - 1) : xstrdup(" was");

		line = xasprintf("transfer %" PRIu64 " (%s): %s%s not staged out", id,
				 json_get_word(json_object_get(record, "transfer"), "state"), first, more);
		json_array_append_new(lines, json_bytes(line));
		free(line);
		free(more);
	}
	free(first);
	free(mount);
	json_decref(record);
}

json_t *staging_failed_outs(void)
{
	json_t *lines = json_array();

	for (uint64_t id = 0; history_next_with(KEY_PAIR, &id); id++)
		describe_debt(lines, id, KEY_PAIR);
	for (uint64_t id = 0; history_next_with(KEY_OWED, &id); id++) {
		uint64_t with_pairs = id;

		if (!history_next_with(KEY_PAIR, &with_pairs) || with_pairs != id)
			describe_debt(lines, id, KEY_OWED);
	}
	if (unrecorded)
		json_array_append_new(lines, json_bytes(unrecorded));
	return lines;
}
