/*
 * A round's directories. A new one that was renamed already, or whose name is taken, is filled under a hidden name and
 * moved in its turn, so that what the mount published in one step appears in one step.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "staging/writeback/import.h"
#include "staging/writeback/round.h"

#define NAMES_PER_CHANGE 8
#define KEYS_PER_CHANGE 64

static struct wish *wish_of(const struct subject *dir)
{
	return list_first(&dir->wishes, struct wish, of_target);
}

static struct shadow name_of(uint64_t dir)
{
	struct shadow name = { .ino = ROOT_INO, .type = S_IFDIR, .name.text = "." };

	shadow_of(dir, &name);
	return name;
}

/* However this round ends, one sets the directory's attributes again. */
static int disturb(struct round *round, uint64_t dir)
{
	const struct shadow_key key = shadow_key(KEY_DISTURBED, dir, 0, 0);
	struct subject *subject = round_subject(round, dir);
	struct edition edition;
	int err = edition_get(dir, 0, &edition) ? shadow_begin() : -ESTALE;

	subject->disturbed = subject->in_scope = true;
	if (err)
		return err;
	edition.given.mtime_ns = TIME_DISTURBED;
	edition_put(&edition);
	db_put(DB_BACKING, DB_BYTES(key), (struct db_bytes){ "", 0 });
	return db_commit();
}

bool dirs_next_disturbed(uint64_t *dir)
{
	uint64_t numbers[3] = { *dir + 1, 0, 0 };
	struct db_bytes value;
	const bool found = shadow_seek(KEY_DISTURBED, numbers, &value);

	*dir = numbers[0];
	return found;
}

static void open_up(struct round *round, uint64_t dir, uint32_t needed)
{
	struct errand errand = { .act = { .kind = DEED_ATTRS, .flags = DEED_MODE, .to = name_of(dir) } };
	struct edition edition;

	if (!edition_get(dir, 0, &edition) || (edition.given.mode & needed) == needed || edition.stamp.uid != geteuid())
		return;
	errand.act.given = edition.given;
	errand.act.given.mode |= S_IRWXU;
	if (!disturb(round, dir))
		acts_do(&errand);
}

/* From `dir` up, until the root or one that is `done`. The caller frees it. */
static struct subject **way_up(struct round *round, uint64_t dir, bool (*done)(const struct subject *dir),
			       size_t *count)
{
	struct subject **way = NULL;

	for (*count = 0; dir && !done(round_subject(round, dir)); dir = name_of(dir).dir) {
		way = array_grow(way, *count, sizeof(struct subject *));
		way[(*count)++] = round_subject(round, dir);
	}
	return way;
}

static bool is_searchable(const struct subject *dir)
{
	return dir->searchable;
}

void dirs_enter(struct round *round, uint64_t dir)
{
	struct subject *subject = round_subject(round, dir);
	struct subject **way;
	size_t depth;

	if (subject->entered)
		return;
	subject->entered = true;
	disturb(round, dir);
	if (!geteuid())
		return;
	way = way_up(round, name_of(dir).dir, is_searchable, &depth);
	while (depth--) {
		open_up(round, way[depth]->ino, S_IXUSR);
		way[depth]->searchable = true;
	}
	open_up(round, dir, S_IRWXU);
	free(way);
}

static bool is_new_dir(const struct subject *subject)
{
	return subject->name && wish_of(subject) && !shadow_has_dir(subject->ino);
}

static int by_depth(const void *a, const void *b)
{
	const size_t left = subject_at(a)->depth, right = subject_at(b)->depth;

	return left != right ? (left > right) - (left < right) : strcmp(subject_at(a)->path, subject_at(b)->path);
}

static void on_made(const struct errand *errand, int err)
{
	if (err)
		turn_missed(errand->arg, round_subject(errand->arg, errand->act.to.ino), FAILED, err);
}

static struct errand making(const struct subject *dir, struct shadow name)
{
	return (struct errand){ .act = { .kind = DEED_MAKE, .to = name, .given = given_of(&dir->facts.attr, 0) } };
}

static void make(struct round *round, struct subject *dir)
{
	const struct wish *wish = wish_of(dir);
	const uint64_t parent = wish->dir->ino;
	struct errand errand;
	struct shadow there;
	bool hidden;

	acts_clear_way(dir->ino, parent, wish->name);
	if (!dir->in_scope || !shadow_has_dir(parent) || pace.stopped) {
		turn_missed(round, dir, !dir->in_scope || wish->dir->verdict.outcome ? HELD : AGAIN, 0);
		return;
	}
	hidden = subject_was_moved(dir) || shadow_at(parent, wish->name, &there);
	errand = making(dir,
			shadow_make(parent, hidden ? draft_name(dir->ino, 0).text : wish->name, dir->ino, 0, S_IFDIR));
	errand.done = on_made;
	errand.arg = round;
	dirs_enter(round, parent);
	acts_queue(&errand);
}

