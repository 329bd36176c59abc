#include "fs/net/handshake.h"

#include <poll.h>
#include <sodium.h>

#include "fs/base/log.h"
#include "fs/base/loop.h"
#include "fs/job/job.h"
#include "fs/net/protocol.h"

_Static_assert(JOB_SECRET_BYTES == crypto_auth_KEYBYTES, "the secret is the MAC's key");

/* This layout is the same in every protocol version. Another byte order shows as another version. */
struct hello {
	uint8_t nonce[32];
	uint32_t version, from, to, unused;
};

struct proof {
	uint8_t mac[crypto_auth_BYTES];
};

/* What a proof covers. The role keeps one side's proof from serving as the other's. */
struct transcript {
	struct hello caller, answerer;
	uint64_t role;
};

enum {
	ROLE_CALLER = 1,
	ROLE_ANSWERER,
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

static int send_hello(int fd, struct hello *hello, uint32_t to, int64_t deadline_ns)
{
	*hello = (struct hello){ .version = PROTOCOL_VERSION, .from = job.self, .to = to };
	randombytes_buf(hello->nonce, sizeof(hello->nonce));
	return transfer(fd, hello, sizeof(*hello), POLLOUT, deadline_ns);
}

static int send_proof(int fd, struct transcript *said, uint64_t role, int64_t deadline_ns)
{
	struct proof proof;

	said->role = role;
	crypto_auth(proof.mac, (const uint8_t *)said, sizeof(*said), job.secret);
	return transfer(fd, &proof, sizeof(proof), POLLOUT, deadline_ns);
}

static int check_proof(int fd, struct transcript *said, uint64_t role, int64_t deadline_ns)
{
	struct proof proof;
	int err = transfer(fd, &proof, sizeof(proof), POLLIN, deadline_ns);

	said->role = role;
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

int handshake_call(int fd, uint32_t node, int64_t deadline_ns)
{
	struct transcript said;
	int err = send_hello(fd, &said.caller, node, deadline_ns);

	if (!err)
		err = transfer(fd, &said.answerer, sizeof(said.answerer), POLLIN, deadline_ns);
	if (!err)
		err = send_proof(fd, &said, ROLE_CALLER, deadline_ns);
	if (!err)
		err = check_proof(fd, &said, ROLE_ANSWERER, deadline_ns);
	if (!err)
		err = check_version(&said.answerer);
	return !err && said.answerer.from != node ? -EACCES : err;
}

int handshake_answer(int fd, uint32_t *node, int64_t deadline_ns)
{
	struct transcript said;
	int err = transfer(fd, &said.caller, sizeof(said.caller), POLLIN, deadline_ns);

	if (!err)
		err = send_hello(fd, &said.answerer, NO_NODE, deadline_ns);
	if (!err)
		err = check_proof(fd, &said, ROLE_CALLER, deadline_ns);
	if (!err)
		err = send_proof(fd, &said, ROLE_ANSWERER, deadline_ns);
	if (!err)
		err = check_version(&said.caller);
	if (err)
		return err;
	*node = said.caller.from;
	return said.caller.to == job.self && *node < job.nr_nodes ? 0 : -EACCES;
}
