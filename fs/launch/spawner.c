/* One poll loop over every launcher's three pipes. Nothing here sleeps: each wait ends with an event or a deadline. */
#include "fs/launch/spawner.h"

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

void spawner_init(struct spawner *spawner, size_t count, int64_t timeout_ns, size_t fan_out)
{
	struct rlimit files;

	/* At worst every member is taken over from a hub, which has two members or more. */
	*spawner = (struct spawner){ .members = xcalloc(count, sizeof(struct spawned_node)),
				     .sorted = xcalloc(count, sizeof(struct spawned_node *)),
				     .links = xcalloc(2 * count + 1, sizeof(struct launcher_link)),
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
	spawner->interrupt_fd = catch_signals((const int[]){ SIGINT, SIGTERM, SIGHUP, 0 });
	spawner->child_fd = catch_signals((const int[]){ SIGCHLD, 0 });
}

static void drain_signals(int fd)
{
	struct signalfd_siginfo info;

	while (read(fd, &info, sizeof(info)) == sizeof(info))
		;
}

/* Returns the time by which it must be called again. */
static int64_t beat(struct spawner *spawner)
{
	static const char line[] = "\n" MARK_ANSWER "{\"alive\":true}\n";

	if (spawner->answer_fd < 0)
		return INT64_MAX;
	if (awake_ns() >= spawner->beat_ns) {
		write_all(spawner->answer_fd, line, sizeof(line) - 1, INT64_MAX);
		spawner->beat_ns = awake_ns() + BEAT_NS;
	}
	return spawner->beat_ns;
}

/* Waits for events once, and handles them. */
static void pump(struct spawner *spawner, int64_t deadline_ns)
{
	size_t nr_links = spawner->nr_links;
	struct pollfd *own = xcalloc(NR_OWN_FDS + 3 * nr_links, sizeof(*own)), *fds = own + NR_OWN_FDS;
	int64_t beat_ns = beat(spawner);

	own[FD_INTERRUPT] = (struct pollfd){ spawner->interrupt_fd, POLLIN, 0 };
	own[FD_ORDER] = (struct pollfd){ spawner->interrupted ? -1 : spawner->order_fd, POLLIN, 0 };
	own[FD_CHILD] = (struct pollfd){ spawner->child_fd, POLLIN, 0 };
	for (size_t i = 0; i < nr_links; i++) {
		const struct launcher_link *link = &spawner->links[i];

		fds[3 * i] = (struct pollfd){ link->order ? link->child.input_fd : -1, POLLOUT, 0 };
		fds[3 * i + 1] = (struct pollfd){ link->child.error_fd, POLLIN, 0 };
		fds[3 * i + 2] = (struct pollfd){ link->child.output_fd, POLLIN, 0 };
	}
	poll(own, NR_OWN_FDS + 3 * nr_links, poll_timeout_ms(MIN(deadline_ns, beat_ns)));
	spawner->interrupted |= own[FD_INTERRUPT].revents || own[FD_ORDER].revents;
	if (own[FD_INTERRUPT].revents)
		drain_signals(spawner->interrupt_fd);
	if (own[FD_CHILD].revents)
		drain_signals(spawner->child_fd);
	for (size_t i = 0; i < nr_links; i++) {
		if (fds[3 * i].revents)
			link_write(&spawner->links[i]);
		if (fds[3 * i + 1].revents)
			link_read_errors(&spawner->links[i]);
		if (fds[3 * i + 2].revents)
			link_read(&spawner->links[i], tree_hear, spawner);
		if (own[FD_CHILD].revents)
			link_check_exit(&spawner->links[i]);
	}
	free(own);
}

/* A hub keeps the time limit for its own nodes, so it need only show that it lives. */
static int64_t deadline_of(const struct spawner *spawner, const struct launcher_link *link)
{
	if (link->kind == LINK_HUB && link->peer_pid)
		return link->heard_ns + spawner->timeout_ns + 2 * BEAT_NS;
	return spawner->progress_ns + spawner->timeout_ns;
}

/*
 * Returns the next deadline, or 0 if no answer is due. `worth_waiting` says whether one who is still to answer may have
 * made something.
 */
static int64_t review(struct spawner *spawner, bool *worth_waiting)
{
	int64_t next_ns = 0, now_ns = awake_ns();

	*worth_waiting = false;
	for (size_t i = 0; i < spawner->nr_links; i++) {
		struct launcher_link *link = &spawner->links[i];
		int64_t deadline_ns = deadline_of(spawner, link);

		if (link->asked && link->child.output_fd < 0)
			tree_lose(spawner, link, MEMBER_ENDED);
		if (link->asked && now_ns >= deadline_ns)
			tree_lose(spawner, link, MEMBER_SILENT);
		if (!link->asked)
			continue;
		next_ns = next_ns ? MIN(next_ns, deadline_ns) : deadline_ns;
		*worth_waiting |= link->kind == LINK_HUB ? link->leads : link->peer_pid != 0;
	}
	return next_ns;
}

static bool any_failed(const struct spawner *spawner)
{
	for (size_t i = 0; i < spawner->count; i++)
		if (member_has_failed(&spawner->members[i]) && !spawner->members[i].dropped)
			return true;
	return false;
}

int spawner_await(struct spawner *spawner)
{
	int64_t deadline_ns, give_up_ns = INT64_MAX;
	bool worth_waiting;

	for (size_t i = 0; i < spawner->nr_links; i++)
		tree_send(spawner, &spawner->links[i]);
	json_decref(spawner->common);
	spawner->common = NULL;
	spawner->progress_ns = awake_ns();
	while ((deadline_ns = review(spawner, &worth_waiting))) {
		int64_t now_ns = awake_ns();

		if (spawner->interrupted || (!spawner->patient && any_failed(spawner)))
			give_up_ns = MIN(give_up_ns, worth_waiting ? now_ns + STRAGGLER_NS : now_ns);
		if (now_ns >= give_up_ns)
			break;
		pump(spawner, MIN(deadline_ns, give_up_ns));
	}
	return spawner->interrupted ? -EINTR : any_failed(spawner) ? -EIO : 0;
}

int spawner_gather(struct spawner *spawner, const struct launch *launch, const json_t *hosts)
{
	struct gather_result gathered;
	struct reason why;
	int err = gather(launch, hosts, spawner->timeout_ns, spawner->interrupt_fd, &gathered, &why);

	if (gathered.launcher.pid)
		spawner->links[spawner->nr_links++] =
			(struct launcher_link){ .kind = LINK_WHOLE, .child = gathered.launcher };
	spawner->interrupted |= err == -EINTR;
	for (size_t i = 0; i < spawner->count && !spawner->interrupted; i++) {
		struct spawned_node *member = &spawner->members[i];
		json_t *ticket = json_array_get(gathered.tickets, member->node);

		if (json_is_object(ticket))
			member->ticket = json_incref(ticket);
		else
			member_refuse(member, xstrdup(why.text));
		json_array_set_new(gathered.tickets, member->node, json_null());
	}
	if (spawner->count < json_array_size(hosts))
		tunnel_dismiss(gathered.tickets);
	json_decref(gathered.tickets);
	return spawner->interrupted ? -EINTR : any_failed(spawner) ? -EIO : 0;
}

int spawner_launch(struct spawner *spawner, const struct launch *launch)
{
	int err;

	spawner->launch = *launch;
	tree_launch(spawner);
	err = spawner_await(spawner);
	spawner->launch = (struct launch){ 0 };
	return err;
}

void spawner_tell(struct spawned_node *member, json_t *order)
{
	json_decref(member->order);
	member->order = order;
	member->due = true;
	member->state = MEMBER_ASKED;
}

void spawner_tell_all(struct spawner *spawner, json_t *order)
{
	json_decref(spawner->common);
	spawner->common = order;
	for (size_t i = 0; i < spawner->count; i++)
		if (spawner->members[i].state == MEMBER_READY && !spawner->members[i].dropped)
			spawner_tell(&spawner->members[i], NULL);
}

void spawner_drop(struct spawned_node *member)
{
	const struct launcher_link *link = member->link;

	member->dropped = true;
	if (member->state == MEMBER_SILENT && link && (link->kind == LINK_DAEMON || link->silent))
		link_signal(link, SIGKILL);
}

static const struct launcher_link *whole_launcher(const struct spawner *spawner)
{
	return spawner->nr_links && spawner->links[0].kind == LINK_WHOLE ? spawner->links : NULL;
}

pid_t member_launcher_pid(const struct spawner *spawner, const struct spawned_node *member)
{
	return (whole_launcher(spawner) ? whole_launcher(spawner) : member->link)->child.pid;
}

void spawner_release(struct spawner *spawner)
{
	for (size_t i = 0; i < spawner->nr_links; i++)
		link_close(&spawner->links[i]);
}

/* Whether there is reason to think that it will end by itself. */
static bool is_leaving(const struct launcher_link *link)
{
	return link->peer_pid && !link->silent;
}

static bool is_leaving_hub(const struct launcher_link *link)
{
	return link->kind == LINK_HUB && is_leaving(link);
}

/* It follows its processes, if it has been possible to talk to them. */
static bool is_whole(const struct launcher_link *link)
{
	return link->kind == LINK_WHOLE;
}

static bool is_closing(const struct launcher_link *link)
{
	return link->child.output_fd < 0;
}

/* Waits while a running launcher meets the condition, which may be NULL. */
static void await_exits(struct spawner *spawner, bool (*condition)(const struct launcher_link *link), int64_t wait_ns)
{
	int64_t deadline_ns = awake_ns() + wait_ns;

	for (size_t i = 0; i < spawner->nr_links; i++) {
		struct launcher_link *link = &spawner->links[i];

		link_check_exit(link);
		while (link_is_running(link) && (!condition || condition(link)) && awake_ns() < deadline_ns) {
			for (size_t k = 0; k < spawner->nr_links; k++)
				if (!spawner->links[k].order)
					close_once(&spawner->links[k].child.input_fd);
			pump(spawner, deadline_ns);
		}
	}
}

static void signal_all(struct spawner *spawner, int number)
{
	for (size_t i = 0; i < spawner->nr_links; i++)
		link_signal(&spawner->links[i], number);
	await_exits(spawner, NULL, TERM_NS);
}

/* A hub gives a last report, which has its launchers' last output. */
static void send_last_order(struct spawner *spawner, json_t *order)
{
	json_t *end = json_pack("{s:s, s:O?}", "step", "end", "order", order);

	for (size_t i = 0; i < spawner->nr_links; i++) {
		struct launcher_link *link = &spawner->links[i];

		/* Nothing that comes from here on may launch anything. */
		if (link->kind == LINK_HUB)
			link->asked = link->leads && !link->silent;
		if (link->peer_pid && (order || link->kind == LINK_HUB))
			link_send(link, link->kind == LINK_HUB ? end : order);
	}
	json_decref(end);
	json_decref(order);
}

void spawner_end(struct spawner *spawner, json_t *order)
{
	spawner->order_fd = -1;
	send_last_order(spawner, order);
	await_exits(spawner, is_closing, TERM_NS);
	await_exits(spawner, is_leaving, UNDO_NS);
	await_exits(spawner, is_leaving_hub, UNDO_NS);
	if (spawner->nr_links > 1)
		await_exits(spawner, is_whole, TERM_NS);
	signal_all(spawner, SIGTERM);
	signal_all(spawner, SIGKILL);
	for (size_t i = 0; i < spawner->nr_links; i++) {
		struct launcher_link *link = &spawner->links[i];

		for (int reads = 0; reads < 32 && link->child.error_fd >= 0 && link_read_errors(link);)
			reads++;
		waitpid(link->child.pid, NULL, WNOHANG);
	}
	spawner_release(spawner);
}

const struct spawned_node *spawner_worst_failure(const struct spawner *spawner, size_t *nr_failed)
{
	const struct spawned_node *worst = NULL;

	*nr_failed = 0;
	for (size_t i = 0; i < spawner->count; i++) {
		const struct spawned_node *member = &spawner->members[i];

		if (member->dropped)
			continue;
		*nr_failed += member_has_failed(member);
		/* Others may have failed only because they could not reach one that ended. */
		if (member_has_failed(member) && (!worst || member->state > worst->state))
			worst = member;
	}
	return worst;
}

char *member_failure(const struct spawner *spawner, const struct spawned_node *member)
{
	const struct launcher_link *link = member->link;
	const char *who = "stagefsd", *advice = "look at the node's disk and limits, and at the log that --log keeps";
	char *words, *problem;

	if (member->state == MEMBER_REFUSED)
		return json_get_bytes(member->answer, "error");
	if (member->problem || !link)
		return xstrdup(member->problem ? member->problem : "it was not reached");
	if (member->launched && !link->peer_pid) {
		who = member->ticket ? "the connection to it" : "the launcher";
		advice = member->ticket ? "look for a firewall, or give a --launcher with {host}"
					: "check the host's name, and that the launcher runs a command there without "
					  "asking anything";
	}
	/* What a daemon prints goes to the launcher that started it. */
	words = output_tail_quote(whole_launcher(spawner) && link->peer_pid ? &whole_launcher(spawner)->said
									    : &link->said);
	if (member->state == MEMBER_SILENT)
		problem = xasprintf("%s timed out: no answer in %g s%s; %s, or raise --start-timeout", who,
				    (double)spawner->timeout_ns / NS_PER_S, words, advice);
	else if (member->ticket && member->launched)
		problem = xasprintf("%s ended early%s; %s", who, words, advice);
	else
		problem = xasprintf("%s ended early with %s %d%s; %s", who,
				    link->exit.si_code == CLD_EXITED ? "exit status" : "signal", link->exit.si_status,
				    words, advice);
	free(words);
	return problem;
}

void spawner_free(struct spawner *spawner)
{
	spawner_release(spawner);
	for (size_t i = 0; i < spawner->count; i++) {
		json_decref(spawner->members[i].answer);
		json_decref(spawner->members[i].order);
		json_decref(spawner->members[i].ticket);
		free(spawner->members[i].problem);
	}
	free(spawner->members);
	free(spawner->sorted);
	free(spawner->links);
	close_once(&spawner->interrupt_fd);
	close_once(&spawner->child_fd);
}
