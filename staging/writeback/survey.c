/*
 * Gathers a round's wishes and subjects. All nodes first set a mark, and only then is any asked for its notes. So
 * whatever happened before a change that lies below its node's mark is among the notes, on whichever node.
 */
#include <stdlib.h>
#include <string.h>

#include "fs/proto/names.h"
#include "staging/writeback/round.h"

#define NODE_WIDTH 64
#define SKEW_NS (5 * NS_PER_MS)
/* A removed file that nobody has open goes within a moment. */
#define DYING_LOOKS 6
#define DYING_PAUSE_NS (75 * NS_PER_MS)

struct informant {
	struct round *round;
	struct mark mark;
	int64_t ahead_ns; /* its clock, of ours */
	int err;
};

/* Subjects with one home. */
struct errand_to_home {
	struct subject **subjects;
	size_t count;
};

static int set_mark(void *informants, size_t node)
{
	struct informant *informant = (struct informant *)informants + node;
	const int64_t asked_ns = realtime_ns();

	informant->err = changes_mark((uint32_t)node, &informant->mark);
	if (informant->mark.now_ns < asked_ns)
		informant->ahead_ns = informant->mark.now_ns - asked_ns;
	else
		informant->ahead_ns = MAX(informant->mark.now_ns - realtime_ns(), 0);
	return 0;
}

static struct subject *add_with_ancestors(struct round *round, uint64_t ino)
{
	struct subject *subject = round_subject(round, ino);
	struct shadow name;

	for (size_t known = 0; known != round->subjects_by_ino.count && shadow_of(ino, &name); ino = name.dir) {
		known = round->subjects_by_ino.count;
		round_subject(round, name.dir);
	}
	return subject;
}

struct wish *survey_add_wish(struct round *round, uint64_t dir, const char *name)
{
	const size_t len = strlen(name) + 1;
	struct wish *wish = xcalloc(1, sizeof(*wish) + len);
	struct shadow there;

	memcpy(wish->name, name, len);
	wish->dir = add_with_ancestors(round, dir);
	table_insert(&round->wishes_by_name, &wish->by_name, dir, entry_hash(name));
	list_append(&round->wishes, &wish->link);
	if (shadow_at(dir, name, &there))
		round_subject(round, there.ino);
	return wish;
}

static void to_our_clock(int64_t *time_ns, const struct informant *informant)
{
	if (*time_ns)
		*time_ns -= informant->ahead_ns;
}

static void take_change(void *arg, const struct change *change, const char *name)
{
	const struct informant *informant = arg;
	struct round *round = informant->round;
	struct subject *subject;

	if (change->hash) {
		struct wish *wish = survey_add_wish(round, change->id, name);

		wish->seq = change->seq;
		wish->uncovered = change->moved;
		wish->first_ns = change->first_ns - informant->ahead_ns;
		wish->time_ns = change->last_ns - informant->ahead_ns;
		/* A pinned round is not kept waiting by a name that changes again and again. */
		wish->young = change->seq > informant->mark.seq &&
			      (!round->pinned || change->first_ns >= informant->mark.now_ns);
		wish->target = change->ino ? add_with_ancestors(round, change->ino) : NULL;
		if (wish->target)
			wish->target->named = true;
	} else {
		subject = add_with_ancestors(round, change->id);
		subject->note = *change;
		subject->young = change->seq > informant->mark.seq;
		subject->closed_young = change->closed_ns ? change->closed_seq > informant->mark.seq : subject->young;
		to_our_clock(&subject->note.first_ns, informant);
		to_our_clock(&subject->note.last_ns, informant);
		to_our_clock(&subject->note.first_closed_ns, informant);
		to_our_clock(&subject->note.closed_ns, informant);
		to_our_clock(&subject->note.removed_ns, informant);
	}
	round_share_loop();
}

static int collect(void *informants, size_t node)
{
	struct informant *informant = (struct informant *)informants + node;

	if (!informant->err)
		informant->err = changes_collect((uint32_t)node, informant->round->pinned, take_change, informant);
	return 0;
}

static void ask_nodes(struct round *round)
{
	struct informant *informants = xcalloc(job.nr_nodes, sizeof(*informants));

	round->barrier_ns = round->lasting_barrier_ns = INT64_MAX;
	for (uint32_t node = 0; node < job.nr_nodes; node++) {
		informants[node].round = round;
		if (strcmp(job.nodes[node].host, job.nodes[KEEPER].host) != 0)
			round->slack_ns = SKEW_NS;
	}
	fiber_each(job.nr_nodes, NODE_WIDTH, set_mark, informants);
	fiber_each(job.nr_nodes, NODE_WIDTH, collect, informants);
	for (uint32_t node = 0; node < job.nr_nodes; node++) {
		if (!informants[node].err)
			continue;
		lines_add(&round->troubles, "node %u (%s) does not answer: its changes, and all removals, wait for it",
			  node, job.nodes[node].host);
		round->barrier_ns = round->lasting_barrier_ns = INT64_MIN;
		round->failed = true;
	}
	free(informants);
}

