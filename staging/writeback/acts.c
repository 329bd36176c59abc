#include "staging/writeback/acts.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/base/crash.h"
#include "staging/writeback/acts_follow.h"
#include "staging/writeback/news.h"

_Static_assert(sizeof(struct act) == 640, "store format");

#define ACTS_PER_CHANGE 8

static struct {
	struct errand row[ROW_MOST];
	uint64_t victims[ROW_MOST]; /* the inodes that lose a name */
	size_t count;
	size_t nr_under_way; /* the first so many, which are in the database */
	size_t held_back;    /* of ROW_MOST. Rows start short after one was lost, lest the same be lost for ever. */
	bool moves_dir;
	int doubt;     /* why their outcome is unknown */
	int flush_err; /* since acts_recover() */
	uint64_t clock, move_clock, nr_recovered;
	struct waitq ended;
} acts;

static void note_unflushed(uint64_t dir)
{
	const struct shadow_key key = shadow_key(KEY_UNFLUSHED, dir, 0, 0);

	if (dir)
		db_put(DB_BACKING, DB_BYTES(key), (struct db_bytes){ "", 0 });
}

static int record_outcomes(const struct deed *deeds)
{
	int err = db_begin(DB_FREES);

	/* Backwards, so that those that are left after a crash are the first so many. */
	for (size_t i = acts.nr_under_way; !err && i--;) {
		const struct shadow_key key = shadow_key(KEY_ACT, i, 0, 0);

		acts_follow(&acts.row[i].act, &deeds[i]);
		if (deeds[i].flags & DEED_UNFLUSHED) {
			note_unflushed(acts.row[i].act.from.dir);
			note_unflushed(acts.row[i].act.to.dir);
		}
		db_delete(DB_BACKING, DB_BYTES(key));
		if (i && i % ACTS_PER_CHANGE == 0 && !(err = db_commit()))
			err = db_begin(DB_FREES);
	}
	return err ? err : db_commit();
}

static void begin_row(size_t count)
{
	acts.nr_under_way = count;
	for (size_t i = 0; i < count; i++)
		acts.moves_dir |= acts.row[i].act.kind == DEED_MOVE && S_ISDIR(acts.row[i].act.to.type);
	acts.clock++;
	acts.move_clock += acts.moves_dir;
}

static void end_row(int doubt)
{
	/* The database may have taken back what it was told. */
	if (doubt)
		shadow_forget_paths();
	acts.doubt = doubt;
	acts.clock++;
	acts.move_clock += acts.moves_dir;
	if (!doubt) {
		acts.nr_under_way = 0;
		acts.moves_dir = false;
	}
	waitq_wake_all(&acts.ended);
}

static int record_intents(size_t count)
{
	int err = shadow_begin();

	for (size_t i = 0; i < count && !err; i++) {
		const struct shadow_key key = shadow_key(KEY_ACT, i, 0, 0);

		db_put(DB_BACKING, DB_BYTES(key), DB_BYTES(acts.row[i].act));
	}
	return err ? err : db_commit();
}

/* Does the first so many as fit in the buffer, and gives their results. Returns how many, or -errno. */
static int run_row(struct worker_channel *channel, int *results)
{
	char *buffer = outside_buffer(channel);
	struct deed *deeds = (struct deed *)(void *)buffer;
	const size_t most = ROW_MOST - acts.held_back;
	size_t used = acts.count * sizeof(*deeds), count = 0;
	struct request request;
	int err;

	while (count < MIN(acts.count, most) && acts_pack(buffer, &used, &acts.row[count], &deeds[count]))
		count++;
	if (!count) {
		results[0] = -ENAMETOOLONG;
		return 1;
	}
	err = record_intents(count);
	if (err)
		return err;
	begin_row(count);
	crash_point("backing-before-acts");
	err = acts_run_deeds(channel, count, used, &request);
	crash_point("backing-after-acts");
	if (!err)
		err = record_outcomes(deeds);
	end_row(err);
	acts.held_back = ROW_MOST - (err ? 1 : MIN(2 * most, ROW_MOST));
	if (err)
		return err;
	news_lost(request.lost);
	news_progress();
	acts.flush_err = -(int)request.next;
	for (size_t i = 0; i < count; i++)
		results[i] = deeds[i].err ? deeds[i].err : acts.flush_err;
	return (int)count;
}

static void end_errand(struct errand *errand, int err)
{
	if (errand->done)
		errand->done(errand, err);
	free(errand->data);
	errand->data = NULL;
}

void acts_finish(void)
{
	while (acts.count) {
		const int blocked = acts.doubt ? acts.doubt : acts.flush_err;
		struct worker_channel *channel = NULL;
		int results[ROW_MOST] = { 0 }, done = blocked ? blocked : outside_begin(&channel);
		size_t left = 0;

		if (channel) {
			done = run_row(channel, results);
			outside_end(channel);
		}
		for (size_t i = 0; i < acts.count; i++) {
			struct errand *errand = &acts.row[i];
			const int err = done < 0 ? done : (int)i < done ? results[i] : -EAGAIN;

			if (err != -EAGAIN || !i || (errand->is_held && errand->is_held(errand))) {
				end_errand(errand, err);
				continue;
			}
			acts.victims[left] = acts.victims[i];
			acts.row[left++] = *errand;
		}
		acts.count = left;
	}
}

void acts_queue(const struct errand *errand)
{
	struct shadow victim = { 0 };

	if (acts.count == ROW_MOST)
		acts_finish();
	shadow_at(errand->act.to.dir, errand->act.to.name.text, &victim);
	acts.victims[acts.count] = victim.ino;
	acts.row[acts.count] = *errand;
	if (!errand->act.mark)
		acts.row[acts.count].act.mark = randombytes_random();
	acts.count++;
}

