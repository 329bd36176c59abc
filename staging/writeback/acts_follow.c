#include <stdlib.h>

#include "staging/writeback/acts_follow.h"
#include "staging/writeback/news.h"

static void tell_conflict(const struct act *act, const struct deed *deed)
{
	const char *name = act->to.name.text;
	const bool hidden_dir = S_ISDIR(act->to.type) && name_is_hidden(name);
	char *path = acts_path_at(&act->to), *aside;

	aside = shadow_path(act->to.dir, conflict_name(hidden_dir ? "stagefs" : name, deed->mark).text);
	if (deed->flags & DEED_KEPT_PREV)
		news_conflict("%s was not closed in good order; the version before it is kept as %s" BACKUP_SUFFIX,
			      path, path);
	else if (deed->flags & DEED_SET_ASIDE && act->flags & DEED_TORN)
		news_conflict("%s was not closed in good order; the version before it is kept as %s", path, aside);
	else if (deed->flags & DEED_SET_ASIDE && hidden_dir)
		news_conflict("a directory that left the mount held other names; they are kept in %s", aside);
	else if (deed->flags & DEED_SET_ASIDE)
		news_conflict("someone else changed %s; that version is kept as %s", path, aside);
	else if (act->kind == DEED_REMOVE)
		news_conflict("%s stays: it holds names that are excluded, or that someone else has put there", path);
	else
		news_conflict("someone else removed the directory %s; it was made again", path);
	free(aside);
	free(path);
}

/* The name under which it is kept has moved its ctime. */
static void note_kept(const struct shadow *old)
{
	struct edition edition;

	if (!edition_get(old->ino, old->edition, &edition))
		return;
	edition.flags |= EDITION_TWIN;
	edition_put(&edition);
}

/* A deed that was cut short is done again. Only that it has opened up or closed a directory must not be missed. */
static void follow_attrs(struct given *given, const struct act *act, const struct deed *deed)
{
	const bool in_doubt = deed->flags & DEED_IN_DOUBT;
	const uint32_t wanted = mode_for_now(act->given.mode) & S_IRWXU;
	const bool shows = wanted == (deed->result.mode & S_IRWXU) && wanted != (mode_for_now(given->mode) & S_IRWXU);

	if (act->flags & DEED_MODE && (!in_doubt || shows)) {
		given->mode = act->given.mode;
		given->marks = act->given.marks;
	}
	if (in_doubt)
		return;
	if (act->flags & DEED_TIMES)
		given->mtime_ns = act->given.mtime_ns;
	if (act->flags & DEED_XATTRS)
		given->xattr_sum = act->given.xattr_sum;
	if (act->flags & DEED_OWNER) {
		given->uid = act->given.uid;
		given->gid = act->given.gid;
	}
}

static struct edition made_edition(const struct act *act, const struct deed *deed)
{
	struct edition edition = { .ino = act->to.ino, .number = act->to.edition, .version = act->version };

	edition.given = act->given;
	edition.given.xattr_sum = 0;
	if (S_ISDIR(act->to.type))
		edition.given.mtime_ns = TIME_DISTURBED;
	/* A new one is open to its owner for now. One that someone else has made keeps its mode. */
	if (S_ISDIR(act->to.type) && !(deed->flags & DEED_WAS_THERE))
		edition.given.mode =
			act->given.marks & MARK_MODE_CHOSEN ? deed->result.mode : act->given.mode | S_IRWXU;
	return edition;
}

void acts_follow(const struct act *act, const struct deed *deed)
{
	struct shadow old = { 0 };
	const bool replaces = act->to.dir && shadow_at(act->to.dir, act->to.name.text, &old);
	const bool made_again = act->kind == DEED_MAKE && !deed->err && old.ino == act->to.ino && S_ISDIR(old.type) &&
				!(deed->flags & DEED_WAS_THERE);
	const bool kept = deed->flags & (DEED_SET_ASIDE | DEED_KEPT_PREV);
	struct edition edition;
	bool known;

	if (kept && replaces)
		note_kept(&old);
	known = edition_get(act->to.ino, act->to.edition, &edition);
	if (kept || made_again || (act->kind == DEED_REMOVE && deed->flags & DEED_WAS_THERE))
		tell_conflict(act, deed);
	if (!deed->err && act->kind == DEED_MAKE && (!known || made_again)) {
		edition = made_edition(act, deed);
		known = true;
	}
	if (!deed->err && act->kind == DEED_ATTRS)
		follow_attrs(&edition.given, act, deed);
	if (!deed->err && act->kind == DEED_MOVE && !name_is_hidden(act->to.name.text))
		edition.flags &= ~EDITION_FRESH;
	if (!deed->err && (act->kind == DEED_MOVE || act->kind == DEED_LINK))
		edition.flags &= ~EDITION_PRIVATE;
	if (known && deed->result.mode) {
		edition.stamp = deed->result;
		edition_put(&edition);
	}
	if (deed->err || act->kind == DEED_ATTRS)
		return;
	if (act->kind == DEED_MOVE)
		shadow_drop(&act->from);
	if (act->kind == DEED_REMOVE)
		shadow_drop(&act->to);
	else
		shadow_put(&act->to);
	/* Pruning looks through all of a file's names, so it is not done for each one that gets the new edition. */
	if (replaces && (old.ino != act->to.ino || act->kind != DEED_LINK))
		editions_prune(old.ino, false);
}
