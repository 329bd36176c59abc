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
bool tree_has_children(uint32_t node, uint32_t root);
/* In a job of a few nodes, all ask the root. */
bool tree_is_used(void);
/* For tests: whatever can go along the tree does, however few nodes want it. */
bool tree_is_forced(void);

/*
 * A call to all nodes, or from all, takes a wider tree, since it is small and its time counts. The fan-out is how many
 * nodes one talks to itself. In a job of a few nodes that is all of them.
 */
uint32_t wide_tree_fan_out(void);
bool wide_tree_is_used(void);
uint32_t wide_tree_parent(uint32_t node, uint32_t root);

#endif