static bool is_at(const struct shadow *shadow, uint64_t dir, const char *name)
{
	return name && shadow->dir == dir && !strcmp(shadow->name.text, name);
}

void acts_clear_way(uint64_t ino, uint64_t dir, const char *name)
{
	struct shadow there = { 0 };

	if (name && acts.count)
		shadow_at(dir, name, &there);
	for (size_t i = 0; i < acts.count; i++) {
		const struct act *act = &acts.row[i].act;
		const uint64_t actor = act->to.ino, victim = acts.victims[i];

		if (actor == ino || actor == dir || actor == there.ino ||
		    (victim && (victim == ino || victim == there.ino)) || is_at(&act->from, dir, name) ||
		    is_at(&act->to, dir, name))
			acts_finish();
	}
}

static void keep_result(const struct errand *errand, int err)
{
	*(int *)errand->arg = err;
}

int acts_do(const struct errand *errand)
{
	struct errand alone = *errand;
	int err = 0;

	alone.done = keep_result;
	alone.arg = &err;
	acts_finish();
	acts_queue(&alone);
	acts_finish();
	return err;
}

static int settle_doubt(struct worker_channel *channel)
{
	char *buffer = outside_buffer(channel);
	struct deed *deeds = (struct deed *)(void *)buffer;
	size_t used = acts.nr_under_way * sizeof(*deeds);
	struct request request;
	int err;

	for (size_t i = 0; i < acts.nr_under_way; i++) {
		if (!acts_pack(buffer, &used, &acts.row[i], &deeds[i]))
			return -ENAMETOOLONG;
		deeds[i].flags |= DEED_IN_DOUBT;
	}
	if (shadow_check())
		return -EIO;
	err = acts_run_deeds(channel, acts.nr_under_way, used, &request);
	for (size_t i = 0; i < acts.nr_under_way && !err; i++) {
		err = deeds[i].err == -ECANCELED ? 0 : deeds[i].err;
		acts.nr_recovered += !deeds[i].err;
	}
	return err ? err : record_outcomes(deeds);
}

static int flush_again(struct worker_channel *channel, uint64_t dir)
{
	const struct shadow_key key = shadow_key(KEY_UNFLUSHED, dir, 0, 0);
	char *buffer = outside_buffer(channel);
	struct deed *deed = (struct deed *)(void *)buffer;
	size_t used = sizeof(*deed);
	struct request request;
	int err = 0;

	*deed = (struct deed){ .kind = DEED_FLUSH };
	deed->to_at = acts_put_path(buffer, &used, &(struct shadow){ .dir = dir, .name.text = "." });
	if (deed->to_at)
		err = acts_run_deeds(channel, 1, used, &request);
	if (!err)
		err = deed->err ? deed->err : shadow_begin();
	if (err)
		return err;
	db_delete(DB_BACKING, DB_BYTES(key));
	return db_commit();
}

/* Returns how many there are, or -EIO. */
static int load_intents(void)
{
	int count = 0;

	for (; count < ROW_MOST; count++) {
		const struct shadow_key key = shadow_key(KEY_ACT, count, 0, 0);
		int err;

		acts.row[count] = (struct errand){ 0 };
		acts.victims[count] = 0;
		err = db_read(DB_BACKING, DB_BYTES(key), &acts.row[count].act, sizeof(struct act));
		if (err)
			return err == -ENOENT ? count : err;
	}
	return count;
}

int acts_recover(void)
{
	const int count = load_intents();
	uint64_t numbers[3] = { 0 };
	struct worker_channel *channel = NULL;
	struct db_bytes value;
	int err = 0;

	if (count < 0)
		return acts.flush_err = count;
	if (count)
		begin_row(count);
	if (count || shadow_seek(KEY_UNFLUSHED, numbers, &value))
		err = outside_begin(&channel);
	if (count) {
		err = err ? err : settle_doubt(channel);
		end_row(err);
	}
	while (!err && shadow_seek(KEY_UNFLUSHED, numbers, &value))
		err = flush_again(channel, numbers[0]);
	if (channel)
		outside_end(channel);
	acts.flush_err = err ? err : shadow_check();
	return acts.flush_err;
}

int acts_init(void)
{
	const int count = load_intents();

	if (count > 0) {
		begin_row(count);
		end_row(-EIO);
	}
	return MIN(count, 0);
}

uint64_t acts_nr_recovered(void)
{
	return acts.nr_recovered;
}

int acts_doubt(void)
{
	return acts.doubt;
}

char *acts_busy_path(void)
{
	return acts.count ? acts_path_at(&acts.row[0].act.to) : NULL;
}

uint64_t acts_move_clock(void)
{
	return acts.move_clock;
}

bool acts_touch(uint64_t ino)
{
	/* After a failure the row is the queue again, so it no longer says what is in doubt. */
	if (acts.moves_dir || (ino && acts.doubt))
		return true;
	for (size_t i = 0; ino && i < acts.nr_under_way; i++)
		if (acts.row[i].act.to.ino == ino || acts.victims[i] == ino)
			return true;
	return false;
}

int acts_wait(void)
{
	const uint64_t clock = acts.clock;
	int64_t deadline_ns = NO_DEADLINE;

	while (acts.nr_under_way && (acts.doubt || acts.clock == clock)) {
		if (acts.doubt && deadline_ns == NO_DEADLINE)
			deadline_ns = awake_ns() + job.timeout_ns;
		if (waitq_wait(&acts.ended, deadline_ns))
			return -EIO;
	}
	return 0;
}
