/*
 * Messages cross an encrypted connection, through a relay that changes, leaves out, repeats and inserts what the input
 * says. Whatever arrives must be a message that was sent, whole and once, and must follow only messages that began to
 * arrive. If nothing was changed, all must arrive. Each one that began must arrive or be abandoned, with nothing left
 * in its buffer. No plain text may be on the wire, and no record may open in the other direction or on another
 * connection.
 */
#include "fs/net/stream.h"

#include <poll.h>
#include <sodium.h>
#include <sys/socket.h>

#include "fs/cluster/job.h"
#include "tests/fuzz/fuzz.h"

#define MOST_MESSAGES 8
#define FIXED_BYTES 24

static const uint32_t payload_lens[] = { 0, 1, 15, 16, 100, 16 * KIB, 16 * KIB + 1, 70 * KIB };
static uint8_t text[MOST_MESSAGES + 70 * KIB]; /* message N starts at byte N */

struct bytes {
	uint8_t data[MIB];
	size_t len;
};

static struct bytes wire, forged;

static struct trial {
	struct agreement agreed[2];
	int fds[2];
	size_t nr_sent, nr_begun, nr_arrived, nr_abandoned;
	struct message_header sent[MOST_MESSAGES];
	uint8_t *landed[MOST_MESSAGES];
	bool stalls, closed;
	struct waitq changed;
} trial;

static const struct transport transport = { NULL, NULL, stream_send, stream_shut, stream_free };

static int arriving(struct conn *conn, const struct message_header *header, struct destination *landing, bool may_wait)
{
	uint8_t **landed = &trial.landed[trial.nr_begun];

	(void)conn;
	MUST(trial.nr_begun < trial.nr_sent && !memcmp(header, &trial.sent[trial.nr_begun], sizeof(*header)));
	if (trial.stalls && header->payload_len > CONN_PROMPT_BYTES && !may_wait)
		return -EAGAIN;
	*landed = xmalloc(FIXED_BYTES + header->payload_len);
	*landing = (struct destination){ *landed, *landed + FIXED_BYTES, landed };
	trial.nr_begun++;
	return 0;
}

static void arrived(struct conn *conn, const struct message_header *header, void *owner)
{
	uint8_t **landed = owner;

	(void)conn;
	MUST(*landed && landed == &trial.landed[header->id] && !memcmp(*landed, text + header->id, FIXED_BYTES));
	MUST(!memcmp(*landed + FIXED_BYTES, text + header->id, header->payload_len));
	free(*landed);
	*landed = NULL;
	trial.nr_arrived++;
}

static void abandoned(struct conn *conn, void *owner)
{
	uint8_t **landed = owner;

	MUST(conn->broken && *landed);
	MUST(sodium_is_zero(*landed + FIXED_BYTES, trial.sent[landed - trial.landed].payload_len));
	free(*landed);
	*landed = NULL;
	trial.nr_abandoned++;
}

static void closed(struct conn *conn)
{
	(void)conn;
	trial.closed = true;
	waitq_wake_all(&trial.changed);
}

static const struct conn_ops ops = { arriving, arrived, abandoned, closed };

static int shake(void *agreed, size_t side)
{
	struct agreement *own = (struct agreement *)agreed + side;
	uint32_t node;

	return side ? handshake_answer(trial.fds[1], &node, own, NO_DEADLINE)
		    : handshake_call(trial.fds[0], 0, own, NO_DEADLINE);
}

static void open_pair(void)
{
	MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, trial.fds) == 0);
	trial.closed = false;
}

/* One side's wish is enough. */
static void agree(struct agreement *agreed, bool by_answerer)
{
	agreed[by_answerer].encrypts = true;
	open_pair();
	MUST(fiber_each(2, 2, shake, agreed) == 0 && agreed[0].encrypts && agreed[1].encrypts);
	close(trial.fds[0]);
	close(trial.fds[1]);
}

static void await_close(void)
{
	while (!trial.closed)
		waitq_wait(&trial.changed, NO_DEADLINE);
	close(trial.fds[1]);
}

static void send_all(void *arg)
{
	struct conn *conn = arg;

	for (size_t i = 0; i < trial.nr_sent; i++)
		conn_send(conn, &trial.sent[i], text + i, text + i);
	conn_break(conn);
}

