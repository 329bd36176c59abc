#include "fs/net/tcp.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#include "fs/base/log.h"
#include "fs/job/job.h"
#include "fs/net/handshake.h"

/* Up to this many bytes, a copy is cheaper than another system call, or than giving up the node lock. */
#define SMALL_BYTES (16 * KIB)
#define MAX_STRANGERS 1024
#define RETRY_NS (20 * NS_PER_MS)

enum piece {
	PIECE_HEADER,
	PIECE_FIXED,
	PIECE_PAYLOAD,
};

struct conn {
	struct watch watch;
	const struct conn_ops *ops;
	uint32_t node;
	unsigned int refs;
	bool broken, heard;
	struct gate sending;
	struct waitq writable;
	/* The message that is arriving: which piece, where its next byte goes, and how many are missing. */
	struct message_header header;
	struct landing landing;
	enum piece piece;
	char *at;
	size_t missing;
};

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
	uint64_t nr_connections;
} tcp = { .listen_fd = -1 };

void conn_get(struct conn *conn)
{
	conn->refs++;
}

void conn_put(struct conn *conn)
{
	if (--conn->refs)
		return;
	close(conn->watch.fd);
	free(conn);
	tcp.nr_connections--;
}

uint32_t conn_node(const struct conn *conn)
{
	return conn->node;
}

bool conn_heard(struct conn *conn)
{
	bool heard = conn->heard;

	conn->heard = false;
	return heard;
}

bool conn_is_broken(const struct conn *conn)
{
	return conn->broken;
}

uint64_t tcp_nr_connections(void)
{
	return tcp.nr_connections;
}

static void finish_break(void *arg)
{
	struct conn *conn = arg;

	watch_remove(&conn->watch);
	conn->ops->closed(conn, conn->landing.owner);
	conn_put(conn);
}

void conn_break(struct conn *conn)
{
	if (conn->broken)
		return;
	conn->broken = true;
	watch_stop(&conn->watch);
	shutdown(conn->watch.fd, SHUT_RDWR);
	waitq_wake_all(&conn->writable);
	fiber_spawn(finish_break, conn);
}

static void expect(struct conn *conn, enum piece piece, void *at, size_t len)
{
	conn->piece = piece;
	conn->at = at;
	conn->missing = len;
}

/* Notes that `len` more bytes are in place, and moves on past each piece that is whole. */
static void advance(struct conn *conn, size_t len)
{
	conn->at += len;
	conn->missing -= len;
	while (!conn->missing && !conn->broken) {
		void *owner = conn->landing.owner;

		if (conn->piece == PIECE_FIXED) {
			expect(conn, PIECE_PAYLOAD, conn->landing.payload, conn->header.payload_len);
		} else if (conn->piece == PIECE_PAYLOAD) {
			conn->landing.owner = NULL;
			conn->ops->arrived(conn, &conn->header, owner);
			expect(conn, PIECE_HEADER, &conn->header, sizeof(conn->header));
		} else if (conn->ops->arriving(conn, &conn->header, &conn->landing)) {
			expect(conn, PIECE_FIXED, conn->landing.fixed, conn->header.fixed_len);
		} else {
			log_error("node %u sent a bad message (operation %u)", conn->node, conn->header.op);
			conn_break(conn);
		}
	}
}

static ssize_t receive_small(struct conn *conn)
{
	static char bytes[SMALL_BYTES];
	ssize_t got = recv(conn->watch.fd, bytes, sizeof(bytes), 0);

	for (ssize_t used = 0; used < got && !conn->broken;) {
		size_t len = MIN((size_t)(got - used), conn->missing);

		memcpy(conn->at, bytes + used, len);
		used += (ssize_t)len;
		advance(conn, len);
	}
	return got;
}

static ssize_t receive_large(struct conn *conn)
{
	ssize_t got;

	loop_hold_begin();
	got = recv(conn->watch.fd, conn->at, conn->missing, 0);
	loop_hold_end();
	if (got > 0)
		advance(conn, (size_t)got);
	return got;
}

static void on_event(struct watch *watch, uint32_t events)
{
	struct conn *conn = container_of(watch, struct conn, watch);
	ssize_t got;

	if (events & EPOLLOUT) {
		watch_change(watch, EPOLLIN);
		waitq_wake_all(&conn->writable);
	}
	if (events == EPOLLOUT)
		return;
	got = conn->missing >= SMALL_BYTES ? receive_large(conn) : receive_small(conn);
	if (got > 0)
		conn->heard = true;
	else if (!got || errno != EAGAIN)
		conn_break(conn);
}

