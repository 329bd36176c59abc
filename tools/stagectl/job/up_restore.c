/*
 * `up --resume` in a job with two copies: which stores are gone or outdated, and the rounds in which they are made from
 * their second copies (tools/stagefsd/restore.h). Afterwards they are stores like any other, and are resumed as such.
 */
#include <signal.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/control/startup.h"
#include "staging/rescue/evidence.h"
#include "staging/rescue/lineage.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/job/plan.h"
#include "tools/stagectl/job/up.h"

/* Each follows a change in which nodes are given up. */
#define MOST_LOOKS 6
/* The pause between two looks at the job is such a share of the time so far, within these bounds. */
#define PAUSE_SHARE 20
#define LEAST_PAUSE_NS (10 * NS_PER_MS)
#define MOST_PAUSE_NS NS_PER_S
#define OBSTACLE_NS (5 * NS_PER_S)

struct place {
	struct spawned_node *member;
	json_t *row; /* of its store there, if that is sound or only outdated */
	bool fetches, lends;
	uint32_t epoch;	 /* that its store is to get */
	uint32_t fenced; /* the epoch up to which the running job refuses its daemons, at our request */
	size_t index;	 /* among the helpers */
};

static struct {
	const char *job_id;
	const json_t *table; /* of the running job, or NULL */
	size_t count;
	struct place *places; /* by node */
	json_t *sum, *refusals;
} plan;

static void judge_row(json_t *row, const json_t *sum)
{
	const enum standing standing = evidence_standing(sum, json_object_get(row, "evidence"));
	const bool is_behind =
		standing == STORE_BEHIND && (json_get_bool(row, "behind") || !json_object_get(row, "error"));
	char *path, *error;

	if (standing == STORE_CURRENT)
		return;
	path = json_get_bytes(row, "path");
	error = xasprintf(
		"the store %s %s", path,
		is_behind
			? "lacks the changes that a stand-in has made in its second copy"
			: "was given up, and is left alone; give the host that has taken its place, or add --rebuild");
	json_object_update_new(
		row, json_pack("{s:b, s:b, s:o}", "outdated", true, "behind", is_behind, "error", json_bytes(error)));
	free(error);
	free(path);
}

/* By the job's ID. */
static json_t *sum_up(void)
{
	json_t *lists = json_object(), *sums = json_object(), *host, *row, *list;
	const char *id;
	size_t n, i;

	json_array_foreach(up.discoveries, n, host)
		json_array_foreach(json_object_get(host, "kept"), i, row) {
			id = json_get_word(row, "job_id");
			if (json_object_get(row, "evidence") && !json_object_get(lists, id))
				json_object_set_new(lists, id, json_array());
			json_array_append(json_object_get(lists, id), json_object_get(row, "evidence"));
		}
	json_object_foreach(lists, id, list)
		json_object_set_new(sums, id, evidence_sum(json_incref(list)));
	json_decref(lists);
	return sums;
}

json_t *up_lineage(void)
{
	json_t *id = json_hex(up.job_id, sizeof(up.job_id));
	json_t *lineage = json_object_get(json_object_get(up.evidence, json_string_value(id)), "lineage");

	json_decref(id);
	return lineage;
}

void up_judge_stores(void)
{
	json_t *host, *row;
	size_t n, i;

	json_decref(up.evidence);
	up.evidence = sum_up();
	if (up_lineage())
		lineage_merge(up_lineage(), json_object_get(up.running, "lineage"));
	json_array_foreach(up.discoveries, n, host)
		json_array_foreach(json_object_get(host, "kept"), i, row)
			judge_row(row, json_object_get(up.evidence, json_get_word(row, "job_id")));
}

/* Which host is which node */

enum turn {
	TURN_OWN_HOST, /* in a job that runs */
	TURN_STORE_AS_TYPED,
	TURN_STORE_ANYWHERE,
	TURN_AS_TYPED,
	TURN_ANY,
	NR_TURNS,
};

static json_t *usable_row(const struct spawned_node *member, size_t node)
{
	json_t *row = find_store_row(up_discovery(member), plan.job_id, (int64_t)node);

	return json_object_get(row, "error") && !json_get_bool(row, "behind") ? NULL : row;
}

