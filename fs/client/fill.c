/* Writes the whole content of many new, small files: vfs_fill(). */

#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/client/growth.h"
#include "fs/client/locate.h"
#include "fs/client/pages.h"
#include "fs/client/secure.h"
#include "fs/cluster/counters.h"
#include "fs/proto/local.h"

/* Several fibers may each have a group's descriptors open. */
#define SHARE_OF_DESCRIPTORS 64

static void fill_group(struct fill *fills, size_t count)
{
	struct object_fill *objects = xcalloc(count, sizeof(*objects));

	for (size_t i = 0; i < count; i++) {
		struct located_range piece;

		if (fills[i].len && !locate_for_writing(fills[i].handle, 0, fills[i].len, &piece) &&
		    piece.node == job.self && piece.req.len == fills[i].len)
			objects[i] = (struct object_fill){ piece.req, fills[i].data, false };
	}
	objects_fill(objects, count);
	for (size_t i = 0; i < count; i++) {
		struct open_file *file = objects[i].done ? fills[i].handle->file : NULL;

		if (file)
			secure_later(file, volume_of(job.self, objects[i].req.disk));
		fills[i].done =
			file && !open_file_wrote(file, 0, fills[i].len, false) &&
			!growth_wrote(file, (struct extension){ fills[i].len, objects[i].req.generation, false });
		counters_piece(false, true, false, fills[i].done ? (int64_t)fills[i].len : 0);
	}
	free(objects);
}

void vfs_fill(struct fill *fills, size_t count)
{
	struct rlimit files = { 0 };
	size_t most;

	getrlimit(RLIMIT_NOFILE, &files);
	most = MAX(files.rlim_cur / SHARE_OF_DESCRIPTORS, 1);
	for (size_t at = 0; at < count; at += MIN(count - at, most))
		fill_group(fills + at, MIN(count - at, most));
}
