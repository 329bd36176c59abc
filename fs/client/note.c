#include "fs/client/note.h"

#include "fs/base/filetime.h"
#include "fs/proto/local.h"

void grant_notice_writes(struct open_file *file)
{
	for (uint32_t disk = 0; file->grants && file->is_writer && disk < job.nr_disks; disk++) {
		struct granted *granted = &file->grants->disks[disk];
		struct object_rep now;

		if (!granted->written || lend_stat(granted->lent, &now) || !lend_shows_write(&now, granted->seen_ns))
			continue;
		granted->seen_ns = now.written_ns;
		file->written_ns = MAX(file->written_ns + 1, filetime_of_write(now.written_ns));
	}
}

uint64_t grant_written_length(const struct open_file *file)
{
	uint64_t length = 0;

	for (uint32_t disk = 0; file->grants && disk < job.nr_disks; disk++) {
		struct object_rep now;

		if (file->grants->disks[disk].written && !lend_stat(file->grants->disks[disk].lent, &now))
			length = MAX(length, now.length);
	}
	return length;
}

struct note_req note_take(uint64_t ino)
{
	struct open_file *file = open_file_find(ino);

	if (file)
		grant_notice_writes(file);
	return (struct note_req){ ino, file && file->written_ns != file->noted_ns ? file->written_ns : 0 };
}

void note_delivered(const struct note_req *note)
{
	struct open_file *file = note->written_ns ? open_file_find(note->ino) : NULL;

	if (!file)
		return;
	file->noted_ns = note->written_ns;
	filetime_catch_up(note->written_ns);
}
