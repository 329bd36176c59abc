#include "fs/client/room.h"

#include "fs/proto/backing.h"
#include "fs/proto/local.h"
#include "fs/proto/reclaim.h"

/* Others may take the room that was made, but not every time. */
#define MAX_TRIES_IN_VAIN 200
/* A wait that has failed took long, and room elsewhere is of no use to a chunk that may not move. */
#define TRIES_PER_FAILED_WAIT (MAX_TRIES_IN_VAIN / 5)

/* Without a backing directory, what each try for a piece does. */
enum remedy {
	TRIED_NOTHING,
	TRIED_RECLAIMING_HERE,
	TRIED_SPILLING,
	TRIED_RECLAIMING_EVERYWHERE,
	TRIED_ALL = TRIED_RECLAIMING_EVERYWHERE + 3,
};

static int spill(struct open_file *file, const struct located_range *piece)
{
	const struct spill_req req = {
		.ino = file->ino,
		.chunk = piece->req.offset / CHUNK_BYTES,
		/* A cache can wait for room, so it moves no chunk to a node that may have to send it back. */
		.bytes = piece->req.len + (has_backing() ? CHUNK_BYTES : 0),
		.generation = piece->req.generation,
	};
	int err = home_ask(file->ino, OP_SPILL, &req, NULL);

	map_forget(&file->map);
	return err;
}

/* With a backing directory: evicts, else spills, else waits. `in_vain` counts the tries that have freed nothing. */
static int evict_or_wait(struct open_file *file, const struct located_range *piece, int *in_vain)
{
	const uint64_t bytes = piece->req.offset % disk_block_bytes() + piece->req.len;
	int result = reclaim_ask(piece->node, piece->req.disk, bytes, false);

	if (result == -ENOSPC && !spill(file, piece))
		result = 0;
	if (result == -ENOSPC)
		result = reclaim_ask(piece->node, piece->req.disk, bytes, true);
	if (result == -ENOSPC && reclaim_ask_others(piece->node, CHUNK_BYTES + bytes) >= 0) {
		*in_vain += TRIES_PER_FAILED_WAIT;
		result = spill(file, piece);
	}
	*in_vain = result > 0 ? 0 : *in_vain + 1;
	return *in_vain > MAX_TRIES_IN_VAIN ? -ENOSPC : MIN(result, 0);
}

int room_for_piece(struct open_file *file, const struct located_range *piece, struct room_tries *tries)
{
	int err;

	if (has_backing()) {
		tries->nr_tries = TRIED_SPILLING;
		return evict_or_wait(file, piece, &tries->in_vain);
	}
	if (++tries->nr_tries == TRIED_RECLAIMING_HERE) {
		reclaim_removed_here();
		return 0;
	}
	if (tries->nr_tries == TRIED_RECLAIMING_EVERYWHERE) {
		reclaim_removed_everywhere();
		return 0;
	}
	if (tries->nr_tries == TRIED_ALL)
		return -ENOSPC;
	err = spill(file, piece);
	return err == -ENOSPC && tries->nr_tries == TRIED_SPILLING ? 0 : err;
}

/* Has the file's last chunk loaded, or room made after it. Returns whether anything was freed, or -errno. */
static int ready_end(struct open_file *file, size_t len, int err, int *in_vain)
{
	struct found found;
	struct located_range piece;
	int result = vfs_getattr(file->ino, &found);

	if (!result && err == -ENODATA)
		return load_for_writing(file->ino, found.attr.size);
	if (!result)
		result = locate(file, found.attr.size, 1, &piece);
	if (result)
		return result;
	len += 2 * disk_block_bytes();
	if (piece.node < job.nr_nodes && piece.node != job.self)
		result = reclaim_ask(piece.node, piece.req.disk, len, true);
	if (!result)
		result = reclaim_ask(job.self, piece.node == job.self ? piece.req.disk : NO_VOLUME, len, true);
	if (result != -ENOSPC)
		return result;
	*in_vain += TRIES_PER_FAILED_WAIT;
	result = reclaim_ask_others(piece.node % job.nr_nodes, CHUNK_BYTES + len);
	return MIN(result, 0);
}

void room_before_append(size_t len)
{
	reclaim_make(NO_VOLUME, len);
}

int room_for_append(struct open_file *file, size_t len, int err, struct room_tries *tries)
{
	int ready;

	if (!has_backing()) {
		if (err != -ENOSPC || tries->nr_tries++)
			return err;
		reclaim_removed_everywhere();
		return 0;
	}
	ready = ready_end(file, len, err, &tries->in_vain);
	tries->in_vain = ready > 0 ? 0 : tries->in_vain + 1;
	return tries->in_vain > MAX_TRIES_IN_VAIN && ready >= 0 ? -ENOSPC : MIN(ready, 0);
}
