/*
 * The answers that this node has borrowed (relay.h), each under a digest of its question. One counts until any lease
 * that it rests on is voided, also if that was while the answer was on its way. Nothing here waits.
 */
#ifndef STAGEFS_CLIENT_ANSWERS_H
#define STAGEFS_CLIENT_ANSWERS_H

#include "fs/base/table.h"
#include "fs/loop/expiry.h"
#include "fs/proto/protocol.h"

struct digest {
	uint64_t words[2];
};

struct answer {
	struct table_link by_digest;
	struct expiry_link life;
	uint64_t serial; /* when it was asked for */
	uint32_t asker;	 /* the first */
	struct borrow_rep rep;
	size_t len;
	struct lease_key keys[]; /* the start of the reply's payload */
};

/* NULL unless it counts, and was asked for at `first_serial` or later. Borrowed until the next wait. */
struct answer *answers_find(struct digest digest, uint64_t first_serial);
/* Keeps the reply to a LEND or RELAY. -EPROTO if that is malformed. */
int answers_put(struct digest digest, const struct rpc *call, uint64_t serial, uint32_t asker);
/* `serial` is higher than that of any answer asked for so far. */
void answers_void(struct lease_key key, uint64_t serial);

#endif
