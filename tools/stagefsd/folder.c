#include "tools/stagefsd/folder.h"

#include <fcntl.h>
#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/cluster/batch.h"
#include "fs/control/medium.h"
#include "fs/control/record.h"
#include "fs/control/startup.h"
#include "fs/proto/superblock.h"
#include "tools/stagefsd/node.h"

static int check_base(const char *path, struct reason *why)
{
	struct stat info;

	if (path_below(path, job.mount_path))
		return reason_set(why, -EINVAL, "the store %s is inside the mount point; choose another --store", path);
	if (node.options.in_place && job.backing_path && path_below(path, job.backing_path))
		return reason_set(why, -EINVAL, "the store %s is inside --backing; choose another --store", path);
	if (stat(path, &info) != 0)
		return reason_set(why, -errno, "cannot use the store %s: %s; %s", path, strerror(errno),
				  errno == ENOENT ? "make that directory, or choose another --store"
						  : "choose another --store");
	if (path_check_planted(path, "store", why) != 0)
		return -EPERM;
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

static void add_warning(json_t *warnings, char *text)
{
	json_array_append_new(warnings, json_bytes(text));
	free(text);
}

static bool try_base(const char *typed, struct reason *why)
{
	char *path;

	return typed && *typed == '/' && path_follow(typed, NULL, &path) == 0 && add_base(path, why) == 0;
}

/* A scheduler may make the job's own directory only on its first host. The directory above is on the same disk. */
static bool try_batch_directory(const char *path, struct reason *why)
{
	const char *slash = strrchr(path, '/');
	char *number, *parent;
	bool found = try_base(path, why);

	if (found || !slash || !node.batch_id)
		return found;
	number = xasprintf("%.*s", (int)strcspn(node.batch_id, ".["), node.batch_id);
	parent = xasprintf("%.*s", (int)(slash - path), path);
	found = strstr(slash, number) && try_base(parent, why);
	free(parent);
	free(number);
	return found;
}

static bool try_own_default(struct reason *why)
{
	for (size_t i = 0; store_variables[i]; i++)
		if (try_base(getenv(store_variables[i]), why))
			return true;
	return try_base("/tmp", why);
}

/* ssh hands on none of the job's variables, so a daemon that lacks them goes by what `up` saw. */
static int choose_default(json_t *warnings, struct reason *why)
{
	const char *wanted = batch_job_id() ? NULL : node.options.batch_directory;
	char *own = try_own_default(why) ? node.store_bases[--node.nr_bases] : NULL;

	if (wanted && try_batch_directory(wanted, why)) {
		if (own && strcmp(own, node.store_bases[0]) != 0)
			node.other_base = own;
		else
			free(own);
		return 0;
	}
	if (!own)
		return -ENOENT;
	node.store_bases[node.nr_bases++] = own;
	if (wanted && warnings)
		add_warning(warnings, xasprintf("it cannot use the job's directory %s, and stores in %s; --store names "
						"another",
						wanted, node.store_bases[0]));
	return 0;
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
	int err;

	while (node.nr_bases)
		free(node.store_bases[--node.nr_bases]);
	free(node.other_base);
	node.other_base = NULL;
	err = node.options.nr_stores ? 0 : choose_default(warnings, why);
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

void folder_follow_kept(const json_t *kept_path)
{
	char *path = json_bytes_dup(kept_path), *slash = path ? strrchr(path, '/') : NULL;

	if (slash)
		*slash = '\0';
	if (slash && node.other_base && strcmp(path, node.other_base) == 0) {
		free(node.store_bases[0]);
		node.store_bases[0] = node.other_base;
		node.other_base = NULL;
	}
	free(path);
}

void folder_add(char *path)
{
	job.disk_paths[job.nr_disks++] = path;
	job.store_path = job.disk_paths[0];
}

void folders_mark(const char *mark, bool set)
{
	for (uint32_t disk = strcmp(mark, MARK_REBUILDING) == 0 ? job.nr_disks : MIN(job.nr_disks, 1); disk--;) {
		char *path = xasprintf("%s/%s", job.disk_paths[disk], mark);

		if (set)
			mknod(path, S_IFREG | 0600, 0);
		else
			unlink(path);
		free(path);
	}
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
	if (job.epoch)
		json_object_set_new(origin, "epoch", json_integer(job.epoch));
	err = private_file_write(fd, ORIGIN_FILE, origin);
	json_decref(origin);
	close(fd);
	return err;
}

static int make_folder(uint32_t disk, int64_t started_ns, const char *mark, struct reason *why)
{
	const char *base = node.store_bases[disk];
	char *path = xasprintf("%s/stagefs-%u-node%u-XXXXXX", base, geteuid(), job.self);
	int err = mkdtemp(path) ? 0 : -errno;

	if (err) {
		free(path);
	} else {
		folder_add(path);
		folders_mark(mark, true);
		err = write_origin(disk, started_ns);
	}
	if (err == -EPERM && job.disk_paths[disk])
		return reason_set(why, err, "the store %s cannot keep a folder private; choose another --store", base);
	if (err)
		return reason_set(why, err, "cannot write to the store %s: %s; choose another --store", base,
				  strerror(-err));
	return 0;
}

int folders_make(int64_t started_ns, const char *mark, struct reason *why)
{
	int err = 0;

	for (uint32_t disk = 0; !err && disk < node.nr_bases; disk++)
		err = make_folder(disk, started_ns, mark, why);
	return err;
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

	/* A clean stop has flushed it, and has said so if that failed. */
	flush_one(path, SUPERBLOCK_FILE);
	if (!err)
		err = flush_one(path, ".");
	/* The directory above may be closed to reading, and most file systems commit it with its child. */
	flush_one(path, "..");
	return err ? reason_set(why, err,
				"cannot flush the store %s: %s; resume it before this host restarts, or use 'stagectl "
				"rescue'",
				path, strerror(-err))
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

void folders_remove_inside(const char *name)
{
	struct reason why;

	for (uint32_t disk = 0; disk < job.nr_disks; disk++) {
		char *path = xasprintf("%s/%s", job.disk_paths[disk], name);

		folder_remove(path, &why);
		free(path);
	}
}

/* Goes on to the other disks after a failure. */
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
	return each_folder(folder_remove, why);
}
