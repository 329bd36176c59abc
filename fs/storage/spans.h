/* A set of chunks or bytes, kept as runs. Zeroed, it is empty. Nothing here waits. */
#ifndef STAGEFS_STORAGE_SPANS_H
#define STAGEFS_STORAGE_SPANS_H

#include "fs/base/util.h"

struct span {
	uint64_t first, end;
};

struct spans {
	struct span *runs; /* in order, and apart */
	size_t count;
};

void spans_add(struct spans *spans, struct span span);
void spans_add_all(struct spans *spans, const struct spans *more);
void spans_remove(struct spans *spans, struct span span);
/* The first run of the set within `range`; if there is none, an empty one at its end. */
struct span spans_find(const struct spans *spans, struct span range);
void spans_clear(struct spans *spans);

#endif
