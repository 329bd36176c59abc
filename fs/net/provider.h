/* Loads libfabric, picks one of its providers, and opens this node's endpoint on it. All of it lasts until exit. */
#ifndef STAGEFS_NET_PROVIDER_H
#define STAGEFS_NET_PROVIDER_H

/* First, or libfabric would define container_of. */
#include "fs/base/util.h"

#include <rdma/fi_endpoint.h>
#include <sys/socket.h>

#define PROVIDER_ADDRESS_BYTES 256

struct provider {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	int wait_fd;	      /* readable when the completion queue needs reading; -1 if it has to be polled */
	bool wakes_by_itself; /* the descriptor is known to become readable while nobody calls the provider */
	uint8_t address[PROVIDER_ADDRESS_BYTES];
	const char *(*strerror)(int err);
};

/* Used under the node lock once provider_open() has returned. */
extern struct provider provider;

/* `address` is the node's IP address. Not in a fiber: it takes long, and sets environment variables. */
int provider_open(const struct sockaddr_storage *address, struct reason *why);

/* As fabric_list_providers(). */
int provider_list(void (*fn)(void *arg, const char *name), void *arg, struct reason *why);

#endif
