#include "fs/fuse/inode_table.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "fs/base/table.h"
#include "fs/client/open_file.h"
#include "fs/fuse/own_ids.h"
#include "fs/proto/timing.h"

/*
 * The kernel throws away attributes that a drop overtakes, and then judges the caller by the owner and mode that it had
 * before: for a new mount's root, by none at all. So new ones go out uncached for a while, and what is not cached is
 * not dropped.
 */
#define SETTLE_NS (100 * NS_PER_MS)
#define ANY_THREAD (-1)

struct rights {
	uint32_t mode, uid, gid;
	uint32_t nr_cached; /* the number of its latest reply that the kernel may keep */
	pid_t told;	    /* the thread that may have yet to take in such a reply, or 0 */
	int64_t settle_ns, cached_until_ns;
};

struct known_inode {
	struct table_link by_ino;
	uint64_t nr_entries;
	int64_t arriving_until_ns;
	uint64_t created_in; /* the directory, until the reply to the create is known to have arrived */
	struct rights rights;
	struct known_size size;
	struct kept_pages pages;
	struct attr last[]; /* one, unless it is a regular file */
};

static struct table inodes;
static struct rights root_rights;
static uint32_t nr_cached;

static struct known_inode *find(uint64_t ino)
{
	return table_find(&inodes, ino, 0, struct known_inode, by_ino);
}

static struct rights *rights_of(uint64_t ino)
{
	struct known_inode *known = find(ino);

	return known ? &known->rights : ino == ROOT_INO ? &root_rights : NULL;
}

void inode_table_take_rights(const struct attr *attr)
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
static int64_t hand_over(const struct found *found, pid_t pid)
{
	const struct attr *attr = &found->attr;
	struct rights *rights = rights_of(attr->ino);

	if (!rights)
		return found->attr_until_ns;
	if (rights->mode != attr->mode || rights->uid != attr->uid || rights->gid != attr->gid) {
		inode_table_take_rights(attr);
		rights->settle_ns = monotonic_ns() + SETTLE_NS;
	}
	if (!found->attr_until_ns || (rights->settle_ns && rights->settle_ns > monotonic_ns()) ||
	    vfs_doubts_pages(attr->ino))
		return 0;
	rights->nr_cached = ++nr_cached;
	rights->told = pid && (!rights->told || rights->told == pid) ? pid : ANY_THREAD;
	rights->cached_until_ns = MAX(rights->cached_until_ns, found->attr_until_ns + KERNEL_LETS_GO_NS);
	return found->attr_until_ns;
}

bool inode_table_may_be_cached(uint64_t ino, uint32_t *mark)
{
	const struct rights *rights = rights_of(ino);

	*mark = rights ? rights->nr_cached : 0;
	return rights && rights->cached_until_ns > monotonic_ns();
}

void inode_table_dropped(uint64_t ino, uint32_t mark)
{
	struct rights *rights = rights_of(ino);

	if (!rights || rights->nr_cached != mark)
		return;
	rights->cached_until_ns = 0;
	if (find(ino))
		find(ino)->arriving_until_ns = 0;
}

void inode_table_outdate(uint64_t ino)
{
	struct rights *rights = rights_of(ino);

	if (!rights || !rights->told)
		return;
	rights->told = 0;
	device_drop_inode(alias_cached(ino), -1, 0);
}

void inode_table_taken_in(uint64_t ino, pid_t pid)
{
	struct rights *rights = rights_of(ino);

	if (rights && rights->told == pid)
		rights->told = 0;
}

static void remember(struct known_inode *known, const struct attr *attr)
{
	if (!S_ISREG(attr->mode))
		known->last[0] = *attr;
}

static void count_entry(const struct found *found)
{
	struct known_inode *known = find(found->attr.ino);

	if (!known) {
		known = xcalloc(1, sizeof(*known) + (S_ISREG(found->attr.mode) ? 0 : sizeof(found->attr)));
		table_insert(&inodes, &known->by_ino, found->attr.ino, 0);
		inode_table_take_rights(&found->attr);
		known->size.least_bytes = found->attr.size;
	}
	known->nr_entries++;
	remember(known, &found->attr);
}

