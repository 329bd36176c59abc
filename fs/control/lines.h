/* Messages on a pipe or socket: one JSON object a line. */
#ifndef STAGEFS_CONTROL_LINES_H
#define STAGEFS_CONTROL_LINES_H

#include "fs/base/util.h"
#include "fs/control/json.h"

#define LINE_MAX_BYTES (64 * MIB)

/* What has been read and not yet taken. Zeroed, it is empty. */
struct lines {
	char *data;
	size_t start, searched, end, room;
};

/* Reads once. Returns 0, -EPIPE at the end, -EMSGSIZE if a line passes the limit, or -errno (EAGAIN). */
int lines_fill(struct lines *lines, int fd);
/* The next whole line without its line feed, borrowed until the next fill; or NULL. */
char *lines_take(struct lines *lines);
/* What follows the last line feed, borrowed likewise. */
const char *lines_rest(const struct lines *lines);
void lines_free(struct lines *lines);

/* `mark`, the message and a line feed, which the caller frees. */
char *line_encode(const char *mark, const json_t *message);
/* The object after `mark` in `line`; NULL if there is none. */
json_t *line_decode(const char *mark, const char *line);

/* Takes a daemon's answer apart: returns 0 with a new reference in *reply, or its error. `reply` and `why` may be NULL.
 */
int answer_unpack(const json_t *answer, json_t **reply, struct reason *why);

/* These block, so they are not for fibers. Each returns 0 or -errno: ETIMEDOUT at the deadline (clock.h). */
int wait_ready(int fd, short events, int64_t deadline_ns);
int write_all(int fd, const char *data, size_t len, int64_t deadline_ns);
/* poll(2)'s timeout for a deadline. It may end before the deadline does. */
int poll_timeout_ms(int64_t deadline_ns);

#endif
