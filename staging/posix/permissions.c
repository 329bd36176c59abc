#include "staging/posix/permissions.h"

#include <stdlib.h>
#include <string.h>

#include "staging/posix/stamp.h"

#define SPECIAL_BITS (S_ISUID | S_ISGID | S_ISVTX)
#define READ_BITS (S_IRUSR | S_IRGRP | S_IROTH)

struct base base_own(const struct stamp *now, bool is_new)
{
	return (struct base){ now->mode & ALLPERMS, now->uid, now->gid, .is_new = is_new, .is_own = true };
}

void base_clear(struct base *base)
{
	free(base->acl.data);
	memset(base, 0, sizeof(*base));
}

static int base_from(struct base *base, const struct held_file *file, bool is_new)
{
	*base = base_own(&file->stamp, is_new);
	base->is_own = false;
	return acl_read(file, &base->acl);
}

/* Anyone can put a file in a directory such as /tmp; and root acts for the source's owner, who is not this file's. */
static bool is_a_strangers(int dir_fd, const struct stamp *old, const struct stamp *source)
{
	struct stat dir;

	if (old->uid == (geteuid() ? geteuid() : source->uid))
		return false;
	if (!geteuid() && source->uid)
		return true;
	return fstat(dir_fd, &dir) || (dir.st_mode & S_ISVTX && dir.st_uid != old->uid);
}

int base_from_old(struct base *base, struct named old, const struct stamp *source, struct stamp *found)
{
	struct held_file file;
	int err = file_hold(old, &file);

	if (err)
		return err;
	if (found)
		*found = file.stamp;
	if (S_ISREG(file.stamp.mode) && !is_a_strangers(old.dir_fd, &file.stamp, source)) {
		base_clear(base);
		err = base_from(base, &file, false);
	} else {
		err = -ENOENT;
	}
	close(file.fd);
	return err;
}

int base_from_trial(struct base *base, struct named trial, struct creation how)
{
	struct held_file file;
	int fd, err;

	if (base->is_new && !base->is_own && base->tried.mode == how.mode && base->tried.umask == how.umask)
		return 0;
	base_clear(base);
	fd = create_file(trial, how);
	if (fd < 0)
		return fd;
	err = file_hold_open(fd, &file);
	if (!err)
		err = base_from(base, &file, true);
	close(fd);
	if (unlinkat(trial.dir_fd, trial.name, 0) && !err)
		err = -errno;
	base->tried = how;
	if (err)
		base_clear(base);
	return err;
}

/* What the job has made may have it from a set-group-ID directory, and may have left that since. */
static bool has_own_group(const struct stamp *source)
{
	return source->marks & MARK_OWNER_CHOSEN ||
	       (source->gid != getegid() && (!(source->marks & MARK_MADE) || !geteuid() || group_member(source->gid)));
}

bool permissions_are_plain(const struct stamp *source)
{
	return !has_own_group(source) && !(source->marks & (MARK_GROUP_LOST | MARK_ACL));
}

/* Whether the group has other rights than everyone. */
static bool group_matters(const struct stamp *source)
{
	return (source->mode >> 3 ^ source->mode) & S_IRWXO || source->marks & MARK_ACL;
}

static uint32_t choose_group(const struct permissions *wanted)
{
	const struct stamp *source = wanted->source;
	const struct base *base = wanted->base;

	if (wanted->in_sync || !has_own_group(source))
		return base->gid;
	if (source->marks & MARK_OWNER_CHOSEN)
		return source->gid;
	if (!base->is_new && S_ISDIR(source->mode))
		return base->gid;
	/* A group that the directory gives is the project's, and has the quota. */
	if (base->is_new && base->gid == getegid())
		return source->gid;
	return group_matters(source) && !(source->marks & MARK_MADE) ? source->gid : base->gid;
}

static uint32_t choose_owner(const struct permissions *wanted)
{
	const struct stamp *source = wanted->source;

	if (wanted->base->is_new || (!wanted->in_sync && source->marks & MARK_OWNER_CHOSEN))
		return source->uid;
	return wanted->in_sync || S_ISDIR(source->mode) || !source->uid ? wanted->base->uid : source->uid;
}

/* The target's, less all rights of a class to which the source gives none. A program stays one. */
static uint32_t mode_over_old(uint32_t old, const struct stamp *source, mode_t asked)
{
	uint32_t mode = (old & ACCESSPERMS) | (source->mode & (S_IRWXU | SPECIAL_BITS));

	if (source->mode & S_IXUSR && !(old & S_IXUSR))
		mode |= (mode & READ_BITS) >> 2;
	return mode & ~(asked & S_IRWXG ? 0 : S_IRWXG) & ~(asked & S_IRWXO ? 0 : S_IRWXO);
}

