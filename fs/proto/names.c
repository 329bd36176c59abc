#include "fs/proto/names.h"

#include <endian.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/table.h"
#include "fs/proto/reclaim.h"

_Static_assert(JOB_ID_BYTES == crypto_shorthash_siphash24_KEYBYTES, "the job's id keys the hash");
_Static_assert(sizeof(struct step) == 304, "store format");

static struct table split_dirs;
static uint64_t nr_news;

uint64_t entry_hash(const char *name)
{
	uint64_t hash;

	crypto_shorthash_siphash24((uint8_t *)&hash, (const uint8_t *)name, strlen(name), job.id);
	return MAX(le64toh(hash) >> 1, FIRST_COOKIE);
}

uint32_t entry_node(uint64_t dir, uint64_t hash)
{
	return dir_is_split(dir) ? shard_of(hash, job.nr_nodes) : ino_node(dir);
}

int entry_call(uint64_t dir, uint64_t hash, uint32_t op, struct rpc *call)
{
	for (int moves = 0; moves <= MAX_MOVES; moves++) {
		const uint32_t node = entry_node(dir, hash);
		int result = reclaim_call(node, op, call);

		if (result != -EREMOTE || (entry_node(dir, hash) == node && (result = dir_ask_split(dir))))
			return result;
	}
	return -EIO;
}

int entry_copy_name(char *name, const void *bytes, size_t len)
{
	if (len > NAME_BYTES)
		return -ENAMETOOLONG;
	if (!len || memchr(bytes, '\0', len) || memchr(bytes, '/', len))
		return -EINVAL;
	memcpy(name, bytes, len);
	name[len] = '\0';
	return strcmp(name, ".") != 0 && strcmp(name, "..") != 0 ? 0 : -EINVAL;
}

int listed_unpack(const char **rows, size_t *len, struct listed *listed, char *name)
{
	if (*len < sizeof(*listed))
		return -EPROTO;
	memcpy(listed, *rows, sizeof(*listed));
	if (*len - sizeof(*listed) < listed->name_len ||
	    entry_copy_name(name, *rows + sizeof(*listed), listed->name_len))
		return -EPROTO;
	*rows += sizeof(*listed) + listed->name_len;
	*len -= sizeof(*listed) + listed->name_len;
	return 0;
}

bool dir_is_split(uint64_t dir)
{
	return table_find_item(&split_dirs, dir, 0, 0);
}

void dir_set_split(uint64_t dir, bool is_split)
{
	struct table_link *link = table_find_item(&split_dirs, dir, 0, 0);

	if (is_split == (link != NULL))
		return;
	nr_news++;
	if (link)
		table_remove(&split_dirs, link);
	else
		table_insert(&split_dirs, xcalloc(1, sizeof(*link)), dir, 0);
	free(link);
}

void dir_learn_split(uint64_t dir, bool is_split)
{
	if (!home_is_here(dir))
		dir_set_split(dir, is_split);
}

int dir_ask_split(uint64_t dir)
{
	const int result = home_ask(dir, OP_IS_SPLIT, &(struct ino_req){ dir }, NULL);

	if (result >= 0)
		dir_learn_split(dir, result);
	return MIN(result, 0);
}

uint64_t dir_count_news(void)
{
	return nr_news;
}

uint32_t step_node(const struct step *step)
{
	if (step->kind == STEP_ENTRY)
		return entry_node(step->dir, entry_hash(step->name));
	return ino_node(step->kind == STEP_MOVE_LOCK ? ROOT_INO : step->ino);
}

bool step_is_valid(const struct step *step)
{
	char name[NAME_BYTES + 1];

	if (step->kind < STEP_ENTRY || step->kind > STEP_MOVE_LOCK || step->name_len > NAME_BYTES ||
	    step->name[step->name_len])
		return false;
	return step->kind == STEP_UNLINK || step->kind == STEP_MOVE_LOCK ||
	       !entry_copy_name(name, step->name, step->name_len);
}

static bool removes_directory_of(const struct step *step, const struct step *entry)
{
	return step->kind == STEP_UNLINK && step->ino == entry->dir;
}

bool step_conflicts(const struct step *a, const struct step *b)
{
	if (a->kind == STEP_ENTRY && b->kind == STEP_ENTRY)
		return a->dir == b->dir && a->name_len == b->name_len && !strcmp(a->name, b->name);
	if (a->kind == STEP_ENTRY || b->kind == STEP_ENTRY)
		return a->kind == STEP_ENTRY ? removes_directory_of(b, a) : removes_directory_of(a, b);
	/* STEP_MOVE_LOCK has inode 0, so it meets only its own kind. */
	return a->ino == b->ino;
}

bool step_grows(const struct step *step)
{
	return step->kind == STEP_NEW || (step->kind == STEP_ENTRY && !step->old_ino);
}

bool step_changes_links(const struct step *step)
{
	return step->kind == STEP_ENTRY && S_ISDIR(step->type) != S_ISDIR(step->old_type);
}
