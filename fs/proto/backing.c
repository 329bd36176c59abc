#include "fs/proto/backing.h"

#include "fs/proto/protocol.h"

const struct backing_hooks *backing_hooks;

void backing_note_entry(uint64_t dir, const char *name)
{
	if (backing_hooks)
		backing_hooks->note_entry(dir, name);
}

void backing_note_inode(uint64_t ino)
{
	if (backing_hooks)
		backing_hooks->note_inode(ino);
}

int backing_committed(uint64_t ino, uint64_t version)
{
	return home_ask(ino, OP_COMMITTED, &(struct committed_req){ ino, version }, NULL);
}

int backing_renew(uint64_t ino, struct attr *attr)
{
	struct number_rep version;
	int err;

	attr->ino = ino;
	err = home_ask(ino, OP_RENEW, attr, &version);
	if (!err)
		attr->version = version.value;
	return err;
}
