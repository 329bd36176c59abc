/*
 * The table of files is a cache of small sets. A new file takes the slot of the least busy one in its set, and starts
 * with that one's weight (the "space saving" rule), so a file that is busy in the long run gets a slot and keeps it,
 * however many others pass. Its counts are those since it got the slot, and so are never too high.
 */
#include "fs/cluster/counters.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/table.h"

#define SET_FILES 8
/* A call to the daemon takes about as long as moving this much. */
#define CALL_WEIGHT_BYTES (32 * KIB)
#define NR_REMOVED_DIRECTORIES 256

struct last_name {
	uint64_t ino, parent;
	char *name;
};

static struct counters counters = { .step_ns = FIRST_STEP_NS };

static struct {
	struct timeline_step *step; /* the current one */
	int64_t step_end_ns;
	struct file_counts files[NR_COUNTED_FILES];
	struct file_counts *last_file;
	struct last_name file_names[NR_COUNTED_FILES], directory_names[NR_REMOVED_DIRECTORIES];
	uint64_t nr_removed_directories;
} state;

void counters_start(void)
{
	counters.started_ns = monotonic_ns();
}

static void double_steps(void)
{
	for (size_t i = 0; i < NR_TIMELINE_STEPS / 2; i++) {
		const struct timeline_step a = counters.timeline[2 * i], b = counters.timeline[2 * i + 1];

		counters.timeline[i] = (struct timeline_step){ { a.bytes[0] + b.bytes[0], a.bytes[1] + b.bytes[1] },
							       a.staged_bytes + b.staged_bytes,
							       a.calls + b.calls };
	}
	memset(counters.timeline + NR_TIMELINE_STEPS / 2, 0, sizeof(counters.timeline) / 2);
	counters.step_ns *= 2;
}

static void find_step(int64_t now_ns)
{
	int64_t index;

	while ((index = (now_ns - counters.started_ns) / counters.step_ns) >= NR_TIMELINE_STEPS)
		double_steps();
	state.step = &counters.timeline[index];
	state.step_end_ns = counters.started_ns + (index + 1) * counters.step_ns;
}

static inline struct timeline_step *step_at(int64_t now_ns)
{
	if (now_ns >= state.step_end_ns)
		find_step(now_ns);
	return state.step;
}

static struct file_counts *set_of(uint64_t ino)
{
	return &state.files[table_hash(ino, 0) % (NR_COUNTED_FILES / SET_FILES) * SET_FILES];
}

const struct file_counts *counters_file(uint64_t ino)
{
	const struct file_counts *set = set_of(ino);

	for (size_t i = 0; ino && i < SET_FILES; i++)
		if (set[i].ino == ino)
			return &set[i];
	return NULL;
}

static struct file_counts *find_slot(uint64_t ino)
{
	struct file_counts *set = set_of(ino), *least = set;

	for (size_t i = 0; i < SET_FILES; i++) {
		if (set[i].ino == ino)
			return &set[i];
		if (set[i].weight < least->weight)
			least = &set[i];
	}
	counters.files_dropped += least->ino != 0;
	*least = (struct file_counts){ .ino = ino, .weight = least->weight };
	return least;
}

static inline struct file_counts *use_file(uint64_t ino, uint64_t bytes)
{
	if (!state.last_file || state.last_file->ino != ino)
		state.last_file = find_slot(ino);
	state.last_file->weight += bytes + CALL_WEIGHT_BYTES;
	return state.last_file;
}

uint64_t file_counts_weight(const struct file_counts *file)
{
	return file->bytes[0] + file->bytes[1] + (file->calls + file->opens) * CALL_WEIGHT_BYTES;
}

void counters_call(enum call_kind kind, int64_t began_ns)
{
	int64_t now_ns = monotonic_ns();

	counters.calls[kind].calls++;
	counters.calls[kind].ns += (uint64_t)(now_ns - began_ns);
	step_at(now_ns)->calls++;
}

