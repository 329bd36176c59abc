/* Turns SRC and DST as typed into pairs: follows their links, finds the job, and refuses what cannot be meant. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/paths.h"
#include "fs/control/jobs.h"
#include "staging/common/path.h"
#include "staging/common/view.h"
#include "tools/stagectl/transfer/lint.h"
#include "tools/stagectl/transfer/pairs.h"

#define MOST_WITNESSES 16
#define MOST_LINKS 256
#define LINK_MOST_BYTES 512

/* The name that a source has inside a directory: as typed, even if it is a link. */
static char *own_name(const char *typed, const struct resolved_path *source)
{
	char *path = xasprintf("/%s", typed), *name;

	for (size_t len = strlen(path); len > 1 && path[len - 1] == '/';)
		path[--len] = '\0';
	if (!strcmp(path_name(path), ".") || !strcmp(path_name(path), ".."))
		name = xstrdup(path_name(source->path));
	else
		name = xstrdup(path_name(path));
	free(path);
	return name;
}

/* One existing directory for each outside file system. */
static void add_witness(struct pair_list *list, const char *path)
{
	char *dir = xstrdup(path);
	struct stat st = { 0 };
	json_t *witness;
	size_t i;

	while ((stat(dir, &st) || !S_ISDIR(st.st_mode)) && dir[1]) {
		char *slash = strrchr(dir, '/');

		slash[slash == dir] = '\0';
	}
	if (!list->witnesses)
		list->witnesses = json_array();
	json_array_foreach(list->witnesses, i, witness)
		if ((dev_t)json_get_int(witness, "dev") == st.st_dev)
			break;
	if (i == json_array_size(list->witnesses) && i < MOST_WITNESSES)
		json_array_append_new(list->witnesses, json_pack("{s:o, s:I, s:I, s:I}", "path", json_bytes(dir), "dev",
								 (json_int_t)st.st_dev, "ino", (json_int_t)st.st_ino,
								 "host", (json_int_t)view_of_host()));
	free(dir);
}

static int check_sides(const struct resolved_path *source, const struct resolved_path *target, enum direction direction,
		       struct reason *why)
{
	if (source->job && target->job && path_within(target->path, source->path))
		return reason_set(why, -EINVAL, "cannot copy %.450s into itself, to %.450s", source->path,
				  target->path);
	if (source->job && target->job)
		return reason_set(why, -EINVAL, "both %.400s and %.400s are in a StageFS mount; use cp for that",
				  source->path, target->path);
	if (!source->job && !target->job)
		return reason_set(
			why, -EINVAL,
			"neither %.400s nor %.400s is in a StageFS mount; check the paths against 'stagectl status'",
			source->path, target->path);
	if (direction == (source->job ? DIRECTION_IN : DIRECTION_OUT))
		return reason_set(why, -EINVAL, "%.400s is in the mount and %.400s is not; did you mean 'stagectl %s'?",
				  (source->job ? source : target)->path, (source->job ? target : source)->path,
				  source->job ? "out" : "in");
	if (target->job && path_within(target->path, source->path))
		return reason_set(why, -EINVAL,
				  "cannot copy %.400s into itself, to %.400s; name what is in it, with --into",
				  source->path, target->path);
	if (!path_valid(source->path) || !path_valid(target->path))
		return reason_set(why, -ENAMETOOLONG,
				  "%.800s: a name has more than 255 bytes, or the path more than 32768",
				  path_valid(source->path) ? target->path : source->path);
	return 0;
}

static int use_job(struct pair_list *list, const struct resolved_path *resolved, struct reason *why)
{
	if (list->job && list->job != resolved->job)
		return reason_set(why, -EINVAL, "%.800s belongs to another job than the paths before it",
				  resolved->path);
	if (!list->job) {
		const size_t len = strlen(resolved->path) - (resolved->inside[1] ? strlen(resolved->inside) : 0);

		list->job = resolved->job;
		list->mount = xasprintf("%.*s", (int)len, resolved->path);
	}
	return 0;
}

/* With one source: whether that is a file which goes inside the target. What cannot be seen from here is left open. */
static bool goes_inside(const struct resolved_path *source, const struct resolved_path *target, bool slash,
			struct typed_pair *pair)
{
	struct stat st = { 0 };

