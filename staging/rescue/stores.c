#include "staging/rescue/stores.h"

#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/base/text.h"
#include "fs/cluster/launcher.h"
#include "fs/control/record.h"
#include "fs/control/startup.h"
#include "fs/fsck/sums.h"
#include "fs/mirror/second.h"
#include "staging/rescue/evidence.h"

#define ORIGIN_FILE "origin"
#define REBUILDING_FILE "rebuilding"
#define FOLDER_PREFIX "stagefs-"

struct open_store {
	char *path;
	struct stat folder;
	int dir_fd, lock_fd, data_fd;
	struct superblock superblock;
};

static struct open_store *stores;
static size_t nr_stores;

/* The origin file repeats most of the identity, and so stands in for a damaged one. */
static bool label_from_origin(const json_t *origin, struct superblock *superblock)
{
	*superblock = (struct superblock){ .format = FORMAT_CURRENT,
					   .node = (uint32_t)json_get_int(origin, "node"),
					   .nr_nodes = (uint32_t)json_get_int(origin, "nr_nodes"),
					   .disk = (uint32_t)json_get_int(origin, "disk"),
					   .nr_disks = (uint32_t)json_get_int(origin, "nr_disks") };
	return json_get_hex(origin, "job_id", superblock->job_id, JOB_ID_BYTES) &&
	       superblock->node < superblock->nr_nodes && superblock->nr_nodes <= JOB_MAX_NODES &&
	       superblock->disk < superblock->nr_disks && superblock->nr_disks <= JOB_MAX_DISKS;
}

static bool labels_agree(const struct superblock *a, const struct superblock *b)
{
	return !memcmp(a->job_id, b->job_id, JOB_ID_BYTES) && a->node == b->node && a->nr_nodes == b->nr_nodes &&
	       a->disk == b->disk && a->nr_disks == b->nr_disks;
}

static int read_label(int dir_fd, const char *path, struct superblock *superblock, struct reason *why)
{
	int fd = store_open_file(dir_fd, SUPERBLOCK_FILE, 0), err;

	*superblock = (struct superblock){ 0 };
	if (fd < 0)
		return reason_set(why, fd, "the store %s is damaged: its identity file cannot be opened: %s", path,
				  strerror(-fd));
	err = superblock_read(fd, path, superblock, why);
	close(fd);
	return err;
}

static bool has_file(int dir_fd, const char *name)
{
	return !faccessat(dir_fd, name, F_OK, AT_SYMLINK_NOFOLLOW);
}

bool is_store_folder(int dir_fd)
{
	struct superblock superblock;
	struct reason why;
	int err = read_label(dir_fd, "", &superblock, &why);

	return !err || err == -EPROTONOSUPPORT ||
	       (has_file(dir_fd, ORIGIN_FILE) && has_file(dir_fd, "data") &&
		(err != -ENOENT || has_file(dir_fd, "meta.db") || has_file(dir_fd, "epochs")));
}

/* Where others may write, a folder that is not the user's could have been planted. */
static int open_child(DIR *listing, const char *name)
{
	struct stat base, folder;
	int fd;

	if (strncmp(name, FOLDER_PREFIX, strlen(FOLDER_PREFIX)) != 0)
		return -1;
	fd = store_open_file(dirfd(listing), name, O_DIRECTORY);
	if (fd >= 0 && (fstat(dirfd(listing), &base) || fstat(fd, &folder) ||
			(base.st_mode & S_IWOTH && folder.st_uid != geteuid()) || !is_store_folder(fd)))
		close_once(&fd);
	return fd;
}

static DIR *open_listing(int dir_fd, const char *name)
{
	int fd = store_open_file(dir_fd, name, O_DIRECTORY);

	errno = fd < 0 ? -fd : 0;
	return fd < 0 ? NULL : fdopendir(fd);
}

bool holds_store_of(int dir_fd, const uint8_t *job_id)
{
	DIR *listing = open_listing(dir_fd, ".");
	const struct dirent *entry;
	bool holds = false;

	while (listing && !holds && (entry = readdir(listing))) {
		int fd = open_child(listing, entry->d_name);
		struct superblock superblock;
		struct reason why;

		if (fd < 0)
			continue;
		read_label(fd, "", &superblock, &why);
		holds = !memcmp(superblock.job_id, job_id, JOB_ID_BYTES);
		close(fd);
	}
	if (listing)
		closedir(listing);
	return holds;
}

