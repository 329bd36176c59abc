#include "fs/mirror/ship_data.h"

#include <stdlib.h>

#include "fs/mirror/link.h"
#include "fs/mirror/pieces.h"
#include "fs/mirror/ship.h"
#include "fs/net/gate.h"
#include "fs/proto/protocol.h"
#include "fs/storage/object_index.h"
#include "fs/storage/object_table.h"
#include "fs/storage/second_copy.h"
#include "fs/storage/tamper.h"
#include "fs/storage/write_error.h"

/* Copying begins so far behind a writer, and takes at most so much at a time, since a close may be waiting. */
#define BEHIND_BYTES (4 * MIB)
#define BEHIND_ROUND_BYTES (32 * MIB)
/* A writer waits while its object has more ranges to be sent. */
#define MAX_RUNS 4096
#define GRANTS_LOOK_NS (20 * NS_PER_MS)
/* An object that is left alone for so long is secured without a close. */
#define IDLE_NS (5 * NS_PER_S)
#define NO_CUT UINT64_MAX
#define NO_LINK UINT64_MAX

enum round {
	ROUND_OWED,   /* what changes are waiting for */
	ROUND_BEHIND, /* that, and some of the rest */
	ROUND_SECURE, /* all */
};

/* An object whose second copy differs, or is marked as open. */
struct pending {
	struct table_link by_ino;
	uint64_t ino;
	uint32_t disk;
	unsigned int refs;
	struct mutex round;
	uint64_t link; /* over which the copy is known to differ only as is noted here */
	uint64_t secured, cut_to;
	struct spans changed, granted; /* bytes */
	uint64_t nr_owed, nr_paid;     /* changes that must not return before a round */
	bool is_open;		       /* it has been written since it was secured */
	bool is_open_there;
	uint64_t length_there;
	/* Copying behind the writer */
	uint64_t unsent_bytes, used_bytes;
	bool is_following;
	int64_t changed_ns, written_ns; /* by our clock, and by the store file's */
	struct timer look;
};

static struct {
	struct table table;
	uint64_t whole_link;
} shipping = { .whole_link = NO_LINK };

static struct pending *find(uint64_t ino, uint32_t disk)
{
	return table_find(&shipping.table, ino, disk, struct pending, by_ino);
}

bool ship_data_is_pending(uint64_t ino, uint32_t disk)
{
	return find(ino, disk);
}

void ship_data_caught_up(uint64_t link)
{
	shipping.whole_link = link;
}

bool ship_data_is_same(uint32_t disk, const struct listed_object *theirs, uint64_t length, int64_t mtime_ns)
{
	return disk_has_steady_attrs(disk) && mtime_ns && theirs->mtime_ns == mtime_ns && theirs->length == length;
}

static struct pending *pending_get(uint64_t ino, uint32_t disk)
{
	struct pending *pending = find(ino, disk);

	if (!pending) {
		const struct object_index_entry *known = object_index_find(disk, ino);

		pending = xmalloc(sizeof(*pending));
		*pending = (struct pending){ .ino = ino, .disk = disk, .link = shipping.whole_link, .cut_to = NO_CUT };
		pending->secured = pending->length_there = known ? known->length : 0;
		table_insert(&shipping.table, &pending->by_ino, ino, disk);
	}
	pending->refs++;
	return pending;
}

static void on_look(struct timer *timer);

static void pending_put(struct pending *pending)
{
	if (--pending->refs)
		return;
	if (pending->is_open || pending->nr_paid < pending->nr_owed) {
		if (!timer_is_set(&pending->look))
			timer_set(&pending->look, monotonic_ns() + (pending->granted.count ? GRANTS_LOOK_NS : IDLE_NS),
				  on_look);
		return;
	}
	timer_cancel(&pending->look);
	table_remove(&shipping.table, &pending->by_ino);
	spans_clear(&pending->changed);
	spans_clear(&pending->granted);
	free(pending);
}

