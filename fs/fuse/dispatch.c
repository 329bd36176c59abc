#include "fs/fuse/dispatch.h"

#include <fcntl.h>
#include <string.h>

#include "fs/fuse/arrival.h"
#include "fs/fuse/inode_table.h"
#include "fs/fuse/ops.h"
#include "fs/net/gate.h"

#define NR_OPCODES 64

static int op_unknown(struct fuse_request *request)
{
	(void)request;
	return -ENOSYS;
}

static const struct fuse_op unknown = { .handler = op_unknown, .kind = CALL_OTHER };

static const struct fuse_op *find_op(uint32_t opcode)
{
	static const struct fuse_op *const tables[] = { ops_names, ops_attrs, ops_files, ops_locks };
	static const struct fuse_op *by_opcode[NR_OPCODES];

	if (!by_opcode[FUSE_LOOKUP])
		for (size_t i = 0; i < ARRAY_SIZE(tables); i++)
			for (const struct fuse_op *op = tables[i]; op->handler; op++)
				by_opcode[op->opcode] = op;
	return opcode < NR_OPCODES && by_opcode[opcode] ? by_opcode[opcode] : &unknown;
}

static void note_uses(const struct fuse_op *op, struct fuse_request *request)
{
	const union fuse_in *in = &request->in;

	if (op->flags & USES_HANDLE)
		request->handles[0] = in->fh;
	if (op->flags & CHANGES_INODE || (op->opcode == FUSE_OPEN && in->open.flags & O_TRUNC))
		request->changed_id = request->node_id;
	if (op->opcode == FUSE_SETATTR && in->setattr.valid & FATTR_FH)
		request->handles[0] = in->setattr.fh;
	if (op->opcode == FUSE_GETATTR && in->getattr.getattr_flags & FUSE_GETATTR_FH)
		request->handles[0] = in->getattr.fh;
	if (op->opcode == OPCODE_COPY) {
		request->handles[1] = in->copy.to_fh;
		request->changed_id = in->copy.to_node_id;
	}
}

const struct fuse_op *dispatch_parse(const char *bytes, size_t len, struct fuse_request *request)
{
	struct fuse_in_header header;
	const struct fuse_op *op;
	size_t in_len;

	memcpy(&header, bytes, sizeof(header));
	op = find_op(header.opcode);
	in_len = MIN(op->in_len, len - sizeof(header));
	*request = (struct fuse_request){
		.unique = header.unique,
		.opcode = header.opcode,
		.node_id = header.nodeid,
		.uid = header.uid,
		.gid = header.gid,
		.pid = (pid_t)header.pid,
		.data = bytes + sizeof(header) + in_len,
		.data_len = len - sizeof(header) - in_len,
	};
	memcpy(&request->in, bytes + sizeof(header), in_len);
	note_uses(op, request);
	return op;
}

/* Changes wait for the partner by themselves, and what only ends something must not be refused. */
static bool tells_something(uint32_t opcode)
{
	return opcode == FUSE_LOOKUP || opcode == FUSE_GETATTR || opcode == FUSE_READLINK || opcode == FUSE_OPEN ||
	       opcode == FUSE_READ || opcode == FUSE_LSEEK || opcode == FUSE_READDIR || opcode == FUSE_READDIRPLUS ||
	       opcode == FUSE_GETXATTR || opcode == FUSE_LISTXATTR;
}

void dispatch_run(const struct fuse_op *op, struct fuse_request *request)
{
	const bool changes_names = op->kind == CALL_CREATE || op->kind == CALL_REMOVE || op->kind == CALL_RENAME;
	int result;

	arrival_note_request(request);
	if (request->handles[0])
		inode_table_arrived(request->node_id);
	if (changes_names)
		inode_table_taken_in(ino_of(request->node_id), request->pid);
	result = gate.confirm && tells_something(request->opcode) ? gate.confirm() : 0;
	request->nr_cuts = gate.nr_cuts;
	if (!result && request->changed_id)
		result = gate_check();
	if (!result)
		result = op->handler(request);
	/* A handler that answers by itself looks again by itself. */
	if (!result && (request->changed_id || op->kind == CALL_SYNC))
		result = gate_check_since(request->nr_cuts);
	if (result != ANSWERED)
		device_reply_error(request->unique, MAX(-result, 0));
	if (changes_names)
		ops_names_settle(request, result);
}
