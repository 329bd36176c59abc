#include "staging/writeback/in_place.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/crash.h"
#include "fs/client/vfs.h"
#include "staging/writeback/compare.h"

/* A file that has grown by more than this factor is copied: that costs little more, and never shows a part. */
#define MOST_GROWTH 8

/* Stored. Without a length, the file is being given the size `offset`. */
struct block_intent {
	uint64_t offset;
	uint32_t len, revision;
};

/* A file's latest revision, and the mount's file beside it. */
struct target {
	struct revision revision;
	struct backing_dentry name;
	struct outside_file outside;
	struct handle *handle;
	char *block;
};

static bool intent_get(uint64_t ino, struct block_intent *intent)
{
	const struct index_key key = index_key(KEY_IN_PLACE, ino, 0, 0);

	return !db_read(DB_BACKING, DB_BYTES(key), intent, sizeof(*intent));
}

/* One change, of the intent and the revision. NULL ends the one, and leaves the other alone. */
static int record(uint64_t ino, const struct block_intent *intent, const struct revision *revision)
{
	const struct index_key key = index_key(KEY_IN_PLACE, ino, 0, 0);
	const int err = index_begin();

	if (err)
		return err;
	if (intent)
		db_put(DB_BACKING, DB_BYTES(key), DB_BYTES(*intent));
	else
		db_delete(DB_BACKING, DB_BYTES(key));
	if (revision)
		revision_put(revision);
	return db_commit();
}

bool in_place_is_under_way(uint64_t ino, uint64_t *size)
{
	struct block_intent intent;

	if (!intent_get(ino, &intent))
		return false;
	*size = intent.len ? *size : MIN(*size, intent.offset);
	return true;
}

/* -E_CHANGED if the file has no revision with a name. The caller closes it in any case. */
static int target_open(struct target *target, uint64_t ino)
{
	*target = (struct target){ .outside.ino = ino };
	if (!revision_latest(ino, &target->revision) ||
	    !index_revision_name(ino, target->revision.number, &target->name) ||
	    !(target->outside.path = oplog_path_at(&target->name)))
		return -E_CHANGED;
	target->outside.revision = target->revision.number;
	target->outside.stamp = revision_expects(&target->revision);
	target->outside.is_as_recorded = true;
	return 0;
}

static void target_close(struct target *target)
{
	if (target->handle)
		vfs_close(target->handle);
	free((char *)target->outside.path);
	free(target->block);
}

/* Reads the mount's file into `block`. -E_CHANGED if it has been cut. */
static int read_mount(struct target *target, uint64_t offset, size_t len)
{
	const int err = target->handle ? 0 : vfs_open(FROM_DAEMON, target->outside.ino, O_RDONLY, &target->handle);
	ssize_t got;

	if (!target->block)
		target->block = xmalloc(CHUNK_BYTES);
	got = err ? err : vfs_read_in_passing(target->handle, target->block, len, offset);
	return got < 0 ? (int)got : (size_t)got == len ? 0 : -E_CHANGED;
}

/* A sum that can go on from any byte. */
static uint32_t sum_on(uint32_t sum, const char *data, size_t len)
{
	for (size_t i = 0; i < len; i++)
		sum = ((sum ^ (uint8_t)data[i]) + 1) * 16777619;
	return sum;
}

/* The sum of the mount's `len` bytes after those that both files have in common. */
static int sum_own_part(struct target *target, uint64_t len, uint32_t *sum)
{
	int err = 0;

	*sum = 0;
	for (uint64_t done = 0; done < len && !err; done += CHUNK_BYTES) {
		const size_t part = MIN(CHUNK_BYTES, len - done);

		err = read_mount(target, target->revision.stamp.size + done, part);
		*sum = err ? 0 : sum_on(*sum, target->block, part);
	}
	return err;
}

static uint64_t sent_bytes(const struct revision *revision)
{
	return revision->stamp.size + revision->shared.bytes;
}

/* Planning */

static bool may_change(struct flush_pass *pass, const struct dirty_inode *file, const struct target *target)
{
	const uint32_t unfit = REVISION_FRESH | REVISION_MISSING | REVISION_LOST | REVISION_YIELDS | REVISION_SEALED;

	if (target->revision.flags & unfit ||
	    (file->state.attr.mode | target->revision.stamp.mode) & (S_ISUID | S_ISGID))
		return false;
	for (struct revision at = { 0 }; revision_next(file->ino, &at);)
		if (at.flags & REVISION_GAPS)
			return false;
	return !dirty_name_is_excluded(pass, &target->name);
}

