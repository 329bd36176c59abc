#include "fs/node/node.h"

#include "fs/client/client.h"
#include "fs/meta/coherence/session.h"
#include "fs/meta/server.h"
#include "fs/mirror/mirror.h"
#include "fs/node/object_check.h"
#include "fs/storage/server.h"

int fs_init(void)
{
	protocol_define();
	client_serve();
	storage_serve();
	object_check_serve();
	mirror_serve();
	return meta_serve();
}

void fs_rejoin(void)
{
	session_rejoin();
}

void fs_recover(void)
{
	meta_recover();
}
