/* The tcp transport: authenticated connections that carry messages of a header, a fixed part and a payload. */
#ifndef STAGEFS_NET_TCP_H
#define STAGEFS_NET_TCP_H

#include <sys/socket.h>

#include "fs/base/loop.h"

struct message_header {
	uint64_t id; /* pairs a reply with its request */
	uint32_t op;
	int32_t result; /* of a reply */
	uint32_t fixed_len, payload_len;
	uint32_t out_cap; /* of a request: the most payload that its reply may carry */
	uint32_t unused;
};

_Static_assert(sizeof(struct message_header) == 32, "wire format");

struct conn;

/* Where an arriving message goes. The memory stays in use until arrived() or closed(). */
struct landing {
	void *fixed, *payload;
	void *owner;
};

/* None of these may wait. */
struct conn_ops {
	/* Returns false for a header that breaks the protocol, which ends the connection. */
	bool (*arriving)(struct conn *conn, const struct message_header *header, struct landing *landing);
	void (*arrived)(struct conn *conn, const struct message_header *header, void *owner);
	/* The last call. `owner` is that of a message that was cut short, or NULL. */
	void (*closed)(struct conn *conn, void *owner);
};

/* Returns a connection that the caller puts, or NULL with errno set. */
struct conn *tcp_connect(uint32_t node, const struct conn_ops *ops, int64_t deadline_ns);
int tcp_listen(struct sockaddr_storage *address, socklen_t address_len);
int tcp_accept_start(const struct conn_ops *ops);
uint64_t tcp_nr_connections(void);

void conn_get(struct conn *conn);
void conn_put(struct conn *conn);
uint32_t conn_node(const struct conn *conn);
/* Whether any bytes have arrived since the last call. */
bool conn_heard(struct conn *conn);
bool conn_is_broken(const struct conn *conn);
/* Sends one whole message, or breaks the connection. Waits. */
void conn_send(struct conn *conn, const struct message_header *header, const void *fixed, const void *payload);
/* Ends the connection; closed() follows soon. */
void conn_break(struct conn *conn);

#endif
