#include "staging/rescue/save.h"

#include <fcntl.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "staging/rescue/shards.h"

/* A group of files needs room in the target twice where it replaces files, and is what an interruption loses. */
#define GROUP_FILES_PER_HOST 8192
#define GROUP_BYTES (1024 * MIB) /* only for one host: among many, a few large files would leave the rest idle */

static size_t host_of(const struct saving *saving, const struct slice *slice)
{
	return catalog_store(&saving->catalog, slice->volume)->host;
}

static bool is_left_to_backing(const struct catalog_inode *inode)
{
	return inode->flags & INODE_BACKED && inode->trust == TRUST_SOUND && !outcome_is_whole(inode->outcome);
}

static int create_here(const struct saving *saving, const struct catalog_inode *inode)
{
	const int fd =
		work_file_create(saving->target.work_fd, inode->key.first, inode->outcome->size, &inode->outcome->mark);

	return fd < 0 ? fd : close_checked(fd, 0);
}

/* For a file that create_here() has made, once every host has written its slices. */
static int finish_here(const struct saving *saving, const struct catalog_inode *inode)
{
	const int fd =
		openat(saving->target.work_fd, work_name(inode->key.first).text, O_WRONLY | O_NOFOLLOW | O_CLOEXEC);
	int err;

	if (fd < 0)
		return -errno;
	err = temp_finish(fd, inode->outcome->size, &inode->outcome->mark);
	if (!err && inode->outcome->size)
		err = or_errno(fsync(fd));
	return close_checked(fd, err);
}

/* Returns how many bytes it has handed out. */
static uint64_t begin_file(struct saving *saving, struct catalog_inode *inode, struct rows *slices_by_host)
{
	struct rows own = ROWS_OF(struct slice);
	struct file_outcome *outcome = inode->outcome;
	const struct slice *slices;
	bool one_host = true;
	uint64_t bytes = 0;

	content_plan(&saving->catalog, inode, outcome, &own);
	slices = (const struct slice *)own.data;
	outcome->has_bytes = own.count && !is_left_to_backing(inode);
	for (size_t i = 1; i < own.count; i++)
		one_host &= host_of(saving, &slices[i]) == host_of(saving, slices);
	if (outcome->has_bytes ? !one_host : outcome_is_whole(outcome))
		outcome->err = create_here(saving, inode);
	for (size_t i = 0; i < own.count && outcome->has_bytes && !outcome->err; i++) {
		struct slice *slice = rows_add(&slices_by_host[host_of(saving, &slices[i])], 0, 0);

		*slice = slices[i];
		slice->creates = one_host;
		bytes += slice->len;
	}
	rows_free(&own);
	return bytes;
}

static const char *link_target_of(const struct catalog *catalog, const struct catalog_inode *inode)
{
	rows_for_each_of(attribute, &catalog->attributes, inode->key.first, struct attribute)
		if (!strcmp(attribute->name, XATTR_TARGET) && attribute->value_len &&
		    strlen(attribute_value(attribute)) == attribute->value_len)
			return attribute_value(attribute);
	return NULL;
}

static void begin_special(struct saving *saving, const struct catalog_inode *inode)
{
	const char *link_target = link_target_of(&saving->catalog, inode);
	struct file_outcome *outcome = inode->outcome;

	if (!catalog_store(&saving->catalog, volume_of(ino_home(inode->key.first), 0)))
		outcome->doubt = "it was in a store that is missing";
	else if (inode->trust != TRUST_SOUND || (S_ISLNK(inode->mode) && !link_target))
		outcome->doubt = "its records are damaged";
	else
		outcome->err = target_make_special(&saving->target, inode, link_target);
}

