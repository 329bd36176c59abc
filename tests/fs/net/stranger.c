/* stranger PORT LENGTH...: sends a libfabric message of each length to a loopback port, and knows no token. */
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Every token is 0. The rest is a well-formed note that holds a ping: see fs/net/fabric.c. */
static const uint32_t message[256] = { [4] = 1, [14] = 1, [16] = 8 };

static void must(ssize_t result, const char *what)
{
	if (result >= 0)
		return;
	fprintf(stderr, "stranger: %s: %s\n", what, fi_strerror((int)-result));
	exit(1);
}

static void send_one(struct fid_ep *ep, struct fid_cq *cq, fi_addr_t to, size_t len)
{
	struct fi_cq_entry entry;
	ssize_t result;

	while ((result = fi_send(ep, message, len, NULL, to, NULL)) == -FI_EAGAIN) {
		fi_cq_read(cq, &entry, 1);
		usleep(1000);
	}
	must(result, "send");
	while ((result = fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN)
		usleep(1000);
	must(result, "completion");
}

int main(int argc, char **argv)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	fi_addr_t to;

	if (argc < 2 || !hints)
		return 2;
	alarm(20);
	hints->caps = FI_MSG | FI_RMA;
	hints->ep_attr->type = FI_EP_RDM;
	must(fi_getinfo(FI_VERSION(1, 9), "127.0.0.1", argv[1], 0, hints, &info), "getinfo");
	must(fi_fabric(info->fabric_attr, &fabric, NULL), "fabric");
	must(fi_domain(fabric, info, &domain, NULL), "domain");
	must(fi_av_open(domain, &(struct fi_av_attr){ 0 }, &av, NULL), "address vector");
	must(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_CONTEXT }, &cq, NULL), "queue");
	must(fi_endpoint(domain, info, &ep, NULL), "endpoint");
	must(fi_ep_bind(ep, &av->fid, 0), "bind");
	must(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV), "bind");
	must(fi_enable(ep), "enable");
	must(fi_av_insert(av, info->dest_addr, 1, &to, 0, NULL), "insert");
	for (int i = 2; i < argc; i++)
		send_one(ep, cq, to, strtoul(argv[i], NULL, 10) % sizeof(message));
	return 0;
}
