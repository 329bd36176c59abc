#include "fs/net/endpoint.h"

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/cluster/job.h"

#define NR_RECEIVES 64
/* How long to try again at once, before sleeping between tries. */
#define EAGER_NS (200 * NS_PER_US)
#define LONGEST_NAP_NS (8 * NS_PER_MS)

struct known_address {
	fi_addr_t handle;
	uint8_t bytes[PROVIDER_ADDRESS_BYTES];
};

static struct {
	void (*on_note)(const void *bytes, size_t len);
	struct known_address **known; /* by node */
	struct list unposted;	      /* regions for receiving */
	pid_t pid;		      /* also the ID of the main thread, which never holds the node lock */
	struct watch watch;
	struct waitq work;
	int64_t busy_ns; /* when something was last posted or completed */
} endpoint;

static void post_receives(void)
{
	list_for_each(region, &endpoint.unposted, struct region, link) {
		if (fi_recv(provider.ep, region->bytes, region->size, fi_mr_desc(region->mr), FI_ADDR_UNSPEC,
			    &region->context))
			return;
		list_remove(&region->link);
	}
}

static void complete(void *context, int result, size_t len)
{
	struct region *region = context;

	if (region->state == REGION_RECEIVING) {
		if (!result)
			endpoint.on_note(region->bytes, len);
		list_append(&endpoint.unposted, &region->link);
	} else if (region->state == REGION_ABANDONED) {
		region_put(region);
	} else {
		region->state = REGION_IDLE;
		region->result = result;
		region->done = true;
		waitq_wake_all(region->ended);
	}
}

/* Also makes the provider move data. Returns whether anything completed. */
static bool read_completions(void)
{
	struct fi_cq_msg_entry entries[32];
	struct fi_cq_err_entry failure = { 0 };
	ssize_t count = fi_cq_read(provider.cq, entries, ARRAY_SIZE(entries));

	for (ssize_t i = 0; i < count; i++)
		complete(entries[i].op_context, 0, entries[i].len);
	if (count == -FI_EAVAIL && fi_cq_readerr(provider.cq, &failure, 0) > 0 && failure.op_context)
		complete(failure.op_context, failure.err ? -abs(failure.err) : -FI_EIO, 0);
	post_receives();
	return count > 0 || count == -FI_EAVAIL;
}

/* For what can only be polled: the longer nothing has happened, the longer the pause. */
static void nap(struct waitq *queue, int64_t since_ns)
{
	int64_t now = monotonic_ns();

	if (now - since_ns < EAGER_NS)
		fiber_yield();
	else
		waitq_wait(queue, now + MIN((now - since_ns) / 8, LONGEST_NAP_NS));
}

static void make_progress(void *arg)
{
	struct fid *queue = &provider.cq->fid;

	(void)arg;
	for (;;) {
		bool any = read_completions();
		int may_sleep;

		if (any)
			endpoint.busy_ns = monotonic_ns();
		may_sleep = provider.wait_fd < 0 || !list_empty(&endpoint.unposted)
				    ? -FI_ENOSYS
				    : fi_trywait(provider.fabric, &queue, 1);
		if (may_sleep == -FI_EAGAIN)
			fiber_yield();
		else if (may_sleep == FI_SUCCESS && provider.wakes_by_itself)
			waitq_wait(&endpoint.work, NO_DEADLINE);
		else
			nap(&endpoint.work, endpoint.busy_ns);
	}
}

static void on_ready(struct watch *watch, uint32_t events)
{
	(void)watch;
	(void)events;
	waitq_wake_all(&endpoint.work);
}

/* libfabric takes itself apart at exit, after this. Keeping the node lock keeps every fiber out of it. */
static void halt_loop(void)
{
	if (syscall(SYS_gettid) == endpoint.pid)
		loop_hold_end();
}

