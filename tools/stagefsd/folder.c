#include "tools/stagefsd/folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/control/medium.h"
#include "fs/control/record.h"
#include "fs/control/startup.h"
#include "fs/data/store.h"
#include "fs/job/paths.h"
#include "tools/stagefsd/node.h"

#define ORIGIN_FILE "origin"
#define ORIGIN_FORMAT 1

static int check_base(const char *path, struct reason *why)
{
	struct stat info;

	if (path_below(path, job.mount_path))
		return reason_set(why, -EINVAL, "the store %s is inside the mount point; choose another --store", path);
	if (stat(path, &info) != 0)
		return reason_set(why, -errno, "cannot use the store %s: %s; %s", path, strerror(errno),
				  errno == ENOENT ? "make that directory, or choose another --store"
						  : "choose another --store");
	if (!S_ISDIR(info.st_mode))
		return reason_set(why, -ENOTDIR, "the store %s is not a directory; choose another --store", path);
	if (access(path, W_OK | X_OK) != 0)
		return reason_set(why, -errno, "cannot write to the store %s: %s; choose another --store", path,
				  strerror(errno));
	return 0;
}

/* Takes over `path`. */
static int add_base(char *path, struct reason *why)
{
	int err = check_base(path, why);

	for (uint32_t i = 0; !err && i < node.nr_bases; i++)
		if (strcmp(node.store_bases[i], path) == 0)
			err = reason_set(why, -EINVAL, "two --store options lead to %s; name each disk once", path);
	if (err)
		free(path);
	else
		node.store_bases[node.nr_bases++] = path;
	return err;
}

static int choose_default(struct reason *why)
{
	const char *candidates[] = { getenv("SLURM_TMPDIR"), getenv("PJM_LOCALTMP"), getenv("TMPDIR"), "/tmp" };
	int err = -ENOENT;
	char *path;

	for (size_t i = 0; err && i < ARRAY_SIZE(candidates); i++)
		if (candidates[i] && *candidates[i] == '/' && path_follow(candidates[i], NULL, &path) == 0)
			err = add_base(path, why);
	return err;
}

static void add_warning(json_t *warnings, char *text)
{
	json_array_append_new(warnings, json_bytes(text));
	free(text);
}

static void warn_of_base(const char *path, json_t *warnings)
{
	const struct medium medium = medium_of(path);
	struct stat info;

	if (medium.kind == MEDIUM_MEMORY)
		add_warning(warnings, xasprintf("the store %s is in memory (%s), which the application then lacks; "
						"--store names a disk",
						path, medium.type));
	if (medium.kind == MEDIUM_NETWORK)
		add_warning(warnings, xasprintf("the store %s is on a network file system (%s), which is slow; --store "
						"names a local disk",
						path, medium.type));
	if (stat(path, &info) == 0 && (info.st_mode & (S_IWOTH | S_ISVTX)) == S_IWOTH)
		add_warning(warnings,
			    xasprintf("any user may rename what is in the store %s; give it the sticky bit (chmod +t)",
				      path));
}

bool folder_base_shares_disk(uint32_t base)
{
	struct stat this, other;

	for (uint32_t i = 0; i < base; i++)
		if (stat(node.store_bases[base], &this) == 0 && stat(node.store_bases[i], &other) == 0 &&
		    this.st_dev == other.st_dev)
			return true;
	return false;
}

int folder_choose_bases(json_t *warnings, struct reason *why)
{
	int err = node.options.nr_stores ? 0 : choose_default(why);

	for (uint32_t i = 0; i < node.options.nr_stores; i++) {
		struct reason cause;
		char *path;
		int failed = node_path(OPTION_STORE, node.options.stores[i], &path, &cause);

		if (!failed)
			failed = add_base(path, &cause);
		if (failed && (!err || err == -ENOENT))
			err = reason_set(why, failed, "%s", cause.text);
	}
	for (uint32_t i = 0; !err && warnings && i < node.nr_bases; i++) {
		warn_of_base(node.store_bases[i], warnings);
		if (folder_base_shares_disk(i))
			add_warning(warnings,
				    xasprintf("the store %s is on the same file system as an earlier --store, so "
					      "it adds neither room nor speed",
					      node.store_bases[i]));
	}
	return err;
}

static bool member_is(const json_t *object, const char *key, const char *bytes)
{
	char *value = json_get_bytes(object, key);
	bool same = value && strcmp(value, bytes) == 0;

	free(value);
	return same;
}

/* The mount may be spelt as it was then, {job} and all, or in any way that leads to the same place. */
static bool is_for_this_mount(const json_t *origin)
{
	return member_is(origin, "mount_option", node.options.text[OPTION_MOUNT]) ||
	       member_is(origin, "mount", job.mount_path);
}

