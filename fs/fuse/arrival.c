#include "fs/fuse/arrival.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/clock.h"
#include "fs/base/proc.h"
#include "fs/base/table.h"
#include "fs/client/lookup.h"
#include "fs/fuse/inode_table.h"
#include "fs/fuse/notify.h"
#include "fs/fuse/outbox.h"
#include "fs/loop/loop.h"
#include "fs/proto/timing.h"

/* Recalls allow KERNEL_NAME_NS beyond a timeout. Half of that is for the thread, and the rest for the kernel's tick. */
#define ON_TIME_NS (KERNEL_NAME_NS / 2)
#define LOOK_NS (ON_TIME_NS / 6)
#define KEEP_NS (ON_TIME_NS / 3)
#define EAGER_LOOK_NS (NS_PER_MS / 2)
/* Far more CPU time than it takes to take in a reply, and to drop each page of a file whose size or time is new. */
#define ENOUGH_NS (5 * NS_PER_MS)
#define BYTES_PER_NS 4
#define NR_BUCKETS 1024

enum stage {
	UNDER_WAY,
	WAITS_FOR_PAGE, /* as UNDER_WAY, but it has taken the file's attributes */
	ARRIVED,
};

struct reply {
	struct table_link by_thread; /* until it has arrived */
	struct list link;	     /* in `under_way`, as long */
	struct timer lingering;	     /* then, if it was late, until its names have expired */
	struct list items;
	unsigned int refs;
	uint32_t opcode;
	enum stage stage;
	bool is_late;
	int64_t due_ns, next_look_ns, arrived_ns;
	int64_t ran_ns;	  /* by the thread, at the first look; 0 before */
	int64_t doubt_ns; /* when it was first found asleep in the kernel or hidden, by awake_ns() */
};

/* What a reply says of one inode, or of one absent name. */
struct item {
	struct list link, by_name, by_dir; /* the last only if the reply is late */
	struct list *namesakes;
	struct reply *reply;
	uint64_t dir_id, node_id; /* the first is 0 for attributes alone, and the second for an absent name */
	int64_t name_for_ns;
	int64_t lapse_ns;	 /* when the first of its timeouts should end */
	bool has_name, has_attr; /* that the kernel may keep */
	bool is_dropping;
	char name[];
};

static struct table threads;
static struct list under_way;
static struct timer next_look;
static struct list by_name[NR_BUCKETS], by_dir[NR_BUCKETS];
static struct waitq changed;
static bool drops_overtake;
static unsigned long late_every; /* for the tests: one in so many replies counts as late */

void arrival_start(struct features features)
{
	const char *every = getenv("STAGEFS_TEST_LATE_EVERY");

	late_every = every ? strtoul(every, NULL, 10) : 0;
	drops_overtake = features.drops_overtake;
}

static void put(struct reply *reply)
{
	if (--reply->refs)
		return;
	list_for_each(item, &reply->items, struct item, link) {
		list_remove(&item->by_name);
		list_remove(&item->by_dir);
		free(item);
	}
	free(reply);
}

static void on_lingered(struct timer *timer)
{
	put(container_of(timer, struct reply, lingering));
}

static struct list *late_in(uint64_t dir_id)
{
	return &by_dir[table_hash(dir_id, 0) % NR_BUCKETS];
}

static struct list *namesakes(uint64_t dir_id, const char *name)
{
	return &by_name[table_hash(dir_id, entry_hash(name)) % NR_BUCKETS];
}

static bool is_at(const struct item *item, uint64_t dir_id, const char *name)
{
	return item->dir_id == dir_id && !strcmp(item->name, name);
}

static int64_t name_ends_ns(const struct item *item)
{
	const struct reply *reply = item->reply;

	if (!item->has_name)
		return 0;
	return reply->stage == ARRIVED ? reply->arrived_ns + item->name_for_ns + ON_TIME_NS : NO_DEADLINE;
}

static bool is_live(const struct item *item)
{
	return item->has_attr || name_ends_ns(item) > monotonic_ns();
}

