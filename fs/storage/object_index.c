#include "fs/storage/object_index.h"

#include <stdlib.h>

#include "fs/base/table.h"

/* A home numbers its inodes in a row. */
#define INOS_PER_ROW 16

struct row {
	struct table_link by_place;
	uint16_t bits, cached_bits, copied_bits;
	struct object_index_entry entries[INOS_PER_ROW];
};

static struct table rows;

static struct row *find(uint32_t disk, uint64_t ino)
{
	return table_find(&rows, ino / INOS_PER_ROW, disk, struct row, by_place);
}

static uint32_t bit_of(uint64_t ino)
{
	return 1U << ino % INOS_PER_ROW;
}

void object_index_add(uint32_t disk, uint64_t ino)
{
	struct row *row = find(disk, ino);

	if (!row) {
		row = xcalloc(1, sizeof(*row));
		table_insert(&rows, &row->by_place, ino / INOS_PER_ROW, disk);
	}
	row->bits |= bit_of(ino);
	row->cached_bits &= ~bit_of(ino);
	row->copied_bits &= ~bit_of(ino);
	row->entries[ino % INOS_PER_ROW] = (struct object_index_entry){ 0 };
}

void object_index_remove(uint32_t disk, uint64_t ino)
{
	struct row *row = find(disk, ino);

	if (!row || (row->bits &= ~bit_of(ino)))
		return;
	table_remove(&rows, &row->by_place);
	free(row);
}

struct object_index_entry *object_index_find(uint32_t disk, uint64_t ino)
{
	struct row *row = find(disk, ino);

	return row && row->bits & bit_of(ino) ? &row->entries[ino % INOS_PER_ROW] : NULL;
}

bool object_index_is_cached(uint32_t disk, uint64_t ino)
{
	const struct row *row = find(disk, ino);

	return row && row->bits & row->cached_bits & bit_of(ino);
}

void object_index_set_cached(uint32_t disk, uint64_t ino, bool is_cached)
{
	struct row *row = find(disk, ino);

	if (row)
		row->cached_bits = (row->cached_bits & ~bit_of(ino)) | (is_cached ? bit_of(ino) : 0);
}

bool object_index_is_copied(uint32_t disk, uint64_t ino)
{
	const struct row *row = find(disk, ino);

	return row && row->bits & row->copied_bits & bit_of(ino);
}

void object_index_set_copied(uint32_t disk, uint64_t ino, bool is_copied)
{
	struct row *row = find(disk, ino);

	if (row)
		row->copied_bits = (row->copied_bits & ~bit_of(ino)) | (is_copied ? bit_of(ino) : 0);
}

struct object_index_entry object_index_describe(const struct statx *file, bool has_steady_attrs)
{
	const int64_t born_ns = file->stx_mask & STATX_BTIME ? statx_time_ns(file->stx_btime) : 0;
	struct object_index_entry entry = { .length = file->stx_size };

	if (has_steady_attrs) {
		entry.identity = (uint32_t)table_hash(file->stx_ino, (uint64_t)born_ns) | 1;
		entry.modified = (uint32_t)table_hash((uint64_t)statx_time_ns(file->stx_mtime), 0) | 1;
	}
	return entry;
}
