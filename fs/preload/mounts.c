/*
 * Looks a file's device up in /proc/self/mountinfo. Device numbers are used again after an unmount, so an answer is
 * kept for a second at most. A grant names a file for us to open, so only a mount of our own user counts.
 */
#include "fs/preload/mounts.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "fs/preload/system.h"

#define NR_ANSWERS 16
#define DEVICE_FIELD 2

/* Each is one word, so that it needs no lock: the second, the minor number, and in the lowest bit the answer. */
static _Atomic uint64_t answers[NR_ANSWERS];

/* Lines have no limit, so they are read a byte at a time, and only the start of each word is kept. */
struct mountinfo_parser {
	uint32_t minor;
	char word[32];
	unsigned len, field;
	bool is_device, after_dash, has_our_type;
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

static uint64_t take_number(const char **at)
{
	uint64_t number = 0;

	for (*at += strspn(*at, " "); **at >= '0' && **at <= '9'; ++*at)
		number = number * 10 + (uint64_t)(**at - '0');
	return number;
}

/* Who we are outside a container that calls us root. */
static uint64_t outer_user(void)
{
	long fd = SYS(openat, AT_FDCWD, "/proc/self/uid_map", O_RDONLY | O_CLOEXEC);
	char map[32] = "";
	const char *at = map;

	if (fd >= 0) {
		SYS(read, fd, map, sizeof(map) - 1);
		SYS(close, fd);
	}
	return take_number(&at) == geteuid() ? take_number(&at) : geteuid();
}

/* "rw,user_id=1000,...", which the kernel vouches for. */
static bool names_our_user(const char *options)
{
	const char *id = strstr(options, ",user_id=");
	uint64_t user;

	if (!id)
		return false;
	id += strlen(",user_id=");
	user = take_number(&id);
	return *id == ',' && (user == geteuid() || user == outer_user());
}

static void take_word(struct mountinfo_parser *scan)
{
	if (scan->field == DEVICE_FIELD) {
		scan->is_device = names_device(scan->word, scan->minor);
	} else if (scan->is_device && scan->after_dash) {
		scan->has_our_type = strcmp(scan->word, "fuse.stagefs") == 0;
		scan->done = !scan->has_our_type;
	}
	scan->after_dash = strcmp(scan->word, "-") == 0;
}

static void take_byte(struct mountinfo_parser *scan, char byte)
{
	if (byte != ' ' && byte != '\n') {
		if (scan->len < sizeof(scan->word) - 1)
			scan->word[scan->len++] = byte;
		return;
	}
	scan->word[scan->len] = '\0';
	take_word(scan);
	if (byte == '\n' && scan->has_our_type) {
		scan->ours = names_our_user(scan->word);
		scan->done = true;
	}
	scan->len = 0;
	scan->field = byte == ' ' ? scan->field + 1 : 0;
}

static bool is_listed(uint32_t minor)
{
	long len, fd = SYS(openat, AT_FDCWD, "/proc/self/mountinfo", O_RDONLY | O_CLOEXEC);
	struct mountinfo_parser scan = { .minor = minor };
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
