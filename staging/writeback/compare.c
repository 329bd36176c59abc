#include "staging/writeback/compare.h"

#include <stdlib.h>
#include <string.h>

#include "fs/client/vfs.h"
#include "staging/writeback/oplog_pack.h"
#include "staging/writeback/report.h"
#include "staging/writeback/temp_file.h"

#define MOST_SUMS_BYTES (32 * MIB)
#define MOST_CHUNKS (1U << 20)

struct known_sums {
	struct table_link by_ino;
	struct list link;
	uint32_t revision;
	size_t count;
	uint64_t *sums;
};

static struct {
	struct table by_ino;
	struct list by_age;
	size_t bytes;
} known;

static struct known_sums *find(uint64_t ino)
{
	return table_find(&known.by_ino, ino, 0, struct known_sums, by_ino);
}

void sums_forget(uint64_t ino)
{
	struct known_sums *file = find(ino);

	if (!file)
		return;
	known.bytes -= sizeof(*file) + file->count * sizeof(*file->sums);
	table_remove(&known.by_ino, &file->by_ino);
	list_remove(&file->link);
	free(file->sums);
	free(file);
}

void sums_remember(uint64_t ino, uint32_t revision, uint64_t chunk, uint64_t sum)
{
	struct known_sums *file = find(ino);

	if (file && file->revision != revision)
		sums_forget(ino);
	while (known.bytes > MOST_SUMS_BYTES)
		sums_forget(list_first(&known.by_age, struct known_sums, link)->by_ino.key);
	if (chunk >= MOST_CHUNKS)
		return;
	if (!(file = find(ino))) {
		file = xcalloc(1, sizeof(*file));
		file->revision = revision;
		table_insert(&known.by_ino, &file->by_ino, ino, 0);
		known.bytes += sizeof(*file);
	}
	list_remove(&file->link);
	list_append(&known.by_age, &file->link);
	if (chunk >= file->count) {
		const size_t more = MIN(2 * chunk + 1, MOST_CHUNKS) - file->count;

		file->sums = xrealloc(file->sums, (file->count + more) * sizeof(sum));
		memset(file->sums + file->count, 0, more * sizeof(sum));
		file->count += more;
		known.bytes += more * sizeof(sum);
	}
	file->sums[chunk] = sum;
}

static bool is_whole_chunk(const struct outside_file *file, uint64_t chunk, size_t len)
{
	return file->is_as_recorded && (len == CHUNK_BYTES || chunk * CHUNK_BYTES + len == file->stamp.size);
}

static bool recall_sum(const struct outside_file *file, uint64_t chunk, size_t len, uint64_t *sum)
{
	const struct known_sums *sums = find(file->ino);

	if (!sums || sums->revision != file->revision || chunk >= sums->count || !is_whole_chunk(file, chunk, len))
		return false;
	*sum = sums->sums[chunk];
	return *sum & 1;
}

int outside_run(const struct outside_file *file, struct nsop *op, char *data)
{
	const size_t path_len = strlen(file->path) + 1, len = op->data_len;
	struct worker_channel *channel;
	struct request request;
	char *buffer;
	int err = sizeof(*op) + path_len + len > BLOCK_BYTES ? -ENAMETOOLONG : backing_io_begin(&channel);

	if (err)
		return err;
	buffer = backing_io_buffer(channel);
	op->flags |= file->is_as_recorded ? 0 : NSOP_MAY_GROW;
	op->target = file->stamp;
	op->to_at = sizeof(*op);
	op->data_at = (uint32_t)(sizeof(*op) + path_len);
	memcpy(mempcpy(buffer, op, sizeof(*op)), file->path, path_len);
	if (len && op->kind == NSOP_WRITE)
		memcpy(buffer + op->data_at, data, len);
	err = oplog_send(channel, 1, op->data_at + len, &request);
	if (!err) {
		memcpy(op, buffer, sizeof(*op));
		err = op->err;
		report_progress();
	}
	if (!err && len && op->kind == NSOP_READ)
		memcpy(data, buffer + sizeof(*op) + path_len, MIN(len, op->data_len));
	backing_io_end(channel);
	return err;
}

int outside_sum(const struct outside_file *file, uint64_t chunk, size_t len, uint64_t *sum)
{
	struct nsop op = { .kind = NSOP_READ, .offset = chunk * CHUNK_BYTES, .data_len = (uint32_t)len };
	char *data;
	int err;

	if (len && recall_sum(file, chunk, len, sum))
		return 0;
	data = xmalloc(len + 1);
	err = len ? outside_run(file, &op, data) : 0;
	*sum = err ? 0 : chunk_sum(data, MIN(len, op.data_len));
	free(data);
	if (!err && len && is_whole_chunk(file, chunk, len))
		sums_remember(file->ino, file->revision, chunk, *sum);
	return err;
}

