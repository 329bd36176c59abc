#include "fs/net/provider.h"

#include <dlfcn.h>
#include <netinet/in.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/cluster/job.h"

#define LIBRARY "libfabric.so.1"
#define API_VERSION FI_VERSION(1, 9)
#define QUEUE_ENTRIES 4096

struct provider provider = { .wait_fd = -1 };

/* The rest of libfabric's interface is inline, and reaches the library through the objects that these return. */
static struct {
	__typeof__(fi_getinfo) *getinfo;
	__typeof__(fi_dupinfo) *dupinfo;
	__typeof__(fi_freeinfo) *freeinfo;
	__typeof__(fi_fabric) *fabric;
} library;

/* What the user has set stays. */
static void set_defaults(void)
{
	static const char *const settings[][2] = {
		/* Else these libraries take over the signal handlers as they load. */
		{ "IPATH_NO_BACKTRACE", "1" },
		{ "HFI_NO_BACKTRACE", "1" },
		/* We keep our own buffers registered, and a key must end when we close it. */
		{ "FI_MR_CACHE_MAX_COUNT", "0" },
		{ "FI_MR_CACHE_MONITOR", "disabled" },
		/* The default of 4096 receive buffers takes 70 MiB. */
		{ "FI_OFI_RXM_MSG_RX_SIZE", "128" },
		/* libfuse forks to run fusermount3. Without these EFA then aborts, and verbs and cxi lose pinned pages.
		 */
		{ "FI_EFA_FORK_SAFE", "1" },
		{ "RDMAV_FORK_SAFE", "1" },
		{ "CXI_FORK_SAFE", "1" },
		{ "CXI_FORK_SAFE_HP", "1" },
	};
	char nodes[16];

	for (size_t i = 0; i < ARRAY_SIZE(settings); i++)
		setenv(settings[i][0], settings[i][1], 0);
	/* These may be there for the application. EFA refuses either in a process that may fork. */
	unsetenv("FI_EFA_USE_HUGE_PAGE");
	if (access("/sys/module/efa", F_OK) == 0)
		unsetenv("RDMAV_HUGEPAGES_SAFE");
	snprintf(nodes, sizeof(nodes), "%u", MAX(job.nr_nodes, 256));
	setenv("FI_UNIVERSE_SIZE", nodes, 0);
}

static int load(struct reason *why)
{
	void *handle = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);

	if (handle && (library.getinfo = dlsym(handle, "fi_getinfo")) &&
	    (library.dupinfo = dlsym(handle, "fi_dupinfo")) && (library.freeinfo = dlsym(handle, "fi_freeinfo")) &&
	    (library.fabric = dlsym(handle, "fi_fabric")) && (provider.strerror = dlsym(handle, "fi_strerror")))
		return 0;
	return reason_set(why, -ELIBACC,
			  "cannot load libfabric: %.700s; install it or put it in LD_LIBRARY_PATH, "
			  "or use --transport tcp",
			  dlerror());
}

