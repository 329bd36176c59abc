#include "tools/stagefsd/find_stores.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/control/medium.h"
#include "fs/control/record.h"
#include "fs/control/startup.h"
#include "fs/node/store.h"
#include "staging/rescue/evidence.h"
#include "tools/stagefsd/folder.h"
#include "tools/stagefsd/node.h"

/* Where nodes share a directory, each sees every store. A node that finds its own lists only so many others. */
#define MOST_OTHERS 16
/* Of the set of all folders with MARK_REBUILDING. */
#define UNFINISHED_KEY "unfinished"

/* The mount may be spelt as it was then, {job} and all, or in any way that leads to the same place. */
static bool is_for_this_mount(const json_t *origin)
{
	char *option = json_get_bytes(origin, "mount_option"), *mount = json_get_bytes(origin, "mount");
	bool same = (option && strcmp(option, node.options.text[OPTION_MOUNT]) == 0) ||
		    node_has_mount(mount, (uint32_t)json_get_int(origin, "node"));

	free(mount);
	free(option);
	return same;
}

static char *set_key(const char *job_id, int64_t number)
{
	return xasprintf("%s %lld", job_id, (long long)number);
}

/* A store that was given up may lie beside the one that was rebuilt. Only the latest is listed. */
static void add_origin(json_t *sets, json_t *origin, int folder_fd, char *path)
{
	const bool is_unfinished = faccessat(folder_fd, MARK_REBUILDING, F_OK, 0) == 0;
	char *key = is_unfinished ? xstrdup(UNFINISHED_KEY)
				  : set_key(json_get_word(origin, "job_id"), json_get_int(origin, "node"));
	const json_t *rival = is_unfinished ? NULL : json_array_get(json_object_get(sets, key), 0);
	const int64_t lead = rival ? json_get_int(origin, "epoch") - json_get_int(rival, "epoch") : 0;

	json_object_set_new(origin, "path", json_bytes(path));
	json_object_set_new(origin, MARK_STARTING, json_boolean(faccessat(folder_fd, MARK_STARTING, F_OK, 0) == 0));
	json_object_set_new(origin, MARK_REMOVING, json_boolean(faccessat(folder_fd, MARK_REMOVING, F_OK, 0) == 0));
	if (!json_object_get(sets, key) || lead > 0)
		json_object_set_new(sets, key, json_array());
	if (lead >= 0)
		json_array_append(json_object_get(sets, key), origin);
	free(key);
	free(path);
}

static void list_base(const char *base, json_t *sets)
{
	char *prefix = xasprintf("stagefs-%u-node", geteuid());
	DIR *listing = opendir(base);
	const struct dirent *entry;

	while (listing && (entry = readdir(listing))) {
		int fd = strncmp(entry->d_name, prefix, strlen(prefix)) != 0
				 ? -1
				 : private_folder_open(dirfd(listing), entry->d_name);
		json_t *origin = fd < 0 ? NULL : private_file_read(fd, ORIGIN_FILE);

		if (origin && is_for_this_mount(origin))
			add_origin(sets, origin, fd, xasprintf("%s/%s", base, entry->d_name));
		json_decref(origin);
		if (fd >= 0)
			close(fd);
	}
	if (listing)
		closedir(listing);
	free(prefix);
}

/* An array of origins for each job and node that has folders in this node's bases, under its set_key(). */
static json_t *list_sets(void)
{
	json_t *sets = json_object();

	for (uint32_t i = 0; i < node.nr_bases; i++)
		list_base(node.store_bases[i], sets);
	if (node.other_base)
		list_base(node.other_base, sets);
	return sets;
}

static json_t *list_sets_at(uint32_t store_number)
{
	struct reason unused;

	node.store_number = store_number;
	folder_choose_bases(NULL, &unused);
	return list_sets();
}

static const json_t *own_set(const json_t *sets, const char *job_id)
{
	char *key = set_key(job_id, job.self);
	const json_t *origins = json_object_get(sets, key);

	free(key);
	return origins;
}

