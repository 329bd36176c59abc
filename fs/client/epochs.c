#include "fs/client/epochs.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fs/client/open_file.h"
#include "fs/proto/local.h"

static _Atomic uint32_t *epochs;
static struct grant_file epochs_file;

/* The kernel treats the word as a robust mutex that this thread holds. The daemon has no others. */
static void mark_until_death(_Atomic uint32_t *word)
{
	static struct robust_list_head head;
	static struct robust_list entry = { &head.list };

	head.list.next = &entry;
	head.futex_offset = (long)((uintptr_t)word - (uintptr_t)&entry);
	syscall(SYS_set_robust_list, &head, sizeof(head));
}

static bool map_epochs(void)
{
	const uint32_t thread = (uint32_t)syscall(SYS_gettid);
	void *words = MAP_FAILED;
	int fd;

	if ((size_t)snprintf(epochs_file.path, GRANT_PATH_BYTES, "%s/epochs", job.disk_paths[0]) >= GRANT_PATH_BYTES)
		return false;
	fd = open(epochs_file.path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
	if (fd < 0)
		return false;
	if (!posix_fallocate(fd, 0, GRANT_EPOCHS_BYTES) && grant_identify(fd, &epochs_file) &&
	    pwrite(fd, &thread, sizeof(thread), GRANT_DAEMON_WORD * sizeof(thread)) == sizeof(thread))
		words = mmap(NULL, GRANT_EPOCHS_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	close(fd);
	if (words == MAP_FAILED)
		return false;
	epochs = words;
	/* So that reading them never needs the disk. */
	mlock(words, GRANT_EPOCHS_BYTES);
	mark_until_death(&epochs[GRANT_DAEMON_WORD]);
	return true;
}

static uint32_t epoch_index(uint64_t ino)
{
	return table_hash(ino, 0) % GRANT_NR_EPOCHS;
}

/* The kernel does the addition, and so a failing disk gives an error where a store of ours would raise SIGBUS. */
static void raise_epoch(uint32_t index)
{
	if (syscall(SYS_futex, &epochs[index], FUTEX_WAKE_OP_PRIVATE, 0, NULL, &epochs[index],
		    FUTEX_OP(FUTEX_OP_ADD, 1, FUTEX_OP_CMP_EQ, 0)) < 0)
		disk_failed(0, -EIO);
}

void grant_revoke(uint64_t ino)
{
	/* Also without a grant, since processes remember refusals too. */
	if (epochs && open_file_find(ino))
		raise_epoch(epoch_index(ino));
}

bool epochs_describe(uint64_t ino, struct grant *grant)
{
	if (!epochs && !map_epochs())
		return false;
	grant->epochs = epochs_file;
	grant->daemon = epochs[GRANT_DAEMON_WORD];
	grant->epoch_index = epoch_index(ino);
	grant->epoch = epochs[grant->epoch_index];
	return true;
}