/* Returns the end of the group. */
static size_t begin_group(struct saving *saving, size_t start, struct rows *slices_by_host)
{
	size_t end = start, most = MIN(saving->tree.count, start + GROUP_FILES_PER_HOST * saving->nr_hosts);

	for (uint64_t bytes = 0; end < most && (bytes < GROUP_BYTES || saving->nr_hosts > 1); end++) {
		struct catalog_inode *inode = saving->tree.all[end]->inode;

		if (!inode || S_ISDIR(inode->mode) || inode->outcome)
			continue;
		inode->outcome = xcalloc(1, sizeof(*inode->outcome));
		inode->outcome->losses = ROWS_OF(struct loss);
		if (S_ISREG(inode->mode))
			bytes += begin_file(saving, inode, slices_by_host);
		else
			begin_special(saving, inode);
	}
	return end;
}

static void take_results(struct saving *saving, struct rows *slices)
{
	for (size_t i = 0; i < slices->count; i++) {
		const struct slice *slice = rows_at(slices, i);
		struct file_outcome *outcome = catalog_inode(&saving->catalog, slice->key.first)->outcome;

		if (slice->read_err)
			outcome_lose(outcome, slice->key.second, slice->key.second + slice->len, slice->volume,
				     LOSS_UNREADABLE);
		if (!outcome->err)
			outcome->err = slice->write_err;
	}
	rows_free(slices);
}

/* No daemon is left to say whether its writers closed it, and an open alone leaves no trace. */
static bool may_be_torn(const struct catalog_inode *inode)
{
	return S_ISREG(inode->mode) &&
	       (inode->flags & (INODE_TORN | INODE_STOPPED | INODE_UNSETTLED | INODE_CUTTING) || !inode->outcome->size);
}

/* A rescue has no record of what the job has read or written, so what is in the way is never taken for its own. */
static int commit_as(struct saving *saving, const struct catalog_inode *inode, struct dentry *dir, const char *name,
		     uint32_t flags)
{
	struct replacement how = { .flags = may_be_torn(inode) ? REPLACE_TORN : REPLACE_FOREIGN,
				   .mark = randombytes_random() };
	int err;

	how.flags |= saving->request->overwrite ? REPLACE_OVERWRITE : 0;
	err = target_commit(&saving->target, inode->key.first, dir, name, flags, &how);
	if (how.kept != KEPT_NOTHING)
		tell_kept(saving, dir, name, &how);
	return err;
}

static void commit_whole(struct saving *saving, struct dentry *dentry)
{
	const struct catalog_inode *inode = dentry->inode;
	const bool only_new = saving->result->unclean && !saving->request->overwrite;
	int err = target_enter(&saving->target, dentry->parent);

	if (err >= 0 && !inode->outcome->has_attrs)
		err = target_set_attrs(&saving->target, inode, dentry->parent, dentry->name);
	if (err == -E_TAMPERED)
		inode->outcome->err = err;
	else if (err < 0 && !dentry->parent->err)
		tell_failure(saving, dentry, "set all its attributes", err);
	inode->outcome->has_attrs = !dentry->parent->err;
	err = inode->outcome->err;
	if (!err)
		err = commit_as(saving, inode, dentry->parent, dentry->name,
				(inode->nr_dentries > 1 ? COMMIT_MORE_NAMES : 0) | (only_new ? COMMIT_ONLY_NEW : 0));
	if (err) {
		tell_failure(saving, dentry, "save it", err);
		return;
	}
	saving->result->files++;
	saving->result->found += dentry->is_found;
	if (!inode->outcome->is_begun)
		saving->result->bytes += inode->outcome->size;
}

static void commit_incomplete(struct saving *saving, struct dentry *dentry)
{
	struct dentry *folder = saving->tree.incomplete;
	uint64_t ino = dentry->inode->key.first;
	struct file_outcome *outcome = dentry->inode->outcome;

	if (!outcome->is_begun && outcome->has_bytes) {
		bool is_nameless = dentry->parent == folder->parent;
		char *name = name_with_number(is_nameless ? "inode" : dentry->name, ino, INCOMPLETE_ENDING);
		int err = outcome->err ? outcome->err : commit_as(saving, dentry->inode, folder, name, 0);

		/* A host that has failed may never have made the file. */
		if (err && err != -ENOENT)
			tell_failure(saving, dentry, "save what is left of it", err);
		if (!err)
			outcome->saved_as = xasprintf("%s/%s/%s", folder->parent->name, folder->name, name);
		free(name);
	}
	tell_incomplete(saving, dentry, outcome, outcome->saved_as);
}

