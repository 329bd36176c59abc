/* A rescue from start to end: which stores it takes, what they hold, and saving that. */
#include <signal.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "staging/rescue/choose.h"
#include "staging/rescue/save.h"
#include "staging/rescue/shards.h"
#include "staging/rescue/unflushed.h"

#define JOB_SHOWN_BYTES 4

static json_t *open_here(const struct rescue_request *request, json_t *order)
{
	json_t *answer = json_object();

	(void)request;
	stores_open(order, answer);
	return json_pack("[o]", answer);
}

static json_t *read_here(struct catalog *catalog, const struct target *target)
{
	json_t *results = json_array();

	(void)target;
	for (size_t i = 0; i < catalog->stores.count && !copy_interrupted; i++) {
		const struct catalog_volume *store = rows_at(&catalog->stores, i);
		struct intake intake = { catalog, (uint32_t)store->key.first };
		const struct store_sink sink = catalog_sink(&intake);

		json_array_append_new(results, stores_scan(store->index, &sink));
	}
	return results;
}

static void copy_here(const struct target *target, struct rows *slices)
{
	copy_slices(target->work_fd, (struct slice *)slices->data, slices->count);
}

const struct executor local_executor = { open_here, read_here, copy_here, stores_close };

/* A string of a host's answer, with that host's name. The caller frees it. */
static char *said_by(const struct saving *saving, size_t host, const json_t *words)
{
	const struct host_list *hosts = &saving->request->hosts;
	char *text = json_bytes_dup(words), *line;

	line = xasprintf("%s%s%s", hosts->count ? hosts->names[host] : "", hosts->count ? ": " : "", text ? text : "");
	free(text);
	return line;
}

/* Returns whether there was anything to say. */
static bool warn_of(const struct saving *saving, size_t host, const json_t *words)
{
	char *line = words ? said_by(saving, host, words) : NULL;

	if (line)
		saving->request->warn(line);
	free(line);
	return words;
}

static int refuse(const struct saving *saving, size_t host, const json_t *words, struct reason *why)
{
	char *line = said_by(saving, host, words);

	reason_set(why, 0, "%s", line);
	free(line);
	return -EINVAL;
}

/* "PATH (job ID, mounted on DIR)". The caller frees it. */
static char *describe(const struct saving *saving, const struct catalog_volume *store)
{
	char *path = said_by(saving, store->host, json_object_get(store->about, "path"));
	char *mount = json_get_bytes(store->about, "mount"), job_hex[2 * JOB_SHOWN_BYTES + 1], *text;
	struct superblock superblock;

	store_superblock(store, &superblock);
	sodium_bin2hex(job_hex, sizeof(job_hex), superblock.job_id, JOB_SHOWN_BYTES);
	text = xasprintf("%s (job %s%s%s)", path, job_hex, mount ? ", mounted on " : "", mount ? mount : "");
	free(mount);
	free(path);
	return text;
}

static int refuse_pair(const struct saving *saving, const struct catalog_volume *a, const struct catalog_volume *b,
		       const char *what, struct reason *why)
{
	char *first = describe(saving, a), *second = describe(saving, b);

	reason_set(why, 0, "the stores %s and %s %s", first, second, what);
	free(first);
	free(second);
	return -EINVAL;
}

static int add_store(struct saving *saving, struct catalog_volume store, struct reason *why)
{
	struct catalog *catalog = &saving->catalog;
	struct superblock superblock;

	if (store_superblock(&store, &superblock))
		return reason_set(why, -EPROTO, "a host's answer cannot be understood");
	if (catalog->stores.count && (memcmp(superblock.job_id, catalog->superblock.job_id, JOB_ID_BYTES) != 0 ||
				      superblock.nr_nodes != catalog->superblock.nr_nodes))
		return refuse_pair(saving, rows_at(&catalog->stores, 0), &store,
				   "are not of one job; the second is of another job, so choose one with --job", why);
	if (!catalog->stores.count || *superblock.backing)
		catalog->superblock = superblock;
	store.key.first = volume_of(superblock.node, superblock.disk);
	store.nr_disks = superblock.nr_disks;
	*(struct catalog_volume *)rows_add(&catalog->stores, 0, 0) = store;
	return 0;
}

