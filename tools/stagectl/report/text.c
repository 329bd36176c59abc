/* The report for a terminal. Its length does not grow with the job: of many nodes it lists the busiest. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/text.h"
#include "tools/stagectl/report/model.h"

#define MAX_NODES_LISTED 32
#define MAX_TRANSFERS_LISTED 20
#define LINE_COLUMNS 100

static struct size_text size_at(const json_t *object, const char *path)
{
	return size_text(count_at(object, path));
}

static struct time_text time_at(const json_t *object, const char *path)
{
	return time_text(count_at(object, path));
}

static struct size_text percent_text(uint64_t part, uint64_t whole)
{
	struct size_text share = { "-" };

	if (whole)
		snprintf(share.text, sizeof(share.text), "%u%%", percent(part, whole));
	return share;
}

static struct size_text remote_share(const json_t *counts)
{
	uint64_t remote = count_at(counts, "remote_bytes");

	return percent_text(remote, remote + count_at(counts, "local_bytes"));
}

/* Ends the line with a name. */
static void print_name(FILE *stream, const json_t *name, const char *after)
{
	char *text = text_shown(name);

	fprintf(stream, "%s%s\n", json_is_string(name) ? text : "(name unknown)", after);
	free(text);
}

void print_wrapped(FILE *stream, const char *head, const char *text)
{
	const size_t indent = strlen(head), most = LINE_COLUMNS - indent;

	for (; *text; head = "") {
		size_t len = strlen(text);
		const char *gap = len > most ? memrchr(text, ' ', most) : NULL;

		if (len > most && !gap)
			gap = strchr(text, ' ');
		len = gap ? (size_t)(gap - text) : len;
		fprintf(stream, "%-*s%.*s\n", (int)indent, head, (int)len, text);
		text += len + (gap != NULL);
	}
}

static void print_remarks(FILE *stream, const char *title, const json_t *remarks)
{
	const json_t *remark;
	size_t i;

	fprintf(stream, "\n%s%s\n", title, json_array_size(remarks) ? "" : ": none");
	json_array_foreach(remarks, i, remark)
		print_wrapped(stream, "  - ", json_get_word(remark, "text"));
}

static void print_paths(FILE *stream, const json_t *io)
{
	static const char *const names[] = { "write", "read" };

	fprintf(stream, "\n%-19s %11s %11s %11s %11s %10s\n", "DATA PATH", "BYTES", "LOCAL", "REMOTE", "CALLS", "TIME");
	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		const json_t *way = json_object_get(io, names[i]);

		fprintf(stream, "%-5s %-13s %11s %11s %11s %11" PRIu64 " %10s\n", names[i], "daemon",
			size_at(way, "daemon.bytes").text, size_at(way, "daemon.local_bytes").text,
			size_at(way, "daemon.remote_bytes").text, count_at(way, "daemon.calls"),
			time_at(way, "daemon.ns").text);
		if (count_at(way, "staging.bytes"))
			fprintf(stream, "%-5s %-13s %11s %11s %11s\n", names[i], "staging",
				size_at(way, "staging.bytes").text, size_at(way, "staging.local_bytes").text,
				size_at(way, "staging.remote_bytes").text);
		if (count_at(way, "passthrough.opens"))
			fprintf(stream, "%-5s %-13s %11s  (%sopens: %" PRIu64 ")\n", names[i], "passthrough",
				i ? "not seen" : size_at(way, "passthrough.bytes").text, i ? "" : "growth of files; ",
				count_at(way, "passthrough.opens"));
		if (count_at(way, "preload.calls"))
			fprintf(stream, "%-5s %-13s %11s %11s %11s %11" PRIu64 "\n", names[i], "preload",
				size_at(way, "preload.granted_bytes").text, size_at(way, "preload.granted_bytes").text,
				size_text(0).text, count_at(way, "preload.calls"));
	}
}

