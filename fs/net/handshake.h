/*
 * The start of every connection: each side proves that it knows the job's secret, by a MAC over two fresh nonces.
 * Until then the other side's bytes have a fixed length, and nothing in them is believed. The connection's keys come
 * from the same secret and nonces. Both calls run in a fiber.
 */
#ifndef STAGEFS_NET_HANDSHAKE_H
#define STAGEFS_NET_HANDSHAKE_H

#include "fs/net/cipher.h"

struct direction_keys {
	struct key_schedule heads, bodies;
};

struct agreement {
	bool encrypts; /* before the handshake, whether this side asks for it; afterwards, whether either did */
	struct direction_keys in, out;
};

/* -EACCES: the other side is not of this job. -EPROTONOSUPPORT: it is, but speaks another protocol version. */
int handshake_call(int fd, uint32_t node, struct agreement *agreed, int64_t deadline_ns);
int handshake_answer(int fd, uint32_t *node, struct agreement *agreed, int64_t deadline_ns);

#endif
