#include "fs/proto/superblock.h"

#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BOOT_ID_CHARS 36
#define HEADING "StageFS store\n"
#define OUR_ORDER (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? "little" : "big")
#define OTHER_ORDER (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? "big" : "little")
/* Both have one length, so that the file is rewritten in place, even on a full disk. */
#define RUNNING "running"
#define STOPPED "stopped"

static void read_boot_id(char *id)
{
	int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);

	if (fd < 0 || read(fd, id, BOOT_ID_CHARS) != BOOT_ID_CHARS)
		memset(id, '0', BOOT_ID_CHARS);
	id[BOOT_ID_CHARS] = '\0';
	if (fd >= 0)
		close(fd);
}

void superblock_set_boot(struct superblock *superblock)
{
	read_boot_id(superblock->boot_id);
}

void superblock_describe(uint32_t disk, bool stopped, struct superblock *superblock)
{
	*superblock = (struct superblock){ .format = FORMAT_CURRENT,
					   .node = job.self,
					   .nr_nodes = job.nr_nodes,
					   .disk = disk,
					   .nr_disks = job.nr_disks,
					   .stopped = stopped,
					   .mirrored = job_is_mirrored(),
					   .epoch = job.epoch };
	memcpy(superblock->job_id, job.id, JOB_ID_BYTES);
	superblock_set_boot(superblock);
	snprintf(superblock->backing, sizeof(superblock->backing), "%s", job.backing_path ? job.backing_path : "");
}

bool superblock_is_unclean(const struct superblock *superblock)
{
	char boot_id[BOOT_ID_CHARS + 1];

	read_boot_id(boot_id);
	return !superblock->stopped && strcmp(superblock->boot_id, boot_id) != 0;
}

size_t superblock_print(const struct superblock *superblock, char *text)
{
	char job_hex[2 * JOB_ID_BYTES + 1], *end = text;

	end += sprintf(
		end, HEADING "format %u\njob %s\nnode %u\nnodes %u\ndisk %u\ndisks %u\nendian %s\nboot %s\nstate %s\n",
		superblock->format, sodium_bin2hex(job_hex, sizeof(job_hex), superblock->job_id, JOB_ID_BYTES),
		superblock->node, superblock->nr_nodes, superblock->disk, superblock->nr_disks, OUR_ORDER,
		superblock->boot_id, superblock->stopped ? STOPPED : RUNNING);
	if (superblock->mirrored)
		end += sprintf(end, "copy %d\nepoch %u\n", superblock->is_second ? 2 : 1, superblock->epoch);
	if (!*superblock->backing)
		return (size_t)(end - text);
	end = stpcpy(end, "backing ");
	for (const unsigned char *at = (const unsigned char *)superblock->backing; *at; at++)
		end += sprintf(end, *at < ' ' || *at == '%' ? "%%%02x" : "%c", *at);
	return (size_t)(stpcpy(end, "\n") - text);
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

static uint32_t number_field(const char *text, const char *name)
{
	return (uint32_t)MIN(strtoul(field(text, name), NULL, 10), UINT32_MAX);
}

static void read_backing(const char *at, char *path)
{
	for (size_t len = 0; *at && *at != '\n' && len < PATH_MAX - 1; len++) {
		bool escaped = *at == '%' && strnlen(at, 3) == 3 &&
			       !sodium_hex2bin((uint8_t *)&path[len], 1, at + 1, 2, NULL, NULL, NULL);

		if (!escaped)
			path[len] = *at;
		at += escaped ? 3 : 1;
	}
}

static void read_fields(const char *text, struct superblock *superblock)
{
	const char *job_hex = field(text, "job"), *boot_id = field(text, "boot");

	*superblock =
		(struct superblock){ .format =
					     strncmp(text, HEADING, strlen(HEADING)) ? 0 : number_field(text, "format"),
				     .node = number_field(text, "node"),
				     .nr_nodes = number_field(text, "nodes"),
				     .disk = number_field(text, "disk"),
				     .nr_disks = number_field(text, "disks"),
				     .stopped = field_is(text, "state", STOPPED),
				     .mirrored = *field(text, "copy"),
				     .is_second = field_is(text, "copy", "2"),
				     .epoch = number_field(text, "epoch") };
	sodium_hex2bin(superblock->job_id, JOB_ID_BYTES, job_hex, strnlen(job_hex, 2 * sizeof(superblock->job_id)),
		       NULL, NULL, NULL);
	memcpy(superblock->boot_id, boot_id, MIN(strcspn(boot_id, "\n"), sizeof(superblock->boot_id) - 1));
	read_backing(field(text, "backing"), superblock->backing);
}

static bool fits_its_format(const struct superblock *superblock)
{
	if (superblock->format == FORMAT_CURRENT)
		return true;
	if (superblock->mirrored)
		return superblock->format == FORMAT_MIRRORED;
	return superblock->format == (*superblock->backing ? FORMAT_BACKED : FORMAT_PLAIN);
}

/* The fields are read leniently, since the text must then be exactly what they print as. */
static int parse(const char *text, size_t len, const char *path, struct superblock *superblock, struct reason *why)
{
	char again[SUPERBLOCK_MAX_BYTES];

	read_fields(text, superblock);
	if (superblock->format > FORMAT_CURRENT)
		return reason_set(why, -EPROTONOSUPPORT,
				  "the store %s has format %u, and this release reads up to %u; use a newer StageFS",
				  path, superblock->format, FORMAT_CURRENT);
	if (superblock->format == FORMAT_BACKED && !*superblock->backing)
		return reason_set(why, -EPROTONOSUPPORT,
				  "the store %s has format %u but names no backing directory, so it is damaged or from "
				  "a newer StageFS",
				  path, superblock->format);
	if (field_is(text, "endian", OTHER_ORDER))
		return reason_set(why, -EPROTONOSUPPORT,
				  "the store %s was written by a processor of another byte order", path);
	if (!fits_its_format(superblock) || superblock_print(superblock, again) != len ||
	    memcmp(again, text, len) != 0 || superblock->node >= superblock->nr_nodes ||
	    superblock->nr_nodes > JOB_MAX_NODES || superblock->disk >= superblock->nr_disks ||
	    superblock->nr_disks > JOB_MAX_DISKS)
		return reason_set(why, -EUCLEAN, "the store %s is damaged: its identity file cannot be read", path);
	return 0;
}

int superblock_parse(const char *text, size_t len, const char *path, struct superblock *superblock, struct reason *why)
{
	char *ended = xcalloc(len + 1, 1);
	int err = parse(memcpy(ended, text, len), len, path, superblock, why);

	free(ended);
	return err;
}

int superblock_read(int fd, const char *path, struct superblock *superblock, struct reason *why)
{
	char text[SUPERBLOCK_MAX_BYTES];
	ssize_t len = pread(fd, text, sizeof(text), 0);

	if (len >= 0)
		return superblock_parse(text, (size_t)len, path, superblock, why);
	*superblock = (struct superblock){ 0 };
	return reason_set(why, -errno, "cannot read the identity file of the store %s: %s", path, strerror(errno));
}

int superblock_write(int fd, const struct superblock *superblock)
{
	char text[SUPERBLOCK_MAX_BYTES];
	const size_t len = superblock_print(superblock, text);
	const ssize_t written = pwrite(fd, text, len, 0);

	if (written >= 0 && (size_t)written != len)
		return -ENOSPC;
	return written < 0 || fdatasync(fd) ? -errno : 0;
}