/* Fills in the superblock and the row. Returns -ENODATA if the store is too damaged to tell whose it is. */
static int identify(struct open_store *store, json_t *row, struct reason *why)
{
	json_t *origin = private_file_read(store->dir_fd, ORIGIN_FILE);
	int err = read_label(store->dir_fd, store->path, &store->superblock, why);
	struct superblock stand_in;
	bool has_origin = label_from_origin(origin, &stand_in);

	json_object_set(row, "mount", json_object_get(origin, "mount"));
	json_decref(origin);
	if (!err && has_origin && !labels_agree(&store->superblock, &stand_in))
		return reason_set(why, -EUCLEAN,
				  "the store %s is damaged, or of another job: its identity and origin files "
				  "disagree; move the wrong one away",
				  store->path);
	if (!err || err == -EPROTONOSUPPORT)
		return err;
	if (!has_origin)
		return -ENODATA;
	json_object_set_new(row, "damage", json_bytes(why->text));
	store->superblock = stand_in;
	return 0;
}

/* A daemon's lock excludes this one, which then keeps daemons out until the rescue ends. */
static int lock(struct open_store *store, struct reason *why)
{
	struct flock whole = { .l_type = F_RDLCK };

	store->lock_fd = store_open_file(store->dir_fd, SUPERBLOCK_FILE, 0);
	if (store->lock_fd >= 0 && fcntl(store->lock_fd, F_OFD_SETLK, &whole) && (errno == EAGAIN || errno == EACCES))
		return reason_set(why, -EBUSY,
				  "the store %s is in use by a running job; use 'stagectl out', or stop that job with "
				  "'stagectl down --keep'",
				  store->path);
	return 0;
}

static void describe(const struct open_store *store, json_t *row)
{
	char text[SUPERBLOCK_MAX_BYTES];

	superblock_print(&store->superblock, text);
	json_object_set_new(row, "path", json_bytes(store->path));
	json_object_set_new(row, "superblock", json_bytes(text));
	json_object_set_new(row, "is_ours", json_boolean(store->folder.st_uid == geteuid()));
	json_object_set_new(row, "uid", json_integer(store->folder.st_uid));
	json_object_set_new(row, "gid", json_integer(store->folder.st_gid));
	json_object_set_new(row, "unclean",
			    json_boolean(superblock_is_unclean(&store->superblock) ||
					 store_disk_failed(store->dir_fd, &store->superblock)));
}

static void close_store(struct open_store *store)
{
	close_once(&store->dir_fd);
	close_once(&store->lock_fd);
	close_once(&store->data_fd);
	free(store->path);
}

static bool is_wanted(const struct open_store *store, const char *job_start)
{
	char job_hex[2 * JOB_ID_BYTES + 1];

	for (size_t i = 0; i < nr_stores; i++)
		if (stores[i].folder.st_dev == store->folder.st_dev && stores[i].folder.st_ino == store->folder.st_ino)
			return false;
	sodium_bin2hex(job_hex, sizeof(job_hex), store->superblock.job_id, JOB_ID_BYTES);
	return !strncmp(job_hex, job_start, strlen(job_start));
}

static void add_missing(json_t *answer, char *text)
{
	json_array_append_new(json_object_get(answer, "missing"), json_bytes(text));
	free(text);
}

/* Takes over `row`. Only with two copies is there a choice, for which damage must be known in advance. */
static void add_store(struct open_store *store, json_t *row, json_t *evidence, json_t *answer)
{
	struct reason why;

	store->data_fd = store_open_file(store->dir_fd, DATA_FOLDER, O_DIRECTORY);
	describe(store, row);
	json_object_set(row, "evidence", evidence);
	json_object_set_new(row, "is_second", json_boolean(store->superblock.is_second));
	if (evidence && !store->superblock.disk && !store->superblock.is_second &&
	    (store->data_fd < 0 ||
	     store_scan(store->dir_fd, store->path, &store->superblock, &(struct scan_sink){ 0 }, &why)))
		json_object_set_new(row, "unreadable", json_true());
	json_array_append_new(json_object_get(answer, "stores"), row);
	stores = xrealloc(stores, (nr_stores + 1) * sizeof(*store));
	stores[nr_stores++] = *store;
}