static bool suits(const struct spawned_node *member, size_t node, enum turn turn)
{
	if (turn == TURN_OWN_HOST)
		return strcmp(member->host, json_get_word(json_array_get(plan.table, node), "host")) == 0;
	return turn >= TURN_AS_TYPED || usable_row(member, node);
}

static void choose_hosts(void)
{
	bool *taken = xcalloc(plan.count, sizeof(*taken));

	for (size_t n = 0; n < plan.count; n++)
		plan.places[n] = (struct place){ .fenced = plan.places[n].fenced };
	for (enum turn turn = plan.table && up.hosts.count ? 0 : TURN_STORE_AS_TYPED; turn < NR_TURNS; turn++) {
		const size_t nr_tries = turn == TURN_STORE_AS_TYPED || turn == TURN_AS_TYPED ? 1 : plan.count;

		for (size_t n = 0; n < plan.count; n++)
			for (size_t step = 0; step < nr_tries && !plan.places[n].member; step++) {
				struct spawned_node *member = &up.spawner.members[(n + step) % plan.count];

				if (taken[member - up.spawner.members] || !suits(member, n, turn))
					continue;
				taken[member - up.spawner.members] = true;
				plan.places[n].member = member;
				plan.places[n].row = usable_row(member, n);
			}
	}
	free(taken);
}

/* What is to be done */

static struct place *partner_at(size_t node)
{
	return &plan.places[partner_of((uint32_t)node, (uint32_t)plan.count)];
}

static void refuse(size_t node, const char *before, const char *words)
{
	char *line = xasprintf("node %zu (%s) cannot be %s: %s%s", node, plan.places[node].member->host,
			       plan.places[node].row ? "brought up to date" : "rebuilt", before, words);

	json_array_append_new(plan.refusals, json_bytes(line));
	free(line);
}

static bool is_wanted(const struct place *place)
{
	if (place->member->state != MEMBER_READY)
		return false;
	return place->row ? json_get_bool(place->row, "behind") : up.options.text[OPTION_REBUILD] != NULL;
}

static void consider(size_t node)
{
	struct place *place = &plan.places[node], *partner = partner_at(node);
	const char *doubt = NULL;

	if (!is_wanted(place))
		return;
	if (!plan.sum)
		refuse(node, "", "the job has no second copies, which '--copies 2' keeps");
	else if (!partner->row)
		refuse(node, "", "its partner's store, which kept its second copy, is missing too");
	else if (!plan.table && json_get_bool(partner->row, "in_use"))
		refuse(node, "", "its partner's store is in use by a daemon that does not answer");
	else if ((doubt = evidence_against_copy(plan.sum, (uint32_t)node, (uint32_t)plan.count)))
		refuse(node, "its second copy ", doubt);
	else
		place->fetches = partner->lends = true;
	place->epoch = lineage_get(json_object_get(plan.sum, "lineage"), (uint32_t)node).daemon + 1;
}

/* Returns whether there is anything. */
static bool make_plan(void)
{
	bool any = false;

	plan.sum = json_object_get(up.evidence, plan.job_id);
	json_array_clear(plan.refusals);
	choose_hosts();
	for (size_t n = 0; n < plan.count; n++) {
		consider(n);
		any |= plan.places[n].fetches;
	}
	return any;
}

static int give_up(struct spawned_node *contact, size_t node)
{
	struct place *place = &plan.places[node];

	if (up_ask(contact, "give-up", json_pack("{s:i}", "node", (int)node)) != 0)
		return SPAWNER_FAILED;
	if (json_get_bool(contact->answer, "answers"))
		return failure("node %zu (%s) still answers, so it is not rebuilt; give its host and the job's --store",
			       node, json_get_word(json_array_get(plan.table, node), "host"));
	if (!json_get_bool(contact->answer, "partner_knows") && json_get_bool(partner_at(node)->row, "in_use"))
		return failure(
			"node %zu cannot be rebuilt while its partner (%s), which keeps its second copy, does not "
			"answer",
			node, partner_at(node)->member->host);
	place->fenced = (uint32_t)json_get_int(contact->answer, "epoch");
	if (!up.vacated_ns)
		up.vacated_ns = xcalloc(plan.count, sizeof(*up.vacated_ns));
	up.vacated_ns[node] = monotonic_ns() - json_get_int(contact->answer, "vacant_ns");
	return 0;
}