static void print_sizes(FILE *stream, const json_t *io)
{
	const json_t *writes = member_at(io, "write.daemon"), *reads = member_at(io, "read.daemon");
	const size_t nr_classes = json_array_size(json_object_get(writes, "sizes"));

	if (!count_at(writes, "calls") && !count_at(reads, "calls"))
		return;
	fprintf(stream, "\n%-19s %11s %5s %11s\n", "CALL SIZE", "WRITES", "", "READS");
	for (size_t i = 0; i < nr_classes; i++) {
		uint64_t written = (uint64_t)json_integer_value(json_array_get(json_object_get(writes, "sizes"), i));
		uint64_t read = (uint64_t)json_integer_value(json_array_get(json_object_get(reads, "sizes"), i));

		if (written || read)
			fprintf(stream, "%-4s %-14s %11" PRIu64 " %5s %11" PRIu64 " %5s\n", i ? "from" : "",
				size_text((1ULL << i) / 2).text, written,
				percent_text(written, count_at(writes, "calls")).text, read,
				percent_text(read, count_at(reads, "calls")).text);
	}
}

static void print_metadata(FILE *stream, json_t *metadata)
{
	bool titled = false;
	const char *name;
	json_t *kind;

	json_object_foreach(metadata, name, kind) {
		uint64_t calls = count_at(kind, "calls");

		if (!calls)
			continue;
		if (!titled)
			fprintf(stream, "\n%-19s %11s %10s %10s\n", "OTHER CALLS", "CALLS", "TIME", "EACH");
		titled = true;
		fprintf(stream, "%-19s %11" PRIu64 " %10s %10s\n", name, calls, time_at(kind, "ns").text,
			time_text(count_at(kind, "ns") / calls).text);
	}
}

struct ranked_row {
	const json_t *node;
	uint64_t number, rank;
};

static int by_rank(const void *first, const void *second)
{
	const struct ranked_row *a = first, *b = second;

	if (a->rank != b->rank)
		return a->rank < b->rank ? 1 : -1;
	return a->number < b->number ? -1 : 1;
}

static void print_node(FILE *stream, const json_t *node)
{
	fprintf(stream, "%5" PRIu64, count_at(node, "node"));
	if (node_is_up(node))
		fprintf(stream, " %10s %10s %6s %10" PRIu64 " %9s %10s %10s %10s  ", size_at(node, "write_bytes").text,
			size_at(node, "read_bytes").text, remote_share(node).text, count_at(node, "calls"),
			time_at(node, "ns").text, size_at(node, "staged_bytes").text,
			size_at(node, "served_bytes").text, size_at(node, "used_bytes").text);
	else
		fprintf(stream, " %10s %71s  ", "down", "");
	print_name(stream, json_object_get(node, "host"), "");
}

static void print_nodes(FILE *stream, const json_t *nodes)
{
	const size_t count = json_array_size(nodes);
	struct ranked_row *order = xcalloc(count + 1, sizeof(*order));
	const json_t *node;
	size_t n;

	json_array_foreach(nodes, n, node)
		order[n] = (struct ranked_row){ node, n, node_is_up(node) ? count_at(node, "ns") : UINT64_MAX };
	if (count > MAX_NODES_LISTED)
		qsort(order, count, sizeof(*order), by_rank);
	fprintf(stream, "\n%5s %10s %10s %6s %10s %9s %10s %10s %10s  HOST\n", "NODE", "WRITTEN", "READ", "REMOTE",
		"CALLS", "TIME", "STAGED", "SERVED", "STORED");
	for (n = 0; n < MIN(count, MAX_NODES_LISTED); n++)
		print_node(stream, order[n].node);
	if (count > MAX_NODES_LISTED)
		fprintf(stream, "(and %zu more, which took less time; --json and --html have all)\n",
			count - MAX_NODES_LISTED);
	free(order);
}

static void print_imbalance(FILE *stream, const json_t *imbalance)
{
	static const char *const rows[][2] = { { "write_bytes", "written" },
					       { "read_bytes", "read" },
					       { "ns", "time" },
					       { "served_bytes", "served" },
					       { "used_bytes", "stored" } };

	fprintf(stream, "\n%-19s %11s %11s %9s %8s\n", "IMBALANCE", "MOST", "MEAN", "MOST/MEAN", "ON NODE");
	for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
		const json_t *spread = json_object_get(imbalance, rows[i][0]);
		const bool is_time = strcmp(rows[i][0], "ns") == 0;

		if (count_at(spread, "most"))
			fprintf(stream, "%-19s %11s %11s %9.2f %8" PRIu64 "\n", rows[i][1],
				is_time ? time_at(spread, "most").text : size_at(spread, "most").text,
				is_time ? time_at(spread, "mean").text : size_at(spread, "mean").text,
				json_real_value(json_object_get(spread, "ratio")), count_at(spread, "node"));
	}
}

