/*
 * mdtest: metadata rates, with the options, names and calls of mdtest.
 *
 * Each repeat has a tree of directories, or with -u one for each rank. Every rank has its own numbered items in it,
 * first directories and then files. The tree must be new, so every item in it is ours, and no list of them is kept.
 */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bench/stagebench/core/workload.h"

#define MAX_ITEMS (1LL << 40)
#define MAX_DEPTH 64
#define MAX_TREE_DIRS 1e8
#define DEFAULT_ITEMS 1000

/* In order; with -N, each is one stride further from the rank that created. */
enum action {
	CREATE,
	STAT,
	READ,
	REMOVE,
	NR_ACTIONS
};

static struct {
	int64_t items, per_dir, depth, branches, write_bytes, read_bytes, stride, verbosity;
	bool does[NR_ACTIONS], only_dirs, only_files, unique, leaves, random, sync_phases;
	double deadline, delay;
	int api;
} opt = { .branches = 1 };

static int64_t nr_dirs, first_dir; /* of a tree, numbered level by level; items start in first_dir */
static bool renaming;
static char *buffer;

static const struct setting settings[] = {
	OPT_COUNT("items", 'n', &opt.items, 1, MAX_ITEMS, "files, and directories, of each rank (1000)"),
	OPT_COUNT("items-per-dir", 'I', &opt.per_dir, 1, MAX_ITEMS, "the same for each directory of the tree"),
	OPT_FLAG("unique", 'u', &opt.unique, "a tree for each rank, not one shared"),
	OPT_COUNT("depth", 'z', &opt.depth, 0, MAX_DEPTH, "levels of the tree below its top"),
	OPT_COUNT("branches", 'b', &opt.branches, 1, 1000000, "subdirectories of each directory of the tree"),
	OPT_FLAG("leaves", 'L', &opt.leaves, "items only at the lowest level"),
	OPT_FLAG("files-only", 'F', &opt.only_files, "no directories as items"),
	OPT_FLAG("dirs-only", 'D', &opt.only_dirs, "no files"),
	OPT_FLAG("create", 'C', &opt.does[CREATE], "create; with none of -C -T -E -r, do all four"),
	OPT_FLAG("stat", 'T', &opt.does[STAT], "stat"),
	OPT_FLAG("read", 'E', &opt.does[READ], "open each file, and read and check -e bytes"),
	OPT_FLAG("remove", 'r', &opt.does[REMOVE], "remove, also what an earlier -C made"),
	OPT_SIZE("write-bytes", 'w', &opt.write_bytes, 0, 1 << 30, "bytes to write to each file"),
	OPT_SIZE("read-bytes", 'e', &opt.read_bytes, 0, 1 << 30, "bytes to read from each file"),
	OPT_COUNT("stride", 'N', &opt.stride, 0, INT_MAX, "each phase moves this many nodes further on"),
	OPT_FLAG("random", 'R', &opt.random, "stat in random order"),
	OPT_SECONDS("deadline", 'W', &opt.deadline, "stonewall: create until then, and catch up with the fastest"),
	OPT_FLAG("sync-phases", 'Y', &opt.sync_phases, "call sync() at the end of each phase, within the time"),
	OPT_SECONDS("delay", 'p', &opt.delay, "pause before each repeat"),
	OPT_WORD(SET_TEXT, NULL, 'd', &run.dir_template, "DIR", "--dir; ./out with neither"),
	OPT_COUNT(NULL, 'i', &run.repeats, 1, 100000, "--repeat"),
	OPT_FLAG(NULL, 'y', &run.fsync, "--fsync"),
	OPT_COUNT(NULL, 'G', &run.seed, 0, UINT32_MAX, "--seed"),
	OPT_WORD(SET_CHOICE, NULL, 'a', &opt.api, "POSIX", "the only interface"),
	OPT_FLAG(NULL, 'X', NULL, "accepted; what is read is always checked"),
	OPT_FLAG(NULL, 'P', NULL, "accepted; rates and times are always printed"),
	OPT_FLAG(NULL, 't', NULL, "accepted; the tree is always timed apart"),
	OPT_FLAG(NULL, 'v', NULL, "accepted; changes nothing"),
	OPT_COUNT(NULL, 'V', &opt.verbosity, 0, INT_MAX, "accepted; changes nothing"),
	{ 0 },
};

static const struct preset presets[] = {
	{ "io500-easy", "-F -u -L -N 1", "the shape of the IO500's mdtest-easy; no official score" },
	{ "io500-hard", "-F -w 3901 -e 3901 -N 1", "the shape of the IO500's mdtest-hard; no official score" },
	{ 0 },
};

static void choose_dir(void)
{
	if (!run.dir_template)
		run.dir_template = "out";
}

