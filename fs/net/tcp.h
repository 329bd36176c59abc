/* The tcp transport. Every job listens on it, since the fabric transport's connections start here too. */
#ifndef STAGEFS_NET_TCP_H
#define STAGEFS_NET_TCP_H

#include <sys/socket.h>

#include "fs/net/conn.h"

extern const struct transport tcp_transport;

int tcp_listen(struct sockaddr_storage *address, socklen_t address_len);
/* Whether the peer has ended a connection of this transport's, even if its watch has yet to see that. */
bool tcp_peer_has_left(struct conn *conn);
uint64_t tcp_nr_connections(void);

#endif