/* Several hosts see one store if it is on a shared file system. */
static int drop_twins(struct saving *saving, struct reason *why)
{
	struct rows *rows = &saving->catalog.stores;
	struct catalog_volume *stores = (struct catalog_volume *)rows->data;
	size_t kept = 1;

	rows_sort(rows);
	for (size_t i = 1; i < rows->count; i++) {
		const struct catalog_volume *last = &stores[kept - 1];

		if (last->key.first != stores[i].key.first)
			stores[kept++] = stores[i];
		else if (!json_equal(json_object_get(last->about, "path"), json_object_get(stores[i].about, "path")))
			return refuse_pair(saving, last, &stores[i], "are copies of one; name only the later", why);
	}
	rows->count = rows->nr_sorted = kept;
	return 0;
}

static int choose_stores(struct saving *saving, const json_t *answers, struct reason *why)
{
	const json_t *answer, *item;
	size_t host, i;
	int err = 0;

	json_array_foreach(answers, host, answer) {
		if (json_object_get(answer, "refusal"))
			return refuse(saving, host, json_object_get(answer, "refusal"), why);
		warn_of(saving, host, json_object_get(answer, "trouble"));
		json_array_foreach(json_object_get(answer, "missing"), i, item)
			warn_of(saving, host, item);
		json_array_foreach(json_object_get(answer, "stores"), i, item)
			if (!err)
				err = add_store(saving,
						(struct catalog_volume){ .about = item, .host = host, .index = i },
						why);
	}
	if (!err && !saving->catalog.stores.count)
		return reason_set(why, -ENOENT,
				  "no store%s was found; name the --store directories, or folders in them",
				  saving->request->job ? " of that job" : "");
	if (err)
		return err;
	saving->result->damaged_stores += choose_copies(&saving->catalog, saving->request->warn);
	if (!saving->catalog.stores.count)
		return reason_set(why, -ENOENT, "no store that can be used was found");
	return drop_twins(saving, why);
}

static void warn_of_unclean(const struct saving *saving, const struct catalog_volume *store)
{
	char *path = said_by(saving, store->host, json_object_get(store->about, "path"));
	char *text = xasprintf(
		"%s was in use when its machine went down or its disk failed: whatever had not been flushed may be "
		"missing, or read as zeros, so check the files",
		path);

	saving->request->warn(text);
	free(text);
	free(path);
}

/* Leaves out the stores that could not be read. */
static void take_readings(struct saving *saving, const json_t *readings)
{
	struct rows *rows = &saving->catalog.stores;
	struct catalog_volume *stores = (struct catalog_volume *)rows->data;
	size_t kept = 0;

	saving->target.trusts_owners = true;
	for (size_t i = 0; i < rows->count; i++) {
		const json_t *reading = json_array_get(readings, i);
		struct catalog_volume *store = &stores[i];
		bool unlabelled = warn_of(saving, store->host, json_object_get(store->about, "damage"));

		if (!reading || warn_of(saving, store->host, json_object_get(reading, "trouble")))
			continue;
		if (warn_of(saving, store->host, json_object_get(reading, "damage")) || unlabelled)
			saving->result->damaged_stores++;
		if (json_get_bool(store->about, "unclean") && !unlabelled)
			warn_of_unclean(saving, store);
		saving->result->unclean |= json_get_bool(store->about, "unclean");
		if (!json_get_bool(store->about, "is_ours")) {
			saving->target.trusts_owners = false;
			saving->target.uid = (uid_t)json_get_int(store->about, "uid");
			saving->target.gid = (gid_t)json_get_int(store->about, "gid");
		}
		store->objects_unknown = json_get_bool(reading, "objects_unknown");
		stores[kept++] = *store;
	}
	rows->count = rows->nr_sorted = kept;
}

static void warn_of_cache(const struct saving *saving)
{
	char *text = xasprintf("the stores are a cache of %s, and what is only there is not copied; 'stagectl up "
			       "--resume' with that --backing writes their changes back",
			       saving->catalog.superblock.backing);

	saving->request->warn(text);
	free(text);
}

