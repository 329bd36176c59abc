/*
 * Byte 0xNN that is no part of valid UTF-8 travels as U+EFNN. A name that itself holds one of U+EF80 to U+EFFF has that
 * character's three bytes escaped in the same way, so that the mapping can always be undone.
 */
#include "fs/control/json.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/util.h"

/* The byte that the character at `at` stands for, or 0 if it is no escape. */
static unsigned char escaped_byte(const unsigned char *at)
{
	if (at[0] != 0xee || (at[1] & 0xfe) != 0xbe || (at[2] & 0xc0) != 0x80)
		return 0;
	return (unsigned char)(0x80 | (at[1] & 1) << 6 | (at[2] & 0x3f));
}

/* The length of the valid character at `at`, or 0. */
static size_t character_len(const unsigned char *at)
{
	static const uint32_t least[] = { 0, 0, 0x80, 0x800, 0x10000 };
	size_t len = at[0] >= 0xf0 ? 4 : at[0] >= 0xe0 ? 3 : 2;
	uint32_t point = at[0] & (0x7fU >> len);

	if (at[0] < 0x80)
		return 1;
	if (at[0] < 0xc0 || at[0] > 0xf4)
		return 0;
	for (size_t i = 1; i < len; i++) {
		if ((at[i] & 0xc0) != 0x80)
			return 0;
		point = point << 6 | (at[i] & 0x3fU);
	}
	return point < least[len] || point > 0x10ffff || (point >= 0xd800 && point <= 0xdfff) ? 0 : len;
}

json_t *json_bytes(const char *bytes)
{
	unsigned char *text, *end;
	json_t *value;

	if (!bytes)
		return json_null();
	end = text = xmalloc(3 * strlen(bytes) + 1);
	for (const unsigned char *at = (const unsigned char *)bytes; *at;) {
		size_t len = escaped_byte(at) ? 0 : character_len(at);

		if (len) {
			end = mempcpy(end, at, len);
			at += len;
			continue;
		}
		*end++ = 0xee;
		*end++ = 0xbe | (*at >> 6 & 1);
		*end++ = 0x80 | (*at++ & 0x3f);
	}
	value = json_stringn_nocheck((const char *)text, (size_t)(end - text));
	free(text);
	return value;
}

char *json_bytes_dup(const json_t *value)
{
	const unsigned char *at = (const unsigned char *)json_string_value(value);
	unsigned char *bytes, *end;

	if (!at)
		return NULL;
	end = bytes = xmalloc(json_string_length(value) + 1);
	while (*at) {
		unsigned char byte = escaped_byte(at);

		*end++ = byte ? byte : *at;
		at += byte ? 3 : 1;
	}
	*end = '\0';
	return (char *)bytes;
}

static bool is_shallow(const char *text, size_t len)
{
	bool in_string = false;
	ptrdiff_t depth = 0;

	for (size_t i = 0; i < len && depth <= JSON_MOST_DEPTH; i++) {
		if (text[i] == '"')
			in_string = !in_string;
		else if (in_string)
			i += text[i] == '\\';
		else
			depth += (text[i] == '[' || text[i] == '{') - (text[i] == ']' || text[i] == '}');
	}
	return depth <= JSON_MOST_DEPTH;
}

json_t *json_read(const char *text, size_t len)
{
	return is_shallow(text, len) ? json_loadb(text, len, 0, NULL) : NULL;
}

char *json_get_bytes(const json_t *object, const char *key)
{
	return json_bytes_dup(json_object_get(object, key));
}

const char *json_get_word(const json_t *object, const char *key)
{
	const char *word = json_string_value(json_object_get(object, key));

	return word ? word : "";
}

int64_t json_get_int(const json_t *object, const char *key)
{
	return json_integer_value(json_object_get(object, key));
}

bool json_get_bool(const json_t *object, const char *key)
{
	return json_is_true(json_object_get(object, key));
}

/* The length of an escaped character that was valid in the name, and so must be printed as itself; else 0. */
static size_t restore_character(const unsigned char *at, unsigned char *character)
{
	for (size_t i = 0; i < 3; i++) {
		character[i] = escaped_byte(at + 3 * i);
		if (!character[i])
			return 0;
	}
	return escaped_byte(character) ? 9 : 0;
}

void json_print(FILE *stream, const json_t *value)
{
	char *text = json_dumps(value, JSON_INDENT(2) | JSON_ENCODE_ANY);

	for (const unsigned char *at = (const unsigned char *)text; at && *at;) {
		unsigned char character[3];
		size_t len = restore_character(at, character);

		if (len) {
			fwrite(character, 1, sizeof(character), stream);
			at += len;
		} else if (escaped_byte(at)) {
			fprintf(stream, "\\udc%02x", escaped_byte(at));
			at += 3;
		} else {
			putc(*at++, stream);
		}
	}
	putc('\n', stream);
	free(text);
}