static void add_second(const struct open_store *keeper, json_t *evidence, json_t *answer)
{
	struct open_store store = { .path = xasprintf("%s/" SECOND_FOLDER, keeper->path),
				    .folder = keeper->folder,
				    .dir_fd = store_open_file(keeper->dir_fd, SECOND_FOLDER, O_DIRECTORY),
				    .lock_fd = -1,
				    .data_fd = -1 };
	struct reason why;

	if (store.dir_fd >= 0 && !read_label(store.dir_fd, store.path, &store.superblock, &why) &&
	    store.superblock.is_second)
		add_store(&store, json_object(), evidence, answer);
	else
		close_store(&store);
}

/* Takes over `dir_fd` and `path`. */
static void add_source(int dir_fd, char *path, const json_t *request, json_t *answer)
{
	struct open_store store = { .path = path, .dir_fd = dir_fd, .lock_fd = -1, .data_fd = -1 };
	json_t *row = json_object(), *evidence;
	struct reason why;
	int err = identify(&store, row, &why);
	bool wanted = !fstat(dir_fd, &store.folder) && is_wanted(&store, json_get_word(request, "job")) &&
		      !has_file(dir_fd, REBUILDING_FILE);

	if (!err && store.superblock.is_second)
		err = reason_set(&why, -EINVAL, "%s is a second copy; name the store around it", path);
	if (!err && wanted)
		err = lock(&store, &why);
	if (err == -ENODATA)
		add_missing(answer, xstrdup(why.text));
	else if (err && wanted)
		json_object_set_new(answer, "refusal", json_bytes(why.text));
	if (err || !wanted) {
		json_decref(row);
		close_store(&store);
		return;
	}
	evidence = evidence_read(dir_fd);
	add_store(&store, row, evidence, answer);
	if (evidence)
		add_second(&store, evidence, answer);
	json_decref(evidence);
}

static void add_path(const char *path, const json_t *request, json_t *answer)
{
	int fd = path_open(path, O_PATH | O_DIRECTORY);
	const struct dirent *entry;
	size_t nr_found = 0;
	DIR *listing;

	if (fd >= 0 && is_store_folder(fd)) {
		add_source(fd, xstrdup(path), request, answer);
		return;
	}
	listing = fd < 0 ? NULL : open_listing(fd, ".");
	if (!listing)
		add_missing(answer,
			    xasprintf("cannot read %s: %s", path, fd < 0 ? path_strerror(fd) : strerror(errno)));
	close_once(&fd);
	if (!listing)
		return;
	while ((entry = readdir(listing))) {
		fd = open_child(listing, entry->d_name);
		if (fd >= 0)
			add_source(fd, xasprintf("%s/%s", path, entry->d_name), request, answer);
		nr_found += fd >= 0;
	}
	closedir(listing);
	if (!nr_found)
		add_missing(answer, xasprintf("%s is no store, and holds none of yours", path));
}

/* Hosts may come in any order, so {node} stands for any number. */
static void add_pattern(const char *typed, const json_t *request, json_t *answer)
{
	char *escaped = xmalloc(2 * strlen(typed) + 1), *end = escaped, *pattern;
	glob_t found = { 0 };

	for (const char *at = typed; *at; *end++ = *at++)
		if (strchr("\\*?[", *at))
			*end++ = '\\';
	*end = '\0';
	pattern = replace_all(escaped, "{node}", "[0-9]*");
	if (!strstr(typed, "{node}") || glob(pattern, 0, NULL, &found))
		add_path(typed, request, answer);
	for (size_t i = 0; i < found.gl_pathc; i++)
		add_path(found.gl_pathv[i], request, answer);
	globfree(&found);
	free(pattern);
	free(escaped);
}