/* Whatever has changed is left to be found by a comparison. Grants go on, and so are not forgotten. */
static void forget_changes(struct pending *pending)
{
	spans_clear(&pending->changed);
	pending->link = NO_LINK;
	pending->cut_to = NO_CUT;
	pending->unsent_bytes = 0;
	pending->nr_paid = pending->nr_owed;
	pending->is_open = pending->granted.count;
	pending->is_open_there = false;
	object_index_set_copied(pending->disk, pending->ino, false);
	pending->length_there = 0;
}

/* A granted write is either in the object by now, or finds its epoch changed and is told of: see lend_wrote(). */
static void end_grants(struct pending *pending)
{
	if (!pending->granted.count)
		return;
	local_client->revoke_grants(pending->ino);
	spans_add_all(&pending->changed, &pending->granted);
	spans_clear(&pending->granted);
}

/* Through a mapping of the store's own file. */
static bool is_written_anywhere(const struct object *object)
{
	return object->is_stray || local_client->pin_of(object->ino) >= PIN_MAP;
}

static int send_drop(uint64_t link, uint32_t disk, const uint64_t *inos, size_t count)
{
	const struct list_objects_req req = { .disk = disk };

	return partner_change(link, OP_SECOND_DROP,
			      &(struct rpc){ .req = &req, .in = inos, .in_len = count * sizeof(*inos) });
}

/* One round's work. */
struct plan {
	struct sending sending;
	enum round kind;
	struct spans bytes;
	uint64_t cut_to, nr_owed;
	int64_t mtime_ns;
	bool compares, is_same;
};

static void take_changes(struct pending *pending, struct plan *plan)
{
	uint64_t end = plan->kind == ROUND_SECURE ? FILE_MAX_BYTES : pending->secured;
	uint64_t left = plan->kind == ROUND_BEHIND ? BEHIND_ROUND_BYTES : 0;

	spans_remove(&pending->changed, (struct span){ plan->sending.length, UINT64_MAX });
	for (size_t i = 0; i < pending->changed.count; i++) {
		struct span run = pending->changed.runs[i];
		const uint64_t from = MAX(run.first, end), more = MIN(run.end - MIN(run.end, from), left);

		run.end = MIN(run.end, from + more);
		if (run.first >= run.end)
			break;
		spans_add(&plan->bytes, run);
		left -= more;
		end = MAX(end, run.end);
	}
	spans_remove(&pending->changed, (struct span){ 0, end });
	if (plan->kind != ROUND_OWED)
		pending->unsent_bytes = pending->changed.count ? MAX(pending->unsent_bytes, BEHIND_BYTES) : 0;
}

/* Does not wait, so what changes from here on is the next round's. */
static int begin_round(struct pending *pending, struct plan *plan)
{
	struct object *object = plan->sending.object;
	struct object_rep now;
	int err;

	if (plan->kind != ROUND_OWED)
		end_grants(pending);
	err = object_stat(object, &now);
	if (err)
		return err;
	plan->sending.length = now.length;
	plan->mtime_ns = object->nr_changing || is_written_anywhere(object) ? 0 : now.written_ns;
	plan->compares = plan->kind == ROUND_SECURE && is_written_anywhere(object);
	plan->cut_to = pending->cut_to;
	plan->nr_owed = pending->nr_owed;
	pending->cut_to = NO_CUT;
	pending->used_bytes = now.used_bytes;
	pending->is_open &= plan->kind != ROUND_SECURE;
	if (!pending->is_open)
		pending->secured = now.length;
	take_changes(pending, plan);
	return 0;
}

/* Finds out what a partner has whose copy is not known. */
static int reconcile(struct pending *pending, struct plan *plan)
{
	const struct list_objects_req req = { .ino = pending->ino, .disk = pending->disk };
	struct listed_object theirs;
	const int is_known =
		partner_call(plan->sending.link, OP_SECOND_DESCRIBE, &(struct rpc){ .req = &req, .rep = &theirs });

	if (is_known < 0)
		return is_known;
	object_index_set_copied(pending->disk, pending->ino, is_known);
	plan->is_same = ship_data_is_same(pending->disk, &theirs, plan->sending.length, plan->mtime_ns);
	if (plan->is_same)
		return 0;
	plan->compares = is_known;
	plan->cut_to = is_known ? plan->sending.length : 0;
	if (plan->sending.length)
		spans_add(&plan->bytes, (struct span){ 0, plan->sending.length });
	return 0;
}

