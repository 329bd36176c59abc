#include "staging/writeback/watch_budget.h"

#include <stdlib.h>

#include "fs/base/clock.h"
#include "fs/proto/names.h"
#include "staging/writeback/changelog.h"

#define PERIOD_NS (2 * NS_PER_S)
#define MOST_THINGS 8192
/* What a look costs its ration, and how many may be taken in advance where many things share that, or few. */
#define LOOK_NS (NS_PER_S / 4)
#define CROWDED_BURST 4
#define BURST 64
/* What has been refused for so long goes ahead of the crowd. */
#define STARVED_NS (4 * NS_PER_S)

int64_t watch_period_ns(void)
{
	static int64_t period_ns = INT64_MIN;

	if (period_ns == INT64_MIN) {
		const char *ms = getenv("STAGEFS_TEST_WATCH_MS");

		period_ns = ms ? strtoll(ms, NULL, 10) * NS_PER_MS : PERIOD_NS;
	}
	return period_ns;
}

static uint64_t key_of(const struct backing_use *use)
{
	return use->kind == USE_ABSENT ? place_of(use->dir, use->name) : use->kind == USE_LISTING ? use->dir : use->ino;
}

struct watched *watch_budget_find(const struct watch_budget *budget, const struct backing_use *use)
{
	return table_find(&budget->things, key_of(use), use->kind, struct watched, by_key);
}

static void leave(struct watch_budget *budget, struct watched *thing)
{
	list_remove(&thing->by_age);
	budget->counts[thing->is_repeated]--;
	thing->rations[thing->is_repeated].nr_things--;
}

static void enter(struct watch_budget *budget, struct watched *thing, bool is_repeated)
{
	list_for_each(oldest, &budget->by_age[is_repeated], struct watched, by_age) {
		if (budget->counts[is_repeated] < MOST_THINGS)
			break;
		if (oldest->nr_users)
			continue;
		leave(budget, oldest);
		table_remove(&budget->things, &oldest->by_key);
		free(oldest);
	}
	thing->is_repeated = is_repeated;
	list_append(&budget->by_age[is_repeated], &thing->by_age);
	budget->counts[is_repeated]++;
	thing->rations[is_repeated].nr_things++;
}

static struct watched *add(struct watch_budget *budget, const struct backing_use *use)
{
	const size_t group = use->dir == ROOT_INO ? 0 : 1 + table_hash(use->dir, 0) % (WATCH_GROUPS - 1);
	struct watched *thing = xcalloc(1, sizeof(*thing));

	thing->rations = budget->rations[use->kind][group];
	thing->due_ns = monotonic_ns() + watch_period_ns();
	enter(budget, thing, false);
	table_insert(&budget->things, &thing->by_key, key_of(use), use->kind);
	return thing;
}

void watch_budget_note(struct watch_budget *budget, const struct backing_use *use)
{
	struct watched *thing = watch_budget_find(budget, use);

	if (thing)
		thing->due_ns = MAX(thing->due_ns, monotonic_ns() + watch_period_ns());
	else
		add(budget, use);
}

static enum verdict take_look(struct watched *thing, uint32_t nr_sharers, int64_t now)
{
	struct ration *ration = &thing->rations[thing->is_repeated];
	const int64_t ahead_ns = MAX(ration->spent_until_ns - now, 0);
	const bool is_crowded = thing->rations[0].nr_things + thing->rations[1].nr_things > BURST;
	const bool is_starved = thing->refused_ns && thing->refused_ns + STARVED_NS < now;

	if (watch_period_ns() &&
	    ahead_ns >= ((is_crowded || nr_sharers > 1) && !is_starved ? CROWDED_BURST : BURST) * LOOK_NS) {
		thing->refused_ns = thing->refused_ns ? thing->refused_ns : now;
		return LOOK_NOT;
	}
	ration->spent_until_ns = now + ahead_ns + nr_sharers * LOOK_NS;
	thing->refused_ns = 0;
	thing->due_ns = now + watch_period_ns();
	return is_crowded && ahead_ns > 2 * LOOK_NS && watch_period_ns() ? LOOK_LATER : LOOK_NOW;
}

enum verdict watch_budget_ask(struct watch_budget *budget, const struct backing_use *use, struct watched **thing)
{
	const int64_t now = monotonic_ns();
	bool is_shared;

	*thing = watch_budget_find(budget, use);
	if (!*thing) {
		*thing = add(budget, use);
	} else if (now < (*thing)->due_ns || (*thing)->began_ns) {
		return LOOK_NOT;
	} else {
		(*thing)->refused_ns = (*thing)->is_repeated ? (*thing)->refused_ns : 0;
		leave(budget, *thing);
		enter(budget, *thing, true);
	}
	/* All nodes make files in a split directory, and miss each name once beforehand. */
	is_shared =
		budget->is_one_of_many && use->kind == USE_ABSENT && !(*thing)->is_repeated && dir_is_split(use->dir);
	return take_look(*thing, is_shared ? job.nr_nodes : 1, now);
}
