#include "fs/storage/tamper.h"

#include <unistd.h>

#include "fs/storage/disk.h"
#include "fs/storage/object_index.h"
#include "fs/storage/write_error.h"

static int64_t started_ns = INT64_MAX;

/* By the daemon, or by a process that it has let in. */
static bool may_be_changing(const struct object *object)
{
	return object->nr_changing || object->is_stray || (object->nr_holds && local_client->is_writable(object->ino));
}

/* Users keep cleaners away with touch(1), which sets both times. */
static bool shows_a_write(const struct statx *file)
{
	return statx_time_ns(file->stx_ctime) > started_ns &&
	       statx_time_ns(file->stx_mtime) != statx_time_ns(file->stx_atime);
}

uint64_t tamper_check(struct object *object, const struct statx *file)
{
	struct object_index_entry *known = object_index_find(object->disk, object->ino),
				  now = object_index_describe(file, disk_has_steady_attrs(object->disk));

	if (!known || object->is_resizing)
		return now.length;
	if (!file->stx_nlink || (known->identity && known->identity != now.identity))
		write_error_tampered(object, "deleted or replaced");
	else if (now.length < known->length)
		tamper_found_short(object);
	else if (known->modified && known->modified != now.modified && shows_a_write(file) && !may_be_changing(object))
		write_error_tampered(object, "written to");
	now.length = MAX(now.length, known->length);
	*known = now;
	return now.length;
}

uint64_t tamper_least_length(const struct object *object)
{
	const struct object_index_entry *known = object_index_find(object->disk, object->ino);

	return known ? known->length : 0;
}

int tamper_found_short(struct object *object)
{
	write_error_tampered(object, "shortened");
	return -EIO;
}

/* Unlike fstat(), this does not make the next write take a fine-grained time, which costs it a journal entry. */
int tamper_check_length(struct object *object)
{
	const uint64_t least = tamper_least_length(object);
	const off_t length = least ? lseek(object->fd, 0, SEEK_END) : 0;

	return length >= 0 && (uint64_t)length < least ? tamper_found_short(object) : 0;
}

void tamper_begin_change(struct object *object)
{
	object->nr_changing++;
}

void tamper_end_change(struct object *object, uint64_t end)
{
	struct object_index_entry *known = object_index_find(object->disk, object->ino);

	object->nr_changing--;
	if (!known)
		return;
	known->length = MAX(known->length, end);
	known->modified = 0;
}

void tamper_begin_resize(struct object *object, uint64_t length)
{
	struct object_index_entry *known = object_index_find(object->disk, object->ino);

	if (known)
		known->length = MIN(known->length, length);
	object->is_resizing = true;
	tamper_begin_change(object);
}

void tamper_end_resize(struct object *object)
{
	object->is_resizing = false;
	tamper_end_change(object, 0);
}

void tamper_start(void)
{
	started_ns = realtime_ns();
}
