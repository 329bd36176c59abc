/*
 * The report's words: what to change, and what the counts leave out. A rule speaks only when enough is at stake, and
 * claims nothing that bytes which bypassed the daemons could make untrue.
 */
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/text.h"
#include "tools/stagectl/report/model.h"

#define MANY_CALLS 1000
#define MANY_FILES 10000
#define MANY_BYTES (64 * MIB)
#define LONG_NS NS_PER_S
#define SMALL_SIZE_CLASSES 14 /* under 8 KiB */
#define SMALL_FILE_BYTES (64 * KIB)

__attribute__((format(printf, 4, 5))) static void say(json_t *report, const char *list, const char *id,
						      const char *format, ...)
{
	va_list args;
	char *text;

	va_start(args, format);
	if (vasprintf(&text, format, args) < 0)
		abort();
	va_end(args);
	json_array_append_new(json_object_get(report, list),
			      json_pack("{s:s, s:o}", "id", id, "text", json_bytes(text)));
	free(text);
}

static const char *plural(uint64_t count)
{
	return count == 1 ? "" : "s";
}

static const json_t *direction(const json_t *report, bool write)
{
	return member_at(report, write ? "total.io.write" : "total.io.read");
}

static bool all_writes_counted(const json_t *report)
{
	return !count_at(report, "total.io.write.passthrough.opens") && !count_at(report, "total.io.preload_uncounted");
}

/* The kernel's cache may have served any number of reads. */
static const char *if_seen(const json_t *report, bool write)
{
	return write && all_writes_counted(report) && !count_at(report, "total.io.write.preload.calls")
		       ? ""
		       : " through the daemons";
}

static bool mostly_remote(const json_t *way)
{
	return count_at(way, "daemon.remote_bytes") > count_at(way, "daemon.local_bytes");
}

static void advise_on_sizes(json_t *report, bool write)
{
	const json_t *way = direction(report, write), *sizes = member_at(way, "daemon.sizes");
	uint64_t calls = count_at(way, "daemon.calls"), small = 0;
	const char *remedy = "use 'stagectl exec', which spares local calls the trip to the daemon, or larger buffers";

	for (size_t i = 0; i < SMALL_SIZE_CLASSES; i++)
		small += (uint64_t)json_integer_value(json_array_get(sizes, i));
	if (small < MANY_CALLS || 2 * small <= calls)
		return;
	if (mostly_remote(way))
		remedy = "use larger buffers or collective MPI-IO, since most of the data crosses the network";
	else if (count_at(way, "preload.calls"))
		remedy = "use larger buffers, since 'stagectl exec' did not take these calls";
	say(report, "advice", write ? "small-writes" : "small-reads", "%u%% of %s%s are under 8 KiB: %s.",
	    percent(small, calls), write ? "writes" : "reads", if_seen(report, write), remedy);
}

static void advise_on_reach(json_t *report, bool write)
{
	const json_t *way = direction(report, write);
	uint64_t remote = count_at(way, "daemon.remote_bytes"), all = remote + count_at(way, "daemon.local_bytes");

	if (remote < MANY_BYTES || !mostly_remote(way))
		return;
	say(report, "advice", write ? "remote-writes" : "remote-reads", "%u%% of the bytes %s%s (%s) %s.",
	    percent(remote, all), write ? "written" : "read", if_seen(report, write), size_text(remote).text,
	    write ? "went to other nodes: if each node has room for what it writes, 'stagectl layout DIR local' keeps "
		    "new files there"
		  : "came from other nodes: read files on the node that wrote them, and put input where its readers "
		    "are with 'stagectl in --place'");
}

/* Whether one node has much, and over twice the mean of the others. */
static bool stands_out(const json_t *report, const char *key, uint64_t *node, unsigned int *share)
{
	const json_t *spread = json_object_get(json_object_get(report, "imbalance"), key);
	uint64_t most = count_at(spread, "most"), all = count_at(json_object_get(report, "total"), key);
	uint64_t nr_up = count_at(report, "nodes_up");

	*node = count_at(spread, "node");
	*share = percent(most, all);
	return nr_up > 1 && most >= MANY_BYTES && most / 2 > (all - most) / (nr_up - 1);
}

static void advise_on_imbalance(json_t *report)
{
	unsigned int share;
	uint64_t node;

	if (all_writes_counted(report) && stands_out(report, "write_bytes", &node, &share))
		say(report, "advice", "one-writer",
		    "Node %" PRIu64
		    " wrote %u%% of all bytes: let ranks on every node write, so that every disk works.",
		    node, share);
	if (stands_out(report, "served_bytes", &node, &share))
		say(report, "advice", "one-server",
		    "Node %" PRIu64 " served %u%% of the bytes that crossed the network: 'stagectl layout DIR stripe' "
		    "spreads new files that many nodes use.",
		    node, share);
}

