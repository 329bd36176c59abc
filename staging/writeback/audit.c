/*
 * Before the stores go, and for a stage-out: looks whether what was written back is still there. Where someone else has
 * removed or changed it, the stores have the only copy, and it is written once more.
 */
#include <stdlib.h>

#include "staging/writeback/acts_pack.h"
#include "staging/writeback/round.h"

struct audit {
	struct round *round;
	bool claims; /* for a stage-out */
	size_t count;
	struct shadow names[ROW_MOST];
	struct look looks[ROW_MOST];
};

static int record(const struct shadow *name, uint32_t flags, const char *path, const char *sequel)
{
	int err = edition_add_flags(name->ino, name->edition, flags);

	if (err || !sequel || (err = db_begin(DB_FREES)))
		return err;
	news_conflict("someone else removed %s; %s", path, sequel);
	return db_commit();
}

/* The note comes first: without the flags it does nothing, and the next audit begins again. */
static int write_again(struct audit *audit, const struct shadow *name, const struct look *look)
{
	const bool removed = !look->stamp.mode, yields = !removed && !audit->claims;
	int err;

	if (yields && !S_ISREG(name->type))
		return 0;
	err = S_ISREG(name->type) ? changes_rewrite(name->ino) : changes_renote_name(name->dir, name->name.text);
	if (err == -ENODATA && removed)
		return record(name, EDITION_LOST | EDITION_UNSHARED, look->path, "the stores have no copy of it");
	if (err)
		return err == -ENODATA || err == -ESTALE ? 0 : err;
	audit->round->widened = audit->round->again = true;
	return record(name, EDITION_MISSING | (yields ? EDITION_YIELDS : 0), look->path,
		      removed ? "it is written again" : NULL);
}

static int judge(struct audit *audit, const struct shadow *name, const struct look *look)
{
	struct edition edition;

	if (look->err)
		return look->err == -EACCES ? 0 : look->err;
	if (!edition_get(name->ino, name->edition, &edition) || edition.flags & (EDITION_GAPS | EDITION_MISSING))
		return 0;
	if (look->stamp.mode && (!edition.number || stamp_has_content(&look->stamp, &edition.stamp)))
		return 0;
	return write_again(audit, name, look);
}

static void look_at_names(struct audit *audit)
{
	acts_look(audit->looks, audit->count, 0);
	for (size_t i = 0; i < audit->count; i++) {
		const int err = judge(audit, &audit->names[i], &audit->looks[i]);

		if (err)
			round_trouble(audit->round, "cannot check", audit->looks[i].path, err);
		free((char *)audit->looks[i].path);
	}
	audit->count = 0;
	news_progress();
}

/* What the job has only read is not its to keep, unless a stage-out asks for it. */
static enum walk_step visit(void *arg, const struct shadow *name)
{
	struct audit *audit = arg;
	char *path;

	if (pace.stopped || name_is_hidden(name->name.text))
		return WALK_PAST;
	if (S_ISDIR(name->type) || (!name->edition && !audit->claims) || !(path = acts_path_at(name)))
		return WALK_INTO;
	audit->names[audit->count] = *name;
	audit->looks[audit->count++] = (struct look){ .path = path };
	if (audit->count == ROW_MOST)
		look_at_names(audit);
	return WALK_PAST;
}

static void claim(struct audit *audit, const char *path)
{
	struct shadow found = { .ino = ROOT_INO, .type = S_IFDIR };

	for (struct name name; path_step(&path, name.text);)
		if (!shadow_at(found.ino, name.text, &found))
			return;
	if (visit(audit, &found) == WALK_INTO)
		round_walk(found.ino, visit, audit);
}

void audit_run(struct round *round)
{
	struct audit *audit;

	if (!round->claimed.count && !round->audits)
		return;
	audit = xcalloc(1, sizeof(*audit));
	audit->round = round;
	audit->claims = true;
	for (size_t i = 0; i < round->claimed.count; i++, round_share_loop())
		claim(audit, round->claimed.paths[i]);
	look_at_names(audit);
	audit->claims = false;
	if (round->audits)
		round_walk(ROOT_INO, visit, audit);
	look_at_names(audit);
	round->interrupted |= pace.stopped;
	free(audit);
}
