/* The kernel's FUSE protocol. Linux's own header has most of it, and this adds what that lacks on old systems. */
#ifndef STAGEFS_FUSE_WIRE_H
#define STAGEFS_FUSE_WIRE_H

#include <linux/fuse.h>
#include <stdint.h>
#include <sys/ioctl.h>

#define INIT_MAX_PAGES (1ULL << 22)
#define INIT_CACHE_SYMLINKS (1ULL << 23)
#define INIT_KILLPRIV_V2 (1ULL << 28)
#define INIT_EXTENDED (1ULL << 30)
#define INIT_DIRECT_MMAP (1ULL << 36)
#define INIT_PASSTHROUGH (1ULL << 37)
#define OPEN_PARALLEL_WRITES (1U << 6)
#define OPEN_PASSTHROUGH (1U << 7)
#define WRITE_DROPS_SETID (1U << 2)
#define SETATTR_DROPS_SETID (1U << 11)
#define OPEN_DROPS_SETID (1U << 0)
#define OPCODE_COPY 47
#define OPCODE_TMPFILE 51

struct init_in {
	uint32_t major, minor, max_readahead, flags, flags_high;
};

struct init_out {
	uint32_t major, minor, max_readahead, flags;
	uint16_t max_background, congestion_threshold;
	uint32_t max_write, time_gran;
	uint16_t max_pages, map_alignment;
	uint32_t flags_high, max_stack_depth, unused[6];
};

struct open_in {
	uint32_t flags, open_flags;
};

struct create_in {
	uint32_t flags, mode, umask, open_flags;
};

struct open_out {
	uint64_t fh;
	uint32_t flags;
	int32_t backing_id;
};

struct copy_in {
	uint64_t from_fh, from_offset, to_node_id, to_fh, to_offset, len, flags;
};

struct setxattr_in {
	uint32_t size, flags;
};

struct backing_map {
	int32_t fd;
	uint32_t flags;
	uint64_t unused;
};

#define IOCTL_BACKING_OPEN _IOW(229, 1, struct backing_map)
#define IOCTL_BACKING_CLOSE _IOW(229, 2, uint32_t)

/* What follows a request's header. */
union fuse_in {
	struct fuse_batch_forget_in batch_forget;
	struct copy_in copy;
	struct create_in create;
	struct fuse_fallocate_in fallocate;
	struct fuse_flush_in flush;
	struct fuse_forget_in forget;
	struct fuse_getattr_in getattr;
	struct fuse_getxattr_in getxattr;
	struct fuse_interrupt_in interrupt;
	struct fuse_ioctl_in ioctl;
	struct fuse_link_in link;
	struct fuse_lk_in lock;
	struct fuse_lseek_in lseek;
	struct fuse_mkdir_in mkdir;
	struct fuse_mknod_in mknod;
	struct open_in open;
	struct fuse_read_in read;
	struct fuse_rename2_in rename; /* RENAME has no flags */
	struct fuse_setattr_in setattr;
	struct setxattr_in setxattr;
	struct fuse_write_in write;
	uint64_t fh; /* the start of all requests about an open file */
};

#endif
