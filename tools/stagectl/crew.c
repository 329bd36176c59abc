/*
 * One poll loop over every launcher's three pipes. Nothing here sleeps: each wait ends with an event or a deadline.
 * Launchers are not reaped before the end, so their process IDs stay ours to signal.
 */
#include "tools/stagectl/crew.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/control/startup.h"
#include "fs/net/protocol.h"

/* After one node has failed, how long the others get to finish the step, and so to tell what they have made. */
#define STRAGGLER_NS (2 * NS_PER_S)
/* How long daemons get to undo their start, and launchers to act on SIGTERM. */
#define UNDO_NS (JOB_TIMEOUT_NS + 2 * NS_PER_S)
#define TERM_NS NS_PER_S

static void catch_signals(struct crew *crew)
{
	static const int interrupts[] = { SIGINT, SIGTERM, SIGHUP };
	struct sigaction action;
	sigset_t set;

	sigemptyset(&set);
	sigaddset(&set, SIGCHLD);
	for (size_t i = 0; i < ARRAY_SIZE(interrupts); i++)
		if (sigaction(interrupts[i], NULL, &action) == 0 && action.sa_handler != SIG_IGN)
			sigaddset(&set, interrupts[i]);
	sigprocmask(SIG_BLOCK, &set, NULL);
	crew->signal_fd = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
	signal(SIGPIPE, SIG_IGN);
}

void crew_init(struct crew *crew, size_t count, int64_t timeout_ns)
{
	struct rlimit files;

	*crew = (struct crew){ .members = xcalloc(count, sizeof(struct member)),
			       .count = count,
			       .timeout_ns = timeout_ns };
	for (size_t i = 0; i < count; i++)
		crew->members[i].child = (struct child){ 0, -1, -1, -1 };
	if (getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur < 3 * count + 64) {
		files.rlim_cur = files.rlim_max;
		setrlimit(RLIMIT_NOFILE, &files);
	}
	catch_signals(crew);
}

static void remember(struct member *member, const char *text, size_t len)
{
	size_t room = sizeof(member->said) - 1, old = strlen(member->said);
	size_t new = MIN(len, room), kept = MIN(old, room - new);

	memmove(member->said, member->said + old - kept, kept);
	for (size_t i = 0; i < new; i++)
		member->said[kept + i] = (char)(text[len - new + i] ? text[len - new + i] : ' ');
	member->said[kept + new] = '\0';
}

static void refuse(struct member *member, char *words)
{
	json_decref(member->answer);
	member->answer = json_pack("{s:o}", "error", json_bytes(words));
	member->state = MEMBER_REFUSED;
	free(words);
}

static void take_answer(struct member *member, json_t *answer)
{
	json_decref(member->answer);
	member->answer = answer;
	member->state = json_object_get(answer, "error") ? MEMBER_REFUSED : MEMBER_READY;
	if (member->daemon_pid)
		return;
	/* What came before the greeting was only a banner. */
	*member->said = '\0';
	member->daemon_pid = MAX(json_get_int(answer, "pid"), 1);
	if (strcmp(json_get_word(answer, "version"), STAGEFS_VERSION) != 0 ||
	    json_get_int(answer, "protocol") != PROTOCOL_VERSION)
		refuse(member,
		       xasprintf("its stagefsd is version %.32s, and stagectl is %s; install the same on every host",
				 json_get_word(answer, "version"), STAGEFS_VERSION));
}

static void hear_chatter(struct member *member, const char *line)
{
	/* A launcher that gives the daemon a terminal echoes our orders, the secret among them. */
	if (!*line || member->daemon_pid)
		return;
	remember(member, line, strlen(line));
	remember(member, "\n", 1);
}

/* Returns whether an answer has come. */
static bool read_output(struct member *member)
{
	int err = lines_fill(&member->lines, member->child.output_fd);
	bool answered = false;

	for (const char *line; (line = lines_take(&member->lines));) {
		json_t *answer = member->state == MEMBER_ASKED ? line_decode(MARK_ANSWER, line) : NULL;

		if (answer)
			take_answer(member, answer);
		else
			hear_chatter(member, line);
		answered |= answer != NULL;
	}
	if (err && err != -EAGAIN) {
		hear_chatter(member, lines_rest(&member->lines));
		lines_free(&member->lines);
		close_once(&member->child.output_fd);
	}
	return answered;
}

static bool read_errors(struct member *member)
{
	char text[4096];
	ssize_t len = read(member->child.error_fd, text, sizeof(text));

	if (len > 0)
		remember(member, text, (size_t)len);
	else if (len == 0 || errno != EAGAIN)
		close_once(&member->child.error_fd);
	return len > 0;
}

static void write_order(struct member *member)
{
	size_t len = json_string_length(member->order);
	ssize_t sent =
		write(member->child.input_fd, json_string_value(member->order) + member->sent, len - member->sent);

	if (sent > 0)
		member->sent += (size_t)sent;
	if (member->sent == len || (sent < 0 && errno != EAGAIN)) {
		json_decref(member->order);
		member->order = NULL;
	}
}

