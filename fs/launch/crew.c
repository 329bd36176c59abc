/* One poll loop over every launcher's three pipes. Nothing here sleeps: each wait ends with an event or a deadline. */
#include "fs/launch/crew.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/control/gather.h"
#include "fs/control/startup.h"
#include "fs/control/tunnel.h"
#include "fs/launch/tree.h"

/* After one node has failed, how long the others get to finish the step, and so to tell what they have made. */
#define STRAGGLER_NS (2 * NS_PER_S)
/* How long daemons get to undo their start, and launchers to act on SIGTERM. */
#define UNDO_NS (JOB_TIMEOUT_NS + 2 * NS_PER_S)
#define TERM_NS NS_PER_S
#define BEAT_NS NS_PER_S

enum {
	FD_INTERRUPT,
	FD_ORDER,
	FD_CHILD,
	NR_OWN_FDS,
};

static int catch_signals(const int *numbers)
{
	struct sigaction action;
	sigset_t set;

	sigemptyset(&set);
	for (; *numbers; numbers++)
		if (sigaction(*numbers, NULL, &action) == 0 && action.sa_handler != SIG_IGN)
			sigaddset(&set, *numbers);
	sigprocmask(SIG_BLOCK, &set, NULL);
	return signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
}

void crew_init(struct crew *crew, size_t count, int64_t timeout_ns, size_t fan_out)
{
	struct rlimit files;

	/* At worst every member is taken over from a hub, which has two members or more. */
	*crew = (struct crew){ .members = xcalloc(count, sizeof(struct member)),
			       .sorted = xcalloc(count, sizeof(struct member *)),
			       .links = xcalloc(2 * count + 1, sizeof(struct link)),
			       .count = count,
			       .timeout_ns = timeout_ns,
			       .fan_out = MAX(fan_out, 2),
			       .order_fd = -1,
			       .answer_fd = -1 };
	if (getrlimit(RLIMIT_NOFILE, &files) == 0 && files.rlim_cur < 5 * count + 64) {
		files.rlim_cur = files.rlim_max;
		setrlimit(RLIMIT_NOFILE, &files);
	}
	signal(SIGPIPE, SIG_IGN);
	signal(SIGCHLD, SIG_DFL);
	crew->interrupt_fd = catch_signals((const int[]){ SIGINT, SIGTERM, SIGHUP, 0 });
	crew->child_fd = catch_signals((const int[]){ SIGCHLD, 0 });
}

static void drain_signals(int fd)
{
	struct signalfd_siginfo info;

	while (read(fd, &info, sizeof(info)) == sizeof(info))
		;
}

/* Returns the time by which it must be called again. */
static int64_t beat(struct crew *crew)
{
	static const char line[] = "\n" MARK_ANSWER "{\"alive\":true}\n";

	if (crew->answer_fd < 0)
		return INT64_MAX;
	if (awake_ns() >= crew->beat_ns) {
		write_all(crew->answer_fd, line, sizeof(line) - 1, INT64_MAX);
		crew->beat_ns = awake_ns() + BEAT_NS;
	}
	return crew->beat_ns;
}

/* Waits for events once, and handles them. */
static void pump(struct crew *crew, int64_t deadline_ns)
{
	size_t nr_links = crew->nr_links;
	struct pollfd *own = xcalloc(NR_OWN_FDS + 3 * nr_links, sizeof(*own)), *fds = own + NR_OWN_FDS;
	int64_t beat_ns = beat(crew);

	own[FD_INTERRUPT] = (struct pollfd){ crew->interrupt_fd, POLLIN, 0 };
	own[FD_ORDER] = (struct pollfd){ crew->interrupted ? -1 : crew->order_fd, POLLIN, 0 };
	own[FD_CHILD] = (struct pollfd){ crew->child_fd, POLLIN, 0 };
	for (size_t i = 0; i < nr_links; i++) {
		const struct link *link = &crew->links[i];

		fds[3 * i] = (struct pollfd){ link->order ? link->child.input_fd : -1, POLLOUT, 0 };
		fds[3 * i + 1] = (struct pollfd){ link->child.error_fd, POLLIN, 0 };
		fds[3 * i + 2] = (struct pollfd){ link->child.output_fd, POLLIN, 0 };
	}
	poll(own, NR_OWN_FDS + 3 * nr_links, poll_timeout_ms(MIN(deadline_ns, beat_ns)));
	crew->interrupted |= own[FD_INTERRUPT].revents || own[FD_ORDER].revents;
	if (own[FD_INTERRUPT].revents)
		drain_signals(crew->interrupt_fd);
	if (own[FD_CHILD].revents)
		drain_signals(crew->child_fd);
	for (size_t i = 0; i < nr_links; i++) {
		if (fds[3 * i].revents)
			link_write(&crew->links[i]);
		if (fds[3 * i + 1].revents)
			link_read_errors(&crew->links[i]);
		if (fds[3 * i + 2].revents)
			link_read(&crew->links[i], tree_hear, crew);
		if (own[FD_CHILD].revents)
			link_check_exit(&crew->links[i]);
	}
	free(own);
}

