#include "fs/db/fallback.h"

#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/cluster/job.h"

#define NAME_BYTES 64
/* The mode of a database that is out of date, where its disk still takes that change. */
#define OUTDATED (S_ISVTX | 0600)
/* Linux 6.8: an id that no later mount gets. */
#define UNIQUE_MOUNT_ID 0x4000U

struct names {
	char note[NAME_BYTES], copy[NAME_BYTES];
};

struct fallback_note {
	uint64_t mount_id;
	int64_t cause;
};

static struct names own;
static uint64_t own_mount_id;

/* Everyone may list the folder, so the names show nothing of the job, and nobody can guess them beforehand. */
static void name_file(char *name, const uint8_t *job_id, uint32_t node, const char *kind)
{
	uint8_t hash[crypto_generichash_BYTES_MIN];
	char hex[2 * sizeof(hash) + 1];
	int len = snprintf(name, NAME_BYTES, "%s %u", kind, node);

	crypto_generichash(hash, sizeof(hash), (const uint8_t *)name, (size_t)len, job_id, JOB_ID_BYTES);
	sodium_bin2hex(hex, sizeof(hex), hash, sizeof(hash));
	snprintf(name, NAME_BYTES, "/dev/shm/stagefs-%s.%s", hex, kind);
}

static struct names names_of(const uint8_t *job_id, uint32_t node)
{
	struct names names;

	name_file(names.note, job_id, node, "note");
	name_file(names.copy, job_id, node, "db");
	return names;
}

static uint64_t mount_id_of(const char *path)
{
#ifdef STATX_MNT_ID
	struct statx info = { 0 };

	if (!statx(AT_FDCWD, path, 0, STATX_MNT_ID | UNIQUE_MOUNT_ID, &info))
		return info.stx_mnt_id;
#endif
	(void)path;
	return 0;
}

static int open_own(const char *name)
{
	int fd = open(name, O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
	struct stat file;

	if (fd < 0 || (!fstat(fd, &file) && S_ISREG(file.st_mode) && file.st_uid == geteuid() && file.st_nlink == 1))
		return fd;
	close(fd);
	return -1;
}

static bool read_note(struct fallback_note *note)
{
	int fd = open_own(own.note);
	bool found = fd >= 0 && read(fd, note, sizeof(*note)) == sizeof(*note);

	if (fd >= 0)
		close(fd);
	return found;
}

int fallback_find(const char *path, int *cause, struct reason *why)
{
	struct fallback_note note = { 0 };
	struct stat file;
	bool noted;
	int fd;

	own = names_of(job.id, job.self);
	own_mount_id = mount_id_of(job.store_path);
	noted = read_note(&note);
	if (!noted && (stat(path, &file) || !(file.st_mode & S_ISVTX))) {
		fallback_drop(job.id, job.self);
		return -ENOENT;
	}
	*cause = note.cause < 0 ? (int)note.cause : -EIO;
	/* What such a disk had not written went with the page cache, as in a power cut. */
	if (noted && note.cause != -ENOSPC && note.mount_id != own_mount_id)
		return reason_set(why, -EUCLEAN,
				  "the disk of %s failed while it was in use and has been mounted anew, so the store "
				  "may be damaged and is left untouched; 'stagectl rescue' copies files out of it",
				  path);
	fd = open_own(own.copy);
	if (fd >= 0)
		return fd;
	return reason_set(why, -EUCLEAN,
			  "%s is out of date: its disk failed, and the later changes were lost with %s; "
			  "'stagectl rescue' copies files out of the store",
			  path, own.copy);
}

static int create(const char *name)
{
	unlink(name);
	return open(name, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
}

/* A page that cannot be read ends the copy with EFAULT, and raises no signal. */
static int fill(int fd, const char *map, size_t used_bytes, size_t map_bytes)
{
	size_t done = 0;
	ssize_t put;

	if (fd < 0)
		return -ENOMEM;
	if (fallocate(fd, 0, 0, (off_t)map_bytes)) {
		close(fd);
		return -ENOMEM;
	}
	while (done < map_bytes && (put = pwrite(fd, map + done, map_bytes - done, (off_t)done)) > 0)
		done += (size_t)put;
	if (done >= used_bytes)
		return fd;
	close(fd);
	return -EIO;
}

static bool write_note(int cause)
{
	const struct fallback_note note = { own_mount_id, cause };
	int fd = create(own.note);
	bool written = fd >= 0 && write(fd, &note, sizeof(note)) == sizeof(note);

	if (fd >= 0)
		close(fd);
	return written;
}

int fallback_make(int disk_fd, const char *map, size_t used_bytes, size_t map_bytes, int cause)
{
	int fd = fill(create(own.copy), map, used_bytes, map_bytes);

	if (fd < 0)
		unlink(own.copy);
	/* This one ends with the daemon, and the note or the mode then tells that it is missing. */
	if (fd == -ENOMEM)
		fd = fill(memfd_create("stagefs-refuge", MFD_CLOEXEC), map, used_bytes, map_bytes);
	if (fd < 0)
		return fd;
	if (write_note(cause) + !fchmod(disk_fd, OUTDATED))
		return fd;
	close(fd);
	unlink(own.copy);
	return -ENOMEM;
}

int fallback_open(int dir_fd, const uint8_t *job_id, uint32_t node)
{
	const struct names names = names_of(job_id, node);
	struct stat file;
	int fd = open_own(names.note);

	if (fd >= 0)
		close(fd);
	else if (fstatat(dir_fd, "meta.db", &file, 0) || !(file.st_mode & S_ISVTX))
		return -ENOENT;
	fd = open_own(names.copy);
	return fd < 0 ? -ESTALE : fd;
}

void fallback_drop(const uint8_t *job_id, uint32_t node)
{
	const struct names names = names_of(job_id, node);

	unlink(names.note);
	unlink(names.copy);
}