void stores_open(const json_t *request, json_t *answer)
{
	const json_t *path;
	size_t i;

	json_object_set_new(answer, "stores", json_array());
	json_object_set_new(answer, "missing", json_array());
	json_array_foreach(json_object_get(request, "paths"), i, path) {
		char *typed = json_bytes_dup(path);

		add_pattern(typed ? typed : "", request, answer);
		free(typed);
	}
}

void stores_close(void)
{
	while (nr_stores)
		close_store(&stores[--nr_stores]);
	free(stores);
	stores = NULL;
}

/* Two hexadecimal digits. */
struct folder_name {
	char text[4];
};

static struct folder_name folder_name(uint64_t number)
{
	struct folder_name name;

	snprintf(name.text, sizeof(name.text), "%02x", (unsigned int)(number & 0xff));
	return name;
}

static int list_folder(const struct open_store *store, unsigned int number, const struct store_sink *sink)
{
	DIR *listing = open_listing(store->data_fd, folder_name(number).text);
	const struct dirent *entry;
	int err = 0;

	if (!listing)
		return errno == ENOENT ? 0 : -errno;
	for (errno = 0; (entry = readdir(listing)); errno = 0) {
		char *end;
		uint64_t ino = strtoull(entry->d_name, &end, 16);
		struct stat file;

		if (*end || !ino || ino_home(ino) >= store->superblock.nr_nodes)
			continue;
		if (fstatat(dirfd(listing), entry->d_name, &file, AT_SYMLINK_NOFOLLOW))
			err = -errno;
		else if (!S_ISREG(file.st_mode))
			err = -EUCLEAN;
		else
			sink->object(sink->arg, ino, (uint64_t)file.st_size, timespec_to_ns(file.st_mtim), false);
	}
	err = errno ? -errno : err;
	closedir(listing);
	return err;
}

static int list_second_folder(const struct open_store *store, unsigned int number, const struct store_sink *sink)
{
	uint64_t *inos = NULL;
	size_t count = 0;
	int err = objects_list(store->dir_fd, NULL, number, &inos, &count);

	for (size_t i = 0; !err && i < count; i++) {
		struct second_object object;

		if (ino_home(inos[i]) >= store->superblock.nr_nodes ||
		    (err = second_object_open(store->dir_fd, inos[i], O_RDONLY, &object)))
			continue;
		sink->object(sink->arg, inos[i], object.state.length, object.state.mtime_ns, object.state.is_open);
		second_object_close(&object);
	}
	free(inos);
	return err;
}

static int list_objects(const struct open_store *store, const struct store_sink *sink)
{
	int err = MIN(store->data_fd, 0);

	for (unsigned int number = 0; number <= 0xff && store->data_fd >= 0; number++) {
		int failed = (store->superblock.is_second ? list_second_folder : list_folder)(store, number, sink);

		err = err ? err : failed;
	}
	return err;
}

json_t *stores_scan(size_t index, const struct store_sink *sink)
{
	const struct scan_sink records = { sink->record, sink->gap, sink->arg };
	const struct open_store *store = &stores[index];
	json_t *result = json_object();
	struct reason why;
	int err = list_objects(store, sink);

	if (err) {
		reason_set(&why, err, "the store %s is damaged: not all of its data files can be listed: %s",
			   store->path, strerror(-err));
		json_object_set_new(result, "objects_unknown", json_true());
	}
	if ((!store->superblock.disk && store_scan(store->dir_fd, store->path, &store->superblock, &records, &why)) ||
	    err)
		json_object_set_new(result, "damage", json_bytes(why.text));
	return result;
}

int stores_second_fd(size_t index)
{
	return index < nr_stores && stores[index].superblock.is_second ? stores[index].dir_fd : -1;
}

int stores_open_object(size_t index, uint64_t ino)
{
	int fd, folder_fd;
	char name[24];

	if (index >= nr_stores)
		return -EINVAL;
	folder_fd = store_open_file(stores[index].data_fd, folder_name((ino >> 12) + ino_home(ino)).text, O_DIRECTORY);
	if (folder_fd < 0)
		return folder_fd;
	snprintf(name, sizeof(name), "%" PRIx64, ino);
	fd = store_open_file(folder_fd, name, 0);
	close(folder_fd);
	return fd;
}
