/* The turn of anything but a directory: giving it its names, from an edition that has the right content. */
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/crash.h"
#include "fs/base/paths.h"
#include "fs/client/vfs.h"
#include "staging/writeback/round.h"

#define LANDED_WIDTH 32
#define SEVERAL_CLOSES 3
#define LATELY_NS (5 * NS_PER_S)

/* A program may make a file, close it, and only then fill it. So a resting one must not replace anything. */
bool file_is_open(const struct subject *file)
{
	struct shadow there;

	if (file->busy)
		return false;
	if (!file->facts.attr.resting)
		return file->facts.attr.writers;
	subject_for_each_wish(wish, file) if (shadow_at(wish->dir->ino, wish->name, &there)) return true;
	return false;
}

bool file_is_in_flux(const struct subject *file)
{
	return S_ISREG(file->facts.attr.mode) && file_is_open(file) && !(file->facts.flags & INODE_BACKED);
}

bool file_is_reopened(const struct round *round, const struct subject *file)
{
	return file->note.closes >= SEVERAL_CLOSES && file->note.first_closed_ns &&
	       file->note.closed_ns + LATELY_NS > round->surveyed_ns;
}

bool file_is_overdue(const struct round *round, const struct subject *file)
{
	struct edition latest;

	if (!file_is_reopened(round, file) || !file->in_scope || file->facts.flags & INODE_BACKED ||
	    (edition_latest(file->ino, &latest) && latest.version == file->facts.attr.version))
		return false;
	return round->flushing || file->note.first_closed_ns + OVERDUE_NS < round->surveyed_ns;
}

static bool has_content(const struct subject *file, const struct shadow *name, struct edition *edition)
{
	return name->ino == file->ino && edition_get(file->ino, name->edition, edition) &&
	       edition->version == file->version && !(edition->flags & (EDITION_DRAFT | EDITION_MISSING));
}

static bool is_fulfilled(const struct subject *file, const struct wish *wish, struct shadow *there)
{
	struct edition edition;

	return shadow_at(wish->dir->ino, wish->name, there) && has_content(file, there, &edition);
}

static bool find_gaps(const struct subject *file, struct shadow *name)
{
	for (struct edition at = { 0 }; edition_next(file->ino, &at);)
		if (at.flags & EDITION_GAPS && at.version == file->version)
			return shadow_of_edition(file->ino, at.number, name);
	return false;
}

/* From worse to better. */
enum use {
	NO_USE,
	STAYS,
	IS_REPLACED, /* by something closed, so it should not be missing meanwhile */
	LEAVES,
};

static enum use use_of(struct round *round, const struct subject *file, const struct shadow *name)
{
	const struct wish *wish = round_wish(round, name->dir, name->hash);
	struct edition edition;

	if (!has_content(file, name, &edition) || edition.flags & (EDITION_UNSHARED | EDITION_GAPS))
		return NO_USE;
	if (name_is_hidden(name->name.text))
		return LEAVES;
	if (wish && wish->target == file && !wish->idle)
		return STAYS;
	if (survey_spares(round, name))
		return NO_USE;
	if (!wish || wish->idle)
		return STAYS;
	return wish->target && !wish->target->name && !file_is_in_flux(wish->target) ? IS_REPLACED : LEAVES;
}

/* Goes on from one name of a file to the next, since it may have thousands. Zeroed at first. */
struct search {
	struct shadow at, source;
};

static enum use search_on(struct round *round, const struct subject *file, struct search *search, enum use best)
{
	for (; best != LEAVES && shadow_next_of(file->ino, &search->at); round_share_loop()) {
		const enum use use = use_of(round, file, &search->at);

		if (use > best) {
			best = use;
			search->source = search->at;
		}
	}
	return best;
}

static enum use find_source(struct round *round, const struct subject *file, struct search *search)
{
	enum use use = NO_USE;

	if (search->source.ino) {
		if (shadow_at(search->source.dir, search->source.name.text, &search->source))
			use = use_of(round, file, &search->source);
		use = search_on(round, file, search, use);
	}
	if (use)
		return use;
	*search = (struct search){ 0 };
	return search_on(round, file, search, NO_USE);
}

