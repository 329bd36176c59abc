#include "staging/writeback/watch.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/client/cache.h"
#include "fs/client/relay.h"
#include "fs/net/nodes.h"
#include "fs/proto/names.h"
#include "staging/writeback/import_internal.h"
#include "staging/writeback/pass.h"
#include "staging/writeback/watch_budget.h"

/* What is cached must stay usable while the backing directory hangs, so nobody waits for longer, and only once. */
#define PATIENCE_NS (2 * NS_PER_S)
#define MOST_UNDER_WAY 16
/* A directory is listed again no sooner than this for each of its names. */
#define REST_NS_PER_NAME NS_PER_MS
#define POLL_SLOTS 256
#define POLL_MISSES 4
#define POLL_NS NS_PER_S

/* A name that was looked for in a directory that is not listed. */
static struct missed {
	uint64_t place;
	int64_t last_ns;
	uint64_t count; /* in quick succession */
} missed[POLL_SLOTS];

/* One side's looks: those that this node asks for, or those that node 0 takes. */
struct watcher {
	struct watch_budget budget;
	struct list under_way; /* the oldest first */
	size_t nr_under_way;
	void (*look)(const struct backing_use *use, struct watched *thing);
};

struct look {
	struct list link;
	struct watcher *watcher;
	struct watched *thing;
	struct backing_use use;
	struct name name;
};

static struct lease_key key_of(const struct backing_use *use)
{
	if (use->kind == USE_ABSENT)
		return (struct lease_key){ use->dir, entry_hash(use->name) };
	return use->kind == USE_LISTING ? (struct lease_key){ use->dir, LEASE_LISTING }
					: (struct lease_key){ use->ino, LEASE_ATTR };
}

/* What many nodes use goes through relays, each of which takes it for a use of its own. */
static void ask_flusher(const struct backing_use *use, struct watched *thing)
{
	const struct look_req req = { use->kind, use->dir, use->ino };
	struct number_rep fresh_ns;
	struct rpc call = { .req = &req, .rep = &fresh_ns, .in = use->name, .in_len = strlen(use->name) };
	const bool is_shared = thing->is_shared || cache_would_borrow(FLUSHER, key_of(use));
	const uint32_t source = is_shared ? relay_source(FLUSHER) : FLUSHER;

	if (!rpc_call(source, OP_WB_LOOK, &call) || (source != FLUSHER && !rpc_call(FLUSHER, OP_WB_LOOK, &call)))
		thing->due_ns = monotonic_ns() + (int64_t)MIN(fresh_ns.value, (uint64_t)watch_period_ns());
}

static void look_here(const struct backing_use *use, struct watched *thing)
{
	if (use->kind == USE_ABSENT) {
		refresh_name(use->dir, use->name);
	} else if (use->kind == USE_LISTING) {
		const int64_t count = refresh_listing(use->dir, &thing->listed_ns);

		if (count > 0 && watch_period_ns())
			thing->due_ns = MAX(thing->due_ns, monotonic_ns() + count * REST_NS_PER_NAME);
	} else {
		refresh_inode(use->ino);
	}
}

static struct watcher asker = { .budget.is_one_of_many = true, .look = ask_flusher }, looker = { .look = look_here };

static void run_look(void *arg)
{
	struct look *look = arg;

	look->watcher->look(&look->use, look->thing);
	look->thing->began_ns = 0;
	look->thing->nr_users--;
	waitq_wake_all(&look->thing->ended);
	list_remove(&look->link);
	look->watcher->nr_under_way--;
	free(look);
}

static void begin_look(struct watcher *watcher, const struct backing_use *use, struct watched *thing)
{
	struct look *look = xmalloc(sizeof(*look));

	*look = (struct look){ .watcher = watcher, .thing = thing, .use = *use };
	look->use.name = memcpy(look->name.text, use->name, strlen(use->name) + 1);
	thing->began_ns = monotonic_ns();
	thing->nr_users++;
	list_append(&watcher->under_way, &look->link);
	watcher->nr_under_way++;
	fiber_spawn(run_look, look);
}

static bool is_stuck(const struct watcher *watcher)
{
	size_t slow_listings = 0;

	/* One listing may rightly take long. */
	list_for_each(look, &watcher->under_way, struct look, link) {
		if (look->thing->began_ns + PATIENCE_NS > monotonic_ns())
			break;
		if (look->use.kind != USE_LISTING || slow_listings++)
			return true;
	}
	return false;
}

