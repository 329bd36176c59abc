/*
 * ior: bulk I/O, with the options and the file layout of IOR.
 *
 * A file is a row of segments. A segment holds one block of each rank that shares the file, and a block is moved in
 * transfers. IOR sends nearly the same buffer again and again, and by default checks nothing. Here each transfer is
 * made and checked, so the time for that is taken off the clock: otherwise a fast file system would look slower.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bench/stagebench/core/workload.h"
#include "bench/stagebench/workloads/ior.h"
#include "bench/stagebench/workloads/ior_deck.h"

#define MAX_BYTES (1LL << 52)
#define HDF5_FIRST_DATA 2048

static struct ior_options {
	int api;
	int64_t block, transfer, segments, hops, tasks;
	bool per_rank, collective, random, write, read, check_write, check_read;
	bool direct, existing, sync_each, barriers, wear_out;
	double deadline, delay;
	const char *path, *deck, *hints;
} opt = { .block = 1 << 20, .transfer = 256 << 10, .segments = 1, .hops = 1 };

static const char *base_name;
static char *buffer;
static double clock_seconds; /* what one reading of the clock costs; it counts with small transfers */

/* One rank's way through one file. */
struct ior_pass {
	struct ior_file f;
	int owner;    /* the rank whose blocks these are */
	int64_t done; /* transfers */
	int64_t segment_offset;
	uint64_t order;
};

static void set_directives(const char *text);

static const struct setting settings[] = {
	OPT_WORD(SET_CHOICE, "api", 'a', &opt.api, "POSIX|MPIIO|HDF5", "the interface"),
	OPT_SIZE("block-size", 'b', &opt.block, 1, MAX_BYTES, "bytes of one rank in one segment"),
	OPT_SIZE("transfer-size", 't', &opt.transfer, 1, 1 << 30, "bytes in one call"),
	OPT_COUNT("segments", 's', &opt.segments, 1, INT_MAX, "segments in a file"),
	OPT_FLAG("file-per-rank", 'F', &opt.per_rank, "a file for each rank, not one shared file"),
	OPT_FLAG("collective", 'c', &opt.collective, "collective calls (MPIIO and HDF5)"),
	OPT_FLAG("random", 'z', &opt.random, "visit each segment in random order"),
	OPT_FLAG("write", 'w', &opt.write, "write; with none of -w -r -W -R, write and read"),
	OPT_FLAG("read", 'r', &opt.read, "read, and check what is read"),
	OPT_FLAG("check-write", 'W', &opt.check_write, "read and check once more after writing, untimed"),
	OPT_FLAG("check-read", 'R', &opt.check_read, "the same as -r"),
	OPT_WORD(SET_TEXT, "file", 'o', &opt.path, "PATH", "the file, in place of --dir (./testFile)"),
	OPT_SECONDS("deadline", 'D', &opt.deadline, "stonewall: stop writing, and reading, after this time"),
	OPT_FLAG("wear-out", 0, &opt.wear_out, "after the deadline, all ranks catch up with the fastest"),
	OPT_FLAG("posix.odirect", 'B', &opt.direct, "use O_DIRECT"),
	OPT_FLAG("existing", 'E', &opt.existing, "write into the file if it exists, and then leave it"),
	OPT_FLAG("fsync-each", 'Y', &opt.sync_each, "flush after every write"),
	OPT_FLAG("barriers", 'g', &opt.barriers, "barriers after open and before close"),
	OPT_SECONDS("delay", 'd', &opt.delay, "pause before writing and before reading"),
	OPT_COUNT("shift-nodes", 'Q', &opt.hops, 1, INT_MAX, "how many nodes away -C reads"),
	OPT_FLAG("multi-file", 'm', &run.names_differ, "another file for each repeat"),
	OPT_WORD(SET_TEXT, "script", 'f', &opt.deck, "FILE",
		 "run an input deck's tests; other options are its defaults"),
	OPT_COUNT(NULL, 'N', &opt.tasks, 0, INT_MAX, "accepted unless it is below the number of ranks"),
	OPT_FLAG(NULL, 'C', &run.shift, "--shift"),
	OPT_FLAG(NULL, 'e', &run.fsync, "--fsync"),
	OPT_FLAG(NULL, 'k', &run.keep, "--keep"),
	OPT_COUNT(NULL, 'i', &run.repeats, 1, 100000, "--repeat"),
	OPT_COUNT(NULL, 'G', &run.seed, 0, UINT32_MAX, "--seed"),
	{ .letter = 'O',
	  .type = SET_CALL,
	  .call = set_directives,
	  .argument = "NAME=VALUE",
	  .help = "directives of an input deck, with commas between" },
	OPT_FLAG(NULL, 'v', NULL, "accepted; changes nothing"),
	{ 0 },
};

