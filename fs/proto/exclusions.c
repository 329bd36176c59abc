#include "fs/proto/exclusions.h"

#include <stdlib.h>
#include <string.h>

/* For all holders together. */
#define MAX_EXCLUDED_BYTES (16 * MIB)
#define LEAST_EXCLUDED 64

void exclusions_give_up(struct exclusions *exclusions)
{
	free(exclusions->keys);
	*exclusions = (struct exclusions){ .first = exclusions->first + exclusions->count + 1, .must_restart = true };
}

void exclusions_add(struct exclusions *exclusions, struct lease_key key)
{
	const size_t most = MIN(MAX(MAX_EXCLUDED_BYTES / sizeof(key) / job.nr_nodes, LEAST_EXCLUDED), MAX_EXCLUDED);

	if (exclusions->count >= most)
		exclusions_give_up(exclusions);
	if (exclusions->must_restart)
		return;
	exclusions->keys = xrealloc(exclusions->keys, ((exclusions->count | (LEAST_EXCLUDED - 1)) + 1) * sizeof(key));
	exclusions->keys[exclusions->count++] = key;
}

void exclusions_forget_heard(struct exclusions *exclusions, uint64_t heard)
{
	const uint64_t count = heard - exclusions->first;

	if (count > exclusions->count) {
		exclusions_give_up(exclusions);
	} else if (count) {
		exclusions->first = heard;
		exclusions->count -= count;
		memmove(exclusions->keys, exclusions->keys + count, exclusions->count * sizeof(*exclusions->keys));
	}
}

void exclusions_tell(struct exclusions *exclusions, struct rpc *call)
{
	struct extend_rep *rep = call->rep;

	if (exclusions->count * sizeof(*exclusions->keys) > call->out_cap)
		exclusions_give_up(exclusions);
	rep->heard = exclusions->first + exclusions->count;
	rep->restart = exclusions->must_restart;
	call->out_len = exclusions->count * sizeof(*exclusions->keys);
	if (call->out_len)
		memcpy(call->out, exclusions->keys, call->out_len);
	exclusions->must_restart = false;
}
