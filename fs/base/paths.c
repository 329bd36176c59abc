#include "fs/base/paths.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_LINKS 40 /* as the kernel */

/* Moves `at` past the next name that is not ".", and returns that name's length; 0 at the end. */
static size_t next_name(const char **at, const char **name)
{
	size_t len;

	do {
		*name = *at + strspn(*at, "/");
		len = strcspn(*name, "/");
		*at = *name + len;
	} while (len == 1 && **name == '.');
	return len;
}

static int append_name(char *path, const char *name, size_t len)
{
	size_t end = strlen(path);

	if (end + 1 + len >= PATH_MAX)
		return -ENAMETOOLONG;
	path[end] = '/';
	memcpy(path + end + 1, name, len);
	path[end + 1 + len] = '\0';
	return 0;
}

static void drop_name(char *path)
{
	char *slash = strrchr(path, '/');

	if (slash)
		*slash = '\0';
}

int path_absolute(const char *typed, char **path)
{
	char result[PATH_MAX] = "";
	const char *name;
	size_t len;

	if (!*typed)
		return -ENOENT;
	if (*typed != '/' && !getcwd(result, sizeof(result)))
		return errno == ERANGE ? -ENAMETOOLONG : -ENOENT;
	if (strcmp(result, "/") == 0)
		*result = '\0';
	while ((len = next_name(&typed, &name)))
		if (append_name(result, name, len) != 0)
			return -ENAMETOOLONG;
	*path = xstrdup(*result ? result : "/");
	return 0;
}

static ssize_t read_link_here(const char *path, char *target)
{
	return readlink(path, target, PATH_MAX);
}

/* Whether anyone can make names in the directory that holds `path`. */
static bool parent_is_public(const char *path, entry_reader *look, struct stat *parent)
{
	char *above = xasprintf("%.*s/", (int)(strrchr(path, '/') - path), path);
	bool is_public = look(above, parent) == 0 && (parent->st_mode & S_IWOTH);

	free(above);
	return is_public;
}

static bool is_strangers(const struct stat *entry, const struct stat *parent)
{
	return entry->st_uid != geteuid() && entry->st_uid != 0 && entry->st_uid != parent->st_uid;
}

/* One that has gone since it was read was not ours, since the directory is sticky. */
static bool link_is_planted(const char *path, entry_reader *look)
{
	struct stat parent, link;

	return parent_is_public(path, look, &parent) && (parent.st_mode & S_ISVTX) &&
	       (look(path, &link) != 0 || is_strangers(&link, &parent));
}

int path_follow(const char *typed, link_reader *read_link, char **path)
{
	return path_follow_with(typed, read_link, lstat, path);
}

int path_follow_with(const char *typed, link_reader *read_link, entry_reader *look, char **path)
{
	char done[PATH_MAX] = "", target[PATH_MAX], *todo = NULL, *longer;
	int links = 0, err = path_absolute(typed, &todo);
	const char *at = todo, *name;
	size_t len;

	while (!err && (len = next_name(&at, &name))) {
		ssize_t target_len;

		if (len == 2 && strncmp(name, "..", 2) == 0) {
			drop_name(done);
			continue;
		}
		err = append_name(done, name, len);
		target_len = err ? 0 : (read_link ? read_link : read_link_here)(done, target);
		if (target_len <= 0)
			continue;
		if (++links > MAX_LINKS)
			err = -ELOOP;
		else if (link_is_planted(done, look))
			err = -EPERM;
		drop_name(done);
		if (*target == '/')
			*done = '\0';
		longer = xasprintf("%.*s%s", (int)target_len, target, at);
		free(todo);
		at = todo = longer;
	}
	free(todo);
	if (!err)
		*path = xstrdup(*done ? done : "/");
	return err;
}

/* Only the kernel can follow a link in /proc, such as /dev/stdin leads to: it may stand for a pipe. */
static ssize_t read_link_outside_proc(const char *path, char *target)
{
	return path_below(path, "/proc") ? 0 : read_link_here(path, target);
}

