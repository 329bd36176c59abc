/*
 * Authenticated encryption of numbered records, with OpenSSL's AES-256-GCM.
 *
 * A record's number is its nonce, so it opens only under that number, and no number may be sealed twice. As in TLS, a
 * key serves a limited run of records; the next is derived from the same secret.
 */
#ifndef STAGEFS_NET_CIPHER_H
#define STAGEFS_NET_CIPHER_H

#include <sys/uio.h>

#include "fs/base/util.h"

#define CIPHER_KEY_BYTES 32
#define CIPHER_TAG_BYTES 16

/* The keys of one sequence of records. Zeroed but for `secret`, it is ready for use. */
struct key_schedule {
	uint8_t secret[CIPHER_KEY_BYTES], key[CIPHER_KEY_BYTES];
	uint64_t epoch; /* of `key`, from 1 */
};

struct record_key {
	uint8_t key[CIPHER_KEY_BYTES], nonce[12];
};

/* Before any other call. Returns 0, or -ENOSYS if OpenSSL does not offer the cipher. */
int cipher_init(void);
struct record_key cipher_key(struct key_schedule *schedule, uint64_t number);

/* These need no lock. Each returns whether it succeeded. The first writes the pieces' bytes and then the tag. */
bool cipher_seal(const struct record_key *key, const struct iovec *pieces, size_t count, void *sealed);
/* In place. After a failure the pieces hold bytes that nobody may use. */
bool cipher_open(const struct record_key *key, const struct iovec *pieces, size_t count, const void *tag);

#endif
