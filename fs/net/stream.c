/*
 * In clear, a message is its header, its fixed part and its payload.
 *
 * Encrypted, it is two records. The head holds the header and the number of the body; the body holds the rest. Heads
 * are numbered by their place in the stream, so one that is changed, repeated, moved or left out does not open, and no
 * length is believed before it is authentic. Bodies are numbered as they are sealed, so that large ones can be sealed
 * and opened side by side, outside the node lock. Nothing of a message is handed on before both records have opened.
 */
#include "fs/net/stream.h"

#include <poll.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "fs/base/log.h"
#include "fs/loop/buffer.h"

/* Up to this many bytes, a copy or the cipher is cheaper than another system call, or than giving up the node lock. */
#define SMALL_BYTES (16 * KIB)
/* How many large bodies of one connection are being sealed or wait, sealed, for the socket. */
#define MAX_SEALED 4

enum piece {
	PIECE_HEAD,
	PIECE_FIXED,
	PIECE_PAYLOAD,
	PIECE_TAG,
};

/* In clear, only the header is sent. */
struct head {
	struct message_header header;
	uint64_t body_number;
	uint8_t tag[CIPHER_TAG_BYTES];
};

struct arrival {
	struct stream *stream;
	struct head head;
	struct destination destination;
	uint8_t tag[CIPHER_TAG_BYTES];
};

struct stream {
	struct conn conn;
	struct watch watch;
	struct agreement agreed;
	uint64_t heads_sent, bodies_sealed, heads_received;
	struct mutex sending;
	struct waitq writable;
	unsigned int nr_sealed, nr_opening; /* large bodies */
	struct waitq seal_sent;
	/* The message that is arriving: which piece, where its next byte goes, and how many are missing. */
	struct arrival arrival;
	enum piece piece;
	char *at;
	size_t missing;
	/* While its payload waits for room, nothing is read, and what had been read beyond the head is kept here. */
	bool stalled;
	char *held;
	size_t held_len;
	struct waitq settled; /* a stall has ended, or a body is opened */
};

static uint64_t nr_streams, nr_started;

static struct stream *stream_of(struct conn *conn)
{
	return container_of(conn, struct stream, conn);
}

void stream_free(struct conn *conn)
{
	struct stream *stream = stream_of(conn);

	close(stream->watch.fd);
	sodium_memzero(&stream->agreed, sizeof(stream->agreed));
	free(stream);
	nr_streams--;
}

bool stream_peer_has_left(struct conn *conn)
{
	struct pollfd end = { .fd = stream_of(conn)->watch.fd, .events = POLLRDHUP };

	return poll(&end, 1, 0) > 0;
}

uint64_t stream_count(void)
{
	return nr_streams;
}

uint64_t stream_count_started(void)
{
	return nr_started;
}

static bool is_large(const struct message_header *header)
{
	return header->payload_len > SMALL_BYTES;
}

/* Bytes that are not authentic must not stay in a caller's buffer. */
static void abandon(const struct arrival *arrival)
{
	struct conn *conn = &arrival->stream->conn;

	if (arrival->head.header.payload_len)
		memset(arrival->destination.payload, 0, arrival->head.header.payload_len);
	conn->ops->abandoned(conn, arrival->destination.owner);
}

static void finish_break(void *arg)
{
	struct stream *stream = arg;

	watch_remove(&stream->watch);
	while (stream->stalled || stream->nr_opening)
		waitq_wait(&stream->settled, NO_DEADLINE);
	if (stream->piece != PIECE_HEAD)
		abandon(&stream->arrival);
	stream->conn.ops->closed(&stream->conn);
	conn_put(&stream->conn);
}

void stream_shut(struct conn *conn)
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

/* Receiving */

static void expect_head(struct stream *stream)
{
	expect(stream, PIECE_HEAD, &stream->arrival.head,
	       stream->agreed.encrypts ? sizeof(struct head) : sizeof(struct message_header));
}

static void refuse_forgery(struct stream *stream)
{
	if (!stream->conn.broken)
		log_error("a message from node %u was changed on its way; ending that connection", stream->conn.node);
	conn_break(&stream->conn);
}

