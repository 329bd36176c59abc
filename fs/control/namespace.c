#include "fs/control/namespace.h"

#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/cluster/launcher.h"
#include "fs/control/neighbour.h"

/* All of a node's ranks ask at once. */
#define SILENCE_NS (120 * NS_PER_S)

const char *boot_id(void)
{
	static char id[64];
	int fd;

	if (*id)
		return id;
	fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
	if (fd < 0 || read(fd, id, 36) != 36)
		gethostname(id, sizeof(id) - 1);
	if (fd >= 0)
		close(fd);
	return id;
}

int64_t namespace_inode(const char *kind)
{
	char *path = xasprintf("/proc/self/ns/%s", kind);
	struct stat info = { 0 };

	stat(path, &info);
	free(path);
	return (int64_t)info.st_ino;
}

static struct search {
	const struct tag *tag;
	json_t *args, *best;
	int rank;
	struct reason *why;
} search;

enum {
	FOUND_NONE,
	FOUND_FOREIGN,
	FOUND_BARE, /* it shares our mounts, and has no namespace */
	FOUND_OURS,
};

static int rank_of(const json_t *reply)
{
	const int64_t ours = namespace_inode("mnt");

	if (json_get_int(reply, "outer") != ours && json_get_int(reply, "inner") != ours)
		return FOUND_FOREIGN;
	return json_get_int(reply, "inner") ? FOUND_OURS : FOUND_BARE;
}

static void ask_daemon(const struct daemon_id *id)
{
	json_t *reply;

	if (search.rank == FOUND_OURS || !tag_equal(&id->tag, search.tag) ||
	    neighbour_ask(daemon_name(&id->tag, id->node).text, "namespace", json_incref(search.args), SILENCE_NS,
			  &reply, search.why) != 0)
		return;
	if (rank_of(reply) > search.rank) {
		json_decref(search.best);
		search.best = json_incref(reply);
		search.rank = rank_of(reply);
	}
	json_decref(reply);
}

int namespace_find(const struct tag *tag, json_t *args, bool exact, json_t **reply, struct reason *why)
{
	search = (struct search){ tag, args, NULL, exact ? FOUND_FOREIGN : FOUND_NONE, why };
	reason_set(why, 0, "none of the job's daemons runs here");
	daemons_here(ask_daemon);
	*reply = search.best;
	return search.best ? 0 : -EHOSTDOWN;
}

static int open_held(const json_t *reply, const char *kind)
{
	char *path = xasprintf("/proc/%d/fd/%d", (int)json_get_int(reply, "pid"), (int)json_get_int(reply, kind));
	const int fd = open(path, O_RDONLY | O_CLOEXEC), err = -errno;

	free(path);
	return fd < 0 ? err : fd;
}

static int join_one(int fd, const char *kind, int type)
{
	struct stat info;

	if (fd < 0)
		return fd;
	return fstat(fd, &info) != 0 || ((int64_t)info.st_ino != namespace_inode(kind) && setns(fd, type) != 0) ? -errno
														: 0;
}

int namespace_join(const json_t *reply, struct reason *why)
{
	int user_fd, mount_fd, err;

	if (!json_get_int(reply, "inner") || json_get_int(reply, "inner") == namespace_inode("mnt"))
		return 0;
	/* From inside, the daemon's descriptors are out of reach. */
	user_fd = open_held(reply, "user");
	mount_fd = open_held(reply, "mnt");
	err = join_one(user_fd, "user", CLONE_NEWUSER);
	if (!err)
		err = join_one(mount_fd, "mnt", CLONE_NEWNS);
	close_once(&user_fd);
	close_once(&mount_fd);
	return err ? reason_set(why, err, "cannot join the job's namespace: %s", strerror(-err)) : 0;
}
