/*
 * A connection on the fabric is a link: a route, and a tcp connection that it is tied to, its tether.
 *
 * The tether proves the job's secret, and then carries each side's greeting: its fabric address, and a random
 * token. A note (a fabric message) without its receiver's token is dropped. When the tether ends, so does the link:
 * that is how a dead peer is noticed. Control calls stay on the tether, so starting and stopping do not depend on
 * the fabric.
 *
 * A small payload travels in the note. A large one is offered: the note names a region, the receiver reads it by
 * RMA once it has room, and answers that it is taken.
 *
 * Slingshot gives each job step a virtual network of its own, and a step of one node often none. So a restarted node
 * cannot reach the others by the fabric, and its links carry everything on their tethers.
 */
#include "fs/net/fabric.h"

#include <rdma/fi_domain.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/log.h"
#include "fs/base/table.h"
#include "fs/cluster/job.h"
#include "fs/net/endpoint.h"
#include "fs/net/quota.h"
#include "fs/net/stream.h"
#include "fs/net/tcp.h"

#define OP_GREETING 0 /* no operation has this number */
#define MAX_TRANSFERS 32

struct token {
	uint64_t halves[2];
};

struct greeting {
	struct token token;
	uint64_t network;  /* see virtual_network() */
	char provider[56]; /* empty if the node has none */
	uint8_t address[PROVIDER_ADDRESS_BYTES];
};

enum note_kind {
	NOTE_WHOLE = 1, /* followed by the fixed part and the payload */
	NOTE_OFFER,	/* followed by the fixed part */
	NOTE_TAKEN,
};

struct note {
	struct token token;
	uint64_t kind;
	uint64_t offer, address, key;
	struct message_header header;
};

_Static_assert(sizeof(struct note) == 80 && sizeof(struct greeting) == 336, "wire format");
_Static_assert(NOTE_BYTES <= CONN_PROMPT_BYTES, "a whole note is delivered without waiting");

struct link {
	struct conn conn;
	struct conn *tether;
	struct route route;
	struct table_link by_token; /* in fabric.links from the peer's greeting until the link is closed */
	struct token token;
	struct greeting peer;
	bool calling, greeted;
	bool is_routed;
	struct list offers;
};

struct offer {
	struct list link;
	uint64_t id;
	bool taken;
};

/* An offer that has come in. */
struct fetch {
	struct link *link;
	struct note note;
	char fixed[];
};

static struct {
	const struct conn_ops *accepted_ops;
	const char *provider; /* NULL unless it is open */
	struct table links;
	struct quota offering, fetching;
	uint64_t last_offer;
	uint64_t nr_notes, nr_dropped, rma_bytes;
} fabric = { .offering.left = MAX_TRANSFERS, .fetching.left = MAX_TRANSFERS };

static const struct transport fabric_transport;

static struct link *link_of(struct conn *conn)
{
	return container_of(conn, struct link, conn);
}

static void fail(struct link *link, const char *what, int err)
{
	if (!link->conn.broken)
		log_error("cannot %s node %u over the fabric: %s", what, link->conn.node, provider.strerror(-err));
	conn_break(&link->conn);
}

static void refuse(struct link *link, const struct message_header *header)
{
	log_error("node %u sent a bad message (operation %u)", link->conn.node, header->op);
	conn_break(&link->conn);
}

/* Sending */

static int send_note(struct link *link, struct note *note, const void *fixed, const void *payload)
{
	size_t fixed_len = note->header.fixed_len, payload_len = payload ? note->header.payload_len : 0;
	struct region *region = region_get(NOTE_BYTES);
	int err;

	if (!region)
		return -ENOMEM;
	note->token = link->peer.token;
	memcpy(region->bytes, note, sizeof(*note));
	if (fixed)
		memcpy((char *)region->bytes + sizeof(*note), fixed, fixed_len);
	if (payload)
		memcpy((char *)region->bytes + sizeof(*note) + fixed_len, payload, payload_len);
	err = route_send(&link->route, region, sizeof(*note) + fixed_len + payload_len);
	region_put(region);
	return err;
}