static const struct preset presets[] = {
	{ "io500-easy", "-F -C -e -t 2m -b 256m", "the shape of the IO500's ior-easy; no official score" },
	{ "io500-hard", "-C -e -t 47008 -b 47008 -s 2000", "the shape of the IO500's ior-hard; no official score" },
	{ 0 },
};

/* IOR's directives, and the variables of the settings that they stand for. */
static const struct {
	const char *name;
	const void *value;
} directives[] = {
	{ "api", &opt.api },
	{ "blockSize", &opt.block },
	{ "transferSize", &opt.transfer },
	{ "segmentCount", &opt.segments },
	{ "filePerProc", &opt.per_rank },
	{ "collective", &opt.collective },
	{ "randomOffset", &opt.random },
	{ "writeFile", &opt.write },
	{ "readFile", &opt.read },
	{ "checkWrite", &opt.check_write },
	{ "checkRead", &opt.check_read },
	{ "testFile", &opt.path },
	{ "deadlineForStonewalling", &opt.deadline },
	{ "stoneWallingWearOut", &opt.wear_out },
	{ "useO_DIRECT", &opt.direct },
	{ "--posix.odirect", &opt.direct },
	{ "useExistingTestFile", &opt.existing },
	{ "fsyncPerWrite", &opt.sync_each },
	{ "intraTestBarriers", &opt.barriers },
	{ "interTestDelay", &opt.delay },
	{ "taskPerNodeOffset", &opt.hops },
	{ "multiFile", &run.names_differ },
	{ "numTasks", &opt.tasks },
	{ "reorderTasks", &run.shift },
	{ "reorderTasksConstant", &run.shift },
	{ "fsync", &run.fsync },
	{ "keepFile", &run.keep },
	{ "repetitions", &run.repeats },
	{ "setTimeStampSignature", &run.seed },
};

/* These concern IOR's output, its data, or when it gives up. */
static const char idle_directives[] =
	"verbose debug platform refNum showHints showHelp summaryAlways summaryFormat outlierThreshold quitOnError "
	"keepFileWithError warningAsErrors singleXferAttempt maxTimeDuration storeFileOffset dataPacketType numNodes "
	"numTasksOnNode0 reorderTasksRandomSeed";
/* These would change what is measured, unless they are 0. */
static const char missing_directives[] =
	"uniqueDir reorderTasksRandom preallocate useFileView useSharedFilePointer useStridedDatatype noFill "
	"individualDataSets memoryPerTask memoryPerNode interIODelay minTimeDuration dualMount allocateBufferOnGPU "
	"GPUDirect stoneWallingWearOutIterations lustreStripeCount lustreStripeSize lustreIgnoreLocks gpfsHintAccess "
	"gpfsReleaseToken";

static bool is_among(const char *name, const char *names)
{
	for (size_t length; *names; names += length + (names[length] == ' ')) {
		length = strcspn(names, " ");
		if (length == strlen(name) && strncasecmp(names, name, length) == 0)
			return true;
	}
	return false;
}

static const struct setting *find_directive(const char *name)
{
	for (size_t i = 0; i < COUNT_OF(directives); i++)
		for (const struct setting *s = settings; s->help; s++)
			if (s->value == directives[i].value && strcasecmp(name, directives[i].name) == 0)
				return s;
	return NULL;
}

