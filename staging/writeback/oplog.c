#include "staging/writeback/oplog.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/base/crash.h"
#include "staging/writeback/oplog_apply.h"
#include "staging/writeback/report.h"

_Static_assert(sizeof(struct oplog_record) == 640, "store format");

#define OPS_PER_CHANGE 8

static struct {
	struct queued_op queue[OPLOG_MAX_OPS];
	uint64_t victims[OPLOG_MAX_OPS]; /* the inodes that lose a name */
	size_t count;
	size_t nr_under_way; /* the first so many, which are in the database */
	size_t held_back;    /* of OPLOG_MAX_OPS. After a lost batch they start short, or the same one could be lost for
				ever. */
	bool moves_dir;
	int doubt;     /* why their outcome is unknown */
	int flush_err; /* since oplog_recover() */
	uint64_t clock, move_clock, nr_recovered;
	struct waitq ended;
} oplog;

static void note_unflushed(uint64_t dir)
{
	const struct index_key key = index_key(KEY_UNFLUSHED, dir, 0, 0);

	if (dir)
		db_put(DB_BACKING, DB_BYTES(key), (struct db_bytes){ "", 0 });
}

static int record_outcomes(const struct nsop *ops)
{
	int err = db_begin(DB_FREES);

	/* Backwards, so that those that are left after a crash are the first so many. */
	for (size_t i = oplog.nr_under_way; !err && i--;) {
		const struct index_key key = index_key(KEY_OPLOG, i, 0, 0);

		oplog_apply(&oplog.queue[i].record, &ops[i]);
		if (ops[i].flags & NSOP_UNFLUSHED) {
			note_unflushed(oplog.queue[i].record.from.dir);
			note_unflushed(oplog.queue[i].record.to.dir);
		}
		db_delete(DB_BACKING, DB_BYTES(key));
		if (i && i % OPS_PER_CHANGE == 0 && !(err = db_commit()))
			err = db_begin(DB_FREES);
	}
	return err ? err : db_commit();
}

static void begin_batch(size_t count)
{
	oplog.nr_under_way = count;
	for (size_t i = 0; i < count; i++)
		oplog.moves_dir |= oplog.queue[i].record.kind == NSOP_RENAME && S_ISDIR(oplog.queue[i].record.to.type);
	oplog.clock++;
	oplog.move_clock += oplog.moves_dir;
}

static void end_batch(int doubt)
{
	/* The database may have taken back what it was told. */
	if (doubt)
		index_forget_paths();
	oplog.doubt = doubt;
	oplog.clock++;
	oplog.move_clock += oplog.moves_dir;
	if (!doubt) {
		oplog.nr_under_way = 0;
		oplog.moves_dir = false;
	}
	waitq_wake_all(&oplog.ended);
}

static int record_intents(size_t count)
{
	int err = index_begin();

	for (size_t i = 0; i < count && !err; i++) {
		const struct index_key key = index_key(KEY_OPLOG, i, 0, 0);

		db_put(DB_BACKING, DB_BYTES(key), DB_BYTES(oplog.queue[i].record));
	}
	return err ? err : db_commit();
}

/* Does the first so many as fit in the buffer, and gives their results. Returns how many, or -errno. */
static int run_batch(struct worker_channel *channel, int *results)
{
	char *buffer = backing_io_buffer(channel);
	struct nsop *ops = (struct nsop *)(void *)buffer;
	const size_t most = OPLOG_MAX_OPS - oplog.held_back;
	size_t used = oplog.count * sizeof(*ops), count = 0;
	struct request request;
	int err;

	while (count < MIN(oplog.count, most) && oplog_pack(buffer, &used, &oplog.queue[count], &ops[count]))
		count++;
	if (!count) {
		results[0] = -ENAMETOOLONG;
		return 1;
	}
	err = record_intents(count);
	if (err)
		return err;
	begin_batch(count);
	crash_point("backing-before-ops");
	err = oplog_send(channel, count, used, &request);
	crash_point("backing-after-ops");
	if (!err)
		err = record_outcomes(ops);
	end_batch(err);
	oplog.held_back = OPLOG_MAX_OPS - (err ? 1 : MIN(2 * most, OPLOG_MAX_OPS));
	if (err)
		return err;
	report_lost(request.lost);
	report_progress();
	oplog.flush_err = -(int)request.next;
	for (size_t i = 0; i < count; i++)
		results[i] = ops[i].err ? ops[i].err : oplog.flush_err;
	return (int)count;
}

