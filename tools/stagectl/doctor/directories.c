/* Whether directories are fit to be stores and mount points. What is made to find out is removed at once. */
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/base/text.h"
#include "fs/cluster/batch.h"
#include "fs/cluster/options.h"
#include "fs/control/medium.h"
#include "fs/control/mounts.h"
#include "staging/common/path.h"
#include "tools/stagectl/doctor/doctor.h"

#define LITTLE_ROOM_BYTES (1024 * MIB)
#define FEW_INODES 10000

/* As node 0 of `up` would read it. Returns NULL, with errno set, if it leads nowhere. */
static char *follow(const char *typed)
{
	char *expanded = pattern_expand(typed, 0, batch_job_id()), *path = NULL;
	int err = path_follow(expanded, NULL, &path);

	free(expanded);
	errno = -err;
	return err ? NULL : path;
}

/* Returns 0 if a file can be made and written there, or -errno. */
static int try_file(const char *directory, bool *has_holes)
{
	char *path = xasprintf("%s/.stagefs-doctor-XXXXXX", directory);
	int fd = mkostemp(path, O_CLOEXEC), err = fd < 0 ? -errno : 0;

	if (fd >= 0) {
		void (*handler)(int) = signal(SIGXFSZ, SIG_IGN);

		unlink(path);
		err = write(fd, "x", 1) == 1 ? 0 : -errno;
		*has_holes = fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 1) == 0;
		signal(SIGXFSZ, handler);
		close(fd);
	}
	free(path);
	return err;
}

/* The worst that is to be said of a usable store, or NULL. */
static const char *store_fault(const char *path, const struct medium *medium, const struct statvfs *volume,
			       bool has_holes)
{
	struct stat info;

	if (medium->kind == MEDIUM_NETWORK)
		return "This is no faster than the file system that it is on. Name a local disk with --store.";
	if (medium->kind == MEDIUM_MEMORY)
		return "What is stored here is memory that the application lacks. Name a disk with --store, or set "
		       "a bound with --capacity.";
	if ((uint64_t)volume->f_bavail * volume->f_frsize < LITTLE_ROOM_BYTES)
		return "It has little room. Free some, or name another disk with --store.";
	if (volume->f_files && volume->f_favail < FEW_INODES)
		return "It has room for few files. Remove some, or name another disk with --store.";
	if (!has_holes)
		return "It cannot punch holes in files, which frees space. Name a disk with ext4, XFS or Btrfs.";
	if (stat(path, &info) == 0 && (info.st_mode & (S_IWOTH | S_ISVTX)) == S_IWOTH)
		return "Any user may rename what is in it. Give it the sticky bit (chmod +t).";
	return NULL;
}

static json_t *describe_store(const char *path, const char *label, const struct statvfs *volume, bool has_holes)
{
	static const char *const kinds[][2] = {
		[MEDIUM_DISK] = { "disk", "a local disk" },
		[MEDIUM_SPINNING_DISK] = { "spinning-disk", "a local disk that says that it spins" },
		[MEDIUM_MEMORY] = { "memory", "memory" },
		[MEDIUM_NETWORK] = { "network", "a network file system" },
	};
	const struct medium medium = medium_of(path);
	const uint64_t room = (uint64_t)volume->f_bavail * volume->f_frsize;
	const uint64_t size = (uint64_t)volume->f_blocks * volume->f_frsize;
	const char *fault = store_fault(path, &medium, volume, has_holes);
	json_t *row = finding("store", fault ? VERDICT_WARNING : VERDICT_OK, fault, "%s is %s (%s), with %s free of %s",
			      label, kinds[medium.kind][1], medium.type, size_text(room).text, size_text(size).text);

	json_object_set_new(row, "medium", json_string(kinds[medium.kind][0]));
	json_object_set_new(row, "type", json_bytes(medium.type));
	json_object_set_new(row, "free_bytes", json_integer((json_int_t)MIN(room, INT64_MAX)));
	json_object_set_new(row, "size_bytes", json_integer((json_int_t)MIN(size, INT64_MAX)));
	return row;
}

/* `origin` says where a default comes from. One that is of no use is passed over, as `up` does. */
char *check_store(const char *typed, const char *origin)
{
	char *path = follow(typed);
	struct statvfs volume = { 0 };
	bool has_holes = false;
	int err = path && statvfs(path, &volume) == 0 ? try_file(path, &has_holes) : -errno;
	char *label = xasprintf(origin ? "%s (%s)" : "%s", path ? path : typed, origin);
	json_t *row;

	if (err)
		row = finding("store", origin ? VERDICT_NOTE : VERDICT_FAILED,
			      err == -ENOENT ? "Make that directory, or name another with --store."
					     : "Name a directory that you can write to with --store.",
			      "%s cannot be used: %s", label, strerror(-err));
	else
		row = describe_store(path, label, &volume, has_holes);
	json_object_set_new(row, "path", json_bytes(path ? path : typed));
	free(label);
	if (err)
		free(path);
	return err ? NULL : path;
}

char *check_default_stores(void)
{
	const char *const *variables = store_variables;
	char *first = NULL;

	for (size_t i = 0; i < ARRAY_SIZE(store_variables); i++) {
		const char *typed = variables[i] ? getenv(variables[i]) : "/tmp";
		char *origin, *usable;

		if (!typed || *typed != '/' || (first && strcmp(first, typed) == 0))
			continue;
		origin = xasprintf("%s%s%s", first ? "not the default" : "the default", variables[i] ? ", from $" : "",
				   variables[i] ? variables[i] : "");
		usable = check_store(typed, origin);
		if (first)
			free(usable);
		else
			first = usable;
		free(origin);
	}
	if (!first)
		finding("store", VERDICT_FAILED, "Name a local disk with --store.", "no default store can be used");
	return first;
}

