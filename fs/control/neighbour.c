#include "fs/control/neighbour.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/control/lines.h"
#include "fs/control/names.h"

static int await_answer(int fd, int64_t silence_ns, json_t **answer)
{
	struct lines lines = { 0 };
	int err = 0;

	while (!err && !*answer) {
		const char *line = lines_take(&lines);

		if (!line && (err = lines_fill(&lines, fd)) == -EAGAIN)
			err = wait_ready(fd, POLLIN, awake_ns() + silence_ns);
		*answer = line ? line_decode("", line) : NULL;
		if (json_object_get(*answer, "event")) {
			json_decref(*answer);
			*answer = NULL;
		}
	}
	lines_free(&lines);
	return err;
}

int neighbour_ask(const char *daemon, const char *command, json_t *args, int64_t silence_ns, json_t **reply,
		  struct reason *why)
{
	json_t *answer = NULL, *request = json_pack("{s:i, s:s, s:o}", "version", CONTROL_VERSION, "command", command,
						    "args", args ? args : json_object());
	char *line = line_encode("", request);
	int fd = socket_connect(daemon), err = MIN(fd, 0);

	if (!err)
		err = write_all(fd, line, strlen(line), awake_ns() + silence_ns);
	if (!err)
		err = await_answer(fd, silence_ns, &answer);
	if (err)
		reason_set(why, err, "its daemon %s", err == -ETIMEDOUT ? "does not answer" : "has ended");
	else
		err = answer_unpack(answer, reply, why);
	if (fd >= 0)
		close(fd);
	json_decref(answer);
	json_decref(request);
	free(line);
	return err;
}
