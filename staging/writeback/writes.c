/*
 * Drafts that are being written. A write goes on by itself if its round ends first, and a draft that comes out whole
 * becomes an edition under its hidden name, where any later round finds it.
 */
#include <stdlib.h>
#include <unistd.h>

#include "fs/base/crash.h"
#include "staging/writeback/round.h"

#define FILES_PER_CHANGE 8
#define OPEN_GROUP_MOST 256
/* Files that are open for less than this never get a draft in the background. */
#define LONG_OPEN_NS (3 * NS_PER_S)

struct member {
	struct table_link by_ino;
	struct write *write;
	uint64_t dir;
	struct given given;
	bool was_open;
};

struct write {
	struct list link;
	unsigned int refs;
	bool running, looking;
	int64_t began_ns;
	uint64_t looks; /* what its drafts last looked like, summed up */
	char *first_path;
	size_t count;
	struct draft *drafts;
	struct member *members;
};

static struct list writes;
static struct table members;

bool writes_include(uint64_t ino)
{
	return table_find(&members, ino, 0, struct member, by_ino);
}

char *writes_busy_path(void)
{
	const struct write *write = list_first(&writes, struct write, link);

	return write ? xasprintf("%s%s", job.backing_path, write->first_path) : NULL;
}

void writes_list_slow(struct lines *lines)
{
	list_for_each(write, &writes, struct write, link)
		if (monotonic_ns() - write->began_ns > LONG_OPEN_NS)
			lines_add(lines, "%s%s has been on its way for %lld s", job.backing_path, write->first_path,
				  (monotonic_ns() - write->began_ns) / NS_PER_S);
}

const struct draft *write_result(const struct write *write, size_t i)
{
	return &write->drafts[i];
}

void write_put(struct write *write)
{
	if (--write->refs)
		return;
	for (size_t i = 0; i < write->count; i++)
		free((char *)write->drafts[i].dir);
	free(write->drafts);
	free(write->members);
	free(write->first_path);
	free(write);
}

static void promote(struct draft *draft, const struct member *member)
{
	struct edition edition = { .ino = draft->ino, .number = draft->edition, .version = draft->version };
	struct edition latest;
	int err = db_begin(DB_FREES);

	edition.flags = EDITION_FRESH | (draft->with_gaps ? EDITION_GAPS : 0) | (draft->torn ? EDITION_TORN : 0);
	if (edition_latest(draft->ino, &latest) && edition_was_found(&latest))
		edition.flags |= EDITION_FOUND;
	edition.stamp = draft->stamp;
	edition.given = member->given;
	edition.flags |= draft->stays_private ? EDITION_PRIVATE : 0;
	/* A mode that nobody has chosen is right as the directory has made it. */
	if (!draft->stays_private && edition.given.marks & MARK_MODE_CHOSEN)
		edition.given.mode = draft->stamp.mode;
	if (!draft->stays_private && edition.given.marks & MARK_OWNER_CHOSEN)
		edition.given.gid = draft->stamp.gid;
	if (!err) {
		edition_put(&edition);
		err = db_commit();
	}
	draft->err = err;
	draft->whole = !err;
}

/* An open file may be closed unchanged. As the latest edition, its draft could then neither get a name nor go. */
static bool is_in_vain(const struct draft *draft, const struct member *member)
{
	struct edition latest;

	return member->was_open && edition_latest(draft->ino, &latest) && latest.version == draft->version;
}

static void run_write(void *arg)
{
	struct write *write = arg;
	bool freed = false;

	content_write(write->drafts, write->count);
	crash_point("backing-drafts-written");
	for (size_t i = 0; i < write->count; i++) {
		struct draft *draft = &write->drafts[i];

		pace.written_bytes += draft->written_bytes;
		freed |= draft->freed_bytes != 0;
		if (draft->err == -E_CHANGED_OUTSIDE && !draft->with_gaps) {
			draft->with_gaps = true;
			content_write(draft, 1);
			pace.written_bytes += draft->written_bytes;
		}
		draft->whole &= !is_in_vain(draft, &write->members[i]);
		if (draft->whole)
			promote(draft, &write->members[i]);
		table_remove(&members, &write->members[i].by_ino);
	}
	write->running = false;
	list_remove(&write->link);
	news_progress();
	if (freed)
		pace_note_freeing();
	waitq_wake_all(&pace.changed);
	write_put(write);
}

