#include "fs/mount/known.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "fs/base/table.h"
#include "fs/data/handle.h"
#include "fs/meta/lease.h"

/*
 * The kernel throws away attributes that a drop overtakes, and then judges the caller by the owner and mode that it had
 * before: for a new mount's root, by none at all. So new ones go out uncached for a while, and what is not cached is
 * not dropped.
 */
#define SETTLE_NS (100 * NS_PER_MS)

struct rights {
	uint32_t mode, uid, gid;
	uint32_t nr_cached; /* the number of its latest reply that the kernel may keep */
	int64_t settle_ns, cached_until_ns;
};

struct known {
	struct table_link by_ino;
	uint64_t nr_entries;
	int64_t handed_ns;
	struct rights rights;
	struct known_size size;
	struct attr last[]; /* one, unless it is a regular file */
};

static struct table inodes;
static struct rights root_rights;
static uint32_t nr_cached;

static struct known *find(uint64_t ino)
{
	return table_find(&inodes, ino, 0, struct known, by_ino);
}

static struct rights *rights_of(uint64_t ino)
{
	struct known *known = find(ino);

	return known ? &known->rights : ino == ROOT_INO ? &root_rights : NULL;
}

void known_take_rights(const struct attr *attr)
{
	struct rights *rights = rights_of(attr->ino);

	if (!rights)
		return;
	rights->mode = attr->mode;
	rights->uid = attr->uid;
	rights->gid = attr->gid;
	if (find(attr->ino))
		find(attr->ino)->size.forced_ns = monotonic_ns();
}

/* Returns until when the kernel may cache them. */
static int64_t hand_over(const struct found *found)
{
	const struct attr *attr = &found->attr;
	struct rights *rights = rights_of(attr->ino);

	if (!rights)
		return found->attr_until_ns;
	if (rights->mode != attr->mode || rights->uid != attr->uid || rights->gid != attr->gid) {
		known_take_rights(attr);
		rights->settle_ns = monotonic_ns() + SETTLE_NS;
	}
	if (!found->attr_until_ns || (rights->settle_ns && rights->settle_ns > monotonic_ns()))
		return 0;
	rights->nr_cached = ++nr_cached;
	rights->cached_until_ns = MAX(rights->cached_until_ns, found->attr_until_ns + KERNEL_LETS_GO_NS);
	return found->attr_until_ns;
}

bool known_may_be_cached(uint64_t ino, uint32_t *mark)
{
	const struct rights *rights = rights_of(ino);

	*mark = rights ? rights->nr_cached : 0;
	return rights && rights->cached_until_ns > monotonic_ns();
}

void known_dropped(uint64_t ino, uint32_t mark)
{
	struct rights *rights = rights_of(ino);

	if (rights && rights->nr_cached == mark)
		rights->cached_until_ns = 0;
}

static void remember(struct known *known, const struct attr *attr)
{
	if (!S_ISREG(attr->mode))
		known->last[0] = *attr;
}

static void count_entry(const struct found *found)
{
	struct known *known = find(found->attr.ino);

	if (!known) {
		known = xcalloc(1, sizeof(*known) + (S_ISREG(found->attr.mode) ? 0 : sizeof(found->attr)));
		table_insert(&inodes, &known->by_ino, found->attr.ino, 0);
		known_take_rights(&found->attr);
		known->size.least_bytes = found->attr.size;
	}
	known->nr_entries++;
	known->handed_ns = found->attr_until_ns ? monotonic_ns() : known->handed_ns;
	remember(known, &found->attr);
}

bool known_count_again(uint64_t ino)
{
	struct known *known = find(ino);

	if (known)
		known->nr_entries++;
	return known != NULL;
}

void known_forget(uint64_t node_id, uint64_t count)
{
	struct known *known = find(ino_of(node_id));

	alias_forget(node_id, count);
	if (!known)
		return;
	known->nr_entries -= MIN(count, known->nr_entries);
	if (known->nr_entries)
		return;
	table_remove(&inodes, &known->by_ino);
	free(known);
}