static json_t *list_missing(const struct catalog *catalog)
{
	json_t *missing = json_array();

	for (uint32_t node = 0; node < catalog->superblock.nr_nodes; node++) {
		const struct catalog_volume *any = NULL;

		for (uint32_t disk = 0; disk < JOB_MAX_DISKS && !any; disk++)
			any = catalog_store(catalog, volume_of(node, disk));
		if (!any)
			json_array_append_new(missing, json_pack("{s:i}", "node", (int)node));
		for (uint32_t disk = 0; any && disk < any->nr_disks; disk++)
			if (!catalog_store(catalog, volume_of(node, disk)))
				json_array_append_new(missing,
						      json_pack("{s:i, s:i}", "node", (int)node, "disk", (int)disk));
	}
	return missing;
}

static void read_and_save(struct saving *saving)
{
	json_t *readings = saving->executor->read(&saving->catalog, &saving->target);

	if (!copy_interrupted) {
		take_readings(saving, readings);
		if (*saving->catalog.superblock.backing)
			warn_of_cache(saving);
		saving->result->missing_stores = list_missing(&saving->catalog);
		catalog_close(&saving->catalog);
		shards_settle(&saving->catalog);
		catalog_settle(&saving->catalog);
		shards_restore_names(&saving->catalog);
		if (saving->catalog.is_unclean)
			unflushed_end_renames(&saving->catalog);
		save_all(saving);
	}
	json_decref(readings);
	if (saving->target.lost)
		saving->request->warn(
			"the target's file system has not kept all modes, groups, ACLs, times and user attributes");
}

static int fill_target(struct saving *saving, struct reason *why)
{
	const char *path = saving->request->destination;
	int flush_err, err = target_open(&saving->target, path, saving->catalog.superblock.job_id, why);

	if (!err)
		read_and_save(saving);
	flush_err = target_close(&saving->target);
	if (!err && flush_err)
		return reason_set(why, flush_err, "cannot flush %s: %s; keep the stores", path, strerror(-flush_err));
	return err;
}

static void on_signal(int number)
{
	(void)number;
	copy_interrupted = true;
}

static void prepare_process(void)
{
	static const int numbers[] = { SIGINT, SIGTERM, SIGHUP };
	const struct sigaction action = { .sa_handler = on_signal, .sa_flags = SA_RESTART };
	struct sigaction old;
	struct rlimit files;

	for (size_t i = 0; i < ARRAY_SIZE(numbers); i++)
		if (!sigaction(numbers[i], NULL, &old) && old.sa_handler != SIG_IGN)
			sigaction(numbers[i], &action, NULL);
	/* Neither a limit on files' sizes nor a reader of the list that has gone should end the copying. */
	signal(SIGXFSZ, SIG_IGN);
	signal(SIGPIPE, SIG_IGN);
	if (!getrlimit(RLIMIT_NOFILE, &files)) {
		files.rlim_cur = files.rlim_max;
		setrlimit(RLIMIT_NOFILE, &files);
	}
}

int rescue_run(const struct rescue_request *request, struct rescue_result *result, struct reason *why)
{
	struct saving saving = { .request = request,
				 .result = result,
				 .executor = request->hosts.count ? &remote_executor : &local_executor,
				 .nr_hosts = MAX(request->hosts.count, 1) };
	json_t *order, *answers;
	int err;

	*result = (struct rescue_result){ 0 };
	if (sodium_init() < 0)
		return reason_set(why, -EIO, "cannot start libsodium");
	order = json_pack("{s:[], s:s?}", "paths", "job", request->job);
	for (size_t i = 0; i < request->nr_stores; i++)
		json_array_append_new(json_object_get(order, "paths"), json_bytes(request->stores[i]));
	prepare_process();
	catalog_init(&saving.catalog);
	answers = saving.executor->open(request, order);
	err = copy_interrupted ? 0 : choose_stores(&saving, answers, why);
	if (!err && !copy_interrupted)
		err = fill_target(&saving, why);
	result->interrupted = copy_interrupted;
	saving.executor->close();
	tree_free(&saving.tree);
	catalog_free(&saving.catalog);
	json_decref(answers);
	json_decref(order);
	return err;
}
