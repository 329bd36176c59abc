/* The end of early copies: they are taken back, or a stage-out makes them real ones. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/client/vfs.h"
#include "staging/copy/displaced.h"
#include "staging/copy/engine.h"
#include "staging/transfer/early/early.h"
#include "staging/transfer/early/pass.h"

#define LOOKUPS_AT_ONCE 16

/* Entries between the same two directories. Each item's `link_key` is its place in the arrays. */
struct entry_batch {
	struct mover *mover;
	struct batch *batch;
	struct early_entry **entries;
	struct copy_record *records; /* zeroed if the sync state is out of reach */
	bool is_known;
};

typedef void entry_step(const struct entry_batch *some, void *arg);

static bool same_dir(const char *one, const char *other)
{
	const size_t len = (size_t)(strrchr(one, '/') - one);

	return len == (size_t)(strrchr(other, '/') - other) && !strncmp(one, other, len);
}

static bool go_together(const struct early_entry *a, const struct early_entry *b)
{
	return same_dir(a->path[SOURCE], b->path[SOURCE]) && same_dir(a->path[TARGET], b->path[TARGET]) &&
	       !((a->record.flags ^ b->record.flags) & (EARLY_DIR | EARLY_TOP));
}

static void in_batches(struct mover *mover, const struct entry_list *list, entry_step *step, void *arg)
{
	for (size_t i = 0; i < list->count && !mover->stop;) {
		const struct early_entry *first = list->entries[i];
		struct folder source = { path_parent(first->path[SOURCE]), 0, true };
		struct folder target = { path_parent(first->path[TARGET]), 0, false };
		struct entry_batch some = { mover, batch_new(&source, &target), list->entries + i, NULL, false };

		some.batch->flags = first->record.flags & EARLY_TOP ? BATCH_TOP : 0;
		for (size_t n = 0; i < list->count && n < BATCH_MOST_ITEMS && go_together(first, list->entries[i]); i++)
			batch_add_named(some.batch, path_name(list->entries[i]->path[SOURCE]),
					path_name(list->entries[i]->path[TARGET]))
				->link_key = n++;
		some.records = xcalloc(some.batch->count, sizeof(*some.records));
		some.is_known = !sync_state_get_copies(some.batch, some.records);
		step(&some, arg);
		free(some.records);
		batch_free(some.batch);
		free(source.path);
		free(target.path);
		fiber_yield();
	}
}

static bool is_missing(int err)
{
	return err == -ENOENT || err == -ENOTDIR || err == -ESTALE || err == -ELOOP;
}

/* A target whose directory is missing is missing itself, and so is all that was set aside there. */
static void look_at_targets(const struct entry_batch *some, struct batch *batch)
{
	dispatch_op(some->mover, batch, TARGET, DO_STAT, 0, NULL);
	batch_for_each(item, batch) {
		if (!is_missing(item->err))
			continue;
		entry_drop(some->entries[item->link_key]);
		item->err = -E_DONE_WITH;
	}
	drop_failed(some->mover, batch, "looking at the target");
}

static bool is_early(const struct entry_batch *some, const struct item *item)
{
	const struct copy_record *record = &some->records[item->link_key];

	return record->traits & COPY_EARLY && record->path_hash_in_mount == sync_state_path_hash(some->batch, item);
}

/* Makes the items look as they would have just before a rename over what was set aside. */
static void plan_originals(const struct entry_batch *some, struct batch *batch, bool may_go)
{
	dispatch_op(some->mover, batch, SOURCE, DO_STAT, 0, NULL);
	batch_for_each(item, batch) {
		const struct copy_record *record = &some->records[item->link_key];
		struct original original = { 0 };

		if (item->err)
			item->stamp[SOURCE] = (struct stamp){ .mode = S_IFREG };
		item->err = original_get(some->entries[item->link_key]->path[TARGET], &original);
		item->stamp[SOURCE].torn = !may_go || record->torn;
		item->stamp[SOURCE].writers = record->version == NO_VERSION;
		item->old = original.stamp;
		item->history = original.history;
		item->flags = ITEM_TEMP | original.item_flags;
		if (!sync_state_describes(record, &item->stamp[TARGET]) && some->is_known)
			item->history = TARGET_BOTH_CHANGED;
		else if (target_is_foreign(item) && looks_alike(&item->stamp[SOURCE], &item->old))
			item->flags |= ITEM_UNPROVEN;
	}
	keep_plan(some->mover, batch);
	batch_for_each(item, batch)
		item->flags &= ~ITEM_TEMP;
	displaced_before_commit(batch);
}