static struct item *add_item(struct reply *reply, const struct item *model, uint64_t dir_id, const char *name)
{
	const size_t bytes = strlen(name) + 1;
	struct item *item = xmalloc(sizeof(*item) + bytes);

	*item = (struct item){ .reply = reply,
			       .dir_id = dir_id,
			       .node_id = model->node_id,
			       .name_for_ns = model->name_for_ns,
			       .lapse_ns = model->lapse_ns,
			       .has_name = model->name_for_ns != 0,
			       .has_attr = model->has_attr };
	memcpy(item->name, name, bytes);
	list_append(&reply->items, &item->link);
	if (dir_id) {
		item->namesakes = namesakes(dir_id, name);
		list_append(item->namesakes, &item->by_name);
	}
	return item;
}

/* The kernel has put another inode in the place of what it was told earlier. */
static void supersede(const struct item *newer)
{
	if (!list_linked(&newer->by_name))
		return;
	list_for_each(older, newer->namesakes, struct item, by_name) {
		if (older == newer)
			return;
		if (older->node_id != newer->node_id && is_at(older, newer->dir_id, newer->name)) {
			older->has_name = false;
			waitq_wake_all(&changed);
		}
	}
}

/* Late replies */

/* Whether the kernel throws the reply's attributes away if their inode has been dropped meanwhile. */
static bool can_overtake(const struct reply *reply)
{
	return drops_overtake && reply->opcode != FUSE_CREATE;
}

static void mark_late(struct reply *reply);

static void guard_directory(struct item *item)
{
	list_append(late_in(item->dir_id), &item->by_dir);
	device_drop_inode(item->dir_id, -1, 0);
	if (drops_overtake)
		return;
	/* Attributes of the directory that are under way would undo the drop, so it is repeated when they arrive. */
	list_for_each(reply, &under_way, struct reply, link) {
		const struct item *first = list_first(&reply->items, struct item, link);

		if (first && first->has_attr && first->node_id == item->dir_id)
			mark_late(reply);
	}
}

/* May wait for an inode that the kernel is setting up. */
static bool overtake(struct item *item)
{
	int err;

	blocking_begin(BLOCKING_BRIEF);
	err = device_drop_inode(item->node_id, -1, 0);
	blocking_end();
	item->has_attr &= err != 0;
	waitq_wake_all(&changed);
	return !err;
}

/*
 * A thread that has a descriptor of the inode needs no directory. With O_PATH it does not even ask us to open it, so
 * the inode is brought into the kernel, where it can be dropped.
 */
static void overtake_attrs(void *arg)
{
	struct reply *reply = arg;

	for (struct item *item = list_first(&reply->items, struct item, link); item;
	     item = list_next(&reply->items, item, struct item, link))
		if (item->has_attr && !overtake(item) && item->has_attr && reply->opcode == FUSE_LOOKUP &&
		    notify_look_at_inode(item->node_id, 0, awake_ns() + NOTIFY_LOOK_NS, &(uint64_t){ 0 }))
			overtake(item);
	put(reply);
}

/* What cannot be overtaken stays leased, so that a change recalls it, and waits in arrival_drop_attr(). */
static void keep_leases(void *arg)
{
	struct reply *reply = arg;

	for (; reply->stage != ARRIVED; fiber_sleep(KEEP_NS))
		list_for_each(item, &reply->items, struct item, link)
			if (item->has_attr)
				vfs_getattr(ino_of(item->node_id), &(struct found){ 0 });
	put(reply);
}

static void mark_late(struct reply *reply)
{
	if (reply->is_late)
		return;
	reply->is_late = true;
	list_for_each(item, &reply->items, struct item, link)
		if (item->dir_id)
			guard_directory(item);
	if (reply->stage == ARRIVED)
		return;
	reply->refs++;
	fiber_spawn(can_overtake(reply) ? overtake_attrs : keep_leases, reply);
}

/* Following the thread */

