#include "fs/fsck/sums.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "fs/proto/records.h"

#define SUMS_PER_READ (CHUNK_BYTES / SUMMED_BYTES)

/* Stored, and followed by the sums. */
struct header {
	struct second_state state;
	uint64_t sum;
};

_Static_assert(sizeof(struct header) == 32, "store format");

struct path {
	char text[48];
};

static uint64_t sum_of_block(const char *block, uint64_t offset)
{
	if (!block[0] && !memcmp(block, block + 1, SUMMED_BYTES - 1))
		return 0;
	return (XXH3_64bits(block, SUMMED_BYTES) + offset) | 1;
}

void sums_compute(const void *data, size_t len, uint64_t offset, uint64_t *sums)
{
	size_t at = 0;

	for (; at + SUMMED_BYTES <= len; at += SUMMED_BYTES)
		*sums++ = sum_of_block((const char *)data + at, offset + at);
	if (at < len) {
		char last[SUMMED_BYTES] = { 0 };

		*sums = sum_of_block(memcpy(last, (const char *)data + at, len - at), offset + at);
	}
}

uint64_t sums_digest(const uint64_t *sums, size_t count)
{
	return XXH3_64bits(sums, count * sizeof(*sums));
}

uint64_t sum_position(uint64_t offset)
{
	return sizeof(struct header) + offset / SUMMED_BYTES * sizeof(uint64_t);
}

static uint64_t sum_of_state(const struct second_state *state, uint64_t ino)
{
	return XXH3_64bits_withSeed(state, sizeof(*state), ino);
}

int second_object_set_state(struct second_object *object, struct second_state state)
{
	const struct header header = { state, sum_of_state(&state, object->ino) };
	const ssize_t written = pwrite(object->sums_fd, &header, sizeof(header), 0);

	if (written != sizeof(header))
		return written < 0 ? -errno : -ENOSPC;
	object->state = state;
	return 0;
}

static struct path path_of(const char *name, uint64_t ino)
{
	struct path path;

	snprintf(path.text, sizeof(path.text), "%s/%02x/%" PRIx64, name, object_folder(ino), ino);
	return path;
}

static int open_file(int dir_fd, const char *name, uint64_t ino, int flags, int *fd)
{
	const struct path path = path_of(name, ino);

	flags |= O_NOFOLLOW | O_CLOEXEC;
	*fd = openat(dir_fd, path.text, flags, 0600);
	if (*fd < 0 && errno == ENOENT && flags & O_CREAT) {
		struct path folder = path;

		*strrchr(folder.text, '/') = '\0';
		if ((mkdirat(dir_fd, name, 0700) && errno != EEXIST) ||
		    (mkdirat(dir_fd, folder.text, 0700) && errno != EEXIST))
			return -errno;
		*fd = openat(dir_fd, path.text, flags, 0600);
	}
	return *fd >= 0 || (errno == ENOENT && !(flags & O_CREAT)) ? 0 : -errno;
}

int second_object_open(int dir_fd, uint64_t ino, int flags, struct second_object *object)
{
	struct header header;
	int err;

	*object = (struct second_object){ ino, -1, -1, { .is_open = true }, false };
	err = open_file(dir_fd, SUMS_FOLDER, ino, flags, &object->sums_fd);
	err = err ? err : open_file(dir_fd, DATA_FOLDER, ino, flags, &object->data_fd);
	if (err || (object->data_fd < 0 && object->sums_fd < 0)) {
		second_object_close(object);
		return err ? err : -ENOENT;
	}
	object->has_state = pread(object->sums_fd, &header, sizeof(header), 0) == sizeof(header) &&
			    header.sum == sum_of_state(&header.state, ino) && header.state.length <= FILE_MAX_BYTES;
	if (object->has_state)
		object->state = header.state;
	return 0;
}

void second_object_close(struct second_object *object)
{
	if (object->data_fd >= 0)
		close(object->data_fd);
	if (object->sums_fd >= 0)
		close(object->sums_fd);
	object->data_fd = object->sums_fd = -1;
}

int second_object_forget(int dir_fd, uint64_t ino)
{
	return unlinkat(dir_fd, path_of(SUMS_FOLDER, ino).text, 0) && errno != ENOENT ? -errno : 0;
}

int second_object_remove(int dir_fd, uint64_t ino, uint64_t *used_bytes)
{
	const struct path data = path_of(DATA_FOLDER, ino);
	const int err = second_object_forget(dir_fd, ino);
	struct stat file;

	if (err)
		return err;
	if (fstatat(dir_fd, data.text, &file, AT_SYMLINK_NOFOLLOW) || unlinkat(dir_fd, data.text, 0))
		return errno == ENOENT ? 0 : -errno;
	*used_bytes += (uint64_t)file.st_blocks * S_BLKSIZE;
	return 0;
}

/* What lies beyond the file's end, or in a file that is missing, is zeros. */
static bool read_padded(int fd, void *buffer, size_t len, uint64_t offset)
{
	const size_t most = MIN(len, FILE_MAX_BYTES - offset);
	size_t done = 0;
	ssize_t got = 0;

	while (fd >= 0 && done < most &&
	       (got = pread(fd, (char *)buffer + done, most - done, (off_t)(offset + done))) > 0)
		done += (size_t)got;
	memset((char *)buffer + done, 0, len - done);
	return got >= 0;
}

