/* The files of a run. Each rank keeps a list of what it alone must remove. */
#include "bench/stagebench/core/files.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bench/stagebench/core/pattern.h"

struct made {
	char *path;
	int depth; /* of a directory below run.dir; 0 for a file */
};

static struct made *made;
static size_t nr_made, made_room;
static bool made_top;
static _Atomic int64_t checked_bytes;

/* Returns the part below run.dir. */
static const char *format_path(char path[PATH_MAX], const char *format, va_list args)
{
	char *name = stpcpy(stpcpy(path, run.dir), "/");
	int room = (int)(PATH_MAX - (name - path));

	if (vsnprintf(name, (size_t)room, format, args) >= room)
		run_fail("a name below %s is too long", run.dir);
	return name;
}

void file_name(struct bench_file *file, int64_t step, const char *format, ...)
{
	uint64_t salt = pattern_mix(pattern_mix((uint64_t)run.seed) + (uint64_t)run.generation) + (uint64_t)step;
	va_list args;

	va_start(args, format);
	file->key = pattern_key(format_path(file->path, format, args), salt);
	va_end(args);
}

void file_fill(const struct bench_file *file, int64_t offset, void *data, int64_t bytes)
{
	pattern_fill(file->key, offset, data, (size_t)bytes);
}

static _Noreturn void mismatch(const struct bench_file *file, int64_t offset, unsigned char found,
			       unsigned char expected)
{
	run_fail("wrong data in %s at offset %" PRId64 ": read 0x%02x, expected 0x%02x", file->path, offset, found,
		 expected);
}

void file_check_part(const struct bench_file *file, uint64_t key, int64_t start, int64_t offset, const void *data,
		     int64_t bytes)
{
	int64_t same = (int64_t)pattern_compare(key, offset, data, (size_t)bytes);
	unsigned char expected;

	checked_bytes += same;
	if (same == bytes)
		return;
	pattern_fill(key, offset + same, &expected, 1);
	mismatch(file, start + offset + same, ((const unsigned char *)data)[same], expected);
}

void file_check(const struct bench_file *file, int64_t offset, const void *data, int64_t bytes)
{
	file_check_part(file, file->key, 0, offset, data, bytes);
}

void file_check_equal(const struct bench_file *file, int64_t offset, const void *data, const void *expected,
		      int64_t bytes)
{
	const unsigned char *a = data, *b = expected;

	for (int64_t i = 0; i < bytes; i++)
		if (a[i] != b[i])
			mismatch(file, offset + i, a[i], b[i]);
	checked_bytes += bytes;
}

void file_check_size(const struct bench_file *file, int64_t bytes)
{
	struct stat st;

	if (stat(file->path, &st))
		run_fail_errno("stat", file->path);
	if (st.st_size != bytes)
		run_fail("wrong size of %s: it ends at offset %" PRId64 ", expected %" PRId64, file->path,
			 (int64_t)st.st_size, bytes);
}

int64_t files_checked_bytes(void)
{
	return checked_bytes;
}

static void remember(const char *path, int depth)
{
	if (nr_made == made_room) {
		made_room = 2 * made_room + 64;
		made = run_resize(made, made_room, sizeof(*made));
	}
	made[nr_made].path = memcpy(run_alloc(strlen(path) + 1, 1), path, strlen(path) + 1);
	made[nr_made++].depth = depth;
}

void file_claim(const struct bench_file *file)
{
	struct stat st;

	if (run.read_only)
		return;
	if (lstat(file->path, &st)) {
		if (errno != ENOENT)
			run_object("cannot use %s: %s", file->path, strerror(errno));
	} else if (!run.overwrite) {
		run_object("%s exists; choose another directory, or replace it with --overwrite", file->path);
	} else if (unlink(file->path) && errno != ENOENT) {
		run_object("cannot replace %s: %s", file->path, strerror(errno));
	}
	remember(file->path, 0);
}

void files_mkdir(const char *format, ...)
{
	char path[PATH_MAX];
	const char *name;
	va_list args;
	int depth = 1;

	va_start(args, format);
	name = format_path(path, format, args);
	va_end(args);
	for (; *name; name++)
		depth += *name == '/';
	if (mkdir(path, 0775) == 0)
		remember(path, depth);
	else if (errno != EEXIST)
		run_fail_errno("make the directory", path);
}

void files_open_dir(void)
{
	struct stat st;

	if (!run.read_only && stat(run.dir, &st) && errno == ENOENT) {
		made_top = mkdir(run.dir, 0775) == 0;
		if (!made_top && errno != EEXIST)
			run_object("cannot make the directory %s: %s", run.dir, strerror(errno));
	}
	if (stat(run.dir, &st))
		run_object("cannot use the directory %s: %s", run.dir, strerror(errno));
	else if (!S_ISDIR(st.st_mode))
		run_object("%s is not a directory", run.dir);
	run_agree();
}

/* A directory that is not empty holds something that is not ours to remove. */
static void remove_dir(const char *path)
{
	if (rmdir(path) && errno != ENOTEMPTY && errno != EEXIST && errno != ENOENT)
		run_fail_errno("remove", path);
}

void files_remove(void)
{
	int64_t deepest = 0;

	run_barrier();
	for (size_t i = 0; i < nr_made; i++) {
		if (made[i].depth > deepest)
			deepest = made[i].depth;
		if (!made[i].depth && unlink(made[i].path) && errno != ENOENT)
			run_fail_errno("remove", made[i].path);
	}
	/* Level by level, since another rank may have made what is inside. */
	for (int64_t depth = run_max(deepest); depth > 0; depth--) {
		for (size_t i = 0; i < nr_made; i++)
			if (made[i].depth == depth)
				remove_dir(made[i].path);
		run_barrier();
	}
	while (nr_made)
		free(made[--nr_made].path);
	if (made_top && run.repeat == run.repeats - 1)
		remove_dir(run.dir);
}

void files_forget(void)
{
	while (nr_made)
		free(made[--nr_made].path);
	made_top = false;
	checked_bytes = 0;
}