/* 1, 0 or -errno. With NO_VOLUME, the mount has a hole there. */
static int chunks_agree(const struct outside_file *file, uint32_t volume, uint64_t chunk, uint64_t size, bool reads)
{
	const size_t len = MIN(CHUNK_BYTES, size - chunk * CHUNK_BYTES);
	const struct object_req req = { file->ino,  chunk * CHUNK_BYTES,	   len,
					UINT32_MAX, (uint16_t)volume_disk(volume), 0 };
	struct number_rep ours = { chunk_sum("", 0) };
	uint64_t theirs;
	int err = 0;

	if (!recall_sum(file, chunk, len, &theirs)) {
		if (!reads && volume != NO_VOLUME)
			return 0;
		err = outside_sum(file, chunk, len, &theirs);
	}
	if (!err && volume != NO_VOLUME)
		err = rpc_ask(volume_node(volume), OP_WB_SUM_CHUNK, &req, &ours);
	report_progress();
	return err ? err : ours.value == theirs;
}

/* The first chunk from `first` on in which the file has data; or -errno. */
static int64_t next_data(const struct outside_file *file, uint64_t first)
{
	struct nsop op = { .kind = NSOP_READ, .offset = first * CHUNK_BYTES };
	const int err = outside_run(file, &op, NULL);

	return err ? err : (int64_t)MAX(MIN(op.offset, FILE_MAX_BYTES) / CHUNK_BYTES, first);
}

/* Whether chunks with this volume lie in a temporary file, and not in the latest revision. */
static bool is_in_temp(uint64_t ino, uint32_t volume)
{
	struct revision revision;

	return revision_get(ino, volume_revision(volume), &revision) &&
	       revision.flags & (REVISION_TEMP | REVISION_GAPS) && !(revision.flags & REVISION_SPARE);
}

/* As compare_from(), within one extent or hole. Returns its end if all is the same. */
static int64_t compare_run(const struct outside_file *file, struct extent run, uint64_t size, bool reads)
{
	if (volume_is_backing(run.volume))
		return (int64_t)(is_in_temp(file->ino, run.volume) ? run.first : run.end);
	for (int64_t at = (int64_t)run.first; at < (int64_t)run.end; at++) {
		int same;

		if (run.volume == NO_VOLUME && (at = next_data(file, (uint64_t)at)) < 0)
			return at;
		if (at >= (int64_t)run.end)
			break;
		same = chunks_agree(file, run.volume, (uint64_t)at, size, reads);
		if (same <= 0)
			return same ? same : at;
	}
	return (int64_t)run.end;
}

int64_t compare_from(const struct outside_file *file, uint64_t first, uint64_t size, bool reads)
{
	const uint64_t end = chunks_for(size);
	struct extent run = { .end = first };

	while (run.end < end) {
		const uint64_t at = run.end;
		int64_t reached = vfs_extents(file->ino, at, &run, 1);

		if (reached < 0)
			return reached;
		if (!reached || run.first > at)
			run = (struct extent){ at, reached ? run.first : end, NO_VOLUME, 0 };
		run.first = at;
		run.end = MIN(run.end, end);
		reached = compare_run(file, run, size, reads);
		if (reached != (int64_t)run.end)
			return reached;
	}
	return (int64_t)end;
}

int compare_start(const struct outside_file *file, uint64_t size)
{
	const int64_t reached = file->stamp.size < size ? -E_CHANGED : compare_from(file, 0, size, true);

	return reached == -E_CHANGED ? 0 : reached < 0 ? (int)reached : reached == (int64_t)chunks_for(size);
}

int compare_last_stored(const struct outside_file *file, uint64_t size)
{
	struct extent last = { 0 }, extent = { 0 };
	int found = 0;

	while (extent.end < chunks_for(size) && (found = vfs_extents(file->ino, extent.end, &extent, 1)) > 0)
		if (!volume_is_backing(extent.volume) && extent.first < chunks_for(size))
			last = extent;
	if (found < 0 || !last.end)
		return MIN(found, 0);
	found = chunks_agree(file, last.volume, MIN(last.end, chunks_for(size)) - 1, size, true);
	return found == -E_CHANGED ? 0 : found;
}
