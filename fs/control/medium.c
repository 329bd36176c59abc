/* A file system's type is not the whole truth: ext4 may lie on a RAM disk or a file, and an overlay on anything. */
#include "fs/control/medium.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "fs/control/mounts.h"

#define MAX_LAYERS 4

static const char *const memory_types[] = { "tmpfs", "ramfs", "devtmpfs", NULL };
static const char *const memory_devices[] = { "zram*", "ram[0-9]*", NULL };
static const char *const network_types[] = {
	"nfs",
	"nfs4",
	"lustre",
	"gpfs",
	"beegfs",
	"ceph",
	"cifs",
	"smb3",
	"panfs",
	"wekafs",
	"9p",
	"afs",
	"dvs",
	"pvfs2",
	"virtiofs",
	"fuse.sshfs",
	"fuse.glusterfs",
	"fuse.ceph-fuse",
	"fuse.daos",
	"fuse.stagefs",
	NULL,
};
static const char *const network_devices[] = { "nbd*", "rbd*", NULL };

static bool is_one_of(const char *name, const char *const *patterns)
{
	while (*patterns && fnmatch(*patterns, name, 0) != 0)
		patterns++;
	return *patterns != NULL;
}

static void add_layer(struct medium *medium, const char *name)
{
	size_t len = strlen(medium->type);

	snprintf(medium->type + len, sizeof(medium->type) - len, "%s%s", len ? " on " : "", name);
}

/* The first line of a block device's attribute, or of its whole disk's; NULL if it has none. The caller frees it. */
static char *device_attribute(const char *device, const char *name)
{
	char line[PATH_MAX], *value = NULL;

	for (int whole = 0; whole < 2 && !value; whole++) {
		char *path = xasprintf("%s/%s%s", device, whole ? "../" : "", name);
		FILE *file = fopen(path, "re");

		if (file && fgets(line, sizeof(line), file))
			value = xasprintf("%.*s", (int)strcspn(line, "\n"), line);
		if (file)
			fclose(file);
		free(path);
	}
	return value;
}

/* Returns the file that the device is, if it is one. */
static char *look_at_device(const char *path, struct medium *medium)
{
	char link[64], device[PATH_MAX], *spins, *file;
	const char *name;
	struct stat info;

	if (stat(path, &info) != 0)
		return NULL;
	snprintf(link, sizeof(link), "/sys/dev/block/%u:%u", major(info.st_dev), minor(info.st_dev));
	if (!realpath(link, device))
		return NULL;
	name = strrchr(device, '/') + 1;
	if (is_one_of(name, memory_devices) || is_one_of(name, network_devices)) {
		medium->kind = is_one_of(name, memory_devices) ? MEDIUM_MEMORY : MEDIUM_NETWORK;
		add_layer(medium, name);
		return NULL;
	}
	file = device_attribute(device, "loop/backing_file");
	/* Virtual disks say that they spin, whatever they are. */
	spins = file || strncmp(name, "sd", 2) != 0 ? NULL : device_attribute(device, "queue/rotational");
	if (spins && strcmp(spins, "1") == 0)
		medium->kind = MEDIUM_SPINNING_DISK;
	free(spins);
	return file;
}

/* Returns a path in the next layer down, if there is one. */
static char *look_at_layer(const struct mount_table *table, const char *path, struct medium *medium)
{
	const struct mount_entry *entry = mounts_find(table, path);

	add_layer(medium, entry ? entry->type : "unknown");
	if (entry && is_one_of(entry->type, memory_types))
		medium->kind = MEDIUM_MEMORY;
	else if (entry && is_one_of(entry->type, network_types))
		medium->kind = MEDIUM_NETWORK;
	else if (entry && strcmp(entry->type, "overlay") == 0)
		return entry->upper_dir ? xstrdup(entry->upper_dir) : NULL;
	else
		return look_at_device(path, medium);
	return NULL;
}

struct medium medium_of(const char *path)
{
	struct mount_table table = mounts_read();
	struct medium medium = { MEDIUM_DISK, "" };
	char *below = look_at_layer(&table, path, &medium);

	/* In a container, what lies beneath is as a rule out of sight. */
	for (int layers = 1; below && *below == '/' && layers < MAX_LAYERS && access(below, F_OK) == 0; layers++) {
		char *next = look_at_layer(&table, below, &medium);

		free(below);
		below = next;
	}
	free(below);
	mounts_free(&table);
	return medium;
}
