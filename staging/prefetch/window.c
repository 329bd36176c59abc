/*
 * Nothing is pinned: the store drops what was least recently used. Between a file's fetch and its reading, at most
 * three windows' worth is used: one and a half are read (a file counts as skipped half a window behind the reader), and
 * as much is fetched. So a window of at most a third of the room loses nothing unread.
 */
#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/storage/disk.h"
#include "fs/storage/space.h"
#include "staging/prefetch/prefetch.h"

#define DEFAULT_SHARE 4
#define LARGEST_SHARE 3
#define FETCH_MOST_CHUNKS 4
/* A read beyond the window may be a mere glance. The reader has moved there if it stays away for this long. */
#define AFTER_ONE_STRAY_NS (2 * NS_PER_S)
#define AFTER_TWO_STRAYS_NS (100 * NS_PER_MS)

/* A list of several epochs names a file many times. */
struct listed_file {
	struct table_link by_ino;
	size_t nr_items;
	struct list unread;
	struct list_item *being_read;
};

static uint64_t add_bounded(uint64_t a, uint64_t b)
{
	return a + MIN(b, UINT64_MAX - a);
}

static struct listed_file *find(const struct prefetch *prefetch, uint64_t ino)
{
	return table_find(&prefetch->files, ino, 0, struct listed_file, by_ino);
}

static uint64_t *early_place(struct prefetch *prefetch, uint64_t ino)
{
	if (!prefetch->early)
		prefetch->early = xcalloc(NR_EARLY, sizeof(*prefetch->early));
	return &prefetch->early[table_hash(ino, 0) % NR_EARLY];
}

static bool is_beyond_window(const struct prefetch *prefetch, uint64_t position)
{
	return position > add_bounded(prefetch->reader, prefetch->window_bytes);
}

static bool is_passed(const struct prefetch *prefetch, uint64_t position)
{
	return add_bounded(position, prefetch->window_bytes / 2) < prefetch->reader;
}

static void move_reader(struct prefetch *prefetch, uint64_t position)
{
	prefetch->reader = MAX(prefetch->reader, position);
	prefetch->reader_ns = monotonic_ns();
	prefetch->moved_ns = awake_ns();
	prefetch->stray = 0;
}

static void note_position(struct prefetch *prefetch, uint64_t position, bool in_new_file)
{
	if (is_beyond_window(prefetch, position) && prefetch->stray && in_new_file &&
	    monotonic_ns() > prefetch->reader_ns + AFTER_TWO_STRAYS_NS)
		move_reader(prefetch, MIN(position, prefetch->stray));
	if (!is_beyond_window(prefetch, position)) {
		move_reader(prefetch, position);
		return;
	}
	if (!prefetch->stray)
		prefetch->stray_ns = monotonic_ns();
	prefetch->stray = position;
}

static void note_read(struct prefetch *prefetch, struct listed_file *file, uint64_t handle_id, uint64_t offset)
{
	struct list_item *item = file->being_read, *unread = list_first(&file->unread, struct list_item, unread_link);
	/* A file that is opened again, when its next turn is far off, has a second reader. */
	const bool begins =
		unread && (!item || (handle_id > item->handle_id && !is_beyond_window(prefetch, unread->start)));

	if (begins) {
		item = file->being_read = unread;
		item->handle_id = handle_id;
		list_remove(&item->unread_link);
	}
	if (begins || (item && !is_beyond_window(prefetch, item->start)))
		note_position(prefetch, item->start + MIN(offset, item->bytes), begins);
}

void window_note_read(struct prefetch *prefetch, const struct handle *handle, uint64_t offset)
{
	const uint64_t ino = handle->file->ino;
	struct listed_file *file = find(prefetch, ino);

	if (file)
		note_read(prefetch, file, handle->id, offset);
	else if (!prefetch->listed_all)
		*early_place(prefetch, ino) = ino;
}

void window_add(struct prefetch *prefetch, const struct attr *attr, const char *name)
{
	struct listed_file *file = find(prefetch, attr->ino);
	struct list_item *item = xcalloc(1, sizeof(*item) + strlen(name) + 1);

	if (!file) {
		file = xcalloc(1, sizeof(*file));
		table_insert(&prefetch->files, &file->by_ino, attr->ino, 0);
	}
	file->nr_items++;
	item->file = file;
	item->start = prefetch->end;
	item->sparse = attr->used_bytes && attr->used_bytes < attr->size / 2;
	item->bytes = roundup(item->sparse ? attr->used_bytes : attr->size, disk_block_bytes());
	item->nr_chunks = chunks_for(attr->size);
	memcpy(item->name, name, strlen(name));
	list_append(&prefetch->items, &item->link);
	list_append(&file->unread, &item->unread_link);
	prefetch->end = add_bounded(prefetch->end, item->bytes);
	prefetch->next = prefetch->next ? prefetch->next : item;
	prefetch->nr_waiting++;
	if (prefetch->early && *early_place(prefetch, attr->ino) == attr->ino) {
		*early_place(prefetch, attr->ino) = 0;
		note_read(prefetch, file, 1, 0);
	}
}

