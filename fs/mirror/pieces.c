#include "fs/mirror/pieces.h"

#include <string.h>
#include <unistd.h>

#include "fs/loop/buffer.h"
#include "fs/mirror/link.h"
#include "fs/net/quota.h"
#include "fs/storage/tamper.h"
#include "fs/storage/write_error.h"

/* Sending so many unchanged bytes costs about as much as another request. */
#define BRIDGED_BYTES (32 * KIB)
#define WIDTH 4

struct walk {
	const struct sending *sending;
	const struct spans *bytes;
	bool compares;
	uint64_t at;
	int err;
};

/* For all objects together. */
static struct quota pieces_under_way = { .left = 16 };

int partner_call(uint64_t link, uint32_t op, struct rpc *call)
{
	int result;

	if (link != link_id() || link_state() < LINK_OPENING)
		return -ECONNRESET;
	result = rpc_call(partner_of(job.self, job.nr_nodes), op, call);
	if (result < 0 && link == link_id())
		link_break(call->delivery == RPC_ANSWERED ? result : -EHOSTDOWN);
	return link == link_id() ? result : -ECONNRESET;
}

int partner_change(uint64_t link, uint32_t op, struct rpc *call)
{
	struct put_rep rep;
	int err;

	call->rep = &rep;
	err = partner_call(link, op, call);
	call->rep = NULL;
	if (err < 0)
		return err;
	disk_take_shares(&rep.shares);
	return rep.is_full ? -ENOSPC : 0;
}

static uint64_t block_start(uint64_t offset)
{
	return offset / SUMMED_BYTES * SUMMED_BYTES;
}

/* The next piece's range from `at` on, which is empty if nothing is left. */
static struct span next_piece(const struct spans *bytes, uint64_t at)
{
	const struct span first = spans_find(bytes, (struct span){ at, FILE_MAX_BYTES });
	const uint64_t start = block_start(first.first), most = MIN(start + CHUNK_BYTES, FILE_MAX_BYTES);
	struct span piece = { start, MIN(first.end, most) };

	if (first.first == first.end)
		return first;
	for (;;) {
		const struct span more = spans_find(bytes, (struct span){ piece.end, most });

		if (more.first >= more.end || more.first - piece.end > BRIDGED_BYTES)
			break;
		piece.end = more.end;
	}
	piece.end = MIN(roundup(piece.end, SUMMED_BYTES), most);
	return piece;
}

bool pieces_are_one(const struct spans *bytes, struct span *all)
{
	*all = bytes->count ? next_piece(bytes, 0) : (struct span){ 0 };
	return !bytes->count || all->end >= bytes->runs[bytes->count - 1].end;
}

static size_t buffer_bytes(const struct piece *piece)
{
	return piece->nr_sums * (sizeof(*piece->sums) + SUMMED_BYTES);
}

void piece_free(struct piece *piece)
{
	buffer_put(piece->sums, buffer_bytes(piece));
	*piece = (struct piece){ 0 };
}

/* With a share of the object, so that a short read is no truncation under way. */
static int read_shared(struct object *object, struct piece *piece)
{
	const uint64_t offset = piece->bytes.first, least = tamper_least_length(object);
	const size_t len = piece->bytes.end - offset;
	char *data = (char *)(piece->sums + piece->nr_sums);
	const int fd = object->fd, err = write_error_check(object, offset, len, false);
	size_t count = piece->nr_sums;
	ssize_t got;

	if (err)
		return err;
	blocking_begin(disk_blocking_for(len));
	got = fd < 0 ? 0 : disk_read(fd, data, len, offset);
	if (got >= 0) {
		memset(data + got, 0, len - (size_t)got);
		sums_compute(data, len, offset, piece->sums);
	}
	blocking_end();
	if (got < 0)
		return disk_failed(object->disk, (int)got);
	if ((size_t)got < len && offset + (size_t)got < least)
		return tamper_found_short(object);
	loop_count_copied(len);
	while (count && !piece->sums[count - 1])
		count--;
	piece->data_len = MIN(count * SUMMED_BYTES, len);
	return 0;
}