/* The mode of a copy whose source the job has given no chmod. */
static uint32_t default_mode(const struct permissions *wanted, uint32_t base_mode, mode_t asked)
{
	const struct stamp *source = wanted->source;
	const bool is_dir = S_ISDIR(source->mode);
	uint32_t own = source->mode & (S_IRWXU | SPECIAL_BITS);

	if (!wanted->base->is_new && !is_dir)
		return mode_over_old(base_mode, source, asked);
	/* The owner's rights may have been lent, by a transfer that was cut short. */
	if (!wanted->base->is_new)
		return base_mode & ~(S_IRWXU & ~own) & ~(wanted->is_remade ? (S_IRWXG | S_IRWXO) & ~asked : 0);
	/* The set-group-ID bit that a directory has inherited goes with the group. */
	if (is_dir && source->marks & MARK_MADE && !(has_own_group(source) && choose_group(wanted) == source->gid))
		own &= ~S_ISGID;
	return (base_mode & asked & (S_IRWXG | S_IRWXO)) | own;
}

/* What `mode` gives the group and others, and `limit` does not. The right to run a file goes with that to read it. */
static uint32_t rights_beyond(uint32_t mode, uint32_t limit, bool is_dir)
{
	const uint32_t beyond = mode & ~limit & (S_IRWXG | S_IRWXO);

	return is_dir ? beyond : (beyond & DEFFILEMODE) | (beyond & READ_BITS) >> 2;
}

/* `base_mode` is the base's, or that of the source's own ACL. */
static uint32_t choose_mode(const struct permissions *wanted, uint32_t base_mode, mode_t asked)
{
	const struct stamp *source = wanted->source;
	const bool is_dir = S_ISDIR(source->mode);
	const uint32_t inherited = is_dir && !(source->marks & MARK_SETGID_CLEARED) ? base_mode & S_ISGID : 0;
	uint32_t mode;

	if (wanted->in_sync)
		return base_mode & ~((is_dir ? S_IRWXU : SPECIAL_BITS) & ~source->mode);
	mode = default_mode(wanted, base_mode, asked);
	if (source->marks & MARK_MODE_ADJUSTED)
		mode = source->mode & ALLPERMS & ~rights_beyond(source->mode, mode, is_dir);
	else if (source->marks & MARK_MODE_CHOSEN)
		mode = source->mode & ALLPERMS;
	return mode | inherited;
}

/* Owners that cannot be kept are no failure. Returns how many changes it has made. */
static int set_owners(struct held_file *file, uint32_t uid, uint32_t gid)
{
	if (geteuid())
		uid = file->stamp.uid;
	if (uid == file->stamp.uid && gid == file->stamp.gid)
		return 0;
	if (chown(file->path, uid == file->stamp.uid ? (uid_t)-1 : uid, gid))
		return errno == EIO ? -EIO : 0;
	return stamp_opened(file->fd, &file->stamp) ? -EIO : 1;
}

/* Returns 1, 0 or -errno. */
static int has_acl(const struct held_file *file, struct acl acl)
{
	struct acl now;
	const int err = acl_read(file, &now);
	const bool has = now.len == acl.len && (!acl.len || !memcmp(now.data, acl.data, acl.len));

	free(now.data);
	return err ? err : has;
}

static bool has_entries_of(const struct held_file *file, struct acl acl)
{
	struct acl now;
	const bool has = !acl_read(file, &now) && acl_same_but_for_mode(now, acl);

	free(now.data);
	return has;
}

/* Returns 1 if the file has it now, 0 if it cannot, or -errno. */
static int set_acl(struct held_file *file, struct acl acl, uint32_t *lost)
{
	uint32_t failed = 0;
	int err = has_acl(file, acl);

	if (err)
		return err;
	err = tolerate_loss(acl_write(file, acl), LOST_ACLS, &failed);
	if (!err)
		err = stamp_now(file->fd, "", &file->stamp);
	*lost |= failed;
	return err ? err : !failed;
}

static int set_mode(struct held_file *file, uint32_t mode, uint32_t *lost)
{
	int err = tolerate_loss(file->is_open ? fchmod(file->fd, mode) : chmod(file->path, mode), LOST_MODES, lost);

	if (!err)
		err = stamp_opened(file->fd, &file->stamp);
	if (!err && (file->stamp.mode ^ mode) & ACCESSPERMS)
		*lost |= LOST_MODES;
	return err;
}

/* An NFSv4 server translates an ACL that it is given, and may lose detail. One that is inherited needs only its mode.
 */
static int pass_acl(struct held_file *file, const struct base *base, uint32_t *lost)
{
	const int err =
		base->is_new && base->acl.len && base->acl.data[0] == ACL_NFS4 ? set_mode(file, base->mode, lost) : 0;

	return err ? err : set_acl(file, base->acl, lost);
}

static int set_plain_acl(struct held_file *file, uint32_t mode, uint32_t *lost)
{
	char plain[1 + PLAIN_ACL_BYTES] = { ACL_POSIX_ACCESS };
	const int had_none = has_acl(file, (struct acl){ 0 });
	int result;

	if (had_none)
		return MIN(had_none, 0);
	posix_acl_of_mode(plain + 1, mode);
	result = acl_write(file, (struct acl){ plain, sizeof(plain) });
	/* An NFSv4 ACL follows the mode. */
	if (result && errno == EOPNOTSUPP)
		return 0;
	result = tolerate_loss(result, LOST_ACLS, lost);
	return result ? result : stamp_now(file->fd, "", &file->stamp);
}

