/* Makes the report out of the nodes' rows: each node's summary, the job's totals, and imbalance. */
#include "tools/stagectl/report/model.h"

#include <stdlib.h>
#include <string.h>

json_t *member_at(const json_t *object, const char *path)
{
	for (;;) {
		size_t len = strcspn(path, ".");
		char key[32];
		json_t *member;

		snprintf(key, sizeof(key), "%.*s", (int)len, path);
		member = json_object_get(object, key);
		if (!member || !path[len])
			return member;
		object = member;
		path += len + 1;
	}
}

uint64_t count_at(const json_t *object, const char *path)
{
	return (uint64_t)json_integer_value(member_at(object, path));
}

bool node_is_up(const json_t *node)
{
	return strcmp(json_get_word(node, "state"), "up") == 0;
}

static json_int_t plus(uint64_t a, uint64_t b)
{
	return (json_int_t)MIN(a + b, INT64_MAX);
}

/* Adds every number in `share` to the one at the same place in `sum`, which gains what it lacks. */
static void add_up(json_t *sum, json_t *share) /* NOLINT(misc-no-recursion): as deep as a node's row */
{
	const char *key;
	json_t *value;
	size_t i;

	if (json_is_integer(share))
		json_integer_set(sum, plus((uint64_t)json_integer_value(sum), (uint64_t)json_integer_value(share)));
	json_object_foreach(share, key, value)
		if (json_object_get(sum, key))
			add_up(json_object_get(sum, key), value);
		else
			json_object_set_new(sum, key, json_deep_copy(value));
	json_array_foreach(share, i, value)
		if (i < json_array_size(sum))
			add_up(json_array_get(sum, i), value);
		else
			json_array_append_new(sum, json_deep_copy(value));
}

json_t *timeline_fold(const json_t *timeline, int64_t step_ns)
{
	const size_t factor = (size_t)MAX(step_ns / MAX(json_get_int(timeline, "step_ns"), 1), 1);
	json_t *folded = json_pack("{s:I}", "step_ns", (json_int_t)step_ns), *series, *value;
	const char *key;
	size_t i;

	json_object_foreach((json_t *)timeline, key, series) {
		json_t *sums;

		if (!json_is_array(series))
			continue;
		sums = json_array();
		json_array_foreach(series, i, value)
			if (i % factor)
				add_up(json_array_get(sums, i / factor), value);
			else
				json_array_append_new(sums, json_copy(value));
		json_object_set_new(folded, key, sums);
	}
	return folded;
}

static uint64_t both_ways(const json_t *io, const char *path)
{
	return count_at(json_object_get(io, "write"), path) + count_at(json_object_get(io, "read"), path);
}

static uint64_t direct_bytes(const json_t *way)
{
	return count_at(way, "preload.granted_bytes") + count_at(way, "passthrough.bytes");
}

static void set_count(json_t *object, const char *key, uint64_t count)
{
	json_object_set_new(object, key, json_integer(plus(count, 0)));
}

/* Gives a node, or the total, the figures that the tables show. */
static void summarize(json_t *row)
{
	const json_t *io = json_object_get(row, "io");
	uint64_t calls = both_ways(io, "daemon.calls"), ns = both_ways(io, "daemon.ns");
	const uint64_t direct_writes = direct_bytes(json_object_get(io, "write"));
	const uint64_t direct_reads = direct_bytes(json_object_get(io, "read"));
	const char *name;
	json_t *kind;

	json_object_foreach(json_object_get(io, "metadata"), name, kind) {
		calls += count_at(kind, "calls");
		ns += count_at(kind, "ns");
	}
	set_count(row, "write_bytes", count_at(io, "write.daemon.bytes") + direct_writes);
	set_count(row, "read_bytes", count_at(io, "read.daemon.bytes") + direct_reads);
	set_count(row, "local_bytes", both_ways(io, "daemon.local_bytes") + direct_writes + direct_reads);
	set_count(row, "remote_bytes", both_ways(io, "daemon.remote_bytes"));
	set_count(row, "staged_bytes", both_ways(io, "staging.bytes"));
	set_count(row, "served_bytes", both_ways(io, "served_bytes"));
	set_count(row, "passthrough_opens", both_ways(io, "passthrough.opens"));
	set_count(row, "granted_bytes", both_ways(io, "preload.granted_bytes"));
	set_count(row, "calls", calls);
	set_count(row, "ns", ns);
}

/* The first node that is up and has the most of `key`, against the mean of those that are up. */
static json_t *spread_of(const json_t *nodes, const char *key)
{
	size_t n, top = 0, nr_up = 0;
	uint64_t most = 0;
	double sum = 0;
	json_t *node;

	json_array_foreach(nodes, n, node) {
		uint64_t value = count_at(node, key);

		if (!node_is_up(node))
			continue;
		if (!nr_up++ || value > most) {
			most = value;
			top = n;
		}
		sum += (double)value;
	}
	return json_pack("{s:I, s:I, s:I, s:f}", "node", (json_int_t)top, "most", (json_int_t)most, "mean",
			 (json_int_t)(nr_up ? sum / (double)nr_up : 0), "ratio",
			 most ? (double)most * (double)nr_up / sum : 1.0);
}

