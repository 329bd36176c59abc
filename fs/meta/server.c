#include "fs/meta/server.h"

#include "fs/meta/attr.h"
#include "fs/meta/backing.h"
#include "fs/meta/coherence/growth.h"
#include "fs/meta/coherence/lease.h"
#include "fs/meta/coherence/leased_opens.h"
#include "fs/meta/coherence/lock.h"
#include "fs/meta/coherence/pages.h"
#include "fs/meta/coherence/relayed.h"
#include "fs/meta/coherence/replica_holders.h"
#include "fs/meta/coherence/session.h"
#include "fs/meta/layout/append.h"
#include "fs/meta/layout/claim.h"
#include "fs/meta/layout/evict.h"
#include "fs/meta/layout/load.h"
#include "fs/meta/layout/spill.h"
#include "fs/meta/names/intent.h"
#include "fs/meta/names/lookup.h"
#include "fs/meta/names/named.h"
#include "fs/meta/names/orphan.h"
#include "fs/meta/names/split.h"
#include "fs/meta/names/tally.h"
#include "fs/meta/open.h"
#include "fs/meta/sync.h"
#include "fs/meta/xattr_ops.h"

int meta_serve(void)
{
	int err;

	lease_start();
	append_serve();
	attr_serve();
	backing_serve();
	claim_serve();
	evict_serve();
	growth_serve();
	load_serve();
	lock_serve();
	lookup_serve();
	named_serve();
	open_serve();
	orphan_serve();
	pages_serve();
	leased_opens_serve();
	relayed_serve();
	replica_holders_serve();
	spill_serve();
	sync_serve();
	tally_serve();
	xattr_serve();
	session_serve((struct session_parts){ lock_end_waits, lock_restore, open_restore });
	err = split_serve();
	return err ? err : intent_serve();
}

void meta_recover(void)
{
	intent_recover();
	orphan_recover();
	split_recover();
}
