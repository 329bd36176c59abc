#include "fs/client/reread.h"

#include "fs/base/table.h"

#define NR_SETS (1 << 18)
/* One in so many records that are pushed out of a full set stays. So some outlast a pass over any amount of data. */
#define LUCKY_SHARE 16

struct record {
	uint32_t tag, version, second;
	uint32_t marks; /* 0 in a free record */
};

static struct set {
	struct record young, old;
} * sets;

static struct record *find_or_add(uint64_t ino, uint64_t chunk)
{
	static unsigned int nr_pushed_out;
	const uint32_t tag = (uint32_t)(table_hash(ino, chunk) >> 32);
	struct set *set;

	if (!sets)
		sets = xcalloc(NR_SETS, sizeof(*sets));
	/* Neighbours share pages, so that a few files touch little memory. */
	set = &sets[(table_hash(ino / 64, 0) + ino % 64 + chunk * 65) % NR_SETS];
	if (set->old.tag == tag)
		return &set->old;
	if (set->young.tag == tag)
		return &set->young;
	if (set->young.marks && (!set->old.marks || ++nr_pushed_out % LUCKY_SHARE == 0))
		set->old = set->young;
	set->young = (struct record){ .tag = tag };
	return &set->young;
}

static uint64_t marks_before(uint64_t within)
{
	return (1ULL << (within + MARK_SPACING - 1) / MARK_SPACING) - 1;
}

uint32_t reread_marks(uint64_t offset, uint64_t len)
{
	const uint64_t within = offset % CHUNK_BYTES;

	return (uint32_t)(marks_before(MIN(within + len, CHUNK_BYTES)) - marks_before(within));
}

bool reread_note(uint64_t ino, uint64_t version, uint64_t offset, uint64_t len, struct reread *reread)
{
	const uint64_t within = offset % CHUNK_BYTES;
	const uint32_t marks = reread_marks(offset, len);
	struct record *record;

	if (!marks)
		return false;
	record = find_or_add(ino, offset / CHUNK_BYTES);
	if (!record->marks || (version && record->version && record->version != (uint32_t)version))
		*record = (struct record){ record->tag, (uint32_t)version, (uint32_t)(monotonic_ns() / NS_PER_S), 0 };
	if (!(record->marks & marks)) {
		record->marks |= marks;
		return false;
	}
	*reread = (struct reread){ offset - within + (uint64_t)__builtin_ctz(record->marks & marks) * MARK_SPACING,
				   record->version, record->second * NS_PER_S };
	record->marks = 0;
	return true;
}