static int send_offer(struct link *link, struct note *note, const void *fixed, const void *payload)
{
	struct region *region = region_get(MAX(note->header.payload_len, NOTE_BYTES + 1));
	struct offer offer = { .id = ++fabric.last_offer };
	int err;

	if (!region)
		return -ENOMEM;
	blocking_begin(BLOCKING_COPY);
	memcpy(region->bytes, payload, note->header.payload_len);
	blocking_end();
	if (link->conn.broken) {
		region_put(region);
		return -ECONNRESET;
	}
	note->kind = NOTE_OFFER;
	note->offer = offer.id;
	note->address = region_address(region);
	note->key = fi_mr_key(region->mr);
	list_append(&link->offers, &offer.link);
	err = send_note(link, note, fixed, NULL);
	/* A busy server may keep a request waiting, and rpc.c breaks the link if it falls silent. */
	if (!err)
		err = route_await(&link->route, &offer.taken, link->calling);
	list_remove(&offer.link);
	/* The link ends before the key does: see fetch_offer(). */
	if (err)
		fail(link, "send to", err);
	if (offer.taken)
		region_put(region);
	else
		region_retire(region);
	return err;
}

static void link_send(struct conn *conn, const struct message_header *header, const void *fixed, const void *payload)
{
	struct note note = { .kind = NOTE_WHOLE, .header = *header };
	struct link *link = link_of(conn);
	struct ticket ticket = { 0 };
	int err = 0;

	if (!link->is_routed || header->op == OP_CONTROL || header->op == OP_HELLO) {
		conn_send(link->tether, header, fixed, payload);
	} else if (sizeof(note) + header->fixed_len + header->payload_len <= NOTE_BYTES) {
		err = send_note(link, &note, fixed, payload);
	} else {
		ticket_take(&ticket, &fabric.offering);
		err = send_offer(link, &note, fixed, payload);
		ticket_return(&ticket);
	}
	if (err)
		fail(link, "send to", err);
}

/* Receiving */

static void deliver(struct link *link, const struct message_header *header, const void *fixed, const void *payload,
		    bool may_wait)
{
	struct destination destination;

	if (link->conn.ops->arriving(&link->conn, header, &destination, may_wait)) {
		refuse(link, header);
		return;
	}
	memcpy(destination.fixed, fixed, header->fixed_len);
	if (header->payload_len)
		memcpy(destination.payload, payload, header->payload_len);
	link->conn.ops->arrived(&link->conn, header, destination.owner);
}

static int read_offer(struct link *link, const struct note *note, const void *fixed)
{
	struct region *region = region_get(MAX(note->header.payload_len, NOTE_BYTES + 1));
	int err;

	if (!region)
		return -ENOMEM;
	err = route_read(&link->route, region, note->header.payload_len, note->address, note->key);
	if (!err && !link->conn.broken) {
		fabric.rma_bytes += note->header.payload_len;
		link->conn.heard = true;
		deliver(link, &note->header, fixed, region->bytes, true);
	}
	region_put(region);
	return err;
}

static void fetch_offer(void *arg)
{
	struct fetch *fetch = arg;
	struct link *link = fetch->link;
	struct ticket ticket = { 0 };
	int err;

	/* Replies do not queue behind requests: there are only as many as this node has asked for. */
	if (!link->calling)
		ticket_take(&ticket, &fabric.fetching);
	/* A sender that gave up has ended the key. Using it would cost the provider's connection, which links share. */
	if (stream_peer_has_left(link->tether))
		conn_break(&link->conn);
	err = read_offer(link, &fetch->note, fetch->fixed);
	ticket_return(&ticket);
	if (!err)
		err = send_note(link, &(struct note){ .kind = NOTE_TAKEN, .offer = fetch->note.offer }, NULL, NULL);
	if (err)
		fail(link, "read from", err);
	conn_put(&link->conn);
	free(fetch);
}

