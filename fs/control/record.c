/* Records are /tmp/stagefs-job-UID-TAG-XXXXXX/job.json. The random end keeps others from taking the name first. */
#include "fs/control/record.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/control/lines.h"

#define RECORD_FORMAT 1
#define RECORD_FILE "job.json"
#define NEXT_FILE "next.json"

/* Not $TMPDIR, which differs between the shells of one user. The second is for a /tmp that is full or read-only. */
static const char *const places[] = { "/tmp", "/dev/shm" };

int private_folder_open(int dir_fd, const char *name)
{
	int fd = openat(dir_fd, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	struct stat info;

	if (fd < 0)
		return -errno;
	if (fstat(fd, &info) == 0 && info.st_uid == geteuid() && !(info.st_mode & (S_IWGRP | S_IWOTH)))
		return fd;
	close(fd);
	return -EPERM;
}

int private_file_write(int folder_fd, const char *name, const json_t *value)
{
	int err, fd = openat(folder_fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	char *line;

	if (fd < 0)
		return -errno;
	line = line_encode("", value);
	err = write_all(fd, line, strlen(line), INT64_MAX);
	free(line);
	if (!err && fchmod(fd, 0600) != 0)
		err = -errno;
	if (close(fd) != 0 && !err)
		err = -errno;
	if (err)
		unlinkat(folder_fd, name, 0);
	return err;
}

json_t *private_file_read(int folder_fd, const char *name)
{
	int fd = openat(folder_fd, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
	struct lines lines = { 0 };
	const char *line = NULL;
	json_t *value;

	if (fd < 0)
		return NULL;
	while (!line && lines_fill(&lines, fd) == 0)
		line = lines_take(&lines);
	value = line ? line_decode("", line) : NULL;
	lines_free(&lines);
	close(fd);
	return value;
}

static int write_in(const char *place, const struct tag *tag, const json_t *record)
{
	char *folder = xasprintf("%s/stagefs-job-%u-%s-XXXXXX", place, outer_uid(), tag->text);
	int fd, err;

	if (!mkdtemp(folder)) {
		err = -errno;
		free(folder);
		return err;
	}
	fd = private_folder_open(AT_FDCWD, folder);
	err = fd < 0 ? fd : private_file_write(fd, RECORD_FILE, record);
	if (fd >= 0)
		close(fd);
	if (err)
		rmdir(folder);
	free(folder);
	return err;
}

int record_write(const struct tag *tag, json_t *record)
{
	int err;

	json_object_set_new(record, "format", json_integer(RECORD_FORMAT));
	err = write_in(places[0], tag, record);
	return err && write_in(places[1], tag, record) != 0 ? err : 0;
}

struct visit {
	void (*found)(const struct tag *tag, json_t *record);
	const struct tag *wanted; /* to be changed, or else removed */
	void (*change)(json_t *record, void *arg);
	void *arg;
	int err;
};

static int change_record(const struct visit *visit, int fd)
{
	json_t *record;
	int err;

	flock(fd, LOCK_EX);
	record = private_file_read(fd, RECORD_FILE);
	if (!record)
		return -ENOENT;
	visit->change(record, visit->arg);
	unlinkat(fd, NEXT_FILE, 0);
	err = private_file_write(fd, NEXT_FILE, record);
	if (!err && renameat(fd, NEXT_FILE, fd, RECORD_FILE) != 0)
		err = -errno;
	json_decref(record);
	return err;
}

static void visit_folder(struct visit *visit, int place_fd, const char *name, const struct tag *tag)
{
	int fd = private_folder_open(place_fd, name);

	if (fd < 0)
		return;
	if (visit->found) {
		json_t *record = private_file_read(fd, RECORD_FILE);

		if (json_get_int(record, "format") == RECORD_FORMAT)
			visit->found(tag, record);
		json_decref(record);
	} else if (tag_equal(tag, visit->wanted) && visit->change) {
		visit->err = change_record(visit, fd);
	} else if (tag_equal(tag, visit->wanted)) {
		unlinkat(fd, NEXT_FILE, 0);
		unlinkat(fd, RECORD_FILE, 0);
		unlinkat(place_fd, name, AT_REMOVEDIR);
	}
	close(fd);
}

static void visit_all(struct visit *visit)
{
	char *prefix = xasprintf("stagefs-job-%u-", outer_uid());
	size_t len = strlen(prefix);

	for (size_t i = 0; i < ARRAY_SIZE(places); i++) {
		DIR *listing = opendir(places[i]);
		const struct dirent *entry;
		struct tag tag;

		if (!listing)
			continue;
		while ((entry = readdir(listing)))
			if (strncmp(entry->d_name, prefix, len) == 0 && tag_parse(entry->d_name + len, &tag))
				visit_folder(visit, dirfd(listing), entry->d_name, &tag);
		closedir(listing);
	}
	free(prefix);
}

void records_each(void (*fn)(const struct tag *tag, json_t *record))
{
	visit_all(&(struct visit){ .found = fn });
}

int record_change(const struct tag *tag, void (*fn)(json_t *record, void *arg), void *arg)
{
	struct visit visit = { .wanted = tag, .change = fn, .arg = arg, .err = -ENOENT };

	visit_all(&visit);
	return visit.err;
}

void record_remove(const struct tag *tag)
{
	visit_all(&(struct visit){ .wanted = tag });
}
