/* Packs logged operations and stat queries as the worker's namespace operations. */
#include <stdlib.h>
#include <string.h>

#include "staging/writeback/oplog_pack.h"

int oplog_send(struct worker_channel *channel, size_t count, size_t len, struct request *request)
{
	struct batch *batch = backing_io_batch(job.backing_path);
	int err;

	*request = (struct request){ .op = DO_NSOPS, .len = count, .data_in = (uint32_t)len };
	err = backing_io_run(channel, batch, request);
	batch_free(batch);
	return err;
}

/* Returns where it is in the buffer, or 0 if there is no room. */
static uint32_t put(char *buffer, size_t *used, const void *data, size_t len)
{
	if (len > BLOCK_BYTES - *used)
		return 0;
	memcpy(buffer + *used, data, len);
	*used += len;
	return (uint32_t)(*used - len);
}

static struct stamp stamp_of_dir(uint64_t dir)
{
	struct revision revision;

	return job.allow_other && dir && revision_get(dir, 0, &revision) ? revision.stamp : (struct stamp){ 0 };
}

/* Returns how many are answered, or -errno. */
static int stat_some(struct worker_channel *channel, struct stat_query *queries, size_t count, uint32_t flags)
{
	char *buffer = backing_io_buffer(channel);
	struct nsop *ops = (struct nsop *)(void *)buffer;
	size_t used = count * sizeof(*ops), packed = 0, done = 0;
	struct request request;
	int err;

	for (; packed < count && used < BLOCK_BYTES / 4; packed++) {
		ops[packed] = (struct nsop){ .kind = NSOP_STAT, .flags = flags };
		ops[packed].to_dir = stamp_of_dir(queries[packed].dir);
		ops[packed].to_at = put(buffer, &used, queries[packed].path, strlen(queries[packed].path) + 1);
	}
	err = oplog_send(channel, packed, used, &request);
	for (; !err && done < packed && (!done || ops[done].err != -E_NO_ROOM); done++) {
		const struct nsop *op = &ops[done];
		const size_t len = (size_t)op->data_len + op->xattrs_len;
		struct stat_query *query = &queries[done];

		*query = (struct stat_query){ .path = query->path, .stamp = op->result, .granted = op->granted };
		query->probed = op->flags & (NSOP_WRITABLE | NSOP_FIXED | NSOP_CLOSED_DIR);
		query->err = op->err == -E_NO_ROOM ? -E2BIG : op->err;
		if (!query->err && len && op->data_at + len <= BLOCK_BYTES) {
			query->data = memcpy(xmalloc(len), buffer + op->data_at, len);
			query->data_len = op->data_len;
			query->xattrs_len = op->xattrs_len;
		}
	}
	return err ? err : (int)done;
}

void backing_stat(struct stat_query *queries, size_t count, uint32_t flags)
{
	struct worker_channel *channel = NULL;
	int result = count ? backing_io_begin(&channel) : 0;
	size_t done = 0;

	while (result >= 0 && done < count) {
		result = stat_some(channel, queries + done, MIN(count - done, OPLOG_MAX_OPS), flags);
		done += MAX(result, 0);
	}
	for (; done < count; done++)
		queries[done] = (struct stat_query){ .path = queries[done].path, .err = result };
	if (channel)
		backing_io_end(channel);
}

static struct stamp stamp_at(const struct backing_dentry *where)
{
	struct revision revision;
	struct backing_dentry there = { .ino = ROOT_INO };

	if (where->dir && !index_lookup(where->dir, where->name.text, &there))
		return (struct stamp){ 0 };
	if (!revision_get(there.ino, there.revision, &revision) || !revision.stamp.mode)
		return (struct stamp){ .mode = there.type };
	return revision_expects(&revision);
}

char *oplog_path_at(const struct backing_dentry *where)
{
	return index_path(where->dir ? where->dir : ROOT_INO, where->name.text);
}