/* New content or attributes go to the names that a file has there already. */
static void add_standing_names(struct round *round, struct subject *subject)
{
	struct edition edition;

	for (struct shadow name = { 0 }; shadow_next_of(subject->ino, &name) && !S_ISDIR(name.type); round_share_loop())
		if (!name_is_hidden(name.name.text) && !round_wish(round, name.dir, name.hash) &&
		    edition_get(name.ino, name.edition, &edition) && !(edition.flags & EDITION_GAPS))
			survey_add_wish(round, name.dir, name.name.text)->target = subject;
}

static int describe_at_home(void *errands, size_t i)
{
	const struct errand_to_home *errand = (const struct errand_to_home *)errands + i;
	struct facts *facts = xcalloc(errand->count, sizeof(*facts));
	uint64_t inos[DESCRIBE_MOST] = { 0 };
	char *names[DESCRIBE_MOST];

	for (size_t j = 0; j < errand->count; j++)
		inos[j] = errand->subjects[j]->ino;
	changes_describe(inos, errand->count, facts, names);
	for (size_t j = 0; j < errand->count; j++) {
		struct subject *subject = errand->subjects[j];

		subject->facts = facts[j];
		subject->described = true;
		free(subject->name);
		subject->name = S_ISDIR(facts[j].attr.mode) ? names[j] : NULL;
		if (!subject->name)
			free(names[j]);
	}
	free(facts);
	fiber_yield();
	return 0;
}

static int by_ino(const void *a, const void *b)
{
	return (subject_at(a)->ino > subject_at(b)->ino) - (subject_at(a)->ino < subject_at(b)->ino);
}

void survey_describe(struct subject **subjects, size_t count)
{
	struct subject **sorted = xcalloc(count + 1, sizeof(struct subject *));
	struct errand_to_home *errands = xcalloc(count + 1, sizeof(*errands));
	size_t nr_errands = 0;

	if (count)
		memcpy(sorted, subjects, count * sizeof(struct subject *));
	round_sort(sorted, count, sizeof(struct subject *), by_ino);
	for (size_t i = 0; i < count; i++) {
		if (!i || ino_node(sorted[i]->ino) != ino_node(sorted[i - 1]->ino) ||
		    errands[nr_errands - 1].count == DESCRIBE_MOST)
			errands[nr_errands++].subjects = &sorted[i];
		errands[nr_errands - 1].count++;
	}
	fiber_each(nr_errands, NODE_WIDTH, describe_at_home, errands);
	free(errands);
	free(sorted);
}

/* In an array that the caller frees. */
static struct subject **take_undescribed(struct round *round, size_t *count)
{
	const struct list *at = round->last_described ? &round->last_described->link : &round->subjects;
	struct subject **subjects = NULL;

	for (*count = 0; at->next && at->next != &round->subjects; at = at->next) {
		round->last_described = container_of(at->next, struct subject, link);
		subjects = array_grow(subjects, *count, sizeof(struct subject *));
		if (!round->last_described->described)
			subjects[(*count)++] = round->last_described;
	}
	return subjects;
}

void survey_describe_new(struct round *round)
{
	for (size_t count = 1; count;) {
		struct subject **subjects = take_undescribed(round, &count);

		survey_describe(subjects, count);
		for (size_t i = 0; i < count; i++) {
			const struct attr *attr = &subjects[i]->facts.attr;

			subjects[i]->alive = attr->nlink || (round->pinned && subjects[i]->named && attr->ino);
			if (S_ISDIR(attr->mode) && subjects[i]->alive)
				add_with_ancestors(round, attr->parent);
			round_share_loop();
		}
		free(subjects);
	}
}

static bool is_dying(const struct subject *subject)
{
	struct shadow name;

	return S_ISREG(subject->facts.attr.mode) && !subject->alive && !subject->facts.is_open &&
	       shadow_of(subject->ino, &name);
}

/* An open that raced the removal may still come, and read. Waiting that out spares hiding the file. */
static void await_the_dying(struct round *round)
{
	for (size_t looks = 0, count = 1; looks < DYING_LOOKS && count && !pace.wants_room; looks++) {
		struct subject **dying = round_pick(round, is_dying, NULL, &count);

		if (count)
			fiber_sleep(DYING_PAUSE_NS);
		survey_describe(dying, count);
		free(dying);
	}
}

static void gather(struct round *round)
{
	ask_nodes(round);
	round_subject(round, ROOT_INO);
	for (uint64_t dir = 0; dirs_next_disturbed(&dir); round_share_loop())
		add_with_ancestors(round, dir)->disturbed = true;
	for (struct shadow name = { 0 }; shadow_next_hidden(&name); round_share_loop()) {
		add_with_ancestors(round, name.dir);
		round_subject(round, name.ino);
	}
	round_for_each_subject(subject, round) if (subject->note.seq || subject->named)
		add_standing_names(round, subject);
	survey_describe_new(round);
	await_the_dying(round);
	survey_judge(round);
}

void survey_take(struct round *round)
{
	gather(round);
	if (!excluded_renote(round))
		return;
	round_free(round);
	round->nr_chained = 0;
	round->failed = round->again = false;
	gather(round);
	round->widened = excluded_renote(round);
	round->again |= round->widened;
}
