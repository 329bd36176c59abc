/* What a node asks of its partner, and of its witnesses. */
#ifndef STAGEFS_MIRROR_PROTOCOL_H
#define STAGEFS_MIRROR_PROTOCOL_H

#include "fs/net/rpc.h"

/* The gate waits for these, so they must wait for nothing that waits at the gate. */
#define RPC_MIRROR (RPC_UNHELD | RPC_UNGATED)

/* The partner has a current journal, and while all records are sent anew, a next one. */
enum parcel_kind {
	PARCEL_OPEN,	/* begins a link, and a next journal; the current one is left as it is */
	PARCEL_RENEW,	/* begins a next journal */
	PARCEL_RECORDS, /* entries for the next */
	PARCEL_CHANGES, /* entries for both: whole commits, or none */
	PARCEL_INSTALL, /* the next becomes the current */
	PARCEL_EDITION, /* the copy is whole, names and data */
};

/* A link's parcels come one at a time, and any failure ends it. */
struct parcel_req {
	uint64_t link;
	uint64_t edition;
	uint32_t kind, unused;
};

/* The copies of `node` whose edition is below `floor` are out of date. */
struct floor_req {
	uint64_t floor;
	uint32_t node, unused;
};

/* Numbers from 220. With RPC_UPKEEP they are not deferred behind requests that wait at the gate. */
#define MIRROR_NAMES_OPS(X)                                                 \
	X(220, MIRROR_PARCEL, parcel_req, nothing, RPC_MIRROR | RPC_UPKEEP) \
	X(221, MIRROR_FLOOR, floor_req, nothing, RPC_MIRROR | RPC_UPKEEP)

/* Numbers from 225. */
#define MIRROR_DATA_OPS(X)

#define MIRROR_OPS(X) MIRROR_NAMES_OPS(X) MIRROR_DATA_OPS(X)

enum {
	MIRROR_OPS(RPC_OP_NUMBER)
};

#endif