/* The kernel has taken them. */
static void settle_attrs(struct reply *reply)
{
	list_for_each(item, &reply->items, struct item, link) {
		if (reply->is_late && item->has_attr)
			device_drop_inode(item->node_id, -1, 0);
		item->has_attr = false;
	}
	if (reply->is_late)
		waitq_wake_all(&changed);
}

static void arrive(struct reply *reply)
{
	int64_t ends_ns = 0;

	reply->stage = ARRIVED;
	reply->arrived_ns = monotonic_ns();
	table_remove(&threads, &reply->by_thread);
	list_remove(&reply->link);
	if (reply->arrived_ns > reply->due_ns)
		mark_late(reply);
	settle_attrs(reply);
	list_for_each(item, &reply->items, struct item, link) {
		supersede(item);
		ends_ns = MAX(ends_ns, name_ends_ns(item));
	}
	if (reply->is_late && ends_ns)
		timer_set(&reply->lingering, ends_ns, on_lingered);
	else
		put(reply);
}

static int64_t enough_ns(const struct reply *reply)
{
	uint64_t bytes = 0;

	list_for_each(item, &reply->items, struct item, link)
		if (known_pages(item->node_id) && known_pages(item->node_id)->exist)
			bytes += MIN(known_size(item->node_id)->most_bytes, BYTES_PER_NS * NS_PER_S);
	return ENOUGH_NS + (int64_t)(bytes / BYTES_PER_NS);
}

/* Whoever waits for a thread that has in truth moved on may be what it waits for. So no guess holds for ever. */
static enum stage guess(struct reply *reply, enum stage stage, int64_t patience_ns)
{
	reply->doubt_ns = reply->doubt_ns ? reply->doubt_ns : awake_ns();
	return awake_ns() - reply->doubt_ns < patience_ns ? stage : ARRIVED;
}

/*
 * On its way, a thread can sleep only for a page, an inode, memory, or another's lookup of a name in its listing. Any
 * other sleep is in a later step, and may be for a lock whose holder waits in arrival_check_directory().
 */
static enum stage stage_of_sleeper(struct reply *reply, pid_t thread)
{
	static const struct {
		const char *word;
		enum stage stage;
	} sleeps[] = {
		{ "reclaim", UNDER_WAY },	   { "congest", UNDER_WAY },	   { "shrink", UNDER_WAY },
		{ "d_alloc_parallel", UNDER_WAY }, { "d_wait_lookup", UNDER_WAY }, { "page", WAITS_FOR_PAGE },
		{ "folio", WAITS_FOR_PAGE },	   { "inode", UNDER_WAY },	   { "iget", UNDER_WAY },
	};
	char function[128];

	proc_read(thread, "wchan", function, sizeof(function));
	for (size_t i = 0; i < ARRAY_SIZE(sleeps); i++)
		if (strstr(function, sleeps[i].word))
			return guess(reply, sleeps[i].stage, job.timeout_ns);
	/* It has just been woken. */
	if (proc_state(thread) == 'R')
		return UNDER_WAY;
	/* Before Linux 5.16, a kernel without frame pointers mostly names no function. */
	return !*function || !strcmp(function, "0") ? guess(reply, WAITS_FOR_PAGE, LEASE_NS) : ARRIVED;
}

/* A signal stops or freezes a thread only on its way out of the kernel. */
static enum stage find_stage(struct reply *reply)
{
	const pid_t thread = (pid_t)reply->by_thread.key;
	const char state = proc_state(thread);
	int64_t ran_ns;

	if (state == 'D')
		return stage_of_sleeper(reply, thread);
	/* With hidepid, a thread that cannot be traced is refused, or seems to have gone. */
	if (state == PROC_UNKNOWN || state == PROC_GONE)
		return kill(thread, 0) && errno == ESRCH ? ARRIVED : guess(reply, UNDER_WAY, LEASE_NS);
	if (state != 'R')
		return ARRIVED;
	/* A kernel that does not count shows 0, or no file. */
	ran_ns = proc_ran_ns(thread);
	if (ran_ns <= 0)
		return ARRIVED;
	if (!reply->ran_ns)
		reply->ran_ns = ran_ns;
	return ran_ns - reply->ran_ns < enough_ns(reply) ? UNDER_WAY : ARRIVED;
}

