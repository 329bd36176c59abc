#include "staging/rescue/lineage.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>

#include "fs/cluster/job.h"
#include "fs/control/record.h"

#define NEXT_FILE LINEAGE_FILE ".new"

struct node_key {
	char text[12];
};

static struct node_key key_of(uint32_t node)
{
	struct node_key key;

	snprintf(key.text, sizeof(key.text), "%u", node);
	return key;
}

/* There must be room to raise it. */
static uint32_t epoch_in(const json_t *row, const char *key)
{
	return (uint32_t)MIN(MAX(json_get_int(row, key), 0), INT32_MAX);
}

static struct least_epochs epochs_in(const json_t *row)
{
	return (struct least_epochs){ epoch_in(row, "daemon"), epoch_in(row, "names"), epoch_in(row, "data") };
}

struct least_epochs lineage_get(const json_t *lineage, uint32_t node)
{
	return epochs_in(json_object_get(lineage, key_of(node).text));
}

bool lineage_raise(json_t *lineage, uint32_t node, struct least_epochs least)
{
	const struct least_epochs old = lineage_get(lineage, node);
	const json_int_t data = MAX(old.data, least.data), names = MAX(data, MAX(old.names, least.names));
	const json_int_t daemon = MAX(names, MAX(old.daemon, least.daemon));

	if (data == old.data && names == old.names && daemon == old.daemon)
		return false;
	json_object_set_new(lineage, key_of(node).text,
			    json_pack("{s:I, s:I, s:I}", "daemon", daemon, "names", names, "data", data));
	return true;
}

bool lineage_merge(json_t *lineage, const json_t *news)
{
	bool has_risen = false;
	const json_t *row;
	const char *key;

	json_object_foreach((json_t *)news, key, row)
	{
		const unsigned long node = strtoul(key, NULL, 10);

		if (node < JOB_MAX_NODES)
			has_risen |= lineage_raise(lineage, (uint32_t)node, epochs_in(row));
	}
	return has_risen;
}

json_t *lineage_read(int store_fd)
{
	json_t *lineage = json_object(), *stored = private_file_read(store_fd, LINEAGE_FILE);

	lineage_merge(lineage, stored);
	json_decref(stored);
	return lineage;
}

static int replace_file(int store_fd, const json_t *lineage)
{
	int err, fd;

	unlinkat(store_fd, NEXT_FILE, 0);
	err = private_file_write(store_fd, NEXT_FILE, lineage);
	if (err)
		return err;
	fd = openat(store_fd, NEXT_FILE, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
	if (fd < 0)
		return -errno;
	if (fsync(fd) || renameat(store_fd, NEXT_FILE, store_fd, LINEAGE_FILE) || fsync(store_fd))
		err = -errno;
	close(fd);
	return err;
}

int lineage_record(const char *store, const json_t *news)
{
	const int fd = private_folder_open(AT_FDCWD, store);
	json_t *lineage;
	int err;

	if (fd < 0)
		return fd;
	flock(fd, LOCK_EX);
	lineage = lineage_read(fd);
	err = lineage_merge(lineage, news) ? replace_file(fd, lineage) : 0;
	json_decref(lineage);
	close(fd);
	return err;
}
