/*
 * Two real ends shake hands through a relay that changes what the input says to change. Neither may accept unless what
 * it heard is what the other said, and both must accept if nothing was changed. Nor may either accept the input itself,
 * or what was said in the handshake before.
 */
#include "fs/net/handshake.h"

#include <poll.h>
#include <sodium.h>
#include <sys/socket.h>

#include "fs/cluster/job.h"
#include "fs/loop/loop.h"
#include "tests/fuzz/fuzz.h"

#define SAID_MOST_BYTES 512

enum {
	CALLER,
	ANSWERER,
};

struct end {
	int fd, relay_fd;
	int result;
	uint8_t said[SAID_MOST_BYTES];
	size_t said_len;
	bool misquoted;
};

struct meeting {
	struct end ends[2];
	struct input changes; /* each is an end, a place in what it says, and the bits to flip */
};

static int shake(int who, int fd)
{
	int64_t deadline_ns = monotonic_ns() + 20 * NS_PER_S;
	struct agreement agreed = { .encrypts = true };
	uint32_t node = UINT32_MAX;
	int err = who == CALLER ? handshake_call(fd, 0, &agreed, deadline_ns)
				: handshake_answer(fd, &node, &agreed, deadline_ns);

	MUST(err <= 0 && err != -ETIMEDOUT && (err || who == CALLER || node == job.self));
	return err;
}

static uint8_t flips_at(const struct input *changes, int who, size_t place)
{
	uint8_t flips = 0;

	for (size_t i = 0; i + 3 <= changes->size; i += 3)
		if (changes->data[i] == who && changes->data[i + 1] == place)
			flips ^= changes->data[i + 2];
	return flips;
}

static void relay(struct meeting *meeting, int who)
{
	struct end *from = &meeting->ends[who], *to = &meeting->ends[!who];
	uint8_t bytes[SAID_MOST_BYTES];
	ssize_t got;

	while ((got = read(from->relay_fd, bytes, sizeof(bytes) - from->said_len)) > 0 || (got && errno == EAGAIN)) {
		for (ssize_t i = 0; i < got; i++) {
			from->said[from->said_len] = bytes[i];
			bytes[i] ^= flips_at(&meeting->changes, who, from->said_len);
			from->misquoted |= bytes[i] != from->said[from->said_len++];
		}
		if (got > 0)
			send(to->relay_fd, bytes, (size_t)got, MSG_NOSIGNAL);
		else
			fiber_wait_fd(from->relay_fd, POLLIN, NO_DEADLINE);
	}
	shutdown(to->relay_fd, SHUT_WR);
}

static int take_part(void *arg, size_t part)
{
	struct meeting *meeting = arg;
	struct end *end = &meeting->ends[part % 2];

	if (part < 2) {
		end->result = shake((int)part, end->fd);
		close(end->fd);
	} else {
		relay(meeting, (int)part % 2);
	}
	return 0;
}

static void open_ends(struct end *end)
{
	int fds[2];

	MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
	*end = (struct end){ .fd = fds[0], .relay_fd = fds[1] };
}

static void check_refuses(int who, const void *bytes, size_t len)
{
	struct end end;

	open_ends(&end);
	MUST(write(end.relay_fd, bytes, len) == (ssize_t)len && shutdown(end.relay_fd, SHUT_WR) == 0);
	MUST(shake(who, end.fd) < 0);
	close(end.fd);
	close(end.relay_fd);
}

static int meet(void *arg)
{
	struct meeting meeting = { .changes = *(struct input *)arg };
	struct end *ends = meeting.ends;

	open_ends(&ends[CALLER]);
	open_ends(&ends[ANSWERER]);
	fiber_each(4, 4, take_part, &meeting);
	MUST(ends[CALLER].misquoted || ends[ANSWERER].misquoted || (!ends[CALLER].result && !ends[ANSWERER].result));
	for (int who = CALLER; who <= ANSWERER; who++) {
		close(ends[who].relay_fd);
		MUST(ends[who].result || !ends[!who].misquoted);
		MUST(!memmem(ends[who].said, ends[who].said_len, job.secret, 8));
		check_refuses(who, ends[!who].said, ends[!who].said_len);
		check_refuses(who, ends[who].said, ends[who].said_len);
		check_refuses(who, meeting.changes.data, meeting.changes.size);
	}
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (!job.nr_nodes) {
		MUST(sodium_init() >= 0 && loop_start() == 0);
		randombytes_buf(job.secret, sizeof(job.secret));
		job.nr_nodes = 2;
	}
	return loop_call(meet, &(struct input){ data, size });
}