/* Returns -errno. A link gives -ELOOP or -ENOTDIR, or with O_CREAT in a sticky directory -EACCES. */
static int open_without_links(const char *path, int flags)
{
	char *names = xstrdup(path);
	int fd = open(*path == '/' ? "/" : ".", O_PATH | O_DIRECTORY | O_CLOEXEC);

	for (char *rest = names; fd >= 0 && rest;) {
		const char *name = strsep(&rest, "/");
		int next = openat(fd, *name ? name : ".",
				  (rest ? O_PATH | O_DIRECTORY : flags) | O_NOFOLLOW | O_CLOEXEC, 0666);
		int saved_errno = errno;

		close(fd);
		errno = saved_errno;
		fd = next;
	}
	fd = fd < 0 ? -errno : fd;
	free(names);
	return fd;
}

/* As path_follow(), but it keeps what only the kernel can judge: links in /proc, and that a directory is meant. */
static int follow_to_open(const char *typed, char **path)
{
	const char *last = strrchr(typed, '/');
	char *followed = NULL;
	const int err = path_below(typed, "/proc") ? 0 : path_follow(typed, read_link_outside_proc, &followed);

	if (!err)
		*path = xasprintf("%s%s", followed ? followed : typed,
				  last && (!last[1] || strcmp(last, "/.") == 0) ? "/" : "");
	free(followed);
	return err;
}

int path_open(const char *typed, int flags)
{
	/* As typed first, since the working directory may be out of reach from the root. */
	int fd = *typed ? open_without_links(typed, flags) : -ENOENT;

	if (fd == -ELOOP || fd == -ENOTDIR || fd == -EACCES) {
		char *path;
		const int err = follow_to_open(typed, &path);

		if (err)
			return err;
		/* It had no link a moment ago, so one that is there now has just been planted. */
		if (!path_below(path, "/proc"))
			fd = open_without_links(path, flags);
		else if ((fd = open(path, flags | O_CLOEXEC, 0666)) < 0)
			fd = -errno;
		free(path);
	}
	return fd == -EPERM ? -EACCES : fd;
}

FILE *path_open_stream(const char *typed, bool to_write)
{
	int fd = path_open(typed, to_write ? O_WRONLY | O_CREAT | O_TRUNC : O_RDONLY);

	if (fd >= 0)
		return fdopen(fd, to_write ? "w" : "r");
	errno = -fd;
	return NULL;
}

const char *path_strerror(int err)
{
	return err == -EPERM ? "it leads through a link that another user has put in a directory that is open to all"
			     : strerror(-err);
}

/* A colleague's directory for a group of ours, as projects have on scratch file systems. */
static bool is_shared_with_us(const struct stat *entry)
{
	return geteuid() != 0 && S_ISDIR(entry->st_mode) && !(entry->st_mode & S_IWOTH) &&
	       (entry->st_gid == getegid() || group_member(entry->st_gid));
}

int path_check_planted(const char *path, const char *option, struct reason *why)
{
	char *part = xstrdup(path);
	struct stat parent, entry;
	int err = 0;

	for (size_t end = 0; !err && path[end];) {
		part[end] = '/';
		end += 1 + strcspn(path + end + 1, "/");
		part[end] = '\0';
		if (parent_is_public(part, lstat, &parent) && lstat(part, &entry) == 0 &&
		    is_strangers(&entry, &parent) && !is_shared_with_us(&entry))
			err = reason_set(
				why, -EPERM,
				"%.800s belongs to another user (ID %u), who could swap it for something else; "
				"choose another --%s",
				part, entry.st_uid, option);
	}
	free(part);
	return err;
}

/* AT_SYMLINK_NOFOLLOW does this only from glibc 2.32 on. */
int chmod_no_link(int dir_fd, const char *name, mode_t mode)
{
	int result = -1, fd = openat(dir_fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
	struct stat info;
	char path[32];

	if (fd < 0)
		return -1;
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	if (fstat(fd, &info) == 0 && !S_ISLNK(info.st_mode))
		result = chmod(path, mode);
	else
		errno = ELOOP;
	close(fd);
	return result;
}

const char *path_below(const char *path, const char *top)
{
	size_t len = strcmp(top, "/") == 0 ? 0 : strlen(top);

	if (strcmp(path, top) == 0)
		return path + strlen(path);
	return strncmp(path, top, len) == 0 && path[len] == '/' ? path + len : NULL;
}
