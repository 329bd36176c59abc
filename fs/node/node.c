/* Starts the file system's services on this node. */
#include "fs/client/vfs.h"

#include "fs/client/cache.h"
#include "fs/client/handle.h"
#include "fs/client/mapping.h"
#include "fs/client/session.h"
#include "fs/meta/attr.h"
#include "fs/meta/backing.h"
#include "fs/meta/coherence/growth.h"
#include "fs/meta/coherence/lease.h"
#include "fs/meta/coherence/lock.h"
#include "fs/meta/coherence/pages.h"
#include "fs/meta/coherence/session.h"
#include "fs/meta/layout/append.h"
#include "fs/meta/layout/claim.h"
#include "fs/meta/layout/spill.h"
#include "fs/meta/names/intent.h"
#include "fs/meta/names/lookup.h"
#include "fs/meta/names/orphan.h"
#include "fs/meta/open.h"
#include "fs/meta/sync.h"
#include "fs/storage/load.h"
#include "fs/storage/reclaim.h"
#include "fs/storage/server.h"
#include "fs/storage/space.h"

void vfs_init(void)
{
	lease_start();
	append_serve();
	attr_serve();
	backing_serve();
	cache_serve();
	caller_serve();
	claim_serve();
	growth_serve();
	growth_serve_node();
	handle_serve();
	intent_serve();
	loads_serve();
	lock_serve();
	lookup_serve();
	mapping_serve();
	open_serve();
	orphan_serve();
	owner_serve();
	pages_serve();
	reclaim_serve();
	session_serve();
	sessions_serve();
	space_serve();
	spill_serve();
	sync_serve();
	xattr_serve();
}

void vfs_rejoin(void)
{
	session_rejoin();
}

void vfs_recover(void)
{
	intent_recover();
	orphan_recover();
}

uint64_t vfs_count_unsaved(void)
{
	return inode_count_unsaved();
}
