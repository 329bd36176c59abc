/*
 * A file that stays open gets its name only when it is closed, since it may be a checkpoint. Logs are the exception:
 * they get their name at once, and grow there. Nothing tells for sure which is which, so a log must be lines of text,
 * and must be named, opened or written like one. Only a name that leaves no doubt lets it take an older file's place.
 */
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "fs/client/vfs.h"
#include "staging/writeback/in_place.h"

#define LOOK_NS (2 * NS_PER_S)
/* With very many open files, looking at them takes at most this share of the time. */
#define REST_FACTOR 10
#define LOG_WIDTH 16
#define SAMPLE_BYTES 4096
#define SLOW_STEPS 3
#define DIGITS "0123456789"
#define SLOW_BYTES_PER_S (256 * KIB)

static const char *const log_names[] = { "log",	      "log.*",	     "*[._-]log",
					 "*.log.*",   "*logfile*",   "*stdout*",
					 "*stderr*",  "*.err",	     "*.[oe][0-9][0-9][0-9]*",
					 "nohup.out", "slurm-*.out", "job.out",
					 "run.out",   NULL };
static const char *const checkpoint_names[] = { "*ckpt*", "*chk*",   "*check*", "*restart*", "*rst",	"*dump*",
						"*save*", "*state*", "*snap*",	"*.tmp",     "*.part*", NULL };
static const char *const output_names[] = { "*.out",	 "out",		 "out.txt",  "output",		"output.txt",
					    "progress*", "*.[oe][0-9]*", "log[_-]*", "*[._-]log[._-]*", NULL };

/* What the flusher has seen of a file that is open. */
struct sighting {
	struct table_link by_ino;
	struct list link;
	uint64_t size, shown_size;
	int64_t seen_ns;
	unsigned int slow_steps;
	bool is_checked; /* the file there is known to be its start */
	bool is_refused; /* until it is closed */
	/* In this pass */
	struct dirty_inode *file;
	struct in_place plan;
	bool needs_name;
};

struct look {
	struct flush_pass *pass;
	struct sighting **sightings;
};

static struct table sightings;
static struct list all;
static int64_t next_look_ns;

static bool matches(const char *name, const char *const *patterns)
{
	while (*patterns && fnmatch(*patterns, name, FNM_CASEFOLD))
		patterns++;
	return *patterns;
}

/* 1, 0 or -errno; -EAGAIN while it has no line. */
static int ends_in_text(uint64_t ino, uint64_t size)
{
	const size_t len = MIN(size, SAMPLE_BYTES);
	unsigned char sample[SAMPLE_BYTES];
	struct handle *handle;
	ssize_t got = vfs_open(FROM_DAEMON, ino, O_RDONLY, &handle);

	if (got)
		return (int)got;
	got = vfs_read_in_passing(handle, sample, len, size - len);
	vfs_close(handle);
	for (ssize_t i = 0; i < got; i++)
		if (sample[i] < '\a' || (sample[i] > '\r' && sample[i] < ' ' && sample[i] != '\033'))
			return 0;
	return got < 0									? (int)got
	       : memchr(sample, '\n', (size_t)got) || memchr(sample, '\r', (size_t)got) ? 1
											: -EAGAIN;
}

static const struct dirty_entry *entry_of(const struct dirty_inode *file)
{
	return list_first(&file->entries, struct dirty_entry, of_target);
}

static void note_size(struct sighting *sighting, uint64_t size)
{
	const int64_t now = monotonic_ns();
	const uint64_t most = (uint64_t)((now - sighting->seen_ns) / NS_PER_S + 1) * SLOW_BYTES_PER_S;

	if (size != sighting->size)
		sighting->slow_steps =
			!sighting->seen_ns || size - sighting->size <= most ? sighting->slow_steps + 1 : 0;
	sighting->size = size;
	sighting->seen_ns = now;
}

/* Of such files, a restart takes the one with the highest number. */
static bool may_be_of_series(const struct dirty_entry *entry)
{
	return strpbrk(entry->name, DIGITS) || (entry->dir->name && strpbrk(entry->dir->name, DIGITS));
}