static void read_signals(struct crew *crew)
{
	struct signalfd_siginfo info;

	while (read(crew->signal_fd, &info, sizeof(info)) == sizeof(info))
		if (info.ssi_signo != SIGCHLD)
			crew->signal = (int)info.ssi_signo;
	for (size_t i = 0; i < crew->count; i++) {
		struct member *member = &crew->members[i];

		if (member->child.pid && !member->exited)
			member->exited = waitid(P_PID, (id_t)member->child.pid, &member->exit,
						WEXITED | WNOHANG | WNOWAIT) == 0 &&
					 member->exit.si_pid != 0;
	}
}

/* Waits for events once, and handles them. Returns whether an answer has come. */
static bool pump(struct crew *crew, int64_t deadline_ns)
{
	size_t nr_started = 0;
	struct pollfd *fds = xcalloc(3 * crew->count + 1, sizeof(*fds));
	bool answered = false;

	fds[0] = (struct pollfd){ crew->signal_fd, POLLIN, 0 };
	for (size_t i = 0; i < crew->count; i++) {
		const struct member *member = &crew->members[i];

		fds[3 * i + 1] = (struct pollfd){ member->order ? member->child.input_fd : -1, POLLOUT, 0 };
		fds[3 * i + 2] = (struct pollfd){ member->child.error_fd, POLLIN, 0 };
		fds[3 * i + 3] = (struct pollfd){ member->child.output_fd, POLLIN, 0 };
		if (member->child.pid)
			nr_started = i + 1;
	}
	/* poll() refuses more entries than the process may have descriptors. */
	poll(fds, 3 * nr_started + 1, poll_timeout_ms(deadline_ns));
	for (size_t i = 0; i < nr_started; i++) {
		if (fds[3 * i + 1].revents)
			write_order(&crew->members[i]);
		if (fds[3 * i + 2].revents)
			read_errors(&crew->members[i]);
		if (fds[3 * i + 3].revents)
			answered |= read_output(&crew->members[i]);
	}
	if (fds[0].revents)
		read_signals(crew);
	free(fds);
	return answered;
}

static bool has_failed(const struct member *member)
{
	return member->state != MEMBER_READY && member->state != MEMBER_ASKED;
}

/* Returns how many are still to answer. `worth_waiting` says whether one of those may have made something. */
static size_t review(struct crew *crew, bool *failed, bool *worth_waiting)
{
	size_t nr_asked = 0;

	*worth_waiting = false;
	for (size_t i = 0; i < crew->count; i++) {
		struct member *member = &crew->members[i];

		if (member->state == MEMBER_ASKED && member->child.output_fd < 0)
			member->state = MEMBER_ENDED;
		*failed |= has_failed(member);
		nr_asked += member->state == MEMBER_ASKED;
		*worth_waiting |= member->state == MEMBER_ASKED && member->daemon_pid;
	}
	return nr_asked;
}

int crew_await(struct crew *crew)
{
	int64_t deadline_ns = monotonic_ns() + crew->timeout_ns, give_up_ns = INT64_MAX;
	bool failed = false, worth_waiting;

	while (review(crew, &failed, &worth_waiting) > 0) {
		int64_t now_ns = monotonic_ns();

		if (crew->signal || (failed && !crew->patient))
			give_up_ns = MIN(give_up_ns, worth_waiting ? now_ns + STRAGGLER_NS : now_ns);
		if (now_ns >= give_up_ns)
			break;
		if (pump(crew, MIN(deadline_ns, give_up_ns)))
			deadline_ns = monotonic_ns() + crew->timeout_ns;
		for (size_t i = 0; monotonic_ns() >= deadline_ns && i < crew->count; i++)
			if (crew->members[i].state == MEMBER_ASKED)
				crew->members[i].state = MEMBER_SILENT;
	}
	return crew->signal ? -EINTR : failed ? -EIO : 0;
}

int crew_launch(struct crew *crew, const struct launch *launch)
{
	for (size_t i = 0; i < crew->count; i++) {
		struct member *member = &crew->members[i];
		struct launch one = *launch;
		int err;

		one.host = member->host;
		if (!member->launched)
			one.launcher = NULL;
		err = launcher_start(&one, &member->child);
		member->state = MEMBER_ASKED;
		if (!err)
			continue;
		refuse(member, xasprintf("cannot start its launcher: %s; raise this host's limit (ulimit -%c)",
					 strerror(-err), err == -EMFILE ? 'n' : 'u'));
		if (!crew->patient)
			break;
	}
	return crew_await(crew);
}

/* A string, so that members can share it by reference. */
static json_t *encode(json_t *order)
{
	char *line = line_encode("\n" MARK_ORDER, order);
	json_t *text = json_string_nocheck(line);

	free(line);
	json_decref(order);
	return text;
}

static void queue(struct member *member, json_t *text)
{
	json_decref(member->order);
	member->order = json_incref(text);
	member->sent = 0;
	write_order(member);
}

void crew_tell(struct member *member, json_t *order)
{
	json_t *text = encode(order);

	member->state = MEMBER_ASKED;
	queue(member, text);
	json_decref(text);
}

