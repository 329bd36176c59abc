/*
 * The tree of launchers. A hub greets as a daemon does, and then answers each of these with a report on its members:
 *
 *   launch   hosts and settings; it starts its own host's daemon directly, and the others through the launcher
 *   round    what all are told, and what each alone
 *   end      as spawner_end(); then it exits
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

void member_refuse(struct spawned_node *member, char *words)
{
	json_decref(member->answer);
	member->answer = json_pack("{s:o}", "error", json_bytes(words));
	member->state = MEMBER_REFUSED;
	free(words);
}

static int start_child(const struct spawner *spawner, const struct spawned_node *member, struct launcher_link *link)
{
	struct launch launch = spawner->launch;

	launch.host = member->host;
	launch.argument = link->kind == LINK_HUB ? ARGUMENT_HUB : ARGUMENT_NODE;
	if (member->launched && member->ticket)
		return tunnel_start(member->ticket, launch.argument, &link->child);
	if (!member->launched)
		launch.launcher = NULL;
	/* Whatever ends a hub's process group must end its daemon too. */
	launch.same_session = !member->launched && spawner->order_fd >= 0;
	return sealed_start(&launch, &link->child);
}

/* Returns whether to go on launching. */
static bool add_link(struct spawner *spawner, struct spawned_node **members, size_t count)
{
	struct launcher_link *link = &spawner->links[spawner->nr_links];
	int err;

	*link = (struct launcher_link){
		.kind = count > 1 ? LINK_HUB : LINK_DAEMON, .members = members, .nr_members = count, .asked = true
	};
	err = start_child(spawner, members[0], link);
	for (size_t i = 0; i < count; i++) {
		members[i]->link = err ? NULL : link;
		members[i]->state = MEMBER_ASKED;
		if (err)
			member_refuse(members[i], xasprintf("cannot start its launcher: %s; raise this host's limit "
							    "(ulimit -%c)",
							    strerror(-err), err == -EMFILE ? 'n' : 'u'));
	}
	spawner->nr_links += !err;
	spawner->progress_ns = awake_ns();
	return !err || spawner->patient;
}

void tree_launch(struct spawner *spawner)
{
	size_t count = 0, nr_direct = 0, nr_groups;
	bool go_on = true;

	for (size_t i = 0; i < spawner->count; i++)
		if (spawner->members[i].launched && spawner->members[i].state == MEMBER_ABSENT)
			spawner->sorted[count++] = &spawner->members[i];
	nr_groups = tree_groups((uint32_t)count, (uint32_t)spawner->fan_out);
	for (size_t group = 0; go_on && group < nr_groups; group++) {
		size_t first = group * count / nr_groups, end = (group + 1) * count / nr_groups;

		go_on = add_link(spawner, spawner->sorted + first, end - first);
	}
	for (size_t i = 0; go_on && i < spawner->count; i++)
		if (!spawner->members[i].launched) {
			spawner->sorted[count + nr_direct] = &spawner->members[i];
			go_on = add_link(spawner, spawner->sorted + count + nr_direct++, 1);
		}
}

static void take_over(struct spawner *spawner, struct spawned_node **member)
{
	(*member)->daemon_pid = 0;
	spawner->nr_taken_over++;
	add_link(spawner, member, 1);
}

static void ask(struct launcher_link *link, json_t *order)
{
	link->asked = true;
	link->heard_ns = awake_ns();
	link_send(link, order);
	json_decref(order);
}

static json_t *launch_order(const struct spawner *spawner, const struct launcher_link *link)
{
	json_t *members = json_array();

	for (size_t i = 0; i < link->nr_members; i++)
		json_array_append_new(members, json_pack("{s:s, s:O?}", "host", link->members[i]->host, "ticket",
							 link->members[i]->ticket));
	return json_pack("{s:s, s:o, s:o, s:o, s:I, s:I, s:b, s:o}", "step", "launch", "launcher",
			 json_bytes(spawner->launch.launcher), "program", json_bytes(spawner->launch.program),
			 "directory", json_bytes(spawner->launch.directory), "timeout_ns",
			 (json_int_t)spawner->timeout_ns, "fan_out", (json_int_t)spawner->fan_out, "patient",
			 spawner->patient, "members", members);
}