static void take_header(struct stream *stream, bool may_wait)
{
	struct arrival *arrival = &stream->arrival;
	const struct message_header *header = &arrival->head.header;
	int err = stream->conn.ops->arriving(&stream->conn, header, &arrival->destination, may_wait);

	stream->stalled = err == -EAGAIN;
	if (!err) {
		expect(stream, PIECE_FIXED, arrival->destination.fixed, header->fixed_len);
	} else if (!stream->stalled) {
		log_error("node %u sent a bad message (operation %u)", stream->conn.node, header->op);
		conn_break(&stream->conn);
	}
}

static bool open_head(struct stream *stream)
{
	struct head *head = &stream->arrival.head;
	const struct record_key key = cipher_key(&stream->agreed.in.heads, stream->heads_received++);

	return cipher_open(&key, &(struct iovec){ head, offsetof(struct head, tag) }, 1, head->tag);
}

static bool open_body(const struct arrival *arrival)
{
	const struct message_header *header = &arrival->head.header;
	const struct record_key key = cipher_key(&arrival->stream->agreed.in.bodies, arrival->head.body_number);
	const struct iovec pieces[] = {
		{ arrival->destination.fixed, header->fixed_len },
		{ arrival->destination.payload, header->payload_len },
	};
	bool authentic;

	if (is_large(header))
		blocking_begin(BLOCKING_COPY);
	authentic = cipher_open(&key, pieces, ARRAY_SIZE(pieces), arrival->tag);
	if (is_large(header))
		blocking_end();
	return authentic;
}

/* Waits if the body is large and encrypted. */
static void deliver(const struct arrival *arrival)
{
	struct stream *stream = arrival->stream;

	if (!stream->agreed.encrypts || open_body(arrival)) {
		stream->conn.ops->arrived(&stream->conn, &arrival->head.header, arrival->destination.owner);
	} else {
		refuse_forgery(stream);
		abandon(arrival);
	}
}

static void deliver_large(void *arg)
{
	struct arrival *arrival = arg;

	deliver(arrival);
	arrival->stream->nr_opening--;
	waitq_wake_all(&arrival->stream->settled);
	free(arrival);
}

static void take_body(struct stream *stream)
{
	const struct arrival *arrival = &stream->arrival;

	if (stream->agreed.encrypts && is_large(&arrival->head.header)) {
		stream->nr_opening++;
		fiber_spawn(deliver_large, memcpy(xmalloc(sizeof(*arrival)), arrival, sizeof(*arrival)));
	} else {
		deliver(arrival);
	}
	expect_head(stream);
}

static bool is_flowing(const struct stream *stream)
{
	return !stream->conn.broken && !stream->stalled;
}

