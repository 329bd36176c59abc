/*
 * What rpc.c asks of a transport: authenticated connections that carry messages of a header, a fixed part and a
 * payload. Messages with large payloads may be overtaken by later ones.
 */
#ifndef STAGEFS_NET_CONN_H
#define STAGEFS_NET_CONN_H

#include "fs/loop/loop.h"
#include "fs/net/op.h"

/* The most that a request or a reply carries beyond its fixed part. */
#define RPC_MAX_PAYLOAD (4 * MIB)

struct message_header {
	uint64_t id; /* pairs a reply with its request */
	uint32_t op;
	int32_t result; /* of a reply */
	uint32_t fixed_len, payload_len;
	uint32_t out_cap; /* of a request: the most payload that its reply may carry */
	/* On the callee's clock, or 0. A reply: the time now. A request: until when its caller is sure to wait. */
	uint32_t clock_ms;
};

_Static_assert(sizeof(struct message_header) == 32, "wire format");

/* A transport keeps this inside its own connection, which holds a reference to itself until closed() returns. */
struct conn {
	const struct transport *transport;
	const struct conn_ops *ops;
	void *user; /* whatever the owner of `ops` likes */
	uint32_t node;
	unsigned int refs;
	bool broken;
	bool heard;	      /* set whenever something arrives */
	unsigned int nr_held; /* requests that have begun to arrive, and wait for room */
};

/* Where an arriving message goes. The memory stays in use until arrived() or abandoned(). */
struct destination {
	void *fixed, *payload;
	void *owner;
};

/* A payload up to this size is always given room at once. */
#define CONN_PROMPT_BYTES (64 * KIB)

/* What a connection tells its owner. Nothing here waits unless it is told that it may. */
struct conn_ops {
	/* -EAGAIN: ask again with `may_wait`, from a fiber. -EPROTO: a bad header, which ends the connection. */
	int (*arriving)(struct conn *conn, const struct message_header *header, struct destination *destination,
			bool may_wait);
	void (*arrived)(struct conn *conn, const struct message_header *header, void *owner);
	/* In place of arrived(): the message was cut short or is not authentic, and the connection is broken. */
	void (*abandoned)(struct conn *conn, void *owner);
	/* A request that was waiting may still arrive. */
	void (*closed)(struct conn *conn);
};

struct transport {
	/* Returns a connection that the caller puts, or NULL with errno set. */
	struct conn *(*connect)(uint32_t node, const struct conn_ops *ops, int64_t deadline_ns);
	int (*accept_start)(const struct conn_ops *ops);
	void (*send)(struct conn *conn, const struct message_header *header, const void *fixed, const void *payload);
	void (*shut)(struct conn *conn);
	void (*free)(struct conn *conn);
};

static inline void conn_get(struct conn *conn)
{
	conn->refs++;
}

static inline void conn_put(struct conn *conn)
{
	if (!--conn->refs)
		conn->transport->free(conn);
}

/* Sends one whole message, or breaks the connection. Waits. */
static inline void conn_send(struct conn *conn, const struct message_header *header, const void *fixed,
			     const void *payload)
{
	conn->transport->send(conn, header, fixed, payload);
}

/* Ends the connection; closed() follows soon. */
static inline void conn_break(struct conn *conn)
{
	if (conn->broken)
		return;
	conn->broken = true;
	conn->transport->shut(conn);
}

#endif