static json_t *imbalance_of(const json_t *nodes)
{
	static const char *const keys[] = { "write_bytes", "read_bytes", "used_bytes", "served_bytes", "ns" };
	json_t *imbalance = json_object();

	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		json_object_set_new(imbalance, keys[i], spread_of(nodes, keys[i]));
	return imbalance;
}

/* Also gives every node's timeline the same step. */
static json_t *total_of(json_t *nodes)
{
	json_t *total = json_pack("{s:i, s:i, s:{}, s:{}}", "used_bytes", 0, "free_bytes", 0, "io", "timeline"), *node;
	int64_t step_ns = 0;
	const char *key;
	json_t *sum;
	size_t n;

	json_array_foreach(nodes, n, node)
		step_ns = MAX(step_ns, (int64_t)count_at(node, "timeline.step_ns"));
	json_array_foreach(nodes, n, node) {
		if (!node_is_up(node))
			continue;
		if ((int64_t)count_at(node, "timeline.step_ns") != step_ns)
			json_object_set_new(node, "timeline",
					    timeline_fold(json_object_get(node, "timeline"), step_ns));
		summarize(node);
		json_object_foreach(total, key, sum)
			add_up(sum, json_object_get(node, key));
	}
	set_count(json_object_get(total, "timeline"), "step_ns", (uint64_t)step_ns);
	summarize(total);
	return total;
}

static json_t *in_order(json_t *rows)
{
	json_t *nodes = json_array(), *row;
	size_t i;

	for (i = 0; i < json_array_size(rows); i++)
		json_array_append_new(nodes, json_null());
	json_array_foreach(rows, i, row)
		json_array_set(nodes, count_at(row, "node"), row);
	return nodes;
}

static json_t *member_or_null(const json_t *object, const char *key)
{
	json_t *member = json_object_get(object, key);

	return member ? member : json_null();
}

json_t *report_build(json_t *rows, const json_t *reply)
{
	json_t *nodes = in_order(rows), *total = total_of(nodes), *node, *report;
	json_int_t elapsed_ns = 0, nr_up = 0;
	size_t n;

	json_array_foreach(nodes, n, node) {
		elapsed_ns = MAX(elapsed_ns, json_get_int(node, "elapsed_ns"));
		nr_up += node_is_up(node);
	}
	report = json_pack("{s:s, s:O, s:I, s:I, s:[], s:[], s:o, s:o, s:O, s:O, s:o}", "version", STAGEFS_VERSION,
			   "mount", member_or_null(reply, "mount"), "elapsed_ns", elapsed_ns, "nodes_up", nr_up,
			   "advice", "unseen", "total", total, "imbalance", imbalance_of(nodes), "files",
			   member_or_null(reply, "files"), "transfers", member_or_null(reply, "transfers"), "nodes",
			   nodes);
	json_object_set(report, "unread", member_or_null(reply, "unread"));
	report_advise(report);
	return report;
}

unsigned int percent(uint64_t part, uint64_t whole)
{
	unsigned int rounded = whole ? (unsigned int)(100.0 * (double)part / (double)whole + 0.5) : 0;

	return part && part < whole ? MIN(MAX(rounded, 1), 99) : rounded;
}

struct time_text time_text(uint64_t ns)
{
	static const struct {
		double ns, below;
		const char *name;
	} units[] = { { 1e3, 999.95, "us" },
		      { 1e6, 999.95, "ms" },
		      { 1e9, 120, "s" },
		      { 6e10, 120, "min" },
		      { 3.6e12, 1e30, "h" } };
	struct time_text time = { "0 s" };
	size_t i = 0;

	while ((double)ns / units[i].ns >= units[i].below)
		i++;
	if (ns)
		snprintf(time.text, sizeof(time.text), "%.1f %s", (double)ns / units[i].ns, units[i].name);
	return time;
}

/* Characters beyond ASCII that a terminal obeys, or that reorder or break a line. */
static bool steers(uint32_t point)
{
	return (point >= 0x80 && point <= 0x9f) || point == 0x61c || point == 0x200e || point == 0x200f ||
	       (point >= 0x2028 && point <= 0x202e) || (point >= 0x2066 && point <= 0x2069);
}

char *text_shown(const json_t *string)
{
	const unsigned char *at = (const unsigned char *)(json_is_string(string) ? json_string_value(string) : "");
	char *text = xmalloc(4 * json_string_length(string) + 1), *end = text;

	while (*at) {
		size_t len = *at < 0x80 ? 1 : *at < 0xe0 ? 2 : *at < 0xf0 ? 3 : 4;
		uint32_t point = len == 1 ? *at : *at & (0x7fU >> len);

		for (size_t i = 1; i < len; i++)
			point = point << 6 | (at[i] & 0x3fU);
		if (point == '\n' || point == '\t')
			end = stpcpy(end, point == '\n' ? "\\n" : "\\t");
		else if (point < ' ' || point == 0x7f || (point >= 0xef80 && point <= 0xefff)) /* see json_bytes() */
			end += snprintf(end, 5, "\\x%02x", point & 0xff);
		else if (steers(point))
			end += snprintf(end, 7, "\\u%04x", point & 0xffff);
		else
			end = mempcpy(end, at, len);
		at += len;
	}
	*end = '\0';
	return text;
}