/* A copy stands still only once its node is refused, so it is then judged again. */
static int fence(struct spawned_node *contact, bool *any)
{
	int status = 0;

	*any = false;
	for (size_t n = 0; contact && !status && n < plan.count; n++) {
		struct place *place = &plan.places[n];

		if (place->fetches && (!place->fenced || place->epoch > place->fenced + 1)) {
			*any = true;
			status = give_up(contact, n);
		}
		place->epoch = MAX(place->epoch, place->fenced + 1);
	}
	return status;
}

/* The rounds */

static bool helps(const struct place *place)
{
	return place->fetches || place->lends;
}

/* Takes over `order`. */
static void tell(const struct place *place, const char *task, json_t *order)
{
	json_object_set_new(order, "step", json_string("restore"));
	json_object_set_new(order, "do", json_string(task));
	spawner_tell(place->member, order);
}

static int await_all(void)
{
	for (bool busy = true; busy;) {
		if (spawner_await(&up.spawner))
			return SPAWNER_FAILED;
		busy = false;
		for (const struct place *place = plan.places; place < plan.places + plan.count; place++)
			if (helps(place) && json_get_bool(place->member->answer, "busy")) {
				tell(place, "wait", json_object());
				busy = true;
			}
	}
	return 0;
}

/* Takes over `order`. */
static int tell_all(const char *task, json_t *order)
{
	for (const struct place *place = plan.places; place < plan.places + plan.count; place++)
		if (helps(place))
			tell(place, task, json_copy(order));
	json_decref(order);
	return await_all();
}

static json_t *first_order(size_t node, const json_t *helper)
{
	const struct place *place = &plan.places[node];
	const json_t *model = place->row ? place->row : partner_at(node)->row;

	return json_pack("{s:s, s:i, s:i, s:s, s:o, s:o, s:s, s:O?, s:O?, s:O?, s:O, s:I, s:b, s:b}", "tag",
			 up.tag.text, "node", (int)node, "nr_nodes", (int)plan.count, "host", place->member->host,
			 "batch_id", up_batch_id(), "options", up_job_options(), "job_id", plan.job_id, "store_number",
			 json_object_get(place->row, "store_number"), "started_ns",
			 json_object_get(model, "started_ns"), "backing",
			 json_object_get(json_object_get(model, "evidence"), "backing"), "address",
			 json_object_get(helper, "address"), "epoch", (json_int_t)(place->fetches ? place->epoch : 0),
			 "lends", place->lends, "is_gone", !place->row);
}

static int open_helpers(json_t *table)
{
	json_t *helpers = json_array();
	int status;

	for (size_t n = 0; n < plan.count; n++) {
		struct place *place = &plan.places[n];

		if (!helps(place))
			continue;
		place->index = json_array_size(helpers);
		place->member->node = (uint32_t)n;
		json_array_append_new(helpers, json_copy(up_discovery(place->member)));
		json_object_set_new(json_array_get(helpers, place->index), "node", json_integer((json_int_t)n));
	}
	status = plan_addresses(helpers);
	for (size_t n = 0; !status && n < plan.count; n++)
		if (helps(&plan.places[n]))
			tell(&plan.places[n], "open", first_order(n, json_array_get(helpers, plan.places[n].index)));
	status = status ? status : await_all();
	for (const struct place *place = plan.places; !status && place < plan.places + plan.count; place++)
		if (helps(place))
			json_array_append_new(
				table, json_pack("{s:s, s:O, s:O}", "host", place->member->host, "address",
						 json_object_get(json_array_get(helpers, place->index), "address"),
						 "port", json_object_get(place->member->answer, "port")));
	json_decref(helpers);
	return status;
}

static int fetch(json_t *table)
{
	uint8_t secret[JOB_SECRET_BYTES];

	randombytes_buf(secret, sizeof(secret));
	for (size_t n = 0; n < plan.count; n++)
		if (helps(&plan.places[n]))
			tell(&plan.places[n], "fetch",
			     json_pack("{s:o, s:O, s:i, s:i}", "secret", json_hex(secret, sizeof(secret)), "table",
				       table, "index", (int)plan.places[n].index, "lender", (int)partner_at(n)->index));
	sodium_memzero(secret, sizeof(secret));
	return await_all();
}

