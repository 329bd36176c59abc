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

bool backing_use_inode(const struct attr *attr)
{
	const struct backing_use use = backing_use_of(attr);

	/* What is being written is the job's own. */
	return backing_hooks && attr->ino != ROOT_INO && attr->nlink &&
	       (!attr->writers || attr->resting || !attr->size) && backing_hooks->use(&use);
}

bool backing_use_absent(uint64_t dir, const char *name)
{
	return backing_hooks && backing_hooks->use(&(struct backing_use){ USE_ABSENT, dir, 0, name });
}

bool backing_use_listing(uint64_t dir)
{
	return backing_hooks && backing_hooks->use(&(struct backing_use){ USE_LISTING, dir, 0, "" });
}

int backing_committed(uint64_t ino, uint64_t version)
{
	return home_ask(ino, OP_COMMITTED, &(struct committed_req){ ino, version }, NULL);
}

int backing_renew(uint64_t ino, struct attr *attr, enum renewal how)
{
	struct number_rep version;
	int err;

	attr->ino = ino;
	err = home_ask(ino, OP_RENEW, &(struct renew_req){ *attr, how }, &version);
	if (!err)
		attr->version = version.value;
	return err;
}