/* The object's state goes last, with the only piece if there is just one. */
static int send_state(struct pending *pending, const struct plan *plan, struct span bytes, struct put_req req)
{
	struct piece piece;
	int err = piece_read(&plan->sending, bytes, &piece);

	req.flags |= PUT_STATE;
	req.state = (struct second_state){ .length = pending->secured, .is_open = pending->is_open };
	if (!pending->is_open && pending->nr_owed == plan->nr_owed && plan->mtime_ns)
		req.state.mtime_ns =
			plan->is_same ? plan->mtime_ns : object_backdate(plan->sending.object, plan->mtime_ns);
	pending->is_open_there &= pending->is_open;
	err = err ? err : piece_send(&plan->sending, &piece, req);
	piece_free(&piece);
	if (err)
		return err;
	object_index_set_copied(pending->disk, pending->ino, true);
	pending->is_open_there = req.state.is_open;
	pending->length_there = req.state.length;
	return 0;
}

static int carry_out(struct pending *pending, struct plan *plan)
{
	struct put_req req = { .flags = plan->cut_to == NO_CUT ? 0 : PUT_CUT };
	struct span all;
	int err = 0;

	req.cut_to = req.flags ? plan->cut_to : 0;
	plan->sending.flags = object_index_is_copied(pending->disk, pending->ino) ? PUT_KNOWN : 0;
	if (plan->compares && plan->sending.length)
		spans_add(&plan->bytes, (struct span){ 0, plan->sending.length });
	if (!plan->compares && pieces_are_one(&plan->bytes, &all))
		return send_state(pending, plan, all, req);
	if (req.flags)
		err = piece_send(&plan->sending, &(struct piece){ 0 }, req);
	err = err ? err : pieces_send(&plan->sending, &plan->bytes, plan->compares);
	if (err || (plan->kind == ROUND_BEHIND && pending->nr_paid >= plan->nr_owed))
		return err;
	return send_state(pending, plan, (struct span){ 0 }, (struct put_req){ 0 });
}

static int send_changes(struct pending *pending, struct object *object, enum round kind, uint64_t link)
{
	const bool is_known = pending->link == link, was_open = pending->is_open;
	struct plan plan = { .sending = { object, link }, .kind = is_known ? kind : ROUND_SECURE };
	int err;

	pending->is_open_there &= is_known;
	err = begin_round(pending, &plan);
	if (err)
		return err;
	err = is_known ? 0 : reconcile(pending, &plan);
	err = err ? err : carry_out(pending, &plan);
	if (err) {
		spans_add_all(&pending->changed, &plan.bytes);
		pending->cut_to = MIN(pending->cut_to, plan.cut_to);
		pending->is_open |= was_open || plan.bytes.count;
	} else {
		pending->link = link;
		pending->nr_paid = MAX(pending->nr_paid, plan.nr_owed);
	}
	spans_clear(&plan.bytes);
	return err;
}

/* With the round's mutex. The copy of an object that someone has tampered with is left alone: its record says so. */
static int run_round(struct pending *pending, enum round kind, uint64_t link)
{
	struct object *object;
	int err;

	if (!object_index_find(pending->disk, pending->ino) || object_index_is_cached(pending->disk, pending->ino)) {
		spans_clear(&pending->granted);
		forget_changes(pending);
		return send_drop(link, pending->disk, &pending->ino, 1);
	}
	err = object_get_unchecked(pending->ino, pending->disk, &object);
	if (err)
		return err;
	if (write_error_is_lost(object)) {
		spans_clear(&pending->granted);
		forget_changes(pending);
	} else {
		err = send_changes(pending, object, kind, link);
	}
	object_put(object);
	return err;
}