static void plan_actions(void)
{
	bool *does = opt.does;

	if (!does[CREATE] && !does[STAT] && !does[READ] && !does[REMOVE]) {
		does[CREATE] = !run.read_only;
		does[STAT] = does[READ] = !run.write_only;
		does[REMOVE] = !run.read_only && !run.keep;
		renaming = !run.read_only && !run.write_only;
	}
	if ((run.read_only && (does[CREATE] || does[REMOVE])) || (run.write_only && does[READ]) ||
	    (run.keep && does[REMOVE]))
		run_refuse("--read-only goes against -C and -r, --write-only against -E, and --keep against -r");
	run.read_only = !does[CREATE];
	if (opt.only_dirs && opt.only_files)
		run_refuse("-D and -F leave nothing to do");
	if (does[CREATE] && does[READ] && opt.read_bytes > opt.write_bytes)
		run_refuse("-e reads more than -w writes");
}

static void plan_tree(void)
{
	int64_t level = 1, used;

	nr_dirs = 1;
	for (int64_t depth = 0; depth < opt.depth; depth++) {
		level *= opt.branches;
		nr_dirs += level;
		if (nr_dirs > MAX_TREE_DIRS)
			run_refuse("-z and -b make a tree of more than %.0f directories", MAX_TREE_DIRS);
	}
	used = opt.leaves ? level : nr_dirs;
	first_dir = nr_dirs - used;
	if (opt.items && opt.per_dir)
		run_refuse("give -n or -I, not both");
	if (!opt.per_dir)
		opt.per_dir = (opt.items ? opt.items : DEFAULT_ITEMS) / used;
	if (!opt.per_dir)
		run_refuse("-n must give an item to each of the %" PRId64 " directories of the tree", used);
	if (opt.per_dir > MAX_ITEMS / used)
		run_refuse("-I makes more than %lld items a rank", MAX_ITEMS);
	opt.items = opt.per_dir * used;
}

static void plan(void)
{
	plan_actions();
	plan_tree();
	buffer = run_buffer((double)(opt.write_bytes > opt.read_bytes ? opt.write_bytes : opt.read_bytes));
}

/* The path, below run.dir, of a directory of the tree that rank `maker` makes. */
static void name_dir(char path[PATH_MAX / 2], int maker, int64_t dir)
{
	int64_t chain[MAX_DEPTH + 1];
	char stem[32] = "mdtest_tree";
	int length, count = 0;

	if (opt.unique)
		snprintf(stem, sizeof(stem), "mdtest_tree.%d", maker);
	for (; dir > 0; dir = (dir - 1) / opt.branches)
		chain[count++] = dir;
	chain[count++] = 0;
	length = snprintf(path, PATH_MAX / 2, "test-dir.%d-0", run.repeat);
	while (count-- && length < PATH_MAX / 2)
		length += snprintf(path + length, (size_t)(PATH_MAX / 2 - length), "/%s.%" PRId64, stem, chain[count]);
	if (length >= PATH_MAX / 2)
		run_fail("-z makes paths that are too long");
}

static void tree_phase(bool creating)
{
	int64_t count = opt.unique || run.rank == 0 ? nr_dirs : 0;
	char name[PATH_MAX / 2];
	struct bench_file dir;

	phase_start();
	for (int64_t i = 0; i < count; i++) {
		name_dir(name, run.rank, creating ? i : nr_dirs - 1 - i);
		file_name(&dir, 0, "%s", name);
		if ((creating ? mkdir(dir.path, 0775) : rmdir(dir.path)) == 0)
			continue;
		if (!creating || errno != EEXIST)
			run_fail_errno(creating ? "make the directory" : "remove", dir.path);
		if (!run.overwrite) {
			run_object("%s exists; choose another directory, remove it with -r, or use --overwrite",
				   dir.path);
			break;
		}
	}
	phase_end_operations(creating ? "tree create" : "tree remove", 0, count);
	run_agree();
}

static void act_on_dir(const struct bench_file *item, enum action action)
{
	if (action == CREATE && mkdir(item->path, 0775) && !(errno == EEXIST && run.overwrite))
		run_fail_errno("make the directory", item->path);
	if (action == REMOVE && rmdir(item->path))
		run_fail_errno("remove", item->path);
}

static void act_on_file(const struct bench_file *item, enum action action)
{
	int fd;

	if (action == REMOVE) {
		if (unlink(item->path))
			run_fail_errno("remove", item->path);
		return;
	}
	fd = io_open(item, action == CREATE ? O_RDWR | O_CREAT : O_RDWR);
	if (action == CREATE && opt.write_bytes) {
		file_fill(item, 0, buffer, opt.write_bytes);
		io_seek(item, fd, 0);
		io_write(item, fd, buffer, opt.write_bytes);
	} else if (action == READ && opt.read_bytes) {
		buffer[0] = (char)~buffer[0]; /* a read that fills in nothing must not pass */
		io_seek(item, fd, 0);
		io_read(item, fd, 0, buffer, opt.read_bytes);
		file_check(item, 0, buffer, opt.read_bytes);
	}
	io_close(item, fd, action == CREATE);
}