/* A hub keeps the time limit for its own nodes, so it need only show that it lives. */
static int64_t deadline_of(const struct crew *crew, const struct link *link)
{
	if (link->kind == LINK_HUB && link->peer_pid)
		return link->heard_ns + crew->timeout_ns + 2 * BEAT_NS;
	return crew->progress_ns + crew->timeout_ns;
}

/*
 * Returns the next deadline, or 0 if no answer is due. `worth_waiting` says whether one who is still to answer may have
 * made something.
 */
static int64_t review(struct crew *crew, bool *worth_waiting)
{
	int64_t next_ns = 0, now_ns = awake_ns();

	*worth_waiting = false;
	for (size_t i = 0; i < crew->nr_links; i++) {
		struct link *link = &crew->links[i];
		int64_t deadline_ns = deadline_of(crew, link);

		if (link->asked && link->child.output_fd < 0)
			tree_lose(crew, link, MEMBER_ENDED);
		if (link->asked && now_ns >= deadline_ns)
			tree_lose(crew, link, MEMBER_SILENT);
		if (!link->asked)
			continue;
		next_ns = next_ns ? MIN(next_ns, deadline_ns) : deadline_ns;
		*worth_waiting |= link->kind == LINK_HUB ? link->leads : link->peer_pid != 0;
	}
	return next_ns;
}

static bool any_failed(const struct crew *crew)
{
	for (size_t i = 0; i < crew->count; i++)
		if (member_has_failed(&crew->members[i]) && !crew->members[i].dropped)
			return true;
	return false;
}

int crew_await(struct crew *crew)
{
	int64_t deadline_ns, give_up_ns = INT64_MAX;
	bool worth_waiting;

	for (size_t i = 0; i < crew->nr_links; i++)
		tree_send(crew, &crew->links[i]);
	json_decref(crew->common);
	crew->common = NULL;
	crew->progress_ns = awake_ns();
	while ((deadline_ns = review(crew, &worth_waiting))) {
		int64_t now_ns = awake_ns();

		if (crew->interrupted || (!crew->patient && any_failed(crew)))
			give_up_ns = MIN(give_up_ns, worth_waiting ? now_ns + STRAGGLER_NS : now_ns);
		if (now_ns >= give_up_ns)
			break;
		pump(crew, MIN(deadline_ns, give_up_ns));
	}
	return crew->interrupted ? -EINTR : any_failed(crew) ? -EIO : 0;
}

int crew_gather(struct crew *crew, const struct launch *launch, const json_t *hosts)
{
	struct gathering gathering;
	struct reason why;
	int err = gather(launch, hosts, crew->timeout_ns, crew->interrupt_fd, &gathering, &why);

	if (gathering.launcher.pid)
		crew->links[crew->nr_links++] = (struct link){ .kind = LINK_WHOLE, .child = gathering.launcher };
	crew->interrupted |= err == -EINTR;
	for (size_t i = 0; i < crew->count && !crew->interrupted; i++) {
		struct member *member = &crew->members[i];
		json_t *ticket = json_array_get(gathering.tickets, member->node);

		if (json_is_object(ticket))
			member->ticket = json_incref(ticket);
		else
			member_refuse(member, xstrdup(why.text));
		json_array_set_new(gathering.tickets, member->node, json_null());
	}
	if (crew->count < json_array_size(hosts))
		tunnel_dismiss(gathering.tickets);
	json_decref(gathering.tickets);
	return crew->interrupted ? -EINTR : any_failed(crew) ? -EIO : 0;
}

int crew_launch(struct crew *crew, const struct launch *launch)
{
	int err;

	crew->launch = *launch;
	tree_launch(crew);
	err = crew_await(crew);
	crew->launch = (struct launch){ 0 };
	return err;
}

void crew_tell(struct member *member, json_t *order)
{
	json_decref(member->order);
	member->order = order;
	member->due = true;
	member->state = MEMBER_ASKED;
}

void crew_tell_all(struct crew *crew, json_t *order)
{
	json_decref(crew->common);
	crew->common = order;
	for (size_t i = 0; i < crew->count; i++)
		if (crew->members[i].state == MEMBER_READY && !crew->members[i].dropped)
			crew_tell(&crew->members[i], NULL);
}

void crew_drop(struct member *member)
{
	const struct link *link = member->link;

	member->dropped = true;
	if (member->state == MEMBER_SILENT && link && (link->kind == LINK_DAEMON || link->silent))
		link_signal(link, SIGKILL);
}

static const struct link *whole_launcher(const struct crew *crew)
{
	return crew->nr_links && crew->links[0].kind == LINK_WHOLE ? crew->links : NULL;
}

pid_t member_launcher_pid(const struct crew *crew, const struct member *member)
{
	return (whole_launcher(crew) ? whole_launcher(crew) : member->link)->child.pid;
}

void crew_release(struct crew *crew)
{
	for (size_t i = 0; i < crew->nr_links; i++)
		link_close(&crew->links[i]);
}

/* Whether there is reason to think that it will end by itself. */
static bool is_leaving(const struct link *link)
{
	return link->peer_pid && !link->silent;
}

