/* The parts of requests that both sides carry out alike. */
#include "staging/common/request.h"

#include <linux/limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool fits(uint64_t at, uint64_t len)
{
	return at <= BLOCK_BYTES && len <= BLOCK_BYTES - at;
}

bool request_valid(const struct request *request, const struct batch *batch)
{
	if (request->op >= NR_REQUEST_OPS || request->end > TARGET || request->nr_segments > MOST_SEGMENTS ||
	    !fits(0, request->data_in) || !fits(0, request->data_out) || request->batch_len > BATCH_MOST_BYTES)
		return false;
	if (request->op > DO_OPEN && !fits(0, request->len))
		return false;
	for (uint32_t i = 0; i < request->nr_segments; i++)
		if (!fits(request->segments[i].at, request->segments[i].len))
			return false;
	if (!batch)
		return true;
	batch_for_each(item, batch)
		if (!fits(item->data_at, (uint64_t)item->data_len + item->xattrs_len))
			return false;
	return batch->count == 1 || (request->op != DO_OPEN && request->op != DO_PROBE);
}

uint32_t job_tag(const uint8_t job_id[JOB_ID_BYTES])
{
	uint32_t tag;

	memcpy(&tag, job_id, sizeof(tag));
	return tag;
}

struct name request_name(const struct request *request, const struct item *item)
{
	struct name name;

	if (request->end == TARGET && (item->flags & ITEM_TEMP))
		return temp_name(request->temp_tag, item->name[TARGET]);
	memcpy(name.text, item->name[request->end], strlen(item->name[request->end]) + 1);
	return name;
}

uint32_t mode_to_keep(const struct stamp *source, uint32_t uid, uint32_t gid)
{
	uint32_t mode = source->mode & ALLPERMS;

	if (S_ISREG(source->mode) && source->uid != uid)
		mode &= ~S_ISUID;
	if (S_ISREG(source->mode) && source->gid != gid)
		mode &= ~S_ISGID;
	return mode;
}

uint32_t mode_for_other_group(uint32_t mode)
{
	const uint32_t both = mode >> 3 & mode & S_IRWXO;

	return (mode & ~(S_IRWXG | S_IRWXO)) | both << 3 | both;
}

void hole_finder_assume(struct hole_finder *finder, const struct stamp *stamp, uint64_t least_bytes)
{
	if (!stamp_is_dense(stamp) || stamp->size < least_bytes)
		return;
	finder->is_dense = true;
	finder->data_first = 0;
	finder->data_end = stamp->size;
}

int64_t hole_finder_seek(struct hole_finder *finder, uint64_t offset, int whence)
{
	int64_t found;

	if (finder->data_first <= offset && offset < finder->data_end)
		return (int64_t)(whence == SEEK_DATA ? offset : finder->data_end);
	if (finder->is_dense)
		return -ENXIO;
	found = finder->seek(finder->file, offset, whence);
	if (whence == SEEK_HOLE && found >= 0) {
		finder->data_first = offset;
		finder->data_end = (uint64_t)found;
	}
	return found;
}

int request_find_segments(struct request *request, struct hole_finder *finder)
{
	const uint64_t end = request->offset + request->len;
	uint64_t at = request->offset;

	request->nr_segments = 0;
	for (;;) {
		int64_t data = hole_finder_seek(finder, at, SEEK_DATA), hole;

		request->next = data < 0 ? NO_MORE_DATA : (uint64_t)data;
		if (data < 0 || (uint64_t)data >= end)
			return data < 0 && data != -ENXIO ? (int)data : 0;
		/* The last segment takes all that is left. */
		hole = request->nr_segments == MOST_SEGMENTS - 1 ? (int64_t)end
								 : hole_finder_seek(finder, data, SEEK_HOLE);
		if (hole <= data)
			return hole < 0 && hole != -ENXIO ? (int)hole : -E_CHANGED;
		at = MIN((uint64_t)hole, end);
		request->segments[request->nr_segments++] = (struct segment){ data - request->offset, at - data };
		if ((uint64_t)hole > end) {
			request->next = end;
			return 0;
		}
	}
}

