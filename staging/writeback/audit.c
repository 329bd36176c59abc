/*
 * Before the stores go, and for a stage-out: looks whether what was written back is still there. Where someone else has
 * removed or changed it, the stores have the only copy, and it is written once more.
 */
#include <stdlib.h>

#include "staging/writeback/compare.h"
#include "staging/writeback/oplog_pack.h"
#include "staging/writeback/pass.h"

struct audit {
	struct flush_pass *pass;
	bool claims; /* for a stage-out */
	size_t count;
	struct backing_dentry names[OPLOG_MAX_OPS];
	struct stat_query queries[OPLOG_MAX_OPS];
};

static int record(const struct backing_dentry *name, uint32_t flags, const char *path, const char *sequel)
{
	int err = revision_add_flags(name->ino, name->revision, flags);

	if (err || !sequel || (err = db_begin(DB_FREES)))
		return err;
	report_conflict("someone else removed %s; %s", path, sequel);
	return db_commit();
}

/* The note comes first: without the flags it does nothing, and the next audit begins again. */
static int write_again(struct audit *audit, const struct backing_dentry *name, const struct stat_query *query)
{
	const bool removed = !query->stamp.mode, yields = !removed && !audit->claims;
	int err;

	if (yields && !S_ISREG(name->type))
		return 0;
	err = S_ISREG(name->type) ? changelog_rewrite(name->ino) : changelog_renote_name(name->dir, name->name.text);
	if (err == -ENODATA && removed)
		return record(name, REVISION_LOST | REVISION_UNSHARED, query->path, "the stores have no copy of it");
	if (err)
		return err == -ENODATA || err == -ESTALE ? 0 : err;
	audit->pass->widened = audit->pass->again = true;
	return record(name, REVISION_MISSING | (yields ? REVISION_YIELDS : 0), query->path,
		      removed ? "it is written again" : NULL);
}

static int judge(struct audit *audit, const struct backing_dentry *name, const struct stat_query *query)
{
	struct revision revision;

	if (query->err)
		return query->err == -EACCES ? 0 : query->err;
	if (!revision_get(name->ino, name->revision, &revision) || revision.flags & (REVISION_GAPS | REVISION_MISSING))
		return 0;
	if (query->stamp.mode && (!revision_is_jobs(&revision) || stamp_has_content(&query->stamp, &revision.stamp)))
		return 0;
	/* Someone else has only appended to it. */
	if (!audit->claims && stamp_extends(&query->stamp, &revision.stamp) &&
	    compare_start(&(struct outside_file){ name->ino, name->revision, query->path, query->stamp, false },
			  revision.stamp.size) > 0)
		return 0;
	return write_again(audit, name, query);
}

static void stat_names(struct audit *audit)
{
	backing_stat(audit->queries, audit->count, 0);
	for (size_t i = 0; i < audit->count; i++) {
		const int err = judge(audit, &audit->names[i], &audit->queries[i]);

		if (err)
			pass_error(audit->pass, "cannot check", audit->queries[i].path, err);
		free((char *)audit->queries[i].path);
	}
	audit->count = 0;
	report_progress();
}

/* What the job has only read is not its to keep, unless a stage-out asks for it. */
static enum walk_step visit(void *arg, const struct backing_dentry *name)
{
	struct audit *audit = arg;
	struct revision revision;
	char *path;

	if (pace.stopped || name_is_hidden(name->name.text))
		return WALK_PAST;
	if (S_ISDIR(name->type) ||
	    (!audit->claims && !(revision_get(name->ino, name->revision, &revision) && revision_is_jobs(&revision))) ||
	    !(path = oplog_path_at(name)))
		return WALK_INTO;
	audit->names[audit->count] = *name;
	audit->queries[audit->count++] = (struct stat_query){ .path = path };
	if (audit->count == OPLOG_MAX_OPS)
		stat_names(audit);
	return WALK_PAST;
}

static void claim(struct audit *audit, const char *path)
{
	struct backing_dentry found = { .ino = ROOT_INO, .type = S_IFDIR };

	for (struct name name; path_step(&path, name.text);)
		if (!index_lookup(found.ino, name.text, &found))
			return;
	if (visit(audit, &found) == WALK_INTO)
		pass_walk(found.ino, visit, audit);
}

void audit_run(struct flush_pass *pass)
{
	struct audit *audit;

	if (!pass->claimed.count && !pass->audits)
		return;
	audit = xcalloc(1, sizeof(*audit));
	audit->pass = pass;
	audit->claims = true;
	for (size_t i = 0; i < pass->claimed.count; i++, pass_yield())
		claim(audit, pass->claimed.paths[i]);
	stat_names(audit);
	audit->claims = false;
	if (pass->audits)
		pass_walk(ROOT_INO, visit, audit);
	stat_names(audit);
	pass->interrupted |= pace.stopped;
	free(audit);
}