/* The draft that it has, or else the one that it is to get: beside its name, whose striping and quota it inherits. */
static struct shadow draft_of(struct round *round, const struct subject *file)
{
	const struct wish *wish = file_needs_draft(round, file);
	const uint32_t number = edition_new_number(file->ino);
	struct edition edition;
	struct shadow name;

	if (edition_get(file->ino, number - 1, &edition) && edition.flags & EDITION_DRAFT &&
	    !(edition.flags & EDITION_SPARE) && shadow_of_edition(file->ino, edition.number, &name))
		return name;
	wish = wish ? wish : list_first(&file->wishes, struct wish, of_target);
	return shadow_make(wish->dir->ino, draft_name(file->ino, number).text, file->ino, number, S_IFREG);
}

static int record_drafts(const struct write *write)
{
	int err = 0;

	for (size_t i = 0; i < write->count && !err; i++) {
		const struct draft *draft = &write->drafts[i];
		const struct shadow name =
			shadow_make(write->members[i].dir, draft_name(draft->ino, draft->edition).text, draft->ino,
				    draft->edition, S_IFREG);

		if (i % FILES_PER_CHANGE == 0 && (err = shadow_begin()))
			break;
		if (!edition_get(draft->ino, draft->edition, &(struct edition){ 0 }))
			edition_put(&(struct edition){
				.ino = draft->ino, .number = draft->edition, .flags = EDITION_DRAFT });
		shadow_put(&name);
		if ((i + 1) % FILES_PER_CHANGE == 0 || i + 1 == write->count)
			err = db_commit();
	}
	return err;
}

static bool yields_name(const struct subject *file)
{
	struct edition latest;

	return edition_latest(file->ino, &latest) && latest.flags & EDITION_YIELDS &&
	       latest.version == file->facts.attr.version && !file->facts.attr.writers;
}

struct write *write_start(struct round *round, struct subject **files, size_t count)
{
	struct write *write = xcalloc(1, sizeof(*write));
	int err = 0;

	*write = (struct write){ .refs = 1, .began_ns = monotonic_ns(), .count = count };
	write->first_path = wish_path(list_first(&files[0]->wishes, struct wish, of_target));
	write->drafts = xcalloc(count, sizeof(*write->drafts));
	write->members = xcalloc(count, sizeof(*write->members));
	for (size_t i = 0; i < count; i++) {
		const struct shadow name = draft_of(round, files[i]);

		dirs_enter(round, name.dir);
		modes_lend(files[i]->ino);
		write->members[i].write = write;
		write->members[i].dir = name.dir;
		write->members[i].was_open = file_is_in_flux(files[i]);
		write->members[i].given = given_of(&files[i]->facts.attr, files[i]->facts.xattr_sum);
		write->drafts[i] = (struct draft){ .ino = files[i]->ino, .edition = name.edition };
		write->drafts[i].dir = shadow_path(name.dir, ".");
		write->drafts[i].stays_private = edition_latest(files[i]->ino, &(struct edition){ 0 });
		write->drafts[i].evict = pace.wants_sweep;
		write->drafts[i].may_rest =
			files[i]->facts.attr.resting && !write->members[i].was_open && !files[i]->busy;
		write->drafts[i].may_hold = files[i]->busy;
		write->drafts[i].with_gaps = yields_name(files[i]);
		write->drafts[i].quick = !round->flushing && !files[i]->busy;
		if (!write->drafts[i].dir)
			err = -ENOENT;
	}
	err = err ? err : acts_doubt() ? acts_doubt() : record_drafts(write);
	for (size_t i = 0; i < count; i++)
		if (err)
			turn_missed(round, files[i], FAILED, err);
		else
			table_insert(&members, &write->members[i].by_ino, files[i]->ino, 0);
	if (err) {
		write_put(write);
		return NULL;
	}
	write->refs++;
	write->running = true;
	list_append(&writes, &write->link);
	fiber_spawn(run_write, write);
	return write;
}

