#include "fs/db/journal_file.h"

#include <fcntl.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "fs/db/dbmap.h"
#include "fs/loop/loop.h"
#include "fs/loop/shortage.h"

#define PIECE_BYTES (128 * KIB)

void journal_add_bytes(struct journal_buffer *buffer, const void *data, size_t len)
{
	if (buffer->len + len > buffer->room) {
		buffer->room = 2 * (buffer->len + len);
		buffer->data = xrealloc(buffer->data, buffer->room);
	}
	if (len)
		memcpy(buffer->data + buffer->len, data, len);
	buffer->len += len;
}

void journal_add_change(struct journal_buffer *buffer, enum db_table table, struct db_bytes key,
			const struct db_bytes *value)
{
	const struct journal_entry entry = { value ? JOURNAL_PUT : JOURNAL_DELETE, table, (uint16_t)key.len,
					     value ? (uint32_t)value->len : 0 };

	journal_add_bytes(buffer, &entry, sizeof(entry));
	journal_add_bytes(buffer, key.data, key.len);
	if (value)
		journal_add_bytes(buffer, value->data, value->len);
}

int journal_add_records(struct journal_buffer *buffer, struct journal_copy *copy)
{
	for (; copy->table <= copy->last_table; copy->table++, copy->key_len = 0) {
		struct db_bytes key, value;
		int err = db_seek(copy->table, (struct db_bytes){ copy->key, copy->key_len }, &key, &value);

		for (; !err && buffer->len < PIECE_BYTES; err = db_next(copy->table, &key, &value))
			journal_add_change(buffer, copy->table, key, &value);
		if (!err)
			memcpy(copy->key, key.data, copy->key_len = MIN(key.len, sizeof(copy->key)));
		if (err != -ENOENT)
			return err ? err : 1;
	}
	journal_add_bytes(buffer, &(struct journal_entry){ .verb = JOURNAL_COPIED }, sizeof(struct journal_entry));
	return 0;
}

int journal_file_append(struct journal_file *file, const void *entries, size_t len)
{
	struct journal_batch head = { .bytes = len };
	const struct iovec pieces[] = { { &head, sizeof(head) }, { (void *)entries, len } };

	if (file->err || !len)
		return file->err;
	file->last_sum = head.sum = journal_sum(file->last_sum, entries, len);
	errno = ENOSPC;
	if (pwritev(file->fd, pieces, ARRAY_SIZE(pieces), (off_t)file->bytes) == (ssize_t)(sizeof(head) + len))
		file->bytes += sizeof(head) + len;
	else
		file->err = dbmap_error();
	return file->err;
}

/* After a failed flush the kernel takes the pages for clean, so the file is of no more use. */
int journal_file_flush(struct journal_file *file)
{
	const uint64_t bytes = file->bytes;
	int fd = file->fd, err;

	if (file->err || file->flushed_bytes == bytes)
		return file->err;
	blocking_begin(BLOCKING_LONG);
	err = fdatasync(fd) ? dbmap_error() : 0;
	blocking_end();
	file->flushed_bytes = bytes;
	file->err = file->err ? file->err : err;
	return err;
}

int journal_open(int dir_fd, const char *name, int flags)
{
	int fd;

	do {
		blocking_begin(BLOCKING_LONG);
		fd = openat(dir_fd, name, flags | O_CLOEXEC, 0600);
		fd = fd < 0 ? dbmap_error() : fd;
		blocking_end();
	} while (descriptors_make_room(fd));
	return descriptors_ran_out(fd) ? -EIO : fd;
}

int journal_file_create(struct journal_file *file, int dir_fd)
{
	int fd;

	blocking_begin(BLOCKING_LONG);
	unlinkat(dir_fd, JOURNAL_NEXT_FILE, 0);
	blocking_end();
	fd = journal_open(dir_fd, JOURNAL_NEXT_FILE, O_WRONLY | O_CREAT | O_EXCL);
	*file = (struct journal_file){ .fd = MAX(fd, -1), .err = MIN(fd, 0) };
	return file->err;
}

void journal_file_close(struct journal_file *file)
{
	const int fd = file->fd;

	*file = (struct journal_file)NO_JOURNAL_FILE;
	if (fd < 0)
		return;
	blocking_begin(BLOCKING_LONG);
	close(fd);
	blocking_end();
}
