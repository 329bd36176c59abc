/*
 * A peer that knows the secret sends a row of requests to the real handlers, staging's among them. Each reply must be
 * well formed, a bad header must end the connection, and afterwards the daemon must still answer.
 */
#include <netinet/in.h>
#include <poll.h>
#include <sys/stat.h>

#include "fs/control/lines.h"
#include "fs/net/handshake.h"
#include "fs/net/rpc.h"
#include "staging/transfer/transfer.h"
#include "tests/fuzz/daemon.h"

#define MOST_REQUESTS 16

static const struct playground *ground;
static struct transfer *transfer;
static int peer_fd = -1;
static size_t nr_unanswered;

/* A request's fixed part and payload. */
static struct {
	char bytes[128 * KIB];
	size_t len;
} body;

static void put(const void *data, size_t len)
{
	if (len <= sizeof(body.bytes) - body.len)
		body.len = (size_t)((char *)mempcpy(body.bytes + body.len, data, len) - body.bytes);
}

/* What chance would hardly ever hit. */
static uint64_t number(uint8_t code)
{
	const uint64_t numbers[] = {
		0,
		ground->dir,
		ground->file,
		ground->subdir,
		ground->link,
		transfer->id,
		1ULL << INO_SERIAL_BITS | 2,
		ground->link + 1,
		4096,
		CHUNK_BYTES - 1,
		CHUNK_BYTES,
		UINT32_MAX,
		FILE_MAX_CHUNKS,
		INT64_MAX,
		1ULL << 63,
		UINT64_MAX,
	};

	return numbers[code % ARRAY_SIZE(numbers)];
}

static uint32_t file_type(uint8_t code)
{
	return (uint32_t[]){ 0, S_IFREG, S_IFDIR, S_IFLNK }[code % 4];
}

static void put_step(struct input *input)
{
	uint8_t code[3];
	struct step step = { .name_len = 1 };

	take(input, code, sizeof(code));
	step.kind = code[0] & 7;
	step.name[0] = (char)('a' + (code[0] >> 3 & 3));
	step.only_version = code[0] >> 6;
	step.dir = number(code[1]);
	step.ino = number(code[1] >> 4);
	step.old_ino = number(code[2]);
	step.type = file_type(code[2] >> 4);
	step.old_type = file_type(code[2] >> 6);
	put(&step, sizeof(step));
}

static void take_stamp(struct input *input, struct stamp *stamp)
{
	uint8_t code[2];

	take(input, code, sizeof(code));
	*stamp = (struct stamp){ .ino = number(code[0]),
				 .size = code[0] >> 4 == 1 ? 7 : number(code[0] >> 4),
				 .mode = file_type(code[1]),
				 .nlink = code[1] >> 2 & 3,
				 .version = code[1] >> 4 };
}

static void put_batch(struct input *input)
{
	static char packed[BATCH_MOST_BYTES];
	const uint8_t code = take_byte(input);
	char *source = xasprintf("/%s", ground->name), *target = xasprintf("/%s/b", ground->name);
	struct batch *batch =
		batch_new(&(struct folder){ source, 0, code & 1 }, &(struct folder){ target, 0, code & 2 });
	uint64_t len;

	batch->flags = take_byte(input);
	for (int i = 0; i < (code >> 2 & 3); i++) {
		const char *name = (const char *[]){ "a", "b", "c", "." }[take_byte(input) % 4];
		struct item *item = batch_add_named(batch, name, name);

		take(input, &item->flags, 2);
		take_stamp(input, &item->stamp[SOURCE]);
		take_stamp(input, &item->stamp[TARGET]);
	}
	len = batch_pack(batch, packed);
	put(packed, len);
	batch_free(batch);
	free(target);
	free(source);
}

/* Each code stands for a field of 8 bytes, some bytes as they are, or a larger piece. */
static void take_body(struct input *input, size_t fixed_len)
{
	static const char zeros[4 * KIB];
	char literal[32];

	body.len = 0;
	for (uint8_t code; input->size && (code = take_byte(input)) < 0xf8;) {
		if (code < 0x80) {
			put((uint32_t[]){ code & 15, code >> 4 }, 8);
		} else if (code < 0xc0) {
			put(&(uint64_t){ number(code) }, 8);
		} else if (code < 0xe0) {
			take(input, literal, code % 32 + 1);
			put(literal, code % 32 + 1);
		} else if (code < 0xe8) {
			put(zeros, 32U << (code % 8));
		} else if (code < 0xf0) {
			put_step(input);
		} else {
			put_batch(input);
		}
	}
	put(zeros, fixed_len - MIN(fixed_len, body.len));
}

/* What batch_unpack() accepts, it has understood. */
static void check_as_batch(const void *bytes, size_t len)
{
	struct batch *batch = batch_unpack(bytes, len);

	if (!batch)
		return;
	MUST(batch_packed_len(batch) == len && path_valid(batch->dir[SOURCE].path) &&
	     path_valid(batch->dir[TARGET].path));
	batch_for_each(item, batch) MUST(!strchr(item->name[TARGET], '/') && strcmp(item->name[TARGET], "..") != 0);
	batch_free(batch);
}