static void advise_on_room(json_t *report)
{
	size_t n, first = 0, nr_full = 0;
	json_t *node;

	json_array_foreach(json_object_get(report, "nodes"), n, node)
		if (count_at(node, "free_bytes") < count_at(node, "used_bytes") / 9 && !nr_full++)
			first = n;
	if (nr_full)
		say(report, "advice", "full-store",
		    "%zu store%s over 90%% full, node %zu's %s: what does not fit goes to other nodes. Stage finished "
		    "files out with --remove, or choose a larger --store.",
		    nr_full, nr_full == 1 ? " is" : "s are", first, nr_full == 1 ? "alone" : "first");
}

static void advise_on_time(json_t *report)
{
	const json_t *io = member_at(report, "total.io");
	uint64_t all = count_at(report, "total.ns");
	uint64_t sync = count_at(io, "metadata.fsync.ns"), lock = count_at(io, "metadata.lock.ns");
	uint64_t names = all - sync - lock - count_at(io, "write.daemon.ns") - count_at(io, "read.daemon.ns");
	uint64_t opens = count_at(io, "opens");

	if (sync >= LONG_NS && 2 * sync > all && count_at(io, "metadata.fsync.calls") >= MANY_CALLS / 10)
		say(report, "advice", "fsync",
		    "fsync took %u%% of the daemons' time (%s): other nodes see writes without it, and results are "
		    "safe only once staged out, so call it less often.",
		    percent(sync, all), time_text(sync).text);
	if (lock >= LONG_NS && 2 * lock > all)
		say(report, "advice", "locks",
		    "Locks took %u%% of the daemons' time (%s): writes to separate ranges of a file need none.",
		    percent(lock, all), time_text(lock).text);
	if (names >= LONG_NS && 2 * names > all && opens >= MANY_FILES)
		say(report, "advice", "metadata",
		    "Calls that move no data took %u%% of the daemons' time (%s, with %" PRIu64
		    " opens): keep files open, or use fewer and larger ones.",
		    percent(names, all), time_text(names).text, opens);
}

static void advise_on_transfers(json_t *report)
{
	const json_t *transfers = json_object_get(report, "transfers");
	uint64_t files = count_at(transfers, "files"), bytes = count_at(transfers, "bytes");
	uint64_t unfinished = count_at(transfers, "unfinished");

	if (unfinished)
		say(report, "advice", "unfinished-transfers",
		    "%" PRIu64 " transfer%s failed or did not run to the end: unless you have repeated %s, files may "
		    "be missing at the target.",
		    unfinished, plural(unfinished), unfinished == 1 ? "it" : "them");
	if (files >= MANY_FILES && bytes / files < SMALL_FILE_BYTES)
		say(report, "advice", "small-files",
		    "Transfers moved %" PRIu64 " files of %s on average: one tar archive, made or unpacked on the "
		    "mount, is far less work for a parallel file system.",
		    files, size_text(bytes / files).text);
}

static void list_unseen(json_t *report)
{
	const json_t *total = json_object_get(report, "total");
	uint64_t down = json_array_size(json_object_get(report, "nodes")) - count_at(report, "nodes_up");
	uint64_t through = count_at(total, "passthrough_opens"), opens = count_at(total, "io.opens");
	uint64_t uncounted = count_at(total, "io.preload_uncounted");

	if (down)
		say(report, "unseen", "nodes-down",
		    "%" PRIu64 " node%s did not answer, and every sum lacks %s share%s.", down, plural(down),
		    down == 1 ? "its" : "their",
		    json_is_null(json_object_get(report, "transfers")) ? "; node 0 has the list of transfers" : "");
	if (through)
		say(report, "unseen", "passthrough",
		    "%" PRIu64 " of %" PRIu64 " open%s used passthrough: the kernel reads and writes those files "
		    "itself. Their growth counts as written; their calls, reads and overwrites are not counted. "
		    "'stagectl up --no-passthrough' counts them, at a cost in speed.",
		    through, opens, plural(opens));
	if (uncounted)
		say(report, "unseen", "preload",
		    "For %" PRIu64 " open%s, the preload library could not reach the daemon's System V shared memory, "
		    "as in a container with its own IPC namespace. What it moved there is not counted.",
		    uncounted, plural(uncounted));
	if (count_at(total, "io.files_dropped"))
		say(report, "unseen", "many-files",
		    "A node used more files than it keeps counts for. Totals are exact; a file that was idle while "
		    "many others passed may show too little.");
	say(report, "unseen", "kernel",
	    "What the kernel answers from its caches (names, attributes, and pages that were read before) is not "
	    "counted, and what it reads ahead is. Times are those in the daemons, summed over calls that may overlap.");
}

void report_advise(json_t *report)
{
	advise_on_transfers(report);
	advise_on_room(report);
	advise_on_sizes(report, true);
	advise_on_sizes(report, false);
	advise_on_reach(report, true);
	advise_on_reach(report, false);
	advise_on_imbalance(report);
	advise_on_time(report);
	list_unseen(report);
}
