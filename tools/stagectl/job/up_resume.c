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

#define MAX_LINES 10

static json_t *about;	 /* the greeting of the daemon that speaks for the running job */
static json_t *troubles; /* lines on its nodes that may be dead, and are not restarted */

static json_t *look_of(const struct member *member)
{
	return json_array_get(up.looks, (size_t)(member - up.crew.members));
}

static int look(void)
{
	int err;

	crew_tell_all(&up.crew, json_pack("{s:s, s:s, s:i, s:o, s:o}", "step", "look", "tag", up.tag.text, "nr_nodes",
					  (int)up.crew.count, "batch_id", json_bytes(up.batch_id), "options",
					  up_daemon_options()));
	for (struct member *member = up.crew.members; member < up.crew.members + up.crew.count; member++)
		if (member->state == MEMBER_ASKED)
			crew_tell(member, json_pack("{s:i, s:s}", "node", (int)member->node, "host", member->host));
	err = crew_await(&up.crew);
	json_decref(up.looks);
	up.looks = json_array();
	for (struct member *member = up.crew.members; member < up.crew.members + up.crew.count; member++) {
		json_array_append_new(up.looks,
				      member->state == MEMBER_READY ? json_copy(member->answer) : json_object());
		json_object_set_new(look_of(member), "host", json_string(member->host));
	}
	return err;
}

/* The member beside a daemon of the running job, or NULL. One that has begun to stop goes first. */
static struct member *find_witness(void)
{
	struct member *witness = NULL;

	for (struct member *member = up.crew.members; member < up.crew.members + up.crew.count; member++) {
		json_t *running = json_object_get(look_of(member), "running");

		if (json_is_object(running) && (!witness || json_get_bool(running, "stopping"))) {
			witness = member;
			about = running;
		}
	}
	return witness;
}

/* Takes over `args`. */
static int ask(struct member *witness, const char *command, json_t *args)
{
	crew_tell(witness, json_pack("{s:s, s:O, s:O, s:s, s:o}", "step", "ask", "tag", json_object_get(about, "tag"),
				     "node", json_object_get(about, "node"), "command", command, "args", args));
	return crew_await(&up.crew) == -EINTR || witness->state != MEMBER_READY ? CREW_FAILED : 0;
}