struct wish *file_needs_draft(struct round *round, const struct subject *file)
{
	struct search search = { 0 };
	struct shadow name;

	if (!S_ISREG(file->facts.attr.mode) || find_gaps(file, &name))
		return NULL;
	subject_for_each_wish(wish, file) if (!is_fulfilled(file, wish, &name)) return find_source(round, file, &search)
		? NULL
		: wish;
	return NULL;
}

static struct subject *subject_of(const struct errand *errand)
{
	return round_subject(errand->arg, errand->act.to.ino);
}

static bool is_held(const struct errand *errand)
{
	return turn_is_held(errand->arg, subject_of(errand));
}

/* Whether looking again has taken in someone else's change. */
static bool was_renewed(const struct shadow *name)
{
	struct edition before, after;

	return S_ISREG(name->type) && edition_get(name->ino, name->edition, &before) && !keeper_recheck(name->ino) &&
	       edition_get(name->ino, name->edition, &after) &&
	       memcmp(&before.stamp, &after.stamp, sizeof(before.stamp)) != 0;
}

static void warn_if_leading_in(const struct shadow *link, const char *text)
{
	char *path = *text == '/' && path_below(text, job.mount_path) ? shadow_path(link->dir, link->name.text) : NULL;

	if (path && !db_begin(DB_FREES)) {
		news_conflict("%s is a link into the mount, so it leads nowhere after the job; make it relative", path);
		db_commit();
	}
	free(path);
}

static void on_placed(const struct errand *errand, int err)
{
	const struct act *act = &errand->act;
	const bool far = act->from.dir != act->to.dir || !name_is_hidden(act->from.name.text);
	const bool unshared = (err == -EXDEV && far) || (err == -E_CANNOT_KEEP && act->kind == DEED_LINK);
	struct round *round = errand->arg;

	if (!err) {
		if (errand->data && S_ISLNK(act->to.type))
			warn_if_leading_in(&act->to, errand->data);
		pace.written_files += act->flags & DEED_OURS && act->kind == DEED_MOVE;
		return;
	}
	if (act->kind == DEED_MAKE || (!unshared && err != -E_CHANGED)) {
		turn_missed(round, subject_of(errand), err == -EAGAIN ? HELD : FAILED, err);
		return;
	}
	if (err == -E_CANNOT_KEEP)
		news_lost(LOST_HARD_LINKS);
	err = !unshared && was_renewed(&act->from)
		      ? 0
		      : edition_add_flags(act->to.ino, act->from.edition, EDITION_UNSHARED);
	round->widened = true;
	round->in_vain |= !unshared && act->flags & DEED_OURS && act->kind == DEED_MOVE;
	turn_missed(round, subject_of(errand), err ? FAILED : AGAIN, err);
}

static int plan_making(const struct subject *file, struct errand *errand)
{
	struct act *act = &errand->act;
	int len;

	act->kind = DEED_MAKE;
	act->version = file->version;
	act->to.edition = edition_new_number(file->ino);
	if (!S_ISLNK(act->to.type))
		return 0;
	errand->data = xmalloc(PATH_MAX);
	len = vfs_readlink(file->ino, errand->data);
	errand->data_len = (uint32_t)len + 1;
	if (len < 0)
		free(errand->data);
	return MIN(len, 0);
}

/* A file stays torn when a part is changed in good order. That needs no further copy each time. */
static bool follows_in_order(const struct subject *file, const struct shadow *name)
{
	struct edition edition;
	struct shadow there;

	return file->facts.in_order && shadow_at(name->dir, name->name.text, &there) && there.ino == file->ino &&
	       edition_get(there.ino, there.edition, &edition) && edition.flags & EDITION_TORN;
}

static void plan_from(struct round *round, struct errand *errand, enum use use)
{
	struct act *act = &errand->act;
	struct edition edition = { 0 };

	edition_get(act->from.ino, act->from.edition, &edition);
	act->kind = use == LEAVES ? DEED_MOVE : DEED_LINK;
	act->flags = edition.flags & EDITION_FRESH ? DEED_OURS : 0;
	if (edition.flags & EDITION_TORN && !follows_in_order(subject_of(errand), &act->to))
		act->flags |= DEED_TORN;
	act->to.edition = act->from.edition;
	if (use != STAYS)
		dirs_enter(round, act->from.dir);
}

