#include "staging/rescue/content.h"

struct content_plan {
	const struct catalog *catalog;
	struct catalog_inode *inode;
	uint64_t ino;
	struct file_outcome *outcome;
	struct rows *slices;
	bool is_growing; /* objects may be longer than the home has recorded */
	bool is_marked;	 /* see fs/meta/sync.h */
};

void outcome_lose(struct file_outcome *outcome, uint64_t offset, uint64_t end, uint32_t volume, enum loss_cause cause)
{
	struct loss *loss = outcome->losses.count ? rows_at(&outcome->losses, outcome->losses.count - 1) : NULL;

	if (offset >= end)
		return;
	if (loss && loss->volume == volume && loss->cause == cause && loss->key.first + loss->key.second == offset) {
		loss->key.second += end - offset;
		return;
	}
	loss = rows_add(&outcome->losses, offset, end - offset);
	loss->volume = volume;
	loss->cause = cause;
}

static void add_slice(const struct content_plan *plan, const struct catalog_volume *store, uint64_t offset,
		      uint64_t end)
{
	struct slice *slice;

	if (offset >= end)
		return;
	slice = rows_add(plan->slices, plan->ino, offset);
	slice->len = end - offset;
	slice->file_size = plan->outcome->size;
	slice->volume = (uint32_t)store->key.first;
	slice->index = (uint32_t)store->index;
}

static uint64_t length_at(const struct rows *holdings, uint64_t ino, uint32_t volume)
{
	const struct object_length *holding = rows_find(holdings, ino, volume);

	return holding ? holding->length : 0;
}

/* Without a map to go by, all that was found is kept. */
static void plan_blindly(const struct content_plan *plan)
{
	const struct catalog *catalog = plan->catalog;

	plan->outcome->size_unknown = true;
	rows_for_each_of(object, &catalog->objects, plan->ino, struct object_length)
		plan->outcome->size = MAX(plan->outcome->size, object->length);
	rows_for_each_of(object, &catalog->objects, plan->ino, struct object_length) {
		const struct catalog_volume *store = catalog_store(catalog, (uint32_t)object->key.second);

		if (store)
			add_slice(plan, store, 0, object->length);
	}
}

/* A cache records an owner's length only for what was written, not for what it has loaded. */
static bool is_cache(const struct catalog *catalog)
{
	return *catalog->superblock.backing;
}

static bool records_agree(const struct content_plan *plan)
{
	const struct catalog *catalog = plan->catalog;
	uint64_t end = 0;

	rows_for_each_of(extent, &catalog->extents, plan->ino, struct catalog_extent) {
		if (extent->key.second < end || plan->inode->flags & INODE_AT_HOME ||
		    (!is_cache(catalog) && !(plan->inode->flags & INODE_CUTTING) &&
		     extent->key.second < chunks_for(plan->inode->size) &&
		     !rows_find(&catalog->owners, plan->ino, extent->volume)))
			return false;
		end = extent->end;
	}
	rows_for_each_of(owner, &catalog->owners, plan->ino, struct object_length)
		if (owner->length > plan->inode->size && !is_cache(catalog) &&
		    !(plan->inode->flags & (INODE_CUTTING | INODE_UNSETTLED)))
			return false;
	return true;
}

static const char *find_doubt(const struct content_plan *plan)
{
	const struct catalog *catalog = plan->catalog;

	if (!catalog_store(catalog, volume_of(ino_home(plan->ino), 0)))
		return "its size and map were in a store that is missing";
	if (plan->inode->trust != TRUST_SOUND || catalog_has_gap(catalog, TABLE_OWNERS, plan->ino) ||
	    (!(plan->inode->flags & INODE_AT_HOME) && catalog_has_gap(catalog, TABLE_EXTENTS, plan->ino)) ||
	    !records_agree(plan))
		return "its records are damaged";
	return NULL;
}

/* As the daemon's settle(). */
static void settle(const struct content_plan *plan)
{
	struct catalog_inode *inode = plan->inode;

	rows_for_each_of(owner, &plan->catalog->owners, plan->ino, struct object_length) {
		const struct object_length *object = rows_find(&plan->catalog->objects, plan->ino, owner->key.second);

		if (!object)
			continue;
		plan->outcome->size = MAX(plan->outcome->size, object->length);
		if (inode->flags & INODE_UNSEEN && object->written_ns && inode->mtime_set_ns < INT64_MAX)
			inode->mtime_ns = inode->mtime_set_ns = MAX(object->written_ns, inode->mtime_set_ns + 1);
	}
}

