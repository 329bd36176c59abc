#include "fs/mirror/restore.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "fs/fsck/replay.h"

/* Of one change, with room for the largest record on top. */
#define CHANGE_BYTES (32 * KIB)
#define RECORD_OVERHEAD_BYTES 32

struct loading {
	size_t bytes; /* in the change that is open */
	int err;
};

static void end_change(struct loading *loading)
{
	if (loading->bytes)
		loading->err = db_commit();
	loading->bytes = 0;
}

static void load(void *arg, enum db_table table, struct db_bytes key, struct db_bytes value)
{
	struct loading *loading = arg;

	if (!loading->err && !loading->bytes)
		loading->err = db_begin(DB_GROWS);
	if (loading->err)
		return;
	db_put(table, key, value);
	loading->bytes += key.len + value.len + RECORD_OVERHEAD_BYTES;
	if (loading->bytes >= CHANGE_BYTES)
		end_change(loading);
}

int restore_records(const char *path, struct reason *why)
{
	const int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	struct loading loading = { 0 };
	bool is_whole;

	if (fd < 0)
		return reason_set(why, -errno, "cannot open %s: %s", path, strerror(errno));
	is_whole = journal_replay_second(fd, load, &loading);
	end_change(&loading);
	close(fd);
	if (!is_whole)
		return reason_set(why, -EUCLEAN,
				  "its second copy is damaged: the journal is missing, cut short or changed");
	return loading.err ? reason_set(why, loading.err, "cannot write its database: %s", strerror(-loading.err)) : 0;
}
