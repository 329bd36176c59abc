#include "fs/fuse/maps.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "fs/base/proc.h"
#include "fs/client/caller.h"
#include "fs/client/handle.h"
#include "fs/cluster/job.h"
#include "fs/loop/loop.h"

/* Of an entry in /proc/PID/pagemap. */
#define PAGE_PRESENT (1ULL << 63)
#define PAGE_OF_FILE (1ULL << 61)

/* A struct iovec of another process. */
struct buffer {
	unsigned long address, len;
};

/* A read call, of which a request may be only a piece. */
struct reading {
	struct buffer *buffers;
	size_t nr_buffers;
	int64_t offset; /* -1 for the descriptor's */
	struct mapped *maps;
	size_t nr_maps;
};

/* A line of /proc/PID/maps: START-END RIGHTS OFFSET MAJOR:MINOR INODE PATH. */
static bool parse_mapping(char *line, const struct statx *mount, struct mapped *mapped)
{
	mapped->start = strtoull(line, &line, 16);
	mapped->end = strtoull(line + 1, &line, 16);
	if (strlen(line) < strlen(" rw-s") || line[2] != 'w' || line[4] != 's')
		return false;
	mapped->offset = strtoull(line + strlen(" rw-s"), &line, 16);
	if (strtoul(line, &line, 16) != mount->stx_dev_major || strtoul(line + 1, &line, 16) != mount->stx_dev_minor)
		return false;
	mapped->ino = strtoull(line, NULL, 10);
	return true;
}

struct mapped *maps_list(pid_t pid, size_t *count)
{
	char *path = xasprintf("/proc/%d/maps", (int)pid), *line = NULL;
	struct mapped *list = NULL, mapped;
	struct statx mount;
	size_t size = 0;
	FILE *maps;

	*count = 0;
	blocking_begin(BLOCKING_LONG);
	/* With these flags the kernel asks the daemon nothing. */
	maps = statx(AT_FDCWD, job.root_path, AT_STATX_DONT_SYNC, 0, &mount) ? NULL : fopen(path, "re");
	while (maps && getline(&line, &size, maps) > 0) {
		if (parse_mapping(line, &mount, &mapped)) {
			list = xrealloc(list, (*count + 1) * sizeof(*list));
			list[(*count)++] = mapped;
		}
	}
	if (maps)
		fclose(maps);
	blocking_end();
	free(line);
	free(path);
	return list;
}

static bool read_at(pid_t thread, const char *name, void *data, size_t len, uint64_t offset)
{
	char path[64];
	bool done;
	int fd;

	snprintf(path, sizeof(path), "/proc/%d/%s", (int)thread, name);
	/* It takes the lock on the process's memory, whose holder may be waiting for us. */
	blocking_begin(BLOCKING_LONG);
	fd = open(path, O_RDONLY | O_CLOEXEC);
	done = fd >= 0 && pread(fd, data, len, (off_t)offset) == (ssize_t)len;
	if (fd >= 0)
		close(fd);
	blocking_end();
	return done;
}

static bool find_buffers(pid_t thread, const struct system_call *call, struct reading *reading)
{
	const bool is_single = call->number == SYS_read || call->number == SYS_pread64;
	const bool is_placed = call->number == SYS_pread64 || call->number == SYS_preadv || call->number == SYS_preadv2;

	if (!is_single && ((!is_placed && call->number != SYS_readv) || call->arguments[2] > IOV_MAX))
		return false;
	reading->offset = is_placed ? (int64_t)call->arguments[3] : -1;
	reading->nr_buffers = is_single ? 1 : call->arguments[2];
	reading->buffers = xcalloc(reading->nr_buffers + 1, sizeof(struct buffer));
	reading->buffers[0] = (struct buffer){ call->arguments[1], call->arguments[2] };
	return is_single || read_at(thread, "mem", reading->buffers, reading->nr_buffers * sizeof(struct buffer),
				    call->arguments[1]);
}

/* Far quicker than a list of the mappings, and true of most reads. */
static bool is_private_memory(pid_t thread, const struct reading *reading)
{
	uint64_t page;

	return reading->nr_buffers == 1 &&
	       read_at(thread, "pagemap", &page, sizeof(page),
		       reading->buffers[0].address / (unsigned long)getpagesize() * sizeof(page)) &&
	       (page & (PAGE_PRESENT | PAGE_OF_FILE)) == PAGE_PRESENT;
}

/* False if the call is on another file: the request is then an asynchronous one. */
static bool find_offset(pid_t thread, unsigned long fd, uint64_t ino, struct reading *reading)
{
	char name[32], link[64], text[256];
	struct statx file;
	bool is_same;

	snprintf(name, sizeof(name), "fdinfo/%d", (int)fd);
	snprintf(link, sizeof(link), "/proc/%d/fd/%d", (int)thread, (int)fd);
	blocking_begin(BLOCKING_LONG);
	/* fdinfo has the inode's number only from Linux 5.14 on. */
	is_same = !statx(AT_FDCWD, link, AT_STATX_DONT_SYNC, STATX_INO, &file) && file.stx_ino == ino &&
		  proc_read(thread, name, text, sizeof(text));
	blocking_end();
	if (!is_same)
		return false;
	if (reading->offset < 0)
		reading->offset = strtoll(text + strlen("pos:"), NULL, 10);
	return true;
}

static int store_at(const struct reading *reading, const char *data, uint64_t len, uint64_t address)
{
	int err = 0;

	for (size_t i = 0; i < reading->nr_maps && !err; i++) {
		const struct mapped *map = &reading->maps[i];
		const uint64_t first = MAX(address, map->start), end = MIN(address + len, map->end);

		if (first < end)
			err = vfs_store_for_mapping(map->ino, data + (first - address), end - first,
						    map->offset + (first - map->start));
	}
	return err;
}

static int store_piece(const struct reading *reading, const char *data, uint64_t len, uint64_t offset)
{
	uint64_t at = (uint64_t)reading->offset;
	int err = 0;

	for (size_t i = 0; i < reading->nr_buffers && !err; at += reading->buffers[i++].len) {
		const uint64_t first = MAX(offset, at), end = MIN(offset + len, at + reading->buffers[i].len);

		if (first < end)
			err = store_at(reading, data + (first - offset), end - first,
				       reading->buffers[i].address + (first - at));
	}
	return err;
}

int maps_take_read(pid_t thread, int flags, uint64_t ino, const struct loan *data, uint64_t offset)
{
	struct reading reading = { 0 };
	struct system_call call;
	int err = 0;

	/* A page that is pinned was given to the kernel, and so has a twin. Shorter words would split the offset. */
	if (!twins_exist() || sizeof(long) < sizeof(offset))
		return 0;
	call = caller_find_call(thread, flags);
	if (find_buffers(thread, &call, &reading) && !is_private_memory(thread, &reading) &&
	    find_offset(thread, call.arguments[0], ino, &reading))
		reading.maps = maps_list(thread, &reading.nr_maps);
	for (size_t i = 0; reading.maps && i < ARRAY_SIZE(data->len) && !err; offset += data->len[i++])
		err = store_piece(&reading, data->data[i], data->len[i], offset);
	free(reading.maps);
	free(reading.buffers);
	return err;
}