static void forget(struct prefetch *prefetch, struct list_item *item)
{
	struct listed_file *file = item->file;

	list_remove(&item->link);
	list_remove(&item->unread_link);
	if (file->being_read == item)
		file->being_read = NULL;
	if (!--file->nr_items) {
		table_remove(&prefetch->files, &file->by_ino);
		free(file);
	}
	free(item);
}

static void forget_passed(struct prefetch *prefetch)
{
	list_for_each(item, &prefetch->items, struct list_item, link) {
		if (item == prefetch->next || item->nr_fetching ||
		    (prefetch->window_bytes != NO_WINDOW && !is_passed(prefetch, item->start + item->bytes)))
			break;
		forget(prefetch, item);
	}
}

void window_free(struct prefetch *prefetch)
{
	list_for_each(item, &prefetch->items, struct list_item, link)
		forget(prefetch, item);
	free(prefetch->files.buckets);
	free(prefetch->early);
}

void window_update(struct prefetch *prefetch, size_t nr_sharing)
{
	const struct store_space space = store_space();
	/* With a backing directory, all that the store holds can make way in time. */
	const uint64_t room = space.free_bytes + (job.backing_path ? space.used_bytes : replicas_bytes());
	const uint64_t share = room / MAX(nr_sharing, 1);
	const bool fits = prefetch->listed_all && prefetch->end <= share / 5 * 4;

	prefetch->room_bytes = room;
	if (!prefetch->ordered || (job.nr_nodes == 1 && !job.backing_path))
		prefetch->window_bytes = NO_WINDOW;
	else if (prefetch->asked_window_bytes)
		prefetch->window_bytes =
			MIN(prefetch->asked_window_bytes, fits ? NO_WINDOW - 1 : share / LARGEST_SHARE);
	else
		prefetch->window_bytes = fits ? prefetch->end : share / DEFAULT_SHARE;
	if (prefetch->stray && monotonic_ns() > prefetch->stray_ns + AFTER_ONE_STRAY_NS)
		move_reader(prefetch, prefetch->stray);
}

int64_t window_oldest_ns(const struct prefetch *prefetch)
{
	const struct list_item *oldest = list_first(&prefetch->items, struct list_item, link);

	return prefetch->window_bytes != NO_WINDOW && oldest && oldest->fetched_ns ? oldest->fetched_ns
										   : prefetch->began_ns;
}

uint64_t window_passed_chunks(const struct prefetch *prefetch, const struct list_item *item)
{
	const uint64_t kept_from = add_bounded(item->start, prefetch->window_bytes / 2);

	return item->sparse ? 0 : (MAX(prefetch->reader, kept_from) - kept_from) / CHUNK_BYTES;
}

/* Passes over what the reader has read, or has left behind. Returns whether any of the file remains. */
static bool trim(const struct prefetch *prefetch, struct list_item *item)
{
	if (item->failed || (item->handle_id && item->nr_chunks == 1) || is_passed(prefetch, item->start + item->bytes))
		return false;
	item->next_chunk = MAX(item->next_chunk, window_passed_chunks(prefetch, item));
	return item->next_chunk < item->nr_chunks;
}

bool window_take(struct prefetch *prefetch, struct fetch_task *fetch)
{
	const uint64_t most = MIN(prefetch->window_bytes / CHUNK_BYTES / 8 + 1, FETCH_MOST_CHUNKS);
	struct list_item *item;

	while ((item = prefetch->next) && !trim(prefetch, item)) {
		item->fetched_ns = item->fetched_ns ? item->fetched_ns : monotonic_ns();
		prefetch->next = list_next(&prefetch->items, item, struct list_item, link);
		prefetch->nr_waiting--;
	}
	forget_passed(prefetch);
	if (!item || is_beyond_window(prefetch, item->start + item->next_chunk * CHUNK_BYTES))
		return false;
	*fetch = (struct fetch_task){ prefetch, item, item->file->by_ino.key, item->next_chunk, item->nr_chunks };
	if (!item->sparse)
		fetch->end = MIN(fetch->end, fetch->first + most);
	item->next_chunk = fetch->end;
	prefetch->moved_ns = awake_ns();
	item->fetched_ns = item->fetched_ns ? item->fetched_ns : monotonic_ns();
	return true;
}
