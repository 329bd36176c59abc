#include "fs/client/client.h"

#include "fs/client/cache.h"
#include "fs/client/caller.h"
#include "fs/client/demand.h"
#include "fs/client/epochs.h"
#include "fs/client/growth.h"
#include "fs/client/handle.h"
#include "fs/client/leased_open.h"
#include "fs/client/lock.h"
#include "fs/client/mapping.h"
#include "fs/client/pages.h"
#include "fs/client/parcel.h"
#include "fs/client/read.h"
#include "fs/client/revoke.h"
#include "fs/client/secure.h"
#include "fs/client/session.h"
#include "fs/client/space.h"
#include "fs/client/spread.h"
#include "fs/cluster/tree.h"

static enum pin pin_of(uint64_t ino)
{
	return open_file_find(ino) ? open_file_find(ino)->pin : PIN_NONE;
}

static bool is_writable(uint64_t ino)
{
	return open_file_find(ino) && open_file_find(ino)->nr_writable;
}

static bool note_served(const struct object_req *range, uint32_t reader)
{
	return tree_is_used() && demand_note(range->ino, range->offset, range->len, reader) == MANY_READERS;
}

/* Home cannot be asked whether the locks are lost: it may be waiting for this very change. */
static int before_change(uint64_t ino)
{
	struct open_file *file = open_file_find(ino);

	if (!file)
		return 0;
	/* Finding the lease lapsed ends the preload library's grants too. */
	if (!list_empty(&file->locks) && !session_is_leased(file) && file->pin && !file->is_revoked)
		file->must_revoke = true;
	return revoke_if_due(file);
}

const struct local_client client_for_storage = { grant_revoke, pin_of, is_writable, note_served, before_change };

void client_serve(void)
{
	cache_serve();
	caller_serve();
	growth_serve_client();
	handle_serve();
	leased_open_serve(spread_extend_lease);
	job_space_serve();
	lock_serve_client();
	mapping_serve();
	pages_serve_client();
	parcels_serve(open_file_read);
	secure_serve();
	sessions_serve();
}