static bool has_unknown_links(const struct target *target, const struct stamp *found)
{
	uint32_t known = 0;

	for (struct backing_dentry at = { 0 }; known < found->nlink && index_next_name_of(target->revision.ino, &at);
	     pass_yield())
		known += at.revision == target->revision.number;
	return known < found->nlink;
}

static bool shuts_someone_out(const struct dirty_inode *file, const struct revision *revision)
{
	const struct applied_attrs *applied = &revision->applied;
	const struct attr *attr = &file->state.attr;

	return applied->mode & ~attr->mode & (S_IRWXG | S_IRWXO) || applied->uid != attr->uid ||
	       applied->gid != attr->gid || (attr->marks & MARK_ACL && applied->xattr_sum != file->state.xattr_sum);
}

/* Whether the mount's file is the other one with more at its end. 1, 0 or -errno. */
static int has_only_grown(const struct dirty_inode *file, struct target *target, const struct in_place *plan)
{
	const struct revision *revision = &target->revision;
	const uint64_t sent = sent_bytes(revision), size = plan->attr.size;
	uint32_t sum = 0;
	int same;

	if (size < sent || (size == sent && revision->version != VERSION_PARTIAL) ||
	    (file->state.flags & INODE_CUT && !(revision->flags & REVISION_LOG)))
		return 0;
	/* What was written at an offset would be wrong anywhere else. */
	if (plan->shares && !(file->state.flags & INODE_APPENDED) && !(revision->flags & REVISION_LOG))
		return 0;
	if (plan->shares && (size - revision->stamp.size > UINT32_MAX || shuts_someone_out(file, revision)))
		return 0;
	same = plan->is_checked ? 1 : compare_start(&target->outside, revision->stamp.size);
	if (same <= 0 || plan->is_checked)
		return same;
	same = sum_own_part(target, revision->shared.bytes, &sum);
	return same == -E_CHANGED ? 0 : same ? same : sum == revision->shared.sum;
}

static bool is_worth_appending(const struct revision *revision, const struct attr *attr)
{
	const uint64_t more = attr->size - MIN(attr->size, revision->stamp.size);

	return more <= CHUNK_BYTES || revision->flags & REVISION_LOG ||
	       (more / MOST_GROWTH <= revision->stamp.size && attr->used_bytes >= more);
}

/* A file that is opened again and again has a version only between two writers. */
static void describe_at_rest(struct dirty_inode *file)
{
	if (!file->busy || !file->state.attr.writers || changelog_hold(file->ino))
		return;
	dirty_describe(&file, 1);
	changelog_release(file->ino);
}

static int decide(struct dirty_inode *file, struct target *target, struct in_place *plan)
{
	const struct revision *revision = &target->revision;
	struct stat_query query = { .path = target->outside.path, .dir = target->name.dir };
	bool must;
	int grown;

	backing_stat(&query, 1, NSOP_PROBE);
	if (query.err || !(query.probed & NSOP_WRITABLE))
		return query.err == -EACCES ? 0 : query.err;
	plan->found = query.stamp;
	plan->shares = revision->shared.bytes || !stamp_unchanged(&target->outside.stamp, &query.stamp);
	if (plan->shares && !(stamp_extends(&query.stamp, &revision->stamp) && query.stamp.size > revision->stamp.size))
		return 0;
	target->outside.stamp = query.stamp;
	target->outside.is_as_recorded = !plan->shares;
	must = query.probed & NSOP_FIXED || has_unknown_links(target, &query.stamp);
	if (!plan->open_size)
		describe_at_rest(file);
	plan->attr = file->state.attr;
	plan->attr.size = plan->open_size ? plan->open_size : plan->attr.size;
	/* It has not come to rest. Unless it is to be replaced, it waits for a later pass. */
	if (!plan->open_size && plan->attr.writers && !plan->attr.resting) {
		const bool grows =
			revision->flags & REVISION_LOG || (file->state.appends && !(file->state.flags & INODE_CUT));

		plan->how = must || plan->shares || grows ? APPENDS : NOT_IN_PLACE;
		return 0;
	}
	grown = must || plan->shares || plan->open_size || is_worth_appending(revision, &plan->attr)
			? has_only_grown(file, target, plan)
			: 0;
	if (grown > 0)
		plan->how = APPENDS;
	else if (!grown && must && !plan->shares && !plan->open_size && !plan->attr.torn &&
		 !(revision->flags & REVISION_UNREAD))
		plan->how = OVERWRITES;
	return grown == -EACCES ? 0 : MIN(grown, 0);
}