void dirs_make(struct round *round)
{
	size_t count;
	struct subject **dirs = round_pick(round, is_new_dir, by_depth, &count);

	for (size_t i = 0; i < count; i++, round_share_loop())
		make(round, dirs[i]);
	acts_finish();
	free(dirs);
}

bool dirs_needs_move(const struct subject *dir)
{
	struct shadow there;

	subject_for_each_wish(wish, dir) if (!shadow_at(wish->dir->ino, wish->name, &there) ||
					     there.ino != dir->ino) return shadow_has_dir(dir->ino);
	return false;
}

/* Returns whether any was left. */
static bool hand_over_some(uint64_t dir, uint64_t heir)
{
	struct shadow name = { 0 };
	size_t count = 0;

	for (; count < NAMES_PER_CHANGE && shadow_next_in(dir, &name); count++) {
		struct shadow moved = name;

		shadow_drop(&name);
		moved.dir = heir;
		shadow_put(&moved);
	}
	return count;
}

/*
 * Where a directory cannot be moved (EXDEV), the one that is there passes to an inode number that names nothing, and
 * so is removed in due course. Ours is made anew, and its names move one by one. Until all have passed, both numbers
 * lead to the old place, so this can be cut short and done again.
 */
static int leave_behind(struct subject *dir, const struct shadow *name)
{
	const struct shadow_key key = shadow_key(KEY_NAME_OF, dir->ino, name->dir, name->hash);
	struct shadow heir = *name;
	struct edition edition = { 0 };
	int err = dir->facts.flags & INODE_UNLISTED ? import_names(dir->ino, NULL) : 0;

	err = err ? err : MIN(changes_renote(dir->ino, false), 0);
	if (!err && heir.ino == dir->ino && !(heir.ino = inode_next_number()))
		err = -ENOSPC;
	for (bool first = true, more = true; more && !err && !(err = shadow_begin()); first = false) {
		if (first && edition_get(dir->ino, 0, &edition)) {
			edition.ino = heir.ino;
			edition_put(&edition);
			shadow_put(&heir);
			db_put(DB_BACKING, DB_BYTES(key), (struct db_bytes){ "", 0 });
		}
		more = hand_over_some(dir->ino, heir.ino);
		if (!more) {
			db_delete(DB_BACKING, DB_BYTES(key));
			shadow_forget_path(dir->ino);
			editions_prune(dir->ino, true);
		}
		err = db_commit();
	}
	return err;
}

static struct verdict move(struct round *round, struct subject *dir, const struct wish *wish)
{
	struct errand errand = { .act = { .kind = DEED_MOVE, .given.uid = dir->facts.attr.uid } };
	struct verdict verdict;
	int err = -EXDEV;

	if (!writes_await_below(round, dir->ino))
		return (struct verdict){ HELD, 0 };
	verdict = removals_displace(round, wish, dir);
	if (verdict.outcome)
		return verdict;
	errand.act.from = name_of(dir->ino);
	errand.act.to = shadow_make(wish->dir->ino, wish->name, dir->ino, 0, S_IFDIR);
	dirs_enter(round, errand.act.from.dir);
	dirs_enter(round, errand.act.to.dir);
	dirs_enter(round, dir->ino);
	if (errand.act.from.ino == dir->ino)
		err = acts_do(&errand);
	if (err != -EXDEV || (errand.act.from.dir == errand.act.to.dir && name_is_hidden(errand.act.from.name.text)))
		return (struct verdict){ err ? FAILED : DONE, err == -E_CHANGED ? -ENOENT : err };
	err = leave_behind(dir, &errand.act.from);
	round->widened = true;
	return (struct verdict){ err ? FAILED : AGAIN, err };
}

bool dirs_move(struct round *round, struct subject *dir)
{
	const struct wish *wish = wish_of(dir);
	const bool current = dir->wishes.next == dir->wishes.prev &&
			     (round->pinned || place_of(wish->dir->ino, wish->name) == dir->facts.place);
	struct verdict verdict = { AGAIN, 0 };

	acts_finish();
	if (!dir->in_scope || dir->holds_moves || round_yields(round))
		verdict.outcome = HELD;
	else if (current && shadow_within(wish->dir->ino, dir->ino))
		return false;
	else if (current && shadow_has_dir(wish->dir->ino))
		verdict = move(round, dir, wish);
	if (verdict.outcome)
		turn_missed(round, dir, verdict.outcome, verdict.err);
	return true;
}

static bool is_repaired(const struct subject *dir)
{
	return dir->repaired || dir->ino == ROOT_INO;
}

