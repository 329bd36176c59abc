#include "tools/stagefsd/old_mount.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/base/mountinfo.h"
#include "fs/cluster/launcher.h"
#include "fs/control/namespace.h"
#include "fs/control/record.h"
#include "fs/proto/timing.h"

#define MOUNT_FILE "mount"
/* It has an entry for each FUSE file system until the last use of that has ended, in any namespace. */
#define DEVICES "/sys/class/bdi"
#define POLL_US 10000

/* Device numbers are soon used again, and these are not. Returns -errno if it has no entry. */
static int64_t entry_inode(dev_t device)
{
	char *path = xasprintf(DEVICES "/%u:%u", major(device), minor(device));
	struct stat entry;
	const int64_t inode = stat(path, &entry) ? -errno : (int64_t)entry.st_ino;

	free(path);
	return inode;
}

static int find_device(const struct mountinfo *mount, void *device)
{
	if (strcmp(mount->path, job.mount_path) == 0 && strcmp(mount->type, STAGEFS_MOUNT_TYPE) == 0)
		*(dev_t *)device = mount->dev;
	return 0;
}

void old_mount_note(void)
{
	int fd = private_folder_open(AT_FDCWD, job.store_path);
	dev_t device = 0;
	json_t *note;

	mountinfo_each(find_device, &device);
	note = json_pack("{s:s, s:I, s:I, s:I}", "boot", boot_id(), "device", (json_int_t)device, "inode",
			 (json_int_t)entry_inode(device), "lease_ns", (json_int_t)LEASE_NS);
	unlinkat(fd, MOUNT_FILE, 0);
	if (json_get_int(note, "inode") > 0)
		private_file_write(fd, MOUNT_FILE, note);
	json_decref(note);
	close_once(&fd);
}

static bool is_gone(const json_t *note)
{
	const int64_t inode = entry_inode((dev_t)json_get_int(note, "device"));

	if (!note || strcmp(json_get_word(note, "boot"), boot_id()) != 0)
		return false;
	return inode < 0 ? inode == -ENOENT && access(DEVICES, F_OK) == 0 : inode != json_get_int(note, "inode");
}

void old_mount_outwait(void)
{
	int fd = private_folder_open(AT_FDCWD, job.store_path);
	json_t *note = private_file_read(fd, MOUNT_FILE);
	const int64_t lease_ns = note ? MIN(json_get_int(note, "lease_ns"), LONGEST_LEASE_NS) : LONGEST_LEASE_NS;
	const int64_t end_ns = monotonic_ns() + lease_ns + KERNEL_LETS_GO_NS;

	close_once(&fd);
	while (!is_gone(note) && monotonic_ns() < end_ns)
		usleep(POLL_US);
	json_decref(note);
}