void in_place_plan(struct flush_pass *pass, struct dirty_inode *file, struct in_place *plan)
{
	struct target target;

	plan->how = NOT_IN_PLACE;
	plan->err = intent_get(file->ino, &(struct block_intent){ 0 }) ? -EIO : 0;
	if (!target_open(&target, file->ino) && !plan->err &&
	    (plan->open_size || target.revision.version != file->state.attr.version) && may_change(pass, file, &target))
		plan->err = decide(file, &target, plan);
	target_close(&target);
}

/* Writing */

bool in_place_prepare(struct flush_pass *pass, struct dirty_inode *file, const struct in_place *plan)
{
	const uint32_t mode = file->state.attr.mode;
	struct backing_dentry name;
	struct revision revision;

	oplog_run_queued();
	if (!revision_latest(file->ino, &revision) || !index_revision_name(file->ino, revision.number, &name))
		return false;
	if (!plan->shares && (shuts_someone_out(file, &revision) ||
			      (!(revision.stamp.mode & S_IWUSR) && geteuid() && revision.stamp.uid == geteuid()))) {
		file->state.attr.mode = (mode & revision.applied.mode) | S_IWUSR;
		attrs_follow(pass, file, &name);
		file->state.attr.mode = mode;
		oplog_run_queued();
	}
	return file->status.outcome <= OPEN && !oplog_doubt();
}

/* Our bytes and someone else's now follow each other there, so it is no longer a copy of the mount's file. */
static void note_shared(struct target *target, const char *data, size_t len)
{
	target->revision.shared.bytes += (uint32_t)len;
	target->revision.shared.sum = sum_on(target->revision.shared.sum, data, len);
	target->revision.flags |= REVISION_THEIRS;
	target->outside.is_as_recorded = false;
	sums_forget(target->outside.ino);
}

static int write_block(struct target *target, uint32_t flags, uint64_t offset, char *data, size_t len)
{
	const uint64_t ino = target->outside.ino;
	const struct block_intent intent = { offset, (uint32_t)len, target->outside.revision };
	struct nsop op = { .kind = NSOP_WRITE, .flags = flags, .offset = offset, .data_len = (uint32_t)len };
	struct revision *revision = &target->revision;
	int recorded, err = pace.stopped ? -E_CHANGED : record(ino, &intent, NULL);

	if (err)
		return err;
	err = outside_run(&target->outside, &op, data);
	crash_point("backing-in-place");
	if (!revision_get(ino, intent.revision, revision))
		return -EIO;
	if (!op.result.mode) {
		/* If the worker may have written, the intent stays for in_place_recover(). */
		if (err == -E_CHANGED || (err != -E_WORKER && !op.source.mode))
			record(ino, NULL, NULL);
		return err;
	}
	revision->flags = (revision->flags & ~REVISION_THEIRS) | REVISION_CHANGED;
	revision->version =
		err && flags & NSOP_APPEND && op.result.size == op.source.size ? revision->version : VERSION_PARTIAL;
	if (!target->outside.is_as_recorded || (!err && flags & NSOP_APPEND && op.result.size != offset + len)) {
		note_shared(target, data, err ? 0 : len);
	} else {
		revision->stamp = op.result;
		target->outside.stamp = revision_expects(revision);
	}
	pace.written_bytes += err ? 0 : len;
	recorded = record(ino, NULL, revision);
	if (err || recorded)
		sums_forget(ino);
	return err ? err : recorded;
}

/* The job may have begun to write the file anew since it was compared. */
static int check_not_cut(struct dirty_inode *file, const struct target *target)
{
	struct inode_state state;
	char *name;

	if (target->revision.flags & REVISION_LOG)
		return 0;
	changelog_describe(&file->ino, 1, &state, &name);
	free(name);
	return state.err ? state.err : state.flags & INODE_CUT ? -E_CHANGED : 0;
}

