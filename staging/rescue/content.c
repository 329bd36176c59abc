#include "staging/rescue/content.h"

struct plan {
	const struct catalog *catalog;
	struct object *object;
	uint64_t ino;
	struct fate *fate;
	struct rows *slices;
	bool is_growing; /* parts may be longer than the home has recorded */
	bool is_marked;	 /* see fs/meta/sync.h */
};

void fate_lose(struct fate *fate, uint64_t offset, uint64_t end, uint32_t volume, enum loss_cause cause)
{
	struct loss *loss = fate->losses.count ? rows_at(&fate->losses, fate->losses.count - 1) : NULL;

	if (offset >= end)
		return;
	if (loss && loss->volume == volume && loss->cause == cause && loss->key.first + loss->key.second == offset) {
		loss->key.second += end - offset;
		return;
	}
	loss = rows_add(&fate->losses, offset, end - offset);
	loss->volume = volume;
	loss->cause = cause;
}

static void add_slice(const struct plan *plan, const struct store *store, uint64_t offset, uint64_t end)
{
	struct slice *slice;

	if (offset >= end)
		return;
	slice = rows_add(plan->slices, plan->ino, offset);
	slice->len = end - offset;
	slice->file_size = plan->fate->size;
	slice->volume = (uint32_t)store->key.first;
	slice->index = (uint32_t)store->index;
}

static uint64_t length_at(const struct rows *holdings, uint64_t ino, uint32_t volume)
{
	const struct object_length *holding = rows_find(holdings, ino, volume);

	return holding ? holding->length : 0;
}

/* Without a map to go by, all that was found is kept. */
static void plan_blindly(const struct plan *plan)
{
	const struct catalog *catalog = plan->catalog;

	plan->fate->size_unknown = true;
	rows_for_each_of(part, &catalog->parts, plan->ino, struct object_length)
		plan->fate->size = MAX(plan->fate->size, part->length);
	rows_for_each_of(part, &catalog->parts, plan->ino, struct object_length) {
		const struct store *store = catalog_store(catalog, (uint32_t)part->key.second);

		if (store)
			add_slice(plan, store, 0, part->length);
	}
}

/* A cache records an owner's length only for what was written, not for what it has loaded. */
static bool is_cache(const struct catalog *catalog)
{
	return *catalog->label.backing;
}

static bool records_agree(const struct plan *plan)
{
	const struct catalog *catalog = plan->catalog;
	uint64_t end = 0;

	rows_for_each_of(run, &catalog->runs, plan->ino, struct run) {
		if (run->key.second < end || plan->object->flags & INODE_AT_HOME ||
		    (!is_cache(catalog) && !(plan->object->flags & INODE_CUTTING) &&
		     run->key.second < chunks_for(plan->object->size) &&
		     !rows_find(&catalog->owners, plan->ino, run->volume)))
			return false;
		end = run->end;
	}
	rows_for_each_of(owner, &catalog->owners, plan->ino, struct object_length)
		if (owner->length > plan->object->size && !is_cache(catalog) &&
		    !(plan->object->flags & (INODE_CUTTING | INODE_UNSETTLED)))
			return false;
	return true;
}

static const char *find_doubt(const struct plan *plan)
{
	const struct catalog *catalog = plan->catalog;

	if (!catalog_store(catalog, volume_of(ino_home(plan->ino), 0)))
		return "its size and map were in a store that is missing";
	if (plan->object->trust != TRUST_SOUND || catalog_has_gap(catalog, TABLE_OWNERS, plan->ino) ||
	    (!(plan->object->flags & INODE_AT_HOME) && catalog_has_gap(catalog, TABLE_EXTENTS, plan->ino)) ||
	    !records_agree(plan))
		return "its records are damaged";
	return NULL;
}

/* As the daemon's settle(). */
static void settle(const struct plan *plan)
{
	struct object *object = plan->object;

	rows_for_each_of(owner, &plan->catalog->owners, plan->ino, struct object_length) {
		const struct object_length *part = rows_find(&plan->catalog->parts, plan->ino, owner->key.second);

		if (!part)
			continue;
		plan->fate->size = MAX(plan->fate->size, part->length);
		if (object->flags & INODE_UNSEEN && part->written_ns && object->mtime_set_ns < INT64_MAX)
			object->mtime_ns = object->mtime_set_ns = MAX(part->written_ns, object->mtime_set_ns + 1);
	}
}

