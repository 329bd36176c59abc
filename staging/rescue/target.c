#include "staging/rescue/target.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "fs/control/record.h"
#include "fs/job/launcher.h"
#include "fs/job/paths.h"
#include "staging/posix/dir.h"
#include "staging/posix/fstype.h"
#include "staging/rescue/copy.h"

#define WORK_PREFIX ".stagefs-rescue-"
#define SPARE_LINK "link"
#define DIR_FLAGS (O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)

static void each_name(int dir_fd, void (*fn)(int dir_fd, const char *name))
{
	int fd = openat(dir_fd, ".", DIR_FLAGS);
	DIR *listing = fd < 0 ? NULL : fdopendir(fd);
	const struct dirent *entry;

	if (!listing)
		return;
	while ((entry = readdir(listing)))
		fn(dir_fd, entry->d_name);
	closedir(listing);
}

static void remove_file(int dir_fd, const char *name)
{
	unlinkat(dir_fd, name, 0);
}

/* A rescue holds a lock on its work directory, so one without is what a killed rescue has left. */
static void remove_if_abandoned(int dir_fd, const char *name)
{
	int fd = strncmp(name, WORK_PREFIX, strlen(WORK_PREFIX)) ? -1 : private_folder_open(dir_fd, name);

	if (fd >= 0 && !flock(fd, LOCK_EX | LOCK_NB)) {
		each_name(fd, remove_file);
		unlinkat(dir_fd, name, AT_REMOVEDIR);
	}
	close_once(&fd);
}

