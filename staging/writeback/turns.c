/*
 * Takes a round's files and moves of directories in order of time. Files go in groups: the drafts of several groups
 * are written side by side, while the first of them gets its names.
 */
#include <stdlib.h>

#include "staging/writeback/round.h"

#define GRACE_NS NS_PER_S
/* Between making a file and opening it, it looks closed and empty. */
#define EMPTY_GRACE_NS (20 * NS_PER_MS)
#define GATHER_NS (100 * NS_PER_MS)
/* A close reaches the daemon after the call has returned, so perhaps after later ones. Its last write does not. */
#define LATE_CLOSE_NS (100 * NS_PER_MS)
#define GROUP_MOST 256
#define GROUP_BYTES (8 * MIB)
#define AHEAD_BYTES_PER_NODE (16 * MIB)
#define AHEAD_SMALL_GROUPS 4
#define AHEAD_MOST 256

struct group {
	struct list link;
	struct subject **files;
	size_t count;
	uint64_t bytes;
	struct subject *drafted[GROUP_MOST];
	size_t nr_drafted;
	struct write *write;
};

struct line {
	struct round *round;
	struct subject **turns;
	size_t count, next;
	struct list groups; /* begun, in order */
	size_t nr_groups;
	uint64_t bytes;
};

static bool is_dirty(const struct subject *subject)
{
	return S_ISREG(subject->facts.attr.mode) && !(subject->facts.flags & INODE_BACKED);
}

static void hold_above(struct round *round, uint64_t dir, bool files_too)
{
	for (struct shadow name = { .dir = dir }; name.dir;) {
		struct subject *above = round_subject(round, name.dir);

		if (above->holds_files || (above->holds_moves && !files_too))
			return;
		above->holds_moves = true;
		above->holds_files = files_too;
		shadow_of(above->ino, &name);
	}
}

void turn_missed(struct round *round, struct subject *subject, enum outcome outcome, int err)
{
	round_judge(round, &subject->verdict, outcome, err);
	if (outcome != OPEN || (subject->note.first_closed_ns && !round->flushing))
		round_lower_barrier(round, subject);
	if (outcome == OPEN)
		return;
	subject_for_each_wish(wish, subject) hold_above(round, wish->dir->ino, subject->in_scope);
}

/*
 * A file may say that those before it, in its directory or below, are complete. When all that can be saved is asked
 * for, it goes ahead of a failure all the same, unless it is empty or would replace something.
 */
bool turn_is_held(const struct round *round, const struct subject *file)
{
	const bool presses =
		round->failed && (round->flushing || pace.wants_room) && is_dirty(file) && file->facts.attr.size;
	struct shadow there;

	subject_for_each_wish(wish, file) if (wish->dir->holds_files &&
					      (!presses || shadow_at(wish->dir->ino, wish->name, &there))) return true;
	return false;
}

static int64_t closed_ns(const struct subject *file)
{
	const int64_t noted_ns = file->note.closed_ns ? file->note.closed_ns : file->note.last_ns;

	return noted_ns ? MAX(MIN(noted_ns, file->facts.attr.ctime_ns), noted_ns - LATE_CLOSE_NS) : 0;
}

static int64_t named_ns(const struct wish *wish, const struct subject *file)
{
	return wish->uncovered ? MIN(wish->time_ns, file->facts.attr.ctime_ns) : wish->time_ns;
}

static void time_file(struct subject *file)
{
	file->turn_ns = is_dirty(file) && !file_is_in_flux(file) ? closed_ns(file) : file->note.first_ns;
	subject_for_each_wish(wish, file) file->turn_ns = MAX(file->turn_ns, named_ns(wish, file));
}

static void time_above(struct round *round, struct subject *dir, int64_t turn_ns)
{
	for (struct shadow name; dir->latest_below_ns < turn_ns; dir = round_subject(round, name.dir)) {
		dir->latest_below_ns = turn_ns;
		if (!shadow_of(dir->ino, &name))
			break;
	}
}

/* One that takes the place of what was removed does so only when it is complete. */
static void time_dir(struct round *round, struct subject *dir)
{
	struct shadow there;

	subject_for_each_wish(wish, dir)
	{
		dir->turn_ns = wish->time_ns;
		if (shadow_at(wish->dir->ino, wish->name, &there) && !round_subject(round, there.ino)->alive)
			dir->turn_ns = MAX(dir->turn_ns, dir->latest_below_ns + 1);
	}
}

static bool has_turn(const struct subject *subject)
{
	return !list_empty(&subject->wishes) && (!subject->name || dirs_needs_move(subject));
}