/* Notes that `len` more bytes are in place, and moves on past each piece that is whole. */
static void advance(struct stream *stream, size_t len)
{
	struct arrival *arrival = &stream->arrival;

	stream->at += len;
	stream->missing -= len;
	while (!stream->missing && is_flowing(stream)) {
		if (stream->piece == PIECE_FIXED)
			expect(stream, PIECE_PAYLOAD, arrival->destination.payload, arrival->head.header.payload_len);
		else if (stream->piece == PIECE_PAYLOAD)
			expect(stream, PIECE_TAG, arrival->tag, stream->agreed.encrypts ? sizeof(arrival->tag) : 0);
		else if (stream->piece == PIECE_TAG)
			take_body(stream);
		else if (!stream->agreed.encrypts || open_head(stream))
			take_header(stream, false);
		else
			refuse_forgery(stream);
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
	waitq_wake_all(&stream->settled);
}

static ssize_t receive(const struct stream *stream, void *to, size_t len)
{
	ssize_t got;

	loop_hold_begin();
	got = recv(stream->watch.fd, to, len, 0);
	loop_hold_end();
	loop_count_copied((size_t)MAX(got, 0));
	return got;
}

static ssize_t receive_small(struct stream *stream)
{
	char bytes[SMALL_BYTES];
	const ssize_t got = receive(stream, bytes, sizeof(bytes));
	const size_t used = got > 0 ? consume(stream, bytes, (size_t)got) : 0;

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
	const ssize_t got = receive(stream, stream->at, stream->missing);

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

/* Sending */

static void skip_sent(struct msghdr *message, size_t sent)
{
	for (; message->msg_iovlen && sent >= message->msg_iov->iov_len; message->msg_iovlen--)
		sent -= message->msg_iov++->iov_len;
	if (message->msg_iovlen) {
		message->msg_iov->iov_base = (char *)message->msg_iov->iov_base + sent;
		message->msg_iov->iov_len -= sent;
	}
}

/* The caller holds `sending`. */
static void send_pieces(struct stream *stream, struct iovec *pieces, size_t count)
{
	struct msghdr message = { .msg_iov = pieces, .msg_iovlen = count };
	int fd = stream->watch.fd;

	while (message.msg_iovlen && !stream->conn.broken) {
		ssize_t sent;

		blocking_begin(LEAVE_SEND);
		sent = sendmsg(fd, &message, MSG_NOSIGNAL);
		blocking_end();
		if (sent >= 0) {
			loop_count_copied((size_t)sent);
			skip_sent(&message, (size_t)sent);
		} else if (errno != EAGAIN) {
			conn_break(&stream->conn);
		} else if (!stream->conn.broken) {
			watch_change(&stream->watch, (stream->stalled ? 0 : EPOLLIN) | EPOLLOUT);
			waitq_wait(&stream->writable, NO_DEADLINE);
		}
	}
}

static void send_clear(struct stream *stream, const struct message_header *header, const struct iovec *body)
{
	struct iovec pieces[] = { { (void *)header, sizeof(*header) }, body[0], body[1] };

	mutex_lock(&stream->sending);
	send_pieces(stream, pieces, ARRAY_SIZE(pieces));
	mutex_unlock(&stream->sending);
}

static bool seal_body(struct stream *stream, const struct head *head, const struct iovec *body, void *sealed)
{
	const struct record_key key = cipher_key(&stream->agreed.out.bodies, head->body_number);
	bool done;

	if (is_large(&head->header))
		blocking_begin(BLOCKING_COPY);
	done = cipher_seal(&key, body, 2, sealed);
	if (is_large(&head->header))
		blocking_end();
	return done;
}

/* The caller holds `sending`. */
static bool seal_head(struct stream *stream, const struct head *head, struct head *sealed)
{
	const struct record_key key = cipher_key(&stream->agreed.out.heads, stream->heads_sent++);

	return cipher_seal(&key, &(struct iovec){ (void *)head, offsetof(struct head, tag) }, 1, sealed);
}

static void send_sealed(struct stream *stream, const struct message_header *header, const struct iovec *body)
{
	const struct head head = { .header = *header, .body_number = stream->bodies_sealed++ };
	const size_t len = body[0].iov_len + body[1].iov_len + CIPHER_TAG_BYTES;
	void *sealed_body = buffer_get(len);
	struct head sealed_head;
	struct iovec pieces[] = { { &sealed_head, sizeof(sealed_head) }, { sealed_body, len } };
	const bool sealed = seal_body(stream, &head, body, sealed_body);

	mutex_lock(&stream->sending);
	if (sealed && seal_head(stream, &head, &sealed_head))
		send_pieces(stream, pieces, ARRAY_SIZE(pieces));
	else
		conn_break(&stream->conn);
	mutex_unlock(&stream->sending);
	buffer_put(sealed_body, len);
}

static void send_sealed_in_turn(struct stream *stream, const struct message_header *header, const struct iovec *body)
{
	/* A place is handed over still taken, so that no later arrival gets in between. */
	if (stream->nr_sealed == MAX_SEALED)
		waitq_wait(&stream->seal_sent, NO_DEADLINE);
	else
		stream->nr_sealed++;
	send_sealed(stream, header, body);
	stream->nr_sealed -= list_empty(&stream->seal_sent.waiters);
	waitq_wake_one(&stream->seal_sent);
}

void stream_send(struct conn *conn, const struct message_header *header, const void *fixed, const void *payload)
{
	struct stream *stream = stream_of(conn);
	const struct iovec body[] = { { (void *)fixed, header->fixed_len }, { (void *)payload, header->payload_len } };

	if (!stream->agreed.encrypts)
		send_clear(stream, header, body);
	else if (is_large(header))
		send_sealed_in_turn(stream, header, body);
	else
		send_sealed(stream, header, body);
}

struct conn *stream_start(int fd, const struct conn *conn, const struct agreement *agreed)
{
	struct stream *stream = xcalloc(1, sizeof(*stream));

	stream->conn = *conn;
	stream->agreed = *agreed;
	stream->arrival.stream = stream;
	nr_streams++;
	nr_started++;
	conn_get(&stream->conn);
	expect_head(stream);
	if (!watch_add(&stream->watch, fd, EPOLLIN, on_event))
		return &stream->conn;
	stream->watch.fd = fd;
	stream_free(&stream->conn);
	return NULL;
}
