/*
 * Evicted data is read from the backing directory whatever its mode on the mount, and a plain user's daemon has only
 * the owner's rights. So the right to read and to search is lent to the owner there until the job ends: a revision's
 * stamp then has it, and what the revision was given does not.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "staging/writeback/oplog_pack.h"
#include "staging/writeback/pass.h"

struct mode_loan {
	struct backing_dentry name;
	struct applied_attrs applied;
	size_t path_len;
};

uint32_t mode_for_now(uint32_t mode)
{
	const uint32_t needed = S_ISDIR(mode) ? S_IRUSR | S_IXUSR : S_ISREG(mode) ? S_IRUSR : 0;

	return (mode & needed) == needed || !geteuid() ? mode : mode | needed;
}

static struct queued_op setting(const struct backing_dentry *name, const struct applied_attrs *applied)
{
	return (struct queued_op){
		.record = { .kind = NSOP_SETATTR, .flags = NSOP_MODE, .to = *name, .applied = *applied }
	};
}

void modes_lend(uint64_t ino)
{
	struct revision revision;
	struct queued_op queued;
	struct backing_dentry name;

	if (!revision_latest(ino, &revision) || mode_for_now(revision.stamp.mode) == revision.stamp.mode ||
	    revision.stamp.uid != geteuid() || !index_revision_name(ino, revision.number, &name))
		return;
	queued = setting(&name, &revision.applied);
	oplog_run_now(&queued);
}

/* Steps on from `*at`, which is zeroed at first. */
static bool next_loan(struct revision *at, struct backing_dentry *name)
{
	uint64_t numbers[3] = { at->ino, at->number + 1ULL, 0 };
	struct db_bytes value;

	for (pass_yield(); index_seek(KEY_REVISION, numbers, &value); numbers[1]++) {
		*name = (struct backing_dentry){ .ino = ROOT_INO, .type = S_IFDIR, .name.text = "." };
		if (revision_get(numbers[0], (uint32_t)numbers[1], at) &&
		    at->stamp.mode & mode_for_now(at->applied.mode) & ~at->applied.mode &&
		    (at->ino == ROOT_INO || index_revision_name(at->ino, at->number, name)))
			return true;
		pass_yield();
	}
	return false;
}

bool modes_are_lent(void)
{
	struct revision revision = { 0 };
	struct backing_dentry name;

	return geteuid() && next_loan(&revision, &name);
}

static int by_longest_path(const void *a, const void *b)
{
	const size_t left = ((const struct mode_loan *)a)->path_len, right = ((const struct mode_loan *)b)->path_len;

	return (left < right) - (left > right);
}

/* What has failed below a directory can be tried again only while that can be searched. */
static bool would_shut_out(const struct queued_op *queued)
{
	const struct flush_pass *pass = queued->arg;

	return pass->failed && !pass->discards && S_ISDIR(queued->record.to.type) &&
	       !(queued->record.applied.mode & S_IXUSR);
}

static void on_taken_back(const struct queued_op *queued, int err)
{
	char *path = err && err != -E_CHANGED && err != -EAGAIN ? oplog_path_at(&queued->record.to) : NULL;

	if (path)
		pass_error(queued->arg, "cannot set the mode of", path, err);
	free(path);
}

void modes_take_back(struct flush_pass *pass)
{
	struct revision revision = { 0 };
	struct mode_loan *loans = NULL;
	size_t count = 0;
	struct backing_dentry name;

	while (geteuid() && next_loan(&revision, &name)) {
		char *path = oplog_path_at(&name);

		loans = array_grow(loans, count, sizeof(*loans));
		if (path)
			loans[count++] = (struct mode_loan){ name, revision.applied, strlen(path) };
		free(path);
	}
	pass_sort(loans, count, sizeof(*loans), by_longest_path);
	for (size_t i = 0; i < count; i++, pass_yield()) {
		struct queued_op queued = setting(&loans[i].name, &loans[i].applied);

		queued.exact_mode = true;
		queued.done = on_taken_back;
		queued.is_held = would_shut_out;
		queued.arg = pass;
		if (!would_shut_out(&queued))
			oplog_queue(&queued);
	}
	oplog_run_queued();
	free(loans);
}
