/* Manifests, whose pairs must come back when written out; and each pair as a pattern and a path, against fnmatch(). */
#include <fnmatch.h>

#include "staging/common/filter.h"
#include "staging/common/manifest.h"
#include "staging/common/path.h"
#include "tests/fuzz/fuzz.h"

static struct manifest *start(struct manifest *manifest, const void *text, size_t len)
{
	manifest->line = 0;
	manifest->bytes = 0;
	manifest->file = fmemopen((void *)text, len, "r");
	MUST(manifest->file);
	return manifest;
}

static void check_written_out(const char *source, const char *target)
{
	static struct manifest again;
	char *line = xasprintf("\"%s\" \"%s\"\n", source, target);
	struct reason why;

	MUST(manifest_next(start(&again, line, strlen(line)), &why) == 1);
	MUST(strcmp(again.names[0], source) == 0 && strcmp(again.names[1], target) == 0);
	MUST(manifest_next(&again, &why) == 0);
	fclose(again.file);
	free(line);
}

/* Where rsync's patterns and the shell's agree: one name, no "**", no escape, and no bracket within a bracket. */
static bool is_shell_pattern(const char *pattern)
{
	return !strpbrk(pattern, "/\\") && !strstr(pattern, "**") && strchr(pattern, '[') == strrchr(pattern, '[');
}

static void check_pattern(const char *pattern, const char *path)
{
	const char *slash = strrchr(path, '/');
	struct filter filter = { 0 };
	int err = filter_add(&filter, false, pattern);
	bool admitted = filter_admits(&filter, path, false);

	MUST(err ? (err == -EINVAL || err == -E2BIG) && admitted : filter.count == 1);
	MUST(admitted || !filter_reaches(&filter, path, false));
	MUST(admitted || !filter_admits(&filter, path, true));
	if (!err && is_shell_pattern(pattern))
		MUST(admitted == (fnmatch(pattern, slash ? slash + 1 : path, 0) != 0));
	filter_clear(&filter);
}

static void check_path(const char *path)
{
	char *parent, *joined;

	if (!path_valid(path))
		return;
	MUST(!strstr(path, "/../") && !strstr(path, "//"));
	parent = path_parent(path);
	joined = path_join(parent, path_name(path));
	MUST(path_valid(parent) && path_within(path, parent) && strcmp(joined, path) == 0);
	free(joined);
	free(parent);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct manifest manifest;
	unsigned int line = 0;
	int result;

	manifest.line = 0;
	manifest.bytes = 0;
	manifest.file = fdopen(file_of(data, size), "r");
	do {
		struct reason why = { "" };

		result = manifest_next(&manifest, &why);
		MUST(manifest.line > line && manifest.line <= size + 2 && (result >= 0 || *why.text));
		line = manifest.line;
		if (result != 1)
			continue;
		for (int i = 0; i < 2; i++)
			MUST(*manifest.names[i] && !strpbrk(manifest.names[i], "\"\n"));
		check_written_out(manifest.names[0], manifest.names[1]);
		check_pattern(manifest.names[0], manifest.names[1]);
		check_path(manifest.names[1]);
	} while (result == 1 || result == -EINVAL);
	fclose(manifest.file);
	return 0;
}