/*
 * Gives what was set aside its last name, or with `may_go` perhaps removes it. The targets have been looked at. Leaves
 * in the batch those for which it is done.
 */
static void settle_originals(const struct entry_batch *some, struct batch *batch, bool may_go)
{
	struct copy_record *records = xcalloc(batch->count + 1, sizeof(*records));
	struct batch *backed_up = batch_like(batch);

	plan_originals(some, batch, may_go);
	dispatch_op(some->mover, batch, TARGET, DO_SETTLE_ASIDE, 0, NULL);
	drop_failed(some->mover, batch, "keeping the file that it replaces");
	batch_for_each(item, batch) {
		struct copy_record *record = &some->records[item->link_key];

		keep_tell(some->mover, batch, item);
		if (item->kept != KEPT_PREV || !record->ino || item->history == TARGET_BOTH_CHANGED)
			continue;
		sync_state_restamp(record, &item->stamp[TARGET]);
		record->foreign_prev = target_is_foreign(item);
		records[backed_up->count] = *record;
		batch_add(backed_up, item);
	}
	sync_state_put_records(backed_up, records);
	batch_free(backed_up);
	free(records);
}

static bool has_original(const struct item *item, const void *arg)
{
	const struct entry_batch *some = arg;
	struct original original;

	return original_get(some->entries[item->link_key]->path[TARGET], &original) != -ENOENT;
}

/* The targets stay for good. Takes the batch over. */
static void let_stand(const struct entry_batch *some, struct batch *batch, bool may_go)
{
	struct batch *replaced = batch ? batch_take(batch, has_original, some) : NULL;

	if (replaced) {
		look_at_targets(some, replaced);
		settle_originals(some, replaced, may_go);
		batch_for_each(item, replaced)
			entry_drop(some->entries[item->link_key]);
	}
	if (batch)
		batch_for_each(item, batch)
			entry_drop(some->entries[item->link_key]);
	batch_free(replaced);
	batch_free(batch);
}

/* The sync state forgets the early copies, and knows again what they had replaced. */
static void restore_records(const struct entry_batch *some, const struct batch *batch)
{
	struct copy_record *records = xcalloc(batch->count + 1, sizeof(*records));
	struct batch *restored = batch_like(batch);
	struct original original;

	for (size_t i = 0; i < batch->count; i++)
		records[i].path_hash_in_mount = sync_state_path_hash(batch, &batch->items[i]);
	sync_state_put_records(batch, records);
	batch_for_each(item, batch) {
		if (original_get(some->entries[item->link_key]->path[TARGET], &original) || !original.record.ino)
			continue;
		if (sync_state_describes(&original.record, &original.stamp))
			sync_state_restamp(&original.record, &item->stamp[TARGET]);
		records[restored->count] = original.record;
		batch_add(restored, item);
	}
	sync_state_put_records(restored, records);
	batch_free(restored);
	free(records);
}

static bool is_someone_elses(const struct item *item, const void *arg)
{
	const struct entry_batch *some = arg;

	return item->stamp[TARGET].mode &&
	       !(is_early(some, item) && sync_state_describes(&some->records[item->link_key], &item->stamp[TARGET]));
}

static void take_back_files(const struct entry_batch *some)
{
	struct batch *batch = some->batch;

	if (!some->is_known)
		return;
	look_at_targets(some, batch);
	let_stand(some, batch_take(batch, is_someone_elses, some), false);
	batch_for_each(item, batch) {
		item->old = item->stamp[TARGET];
		item->flags = has_original(item, some) ? ITEM_SET_ASIDE : 0;
	}
	/* The job may have staged an early copy in. */
	batch_fail(batch, displaced_after_commit(batch));
	dispatch_op(some->mover, batch, TARGET, DO_RETRACT, 0, NULL);
	let_stand(some, batch_take_failed(batch, -E_NEWER), false);
	drop_failed(some->mover, batch, "removing its early copy");
	restore_records(some, batch);
	batch_for_each(item, batch)
		entry_drop(some->entries[item->link_key]);
}

