/* Operations on the libfabric endpoint, as calls that wait in a fiber, and the fiber that reads their completions. */
#ifndef STAGEFS_NET_ENDPOINT_H
#define STAGEFS_NET_ENDPOINT_H

#include "fs/net/region.h"

/* The way to one peer. libfabric never says that a peer is gone, so the owner does, with route_close(). */
struct route {
	fi_addr_t address;
	bool closed;
	struct mutex posting; /* keeps messages in order while the provider has no room */
	struct waitq changed;
};

/* Starts to receive. `on_note` may not wait, and its bytes, which anyone may have sent, last until it returns. */
int endpoint_start(void (*on_note)(const void *bytes, size_t len));

/* `address` is what provider.address is on `node`. */
int route_open(struct route *route, uint32_t node, const uint8_t *address);
void route_close(struct route *route);

/* These wait, and fail if the route closes or the job's timeout passes. Either way the caller puts the region. */
int route_send(struct route *route, struct region *region, size_t len);
int route_read(struct route *route, struct region *region, size_t len, uint64_t address, uint64_t key);
/* Waits until `*done` is set and `changed` is woken; for ever if `patient`, unless the route closes. */
int route_await(struct route *route, const bool *done, bool patient);

#endif