/* Looks come closest together when the reply is about to be late. One that has no timeout never is. */
static int64_t pause_ns(int64_t left_ns)
{
	return MAX(left_ns > 0 ? MIN(left_ns / 2, LEASE_NS / 16) : MIN(-left_ns / 2, ON_TIME_NS), LOOK_NS);
}

/* May free the reply. */
static void look(struct reply *reply)
{
	int64_t now;

	outbox_flush();
	reply->stage = find_stage(reply);
	now = monotonic_ns();
	reply->next_look_ns = now + pause_ns(reply->due_ns - now);
	if (reply->stage == ARRIVED) {
		arrive(reply);
		return;
	}
	if (now > reply->due_ns)
		mark_late(reply);
	/* A drop of attributes must not wait for a page. */
	if (reply->stage == WAITS_FOR_PAGE && reply->opcode != FUSE_READDIRPLUS)
		settle_attrs(reply);
}

static void look_around(struct timer *timer)
{
	const int64_t now = monotonic_ns();
	int64_t next_ns = NO_DEADLINE;

	list_for_each(reply, &under_way, struct reply, link)
		if (reply->next_look_ns <= now)
			look(reply);
	list_for_each(reply, &under_way, struct reply, link)
		next_ns = MIN(next_ns, reply->next_look_ns);
	if (next_ns != NO_DEADLINE)
		timer_set(timer, MAX(next_ns, now + LOOK_NS), look_around);
}

/*
 * A look costs as much as several requests, and most threads soon ask again. But where no drop overtakes, a recall
 * waits for the thread, which takes two looks if it computes.
 */
static void plan_first_look(struct reply *reply, int64_t began_ns, int64_t on_time_ns)
{
	reply->next_look_ns = MIN(reply->next_look_ns, began_ns + (can_overtake(reply) ? on_time_ns : ON_TIME_NS) / 4);
	if (!timer_is_set(&next_look) || next_look.deadline_ns > reply->next_look_ns + LOOK_NS)
		timer_set(&next_look, reply->next_look_ns, look_around);
}

void arrival_catch_up(void)
{
	const int64_t now = monotonic_ns();

	list_for_each(reply, &under_way, struct reply, link)
		if (now > reply->due_ns)
			mark_late(reply);
}

/* These are sent in the background, or in the midst of taking in a reply. */
static bool proves_nothing(uint32_t opcode)
{
	return opcode == FUSE_READ || opcode == FUSE_WRITE || opcode == FUSE_RELEASE || opcode == FUSE_RELEASEDIR ||
	       opcode == FUSE_GETXATTR;
}

void arrival_note_request(const struct fuse_request *request)
{
	struct reply *reply = table_find(&threads, (uint64_t)request->pid, 0, struct reply, by_thread);

	if (reply && !proves_nothing(request->opcode))
		arrive(reply);
}

/* Replies */

static struct reply *reply_to(const struct fuse_request *request)
{
	static unsigned long nr_replies;
	struct reply *reply = table_find(&threads, (uint64_t)request->pid, 0, struct reply, by_thread);

	if (reply)
		return reply;
	reply = xmalloc(sizeof(*reply));
	*reply = (struct reply){
		.refs = 1, .opcode = request->opcode, .due_ns = NO_DEADLINE, .next_look_ns = NO_DEADLINE
	};
	if (late_every && ++nr_replies % late_every == 0)
		reply->due_ns = 0;
	table_insert(&threads, &reply->by_thread, (uint64_t)request->pid, 0);
	list_append(&under_way, &reply->link);
	return reply;
}