static void list_base(const char *base, json_t *origins)
{
	char *prefix = xasprintf("stagefs-%u-node", geteuid());
	DIR *listing = opendir(base);
	const struct dirent *entry;

	while (listing && (entry = readdir(listing))) {
		int fd = strncmp(entry->d_name, prefix, strlen(prefix)) != 0
				 ? -1
				 : private_folder_open(dirfd(listing), entry->d_name);
		json_t *origin = fd < 0 ? NULL : private_file_read(fd, ORIGIN_FILE);

		/* Of other nodes' folders, one is enough to tell the user that the hosts are in another order. */
		if (is_for_this_mount(origin) &&
		    (json_get_int(origin, "node") == job.self || json_array_size(origins) == 0)) {
			char *path = xasprintf("%s/%s", base, entry->d_name);

			json_object_set_new(origin, "path", json_bytes(path));
			json_array_append(origins, origin);
			free(path);
		}
		json_decref(origin);
		if (fd >= 0)
			close(fd);
	}
	if (listing)
		closedir(listing);
	free(prefix);
}

static json_t *list_origins(void)
{
	json_t *origins = json_array();

	for (uint32_t i = 0; i < node.nr_bases; i++)
		list_base(node.store_bases[i], origins);
	return origins;
}

/* This node's folders of one job, by disk. */
struct folder_set {
	const json_t *origins[JOB_MAX_DISKS];
	const json_t *first; /* NULL if there is none */
	const json_t *twin;  /* one whose disk has another folder too */
};

static struct folder_set set_of(const json_t *origins, const json_t *job_id)
{
	struct folder_set set = { 0 };
	const json_t *origin;
	size_t i;

	json_array_foreach(origins, i, origin) {
		uint64_t disk = (uint64_t)json_get_int(origin, "disk");

		if (json_get_int(origin, "node") != job.self || disk >= JOB_MAX_DISKS ||
		    !json_equal(json_object_get(origin, "job_id"), job_id))
			continue;
		if (set.origins[disk])
			set.twin = origin;
		else
			set.origins[disk] = origin;
		if (!set.first)
			set.first = origin;
	}
	return set;
}

static int check_folder(const json_t *origin, bool *in_use, struct reason *why)
{
	char *path = json_get_bytes(origin, "path");
	struct store_identity identity = { 0 };
	int err = store_identify(path, &identity, why);

	*in_use |= identity.in_use;
	if (err == -ENOENT)
		reason_set(why, err, "%s holds no store: its job was killed while it started or stopped; remove it",
			   path);
	else if (!err && json_get_int(origin, "format") != ORIGIN_FORMAT)
		err = reason_set(why, -EPROTO, "the store %s is from a newer StageFS; resume it with that", path);
	free(path);
	return err;
}

/* Whether the set, which is not empty, can be resumed with the stores that were named. */
static int check_set(const struct folder_set *set, bool *in_use, struct reason *why)
{
	uint32_t nr_disks = (uint32_t)MIN(MAX(json_get_int(set->first, "nr_disks"), 1), JOB_MAX_DISKS), nr_found = 0;
	char *path = json_get_bytes(set->twin ? set->twin : set->first, "path");
	int err = 0;

	for (uint32_t disk = 0; disk < nr_disks; disk++) {
		struct reason cause;

		nr_found += set->origins[disk] != NULL;
		if (set->origins[disk] && check_folder(set->origins[disk], in_use, &cause) != 0 && !err)
			err = reason_set(why, -EUCLEAN, "%s", cause.text);
	}
	if (!err && set->twin)
		err = reason_set(why, -EEXIST, "the store %s is there twice; move the copy away", path);
	if (!err && (nr_found < nr_disks || node.nr_bases != nr_disks))
		err = reason_set(why, -ENOENT,
				 "the kept job of %s had %u store%s here, and the %u given hold%s %u; give the same "
				 "--store options as then",
				 path, nr_disks, nr_disks == 1 ? "" : "s", node.nr_bases, node.nr_bases == 1 ? "s" : "",
				 nr_found);
	free(path);
	return err;
}

json_t *folder_list(void)
{
	json_t *origins = list_origins(), *list = json_array(), *origin;
	size_t i;

	json_array_foreach(origins, i, origin) {
		struct folder_set set = set_of(origins, json_object_get(origin, "job_id"));
		bool in_use = false;
		struct reason why;

		if (json_get_int(origin, "node") != job.self)
			json_array_append(list, origin);
		if (origin != set.first)
			continue;
		if (check_set(&set, &in_use, &why) != 0)
			json_object_set_new(origin, "error", json_bytes(why.text));
		json_object_set_new(origin, "in_use", json_boolean(in_use));
		json_array_append(list, origin);
	}
	json_decref(origins);
	return list;
}

static void add_disk(char *path)
{
	job.disk_paths[job.nr_disks++] = path;
	job.store_path = job.disk_paths[0];
}