int64_t known_arriving_until_ns(uint64_t ino)
{
	const struct known *known = find(ino);

	return known ? known->handed_ns + KERNEL_LETS_GO_NS : 0;
}

uint32_t known_mode(uint64_t ino)
{
	const struct known *known = find(ino);

	return known ? known->rights.mode : 0;
}

bool known_remains(uint64_t ino, struct found *found)
{
	const struct known *known = find(ino);

	if (!known || S_ISREG(known->rights.mode))
		return false;
	*found = (struct found){ .attr = known->last[0] };
	found->attr.nlink = 0;
	return true;
}

struct known_size *known_size(uint64_t ino)
{
	struct known *known = find(ino);

	return known ? &known->size : NULL;
}

static uint64_t give_size(const struct attr *attr)
{
	struct known_size *kernel = known_size(attr->ino);
	const uint64_t size = vfs_size_for_kernel(attr);

	if (kernel) {
		kernel->most_bytes = MAX(kernel->most_bytes, size);
		kernel->least_bytes = MIN(kernel->least_bytes, size);
	}
	/* With the file closed, no inflation can overtake this reply. */
	if (kernel && !open_file_find(attr->ino))
		kernel->nr_deflations = kernel->nr_inflations;
	return size;
}

static struct stat to_stat(const struct attr *attr)
{
	return (struct stat){
		.st_ino = attr->ino,
		.st_mode = attr->mode,
		.st_nlink = attr->nlink,
		.st_uid = attr->uid,
		.st_gid = attr->gid,
		.st_rdev = attr->rdev,
		.st_size = (off_t)give_size(attr),
		/* Programs size their buffers by this. */
		.st_blksize = S_ISREG(attr->mode) ? CHUNK_BYTES : 0,
		.st_blocks = (blkcnt_t)(attr->used_bytes / S_BLKSIZE),
		.st_atim = ns_to_timespec(attr->atime_ns),
		.st_mtim = ns_to_timespec(attr->mtime_ns),
		.st_ctim = ns_to_timespec(attr->ctime_ns),
	};
}

static double seconds_to_cache(uint64_t node_id, int64_t until_ns, int64_t most_ns)
{
	int64_t now = monotonic_ns();

	until_ns = alias_cache_until_ns(node_id, MIN(until_ns, now + most_ns));
	return until_ns <= now ? 0 : (double)(until_ns - now) / NS_PER_S;
}

struct fuse_entry_param known_entry(pid_t pid, uint64_t parent_id, const char *name, const struct found *found)
{
	uint64_t node_id = alias_add(parent_id, name, &found->attr, pid);
	bool is_file_alias = node_id != found->attr.ino && !S_ISDIR(found->attr.mode);

	/* What is done through the alias would not show in the attributes that are cached under the inode's own number.
	 */
	if (is_file_alias)
		device_drop_inode(found->attr.ino, -1, 0);
	count_entry(found);
	/* As in the reply to a create or link. */
	if (!pid || found->attr.nlink > 1)
		find(found->attr.ino)->size.forced_ns = monotonic_ns();
	/* The kernel cannot be told to drop an inode that it is still setting up, so attributes in an entry are brief.
	 */
	return (struct fuse_entry_param){
		.ino = node_id,
		.attr = to_stat(&found->attr),
		.attr_timeout = seconds_to_cache(node_id, hand_over(found), KERNEL_NAME_NS),
		.entry_timeout = seconds_to_cache(parent_id, is_file_alias ? 0 : found->name_until_ns, KERNEL_NAME_NS),
	};
}

void known_reply_attr(fuse_req_t req, uint64_t node_id, const struct found *found)
{
	struct known *known = find(found->attr.ino);
	struct stat st = to_stat(&found->attr);

	alias_end_sighting(fuse_req_ctx(req)->pid);
	alias_used(node_id, fuse_req_ctx(req)->pid);
	if (known)
		remember(known, &found->attr);
	fuse_reply_attr(req, &st, seconds_to_cache(node_id, hand_over(found), LEASE_NS));
}
