/* Has an agent (agent.c) on each host do the reading and copying. A host that fails is left out, and the rest go on. */
#include <stdlib.h>

#include "fs/launch/spawner.h"
#include "staging/rescue/dump.h"
#include "staging/rescue/executor.h"

static struct spawner spawner;
static const struct rescue_request *asked;
static uint64_t last_serial;

static bool is_ready(size_t host)
{
	return spawner.members[host].state == MEMBER_READY;
}

/* Takes over `order`. */
static void tell(size_t host, const char *task, json_t *order)
{
	json_object_set_new(order, "step", json_string(RESCUE_STEP));
	json_object_set_new(order, "do", json_string(task));
	spawner_tell(&spawner.members[host], order);
}

static void await_all(void)
{
	for (bool busy = true; busy && !copy_interrupted;) {
		if (spawner_await(&spawner) == -EINTR)
			copy_interrupted = true;
		busy = false;
		for (size_t host = 0; host < spawner.count && !copy_interrupted; host++) {
			if (is_ready(host) && json_get_bool(spawner.members[host].answer, "busy")) {
				tell(host, "wait", json_object());
				busy = true;
			}
		}
	}
}

static json_t *trouble_of(size_t host)
{
	char *words = member_failure(&spawner, &spawner.members[host]);
	json_t *trouble = json_pack("{s:o}", "trouble", json_bytes(words));

	free(words);
	return trouble;
}

static void launch(const struct rescue_request *request)
{
	json_t *hosts = json_array();

	spawner_init(&spawner, request->hosts.count, request->timeout_ns, request->fan_out);
	spawner.patient = true;
	for (uint32_t host = 0; host < request->hosts.count; host++) {
		spawner.members[host].node = host;
		spawner.members[host].host = request->hosts.names[host];
		spawner.members[host].launched = request->is_launched(request->hosts.names[host]);
		json_array_append_new(hosts, json_string(request->hosts.names[host]));
	}
	if (!launcher_is_whole(request->launch.launcher) || spawner_gather(&spawner, &request->launch, hosts) != -EINTR)
		spawner_launch(&spawner, &request->launch);
	copy_interrupted = copy_interrupted || spawner.interrupted;
	json_decref(hosts);
}

static json_t *open_all(const struct rescue_request *request, json_t *order)
{
	json_t *answers = json_array();

	asked = request;
	launch(request);
	for (size_t host = 0; host < spawner.count; host++)
		if (is_ready(host))
			tell(host, "open", json_copy(order));
	await_all();
	for (size_t host = 0; host < spawner.count; host++)
		json_array_append_new(answers,
				      is_ready(host) ? json_incref(spawner.members[host].answer) : trouble_of(host));
	return answers;
}

/* If only some of the records arrive, none of the node's can be relied on to be all. */
static json_t *take_reading(struct catalog *catalog, const struct catalog_volume *store, int work_fd)
{
	struct intake intake = { catalog, (uint32_t)store->key.first };
	const struct store_sink sink = catalog_sink(&intake);
	json_t *readings = json_object_get(spawner.members[store->host].answer, "readings"), *reading;
	struct superblock superblock;
	int err;

	if (!is_ready(store->host) || !json_array_size(readings))
		return trouble_of(store->host);
	reading = json_incref(json_array_get(readings, 0));
	json_array_remove(readings, 0);
	if (json_object_get(reading, "trouble"))
		return reading;
	store_superblock(store, &superblock);
	err = dump_read(work_fd, intake.volume, &superblock, &sink);
	if (err)
		json_object_set_new(reading, "trouble",
				    json_pack("s+", "its records did not arrive in the target: ", strerror(-err)));
	return reading;
}

static json_t *read_all(struct catalog *catalog, const struct target *target)
{
	json_t **lists = xcalloc(spawner.count, sizeof(json_t *)), *readings = json_array();

	for (size_t i = 0; i < catalog->stores.count; i++) {
		const struct catalog_volume *store = rows_at(&catalog->stores, i);

		if (!lists[store->host])
			lists[store->host] = json_array();
		json_array_append_new(lists[store->host],
				      json_pack("{s:I, s:I}", "volume", (json_int_t)store->key.first, "index",
						(json_int_t)store->index));
	}
	for (size_t host = 0; host < spawner.count; host++)
		if (lists[host])
			tell(host, "read",
			     json_pack("{s:o, s:o}", "work", json_bytes(target->work_path), "stores", lists[host]));
	free(lists);
	await_all();
	for (size_t i = 0; i < catalog->stores.count && !copy_interrupted; i++)
		json_array_append_new(readings, take_reading(catalog, rows_at(&catalog->stores, i), target->work_fd));
	return readings;
}

static void fail_all(const struct rows *slices, int read_err, int write_err)
{
	for (size_t i = 0; i < slices->count; i++) {
		struct slice *slice = rows_at(slices, i);

		slice->read_err = read_err;
		slice->write_err = write_err;
	}
}

static void warn_of_loss(size_t host)
{
	char *words = member_failure(&spawner, &spawner.members[host]);
	char *text = xasprintf("%s: %s", spawner.members[host].host, words ? words : "");

	asked->warn(text);
	free(text);
	free(words);
}

static void take_failures(size_t host, const struct rows *slices)
{
	const json_t *answer = spawner.members[host].answer, *failure;
	size_t i;

	if (!is_ready(host)) {
		warn_of_loss(host);
		return;
	}
	fail_all(slices, 0, (int)json_get_int(answer, "err"));
	json_array_foreach(json_object_get(answer, "failures"), i, failure) {
		size_t row = (size_t)json_integer_value(json_array_get(failure, 0));
		struct slice *slice = rows_at(slices, MIN(row, slices->count - 1));

		slice->read_err = (int32_t)json_integer_value(json_array_get(failure, 1));
		slice->write_err = (int32_t)json_integer_value(json_array_get(failure, 2));
	}
}

/* Returns whether the host has been asked. */
static bool ask_to_copy(size_t host, int work_fd, const struct rows *slices)
{
	int err = slices->count && is_ready(host) ? slices_write(work_fd, ++last_serial, slices) : 0;

	/* Until the host says otherwise. */
	fail_all(slices, err ? 0 : -EHOSTDOWN, err);
	if (err || !slices->count || !is_ready(host))
		return false;
	tell(host, "copy",
	     json_pack("{s:I, s:I}", "serial", (json_int_t)last_serial, "count", (json_int_t)slices->count));
	return true;
}

static void copy_all(const struct target *target, struct rows *slices)
{
	bool *was_asked = xcalloc(spawner.count, sizeof(*was_asked));

	for (size_t host = 0; host < spawner.count; host++)
		was_asked[host] = ask_to_copy(host, target->work_fd, &slices[host]);
	await_all();
	for (size_t host = 0; host < spawner.count && !copy_interrupted; host++)
		if (was_asked[host])
			take_failures(host, &slices[host]);
	free(was_asked);
}

static void close_all(void)
{
	spawner_end(&spawner, NULL);
	spawner_free(&spawner);
}

const struct executor remote_executor = { open_all, read_all, copy_all, close_all };
