/* Messages over a socket whose handshake is done: the connections of the tcp transport. */
#ifndef STAGEFS_NET_STREAM_H
#define STAGEFS_NET_STREAM_H

#include "fs/net/conn.h"
#include "fs/net/handshake.h"

/*
 * Takes over `fd`. `conn` gives the transport, the operations and the node. Returns a connection that holds a reference
 * to itself until it breaks, or NULL.
 */
struct conn *stream_start(int fd, const struct conn *conn, const struct agreement *agreed);
/* As in struct transport. */
void stream_send(struct conn *conn, const struct message_header *header, const void *fixed, const void *payload);
void stream_shut(struct conn *conn);
void stream_free(struct conn *conn);

/* Whether the peer has ended the connection, even if its watch has yet to see that. */
bool stream_peer_has_left(struct conn *conn);
uint64_t stream_count(void);
uint64_t stream_count_started(void);

#endif