/* One node's folders of one job, by disk. */
struct folder_set {
	json_t *origins[JOB_MAX_DISKS];
	json_t *first;		 /* NULL if there is none */
	const json_t *duplicate; /* one whose disk has another folder too */
};

static struct folder_set set_of(const json_t *origins)
{
	struct folder_set set = { 0 };
	json_t *origin;
	size_t i;

	json_array_foreach(origins, i, origin) {
		uint64_t disk = (uint64_t)json_get_int(origin, "disk");

		if (disk >= JOB_MAX_DISKS)
			continue;
		if (set.origins[disk])
			set.duplicate = origin;
		else
			set.origins[disk] = origin;
		if (!set.first || disk == 0)
			set.first = origin;
	}
	return set;
}

static int check_folder(const json_t *origin, bool *in_use, struct reason *why)
{
	char *path = json_get_bytes(origin, "path");
	struct superblock superblock;
	bool is_open;
	uint8_t job_id[JOB_ID_BYTES];
	int err = store_identify(path, &superblock, &is_open, why);

	*in_use |= is_open;
	if (err == -ENOENT)
		reason_set(why, err, "the store %s is damaged: its identity file is missing", path);
	else if (!err && json_get_int(origin, "format") != ORIGIN_FORMAT)
		err = reason_set(why, -EPROTO, "the store %s is from a newer StageFS; resume it with that", path);
	else if (!err && (!json_get_hex(origin, "job_id", job_id, sizeof(job_id)) ||
			  memcmp(job_id, superblock.job_id, sizeof(job_id)) != 0 ||
			  superblock.node != json_get_int(origin, "node")))
		err = reason_set(why, -EINVAL, "the store %s holds the files of another job or node", path);
	free(path);
	return err;
}

/* Whether the set, which is not empty, can be resumed with the stores that were named. */
static int check_set(const struct folder_set *set, bool *in_use, struct reason *why)
{
	uint32_t nr_disks = (uint32_t)MIN(MAX(json_get_int(set->first, "nr_disks"), 1), JOB_MAX_DISKS), nr_found = 0;
	char *path = json_get_bytes(set->duplicate ? set->duplicate : set->first, "path");
	int err = 0;

	for (uint32_t disk = 0; disk < nr_disks; disk++) {
		struct reason cause;
		int failed = set->origins[disk] ? check_folder(set->origins[disk], in_use, &cause) : 0;

		nr_found += set->origins[disk] != NULL;
		if (failed && !err)
			err = reason_set(why, failed, "%s", cause.text);
	}
	if (!err && set->duplicate)
		err = reason_set(why, -EEXIST, "the store %s is there twice; move the copy away", path);
	if (!err && (nr_found < nr_disks || node.nr_bases != nr_disks))
		err = reason_set(why, -ENODEV,
				 "the kept job of %s had %u store%s here, and the %u given hold%s %u; give the same "
				 "--store options as then",
				 path, nr_disks, nr_disks == 1 ? "" : "s", node.nr_bases, node.nr_bases == 1 ? "s" : "",
				 nr_found);
	free(path);
	return err;
}

static json_t *evidence_of(const json_t *origin)
{
	char *path = json_get_bytes(origin, "path");
	const int fd = private_folder_open(AT_FDCWD, path);
	json_t *evidence = fd < 0 ? NULL : evidence_read(fd);

	if (fd >= 0)
		close(fd);
	free(path);
	return evidence;
}

static void add_row(json_t *rows, const json_t *origins)
{
	const struct folder_set set = set_of(origins);
	bool in_use = false;
	struct reason why;
	int err;

	if (!set.first)
		return;
	err = check_set(&set, &in_use, &why);
	if (err)
		json_object_set_new(set.first, "error", json_bytes(why.text));
	json_object_set_new(set.first, "damaged", json_boolean(err == -EUCLEAN || err == -ENOENT || err == -EIO));
	json_object_set_new(set.first, "evidence", evidence_of(set.first));
	json_object_set_new(set.first, "in_use", json_boolean(in_use));
	json_object_set_new(set.first, "store_number", json_integer(node.store_number));
	json_array_insert(rows, json_get_int(set.first, "node") == job.self ? 0 : json_array_size(rows), set.first);
}

