#include "fs/mirror/mirror.h"

#include <string.h>

#include "fs/base/log.h"
#include "fs/cluster/job.h"
#include "fs/mirror/catch_up.h"
#include "fs/mirror/editions.h"
#include "fs/mirror/protocol.h"
#include "fs/mirror/second.h"
#include "fs/mirror/second_data.h"
#include "fs/mirror/second_names.h"
#include "fs/mirror/ship.h"
#include "fs/mirror/ship_data.h"
#include "fs/mirror/stand_in_data.h"
#include "fs/mirror/standing.h"

/* A stand-in's store is thrown away, so it can neither keep a copy nor bear witness. */
int mirror_open(struct reason *why)
{
	int err;

	if (!job_is_mirrored())
		return 0;
	if (job.stands_in)
		return stand_in_data_open(why);
	err = second_open(why);
	if (!err)
		second_data_count();
	return err;
}

static int serve_floor(struct rpc *call)
{
	const struct floor_req *req = call->req;

	return second_check() ? second_check() : editions_raise_floor(req->node, req->floor);
}

void mirror_serve(void)
{
	static const struct rpc_op ops[] = { MIRROR_OPS(RPC_OP_ROW) };

	rpc_define(ops, ARRAY_SIZE(ops));
	rpc_serve(OP_MIRROR_FLOOR, serve_floor);
	second_names_serve();
	second_data_serve();
}

void mirror_start(void)
{
	if (!job_is_mirrored())
		return;
	if (!job.stands_in)
		ship_data_start();
	mirror_catch_up_data = catch_up_data;
	ship_start();
	standing_start();
}

void mirror_stop(void)
{
	standing_stop();
	ship_stop();
}

/* A failure costs the ward's copy only if this machine restarts, and is no reason to distrust the node's own store. */
void mirror_close(bool keep)
{
	int err = second_check();

	second_refuse();
	if (err || !keep)
		return;
	err = second_flush_data ? second_flush_data() : 0;
	err = err ? err : second_names_flush();
	err = err ? err : second_mark_stopped();
	if (err)
		log_warning("cannot flush the second copy of node %u: %s", ward_of(job.self, job.nr_nodes),
			    strerror(-err));
}