static int choose_all(void)
{
	int status = plan_resume(up.looks, up.job_id);

	if (!status)
		status = up_refuse_twin();
	for (size_t i = 0; !status && i < up.crew.count; i++) {
		struct member *member = &up.crew.members[i];

		member->node = (uint32_t)json_get_int(json_object_get(look_of(member), "row"), "node");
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

static void add_trouble(size_t node, const char *words, const char *advice)
{
	char *line = xasprintf("node %zu (%s) was not restarted: %s%s", node, host_in_job(node), words, advice);

	json_array_append_new(troubles, json_bytes(line));
	free(line);
}

/* With --nodes all are on one host, and a node's member is the one that sees its store. */
static void find_local_homes(struct member **homes)
{
	const char *job_id = json_get_word(about, "job_id");
	bool *taken = xcalloc(up.crew.count, sizeof(*taken));

	for (size_t step = 0; step < up.crew.count; step++)
		for (size_t n = 0; n < up.crew.count; n++) {
			const size_t i = (n + step) % up.crew.count;

			if (homes[n] || taken[i] || !kept_row(look_of(&up.crew.members[i]), job_id, (int64_t)n))
				continue;
			homes[n] = &up.crew.members[i];
			taken[i] = true;
		}
	for (size_t n = 0, i = 0; n < up.crew.count; n++) {
		while (!homes[n] && taken[i])
			i++;
		if (!homes[n])
			homes[n] = &up.crew.members[i++];
	}
	free(taken);
}

/* Sets homes[node] to the member on that node's host, if it was named. Returns those on other hosts. */
static json_t *find_homes(struct member **homes)
{
	json_t *strangers = json_object();

	if (up.hosts.count == 0)
		find_local_homes(homes);
	for (size_t i = 0; i < up.hosts.count; i++)
		json_object_set_new(strangers, up.crew.members[i].host, json_integer((json_int_t)i));
	for (size_t n = 0; n < up.hosts.count; n++) {
		const json_t *index = json_object_get(strangers, host_in_job(n));

		if (index)
			homes[n] = &up.crew.members[json_integer_value(index)];
		json_object_del(strangers, host_in_job(n));
	}
	return strangers;
}

/* A host that is new to the job stands in for a node whose own was left out, if it has that node's store. */
static struct member *find_stand_in(json_t *strangers, size_t node)
{
	const json_t *index;
	const char *host;

	json_object_foreach(strangers, host, index) {
		struct member *member = &up.crew.members[json_integer_value(index)];

		if (!kept_row(look_of(member), json_get_word(about, "job_id"), (int64_t)node))
			continue;
		json_object_del(strangers, host);
		return member;
	}
	return NULL;
}

static void consider(size_t node, struct member *member)
{
	json_t *row = member ? kept_row(look_of(member), json_get_word(about, "job_id"), (int64_t)node) : NULL;
	char *error = json_get_bytes(row, "error");

	if (member)
		member->node = (uint32_t)node;
	if (!member) {
		add_trouble(node, "its host is not among those given", "");
	} else if (member->dropped) {
		/* Its launcher has the last word later. */
	} else if (json_get_bool(row, "in_use")) {
		if (!json_is_object(json_object_get(look_of(member), "running")))
			warning("node %zu (%s) does not answer, but it is not dead: its daemon has the store open",
				node, member->host);
	} else if (!row || error) {
		add_trouble(node, row ? error : "its store is missing from --store",
			    "; 'stagectl out' saves the files that do not need it");
	} else {
		json_object_set(look_of(member), "row", row);
		up.starting[up.nr_starting++] = member;
	}
	free(error);
}

static int dismiss_rest(void)
{
	struct member *const end = up.crew.members + up.crew.count;

	for (struct member *member = up.crew.members; member < end; member++)
		if (!member->dropped && !json_object_get(look_of(member), "row"))
			crew_tell(member, json_pack("{s:s}", "step", "leave"));
	crew_await(&up.crew);
	for (struct member *member = up.crew.members; member < end; member++)
		if (!json_object_get(look_of(member), "row"))
			crew_drop(member);
	return up.crew.interrupted ? CREW_FAILED : 0;
}

static int choose_dead(void)
{
	struct member **homes = xcalloc(up.crew.count, sizeof(struct member *));
	json_t *strangers = find_homes(homes);

	troubles = json_array();
	for (size_t n = 0; n < up.crew.count; n++)
		consider(n, homes[n] ? homes[n] : find_stand_in(strangers, n));
	json_decref(strangers);
	free(homes);
	return up.nr_starting ? dismiss_rest() : NONE_TO_RESTART;
}

static int restart(struct member *witness)
{
	struct tag tag;

	if (!tag_parse(json_get_word(about, "tag"), &tag) || (up.batch_id && !tag_of_batch(&tag, up.batch_id)) ||
	    json_get_int(about, "nr_nodes") != (int64_t)up.crew.count)
		return up_refuse_running(about);
	for (size_t i = 0; i < up.crew.count; i++)
		if (up.crew.members[i].state != MEMBER_READY)
			crew_drop(&up.crew.members[i]);
	if (ask(witness, "rejoin", json_object()) != 0)
		return CREW_FAILED;
	up.running = json_incref(witness->answer);
	up.tag = tag;
	json_get_hex(about, "job_id", up.job_id, sizeof(up.job_id));
	json_array_extend(up.made, json_object_get(up.running, "made"));
	/* A node that returns may have to wait for others that are silent. */
	up.crew.timeout_ns += 2 * json_get_int(about, "timeout_ns");
	return choose_dead();
}

int up_choose_stores(void)
{
	const int64_t patience_ns = up.crew.timeout_ns;
	struct member *witness;
	int err;

	up.crew.timeout_ns += LOOK_NS;
	err = look();
	up.crew.timeout_ns = patience_ns;
	witness = find_witness();
	/* A `down` was killed with the daemon that led it. What it had left to do comes first. */
	if (witness && err != -EINTR && json_get_bool(about, "stopping")) {
		if (ask(witness, "down", json_pack("{s:b, s:b}", "keep", true, "force", true)) != 0)
			return CREW_FAILED;
		err = look();
		witness = find_witness();
	}
	if (err == -EINTR || (err && !witness))
		return CREW_FAILED;
	return witness ? restart(witness) : choose_all();
}

int up_tell_restart(bool done)
{
	for (const struct member *member = up.crew.members; member < up.crew.members + up.crew.count; member++) {
		const bool looked = json_object_get(look_of(member), "kept") != NULL;
		const bool failed = member->dropped && json_object_get(look_of(member), "row");
		char *trouble = !looked || failed ? member_trouble(&up.crew, member) : NULL;

		if (trouble)
			add_trouble(member->node, looked ? "" : "cannot tell whether it is dead: ", trouble);
		free(trouble);
	}
	for (size_t i = 0; done && i < MIN(up.nr_starting, MAX_LINES); i++)
		notice("restarted node %u (%s)", up.starting[i]->node, up.starting[i]->host);
	if (done && up.nr_starting > MAX_LINES)
		notice("and %zu more nodes", up.nr_starting - MAX_LINES);
	for (size_t i = 0; i < MIN(json_array_size(troubles), MAX_LINES); i++) {
		char *line = json_bytes_dup(json_array_get(troubles, i));

		failure("%s", line);
		free(line);
	}
	if (json_array_size(troubles) > MAX_LINES)
		failure("nor were %zu more nodes", json_array_size(troubles) - MAX_LINES);
	if (json_array_size(troubles))
		return EXIT_FAILED;
	return done ? EXIT_DONE : up_refuse_running(about);
}
