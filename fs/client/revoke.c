#include "fs/client/revoke.h"

#include <sys/stat.h>

#include "fs/base/log.h"
#include "fs/proto/local.h"

void revoke_note_locks(struct open_file *file)
{
	if (file->pin && file->is_marked_locked != !list_empty(&file->locks) &&
	    object_mark_locked(file->ino, file->pin_disk, &file->locks))
		file->is_marked_locked = !list_empty(&file->locks);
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

int revoke_if_due(struct open_file *file)
{
	int err;

	if (!file->must_revoke)
		return 0;
	file->refs++;
	err = group_commit_join(&file->revocations, revoke_now, file);
	open_file_put(file);
	return err;
}