/* A pass that was killed may have left them under their temporary names. */
static void discard_unnamed(const struct entry_batch *some)
{
	struct batch *unnamed = batch_like(some->batch);

	batch_for_each(item, some->batch) {
		const struct early_record *record = &some->entries[item->link_key]->record;

		item->old.ino = record->ino;
		if (!(record->flags & EARLY_NAMED))
			batch_add(unnamed, item)->flags = ITEM_TEMP;
	}
	dispatch_op(some->mover, unnamed, TARGET, DO_RETRACT, 0, NULL);
	batch_free(unnamed);
}

/* One that holds anything stays, and then is no longer ours. */
static void take_back_dirs(const struct entry_batch *some)
{
	discard_unnamed(some);
	look_at_targets(some, some->batch);
	batch_for_each(item, some->batch) {
		item->old = item->stamp[TARGET];
		if (!S_ISDIR(item->old.mode) || !(some->entries[item->link_key]->record.flags & EARLY_NAMED))
			item->err = -E_DONE_WITH;
	}
	dispatch_op(some->mover, some->batch, TARGET, DO_RETRACT, 0, NULL);
	batch_for_each(item, some->batch)
		entry_drop(some->entries[item->link_key]);
}

static void take_back_some(const struct entry_batch *some, void *unused)
{
	(void)unused;
	if (some->entries[0]->record.flags & EARLY_DIR)
		take_back_dirs(some);
	else
		take_back_files(some);
}

/* A marker goes before what it stands for, and a directory after all that is in it. */
static int by_removal(const void *one, const void *other)
{
	const struct early_entry *a = *(struct early_entry *const *)one, *b = *(struct early_entry *const *)other;
	const bool is_dir = a->record.flags & EARLY_DIR;

	if ((a->record.flags ^ b->record.flags) & EARLY_DIR)
		return is_dir ? 1 : -1;
	if (is_dir)
		return strcmp(b->path[TARGET], a->path[TARGET]);
	return (a->record.ctime_ns < b->record.ctime_ns) - (a->record.ctime_ns > b->record.ctime_ns);
}

void take_back(struct mover *mover, struct entry_list *list)
{
	if (list->count)
		qsort(list->entries, list->count, sizeof(struct early_entry *), by_removal);
	in_batches(mover, list, take_back_some, NULL);
}

/* What a stage-out has to do with the ledger. */
struct settlement {
	struct transfer *transfer;
	struct ledger ledger;
	struct entry_list own; /* `seen` if the stage-out's walk would come by, and else it is of the same --out */
	struct entry_list gone;
	bool has_failed;
	uint64_t nr_hidden, nr_kept, nr_standing;
	const char *first_kept, *first_standing;
};

struct pair_key {
	struct table_link link; /* the hashes of both paths */
	bool into;
};

static bool is_covered(const struct table *pairs, const struct filter *filter, const struct early_entry *entry)
{
	char *source = xstrdup(entry->path[SOURCE]), *target = xstrdup(entry->path[TARGET]);
	const struct pair_key *pair;
	bool is;

	while (!(pair = table_find(pairs, path_hash(source), path_hash(target), struct pair_key, link)) &&
	       !strcmp(path_name(source), path_name(target)) && path_go_up(source) && path_go_up(target))
		;
	is = pair && (!strcmp(source, entry->path[SOURCE]) ||
		      filter_reaches(filter, path_for_patterns(entry->path[SOURCE], source, pair->into),
				     entry->record.flags & EARLY_DIR));
	free(source);
	free(target);
	return is;
}

static int by_target(const void *one, const void *other)
{
	return strcmp((*(struct early_entry *const *)one)->path[TARGET],
		      (*(struct early_entry *const *)other)->path[TARGET]);
}

static void find_own(struct settlement *all)
{
	const struct transfer *transfer = all->transfer;
	struct pair_key *keys = xcalloc(transfer->nr_pairs + 1, sizeof(*keys));
	struct table pairs = { 0 };
	struct pair pair;
	size_t count = 0;

	for (uint64_t serial = 0;
	     serial < transfer->nr_pairs && !history_next_pair(KEY_PAIR, transfer->id, &serial, &pair); serial++) {
		const uint64_t source = path_hash(pair.path[SOURCE]), target = path_hash(pair.path[TARGET]);

		if (pair.flags & PAIR_OUT && !table_find(&pairs, source, target, struct pair_key, link)) {
			keys[count].into = pair.flags & PAIR_INTO;
			table_insert(&pairs, &keys[count++].link, source, target);
		}
		pair_clear(&pair);
	}
	entries_for_each(entry, &all->ledger.all) {
		entry->seen = is_covered(&pairs, &transfer->options.filter, entry);
		if (entry->seen || entry->record.run_pair == transfer->options.run_pair)
			entry_list_add(&all->own, entry);
	}
	while (count)
		table_remove(&pairs, &keys[--count].link);
	free(keys);
	if (all->own.count)
		qsort(all->own.entries, all->own.count, sizeof(struct early_entry *), by_target);
}