static int write_origin(uint32_t disk, int64_t started_ns)
{
	int err, fd = private_folder_open(AT_FDCWD, job.disk_paths[disk]);
	json_t *origin;

	if (fd < 0)
		return fd;
	origin = json_pack("{s:i, s:o, s:i, s:i, s:i, s:i, s:I, s:o, s:o}", "format", ORIGIN_FORMAT, "job_id",
			   json_hex(job.id, sizeof(job.id)), "node", (int)job.self, "nr_nodes", (int)job.nr_nodes,
			   "disk", (int)disk, "nr_disks", (int)node.nr_bases, "started_ns", (json_int_t)started_ns,
			   "mount_option", json_bytes(node.options.text[OPTION_MOUNT]), "mount",
			   json_bytes(job.mount_path));
	err = private_file_write(fd, ORIGIN_FILE, origin);
	json_decref(origin);
	close(fd);
	return err;
}

static int make_folder(uint32_t disk, int64_t started_ns, struct reason *why)
{
	const char *base = node.store_bases[disk];
	char *path = xasprintf("%s/stagefs-%u-node%u-XXXXXX", base, geteuid(), job.self);
	int err = mkdtemp(path) ? 0 : -errno;

	if (err) {
		free(path);
	} else {
		add_disk(path);
		err = write_origin(disk, started_ns);
	}
	if (err == -EPERM && job.disk_paths[disk])
		return reason_set(why, err, "the store %s cannot keep a folder private; choose another --store", base);
	if (err)
		return reason_set(why, err, "cannot write to the store %s: %s; choose another --store", base,
				  strerror(-err));
	return 0;
}

int folders_make(int64_t started_ns, struct reason *why)
{
	int err = 0;

	for (uint32_t disk = 0; !err && disk < node.nr_bases; disk++)
		err = make_folder(disk, started_ns, why);
	return err;
}

static int take_set(bool whole, struct reason *why)
{
	json_t *origins = list_origins(), *job_id = json_hex(job.id, sizeof(job.id));
	struct folder_set set = set_of(origins, job_id);
	bool in_use = false;
	int err = set.first ? check_set(&set, &in_use, why) : reason_set(why, -ENOENT, "its kept store has gone");

	for (uint32_t disk = 0; (!err || !whole) && disk < JOB_MAX_DISKS; disk++)
		if (set.origins[disk])
			add_disk(json_get_bytes(set.origins[disk], "path"));
	json_decref(job_id);
	json_decref(origins);
	if (!whole && in_use)
		return reason_set(why, -EBUSY,
				  "a daemon still has the store %s open; run 'stagectl down' where it runs",
				  job.store_path);
	return whole ? err : 0;
}

int folders_take(struct reason *why)
{
	return take_set(true, why);
}

int folders_find(struct reason *why)
{
	return take_set(false, why);
}

static int flush_one(const char *folder, const char *name)
{
	char *path = xasprintf("%s/%s", folder, name);
	int fd = open(path, O_RDONLY | O_CLOEXEC), err = fd < 0 || fsync(fd) != 0 ? -errno : 0;

	if (fd >= 0)
		close(fd);
	free(path);
	return err;
}

static int flush_folder(const char *path, struct reason *why)
{
	int err = flush_one(path, ORIGIN_FILE);

	if (!err)
		err = flush_one(path, ".");
	/* The directory above may be closed to reading, and most file systems commit it with its child. */
	flush_one(path, "..");
	return err ? reason_set(why, err, "cannot flush the store %s: %s; resume it before this host restarts", path,
				strerror(-err))
		   : 0;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *where)
{
	(void)info;
	(void)where;
	return (type == FTW_DP ? rmdir(path) : unlink(path)) == 0 || errno == ENOENT ? 0 : errno;
}

static int remove_folder(const char *path, struct reason *why)
{
	int fd = private_folder_open(AT_FDCWD, path), err = fd < 0 ? fd : 0;

	if (fd >= 0) {
		/* First, so that what is half removed is never offered to --resume. */
		unlinkat(fd, ORIGIN_FILE, 0);
		close(fd);
		err = nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
		err = err < 0 ? -errno : -err;
	} else if (rmdir(path) == 0) {
		err = 0;
	}
	if (err && err != -ENOENT)
		return reason_set(why, err, "cannot remove the store %s: %s; remove it by hand", path, strerror(-err));
	return 0;
}

/* One disk's failure does not spare the others. */
static int each_folder(int (*fn)(const char *path, struct reason *why), struct reason *why)
{
	int err = 0;

	for (uint32_t disk = 0; disk < job.nr_disks; disk++) {
		int failed = fn(job.disk_paths[disk], why);

		err = failed ? failed : err;
	}
	return err;
}

int folders_flush(struct reason *why)
{
	return each_folder(flush_folder, why);
}

int folders_remove(struct reason *why)
{
	return each_folder(remove_folder, why);
}