static void skip_sent(struct msghdr *message, size_t sent)
{
	for (; message->msg_iovlen && sent >= message->msg_iov->iov_len; message->msg_iovlen--)
		sent -= message->msg_iov++->iov_len;
	if (message->msg_iovlen) {
		message->msg_iov->iov_base = (char *)message->msg_iov->iov_base + sent;
		message->msg_iov->iov_len -= sent;
	}
}

void conn_send(struct conn *conn, const struct message_header *header, const void *fixed, const void *payload)
{
	struct iovec pieces[] = {
		{ (void *)header, sizeof(*header) },
		{ (void *)fixed, header->fixed_len },
		{ (void *)payload, header->payload_len },
	};
	struct msghdr message = { .msg_iov = pieces, .msg_iovlen = ARRAY_SIZE(pieces) };
	bool large = header->payload_len > SMALL_BYTES;
	int fd = conn->watch.fd;

	gate_lock(&conn->sending);
	while (message.msg_iovlen && !conn->broken) {
		ssize_t sent;

		if (large)
			loop_leave(LEAVE_BRIEF);
		sent = sendmsg(fd, &message, MSG_NOSIGNAL);
		if (large)
			loop_enter();
		if (sent >= 0) {
			skip_sent(&message, (size_t)sent);
		} else if (errno != EAGAIN) {
			conn_break(conn);
		} else if (!conn->broken) {
			watch_change(&conn->watch, EPOLLIN | EPOLLOUT);
			waitq_wait(&conn->writable, NO_DEADLINE);
		}
	}
	gate_unlock(&conn->sending);
}

/* Takes over `fd`. The connection holds a reference to itself until it breaks. */
static struct conn *conn_start(int fd, uint32_t node, const struct conn_ops *ops)
{
	struct conn *conn = xcalloc(1, sizeof(*conn));

	conn->ops = ops;
	conn->node = node;
	conn->refs = 1;
	expect(conn, PIECE_HEADER, &conn->header, sizeof(conn->header));
	if (watch_add(&conn->watch, fd, EPOLLIN, on_event)) {
		close(fd);
		free(conn);
		return NULL;
	}
	tcp.nr_connections++;
	return conn;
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

static int dial(uint32_t node, int64_t deadline_ns)
{
	const struct job_node *peer = &job.nodes[node];
	int err = 0, fd = open_socket(peer->address.ss_family);

	if (fd < 0)
		return fd;
	if (connect(fd, (const struct sockaddr *)&peer->address, peer->address_len))
		err = errno == EINPROGRESS ? fiber_wait_fd(fd, POLLOUT, deadline_ns) : -errno;
	/* If the connection failed, the first send says why. */
	if (!err)
		err = handshake_call(fd, node, deadline_ns);
	if (err)
		close(fd);
	return err ? err : fd;
}

struct conn *tcp_connect(uint32_t node, const struct conn_ops *ops, int64_t deadline_ns)
{
	struct conn *conn;
	int fd;

	/* A node that is crowded with strangers drops the oldest, and that may have been us. */
	while (((fd = dial(node, deadline_ns)) == -ECONNRESET || fd == -EPIPE) && monotonic_ns() < deadline_ns)
		fiber_sleep(RETRY_NS);
	if (fd < 0) {
		errno = -fd;
		return NULL;
	}
	conn = conn_start(fd, node, ops);
	if (conn)
		conn_get(conn);
	return conn;
}

static void greet(void *arg)
{
	struct stranger *stranger = arg;
	uint32_t node;

	if (handshake_answer(stranger->fd, &node, monotonic_ns() + job.timeout_ns))
		close(stranger->fd);
	else
		conn_start(stranger->fd, node, tcp.accepted_ops);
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
		int fd = accept4(tcp.listen_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

		if (fd >= 0) {
			admit(fd);
			fiber_yield();
		} else if (errno != EAGAIN || fiber_wait_fd(tcp.listen_fd, POLLIN, NO_DEADLINE)) {
			fiber_sleep(RETRY_NS);
		}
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

int tcp_accept_start(const struct conn_ops *ops)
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
