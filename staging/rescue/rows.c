#include "staging/rescue/rows.h"

#include <stdlib.h>
#include <string.h>

void *rows_add(struct rows *rows, uint64_t first, uint64_t second)
{
	struct row_key *key;

	if (rows->count == rows->room) {
		rows->room += rows->room / 2 + 16;
		rows->data = xrealloc(rows->data, rows->room * rows->row_bytes);
	}
	key = memset(rows_at(rows, rows->count++), 0, rows->row_bytes);
	*key = (struct row_key){ first, second };
	return key;
}

static int compare(const void *left, const void *right)
{
	const struct row_key *a = left, *b = right;

	if (a->first != b->first)
		return a->first < b->first ? -1 : 1;
	return (a->second > b->second) - (a->second < b->second);
}

void rows_sort(struct rows *rows)
{
	size_t i = MAX(rows->nr_sorted, 1);

	while (i < rows->count && compare(rows_at(rows, i - 1), rows_at(rows, i)) <= 0)
		i++;
	if (i < rows->count)
		qsort(rows->data, rows->count, rows->row_bytes, compare);
	rows->nr_sorted = rows->count;
}

void *rows_seek(const struct rows *rows, uint64_t first, uint64_t second)
{
	const struct row_key key = { first, second };
	size_t low = 0, high = rows->nr_sorted;

	while (low < high) {
		size_t middle = low + (high - low) / 2;

		if (compare(rows_at(rows, middle), &key) < 0)
			low = middle + 1;
		else
			high = middle;
	}
	return low < rows->nr_sorted ? rows_at(rows, low) : NULL;
}

void *rows_find(const struct rows *rows, uint64_t first, uint64_t second)
{
	struct row_key *key = rows_seek(rows, first, second);

	return key && key->first == first && key->second == second ? key : NULL;
}

void *rows_next(const struct rows *rows, uint64_t first, const void *row)
{
	struct row_key *key = row ? (void *)((char *)row + rows->row_bytes) : rows_seek(rows, first, 0);

	return key && key != rows_at(rows, rows->nr_sorted) && key->first == first ? key : NULL;
}

void rows_free(struct rows *rows)
{
	free(rows->data);
	*rows = (struct rows){ .row_bytes = rows->row_bytes };
}
