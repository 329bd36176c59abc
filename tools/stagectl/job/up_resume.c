/*
 * `up --resume`: which nodes start, and on which hosts. Every host tells of its stores. If one also has a daemon that
 * serves such a store on our mount, the job runs, and only nodes whose stores no daemon has open are started. Silence
 * proves nothing, so a node that is stopped or cut off is never started twice.
 */
#include <stdlib.h>
#include <string.h>

#include "fs/control/startup.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/job/plan.h"
#include "tools/stagectl/job/up.h"

static json_t *about;	 /* the greeting of the daemon that speaks for the running job */
static json_t *problems; /* lines on its nodes that may be dead, and are not restarted */

json_t *up_discovery(const struct spawned_node *member)
{
	return json_array_get(up.discoveries, (size_t)(member - up.spawner.members));
}

int up_discover(void)
{
	int err;

	for (size_t i = 0; i < up.spawner.count; i++)
		up.spawner.members[i].node = (uint32_t)i;
	spawner_tell_all(&up.spawner, json_pack("{s:s, s:s, s:i, s:o, s:o}", "step", "discover", "tag", up.tag.text,
						"nr_nodes", (int)up.spawner.count, "batch_id", json_bytes(up.batch_id),
						"options", up_daemon_options()));
	for (struct spawned_node *member = up.spawner.members; member < up.spawner.members + up.spawner.count; member++)
		if (member->state == MEMBER_ASKED)
			spawner_tell(member, json_pack("{s:i, s:s}", "node", (int)member->node, "host", member->host));
	up.spawner.timeout_ns += DISCOVER_NS;
	err = spawner_await(&up.spawner);
	up.spawner.timeout_ns -= DISCOVER_NS;
	json_decref(up.discoveries);
	up.discoveries = json_array();
	for (struct spawned_node *member = up.spawner.members; member < up.spawner.members + up.spawner.count;
	     member++) {
		json_array_append_new(up.discoveries,
				      member->state == MEMBER_READY ? json_copy(member->answer) : json_object());
		json_object_set_new(up_discovery(member), "host", json_string(member->host));
	}
	up_judge_stores();
	return err;
}

/* A daemon that was given up may not know it yet. */
static bool was_given_up(const json_t *discovery, const json_t *running)
{
	return json_get_bool(find_store_row(discovery, json_get_word(running, "job_id"), json_get_int(running, "node")),
			     "outdated");
}

/* The member beside a daemon of the running job, or NULL. One that has begun to stop goes first. */
static struct spawned_node *find_contact(void)
{
	struct spawned_node *contact = NULL;

	for (struct spawned_node *member = up.spawner.members; member < up.spawner.members + up.spawner.count;
	     member++) {
		json_t *running = json_object_get(up_discovery(member), "running");

		if (json_is_object(running) && !was_given_up(up_discovery(member), running) &&
		    (!contact || json_get_bool(running, "stopping"))) {
			contact = member;
			json_decref(about);
			about = json_incref(running);
		}
	}
	return contact;
}

int up_ask(struct spawned_node *contact, const char *command, json_t *args)
{
	spawner_tell(contact,
		     json_pack("{s:s, s:O, s:O, s:s, s:o}", "step", "ask", "tag", json_object_get(about, "tag"), "node",
			       json_object_get(about, "node"), "command", command, "args", args));
	return spawner_await(&up.spawner) == -EINTR || contact->state != MEMBER_READY ? SPAWNER_FAILED : 0;
}

static int choose_all(void)
{
	const char *job_id = plan_job_to_resume(up.discoveries);
	int status = job_id ? up_restore_stores(job_id, NULL) : 0;

	if (!status)
		status = plan_resume(up.discoveries, up.job_id);
	if (status == EXIT_FAILED && up_lineage() && !up.options.text[OPTION_REBUILD])
		notice("this job has second copies: with --rebuild, a store that is gone is remade on the host in its "
		       "place");
	if (!status)
		status = up_refuse_second_job();
	for (size_t i = 0; !status && i < up.spawner.count; i++) {
		struct spawned_node *member = &up.spawner.members[i];

		member->node = (uint32_t)json_get_int(json_object_get(up_discovery(member), "row"), "node");
		up.starting[member->node] = member;
		up.nr_starting++;
	}
	return status;
}

/* Restarting */