static int by_turn(const void *a, const void *b)
{
	const struct subject *left = subject_at(a), *right = subject_at(b);

	if (left->turn_ns != right->turn_ns)
		return left->turn_ns < right->turn_ns ? -1 : 1;
	return (left->ino > right->ino) - (left->ino < right->ino);
}

/* Until when, by realtime_ns(), it is left alone, in case it is removed at once. */
static int64_t grace_ends_ns(const struct round *round, const struct subject *file)
{
	const int64_t since_ns = MIN(closed_ns(file) + LATE_CLOSE_NS, round->surveyed_ns);

	if (!is_dirty(file) || !file->in_scope || file_is_open(file))
		return 0;
	if (pace.urgent || pace.wants_room || round->pinned || round->scope.count)
		return file->facts.attr.size || !file->young ? 0 : round->surveyed_ns + EMPTY_GRACE_NS;
	return since_ns + GRACE_NS;
}

/* By its latest facts. */
static bool may_go_on(struct round *round, struct subject *file)
{
	if (file->verdict.outcome > OPEN)
		return false;
	if (file->facts.err && !subject_is_gone(file)) {
		turn_missed(round, file, FAILED, file->facts.err);
	} else if (subject_is_gone(file) || (!file->facts.attr.nlink && !round->pinned)) {
		/* Nothing waits for it but removals. */
		round_judge(round, &file->verdict, AGAIN, 0);
		round_lower_barrier(round, file);
	} else if (!round->pinned && file->facts.place != file->surveyed_place) {
		turn_missed(round, file, AGAIN, 0);
	} else if (turn_is_held(round, file)) {
		turn_missed(round, file, HELD, 0);
	}
	return file->verdict.outcome <= OPEN;
}

static void prepare(struct round *round, struct group *group, struct subject *file)
{
	struct edition latest;

	if (!file->in_scope) {
		turn_missed(round, file, file_is_in_flux(file) ? OPEN : HELD, 0);
		round_judge(round, &file->verdict, HELD, 0);
	}
	subject_for_each_wish(wish, file) if (!file->verdict.outcome && !shadow_has_dir(wish->dir->ino))
		turn_missed(round, file, wish->dir->verdict.outcome ? HELD : AGAIN, 0);
	if (file->verdict.outcome)
		return;
	file->version = file->facts.attr.version;
	if (file_is_in_flux(file)) {
		file->version = edition_latest(file->ino, &latest) ? latest.version : 0;
		turn_missed(round, file, OPEN, 0);
	} else if (file->was_in_flux && !round->pinned) {
		/* Its turn is when it was closed, which the next round knows. */
		round_judge(round, &file->verdict, AGAIN, 0);
		if (file->note.first_closed_ns)
			round_lower_barrier(round, file);
	} else if (may_go_on(round, file) && file_needs_draft(round, file)) {
		group->drafted[group->nr_drafted++] = file;
	}
}

static bool is_ready(const struct round *round, const struct subject *file)
{
	return grace_ends_ns(round, file) <= realtime_ns() &&
	       (!file->in_scope || file_is_open(file) || !writes_include(file->ino));
}

static void begin_group(struct line *line)
{
	struct group *group = xcalloc(1, sizeof(*group));

	for (group->files = line->turns + line->next; line->next < line->count; line->next++, group->count++) {
		const struct subject *file = line->turns[line->next];
		const uint64_t bytes = is_dirty(file) && file->in_scope ? file->facts.attr.size : 0;

		if (group->count && (file->name || !is_ready(line->round, file) || group->count == GROUP_MOST ||
				     group->bytes + bytes > GROUP_BYTES))
			break;
		group->bytes += bytes;
	}
	survey_describe(group->files, group->count);
	for (size_t i = 0; i < group->count; i++)
		prepare(line->round, group, group->files[i]);
	if (group->nr_drafted)
		group->write = write_start(line->round, group->drafted, group->nr_drafted);
	list_append(&line->groups, &group->link);
	line->nr_groups++;
	line->bytes += group->bytes;
}

static void take_draft(struct round *round, struct subject *file, const struct draft *draft)
{
	const bool stays_open = file->busy && file->facts.attr.writers;

	file->busy &= draft->whole;
	if (draft->whole)
		file->version = draft->version;
	else if (draft->err && draft->err != -ESTALE)
		turn_missed(round, file, FAILED, draft->err);
	else if (may_go_on(round, file))
		turn_missed(round, file, round->impatient || stays_open ? OPEN : AGAIN, 0);
}

