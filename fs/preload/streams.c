/*
 * glibc's stdio does not call the exported read(), write() and lseek(), but entries of a table that it also exports.
 * Once a stream is on the mount, those are replaced; buffering and all else stay glibc's. If the table is not as
 * expected, it is left alone and streams use the mount.
 */
#include "fs/preload/streams.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdio.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#include "fs/preload/mounts.h"
#include "fs/preload/sizes.h"
#include "fs/preload/system.h"
#include "fs/preload/transfer.h"

#define READ_ENTRY 14

struct entries {
	ssize_t (*_Atomic read)(FILE *stream, void *data, ssize_t len);
	ssize_t (*_Atomic write)(FILE *stream, const void *data, ssize_t len);
	off_t (*_Atomic seek)(FILE *stream, off_t distance, int whence);
};

static struct entries glibc;
static struct entries *_Atomic to_replace; /* NULL if that is done, or cannot be */
static uintptr_t page_bytes;
static bool was_protected;

static ssize_t read_stream(FILE *stream, void *data, ssize_t len)
{
	ssize_t result = transfer(stream->_fileno, false, &(struct iovec){ data, (size_t)len }, 1, AT_FILE_OFFSET);

	if (result == DECLINED)
		return glibc.read(stream, data, len);
	if (result >= 0)
		return result;
	errno = (int)-result;
	return -1;
}

/* Like the entry that it replaces, it goes on until all is written, and keeps the stream's offset and error flag. */
static ssize_t write_stream(FILE *stream, const void *data, ssize_t len)
{
	ssize_t done = 0;

	while (done < len) {
		struct iovec rest = { (char *)data + done, (size_t)(len - done) };
		ssize_t result = transfer(stream->_fileno, true, &rest, 1, AT_FILE_OFFSET);

		if (result == DECLINED)
			return done + glibc.write(stream, rest.iov_base, len - done);
		if (result < 0) {
			errno = (int)-result;
			stream->_flags |= _IO_ERR_SEEN;
			break;
		}
		if (stream->_offset >= 0)
			stream->_offset += result;
		done += result;
	}
	return done;
}

static off_t seek_stream(FILE *stream, off_t distance, int whence)
{
	return sizes_sought(stream->_fileno, distance, whence, glibc.seek(stream, distance, whence));
}

static uintptr_t page_of(uintptr_t address)
{
	return address & ~(page_bytes - 1);
}

/* Whether the entries lie in what the loader made read-only, which is how they will be left. */
static int is_protected(struct dl_phdr_info *object, size_t size, void *entries)
{
	(void)size;
	for (const ElfW(Phdr) *header = object->dlpi_phdr; header < object->dlpi_phdr + object->dlpi_phnum; header++) {
		uintptr_t start = object->dlpi_addr + header->p_vaddr;

		if (header->p_type == PT_GNU_RELRO && start <= (uintptr_t)entries &&
		    (uintptr_t)entries + sizeof(struct entries) <= page_of(start + header->p_memsz))
			return 1;
	}
	return 0;
}

static void replace_entries(struct entries *entries)
{
	uintptr_t start = page_of((uintptr_t)entries), len = (uintptr_t)(entries + 1) - start;

	if (entries->read != glibc.read || entries->write != glibc.write || entries->seek != glibc.seek ||
	    SYS(mprotect, start, len, PROT_READ | PROT_WRITE))
		return;
	entries->read = read_stream;
	entries->write = write_stream;
	entries->seek = seek_stream;
	if (was_protected)
		SYS(mprotect, start, len, PROT_READ);
}

void streams_notice(int fd)
{
	struct entries *entries;

	if (to_replace && mounts_file_size(fd) >= 0 && (entries = atomic_exchange(&to_replace, NULL)))
		replace_entries(entries);
}

void streams_start(void)
{
	void **table = dlsym(RTLD_NEXT, "_IO_file_jumps");

	glibc.read = (ssize_t(*)(FILE *, void *, ssize_t))dlsym(RTLD_NEXT, "_IO_file_read");
	glibc.write = (ssize_t(*)(FILE *, const void *, ssize_t))dlsym(RTLD_NEXT, "_IO_file_write");
	glibc.seek = (off_t(*)(FILE *, off_t, int))dlsym(RTLD_NEXT, "_IO_file_seek");
	if (!table || !glibc.read || !glibc.write || !glibc.seek) {
		dlerror();
		return;
	}
	page_bytes = getauxval(AT_PAGESZ);
	was_protected = dl_iterate_phdr(is_protected, table + READ_ENTRY);
	to_replace = (struct entries *)(table + READ_ENTRY);
	for (int fd = 0; fd <= 2; fd++)
		streams_notice(fd);
}