static int connect_as_peer(void *arg)
{
	(void)arg;
	peer_fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
	MUST(connect(peer_fd, (struct sockaddr *)&node_addresses[0], sizeof(struct sockaddr_in)) == 0 ||
	     errno == EINPROGRESS);
	return handshake_call(peer_fd, 0, &(struct agreement){ 0 }, monotonic_ns() + DEADLINE_NS);
}

static bool receive(void *data, size_t len)
{
	for (ssize_t got; len; len -= (size_t)got, data = (char *)data + got) {
		MUST(wait_ready(peer_fd, POLLIN, monotonic_ns() + DEADLINE_NS) == 0);
		got = read(peer_fd, data, len);
		if (got <= 0)
			return false;
	}
	return true;
}

/* A request's id holds its operation and the room for its reply, so that late replies can be judged too. */
static uint32_t receive_reply(void)
{
	static char rest[RPC_MAX_PAYLOAD];
	struct message_header reply;

	MUST(receive(&reply, sizeof(reply)) && nr_unanswered-- > 0);
	MUST(reply.op == reply.id >> 32 && rpc_find_op(reply.op) && reply.result > -4096);
	MUST(reply.fixed_len == (reply.result < 0 ? 0 : rpc_find_op(reply.op)->rep_len));
	MUST(reply.payload_len <= (reply.result < 0 ? 0 : (uint32_t)reply.id));
	MUST(receive(rest, reply.fixed_len) && receive(rest, reply.payload_len));
	return reply.op;
}

static void send_request(uint32_t op, uint32_t out_cap)
{
	static char whole[sizeof(struct message_header) + sizeof(body.bytes)];
	const struct message_header header = {
		.id = (uint64_t)op << 32 | out_cap,
		.op = op,
		.fixed_len = rpc_find_op(op)->req_len,
		.payload_len = (uint32_t)body.len - rpc_find_op(op)->req_len,
		.out_cap = out_cap,
	};

	memcpy(mempcpy(whole, &header, sizeof(header)), body.bytes, body.len);
	MUST(write_all(peer_fd, whole, sizeof(header) + body.len, monotonic_ns() + DEADLINE_NS) == 0);
	nr_unanswered++;
}

/* A good header is left without the rest of its message. */
static void send_any_header(struct input *input)
{
	struct message_header header;
	bool is_good;

	take(input, &header, sizeof(header));
	is_good = rpc_find_op(header.op) && header.fixed_len == rpc_find_op(header.op)->req_len &&
		  header.payload_len <= RPC_MAX_PAYLOAD && header.out_cap <= RPC_MAX_PAYLOAD;
	MUST(write(peer_fd, &header, sizeof(header)) == sizeof(header));
	MUST(is_good || !receive(&header, 1));
	close(peer_fd);
	MUST(loop_call(connect_as_peer, NULL) == 0);
}

/* A transfer that runs, as far as the handlers can tell, with nothing to do. */
static int begin_transfer(void *arg)
{
	const uint8_t code = *(uint8_t *)arg;
	json_t *spec = json_pack("{s:s, s:b, s:b, s:b, s:b, s:b, s:b, s:i}", "mount", job.mount_path, "verify",
				 code & 1, "remove", code & 2, "atomic", code & 4, "backup", code & 8, "dry_run",
				 code & 16, "sweep", code & 32, "bwlimit", code & 64 ? INT32_MAX : 0);
	struct reason why;
	int err = transfer_new(spec, &transfer, &why);

	json_decref(spec);
	if (!err) {
		transfer->members = xcalloc(job.nr_nodes, sizeof(*transfer->members));
		transfer->state = STATE_RUNNING;
		transfer->pass = transfer->id;
	}
	return err;
}

static int end_transfer(void *arg)
{
	(void)arg;
	transfer_stop(transfer, STOP_CANCELLED);
	transfer_end(transfer);
	return 0;
}

/* Any but OP_PING, which ends the row. */
static uint32_t pick_op(uint8_t code)
{
	while (code == OP_PING || !rpc_find_op(code))
		code++;
	return code;
}

static bool play(struct input *input, const struct playground *playground)
{
	static const uint32_t out_caps[] = { 0, 1, 8, 24, 100, 300, 4096, RPC_MAX_PAYLOAD };
	uint8_t options = take_byte(input);

	ground = playground;
	check_as_batch(input->data, input->size);
	MUST(peer_fd >= 0 || loop_call(connect_as_peer, NULL) == 0);
	if (loop_call(begin_transfer, &options) != 0)
		return false;
	if (options & 128)
		send_any_header(input);
	for (int i = 0; i < MOST_REQUESTS && input->size && nr_unanswered < 3; i++) {
		const uint32_t op = pick_op(take_byte(input));
		const uint32_t out_cap = out_caps[take_byte(input) % ARRAY_SIZE(out_caps)];
		const size_t before = nr_unanswered;

		take_body(input, rpc_find_op(op)->req_len);
		send_request(op, out_cap);
		while (nr_unanswered > before && wait_ready(peer_fd, POLLIN, monotonic_ns() + PATIENCE_NS) == 0)
			receive_reply();
	}
	take_body(&(struct input){ 0 }, rpc_find_op(OP_PING)->req_len);
	send_request(OP_PING, 0);
	while (receive_reply() != OP_PING)
		;
	return !nr_unanswered && loop_call(end_transfer, NULL) == 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	daemon_play(play, data, size);
	return 0;
}
