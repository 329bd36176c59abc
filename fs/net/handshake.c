#include "fs/net/handshake.h"

#include <poll.h>
#include <sodium.h>

#include "fs/base/log.h"
#include "fs/cluster/job.h"
#include "fs/loop/loop.h"
#include "fs/net/op.h"

_Static_assert(JOB_SECRET_BYTES == crypto_auth_KEYBYTES, "the secret is the MAC's key");
_Static_assert(CIPHER_KEY_BYTES == crypto_auth_BYTES, "a MAC serves as a key");

/* This layout is the same in every protocol version. Another byte order shows as another version. */
struct hello {
	uint8_t nonce[32];
	uint32_t version, from, to, encrypts;
};

struct proof {
	uint8_t mac[crypto_auth_BYTES];
};

/* What a proof or a key covers. The purpose keeps each from serving as another. */
struct transcript {
	struct hello caller, answerer;
	uint64_t purpose;
};

enum {
	CALLER_PROOF = 1,
	ANSWERER_PROOF,
	CALLER_HEADS,
	CALLER_BODIES,
	ANSWERER_HEADS,
	ANSWERER_BODIES,
};

static int transfer(int fd, void *data, size_t len, short direction, int64_t deadline_ns)
{
	for (char *at = data; len;) {
		ssize_t done = direction == POLLOUT ? send(fd, at, len, MSG_NOSIGNAL) : recv(fd, at, len, 0);
		int err;

		if (done > 0) {
			at += done;
			len -= (size_t)done;
			continue;
		}
		if (!done)
			return -ECONNRESET;
		err = errno == EAGAIN ? fiber_wait_fd(fd, direction, deadline_ns) : -errno;
		if (err)
			return err;
	}
	return 0;
}

static int send_hello(int fd, struct hello *hello, uint32_t to, bool encrypts, int64_t deadline_ns)
{
	*hello = (struct hello){ .version = PROTOCOL_VERSION, .from = job.self, .to = to, .encrypts = encrypts };
	randombytes_buf(hello->nonce, sizeof(hello->nonce));
	return transfer(fd, hello, sizeof(*hello), POLLOUT, deadline_ns);
}

static void compute_mac(struct transcript *said, uint64_t purpose, uint8_t *mac)
{
	said->purpose = purpose;
	crypto_auth(mac, (const uint8_t *)said, sizeof(*said), job.secret);
}

static int send_proof(int fd, struct transcript *said, uint64_t purpose, int64_t deadline_ns)
{
	struct proof proof;

	compute_mac(said, purpose, proof.mac);
	return transfer(fd, &proof, sizeof(proof), POLLOUT, deadline_ns);
}

static int check_proof(int fd, struct transcript *said, uint64_t purpose, int64_t deadline_ns)
{
	struct proof proof;
	int err = transfer(fd, &proof, sizeof(proof), POLLIN, deadline_ns);

	said->purpose = purpose;
	if (!err && crypto_auth_verify(proof.mac, (const uint8_t *)said, sizeof(*said), job.secret))
		return -EACCES;
	return err;
}

static int check_version(const struct hello *hello)
{
	if (hello->version == PROTOCOL_VERSION)
		return 0;
	log_error("a peer speaks protocol version %u, and this node %u; install one release of StageFS on all nodes",
		  hello->version, PROTOCOL_VERSION);
	return -EPROTONOSUPPORT;
}

static void agree(struct transcript *said, bool is_caller, struct agreement *agreed)
{
	struct direction_keys *callers = is_caller ? &agreed->out : &agreed->in;
	struct direction_keys *answerers = is_caller ? &agreed->in : &agreed->out;

	*agreed = (struct agreement){ .encrypts = said->caller.encrypts || said->answerer.encrypts };
	compute_mac(said, CALLER_HEADS, callers->heads.secret);
	compute_mac(said, CALLER_BODIES, callers->bodies.secret);
	compute_mac(said, ANSWERER_HEADS, answerers->heads.secret);
	compute_mac(said, ANSWERER_BODIES, answerers->bodies.secret);
}

int handshake_call(int fd, uint32_t node, struct agreement *agreed, int64_t deadline_ns)
{
	struct transcript said;
	int err = send_hello(fd, &said.caller, node, agreed->encrypts, deadline_ns);

	if (!err)
		err = transfer(fd, &said.answerer, sizeof(said.answerer), POLLIN, deadline_ns);
	if (!err)
		err = send_proof(fd, &said, CALLER_PROOF, deadline_ns);
	if (!err)
		err = check_proof(fd, &said, ANSWERER_PROOF, deadline_ns);
	if (!err)
		err = check_version(&said.answerer);
	if (err)
		return err;
	agree(&said, true, agreed);
	return said.answerer.from == node ? 0 : -EACCES;
}

int handshake_answer(int fd, uint32_t *node, struct agreement *agreed, int64_t deadline_ns)
{
	struct transcript said;
	int err = transfer(fd, &said.caller, sizeof(said.caller), POLLIN, deadline_ns);

	if (!err)
		err = send_hello(fd, &said.answerer, NO_NODE, agreed->encrypts, deadline_ns);
	if (!err)
		err = check_proof(fd, &said, CALLER_PROOF, deadline_ns);
	if (!err)
		err = send_proof(fd, &said, ANSWERER_PROOF, deadline_ns);
	if (!err)
		err = check_version(&said.caller);
	if (err)
		return err;
	agree(&said, false, agreed);
	*node = said.caller.from;
	return said.caller.to == job.self && *node < job.nr_nodes ? 0 : -EACCES;
}
