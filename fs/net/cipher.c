#include "fs/net/cipher.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <sodium.h>
#include <string.h>

/* With records of up to 4 MiB, that is less than the 2^24.5 records of 16 KiB that TLS 1.3 allows a key. */
#define RECORDS_PER_KEY 65536

_Static_assert(CIPHER_KEY_BYTES == crypto_kdf_KEYBYTES, "keys are derived from the secret");

/* Making a context costs more than a small record, so each thread keeps one. Not inlined, since fibers change threads.
 */
static __attribute__((noinline)) EVP_CIPHER_CTX *thread_context(void)
{
	static _Thread_local EVP_CIPHER_CTX *context;

	if (!context && (context = EVP_CIPHER_CTX_new()) &&
	    !EVP_CipherInit_ex(context, EVP_aes_256_gcm(), NULL, NULL, NULL, 1)) {
		EVP_CIPHER_CTX_free(context);
		context = NULL;
	}
	return context;
}

int cipher_init(void)
{
	/* Other threads may still be in the library while the process exits. */
	return OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT | OPENSSL_INIT_NO_LOAD_CRYPTO_STRINGS, NULL) &&
			       thread_context()
		       ? 0
		       : -ENOSYS;
}

struct record_key cipher_key(struct key_schedule *schedule, uint64_t number)
{
	const uint64_t epoch = number / RECORDS_PER_KEY + 1;
	struct record_key key = { 0 };

	if (schedule->epoch != epoch)
		crypto_kdf_derive_from_key(schedule->key, sizeof(schedule->key), epoch, "stagefs1", schedule->secret);
	schedule->epoch = epoch;
	memcpy(key.key, schedule->key, sizeof(key.key));
	memcpy(key.nonce, &number, sizeof(number));
	return key;
}

static EVP_CIPHER_CTX *begin(const struct record_key *key, bool seals)
{
	EVP_CIPHER_CTX *context = thread_context();

	return context && EVP_CipherInit_ex(context, NULL, NULL, key->key, key->nonce, seals) ? context : NULL;
}

static bool apply(EVP_CIPHER_CTX *context, const struct iovec *piece, void *to)
{
	int len;

	return !piece->iov_len || EVP_CipherUpdate(context, to, &len, piece->iov_base, (int)piece->iov_len) > 0;
}

bool cipher_seal(const struct record_key *key, const struct iovec *pieces, size_t count, void *sealed)
{
	EVP_CIPHER_CTX *context = begin(key, true);
	uint8_t *at = sealed;
	int len;

	for (size_t i = 0; context && i < count; at += pieces[i++].iov_len)
		if (!apply(context, &pieces[i], at))
			return false;
	return context && EVP_CipherFinal_ex(context, at, &len) > 0 &&
	       EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_GET_TAG, CIPHER_TAG_BYTES, at) > 0;
}

bool cipher_open(const struct record_key *key, const struct iovec *pieces, size_t count, const void *tag)
{
	EVP_CIPHER_CTX *context = begin(key, false);
	uint8_t none[1];
	int len;

	for (size_t i = 0; context && i < count; i++)
		if (!apply(context, &pieces[i], pieces[i].iov_base))
			return false;
	return context && EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_SET_TAG, CIPHER_TAG_BYTES, (void *)tag) > 0 &&
	       EVP_CipherFinal_ex(context, none, &len) > 0;
}
