#include "tools/stagefsd/folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/control/mounts.h"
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

static int choose_default(struct reason *why)
{
	const char *candidates[] = { getenv("SLURM_TMPDIR"), getenv("PJM_LOCALTMP"), getenv("TMPDIR"), "/tmp" };
	int err = -ENOENT;

	for (size_t i = 0; err && i < ARRAY_SIZE(candidates); i++) {
		free(node.store_base);
		node.store_base = NULL;
		if (candidates[i] && *candidates[i] == '/' && path_follow(candidates[i], NULL, &node.store_base) == 0)
			err = check_base(node.store_base, why);
	}
	return err;
}

static bool is_one_of(const char *type, const char *const *types)
{
	while (*types && strcmp(*types, type) != 0)
		types++;
	return *types != NULL;
}

static void add_warning(json_t *warnings, char *text)
{
	json_array_append_new(warnings, json_bytes(text));
	free(text);
}

static void warn_of_base(const char *path, json_t *warnings)
{
	static const char *const memory[] = { "tmpfs", "ramfs", "devtmpfs", NULL };
	static const char *const network[] = { "nfs",
					       "nfs4",
					       "lustre",
					       "gpfs",
					       "beegfs",
					       "ceph",
					       "cifs",
					       "smb3",
					       "panfs",
					       "wekafs",
					       "9p",
					       "afs",
					       "dvs",
					       "pvfs2",
					       "virtiofs",
					       "fuse.sshfs",
					       "fuse.glusterfs",
					       "fuse.ceph-fuse",
					       "fuse.daos",
					       "fuse.stagefs",
					       NULL };
	struct mount_table table = mounts_read();
	const struct mount_entry *entry = mounts_find(&table, path);
	struct stat info;

	if (entry && is_one_of(entry->type, memory))
		add_warning(warnings, xasprintf("the store %s is in memory (%s), which the application then lacks; "
						"--store names a disk",
						path, entry->type));
	if (entry && is_one_of(entry->type, network))
		add_warning(warnings, xasprintf("the store %s is on a network file system (%s), which is slow; --store "
						"names a local disk",
						path, entry->type));
	if (stat(path, &info) == 0 && (info.st_mode & (S_IWOTH | S_ISVTX)) == S_IWOTH)
		add_warning(warnings,
			    xasprintf("any user may rename what is in the store %s; give it the sticky bit (chmod +t)",
				      path));
	mounts_free(&table);
}

int folder_choose_base(json_t *warnings, struct reason *why)
{
	int err;

	if (!node.options.text[OPTION_STORE])
		err = choose_default(why);
	else if ((err = node_path(OPTION_STORE, &node.store_base, why)) == 0)
		err = check_base(node.store_base, why);
	if (!err && warnings)
		warn_of_base(node.store_base, warnings);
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

static void examine(const char *name, json_t *kept)
{
	char *path = xasprintf("%s/%s", node.store_base, name);
	struct store_identity identity = { 0 };
	struct reason why = { "" };
	int err = store_identify(path, &identity, &why);

	json_object_set_new(kept, "in_use", json_boolean(identity.in_use));
	if (err == -ENOENT)
		reason_set(&why, err, "%s holds no store: its job was killed while it started or stopped; remove it",
			   path);
	else if (!err && json_get_int(kept, "format") != ORIGIN_FORMAT)
		err = reason_set(&why, -EPROTO, "the store %s is from a newer StageFS; resume it with that", path);
	if (err)
		json_object_set_new(kept, "error", json_bytes(why.text));
	free(path);
}

json_t *folder_list(void)
{
	char *prefix = xasprintf("stagefs-%u-node", geteuid());
	DIR *listing = opendir(node.store_base);
	const struct dirent *entry;
	json_t *list = json_array();

	while (listing && (entry = readdir(listing))) {
		int fd = strncmp(entry->d_name, prefix, strlen(prefix)) != 0
				 ? -1
				 : private_folder_open(dirfd(listing), entry->d_name);
		json_t *origin = fd < 0 ? NULL : private_file_read(fd, ORIGIN_FILE);

		/* Of other nodes' folders, one is enough to tell the user that the hosts are in another order. */
		if (is_for_this_mount(origin) &&
		    (json_get_int(origin, "node") == job.self || json_array_size(list) == 0)) {
			json_object_set_new(origin, "name", json_bytes(entry->d_name));
			if (json_get_int(origin, "node") == job.self)
				examine(entry->d_name, origin);
			json_array_append(list, origin);
		}
		json_decref(origin);
		if (fd >= 0)
			close(fd);
	}
	if (listing)
		closedir(listing);
	free(prefix);
	return list;
}

static int write_origin(const char *path, int64_t started_ns)
{
	int err, fd = private_folder_open(AT_FDCWD, path);
	json_t *origin;

	if (fd < 0)
		return fd;
	origin = json_pack("{s:i, s:o, s:i, s:i, s:I, s:o, s:o}", "format", ORIGIN_FORMAT, "job_id",
			   json_hex(job.id, sizeof(job.id)), "node", (int)job.self, "nr_nodes", (int)job.nr_nodes,
			   "started_ns", (json_int_t)started_ns, "mount_option",
			   json_bytes(node.options.text[OPTION_MOUNT]), "mount", json_bytes(job.mount_path));
	err = private_file_write(fd, ORIGIN_FILE, origin);
	json_decref(origin);
	close(fd);
	return err;
}

int folder_make(int64_t started_ns, struct reason *why)
{
	char *path = xasprintf("%s/stagefs-%u-node%u-XXXXXX", node.store_base, geteuid(), job.self);
	int err = mkdtemp(path) ? 0 : -errno;

	if (err) {
		free(path);
	} else {
		job.store_path = path;
		err = write_origin(path, started_ns);
	}
	if (err == -EPERM && job.store_path)
		return reason_set(why, err, "the store %s cannot keep a folder private; choose another --store",
				  node.store_base);
	if (err)
		return reason_set(why, err, "cannot write to the store %s: %s; choose another --store", node.store_base,
				  strerror(-err));
	return 0;
}

int folder_take(const char *name, struct reason *why)
{
	char *path = xasprintf("%s/%s", node.store_base, name);
	int fd = private_folder_open(AT_FDCWD, path);

	if (fd < 0) {
		reason_set(why, fd, "cannot open the store %s: %s", path, strerror(-fd));
		free(path);
		return fd;
	}
	close(fd);
	job.store_path = path;
	return 0;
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

int folder_flush(const char *path, struct reason *why)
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

int folder_remove(const char *path, struct reason *why)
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
