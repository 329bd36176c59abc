/*
 * How it is known whether a second copy is current, when its node can no longer be asked.
 *
 * A copy gets an edition, a number, once it is whole. Before a node acknowledges anything that its partner lacks, it
 * leaves a floor above that edition with the partner or with witnesses. A later copy's edition is at least that floor,
 * so no floor need ever be taken back. Each store keeps what it has been told in its file "editions".
 */
#ifndef STAGEFS_MIRROR_EDITIONS_H
#define STAGEFS_MIRROR_EDITIONS_H

#include "fs/base/util.h"

#define EDITIONS_FILE "editions"
#define MAX_WITNESSES 3

/* Stored. */
struct editions {
	uint64_t copy; /* of the ward's second copy in this store; 0 if that has never been whole */
	struct edition_floor {
		uint64_t node, floor; /* unused while `floor` is 0 */
	} floors[1 + MAX_WITNESSES];
	uint64_t sum;
};

/* The other nodes, besides its partner, that `node` tells. Returns how many. */
size_t witnesses_of(uint32_t node, uint32_t nr_nodes, uint32_t witnesses[MAX_WITNESSES]);

/* `dir_fd` is a node's first folder. It blocks, and needs no daemon. -EUCLEAN if the file is damaged. */
int editions_read(int dir_fd, struct editions *editions);
/* 0 if the store has been told nothing about `node`. */
uint64_t editions_floor(const struct editions *editions, uint32_t node);

enum copy_verdict {
	COPY_CURRENT,
	COPY_BEHIND, /* or never whole */
	COPY_UNSURE, /* the partner, or every witness, is missing */
};

/*
 * Judges the second copy of `node`. `of` gives a node's editions, or NULL if they cannot be read. A copy whose identity
 * is unclean (superblock.h) may have lost more than that.
 */
enum copy_verdict editions_judge(uint32_t node, uint32_t nr_nodes,
				 const struct editions *(*of)(void *arg, uint32_t node), void *arg);

/* This node's own file. These are for fibers, and return once it is on the disk. */

int editions_open(void);
int editions_set_copy(uint64_t edition);
/* -EINVAL if this node is neither partner nor witness of `node`. */
int editions_raise_floor(uint32_t node, uint64_t floor);

#endif