static void end_op(struct queued_op *queued, int err)
{
	if (queued->done)
		queued->done(queued, err);
	free(queued->data);
	queued->data = NULL;
}

void oplog_run_queued(void)
{
	while (oplog.count) {
		const int blocked = oplog.doubt ? oplog.doubt : oplog.flush_err;
		struct worker_channel *channel = NULL;
		int results[OPLOG_MAX_OPS] = { 0 }, done = blocked ? blocked : backing_io_begin(&channel);
		size_t left = 0;

		if (channel) {
			done = run_batch(channel, results);
			backing_io_end(channel);
		}
		for (size_t i = 0; i < oplog.count; i++) {
			struct queued_op *queued = &oplog.queue[i];
			const int err = done < 0 ? done : (int)i < done ? results[i] : -EAGAIN;

			if (err != -EAGAIN || !i || (queued->is_held && queued->is_held(queued))) {
				end_op(queued, err);
				continue;
			}
			oplog.victims[left] = oplog.victims[i];
			oplog.queue[left++] = *queued;
		}
		oplog.count = left;
	}
}

void oplog_queue(const struct queued_op *queued)
{
	struct backing_dentry victim = { 0 };

	if (oplog.count == OPLOG_MAX_OPS)
		oplog_run_queued();
	index_lookup(queued->record.to.dir, queued->record.to.name.text, &victim);
	oplog.victims[oplog.count] = victim.ino;
	oplog.queue[oplog.count] = *queued;
	if (!queued->record.mark)
		oplog.queue[oplog.count].record.mark = randombytes_random();
	oplog.count++;
}

static bool is_at(const struct backing_dentry *dentry, uint64_t dir, const char *name)
{
	return name && dentry->dir == dir && !strcmp(dentry->name.text, name);
}

void oplog_run_if_related(uint64_t ino, uint64_t dir, const char *name)
{
	struct backing_dentry there = { 0 };

	if (name && oplog.count)
		index_lookup(dir, name, &there);
	for (size_t i = 0; i < oplog.count; i++) {
		const struct oplog_record *record = &oplog.queue[i].record;
		const uint64_t target = record->to.ino, victim = oplog.victims[i];

		if (target == ino || target == dir || target == there.ino ||
		    (victim && (victim == ino || victim == there.ino)) || is_at(&record->from, dir, name) ||
		    is_at(&record->to, dir, name))
			oplog_run_queued();
	}
}

static void keep_result(const struct queued_op *queued, int err)
{
	*(int *)queued->arg = err;
}

int oplog_run_now(const struct queued_op *queued)
{
	struct queued_op alone = *queued;
	int err = 0;

	alone.done = keep_result;
	alone.arg = &err;
	oplog_run_queued();
	oplog_queue(&alone);
	oplog_run_queued();
	return err;
}

static int settle_doubt(struct worker_channel *channel)
{
	char *buffer = backing_io_buffer(channel);
	struct nsop *ops = (struct nsop *)(void *)buffer;
	size_t used = oplog.nr_under_way * sizeof(*ops);
	struct request request;
	int err;

	for (size_t i = 0; i < oplog.nr_under_way; i++) {
		if (!oplog_pack(buffer, &used, &oplog.queue[i], &ops[i]))
			return -ENAMETOOLONG;
		ops[i].flags |= NSOP_IN_DOUBT;
	}
	if (index_check())
		return -EIO;
	err = oplog_send(channel, oplog.nr_under_way, used, &request);
	for (size_t i = 0; i < oplog.nr_under_way && !err; i++) {
		err = ops[i].err == -ECANCELED ? 0 : ops[i].err;
		oplog.nr_recovered += !ops[i].err;
	}
	return err ? err : record_outcomes(ops);
}

