#include "staging/prefetch/copies.h"

#include "fs/db/db.h"
#include "fs/meta/coherence/replica_holders.h"
#include "staging/prefetch/prefetch.h"
#include "staging/prefetch/replicate.h"

void copies_init(void)
{
	copies_start();
	db_make_room = copies_shed;
	copy_home_serve();
	replicate_init();
	prefetch_init();
}

void copies_end(void)
{
	prefetch_end_all();
	copies_stop();
}
