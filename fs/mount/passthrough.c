#include "fs/mount/passthrough.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/loop.h"
#include "fs/job/job.h"
#include "fs/mount/known.h"
#include "fs/mount/notify.h"

struct revocation {
	struct list link;
	uint64_t ino;
	char name[40];
	bool done;
};

static struct list revocations;

/* A line of /proc/PID/maps: START-END RIGHTS OFFSET MAJOR:MINOR INODE PATH. */
static bool parse_mapping(char *line, const struct statx *mount, uint64_t ino, uint64_t *first, uint64_t *last)
{
	const uint64_t start = strtoull(line, &line, 16), end = strtoull(line + 1, &line, 16);

	if (strlen(line) < strlen(" rw-s") || line[2] != 'w' || line[4] != 's')
		return false;
	*first = strtoull(line + strlen(" rw-s"), &line, 16);
	*last = *first + (end - start) - 1;
	return strtoul(line, &line, 16) == mount->stx_dev_major &&
	       strtoul(line + 1, &line, 16) == mount->stx_dev_minor && strtoull(line, NULL, 10) == ino;
}

bool passthrough_find_mapping(pid_t pid, uint64_t ino, uint64_t *first, uint64_t *last)
{
	char *path = xasprintf("/proc/%d/maps", (int)pid), *line = NULL;
	struct statx mount;
	bool found = false;
	size_t size = 0;
	FILE *maps;

	loop_leave(LEAVE_LONG);
	/* With these flags the kernel asks the daemon nothing. */
	maps = statx(AT_FDCWD, job.mount_path, AT_STATX_DONT_SYNC, 0, &mount) ? NULL : fopen(path, "re");
	while (maps && !found && getline(&line, &size, maps) > 0)
		found = parse_mapping(line, &mount, ino, first, last);
	if (maps)
		fclose(maps);
	loop_enter();
	free(line);
	free(path);
	return found;
}

bool passthrough_revoke(uint64_t ino)
{
	struct revocation revocation = { .ino = ino };
	uint64_t key;
	char *path;
	bool looked;

	randombytes_buf(&key, sizeof(key));
	snprintf(revocation.name, sizeof(revocation.name), ".stagefs-revoke-%016" PRIx64, key);
	/* The walk ends at the socket, and so asks nothing more. */
	path = xasprintf("%s/%s/none", job.mount_path, revocation.name);
	list_append(&revocations, &revocation.link);
	looked = notify_look_at(path);
	list_remove(&revocation.link);
	free(path);
	return looked && revocation.done;
}

bool passthrough_answer_lookup(fuse_req_t req, uint64_t dir, const char *name)
{
	list_for_each(revocation, &revocations, struct revocation, link) {
		const uint64_t ino = revocation->ino;
		const struct fuse_entry_param entry = { .ino = ino, .attr = { .st_ino = ino, .st_mode = S_IFSOCK } };

		if (dir != ROOT_INO || strcmp(name, revocation->name) != 0)
			continue;
		revocation->done = true;
		if (!known_count_again(ino)) {
			fuse_reply_err(req, ENOENT);
		} else if (fuse_reply_entry(req, &entry)) {
			known_forget(ino, 1);
			revocation->done = false;
		}
		return true;
	}
	return false;
}