static void forget_outcome(struct catalog_inode *inode)
{
	rows_free(&inode->outcome->losses);
	free(inode->outcome->saved_as);
	free(inode->outcome);
	inode->outcome = NULL;
}

static void commit_file(struct saving *saving, struct dentry *dentry)
{
	struct catalog_inode *inode = dentry->inode;

	if (inode->outcome->mark.ino && !inode->outcome->is_begun && !inode->outcome->err)
		inode->outcome->err = finish_here(saving, inode);
	if (is_left_to_backing(inode))
		saving->result->backed++;
	else if (!outcome_is_whole(inode->outcome))
		commit_incomplete(saving, dentry);
	else if (inode->outcome->err)
		tell_failure(saving, dentry, "save it", inode->outcome->err);
	else
		commit_whole(saving, dentry);
	inode->outcome->is_begun = true;
	if (--inode->nr_dentries)
		return;
	if (inode->outcome->err)
		unlinkat(saving->target.work_fd, work_name(inode->key.first).text, 0);
	forget_outcome(inode);
}

/* One that is lost, or is our own, is made only when something goes into it. */
static void make_directory(struct saving *saving, struct dentry *dentry)
{
	const struct catalog_inode *inode = dentry->inode;
	int fd;

	if (inode ? inode->trust != TRUST_SOUND || dir_has_gap(&saving->catalog, inode->key.first) : !dentry->parent)
		tell_lost_directory(saving, dentry);
	if (!inode || inode->trust == TRUST_NONE || !dentry->parent)
		return;
	fd = target_enter(&saving->target, dentry);
	if (fd < 0)
		tell_failure(saving, dentry, "make the directory", fd);
	else
		saving->result->directories++;
}

static size_t save_group(struct saving *saving, size_t start, struct rows *slices_by_host)
{
	size_t end = begin_group(saving, start, slices_by_host);

	saving->executor->copy(&saving->target, slices_by_host);
	for (size_t host = 0; host < saving->nr_hosts; host++)
		take_results(saving, &slices_by_host[host]);
	for (size_t i = start; i < end && !copy_interrupted; i++) {
		struct dentry *dentry = saving->tree.all[i];

		if (!dentry->inode || S_ISDIR(dentry->inode->mode))
			make_directory(saving, dentry);
		else
			commit_file(saving, dentry);
	}
	return end;
}

/* Backwards, so that nothing goes into a directory, or through it, once it has its time and mode. */
static void finish_directories(struct saving *saving)
{
	struct target *target = &saving->target;

	for (size_t i = saving->tree.count; i--;) {
		struct dentry *dentry = saving->tree.all[i];
		const struct catalog_inode *inode = dentry->inode;
		int err;

		if (!inode || !S_ISDIR(inode->mode) || inode->trust != TRUST_SOUND || dentry->err ||
		    !(dentry->parent ? dentry->is_tried : target->top_is_new || target_takes_choice(target, dentry)))
			continue;
		err = target_finish_dir(target, dentry);
		if (err)
			tell_failure(saving, dentry, "set all its attributes", err);
	}
}

void save_all(struct saving *saving)
{
	struct rows *slices_by_host = xcalloc(saving->nr_hosts, sizeof(*slices_by_host));

	for (size_t host = 0; host < saving->nr_hosts; host++)
		slices_by_host[host] = ROWS_OF(struct slice);
	tree_plan(&saving->catalog, &saving->tree);
	target_start(&saving->target, &saving->catalog, saving->tree.top);
	for (size_t done = 0; done < saving->tree.count && !copy_interrupted;)
		done = save_group(saving, done, slices_by_host);
	target_end_work(&saving->target);
	finish_directories(saving);
	for (size_t i = 0; i < saving->tree.count; i++)
		if (saving->tree.all[i]->inode && saving->tree.all[i]->inode->outcome)
			forget_outcome(saving->tree.all[i]->inode);
	free(slices_by_host);
}