static void explain(json_t *trial, const char *point)
{
	char *said = json_get_bytes(trial, "said"), *parent = path_parent(point);
	struct reason words;

	reason_set(&words, 0, "%s", said);
	mount_explain_refusal(parent, &words);
	json_object_set_new(trial, "said", json_bytes(words.text));
	free(parent);
	free(said);
}

json_t *try_mount(const char *parent, const char *store)
{
	char *point = xasprintf("%s/.stagefs-doctor-XXXXXX", parent);
	json_t *trial = NULL;
	sigset_t all, before;
	struct reason why;

	/* An interruption waits until the directory is gone. The trial inherits the mask. */
	sigfillset(&all);
	sigprocmask(SIG_BLOCK, &all, &before);
	if (mkdtemp(point)) {
		trial = probe("mount", point, store ? store : parent);
		explain(trial, point);
		if (rmdir(point) != 0 && mount_detach(point, &why) == 0)
			rmdir(point);
	}
	sigprocmask(SIG_SETMASK, &before, NULL);
	free(point);
	return trial;
}

static bool is_empty(const char *path)
{
	DIR *listing = opendir(path);
	const struct dirent *entry;
	bool empty = listing != NULL;

	while (empty && (entry = readdir(listing)))
		empty = strcmp(entry->d_name, ".") == 0 || strcmp(entry->d_name, "..") == 0;
	if (listing)
		closedir(listing);
	return empty;
}

/* The path itself, or the directory that it would be made in. The caller frees it. */
static char *nearest_existing(const char *path)
{
	char *near = xstrdup(path);

	while (near[1] && access(near, F_OK) != 0 && errno == ENOENT) {
		char *slash = strrchr(near, '/');

		slash[slash == near] = '\0';
	}
	return near;
}

static int check_directory(const char *path, const char *near, struct reason *why)
{
	struct stat info;

	if (stat(near, &info) != 0)
		return reason_set(why, -errno, "cannot be reached: %s", strerror(errno));
	if (!S_ISDIR(info.st_mode))
		return reason_set(why, -ENOTDIR, "is a file, not a directory");
	if (strcmp(path, near) != 0)
		return access(near, W_OK | X_OK) == 0 ? 0
						      : reason_set(why, -errno, "cannot be made: %s", strerror(errno));
	if (access(path, W_OK | X_OK) != 0 && errno != EROFS)
		return reason_set(why, -errno, "cannot be written to: %s", strerror(errno));
	return is_empty(path) ? 0 : reason_set(why, -ENOTEMPTY, "is not empty");
}

/* The trial is made beside the mount point, where an `up` at the same moment does not mind it. */
static int try_beside(const char *path, const char *near, const char *store, struct reason *why)
{
	char *parent = xasprintf("%s%s", near, strcmp(path, near) == 0 ? "/.." : "");
	json_t *trial = try_mount(parent, store);
	char *said = json_get_bytes(trial, "said");
	int err = json_get_int(trial, "error") ? reason_set(why, -EIO, "cannot be mounted on: %s", said) : 0;

	free(said);
	json_decref(trial);
	free(parent);
	return err;
}

static json_t *judge_free_point(const char *path, bool try_it, const char *store)
{
	char *near = nearest_existing(path);
	struct reason why;
	int err = check_directory(path, near, &why);
	json_t *row;

	if (!err && store && path_below(store, path))
		err = reason_set(&why, -EINVAL, "has the store in it");
	if (!err && try_it)
		err = try_beside(path, near, store, &why);
	if (err)
		row = finding("mount-point", VERDICT_FAILED,
			      "Choose a new or empty directory of your own, best on a local disk.", "%s %s", path,
			      why.text);
	else
		row = finding("mount-point", VERDICT_OK, NULL, "%s %s", path,
			      strcmp(path, near) == 0 ? "is empty" : "can be made");
	free(near);
	return row;
}

static json_t *judge_point(const char *path, const struct mount_entry *entry, bool try_it, const char *store)
{
	const bool exact = entry && strcmp(entry->path, path) == 0;

	if (!entry || (!entry->is_stagefs && (!exact || strcmp(entry->type, "autofs") == 0)))
		return judge_free_point(path, try_it, store);
	if (!entry->is_stagefs)
		return finding("mount-point", VERDICT_FAILED, "Choose a new directory, which may be below it.",
			       "%s has a file system of type %s mounted on it", path, entry->type);
	if (!exact || entry->daemon.uid != geteuid())
		return finding("mount-point", VERDICT_FAILED, "Choose another directory.", "%s %s", path,
			       exact ? "is the mount of another user's job" : "is inside a StageFS mount");
	if (mount_is_dead(entry))
		return finding("mount-point", VERDICT_NOTE, "Nothing is needed: 'stagectl up' clears it.",
			       "%s has a dead mount of yours on it", path);
	return finding("mount-point", VERDICT_FAILED,
		       "Stop that job with 'stagectl down', or choose another directory.",
		       "%s is the mount of a running job", path);
}

void check_mount_point(const char *typed, bool try_it, const char *store)
{
	struct mount_table table = mounts_read();
	char *path = follow(typed);
	json_t *row = path ? judge_point(path, mounts_find(&table, path), try_it, store)
			   : finding("mount-point", VERDICT_FAILED, "Choose another directory.",
				     "%s cannot be followed: %s", typed, strerror(errno));

	json_object_set_new(row, "path", json_bytes(path ? path : typed));
	free(path);
	mounts_free(&table);
}
