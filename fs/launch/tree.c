/*
 * The tree of launchers. A hub greets as a daemon does, and then answers each of these with a report on its members:
 *
 *   launch   hosts and settings; it starts its own host's daemon directly, and the others through the launcher
 *   round    what all are told, and what each alone
 *   end      as crew_end(); then it exits
 *
 * Many sites let no compute node log in to another. So whoever is above a hub launches what that could not.
 */
#include "fs/launch/tree.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/control/sealed.h"
#include "fs/control/startup.h"
#include "fs/control/tunnel.h"
#include "fs/net/op.h"

void member_refuse(struct member *member, char *words)
{
	json_decref(member->answer);
	member->answer = json_pack("{s:o}", "error", json_bytes(words));
	member->state = MEMBER_REFUSED;
	free(words);
}

static int start_child(const struct crew *crew, const struct member *member, struct link *link)
{
	struct launch launch = crew->launch;

	launch.host = member->host;
	launch.argument = link->kind == LINK_HUB ? ARGUMENT_HUB : ARGUMENT_NODE;
	if (member->launched && member->ticket)
		return tunnel_start(member->ticket, launch.argument, &link->child);
	if (!member->launched)
		launch.launcher = NULL;
	/* Whatever ends a hub's process group must end its daemon too. */
	launch.same_session = !member->launched && crew->order_fd >= 0;
	return sealed_start(&launch, &link->child);
}

/* Returns whether to go on launching. */
static bool add_link(struct crew *crew, struct member **members, size_t count)
{
	struct link *link = &crew->links[crew->nr_links];
	int err;

	*link = (struct link){
		.kind = count > 1 ? LINK_HUB : LINK_DAEMON, .members = members, .nr_members = count, .asked = true
	};
	err = start_child(crew, members[0], link);
	for (size_t i = 0; i < count; i++) {
		members[i]->link = err ? NULL : link;
		members[i]->state = MEMBER_ASKED;
		if (err)
			member_refuse(members[i], xasprintf("cannot start its launcher: %s; raise this host's limit "
							    "(ulimit -%c)",
							    strerror(-err), err == -EMFILE ? 'n' : 'u'));
	}
	crew->nr_links += !err;
	crew->progress_ns = awake_ns();
	return !err || crew->patient;
}

void tree_launch(struct crew *crew)
{
	size_t count = 0, nr_direct = 0, nr_groups;
	bool go_on = true;

	for (size_t i = 0; i < crew->count; i++)
		if (crew->members[i].launched && crew->members[i].state == MEMBER_ABSENT)
			crew->sorted[count++] = &crew->members[i];
	nr_groups = tree_groups((uint32_t)count, (uint32_t)crew->fan_out);
	for (size_t group = 0; go_on && group < nr_groups; group++) {
		size_t first = group * count / nr_groups, end = (group + 1) * count / nr_groups;

		go_on = add_link(crew, crew->sorted + first, end - first);
	}
	for (size_t i = 0; go_on && i < crew->count; i++)
		if (!crew->members[i].launched) {
			crew->sorted[count + nr_direct] = &crew->members[i];
			go_on = add_link(crew, crew->sorted + count + nr_direct++, 1);
		}
}

static void take_over(struct crew *crew, struct member **member)
{
	(*member)->daemon_pid = 0;
	crew->nr_taken_over++;
	add_link(crew, member, 1);
}

static void ask(struct link *link, json_t *order)
{
	link->asked = true;
	link->heard_ns = awake_ns();
	link_send(link, order);
	json_decref(order);
}

static json_t *launch_order(const struct crew *crew, const struct link *link)
{
	json_t *members = json_array();

	for (size_t i = 0; i < link->nr_members; i++)
		json_array_append_new(members, json_pack("{s:s, s:O?}", "host", link->members[i]->host, "ticket",
							 link->members[i]->ticket));
	return json_pack("{s:s, s:o, s:o, s:o, s:I, s:I, s:b, s:o}", "step", "launch", "launcher",
			 json_bytes(crew->launch.launcher), "program", json_bytes(crew->launch.program), "directory",
			 json_bytes(crew->launch.directory), "timeout_ns", (json_int_t)crew->timeout_ns, "fan_out",
			 (json_int_t)crew->fan_out, "patient", crew->patient, "members", members);
}

