/* Batches, and their packed form: a head, two paths, and each item with its names cut to their length. */
#include "staging/common/batch.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#define ITEM_FIXED_BYTES offsetof(struct item, name)

struct packed_head {
	uint64_t ino[2], ticket;
	uint32_t top_len, flags, count;
	uint16_t in_mount[2];
};

_Static_assert(sizeof(struct packed_head) + 2 * (size_t)(PATH_MOST_BYTES + 1) +
			       BATCH_MOST_ITEMS * sizeof(struct item) <=
		       BATCH_MOST_BYTES,
	       "every batch can be packed");

bool stamp_same(const struct stamp *a, const struct stamp *b, bool in_mount)
{
	if (!a->mode || !b->mode || a->size != b->size)
		return false;
	if (!in_mount)
		return a->mtime_ns == b->mtime_ns && a->ctime_ns == b->ctime_ns;
	/* A writer that the daemon does not see raises no version, but does move the time. */
	return a->ino == b->ino && a->version == b->version &&
	       (a->mtime_ns == b->mtime_ns || !(a->writers || b->writers));
}

uint32_t stamp_permissions(const struct stamp *stamp)
{
	const uint64_t chosen = stamp->marks & MARKS_CHOSEN;
	const uint64_t words[] = { chosen << 32 | stamp->mode, (uint64_t)stamp->uid << 32 | stamp->gid };

	return (uint32_t)XXH3_64bits(words, sizeof(words)) | 1;
}

struct batch *batch_new(const struct folder *source, const struct folder *target)
{
	struct batch *batch = xcalloc(1, sizeof(*batch));

	batch->dir[SOURCE] = *source;
	batch->dir[SOURCE].path = xstrdup(source->path);
	batch->dir[TARGET] = *target;
	batch->dir[TARGET].path = xstrdup(target->path);
	return batch;
}

struct batch *batch_like(const struct batch *model)
{
	struct batch *batch = batch_new(&model->dir[SOURCE], &model->dir[TARGET]);

	batch->ticket = model->ticket;
	batch->top_len = model->top_len;
	batch->flags = model->flags;
	return batch;
}

struct batch *batch_of(const struct batch *model, const struct item *item)
{
	struct batch *batch = batch_like(model);

	batch_add(batch, item);
	return batch;
}

void batch_free(struct batch *batch)
{
	if (!batch)
		return;
	free(batch->dir[SOURCE].path);
	free(batch->dir[TARGET].path);
	free(batch->items);
	free(batch);
}

static struct item *append(struct batch *batch)
{
	if (batch->count == batch->room) {
		batch->room = batch->room ? batch->room * 4 : 1;
		batch->items = xrealloc(batch->items, batch->room * sizeof(*batch->items));
	}
	return &batch->items[batch->count++];
}

struct item *batch_add(struct batch *batch, const struct item *item)
{
	return memcpy(append(batch), item, sizeof(*item));
}

struct item *batch_add_named(struct batch *batch, const char *source_name, const char *target_name)
{
	struct item *item = memset(append(batch), 0, sizeof(*item));

	memcpy(item->name[SOURCE], source_name, strnlen(source_name, NAME_BYTES));
	memcpy(item->name[TARGET], target_name, strnlen(target_name, NAME_BYTES));
	return item;
}

struct batch *batch_take(struct batch *batch, bool (*chosen)(const struct item *item, const void *arg), const void *arg)
{
	struct batch *taken = NULL;
	size_t kept = 0;

	for (size_t i = 0; i < batch->count; i++) {
		if (chosen(&batch->items[i], arg)) {
			if (!taken)
				taken = batch_like(batch);
			batch_add(taken, &batch->items[i]);
		} else if (kept++ != i) {
			batch->items[kept - 1] = batch->items[i];
		}
	}
	batch->count = kept;
	return taken;
}

static bool has_flags(const struct item *item, const void *flags)
{
	return item->flags & *(const uint32_t *)flags;
}

struct batch *batch_take_flagged(struct batch *batch, uint32_t flags)
{
	return batch_take(batch, has_flags, &flags);
}

