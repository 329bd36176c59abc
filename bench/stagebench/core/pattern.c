/*
 * Makes and checks data at the speed of the processor's cache.
 *
 * Each page of a stream is one fixed page of noise, XORed with eight bytes hashed from the key and the page's number.
 * No two pages repeat each other, so compression and deduplication gain nothing, and a byte from another file, offset
 * or step is recognised. Files written by one release are checked by the next: the stream must never change.
 */
#include "bench/stagebench/core/pattern.h"

#include <endian.h>
#include <string.h>

#define PAGE_BYTES 4096
#define GOLDEN 0x9e3779b97f4a7c15ULL

typedef uint64_t lanes __attribute__((vector_size(16), aligned(1), may_alias));

#define STRIDE (4 * sizeof(lanes))

/* The part of a request that lies in one page. */
struct pattern_piece {
	const unsigned char *noise;
	size_t bytes;
	union {
		uint64_t word;
		unsigned char byte[8];
	} mask; /* turned so that byte 0 belongs to the piece's first byte */
};

static uint64_t noise[PAGE_BYTES / 8];

uint64_t pattern_mix(uint64_t value)
{
	value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9ULL;
	value = (value ^ (value >> 27)) * 0x94d049bb133111ebULL;
	return value ^ (value >> 31);
}

__attribute__((constructor)) static void make_noise(void)
{
	for (uint64_t i = 0; i < PAGE_BYTES / 8; i++)
		noise[i] = htole64(pattern_mix((i + 1) * GOLDEN));
}

uint64_t pattern_key(const char *name, uint64_t salt)
{
	uint64_t key = pattern_mix(salt + GOLDEN);

	for (; *name; name++)
		key = (key ^ (unsigned char)*name) * 0x100000001b3ULL;
	return pattern_mix(key);
}

static struct pattern_piece piece_at(uint64_t key, uint64_t offset, size_t wanted)
{
	size_t start = offset % PAGE_BYTES, turn = 8 * (start % 8);
	uint64_t mask = pattern_mix(key + offset / PAGE_BYTES * GOLDEN);

	return (struct pattern_piece){
		.noise = (const unsigned char *)noise + start,
		.bytes = wanted < PAGE_BYTES - start ? wanted : PAGE_BYTES - start,
		.mask.word = htole64(turn ? mask >> turn | mask << (64 - turn) : mask),
	};
}

static void fill_piece(struct pattern_piece piece, unsigned char *data)
{
	const lanes mask = { piece.mask.word, piece.mask.word };
	size_t i = 0;

	for (; i + STRIDE <= piece.bytes; i += STRIDE) {
		const lanes *from = (const lanes *)(piece.noise + i);
		lanes *to = (lanes *)(data + i);

		to[0] = from[0] ^ mask;
		to[1] = from[1] ^ mask;
		to[2] = from[2] ^ mask;
		to[3] = from[3] ^ mask;
	}
	for (; i < piece.bytes; i++)
		data[i] = piece.noise[i] ^ piece.mask.byte[i % 8];
}

static size_t compare_piece(struct pattern_piece piece, const unsigned char *data)
{
	const lanes mask = { piece.mask.word, piece.mask.word };
	lanes wrong = { 0, 0 };
	size_t i = 0;

	for (; i + STRIDE <= piece.bytes; i += STRIDE) {
		const lanes *a = (const lanes *)(piece.noise + i), *b = (const lanes *)(data + i);

		wrong |= (a[0] ^ b[0] ^ mask) | (a[1] ^ b[1] ^ mask) | (a[2] ^ b[2] ^ mask) | (a[3] ^ b[3] ^ mask);
	}
	if (wrong[0] | wrong[1])
		i = 0;
	while (i < piece.bytes && data[i] == (piece.noise[i] ^ piece.mask.byte[i % 8]))
		i++;
	return i;
}

void pattern_fill(uint64_t key, int64_t offset, void *data, size_t bytes)
{
	for (size_t done = 0; done < bytes;) {
		struct pattern_piece piece = piece_at(key, (uint64_t)offset + done, bytes - done);

		fill_piece(piece, (unsigned char *)data + done);
		done += piece.bytes;
	}
}

size_t pattern_compare(uint64_t key, int64_t offset, const void *data, size_t bytes)
{
	for (size_t done = 0; done < bytes;) {
		struct pattern_piece piece = piece_at(key, (uint64_t)offset + done, bytes - done);
		size_t same = compare_piece(piece, (const unsigned char *)data + done);

		if (same < piece.bytes)
			return done + same;
		done += same;
	}
	return bytes;
}

/* A Feistel network permutes the next power of four; following its cycle back below `count` permutes the rest. */
int64_t pattern_shuffle(uint64_t key, int64_t index, int64_t count)
{
	int half = (65 - __builtin_clzll((uint64_t)count)) / 2;
	uint64_t mask = (1ULL << half) - 1, value = (uint64_t)index;

	do {
		for (uint64_t round = 1; round <= 4; round++) {
			uint64_t low = value & mask;

			value = low << half | ((value >> half ^ pattern_mix(key + round * GOLDEN + low)) & mask);
		}
	} while (value >= (uint64_t)count);
	return (int64_t)value;
}