static bool is_loopback(const struct sockaddr_storage *address)
{
	if (address->ss_family == AF_INET6)
		return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
	return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

static bool same_host(const struct sockaddr_storage *ours, const void *theirs)
{
	const struct sockaddr_in6 *ours6 = (const void *)ours, *theirs6 = theirs;
	const struct sockaddr_in *ours4 = (const void *)ours, *theirs4 = theirs;

	if (!theirs || theirs4->sin_family != ours->ss_family)
		return false;
	if (ours->ss_family == AF_INET6)
		return IN6_ARE_ADDR_EQUAL(&ours6->sin6_addr, &theirs6->sin6_addr);
	return ours4->sin_addr.s_addr == theirs4->sin_addr.s_addr;
}

/* A provider with IP addresses must use the node's. One with its own kind would open a one-host job to others. */
static bool suits(const struct fi_info *info, const struct sockaddr_storage *address)
{
	if (info->addr_format == FI_SOCKADDR || info->addr_format == FI_SOCKADDR_IN ||
	    info->addr_format == FI_SOCKADDR_IN6)
		return same_host(address, info->src_addr);
	return !is_loopback(address);
}

/* libfabric lists the best first. */
static struct fi_info *list_offers(void)
{
	struct fi_info *hints = library.dupinfo(NULL), *offers = NULL;

	if (!hints)
		return NULL;
	hints->caps = FI_MSG | FI_RMA | FI_SEND | FI_RECV | FI_READ | FI_REMOTE_READ | FI_REMOTE_COMM;
	hints->mode = FI_CONTEXT | FI_CONTEXT2;
	hints->ep_attr->type = FI_EP_RDM;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	hints->domain_attr->threading = FI_THREAD_DOMAIN;
	hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
	if (library.getinfo(API_VERSION, NULL, NULL, 0, hints, &offers) != 0)
		offers = NULL;
	library.freeinfo(hints);
	return offers;
}

static struct fi_info *choose(const struct sockaddr_storage *address)
{
	struct fi_info *offers = list_offers(), *chosen = NULL;

	for (const struct fi_info *info = offers; info && !chosen; info = info->next)
		if (suits(info, address))
			chosen = library.dupinfo(info);
	library.freeinfo(offers);
	return chosen;
}

int provider_list(void (*fn)(void *arg, const char *name), void *arg, struct reason *why)
{
	struct fi_info *offers;
	int err;

	set_defaults();
	err = load(why);
	if (err)
		return err;
	offers = list_offers();
	for (const struct fi_info *info = offers; info; info = info->next)
		fn(arg, info->fabric_attr->prov_name);
	library.freeinfo(offers);
	return 0;
}

/*
 * These wait on sockets or on the adapter's interrupts. Others may hand out a descriptor that only their own progress
 * makes readable, as psm2 and psm3 do. FI_PROGRESS_MANUAL does not tell the two kinds apart.
 */
static bool wakes_by_itself(const char *name)
{
	static const char *const known[] = { "tcp", "net", "verbs" };
	const size_t len = strcspn(name, ";");

	for (size_t i = 0; i < ARRAY_SIZE(known); i++)
		if (len == strlen(known[i]) && strncmp(name, known[i], len) == 0)
			return true;
	return false;
}

static int open_queue(void)
{
	struct fi_cq_attr attr = { .size = QUEUE_ENTRIES, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD };

	if (fi_cq_open(provider.domain, &attr, &provider.cq, NULL) == 0) {
		if (fi_control(&provider.cq->fid, FI_GETWAIT, &provider.wait_fd) != 0)
			provider.wait_fd = -1;
		provider.wakes_by_itself = wakes_by_itself(provider.info->fabric_attr->prov_name);
		return 0;
	}
	attr.wait_obj = FI_WAIT_NONE;
	return fi_cq_open(provider.domain, &attr, &provider.cq, NULL);
}

static int open_endpoint(void)
{
	struct fi_av_attr av_attr = { .type = FI_AV_UNSPEC, .count = job.nr_nodes };
	size_t address_len = sizeof(provider.address);
	int err = library.fabric(provider.info->fabric_attr, &provider.fabric, NULL);

	if (!err)
		err = fi_domain(provider.fabric, provider.info, &provider.domain, NULL);
	if (!err)
		err = fi_av_open(provider.domain, &av_attr, &provider.av, NULL);
	if (!err)
		err = open_queue();
	if (!err)
		err = fi_endpoint(provider.domain, provider.info, &provider.ep, NULL);
	if (!err)
		err = fi_ep_bind(provider.ep, &provider.av->fid, 0);
	if (!err)
		err = fi_ep_bind(provider.ep, &provider.cq->fid, FI_TRANSMIT | FI_RECV);
	if (!err)
		err = fi_enable(provider.ep);
	return err ? err : fi_getname(&provider.ep->fid, provider.address, &address_len);
}

int provider_open(const struct sockaddr_storage *address, struct reason *why)
{
	const char *wanted;
	int err;

	set_defaults();
	err = load(why);
	if (err)
		return err;
	wanted = getenv("FI_PROVIDER");
	provider.info = choose(address);
	if (!provider.info)
		return reason_set(why, -ENODEV,
				  "libfabric has no provider with reliable messages and RMA for this node's network "
				  "(FI_PROVIDER is %.100s); see 'fi_info -t FI_EP_RDM', choose another --network, "
				  "or use --transport tcp",
				  wanted ? wanted : "not set");
	err = open_endpoint();
	if (err)
		return reason_set(why, -EIO,
				  "cannot open libfabric's provider %s: %s; name another in FI_PROVIDER, "
				  "or use --transport tcp",
				  provider.info->fabric_attr->prov_name, provider.strerror(-err));
	return 0;
}
