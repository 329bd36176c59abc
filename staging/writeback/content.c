#include "staging/writeback/content.h"

#include <stdlib.h>

#include "fs/loop/loop.h"

#define LARGE_WIDTH 64

static int write_if_large(void *temps, size_t i)
{
	struct temp_file *temp = (struct temp_file *)temps + i;

	if (temp->err == -E_LARGE)
		large_write(temp);
	return 0;
}

void content_write(struct temp_file *temps, size_t count)
{
	struct temp_file **small = xcalloc(count, sizeof(struct temp_file *));
	size_t nr_small = 0;

	for (struct temp_file *temp = temps; temp < temps + count; temp++) {
		temp->whole = false;
		temp->written_bytes = temp->freed_bytes = 0;
		temp->err = -E_LARGE;
		if (!temp->with_gaps)
			small[nr_small++] = temp;
	}
	small_write(small, nr_small);
	free(small);
	fiber_each(count, LARGE_WIDTH, write_if_large, temps);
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
