#include "fs/fuse/passthrough.h"

#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/clock.h"
#include "fs/cluster/job.h"
#include "fs/fuse/inode_table.h"
#include "fs/fuse/maps.h"
#include "fs/fuse/notify.h"
#include "fs/loop/loop.h"

struct revocation {
	struct list link;
	uint64_t ino;
	char name[40];
	bool done;
};

static struct list revocations;

bool passthrough_find_mapping(pid_t pid, uint64_t ino, uint64_t *first, uint64_t *last)
{
	size_t count, at = 0;
	struct mapped *list = maps_list(pid, &count);

	while (at < count && list[at].ino != ino)
		at++;
	if (at < count) {
		*first = list[at].offset;
		*last = *first + (list[at].end - list[at].start) - 1;
	}
	free(list);
	return at < count;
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
	path = xasprintf("%s/%s/none", job.root_path, revocation.name);
	list_append(&revocations, &revocation.link);
	looked = notify_look_at(path, awake_ns() + NOTIFY_LOOK_NS, &(uint64_t){ 0 });
	list_remove(&revocation.link);
	free(path);
	return looked && revocation.done;
}

bool passthrough_answer_lookup(uint64_t unique, uint64_t dir, const char *name)
{
	list_for_each(revocation, &revocations, struct revocation, link) {
		const uint64_t ino = revocation->ino;
		const struct fuse_entry_out entry = { .nodeid = ino, .attr = { .ino = ino, .mode = S_IFSOCK } };

		if (dir != ROOT_INO || strcmp(name, revocation->name) != 0)
			continue;
		revocation->done = true;
		if (!inode_table_count_again(ino)) {
			device_reply_error(unique, ENOENT);
		} else if (device_reply(unique, &entry, sizeof(entry))) {
			inode_table_forget(ino, 1);
			revocation->done = false;
		}
		return true;
	}
	return false;
}