static bool is_log(const struct sighting *sighting, const struct dirty_entry *entry, bool replaces)
{
	if (matches(entry->name, log_names))
		return true;
	if (replaces || matches(entry->name, checkpoint_names))
		return false;
	return matches(entry->name, output_names) || sighting->file->state.appends ||
	       (sighting->slow_steps >= SLOW_STEPS && !may_be_of_series(entry));
}

/* Whether anything would be gone from the name. */
static bool would_replace(const struct dirty_inode *file, const struct backing_dentry *there)
{
	struct revision revision;

	return there->ino && (there->ino != file->ino || file->state.flags & INODE_CUT) &&
	       (!revision_get(there->ino, there->revision, &revision) || revision.stamp.size || revision.shared.bytes);
}

/* Whether it can start as an empty file: nothing of it is in an earlier revision alone, and no link is left behind. */
static bool may_start_afresh(struct flush_pass *pass, const struct dirty_inode *file,
			     const struct backing_dentry *there)
{
	struct extent extent = { 0 };
	struct revision revision;
	int found;

	if (there->ino && (!S_ISREG(there->type) || !revision_get(there->ino, there->revision, &revision) ||
			   revision.stamp.nlink > 1 ||
			   (there->ino != file->ino && !dirty_inode_is_gone(pass_get_inode(pass, there->ino)))))
		return false;
	if (file->state.attr.nlink != 1 || commit_is_held(pass, file) ||
	    (revision_latest(file->ino, &revision) && (there->ino != file->ino || !(file->state.flags & INODE_CUT))))
		return false;
	while ((found = vfs_extents(file->ino, extent.end, &extent, 1)) > 0)
		if (volume_is_backing(extent.volume))
			return false;
	return !found;
}

static bool is_shown(uint64_t ino)
{
	struct revision latest;

	return revision_latest(ino, &latest) && latest.flags & REVISION_LOG;
}

static void plan_growth(struct flush_pass *pass, struct sighting *sighting)
{
	sighting->plan = (struct in_place){ .open_size = sighting->size, .is_checked = sighting->is_checked };
	in_place_plan(pass, sighting->file, &sighting->plan);
}

static int judge(void *arg, size_t i)
{
	const struct look *look = arg;
	struct sighting *sighting = look->sightings[i];
	const struct dirty_inode *file = sighting->file;
	const struct dirty_entry *entry = entry_of(file);
	const bool shown = is_shown(file->ino);
	struct backing_dentry there = { 0 };
	struct found found;
	int text = 1;

	if (!entry || sighting->is_refused || writes_include(file->ino) || vfs_getattr(file->ino, &found))
		return 0;
	note_size(sighting, found.attr.size);
	sighting->is_checked &= shown;
	if (!sighting->size || (shown && sighting->size == sighting->shown_size))
		return 0;
	index_lookup(entry->dir->ino, entry->name, &there);
	if (!shown && ((!look->pass->flushing && file->note.first_ns + LOOK_NS > realtime_ns()) ||
		       !is_log(sighting, entry, would_replace(file, &there))))
		return 0;
	if (!shown && (text = ends_in_text(file->ino, sighting->size)) <= 0) {
		sighting->is_refused = !text;
		return 0;
	}
	if (there.ino == file->ino)
		plan_growth(look->pass, sighting);
	sighting->needs_name =
		!sighting->plan.how && !sighting->plan.err && !shown && may_start_afresh(look->pass, file, &there);
	sighting->is_refused =
		there.ino == file->ino && !sighting->plan.how && !sighting->plan.err && !sighting->needs_name;
	return 0;
}

/* Makes an empty file the latest revision, under a hidden name. */
static int make_empty(struct flush_pass *pass, const struct dirty_inode *file)
{
	struct revision latest, revision = { .ino = file->ino, .number = revision_new_number(file->ino) };
	struct backing_dentry name;
	const int err = hidden_file_make(pass, entry_of(file)->dir->ino, &revision, &name);

	if (err)
		return err;
	revision.flags = REVISION_FRESH | REVISION_PRIVATE | REVISION_LOG;
	if (revision_latest(file->ino, &latest) && revision_was_found(&latest))
		revision.flags |= REVISION_FOUND;
	revision.version = VERSION_PARTIAL;
	revision.applied = attrs_for_new(file, 0);
	return hidden_file_record(&revision, &name);
}

