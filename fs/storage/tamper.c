#include "fs/storage/tamper.h"

#include <unistd.h>

#include "fs/client/handle.h"
#include "fs/storage/disk.h"
#include "fs/storage/object_index.h"
#include "fs/storage/write_error.h"

static int64_t started_ns = INT64_MAX;

static int64_t to_ns(struct statx_timestamp time)
{
	return timespec_to_ns((struct timespec){ time.tv_sec, time.tv_nsec });
}

static struct roster_entry entry_for(uint32_t disk, const struct statx *file)
{
	const int64_t born_ns = file->stx_mask & STATX_BTIME ? to_ns(file->stx_btime) : 0;
	struct roster_entry entry = { .length = file->stx_size };

	if (disk_has_steady_attrs(disk)) {
		entry.identity = (uint32_t)table_hash(file->stx_ino, (uint64_t)born_ns) | 1;
		entry.modified = (uint32_t)table_hash((uint64_t)to_ns(file->stx_mtime), 0) | 1;
	}
	return entry;
}

void tamper_note_found(uint32_t disk, uint64_t ino, const struct statx *file)
{
	*roster_find(disk, ino) = entry_for(disk, file);
}

/* By the daemon, or by a process that it has let in. */
static bool may_be_changing(const struct part *part)
{
	const struct open_file *file = part->nr_holds ? open_file_find(part->ino) : NULL;

	return part->nr_changing || part->is_stray || (file && file->nr_writable);
}

/* Users keep cleaners away with touch(1), which sets both times. */
static bool shows_a_write(const struct statx *file)
{
	return to_ns(file->stx_ctime) > started_ns && to_ns(file->stx_mtime) != to_ns(file->stx_atime);
}

uint64_t tamper_check(struct part *part, const struct statx *file)
{
	struct roster_entry *known = roster_find(part->disk, part->ino), now = entry_for(part->disk, file);

	if (!known || part->is_resizing)
		return now.length;
	if (!file->stx_nlink || (known->identity && known->identity != now.identity))
		flaw_tampered(part, "deleted or replaced");
	else if (now.length < known->length)
		tamper_found_short(part);
	else if (known->modified && known->modified != now.modified && shows_a_write(file) && !may_be_changing(part))
		flaw_tampered(part, "written to");
	now.length = MAX(now.length, known->length);
	*known = now;
	return now.length;
}

uint64_t tamper_least_length(const struct part *part)
{
	const struct roster_entry *known = roster_find(part->disk, part->ino);

	return known ? known->length : 0;
}

int tamper_found_short(struct part *part)
{
	flaw_tampered(part, "shortened");
	return -EIO;
}

/* Unlike fstat(), this does not make the next write take a fine-grained time, which costs it a journal entry. */
int tamper_check_length(struct part *part)
{
	const uint64_t least = tamper_least_length(part);
	const off_t length = least ? lseek(part->fd, 0, SEEK_END) : 0;

	return length >= 0 && (uint64_t)length < least ? tamper_found_short(part) : 0;
}

void tamper_begin_change(struct part *part)
{
	part->nr_changing++;
}

void tamper_end_change(struct part *part, uint64_t end)
{
	struct roster_entry *known = roster_find(part->disk, part->ino);

	part->nr_changing--;
	if (!known)
		return;
	known->length = MAX(known->length, end);
	known->modified = 0;
}

void tamper_begin_resize(struct part *part, uint64_t length)
{
	struct roster_entry *known = roster_find(part->disk, part->ino);

	if (known)
		known->length = MIN(known->length, length);
	part->is_resizing = true;
	tamper_begin_change(part);
}

void tamper_end_resize(struct part *part)
{
	part->is_resizing = false;
	tamper_end_change(part, 0);
}

void tamper_start(void)
{
	started_ns = realtime_ns();
}
