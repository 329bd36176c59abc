/* Starts the file system's services on this node. */
#include "fs/data/vfs.h"

#include "fs/data/cache.h"
#include "fs/data/handle.h"
#include "fs/data/load.h"
#include "fs/data/mapping.h"
#include "fs/data/owner.h"
#include "fs/data/room.h"
#include "fs/data/session.h"
#include "fs/data/space.h"
#include "fs/meta/append.h"
#include "fs/meta/attr.h"
#include "fs/meta/backing.h"
#include "fs/meta/claim.h"
#include "fs/meta/growth.h"
#include "fs/meta/intent.h"
#include "fs/meta/lease.h"
#include "fs/meta/lock.h"
#include "fs/meta/lookup.h"
#include "fs/meta/open.h"
#include "fs/meta/orphan.h"
#include "fs/meta/pages.h"
#include "fs/meta/session.h"
#include "fs/meta/spill.h"
#include "fs/meta/sync.h"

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
	room_serve();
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
