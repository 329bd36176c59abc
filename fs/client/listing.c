#include "fs/client/listing.h"

#include <stdlib.h>
#include <string.h>

struct listing_row {
	uint64_t ino, cookie;
	uint32_t type, name_at;
};

uint64_t listing_last_cookie(const struct listing_copy *listing)
{
	return listing->nr_rows ? listing->rows[listing->nr_rows - 1].cookie : 0;
}

void listing_append(struct listing_copy *listing, const struct dir_entry *entries, size_t count)
{
	size_t bytes = listing->names_bytes;

	if (!count)
		return;
	for (size_t i = 0; i < count; i++)
		bytes += strlen(entries[i].name) + 1;
	listing->names = xrealloc(listing->names, bytes);
	listing->rows = xrealloc(listing->rows, (listing->nr_rows + count) * sizeof(*listing->rows));
	for (const struct dir_entry *entry = entries; entry < entries + count; entry++) {
		const size_t at = listing->names_bytes, len = strlen(entry->name) + 1;

		listing->rows[listing->nr_rows++] =
			(struct listing_row){ entry->ino, entry->cookie, entry->type, (uint32_t)at };
		memcpy(listing->names + at, entry->name, len);
		listing->names_bytes += len;
	}
}

static size_t first_after(const struct listing_copy *listing, uint64_t cookie)
{
	size_t low = 0, high = listing->nr_rows;

	while (low < high) {
		const size_t middle = low + (high - low) / 2;

		if (listing->rows[middle].cookie <= cookie)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

int listing_read(const struct listing_copy *listing, uint64_t cookie, struct dir_entry *entries, size_t most)
{
	const size_t first = first_after(listing, cookie), count = MIN(listing->nr_rows - first, most);

	for (size_t i = 0; i < count; i++) {
		const struct listing_row *row = &listing->rows[first + i];
		const char *name = listing->names + row->name_at;

		entries[i].ino = row->ino;
		entries[i].cookie = row->cookie;
		entries[i].type = row->type;
		memcpy(entries[i].name, name, strlen(name) + 1);
	}
	return count || listing->ends ? (int)count : -ENODATA;
}

size_t listing_bytes(const struct listing_copy *listing)
{
	return listing->nr_rows * sizeof(*listing->rows) + listing->names_bytes;
}

void listing_free(struct listing_copy *listing)
{
	free(listing->rows);
	free(listing->names);
}
