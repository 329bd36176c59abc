#include "fs/client/stride.h"

#include "fs/proto/messages.h"

/* A header and one record are no pattern yet. */
#define LEAST_SHORT_RUNS 2
/* Nor are the few small arrays of equal size that come before the data in an HDF5 file. */
#define LEAST_REGULAR_RUNS 4

void stride_note(struct stride *stride, uint64_t offset, uint64_t len)
{
	const uint64_t run = stride->end - stride->first;
	const uint64_t period = MAX(offset, stride->first) - MIN(offset, stride->first);

	if (run && offset >= stride->first && offset <= stride->end) {
		stride->end = MAX(stride->end, offset + len);
		return;
	}
	if (!run || run >= CHUNK_BYTES) {
		*stride = (struct stride){ 0 };
	} else {
		/* The preload library may have written some runs in between. */
		const bool is_regular = stride->period && offset > stride->first && period % stride->period == 0;

		stride->period = is_regular ? stride->period : period;
		stride->nr_regular = is_regular ? stride->nr_regular + 1 : 0;
		stride->longest = MAX(stride->longest, run);
		stride->nr_short++;
	}
	stride->first = offset;
	stride->end = offset + len;
}

uint32_t stride_count_nodes(const struct stride *stride, unsigned int nr_handles)
{
	const uint64_t run = stride->end - stride->first, own_bytes = MAX(nr_handles, 1) * stride->longest;

	if (stride->nr_short < LEAST_SHORT_RUNS || run >= CHUNK_BYTES || run > 2 * stride->longest ||
	    stride->period <= own_bytes)
		return 0;
	return (uint32_t)MIN((stride->period - 1) / own_bytes + 1, UINT32_MAX);
}

bool stride_suits(const struct stride *stride, uint32_t nr_nodes)
{
	return stride->nr_regular && stride->period % (nr_nodes * stride->longest) == 0;
}

uint32_t stride_plan_ahead(const struct stride *stride, unsigned int nr_handles)
{
	const uint64_t own_bytes = nr_handles * stride->longest;

	if (stride->nr_regular < LEAST_REGULAR_RUNS || 2 * own_bytes > MIN(stride->period, CHUNK_BYTES))
		return 0;
	/* They are never given back, so they are at most half of what the pattern has covered. */
	return (uint32_t)MIN(stride->nr_regular * stride->period / CHUNK_BYTES / 2, MAX_SPREAD_AHEAD);
}
