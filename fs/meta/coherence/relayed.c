#include "fs/meta/coherence/relayed.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/meta/attr.h"
#include "fs/meta/coherence/lease.h"
#include "fs/meta/coherence/term.h"
#include "fs/proto/backing.h"
#include "fs/proto/names.h"
#include "fs/proto/records.h"
#include "fs/proto/shards.h"

/* A question, its answer, and the leases that this rests on. */
struct grounds {
	struct rpc call;
	uint32_t op, holder;
	int result;
	struct lease_key *keys;
	uint32_t nr_keys;
};

static int ask(struct grounds *grounds)
{
	grounds->result = rpc_call_for(grounds->holder, grounds->op, &grounds->call);
	return grounds->result;
}

static void rest_on(struct grounds *grounds, uint64_t ino, uint64_t part)
{
	grounds->keys[grounds->nr_keys++] = (struct lease_key){ ino, part };
}

/* Writers go, and a tear is mended, with no change of the inode's record, so no term may extend those. */
static bool rest_on_attr(struct grounds *grounds, const struct attr_rep *rep)
{
	if (!rep->leased || !rep->times_leased || rep->attr.writers || rep->attr.torn || rep->links_in_doubt)
		return false;
	rest_on(grounds, rep->attr.ino, LEASE_ATTR);
	if (S_ISDIR(rep->attr.mode))
		rest_on(grounds, rep->attr.ino, LEASE_TIMES);
	return true;
}

static bool ground_attr(struct grounds *grounds)
{
	return !ask(grounds) && rest_on_attr(grounds, grounds->call.rep);
}

static bool ground_rights(struct grounds *grounds)
{
	struct attr_rep *rep = grounds->call.rep;

	if (ask(grounds) || !rep->leased || !S_ISDIR(rep->attr.mode))
		return false;
	rest_on(grounds, rep->attr.ino, LEASE_ATTR);
	if (rep->times_leased)
		rest_on(grounds, rep->attr.ino, LEASE_TIMES);
	return true;
}

static bool ground_many_attrs(struct grounds *grounds)
{
	struct attr_rep *reps = grounds->call.out;

	if (ask(grounds))
		return false;
	for (size_t i = 0; i < grounds->call.out_len / sizeof(*reps); i++)
		if (!rest_on_attr(grounds, &reps[i]))
			reps[i] = (struct attr_rep){ 0 };
	return true;
}

static bool ground_lookup(struct grounds *grounds)
{
	struct rpc *call = &grounds->call;
	const uint64_t dir = ((const struct ino_req *)call->req)->ino;
	char name[NAME_BYTES + 1];

	/* Only a listed directory gives leases on absent names. */
	if (ask(grounds) == -ENOENT && backing_hooks && backing_hooks->list_if_small(dir))
		ask(grounds);
	if (grounds->result || !((struct lookup_rep *)call->rep)->leased ||
	    entry_copy_name(name, call->in, call->in_len))
		return false;
	rest_on(grounds, dir, entry_hash(name));
	if (call->out_len && !rest_on_attr(grounds, call->out))
		call->out_len = 0;
	return true;
}

static bool ground_listing(struct grounds *grounds)
{
	const struct rpc *call = &grounds->call;
	const struct list_req *req = call->req;
	const struct list_rep *rep = call->rep;
	struct listed listed;

	/* That tells nothing about the directory. */
	if (ask(grounds) == -EBUSY && req->is_ahead)
		return true;
	if (grounds->result < 0 || !rep->leased)
		return false;
	/* A shard has the listing recalled before it changes. Its leases on names are not for home to pass on. */
	if (rep->is_split && (req->with_leases || (grounds->result = shards_gather(&grounds->call)) < 0))
		return false;
	rest_on(grounds, req->dir, LEASE_LISTING);
	for (size_t at = 0; at < call->out_len; at += sizeof(listed) + listed.name_len) {
		memcpy(&listed, (const char *)call->out + at, sizeof(listed));
		if (listed.leased)
			rest_on(grounds, req->dir, listed.cookie);
	}
	return true;
}

/* A change of them bars the attributes, whose lease must come first. Both requests begin with the inode. */
static bool ground_xattrs(struct grounds *grounds)
{
	const struct rpc *call = &grounds->call;
	const uint64_t ino = ((const struct ino_req *)call->req)->ino;
	struct attr_rep rep;

	if (call->in_len == strlen(XATTR_SYNCED) && !memcmp(call->in, XATTR_SYNCED, call->in_len))
		return false;
	return attr_get_at_once(ino, grounds->holder, &rep) && rest_on_attr(grounds, &rep) &&
	       (ask(grounds) >= 0 || grounds->result == -ENODATA || grounds->result == -ERANGE);
}

/* Each asks, and returns whether the answer holds for as long as the leases that it has named. */
static bool (*const grounders[RPC_MAX_OPS])(struct grounds *grounds) = {
	[OP_GETATTR] = ground_attr,	[OP_GETATTR_RIGHTS] = ground_rights, [OP_GETATTR_MANY] = ground_many_attrs,
	[OP_LOOKUP] = ground_lookup,	[OP_LIST] = ground_listing,	     [OP_GETXATTR] = ground_xattrs,
	[OP_LISTXATTR] = ground_xattrs,
};

static void pack(const struct grounds *grounds, size_t rep_len, struct rpc *call)
{
	char *at = (char *)call->out + grounds->nr_keys * sizeof(*grounds->keys);

	*(struct borrow_rep *)call->rep = (struct borrow_rep){
		.result = grounds->result,
		.nr_keys = grounds->nr_keys,
		.popular = grounds->nr_keys && lease_has_many_holders(grounds->keys[0].ino, grounds->keys[0].part),
	};
	if (grounds->result >= 0)
		at = mempcpy(mempcpy(at, grounds->call.rep, rep_len), grounds->call.out, grounds->call.out_len);
	call->out_len = (size_t)(at - (char *)call->out);
}

static int serve_lend(struct rpc *call)
{
	const struct borrow_req *req = call->req;
	const struct rpc_op *op = rpc_find_op(req->op);
	uint64_t rep[RPC_MAX_FIXED_BYTES / sizeof(uint64_t)];
	struct grounds grounds = { .op = req->op, .holder = holder_as_relay(call->from), .keys = call->out };
	bool is_grounded;

	if (!op || !grounders[req->op] || call->in_len < op->req_len || call->out_cap < borrow_reply_bytes(req))
		return -EPROTO;
	grounds.call = (struct rpc){
		.req = call->in,
		.rep = rep,
		.in = (const char *)call->in + op->req_len,
		.in_len = call->in_len - op->req_len,
		.out = xmalloc((size_t)req->out_cap + 1),
		.out_cap = req->out_cap,
	};
	is_grounded = grounders[req->op](&grounds);
	if (is_grounded)
		pack(&grounds, op->rep_len, call);
	free(grounds.call.out);
	return is_grounded ? 0 : -ENODATA;
}

void relayed_serve(void)
{
	rpc_serve(OP_LEND, serve_lend);
}
