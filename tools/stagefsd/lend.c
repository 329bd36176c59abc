#include "tools/stagefsd/lend.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/crash.h"
#include "fs/db/journal_file.h"
#include "fs/fsck/scan.h"
#include "fs/loop/loop.h"
#include "fs/mirror/second.h"

const char *const lent_file_names[NR_LENT_FILES] = { JOURNAL_FILE, JOURNAL_END_FILE };

static struct {
	int dir_fds[JOB_MAX_DISKS];
	uint32_t nr_disks;
	int file_fds[NR_LENT_FILES];
} copy;

static int open_folder(uint32_t disk, struct reason *why)
{
	char *path = xasprintf("%s/" SECOND_FOLDER, job.disk_paths[disk]);
	const int fd = store_open_file(AT_FDCWD, path, O_DIRECTORY);

	if (fd < 0)
		reason_set(why, fd, "cannot open the second copy %s: %s", path, strerror(-fd));
	else
		copy.dir_fds[copy.nr_disks++] = fd;
	free(path);
	return MIN(fd, 0);
}

int lend_open(struct reason *why)
{
	int err = 0;

	for (uint32_t disk = 0; !err && disk < job.nr_disks; disk++)
		err = open_folder(disk, why);
	/* One that is missing is found to be so with the other damage, when the records are loaded. */
	for (size_t i = 0; !err && i < NR_LENT_FILES; i++)
		copy.file_fds[i] = store_open_file(copy.dir_fds[0], lent_file_names[i], 0);
	return err;
}

static int describe(int dir_fd, uint64_t ino, struct rpc *call)
{
	struct second_object object;
	const int err = second_object_open(dir_fd, ino, O_RDONLY, &object);

	if (err)
		return err == -ENOENT ? 0 : err;
	memcpy((char *)call->out + call->out_len, &(struct lent_object){ ino, object.state },
	       sizeof(struct lent_object));
	call->out_len += sizeof(struct lent_object);
	second_object_close(&object);
	return 0;
}

static int list(int dir_fd, const struct lend_list_req *req, struct rpc *call)
{
	uint64_t *inos = NULL;
	size_t count = 0;
	int err = objects_list(dir_fd, NULL, req->folder, &inos, &count);

	for (size_t i = 0; !err && i < count && call->out_cap - call->out_len >= sizeof(struct lent_object); i++)
		if (inos[i] >= req->first)
			err = describe(dir_fd, inos[i], call);
	free(inos);
	return err;
}

static int serve_list(struct rpc *call)
{
	const struct lend_list_req *req = call->req;
	int err;

	if (req->disk >= copy.nr_disks || req->folder >= OBJECT_FOLDERS)
		return -EINVAL;
	blocking_begin(BLOCKING_LONG);
	err = list(copy.dir_fds[req->disk], req, call);
	blocking_end();
	return err;
}

static void read_object(const struct second_object *object, uint64_t offset, struct rpc *call)
{
	const uint64_t end = MIN(offset + call->out_cap, object->state.length);
	struct lend_read_rep *rep = call->rep;
	uint64_t at = MAX(second_object_seek_data(object, offset), offset);
	ssize_t got = 0;

	rep->zeros = at - offset;
	while (at < end && (got = second_object_read(object, call->out, rep->lost ? 1 : end - at, at)) < 0) {
		const uint64_t next = MIN(at - at % SUMMED_BYTES + SUMMED_BYTES, end);

		rep->lost += next - at;
		at = next;
	}
	call->out_len = rep->lost ? 0 : (size_t)got;
}

static int serve_read(struct rpc *call)
{
	const struct lend_read_req *req = call->req;
	struct second_object object;
	int err;

	if (req->disk >= copy.nr_disks || req->offset > FILE_MAX_BYTES)
		return -EINVAL;
	crash_point("rebuild-lending");
	blocking_begin(BLOCKING_LONG);
	err = second_object_open(copy.dir_fds[req->disk], req->ino, O_RDONLY, &object);
	if (!err) {
		read_object(&object, req->offset, call);
		second_object_close(&object);
	}
	blocking_end();
	return err;
}

static int serve_file(struct rpc *call)
{
	const struct lend_file_req *req = call->req;
	ssize_t got;

	if (!copy.nr_disks || req->file >= NR_LENT_FILES || req->offset > INT64_MAX)
		return -EINVAL;
	if (copy.file_fds[req->file] < 0)
		return 0;
	blocking_begin(BLOCKING_LONG);
	got = pread(copy.file_fds[req->file], call->out, call->out_cap, (off_t)req->offset);
	blocking_end();
	call->out_len = (size_t)MAX(got, 0);
	return got < 0 ? -errno : 0;
}

void lend_define(void)
{
	static const struct rpc_op ops[] = { LEND_OPS(RPC_OP_ROW) };

	rpc_define(ops, ARRAY_SIZE(ops));
}

void lend_serve(void)
{
	rpc_serve(OP_LEND_LIST, serve_list);
	rpc_serve(OP_LEND_READ, serve_read);
	rpc_serve(OP_LEND_FILE, serve_file);
}