static void place_at(struct round *round, struct subject *file, const struct wish *wish, const struct shadow *source,
		     enum use use)
{
	const struct attr *attr = &file->facts.attr;
	struct errand errand = { .act.from = *source, .is_held = is_held, .done = on_placed, .arg = round };
	const struct verdict verdict = removals_displace(round, wish, file);
	int err = 0;

	if (verdict.outcome) {
		turn_missed(round, file, verdict.outcome, verdict.err);
		return;
	}
	errand.act.to = shadow_make(wish->dir->ino, wish->name, file->ino, 0, attr->mode);
	errand.act.given = given_of(attr, 0);
	errand.act.atime_ns = attr->atime_ns;
	dirs_enter(round, wish->dir->ino);
	if (use)
		plan_from(round, &errand, use);
	else
		err = plan_making(file, &errand);
	if (err) {
		turn_missed(round, file, err == -ESTALE ? AGAIN : FAILED, err);
		return;
	}
	if (use == IS_REPLACED && (err = acts_do(&errand)) != -E_CANNOT_KEEP) {
		on_placed(&errand, err);
		return;
	}
	if (use == IS_REPLACED)
		errand.act.kind = DEED_MOVE;
	acts_queue(&errand);
}

/* Theirs keeps the name. */
static void place_with_gaps(struct round *round, struct subject *file, const struct shadow *hidden)
{
	const struct wish *wish = list_first(&file->wishes, struct wish, of_target);
	struct errand errand = { .act = { .kind = DEED_MOVE, .flags = DEED_OURS, .from = *hidden } };
	char *ours, *theirs = shadow_path(wish->dir->ino, wish->name);
	int err;

	errand.act.to = shadow_make(hidden->dir, conflict_name(wish->name, randombytes_random()).text, file->ino,
				    hidden->edition, S_IFREG);
	ours = shadow_path(hidden->dir, errand.act.to.name.text);
	dirs_enter(round, hidden->dir);
	err = acts_do(&errand);
	if (err) {
		turn_missed(round, file, FAILED, err);
	} else if (!db_begin(DB_FREES)) {
		news_conflict("someone else changed or removed %s; the mount's version is kept as %s, with holes "
			      "for any part that the stores did not hold",
			      theirs, ours);
		db_commit();
	}
	free(ours);
	free(theirs);
}

void file_place(struct round *round, struct subject *file)
{
	struct search search = { 0 };
	struct shadow name;

	acts_clear_way(file->ino, 0, NULL);
	if (find_gaps(file, &name)) {
		if (name_is_hidden(name.name.text))
			place_with_gaps(round, file, &name);
		return;
	}
	subject_for_each_wish(wish, file)
	{
		enum use use;

		round_share_loop();
		acts_clear_way(file->ino, wish->dir->ino, wish->name);
		if (file->verdict.outcome > OPEN || is_fulfilled(file, wish, &name))
			continue;
		use = find_source(round, file, &search);
		if (!use && S_ISREG(file->facts.attr.mode)) {
			/* An open file's other names get their content when it is closed. */
			if (file->verdict.outcome != OPEN)
				turn_missed(round, file, AGAIN, 0);
			return;
		}
		place_at(round, file, wish, &search.source, use);
	}
}

static ssize_t list_xattrs(void *subject, char *names, size_t size)
{
	return vfs_listxattr(((struct subject *)subject)->ino, names, size);
}

static ssize_t get_xattr(void *subject, const char *name, void *value, size_t size)
{
	return vfs_getxattr(((struct subject *)subject)->ino, name, value, size);
}

static int load_xattrs(struct subject *subject, struct errand *errand)
{
	char *buffer = xmalloc(BLOCK_BYTES);
	struct request request = { 0 };
	struct item item = { 0 };
	int err = xattrs_load(&request, &item, buffer, &(struct xattr_source){ list_xattrs, get_xattr, subject });

	errand->xattrs_len = err ? 0 : item.xattrs_len;
	if (errand->xattrs_len)
		errand->data = memcpy(xmalloc(item.xattrs_len), buffer, item.xattrs_len);
	free(buffer);
	return err;
}

