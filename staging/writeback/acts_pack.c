/* Turns acts and looks into the worker's deeds. */
#include <stdlib.h>
#include <string.h>

#include "staging/writeback/acts_pack.h"

int acts_run_deeds(struct worker_channel *channel, size_t count, size_t len, struct request *request)
{
	struct batch *batch = outside_batch(job.backing_path);
	int err;

	*request = (struct request){ .op = DO_DEEDS, .len = count, .data_in = (uint32_t)len };
	err = outside_run(channel, batch, request);
	batch_free(batch);
	return err;
}

/* Returns where it is in the buffer, or 0 if there is no room. */
static uint32_t put(char *buffer, size_t *used, const void *data, size_t len)
{
	if (len > BLOCK_BYTES - *used)
		return 0;
	memcpy(buffer + *used, data, len);
	*used += len;
	return (uint32_t)(*used - len);
}

static struct stamp stamp_of_dir(uint64_t dir)
{
	struct edition edition;

	return job.allow_other && dir && edition_get(dir, 0, &edition) ? edition.stamp : (struct stamp){ 0 };
}

/* Returns how many are answered, or -errno. */
static int look_some(struct worker_channel *channel, struct look *looks, size_t count, uint32_t flags)
{
	char *buffer = outside_buffer(channel);
	struct deed *deeds = (struct deed *)(void *)buffer;
	size_t used = count * sizeof(*deeds), packed = 0, done = 0;
	struct request request;
	int err;

	for (; packed < count && used < BLOCK_BYTES / 4; packed++) {
		deeds[packed] = (struct deed){ .kind = DEED_LOOK, .flags = flags };
		deeds[packed].to_dir = stamp_of_dir(looks[packed].dir);
		deeds[packed].to_at = put(buffer, &used, looks[packed].path, strlen(looks[packed].path) + 1);
	}
	err = acts_run_deeds(channel, packed, used, &request);
	for (; !err && done < packed && (!done || deeds[done].err != -E_NO_ROOM); done++) {
		const struct deed *deed = &deeds[done];
		const size_t len = (size_t)deed->data_len + deed->xattrs_len;
		struct look *look = &looks[done];

		*look = (struct look){ .path = look->path, .stamp = deed->result, .granted = deed->granted };
		look->err = deed->err == -E_NO_ROOM ? -E2BIG : deed->err;
		if (!look->err && len && deed->data_at + len <= BLOCK_BYTES) {
			look->data = memcpy(xmalloc(len), buffer + deed->data_at, len);
			look->data_len = deed->data_len;
			look->xattrs_len = deed->xattrs_len;
		}
	}
	return err ? err : (int)done;
}

void acts_look(struct look *looks, size_t count, uint32_t flags)
{
	struct worker_channel *channel = NULL;
	int result = count ? outside_begin(&channel) : 0;
	size_t done = 0;

	while (result >= 0 && done < count) {
		result = look_some(channel, looks + done, MIN(count - done, ROW_MOST), flags);
		done += MAX(result, 0);
	}
	for (; done < count; done++)
		looks[done] = (struct look){ .path = looks[done].path, .err = result };
	if (channel)
		outside_end(channel);
}

static struct stamp stamp_at(const struct shadow *where)
{
	struct edition edition;
	struct shadow there = { .ino = ROOT_INO };

	if (where->dir && !shadow_at(where->dir, where->name.text, &there))
		return (struct stamp){ 0 };
	if (!edition_get(there.ino, there.edition, &edition) || !edition.stamp.mode)
		return (struct stamp){ .mode = there.type };
	return edition_expects(&edition);
}

char *acts_path_at(const struct shadow *where)
{
	return shadow_path(where->dir ? where->dir : ROOT_INO, where->name.text);
}

uint32_t acts_put_path(char *buffer, size_t *used, const struct shadow *where)
{
	char *path = acts_path_at(where);
	const uint32_t at = path ? put(buffer, used, path, strlen(path) + 1) : 0;

	free(path);
	return at;
}

/* Of a file whose new edition is about to get its first name: the latest one that has had a name. */
static bool find_elder(const struct act *act, struct shadow *elder)
{
	bool found = false;

	for (struct edition at = { 0 }; edition_next(act->to.ino, &at);) {
		struct shadow name;

		if (at.flags & (EDITION_DRAFT | EDITION_FRESH) || !shadow_of_edition(at.ino, at.number, &name))
			continue;
		*elder = name;
		found = true;
	}
	return found;
}

static struct stamp stamp_given(const struct given *given, bool exact_mode)
{
	return (struct stamp){ .mtime_ns = given->mtime_ns,
			       .mode = exact_mode ? given->mode : mode_for_now(given->mode),
			       .uid = given->uid,
			       .gid = given->gid,
			       .marks = (uint16_t)given->marks };
}

/* Has a private edition get its permissions with its first name. Returns false if there is no room. */
static bool pack_elder(char *buffer, size_t *used, const struct act *act, struct deed *deed)
{
	struct edition ours, theirs;
	struct stamp now, before;
	struct shadow elder;

	if (!act->from.dir || !edition_get(act->from.ino, act->from.edition, &ours) || !(ours.flags & EDITION_PRIVATE))
		return true;
	deed->flags |= DEED_MODE;
	deed->wanted = stamp_given(&ours.given, false);
	if (!find_elder(act, &elder) || !edition_get(elder.ino, elder.edition, &theirs))
		return true;
	now = stamp_given(&ours.given, true);
	before = stamp_given(&theirs.given, true);
	deed->flags |= stamp_permissions(&now) == stamp_permissions(&before) ? DEED_IN_SYNC : 0;
	deed->elder = stamp_at(&elder);
	deed->elder_at = acts_put_path(buffer, used, &elder);
	return deed->elder_at;
}

bool acts_pack(char *buffer, size_t *used, const struct errand *errand, struct deed *deed)
{
	const struct act *act = &errand->act;

	*deed = (struct deed){ .kind = act->kind, .flags = act->flags, .mark = act->mark };
	deed->target = stamp_at(&act->to);
	deed->to_dir = stamp_of_dir(act->to.dir);
	deed->from_dir = stamp_of_dir(act->from.dir);
	deed->wanted = stamp_given(&act->given, errand->exact_mode);
	deed->wanted.atime_ns = act->atime_ns;
	if (act->from.dir) {
		deed->source = stamp_at(&act->from);
		deed->from_at = acts_put_path(buffer, used, &act->from);
	}
	deed->to_at = acts_put_path(buffer, used, &act->to);
	if (!pack_elder(buffer, used, act, deed))
		return false;
	if (errand->data) {
		deed->data_len = errand->data_len;
		deed->xattrs_len = errand->xattrs_len;
		deed->data_at = put(buffer, used, errand->data, (size_t)errand->data_len + errand->xattrs_len);
	}
	return deed->to_at && (deed->from_at || !act->from.dir) && (deed->data_at || !errand->data);
}