static void print_files(FILE *stream, const json_t *files)
{
	const json_t *file;
	size_t i;

	if (json_array_size(files))
		fprintf(stream, "\n%10s %10s %10s %9s %7s %5s  BUSIEST FILES\n", "WRITTEN", "READ", "CALLS", "TIME",
			"OPENS", "NODES");
	json_array_foreach(files, i, file) {
		char *marks = xasprintf("%s%s%s", count_at(file, "passthrough_opens") ? "  [passthrough]" : "",
					count_at(file, "granted_bytes") ? "  [preload]" : "",
					json_get_bool(file, "removed") ? "  [removed]" : "");

		fprintf(stream, "%10s %10s %10" PRIu64 " %9s %7" PRIu64 " %5" PRIu64 "  ",
			size_at(file, "write_bytes").text, size_at(file, "read_bytes").text, count_at(file, "calls"),
			time_at(file, "ns").text, count_at(file, "opens"), count_at(file, "nodes"));
		print_name(stream, json_object_get(file, "path"), marks);
		free(marks);
	}
}

static void print_unread(FILE *stream, const json_t *unread)
{
	const json_t *largest = json_object_get(unread, "largest"), *file;
	const uint64_t count = count_at(unread, "files");
	size_t i;

	if (count)
		fprintf(stream, "\nStaged in and never read: %" PRIu64 " file%s, %s%s\n", count, count == 1 ? "" : "s",
			size_at(unread, "bytes").text, count > json_array_size(largest) ? "; the largest:" : "");
	json_array_foreach(largest, i, file) {
		fprintf(stream, "%10s  ", size_at(file, "bytes").text);
		print_name(stream, json_object_get(file, "path"), "");
	}
}

static void print_transfers(FILE *stream, const json_t *transfers)
{
	const json_t *latest = json_object_get(transfers, "latest");
	const size_t count = json_array_size(latest), first = count - MIN(count, MAX_TRANSFERS_LISTED);

	if (!count) {
		fprintf(stream, "\nTransfers: %s\n", json_is_null(transfers) ? "not known" : "none");
		return;
	}
	fprintf(stream, "\nTransfers: %" PRIu64 " (files: %" PRIu64 ", %s)%s\n", count_at(transfers, "count"),
		count_at(transfers, "files"), size_at(transfers, "bytes").text, first ? "; the latest:" : "");
	for (size_t i = first; i < count; i++) {
		const json_t *transfer = json_array_get(latest, i);
		double seconds = json_number_value(json_object_get(transfer, "seconds"));
		double rate = seconds > 0 ? (double)count_at(transfer, "bytes") / seconds : 0;
		char *speed = xasprintf(", %s, %s/s", time_text((uint64_t)(seconds * NS_PER_S)).text,
					size_text((uint64_t)rate).text);

		fputs("  ", stream);
		print_name(stream, json_object_get(transfer, "line"), speed);
		free(speed);
	}
}

void report_print_text(FILE *stream, const json_t *report)
{
	const json_t *io = member_at(report, "total.io"), *nodes = json_object_get(report, "nodes");

	fprintf(stream, "I/O of %zu node%s over %s, on ", json_array_size(nodes),
		json_array_size(nodes) == 1 ? "" : "s", time_at(report, "elapsed_ns").text);
	print_name(stream, json_object_get(report, "mount"), "");
	print_remarks(stream, "Advice", json_object_get(report, "advice"));
	print_paths(stream, io);
	print_sizes(stream, io);
	print_metadata(stream, json_object_get(io, "metadata"));
	print_nodes(stream, nodes);
	if (count_at(report, "nodes_up") > 1 && (count_at(report, "total.ns") || count_at(report, "total.used_bytes")))
		print_imbalance(stream, json_object_get(report, "imbalance"));
	print_files(stream, json_object_get(report, "files"));
	print_unread(stream, json_object_get(report, "unread"));
	print_transfers(stream, json_object_get(report, "transfers"));
	print_remarks(stream, "Not seen", json_object_get(report, "unseen"));
}
