#include "fs/fuse/alias.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "fs/base/table.h"
#include "fs/proto/timing.h"

#define NR_SIGHTINGS 4096
#define MOVE_PAUSE_NS NS_PER_S
#define NR_ALIASES (1 << (64 - ALIAS_SHIFT))

_Static_assert((uint64_t)JOB_MAX_NODES << INO_SERIAL_BITS <= 1ULL << ALIAS_SHIFT, "inode numbers leave room");

struct alias {
	struct table_link by_place; /* keyed by its parent's node id and its name's hash */
	bool placed;
	pid_t moved_for; /* the process whose lookup had the kernel try to move it, until that is known to have worked
			  */
	uint64_t nr_entries;
};

struct directory {
	struct table_link by_ino;
	unsigned int nr_aliases, cached, newest;
	int64_t cached_until_ns; /* when all that the kernel was given under `cached` has lapsed */
	struct alias *aliases[NR_ALIASES];
};

/* What a thread found last. */
struct sighting {
	pid_t pid;
	uint64_t ino, dir, hash;
};

static struct sighting sightings[NR_SIGHTINGS];
static struct table directories, places;
/* One move at a time is tried, so that the kernel's second attempt at a call cannot meet another. */
static int64_t no_moves_until_ns;

static struct directory *find(uint64_t node_id)
{
	return table_find(&directories, ino_of(node_id), 0, struct directory, by_ino);
}

static void unplace(struct alias *alias)
{
	if (alias && alias->placed) {
		table_remove(&places, &alias->by_place);
		alias->placed = false;
	}
}

static struct alias *alias_at(uint64_t parent_id, uint64_t hash)
{
	return table_find(&places, parent_id, hash, struct alias, by_place);
}

static void place(struct alias *alias, uint64_t parent_id, uint64_t hash)
{
	unplace(alias_at(parent_id, hash));
	if (!alias)
		return;
	unplace(alias);
	table_insert(&places, &alias->by_place, parent_id, hash);
	alias->placed = true;
}

/* The kernel renames within one parent without fail. With every alias in use, it must try its luck. */
static unsigned int choose(const struct directory *dir, uint64_t parent_id, uint64_t hash, bool just_moved)
{
	unsigned int best = dir->newest, best_rank = 0;

	for (unsigned int i = 0; i < NR_ALIASES; i++) {
		const struct alias *alias = dir->aliases[i];
		unsigned int rank = !alias;

		if (alias && !alias->moved_for && alias->by_place.key == parent_id)
			rank = alias->by_place.subkey == hash ? 3 : 2 * !just_moved;
		if (rank > best_rank) {
			best = i;
			best_rank = rank;
		}
	}
	return best;
}

static bool try_to_move(struct alias *alias, pid_t pid)
{
	if (!alias || alias->moved_for || !pid || monotonic_ns() < no_moves_until_ns)
		return false;
	alias->moved_for = pid;
	no_moves_until_ns = monotonic_ns() + MOVE_PAUSE_NS;
	return true;
}

void alias_used(uint64_t node_id, pid_t pid)
{
	const struct directory *dir = find(node_id);
	struct alias *alias = dir ? dir->aliases[node_id >> ALIAS_SHIFT] : NULL;

	if (alias && alias->moved_for && alias->moved_for == pid) {
		alias->moved_for = 0;
		no_moves_until_ns = 0;
	}
}

void alias_end_sighting(pid_t pid)
{
	if (sightings[pid % NR_SIGHTINGS].pid == pid)
		sightings[pid % NR_SIGHTINGS].ino = 0;
}

static bool has_just_moved(struct sighting now)
{
	struct sighting last = sightings[now.pid % NR_SIGHTINGS];

	sightings[now.pid % NR_SIGHTINGS] = now;
	return now.pid && last.pid == now.pid && last.ino == now.ino && (last.dir != now.dir || last.hash != now.hash);
}

