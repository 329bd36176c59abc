/* What is mounted where. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sysmacros.h>

#include "staging/worker/worker.h"

struct mount_line {
	dev_t dev;
	const char *path;
	bool stagefs;
};

/* mountinfo writes white space and backslashes as three octal digits. */
static void unescape(char *text)
{
	char *to = text;

	for (; *text; text++) {
		if (text[0] == '\\' && strspn(text + 1, "01234567") >= 3) {
			*to++ = (char)((text[1] - '0') << 6 | (text[2] - '0') << 3 | (text[3] - '0'));
			text += 3;
		} else {
			*to++ = *text;
		}
	}
	*to = '\0';
}

static bool parse_line(char *line, struct mount_line *mount)
{
	char *fields[5], *colon;
	unsigned long major_number;

	mount->stagefs = strstr(line, " - fuse.stagefs ");
	for (size_t i = 0; i < ARRAY_SIZE(fields); i++) {
		fields[i] = strsep(&line, " ");
		if (!fields[i])
			return false;
	}
	major_number = strtoul(fields[2], &colon, 10);
	mount->dev = makedev(major_number, strtoul(colon + (*colon == ':'), NULL, 10));
	unescape(fields[4]);
	mount->path = fields[4];
	return true;
}

/* Stops at the first result of `visit` that is not 0, and returns it. */
static int each_mount(int (*visit)(const struct mount_line *mount, void *arg), void *arg)
{
	FILE *table = fopen("/proc/self/mountinfo", "re");
	struct mount_line mount;
	char *line = NULL;
	size_t room = 0;
	int result = 0;

	if (!table)
		return -errno;
	while (!result && getline(&line, &room, table) > 0)
		if (parse_line(line, &mount))
			result = visit(&mount, arg);
	free(line);
	fclose(table);
	return result;
}

static int put_path(const struct mount_line *mount, void *arg)
{
	struct task *task = arg;
	size_t len = strlen(mount->path) + 1;

	if (mount->stagefs)
		return 0;
	if (task->request->data_out + len > BLOCK_BYTES)
		return -E2BIG;
	memcpy(task->buffer + task->request->data_out, mount->path, len);
	task->request->data_out += len;
	return 0;
}

int mounts_list(struct task *task)
{
	return each_mount(put_path, task);
}

static int is_stagefs_at(const struct mount_line *mount, void *dev)
{
	return mount->stagefs && mount->dev == *(dev_t *)dev;
}

bool mount_is_stagefs(dev_t dev)
{
	return each_mount(is_stagefs_at, &dev) > 0;
}
