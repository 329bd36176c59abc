/* Which of a node's addresses the job uses. Each node lists what it has; `up` picks so that all can meet. */
#ifndef STAGEFS_CLUSTER_ADDRESS_H
#define STAGEFS_CLUSTER_ADDRESS_H

#include <netinet/in.h>
#include <sys/socket.h>

#include "fs/base/util.h"

#define NODE_MAX_ADDRESSES 32
#define LOOPBACK_ADDRESS "127.0.0.1"

struct address {
	int family;
	uint8_t bytes[16];
	unsigned int prefix_bits;
};

struct address_text {
	char text[INET6_ADDRSTRLEN + 4];
};

/* "10.1.2.3" or "10.1.0.0/16", and the same for IPv6. */
int address_parse(const char *text, struct address *address);
/* With the prefix. */
struct address_text address_text(const struct address *address);
socklen_t address_to_socket(const struct address *address, uint16_t port, struct sockaddr_storage *socket);
bool address_is_loopback(const struct address *address);
uint16_t address_port(const struct sockaddr_storage *socket);

/* Whether `text` has the form of an interface's name or of a subnet. */
bool network_is_valid(const char *text);

struct address_list {
	struct address *items;
	size_t count;
};

/*
 * This host's addresses, best first: those on `network` if it is not NULL; else `host` itself if it is one; else all
 * that another host might reach, which may be none. The caller frees list->items.
 */
int addresses_here(const char *network, const char *host, struct address_list *list, struct reason *why);

/*
 * Sets chosen[n] to an index into lists[n], none of which is empty. Prefers a subnet on which every list has an
 * address of its own; bridges for containers have the same address on every host, and lead nowhere.
 */
void addresses_choose(const struct address_list *lists, size_t nr_lists, size_t *chosen);

/* How likely another host's address is to lead there from ours, best first. */
enum nearness {
	ON_OUR_SUBNET,
	BEHIND_A_ROUTER,
	OUR_OWN, /* the same host, or a bridge for containers */
	NR_NEARNESSES,
};

enum nearness address_nearness(const struct address_list *ours, const struct address *address);

#endif