/* A long write says nothing until it ends, so its drafts have to show that the backing directory does not hang. */
static void look_for_progress(struct write *write)
{
	struct look *looks = xcalloc(write->count, sizeof(*looks));
	uint64_t sum = 0;

	for (size_t i = 0; i < write->count; i++)
		looks[i].path = path_join(write->drafts[i].dir,
					  draft_name(write->drafts[i].ino, write->drafts[i].edition).text);
	acts_look(looks, write->count, 0);
	for (size_t i = 0; i < write->count; i++) {
		sum += (uint64_t)looks[i].stamp.mtime_ns + looks[i].stamp.used_bytes;
		free((char *)looks[i].path);
	}
	if (sum != write->looks)
		news_progress();
	write->looks = sum;
	free(looks);
}

static void look_in_background(void *write)
{
	look_for_progress(write);
	((struct write *)write)->looking = false;
	write_put(write);
}

bool write_await(struct round *round, struct write *write)
{
	int64_t look_ns = monotonic_ns() + job.timeout_ns / 2;

	while (write->running && round_wait(round, look_ns)) {
		if (monotonic_ns() < look_ns)
			continue;
		look_ns = monotonic_ns() + job.timeout_ns / 2;
		if (write->looking)
			continue;
		write->looking = true;
		write->refs++;
		fiber_spawn(look_in_background, write);
	}
	return !write->running;
}

static struct write *find(uint64_t ino, uint64_t above)
{
	const struct member *member = table_find(&members, ino, 0, struct member, by_ino);

	if (!above)
		return member ? member->write : NULL;
	list_for_each(write, &writes, struct write, link)
		for (size_t i = 0; i < write->count; i++)
			if (shadow_within(write->members[i].dir, above))
				return write;
	return NULL;
}

static bool await_all(struct round *round, uint64_t ino, uint64_t above)
{
	bool ended = true;

	for (struct write *write; ended && (write = find(ino, above));) {
		write->refs++;
		ended = write_await(round, write);
		write_put(write);
	}
	return ended;
}

bool writes_await_file(struct round *round, uint64_t ino)
{
	return await_all(round, ino, 0);
}

bool writes_await_below(struct round *round, uint64_t dir)
{
	return await_all(round, 0, dir);
}

static bool is_open_with_data(const struct subject *file)
{
	if (file->verdict.outcome != OPEN || !(file->facts.attr.size || file->facts.flags & INODE_UNSETTLED))
		return false;
	return shadow_has_dir(list_first(&file->wishes, struct wish, of_target)->dir->ino);
}

static void write_open(struct round *round, struct subject **files, size_t count, bool waits)
{
	struct write *write = write_start(round, files, count);

	if (!write)
		return;
	if (!waits || !write_await(round, write))
		count = 0;
	for (size_t i = 0; i < count; i++)
		if (write->drafts[i].err && write->drafts[i].err != -ESTALE)
			round_judge(round, &files[i]->verdict, FAILED, write->drafts[i].err);
		else if (write->drafts[i].whole)
			round_judge(round, &files[i]->verdict, AGAIN, 0);
	write_put(write);
}

/* The files that have just landed may all lie on other nodes than the one where a writer waits. */
void writes_for_open_files(struct round *round)
{
	const bool sweeps = pace.wants_sweep, waits = round->flushing || sweeps;
	size_t count, due = 0;
	struct subject **files = round_pick(round, is_open_with_data, NULL, &count);

	for (size_t i = 0; i < count; i++, round_share_loop())
		if (waits ? writes_await_file(round, files[i]->ino)
			  : round->drafts_due && !writes_include(files[i]->ino) &&
				    files[i]->note.first_ns + LONG_OPEN_NS <= realtime_ns())
			files[due++] = files[i];
	for (size_t done = 0; done < due && !round_yields(round); done += OPEN_GROUP_MOST)
		write_open(round, files + done, MIN(due - done, OPEN_GROUP_MOST), waits);
	free(files);
	if (sweeps && !round->scope.count && !round->interrupted) {
		pace.sweeps++;
		pace.wants_sweep = pace.wants_room;
	}
}