/* Appends up to the end of a chunk. Its start is read too, which shows that the two files still fit together. */
static int append_some(struct dirty_inode *file, struct target *target, uint64_t size)
{
	const uint64_t sent = sent_bytes(&target->revision), chunk = sent / CHUNK_BYTES, start = chunk * CHUNK_BYTES;
	const size_t old = sent - start, len = MIN(CHUNK_BYTES, size - start);
	uint64_t sum = 0;
	int err = read_mount(target, start, len);

	if (!err && target->outside.is_as_recorded && !(err = outside_sum(&target->outside, chunk, old, &sum)) &&
	    sum != chunk_sum(target->block, old))
		err = -E_CHANGED;
	if (!err)
		err = check_not_cut(file, target);
	if (!err)
		err = write_block(target, NSOP_APPEND, sent, target->block + old, len - old);
	if (!err && target->outside.is_as_recorded)
		sums_remember(file->ino, target->outside.revision, chunk, chunk_sum(target->block, len));
	return err;
}

/* -E_CHANGED if the job has changed the file since it was described. */
static int check_unchanged(const struct attr *attr)
{
	struct found now;
	const int err = vfs_getattr_settled(attr->ino, &now);

	return err || (now.attr.version == attr->version && (!now.attr.writers || now.attr.resting)) ? err : -E_CHANGED;
}

/* Writes the chunks from `first` on that differ within the first `size` bytes. */
static int overwrite_range(struct target *target, const struct attr *attr, uint64_t first, uint64_t size)
{
	for (int64_t at = (int64_t)first;; at++) {
		size_t len;
		int err;

		at = compare_from(&target->outside, (uint64_t)at, size, false);
		if (at < 0 || (uint64_t)at >= chunks_for(size))
			return (int)MIN(at, 0);
		len = MIN(CHUNK_BYTES, size - (uint64_t)at * CHUNK_BYTES);
		err = read_mount(target, (uint64_t)at * CHUNK_BYTES, len);
		if (!err)
			err = check_unchanged(attr);
		if (!err)
			err = write_block(target, 0, (uint64_t)at * CHUNK_BYTES, target->block, len);
		if (err)
			return err;
		sums_remember(attr->ino, target->outside.revision, (uint64_t)at,
			      len < CHUNK_BYTES ? 0 : chunk_sum(target->block, len));
	}
}

/* What is new at the end comes first, so that a full quota shows before anything old is touched. */
static int overwrite(struct target *target, const struct attr *attr)
{
	const uint64_t old_end = MIN(chunks_for(target->revision.stamp.size), chunks_for(attr->size));
	int err = check_unchanged(attr);

	sums_remember(attr->ino, target->outside.revision, target->revision.stamp.size / CHUNK_BYTES, 0);
	if (!err)
		err = overwrite_range(target, attr, old_end, attr->size);
	if (!err)
		err = overwrite_range(target, attr, 0, MIN(old_end * CHUNK_BYTES, attr->size));
	if (!err)
		err = check_unchanged(attr);
	if (err || target->revision.stamp.size == attr->size)
		return err;
	sums_forget(attr->ino);
	return write_block(target, 0, attr->size, NULL, 0);
}

static int finish(const struct dirty_inode *file, struct target *target, const struct in_place *plan)
{
	struct revision *revision = &target->revision;

	if (!revision_get(file->ino, target->outside.revision, revision))
		return -EIO;
	revision->version = plan->open_size ? VERSION_PARTIAL : plan->attr.version;
	revision->flags &= ~(REVISION_LOG | REVISION_TORN);
	revision->flags |= plan->open_size ? REVISION_LOG : plan->attr.torn ? REVISION_TORN : 0;
	/* Its time is not ours to set. */
	if (revision->shared.bytes || (geteuid() && revision->stamp.uid != geteuid()))
		revision->applied.mtime_ns = plan->attr.mtime_ns;
	else
		revision->applied.mtime_ns = TIME_TOUCHED;
	return record(file->ino, NULL, revision);
}

int in_place_write(struct dirty_inode *file, struct in_place *plan)
{
	struct target target;
	int err = target_open(&target, file->ino);

	if (plan->shares) {
		target.outside.stamp = plan->found;
		target.outside.is_as_recorded = false;
	}
	if (!err && plan->how == OVERWRITES)
		err = overwrite(&target, &plan->attr);
	while (!err && sent_bytes(&target.revision) < plan->attr.size)
		err = append_some(file, &target, plan->attr.size);
	if (!err)
		err = sent_bytes(&target.revision) == plan->attr.size ? finish(file, &target, plan) : -E_CHANGED;
	target_close(&target);
	return err;
}

