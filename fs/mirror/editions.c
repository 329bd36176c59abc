#include "fs/mirror/editions.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "fs/cluster/job.h"
#include "fs/db/journal_file.h"
#include "fs/fsck/scan.h"
#include "fs/loop/loop.h"

static struct {
	int fd;
	struct editions said;
	struct mutex writing;
} own = { .fd = -1 };

/* A quarter of the job away from both the node and its partner, and then its neighbours. */
size_t witnesses_of(uint32_t node, uint32_t nr_nodes, uint32_t witnesses[MAX_WITNESSES])
{
	const uint32_t distances[] = { nr_nodes / 4, nr_nodes - nr_nodes / 4, 1, nr_nodes - 1, 2, 3 };
	size_t count = 0;

	for (size_t i = 0; i < ARRAY_SIZE(distances) && count < MAX_WITNESSES; i++) {
		const uint32_t other = (node + distances[i]) % nr_nodes;
		bool is_new = other != node && other != partner_of(node, nr_nodes);

		for (size_t k = 0; k < count; k++)
			is_new &= witnesses[k] != other;
		if (is_new)
			witnesses[count++] = other;
	}
	return count;
}

static uint64_t sum_of(const struct editions *editions)
{
	return journal_sum(0, editions, offsetof(struct editions, sum));
}

static int read_from(int fd, struct editions *editions)
{
	const ssize_t len = pread(fd, editions, sizeof(*editions), 0);
	const int err = len < 0 ? -errno : len == sizeof(*editions) && editions->sum == sum_of(editions) ? 0 : -EUCLEAN;

	if (err)
		*editions = (struct editions){ 0 };
	return err;
}

int editions_read(int dir_fd, struct editions *editions)
{
	const int fd = store_open_file(dir_fd, EDITIONS_FILE, 0);
	int err = fd < 0 ? fd : read_from(fd, editions);

	/* The daemon may have been in the middle of writing it. */
	if (err == -EUCLEAN)
		err = read_from(fd, editions);
	if (fd >= 0)
		close(fd);
	return err;
}

uint64_t editions_floor(const struct editions *editions, uint32_t node)
{
	for (size_t i = 0; i < ARRAY_SIZE(editions->floors); i++)
		if (editions->floors[i].node == node && editions->floors[i].floor)
			return editions->floors[i].floor;
	return 0;
}

enum copy_verdict editions_judge(uint32_t node, uint32_t nr_nodes,
				 const struct editions *(*of)(void *arg, uint32_t node), void *arg)
{
	const struct editions *partner = of(arg, partner_of(node, nr_nodes));
	const uint64_t edition = partner ? partner->copy : 0;
	uint32_t witnesses[MAX_WITNESSES];
	const size_t count = witnesses_of(node, nr_nodes, witnesses);
	bool is_witnessed = !count;

	if (!partner)
		return COPY_UNSURE;
	if (!edition || edition < editions_floor(partner, node))
		return COPY_BEHIND;
	for (size_t i = 0; i < count; i++) {
		const struct editions *witness = of(arg, witnesses[i]);

		if (witness && edition < editions_floor(witness, node))
			return COPY_BEHIND;
		is_witnessed |= witness != NULL;
	}
	return is_witnessed ? COPY_CURRENT : COPY_UNSURE;
}

/* In place, so that a full disk takes it. */
static int write_own(void)
{
	struct editions editions;
	int err;

	mutex_lock(&own.writing);
	editions = own.said;
	editions.sum = sum_of(&editions);
	blocking_begin(BLOCKING_LONG);
	errno = ENOSPC;
	err = pwrite(own.fd, &editions, sizeof(editions), 0) != sizeof(editions) || fdatasync(own.fd) ? -errno : 0;
	blocking_end();
	mutex_unlock(&own.writing);
	return err;
}

int editions_open(void)
{
	char *path = xasprintf("%s/" EDITIONS_FILE, job.store_path);

	own.fd = journal_open(AT_FDCWD, path, O_RDWR | O_CREAT | O_NOFOLLOW);
	free(path);
	if (own.fd < 0)
		return own.fd;
	return read_from(own.fd, &own.said) ? write_own() : 0;
}

int editions_set_copy(uint64_t edition)
{
	own.said.copy = edition;
	return write_own();
}

static bool is_told_by(uint32_t node)
{
	uint32_t witnesses[MAX_WITNESSES];
	bool is_told = partner_of(node, job.nr_nodes) == job.self;

	for (size_t i = witnesses_of(node, job.nr_nodes, witnesses); i--;)
		is_told |= witnesses[i] == job.self;
	return node < job.nr_nodes && is_told;
}

int editions_raise_floor(uint32_t node, uint64_t floor)
{
	for (size_t i = 0; i < ARRAY_SIZE(own.said.floors) && is_told_by(node); i++) {
		struct edition_floor *row = &own.said.floors[i];

		if (!row->floor || row->node == node) {
			*row = (struct edition_floor){ node, MAX(row->floor, floor) };
			return write_own();
		}
	}
	return -EINVAL;
}