static void start_fetch(struct link *link, const struct note *note, const void *fixed)
{
	struct fetch *fetch = xmalloc(sizeof(*fetch) + note->header.fixed_len);

	fetch->link = link;
	fetch->note = *note;
	memcpy(fetch->fixed, fixed, note->header.fixed_len);
	conn_get(&link->conn);
	fiber_spawn(fetch_offer, fetch);
}

static void mark_taken(struct link *link, uint64_t id)
{
	list_for_each(offer, &link->offers, struct offer, link)
		if (offer->id == id)
			offer->taken = true;
	waitq_wake_all(&link->route.changed);
}

static void on_note(const void *bytes, size_t len)
{
	const struct note *note = bytes;
	const struct message_header *header = &note->header;
	const char *fixed = (const char *)(note + 1);
	struct link *link = NULL;

	if (len >= sizeof(*note))
		link = table_find(&fabric.links, note->token.halves[0], note->token.halves[1], struct link, by_token);
	if (!link || link->conn.broken) {
		fabric.nr_dropped++;
		return;
	}
	fabric.nr_notes++;
	link->conn.heard = true;
	len -= sizeof(*note);
	if (note->kind == NOTE_WHOLE && len == (size_t)header->fixed_len + header->payload_len)
		deliver(link, header, fixed, fixed + header->fixed_len, false);
	else if (note->kind == NOTE_OFFER && len == header->fixed_len && header->payload_len <= RPC_MAX_PAYLOAD)
		start_fetch(link, note, fixed);
	else if (note->kind == NOTE_TAKEN)
		mark_taken(link, note->offer);
	else
		refuse(link, header);
}

/* The tether */

static struct link *link_new(struct conn *tether, const struct conn_ops *ops)
{
	struct link *link = xcalloc(1, sizeof(*link));

	link->conn = (struct conn){ .transport = &fabric_transport, .ops = ops, .node = tether->node, .refs = 1 };
	link->tether = tether;
	randombytes_buf(&link->token, sizeof(link->token));
	conn_get(tether);
	tether->user = link;
	return link;
}

static void link_shut(struct conn *conn)
{
	route_close(&link_of(conn)->route);
	conn_break(link_of(conn)->tether);
}

static void link_free(struct conn *conn)
{
	conn_put(link_of(conn)->tether);
	free(link_of(conn));
}

/* The first of these numbers is the one that libfabric's provider uses. 0 if there is none. */
static uint64_t virtual_network(void)
{
	const char *numbers = getenv("SLINGSHOT_VNIS");

	return numbers ? strtoull(numbers, NULL, 10) : 0;
}

static void send_greeting(struct link *link)
{
	struct message_header header = { .op = OP_GREETING, .fixed_len = sizeof(struct greeting) };
	struct greeting greeting = { .token = link->token, .network = virtual_network() };

	snprintf(greeting.provider, sizeof(greeting.provider), "%s", fabric.provider ? fabric.provider : "");
	memcpy(greeting.address, provider.address, sizeof(greeting.address));
	conn_send(link->tether, &header, &greeting, NULL);
}

static int take_greeting(struct link *link)
{
	const char *ours = fabric.provider;
	int most = sizeof(link->peer.provider) - 1;

	if (!ours || !*link->peer.provider || link->peer.network != virtual_network()) {
		log_info("node %u shares no fabric with this one, so calls between them go over TCP", link->conn.node);
		return 0;
	}
	link->is_routed = strncmp(link->peer.provider, ours, (size_t)most) == 0;
	if (link->is_routed)
		return route_open(&link->route, link->conn.node, link->peer.address);
	log_error("node %u uses libfabric's provider %.*s, and this node %s; set "
		  "FI_PROVIDER alike on all nodes",
		  link->conn.node, most, link->peer.provider, ours);
	return -EPROTONOSUPPORT;
}

