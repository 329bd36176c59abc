/* The client: what turns the calls of vfs.h into requests to homes and owners. This starts it. */
#ifndef STAGEFS_CLIENT_CLIENT_H
#define STAGEFS_CLIENT_CLIENT_H

#include "fs/proto/local.h"

/* For local_client. */
extern const struct local_client client_for_storage;

void client_serve(void);

#endif
