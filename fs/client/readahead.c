/*
 * Chunks are fetched only under a lease on the file's attributes, which means that it has no writer, and used only
 * under a lease that shows the same version. So they need no recall of their own.
 *
 * A chunk of another node that is read a second time is fetched in the same way, and then kept as a replica.
 */
#include "fs/client/readahead.h"

#include <stdlib.h>

#include "fs/client/backing_readahead.h"
#include "fs/client/cache.h"
#include "fs/client/locate.h"
#include "fs/client/read.h"
#include "fs/client/reread.h"
#include "fs/loop/buffer.h"
#include "fs/loop/expiry.h"
#include "fs/proto/local.h"
#include "fs/proto/replicas.h"

#define WINDOW_CHUNKS 8
#define MAX_SLOTS 96
/* A slow disk must leave slots for reading ahead. */
#define MAX_KEEPING 32
/* A reader is sequential after this many reads in a row, and is a chunk further ahead for each STEP_BYTES. */
#define SEQUENTIAL_READS 2
#define STEP_BYTES (512 * KIB)
#define MIN_RUN_BYTES (16 * KIB)
/* How long a file that had no lease is left alone. */
#define PAUSE_NS (100 * NS_PER_MS)

struct readahead_slot {
	struct expiry_link idle;
	struct readahead_slot **home; /* where its stream points to it, or NULL */
	unsigned int refs;
	struct open_file *file; /* while it is being filled */
	struct waitq filled;
	uint64_t chunk, version;
	ssize_t len;
	char *data;
};

struct readahead {
	uint64_t next_offset, run_bytes, run_reads;
	int64_t paused_until_ns;
	struct readahead_slot *slots[WINDOW_CHUNKS + 1]; /* by chunk, in a ring */
};

/* A slot that is on its way into a replica. */
struct keeping {
	struct readahead_slot *slot; /* NULL if this is free */
	struct attr attr;
	bool is_spread; /* home believes already that every node has a replica */
};

static void on_idle(struct expiry_link *link);

static struct expiry idle_slots = { .life_ns = 5 * NS_PER_S, .expire = on_idle };
static size_t nr_slots;
static struct keeping keepings[MAX_KEEPING];

static void put(struct readahead_slot *slot)
{
	if (!slot || --slot->refs)
		return;
	buffer_put(slot->data, CHUNK_BYTES);
	free(slot);
	nr_slots--;
}

static void evict(struct readahead_slot *slot)
{
	if (!slot)
		return;
	*slot->home = NULL;
	expiry_remove(&slot->idle);
	put(slot);
}

static void on_idle(struct expiry_link *link)
{
	evict(container_of(link, struct readahead_slot, idle));
}

static void evict_before(struct readahead *readahead, uint64_t chunk)
{
	for (size_t i = 0; i < ARRAY_SIZE(readahead->slots); i++)
		if (readahead->slots[i] && readahead->slots[i]->chunk < chunk)
			evict(readahead->slots[i]);
}

void readahead_end(struct handle *handle)
{
	if (handle->from_kernel)
		handle_note_read(handle, FILE_MAX_BYTES);
	if (handle->readahead)
		evict_before(handle->readahead, FILE_MAX_CHUNKS);
	free(handle->readahead);
}

static void fill(void *arg)
{
	struct readahead_slot *slot = arg;

	slot->len = open_file_read(slot->file, true, slot->data, CHUNK_BYTES, slot->chunk * CHUNK_BYTES);
	open_file_put(slot->file);
	slot->file = NULL;
	waitq_wake_all(&slot->filled);
	put(slot);
}

static struct readahead_slot **place_of(struct readahead *readahead, uint64_t chunk)
{
	return &readahead->slots[chunk % ARRAY_SIZE(readahead->slots)];
}

static struct readahead_slot *find(struct readahead *readahead, uint64_t chunk, uint64_t version)
{
	struct readahead_slot *slot = *place_of(readahead, chunk);