void tree_send(struct crew *crew, struct link *link)
{
	json_t *each = json_array(), *order;
	bool any = false;

	for (size_t i = 0; i < link->nr_members; i++) {
		struct member *member = link->members[i];

		if (member->link != link || !member->due) {
			json_array_append_new(each, json_null());
			continue;
		}
		json_array_append_new(each, member->order ? member->order : json_object());
		member->order = NULL;
		member->due = false;
		any = true;
	}
	if (any && link->kind == LINK_HUB) {
		ask(link, json_pack("{s:s, s:O?, s:O, s:I}", "step", "round", "common", crew->common, "each", each,
				    "timeout_ns", (json_int_t)crew->timeout_ns));
	} else if (any) {
		order = json_copy(json_array_get(each, 0));
		json_object_update_missing(order, crew->common);
		ask(link, order);
	}
	json_decref(each);
}

static void take_answer(struct member *member, json_t *answer)
{
	json_decref(member->answer);
	member->answer = json_incref(answer);
	member->state = json_object_get(answer, "error") ? MEMBER_REFUSED : MEMBER_READY;
}

static void take_greeting(struct crew *crew, struct link *link, json_t *greeting)
{
	/* What came before was only a banner. */
	link->said = (struct last_words){ "" };
	link->peer_pid = MAX(json_get_int(greeting, "pid"), 1);
	if (strcmp(json_get_word(greeting, "version"), STAGEFS_VERSION) != 0 ||
	    json_get_int(greeting, "protocol") != PROTOCOL_VERSION) {
		tree_lose(crew, link, MEMBER_REFUSED);
		member_refuse(
			link->members[0],
			xasprintf("its stagefsd is version %.32s, and stagectl is %s; install the same on every host",
				  json_get_word(greeting, "version"), STAGEFS_VERSION));
	} else if (link->kind == LINK_HUB) {
		ask(link, launch_order(crew, link));
	} else {
		link->members[0]->daemon_pid = link->peer_pid;
		take_answer(link->members[0], greeting);
	}
}

static void take_report(struct crew *crew, struct link *link, const json_t *report)
{
	for (size_t i = 0; i < link->nr_members; i++) {
		const json_t *row = json_array_get(json_object_get(report, "members"), i);
		enum member_state state = (enum member_state)json_get_int(row, "state");
		struct member *member = link->members[i];

		if (member->link != link || member->dropped)
			continue;
		if (!link->leads && state != MEMBER_READY && !crew->interrupted) {
			take_over(crew, link->members + i);
			continue;
		}
		take_answer(member, json_object_get(row, "answer"));
		member->state = state;
		member->daemon_pid = json_get_int(row, "pid");
		free(member->trouble);
		member->trouble = json_get_bytes(row, "trouble");
	}
	crew->nr_taken_over += link->leads ? 0 : (size_t)json_get_int(report, "taken_over");
	link->leads = true;
}

void tree_hear(void *arg, struct link *link, json_t *answer)
{
	struct crew *crew = arg;

	link->heard_ns = awake_ns();
	if (!json_get_bool(answer, "alive")) {
		crew->progress_ns = link->heard_ns;
		link->asked = false;
		if (!link->peer_pid)
			take_greeting(crew, link, answer);
		else if (link->kind == LINK_HUB)
			take_report(crew, link, answer);
		else
			take_answer(link->members[0], answer);
	}
	json_decref(answer);
}

void tree_lose(struct crew *crew, struct link *link, enum member_state state)
{
	link->asked = false;
	link->silent = state == MEMBER_SILENT;
	for (size_t i = 0; i < link->nr_members; i++) {
		struct member *member = link->members[i];

		if (member->link != link || member->dropped)
			continue;
		/* The nodes below a hub are not to blame for it. */
		member->state = i == 0 || crew->patient ? state : MEMBER_ABSENT;
		if (i > 0 && crew->patient && !link->leads)
			add_link(crew, link->members + i, 1);
	}
}