static int flush_again(struct worker_channel *channel, uint64_t dir)
{
	const struct index_key key = index_key(KEY_UNFLUSHED, dir, 0, 0);
	char *buffer = backing_io_buffer(channel);
	struct nsop *op = (struct nsop *)(void *)buffer;
	size_t used = sizeof(*op);
	struct request request;
	int err = 0;

	*op = (struct nsop){ .kind = NSOP_FSYNC };
	op->to_at = oplog_put_path(buffer, &used, &(struct backing_dentry){ .dir = dir, .name.text = "." });
	if (op->to_at)
		err = oplog_send(channel, 1, used, &request);
	if (!err)
		err = op->err ? op->err : index_begin();
	if (err)
		return err;
	db_delete(DB_BACKING, DB_BYTES(key));
	return db_commit();
}

/* Returns how many there are, or -EIO. */
static int load_intents(void)
{
	int count = 0;

	for (; count < OPLOG_MAX_OPS; count++) {
		const struct index_key key = index_key(KEY_OPLOG, count, 0, 0);
		int err;

		oplog.queue[count] = (struct queued_op){ 0 };
		oplog.victims[count] = 0;
		err = db_read(DB_BACKING, DB_BYTES(key), &oplog.queue[count].record, sizeof(struct oplog_record));
		if (err)
			return err == -ENOENT ? count : err;
	}
	return count;
}

int oplog_recover(void)
{
	const int count = load_intents();
	uint64_t numbers[3] = { 0 };
	struct worker_channel *channel = NULL;
	struct db_bytes value;
	int err = 0;

	if (count < 0)
		return oplog.flush_err = count;
	if (count)
		begin_batch(count);
	if (count || index_seek(KEY_UNFLUSHED, numbers, &value))
		err = backing_io_begin(&channel);
	if (count) {
		err = err ? err : settle_doubt(channel);
		end_batch(err);
	}
	while (!err && index_seek(KEY_UNFLUSHED, numbers, &value))
		err = flush_again(channel, numbers[0]);
	if (channel)
		backing_io_end(channel);
	oplog.flush_err = err ? err : index_check();
	return oplog.flush_err;
}

int oplog_init(void)
{
	const int count = load_intents();

	if (count > 0) {
		begin_batch(count);
		end_batch(-EIO);
	}
	return MIN(count, 0);
}

uint64_t oplog_nr_recovered(void)
{
	return oplog.nr_recovered;
}

int oplog_doubt(void)
{
	return oplog.doubt;
}

char *oplog_busy_path(void)
{
	return oplog.count ? oplog_path_at(&oplog.queue[0].record.to) : NULL;
}

uint64_t oplog_move_clock(void)
{
	return oplog.move_clock;
}

bool oplog_affects(uint64_t ino)
{
	/* After a failure the queue is reused, so it no longer says what is in doubt. */
	if (oplog.moves_dir || (ino && oplog.doubt))
		return true;
	for (size_t i = 0; ino && i < oplog.nr_under_way; i++)
		if (oplog.queue[i].record.to.ino == ino || oplog.victims[i] == ino)
			return true;
	return false;
}

int oplog_wait(void)
{
	const uint64_t clock = oplog.clock;
	int64_t deadline_ns = NO_DEADLINE;

	while (oplog.nr_under_way && (oplog.doubt || oplog.clock == clock)) {
		if (oplog.doubt && deadline_ns == NO_DEADLINE)
			deadline_ns = awake_ns() + job.timeout_ns;
		if (waitq_wait(&oplog.ended, deadline_ns))
			return -EIO;
	}
	return 0;
}
