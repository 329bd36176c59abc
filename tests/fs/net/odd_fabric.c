/*
 * Stands in for libfabric.so.1, and gives the real one's TCP provider the habits of the one that $ODD_PROVIDER names:
 *
 *   efa    has no descriptor to wait on, and aborts at a fork that it was not told to expect
 *   psm3   has a descriptor, which nothing makes readable while its caller sleeps
 */
#include <dlfcn.h>
#include <pthread.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#define REAL(name) ((__typeof__(name) *)dlsym(dlopen(getenv("REAL_LIBFABRIC"), RTLD_NOW), #name))

static struct fi_ops_fabric real_fabric, odd_fabric;
static struct fi_ops_domain real_domain, odd_domain;
static struct fi_ops odd_queue;
static struct fi_fabric_attr *attributes;
static char *real_name;

static bool is_efa(void)
{
	const char *name = getenv("ODD_PROVIDER");

	return name && strcmp(name, "efa") == 0;
}

static void check_fork(void)
{
	if (is_efa() && (!getenv("FI_EFA_FORK_SAFE") || getenv("FI_EFA_USE_HUGE_PAGE")))
		abort();
}

static int give_dead_descriptor(struct fid *queue, int command, void *fd)
{
	(void)queue;
	*(int *)fd = eventfd(0, EFD_CLOEXEC);
	return command == FI_GETWAIT ? 0 : -FI_ENOSYS;
}

static int allow_sleep(struct fid_fabric *fabric, struct fid **queues, int count)
{
	(void)fabric;
	(void)queues;
	(void)count;
	return 0;
}

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **queue, void *context)
{
	const int err = is_efa() && attr->wait_obj == FI_WAIT_FD ? -FI_ENOSYS
								 : real_domain.cq_open(domain, attr, queue, context);

	if (err)
		return err;
	odd_queue = *(*queue)->fid.ops;
	odd_queue.control = give_dead_descriptor;
	(*queue)->fid.ops = &odd_queue;
	return 0;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **endpoint, void *context)
{
	int err;

	attributes->prov_name = real_name;
	err = real_domain.endpoint(domain, info, endpoint, context);
	attributes->prov_name = getenv("ODD_PROVIDER");
	return err;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context)
{
	const int err = real_fabric.domain(fabric, info, domain, context);

	if (err)
		return err;
	real_domain = odd_domain = *(*domain)->ops;
	odd_domain.cq_open = open_queue;
	odd_domain.endpoint = open_endpoint;
	(*domain)->ops = &odd_domain;
	attributes = info->fabric_attr;
	real_name = attributes->prov_name;
	attributes->prov_name = getenv("ODD_PROVIDER");
	return -pthread_atfork(check_fork, NULL, NULL);
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
	const int err = REAL(fi_fabric)(attr, fabric, context);

	if (err)
		return err;
	real_fabric = odd_fabric = *(*fabric)->ops;
	odd_fabric.domain = open_domain;
	odd_fabric.trywait = allow_sleep;
	(*fabric)->ops = &odd_fabric;
	return 0;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
	       struct fi_info **info)
{
	return REAL(fi_getinfo)(version, node, service, flags, hints, info);
}

struct fi_info *fi_dupinfo(const struct fi_info *info)
{
	return REAL(fi_dupinfo)(info);
}

void fi_freeinfo(struct fi_info *info)
{
	REAL(fi_freeinfo)(info);
}

const char *fi_strerror(int err)
{
	return REAL(fi_strerror)(err);
}
