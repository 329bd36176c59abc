/* Paths and made-up names: see path.h. Nothing here touches a file system. */
#include "staging/common/path.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#define TEMP_PREFIX ".stagefs-"
#define TEMP_SUFFIX ".tmp"
#define ASIDE_SUFFIX ".kept"
#define TAG_DIGITS 8
#define HASH_DIGITS 16
#define HEX_DIGITS "0123456789abcdef"

char *path_join(const char *dir, const char *name)
{
	if (!strcmp(name, "."))
		return xstrdup(dir);
	return xasprintf("%s/%s", strcmp(dir, "/") ? dir : "", name);
}

char *path_parent(const char *path)
{
	char *parent = xstrdup(path);
	char *slash = strrchr(parent, '/');

	slash[slash == parent] = '\0';
	return parent;
}

const char *path_name(const char *path)
{
	const char *name = strrchr(path, '/') + 1;

	return *name ? name : ".";
}

bool path_within(const char *path, const char *dir)
{
	size_t len = strlen(dir);

	return len == 1 || (!strncmp(path, dir, len) && (path[len] == '/' || !path[len]));
}

void path_widen(char *dir, const char *path)
{
	while (!path_within(path, dir)) {
		char *slash = strrchr(dir, '/');

		slash[slash == dir] = '\0';
	}
}

bool path_valid(const char *path)
{
	if (path[0] != '/' || strlen(path) > PATH_MOST_BYTES)
		return false;
	if (!path[1])
		return true;
	while (*path++) {
		size_t len = strcspn(path, "/");

		if (len > NAME_BYTES || (len <= 2 && strspn(path, ".") == len))
			return false;
		path += len;
	}
	return true;
}

bool path_step(const char **path, char name[NAME_BYTES + 1])
{
	const char *start = *path + strspn(*path, "/");
	size_t len = strcspn(start, "/");

	*path = start + len;
	snprintf(name, NAME_BYTES + 1, "%.*s", (int)len, start);
	return len > 0;
}

uint64_t path_hash(const char *text)
{
	return XXH3_64bits(text, strlen(text));
}

struct name temp_name(uint32_t job_tag, const char *name)
{
	struct name temp;

	snprintf(temp.text, sizeof(temp.text), TEMP_PREFIX "%08" PRIx32 "-%016" PRIx64 TEMP_SUFFIX, job_tag,
		 path_hash(name));
	return temp;
}

bool temp_name_parse(const char *name, uint32_t *job_tag, uint64_t *name_hash)
{
	const char *tag, *hash;

	if (strncmp(name, TEMP_PREFIX, strlen(TEMP_PREFIX)) != 0)
		return false;
	tag = name + strlen(TEMP_PREFIX);
	if (strspn(tag, HEX_DIGITS) != TAG_DIGITS || tag[TAG_DIGITS] != '-')
		return false;
	hash = tag + TAG_DIGITS + 1;
	if (strspn(hash, HEX_DIGITS) != HASH_DIGITS || strcmp(hash + HASH_DIGITS, TEMP_SUFFIX) != 0)
		return false;
	*job_tag = (uint32_t)strtoul(tag, NULL, 16);
	*name_hash = strtoull(hash, NULL, 16);
	return true;
}

bool name_is_leftover(const char *name)
{
	uint64_t hash;
	uint32_t tag;

	return temp_name_parse(name, &tag, &hash) || fnmatch(TEMP_PREFIX "*.kept", name, 0) == 0;
}

bool backup_name(const char *name, struct name *backup)
{
	return snprintf(backup->text, sizeof(backup->text), "%s" BACKUP_SUFFIX, name) <= NAME_BYTES;
}

struct name conflict_name(const char *name, uint32_t mark)
{
	const int room = NAME_BYTES - (int)strlen(".conflict-") - TAG_DIGITS;
	struct name aside;

	/* Long names that are cut to the same text must still differ. */
	if (strlen(name) > (size_t)room)
		mark ^= (uint32_t)path_hash(name);
	snprintf(aside.text, sizeof(aside.text), "%.*s.conflict-%08" PRIx32, room, name, mark);
	return aside;
}

struct name aside_name(uint32_t job_tag, const char *name, bool is_foreign)
{
	const int room = NAME_BYTES - (int)strlen(TEMP_PREFIX "." ASIDE_SUFFIX) - TAG_DIGITS;
	struct name aside;

	if (is_foreign)
		return conflict_name(name, job_tag);
	if (strlen(name) <= (size_t)room)
		snprintf(aside.text, sizeof(aside.text), TEMP_PREFIX "%08" PRIx32 ".%.*s" ASIDE_SUFFIX, job_tag, room,
			 name);
	else
		snprintf(aside.text, sizeof(aside.text), TEMP_PREFIX "%08" PRIx32 ".%.*s%016" PRIx64 ASIDE_SUFFIX,
			 job_tag, room - HASH_DIGITS, name, path_hash(name));
	return aside;
}

bool aside_name_is_hidden(const char *name)
{
	const size_t len = strlen(TEMP_PREFIX);

	return !strncmp(name, TEMP_PREFIX, len) && strspn(name + len, HEX_DIGITS) == TAG_DIGITS &&
	       name[len + TAG_DIGITS] == '.' && !strcmp(strrchr(name, '.'), ASIDE_SUFFIX);
}

bool aside_name_is_own(uint32_t job_tag, const char *name)
{
	return aside_name_is_hidden(name) && strtoul(name + strlen(TEMP_PREFIX), NULL, 16) == job_tag;
}

char *name_with_number(const char *name, uint64_t number, const char *ending)
{
	int room = NAME_BYTES - (int)strlen(ending) - (int)strlen(".0123456789abcdef");

	return xasprintf("%.*s.%" PRIx64 "%s", room, name, number, ending);
}