/* If the stores are lost meanwhile, a file that is half overwritten must not be all that is left. */
static int keep_whole(struct flush_pass *pass, uint64_t ino)
{
	struct target target;
	int err = target_open(&target, ino);

	if (!err)
		err = backup_by_copy(pass, &target.name, &target.outside);
	target_close(&target);
	return err;
}

void in_place_commit(struct flush_pass *pass, struct dirty_inode *file, struct in_place *plan)
{
	struct revision revision;
	int err = plan->attr.writers && !plan->attr.resting ? -EBUSY : 0;

	if (!err && !in_place_prepare(pass, file, plan))
		err = -E_CHANGED;
	if (!err && plan->how == OVERWRITES)
		err = keep_whole(pass, file->ino);
	if (!err)
		err = in_place_write(file, plan);
	if (!err) {
		file->version = plan->attr.version;
		pace.written_files++;
		return;
	}
	/* It may still be possible to replace it. */
	if ((err == -EACCES || err == -EPERM || err == -ETXTBSY) && plan->how == APPENDS &&
	    revision_latest(file->ino, &revision) && !revision_add_flags(file->ino, revision.number, REVISION_SEALED))
		err = -E_CHANGED;
	if (err == -EBUSY)
		commit_missed(pass, file, OPEN, 0);
	else
		commit_missed(pass, file, err == -E_CHANGED || err == -ESTALE ? AGAIN : FAILED, err);
	file->version = 0;
}

/* Recovery */

/* What a crash leaves of a block is the block, a beginning of it, or zeros. 1, 0 or -errno. */
static int holds_own_block(struct target *target, const struct block_intent *intent)
{
	const struct stamp *found = &target->outside.stamp, *before = &target->revision.stamp;
	struct nsop op = { .kind = NSOP_READ, .offset = intent->offset };
	char *theirs;
	int err;

	if (!intent->len || found->size < before->size || found->size > MAX(before->size, intent->offset + intent->len))
		return !intent->len && found->size == intent->offset;
	if (found->size <= intent->offset)
		return 0;
	op.data_len = (uint32_t)MIN(intent->len, found->size - intent->offset);
	theirs = xmalloc(op.data_len);
	err = read_mount(target, intent->offset, op.data_len);
	if (!err)
		err = outside_run(&target->outside, &op, theirs);
	for (size_t i = 0; !err && i < op.data_len; i++)
		err = theirs[i] && theirs[i] != target->block[i] ? -E_CHANGED : 0;
	free(theirs);
	return err == -E_CHANGED || err == -ESTALE ? 0 : err ? err : 1;
}

static void recover(uint64_t ino, const struct block_intent *intent)
{
	struct stat_query query = { 0 };
	struct target target;
	int ours = 0;

	sums_forget(ino);
	if (!target_open(&target, ino) && target.revision.number == intent->revision && !target.revision.shared.bytes) {
		query.path = target.outside.path;
		backing_stat(&query, 1, 0);
		ours = query.err;
		if (!ours && S_ISREG(query.stamp.mode) && query.stamp.ino == target.revision.stamp.ino &&
		    !stamp_unchanged(&target.outside.stamp, &query.stamp)) {
			target.outside.stamp = query.stamp;
			ours = holds_own_block(&target, intent);
		}
	}
	if (ours > 0 && revision_get(ino, intent->revision, &target.revision)) {
		target.revision.stamp = query.stamp;
		target.revision.version = VERSION_PARTIAL;
		target.revision.flags |= REVISION_CHANGED;
		record(ino, NULL, &target.revision);
	} else if (!ours || ours == -EACCES) {
		record(ino, NULL, NULL);
	}
	sums_forget(ino);
	target_close(&target);
}

void in_place_recover(void)
{
	struct block_intent intent;
	struct db_bytes value;

	for (uint64_t numbers[3] = { 0 }; index_seek(KEY_IN_PLACE, numbers, &value); numbers[0]++)
		if (intent_get(numbers[0], &intent))
			recover(numbers[0], &intent);
}
