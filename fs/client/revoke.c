#include "fs/client/revoke.h"

#include <sys/stat.h>

#include "fs/base/log.h"
#include "fs/client/session.h"

#define STORE_FILE_MODE 0600

void revoke_note_locks(struct open_file *file)
{
	struct object *object;

	if (!file->pin || file->is_marked_locked == !list_empty(&file->locks) ||
	    object_get(file->ino, file->pin_disk, false, &object))
		return;
	file->is_marked_locked = !list_empty(&file->locks);
	if (!object->is_locked_by_stray)
		fchmod(object->fd, STORE_FILE_MODE | (file->is_marked_locked ? S_ISVTX : 0));
	object_put(object);
}

bool revoke_was_locked(int fd, bool is_open)
{
	struct stat file;

	if (fstat(fd, &file) || !(file.st_mode & S_ISVTX))
		return false;
	if (!is_open)
		fchmod(fd, STORE_FILE_MODE);
	return true;
}

static int revoke_now(void *arg)
{
	struct open_file *file = arg;

	if (!file->must_revoke || !kernel_hooks)
		return 0;
	if (!kernel_hooks->revoke(file->ino))
		return -EIO;
	file->must_revoke = false;
	file->is_revoked = true;
	return 0;
}

static void revoke_in_background(void *arg)
{
	struct open_file *file = arg;

	group_commit_join(&file->revocations, revoke_now, file);
	open_file_put(file);
}

void revoke_soon(struct open_file *file)
{
	if (!file->pin)
		return;
	file->must_revoke = true;
	file->refs++;
	fiber_spawn(revoke_in_background, file);
}

static int check_strays(uint64_t ino, uint32_t disk)
{
	static uint64_t last_refused;

	if (!object_is_locked_by_stray(ino, disk))
		return 0;
	if (last_refused != ino)
		log_warning(
			"inode %llu cannot be changed until a process closes it that had it locked on the old mount",
			(unsigned long long)ino);
	last_refused = ino;
	return -EIO;
}

/* Home cannot be asked whether the locks are lost: it may be waiting for this very change. */
int revoke_before_change(uint64_t ino, uint32_t disk)
{
	struct open_file *file = open_file_find(ino);
	int err = check_strays(ino, disk);

	if (err || !file)
		return err;
	/* Finding the lease lapsed ends the preload library's grants too. */
	if (!list_empty(&file->locks) && !session_is_leased(file) && file->pin && !file->is_revoked)
		file->must_revoke = true;
	if (!file->must_revoke)
		return 0;
	file->refs++;
	err = group_commit_join(&file->revocations, revoke_now, file);
	open_file_put(file);
	return err;
}
