#include "fs/mirror/link.h"

#include <stdlib.h>

#include "fs/cluster/job.h"
#include "fs/db/journal_file.h"
#include "fs/loop/loop.h"
#include "fs/mirror/protocol.h"
#include "fs/net/conn.h"

/* A larger one holds a single commit. */
#define PARCEL_BYTES (256 * KIB)
/* A commit that nobody waits for is sent after this long. */
#define LINGER_NS (5 * NS_PER_MS)

struct parcel {
	struct list link;
	struct parcel_req req;
	struct journal_buffer entries;
	uint64_t commits; /* how many it has behind it, or in it */
};

static struct {
	enum link_state state;
	uint64_t id;
	int err;
	void (*ended)(void);
	struct journal_buffer change;
	uint64_t commits, arrived_commits;
	struct list parcels;
	uint64_t nr_queued, nr_arrived;
	bool is_sending, is_renewing;
	uint64_t journal_bytes, most_bytes;
	struct waitq changed;
	struct timer linger;
} line = { .state = LINK_WANTED, .commits = 1 };

enum link_state link_state(void)
{
	return line.state;
}

uint64_t link_id(void)
{
	return line.id;
}

uint64_t link_commits(void)
{
	return line.commits;
}

bool link_has(uint64_t commits)
{
	return line.arrived_commits >= commits;
}

int link_error(void)
{
	return line.err;
}

static void free_parcel(struct parcel *parcel)
{
	free(parcel->entries.data);
	free(parcel);
}

static void reset(enum link_state state)
{
	list_for_each(parcel, &line.parcels, struct parcel, link) {
		list_remove(&parcel->link);
		free_parcel(parcel);
	}
	line.state = state;
	line.id++;
	line.nr_queued = line.nr_arrived = 0;
	waitq_wake_all(&line.changed);
	if (state < LINK_OPENING)
		line.ended();
}

void link_break(int err)
{
	line.err = err;
	if (line.state != LINK_DOWN)
		reset(LINK_DOWN);
}

void link_want(void)
{
	reset(LINK_WANTED);
}

static struct parcel *add_parcel(enum parcel_kind kind)
{
	struct parcel *parcel = xcalloc(1, sizeof(*parcel));

	parcel->req = (struct parcel_req){ .link = line.id, .kind = kind };
	parcel->commits = line.commits;
	list_append(&line.parcels, &parcel->link);
	line.nr_queued++;
	return parcel;
}

static void note_arrival(const struct parcel *parcel)
{
	line.nr_arrived++;
	if (parcel->req.kind == PARCEL_INSTALL)
		line.state = LINK_UP;
	if (line.state == LINK_UP)
		line.arrived_commits = parcel->commits;
}

void link_advance(void)
{
	struct parcel *parcel = list_first(&line.parcels, struct parcel, link);
	struct rpc call = { 0 };
	int err;

	if (!parcel || line.is_sending) {
		waitq_wait(&line.changed, NO_DEADLINE);
		return;
	}
	list_remove_first(&line.parcels);
	call = (struct rpc){ .req = &parcel->req, .in = parcel->entries.data, .in_len = parcel->entries.len };
	line.is_sending = true;
	err = rpc_call(partner_of(job.self, job.nr_nodes), OP_MIRROR_PARCEL, &call);
	line.is_sending = false;
	if (parcel->req.link == line.id && err)
		link_break(call.delivery == RPC_ANSWERED ? err : -EHOSTDOWN);
	else if (parcel->req.link == line.id)
		note_arrival(parcel);
	free_parcel(parcel);
	waitq_wake_all(&line.changed);
}

/* Returns once all parcels so far have arrived, or their link has ended. */
static int deliver(void)
{
	const uint64_t id = line.id, count = line.nr_queued;

	while (line.id == id && line.nr_arrived < count)
		link_advance();
	return line.id == id ? 0 : line.state == LINK_DOWN ? line.err : -ECONNRESET;
}

static int send_records(enum parcel_kind first)
{
	struct journal_copy copy = { .last_table = DB_NR_TABLES - 1 };
	int more = 1, err = 0;

	add_parcel(first);
	line.journal_bytes = 0;
	line.most_bytes = UINT64_MAX;
	while (more && !err) {
		struct parcel *parcel = add_parcel(PARCEL_RECORDS);

		more = journal_add_records(&parcel->entries, &copy);
		line.journal_bytes += parcel->entries.len;
		if (more < 0) {
			link_break(more);
			return more;
		}
		if (!more) {
			add_parcel(PARCEL_INSTALL);
			line.most_bytes = journal_most_bytes(line.journal_bytes);
		}
		err = deliver();
	}
	return err;
}

int link_open(void)
{
	reset(LINK_OPENING);
	return send_records(PARCEL_OPEN);
}

int link_set_edition(uint64_t edition)
{
	add_parcel(PARCEL_EDITION)->req.edition = edition;
	return deliver();
}

void link_probe(void)
{
	if (line.state != LINK_UP)
		return;
	add_parcel(PARCEL_CHANGES);
	deliver();
}

static bool needs_renewal(void)
{
	return line.state == LINK_UP && line.journal_bytes > line.most_bytes;
}

static void renew(void *arg)
{
	(void)arg;
	if (needs_renewal())
		send_records(PARCEL_RENEW);
	line.is_renewing = false;
}

static void deliver_in_background(void *arg)
{
	(void)arg;
	deliver();
}

static void on_linger(struct timer *timer)
{
	(void)timer;
	if (!list_empty(&line.parcels))
		fiber_spawn(deliver_in_background, NULL);
}

static void add_commit(const struct journal_buffer *change)
{
	struct parcel *last = list_empty(&line.parcels) ? NULL : container_of(line.parcels.prev, struct parcel, link);

	if (!last || last->req.kind != PARCEL_CHANGES || last->entries.len + change->len > PARCEL_BYTES) {
		last = add_parcel(PARCEL_CHANGES);
		line.journal_bytes += sizeof(struct journal_batch);
	}
	journal_add_bytes(&last->entries, change->data, change->len);
	last->commits = line.commits;
	line.journal_bytes += change->len;
	if (!timer_is_set(&line.linger))
		timer_set(&line.linger, monotonic_ns() + LINGER_NS, on_linger);
	if (needs_renewal() && !line.is_renewing) {
		line.is_renewing = true;
		fiber_spawn(renew, NULL);
	}
}

static void on_change(enum db_table table, struct db_bytes key, const struct db_bytes *value)
{
	journal_add_change(&line.change, table, key, value);
}

static void on_end(bool committed)
{
	const bool counts = committed && line.change.len;

	line.commits += counts;
	/* No message holds it, as when a huge striped file goes. It arrives whole among all records. */
	if (counts && line.state >= LINK_OPENING && line.change.len > RPC_MAX_PAYLOAD)
		link_want();
	if (counts && line.state >= LINK_OPENING)
		add_commit(&line.change);
	line.change.len = 0;
}

void link_start(void (*ended)(void))
{
	static struct db_observer observer = { .changed = on_change, .ended = on_end };

	line.id = (uint64_t)job.incarnation << 32;
	line.ended = ended;
	db_observe(&observer);
}