static void end_first_group(struct line *line)
{
	struct group *group = list_first(&line->groups, struct group, link);
	struct round *round = line->round;
	const bool written = !group->write || write_await(round, group->write);

	if (written && group->write)
		survey_describe(group->drafted, group->nr_drafted);
	for (size_t i = 0; i < group->count; i++)
		if (!written)
			turn_missed(round, group->files[i], HELD, 0);
	for (size_t i = 0, drafted = 0; i < group->count && written; i++) {
		struct subject *file = group->files[i];

		if (group->write && drafted < group->nr_drafted && group->drafted[drafted] == file)
			take_draft(round, file, write_result(group->write, drafted++));
		/* A file that was closed before it may not be among the notes. */
		if (!file->verdict.outcome && is_dirty(file) && file->closed_young && !round->pinned && !file->busy)
			turn_missed(round, file, AGAIN, 0);
		if (file->version && may_go_on(round, file))
			file_place(round, file);
	}
	files_conclude(round, group->files, group->count);
	if (group->write)
		write_put(group->write);
	list_remove_first(&line->groups);
	line->nr_groups--;
	line->bytes -= group->bytes;
	free(group);
}

static bool may_begin(const struct line *line)
{
	const struct subject *next = line->next < line->count ? line->turns[line->next] : NULL;

	if (!next || next->name || !is_ready(line->round, next) || line->nr_groups >= AHEAD_MOST)
		return false;
	return line->nr_groups < job.nr_nodes || (line->nr_groups < AHEAD_SMALL_GROUPS * job.nr_nodes &&
						  line->bytes < AHEAD_BYTES_PER_NODE * job.nr_nodes);
}

static void await_file(struct round *round, const struct subject *file)
{
	const int64_t left_ns = grace_ends_ns(round, file) - realtime_ns();

	if (left_ns <= 0) {
		writes_await_file(round, file->ino);
		return;
	}
	round->patient_until_ns = 0;
	/* Should the clock be set back, the grace does not grow. */
	if (left_ns > GRACE_NS)
		round->surveyed_ns = realtime_ns();
	round_wait(round, monotonic_ns() + MIN(left_ns, GRACE_NS) + (left_ns > EMPTY_GRACE_NS ? GATHER_NS : 0));
}

/* Moves that had to wait, because the new place still lay within the directory itself. */
static void move_the_rest(struct round *round, struct subject **dirs, size_t count)
{
	for (size_t before = 0; count && count != before;) {
		before = count;
		count = 0;
		for (size_t i = 0; i < before; i++, round_share_loop())
			if (!dirs_move(round, dirs[i]))
				dirs[count++] = dirs[i];
	}
	for (size_t i = 0; i < count; i++)
		turn_missed(round, dirs[i], round->failed ? HELD : AGAIN, 0);
}

static void line_up(struct line *line)
{
	line->turns = round_pick(line->round, has_turn, NULL, &line->count);
	for (size_t i = 0; i < line->count; i++, round_share_loop()) {
		line->turns[i]->surveyed_place = line->turns[i]->facts.place;
		line->turns[i]->busy = file_is_overdue(line->round, line->turns[i]);
		line->turns[i]->was_in_flux = file_is_in_flux(line->turns[i]);
		if (!line->turns[i]->name)
			time_file(line->turns[i]);
	}
	/* The latest first, so that each directory is climbed through once. */
	round_sort(line->turns, line->count, sizeof(struct subject *), by_turn);
	for (size_t i = line->count; i--; round_share_loop())
		subject_for_each_wish(wish, line->turns[i]) if (!line->turns[i]->name)
			time_above(line->round, wish->dir, line->turns[i]->turn_ns);
	for (size_t i = 0; i < line->count; i++, round_share_loop())
		if (line->turns[i]->name)
			time_dir(line->round, line->turns[i]);
	round_sort(line->turns, line->count, sizeof(struct subject *), by_turn);
}

void turns_run(struct round *round)
{
	struct line line = { .round = round };
	struct subject **late;
	size_t nr_late = 0;

	round->surveyed_ns = realtime_ns();
	line_up(&line);
	late = xcalloc(line.count + 1, sizeof(struct subject *));
	while (line.nr_groups || (line.next < line.count && !round_yields(round))) {
		if (may_begin(&line) && !round_yields(round))
			begin_group(&line);
		else if (line.nr_groups)
			end_first_group(&line);
		else if (!line.turns[line.next]->name)
			await_file(round, line.turns[line.next]);
		else if (!dirs_move(round, line.turns[line.next++]))
			late[nr_late++] = line.turns[line.next - 1];
		round_share_loop();
	}
	for (; line.next < line.count; line.next++, round_share_loop())
		turn_missed(round, line.turns[line.next], HELD, 0);
	move_the_rest(round, late, nr_late);
	free(late);
	free(line.turns);
}