/* Reads up to SUMS_PER_READ blocks, and returns how many of the first are right. */
static size_t read_blocks(const struct second_object *object, char *buffer, size_t count, uint64_t offset)
{
	uint64_t stored[SUMS_PER_READ];
	size_t right = 0;

	if (!read_padded(object->data_fd, buffer, count * SUMMED_BYTES, offset) ||
	    !read_padded(object->sums_fd, stored, count * sizeof(*stored), sum_position(offset)))
		return count > 1 ? read_blocks(object, buffer, 1, offset) : 0;
	while (right < count &&
	       stored[right] == sum_of_block(buffer + right * SUMMED_BYTES, offset + right * SUMMED_BYTES))
		right++;
	return right;
}

ssize_t second_object_read(const struct second_object *object, void *buffer, size_t len, uint64_t offset)
{
	size_t done = 0;

	if (offset >= object->state.length)
		return object->state.is_open ? -EIO : 0;
	len = MIN(len, object->state.length - offset);
	while (done < len) {
		const uint64_t at = offset + done, skip = at % SUMMED_BYTES;
		size_t got;

		if (skip || len - done < SUMMED_BYTES) {
			char block[SUMMED_BYTES];

			got = read_blocks(object, block, 1, at - skip) * MIN(SUMMED_BYTES - skip, len - done);
			memcpy((char *)buffer + done, block + skip, got);
		} else {
			got = SUMMED_BYTES * read_blocks(object, (char *)buffer + done,
							 MIN((len - done) / SUMMED_BYTES, SUMS_PER_READ), at);
		}
		if (!got)
			return done ? (ssize_t)done : -EIO;
		done += got;
	}
	return (ssize_t)done;
}

/* FILE_MAX_BYTES if no data follows. */
static uint64_t seek_data(int fd, uint64_t offset)
{
	const off_t found = fd < 0 ? -1 : lseek(fd, (off_t)offset, SEEK_DATA);

	return found >= 0 ? (uint64_t)found : fd < 0 || errno == ENXIO ? FILE_MAX_BYTES : offset;
}

/* A block that has a sum counts even if its data is gone, so that reading it fails. */
uint64_t second_object_seek_data(const struct second_object *object, uint64_t offset)
{
	const uint64_t end = MIN(seek_data(object->data_fd, offset), object->state.length);
	uint64_t sums[SUMS_PER_READ], at = offset / SUMMED_BYTES * SUMMED_BYTES;

	while (at < end) {
		const uint64_t blocks =
			(seek_data(object->sums_fd, sum_position(at)) - sum_position(at)) / sizeof(*sums);

		if (blocks > (end - at) / SUMMED_BYTES)
			break;
		at += blocks * SUMMED_BYTES;
		if (!read_padded(object->sums_fd, sums, sizeof(sums), sum_position(at)))
			return MAX(at, offset);
		for (size_t i = 0; i < SUMS_PER_READ && at < end; i++, at += SUMMED_BYTES)
			if (sums[i])
				return MIN(MAX(at, offset), end);
	}
	return end;
}

static int by_number(const void *one, const void *other)
{
	const uint64_t a = *(const uint64_t *)one, b = *(const uint64_t *)other;

	return (a > b) - (a < b);
}

/* Adds to the list. */
static int list_folder(int dir_fd, const char *name, unsigned int folder, uint64_t **inos, size_t *count)
{
	const struct dirent *entry;
	size_t room = *count;
	struct path path;
	DIR *listing;
	int fd, err;

	snprintf(path.text, sizeof(path.text), "%s/%02x", name, folder);
	fd = openat(dir_fd, path.text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (fd < 0)
		return errno == ENOENT ? 0 : -errno;
	listing = fdopendir(fd);
	if (!listing) {
		close(fd);
		return -ENOMEM;
	}
	for (errno = 0; (entry = readdir(listing)); errno = 0) {
		char *end;
		const uint64_t ino = strtoull(entry->d_name, &end, 16);

		if (*end || object_folder(ino) != folder)
			continue;
		if (*count == room)
			*inos = xrealloc(*inos, (room = 2 * room + 64) * sizeof(ino));
		(*inos)[(*count)++] = ino;
	}
	err = -errno;
	closedir(listing);
	return err;
}

int objects_list(int dir_fd, const char *name, unsigned int folder, uint64_t **inos, size_t *count)
{
	size_t found = 0;
	int err;

	*inos = NULL;
	*count = 0;
	err = list_folder(dir_fd, name ? name : DATA_FOLDER, folder, inos, &found);
	if (!err && !name)
		err = list_folder(dir_fd, SUMS_FOLDER, folder, inos, &found);
	if (found)
		qsort(*inos, found, sizeof(**inos), by_number);
	for (size_t i = 0; i < found; i++)
		if (!*count || (*inos)[*count - 1] != (*inos)[i])
			(*inos)[(*count)++] = (*inos)[i];
	return err;
}
