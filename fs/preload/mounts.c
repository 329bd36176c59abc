/*
 * Looks a file's device up in /proc/self/mountinfo. Device numbers are used again after an unmount, so an answer is
 * kept for a second at most. A wrong answer costs time only: the daemon alone can give a grant.
 */
#include "fs/preload/mounts.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "fs/preload/system.h"

#define NR_ANSWERS 16
#define DEVICE_FIELD 2

/* Each is one word, so that it needs no lock: the second, the minor number, and in the lowest bit the answer. */
static _Atomic uint64_t answers[NR_ANSWERS];

/* Lines have no limit, so they are read a byte at a time, and only the start of each word is kept. */
struct scan {
	uint32_t minor;
	char word[16];
	unsigned len, field;
	bool is_device, after_dash;
	bool done, ours;
};

static bool names_device(const char *word, uint32_t minor)
{
	uint64_t number = 0;

	if (word[0] != '0' || word[1] != ':')
		return false;
	for (word += 2; *word; word++)
		number = number * 10 + (uint64_t)(*word - '0');
	return number == minor;
}

static void take_word(struct scan *scan)
{
	if (scan->field == DEVICE_FIELD) {
		scan->is_device = names_device(scan->word, scan->minor);
	} else if (scan->is_device && scan->after_dash) {
		scan->ours = strcmp(scan->word, "fuse.stagefs") == 0;
		scan->done = true;
	}
	scan->after_dash = strcmp(scan->word, "-") == 0;
}

static void take_byte(struct scan *scan, char byte)
{
	if (byte != ' ' && byte != '\n') {
		if (scan->len < sizeof(scan->word) - 1)
			scan->word[scan->len++] = byte;
		return;
	}
	scan->word[scan->len] = '\0';
	take_word(scan);
	scan->len = 0;
	scan->field = byte == ' ' ? scan->field + 1 : 0;
}

static bool is_listed(uint32_t minor)
{
	long len, fd = SYS(openat, AT_FDCWD, "/proc/self/mountinfo", O_RDONLY | O_CLOEXEC);
	struct scan scan = { .minor = minor };
	char bytes[1024] = "";

	if (fd < 0)
		return false;
	while (!scan.done && (len = SYS(read, fd, bytes, sizeof(bytes))) > 0)
		for (long i = 0; i < len && !scan.done; i++)
			take_byte(&scan, bytes[i]);
	SYS(close, fd);
	return scan.ours;
}

static bool is_ours(uint32_t minor)
{
	_Atomic uint64_t *kept = &answers[minor % NR_ANSWERS];
	uint64_t question, answer = atomic_load(kept);
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	question = (uint64_t)now.tv_sec << 32 | minor << 1;
	if ((answer & ~1ULL) != question) {
		answer = question | is_listed(minor);
		atomic_store(kept, answer);
	}
	return answer & 1;
}

int64_t mounts_file_size(int fd)
{
	struct statx info;

	/* A file system without a block device has major number 0. */
	if (!system_stat(fd, &info) || !S_ISREG(info.stx_mode) || info.stx_dev_major || !is_ours(info.stx_dev_minor))
		return -1;
	return (int64_t)info.stx_size;
}