/* A power cut may keep an eviction's holes, and lose its record. */
static bool may_be_evicted(const struct content_plan *plan)
{
	return plan->catalog->is_unclean && plan->inode->flags & INODE_BACKED && !plan->is_marked;
}

/* Bytes `offset` to `limit` are the volume's. Those beyond the end of its object are a hole, if the object is whole. */
static void plan_extent(const struct content_plan *plan, uint32_t volume, uint64_t offset, uint64_t limit)
{
	const struct catalog *catalog = plan->catalog;
	const struct catalog_volume *store = catalog_store(catalog, volume);
	const struct object_length *object = store ? rows_find(&catalog->objects, plan->ino, volume) : NULL;
	uint64_t end = MIN(limit, plan->outcome->size),
		 recorded = MIN(end, length_at(&catalog->owners, plan->ino, volume));
	bool is_unknown = !object && (!store || store->objects_unknown);

	/* The length of what a cache has loaded is not recorded, and there is a sure copy to prefer. */
	if (plan->inode->flags & INODE_BACKED)
		recorded = end;
	if (volume_is_backing(volume) || may_be_evicted(plan)) {
		outcome_lose(plan->outcome, offset, end, NO_VOLUME, LOSS_IN_BACKING);
	} else if (is_unknown) {
		bool is_exact = !(plan->inode->flags & INODE_UNSETTLED) && !is_cache(catalog);

		outcome_lose(plan->outcome, offset, is_exact ? recorded : end, volume,
			     store ? LOSS_UNREADABLE : LOSS_NO_STORE);
		plan->outcome->size_unknown |= plan->is_growing && limit > plan->outcome->size;
	} else {
		uint64_t length = object ? object->length : 0;

		add_slice(plan, store, offset, MIN(end, length));
		if (rows_find(&catalog->write_errors, plan->ino, volume))
			outcome_lose(plan->outcome, offset, end, volume, LOSS_UNWRITTEN);
		else if (object && object->is_open)
			outcome_lose(plan->outcome, MAX(offset, length), end, volume, LOSS_NOT_COPIED);
		else
			outcome_lose(plan->outcome, MAX(offset, length), recorded, volume, LOSS_SHORT_OBJECT);
		plan->outcome->size_unknown |= object && object->is_open && limit > plan->outcome->size;
	}
}

static void plan_extents(const struct content_plan *plan)
{
	if (plan->inode->flags & INODE_AT_HOME)
		plan_extent(plan, volume_of(ino_home(plan->ino), plan->inode->disk), 0, FILE_MAX_BYTES);
	rows_for_each_of(extent, &plan->catalog->extents, plan->ino, struct catalog_extent)
		plan_extent(plan, extent->volume, extent->key.second * CHUNK_BYTES, extent->end * CHUNK_BYTES);
}

/* After a power cut, a file that lacks only what was added since its fsync ends where that begins to be missing. */
static bool lacks_only_unflushed(const struct content_plan *plan, const struct sync_mark *mark)
{
	const struct rows *losses = &plan->outcome->losses;

	for (size_t i = 0; i < losses->count; i++) {
		const struct loss *loss = rows_at(losses, i);

		if (loss->cause != LOSS_SHORT_OBJECT || loss->key.first < mark->size)
			return false;
	}
	return losses->count && plan->catalog->is_unclean && !(plan->inode->flags & INODE_BACKED);
}

void content_plan(const struct catalog *catalog, struct catalog_inode *inode, struct file_outcome *outcome,
		  struct rows *slices)
{
	bool is_growing = (inode->flags & (INODE_UNSETTLED | INODE_CUTTING)) == INODE_UNSETTLED;
	struct sync_mark mark;
	const struct content_plan plan = { catalog,
					   inode,
					   inode->key.first,
					   outcome,
					   slices,
					   is_growing,
					   catalog_mark(catalog, inode->key.first, &mark) };
	const size_t nr_slices = slices->count;

	outcome->doubt = find_doubt(&plan);
	if (outcome->doubt) {
		plan_blindly(&plan);
		return;
	}
	outcome->size = inode->size;
	if (is_growing)
		settle(&plan);
	plan_extents(&plan);
	if (!plan.is_marked || !lacks_only_unflushed(&plan, &mark))
		return;
	outcome->size = ((const struct loss *)rows_at(&outcome->losses, 0))->key.first;
	outcome->losses.count = 0;
	slices->count = nr_slices;
	inode->flags |= INODE_TORN;
	plan_extents(&plan);
}
