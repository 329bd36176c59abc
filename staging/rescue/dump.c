#include "staging/rescue/dump.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RECORDS "records"
#define SLICES "slices"
#define MAX_FACT_BYTES (2 * (size_t)XATTR_SIZE_MAX)

enum fact_kind {
	FACT_RECORD,
	FACT_DOUBTFUL_RECORD,
	FACT_GAP,
	FACT_OBJECT,
	FACT_OPEN_OBJECT,
	FACT_END,
};

/* The key and the value follow. For a gap or an object, the value is three numbers. */
struct fact {
	uint8_t kind, table;
	uint16_t key_len;
	uint32_t value_len;
};

static FILE *open_stream(int work_fd, const char *kind, uint64_t serial, bool writes)
{
	char *name = xasprintf("%s-%" PRIu64, kind, serial);
	int fd =
		openat(work_fd, name, (writes ? O_WRONLY | O_CREAT | O_EXCL : O_RDONLY) | O_NOFOLLOW | O_CLOEXEC, 0600);

	free(name);
	return fd < 0 ? NULL : fdopen(fd, writes ? "w" : "r");
}

static int end_writing(FILE *stream)
{
	int err = fflush(stream) ? -errno : ferror(stream) ? -EIO : 0;

	return fclose(stream) && !err ? -errno : err;
}

static void end_reading(FILE *stream, int work_fd, const char *kind, uint64_t serial)
{
	char *name = xasprintf("%s-%" PRIu64, kind, serial);

	fclose(stream);
	unlinkat(work_fd, name, 0);
	free(name);
}

static void put_fact(FILE *stream, enum fact_kind kind, enum store_table table, struct db_bytes key,
		     struct db_bytes value)
{
	const struct fact fact = { kind, table, (uint16_t)key.len, (uint32_t)value.len };

	fwrite(&fact, sizeof(fact), 1, stream);
	fwrite(key.data, 1, key.len, stream);
	fwrite(value.data, 1, value.len, stream);
}

static void put_numbers(FILE *stream, enum fact_kind kind, uint64_t first, uint64_t second, uint64_t third)
{
	const uint64_t numbers[] = { first, second, third };

	put_fact(stream, kind, TABLE_OTHER, (struct db_bytes){ "", 0 }, DB_BYTES(numbers));
}

static void put_record(void *stream, const struct record *record)
{
	if (record->table == TABLE_SETTINGS ? record->setting.flawed_ino || record->setting.split_dir
					    : record->table < TABLE_OBJECTS)
		put_fact(stream, record->doubtful ? FACT_DOUBTFUL_RECORD : FACT_RECORD, record->table, record->key,
			 record->table == TABLE_ORPHANS ? (struct db_bytes){ "", 0 } : record->value);
}

static void put_gap(void *stream, enum store_table table, uint64_t first, uint64_t last)
{
	put_numbers(stream, FACT_GAP, table, first, last);
}

static void put_object(void *stream, uint64_t ino, uint64_t length, int64_t written_ns, bool is_open)
{
	put_numbers(stream, is_open ? FACT_OPEN_OBJECT : FACT_OBJECT, ino, length, (uint64_t)written_ns);
}

json_t *dump_write(int work_fd, uint32_t volume, size_t index)
{
	FILE *stream = open_stream(work_fd, RECORDS, volume, true);
	json_t *result = NULL;
	int err = -errno;

	if (stream) {
		result = stores_scan(index, &(struct store_sink){ put_record, put_gap, put_object, stream });
		put_numbers(stream, FACT_END, 0, 0, 0);
		err = end_writing(stream);
	}
	if (!err)
		return result;
	json_decref(result);
	return json_pack("{s:s+}", "trouble", "cannot write to the target: ", strerror(-err));
}

static bool pass_on(const struct fact *fact, const char *bytes, const struct superblock *superblock,
		    const struct store_sink *sink)
{
	uint64_t numbers[3];
	struct record record;

	memcpy(numbers, bytes, sizeof(numbers));
	if (fact->kind == FACT_GAP) {
		sink->gap(sink->arg, (enum store_table)MIN(numbers[0], TABLE_OTHER), numbers[1], numbers[2]);
	} else if (fact->kind == FACT_OBJECT || fact->kind == FACT_OPEN_OBJECT) {
		sink->object(sink->arg, numbers[0], numbers[1], (int64_t)numbers[2], fact->kind == FACT_OPEN_OBJECT);
	} else if (record_parse(superblock, fact->table, (struct db_bytes){ bytes, fact->key_len },
				(struct db_bytes){ bytes + fact->key_len, fact->value_len }, &record)) {
		record.doubtful = fact->kind == FACT_DOUBTFUL_RECORD;
		sink->record(sink->arg, &record);
	} else {
		return false;
	}
	return true;
}

int dump_read(int work_fd, uint32_t volume, const struct superblock *superblock, const struct store_sink *sink)
{
	FILE *stream = open_stream(work_fd, RECORDS, volume, false);
	struct fact fact;
	char *bytes;
	int err = -EIO;

	if (!stream)
		return -errno;
	bytes = xcalloc(MAX_FACT_BYTES, 1);
	while (fread(&fact, sizeof(fact), 1, stream) == 1) {
		size_t len = (size_t)fact.key_len + fact.value_len;

		if (fact.kind == FACT_END)
			err = 0;
		if (!err || len > MAX_FACT_BYTES || fread(bytes, 1, len, stream) != len ||
		    !pass_on(&fact, bytes, superblock, sink))
			break;
	}
	free(bytes);
	end_reading(stream, work_fd, RECORDS, volume);
	return err;
}

int slices_write(int work_fd, uint64_t serial, const struct rows *slices)
{
	FILE *stream = open_stream(work_fd, SLICES, serial, true);

	if (!stream)
		return -errno;
	fwrite(slices->data, slices->row_bytes, slices->count, stream);
	return end_writing(stream);
}

int slices_read(int work_fd, uint64_t serial, size_t count, struct rows *slices)
{
	FILE *stream = open_stream(work_fd, SLICES, serial, false);
	int err = 0;

	if (!stream)
		return -errno;
	while (!err && slices->count < count)
		err = fread(rows_add(slices, 0, 0), slices->row_bytes, 1, stream) == 1 ? 0 : -EIO;
	end_reading(stream, work_fd, SLICES, serial);
	return err;
}