static void tell_of_lost_mode(const struct shadow *name)
{
	char *path = shadow_path(name->dir, name->name.text);

	if (path && !db_begin(DB_FREES)) {
		news_conflict("someone else changed %s; that version keeps its own mode and owner", path);
		db_commit();
	}
	free(path);
}

static void on_attrs_set(const struct errand *errand, int err)
{
	struct round *round = errand->arg;
	const struct shadow *name = &errand->act.to;

	/* It is someone else's now, and so are its attributes. */
	if (err == -E_CHANGED && (was_renewed(name) || (name->edition && S_ISREG(name->type))) &&
	    errand->act.flags & DEED_MODE)
		tell_of_lost_mode(name);
	else if (err && err != -E_CHANGED)
		round_judge(round, &subject_of(errand)->verdict, FAILED, err);
}

static uint32_t differences(const struct round *round, const struct subject *subject, const struct given *given)
{
	const struct attr *attr = &subject->facts.attr;
	/* A directory's time may have moved only for names that are excluded. */
	const bool by_the_way = subject->name && round->filter->count && attr->mtime_ns == attr->ctime_ns;
	uint32_t flags = 0;

	if ((given->mode != attr->mode || (given->marks ^ attr->marks) & MARK_MODE_CHOSEN) && !S_ISLNK(attr->mode))
		flags |= DEED_MODE;
	if (given->uid != attr->uid || given->gid != attr->gid)
		flags |= DEED_OWNER | DEED_MODE;
	if (given->mtime_ns != attr->mtime_ns && (!by_the_way || given->mtime_ns == TIME_DISTURBED))
		flags |= DEED_TIMES;
	return flags | (given->xattr_sum != subject->facts.xattr_sum ? DEED_XATTRS : 0);
}

void attrs_follow(struct round *round, struct subject *subject, const struct shadow *name)
{
	struct errand errand = { .act = { .kind = DEED_ATTRS, .to = *name }, .done = on_attrs_set, .arg = round };
	struct edition edition;
	int err = 0;

	if (!edition_get(name->ino, name->edition, &edition))
		return;
	errand.act.flags = differences(round, subject, &edition.given);
	errand.act.given = given_of(&subject->facts.attr, subject->facts.xattr_sum);
	errand.act.atime_ns = subject->facts.attr.atime_ns;
	if (errand.act.flags & DEED_XATTRS)
		err = load_xattrs(subject, &errand);
	if (err)
		round_judge(round, &subject->verdict, err == -ESTALE ? AGAIN : FAILED, err);
	else if (errand.act.flags)
		acts_queue(&errand);
}

struct landing {
	struct round *round;
	struct subject **files;
};

static int tell_home(void *arg, size_t i)
{
	const struct landing *landing = arg;
	struct subject *file = landing->files[i];
	struct shadow name;
	int err;

	if (file->verdict.outcome || !S_ISREG(file->facts.attr.mode) || file->facts.flags & INODE_BACKED ||
	    !is_fulfilled(file, list_first(&file->wishes, struct wish, of_target), &name))
		return 0;
	err = shadow_check() ? -EIO : backing_landed(file->ino, file->version);
	if (!err)
		pace_note_freeing();
	else if (err != -EBUSY && err != -ESTALE)
		round_judge(landing->round, &file->verdict, FAILED, err);
	return 0;
}

void files_conclude(struct round *round, struct subject **files, size_t count)
{
	struct shadow name;

	acts_finish();
	for (size_t i = 0; i < count; i++) {
		subject_for_each_wish(wish, files[i])
		{
			round_share_loop();
			acts_clear_way(files[i]->ino, 0, NULL);
			if (!files[i]->verdict.outcome && files[i]->version == files[i]->facts.attr.version &&
			    is_fulfilled(files[i], wish, &name))
				attrs_follow(round, files[i], &name);
		}
	}
	acts_finish();
	crash_point("backing-landed");
	fiber_each(count, LANDED_WIDTH, tell_home, &(struct landing){ round, files });
}
