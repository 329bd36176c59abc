#include "staging/prefetch/replication.h"

#include "fs/storage/replicas.h"
#include "staging/prefetch/prefetch.h"
#include "staging/prefetch/replicate.h"

void replication_init(void)
{
	replicas_start();

	replicate_init();
	prefetch_init();
}

void replication_end(void)
{
	prefetch_end_all();
	replicas_stop();
}
