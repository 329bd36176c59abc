#include "fs/meta/file.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "fs/meta/coherence/session.h"

/* Among more, an opener is found by an index, which takes memory for each node of the job. */
#define FEW_OPENERS (2 + job.nr_nodes / 64)

enum command_state command_state;
int64_t command_restarted_ns;

static struct table files;

struct file *file_find(uint64_t ino)
{
	return table_find(&files, ino, 0, struct file, by_ino);
}

struct file *file_get(uint64_t ino)
{
	struct file *file = file_find(ino);

	if (!file) {
		file = xcalloc(1, sizeof(*file));
		file->ino = ino;
		table_insert(&files, &file->by_ino, ino, 0);
	}
	file->refs++;
	return file;
}

void file_put(struct file *file)
{
	if (--file->refs || file->nr_openers)
		return;
	table_remove(&files, &file->by_ino);
	free(file->openers);
	free(file->places);
	free(file->shares);
	free(file);
}

uint64_t *file_list_all(size_t *count)
{
	return table_keys(&files, count);
}

struct opener *file_opener(struct file *file, uint32_t node)
{
	if (file->places)
		return node < job.nr_nodes && file->places[node] ? &file->openers[file->places[node] - 1] : NULL;
	for (uint32_t i = 0; i < file->nr_openers; i++)
		if (file->openers[i].node == node)
			return &file->openers[i];
	return NULL;
}

struct opener *file_add_opener(struct file *file, uint32_t node)
{
	struct opener *opener = file_opener(file, node);

	if (opener)
		return opener;
	file->openers = xrealloc(file->openers, (file->nr_openers + 1) * sizeof(*opener));
	opener = &file->openers[file->nr_openers++];
	*opener = (struct opener){ .node = node };
	if (file->places) {
		file->places[node] = file->nr_openers;
	} else if (file->nr_openers > FEW_OPENERS) {
		file->places = xcalloc(job.nr_nodes, sizeof(*file->places));
		for (uint32_t i = 0; i < file->nr_openers; i++)
			file->places[file->openers[i].node] = i + 1;
	}
	session_count_opens(node, 1);
	return opener;
}

void file_remove_opener(struct file *file, uint32_t node)
{
	struct opener *opener = file_opener(file, node);

	if (!opener)
		return;
	file->nr_writable -= opener->writable;
	file->nr_writers -= opener->writes;
	file->nr_caching -= opener->caches;
	*opener = file->openers[--file->nr_openers];
	if (file->places) {
		file->places[opener->node] = file->places[node];
		file->places[node] = 0;
	}
	session_count_opens(node, -1);
}

uint32_t file_count_writable(uint64_t ino)
{
	const struct file *file = file_find(ino);

	return file ? file->nr_writable : 0;
}

bool file_is_resting(const struct inode *inode)
{
	const struct file *file = file_find(inode->attr.ino);

	return file && file->nr_writable && file->resting_version == inode->attr.version && inode->attr.size &&
	       !(inode->flags & (INODE_UNSETTLED | INODE_CUTTING));
}

bool file_ends_whole(const struct file *file)
{
	return !file->nr_writable && file->began_whole && file->in_order;
}

static bool is_of_this_turn(const struct inode *inode)
{
	return inode->attr.ctime_ns >= MAX(command_restarted_ns, inode_reopened_ns());
}

bool file_was_stopped(const struct inode *inode)
{
	return inode->flags & INODE_STOPPED && (command_state != COMMAND_ENDED_WELL || !is_of_this_turn(inode));
}

bool file_awaits_command(const struct inode *inode)
{
	const struct file *file = file_find(inode->attr.ino);

	return (file && file_ends_whole(file)) || (file_was_stopped(inode) && is_of_this_turn(inode));
}

bool file_is_torn(const struct inode *inode)
{
	const struct file *file = file_find(inode->attr.ino);

	if (!S_ISREG(inode->attr.mode))
		return false;
	if (file && file_ends_whole(file))
		return command_state == COMMAND_STOPS;
	if (inode->flags & INODE_TORN || file_was_stopped(inode))
		return true;
	/* Opening stores nothing, so an empty file may have been open when an earlier daemon died. */
	return !inode->attr.size && ((file && file->nr_writable) || inode->attr.ctime_ns < inode_reopened_ns());
}

uint32_t *file_list_nodes(const struct file *file, bool writable, size_t *count)
{
	uint32_t *nodes = xcalloc(file->nr_openers, sizeof(*nodes));

	*count = 0;
	for (uint32_t i = 0; i < file->nr_openers; i++)
		if (writable ? file->openers[i].writable : file->openers[i].caches)
			nodes[(*count)++] = file->openers[i].node;
	return nodes;
}

void file_end_load(struct load *load)
{
	timer_cancel(&load->check);
	list_remove(&load->link);
	waitq_wake_all(&load->ended);
	file_put(load->file);
	free(load);
}

void file_void_loads(struct file *file)
{
	list_for_each(load, &file->loads, struct load, link)
		file_end_load(load);
}

uint64_t file_next_loading(const struct file *file, uint64_t first)
{
	uint64_t next = FILE_MAX_CHUNKS;

	list_for_each(load, &file->loads, struct load, link)
		if (load->end > first)
			next = MIN(next, MAX(load->first, first));
	return next;
}
