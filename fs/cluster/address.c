/* Lists and picks addresses. Asks no name server: on compute nodes that is slow, or names the management network. */
#include "fs/cluster/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/text.h"

static unsigned int address_bits(const struct address *address)
{
	return address->family == AF_INET ? 32 : 128;
}

int address_parse(const char *text, struct address *address)
{
	size_t len = strcspn(text, "/");
	char plain[INET6_ADDRSTRLEN];
	uint64_t bits;

	if (len >= sizeof(plain))
		return -EINVAL;
	memcpy(plain, text, len);
	plain[len] = '\0';
	*address = (struct address){ .family = strchr(plain, ':') ? AF_INET6 : AF_INET };
	bits = address_bits(address);
	if (inet_pton(address->family, plain, address->bytes) != 1 ||
	    (text[len] && parse_count(text + len + 1, bits, &bits) != 0))
		return -EINVAL;
	address->prefix_bits = (unsigned int)bits;
	return 0;
}

struct address_text address_text(const struct address *address)
{
	char plain[INET6_ADDRSTRLEN] = "";
	struct address_text result;

	inet_ntop(address->family, address->bytes, plain, sizeof(plain));
	snprintf(result.text, sizeof(result.text), "%s/%u", plain, (uint8_t)address->prefix_bits);
	return result;
}

socklen_t address_to_socket(const struct address *address, uint16_t port, struct sockaddr_storage *socket)
{
	struct sockaddr_in v4 = { .sin_family = AF_INET, .sin_port = htons(port) };
	struct sockaddr_in6 v6 = { .sin6_family = AF_INET6, .sin6_port = htons(port) };

	memset(socket, 0, sizeof(*socket));
	if (address->family == AF_INET) {
		memcpy(&v4.sin_addr, address->bytes, sizeof(v4.sin_addr));
		memcpy(socket, &v4, sizeof(v4));
		return sizeof(v4);
	}
	memcpy(&v6.sin6_addr, address->bytes, sizeof(v6.sin6_addr));
	memcpy(socket, &v6, sizeof(v6));
	return sizeof(v6);
}

bool address_is_loopback(const struct address *address)
{
	return address->family == AF_INET ? address->bytes[0] == IN_LOOPBACKNET
					  : !memcmp(address->bytes, &in6addr_loopback, sizeof(address->bytes));
}

uint16_t address_port(const struct sockaddr_storage *socket)
{
	struct sockaddr_in v4;

	_Static_assert(offsetof(struct sockaddr_in, sin_port) == offsetof(struct sockaddr_in6, sin6_port), "one place");
	memcpy(&v4, socket, sizeof(v4));
	return ntohs(v4.sin_port);
}

bool network_is_valid(const char *text)
{
	struct address address;

	if (address_parse(text, &address) == 0)
		return true;
	return text[strspn(text, "0123456789.")] && strlen(text) < IFNAMSIZ && !strpbrk(text, "/ \t\n");
}

static bool in_subnet(const struct address *address, const struct address *subnet)
{
	unsigned int whole = subnet->prefix_bits / 8, rest = subnet->prefix_bits % 8;

	if (address->family != subnet->family || memcmp(address->bytes, subnet->bytes, whole) != 0)
		return false;
	return rest == 0 || (address->bytes[whole] ^ subnet->bytes[whole]) >> (8 - rest) == 0;
}

static void copy_bytes(int family, const struct sockaddr *from, uint8_t *bytes)
{
	size_t at =
		family == AF_INET ? offsetof(struct sockaddr_in, sin_addr) : offsetof(struct sockaddr_in6, sin6_addr);

	memcpy(bytes, (const char *)from + at, family == AF_INET ? 4 : 16);
}

static bool interface_address(const struct ifaddrs *interface, struct address *address)
{
	uint8_t mask[16] = { 0 };

	if (!interface->ifa_addr || !interface->ifa_netmask || !(interface->ifa_flags & IFF_UP))
		return false;
	*address = (struct address){ .family = interface->ifa_addr->sa_family };
	if (address->family != AF_INET && address->family != AF_INET6)
		return false;
	copy_bytes(address->family, interface->ifa_addr, address->bytes);
	copy_bytes(address->family, interface->ifa_netmask, mask);
	for (size_t i = 0; i < sizeof(mask); i++)
		address->prefix_bits += (unsigned int)__builtin_popcount(mask[i]);
	/* An IPv6 link-local address means nothing without its interface's index, which differs from host to host. */
	return address->family == AF_INET || address->bytes[0] != 0xfe || (address->bytes[1] & 0xc0) != 0x80;
}

static long link_speed_mbit(const char *interface)
{
	char *path = xasprintf("/sys/class/net/%s/speed", interface), line[32];
	FILE *file = fopen(path, "re");
	long speed = file && fgets(line, sizeof(line), file) ? strtol(line, NULL, 10) : 0;

	if (file)
		fclose(file);
	free(path);
	return MIN(MAX(speed, 0), 1L << 24);
}

struct ranked_address {
	struct address address;
	long rank;
};