int piece_read(const struct sending *sending, struct span bytes, struct piece *piece)
{
	int err;

	*piece = (struct piece){ 0 };
	bytes.end = MIN(bytes.end, sending->length);
	if (bytes.first >= bytes.end)
		return 0;
	piece->bytes = bytes;
	piece->nr_sums = howmany(bytes.end - bytes.first, SUMMED_BYTES);
	piece->sums = buffer_get(buffer_bytes(piece));
	err = object_share(sending->object, UINT32_MAX);
	if (err)
		return err;
	err = read_shared(sending->object, piece);
	object_unshare(sending->object);
	return err;
}

int piece_send(const struct sending *sending, const struct piece *piece, struct put_req req)
{
	struct rpc call = { .req = &req, .in = piece->sums };

	req.ino = sending->object->ino;
	req.disk = sending->object->disk;
	req.flags |= sending->flags;
	req.offset = piece->bytes.first;
	req.len = piece->bytes.end - piece->bytes.first;
	req.nr_sums = piece->data_len ? (uint32_t)piece->nr_sums : 0;
	call.in_len = req.nr_sums * sizeof(*piece->sums) + piece->data_len;
	return partner_change(sending->link, OP_SECOND_PUT, &call);
}

/* Returns 1 if the partner has the piece. */
static int compare(const struct sending *sending, const struct piece *piece)
{
	const struct compare_req req = { sending->object->ino,
					 piece->bytes.first,
					 piece->bytes.end - piece->bytes.first,
					 sums_digest(piece->sums, piece->nr_sums),
					 sending->object->disk,
					 0 };

	return partner_call(sending->link, OP_SECOND_COMPARE, &(struct rpc){ .req = &req });
}

/* Where the hole ends that begins at the end of a piece of zeros, within what the walk has yet to take. */
static uint64_t hole_end(const struct walk *walk, uint64_t offset)
{
	const struct span run = spans_find(walk->bytes, (struct span){ offset, walk->sending->length });
	const int fd = walk->sending->object->fd;
	off_t data;

	if (run.first != offset || run.end <= offset)
		return offset;
	blocking_begin(BLOCKING_BRIEF);
	data = lseek(fd, (off_t)offset, SEEK_DATA);
	blocking_end();
	return data < 0 && errno != ENXIO ? offset : MAX(block_start(MIN((uint64_t)data, run.end)), offset);
}

/* The others' pieces within a long hole are sent twice. If they differ, the object has changed and is sent again. */
static int send_next(struct walk *walk, struct span bytes)
{
	struct piece piece;
	int result = piece_read(walk->sending, bytes, &piece);

	if (!result && piece.nr_sums && !piece.data_len) {
		piece.bytes.end = hole_end(walk, piece.bytes.end);
		walk->at = MAX(walk->at, piece.bytes.end);
	} else if (!result && piece.nr_sums && walk->compares) {
		result = compare(walk->sending, &piece);
	}
	if (!result && piece.nr_sums)
		result = piece_send(walk->sending, &piece, (struct put_req){ 0 });
	piece_free(&piece);
	return MIN(result, 0);
}

static int work(void *arg, size_t i)
{
	struct walk *walk = arg;

	(void)i;
	while (!walk->err) {
		const struct span bytes = next_piece(walk->bytes, walk->at);
		struct ticket ticket = { 0 };
		int err;

		if (bytes.first >= bytes.end)
			break;
		walk->at = bytes.end;
		if (bytes.end - bytes.first > BRIDGED_BYTES)
			ticket_take(&ticket, &pieces_under_way);
		err = send_next(walk, bytes);
		ticket_return(&ticket);
		walk->err = walk->err ? walk->err : err;
	}
	return 0;
}

int pieces_send(const struct sending *sending, const struct spans *bytes, bool compares)
{
	struct walk walk = { sending, bytes, compares, 0, 0 };

	fiber_each(WIDTH, WIDTH, work, &walk);
	return walk.err;
}