/* Returns whether it has waited for a look, and gives the time for which the last one still counts. */
static bool use_thing(struct watcher *watcher, const struct backing_use *use, bool is_relayed, int64_t *fresh_ns)
{
	struct watched *thing;
	const enum verdict verdict = watch_budget_ask(&watcher->budget, use, &thing);
	const bool hangs = is_stuck(watcher);
	bool waits;

	thing->is_shared |= is_relayed;
	if (verdict != LOOK_NOT && !(hangs && watcher->nr_under_way >= MOST_UNDER_WAY))
		begin_look(watcher, use, thing);
	waits = thing->began_ns && verdict != LOOK_LATER && !hangs;
	thing->nr_users++;
	/* Node 0 answers when it has looked, so that the asker can tell that it hangs. */
	if (waits)
		waitq_wait(&thing->ended, watcher == &asker ? thing->began_ns + PATIENCE_NS : NO_DEADLINE);
	thing->nr_users--;
	*fresh_ns = thing->refused_ns ? watch_period_ns() / 4 : MAX(thing->due_ns - monotonic_ns(), 0);
	return waits;
}

/* A listing has shown all the names that there are. */
static int64_t listing_is_fresh_for_ns(const struct watcher *watcher, const struct backing_use *use)
{
	const struct watched *listing =
		use->kind == USE_ABSENT
			? watch_budget_find(&watcher->budget,
					    &(struct backing_use){ .kind = USE_LISTING, .dir = use->dir })
			: NULL;
	const int64_t left_ns =
		listing && !listing->began_ns && !listing->refused_ns ? listing->due_ns - monotonic_ns() : 0;

	return left_ns > 0 && left_ns <= watch_period_ns() ? left_ns : 0;
}

static bool on_use(const struct backing_use *use)
{
	int64_t fresh_ns;

	return watch_period_ns() >= 0 && !node_is_lost(FLUSHER) && use_thing(&asker, use, false, &fresh_ns);
}

static int serve_look(struct rpc *call)
{
	const struct look_req *req = call->req;
	struct name name = { "" };
	const struct backing_use use = { (enum use_kind)req->kind, req->dir, req->ino, name.text };
	int64_t fresh_ns;

	if (req->kind >= NR_USES || (req->kind == USE_ABSENT && entry_copy_name(name.text, call->in, call->in_len)))
		return -EPROTO;
	fresh_ns = listing_is_fresh_for_ns(&looker, &use);
	if (job.self != FLUSHER)
		use_thing(&asker, &use, true, &fresh_ns);
	/* In a directory that is not listed, the lookup itself has asked. */
	else if (pace.stopped || !pace.started || (use.kind == USE_ABSENT && import_is_unlisted(use.dir)))
		fresh_ns = watch_period_ns();
	else if (!fresh_ns)
		use_thing(&looker, &use, false, &fresh_ns);
	((struct number_rep *)call->rep)->value = (uint64_t)fresh_ns;
	return 0;
}

void watch_note_listed(uint64_t dir)
{
	watch_budget_note(&looker.budget, &(struct backing_use){ .kind = USE_LISTING, .dir = dir });
}

void watch_note_current(const struct attr *attr)
{
	const struct backing_use use = backing_use_of(attr);

	watch_budget_note(&looker.budget, &use);
}

bool watch_is_polled(uint64_t dir, const char *name)
{
	const struct missed *slot = &missed[place_of(dir, name) % POLL_SLOTS];

	return slot->place == place_of(dir, name) && slot->count >= POLL_MISSES &&
	       monotonic_ns() < slot->last_ns + MIN(watch_period_ns(), POLL_NS);
}

void watch_note_missed(uint64_t dir, const char *name)
{
	const uint64_t place = place_of(dir, name);
	struct missed *slot = &missed[place % POLL_SLOTS];
	const int64_t now = monotonic_ns();

	*slot = (struct missed){ place, now,
				 slot->place == place && now < slot->last_ns + 2 * POLL_NS ? slot->count + 1 : 1 };
}

void backing_watch_init(struct backing_hooks *hooks)
{
	hooks->use = on_use;
	rpc_serve(OP_WB_LOOK, serve_look);
}