int ship_data_object(uint64_t ino, uint32_t disk, uint64_t link)
{
	struct pending *pending = pending_get(ino, disk);
	int err;

	mutex_lock(&pending->round);
	err = run_round(pending, ROUND_SECURE, link);
	mutex_unlock(&pending->round);
	pending_put(pending);
	return err;
}

/* Returns 0 if there is a link; 1 if the copy is on record as out of date; or -EIO if neither can be had. */
static int await_link(void)
{
	int err = gate_pass();

	while (!err && link_state() < LINK_OPENING && mirror_is_linked())
		err = mirror_send(OP_SECOND_PUT, &(struct rpc){ 0 });
	return err ? err : !mirror_is_linked();
}

/* A catch-up needs the mutex, and the next link needs that to end. So nobody waits for a link with the mutex. */
static int do_round(struct pending *pending, enum round kind)
{
	const uint64_t nr_owed = pending->nr_owed;
	int err;

	do {
		err = await_link();
		if (err) {
			forget_changes(pending);
			return MIN(err, 0);
		}
		mutex_lock(&pending->round);
		if (kind != ROUND_OWED || pending->nr_paid < nr_owed)
			err = run_round(pending, kind, link_id());
		mutex_unlock(&pending->round);
	} while (err == -ECONNRESET);
	return err;
}

static void follow(void *arg)
{
	struct pending *pending = arg;

	while (pending->unsent_bytes >= BEHIND_BYTES && !do_round(pending, ROUND_BEHIND))
		continue;
	pending->unsent_bytes = 0;
	pending->is_following = false;
	pending_put(pending);
}

static void follow_if_due(struct pending *pending)
{
	if (pending->is_following || pending->unsent_bytes < BEHIND_BYTES)
		return;
	pending->is_following = true;
	pending->refs++;
	fiber_spawn(follow, pending);
}

/* Each writer's last chunk may be sent twice, so more writers are left alone for longer. */
static void look_at_grants(struct pending *pending)
{
	struct object *object = object_take(pending->ino, pending->disk);
	struct object_rep now;

	if (!object_stat(object, &now) && now.written_ns != pending->written_ns) {
		pending->written_ns = now.written_ns;
		pending->changed_ns = monotonic_ns();
		if (now.used_bytes >= pending->used_bytes + (pending->granted.count + 1) * BEHIND_BYTES)
			pending->unsent_bytes = BEHIND_BYTES;
		follow_if_due(pending);
	}
	object_put(object);
}

static void look(void *arg)
{
	struct pending *pending = arg;

	if (pending->granted.count)
		look_at_grants(pending);
	if (monotonic_ns() >= pending->changed_ns + IDLE_NS) {
		pending->changed_ns = monotonic_ns();
		do_round(pending, ROUND_SECURE);
	}
	pending_put(pending);
}

static void on_look(struct timer *timer)
{
	struct pending *pending = container_of(timer, struct pending, look);

	pending->refs++;
	fiber_spawn(look, pending);
}

/* For a write from `offset` on. Returns whether the partner must hear of it first. */
static bool begin_writing(struct pending *pending, uint64_t offset)
{
	pending->is_open = true;
	pending->changed_ns = monotonic_ns();
	return offset < pending->secured || !pending->is_open_there || pending->link != link_id();
}

static void changed(struct object *object, enum object_change change, struct span bytes)
{
	const bool was_cached = object_index_is_cached(object->disk, object->ino);
	struct pending *pending;

	if (was_cached && change != CHANGE_WRITE)
		return;
	pending = pending_get(object->ino, object->disk);
	if (was_cached) {
		object_index_set_cached(object->disk, object->ino, false);
		forget_changes(pending);
	}
	if (change == CHANGE_LENGTH) {
		pending->secured = MIN(pending->secured, bytes.first);
		pending->cut_to = MIN(pending->cut_to, bytes.first);
		/* Its home then takes it for vacant, and would never hear of a lost end. */
		pending->is_open &= bytes.first || pending->granted.count;
	}
	if (bytes.first < bytes.end)
		spans_add(&pending->changed, bytes);
	if (change == CHANGE_WRITE && !begin_writing(pending, bytes.first)) {
		pending->unsent_bytes += MIN(bytes.end - bytes.first, BEHIND_BYTES);
		follow_if_due(pending);
	} else {
		pending->nr_owed++;
	}
	pending_put(pending);
}

