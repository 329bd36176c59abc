#include "staging/prefetch/copies.h"

#include "fs/db/db.h"
#include "fs/meta/coherence/replica_holders.h"
#include "staging/prefetch/prefetch.h"
#include "staging/prefetch/replicate.h"

void copies_init(void)
{
	replicas_start();
	db_make_room = replicas_shed;
	replica_holders_serve();
	replicate_init();
	prefetch_init();
}

void copies_end(void)
{
	prefetch_end_all();
	replicas_stop();
}