	/* Manifests name files, so there a source that is missing is taken for one. */
	if (resolved_stat(source, &st) && !pair->line) {
		pair->flags |= PAIR_LOOSE | (slash ? PAIR_SLASH : 0);
		return false;
	}
	if (S_ISDIR(st.st_mode) || slash)
		return !S_ISDIR(st.st_mode);
	if (!resolved_stat(target, &st))
		return S_ISDIR(st.st_mode);
	if (target->job && !pair->line)
		pair->flags |= PAIR_LOOSE;
	return false;
}

ssize_t no_link(const char *path, char *target) /* NOLINT(readability-non-const-parameter): a link_reader */
{
	(void)path, (void)target;
	return 0;
}

/* The first link in the mount that led to the source, if any: the copy stands for it. */
static void add_link(struct pair_list *list, const char *typed, const struct resolved_path *source)
{
	const char *inside = NULL;
	char *path = NULL;
	size_t same = 0;
	json_t *link;

	if (!path_follow(typed, no_link, &path) && strcmp(path, source->path) != 0) {
		while (path[same] == source->path[same])
			same++;
		same += path[same] == '/' && (!source->path[same] || source->path[same] == '/');
		*strchrnul(path + same, '/') = '\0';
		inside = path_below(path, list->mount);
	}
	link = inside ? json_bytes(inside) : NULL;
	if (link && !list->links)
		list->links = json_array();
	if (link && json_array_size(list->links) < MOST_LINKS && strlen(inside) < LINK_MOST_BYTES &&
	    !json_equal(link, json_array_get(list->links, json_array_size(list->links) - 1)))
		json_array_append(list->links, link);
	json_decref(link);
	free(path);
}

static void append(struct pair_list *list, struct typed_pair pair)
{
	if (!(list->count & (list->count + 1)))
		list->pairs = xrealloc(list->pairs, 2 * (list->count + 1) * sizeof(pair));
	list->pairs[list->count++] = pair;
	list->has_out |= pair.flags & PAIR_OUT;
}

int pairs_add(struct pair_list *list, const char *source, const char *target, enum direction direction, bool into,
	      unsigned int line, struct reason *why)
{
	struct resolved_path from = { 0 }, to = { 0 };
	struct typed_pair pair = { .line = line, .flags = into ? PAIR_INTO : 0 };
	struct reason unused;
	int err = resolve_path(source, &from, why);

	if (!err)
		err = resolve_path(target, &to, why);
	if (!err)
		err = lint_path(source, target, line, why);
	if (!err)
		err = lint_path(target, source, line, why);
	if (!err && !from.job && !to.job && resolve_in_unreachable(&from))
		err = reason_set(why, -EHOSTDOWN, "%s", from.job->why.text);
	if (!err)
		err = check_sides(&from, &to, direction, why);
	if (!err)
		err = use_job(list, from.job ? &from : &to, why);
	if (!err) {
		char *name = into || goes_inside(&from, &to, target[strlen(target) - 1] == '/', &pair)
				     ? own_name(source, &from)
				     : xstrdup(".");

		pair.flags |= from.job ? PAIR_OUT : 0;
		pair.source = xstrdup(from.job ? from.inside : from.path);
		pair.target = path_join(to.job ? to.inside : to.path, name);
		append(list, pair);
		add_witness(list, from.job ? to.path : from.path);
		if (from.job)
			add_link(list, source, &from);
		free(name);
	} else if (from.job && direction != DIRECTION_IN && path_valid(from.inside) && !use_job(list, &from, &unused)) {
		append(list, (struct typed_pair){ xstrdup(from.inside), xstrdup("/"), PAIR_OUT, line });
	}
	resolved_free(&from);
	resolved_free(&to);
	return err;
}

void pairs_add_unresolved(struct pair_list *list, const char *source)
{
	struct resolved_path resolved = { 0 };
	struct reason unused;

	if (!path_follow(source, no_link, &resolved.path) && resolve_in_local_mount(&resolved) &&
	    path_valid(resolved.inside) && !use_job(list, &resolved, &unused))
		append(list, (struct typed_pair){ xstrdup(resolved.inside), xstrdup("/"), PAIR_OUT, 0 });
	resolved_free(&resolved);
}