static void set_directive(const char *name, const char *value)
{
	const struct setting *s = find_directive(name);
	const bool is_zero = strcmp(value, "0") == 0, is_one = strcmp(value, "1") == 0;

	if (s && s->type != SET_FLAG)
		options_set(s, value);
	else if (s && (is_zero || is_one))
		*(bool *)s->value = is_one;
	else if (s)
		run_refuse("%s takes 0 or 1, not '%.80s'", name, value);
	else if (is_among(name, "hintsFileName"))
		opt.hints = *value ? value : NULL;
	else if (is_among(name, missing_directives) ? !is_zero : is_among(name, "setAlignment") && !is_one)
		run_refuse("stagebench cannot do %s=%.80s; leave it out", name, value);
	else if (!is_among(name, missing_directives) && !is_among(name, idle_directives) &&
		 !is_among(name, "setAlignment"))
		run_refuse("'%.80s' is not one of the directives of IOR that stagebench knows", name);
}

static void set_directives(const char *text)
{
	deck_apply_line(text, set_directive);
}

/* Planning changes settings, so each test starts again from the command line. */
static bool choose_test(int number)
{
	static struct ior_options typed;
	static struct bench_run typed_run;

	if (!typed.block) {
		if (opt.path && run.dir_template)
			run_refuse("give -o or --dir, not both");
		if (opt.deck)
			deck_read(opt.deck);
		typed = opt;
		typed_run = run;
	}
	opt = typed;
	run.dir_template = typed_run.dir_template;
	run.repeats = typed_run.repeats;
	run.seed = typed_run.seed;
	run.keep = typed_run.keep;
	run.fsync = typed_run.fsync;
	run.shift = typed_run.shift;
	run.read_only = typed_run.read_only;
	run.names_differ = typed_run.names_differ;
	return opt.deck ? deck_apply(number, set_directive) : number == 0;
}

/* --dir moves the file that a deck names. */
static void choose_dir(void)
{
	static char dir[PATH_MAX];
	const char *slash = opt.path ? strrchr(opt.path, '/') : NULL;

	base_name = slash ? slash + 1 : opt.path ? opt.path : "testFile";
	if (!*base_name)
		run_refuse("-o names a file; for a directory, use --dir");
	if (strstr(base_name, "{rank}") || strstr(base_name, "{node}"))
		run_refuse("{rank} and {node} belong in the directory of -o; -F gives each rank a file");
	if (!run.dir_template && slash) {
		snprintf(dir, sizeof(dir), "%.*s", slash == opt.path ? 1 : (int)(slash - opt.path), opt.path);
		run.dir_template = dir;
	}
	if (!run.dir_template)
		run.dir_template = ".";
}

static void plan_passes(void)
{
	if (!opt.write && !opt.read && !opt.check_write && !opt.check_read) {
		opt.write = !run.read_only;
		opt.read = !run.write_only;
	}
	opt.read |= opt.check_read;
	if ((run.read_only && opt.write) || (run.write_only && (opt.read || opt.check_write)))
		run_refuse("--read-only goes against -w, and --write-only against -r, -R and -W");
	run.read_only = !opt.write;
	run.fsync |= opt.sync_each;
}

/* The least of several tries, so that being preempted cannot inflate it. */
static double time_the_clock(void)
{
	double least = 1;

	for (int attempt = 0; attempt < 20; attempt++) {
		double start = run_now(), end = start;

		for (int i = 0; i < 100; i++)
			end = run_now();
		if ((end - start) / 100 < least)
			least = (end - start) / 100;
	}
	return least;
}