static void record(void)
{
	ssize_t got;

	open_pair();
	fiber_spawn(send_all,
		    stream_start(trial.fds[0], &(struct conn){ .transport = &transport, .ops = &ops }, trial.agreed));
	for (wire.len = 0; (got = read(trial.fds[1], wire.data + wire.len, sizeof(wire.data) - wire.len));)
		if (got > 0)
			wire.len += (size_t)got;
		else
			MUST(errno == EAGAIN && fiber_wait_fd(trial.fds[1], POLLIN, NO_DEADLINE) == 0);
	await_close();
}

/* Returns how many messages arrive. */
static size_t play(const struct bytes *bytes, const struct agreement *agreed, size_t step)
{
	trial.nr_begun = trial.nr_arrived = trial.nr_abandoned = 0;
	open_pair();
	MUST(stream_start(trial.fds[0], &(struct conn){ .transport = &transport, .ops = &ops }, agreed));
	for (size_t done = 0; done < bytes->len; step *= 2) {
		ssize_t sent = send(trial.fds[1], bytes->data + done, MIN(bytes->len - done, step), MSG_NOSIGNAL);

		if (sent < 0 && errno != EAGAIN)
			break;
		done += (size_t)MAX(sent, 0);
		step = MIN(step, MIB);
		fiber_wait_fd(trial.fds[1], POLLOUT, NO_DEADLINE);
	}
	shutdown(trial.fds[1], SHUT_WR);
	await_close();
	MUST(trial.nr_begun == trial.nr_arrived + trial.nr_abandoned);
	return trial.nr_arrived;
}

/* The start or end of a record, or some bytes after one. */
static size_t take_place(struct input *input)
{
	const size_t head_len = sizeof(struct message_header) + sizeof(uint64_t) + CIPHER_TAG_BYTES;
	const uint8_t code = take_byte(input);
	size_t place = take_byte(input) + (code & 1 ? head_len : 0);

	for (size_t i = 0; i < MIN((size_t)code / 2, trial.nr_sent); i++)
		place += head_len + FIXED_BYTES + trial.sent[i].payload_len + CIPHER_TAG_BYTES;
	return MIN(place, wire.len);
}

/* Pieces of the recording, each followed by up to three bytes of the input's own. */
static void forge(struct input *input)
{
	for (forged.len = 0; input->size && forged.len + wire.len + 3 <= sizeof(forged.data);) {
		const size_t from = take_place(input), to = take_place(input), own = take_byte(input) % 4;

		if (from < to)
			forged.len =
				(size_t)((uint8_t *)mempcpy(forged.data + forged.len, wire.data + from, to - from) -
					 forged.data);
		take(input, forged.data + forged.len, own);
		forged.len += own;
	}
}

static int try_input(void *arg)
{
	struct input *input = arg;
	const uint8_t code = take_byte(input);
	const size_t step = take_byte(input) + 1U;
	struct agreement other[2] = { 0 };
	bool is_whole;

	trial = (struct trial){ .nr_sent = code % MOST_MESSAGES + 1, .stalls = code & 8 };
	for (size_t i = 0; i < trial.nr_sent; i++)
		trial.sent[i] = (struct message_header){
			.id = i,
			.fixed_len = FIXED_BYTES,
			.payload_len = payload_lens[take_byte(input) % ARRAY_SIZE(payload_lens)],
		};
	agree(trial.agreed, code & 16);
	agree(other, false);
	record();
	MUST(!memmem(wire.data, wire.len, text + MOST_MESSAGES, 12));
	MUST(play(&wire, &trial.agreed[1], step) == trial.nr_sent);
	MUST(!play(&wire, &trial.agreed[0], step) && !trial.nr_begun);
	MUST(!play(&wire, &other[1], step) && !trial.nr_begun);
	forge(input);
	is_whole = forged.len >= wire.len && !memcmp(forged.data, wire.data, wire.len);
	MUST((play(&forged, &trial.agreed[1], step) == trial.nr_sent) == is_whole);
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (!job.nr_nodes) {
		MUST(sodium_init() >= 0 && cipher_init() == 0 && loop_start() == 0);
		randombytes_buf(job.secret, sizeof(job.secret));
		randombytes_buf(text, sizeof(text));
		job.nr_nodes = 2;
	}
	return loop_call(try_input, &(struct input){ data, size });
}