/* With the slash before all other bytes, what lies below a path comes right after it. */
static int compare_paths(const char *a, const char *b)
{
	while (*a && *a == *b)
		a++, b++;
	return (*a == '/' ? 1 : 2 * (unsigned char)*a) - (*b == '/' ? 1 : 2 * (unsigned char)*b);
}

static int compare_sides(const struct typed_pair *a, const struct typed_pair *b)
{
	return (int)(a->flags & PAIR_OUT) - (int)(b->flags & PAIR_OUT);
}

static int by_source(const void *one, const void *other)
{
	const struct typed_pair *a = one, *b = other;

	return compare_sides(a, b) ? compare_sides(a, b) : compare_paths(a->source, b->source);
}

static int by_target_alone(const void *one, const void *other)
{
	const struct typed_pair *a = one, *b = other;

	return compare_sides(a, b) ? compare_sides(a, b) : compare_paths(a->target, b->target);
}

static int by_target(const void *one, const void *other)
{
	const struct typed_pair *a = one, *b = other;
	const int order = by_target_alone(a, b);

	return order ? order : (a->line > b->line) - (a->line < b->line);
}

static int refuse_clash(const struct pair_list *list, const struct typed_pair *a, const struct typed_pair *b,
			struct reason *why)
{
	const char *source_top = a->flags & PAIR_OUT ? list->mount : "", *target_top = *source_top ? "" : list->mount;
	char *lines =
		a->line ? xasprintf("lines %u and %u: ", MIN(a->line, b->line), MAX(a->line, b->line)) : xstrdup("");

	reason_set(why, -EINVAL,
		   "%s%.100s%.200s and %.100s%.200s would both be copied to %.100s%.200s; give each its own target",
		   lines, source_top, a->source, source_top, b->source, target_top, a->target);
	free(lines);
	return -EINVAL;
}

int pairs_check(struct pair_list *list, bool *sources_overlap, struct reason *why)
{
	struct typed_pair *pairs = list->pairs;
	size_t kept = 1;
	int err = 0;

	if (list->count < 2)
		return 0;
	qsort(pairs, list->count, sizeof(*pairs), by_source);
	for (size_t i = 1; i < list->count; i++)
		*sources_overlap |=
			!compare_sides(&pairs[i - 1], &pairs[i]) && path_within(pairs[i].source, pairs[i - 1].source);
	qsort(pairs, list->count, sizeof(*pairs), by_target);
	for (size_t i = 1; i < list->count; i++) {
		const struct typed_pair *last = &pairs[kept - 1];
		const bool clash = !compare_sides(last, &pairs[i]) && path_within(pairs[i].target, last->target);

		if (clash && !strcmp(last->source, pairs[i].source) && !strcmp(last->target, pairs[i].target)) {
			free(pairs[i].source);
			free(pairs[i].target);
			continue;
		}
		if (clash && !err)
			err = refuse_clash(list, last, &pairs[i], why);
		pairs[kept++] = pairs[i];
	}
	list->count = kept;
	return err;
}

int pairs_check_backups(const struct pair_list *list, struct reason *why)
{
	for (size_t i = 0; i < list->count; i++) {
		const struct typed_pair *pair = &list->pairs[i];
		const struct typed_pair key = { .target = xasprintf("%s" BACKUP_SUFFIX, pair->target),
						.flags = pair->flags };
		const struct typed_pair *rival = bsearch(&key, list->pairs, list->count, sizeof(key), by_target_alone);

		free(key.target);
		if (rival)
			return reason_set(
				why, -EINVAL,
				"--backup of line %u would overwrite the target of line %u; give that one another name",
				pair->line, rival->line);
	}
	return 0;
}

void pairs_add_unknown(struct pair_list *list)
{
	struct reason unused;

	if (!list->job && job_find(NULL, &list->job, &unused)) {
		list->job = NULL;
		return;
	}
	if (!list->mount)
		list->mount = xstrdup("/");
	append(list, (struct typed_pair){ xstrdup("/"), xstrdup("/"), PAIR_OUT | PAIR_UNKNOWN, 0 });
}

void pairs_clear(struct pair_list *list)
{
	for (size_t i = 0; i < list->count; i++) {
		free(list->pairs[i].source);
		free(list->pairs[i].target);
	}
	free(list->pairs);
	free(list->mount);
	json_decref(list->witnesses);
	json_decref(list->links);
}