bool inode_table_count_again(uint64_t ino)
{
	struct known_inode *known = find(ino);

	if (known)
		known->nr_entries++;
	return known != NULL;
}

void inode_table_forget(uint64_t node_id, uint64_t count)
{
	struct known_inode *known = find(ino_of(node_id));

	alias_forget(node_id, count);
	if (!known)
		return;
	known->nr_entries -= MIN(count, known->nr_entries);
	if (known->nr_entries)
		return;
	table_remove(&inodes, &known->by_ino);
	free(known);
}

int64_t inode_table_arriving_until_ns(uint64_t ino)
{
	const struct known_inode *known = find(ino);

	return known ? known->arriving_until_ns : 0;
}

uint32_t inode_table_mode(uint64_t ino)
{
	const struct known_inode *known = find(ino);

	return known ? known->rights.mode : 0;
}

bool inode_table_remains(uint64_t ino, struct found *found)
{
	const struct known_inode *known = find(ino);

	if (!known || S_ISREG(known->rights.mode))
		return false;
	*found = (struct found){ .attr = known->last[0] };
	found->attr.nlink = 0;
	return true;
}

struct known_size *known_size(uint64_t ino)
{
	struct known_inode *known = find(ino);

	return known ? &known->size : NULL;
}

struct kept_pages *known_pages(uint64_t ino)
{
	struct known_inode *known = find(ino);

	return known ? &known->pages : NULL;
}

bool inode_table_shows_padding(uint64_t ino, uint64_t size)
{
	const struct open_file *file = open_file_find(ino);

	return file && file->nr_cached && size > file->padding.first && known_size(ino) &&
	       size > known_size(ino)->peak_bytes;
}

static uint64_t give_size(const struct attr *attr)
{
	struct known_size *kernel = known_size(attr->ino);
	const uint64_t size = vfs_size_for_kernel(attr);

	/* The kernel throws away a reply that a drop overtakes. */
	if (inode_table_shows_padding(attr->ino, size))
		device_drop_inode(attr->ino, -1, 0);
	else if (kernel)
		known_size_may_reach(kernel, size);
	if (kernel) {
		kernel->most_bytes = MAX(kernel->most_bytes, size);
		kernel->least_bytes = MIN(kernel->least_bytes, size);
	}
	/* With the file closed, no inflation can overtake this reply. */
	if (kernel && !open_file_find(attr->ino))
		kernel->nr_deflations = kernel->nr_inflations;
	return size;
}

static struct fuse_attr to_kernel(const struct attr *attr)
{
	const struct timespec atime = ns_to_timespec(attr->atime_ns), mtime = ns_to_timespec(attr->mtime_ns),
			      ctime = ns_to_timespec(attr->ctime_ns);
	const struct fuse_attr plain = {
		.ino = attr->ino,
		.size = give_size(attr),
		.blocks = attr->used_bytes / S_BLKSIZE,
		.atime = (uint64_t)atime.tv_sec,
		.mtime = (uint64_t)mtime.tv_sec,
		.ctime = (uint64_t)ctime.tv_sec,
		.atimensec = (uint32_t)atime.tv_nsec,
		.mtimensec = (uint32_t)mtime.tv_nsec,
		.ctimensec = (uint32_t)ctime.tv_nsec,
		.mode = attr->mode,
		.nlink = attr->nlink + (S_ISREG(attr->mode) && attr->nlink ? (uint32_t)attr->unseen_links : 0),
		.uid = attr->uid,
		.gid = attr->gid,
		.rdev = S_ISREG(attr->mode) ? 0 : (uint32_t)attr->rdev,
		/* Programs size their buffers by this. */
		.blksize = S_ISREG(attr->mode) ? CHUNK_BYTES : 0,
	};

	return own_ids_show(plain, attr->marks & MARK_ACL);
}

static struct timespec time_to_cache(uint64_t node_id, int64_t until_ns, int64_t most_ns)
{
	const int64_t now = monotonic_ns();
	const int64_t for_ns = MAX(alias_cache_until_ns(node_id, MIN(until_ns, now + most_ns)) - now, 0);

	return ns_to_timespec(for_ns - MAX(for_ns - KERNEL_NAME_NS, 0) / LATENESS_DIVISOR);
}