static void plan(void)
{
	plan_passes();
	if (opt.tasks && opt.tasks < run.nr_ranks)
		run_refuse("numTasks is %" PRId64 ", but stagebench uses all %d ranks; start fewer", opt.tasks,
			   run.nr_ranks);
	if (opt.hints && opt.api != IOR_POSIX)
		run_refuse("stagebench cannot do hintsFileName; give the hints to MPI itself, as in $ROMIO_HINTS");
	if (opt.block % opt.transfer)
		run_refuse("the block size (-b %" PRId64 ") must be a multiple of the transfer size (-t %" PRId64 ")",
			   opt.block, opt.transfer);
	if ((double)opt.block * (double)opt.segments * run.nr_ranks > 0x1p62)
		run_refuse("-b times -s times the ranks is more than a file can hold");
	if (opt.collective && opt.api == IOR_POSIX)
		run_refuse("-c needs -a MPIIO or -a HDF5");
	if (opt.api != IOR_POSIX && (opt.direct || opt.sync_each))
		run_refuse("O_DIRECT and -Y need -a POSIX");
	if (opt.direct && opt.transfer % 512)
		run_refuse("O_DIRECT needs a transfer size that is a multiple of 512");
	if (opt.api == IOR_HDF5 && (opt.transfer % 8 || opt.existing))
		run_refuse("-a HDF5 needs a transfer size that is a multiple of 8, and cannot take -E");
	if (opt.api != IOR_POSIX)
		mpiio_check_names(base_name);
	buffer = run_buffer((double)opt.transfer);
	clock_seconds = time_the_clock();
}

static int64_t all_transfers(void)
{
	return opt.block / opt.transfer * opt.segments;
}

static int64_t segment_bytes(void)
{
	return opt.block * (opt.per_rank ? 1 : run.nr_ranks);
}

static void name_file(struct bench_file *file, int owner)
{
	char rank[16] = "", repeat[16] = "";

	if (opt.per_rank)
		snprintf(rank, sizeof(rank), ".%08d", owner);
	if (run.names_differ)
		snprintf(repeat, sizeof(repeat), ".%d", run.repeat);
	file_name(file, 0, "%s%s%s", base_name, rank, repeat);
}

