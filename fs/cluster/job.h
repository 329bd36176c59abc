/* Who is in the job, and its settings. The daemon fills this in while it starts; afterwards it is only read. */
#ifndef STAGEFS_CLUSTER_JOB_H
#define STAGEFS_CLUSTER_JOB_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

#define JOB_ID_BYTES 16
#define JOB_SECRET_BYTES 32
#define JOB_MAX_NODES 65536
#define JOB_MAX_DISKS 16

#define NO_NODE UINT32_MAX

/* "TAG:DIR", in a command whose processes must all enter that job's namespace. Our own launches stay outside. */
#define NAMESPACE_VARIABLE "STAGEFS_NAMESPACE"
/* Open MPI hands variables with this prefix to its ranks, even through a launcher that drops all others. */
#define OPEN_MPI_PREFIX "OMPI_"
/*
 * Set from an srun or ssh whose words are rewritten until its program has entered, so also in its helpers. It is "1"
 * until the library has let that srun or ssh pass.
 */
#define REWRITTEN_VARIABLE "STAGEFS_REWRITTEN"

/* The rule that picks a new chunk's node. The numbers are stored. */
enum layout {
	LAYOUT_AUTO = 0,
	LAYOUT_LOCAL = 1,
	LAYOUT_STRIPE = 2,
};

struct job_node {
	char *host;
	struct sockaddr_storage address;
	socklen_t address_len;
	uint32_t epoch; /* a daemon of a lower one was given up, and is refused */
};

struct job {
	uint8_t id[JOB_ID_BYTES];	  /* names the file system: random at first, and the same after a resume */
	uint8_t secret[JOB_SECRET_BYTES]; /* new at every start */
	uint32_t self, nr_nodes;
	struct job_node *nodes;
	uint32_t *home_nodes;	 /* which node serves each home */
	uint32_t own_home;	 /* the home of the inodes that this node makes */
	uint32_t incarnation;	 /* how often this node's store has been opened */
	int64_t timeout_ns;	 /* how long a silent node is waited for */
	int64_t vacant_ns;	 /* for how long, at least, this node had no daemon before this one */
	enum layout root_layout; /* of a new file system */
	uint64_t capacity_bytes; /* the most that this node stores; 0 for what the disk allows */
	uint32_t fan_out;	 /* as the user has limited wide_tree_fan_out(), or 0 */
	uint32_t copies;	 /* 1 or 2; 0 until a store that is resumed has told */
	uint32_t epoch;		 /* with two copies: rises whenever a command gives this node up */
	bool stands_in;		 /* it serves a lost node's second copy, on the partner's host, and changes no data */
	bool no_passthrough;
	bool allow_other;
	bool hides_ids;	    /* the mount's only user is in a user namespace */
	bool own_ids_only;  /* the mount was made in a user namespace, which has no other user or group */
	char *backing_path; /* the directory that the mount is a cache of, with links followed; or NULL */
	char *mount_path;   /* this node's, absolute and with links followed */
	char *root_path;    /* leads the daemon's processes to the mount, even if that is in another namespace */
	char *store_path;   /* this node's private folder */
	/* Its private folder on each disk. The first is store_path. */
	char *disk_paths[JOB_MAX_DISKS];
	char *copy_paths[JOB_MAX_DISKS]; /* of a stand-in: the second copy's folder on each disk */
	uint32_t nr_disks;
};

/* The job that this daemon serves. */
extern struct job job;

/* Fills in the table of homes: there are as many as nodes, and each node serves the one that has its number. */
void job_assign_homes(void);

/* A home that does not exist gives a node that does not exist. */
static inline uint32_t home_node(uint32_t home)
{
	return home < job.nr_nodes ? job.home_nodes[home] : home;
}

static inline bool job_is_mirrored(void)
{
	return job.copies > 1;
}

/* The node that keeps the second copy of `node`: half the job away, since neighbours often share a chassis. */
static inline uint32_t partner_of(uint32_t node, uint32_t nr_nodes)
{
	return (node + nr_nodes / 2) % nr_nodes;
}

/* The node whose second copy `node` keeps. */
static inline uint32_t ward_of(uint32_t node, uint32_t nr_nodes)
{
	return (node + nr_nodes - nr_nodes / 2) % nr_nodes;
}

/* Keeps the memory of this process and its children out of core dumps, which sites collect and users pass on. */
void job_guard_secret(void);

/*
 * Into how many even groups to cut `count` nodes, if the first of each leads the rest and none leads more than
 * `fan_out` (2 or more) directly: as few levels as can be, and then as few groups.
 */
uint32_t tree_groups(uint32_t count, uint32_t fan_out);

int parse_layout(const char *text, enum layout *layout);
const char *layout_name(enum layout layout);

#endif
