#include "fs/fsck/replay.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/db/journal.h"

/* Far more than one change can hold. */
#define MAX_BATCH_BYTES (64 * MIB)

struct replay_item {
	struct journal_entry entry;
	size_t at; /* where its key lies among the bytes, so a later item has a higher one */
};

struct replay {
	char *bytes;
	size_t len, room;
	struct replay_item *items;
	size_t nr_items, item_room;
	enum db_table last_table;
	bool is_copied;
};

static void add_item(struct replay *replay, struct replay_item item)
{
	if (replay->nr_items == replay->item_room) {
		replay->item_room = 2 * replay->item_room + 1;
		replay->items = xrealloc(replay->items, replay->item_room * sizeof(item));
	}
	replay->items[replay->nr_items++] = item;
}

/* Takes all the entries up to `end`, or none. */
static bool take_entries(struct replay *replay, size_t end)
{
	const size_t nr_items = replay->nr_items;
	bool is_copied = replay->is_copied;
	size_t at = replay->len;
	struct replay_item item;

	while (at + sizeof(item.entry) <= end) {
		memcpy(&item.entry, replay->bytes + at, sizeof(item.entry));
		item.at = at + sizeof(item.entry);
		at = item.at + item.entry.key_len + item.entry.value_len;
		is_copied |= item.entry.verb == JOURNAL_COPIED;
		if (item.entry.verb < JOURNAL_COPIED && item.entry.table <= replay->last_table)
			add_item(replay, item);
	}
	if (at != end) {
		replay->nr_items = nr_items;
		return false;
	}
	replay->len = end;
	replay->is_copied = is_copied;
	return true;
}

static bool read_batch(struct replay *replay, int fd, uint64_t *offset, uint64_t *last_sum)
{
	struct journal_batch head;

	if (pread(fd, &head, sizeof(head), (off_t)*offset) != sizeof(head) || !head.bytes ||
	    head.bytes > MAX_BATCH_BYTES)
		return false;
	if (replay->len + head.bytes > replay->room) {
		replay->room = replay->len + replay->len / 2 + head.bytes;
		replay->bytes = xrealloc(replay->bytes, replay->room);
	}
	if (pread(fd, replay->bytes + replay->len, head.bytes, (off_t)(*offset + sizeof(head))) !=
		    (ssize_t)head.bytes ||
	    journal_sum(*last_sum, replay->bytes + replay->len, head.bytes) != head.sum)
		return false;
	if (!take_entries(replay, replay->len + head.bytes))
		return false;
	*offset += sizeof(head) + head.bytes;
	*last_sum = head.sum;
	return true;
}

static int compare_keys(const struct replay_item *a, const struct replay_item *b, const char *bytes)
{
	int order = a->entry.table - b->entry.table;

	order = order ? order : memcmp(bytes + a->at, bytes + b->at, MIN(a->entry.key_len, b->entry.key_len));
	return order ? order : a->entry.key_len - b->entry.key_len;
}

static int by_key_and_age(const void *one, const void *other, void *bytes)
{
	const struct replay_item *a = one, *b = other;
	int order = compare_keys(a, b, bytes);

	return order ? order : (a->at > b->at) - (a->at < b->at);
}

static bool replay_file(int fd, enum db_table last_table, uint64_t least_bytes, replay_visitor *visit, void *arg)
{
	struct replay replay = { .last_table = last_table };
	uint64_t offset = 0, last_sum = 0;

	while (read_batch(&replay, fd, &offset, &last_sum))
		;
	replay.is_copied &= offset >= least_bytes;
	if (replay.nr_items)
		qsort_r(replay.items, replay.nr_items, sizeof(*replay.items), by_key_and_age, replay.bytes);
	for (size_t i = 0; i < replay.nr_items && replay.is_copied; i++) {
		const struct replay_item *item = &replay.items[i];
		const struct db_bytes key = { replay.bytes + item->at, item->entry.key_len };

		if (item->entry.verb == JOURNAL_PUT &&
		    (i + 1 == replay.nr_items || compare_keys(item, item + 1, replay.bytes)))
			visit(arg, item->entry.table, key,
			      (struct db_bytes){ replay.bytes + item->at + key.len, item->entry.value_len });
	}
	free(replay.items);
	free(replay.bytes);
	return replay.is_copied;
}

bool journal_replay(int fd, replay_visitor *visit, void *arg)
{
	return replay_file(fd, JOURNAL_LAST_TABLE, 0, visit, arg);
}

bool journal_replay_second(int dir_fd, replay_visitor *visit, void *arg)
{
	const int flags = O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC;
	int fd = openat(dir_fd, JOURNAL_FILE, flags), end_fd = openat(dir_fd, JOURNAL_END_FILE, flags);
	uint64_t least_bytes;
	const bool is_whole = fd >= 0 && end_fd >= 0 &&
			      pread(end_fd, &least_bytes, sizeof(least_bytes), 0) == sizeof(least_bytes) &&
			      replay_file(fd, DB_NR_TABLES - 1, least_bytes, visit, arg);

	if (end_fd >= 0)
		close(end_fd);
	if (fd >= 0)
		close(fd);
	return is_whole;
}