static void repair(struct round *round, struct subject *dir)
{
	struct look look = { .path = shadow_path(dir->ino, ".") };
	struct subject **way;
	size_t depth;
	int err = 0;

	if (!look.path)
		return;
	acts_look(&look, 1, 0);
	free((char *)look.path);
	if (look.err || S_ISDIR(look.stamp.mode) || dir->ino == ROOT_INO)
		return;
	way = way_up(round, dir->ino, is_repaired, &depth);
	while (depth-- && !err) {
		struct subject *step = way[depth];
		struct errand errand = making(step, name_of(step->ino));

		errand.act.given.mode |= S_IFDIR;
		err = acts_do(&errand);
		step->repaired = !err;
	}
	free(way);
}

static bool mend(struct round *round, uint64_t ino)
{
	struct subject *dir = round_subject(round, ino);

	if (!dir->repaired && !dir->checked)
		repair(round, dir);
	dir->checked = true;
	return dir->repaired;
}

void dirs_repair(struct round *round)
{
	round_for_each_subject(subject, round)
	{
		struct verdict *verdict = &subject->verdict;
		bool mended = false;

		if (verdict->outcome != FAILED || (verdict->err != -ENOENT && verdict->err != -ENOTDIR))
			continue;
		subject_for_each_wish(wish, subject) mended |= mend(round, wish->dir->ino);
		for (struct shadow name = { 0 }; shadow_next_of(subject->ino, &name);)
			mended |= mend(round, S_ISDIR(name.type) ? name.ino : name.dir);
		if (mended)
			*verdict = (struct verdict){ AGAIN, 0 };
		round->again |= mended;
		round->widened |= mended;
	}
}

static bool may_need_attrs(const struct subject *subject)
{
	return subject->name && subject->path && subject->alive && (!subject->excluded || subject->disturbed) &&
	       shadow_has_dir(subject->ino);
}

/* Nobody gets more rights yet: what the job has removed or closed in there may not have arrived. */
static void restrict_dir(const struct subject *dir)
{
	const struct attr *attr = &dir->facts.attr;
	struct errand errand = { .act = { .kind = DEED_ATTRS, .flags = DEED_MODE, .to = name_of(dir->ino) } };
	struct given *given = &errand.act.given;
	struct edition edition;

	if (errand.act.to.ino != dir->ino || !edition_get(dir->ino, 0, &edition))
		return;
	*given = given_of(attr, 0);
	given->mode = (attr->mode & ~ACCESSPERMS) | (edition.given.mode & (attr->mode | S_IRWXU) & ACCESSPERMS);
	if (given->gid != edition.given.gid)
		errand.act.flags |= DEED_OWNER;
	else if (given->mode == edition.given.mode)
		return;
	acts_queue(&errand);
}

void dirs_restrict(struct round *round)
{
	round_for_each_subject(dir, round)
	{
		if (may_need_attrs(dir) && dir->in_scope && !pace.stopped &&
		    dir->facts.attr.marks & (MARK_MODE_CHOSEN | MARK_OWNER_CHOSEN))
			restrict_dir(dir);
	}
	acts_finish();
}

static bool is_restored(const struct subject *dir)
{
	return dir->disturbed && (!shadow_has_dir(dir->ino) || subject_is_gone(dir) ||
				  (dir->described && !dir->facts.err && !dir->verdict.outcome));
}

static void forget_disturbed(struct round *round)
{
	size_t count;
	struct subject **dirs = round_pick(round, is_restored, NULL, &count);

	for (size_t done = 0; done < count && !shadow_begin(); fiber_yield()) {
		for (const size_t end = MIN(done + KEYS_PER_CHANGE, count); done < end; done++) {
			const struct shadow_key key = shadow_key(KEY_DISTURBED, dirs[done]->ino, 0, 0);

			db_delete(DB_BACKING, DB_BYTES(key));
		}
		db_commit();
	}
	free(dirs);
}

/* The deepest first, since a mode may shut us out. */
void dirs_set_attrs(struct round *round)
{
	size_t count;
	struct subject **dirs = round_pick(round, may_need_attrs, by_depth, &count);

	for (; count--; round_share_loop()) {
		struct subject *dir = dirs[count];
		const struct shadow name = name_of(dir->ino);
		const bool shuts = (dir->facts.attr.mode & S_IRWXU) != S_IRWXU;

		if (!dir->in_scope || pace.stopped || (shuts && !writes_await_below(round, dir->ino)))
			round_judge(round, &dir->verdict, HELD, 0);
		else if (name.ino == dir->ino)
			attrs_follow(round, dir, &name);
	}
	acts_finish();
	free(dirs);
	forget_disturbed(round);
}