static const char *host_in_job(size_t node)
{
	return json_get_word(json_array_get(json_object_get(up.running, "table"), node), "host");
}

static void add_problem(size_t node, const char *words, const char *advice)
{
	char *line = xasprintf("node %zu (%s) was not restarted: %s%s", node, host_in_job(node), words, advice);

	json_array_append_new(problems, json_bytes(line));
	free(line);
}

/* With --nodes all are on one host, and a node's member is the one that sees its store. */
static void find_local_holders(struct spawned_node **holders)
{
	const char *job_id = json_get_word(about, "job_id");
	bool *taken = xcalloc(up.spawner.count, sizeof(*taken));

	for (size_t step = 0; step < up.spawner.count; step++)
		for (size_t n = 0; n < up.spawner.count; n++) {
			const size_t i = (n + step) % up.spawner.count;

			if (holders[n] || taken[i] ||
			    !find_store_row(up_discovery(&up.spawner.members[i]), job_id, (int64_t)n))
				continue;
			holders[n] = &up.spawner.members[i];
			taken[i] = true;
		}
	for (size_t n = 0, i = 0; n < up.spawner.count; n++) {
		while (!holders[n] && taken[i])
			i++;
		if (!holders[n])
			holders[n] = &up.spawner.members[i++];
	}
	free(taken);
}

/* Sets holders[node] to the member on that node's host, if it was named. Returns those on other hosts. */
static json_t *find_holders(struct spawned_node **holders)
{
	json_t *new_hosts = json_object();

	if (up.hosts.count == 0)
		find_local_holders(holders);
	for (size_t i = 0; i < up.hosts.count; i++)
		json_object_set_new(new_hosts, up.spawner.members[i].host, json_integer((json_int_t)i));
	for (size_t n = 0; n < up.hosts.count; n++) {
		const json_t *index = json_object_get(new_hosts, host_in_job(n));

		if (index)
			holders[n] = &up.spawner.members[json_integer_value(index)];
		json_object_del(new_hosts, host_in_job(n));
	}
	return new_hosts;
}

/* A host that is new to the job takes a node whose own was left out, if it has that node's store. */
static struct spawned_node *find_new_host(json_t *new_hosts, size_t node)
{
	const json_t *index;
	const char *host;

	json_object_foreach(new_hosts, host, index) {
		struct spawned_node *member = &up.spawner.members[json_integer_value(index)];

		if (!find_store_row(up_discovery(member), json_get_word(about, "job_id"), (int64_t)node))
			continue;
		json_object_del(new_hosts, host);
		return member;
	}
	return NULL;
}

static void consider(size_t node, struct spawned_node *member)
{
	json_t *row =
		member ? find_store_row(up_discovery(member), json_get_word(about, "job_id"), (int64_t)node) : NULL;
	char *error = json_get_bytes(row, "error");

	if (member)
		member->node = (uint32_t)node;
	if (!member) {
		add_problem(node, "its host is not among those given", "");
	} else if (member->dropped) {
		/* up_tell_restart() reports it, with its launcher's output. */
	} else if (json_get_bool(row, "in_use") && !json_get_bool(row, "outdated")) {
		if (!json_is_object(json_object_get(up_discovery(member), "running")))
			warning("node %zu (%s) does not answer, but it is not dead: its daemon has the store open",
				node, member->host);
	} else if (!row || error) {
		add_problem(node, row ? error : "its store is missing from --store",
			    up_lineage() && !up.options.text[OPTION_REBUILD] && !json_get_bool(row, "outdated")
				    ? "; --rebuild remakes it from its second copy"
				    : "; 'stagectl out' saves the files that do not need it");
	} else {
		json_object_set(up_discovery(member), "row", row);
		up.starting[up.nr_starting++] = member;
	}
	free(error);
}

static int dismiss_rest(void)
{
	struct spawned_node *const end = up.spawner.members + up.spawner.count;

	for (struct spawned_node *member = up.spawner.members; member < end; member++)
		if (!member->dropped && !json_object_get(up_discovery(member), "row"))
			spawner_tell(member, json_pack("{s:s}", "step", "leave"));
	spawner_await(&up.spawner);
	for (struct spawned_node *member = up.spawner.members; member < end; member++)
		if (!json_object_get(up_discovery(member), "row"))
			spawner_drop(member);
	return up.spawner.interrupted ? SPAWNER_FAILED : 0;
}