static void settlement_begin(struct settlement *all, struct transfer *transfer)
{
	const struct options *options = &transfer->options;

	*all = (struct settlement){ .transfer = transfer };
	if (transfer->directions[true] && !options->dry_run && !options->sweep && !ledger_load(&all->ledger) &&
	    all->ledger.all.count)
		find_own(all);
}

static void settlement_end(struct settlement *all)
{
	free(all->own.entries);
	free(all->gone.entries);
	ledger_clear(&all->ledger);
}

/* The type of what has the entry's path on the mount; 0 if nothing has; or -errno. */
static int type_now(const struct early_entry *entry)
{
	struct found found;
	const int err = vfs_resolve(entry->path[SOURCE], &found);

	return is_missing(err) ? 0 : err ? err : (int)(found.attr.mode & S_IFMT);
}

static bool is_of_its_kind(const struct settlement *all, const struct early_entry *entry, int type)
{
	if (entry->record.flags & EARLY_DIR)
		return type == S_IFDIR;
	return type == S_IFREG || (type == S_IFLNK && !all->transfer->options.dereference);
}

/* The files of a checkpoint are of use only together, so if one is lost or torn, the early copies of all are kept. */
static int look_at_source(void *arg, size_t i)
{
	struct settlement *all = arg;
	struct options *options = &all->transfer->options;
	struct early_entry *entry = all->own.entries[i];
	struct found found;
	const int err = all->transfer->stop ? -ENOENT : vfs_resolve(entry->path[SOURCE], &found);

	if (!is_missing(err) &&
	    (err || options->lost || (found.attr.torn && (options->run_pair || !found.attr.writers))))
		options->keeps_early = true;
	if (err || options->lost || is_of_its_kind(all, entry, (int)(found.attr.mode & S_IFMT)))
		return 0;
	entry_list_add(&all->gone, entry);
	entries_for_each(below, &all->own)
		if (entry->record.flags & EARLY_DIR && below != entry &&
		    path_within(below->path[TARGET], entry->path[TARGET]))
			entry_list_add(&all->gone, below);
	return 0;
}

static void look_at_sources(struct settlement *all, struct transfer *transfer)
{
	settlement_begin(all, transfer);
	if (all->own.count)
		fiber_each(all->own.count, LOOKUPS_AT_ONCE, look_at_source, all);
	transfer->has_early_in_way = all->gone.count;
}

void early_look(struct transfer *transfer)
{
	struct settlement all;

	look_at_sources(&all, transfer);
	settlement_end(&all);
}

void early_make_way(struct transfer *transfer, struct mover *mover)
{
	struct settlement all;

	if (!transfer->has_early_in_way)
		return;
	look_at_sources(&all, transfer);
	take_back(mover, &all.gone);
	settlement_end(&all);
}

static bool is_confirmed(const struct item *item, const void *arg)
{
	const struct entry_batch *some = arg;
	const struct early_entry *entry = some->entries[item->link_key];
	const struct copy_record *record = &some->records[item->link_key];
	struct original original;

	if (entry->record.flags & EARLY_FOUND)
		return true;
	/* A pass that was killed has left the record of what it had set aside. */
	return record->ino && !(record->traits & COPY_EARLY) &&
	       (original_get(entry->path[TARGET], &original) || memcmp(record, &original.record, sizeof(*record)) != 0);
}

static bool is_unwanted(const struct settlement *all, const struct early_entry *entry)
{
	const int type = type_now(entry);

	return type >= 0 && (!entry->seen || !is_of_its_kind(all, entry, type));
}

static void settle_dirs(struct settlement *all, const struct entry_batch *some)
{
	discard_unnamed(some);
	for (size_t i = 0; i < some->batch->count && !all->has_failed; i++) {
		if (is_unwanted(all, some->entries[i]))
			entry_list_add(&all->gone, some->entries[i]);
		else
			entry_drop(some->entries[i]);
	}
}