static void give_name(struct flush_pass *pass, struct sighting *sighting)
{
	struct dirty_inode *file = sighting->file;

	sighting->is_refused = make_empty(pass, file);
	if (sighting->is_refused)
		return;
	file->version = VERSION_PARTIAL;
	commit_file(pass, file);
}

static int plan_first_growth(void *arg, size_t i)
{
	const struct look *look = arg;

	if (look->sightings[i]->needs_name && !look->sightings[i]->is_refused)
		plan_growth(look->pass, look->sightings[i]);
	return 0;
}

/* A failure shows when the file is closed, and has its turn. */
static int grow(void *arg, size_t i)
{
	struct sighting *sighting = ((const struct look *)arg)->sightings[i];

	if (!sighting->plan.how)
		return 0;
	sighting->is_checked = !in_place_write(sighting->file, &sighting->plan);
	sighting->shown_size = sighting->is_checked ? sighting->size : 0;
	return 0;
}

static bool is_candidate(const struct dirty_inode *file)
{
	return file->status.outcome == OPEN && file->in_scope && file_is_in_flux(file) && entry_of(file) &&
	       index_has_dir(entry_of(file)->dir->ino);
}

static struct sighting *sighting_of(struct dirty_inode *file)
{
	struct sighting *sighting = table_find(&sightings, file->ino, 0, struct sighting, by_ino);

	if (!sighting) {
		sighting = xcalloc(1, sizeof(*sighting));
		table_insert(&sightings, &sighting->by_ino, file->ino, 0);
		list_append(&all, &sighting->link);
	}
	sighting->file = file;
	sighting->plan = (struct in_place){ 0 };
	sighting->needs_name = false;
	return sighting;
}

static void forget_closed(const struct flush_pass *pass)
{
	list_for_each(sighting, &all, struct sighting, link) {
		if (sighting->file || pass->scope.count) {
			sighting->file = NULL;
			continue;
		}
		table_remove(&sightings, &sighting->by_ino);
		list_remove(&sighting->link);
		free(sighting);
	}
}

static void look_at(struct look *look, size_t count)
{
	const int64_t began_ns = monotonic_ns();

	oplog_run_queued();
	fiber_each(count, LOG_WIDTH, judge, look);
	for (size_t i = 0; i < count && !pace.stopped; i++, pass_yield())
		if (look->sightings[i]->needs_name)
			give_name(look->pass, look->sightings[i]);
	oplog_run_queued();
	fiber_each(count, LOG_WIDTH, plan_first_growth, look);
	for (size_t i = 0; i < count; i++, pass_yield()) {
		struct sighting *sighting = look->sightings[i];

		if (sighting->plan.how && !in_place_prepare(look->pass, sighting->file, &sighting->plan))
			sighting->plan.how = NOT_IN_PLACE;
	}
	fiber_each(count, LOG_WIDTH, grow, look);
	next_look_ns = monotonic_ns() + MAX(LOOK_NS, MIN(REST_FACTOR * (monotonic_ns() - began_ns), 15 * LOOK_NS));
}

void logs_run(struct flush_pass *pass)
{
	size_t count;
	struct dirty_inode **files = pass_pick(pass, is_candidate, NULL, &count);
	struct look look = { pass, xcalloc(count + 1, sizeof(struct sighting *)) };

	for (size_t i = 0; i < count; i++, pass_yield())
		look.sightings[i] = sighting_of(files[i]);
	if (count && !pass_should_end(pass) && (pass->flushing || pass->temps_due || monotonic_ns() >= next_look_ns))
		look_at(&look, count);
	for (size_t i = 0; i < count; i++, pass_yield()) {
		files[i]->is_shown = !look.sightings[i]->is_refused && is_shown(files[i]->ino);
		pass->logs_due_ns = look.sightings[i]->is_refused ? pass->logs_due_ns : next_look_ns;
	}
	forget_closed(pass);
	free(look.sightings);
	free(files);
}