static bool is_leaving_hub(const struct link *link)
{
	return link->kind == LINK_HUB && is_leaving(link);
}

/* It follows its processes, if it has been possible to talk to them. */
static bool is_whole(const struct link *link)
{
	return link->kind == LINK_WHOLE;
}

static bool is_closing(const struct link *link)
{
	return link->child.output_fd < 0;
}

/* Waits while a running launcher meets the condition, which may be NULL. */
static void await_exits(struct crew *crew, bool (*condition)(const struct link *link), int64_t wait_ns)
{
	int64_t deadline_ns = awake_ns() + wait_ns;

	for (size_t i = 0; i < crew->nr_links; i++) {
		struct link *link = &crew->links[i];

		link_check_exit(link);
		while (link_is_running(link) && (!condition || condition(link)) && awake_ns() < deadline_ns) {
			for (size_t k = 0; k < crew->nr_links; k++)
				if (!crew->links[k].order)
					close_once(&crew->links[k].child.input_fd);
			pump(crew, deadline_ns);
		}
	}
}

static void signal_all(struct crew *crew, int number)
{
	for (size_t i = 0; i < crew->nr_links; i++)
		link_signal(&crew->links[i], number);
	await_exits(crew, NULL, TERM_NS);
}

/* A hub gives a last report, which has its launchers' last words. */
static void send_last_order(struct crew *crew, json_t *order)
{
	json_t *end = json_pack("{s:s, s:O?}", "step", "end", "order", order);

	for (size_t i = 0; i < crew->nr_links; i++) {
		struct link *link = &crew->links[i];

		/* Nothing that comes from here on may launch anything. */
		if (link->kind == LINK_HUB)
			link->asked = link->leads && !link->silent;
		if (link->peer_pid && (order || link->kind == LINK_HUB))
			link_send(link, link->kind == LINK_HUB ? end : order);
	}
	json_decref(end);
	json_decref(order);
}

void crew_end(struct crew *crew, json_t *order)
{
	crew->order_fd = -1;
	send_last_order(crew, order);
	await_exits(crew, is_closing, TERM_NS);
	await_exits(crew, is_leaving, UNDO_NS);
	await_exits(crew, is_leaving_hub, UNDO_NS);
	if (crew->nr_links > 1)
		await_exits(crew, is_whole, TERM_NS);
	signal_all(crew, SIGTERM);
	signal_all(crew, SIGKILL);
	for (size_t i = 0; i < crew->nr_links; i++) {
		struct link *link = &crew->links[i];

		for (int reads = 0; reads < 32 && link->child.error_fd >= 0 && link_read_errors(link);)
			reads++;
		waitpid(link->child.pid, NULL, WNOHANG);
	}
	crew_release(crew);
}

const struct member *crew_culprit(const struct crew *crew, size_t *nr_failed)
{
	const struct member *culprit = NULL;

	*nr_failed = 0;
	for (size_t i = 0; i < crew->count; i++) {
		const struct member *member = &crew->members[i];

		if (member->dropped)
			continue;
		*nr_failed += member_has_failed(member);
		/* Others may have failed only because they could not reach one that ended. */
		if (member_has_failed(member) && (!culprit || member->state > culprit->state))
			culprit = member;
	}
	return culprit;
}

char *member_trouble(const struct crew *crew, const struct member *member)
{
	const struct link *link = member->link;
	const char *who = "stagefsd", *advice = "look at the node's disk and limits, and at the log that --log keeps";
	char *words, *trouble;

	if (member->state == MEMBER_REFUSED)
		return json_get_bytes(member->answer, "error");
	if (member->trouble || !link)
		return xstrdup(member->trouble ? member->trouble : "it was not reached");
	if (member->launched && !link->peer_pid) {
		who = member->ticket ? "the connection to it" : "the launcher";
		advice = member->ticket ? "look for a firewall, or give a --launcher with {host}"
					: "check the host's name, and that the launcher runs a command there without "
					  "asking anything";
	}
	/* What a daemon prints goes to the launcher that started it. */
	words = last_words_quote(whole_launcher(crew) && link->peer_pid ? &whole_launcher(crew)->said : &link->said);
	if (member->state == MEMBER_SILENT)
		trouble = xasprintf("%s timed out: no answer in %g s%s; %s, or raise --start-timeout", who,
				    (double)crew->timeout_ns / NS_PER_S, words, advice);
	else if (member->ticket && member->launched)
		trouble = xasprintf("%s ended early%s; %s", who, words, advice);
	else
		trouble = xasprintf("%s ended early with %s %d%s; %s", who,
				    link->exit.si_code == CLD_EXITED ? "exit status" : "signal", link->exit.si_status,
				    words, advice);
	free(words);
	return trouble;
}

void crew_free(struct crew *crew)
{
	crew_release(crew);
	for (size_t i = 0; i < crew->count; i++) {
		json_decref(crew->members[i].answer);
		json_decref(crew->members[i].order);
		json_decref(crew->members[i].ticket);
		free(crew->members[i].trouble);
	}
	free(crew->members);
	free(crew->sorted);
	free(crew->links);
	close_once(&crew->interrupt_fd);
	close_once(&crew->child_fd);
}
