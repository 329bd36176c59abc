/*
 * The report as one page: page.html, with the report as data for its script, and as text for a browser that runs none.
 * No "<" of a user's reaches the page's source, and the script sets only text.
 */
#include <stdlib.h>
#include <string.h>

#include "tools/stagectl/report/model.h"

#define TEXT_MARK "@TEXT@"
#define DATA_MARK "@DATA@"
/* Beyond this many steps in all, the nodes' timelines get longer ones, so that the page stays quick to load. */
#define MAX_NODE_STEPS (128 * 1024)
#define MIN_STEPS 16

/* page.html, which the build turns into an array. */
extern const unsigned char report_page[];

static json_t *node_for_page(const json_t *node, int64_t step_ns)
{
	json_t *copy = json_copy((json_t *)node);

	json_object_del(copy, "io");
	if (node_is_up(node))
		json_object_set_new(copy, "timeline", timeline_fold(json_object_get(node, "timeline"), step_ns));
	return copy;
}

static void print_script_safe(FILE *stream, const json_t *value)
{
	char *text = json_dumps(value, JSON_COMPACT | JSON_ENSURE_ASCII);

	for (const char *at = text; at && *at; at++)
		if (*at == '<')
			fputs("\\u003c", stream);
		else
			putc(*at, stream);
	free(text);
}

/* Makes every string in `value` fit to be read. */
static void show_strings(json_t *value) /* NOLINT(misc-no-recursion): as deep as the report */
{
	const char *key;
	json_t *member;
	size_t i;

	if (json_is_string(value)) {
		char *text = text_shown(value);

		json_string_set(value, text);
		free(text);
	}
	json_object_foreach(value, key, member)
		show_strings(member);
	json_array_foreach(value, i, member)
		show_strings(member);
}

static void print_data(FILE *stream, const json_t *report)
{
	const json_t *nodes = json_object_get(report, "nodes"), *node;
	size_t n, nr_steps = json_array_size(member_at(report, "total.timeline.calls"));
	int64_t step_ns = (int64_t)count_at(report, "total.timeline.step_ns");
	json_t *rows = json_array(), *slim = json_copy((json_t *)report), *data;

	for (; nr_steps / 2 >= MIN_STEPS && nr_steps * json_array_size(nodes) > (size_t)MAX_NODE_STEPS; nr_steps /= 2)
		step_ns *= 2;
	json_array_foreach(nodes, n, node)
		json_array_append_new(rows, node_for_page(node, step_ns));
	json_object_set_new(slim, "nodes", rows);
	data = json_deep_copy(slim);
	show_strings(data);
	print_script_safe(stream, data);
	json_decref(data);
	json_decref(slim);
}

static void print_text(FILE *stream, const json_t *report)
{
	char *text = NULL;
	size_t len = 0;
	FILE *memory = open_memstream(&text, &len);

	if (!memory)
		abort();
	report_print_text(memory, report);
	fclose(memory);
	for (size_t i = 0; i < len; i++)
		if (text[i] == '<' || text[i] == '&')
			fputs(text[i] == '<' ? "&lt;" : "&amp;", stream);
		else
			putc(text[i], stream);
	free(text);
}

/* Prints the page from `from` up to `mark`, and returns what follows that. */
static const char *print_until(FILE *stream, const char *from, const char *mark)
{
	const char *at = strstr(from, mark);

	fwrite(from, 1, (size_t)(at - from), stream);
	return at + strlen(mark);
}

void report_print_page(FILE *stream, const json_t *report)
{
	const char *rest = print_until(stream, (const char *)report_page, TEXT_MARK);

	print_text(stream, report);
	rest = print_until(stream, rest, DATA_MARK);
	print_data(stream, report);
	fputs(rest, stream);
}