/* After a failure early copies stay as they are, since the stage-out may be repeated; but it may also be the last. */
static void settle_some(const struct entry_batch *some, void *arg)
{
	struct settlement *all = arg;
	struct batch *replaced;

	if (some->entries[0]->record.flags & EARLY_DIR) {
		settle_dirs(all, some);
		return;
	}
	let_stand(some, batch_take(some->batch, is_confirmed, some), true);
	batch_for_each(item, some->batch) {
		struct early_entry *entry = some->entries[item->link_key];

		if (!all->has_failed && is_unwanted(all, entry))
			entry_list_add(&all->gone, entry);
		if (all->has_failed && entry->record.flags & EARLY_NAMED && !all->nr_standing++)
			all->first_standing = entry->path[TARGET];
	}
	replaced = all->has_failed ? batch_take(some->batch, has_original, some) : NULL;
	if (replaced && all->transfer->options.backup) {
		look_at_targets(some, replaced);
		settle_originals(some, replaced, false);
	} else if (replaced) {
		all->nr_hidden += replaced->count;
	}
	batch_free(replaced);
}

/* What the mount has in place of the files that are gone. */
struct successors {
	int64_t since_ns; /* the latest birth of those */
	int64_t newest_unfinished_ns;
	uint64_t bytes; /* of all that was written or renamed since then */
};

static void note_successor(void *arg, struct scan_dir *dir, const char *const name[2], const struct attr *attr)
{
	struct successors *found = arg;

	(void)name;
	if (is_unfinished(attr))
		found->newest_unfinished_ns = MAX(found->newest_unfinished_ns, born_ns(attr));
	else if (MAX(attr->ctime_ns, dir->moved_ns) >= found->since_ns)
		found->bytes += attr->size;
}

/*
 * Whether a file that is not whole was made after one of those that are gone, and so perhaps to take its place. A
 * command that fails may also have closed that file too soon, or not have begun it.
 */
static bool may_be_last_whole(const struct settlement *all)
{
	struct successors found = { 0 };
	struct scan scan = { .visit = note_successor, .arg = &found, .transfer = all->transfer };
	bool may;

	entries_for_each(entry, &all->gone)
		found.since_ns = MAX(found.since_ns, entry->record.born_ns);
	may = scan_run(&scan);
	scan_clear(&scan);
	entries_for_each(entry, &all->gone)
		may |= !(entry->record.flags & EARLY_DIR) &&
		       (entry->record.born_ns <= found.newest_unfinished_ns ||
			(all->transfer->options.after_failure && entry->record.size > found.bytes));
	return may;
}

static void keep_some(const struct entry_batch *some, void *arg)
{
	struct batch *batch = batch_like(some->batch);
	struct settlement *all = arg;

	batch_for_each(item, some->batch) {
		const struct early_entry *entry = some->entries[item->link_key];

		batch_add(batch, item);
		if (!(entry->record.flags & EARLY_DIR) && !all->nr_kept++)
			all->first_kept = entry->path[TARGET];
	}
	let_stand(some, batch, false);
}

void early_settle(struct transfer *transfer, struct mover *mover)
{
	struct settlement all;

	settlement_begin(&all, transfer);
	all.has_failed = transfer->counts[COUNT_FAILED] || transfer->options.lost;
	in_batches(mover, &all.own, settle_some, &all);
	if (all.gone.count && may_be_last_whole(&all))
		in_batches(mover, &all.gone, keep_some, &all);
	else
		take_back(mover, &all.gone);
	if (all.nr_kept)
		transfer_warn(transfer,
			      "of the files that the job removed, %" PRIu64
			      " stay at the target, since what was to follow them is not whole; the first is %.700s",
			      all.nr_kept, all.first_kept);
	if (all.nr_standing)
		transfer_warn(transfer,
			      "of the files that were not staged out now, %" PRIu64
			      " are at the target as they were closed while the command ran; the first is %.700s",
			      all.nr_standing, all.first_standing);
	if (all.nr_hidden)
		transfer_warn(transfer,
			      "of the files that were replaced while the command ran, %" PRIu64
			      " are kept beside their "
			      "successors, as .stagefs-*.kept or *.conflict-*, until the stage-out is repeated",
			      all.nr_hidden);
	settlement_end(&all);
}