int endpoint_start(void (*on_note)(const void *bytes, size_t len))
{
	endpoint.pid = getpid();
	if (atexit(halt_loop))
		return -ENOMEM;
	endpoint.on_note = on_note;
	endpoint.known = xcalloc(job.nr_nodes, sizeof(void *));
	for (size_t i = 0; i < MIN(NR_RECEIVES, provider.info->rx_attr->size); i++) {
		struct region *region = region_get(NOTE_BYTES);

		if (!region)
			return -ENOMEM;
		region->state = REGION_RECEIVING;
		list_append(&endpoint.unposted, &region->link);
	}
	post_receives();
	fiber_spawn(make_progress, NULL);
	return provider.wait_fd < 0 ? 0 : watch_add(&endpoint.watch, provider.wait_fd, EPOLLIN, on_ready);
}

int route_open(struct route *route, uint32_t node, const uint8_t *address)
{
	struct known_address *known = endpoint.known[node];

	if (!known || memcmp(known->bytes, address, sizeof(known->bytes)) != 0) {
		fi_addr_t handle;

		if (fi_av_insert(provider.av, address, 1, &handle, 0, NULL) != 1)
			return -EADDRNOTAVAIL;
		known = endpoint.known[node] = xrealloc(known, sizeof(*known));
		known->handle = handle;
		memcpy(known->bytes, address, sizeof(known->bytes));
	}
	route->address = known->handle;
	return 0;
}

void route_close(struct route *route)
{
	route->closed = true;
	waitq_wake_all(&route->changed);
}

/* Returns 0 while it is worth going on. */
static int check(const struct route *route, int64_t deadline_ns)
{
	return route->closed ? -ECONNRESET : time_left_ns(deadline_ns) ? 0 : -ETIMEDOUT;
}

int route_await(struct route *route, const bool *done, bool patient)
{
	const int64_t deadline_ns = patient ? NO_DEADLINE : awake_ns() + job.timeout_ns;
	int err = 0;

	while (!*done && !(err = check(route, deadline_ns)))
		waitq_wait(&route->changed, deadline_ns);
	return err;
}

struct fabric_op {
	struct region *region;
	size_t len;
	bool is_read;
	uint64_t address, key;
};

static int try_post(const struct route *route, const struct fabric_op *op)
{
	struct region *region = op->region;
	void *desc = fi_mr_desc(region->mr);

	/* The provider's descriptor is good to sleep on only after a look at the queue that follows the post. */
	waitq_wake_all(&endpoint.work);
	if (op->is_read)
		return (int)fi_read(provider.ep, region->bytes, op->len, desc, route->address, op->address, op->key,
				    &region->context);
	return (int)fi_send(provider.ep, region->bytes, op->len, desc, route->address, &region->context);
}

/* EAGAIN means a full queue, a connection being made, or a dead peer; nothing tells when it is over. */
static int post(struct route *route, const struct fabric_op *op)
{
	int64_t deadline_ns;
	int err;

	mutex_lock(&route->posting);
	deadline_ns = awake_ns() + job.timeout_ns;
	endpoint.busy_ns = monotonic_ns();
	for (int64_t since_ns = endpoint.busy_ns; !(err = check(route, deadline_ns)); nap(&route->changed, since_ns)) {
		err = try_post(route, op);
		if (err != -FI_EAGAIN)
			break;
	}
	mutex_unlock(&route->posting);
	return err;
}

static int perform(struct route *route, const struct fabric_op *op)
{
	struct region *region = op->region;
	int err = post(route, op);

	if (err)
		return err;
	region->state = REGION_POSTED;
	region->done = false;
	region->ended = &route->changed;
	err = route_await(route, &region->done, false);
	return err ? err : region->result;
}

int route_send(struct route *route, struct region *region, size_t len)
{
	return perform(route, &(struct fabric_op){ .region = region, .len = len });
}

int route_read(struct route *route, struct region *region, size_t len, uint64_t address, uint64_t key)
{
	return perform(route, &(struct fabric_op){ region, len, true, address, key });
}
