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
	size_t nr_wishes;
	struct list unread;
	struct wish *being_read;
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
	struct wish *wish = file->being_read, *unread = list_first(&file->unread, struct wish, unread_link);
	/* A file that is opened again, when its next turn is far off, has a second reader. */
	const bool begins =
		unread && (!wish || (handle_id > wish->handle_id && !is_beyond_window(prefetch, unread->start)));

	if (begins) {
		wish = file->being_read = unread;
		wish->handle_id = handle_id;
		list_remove(&wish->unread_link);
	}
	if (begins || (wish && !is_beyond_window(prefetch, wish->start)))
		note_position(prefetch, wish->start + MIN(offset, wish->bytes), begins);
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
	struct wish *wish = xcalloc(1, sizeof(*wish) + strlen(name) + 1);

	if (!file) {
		file = xcalloc(1, sizeof(*file));
		table_insert(&prefetch->files, &file->by_ino, attr->ino, 0);
	}
	file->nr_wishes++;
	wish->file = file;
	wish->start = prefetch->end;
	wish->sparse = attr->used_bytes && attr->used_bytes < attr->size / 2;
	wish->bytes = roundup(wish->sparse ? attr->used_bytes : attr->size, disk_block_bytes());
	wish->nr_chunks = chunks_for(attr->size);
	memcpy(wish->name, name, strlen(name));
	list_append(&prefetch->wishes, &wish->link);
	list_append(&file->unread, &wish->unread_link);
	prefetch->end = add_bounded(prefetch->end, wish->bytes);
	prefetch->next = prefetch->next ? prefetch->next : wish;
	prefetch->nr_waiting++;
	if (prefetch->early && *early_place(prefetch, attr->ino) == attr->ino) {
		*early_place(prefetch, attr->ino) = 0;
		note_read(prefetch, file, 1, 0);
	}
}

static void forget(struct prefetch *prefetch, struct wish *wish)
{
	struct listed_file *file = wish->file;

	list_remove(&wish->link);
	list_remove(&wish->unread_link);
	if (file->being_read == wish)
		file->being_read = NULL;
	if (!--file->nr_wishes) {
		table_remove(&prefetch->files, &file->by_ino);
		free(file);
	}
	free(wish);
}

static void forget_passed(struct prefetch *prefetch)
{
	list_for_each(wish, &prefetch->wishes, struct wish, link) {
		if (wish == prefetch->next || wish->nr_fetching ||
		    (prefetch->window_bytes != NO_WINDOW && !is_passed(prefetch, wish->start + wish->bytes)))
			break;
		forget(prefetch, wish);
	}
}

void window_free(struct prefetch *prefetch)
{
	list_for_each(wish, &prefetch->wishes, struct wish, link)
		forget(prefetch, wish);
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
	const struct wish *oldest = list_first(&prefetch->wishes, struct wish, link);

	return prefetch->window_bytes != NO_WINDOW && oldest && oldest->fetched_ns ? oldest->fetched_ns
										   : prefetch->began_ns;
}

uint64_t window_passed_chunks(const struct prefetch *prefetch, const struct wish *wish)
{
	const uint64_t kept_from = add_bounded(wish->start, prefetch->window_bytes / 2);

	return wish->sparse ? 0 : (MAX(prefetch->reader, kept_from) - kept_from) / CHUNK_BYTES;
}

/* Passes over what the reader has read, or has left behind. Returns whether any of the file remains. */
static bool trim(const struct prefetch *prefetch, struct wish *wish)
{
	if (wish->failed || (wish->handle_id && wish->nr_chunks == 1) || is_passed(prefetch, wish->start + wish->bytes))
		return false;
	wish->next_chunk = MAX(wish->next_chunk, window_passed_chunks(prefetch, wish));
	return wish->next_chunk < wish->nr_chunks;
}

bool window_take(struct prefetch *prefetch, struct fetch *fetch)
{
	const uint64_t most = MIN(prefetch->window_bytes / CHUNK_BYTES / 8 + 1, FETCH_MOST_CHUNKS);
	struct wish *wish;

	while ((wish = prefetch->next) && !trim(prefetch, wish)) {
		wish->fetched_ns = wish->fetched_ns ? wish->fetched_ns : monotonic_ns();
		prefetch->next = list_next(&prefetch->wishes, wish, struct wish, link);
		prefetch->nr_waiting--;
	}
	forget_passed(prefetch);
	if (!wish || is_beyond_window(prefetch, wish->start + wish->next_chunk * CHUNK_BYTES))
		return false;
	*fetch = (struct fetch){ prefetch, wish, wish->file->by_ino.key, wish->next_chunk, wish->nr_chunks };
	if (!wish->sparse)
		fetch->end = MIN(fetch->end, fetch->first + most);
	wish->next_chunk = fetch->end;
	prefetch->moved_ns = awake_ns();
	wish->fetched_ns = wish->fetched_ns ? wish->fetched_ns : monotonic_ns();
	return true;
}