uint32_t oplog_put_path(char *buffer, size_t *used, const struct backing_dentry *where)
{
	char *path = oplog_path_at(where);
	const uint32_t at = path ? put(buffer, used, path, strlen(path) + 1) : 0;

	free(path);
	return at;
}

/* Of a file whose new revision is about to get its first name: the latest one that has had a name. */
static bool find_previous(const struct oplog_record *record, struct backing_dentry *previous)
{
	bool found = false;

	for (struct revision at = { 0 }; revision_next(record->to.ino, &at);) {
		struct backing_dentry name;

		if (at.flags & (REVISION_TEMP | REVISION_FRESH) || !index_revision_name(at.ino, at.number, &name))
			continue;
		*previous = name;
		found = true;
	}
	return found;
}

static struct stamp stamp_applied(const struct applied_attrs *applied, bool exact_mode)
{
	return (struct stamp){ .mtime_ns = applied->mtime_ns,
			       .mode = exact_mode ? applied->mode : mode_for_now(applied->mode),
			       .uid = applied->uid,
			       .gid = applied->gid,
			       .marks = (uint16_t)applied->marks };
}

/* Has a private revision get its permissions with its first name. Returns false if there is no room. */
static bool pack_previous(char *buffer, size_t *used, const struct oplog_record *record, struct nsop *op)
{
	struct revision ours, theirs;
	struct stamp now, before;
	struct backing_dentry previous;

	if (!record->from.dir || !revision_get(record->from.ino, record->from.revision, &ours) ||
	    !(ours.flags & REVISION_PRIVATE))
		return true;
	op->flags |= NSOP_MODE;
	op->wanted = stamp_applied(&ours.applied, false);
	if (!find_previous(record, &previous) || !revision_get(previous.ino, previous.revision, &theirs))
		return true;
	now = stamp_applied(&ours.applied, true);
	before = stamp_applied(&theirs.applied, true);
	op->flags |= stamp_permissions(&now) == stamp_permissions(&before) ? NSOP_IN_SYNC : 0;
	op->previous = stamp_at(&previous);
	op->previous_at = oplog_put_path(buffer, used, &previous);
	return op->previous_at;
}

static bool destroys_unread(const struct oplog_record *record)
{
	struct backing_dentry there;
	struct revision revision;

	return !name_is_hidden(record->to.name.text) && index_lookup(record->to.dir, record->to.name.text, &there) &&
	       revision_get(there.ino, there.revision, &revision) && revision.flags & REVISION_UNREAD &&
	       !(record->kind == NSOP_REMOVE && revision.flags & REVISION_NEWCOMER);
}

bool oplog_pack(char *buffer, size_t *used, const struct queued_op *queued, struct nsop *op)
{
	const struct oplog_record *record = &queued->record;

	*op = (struct nsop){ .kind = record->kind, .flags = record->flags, .mark = record->mark };
	op->flags |= destroys_unread(record) ? NSOP_FOREIGN : 0;
	op->target = stamp_at(&record->to);
	op->to_dir = stamp_of_dir(record->to.dir);
	op->from_dir = stamp_of_dir(record->from.dir);
	op->wanted = stamp_applied(&record->applied, queued->exact_mode);
	op->wanted.atime_ns = record->atime_ns;
	if (record->from.dir) {
		op->source = stamp_at(&record->from);
		op->from_at = oplog_put_path(buffer, used, &record->from);
	}
	op->to_at = oplog_put_path(buffer, used, &record->to);
	if (!pack_previous(buffer, used, record, op))
		return false;
	if (queued->data) {
		op->data_len = queued->data_len;
		op->xattrs_len = queued->xattrs_len;
		op->data_at = put(buffer, used, queued->data, (size_t)queued->data_len + queued->xattrs_len);
	}
	return op->to_at && (op->from_at || !record->from.dir) && (op->data_at || !queued->data);
}
