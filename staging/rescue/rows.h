/* A growing array whose rows begin with a key of two numbers. Zeroed but for `row_bytes`, it is empty. */
#ifndef STAGEFS_STAGING_RESCUE_ROWS_H
#define STAGEFS_STAGING_RESCUE_ROWS_H

#include "fs/base/util.h"

struct row_key {
	uint64_t first, second;
};

struct rows {
	size_t row_bytes;
	char *data;
	size_t count, room;
	size_t nr_sorted; /* only these are found */
};

#define ROWS_OF(type) ((struct rows){ .row_bytes = sizeof(type) })

static inline void *rows_at(const struct rows *rows, size_t i)
{
	return rows->data + i * rows->row_bytes;
}

/* Returns the new row, zeroed but for its key. Rows may move. */
void *rows_add(struct rows *rows, uint64_t first, uint64_t second);
void rows_sort(struct rows *rows);
/* The first row at or after the key; or NULL. */
void *rows_seek(const struct rows *rows, uint64_t first, uint64_t second);
void *rows_find(const struct rows *rows, uint64_t first, uint64_t second);
/* The row of `first` that follows `row`, or with NULL the first one; or NULL. */
void *rows_next(const struct rows *rows, uint64_t first, const void *row);
void rows_free(struct rows *rows);

#define rows_for_each_of(row, rows, first, type) \
	for (type *row = rows_next(rows, first, NULL); row; row = rows_next(rows, first, row)) /* NOLINT */

#endif
