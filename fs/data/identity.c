#include "fs/data/identity.h"

#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FILE_NAME "identity"
#define HEADING "StageFS store\n"
#define BOOT_ID_CHARS 36
/* Both have one length, so that the file is rewritten in place, even on a full disk. */
#define RUNNING "running"
#define STOPPED "stopped"

static int identity_fds[JOB_MAX_DISKS];

static void read_boot_id(char *id)
{
	int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);

	if (fd < 0 || read(fd, id, BOOT_ID_CHARS) != BOOT_ID_CHARS)
		memset(id, '0', BOOT_ID_CHARS);
	id[BOOT_ID_CHARS] = '\0';
	if (fd >= 0)
		close(fd);
}

static const char *byte_order(void)
{
	return __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? "little" : "big";
}

/* What follows "name " at the start of a line, or "" if there is no such line. */
static const char *field(const char *text, const char *name)
{
	char start[32];
	const char *line;

	snprintf(start, sizeof(start), "\n%s ", name);
	line = strstr(text, start);
	return line ? line + strlen(start) : "";
}

static bool field_is(const char *text, const char *name, const char *value)
{
	const char *at = field(text, name);

	return !strncmp(at, value, strlen(value)) && at[strlen(value)] == '\n';
}

static bool number_field(const char *text, const char *name, uint32_t *number)
{
	const char *at = field(text, name);
	char *end;
	unsigned long value = strtoul(at, &end, 10);

	*number = (uint32_t)value;
	return end != at && *end == '\n' && value <= UINT32_MAX;
}

static int parse(const char *text, const char *path, struct store_identity *identity, struct reason *why)
{
	const char *job_hex = field(text, "job");
	char boot_id[BOOT_ID_CHARS + 1];
	uint32_t format = 0;

	if (!strncmp(text, HEADING, strlen(HEADING)) && number_field(text, "format", &format) && format > STORE_FORMAT)
		return reason_set(why, -EPROTONOSUPPORT,
				  "the store %s has format %u, and this release reads up to %u; use a newer StageFS",
				  path, format, STORE_FORMAT);
	if (!format || strcspn(job_hex, "\n") != 2 * sizeof(identity->job_id) ||
	    sodium_hex2bin(identity->job_id, JOB_ID_BYTES, job_hex, 2 * sizeof(identity->job_id), NULL, NULL, NULL) ||
	    !number_field(text, "node", &identity->node) || !number_field(text, "nodes", &identity->nr_nodes) ||
	    identity->node >= identity->nr_nodes || !number_field(text, "disk", &identity->disk) ||
	    !number_field(text, "disks", &identity->nr_disks) || identity->disk >= identity->nr_disks)
		return reason_set(why, -EUCLEAN, "the store %s is damaged: its identity file cannot be read", path);
	if (!field_is(text, "endian", byte_order()))
		return reason_set(why, -EPROTONOSUPPORT,
				  "the store %s was written by a processor of another byte order", path);
	read_boot_id(boot_id);
	if (!field_is(text, "state", STOPPED) && !field_is(text, "boot", boot_id))
		return reason_set(why, -EUCLEAN,
				  "the store %s was in use when its machine went down, so it may be damaged and is "
				  "left untouched",
				  path);
	return 0;
}

static int read_identity(int fd, const char *path, struct store_identity *identity, struct reason *why)
{
	char text[512];
	ssize_t len = pread(fd, text, sizeof(text) - 1, 0);

	if (len < 0)
		return reason_set(why, -errno, "cannot read the store %s: %s", path, strerror(errno));
	text[len] = '\0';
	return parse(text, path, identity, why);
}

int store_identify(const char *path, struct store_identity *identity, struct reason *why)
{
	struct flock probe = { .l_type = F_RDLCK };
	char *name = xasprintf("%s/" FILE_NAME, path);
	int fd = open(name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC), err = -errno;

	free(name);
	*identity = (struct store_identity){ 0 };
	if (fd < 0)
		return reason_set(why, err, "cannot open the store %s: %s", path, strerror(-err));
	identity->in_use = !fcntl(fd, F_OFD_GETLK, &probe) && probe.l_type != F_UNLCK;
	err = read_identity(fd, path, identity, why);
	close(fd);
	return err;
}

static int write_identity(uint32_t disk, const char *state)
{
	char text[512], job_hex[2 * JOB_ID_BYTES + 1], boot_id[BOOT_ID_CHARS + 1];
	ssize_t len, written;

	read_boot_id(boot_id);
	len = snprintf(text, sizeof(text),
		       HEADING
		       "format %u\njob %s\nnode %u\nnodes %u\ndisk %u\ndisks %u\nendian %s\nboot %s\nstate %s\n",
		       STORE_FORMAT, sodium_bin2hex(job_hex, sizeof(job_hex), job.id, JOB_ID_BYTES), job.self,
		       job.nr_nodes, disk, job.nr_disks, byte_order(), boot_id, state);
	written = pwrite(identity_fds[disk], text, (size_t)len, 0);
	if (written < 0)
		return -errno;
	return written == len ? 0 : -ENOSPC;
}

static int write_and_flush(uint32_t disk, const char *state)
{
	int err = write_identity(disk, state);

	return err || !fdatasync(identity_fds[disk]) ? err : -errno;
}

static int check_is_ours(uint32_t disk, const char *path, struct reason *why)
{
	struct store_identity identity = { 0 };
	int err = read_identity(identity_fds[disk], path, &identity, why);

	if (err)
		return err;
	if (memcmp(identity.job_id, job.id, JOB_ID_BYTES) != 0 || identity.node != job.self ||
	    identity.nr_nodes != job.nr_nodes || identity.disk != disk || identity.nr_disks != job.nr_disks)
		return reason_set(why, -EINVAL, "the store %s belongs to another job, node or disk", path);
	return 0;
}

int identity_take(uint32_t disk, int dir_fd, const char *path, bool *is_new, struct reason *why)
{
	const int flags = O_RDWR | O_NOFOLLOW | O_CLOEXEC;
	struct flock whole = { .l_type = F_WRLCK };
	int err;

	identity_fds[disk] = openat(dir_fd, FILE_NAME, flags | O_CREAT | O_EXCL, 0600);
	*is_new = identity_fds[disk] >= 0;
	if (!*is_new && errno == EEXIST)
		identity_fds[disk] = openat(dir_fd, FILE_NAME, flags);
	if (identity_fds[disk] < 0)
		return reason_set(why, -errno, "cannot open the store %s: %s", path, strerror(errno));
	/* Some network file systems have no locks; a store works there all the same. */
	if (fcntl(identity_fds[disk], F_OFD_SETLK, &whole) && (errno == EAGAIN || errno == EACCES))
		return reason_set(why, -EBUSY, "the store %s is in use by a running job", path);
	err = *is_new ? 0 : check_is_ours(disk, path, why);
	if (err)
		return err;
	/* A kept store must stop calling itself clean before anything in it changes. */
	err = *is_new ? write_identity(disk, RUNNING) : write_and_flush(disk, RUNNING);
	return err ? reason_set(why, err, "cannot write to the store %s: %s", path, strerror(-err)) : 0;
}

int identity_mark_stopped(void)
{
	int err = 0;

	for (uint32_t disk = 0; disk < job.nr_disks && !err; disk++)
		err = write_and_flush(disk, STOPPED);
	return err;
}
