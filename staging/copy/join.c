#include "staging/copy/join.h"

#include <stdlib.h>

#include "staging/copy/dispatch.h"

static int join(struct mover *mover)
{
	struct join_rep rep = { 0 };
	struct rpc call = { .req = &(struct join_req){ mover->id, mover->instance },
			    .rep = &rep,
			    .out = xmalloc(RPC_MAX_PAYLOAD),
			    .out_cap = RPC_MAX_PAYLOAD };
	int err = staging_call_leader(mover->id, OP_JOIN, &call);
	json_t *options = err < 0 ? NULL : json_loadb(call.out, call.out_len, 0, NULL);
	struct reason why;

	free(call.out);
	if (err >= 0) {
		mover_stop(mover, MIN(err, STOP_CANCELLED));
		err = options_parse(options, &mover->options, &why);
	}
	if (!err)
		probe_choose_ways(mover, mover->options.probes, (uint32_t)rep.guide);
	json_decref(options);
	return err;
}

static void run_mover(void *mover)
{
	mover_run(mover);
	channels_release();
}

int mover_get(uint64_t pass, struct mover **found)
{
	struct mover *mover = mover_find(pass);
	int err;

	if (!mover) {
		mover = mover_new(pass);
		channels_hold();
		fiber_spawn(run_mover, mover);
		mover->err = join(mover);
		mover->joining = false;
		waitq_wake_all(&mover->changed);
	}
	while (mover->joining)
		waitq_wait(&mover->changed, NO_DEADLINE);
	err = mover->err;
	if (err)
		mover_put(mover);
	*found = err ? NULL : mover;
	return err;
}

int mover_serve_batch(struct rpc *call, uint64_t pass, size_t offset, batch_handler *handler)
{
	struct batch *batch =
		offset <= call->in_len ? batch_unpack((const char *)call->in + offset, call->in_len - offset) : NULL;
	struct mover *mover;
	int result = batch && batch->count ? mover_get(pass, &mover) : -EPROTO;

	if (result) {
		batch_free(batch);
		return result;
	}
	result = handler(mover, batch, call);
	mover_put(mover);
	return result;
}

static int serve_sees(struct rpc *call)
{
	const struct pass_req *req = call->req;
	struct mover *mover;
	int result = mover_get(req->pass, &mover);

	if (result)
		return result;
	result = (mover->via[SOURCE] == job.self) << SOURCE | (mover->via[TARGET] == job.self) << TARGET;
	mover_put(mover);
	return result;
}

void join_init(void)
{
	staging_serve(OP_SEES, serve_sees);
}
