#include "staging/writeback/content.h"

#include <stdlib.h>

#include "fs/loop/loop.h"

#define LARGE_WIDTH 64

static int write_if_large(void *drafts, size_t i)
{
	struct draft *draft = (struct draft *)drafts + i;

	if (draft->err == -E_LARGE)
		large_write(draft);
	return 0;
}

void content_write(struct draft *drafts, size_t count)
{
	struct draft **small = xcalloc(count, sizeof(struct draft *));
	size_t nr_small = 0;

	for (struct draft *draft = drafts; draft < drafts + count; draft++) {
		draft->whole = false;
		draft->written_bytes = draft->freed_bytes = 0;
		draft->err = -E_LARGE;
		if (!draft->with_gaps)
			small[nr_small++] = draft;
	}
	small_write(small, nr_small);
	free(small);
	fiber_each(count, LARGE_WIDTH, write_if_large, drafts);
}

void content_init(struct backing_hooks *hooks)
{
	fetch_init(hooks);
	rpc_serve(OP_WB_WRITE_SMALL, small_serve);
	rpc_serve(OP_WB_WRITE_PIECE, piece_serve);
	rpc_serve(OP_WB_AWAIT_PIECES, piece_serve_await);
	rpc_serve(OP_WB_EVICT_PIECE, piece_serve_evict);
	rpc_serve(OP_WB_SUM_CHUNK, piece_serve_sum);
}
