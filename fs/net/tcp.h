/* The tcp transport. Every job listens on it, since the fabric transport's connections start here too. */
#ifndef STAGEFS_NET_TCP_H
#define STAGEFS_NET_TCP_H

#include <sys/socket.h>

#include "fs/net/conn.h"

extern const struct transport tcp_transport;

/* Traffic is encrypted unless both ends trust the network. Returns -ENOSYS if this node cannot encrypt and must. */
int tcp_init(bool trusts_network);
bool tcp_encrypts(void);
int tcp_listen(struct sockaddr_storage *address, socklen_t address_len);

#endif