static bool has_error(const struct item *item, const void *err)
{
	return item->err == *(const int *)err;
}

struct batch *batch_take_failed(struct batch *batch, int err)
{
	struct batch *taken = batch_take(batch, has_error, &err);

	if (taken)
		batch_for_each(item, taken)
			item->err = 0;
	return taken;
}

void batch_fail(struct batch *batch, int err)
{
	batch_for_each(item, batch)
		if (!item->err)
			item->err = err;
}

enum end batch_mount_end(const struct batch *batch)
{
	return batch->dir[TARGET].in_mount ? TARGET : SOURCE;
}

size_t batch_packed_len(const struct batch *batch)
{
	size_t len = sizeof(struct packed_head) + strlen(batch->dir[SOURCE].path) + strlen(batch->dir[TARGET].path) + 2;

	batch_for_each(item, batch)
		len += ITEM_FIXED_BYTES + strlen(item->name[SOURCE]) + strlen(item->name[TARGET]) + 2;
	return len;
}

size_t batch_pack(const struct batch *batch, void *packed)
{
	const struct packed_head head = {
		.ino = { batch->dir[SOURCE].ino, batch->dir[TARGET].ino },
		.in_mount = { batch->dir[SOURCE].in_mount, batch->dir[TARGET].in_mount },
		.ticket = batch->ticket,
		.top_len = batch->top_len,
		.flags = batch->flags,
		.count = batch->count,
	};
	char *at = mempcpy(packed, &head, sizeof(head));

	at = stpcpy(at, batch->dir[SOURCE].path) + 1;
	at = stpcpy(at, batch->dir[TARGET].path) + 1;
	batch_for_each(item, batch) {
		at = mempcpy(at, item, ITEM_FIXED_BYTES);
		at = stpcpy(at, item->name[SOURCE]) + 1;
		at = stpcpy(at, item->name[TARGET]) + 1;
	}
	return at - (char *)packed;
}

/* Steps over a string of 1 to `most` bytes. */
static const char *take_text(const char **at, const char *end, size_t most)
{
	const char *text = *at;
	const char *nul = memchr(text, '\0', MIN((size_t)(end - text), most + 1));

	if (!nul || nul == text)
		return NULL;
	*at = nul + 1;
	return text;
}

static bool unpack_item(struct item *item, const char **at, const char *end)
{
	if ((size_t)(end - *at) < ITEM_FIXED_BYTES)
		return false;
	memcpy(item, *at, ITEM_FIXED_BYTES);
	*at += ITEM_FIXED_BYTES;
	for (int i = SOURCE; i <= TARGET; i++) {
		const char *name = take_text(at, end, NAME_BYTES);

		if (!name || strchr(name, '/') || !strcmp(name, ".."))
			return false;
		memcpy(item->name[i], name, *at - name);
	}
	return item->err <= 0;
}

struct batch *batch_unpack(const void *packed, size_t len)
{
	const char *at = packed, *end = at + len;
	struct packed_head head;
	struct folder dir[2];
	struct batch *batch;
	bool good = true;

	if (len < sizeof(head))
		return NULL;
	memcpy(&head, at, sizeof(head));
	at += sizeof(head);
	for (int i = SOURCE; i <= TARGET; i++) {
		dir[i] = (struct folder){ (char *)take_text(&at, end, PATH_MOST_BYTES), head.ino[i], head.in_mount[i] };
		if (!dir[i].path || !path_valid(dir[i].path))
			return NULL;
	}
	if (head.count > BATCH_MOST_ITEMS || head.top_len > strlen(dir[TARGET].path))
		return NULL;
	batch = batch_new(&dir[SOURCE], &dir[TARGET]);
	batch->ticket = head.ticket;
	batch->top_len = head.top_len;
	batch->flags = head.flags;
	batch->room = head.count;
	batch->items = head.count ? xmalloc(head.count * sizeof(struct item)) : NULL;
	while (good && batch->count < head.count)
		good = unpack_item(append(batch), &at, end);
	if (good && at == end)
		return batch;
	batch_free(batch);
	return NULL;
}