	return slot && slot->chunk == chunk && slot->version == version ? slot : NULL;
}

static bool is_known_local(const struct open_file *file, uint64_t chunk)
{
	struct extent extent;
	struct found found;

	return (map_find(&file->map, chunk, &extent) && volume_node(extent.volume) == job.self) ||
	       (replica_is_leased(file->ino, &found) && replica_has(&found.attr, chunk));
}

static void fetch(struct handle *handle, uint64_t chunk, uint64_t version)
{
	struct readahead_slot *slot, **home = place_of(handle->readahead, chunk);

	if (find(handle->readahead, chunk, version) || is_known_local(handle->file, chunk) || nr_slots == MAX_SLOTS)
		return;
	evict(*home);
	*home = slot = xmalloc(sizeof(*slot));
	*slot = (struct readahead_slot){
		.home = home, .refs = 2, .file = handle->file, .chunk = chunk, .version = version
	};
	slot->data = buffer_get(CHUNK_BYTES);
	slot->file->refs++;
	nr_slots++;
	expiry_renew(&idle_slots, &slot->idle);
	fiber_spawn(fill, slot);
}

/* Notes the read, and returns whether it goes on a run that is worth reading ahead of. */
static bool follow(struct readahead *readahead, size_t len, uint64_t offset)
{
	if (offset != readahead->next_offset)
		readahead->run_bytes = readahead->run_reads = 0;
	readahead->next_offset = offset + len;
	readahead->run_bytes += len;
	return ++readahead->run_reads >= SEQUENTIAL_READS && readahead->run_bytes >= MIN_RUN_BYTES;
}

static bool has_lease(struct handle *handle, struct found *found)
{
	if (cache_get_attr(handle->file->ino, found))
		return true;
	if (monotonic_ns() < handle->readahead->paused_until_ns)
		return false;
	if (!vfs_getattr(handle->file->ino, found) && found->attr_until_ns)
		return true;
	handle->readahead->paused_until_ns = monotonic_ns() + PAUSE_NS;
	return false;
}

static bool lend(struct readahead *readahead, const struct attr *attr, size_t len, uint64_t offset, struct loan *loan)
{
	for (size_t i = 0; i < ARRAY_SIZE(loan->slots) && len; i++) {
		struct readahead_slot *slot = find(readahead, offset / CHUNK_BYTES, attr->version);
		size_t within = offset % CHUNK_BYTES;

		if (!slot)
			return false;
		slot->refs++;
		loan->slots[i] = slot;
		loan->data[i] = slot->data + within;
		loan->len[i] = MIN(len, CHUNK_BYTES - within);
		while (slot->file)
			waitq_wait(&slot->filled, NO_DEADLINE);
		if (slot->len < (ssize_t)(within + loan->len[i]))
			return false;
		offset += loan->len[i];
		len -= loan->len[i];
	}
	return !len;
}

static void keep(void *arg)
{
	struct keeping *keeping = arg;
	struct readahead_slot *slot = keeping->slot;
	const struct attr attr = keeping->attr;
	const bool is_spread = keeping->is_spread;
	bool is_first = false;

	while (slot->file)
		waitq_wait(&slot->filled, NO_DEADLINE);
	if (slot->len == (ssize_t)MIN(attr.size - slot->chunk * CHUNK_BYTES, CHUNK_BYTES))
		is_first = replica_put_unasked(&attr, slot->chunk, slot->data, (size_t)slot->len);
	keeping->slot = NULL;
	put(slot);
	if (is_first && !is_spread)
		replicas_announce(&(struct replica_id){ attr.ino, attr.version, 0 }, 1, job.self);
}

/* NULL if the chunk is on its way already, or too many are. */
static struct keeping *free_keeping(uint64_t ino, uint64_t chunk)
{
	struct keeping *found = NULL;

