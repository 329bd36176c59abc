/*
 * File names in JSON. A name is any bytes, and a JSON string is UTF-8; so every path, and every message that may hold
 * one, goes through these. Valid UTF-8 stands for itself. Any other byte travels as a character of the private use
 * area, and is printed as \udc80 to \udcff, which is what Python's os.fsencode() undoes.
 */
#ifndef STAGEFS_CONTROL_JSON_H
#define STAGEFS_CONTROL_JSON_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

/* A new string that holds `bytes` without loss; JSON's null for NULL. In json_pack(), pass it for an "o". */
json_t *json_bytes(const char *bytes);
/* What json_bytes() was given, which the caller frees; NULL if `value` is no string. */
char *json_bytes_dup(const json_t *value);

/* Jansson's own limit is more than a fiber's stack holds. */
#define JSON_MOST_DEPTH 64

/* An object or array; NULL if the text is none, or is nested too deeply. */
json_t *json_read(const char *text, size_t len);

/* Members of an object. A missing one, or one of another type, gives NULL, "", 0 or false. */
char *json_get_bytes(const json_t *object, const char *key);	  /* the caller frees it */
const char *json_get_word(const json_t *object, const char *key); /* borrowed: for ASCII, not for names */
int64_t json_get_int(const json_t *object, const char *key);
bool json_get_bool(const json_t *object, const char *key);

/* Prints what a --json option asks for, and a line feed. */
void json_print(FILE *stream, const json_t *value);

#endif