bool listed_put(struct request *request, char *buffer, uint64_t ino, const char *name)
{
	size_t len = strlen(name) + 1;
	uint64_t hash;
	uint32_t tag;

	if (!strcmp(name, ".") || !strcmp(name, ".."))
		return true;
	/* Half-written files are no part of a source. */
	if (!(request->flags & WITH_TEMPS_TOO) &&
	    (temp_name_parse(name, &tag, &hash) != !!(request->flags & WITH_TEMPS_ONLY) ||
	     aside_name_is_own(job_tag(request->job_id), name)))
		return true;
	if (!fits(request->data_out, sizeof(ino) + len))
		return false;
	memcpy(mempcpy(buffer + request->data_out, &ino, sizeof(ino)), name, len);
	request->data_out += sizeof(ino) + len;
	return true;
}

bool listed_next(const char **at, const char *end, struct list_entry *entry)
{
	const char *nul;

	if ((size_t)(end - *at) <= sizeof(entry->ino))
		return false;
	memcpy(&entry->ino, *at, sizeof(entry->ino));
	entry->name = *at + sizeof(entry->ino);
	nul = memchr(entry->name, '\0', end - entry->name);
	if (nul)
		*at = nul + 1;
	return nul;
}

bool xattr_is_users(const char *name)
{
	return !strncmp(name, "user.", strlen("user."));
}

bool xattr_is_acl(const char *name)
{
	return !strcmp(name, XATTR_ACL) || !strcmp(name, XATTR_DEFAULT_ACL) || !strcmp(name, XATTR_CHOSEN_ACLS);
}

/* Appends one attribute at `*at`. One that has gone since it was listed is left out. */
static int xattr_load(const struct xattr_source *source, const char *name, char *buffer, size_t *at)
{
	size_t value_at = *at + strlen(name) + 1 + sizeof(uint32_t);
	ssize_t got;
	uint32_t len;

	if (!fits(value_at, XATTR_SIZE_MAX))
		return -E_NO_ROOM;
	got = source->get(source->file, name, buffer + value_at, XATTR_SIZE_MAX);
	if (got < 0)
		return got == -ENODATA ? 0 : (int)got;
	len = got;
	memcpy(stpcpy(buffer + *at, name) + 1, &len, sizeof(len));
	*at = value_at + len;
	return 0;
}

int xattrs_load(struct request *request, struct item *item, char *buffer, const struct xattr_source *source)
{
	const size_t start = (size_t)item->data_at + item->data_len;
	ssize_t len = S_ISLNK(item->stamp[SOURCE].mode) ? 0 : source->list(source->file, NULL, 0);
	size_t at = start;
	char *names = NULL;
	int err = 0;

	if (len > 0) {
		names = xmalloc(XATTR_LIST_MAX);
		len = source->list(source->file, names, XATTR_LIST_MAX);
	}
	if (len < 0 && len != -EOPNOTSUPP && len != -ENOSYS)
		err = (int)len;
	/* Others, such as lustre.lov, would override what the target directory says of striping. */
	for (ssize_t i = 0; !err && i < len; i += (ssize_t)strlen(names + i) + 1)
		if (xattr_is_users(names + i) || xattr_is_acl(names + i))
			err = xattr_load(source, names + i, buffer, &at);
	free(names);
	if (err)
		return err == -E_NO_ROOM && !item->data_at ? -E2BIG : err;
	item->xattrs_len = at - start;
	request->data_out = at;
	return 0;
}

struct xattr_list xattrs_of(const struct item *item, const char *buffer)
{
	return (struct xattr_list){ buffer + item->data_at + item->data_len, item->xattrs_len };
}

bool xattrs_next(struct xattr_list list, size_t *done, struct xattr *xattr)
{
	const char *start = list.data, *end, *nul;

	if (*done >= list.len)
		return false;
	end = start + list.len;
	nul = memchr(start + *done, '\0', list.len - *done);
	if (!nul || (size_t)(end - nul) <= sizeof(xattr->len))
		return false;
	xattr->name = start + *done;
	memcpy(&xattr->len, nul + 1, sizeof(xattr->len));
	xattr->value = nul + 1 + sizeof(xattr->len);
	if (xattr->len > (size_t)(end - xattr->value))
		return false;
	*done = xattr->value + xattr->len - start;
	return true;
}

bool xattrs_find(struct xattr_list list, const char *name, struct xattr *xattr)
{
	for (size_t done = 0; xattrs_next(list, &done, xattr);)
		if (!strcmp(xattr->name, name))
			return true;
	return false;
}
