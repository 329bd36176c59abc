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

struct stream {
	struct conn conn;
	struct watch watch;
	struct gate sending;
	struct waitq writable;
	/* The message that is arriving: which piece, where its next byte goes, and how many are missing. */
	struct message_header header;
	struct landing landing;
	enum piece piece;
	char *at;
	size_t missing;
	/* While its payload waits for room, nothing is read, and what had been read beyond the header is kept here. */
	bool stalled;
	char *held;
	size_t held_len;
	struct waitq resumed;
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

static struct stream *stream_of(struct conn *conn)
{
	return container_of(conn, struct stream, conn);
}

static void stream_free(struct conn *conn)
{
	struct stream *stream = stream_of(conn);

	close(stream->watch.fd);
	free(stream);
	tcp.nr_connections--;
}

bool tcp_peer_has_left(struct conn *conn)
{
	struct pollfd end = { .fd = stream_of(conn)->watch.fd, .events = POLLRDHUP };

	return poll(&end, 1, 0) > 0;
}

uint64_t tcp_nr_connections(void)
{
	return tcp.nr_connections;
}

static void finish_break(void *arg)
{
	struct stream *stream = arg;

	watch_remove(&stream->watch);
	while (stream->stalled)
		waitq_wait(&stream->resumed, NO_DEADLINE);
	stream->conn.ops->closed(&stream->conn, stream->landing.owner);
	conn_put(&stream->conn);
}

static void stream_shut(struct conn *conn)
{
	struct stream *stream = stream_of(conn);

	watch_stop(&stream->watch);
	shutdown(stream->watch.fd, SHUT_RDWR);
	waitq_wake_all(&stream->writable);
	fiber_spawn(finish_break, stream);
}

static void expect(struct stream *stream, enum piece piece, void *at, size_t len)
{
	stream->piece = piece;
	stream->at = at;
	stream->missing = len;
}

static void set_watch(struct stream *stream)
{
	watch_change(&stream->watch,
		     (stream->stalled ? 0 : EPOLLIN) | (list_empty(&stream->writable.waiters) ? 0 : EPOLLOUT));
}

static void take_header(struct stream *stream, bool may_wait)
{
	int err = stream->conn.ops->arriving(&stream->conn, &stream->header, &stream->landing, may_wait);

	stream->stalled = err == -EAGAIN;
	if (!err) {
		expect(stream, PIECE_FIXED, stream->landing.fixed, stream->header.fixed_len);
	} else if (!stream->stalled) {
		log_error("node %u sent a bad message (operation %u)", stream->conn.node, stream->header.op);
		conn_break(&stream->conn);
	}
}

static bool is_flowing(const struct stream *stream)
{
	return !stream->conn.broken && !stream->stalled;
}

/* Notes that `len` more bytes are in place, and moves on past each piece that is whole. */
static void advance(struct stream *stream, size_t len)
{
	stream->at += len;
	stream->missing -= len;
	while (!stream->missing && is_flowing(stream)) {
		void *owner = stream->landing.owner;

		if (stream->piece == PIECE_FIXED) {
			expect(stream, PIECE_PAYLOAD, stream->landing.payload, stream->header.payload_len);
		} else if (stream->piece == PIECE_PAYLOAD) {
			stream->landing.owner = NULL;
			stream->conn.ops->arrived(&stream->conn, &stream->header, owner);
			expect(stream, PIECE_HEADER, &stream->header, sizeof(stream->header));
		} else {
			take_header(stream, false);
		}
	}
}

/* Returns how many of the bytes it took. */
static size_t consume(struct stream *stream, const char *bytes, size_t count)
{
	size_t used = 0;

	while (used < count && is_flowing(stream)) {
		size_t len = MIN(count - used, stream->missing);

		memcpy(stream->at, bytes + used, len);
		used += len;
		advance(stream, len);
	}
	return used;
}

_Static_assert(SMALL_BYTES <= CONN_PROMPT_BYTES, "what is held ends within the message that stalled");

static void await_room(void *arg)
{
	struct stream *stream = arg;

	take_header(stream, true);
	consume(stream, stream->held, stream->held_len);
	free(stream->held);
	set_watch(stream);
	waitq_wake_all(&stream->resumed);
}

static ssize_t receive_small(struct stream *stream)
{
	static char bytes[SMALL_BYTES];
	ssize_t got = recv(stream->watch.fd, bytes, sizeof(bytes), 0);
	size_t used = got > 0 ? consume(stream, bytes, (size_t)got) : 0;

	if (got > 0 && stream->stalled) {
		stream->held_len = (size_t)got - used;
		stream->held = memcpy(xmalloc(stream->held_len + 1), bytes + used, stream->held_len);
		set_watch(stream);
		fiber_spawn(await_room, stream);
	}
	return got;
}

static ssize_t receive_large(struct stream *stream)
{
	ssize_t got;

	loop_hold_begin();
	got = recv(stream->watch.fd, stream->at, stream->missing, 0);
	loop_hold_end();
	if (got > 0)
		advance(stream, (size_t)got);
	return got;
}

static void on_event(struct watch *watch, uint32_t events)
{
	struct stream *stream = container_of(watch, struct stream, watch);
	ssize_t got;

	if (events & EPOLLOUT) {
		waitq_wake_all(&stream->writable);
		set_watch(stream);
	}
	if (events == EPOLLOUT)
		return;
	if (stream->stalled) {
		if (events & (EPOLLERR | EPOLLHUP))
			conn_break(&stream->conn);
		return;
	}
	got = stream->missing >= SMALL_BYTES ? receive_large(stream) : receive_small(stream);
	if (got > 0)
		stream->conn.heard = true;
	else if (!got || errno != EAGAIN)
		conn_break(&stream->conn);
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

static void stream_send(struct conn *conn, const struct message_header *header, const void *fixed, const void *payload)
{
	struct stream *stream = stream_of(conn);
	struct iovec pieces[] = {
		{ (void *)header, sizeof(*header) },
		{ (void *)fixed, header->fixed_len },
		{ (void *)payload, header->payload_len },
	};
	struct msghdr message = { .msg_iov = pieces, .msg_iovlen = ARRAY_SIZE(pieces) };
	bool large = header->payload_len > SMALL_BYTES;
	int fd = stream->watch.fd;

	gate_lock(&stream->sending);
	while (message.msg_iovlen && !stream->conn.broken) {
		ssize_t sent;

		if (large)
			loop_leave(LEAVE_BRIEF);
		sent = sendmsg(fd, &message, MSG_NOSIGNAL);
		if (large)
			loop_enter();
		if (sent >= 0) {
			skip_sent(&message, (size_t)sent);
		} else if (errno != EAGAIN) {
			conn_break(&stream->conn);
		} else if (!stream->conn.broken) {
			watch_change(&stream->watch, (stream->stalled ? 0 : EPOLLIN) | EPOLLOUT);
			waitq_wait(&stream->writable, NO_DEADLINE);
		}
	}
	gate_unlock(&stream->sending);
}

/* Takes over `fd`. The connection holds a reference to itself until it breaks. */
static struct conn *stream_start(int fd, uint32_t node, const struct conn_ops *ops)
{
	struct stream *stream = xcalloc(1, sizeof(*stream));

	stream->conn = (struct conn){ .transport = &tcp_transport, .ops = ops, .node = node, .refs = 1 };
	expect(stream, PIECE_HEADER, &stream->header, sizeof(stream->header));
	if (watch_add(&stream->watch, fd, EPOLLIN, on_event)) {
		close(fd);
		free(stream);
		return NULL;
	}
	tcp.nr_connections++;
	return &stream->conn;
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

static struct conn *stream_connect(uint32_t node, const struct conn_ops *ops, int64_t deadline_ns)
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
	conn = stream_start(fd, node, ops);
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
		stream_start(stranger->fd, node, tcp.accepted_ops);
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

static int stream_accept_start(const struct conn_ops *ops)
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

const struct transport tcp_transport = { stream_connect, stream_accept_start, stream_send, stream_shut, stream_free };
