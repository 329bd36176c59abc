#include "staging/rescue/target.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/cluster/launcher.h"
#include "fs/control/record.h"
#include "staging/posix/dir.h"
#include "staging/posix/fstype.h"
#include "staging/posix/stamp.h"
#include "staging/rescue/content.h"

#define WORK_PREFIX ".stagefs-rescue-"
#define SPARE_LINK "link"
#define TRIAL "trial"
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

/* `target->path` has no link in it. Returns whether its last part was made, or -errno. */
static int make_path(const struct target *target, struct reason *why)
{
	char name[NAME_BYTES + 1];
	int fd = dir_open("/", 0), made = -EEXIST;

	for (const char *rest = target->path; fd >= 0 && path_step(&rest, name);) {
		const int len = (int)(rest - target->path);
		int next;

		dir_refresh(fd);
		made = create_dir((struct named){ fd, name }, (struct creation){ ACCESSPERMS, target->umask });
		next = dir_open_below(fd, name);
		close(fd);
		fd = next == -ENOENT && made ? made : next;
		if (fd < 0)
			return reason_set(why, fd, "cannot make the directory %.*s: %s", len, target->path,
					  strerror(-fd));
		if (is_store_folder(fd))
			return reason_set(why, close_checked(fd, -EINVAL),
					  "%.*s is a store, which a rescue never changes; choose another DST", len,
					  target->path);
	}
	close_once(&fd);
	return !made;
}

