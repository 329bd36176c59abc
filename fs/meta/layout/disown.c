#include "fs/meta/layout/disown.h"

#include <stdlib.h>

#include "fs/meta/coherence/lease.h"
#include "fs/meta/coherence/leased_opens.h"
#include "fs/meta/coherence/session.h"
#include "fs/meta/layout/chunkmap.h"
#include "fs/meta/sync.h"
#include "fs/proto/backing.h"

/* Whoever asks for a new one waits for the mutex. */
static int withdraw_maps(struct file *file)
{
	struct size_req req = { .ino = file->ino };
	struct telling telling = { OP_NEW_MAP, &req, NULL, NO_NODE };
	struct inode inode;
	size_t count = 0;
	int err = inode_begin(file->ino, &inode, DB_FREES);

	if (err)
		return err;
	req.generation = ++inode.attr.generation;
	inode_put(&inode);
	err = db_commit();
	if (err)
		return err;
	telling.nodes = xcalloc(file->nr_openers + 1, sizeof(*telling.nodes));
	for (; count < file->nr_openers; count++)
		telling.nodes[count] = file->openers[count].node;
	session_tell(&telling, count);
	free(telling.nodes);
	return 0;
}

static int disown(uint64_t ino, uint32_t volume)
{
	struct inode inode;
	int err = inode_get(ino, &inode);

	if (!err)
		err = chunkmap_give_to_backing(&inode, (struct extent){ .end = FILE_MAX_CHUNKS, .volume = volume });
	if (err || volume_node(volume) != job.self)
		return err ? err : owner_record(ino, &(struct owner){ .volume = volume, .vacant = OWNER_STALE });
	/* Home gets the chunks that are kept from stale volumes, so it is never stale itself. */
	sync_before_evicting(ino);
	return owner_vacate(&inode, volume);
}

static void disown_all(struct file *file, const struct owners *owners)
{
	struct lease *barred;
	int err;

	file_void_loads(file);
	barred = lease_bar_attr(file->ino, NO_NODE);
	leased_opens_await(file);
	err = file->pin || sessions_may_be_hidden() ? -EBUSY : withdraw_maps(file);
	for (size_t i = 0; i < owners->count && !err; i++)
		err = disown(file->ino, owners->rows[i].volume);
	lease_unbar(barred);
}

static void disown_lacking(struct file *file, bool with_lost)
{
	struct owners owners = { 0 };
	struct inode inode;
	size_t count = 0;
	int err;

	if (!has_backing() || inode_get(file->ino, &inode) || !(inode.flags & INODE_BACKED))
		return;
	with_lost = with_lost && !owners_answer(file->ino);
	err = owners_list(file->ino, false, &owners);
	for (size_t i = 0; i < owners.count && !err; i++) {
		const uint32_t volume = owners.rows[i].volume;

		if (node_is_lost(volume_node(volume)) ? with_lost : owner_has_gaps(file->ino, volume))
			owners.rows[count++] = owners.rows[i];
	}
	owners.count = count;
	if (count)
		disown_all(file, &owners);
	owners_free(&owners);
}

void disown_lost(struct file *file)
{
	disown_lacking(file, true);
}

void disown_rebuilt(struct file *file)
{
	if (job_is_mirrored())
		disown_lacking(file, false);
}

int disown_cut_stale(uint64_t ino, uint32_t volume)
{
	struct inode inode;
	int err;

	if (!owner_is_stale(ino, volume))
		return 0;
	sync_before_evicting(ino);
	err = inode_get(ino, &inode);
	return err ? err : owner_empty(&inode, volume);
}