/* `path` has no link in it. Returns whether its last part was made, or -errno. */
static int make_path(char *path, struct reason *why)
{
	bool made = false;

	for (char *end = path; *end;) {
		char next;
		int fd, err;

		end += 1 + strcspn(end + 1, "/");
		next = *end;
		*end = '\0';
		made = !mkdir(path, 0777);
		err = made ? 0 : -errno;
		fd = open(path, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
		if (fd < 0) {
			err = errno == ENOENT && err ? err : -errno;
			return reason_set(why, err, "cannot make the directory %s: %s", path, strerror(-err));
		}
		err = is_store_folder(fd) ? -EINVAL : 0;
		close(fd);
		if (err)
			return reason_set(why, err, "%s is a store, which a rescue never changes; choose another DST",
					  path);
		*end = next;
	}
	return made;
}

int target_open(struct target *target, const char *path, const uint8_t *job_id, struct reason *why)
{
	int made, err;

	*target = (struct target){ .top_fd = -1, .work_fd = -1, .at_fd = -1 };
	err = path_follow(path, NULL, &target->path);
	if (err)
		return reason_set(why, err, "cannot use %.200s: %s", path, path_strerror(err));
	made = make_path(target->path, why);
	if (made < 0)
		return made;
	target->top_is_new = made;
	target->top_fd = open(target->path, DIR_FLAGS);
	if (target->top_fd < 0)
		return reason_set(why, -errno, "cannot open %s: %s", path, strerror(errno));
	if (holds_store_of(target->top_fd, job_id))
		return reason_set(why, -EINVAL, "%s holds a store of this job; the last word is where the files go",
				  path);
	each_name(target->top_fd, remove_if_abandoned);
	target->work_path = xasprintf("%s/" WORK_PREFIX "XXXXXX", target->path);
	if (!mkdtemp(target->work_path) || (target->work_fd = open(target->work_path, DIR_FLAGS)) < 0)
		return reason_set(why, -errno, "cannot write to %s: %s", path, strerror(errno));
	flock(target->work_fd, LOCK_EX | LOCK_NB);
	target->flushes_each = !(fs_traits(target->top_fd) & FS_SYNCS_WHOLE);
	return 0;
}

static void note_flush(struct target *target, int err)
{
	if (!target->flush_err)
		target->flush_err = err;
}

static void move_to(struct target *target, struct place *dir, int fd)
{
	if (target->at_changed && target->flushes_each)
		note_flush(target, dir_flush(target->at_fd));
	if (target->at_fd != target->top_fd)
		close_once(&target->at_fd);
	target->at = dir;
	target->at_fd = fd;
	target->at_changed = false;
}

void target_start(struct target *target, struct place *top)
{
	target->top = top;
	move_to(target, top, target->top_fd);
}

/* If someone has moved the directory, ".." is not the one that we came from. */
static void go_up(struct target *target)
{
	struct place *parent = target->at->parent;
	int fd = parent == target->top ? -1 : openat(target->at_fd, "..", DIR_FLAGS);
	struct stat dir;

	if (fd >= 0 && (fstat(fd, &dir) || dir.st_ino != parent->target_ino))
		close_once(&fd);
	move_to(target, fd < 0 ? target->top : parent, fd < 0 ? target->top_fd : fd);
}

/* Then the stores' owner chooses the names, and must get or replace nothing that is not theirs. */
static bool acts_for_another(const struct target *target)
{
	return !target->trusts_owners && geteuid() == 0;
}

/* A new one is given away at once, so that the next rescue takes it even if this one is killed. */
static int check_theirs(const struct target *target, const struct place *dir, int fd, const struct stat *found,
			bool is_new)
{
	if (is_new)
		return fchown(fd, target->uid, target->gid) && errno == EIO ? -EIO : 0;
	return found->st_uid == target->uid || found->st_ino == dir->target_ino ? 0 : -EPERM;
}

/* An earlier rescue may have left it closed to its owner. */
static int open_existing(const struct target *target, const struct place *dir)
{
	const int parent_fd = target->at_fd;
	struct stat found;
	int fd;

	if (fstatat(parent_fd, dir->name, &found, AT_SYMLINK_NOFOLLOW))
		return -errno;
	if (!S_ISDIR(found.st_mode))
		return -ENOTDIR;
	if ((found.st_mode & S_IRWXU) != S_IRWXU && !acts_for_another(target))
		chmod_no_link(parent_fd, dir->name, (found.st_mode & ALLPERMS) | S_IRWXU);
	fd = openat(parent_fd, dir->name, DIR_FLAGS);
	return fd < 0 ? -errno : fd;
}

static int go_down(struct target *target, struct place *dir)
{
	int fd, make_err = dir->is_tried ? 0 : mkdirat(target->at_fd, dir->name, 0700) ? -errno : 0;
	const bool is_new = !dir->is_tried && !make_err;
	struct stat found = { 0 };

	target->at_changed |= is_new;
	dir->is_tried = true;
	fd = open_existing(target, dir);
	dir->err = fd == -ENOENT && make_err ? make_err : MIN(fd, 0);
	if (!dir->err && (fstat(fd, &found) || (make_err && is_store_folder(fd))))
		dir->err = -EBUSY;
	if (!dir->err && acts_for_another(target))
		dir->err = check_theirs(target, dir, fd, &found, is_new);
	dir->target_ino = found.st_ino;
	if (dir->err)
		close_once(&fd);
	else
		move_to(target, dir, fd);
	return dir->err;
}

int target_enter(struct target *target, struct place *dir)
{
	struct place **way = NULL;
	size_t nr_steps = 0, room = 0;
	int err = 0;

	while (dir != target->at && !(err = dir->err)) {
		if (target->at->depth >= dir->depth) {
			go_up(target);
			continue;
		}
		if (nr_steps == room)
			way = xrealloc(way, (room += room + 8) * sizeof(struct place *));
		way[nr_steps++] = dir;
		dir = dir->parent;
	}
	while (nr_steps--)
		way[nr_steps]->err = err = err ? err : go_down(target, way[nr_steps]);
	free(way);
	return err ? err : target->at_fd;
}

void target_end_work(struct target *target)
{
	if (target->work_fd < 0)
		return;
	each_name(target->work_fd, remove_file);
	close_once(&target->work_fd);
	rmdir(target->work_path);
}

int target_close(struct target *target)
{
	target_end_work(target);
	move_to(target, NULL, -1);
	if (target->top && target->flushes_each)
		note_flush(target, dir_flush(target->top_fd));
	if (target->top && syncfs(target->top_fd) && !target->flushes_each)
		note_flush(target, -errno);
	close_once(&target->top_fd);
	free(target->work_path);
	free(target->path);
	return target->flush_err;
}

int target_make_special(struct target *target, const struct object *object, const char *link_target)
{
	const struct work_name name = work_name(object->key.first);

	if (S_ISLNK(object->mode))
		return symlinkat(link_target, target->work_fd, name.text) ? -errno : 0;
	if ((S_ISCHR(object->mode) || S_ISBLK(object->mode)) && !target->trusts_owners)
		return -EPERM;
	return mknodat(target->work_fd, name.text, (object->mode & S_IFMT) | 0600, object->rdev) ? -errno : 0;
}

/* A file system that has no such thing is no reason to withhold the content. */
static int tolerate(struct target *target, int result)
{
	bool is_lack = result && (errno == EOPNOTSUPP || errno == EPERM || errno == ENOSYS);

	target->nr_unkept += is_lack;
	return result && !is_lack ? -errno : 0;
}

static int set_attributes(struct target *target, const struct catalog *catalog, uint64_t ino, int fd)
{
	int err = 0;

	rows_for_each_of(attribute, &catalog->attributes, ino, struct attribute) {
		int failed = 0;

		if (!strncmp(attribute->name, "user.", strlen("user.")))
			failed = tolerate(target, fsetxattr(fd, attribute->name, attribute_value(attribute),
							    attribute->value_len, 0));
		err = err ? err : failed;
	}
	return err;
}

/* Sets the owner if root may. A set-ID bit stays only with the owner or group that it was given for. */
static int set_owner(const struct target *target, const struct object *object, int dir_fd, const char *name,
		     mode_t *mode)
{
	const uid_t uid = target->trusts_owners ? object->uid : target->uid;
	const gid_t gid = target->trusts_owners ? object->gid : target->gid;
	struct stat now;

	*mode = object->mode & ALLPERMS;
	if (geteuid() == 0 && fchownat(dir_fd, name, uid, gid, AT_SYMLINK_NOFOLLOW) && errno == EIO)
		return -EIO;
	if (S_ISDIR(object->mode) || !(*mode & (S_ISUID | S_ISGID)))
		return 0;
	if (fstatat(dir_fd, name, &now, AT_SYMLINK_NOFOLLOW))
		return -errno;
	if (now.st_uid != object->uid || !target->trusts_owners)
		*mode &= ~S_ISUID;
	if (now.st_gid != object->gid || !target->trusts_owners)
		*mode &= ~S_ISGID;
	return 0;
}

int target_dress(struct target *target, const struct catalog *catalog, const struct object *object, int dir_fd,
		 const char *name)
{
	const struct timespec times[2] = { ns_to_timespec(object->atime_ns), ns_to_timespec(object->mtime_ns) };
	int errs[4] = { 0 };
	mode_t mode;

	if ((S_ISREG(object->mode) || S_ISDIR(object->mode)) &&
	    rows_next(&catalog->attributes, object->key.first, NULL)) {
		int fd = openat(dir_fd, name, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);

		errs[0] = fd < 0 ? -errno : set_attributes(target, catalog, object->key.first, fd);
		close_once(&fd);
	}
	errs[1] = set_owner(target, object, dir_fd, name, &mode);
	errs[2] = tolerate(target, utimensat(dir_fd, name, times, AT_SYMLINK_NOFOLLOW));
	if (!errs[1] && !S_ISLNK(object->mode))
		errs[3] = tolerate(target, chmod_no_link(dir_fd, name, mode));
	return MIN(MIN(errs[0], errs[1]), MIN(errs[2], errs[3]));
}

int target_land(struct target *target, uint64_t ino, struct place *dir, const char *name, bool more_names,
		bool replaces)
{
	const struct work_name own = work_name(ino);
	int err, dir_fd = target_enter(target, dir);
	struct stat there;

	if (dir_fd < 0)
		return dir_fd;
	if (!replaces && !fstatat(dir_fd, name, &there, AT_SYMLINK_NOFOLLOW))
		return -EEXIST;
	/* Every directory below the top is theirs. */
	if (acts_for_another(target) && dir == target->top && !fstatat(dir_fd, name, &there, AT_SYMLINK_NOFOLLOW) &&
	    there.st_uid != target->uid)
		return -EPERM;
	if (more_names && linkat(target->work_fd, own.text, target->work_fd, SPARE_LINK, 0))
		return -errno;
	err = renameat(target->work_fd, more_names ? SPARE_LINK : own.text, dir_fd, name) ? -errno : 0;
	if (err && more_names)
		unlinkat(target->work_fd, SPARE_LINK, 0);
	target->at_changed = true;
	return err;
}