void counters_data(uint64_t ino, bool write, int64_t result, int64_t began_ns)
{
	const int64_t now_ns = monotonic_ns();
	const uint64_t bytes = (uint64_t)MAX(result, 0), ns = (uint64_t)(now_ns - began_ns);
	struct data_counts *data = &counters.data[write];
	struct timeline_step *step = step_at(now_ns);
	struct file_counts *file = use_file(ino, bytes);

	data->calls++;
	data->ns += ns;
	data->bytes += bytes;
	data->sizes[bytes ? MIN(64 - __builtin_clzll(bytes), NR_SIZE_CLASSES - 1) : 0]++;
	step->calls++;
	step->bytes[write] += bytes;
	file->calls++;
	file->ns += ns;
	file->bytes[write] += bytes;
}

void counters_opened(uint64_t ino, bool write, bool passthrough)
{
	struct file_counts *file = use_file(ino, 0);

	counters.opens++;
	counters.passthrough_opens[write] += passthrough;
	file->opens++;
	file->passthrough_opens += passthrough;
}

void counters_granted(bool write)
{
	counters.grants[write]++;
}

void counters_preload(uint64_t ino, bool write, uint64_t calls, uint64_t bytes)
{
	struct file_counts *file = ino ? use_file(ino, bytes) : &(struct file_counts){ 0 };

	counters.preload_calls[write] += calls;
	counters.preload_bytes[write] += bytes;
	step_at(monotonic_ns())->bytes[write] += bytes;
	file->bytes[write] += bytes;
	file->preload_bytes += bytes;
}

void counters_preload_uncounted(void)
{
	counters.preload_uncounted++;
}

void counters_passthrough(uint64_t ino, uint64_t bytes)
{
	counters.passthrough_bytes += bytes;
	step_at(monotonic_ns())->bytes[true] += bytes;
	use_file(ino, bytes)->bytes[true] += bytes;
}

void counters_piece(bool from_kernel, bool write, bool remote, int64_t result)
{
	struct reach_counts *reach = from_kernel ? &counters.mount[write] : &counters.staging[write];

	if (result <= 0)
		return;
	*(remote ? &reach->remote : &reach->local) += (uint64_t)result;
	if (!from_kernel)
		step_at(monotonic_ns())->staged_bytes += (uint64_t)result;
}

void counters_served(bool write, int64_t result)
{
	counters.served_bytes[write] += (uint64_t)MAX(result, 0);
}

void counters_removed(uint64_t ino, bool is_directory, uint64_t parent, const char *name)
{
	const struct file_counts *file = counters_file(ino);
	struct last_name *kept;

	if (is_directory)
		kept = &state.directory_names[state.nr_removed_directories++ % NR_REMOVED_DIRECTORIES];
	else if (file)
		kept = &state.file_names[file - state.files];
	else
		return;
	free(kept->name);
	*kept = (struct last_name){ ino, parent, xstrdup(name) };
}

const char *counters_last_name(uint64_t ino, uint64_t *parent)
{
	const struct file_counts *file = counters_file(ino);
	const struct last_name *kept = file ? &state.file_names[file - state.files] : NULL;

	for (size_t i = 0; !file && i < NR_REMOVED_DIRECTORIES; i++)
		if (state.directory_names[i].ino == ino)
			kept = &state.directory_names[i];
	if (!kept || kept->ino != ino)
		return NULL;
	*parent = kept->parent;
	return kept->name;
}

const struct counters *counters_read(size_t *nr_steps)
{
	*nr_steps = (size_t)(step_at(monotonic_ns()) - counters.timeline) + 1;
	return &counters;
}

size_t counters_busiest(const struct file_counts **busiest, size_t most)
{
	size_t count = 0;

	for (const struct file_counts *file = state.files; file < state.files + NR_COUNTED_FILES; file++) {
		size_t at = count;

		if (!file->ino)
			continue;
		for (; at && file_counts_weight(busiest[at - 1]) < file_counts_weight(file); at--)
			if (at < most)
				busiest[at] = busiest[at - 1];
		if (at < most)
			busiest[at] = file;
		count = MIN(count + 1, most);
	}
	return count;
}