int target_open(struct target *target, const char *path, const uint8_t *job_id, struct reason *why)
{
	int made, err;

	*target = (struct target){ .top_fd = -1, .work_fd = -1, .at_fd = -1 };
	umask(target->umask = umask(S_IRWXG | S_IRWXO));
	err = path_follow(path, NULL, &target->path);
	if (err)
		return reason_set(why, err, "cannot use %.200s: %s", path, path_strerror(err));
	made = make_path(target, why);
	if (made < 0)
		return made;
	target->top_is_new = made;
	target->top_fd = dir_open_readable(target->path);
	if (target->top_fd < 0)
		return reason_set(why, target->top_fd, "cannot open %s: %s", path, strerror(-target->top_fd));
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

static void move_to(struct target *target, struct dentry *dir, int fd)
{
	if (target->at_changed && target->flushes_each)
		note_flush(target, dir_flush(target->at_fd));
	if (target->at_fd != target->top_fd)
		close_once(&target->at_fd);
	target->at = dir;
	target->at_fd = fd;
	target->at_changed = false;
}

/* Then the stores' owner chooses the names, and must get or replace nothing that is not theirs. */
static bool acts_for_another(const struct target *target)
{
	return !target->trusts_owners && geteuid() == 0;
}

static struct stamp source_of(const struct target *target, const struct catalog_inode *inode)
{
	struct stamp source = { .atime_ns = inode->atime_ns,
				.mtime_ns = inode->mtime_ns,
				.mode = inode->mode,
				.uid = inode->uid,
				.gid = inode->gid,
				.marks = inode->marks };

	if (target->trusts_owners)
		return source;
	source.uid = target->uid;
	source.gid = target->gid;
	source.marks |= acts_for_another(target) ? MARK_OWNER_CHOSEN : 0;
	source.mode &= S_ISDIR(source.mode) ? ~0U : ~(uint32_t)(S_ISUID | S_ISGID);
	return source;
}

static bool is_sound(const struct dentry *dir)
{
	return dir->inode && dir->inode->trust == TRUST_SOUND;
}

/* Whether making it leaves what its parent hands down to new files. */
static bool changes_no_defaults(const struct target *target, const struct dentry *dir)
{
	const struct stamp source = is_sound(dir) ? source_of(target, dir->inode) : (struct stamp){ 0 };

	return !(source.mode & S_ISGID) && !(source.marks & MARK_SETGID_CLEARED) &&
	       (geteuid() == 0 || !source.mode || permissions_are_plain(&source));
}

bool target_takes_choice(const struct target *target, const struct dentry *dir)
{
	return target->trusts_owners && is_sound(dir) && dir->inode->marks & MARKS_CHOSEN;
}

struct attribute_source {
	const struct catalog *catalog;
	uint64_t ino;
};

static ssize_t list_attributes(void *arg, char *names, size_t size)
{
	const struct attribute_source *source = arg;
	size_t used = 0;

	rows_for_each_of(attribute, &source->catalog->attributes, source->ino, struct attribute) {
		const size_t len = strlen(attribute->name) + 1;

		if (size && len > size - used)
			break;
		if (size)
			memcpy(names + used, attribute->name, len);
		used += len;
	}
	return (ssize_t)used;
}

static ssize_t get_attribute(void *arg, const char *name, void *value, size_t size)
{
	const struct attribute_source *source = arg;

	rows_for_each_of(attribute, &source->catalog->attributes, source->ino, struct attribute) {
		if (strcmp(attribute->name, name) != 0 || attribute->value_len > size)
			continue;
		memcpy(value, attribute_value(attribute), attribute->value_len);
		return (ssize_t)attribute->value_len;
	}
	return -ENODATA;
}

static int set_attrs(struct target *target, const struct catalog_inode *inode, struct held_file *file,
		     const struct base *base, uint32_t what)
{
	struct attribute_source attributes = { target->catalog, inode->key.first };
	struct attrs attrs = { what, source_of(target, inode), .base = base, .user_umask = target->umask };
	char *buffer = rows_next(&target->catalog->attributes, attributes.ino, NULL) ? xmalloc(BLOCK_BYTES) : NULL;
	struct item item = { 0 };
	int result;

	if (buffer && xattrs_load(&(struct request){ 0 }, &item, buffer,
				  &(struct xattr_source){ list_attributes, get_attribute, &attributes }))
		target->lost |= LOST_XATTRS;
	attrs.xattrs = (struct xattr_list){ buffer, item.xattrs_len };
	result = attrs_set(file, &attrs, &target->lost);
	free(buffer);
	return MIN(result, 0);
}

/* Whether it has come to its path in `dir` by a rename, so that what has that path in the target is not its original.
 */
static bool has_moved(const struct catalog_inode *inode, const struct dentry *dir)
{
	bool moved = inode->was_renamed;

	for (; dir && !moved; dir = dir->parent)
		moved = is_sound(dir) && dir->inode->was_renamed;
	return moved;
}

/* No rescue knows whether the job has seen a directory that is there, so one that it has made counts as made again. */
static uint32_t dir_rules(const struct dentry *dir)
{
	const bool is_remade = dir->parent && (dir->inode->marks & MARK_MADE || has_moved(dir->inode, dir->parent));

	return (dir->has_own_acls ? ATTRS_OWN_ACLS : 0) | (is_remade ? ATTRS_REMADE : 0);
}

/* What is made in it inherits from its ACLs, and is hidden by its mode. A failure shows at the end. */
static void begin_dir(struct target *target, struct dentry *dir, int fd)
{
	struct held_file file;
	struct base own;

	dir->has_own_acls =
		(dir->parent && dir->parent->has_own_acls) || (is_sound(dir) && dir->inode->marks & MARK_ACL);
	if (!is_sound(dir) || !(dir_rules(dir) & (dir->is_new ? ATTRS_OWN_ACLS : ATTRS_REMADE)))
		return;
	dir->is_like_top = false;
	/* Root gives the top away only at the end. */
	if ((!dir->parent && !geteuid() && source_of(target, dir->inode).uid) || file_hold_open(fd, &file))
		return;
	own = base_own(&file.stamp, dir->is_new);
	set_attrs(target, dir->inode, &file, &own, ATTRS_PERMISSIONS | ATTRS_STAYS_OPEN | dir_rules(dir));
}

/* New files inherit from what the job has chosen. Returns whether there is such. A failure shows at the end. */
static bool begin_existing(struct target *target, const struct dentry *dir, int fd)
{
	struct stamp source;

	if (!target_takes_choice(target, dir))
		return false;
	source = source_of(target, dir->inode);
	attrs_begin_dir((struct named){ fd, "." }, false, &source, target->umask, &target->lost);
	return true;
}

/* A new top is closed as far as the root was before anything goes into it. Root gives it away only at the end. */
void target_start(struct target *target, const struct catalog *catalog, struct dentry *top)
{
	target->catalog = catalog;
	target->top = top;
	top->is_new = target->top_is_new;
	top->is_like_top = !top->is_new || changes_no_defaults(target, top);
	move_to(target, top, target->top_fd);
	if (top->is_new && is_sound(top)) {
		struct stamp source = source_of(target, top->inode);

		source.uid = geteuid();
		source.gid = geteuid() ? source.gid : getegid();
		source.mode &= geteuid() ? ~0U : ~(uint32_t)(S_IWGRP | S_IWOTH);
		attrs_begin_dir((struct named){ target->top_fd, "." }, true, &source, target->umask, &target->lost);
	}
	if (!top->is_new && begin_existing(target, top, target->top_fd))
		top->is_like_top = false;
	begin_dir(target, top, target->top_fd);
}

/* If someone has moved the directory, ".." is not the one that we came from. */
static void go_up(struct target *target)
{
	struct dentry *parent = target->at->parent;
	int fd = parent == target->top ? -1 : openat(target->at_fd, "..", DIR_FLAGS);
	struct stat dir;

	if (fd >= 0 && (fstat(fd, &dir) || dir.st_ino != parent->target_ino))
		close_once(&fd);
	move_to(target, fd < 0 ? target->top : parent, fd < 0 ? target->top_fd : fd);
}

/* A new one is given away at once, so that the next rescue takes it even if this one is killed. */
static int check_theirs(const struct target *target, const struct dentry *dir, int fd, const struct stat *found,
			bool is_new)
{
	if (is_new)
		return fchown(fd, target->uid, target->gid) && errno == EIO ? -EIO : 0;
	return found->st_uid == target->uid || found->st_ino == dir->target_ino ? 0 : -EPERM;
}

/* An earlier rescue may have left it closed to its owner. */
static int open_existing(const struct target *target, struct dentry *dir)
{
	const int parent_fd = target->at_fd;
	struct stat found;
	int fd;

	if (fstatat(parent_fd, dir->name, &found, AT_SYMLINK_NOFOLLOW))
		return -errno;
	if (!S_ISDIR(found.st_mode))
		return -ENOTDIR;
	if ((found.st_mode & S_IRWXU) != S_IRWXU && !acts_for_another(target) &&
	    !chmod_no_link(parent_fd, dir->name, (found.st_mode & ALLPERMS) | S_IRWXU))
		dir->lent_mode = ~found.st_mode & S_IRWXU;
	fd = openat(parent_fd, dir->name, DIR_FLAGS);
	return fd < 0 ? -errno : fd;
}

static int make_dir(struct target *target, struct dentry *dir)
{
	const struct named name = { target->at_fd, dir->name };
	const struct stamp source = is_sound(dir) ? source_of(target, dir->inode) : (struct stamp){ 0 };
	const int err = source.mode ? attrs_make_dir(name, &source, target->umask, &target->lost)
				    : create_dir(name, PRIVATE_DIR);

	dir->is_new = !err;
	dir->is_like_top = !err && dir->parent->is_like_top && changes_no_defaults(target, dir);
	return err;
}

static int go_down(struct target *target, struct dentry *dir)
{
	int fd, make_err = dir->is_tried ? 0 : make_dir(target, dir);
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
	if (!dir->err && !dir->is_new)
		dir_refresh(fd);
	if (!dir->err && make_err)
		begin_existing(target, dir, fd);
	if (!dir->err && (is_new || make_err))
		begin_dir(target, dir, fd);
	return dir->err;
}

int target_enter(struct target *target, struct dentry *dir)
{
	struct dentry **way = NULL;
	size_t nr_steps = 0, room = 0;
	int err = 0;

	while (dir != target->at && !(err = dir->err)) {
		if (target->at->depth >= dir->depth) {
			go_up(target);
			continue;
		}
		if (nr_steps == room)
			way = xrealloc(way, (room += room + 8) * sizeof(struct dentry *));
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
	base_clear(&target->base);
	free(target->work_path);
	free(target->path);
	return target->flush_err;
}

int target_make_special(struct target *target, const struct catalog_inode *inode, const char *link_target)
{
	const struct work_name name = work_name(inode->key.first);

	if (S_ISLNK(inode->mode))
		return symlinkat(link_target, target->work_fd, name.text) ? -errno : 0;
	if ((S_ISCHR(inode->mode) || S_ISBLK(inode->mode)) && !target->trusts_owners)
		return -EPERM;
	return mknodat(target->work_fd, name.text, (inode->mode & S_IFMT) | 0600, inode->rdev) ? -errno : 0;
}

/* The work directory is the place for a trial where it serves, since nothing is left there if the rescue is killed. */
static int find_base(struct target *target, const struct stamp *source, struct dentry *dir, const char *name,
		     bool takes_after_old, struct stamp *old)
{
	const int dir_fd = target_enter(target, dir);
	const struct dentry *like = dir->is_like_top ? NULL : dir;
	const struct name trial = temp_name(0, TRIAL);
	int err = dir_fd < 0 ? dir_fd : -ENOENT;

	if (dir_fd >= 0 && !dir->is_new && S_ISREG(source->mode))
		err = base_from_old(&target->base, (struct named){ dir_fd, name }, source, old);
	if (err ? err != -ENOENT || dir_fd < 0 : takes_after_old)
		return err;
	if (like != target->base_dir)
		base_clear(&target->base);
	target->base_dir = like;
	return base_from_trial(&target->base, (struct named){ like ? dir_fd : target->work_fd, trial.text },
			       creation_of(source, target->umask));
}

/* A copy has its source's time. */
static bool is_copy_of(const struct stamp *old, const struct catalog_inode *inode)
{
	return inode->is_saved && S_ISREG(old->mode) && old->size == inode->outcome->size &&
	       old->mtime_ns == inode->mtime_ns;
}

/*
 * The job may never have seen the file that a renamed input replaces, or that may be its own earlier copy, which
 * someone has closed since. So nobody gains the right to read or write. The right to run goes with that to read.
 */
static int close_like(const struct held_file *file, const struct stamp *old)
{
	const uint32_t lacking = ~old->mode & DEFFILEMODE & ~S_IRWXU;
	const uint32_t closed = lacking | (lacking & (S_IRGRP | S_IROTH)) >> 2;

	return file->stamp.mode & closed && chmod(file->path, file->stamp.mode & ALLPERMS & ~closed) ? -errno : 0;
}

int target_set_attrs(struct target *target, const struct catalog_inode *inode, struct dentry *dir, const char *name)
{
	const struct stamp source = source_of(target, inode);
	const struct work_name own = work_name(inode->key.first);
	const struct named work = { target->work_fd, own.text };
	const bool is_renamed_input = !(source.marks & MARK_MADE) && !dir->is_new && has_moved(inode, dir);
	uint32_t what = ATTRS_ALL | (dir->has_own_acls ? ATTRS_OWN_ACLS : 0);
	struct stamp old = { 0 };
	struct held_file file;
	int err;

	if (S_ISLNK(inode->mode))
		return attrs_set_unopened(work, &source, &target->lost);
	err = find_base(target, &source, dir, name, !is_renamed_input, &old);
	what |= is_renamed_input && old.mode ? ATTRS_OWN_ACLS : 0;
	if (!target->base.is_new && !(source.marks & MARKS_CHOSEN) && is_copy_of(&old, inode))
		what |= ATTRS_IN_SYNC;
	if (!err)
		err = file_hold(work, &file);
	if (err)
		return err;
	if (S_ISREG(inode->mode) && file.stamp.size != inode->outcome->size)
		return close_checked(file.fd, -E_TAMPERED);
	err = set_attrs(target, inode, &file, &target->base, what);
	if (!err && is_renamed_input && S_ISREG(old.mode) && !(source.marks & MARK_MODE_CHOSEN))
		err = close_like(&file, &old);
	return close_checked(file.fd, err);
}

int target_finish_dir(struct target *target, struct dentry *dir)
{
	const int fd = target_enter(target, dir);
	struct held_file file;
	struct base own;
	const int err = fd < 0 ? fd : file_hold_open(fd, &file);

	if (err)
		return err;
	own = base_own(&file.stamp, dir->is_new);
	own.mode &= ~dir->lent_mode;
	return set_attrs(target, dir->inode, &file, &own, ATTRS_ALL | dir_rules(dir));
}

int target_commit(struct target *target, uint64_t ino, struct dentry *dir, const char *name, uint32_t flags,
		  struct replacement *how)
{
	const struct work_name own = work_name(ino);
	const bool more_names = flags & COMMIT_MORE_NAMES;
	int err, dir_fd = target_enter(target, dir);

	if (dir_fd < 0)
		return dir_fd;
	if (!dir->is_new)
		stamp_now(dir_fd, name, &how->expected);
	if (how->expected.mode && flags & COMMIT_ONLY_NEW)
		return -EEXIST;
	/* Every directory below the top is theirs. */
	if (acts_for_another(target) && dir == target->top && how->expected.mode && how->expected.uid != target->uid)
		return -EPERM;
	if (more_names && linkat(target->work_fd, own.text, target->work_fd, SPARE_LINK, 0))
		return -errno;
	err = replace((struct named){ target->work_fd, more_names ? SPARE_LINK : own.text },
		      (struct named){ dir_fd, name }, how);
	if (err && more_names)
		unlinkat(target->work_fd, SPARE_LINK, 0);
	target->at_changed = true;
	return err;
}