static void list_for_number(uint32_t store_number, json_t *rows)
{
	json_t *sets = list_sets_at(store_number), *origins;
	size_t others_left = node.options.nr_local_nodes ? 0 : MOST_OTHERS;
	const char *key;

	json_object_del(sets, UNFINISHED_KEY);
	json_object_foreach(sets, key, origins) {
		const json_t *own = own_set(sets, json_get_word(json_array_get(origins, 0), "job_id"));

		if (own && own != origins && others_left == 0)
			continue;
		others_left -= own && own != origins;
		add_row(rows, origins);
	}
	json_decref(sets);
}

static bool store_names_node(void)
{
	for (uint32_t i = 0; i < node.options.nr_stores; i++)
		if (strstr(node.options.stores[i], "{node}"))
			return true;
	return false;
}

json_t *stores_list(bool anywhere)
{
	json_t *rows = json_array();
	bool sees_all;

	list_for_number(job.self, rows);
	/* If all nodes see the same directories, each of the others looks under its own number. */
	sees_all =
		node.options.nr_local_nodes || (node.nr_bases && medium_of(node.store_bases[0]).kind == MEDIUM_NETWORK);
	if (!anywhere || !store_names_node() || (sees_all && json_array_size(rows)))
		return rows;
	for (uint32_t store_number = 0; store_number < job.nr_nodes; store_number++)
		if (store_number != job.self)
			list_for_number(store_number, rows);
	return rows;
}

/* Takes over `sets`. Returns -ENOENT if none is this node's, else as check_set(). */
static int take_set(json_t *sets, bool whole, bool *in_use, struct reason *why)
{
	json_t *job_id = json_hex(job.id, sizeof(job.id));
	struct folder_set set = set_of(own_set(sets, json_string_value(job_id)));
	int err = set.first ? check_set(&set, in_use, why) : reason_set(why, -ENOENT, "its kept store has gone");

	for (uint32_t disk = 0; (!err || !whole) && disk < JOB_MAX_DISKS; disk++)
		if (set.origins[disk])
			folder_add(json_get_bytes(set.origins[disk], "path"));
	json_decref(job_id);
	json_decref(sets);
	return err;
}

int stores_take(struct reason *why)
{
	bool in_use = false;

	return take_set(list_sets(), true, &in_use, why);
}

void stores_remove_unfinished(void)
{
	json_t *sets = list_sets(), *job_id = json_hex(job.id, sizeof(job.id)), *origin;
	struct reason why;
	size_t i;

	json_array_foreach(json_object_get(sets, UNFINISHED_KEY), i, origin) {
		char *path = json_get_bytes(origin, "path");

		if (json_equal(json_object_get(origin, "job_id"), job_id) && json_get_int(origin, "node") == job.self)
			folder_remove(path, &why);
		free(path);
	}
	json_decref(job_id);
	json_decref(sets);
}

int stores_find_for_removal(struct reason *why)
{
	const uint32_t nr_numbers = store_names_node() ? job.nr_nodes : 1;
	const int64_t deadline_ns = awake_ns() + DYING_NS;
	struct superblock superblock;
	bool in_use = false;

	for (uint32_t i = 0; i < nr_numbers && !job.store_path; i++)
		take_set(list_sets_at((job.self + i) % job.nr_nodes), false, &in_use, why);
	if (!job.store_path)
		node.store_number = job.self;
	while (in_use && awake_ns() < deadline_ns) {
		usleep(DYING_POLL_US);
		store_identify(job.store_path, &superblock, &in_use, why);
	}
	if (in_use)
		return reason_set(why, -EBUSY,
				  "a daemon still has the store %s open; run 'stagectl down' where it runs",
				  job.store_path);
	return 0;
}