static struct item *expect(const struct fuse_request *request, struct item model, const char *name, int64_t attr_for_ns,
			   int64_t began_ns)
{
	const int64_t for_ns =
		MIN(model.name_for_ns ? model.name_for_ns : attr_for_ns, attr_for_ns ? attr_for_ns : model.name_for_ns);
	const int64_t on_time_ns = ON_TIME_NS + MAX(for_ns - KERNEL_NAME_NS, 0) / LATENESS_DIVISOR;
	struct reply *reply = reply_to(request);

	model.has_attr = attr_for_ns != 0;
	model.lapse_ns = began_ns + for_ns;
	if (for_ns)
		reply->due_ns = MIN(reply->due_ns, began_ns + on_time_ns);
	plan_first_look(reply, began_ns, on_time_ns);
	return add_item(reply, &model, model.dir_id, name);
}

/* The kernel moves its record of a name, and the thread that was asking about it will set the timeout there. */
static void follow(const struct item *item, uint64_t dir_id, const char *name, int64_t lapse_ns)
{
	struct item *copy = add_item(item->reply, item, dir_id, name);

	copy->lapse_ns = lapse_ns;
	if (item->reply->is_late)
		guard_directory(copy);
}

/* A lookup moves a directory that it finds in a new place, whose lease is another. */
static void follow_directory(uint64_t node_id, uint64_t dir_id, const char *name)
{
	list_for_each(reply, &under_way, struct reply, link) {
		const struct item *first = list_first(&reply->items, struct item, link);

		if (first && first->node_id == node_id && first->name_for_ns &&
		    !(first->has_name && is_at(first, dir_id, name))) {
			mark_late(reply);
			follow(first, dir_id, name, 0);
		}
	}
}

static int64_t to_ns(uint64_t sec, uint32_t nsec)
{
	return (int64_t)sec * NS_PER_S + nsec;
}

void arrival_expect_entry(const struct fuse_request *request, const char *name, struct fuse_entry_out *entry,
			  int64_t began_ns)
{
	const struct item model = { .dir_id = request->node_id,
				    .node_id = entry->nodeid,
				    .name_for_ns = to_ns(entry->entry_valid, entry->entry_valid_nsec) };
	const int64_t attr_for_ns = to_ns(entry->attr_valid, entry->attr_valid_nsec);
	const struct item *item;

	if (S_ISDIR(entry->attr.mode))
		follow_directory(entry->nodeid, request->node_id, name);
	if (!request->pid) {
		entry->entry_valid = entry->attr_valid = entry->entry_valid_nsec = entry->attr_valid_nsec = 0;
	} else if (!request->abandoned &&
		   (model.name_for_ns || attr_for_ns || !list_empty(namesakes(request->node_id, name)))) {
		item = expect(request, model, name, attr_for_ns, began_ns);
		/* The kernel makes a name under the directory's lock, in the very record that said it was absent. */
		if (request->changed_id)
			supersede(item);
	}
}

void arrival_expect_attr(const struct fuse_request *request, struct fuse_attr_out *attr, int64_t began_ns)
{
	const int64_t for_ns = to_ns(attr->attr_valid, attr->attr_valid_nsec);

	if (!request->pid)
		attr->attr_valid = attr->attr_valid_nsec = 0;
	else if (for_ns && !request->abandoned)
		expect(request, (struct item){ .node_id = request->node_id }, "", for_ns, began_ns);
}

/* Takes the items of that name out of their bucket, and puts them in `taken`. */
static void take_namesakes(uint64_t dir_id, const char *name, struct list *taken)
{
	list_for_each(item, namesakes(dir_id, name), struct item, by_name) {
		if (is_at(item, dir_id, name)) {
			list_remove(&item->by_name);
			list_append(taken, &item->by_name);
		}
	}
}

/* With no `name`, they are only forgotten. */
static void move_namesakes(struct list *taken, uint64_t dir_id, const char *name)
{
	list_for_each(item, taken, struct item, by_name) {
		list_remove(&item->by_name);
		if (name && item->node_id && is_live(item))
			follow(item, dir_id, name, item->lapse_ns);
		item->has_name = false;
		waitq_wake_all(&changed);
	}
}