static int choose_dead(void)
{
	struct spawned_node **holders = xcalloc(up.spawner.count, sizeof(struct spawned_node *));
	json_t *new_hosts = find_holders(holders);

	problems = json_array();
	for (size_t n = 0; n < up.spawner.count; n++)
		consider(n, holders[n] ? holders[n] : find_new_host(new_hosts, n));
	json_decref(new_hosts);
	free(holders);
	return up.nr_starting ? dismiss_rest() : NONE_TO_RESTART;
}

static int ask_of_job(struct spawned_node *contact)
{
	if (up_ask(contact, "rejoin", json_object()) != 0)
		return SPAWNER_FAILED;
	json_decref(up.running);
	up.running = json_incref(contact->answer);
	up_judge_stores();
	return 0;
}

static int restart(struct spawned_node *contact)
{
	struct tag tag;
	int status;

	if (!tag_parse(json_get_word(about, "tag"), &tag) || (up.batch_id && !tag_of_batch(&tag, up.batch_id)) ||
	    json_get_int(about, "nr_nodes") != (int64_t)up.spawner.count)
		return up_refuse_running(about);
	for (size_t i = 0; i < up.spawner.count; i++)
		if (up.spawner.members[i].state != MEMBER_READY)
			spawner_drop(&up.spawner.members[i]);
	json_get_hex(about, "job_id", up.job_id, sizeof(up.job_id));
	if (ask_of_job(contact) != 0)
		return SPAWNER_FAILED;
	up.tag = tag;
	json_array_extend(up.made, json_object_get(up.running, "made"));
	/* A node that returns may have to wait for others that are silent. */
	up.spawner.timeout_ns += 2 * json_get_int(about, "timeout_ns");
	status = up_restore_stores(json_get_word(about, "job_id"), contact);
	/* That may have taken long. */
	if (!status && up_lineage())
		status = ask_of_job(contact);
	return status ? status : choose_dead();
}

int up_choose_stores(void)
{
	int err = up_discover();
	struct spawned_node *contact = find_contact();

	/* A `down` was killed with the daemon that led it. What it had left to do comes first. */
	if (contact && err != -EINTR && json_get_bool(about, "stopping")) {
		if (up_ask(contact, "down", json_pack("{s:b, s:b}", "keep", true, "force", true)) != 0)
			return SPAWNER_FAILED;
		err = up_discover();
		contact = find_contact();
	}
	if (err == -EINTR || (err && !contact))
		return SPAWNER_FAILED;
	if (up.launch_node && !up.options.text[OPTION_REBUILD] &&
	    (contact ? json_get_int(about, "nr_nodes") : plan_count_kept_nodes(up.discoveries)) ==
		    (int64_t)up.spawner.count + 1)
		return LACKS_LAUNCH_NODE;
	return contact ? restart(contact) : choose_all();
}

int up_tell_restart(bool done)
{
	for (const struct spawned_node *member = up.spawner.members; member < up.spawner.members + up.spawner.count;
	     member++) {
		const bool discovered = json_object_get(up_discovery(member), "kept") != NULL;
		const bool failed = member->dropped && json_object_get(up_discovery(member), "row");
		char *problem = !discovered || failed ? member_failure(&up.spawner, member) : NULL;

		if (problem)
			add_problem(member->node, discovered ? "" : "cannot tell whether it is dead: ", problem);
		free(problem);
	}
	for (size_t i = 0; done && i < MIN(up.nr_starting, UP_MOST_LINES); i++)
		notice("restarted node %u (%s)", up.starting[i]->node, up.starting[i]->host);
	if (done && up.nr_starting > UP_MOST_LINES)
		notice("and %zu more nodes", up.nr_starting - UP_MOST_LINES);
	for (size_t i = 0; i < MIN(json_array_size(problems), UP_MOST_LINES); i++) {
		char *line = json_bytes_dup(json_array_get(problems, i));

		failure("%s", line);
		free(line);
	}
	if (json_array_size(problems) > UP_MOST_LINES)
		failure("nor were %zu more nodes", json_array_size(problems) - UP_MOST_LINES);
	if (json_array_size(problems))
		return EXIT_FAILED;
	return done ? EXIT_DONE : up_refuse_running(about);
}
