#include "fs/client/demand.h"

#include "fs/base/table.h"
#include "fs/client/reread.h"

#define NR_RECORDS (1 << 15)

/* Of one chunk. The marks are those of reread.h. */
static struct demand {
	uint32_t tag, second;
	uint32_t marks[MANY_READERS - 1], crowded_marks;
	uint16_t readers[MANY_READERS - 1];
} * demands;

static struct demand *find_or_add(uint64_t ino, uint64_t chunk)
{
	const uint32_t tag = (uint32_t)(table_hash(ino, chunk) >> 32), second = (uint32_t)(monotonic_ns() / NS_PER_S);
	struct demand *demand;

	if (!demands)
		demands = xcalloc(NR_RECORDS, sizeof(*demands));
	demand = &demands[(table_hash(ino, 0) + chunk) % NR_RECORDS];
	if (demand->tag != tag || second - demand->second > DEMAND_LASTS_NS / NS_PER_S)
		*demand = (struct demand){ .tag = tag };
	demand->second = second;
	return demand;
}

unsigned int demand_note(uint64_t ino, uint64_t offset, uint64_t len, uint32_t reader)
{
	const uint32_t marks = reread_marks(offset, len);
	struct demand *demand = find_or_add(ino, offset / CHUNK_BYTES);
	size_t own = MANY_READERS, spare = MANY_READERS;
	uint32_t common = marks;
	unsigned int count = 1;

	for (size_t i = 0; i < ARRAY_SIZE(demand->readers); i++) {
		if (demand->marks[i] && demand->readers[i] == reader) {
			own = i;
		} else if (demand->marks[i] & common) {
			common &= demand->marks[i];
			count++;
		} else if (spare == MANY_READERS || !demand->marks[i]) {
			spare = i;
		}
	}
	if (count == MANY_READERS) {
		demand->crowded_marks |= common;
	} else if (own < MANY_READERS) {
		demand->marks[own] |= marks;
	} else if (marks) {
		demand->marks[spare] = marks;
		demand->readers[spare] = (uint16_t)reader;
	}
	return demand->crowded_marks & marks ? MANY_READERS : count;
}
