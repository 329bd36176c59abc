/*
 * Reads ranges of one of this node's objects, and sends them to the partner with their sums. Calls go over one link
 * (link.h), and fail with -ECONNRESET once that has ended; a failure of the partner's ends it. For fibers.
 */
#ifndef STAGEFS_MIRROR_PIECES_H
#define STAGEFS_MIRROR_PIECES_H

#include "fs/mirror/protocol.h"
#include "fs/storage/object.h"

struct sending {
	struct object *object;
	uint64_t link;
	uint64_t length; /* nothing is read beyond it */
	uint32_t flags;	 /* for every request: PUT_KNOWN, or none */
};

/* What one request carries of the object. Zeroed, it is empty. */
struct piece {
	struct span bytes;
	uint64_t *sums; /* and the data after them */
	size_t nr_sums, data_len;
};

int partner_call(uint64_t link, uint32_t op, struct rpc *call);
/* OP_SECOND_PUT or OP_SECOND_DROP. -ENOSPC if the partner is full, which does not end the link. */
int partner_change(uint64_t link, uint32_t op, struct rpc *call);

/* Whether one piece is enough for all of them; if so, `all` is its range. */
bool pieces_are_one(const struct spans *bytes, struct span *all);
/* The caller frees the piece, also after a failure. */
int piece_read(const struct sending *sending, struct span bytes, struct piece *piece);
void piece_free(struct piece *piece);
/* `req` says what else is to be done. */
int piece_send(const struct sending *sending, const struct piece *piece, struct put_req req);

/* Several at a time. With `compares`, it leaves out those that the partner turns out to have. */
int pieces_send(const struct sending *sending, const struct spans *bytes, bool compares);

#endif
