/* What the fuzzers share. Each is one program around LLVMFuzzerTestOneInput(); see tests/fuzz/run. */
#ifndef STAGEFS_TESTS_FUZZ_H
#define STAGEFS_TESTS_FUZZ_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fs/base/util.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* A property that holds for every input. */
#define MUST(holds) ((holds) ? (void)0 : broken(#holds, __FILE__, __LINE__))

static inline _Noreturn void broken(const char *property, const char *file, int line)
{
	fprintf(stderr, "%s:%d: does not hold: %s\n", file, line, property);
	abort();
}

/* The input up to its first NUL, which the caller frees. */
static inline char *text_of(const uint8_t *data, size_t size)
{
	return xasprintf("%.*s", (int)size, (const char *)data);
}

/* A file in memory that holds the input, which the caller closes. */
static inline int file_of(const void *data, size_t size)
{
	int fd = memfd_create("input", MFD_CLOEXEC);

	MUST(fd >= 0 && pwrite(fd, data, size, 0) == (ssize_t)size);
	return fd;
}

/* The input, to be used up from the front. */
struct input {
	const uint8_t *data;
	size_t size;
};

/* Zeros stand in for what is missing. */
static inline void take(struct input *input, void *into, size_t len)
{
	size_t there = MIN(len, input->size);

	memset(mempcpy(into, input->data, there), 0, len - there);
	input->data += there;
	input->size -= there;
}

static inline uint8_t take_byte(struct input *input)
{
	uint8_t byte;

	take(input, &byte, 1);
	return byte;
}

#endif