/* IOR replaces whatever has the name. That is safe only for a file that an earlier run of this kept. */
static bool kept_earlier(void)
{
	int64_t generation = run.generation;
	struct bench_file file;
	bool ours = false;
	char start[8];
	int fd;

	run.generation = 0;
	name_file(&file, run.rank);
	run.generation = generation;
	if (access(file.path, F_OK))
		return false;
	fd = open(file.path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
	if (fd < 0)
		return false;
	for (int64_t offset = 0; !ours && offset <= HDF5_FIRST_DATA; offset += HDF5_FIRST_DATA)
		ours = pread(fd, start, sizeof(start), offset) == sizeof(start) &&
		       pattern_compare(file.key, offset, start, sizeof(start)) == sizeof(start);
	close(fd);
	return ours;
}

static void claim(void)
{
	struct bench_file file;

	name_file(&file, run.rank);
	if ((opt.per_rank || run.rank == 0) && !(opt.existing && access(file.path, F_OK) == 0)) {
		if (kept_earlier() && unlink(file.path))
			run_fail_errno("replace", file.path);
		file_claim(&file);
	}
	run_agree();
}

/* Makes the pass's next transfer. Ranks that share a file shuffle a whole segment between them, as in IOR. */
static void step(struct ior_pass *pass)
{
	const struct ior_api *api = &ior_apis[opt.api];
	int64_t per_block = opt.block / opt.transfer, slot = pass->done % per_block, offset;
	double paused;

	if (slot == 0)
		pass->segment_offset = api->enter_segment(&pass->f, pass->done / per_block);
	if (!opt.per_rank)
		slot += pass->owner * per_block;
	if (opt.random)
		slot = pattern_shuffle(pass->order, slot, pass->f.segment_bytes / opt.transfer);
	offset = pass->segment_offset + slot * opt.transfer;

	if (!pass->f.writing)
		api->transfer(&pass->f, offset, buffer);
	paused = run_now();
	if (pass->f.writing)
		file_fill(&pass->f.file, offset, buffer, opt.transfer);
	else
		file_check(&pass->f.file, offset, buffer, opt.transfer);
	/* Writers of one file queue for its lock, so one's pause is another's turn, and costs no time. */
	if (!pass->f.writing || opt.per_rank || run.nr_ranks == 1)
		phase_discount(run_now() - paused + clock_seconds);
	if (pass->f.writing)
		api->transfer(&pass->f, offset, buffer);
	if (pass->f.writing && opt.sync_each)
		api->sync(&pass->f);
	pass->done++;
}

/* Where calls are collective, as HDF5's making of datasets always is, all ranks must stop at the same one. */
static bool past(double deadline)
{
	int late = run_now() > deadline, any = late;

	if (!opt.per_rank && (opt.collective || opt.api == IOR_HDF5))
		MPI_Allreduce(&late, &any, 1, MPI_INT, MPI_LOR, MPI_COMM_WORLD);
	return any;
}

static void transfer_until(struct ior_pass *pass, int64_t count, double seconds)
{
	double deadline = run_now() + seconds;

	while (pass->done < count) {
		step(pass);
		if (seconds > 0 && past(deadline))
			break;
	}
	results.cut_short |= pass->done < count;
}

/* Moves up to `count` of the transfers of rank `owner`, and returns how many. With no phase's name it is untimed. */
static int64_t run_pass(const char *phase, bool writing, int owner, int64_t count)
{
	const struct ior_api *api = &ior_apis[opt.api];
	struct ior_pass pass = {
		.f = { .comm = opt.per_rank ? MPI_COMM_SELF : MPI_COMM_WORLD,
		       .writing = writing,
		       .collective = opt.collective,
		       .direct = opt.direct,
		       .existing = opt.existing,
		       .segment_bytes = segment_bytes(),
		       .transfer_bytes = opt.transfer },
		.owner = owner,
		.order = pattern_key("order", (uint64_t)run.seed) + (opt.per_rank ? pattern_mix((uint64_t)owner) : 0),
	};

	name_file(&pass.f.file, owner);
	memset(buffer, 0, (size_t)opt.transfer); /* a read that fills in nothing must not pass */
	if (phase)
		run_sleep_until(run_now() + opt.delay);
	phase_start();
	api->open(&pass.f);
	if (opt.barriers)
		MPI_Barrier(MPI_COMM_WORLD);
	transfer_until(&pass, count, phase ? opt.deadline : 0);
	if (writing && opt.wear_out)
		transfer_until(&pass, run_max(pass.done), 0);
	if (opt.barriers)
		MPI_Barrier(MPI_COMM_WORLD);
	api->close(&pass.f);
	if (phase)
		phase_end(phase, pass.done * opt.transfer, pass.done);
	return pass.done;
}

static void read_pass(const char *phase, int64_t hops, const int64_t *written)
{
	int owner = run_neighbour(run.rank, run.shift ? hops : 0);

	if (phase && opt.direct)
		results_note_cache(CACHE_BYPASSED);
	else if (phase) /* interleaved collective calls go through aggregators, whichever rank asks */
		results_note_read(opt.collective && opt.random && !opt.per_rank ? run.rank : owner);
	run_pass(phase, false, owner, written[owner]);
}

static int64_t write_pass(void)
{
	struct bench_file file;
	int64_t done;

	claim();
	done = run_pass("write", true, run.rank, all_transfers());
	name_file(&file, run.rank);
	if (!run_max(done < all_transfers()) && opt.api != IOR_HDF5 && !opt.existing)
		file_check_size(&file, segment_bytes() * opt.segments);
	return done;
}

static void repeat(void)
{
	int64_t *written = run_alloc((size_t)run.nr_ranks, sizeof(int64_t));
	int64_t mine = opt.write ? write_pass() : all_transfers();

	MPI_Allgather(&mine, 1, MPI_INT64_T, written, 1, MPI_INT64_T, MPI_COMM_WORLD);
	/* Two nodes away, so that the check does not warm the cache of the timed read. */
	if (opt.check_write)
		read_pass(NULL, 2 * opt.hops, written);
	if (opt.read)
		read_pass("read", opt.hops, written);
	free(written);
}

const struct workload ior_workload = {
	.summary = "Bulk I/O through POSIX, MPI-IO or HDF5, with IOR's options",
	.settings = settings,
	.presets = presets,
	.choose_test = choose_test,
	.choose_dir = choose_dir,
	.plan = plan,
	.repeat = repeat,
};
