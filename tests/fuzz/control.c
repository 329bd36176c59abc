/*
 * The input goes to a daemon's control socket, as it is. Each line that is a JSON object must get one answer, and the
 * first that is not must end the connection. File names must survive JSON, and lines come out as they went in.
 */
#include <poll.h>
#include <sys/socket.h>

#include "fs/control/lines.h"
#include "tests/fuzz/daemon.h"

static void check_name(const char *name)
{
	json_t *message = json_pack("{s:o}", "name", json_bytes(name)), *again;
	char *line = line_encode("mark", message), *back;

	MUST(strchr(line, '\n')[1] == '\0');
	again = line_decode("mark", line);
	back = json_get_bytes(again, "name");
	MUST(back && strcmp(back, name) == 0);
	free(back);
	free(line);
	json_decref(again);
	json_decref(message);
}

/* Returns how many of the first lines are objects, and whether another line follows. */
static size_t check_lines(const struct input *input, bool *then_garbage)
{
	int fd = file_of(input->data, input->size);
	const char *at = (const char *)input->data, *end = at + input->size, *line;
	struct lines lines = { 0 };
	size_t nr_requests = 0;

	*then_garbage = false;
	while (lines_fill(&lines, fd) == 0)
		while ((line = lines_take(&lines))) {
			const char *feed = memchr(at, '\n', (size_t)(end - at));
			json_t *request = line_decode("", line);
			struct reason why;

			MUST(feed && memcmp(line, at, (size_t)(feed - at)) == 0 && !line[feed - at]);
			at = feed + 1;
			*then_garbage |= !request;
			nr_requests += !*then_garbage;
			MUST(answer_unpack(request, NULL, &why) <= 0);
			json_decref(request);
		}
	MUST(!memchr(at, '\n', (size_t)(end - at)));
	lines_free(&lines);
	close(fd);
	return nr_requests;
}

/* Returns 0 for an answer, or why none came. */
static int receive_answer(int fd, struct lines *lines, int64_t deadline_ns)
{
	for (;;) {
		const char *line = lines_take(lines);
		json_t *message = line && *line ? line_decode("", line) : NULL;
		bool is_answer = message && !json_object_get(message, "event");
		int err;

		MUST(!line || !*line || message);
		if (is_answer && !json_is_object(json_object_get(message, "reply")))
			MUST(json_get_int(message, "errno") > 0 && *json_get_word(message, "message"));
		json_decref(message);
		if (is_answer)
			return 0;
		if (!line && ((err = wait_ready(fd, POLLIN, deadline_ns)) || (err = lines_fill(lines, fd))))
			return err;
	}
}

static void check_alive(void)
{
	static const char hello[] = "{\"version\":1,\"command\":\"hello\",\"args\":{}}\n";
	int fd = socket_connect(control_name.text);
	struct lines lines = { 0 };

	MUST(fd >= 0 && write(fd, hello, strlen(hello)) > 0);
	MUST(receive_answer(fd, &lines, monotonic_ns() + DEADLINE_NS) == 0);
	lines_free(&lines);
	close(fd);
}

static bool play(struct input *input, const struct playground *ground)
{
	int err = 0, fd = socket_connect(control_name.text);
	struct lines lines = { 0 };
	bool then_garbage;
	size_t nr_requests = check_lines(input, &then_garbage);

	(void)ground;
	MUST(fd >= 0);
	write_all(fd, (const char *)input->data, input->size, monotonic_ns() + DEADLINE_NS);
	/* Garbage may get an answer too, and cuts off the request before it. */
	for (size_t i = 0; !err && i < nr_requests + 2 * (size_t)then_garbage; i++)
		err = receive_answer(fd, &lines, monotonic_ns() + (nr_requests ? PATIENCE_NS : DEADLINE_NS));
	if (err == -ETIMEDOUT)
		MUST(nr_requests);
	else
		MUST(then_garbage ? err == -EPIPE || err == -ECONNRESET : !err);
	lines_free(&lines);
	close(fd);
	check_alive();
	return err != -ETIMEDOUT;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = text_of(data, size);
	struct daemon_id id;

	check_name(text);
	if (daemon_name_parse(text, &id))
		MUST(strstr(text, id.tag.text));
	free(text);
	daemon_play(play, data, size);
	return 0;
}