static int pass_on(struct object *object)
{
	struct pending *pending = find(object->ino, object->disk);
	int err = 0;

	if (!pending)
		return gate_check();
	pending->refs++;
	if (pending->changed.count > MAX_RUNS)
		err = do_round(pending, ROUND_BEHIND);
	else if (pending->nr_paid < pending->nr_owed)
		err = do_round(pending, ROUND_OWED);
	pending_put(pending);
	return err ? err : gate_check();
}

static int64_t lend(struct object *object, struct span bytes)
{
	struct pending *pending = pending_get(object->ino, object->disk);
	int64_t result = bytes.first < pending->secured ? (int64_t)pending->secured : 0;

	if (!result) {
		if (!pending->granted.count)
			timer_cancel(&pending->look);
		spans_add(&pending->granted, bytes);
		pending->nr_owed += begin_writing(pending, bytes.first);
		result = pass_on(object);
	}
	pending_put(pending);
	return result;
}

static int secure(struct object *object)
{
	struct pending *pending;
	int err;

	if (!find(object->ino, object->disk) && (object->fd < 0 || object_index_is_cached(object->disk, object->ino) ||
						 (shipping.whole_link == link_id() && !is_written_anywhere(object))))
		return 0;
	pending = pending_get(object->ino, object->disk);
	err = do_round(pending, ROUND_SECURE);
	pending_put(pending);
	return err;
}

static uint64_t secured_end(const struct object *object)
{
	const struct pending *pending = find(object->ino, object->disk);

	if (!mirror_is_protected() || object_index_is_cached(object->disk, object->ino))
		return 0;
	return pending ? pending->length_there : FILE_MAX_BYTES;
}

/* So that no piece that is under way makes the copy anew. */
static void await_round(uint64_t ino, uint32_t disk)
{
	struct pending *pending = find(ino, disk);

	if (!pending)
		return;
	pending->refs++;
	mutex_lock(&pending->round);
	spans_clear(&pending->granted);
	forget_changes(pending);
	mutex_unlock(&pending->round);
	pending_put(pending);
}

/* A copy that stays harms nothing, since inode numbers are not reused. The next catch-up removes it. */
static void drop(uint32_t disk, const uint64_t *inos, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		object_index_set_cached(disk, inos[i], true);
		await_round(inos[i], disk);
	}
	send_drop(link_id(), disk, inos, count);
}

/* A copy that stayed would have holes where chunks are loaded. */
static int forgo(uint64_t ino, uint32_t disk)
{
	const bool had_copy = object_index_find(disk, ino) || shipping.whole_link != link_id();
	struct object *object;
	int err;

	if (object_index_is_cached(disk, ino))
		return 0;
	err = object_get(ino, disk, true, &object);
	if (err)
		return err;
	if (had_copy) {
		struct pending *pending = pending_get(ino, disk);

		object_index_set_cached(disk, ino, true);
		err = do_round(pending, ROUND_SECURE);
		pending_put(pending);
	}
	object_index_set_cached(disk, ino, !err);
	object_put(object);
	return err;
}

static void ask_room(void)
{
	if (!node_is_quiet(partner_of(job.self, job.nr_nodes)))
		partner_change(link_id(), OP_SECOND_PUT, &(struct rpc){ 0 });
}

void ship_data_start(void)
{
	static const struct second_copy_hooks hooks = {
		changed, pass_on, lend, secure, secured_end, drop, forgo, ask_room,
	};

	second_copy = &hooks;
	rpc_nest(OP_OBJECT_WRITE);
}
