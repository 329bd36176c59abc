/*
 * An inode records the name that it was last given, so one whose parent is lost is easy to find. But a file may have
 * several names, or have lost the recorded one long ago. So the entries that survive are counted too: a file with fewer
 * than its count of links had the others in lost directories.
 */
#include "staging/copy/census.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/client/lookup.h"
#include "fs/meta/inode.h"

#define ROWS_A_TURN 4096
#define REMNANTS_A_MESSAGE 512

struct census {
	struct share *share;
	struct remnant found[REMNANTS_A_MESSAGE];
	size_t nr_found;
	uint64_t named[ROWS_A_TURN];
	size_t nr_named;
	int err;
};

static int by_number(const void *a, const void *b)
{
	const uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;

	return (x > y) - (x < y);
}

static void post(struct census *census, uint32_t node, struct message message)
{
	if (!census->err && message.len)
		census->err = share_send(census->share, node, &message);
}

static void post_found(struct census *census)
{
	post(census, leader_of(census->share->id),
	     (struct message){
		     .kind = MSG_REMAINS, .body = census->found, .len = census->nr_found * sizeof(struct remnant) });
	census->nr_found = 0;
}

static void post_named(struct census *census)
{
	const uint64_t *named = census->named;

	qsort(census->named, census->nr_named, sizeof(*named), by_number);
	for (size_t first = 0, end = 0; first < census->nr_named; first = end) {
		while (end < census->nr_named && ino_node(named[end]) == ino_node(named[first]))
			end++;
		post(census, ino_node(named[first]),
		     (struct message){ .kind = MSG_CENSUS,
				       .args = { CENSUS_NAMED },
				       .body = &named[first],
				       .len = (end - first) * sizeof(*named) });
	}
	census->nr_named = 0;
}

static void add_found(struct census *census, const struct remnant *remnant)
{
	census->found[census->nr_found++] = *remnant;
	if (census->nr_found == REMNANTS_A_MESSAGE)
		post_found(census);
}

static void count_entry(struct census *census, uint64_t dir, struct db_bytes value)
{
	struct remnant remnant = { .parent = dir };
	struct entry entry;

	if (value.len < sizeof(entry) ||
	    entry_copy_name(remnant.name, (const char *)value.data + sizeof(entry), value.len - sizeof(entry)))
		return;
	memcpy(&entry, value.data, sizeof(entry));
	remnant.ino = entry.ino;
	remnant.mode = entry.type;
	if (!share_knows_lost(census->share, ino_node(entry.ino)))
		census->named[census->nr_named++] = entry.ino;
	else if (S_ISDIR(entry.type))
		add_found(census, &remnant);
}

static struct remnant remnant_of(const struct inode *inode)
{
	struct remnant remnant = { .ino = inode->attr.ino, .parent = inode->attr.parent, .mode = inode->attr.mode };

	memcpy(remnant.name, inode->name, inode->name_len);
	return remnant;
}

/* Inodes come in the order of their numbers, so each one's entries are at the start of what is left. */
static uint32_t take_entries(struct tally *tally, uint64_t ino)
{
	uint32_t count = 0;

	for (; tally->done < tally->count && tally->inos[tally->done] <= ino; tally->done++)
		count += tally->inos[tally->done] == ino;
	return count;
}

/* A file that was made or moved during the count has been missed by it. */
static bool lost_a_name(struct share *share, const struct inode *inode)
{
	struct lookup_rep entry;
	int err;

	if (share_knows_lost(share, ino_node(inode->attr.parent)))
		return true;
	if (S_ISDIR(inode->attr.mode) || take_entries(&share->tally, inode->attr.ino) >= inode->attr.nlink)
		return false;
	if (inode->attr.nlink > 1)
		return true;
	err = find_entry(inode->attr.parent, inode->name, &entry);
	return err || entry.ino != inode->attr.ino;
}

static void find_inode(struct census *census, uint64_t ino, struct db_bytes unused)
{
	struct inode inode;
	struct remnant remnant;

	(void)unused;
	if (inode_get(ino, &inode) || !inode.attr.nlink || !inode.name_len || !lost_a_name(census->share, &inode))
		return;
	remnant = remnant_of(&inode);
	add_found(census, &remnant);
}

/* `visit` may wait. */
static int scan(struct share *share, enum db_table table, void (*visit)(struct census *, uint64_t, struct db_bytes))
{
	struct census *census = xcalloc(1, sizeof(*census));
	struct db_key from = db_key(0, 0);
	struct db_bytes key, value;
	int err;

	census->share = share;
	for (size_t rows = 1; !census->err && !share->stop && !db_seek(table, DB_BYTES(from), &key, &value); rows++) {
		from = db_key(db_key_first(key), db_key_second(key) + 1);
		visit(census, db_key_first(key), value);
		if (rows % ROWS_A_TURN == 0) {
			post_named(census);
			fiber_yield();
		}
	}
	post_named(census);
	post_found(census);
	err = census->err;
	free(census);
	return err;
}

static int add_named(struct tally *tally, const struct message *message)
{
	const size_t count = message->len / sizeof(*tally->inos);

	if (tally->count + count >= tally->room) {
		tally->room = 2 * (tally->count + count) + 1;
		tally->inos = xrealloc(tally->inos, tally->room * sizeof(*tally->inos));
	}
	memcpy(tally->inos + tally->count, message->body, count * sizeof(*tally->inos));
	tally->count += count;
	return 0;
}

static int run_census(struct share *share, struct message *message)
{
	struct remnant remnant;
	struct inode inode;

	switch (message->args[0]) {
	case CENSUS_COUNT:
		return scan(share, DB_ENTRIES, count_entry);
	case CENSUS_FIND:
		if (share->tally.count)
			qsort(share->tally.inos, share->tally.count, sizeof(uint64_t), by_number);
		return scan(share, DB_INODES, find_inode);
	case CENSUS_NAMED:
		return add_named(&share->tally, message);
	default:
		if (inode_get(message->args[1], &inode))
			return -ENOENT;
		remnant = remnant_of(&inode);
		return message_answer(message, &remnant, sizeof(remnant));
	}
}

static int serve_census(struct message *message)
{
	struct share *share;
	int err = share_get(message->transfer, &share);

	if (err)
		return err;
	err = run_census(share, message);
	share_put(share);
	return err;
}

void census_init(void)
{
	message_serve(MSG_CENSUS, serve_census);
}