static void stat_item(const struct bench_file *item, bool is_file)
{
	struct stat st;

	if (stat(item->path, &st))
		run_fail_errno("stat", item->path);
	if (is_file && opt.does[CREATE] && st.st_size != opt.write_bytes)
		run_fail("wrong size of %s: it ends at offset %" PRId64 ", expected %" PRId64, item->path,
			 (int64_t)st.st_size, opt.write_bytes);
}

/* The rank whose items this one handles. */
static int owner_for(enum action action)
{
	if (run.shift && !opt.stride)
		return run_neighbour(run.rank, action != CREATE);
	return run_neighbour(run.rank, opt.stride * action);
}

/* Acts on items `from` up to `count`, stopping early after `seconds` if that is not 0. Returns the count reached. */
static int64_t act_on_items(bool files, enum action action, int64_t from, int64_t count, double seconds)
{
	int owner = owner_for(action), maker = run_neighbour(owner, opt.stride); /* as mdtest places them */
	double deadline = run_now() + seconds;
	char dir_name[PATH_MAX / 2] = "";
	int64_t dir = -1;
	struct bench_file item;

	for (int64_t i = from; i < count; i++) {
		int64_t number = first_dir * opt.per_dir +
				 (action == STAT && opt.random ? pattern_shuffle((uint64_t)run.seed, i, count) : i);

		if (number / opt.per_dir != dir) {
			dir = number / opt.per_dir;
			name_dir(dir_name, maker, dir);
		}
		file_name(&item, 0, "%s/%s.mdtest.%d.%" PRId64, dir_name, files ? "file" : "dir", owner, number);
		if (action == STAT)
			stat_item(&item, files);
		else
			(files ? act_on_file : act_on_dir)(&item, action);
		if (seconds > 0 && run_now() > deadline)
			return i + 1;
	}
	return count;
}

static int64_t item_phase(bool files, enum action action, int64_t count)
{
	static const char *const names[] = { "create", "stat", "read", "remove" };
	int64_t bytes[NR_ACTIONS] = { [CREATE] = opt.write_bytes, [READ] = opt.read_bytes }, done;
	bool stonewall = action == CREATE && opt.deadline > 0;
	char name[32];

	if (action == STAT || action == READ)
		results_note_read(owner_for(action));
	phase_start();
	done = act_on_items(files, action, 0, count, stonewall ? opt.deadline : 0);
	if (stonewall)
		done = act_on_items(files, action, done, run_max(done), 0);
	if (opt.sync_phases)
		sync();
	snprintf(name, sizeof(name), "%s %s", files ? "file" : "dir", names[action]);
	phase_end_operations(name, files ? bytes[action] * done : 0, done);
	results.cut_short |= done < count;
	return done;
}

/* The first is parked, the next ones each take the name before theirs, and the first takes the name left free. */
static void rename_phase(int64_t count)
{
	int owner = owner_for(STAT), maker = run_neighbour(owner, opt.stride);
	struct bench_file names[2], parked;
	char dir_name[PATH_MAX / 2];

	phase_start();
	for (int64_t i = 0; i < count; i++) {
		int64_t number = first_dir * opt.per_dir + i;

		if (i % opt.per_dir == 0)
			name_dir(dir_name, maker, number / opt.per_dir);
		file_name(&names[i % 2], 0, "%s/dir.mdtest.%d.%" PRId64, dir_name, owner, number);
		if (i == 0)
			file_name(&parked, 0, "%s/dir.mdtest.%d.%" PRId64 "-XX", dir_name, owner, number);
		if (rename(i == count - 1 ? parked.path : names[i % 2].path, i ? names[(i + 1) % 2].path : parked.path))
			run_fail_errno("rename", names[i % 2].path);
	}
	phase_end_operations("dir rename", 0, count);
}

static void item_phases(bool files)
{
	int64_t count = opt.items;

	for (enum action action = CREATE; action < NR_ACTIONS; action++) {
		if (opt.does[action] && (files || action != READ))
			count = item_phase(files, action, count);
		if (!files && action == STAT && renaming && count > 1)
			rename_phase(count);
	}
}

static void repeat(void)
{
	struct bench_file top;

	run.generation = 0; /* repeats have different names already, and each may be kept */
	run_sleep_until(run_now() + opt.delay);
	if (opt.does[CREATE]) {
		files_mkdir("test-dir.%d-0", run.repeat);
		tree_phase(true);
	}
	if (!opt.only_files)
		item_phases(false);
	if (!opt.only_dirs)
		item_phases(true);
	if (!opt.does[REMOVE])
		return;
	tree_phase(false);
	file_name(&top, 0, "test-dir.%d-0", run.repeat);
	if (!opt.does[CREATE])
		rmdir(top.path); /* another rank may be first, or something else may be in it */
}

const struct workload mdtest_workload = {
	.summary = "Rates of create, stat, read and remove, with mdtest's options",
	.settings = settings,
	.presets = presets,
	.choose_dir = choose_dir,
	.plan = plan,
	.repeat = repeat,
};
