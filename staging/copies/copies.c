#include "staging/copies/copies.h"

#include "fs/data/copy_home.h"
#include "fs/meta/db.h"
#include "staging/copies/prefetch.h"
#include "staging/copies/replicate.h"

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