static struct fuse_entry_out describe_entry(pid_t pid, uint64_t parent_id, const char *name, const struct found *found,
					    int64_t attr_for_ns)
{
	uint64_t node_id = alias_add(parent_id, name, &found->attr, pid);
	bool is_file_alias = node_id != found->attr.ino && !S_ISDIR(found->attr.mode);
	struct timespec attr_for, name_for;
	struct known_inode *known;

	/* What is done through the alias would not show in the attributes that are cached under the inode's own number.
	 */
	if (is_file_alias)
		device_drop_inode(found->attr.ino, -1, 0);
	count_entry(found);
	known = find(found->attr.ino);
	/* As in the reply to a create or link. */
	if (!pid || found->attr.nlink > 1)
		known->size.forced_ns = monotonic_ns();
	attr_for = time_to_cache(node_id, hand_over(found, pid), attr_for_ns);
	/* The kernel cannot be told to drop an inode that it is still setting up, so a recall may have to try again. */
	if (attr_for.tv_sec || attr_for.tv_nsec)
		known->arriving_until_ns =
			MAX(known->arriving_until_ns, monotonic_ns() + timespec_to_ns(attr_for) + KERNEL_NAME_NS);
	name_for = time_to_cache(
		parent_id,
		is_file_alias || !found->name_until_ns ? 0 : vfs_lend_name(ino_of(parent_id), name, found->attr.ino),
		LEASE_NS);
	return (struct fuse_entry_out){
		.nodeid = node_id,
		.entry_valid = (uint64_t)name_for.tv_sec,
		.entry_valid_nsec = (uint32_t)name_for.tv_nsec,
		.attr_valid = (uint64_t)attr_for.tv_sec,
		.attr_valid_nsec = (uint32_t)attr_for.tv_nsec,
		.attr = to_kernel(&found->attr),
	};
}

/* The kernel takes the attributes in the reply to a change even if a drop has overtaken them. */
struct fuse_entry_out inode_table_entry(pid_t pid, uint64_t parent_id, const char *name, const struct found *found)
{
	return describe_entry(pid, parent_id, name, found, 0);
}

struct fuse_entry_out inode_table_created(uint64_t parent_id, const char *name, const struct found *found)
{
	const struct fuse_entry_out entry = describe_entry(0, parent_id, name, found, KERNEL_NAME_NS);

	if (entry.attr_valid_nsec)
		find(found->attr.ino)->created_in = ino_of(parent_id);
	return entry;
}

uint64_t inode_table_created_in(uint64_t ino, int64_t *until_ns)
{
	const struct known_inode *known = find(ino);

	*until_ns = known ? known->arriving_until_ns : 0;
	return known ? known->created_in : 0;
}

void inode_table_arrived(uint64_t ino)
{
	struct known_inode *known = find(ino);

	if (known)
		known->created_in = 0;
}

/* No drop can overtake the reply that brings a directory into the kernel, so its attributes are asked for apart. */
struct fuse_entry_out inode_table_found(pid_t pid, uint64_t parent_id, const char *name, const struct found *found)
{
	return describe_entry(pid, parent_id, name, found, S_ISDIR(found->attr.mode) ? 0 : LEASE_NS);
}

struct fuse_entry_out inode_table_absent(uint64_t parent_id, const char *name)
{
	const struct timespec valid_for = time_to_cache(parent_id, vfs_lend_name(ino_of(parent_id), name, 0), LEASE_NS);

	return (struct fuse_entry_out){ .entry_valid = (uint64_t)valid_for.tv_sec,
					.entry_valid_nsec = (uint32_t)valid_for.tv_nsec };
}

struct fuse_attr_out inode_table_attr(const struct fuse_request *request, const struct found *found)
{
	struct known_inode *known = find(found->attr.ino);
	struct fuse_attr_out out = { .attr = to_kernel(&found->attr) };
	struct timespec valid_for;

	alias_end_sighting(request->pid);
	alias_used(request->node_id, request->pid);
	if (known)
		remember(known, &found->attr);
	valid_for = time_to_cache(request->node_id, hand_over(found, request->pid), LEASE_NS);
	out.attr_valid = (uint64_t)valid_for.tv_sec;
	out.attr_valid_nsec = (uint32_t)valid_for.tv_nsec;
	return out;
}
