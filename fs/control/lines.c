#include "fs/control/lines.h"

#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/clock.h"

#define READ_BYTES 4096

int lines_fill(struct lines *lines, int fd)
{
	ssize_t got;

	if (lines->start) {
		memmove(lines->data, lines->data + lines->start, lines->end - lines->start);
		lines->searched -= lines->start;
		lines->end -= lines->start;
		lines->start = 0;
		lines->data[lines->end] = '\0';
	}
	if (lines->end > LINE_MAX_BYTES)
		return -EMSGSIZE;
	if (lines->room - lines->end < READ_BYTES) {
		lines->room = MIN(2 * lines->room, LINE_MAX_BYTES) + READ_BYTES;
		lines->data = xrealloc(lines->data, lines->room + 1);
		lines->data[lines->end] = '\0';
	}
	got = read(fd, lines->data + lines->end, lines->room - lines->end);
	if (got < 0)
		return errno == EINTR ? -EAGAIN : -errno;
	lines->end += (size_t)got;
	lines->data[lines->end] = '\0';
	return got ? 0 : -EPIPE;
}

char *lines_take(struct lines *lines)
{
	char *line, *feed;

	if (!lines->data)
		return NULL;
	feed = memchr(lines->data + lines->searched, '\n', lines->end - lines->searched);
	if (!feed) {
		lines->searched = lines->end;
		return NULL;
	}
	*feed = '\0';
	line = lines->data + lines->start;
	lines->start = lines->searched = (size_t)(feed + 1 - lines->data);
	return line;
}

const char *lines_rest(const struct lines *lines)
{
	return lines->data ? lines->data + lines->start : "";
}

void lines_free(struct lines *lines)
{
	free(lines->data);
	*lines = (struct lines){ 0 };
}

char *line_encode(const char *mark, const json_t *message)
{
	char *text = json_dumps(message, JSON_COMPACT), *line = xasprintf("%s%s\n", mark, text ? text : "{}");

	free(text);
	return line;
}

json_t *line_decode(const char *mark, const char *line)
{
	const char *at = strstr(line, mark);
	json_t *message = at ? json_read(at + strlen(mark), strlen(at) - strlen(mark)) : NULL;

	if (json_is_object(message))
		return message;
	json_decref(message);
	return NULL;
}

int answer_unpack(const json_t *answer, json_t **reply, struct reason *why)
{
	json_t *result = json_object_get(answer, "reply");
	int64_t number = json_get_int(answer, "errno");
	int err = number > 0 && number < 4096 ? (int)-number : -EPROTO;
	char *message;

	if (json_is_object(result)) {
		if (reply)
			*reply = json_incref(result);
		return 0;
	}
	message = json_get_bytes(answer, "message");
	if (why)
		reason_set(why, err, "%s", message ? message : strerror(-err));
	free(message);
	return err;
}

int poll_timeout_ms(int64_t deadline_ns)
{
	int64_t left_ns = sleep_time_ns(deadline_ns);

	return left_ns <= 0 ? 0 : (int)MIN(left_ns / NS_PER_MS + 1, INT_MAX);
}

int wait_ready(int fd, short events, int64_t deadline_ns)
{
	struct pollfd poller = { .fd = fd, .events = events };

	for (;;) {
		int ready = poll(&poller, 1, poll_timeout_ms(deadline_ns));

		if (ready > 0)
			return 0;
		if (ready < 0 && errno != EINTR)
			return -errno;
		if (ready == 0 && !time_left_ns(deadline_ns))
			return -ETIMEDOUT;
	}
}

int write_all(int fd, const char *data, size_t len, int64_t deadline_ns)
{
	while (len) {
		ssize_t written = write(fd, data, len);
		int err = 0;

		if (written >= 0) {
			data += written;
			len -= (size_t)written;
		} else {
			err = errno == EAGAIN || errno == EINTR ? wait_ready(fd, POLLOUT, deadline_ns) : -errno;
		}
		if (err)
			return err;
	}
	return 0;
}
