/*
 * The tree along which what many nodes read spreads from the node that has it. That node, the root, has one child,
 * since it has other work too. Every other node has up to two, so none serves much more than twice the mean.
 */
#ifndef STAGEFS_CLUSTER_TREE_H
#define STAGEFS_CLUSTER_TREE_H

#include <stdbool.h>
#include <stdint.h>

/* The root is its own parent. */
uint32_t tree_parent(uint32_t node, uint32_t root);
/* In a job of a few nodes, all ask the root. */
bool tree_is_used(void);
/* For tests: whatever can go along the tree does, however few nodes want it. */
bool tree_is_forced(void);

#endif
