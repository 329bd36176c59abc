#include "staging/writeback/report.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/base/log.h"
#include "staging/writeback/backing_index.h"
#include "staging/writeback/content.h"

#define LINE_BYTES 1536

static uint32_t all_lost;
static int64_t progress_ns;

void messages_add(struct message_list *lines, const char *format, ...)
{
	char line[LINE_BYTES];
	va_list args;

	if (lines->count++ >= REPORT_MOST_LINES)
		return;
	va_start(args, format);
	vsnprintf(line, sizeof(line), format, args);
	va_end(args);
	if (!lines->kept)
		lines->kept = json_array();
	json_array_append_new(lines->kept, json_bytes(line));
}

void messages_copy(const struct message_list *lines, json_t *array)
{
	if (lines->kept)
		json_array_extend(array, lines->kept);
	if (lines->count > REPORT_MOST_LINES)
		json_array_append_new(array, json_sprintf("and %zu more like these", lines->count - REPORT_MOST_LINES));
}

void messages_add_all(struct message_list *to, const struct message_list *from)
{
	for (size_t i = 0; i < json_array_size(from->kept); i++) {
		char *line = json_bytes_dup(json_array_get(from->kept, i));

		messages_add(to, "%s", line);
		free(line);
	}
	to->count += from->count - json_array_size(from->kept);
}

void messages_clear(struct message_list *lines)
{
	json_decref(lines->kept);
	*lines = (struct message_list){ 0 };
}

const char *report_strerror(int err)
{
	switch (-err) {
	case E_CHANGED:
	case E_CHANGED_EXTERNALLY:
	case E_TAMPERED:
		return "Someone else is changing it";
	case E_TEMP_LOST:
		return "Someone else removed or shortened its temporary file, which held the only copy of a part; save "
		       "what can be "
		       "read, and remove it on the mount";
	case E_UNMOUNTED:
		return "On a node that holds some of it, the directory is missing or its file system is not mounted";
	case E_CANNOT_KEEP:
		return "That file system cannot hold such a file";
	case E_WORKER:
		return "The staging worker process ended, or could not start";
	case EHOSTDOWN:
		return "A node that holds some of it does not answer";
	default:
		return strerror(-err);
	}
}

static uint64_t count_conflicts(void)
{
	const struct index_key key = index_key(KEY_CONFLICT, 0, 0, 0);
	uint64_t count = 0;

	db_read(DB_BACKING, DB_BYTES(key), &count, sizeof(count));
	return count;
}

void report_conflict(const char *format, ...)
{
	const uint64_t count = count_conflicts() + 1;
	const struct index_key count_key = index_key(KEY_CONFLICT, 0, 0, 0);
	const struct index_key key = index_key(KEY_CONFLICT, 1 + count % REPORT_MOST_LINES, 0, 0);
	char line[LINE_BYTES];
	va_list args;

	va_start(args, format);
	vsnprintf(line, sizeof(line), format, args);
	va_end(args);
	log_warning("conflict: %s", line);
	db_put(DB_BACKING, DB_BYTES(count_key), DB_BYTES(count));
	db_put(DB_BACKING, DB_BYTES(key), (struct db_bytes){ line, strlen(line) });
}

uint64_t report_conflicts(json_t *array)
{
	const uint64_t misreads = db_misreads();
	const uint64_t count = count_conflicts(), left_out = count - MIN(count, REPORT_MOST_LINES);

	for (uint64_t serial = left_out + 1; serial <= count; serial++) {
		const struct index_key key = index_key(KEY_CONFLICT, 1 + serial % REPORT_MOST_LINES, 0, 0);
		struct db_bytes value;
		char *line;

		if (db_get(DB_BACKING, DB_BYTES(key), &value))
			continue;
		line = xasprintf("conflict: %.*s", (int)value.len, (const char *)value.data);
		json_array_append_new(array, json_bytes(line));
		free(line);
	}
	if (left_out)
		json_array_append_new(array, json_sprintf("node 0's log has %zu earlier conflicts", (size_t)left_out));
	if (db_misreads() != misreads)
		json_array_append_new(array,
				      json_string("the list of conflicts cannot be read; node 0's log has them"));
	return count;
}

void report_lost(uint32_t lost)
{
	all_lost |= lost;
}

void report_losses(json_t *array)
{
	static const struct {
		uint32_t bit;
		const char *line;
	} losses[] = {
		{ LOST_MODES, "the backing directory did not take some modes" },
		{ LOST_GROUPS,
		  "some files could not keep their group in the backing directory, and are closed to the new one" },
		{ LOST_ACLS, "the backing directory did not take some ACLs" },
		{ LOST_XATTRS, "the backing directory did not take some extended attributes" },
		{ LOST_HARD_LINKS, "some hard links became copies in the backing directory" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(losses); i++)
		if (all_lost & losses[i].bit)
			json_array_append_new(array, json_string(losses[i].line));
}

void report_progress(void)
{
	progress_ns = awake_ns();
}

int64_t report_progress_ns(void)
{
	return progress_ns;
}