void crew_tell_all(struct crew *crew, json_t *order)
{
	json_t *text = encode(order);

	for (size_t i = 0; i < crew->count; i++) {
		crew->members[i].state = MEMBER_ASKED;
		queue(&crew->members[i], text);
	}
	json_decref(text);
}

void crew_release(struct crew *crew)
{
	for (size_t i = 0; i < crew->count; i++) {
		close_once(&crew->members[i].child.input_fd);
		close_once(&crew->members[i].child.output_fd);
		close_once(&crew->members[i].child.error_fd);
	}
}

/* Whether there is reason to think that it will end by itself. */
static bool is_leaving(const struct member *member)
{
	return member->daemon_pid && member->state != MEMBER_SILENT;
}

static bool is_running(const struct member *member)
{
	return member->child.pid && (!member->exited || (member->daemon_pid && member->child.output_fd >= 0));
}

static bool is_closing(const struct member *member)
{
	return member->state == MEMBER_ENDED;
}

/* Waits while a running member meets the condition, which may be NULL. */
static void await_exits(struct crew *crew, bool (*condition)(const struct member *member), int64_t wait_ns)
{
	int64_t deadline_ns = monotonic_ns() + wait_ns;

	for (size_t i = 0; i < crew->count; i++) {
		struct member *member = &crew->members[i];

		while (is_running(member) && (!condition || condition(member)) && monotonic_ns() < deadline_ns) {
			for (size_t k = 0; k < crew->count; k++)
				if (!crew->members[k].order)
					close_once(&crew->members[k].child.input_fd);
			pump(crew, deadline_ns);
		}
	}
}

static void signal_all(struct crew *crew, int number)
{
	for (size_t i = 0; i < crew->count; i++) {
		pid_t pid = crew->members[i].child.pid;

		/* The group does not exist until the child has got as far as setsid(). */
		if (pid && kill(-pid, number) != 0)
			kill(pid, number);
	}
}

void crew_end(struct crew *crew, json_t *order)
{
	json_t *text = order ? encode(order) : NULL;

	for (size_t i = 0; text && i < crew->count; i++)
		if (crew->members[i].daemon_pid)
			queue(&crew->members[i], text);
	json_decref(text);
	await_exits(crew, is_closing, TERM_NS);
	await_exits(crew, is_leaving, UNDO_NS);
	signal_all(crew, SIGTERM);
	await_exits(crew, NULL, TERM_NS);
	signal_all(crew, SIGKILL);
	await_exits(crew, NULL, TERM_NS);
	for (size_t i = 0; i < crew->count; i++) {
		struct member *member = &crew->members[i];

		for (int reads = 0; reads < 32 && member->child.error_fd >= 0 && read_errors(member);)
			reads++;
		if (member->child.pid)
			waitpid(member->child.pid, NULL, WNOHANG);
	}
	crew_release(crew);
}

const struct member *crew_culprit(const struct crew *crew, size_t *nr_failed)
{
	const struct member *culprit = NULL;

	*nr_failed = 0;
	for (size_t i = 0; i < crew->count; i++) {
		const struct member *member = &crew->members[i];

		*nr_failed += has_failed(member);
		/* Others may have failed only because they could not reach one that ended. */
		if (has_failed(member) && (!culprit || member->state > culprit->state))
			culprit = member;
	}
	return culprit;
}

/* What the launcher has printed, on one line. */
static char *last_words(const struct member *member)
{
	char *words = xmalloc(3 * sizeof(member->said) + 32), *end = words;
	const char *at = member->said;

	*words = '\0';
	while (*(at += strspn(at, "\r\n "))) {
		size_t len = strcspn(at, "\r\n");

		end = mempcpy(stpcpy(end, end == words ? ", saying \"" : " / "), at, len);
		at += len;
	}
	if (end > words)
		memcpy(end, "\"", 2);
	return words;
}

char *member_trouble(const struct crew *crew, const struct member *member)
{
	const char *who = member->launched && !member->daemon_pid ? "the launcher" : "stagefsd";
	const char *advice =
		member->launched && !member->daemon_pid
			? "check the host's name, and that the launcher runs a command there without asking anything"
			: "look at the node's disk and limits, and at the log that --log keeps";
	char *words, *trouble;

	if (member->state == MEMBER_REFUSED)
		return json_get_bytes(member->answer, "error");
	words = last_words(member);
	if (member->state == MEMBER_SILENT)
		trouble = xasprintf("%s timed out: no answer in %g s%s; %s, or raise --start-timeout", who,
				    (double)crew->timeout_ns / NS_PER_S, words, advice);
	else
		trouble = xasprintf("%s ended early with %s %d%s; %s", who,
				    member->exit.si_code == CLD_EXITED ? "exit status" : "signal",
				    member->exit.si_status, words, advice);
	free(words);
	return trouble;
}

void crew_free(struct crew *crew)
{
	for (size_t i = 0; i < crew->count; i++) {
		json_decref(crew->members[i].answer);
		json_decref(crew->members[i].order);
		lines_free(&crew->members[i].lines);
	}
	free(crew->members);
	close_once(&crew->signal_fd);
}
