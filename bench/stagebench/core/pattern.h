/* The bytes that workloads write, and the shuffled orders in which they visit things. Both are pure functions. */
#ifndef BENCH_PATTERN_H
#define BENCH_PATTERN_H

#include <stddef.h>
#include <stdint.h>

uint64_t pattern_mix(uint64_t value);
uint64_t pattern_key(const char *name, uint64_t salt);
/* Puts the bytes that belong at `offset` of the stream `key` into `data`. Any offset and length will do. */
void pattern_fill(uint64_t key, int64_t offset, void *data, size_t bytes);
/* The index of the first byte that pattern_fill() would not have put there; `bytes` if there is none. */
size_t pattern_compare(uint64_t key, int64_t offset, const void *data, size_t bytes);
/* Where `index` lands when 0 .. count-1 are shuffled by `key`. Takes no memory. */
int64_t pattern_shuffle(uint64_t key, int64_t index, int64_t count);

#endif