/* A power cut may keep an eviction's holes, and lose its record. */
static bool may_be_evicted(const struct plan *plan)
{
	return plan->catalog->is_unclean && plan->object->flags & INODE_BACKED && !plan->is_marked;
}

/* Bytes `offset` to `limit` are the volume's. Those beyond the end of its part are a hole, if the part is whole. */
static void plan_run(const struct plan *plan, uint32_t volume, uint64_t offset, uint64_t limit)
{
	const struct catalog *catalog = plan->catalog;
	const struct store *store = catalog_store(catalog, volume);
	const struct object_length *part = store ? rows_find(&catalog->parts, plan->ino, volume) : NULL;
	uint64_t end = MIN(limit, plan->fate->size),
		 recorded = MIN(end, length_at(&catalog->owners, plan->ino, volume));
	bool is_unknown = !part && (!store || store->parts_unknown);

	/* The length of what a cache has loaded is not recorded, and there is a sure copy to prefer. */
	if (plan->object->flags & INODE_BACKED)
		recorded = end;
	if (volume_is_backing(volume) || may_be_evicted(plan)) {
		fate_lose(plan->fate, offset, end, NO_VOLUME, LOSS_IN_BACKING);
	} else if (is_unknown) {
		bool is_exact = !(plan->object->flags & INODE_UNSETTLED) && !is_cache(catalog);

		fate_lose(plan->fate, offset, is_exact ? recorded : end, volume,
			  store ? LOSS_UNREADABLE : LOSS_NO_STORE);
		plan->fate->size_unknown |= plan->is_growing && limit > plan->fate->size;
	} else {
		uint64_t length = part ? part->length : 0;

		add_slice(plan, store, offset, MIN(end, length));
		if (rows_find(&catalog->write_errors, plan->ino, volume))
			fate_lose(plan->fate, offset, end, volume, LOSS_UNWRITTEN);
		else
			fate_lose(plan->fate, MAX(offset, length), recorded, volume, LOSS_SHORT_PART);
	}
}

static void plan_runs(const struct plan *plan)
{
	if (plan->object->flags & INODE_AT_HOME)
		plan_run(plan, volume_of(ino_home(plan->ino), plan->object->disk), 0, FILE_MAX_BYTES);
	rows_for_each_of(run, &plan->catalog->runs, plan->ino, struct run)
		plan_run(plan, run->volume, run->key.second * CHUNK_BYTES, run->end * CHUNK_BYTES);
}

/* After a power cut, a file that lacks only what was added since its fsync ends where that begins to be missing. */
static bool lacks_only_unflushed(const struct plan *plan, const struct sync_mark *mark)
{
	const struct rows *losses = &plan->fate->losses;

	for (size_t i = 0; i < losses->count; i++) {
		const struct loss *loss = rows_at(losses, i);

		if (loss->cause != LOSS_SHORT_PART || loss->key.first < mark->size)
			return false;
	}
	return losses->count && plan->catalog->is_unclean && !(plan->object->flags & INODE_BACKED);
}

void content_plan(const struct catalog *catalog, struct object *object, struct fate *fate, struct rows *slices)
{
	bool is_growing = (object->flags & (INODE_UNSETTLED | INODE_CUTTING)) == INODE_UNSETTLED;
	struct sync_mark mark;
	const struct plan plan = { catalog,
				   object,
				   object->key.first,
				   fate,
				   slices,
				   is_growing,
				   catalog_mark(catalog, object->key.first, &mark) };
	const size_t nr_slices = slices->count;

	fate->doubt = find_doubt(&plan);
	if (fate->doubt) {
		plan_blindly(&plan);
		return;
	}
	fate->size = object->size;
	if (is_growing)
		settle(&plan);
	plan_runs(&plan);
	if (!plan.is_marked || !lacks_only_unflushed(&plan, &mark))
		return;
	fate->size = ((const struct loss *)rows_at(&fate->losses, 0))->key.first;
	fate->losses.count = 0;
	slices->count = nr_slices;
	object->flags |= INODE_TORN;
	plan_runs(&plan);
}
