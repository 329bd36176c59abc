#include "fs/storage/spans.h"

#include <stdlib.h>
#include <string.h>

/* The index of the first run that ends at or after `end`. */
static size_t search(const struct spans *spans, uint64_t end)
{
	size_t low = 0, high = spans->count;

	while (low < high) {
		size_t middle = low + (high - low) / 2;

		if (spans->runs[middle].end < end)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

void spans_add(struct spans *spans, struct span span)
{
	const size_t from = search(spans, span.first);
	size_t to = from;

	for (; to < spans->count && spans->runs[to].first <= span.end; to++)
		span = (struct span){ MIN(span.first, spans->runs[to].first), MAX(span.end, spans->runs[to].end) };
	if (to == from)
		spans->runs = xrealloc(spans->runs, (spans->count + 1) * sizeof(span));
	memmove(&spans->runs[from + 1], &spans->runs[to], (spans->count - to) * sizeof(span));
	spans->runs[from] = span;
	spans->count = spans->count + 1 - (to - from);
}

void spans_add_all(struct spans *spans, const struct spans *more)
{
	for (size_t i = 0; i < more->count; i++)
		spans_add(spans, more->runs[i]);
}

void spans_remove(struct spans *spans, struct span span)
{
	const size_t from = search(spans, span.first + 1);
	struct span before, after;
	size_t to = from;

	while (to < spans->count && spans->runs[to].first < span.end)
		to++;
	if (to == from || span.first >= span.end)
		return;
	before = (struct span){ spans->runs[from].first, span.first };
	after = (struct span){ span.end, spans->runs[to - 1].end };
	memmove(&spans->runs[from], &spans->runs[to], (spans->count - to) * sizeof(span));
	spans->count -= to - from;
	if (before.first < before.end)
		spans_add(spans, before);
	if (after.first < after.end)
		spans_add(spans, after);
}

struct span spans_find(const struct spans *spans, struct span range)
{
	const size_t at = search(spans, range.first + 1);

	if (at == spans->count || spans->runs[at].first >= range.end)
		return (struct span){ range.end, range.end };
	return (struct span){ MAX(spans->runs[at].first, range.first), MIN(spans->runs[at].end, range.end) };
}

void spans_clear(struct spans *spans)
{
	free(spans->runs);
	*spans = (struct spans){ 0 };
}
