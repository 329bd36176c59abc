#include "fs/fsck/seal.h"

#include <fcntl.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

/* Stored, with the pages' sums after it. */
struct seal {
	uint8_t digest[crypto_generichash_BYTES_MIN]; /* of all that follows */
	struct db_head heads[2];
};

static void digest_of(const struct seal *seal, const uint64_t *sums, size_t sums_bytes, uint8_t *digest)
{
	crypto_generichash_state state;

	crypto_generichash_init(&state, NULL, 0, sizeof(seal->digest));
	crypto_generichash_update(&state, (const uint8_t *)seal->heads, sizeof(seal->heads));
	crypto_generichash_update(&state, (const uint8_t *)sums, sums_bytes);
	crypto_generichash_final(&state, digest, sizeof(seal->digest));
}

int seal_write(int dir_fd, const struct btree_file *db)
{
	struct seal seal = { .heads = { db->heads[0], db->heads[1] } };
	const struct iovec pieces[] = { { &seal, sizeof(seal) }, { db->sums, db->nr_pages * sizeof(*db->sums) } };
	int err = 0, fd = openat(dir_fd, SEAL_FILE, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600);

	if (fd < 0)
		return -errno;
	digest_of(&seal, db->sums, pieces[1].iov_len, seal.digest);
	errno = ENOSPC;
	if (writev(fd, pieces, ARRAY_SIZE(pieces)) != (ssize_t)(sizeof(seal) + pieces[1].iov_len) || fdatasync(fd))
		err = -errno;
	close(fd);
	if (err)
		unlinkat(dir_fd, SEAL_FILE, 0);
	return err;
}

static const struct db_head *newest(const struct seal *seal)
{
	return &seal->heads[seal->heads[1].txn > seal->heads[0].txn];
}

/* Returns the sums, or NULL if the seal itself is damaged. */
static uint64_t *read_seal(int fd, struct seal *seal)
{
	uint8_t digest[sizeof(seal->digest)];
	struct stat file;
	uint64_t *sums;
	size_t bytes;

	if (fstat(fd, &file) || !S_ISREG(file.st_mode) || read(fd, seal, sizeof(*seal)) != sizeof(*seal) ||
	    !btree_head_is_valid(newest(seal)))
		return NULL;
	bytes = (newest(seal)->last_page + 1) * sizeof(*sums);
	if ((uint64_t)file.st_size != sizeof(*seal) + bytes)
		return NULL;
	sums = xcalloc(bytes, 1);
	if (read(fd, sums, bytes) == (ssize_t)bytes) {
		digest_of(seal, sums, bytes, digest);
		if (!memcmp(digest, seal->digest, sizeof(digest)))
			return sums;
	}
	free(sums);
	return NULL;
}

/* A release that knows no seals leaves one in place. Unlike damage to a head's number, its changes move the root. */
static bool is_outdated(const struct seal *seal, const struct btree_file *db)
{
	size_t txn = newest(seal)->txn;

	for (size_t i = 0; i < 2; i++)
		if (db->heads[i].txn > txn &&
		    (db->heads[i].main.root != seal->heads[i].main.root || db->heads[!i].txn > txn))
			return true;
	return false;
}

bool seal_apply(int dir_fd, struct btree_file *db, bool *heads_match)
{
	int fd = openat(dir_fd, SEAL_FILE, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
	struct seal seal;
	uint64_t *sums;

	if (fd < 0)
		return false;
	sums = read_seal(fd, &seal);
	close(fd);
	if (!sums || is_outdated(&seal, db)) {
		free(sums);
		return false;
	}
	btree_use(db, newest(&seal));
	db->sums = sums;
	*heads_match = !memcmp(seal.heads, db->heads, sizeof(seal.heads));
	return true;
}
