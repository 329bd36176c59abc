/*
 * The messages of a rebuild. The first byte chooses: any requests to a lender that has a real second copy; any replies
 * to the end that makes a store; or any JSON as what hosts and daemons tell of their stores.
 */
#include <fcntl.h>
#include <ftw.h>
#include <sodium.h>
#include <sys/stat.h>

#include "fs/cluster/job.h"
#include "fs/loop/loop.h"
#include "fs/mirror/second.h"
#include "staging/rescue/evidence.h"
#include "staging/rescue/lineage.h"
#include "tests/fuzz/fuzz.h"
#include "tools/stagefsd/lend.h"

#define INO 2
#define OBJECT_BYTES (3 * SUMMED_BYTES + 5)
#define SCRATCH "scratch"

static struct input input;
static char content[OBJECT_BYTES];
static char *lender_path;

static uint64_t take_number(void)
{
	static const uint64_t numbers[] = {
		0,	 1,	     INO,	    SUMMED_BYTES - 1, SUMMED_BYTES, OBJECT_BYTES, MIB,
		5 * MIB, UINT32_MAX, INT64_MAX - 1, INT64_MAX,	      1ULL << 63,   UINT64_MAX
	};
	const uint8_t code = take_byte(&input);

	return code < 0xd0 ? numbers[code % ARRAY_SIZE(numbers)] : code - 0xd0U;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *where)
{
	(void)info, (void)type, (void)where;
	return remove(path);
}

static char *make_folder(const char *inner)
{
	char *path = xasprintf("%s/stagefs-fuzz-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp"), *below;

	MUST(mkdtemp(path));
	below = xasprintf("%s/%s", path, inner);
	MUST(mkdir(below, 0700) == 0);
	free(below);
	return path;
}

static void remove_lender(void)
{
	nftw(lender_path, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

/* Its first block is a hole, and its third fails its sum. */
static void make_copy(void)
{
	char *path = xasprintf("%s/" SECOND_FOLDER, lender_path);
	const int fd = open(path, O_RDONLY | O_DIRECTORY);
	struct second_object object;
	uint64_t sums[4];

	memset(content + SUMMED_BYTES, 'x', OBJECT_BYTES - SUMMED_BYTES);
	sums_compute(content, OBJECT_BYTES, 0, sums);
	sums[2] ^= 2;
	MUST(second_object_open(fd, INO, O_RDWR | O_CREAT, &object) == 0);
	MUST(pwrite(object.data_fd, content + SUMMED_BYTES, OBJECT_BYTES - SUMMED_BYTES, SUMMED_BYTES) > 0);
	MUST(pwrite(object.sums_fd, sums, sizeof(sums), (off_t)sum_position(0)) > 0);
	MUST(second_object_set_state(&object, (struct second_state){ .length = OBJECT_BYTES, .is_open = true }) == 0);
	second_object_close(&object);
	close(fd);
	free(path);
}

static void check_read(const struct lend_read_req *req, const struct lend_read_rep *rep, const struct rpc *call)
{
	const uint64_t at = req->offset + rep->zeros;

	MUST(!rep->lost || !call->out_len);
	MUST(!rep->zeros || at <= SUMMED_BYTES);
	MUST(!rep->lost || (at >= 2 * SUMMED_BYTES && at + rep->lost <= 3 * SUMMED_BYTES));
	MUST(!call->out_len || (at + call->out_len <= OBJECT_BYTES && !memcmp(call->out, content + at, call->out_len)));
	MUST(!call->out_len || at >= 3 * SUMMED_BYTES || at + call->out_len <= 2 * SUMMED_BYTES);
}

static int ask_lender(void *arg)
{
	(void)arg;
	lend_serve();
	while (input.size) {
		const uint32_t op = OP_LEND_LIST + take_byte(&input) % 3;
		const size_t out_cap = take_number() % (RPC_MAX_PAYLOAD + 1);
		uint64_t words[3];
		struct lend_read_rep rep;
		struct rpc call = { .req = words, .rep = &rep, .out = xmalloc(out_cap + 1), .out_cap = out_cap };

		for (size_t i = 0; i < ARRAY_SIZE(words); i++)
			words[i] = take_number();
		if (!rpc_call(job.self, op, &call) && op == OP_LEND_READ)
			check_read(call.req, &rep, &call);
		MUST(call.out_len <= out_cap);
		free(call.out);
	}
	return 0;
}

static int serve_any_list(struct rpc *call)
{
	for (int count = take_byte(&input) % 4;
	     count-- && call->out_len + sizeof(struct lent_object) <= call->out_cap;) {
		struct lent_object *lent = (struct lent_object *)((char *)call->out + call->out_len);

		lent->ino = take_number();
		lent->state.length = take_number();
		lent->state.mtime_ns = (int64_t)take_number();
		lent->state.is_open = take_byte(&input) % 2;
		call->out_len += sizeof(*lent);
	}
	return 0;
}

static int serve_any_file(struct rpc *call)
{
	const uint64_t len = take_number();

	call->out_len = MIN(len, call->out_cap);
	memset(call->out, 1, call->out_len);
	return 0;
}

static int serve_any_read(struct rpc *call)
{
	struct lend_read_rep *rep = call->rep;

	if (!input.size)
		return -EIO;
	rep->zeros = take_number();
	rep->lost = take_number();
	return serve_any_file(call);
}

static int fetch_anything(void *arg)
{
	struct reason why;

	(void)arg;
	rpc_serve(OP_LEND_LIST, serve_any_list);
	rpc_serve(OP_LEND_READ, serve_any_read);
	rpc_serve(OP_LEND_FILE, serve_any_file);
	job.disk_paths[0] = make_folder(SCRATCH);
	why.text[0] = '\0';
	MUST(fetch_copy(job.self, SCRATCH, &why) == 0 || why.text[0]);
	nftw(job.disk_paths[0], remove_entry, 8, FTW_DEPTH | FTW_PHYS);
	free(job.disk_paths[0]);
	return 0;
}

static void judge_anything(void)
{
	json_t *all = json_read((const char *)input.data, input.size), *sum, *again = json_object();

	sum = evidence_sum(all ? all : json_array());
	for (uint32_t node = 0; node < 4; node++) {
		const struct least_epochs least = lineage_get(json_object_get(sum, "lineage"), node);

		MUST(least.data <= least.names && least.names <= least.daemon && least.daemon <= INT32_MAX);
		evidence_standing(sum, json_array_get(all, node));
		evidence_against_copy(sum, node, 4);
	}
	lineage_merge(again, json_object_get(sum, "lineage"));
	MUST(!lineage_merge(again, json_object_get(sum, "lineage")));
	json_decref(again);
	json_decref(sum);
}

static void start(void)
{
	static struct job_node self = { .host = "host" };
	struct reason why;

	job.nodes = &self;
	job.nr_nodes = job.nr_disks = 1;
	job.disk_paths[0] = lender_path = make_folder(SECOND_FOLDER);
	make_copy();
	MUST(atexit(remove_lender) == 0 && sodium_init() >= 0 && loop_start() == 0 && lend_open(&why) == 0);
	lend_define();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	uint8_t choice;

	if (!lender_path)
		start();
	input = (struct input){ data, size };
	choice = take_byte(&input) % 3;
	if (choice == 2)
		judge_anything();
	else
		loop_call(choice ? fetch_anything : ask_lender, NULL);
	return 0;
}