void tree_send(struct spawner *spawner, struct launcher_link *link)
{
	json_t *each = json_array(), *order;
	bool any = false;

	for (size_t i = 0; i < link->nr_members; i++) {
		struct spawned_node *member = link->members[i];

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
		ask(link, json_pack("{s:s, s:O?, s:O, s:I}", "step", "round", "common", spawner->common, "each", each,
				    "timeout_ns", (json_int_t)spawner->timeout_ns));
	} else if (any) {
		order = json_copy(json_array_get(each, 0));
		json_object_update_missing(order, spawner->common);
		ask(link, order);
	}
	json_decref(each);
}

static void take_answer(struct spawned_node *member, json_t *answer)
{
	json_decref(member->answer);
	member->answer = json_incref(answer);
	member->state = json_object_get(answer, "error") ? MEMBER_REFUSED : MEMBER_READY;
}

static void take_greeting(struct spawner *spawner, struct launcher_link *link, json_t *greeting)
{
	/* What came before was only a banner. */
	link->said = (struct output_tail){ "" };
	link->peer_pid = MAX(json_get_int(greeting, "pid"), 1);
	if (strcmp(json_get_word(greeting, "version"), STAGEFS_VERSION) != 0 ||
	    json_get_int(greeting, "protocol") != PROTOCOL_VERSION) {
		tree_lose(spawner, link, MEMBER_REFUSED);
		member_refuse(
			link->members[0],
			xasprintf("its stagefsd is version %.32s, and stagectl is %s; install the same on every host",
				  json_get_word(greeting, "version"), STAGEFS_VERSION));
	} else if (link->kind == LINK_HUB) {
		ask(link, launch_order(spawner, link));
	} else {
		link->members[0]->daemon_pid = link->peer_pid;
		take_answer(link->members[0], greeting);
	}
}

static void take_report(struct spawner *spawner, struct launcher_link *link, const json_t *report)
{
	for (size_t i = 0; i < link->nr_members; i++) {
		const json_t *row = json_array_get(json_object_get(report, "members"), i);
		enum member_state state = (enum member_state)json_get_int(row, "state");
		struct spawned_node *member = link->members[i];

		if (member->link != link || member->dropped)
			continue;
		if (!link->leads && state != MEMBER_READY && !spawner->interrupted) {
			take_over(spawner, link->members + i);
			continue;
		}
		take_answer(member, json_object_get(row, "answer"));
		member->state = state;
		member->daemon_pid = json_get_int(row, "pid");
		free(member->problem);
		member->problem = json_get_bytes(row, "problem");
	}
	spawner->nr_taken_over += link->leads ? 0 : (size_t)json_get_int(report, "taken_over");
	link->leads = true;
}

void tree_hear(void *arg, struct launcher_link *link, json_t *answer)
{
	struct spawner *spawner = arg;

	link->heard_ns = awake_ns();
	if (!json_get_bool(answer, "alive")) {
		spawner->progress_ns = link->heard_ns;
		link->asked = false;
		if (!link->peer_pid)
			take_greeting(spawner, link, answer);
		else if (link->kind == LINK_HUB)
			take_report(spawner, link, answer);
		else
			take_answer(link->members[0], answer);
	}
	json_decref(answer);
}

void tree_lose(struct spawner *spawner, struct launcher_link *link, enum member_state state)
{
	link->asked = false;
	link->silent = state == MEMBER_SILENT;
	for (size_t i = 0; i < link->nr_members; i++) {
		struct spawned_node *member = link->members[i];

		if (member->link != link || member->dropped)
			continue;
		/* The nodes below a hub are not to blame for it. */
		member->state = i == 0 || spawner->patient ? state : MEMBER_ABSENT;
		if (i > 0 && spawner->patient && !link->leads)
			add_link(spawner, link->members + i, 1);
	}
}