/* The job has said who may use the file, so nothing of the target's own stays. Returns as settle_acl(). */
static int settle_chosen_acl(struct held_file *file, const struct permissions *wanted, bool has_group, uint32_t *lost)
{
	const struct stamp *source = wanted->source;
	const struct acl acl = { memcpy(xmalloc(wanted->acl.len), wanted->acl.data, wanted->acl.len), wanted->acl.len };
	uint32_t mode = source->mode & ALLPERMS;
	int done = 0;

	if (S_ISDIR(source->mode) && !(source->marks & MARK_SETGID_CLEARED))
		mode |= wanted->base->mode & S_ISGID;
	posix_acl_set_mode(acl.data + 1, acl.len - 1, mode);
	if (has_group && acl.len > 1 + PLAIN_ACL_BYTES)
		done = set_acl(file, acl, lost);
	if (!done) {
		mode = acl_safe_mode(acl, mode);
		done = set_plain_acl(file, has_group ? mode : mode_for_other_group(mode), lost);
	}
	free(acl.data);
	return done < 0 ? done : (int)mode;
}

/* Gives the file the ACL that is due. Returns the mode that goes with it, or -errno. */
static int settle_acl(struct held_file *file, const struct permissions *wanted, bool has_group, uint32_t *lost)
{
	const struct base *base = wanted->base;
	mode_t asked = creation_of(wanted->source, wanted->user_umask).mode;
	/* What the job has made inherits from the target's directory, as that is now, and not from the mount's. */
	const bool brings_acls = base->is_new && !(wanted->source->marks & MARK_MADE);
	const bool inherits_nothing = wanted->keeps_own_acls && brings_acls;
	const bool chose_default = wanted->chosen_acls & CHOSEN_DEFAULT_ACL;
	uint32_t mode;
	int done = 0;

	if ((inherits_nothing || chose_default) && S_ISDIR(file->stamp.mode) && !wanted->default_acl.len)
		acl_remove_default(file);
	if ((brings_acls || chose_default) && wanted->default_acl.len)
		done = tolerate_loss(acl_write(file, wanted->default_acl), LOST_ACLS, lost);
	if (!done && wanted->chosen_acls & CHOSEN_ACCESS_ACL && wanted->acl.len)
		return settle_chosen_acl(file, wanted, has_group, lost);
	if (!done && inherits_nothing && !wanted->acl.len && !acl_write(file, wanted->acl))
		return (int)choose_mode(wanted, asked | (base->mode & S_ISGID), asked);
	if (!done && brings_acls && wanted->acl.len && has_group)
		done = set_acl(file, wanted->acl, lost);
	if (done)
		return done < 0 ? done : (int)choose_mode(wanted, file->stamp.mode & ALLPERMS, ACCESSPERMS);
	done = base->is_own ? 1 : has_group || !base->acl.len ? pass_acl(file, base, lost) : 0;
	if (done < 0)
		return done;
	/* A backing directory's file shows its ACL's mask in place of its group's rights. */
	if (base->is_new)
		asked = acl_safe_mode(wanted->acl, asked);
	/* A staged one shows less than its ACL gives. */
	if (wanted->acl.len && has_entries_of(file, wanted->acl))
		asked |= S_IRWXG | (wanted->acl.data[0] == ACL_POSIX_ACCESS
					    ? posix_acl_mode(wanted->acl.data + 1, wanted->acl.len - 1) & S_IRWXO
					    : 0);
	mode = choose_mode(wanted, done ? base->mode : acl_safe_mode(base->acl, base->mode), asked);
	/* The job has chosen a mask, for an inherited ACL that its copy does not get. */
	if (wanted->source->marks & MARK_MADE && wanted->acl.len && has_acl(file, (struct acl){ 0 }))
		mode = acl_safe_mode(wanted->acl, mode);
	return (int)mode;
}

int permissions_set(struct held_file *file, const struct permissions *wanted, uint32_t *lost)
{
	const struct stamp *source = wanted->source, before = file->stamp;
	const uint32_t gid = choose_group(wanted);
	const bool group_lost = source->marks & MARK_GROUP_LOST && wanted->base->is_new;
	int changes = set_owners(file, choose_owner(wanted), gid), err;
	const bool has_group = file->stamp.gid == gid && !group_lost;
	struct stamp chosen = *source;

	err = changes < 0 ? changes : settle_acl(file, wanted, has_group, lost);
	if (err < 0)
		return err;
	chosen.mode = (source->mode & S_IFMT) | (uint32_t)err;
	if (!has_group && mode_for_other_group(chosen.mode) != chosen.mode) {
		chosen.mode = mode_for_other_group(chosen.mode);
		*lost |= LOST_GROUPS;
	}
	chosen.mode = mode_to_keep(&chosen, file->stamp.uid, file->stamp.gid) | (wanted->stays_open ? S_IRWXU : 0);
	changes += file->stamp.ctime_ns != before.ctime_ns;
	if (chosen.mode == (file->stamp.mode & ALLPERMS) && !wanted->always_chmod)
		return changes;
	err = set_mode(file, chosen.mode, lost);
	return err ? err : changes + 1;
}
