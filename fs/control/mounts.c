#include "fs/control/mounts.h"

#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/base/mountinfo.h"
#include "fs/base/paths.h"
#include "fs/cluster/launcher.h"
#include "fs/control/lines.h"

#define STATFS_NS (3 * NS_PER_S)

static int add_entry(const struct mountinfo *mount, void *arg)
{
	struct mount_table *table = arg;
	char *user_id = mountinfo_option(mount, "user_id");
	struct mount_entry entry = {
		.path = xstrdup(mount->path),
		.root = xstrdup(mount->root),
		.type = xstrdup(mount->type),
		.upper_dir = mountinfo_option(mount, "upperdir"),
	};

	entry.is_stagefs =
		strcmp(mount->type, STAGEFS_MOUNT_TYPE) == 0 && daemon_name_parse(mount->source, &entry.daemon);
	/* Anyone can choose a source; the kernel vouches for user_id. */
	if (entry.is_stagefs && user_id)
		entry.daemon.uid = (uid_t)strtoul(user_id, NULL, 10);
	/* That is the ID in the namespace where it was mounted, which may be the one around ours. */
	if (entry.is_stagefs && entry.daemon.uid == outer_uid())
		entry.daemon.uid = geteuid();
	free(user_id);
	if (!(table->count & (table->count + 1)))
		table->entries = xrealloc(table->entries, 2 * (table->count + 1) * sizeof(entry));
	table->entries[table->count++] = entry;
	return 0;
}

struct mount_table mounts_read(void)
{
	struct mount_table table = { 0 };

	mountinfo_each(add_entry, &table);
	return table;
}

void mounts_free(struct mount_table *table)
{
	for (size_t i = 0; i < table->count; i++) {
		free(table->entries[i].path);
		free(table->entries[i].root);
		free(table->entries[i].type);
		free(table->entries[i].upper_dir);
	}
	free(table->entries);
	*table = (struct mount_table){ 0 };
}

const struct mount_entry *mounts_find(const struct mount_table *table, const char *path)
{
	const struct mount_entry *best = NULL;

	for (size_t i = 0; i < table->count; i++) {
		const struct mount_entry *entry = &table->entries[i];

		if (path_below(path, entry->path) && (!best || strlen(entry->path) >= strlen(best->path)))
			best = entry;
	}
	return best;
}

ssize_t read_link_outside(const char *path, char *target)
{
	/* Mounts that come later are our own, and a mount point itself is never asked. */
	static struct mount_table table;
	const struct mount_entry *entry;

	if (!table.count)
		table = mounts_read();
	entry = mounts_find(&table, path);
	return entry && entry->is_stagefs ? 0 : readlink(path, target, PATH_MAX);
}

/* The kernel never caches statfs, and fails it at once on a dead mount. A stopped daemon's holds up a child instead. */
static bool kernel_says_dead(const char *path)
{
	struct statfs unused;
	bool dead = false;
	int ends[2];
	pid_t pid;

	if (pipe2(ends, O_CLOEXEC) != 0)
		return false;
	pid = fork();
	if (pid == 0) {
		/* It may outlast us, and must not keep a launcher's pipes open. */
		dup2(ends[1], STDOUT_FILENO);
		close(STDIN_FILENO);
		close(STDERR_FILENO);
		close_inherited();
		dead = statfs(path, &unused) != 0 && (errno == ENOTCONN || errno == ECONNABORTED);
		_exit(write(STDOUT_FILENO, &dead, 1) != 1);
	}
	close(ends[1]);
	if (pid > 0 && wait_ready(ends[0], POLLIN, awake_ns() + STATFS_NS) == 0) {
		dead = read(ends[0], &dead, 1) == 1 && dead;
		waitpid(pid, NULL, 0);
	} else if (pid > 0) {
		kill(pid, SIGKILL);
	}
	close(ends[0]);
	return dead;
}

bool mount_is_dead(const struct mount_entry *entry)
{
	/* The daemon may be in another network namespace, so the kernel has the last word. */
	return !daemon_lives(daemon_name(&entry->daemon.tag, entry->daemon.node).text) && kernel_says_dead(entry->path);
}

void mount_explain_refusal(const char *path, struct reason *said)
{
	struct mount_table table = mounts_read();
	const struct mount_entry *entry = mounts_find(&table, path);

	if (entry && strstr(said->text, "mounting over filesystem type"))
		reason_set(said, 0,
			   "fusermount3 does not mount on %.600s, since that is on %.100s; choose a --mount on a local "
			   "disk "
			   "or in /dev/shm",
			   path, entry->type);
	mounts_free(&table);
}

/* Returns 0, or -errno with the program's own words in `said`. */
static int run_fusermount(const char *path, char *said, size_t room)
{
	char *words[] = { "fusermount3", "-u", "-z", "--", (char *)path, NULL };
	posix_spawn_file_actions_t actions;
	int ends[2], status = 1, err;
	ssize_t len;
	pid_t pid;

	if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0)
		return -errno;
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
	err = -posix_spawnp(&pid, words[0], &actions, NULL, words, environ);
	posix_spawn_file_actions_destroy(&actions);
	if (!err && (waitpid(pid, &status, 0) < 0 || status != 0))
		err = -EPERM;
	len = read(ends[0], said, room - 1);
	said[MAX(len, 0)] = '\0';
	said[strcspn(said, "\n")] = '\0';
	close(ends[0]);
	close(ends[1]);
	return err;
}

int mount_detach(const char *path, struct reason *why)
{
	char said[256] = "";
	int err;

	if (umount2(path, MNT_DETACH | UMOUNT_NOFOLLOW) == 0)
		return 0;
	err = errno == EPERM ? run_fusermount(path, said, sizeof(said)) : -errno;
	if (err)
		reason_set(why, err, "cannot clear the dead mount at %s: %s; try fusermount3 -u -z on it", path,
			   *said ? said : strerror(-err));
	return err;
}

static bool is_listed(const struct mount_entry *entry)
{
	struct mount_table table = mounts_read();
	const struct mount_entry *now = mounts_find(&table, entry->path);
	bool listed = now && now->is_stagefs && strcmp(now->path, entry->path) == 0;

	mounts_free(&table);
	return listed;
}

int mounts_clear_dead(const struct tag *tag, struct reason *why)
{
	struct mount_table table = mounts_read();
	int cleared = 0, err = 0;

	for (size_t i = table.count; i-- > 0;) {
		const struct mount_entry *entry = &table.entries[i];
		int result;

		if (!entry->is_stagefs || entry->daemon.uid != geteuid() || !tag_equal(&entry->daemon.tag, tag) ||
		    mounts_find(&table, entry->path) != entry || !mount_is_dead(entry))
			continue;
		result = mount_detach(entry->path, why);
		/* Another node on this host may have been quicker. */
		if (result && is_listed(entry))
			err = result;
		cleared += !result;
	}
	mounts_free(&table);
	return err ? err : cleared;
}