void arrival_renamed(uint64_t dir_id, const char *name, uint64_t new_dir_id, const char *new_name, bool exchange)
{
	struct list moved = { 0 }, replaced = { 0 };

	take_namesakes(dir_id, name, &moved);
	take_namesakes(new_dir_id, new_name, &replaced);
	move_namesakes(&moved, new_dir_id, new_name);
	move_namesakes(&replaced, dir_id, exchange ? name : NULL);
}

void arrival_removed(uint64_t dir_id, const char *name)
{
	struct list removed = { 0 };

	take_namesakes(dir_id, name, &removed);
	move_namesakes(&removed, 0, NULL);
}

/* Guarding a directory */

int64_t arrival_cache_until_ns(uint64_t node_id, int64_t until_ns)
{
	list_for_each(item, late_in(node_id), struct item, by_dir)
		if (item->dir_id == node_id && is_live(item))
			until_ns = MIN(until_ns, item->lapse_ns);
	return until_ns;
}

static bool is_still_true(const struct item *item)
{
	struct lookup_rep entry;
	const int err = find_entry(ino_of(item->dir_id), item->name, &entry);

	return err ? err == -ENOENT && !item->node_id : entry.ino == ino_of(item->node_id);
}

static void drop_name(void *arg)
{
	struct item *item = arg;

	notify_drop_entry(item->dir_id, item->name, NO_DEADLINE);
	item->has_name = false;
	waitq_wake_all(&changed);
	put(item->reply);
}

/* The drop needs the directory's lock, which the caller may hold. Then the name is outwaited. */
static void check_item(struct item *item)
{
	while (item->has_attr)
		waitq_wait(&changed, NO_DEADLINE);
	if (!is_live(item) || is_still_true(item))
		return;
	if (is_live(item) && !item->is_dropping) {
		item->is_dropping = true;
		item->reply->refs++;
		fiber_spawn(drop_name, item);
	}
	while (is_live(item))
		waitq_wait(&changed, name_ends_ns(item));
}

void arrival_check_directory(uint64_t node_id)
{
	struct list *late = late_in(node_id);
	struct item *item = list_first(late, struct item, by_dir);

	if (item)
		item->reply->refs++;
	while (item) {
		struct reply *held = item->reply;

		if (item->dir_id == node_id && item->lapse_ns <= monotonic_ns())
			check_item(item);
		item = list_next(late, item, struct item, by_dir);
		if (item)
			item->reply->refs++;
		put(held);
	}
}

static struct reply *find_awaited(uint64_t ino, bool all)
{
	list_for_each(reply, &under_way, struct reply, link) {
		if (!reply->is_late && !all)
			continue;
		list_for_each(item, &reply->items, struct item, link)
			if (item->has_attr && ino_of(item->node_id) == ino)
				return reply;
	}
	return NULL;
}

/* Returns once no late reply can leave attributes of the inode in the kernel; with `all`, no reply at all. */
static void await_attr(uint64_t ino, bool all)
{
	struct reply *reply;

	arrival_catch_up();
	while ((reply = find_awaited(ino, all))) {
		look(reply);
		if (find_awaited(ino, all))
			waitq_wait(&changed, monotonic_ns() + EAGER_LOOK_NS);
	}
}

/* The creator holds the directory's lock until it has taken in our reply. No name can be "/". */
static void await_creator(uint64_t ino)
{
	int64_t until_ns;
	const uint64_t dir = inode_table_created_in(ino, &until_ns);

	if (!dir)
		return;
	if (until_ns <= monotonic_ns() || !notify_drop_name(dir, "/", until_ns))
		await_attr(ino, true);
	inode_table_arrived(ino);
}

void arrival_drop_attr(uint64_t ino)
{
	await_creator(ino);
	if (!drops_overtake)
		await_attr(ino, true);
	notify_drop_attr(ino);
	await_attr(ino, false);
}
