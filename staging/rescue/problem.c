#include <inttypes.h>
#include <stdlib.h>

#include "staging/rescue/save.h"
#include "staging/rescue/shards.h"

/* Takes over `reason`. */
static json_t *new_problem(const struct dentry *dentry, const char *kind, char *reason)
{
	char *path = dentry_path(dentry);
	json_t *problem =
		json_pack("{s:o, s:s, s:o}", "path", json_bytes(path), "kind", kind, "reason", json_bytes(reason));

	free(path);
	free(reason);
	return problem;
}

static void tell(const struct saving *saving, json_t *problem)
{
	saving->request->problem(problem);
	json_decref(problem);
}

static json_t *loss_to_json(const struct loss *loss)
{
	static const char *const causes[] = {
		[LOSS_NO_STORE] = "store missing",
		[LOSS_SHORT_OBJECT] = "data file missing or too short",
		[LOSS_UNREADABLE] = "unreadable",
		[LOSS_UNWRITTEN] = "its disk has lost writes, or someone changed its data file",
		[LOSS_NOT_COPIED] = "being written when its node was lost",
		[LOSS_IN_BACKING] = "in the backing directory",
	};
	json_t *range = json_pack("{s:I, s:I, s:s}", "offset", (json_int_t)loss->key.first, "length",
				  (json_int_t)loss->key.second, "cause", causes[loss->cause]);

	if (loss->volume != NO_VOLUME) {
		json_object_set_new(range, "node", json_integer(volume_node(loss->volume)));
		json_object_set_new(range, "disk", json_integer(volume_disk(loss->volume)));
	}
	return range;
}

static char *explain(const struct file_outcome *outcome, uint64_t lost_bytes)
{
	if (outcome->doubt)
		return xstrdup(outcome->doubt);
	if (!lost_bytes)
		return xasprintf("it was being written, and a missing store may hold more than its %" PRIu64 " bytes",
				 outcome->size);
	return xasprintf("%" PRIu64 " of its %" PRIu64 "%s bytes are missing", lost_bytes, outcome->size,
			 outcome->size_unknown ? " or more" : "");
}

/* A range may be lost for two causes. */
static uint64_t count_lost(const struct rows *losses)
{
	struct rows sorted = ROWS_OF(struct row_key);
	uint64_t bytes = 0, reached = 0;

	for (size_t i = 0; i < losses->count; i++) {
		const struct row_key *range = rows_at(losses, i);

		rows_add(&sorted, range->first, range->second);
	}
	rows_sort(&sorted);
	for (size_t i = 0; i < sorted.count; i++) {
		const struct row_key *range = rows_at(&sorted, i);
		const uint64_t end = MAX(reached, range->first + range->second);

		bytes += end - MAX(reached, range->first);
		reached = end;
	}
	rows_free(&sorted);
	return bytes;
}

void tell_incomplete(const struct saving *saving, const struct dentry *dentry, const struct file_outcome *outcome,
		     const char *saved_as)
{
	json_t *missing = json_array(), *problem;

	for (size_t i = 0; i < outcome->losses.count; i++)
		json_array_append_new(missing, loss_to_json(rows_at(&outcome->losses, i)));
	problem = new_problem(dentry, "incomplete", explain(outcome, count_lost(&outcome->losses)));
	json_object_set_new(problem, "size",
			    outcome->size_unknown ? json_null() : json_integer((json_int_t)outcome->size));
	json_object_set_new(problem, "missing", missing);
	json_object_set_new(problem, "saved_as", json_bytes(saved_as));
	saving->result->incomplete++;
	tell(saving, problem);
}

void tell_lost_directory(const struct saving *saving, const struct dentry *dentry)
{
	uint64_t ino = dentry->inode ? dentry->inode->key.first : ROOT_INO;
	bool has_store = catalog_store(&saving->catalog, volume_of(ino_home(ino), 0));
	const char *found = saving->tree.incomplete->parent->name;
	char *reason;

	if (dir_was_split(&saving->catalog, ino))
		reason = xasprintf("some of its names were in a store that is missing or damaged; a file whose name is "
				   "in doubt lies in %s/%" PRIx64,
				   found, ino);
	else
		reason = xasprintf("its records %s; what is found of it lies in %s/%" PRIx64,
				   has_store ? "are damaged" : "were in a store that is missing", found, ino);
	saving->result->incomplete++;
	tell(saving, new_problem(dentry, "directory", reason));
}

void tell_failure(const struct saving *saving, const struct dentry *dentry, const char *doing, int err)
{
	const char *cause = strerror(-err);

	if (err == -EEXIST)
		cause = "it is there already, and is not replaced from a store that may be damaged";
	if (err == -E_TAMPERED)
		cause = "someone has shortened its temporary file";
	if (err == -EBUSY)
		cause = "a store is in the way";
	saving->result->failed++;
	tell(saving, new_problem(dentry, "failed", xasprintf("cannot %s: %s", doing, cause)));
}

void tell_kept(const struct saving *saving, const struct dentry *dir, const char *name, const struct replacement *how)
{
	struct name aside = conflict_name(name, how->mark);
	char *in = dentry_path(dir), *text;

	if (how->kept == KEPT_PREV)
		backup_name(name, &aside);
	text = xasprintf("%s/%s %s: the version that was there is kept as %s", in, name,
			 how->flags & REPLACE_TORN ? "may be half written" : "was there already", aside.text);
	saving->result->conflicts++;
	saving->request->warn(text);
	free(text);
	free(in);
}