	for (struct keeping *keeping = keepings; keeping < keepings + MAX_KEEPING; keeping++) {
		if (!keeping->slot)
			found = keeping;
		else if (keeping->attr.ino == ino && keeping->slot->chunk == chunk)
			return NULL;
	}
	return found;
}

static bool is_remote(struct open_file *file, uint64_t offset)
{
	struct located_range piece;

	return !locate(file, offset, 1, &piece) && piece.node < job.nr_nodes && piece.node != job.self;
}

/* Returns whether the chunk is in one of the handle's slots now. */
static bool start_keeping(struct handle *handle, const struct reread *reread)
{
	const uint64_t chunk = reread->offset / CHUNK_BYTES;
	struct keeping *keeping;
	struct found found;

	if (!is_remote(handle->file, reread->offset) || !has_lease(handle, &found) || reread->offset >= found.attr.size)
		return false;
	/* It may have been other content then, so this is the first time. */
	if (reread->version != (uint32_t)found.attr.version) {
		reread_note(found.attr.ino, found.attr.version, reread->offset, 1, &(struct reread){ 0 });
		return false;
	}
	keeping = free_keeping(found.attr.ino, chunk);
	if (!keeping || !replicas_welcome_unasked(reread->first_ns))
		return false;
	fetch(handle, chunk, found.attr.version);
	*keeping = (struct keeping){ find(handle->readahead, chunk, found.attr.version), found.attr,
				     handle->file->spread.has_read };
	if (!keeping->slot)
		return false;
	keeping->slot->refs++;
	fiber_spawn(keep, keeping);
	return true;
}

/* A first read is only noted, which takes no message. Returns whether any chunk is being kept. */
static bool keep_if_reread(struct handle *handle, size_t len, uint64_t offset)
{
	struct open_file *file = handle->file;
	struct found found;
	const bool leased = cache_get_attr(file->ino, &found);
	const uint64_t end = MIN(offset + len, leased ? found.attr.size : FILE_MAX_BYTES);
	struct reread reread;
	bool any = false;

	for (uint64_t at = offset, next; at < end; at = next) {
		next = MIN((at / CHUNK_BYTES + 1) * CHUNK_BYTES, end);
		if (!is_known_local(file, at / CHUNK_BYTES) &&
		    reread_note(file->ino, leased ? found.attr.version : 0, at, next - at, &reread))
			any |= start_keeping(handle, &reread);
	}
	return any;
}

bool vfs_borrow(struct handle *handle, size_t len, uint64_t offset, struct loan *loan)
{
	uint64_t chunk = offset / CHUNK_BYTES, end;
	struct readahead *readahead = handle->readahead;
	bool sequential, kept;
	struct found found;

	*loan = (struct loan){ 0 };
	backing_readahead_follow(handle, offset, len);
	handle_note_read(handle, offset + len);
	if (job.nr_nodes == 1 || handle->file->is_writer)
		return false;
	if (!readahead)
		readahead = handle->readahead = xcalloc(1, sizeof(*readahead));
	sequential = follow(readahead, len, offset);
	replica_renew(handle->file);
	kept = keep_if_reread(handle, len, offset);
	if ((!sequential && !kept) || !has_lease(handle, &found) || offset >= found.attr.size)
		return false;
	evict_before(readahead, chunk);
	end = MIN(chunk + 1 + MIN(readahead->run_bytes / STEP_BYTES, WINDOW_CHUNKS), chunks_for(found.attr.size));
	for (uint64_t ahead = chunk; sequential && ahead < end; ahead++)
		fetch(handle, ahead, found.attr.version);
	if (lend(readahead, &found.attr, MIN(len, found.attr.size - offset), offset, loan))
		return true;
	vfs_return(loan);
	return false;
}

void vfs_return(struct loan *loan)
{
	for (size_t i = 0; i < ARRAY_SIZE(loan->slots); i++)
		put(loan->slots[i]);
	*loan = (struct loan){ 0 };
}