static json_t *next_lineage(void)
{
	json_t *lineage = json_deep_copy(json_object_get(plan.sum, "lineage"));

	for (size_t n = 0; n < plan.count; n++)
		if (plan.places[n].fetches && !plan.places[n].row)
			lineage_raise(lineage, (uint32_t)n, (struct least_epochs){ .data = plan.places[n].epoch });
	return lineage;
}

static int restore(void)
{
	json_t *table = json_array();
	int status = open_helpers(table);

	status = status ? status : fetch(table);
	status = status ? status : tell_all("load", json_object());
	status = status ? status : tell_all("note", json_pack("{s:o}", "lineage", next_lineage()));
	status = status ? status : tell_all("finish", json_object());
	for (size_t n = 0; !status && n < plan.count; n++)
		if (plan.places[n].fetches && !plan.places[n].row) {
			notice("rebuilt the store of node %zu on %s", n, plan.places[n].member->host);
		}
	json_decref(table);
	return status;
}

static void tell_refusals(void)
{
	const json_t *refusal;
	size_t i;

	json_array_foreach(plan.refusals, i, refusal) {
		char *line = json_bytes_dup(refusal);

		if (i < UP_MOST_LINES)
			failure("%s", line);
		free(line);
	}
}

int up_restore_stores(const char *job_id, struct spawned_node *contact)
{
	char *id = xstrdup(job_id);
	int status = 0;

	plan.job_id = id;
	plan.table = json_object_get(up.running, "table");
	plan.count = up.spawner.count;
	plan.places = xcalloc(plan.count, sizeof(*plan.places));
	plan.refusals = json_array();
	for (int looks = 0; !status && looks < MOST_LOOKS && make_plan(); looks++) {
		bool has_fenced;

		status = fence(contact, &has_fenced);
		if (!status && !has_fenced)
			status = restore();
		if (!status && up_discover() != 0)
			status = SPAWNER_FAILED;
	}
	if (!status)
		tell_refusals();
	json_decref(plan.refusals);
	free(plan.places);
	free(id);
	return status;
}

/* Protection */

/* NULL while some node is still sending, or once all are done. The caller frees it. */
static char *find_obstacle(const json_t *status)
{
	const json_t *row;
	size_t n;

	json_array_foreach(json_object_get(status, "nodes"), n, row) {
		const json_t *copy = json_object_get(row, "second_copy");

		if (!json_is_object(copy))
			return xasprintf("node %zu (%s) is down", n, json_get_word(row, "host"));
		if (*json_get_word(copy, "error"))
			return xasprintf("node %d cannot keep the second copy of node %zu: %s",
					 (int)json_get_int(copy, "partner"), n, json_get_word(copy, "error"));
	}
	return NULL;
}

/* A node takes a moment to try again after its partner's return, so only an obstacle that lasts is one. */
int up_await_protection(void)
{
	struct job_handle *handle = job_just_started(&up.tag);
	const int64_t began_ns = awake_ns();
	int64_t clear_ns = began_ns;
	int status = -1;
	sigset_t none;

	/* The spawner has blocked those that interrupt. */
	sigemptyset(&none);
	sigprocmask(SIG_SETMASK, &none, NULL);
	while (status < 0) {
		const int64_t pause_ns = MIN(MAX((awake_ns() - began_ns) / PAUSE_SHARE, LEAST_PAUSE_NS), MOST_PAUSE_NS);
		json_t *reply = NULL;
		struct reason why;
		char *obstacle =
			job_request(handle, "status", NULL, &reply, &why) ? xstrdup(why.text) : find_obstacle(reply);

		if (json_get_bool(reply, "protected"))
			status = EXIT_DONE;
		else if (!obstacle)
			clear_ns = awake_ns();
		else if (awake_ns() - clear_ns > job_timeout_ns(handle) + OBSTACLE_NS)
			status = failure("the job runs, but is not protected: %s", obstacle);
		if (status < 0)
			usleep((useconds_t)(pause_ns / NS_PER_US));
		free(obstacle);
		json_decref(reply);
	}
	return status;
}
