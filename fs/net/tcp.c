#include "fs/net/tcp.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/cluster/job.h"
#include "fs/loop/shortage.h"
#include "fs/net/stream.h"

#define MAX_STRANGERS 1024
#define MAX_BAD_PROOFS 3
#define RETRY_NS (20 * NS_PER_MS)

/* A connection that has not proved the secret yet. */
struct stranger {
	struct list link;
	int fd;
};

static struct {
	int listen_fd;
	const struct conn_ops *accepted_ops;
	struct list strangers;
	size_t nr_strangers, max_strangers;
	bool trusts_network;
} tcp = { .listen_fd = -1 };

int tcp_init(bool trusts_network)
{
	tcp.trusts_network = trusts_network;
	return trusts_network ? 0 : cipher_init();
}

bool tcp_encrypts(void)
{
	return !tcp.trusts_network;
}

/* Takes over `fd`. */
static struct conn *start(int fd, uint32_t node, const struct conn_ops *ops, const struct agreement *agreed)
{
	return stream_start(fd, &(struct conn){ .transport = &tcp_transport, .ops = ops, .node = node }, agreed);
}

static int open_socket(int family)
{
	int on = 1, fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return -errno;
	/* Accepted sockets inherit this. */
	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
	return fd;
}

static int dial(uint32_t node, struct agreement *agreed, int64_t deadline_ns)
{
	const struct job_node *peer = &job.nodes[node];
	int err = 0, fd;

	while (descriptors_make_room(fd = open_socket(peer->address.ss_family)))
		continue;
	if (fd < 0)
		return fd;
	if (connect(fd, (const struct sockaddr *)&peer->address, peer->address_len))
		err = errno == EINPROGRESS ? fiber_wait_fd(fd, POLLOUT, deadline_ns) : -errno;
	/* If the connection failed, the first send says why. */
	if (!err)
		err = handshake_call(fd, node, agreed, deadline_ns);
	if (err)
		close(fd);
	return err ? err : fd;
}

/* A node that is crowded with strangers drops the oldest, which may be us; and a proof may be changed on its way. */
static bool may_pass(int err, int *nr_bad_proofs)
{
	return err == -ECONNRESET || err == -EPIPE || (err == -EACCES && ++*nr_bad_proofs < MAX_BAD_PROOFS);
}

static struct conn *tcp_connect(uint32_t node, const struct conn_ops *ops, int64_t deadline_ns)
{
	struct agreement agreed = { .encrypts = tcp_encrypts() };
	struct conn *conn;
	int fd, nr_bad_proofs = 0;

	while (may_pass(fd = dial(node, &agreed, deadline_ns), &nr_bad_proofs) && awake_ns() < deadline_ns)
		fiber_sleep(RETRY_NS);
	if (fd < 0) {
		errno = -fd;
		return NULL;
	}
	conn = start(fd, node, ops, &agreed);
	if (conn)
		conn_get(conn);
	return conn;
}

static void greet(void *arg)
{
	struct stranger *stranger = arg;
	struct agreement agreed = { .encrypts = tcp_encrypts() };
	uint32_t node;

	if (handshake_answer(stranger->fd, &node, &agreed, awake_ns() + job.timeout_ns))
		close(stranger->fd);
	else
		start(stranger->fd, node, tcp.accepted_ops, &agreed);
	list_remove(&stranger->link);
	tcp.nr_strangers--;
	free(stranger);
}

static void admit(int fd)
{
	struct stranger *stranger = xcalloc(1, sizeof(*stranger));
	struct stranger *oldest = list_first(&tcp.strangers, struct stranger, link);

	if (oldest && tcp.nr_strangers >= tcp.max_strangers) {
		list_remove(&oldest->link);
		shutdown(oldest->fd, SHUT_RDWR);
	}
	stranger->fd = fd;
	list_append(&tcp.strangers, &stranger->link);
	tcp.nr_strangers++;
	fiber_spawn(greet, stranger);
}

static void accept_peers(void *arg)
{
	(void)arg;
	for (;;) {
		admit(accept_with_room(tcp.listen_fd));
		fiber_yield();
	}
}

int tcp_listen(struct sockaddr_storage *address, socklen_t address_len)
{
	struct sockaddr *name = (struct sockaddr *)address;
	int err, fd = open_socket(address->ss_family);

	if (fd < 0)
		return fd;
	if (bind(fd, name, address_len) || listen(fd, SOMAXCONN) || getsockname(fd, name, &address_len)) {
		err = -errno;
		close(fd);
		return err;
	}
	tcp.listen_fd = fd;
	return 0;
}

static int tcp_accept_start(const struct conn_ops *ops)
{
	struct rlimit files;

	if (tcp.listen_fd < 0)
		return -ENOTCONN;
	if (getrlimit(RLIMIT_NOFILE, &files))
		return -errno;
	tcp.max_strangers = MIN(MAX_STRANGERS, files.rlim_cur / 4);
	tcp.accepted_ops = ops;
	fiber_spawn(accept_peers, NULL);
	return 0;
}

const struct transport tcp_transport = { tcp_connect, tcp_accept_start, stream_send, stream_shut, stream_free };
