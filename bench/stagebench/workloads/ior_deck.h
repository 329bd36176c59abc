/* IOR's input decks: lines of directives between IOR START and IOR STOP, and a RUN after those of each test. */
#ifndef BENCH_IOR_DECK_H
#define BENCH_IOR_DECK_H

#include <stdbool.h>

/* Hands each NAME=VALUE of a line, which commas part, to `apply`. Both strings last. */
void deck_apply_line(const char *line, void (*apply)(const char *name, const char *value));
/* Collective. Only rank 0 need be able to read the file. */
void deck_read(const char *path);
/* Applies the directives up to the end of test `number`, counted from 0. Returns false if there is no such test. */
bool deck_apply(int number, void (*apply)(const char *name, const char *value));

#endif