/* Greets even a caller that it cannot use, who then knows why. */
static void answer_greeting(void *arg)
{
	struct link *link = arg;
	int err = take_greeting(link);

	send_greeting(link);
	if (err)
		conn_break(&link->conn);
	conn_put(&link->conn);
}

static int tether_arriving(struct conn *tether, const struct message_header *header, struct destination *destination,
			   bool may_wait)
{
	struct link *link = tether->user ? tether->user : link_new(tether, fabric.accepted_ops);

	link->conn.heard = true;
	if (link->greeted)
		return link->conn.ops->arriving(&link->conn, header, destination, may_wait);
	if (header->op != OP_GREETING || header->fixed_len != sizeof(link->peer) || header->payload_len)
		return -EPROTO;
	*destination = (struct destination){ .fixed = &link->peer };
	return 0;
}

static void tether_arrived(struct conn *tether, const struct message_header *header, void *owner)
{
	struct link *link = tether->user;

	if (link->greeted) {
		link->conn.ops->arrived(&link->conn, header, owner);
		return;
	}
	link->greeted = true;
	table_insert(&fabric.links, &link->by_token, link->token.halves[0], link->token.halves[1]);
	waitq_wake_all(&link->route.changed);
	if (!link->calling) {
		conn_get(&link->conn);
		fiber_spawn(answer_greeting, link);
	}
}

static void tether_abandoned(struct conn *tether, void *owner)
{
	struct link *link = tether->user;

	if (owner)
		link->conn.ops->abandoned(&link->conn, owner);
}

static void tether_closed(struct conn *tether)
{
	struct link *link = tether->user;

	if (!link)
		return;
	conn_break(&link->conn);
	if (link->greeted)
		table_remove(&fabric.links, &link->by_token);
	link->conn.ops->closed(&link->conn);
	conn_put(&link->conn);
}

static const struct conn_ops tether_ops = { tether_arriving, tether_arrived, tether_abandoned, tether_closed };

static struct conn *link_connect(uint32_t node, const struct conn_ops *ops, int64_t deadline_ns)
{
	struct conn *tether = tcp_transport.connect(node, &tether_ops, deadline_ns);
	struct link *link;
	int err;

	if (!tether)
		return NULL;
	link = link_new(tether, ops);
	link->calling = true;
	conn_get(&link->conn);
	conn_put(tether);
	send_greeting(link);
	err = route_await(&link->route, &link->greeted, false);
	if (!err)
		err = take_greeting(link);
	if (!err)
		return &link->conn;
	conn_break(&link->conn);
	conn_put(&link->conn);
	errno = -err;
	return NULL;
}

static int link_accept_start(const struct conn_ops *ops)
{
	int err = fabric.provider ? endpoint_start(on_note) : 0;

	fabric.accepted_ops = ops;
	return err ? err : tcp_transport.accept_start(&tether_ops);
}

static const struct transport fabric_transport = { link_connect, link_accept_start, link_send, link_shut, link_free };

int fabric_open(const struct sockaddr_storage *address, bool optional, const struct transport **transport,
		struct reason *why)
{
	const int err = provider_open(address, why);

	if (err && !optional)
		return err;
	if (err)
		log_warning("this node's calls go over TCP: %s", why->text);
	else
		fabric.provider = provider.info->fabric_attr->prov_name;
	*transport = &fabric_transport;
	return 0;
}

void fabric_count(struct fabric_counts *counts)
{
	counts->provider = fabric.provider;
	counts->messages = fabric.nr_notes;
	counts->dropped = fabric.nr_dropped;
	counts->rma_bytes = fabric.rma_bytes;
}

int fabric_list_providers(void (*fn)(void *arg, const char *name), void *arg, struct reason *why)
{
	return provider_list(fn, arg, why);
}