static uint64_t add_directory(uint64_t parent_id, uint64_t hash, uint64_t ino, pid_t pid, bool just_moved)
{
	struct directory *dir = find(ino);
	unsigned int chosen;

	if (!dir) {
		dir = xcalloc(1, sizeof(*dir));
		table_insert(&directories, &dir->by_ino, ino, 0);
	}
	chosen = choose(dir, parent_id, hash, just_moved);
	if (dir->aliases[chosen] || just_moved || !try_to_move(dir->aliases[dir->newest], pid))
		dir->newest = chosen;
	if (!dir->aliases[dir->newest]) {
		dir->aliases[dir->newest] = xcalloc(1, sizeof(struct alias));
		dir->nr_aliases++;
	}
	dir->aliases[dir->newest]->nr_entries++;
	place(dir->aliases[dir->newest], parent_id, hash);
	return (uint64_t)dir->newest << ALIAS_SHIFT | ino;
}

uint64_t alias_add(uint64_t parent_id, const char *name, const struct attr *attr, pid_t pid)
{
	uint64_t hash = entry_hash(name);
	bool just_moved = has_just_moved((struct sighting){ pid, attr->ino, ino_of(parent_id), hash });

	if (S_ISDIR(attr->mode))
		return add_directory(parent_id, hash, attr->ino, pid, just_moved);
	/* A FIFO or socket must stay one inode to the kernel, and a file with two links really has both names. */
	if (just_moved && attr->nlink == 1 && (S_ISREG(attr->mode) || S_ISLNK(attr->mode)))
		return 1ULL << ALIAS_SHIFT | attr->ino;
	return attr->ino;
}

void alias_forget(uint64_t node_id, uint64_t count)
{
	struct directory *dir = find(node_id);
	struct alias *alias = dir ? dir->aliases[node_id >> ALIAS_SHIFT] : NULL;

	if (!alias)
		return;
	alias->nr_entries -= MIN(count, alias->nr_entries);
	if (alias->nr_entries)
		return;
	unplace(alias);
	free(alias);
	dir->aliases[node_id >> ALIAS_SHIFT] = NULL;
	if (node_id >> ALIAS_SHIFT == dir->cached)
		dir->cached_until_ns = 0;
	if (!--dir->nr_aliases) {
		table_remove(&directories, &dir->by_ino);
		free(dir);
	}
}

void alias_renamed(uint64_t parent_id, const char *name, uint64_t new_parent_id, const char *new_name, bool exchange)
{
	uint64_t hash = entry_hash(name), new_hash = entry_hash(new_name);
	struct alias *moved = alias_at(parent_id, hash), *replaced = alias_at(new_parent_id, new_hash);

	place(moved, new_parent_id, new_hash);
	if (exchange)
		place(replaced, parent_id, hash);
}

int64_t alias_cache_until_ns(uint64_t node_id, int64_t until_ns)
{
	struct directory *dir = find(node_id);

	if (!dir)
		return node_id == ino_of(node_id) ? until_ns : 0;
	if (dir->cached != dir->newest && dir->cached_until_ns < monotonic_ns())
		dir->cached = dir->newest;
	if (dir->cached != dir->newest || dir->cached != node_id >> ALIAS_SHIFT)
		return 0;
	/* Uncached, a moved directory's next use comes to us. */
	if (dir->aliases[dir->cached] && dir->aliases[dir->cached]->moved_for)
		return 0;
	dir->cached_until_ns = MAX(dir->cached_until_ns, until_ns + KERNEL_NAME_NS);
	return until_ns;
}

uint64_t alias_cached(uint64_t ino)
{
	const struct directory *dir = find(ino);

	return dir ? (uint64_t)dir->cached << ALIAS_SHIFT | ino : ino;
}

enum origin alias_origin(uint64_t node_id)
{
	struct directory *dir = find(node_id);

	if ((dir ? dir->cached : 0) != node_id >> ALIAS_SHIFT)
		return FROM_DAEMON;
	/* A rename may carry a cached name into the directory. */
	if (dir)
		dir->cached_until_ns = MAX(dir->cached_until_ns, monotonic_ns() + LEASE_NS + KERNEL_LETS_GO_NS);
	return FROM_KERNEL;
}