/* A link with a carrier first; then IPv4; then not 169.254/16, where management controllers live; then by speed. */
static long rank_of(const struct ifaddrs *interface, const struct address *address)
{
	bool v4 = address->family == AF_INET, link_local = v4 && address->bytes[0] == 169 && address->bytes[1] == 254;

	return (long)!!(interface->ifa_flags & IFF_RUNNING) << 28 | (long)!link_local << 27 | (long)v4 << 26 |
	       link_speed_mbit(interface->ifa_name);
}

/* Keeps the best NODE_MAX_ADDRESSES, in order; `best` has room for one more. */
static void insert_ranked(struct ranked_address *best, size_t *count, struct ranked_address new)
{
	size_t at = *count;

	for (; at > 0 && best[at - 1].rank < new.rank; at--)
		best[at] = best[at - 1];
	best[at] = new;
	*count = MIN(*count + 1, NODE_MAX_ADDRESSES);
}

static bool is_wanted(const struct ifaddrs *interface, const struct address *address, const char *network)
{
	struct address subnet;

	if (!network)
		return !(interface->ifa_flags & IFF_LOOPBACK);
	if (address_parse(network, &subnet) == 0)
		return in_subnet(address, &subnet);
	return strcmp(interface->ifa_name, network) == 0;
}

static size_t gather(const struct ifaddrs *all, const char *network, struct ranked_address *best)
{
	struct address address;
	size_t count = 0;

	for (const struct ifaddrs *at = all; at; at = at->ifa_next)
		if (interface_address(at, &address) && is_wanted(at, &address, network))
			insert_ranked(best, &count, (struct ranked_address){ address, rank_of(at, &address) });
	return count;
}

static int refuse_network(const struct ifaddrs *all, const char *network, struct reason *why)
{
	char known[512] = "";
	struct address address;

	for (const struct ifaddrs *at = all; at; at = at->ifa_next) {
		size_t len = strlen(known);

		if (interface_address(at, &address))
			snprintf(known + len, sizeof(known) - len, "%s%s %s", len ? ", " : "", at->ifa_name,
				 address_text(&address).text);
	}
	return reason_set(why, -EADDRNOTAVAIL, "no address on the network %s; give --network one of these: %s", network,
			  *known ? known : "(no interface is up)");
}

int addresses_here(const char *network, const char *host, struct address_list *list, struct reason *why)
{
	struct ranked_address best[NODE_MAX_ADDRESSES + 1];
	struct address literal;
	struct ifaddrs *all;
	size_t count = 0;
	int err = 0;

	*list = (struct address_list){ 0 };
	if (getifaddrs(&all) != 0)
		return reason_set(why, -errno, "cannot list the network interfaces: %s", strerror(errno));
	if (!network && address_parse(host, &literal) == 0)
		count = gather(all, host, best);
	if (count == 0)
		count = gather(all, network, best);
	if (count == 0 && network)
		err = refuse_network(all, network, why);
	freeifaddrs(all);
	if (err)
		return err;
	list->items = xcalloc(count, sizeof(*list->items));
	for (; list->count < count; list->count++)
		list->items[list->count] = best[list->count].address;
	return 0;
}

static bool same_address(const struct address *a, const struct address *b)
{
	return a->family == b->family && memcmp(a->bytes, b->bytes, sizeof(a->bytes)) == 0;
}

static bool has_address(const struct address_list *list, const struct address *address)
{
	for (size_t i = 0; i < list->count; i++)
		if (same_address(&list->items[i], address))
			return true;
	return false;
}

/* Picks in each list an address on `subnet`, and succeeds if they all have one and are not all the same. */
static bool choose_on(const struct address *subnet, const struct address_list *lists, size_t nr_lists, size_t *chosen)
{
	bool differ = false;

	for (size_t n = 0; n < nr_lists; n++) {
		for (chosen[n] = 0; chosen[n] < lists[n].count; chosen[n]++)
			if (in_subnet(&lists[n].items[chosen[n]], subnet))
				break;
		if (chosen[n] == lists[n].count)
			return false;
		differ |= !same_address(&lists[n].items[chosen[n]], &lists[0].items[chosen[0]]);
	}
	return differ;
}

void addresses_choose(const struct address_list *lists, size_t nr_lists, size_t *chosen)
{
	for (size_t i = 0; i < lists[0].count; i++)
		if (choose_on(&lists[0].items[i], lists, nr_lists, chosen))
			return;
	/* A routed network: each node's best address that its neighbour does not claim as well. */
	for (size_t n = 0; n < nr_lists; n++) {
		chosen[n] = 0;
		for (size_t i = lists[n].count; i-- > 0;)
			if (!has_address(&lists[(n + 1) % nr_lists], &lists[n].items[i]))
				chosen[n] = i;
	}
}

enum nearness address_nearness(const struct address_list *ours, const struct address *address)
{
	if (has_address(ours, address))
		return OUR_OWN;
	for (size_t i = 0; i < ours->count; i++)
		if (in_subnet(address, &ours->items[i]))
			return ON_OUR_SUBNET;
	return BEHIND_A_ROUTER;
}
