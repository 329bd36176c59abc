#include "fs/proto/acl.h"

#include <endian.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <string.h>
#include <sys/stat.h>

#define HEAD_BYTES sizeof(struct posix_acl_xattr_header)
#define ENTRY_BYTES sizeof(struct posix_acl_xattr_entry)

struct acl_entry {
	uint16_t tag, rights;
	uint32_t id;
};

static size_t count_entries(size_t len)
{
	return len < HEAD_BYTES ? 0 : (len - HEAD_BYTES) / ENTRY_BYTES;
}

static struct acl_entry get(const void *acl, size_t i)
{
	struct posix_acl_xattr_entry entry;

	memcpy(&entry, (const char *)acl + HEAD_BYTES + i * ENTRY_BYTES, ENTRY_BYTES);
	return (struct acl_entry){ le16toh(entry.e_tag), le16toh(entry.e_perm), le32toh(entry.e_id) };
}

static void put(void *acl, size_t i, struct acl_entry entry)
{
	const struct posix_acl_xattr_entry stored = { htole16(entry.tag), htole16(entry.rights), htole32(entry.id) };

	memcpy((char *)acl + HEAD_BYTES + i * ENTRY_BYTES, &stored, ENTRY_BYTES);
}

bool posix_acl_is_valid(const void *acl, size_t len)
{
	const unsigned int needed = ACL_USER_OBJ | ACL_GROUP_OBJ | ACL_OTHER, named = ACL_USER | ACL_GROUP;
	unsigned int seen = 0;
	uint32_t version;

	if (len < PLAIN_ACL_BYTES || (len - HEAD_BYTES) % ENTRY_BYTES)
		return false;
	memcpy(&version, acl, sizeof(version));
	for (size_t i = 0; i < count_entries(len); i++) {
		const struct acl_entry entry = get(acl, i);

		/* Tags are single bits, and come in rising order. */
		if (!entry.tag || entry.tag > ACL_OTHER || entry.tag & (entry.tag - 1) || seen >= 2U * entry.tag ||
		    seen & entry.tag & ~named || entry.rights > S_IRWXO)
			return false;
		seen |= entry.tag;
	}
	return le32toh(version) == POSIX_ACL_XATTR_VERSION && (seen & needed) == needed &&
	       (!(seen & named) || seen & ACL_MASK);
}

/* Where the entry's rights lie in a mode, or -1. */
static int shift_of(struct acl_entry entry, size_t len)
{
	if (entry.tag == (len > PLAIN_ACL_BYTES ? ACL_MASK : ACL_GROUP_OBJ))
		return 3;
	return entry.tag == ACL_USER_OBJ ? 6 : entry.tag == ACL_OTHER ? 0 : -1;
}

uint32_t posix_acl_mode(const void *acl, size_t len)
{
	uint32_t mode = 0;

	for (size_t i = 0; i < count_entries(len); i++) {
		const int shift = shift_of(get(acl, i), len);

		mode |= shift < 0 ? 0 : (uint32_t)(get(acl, i).rights & S_IRWXO) << shift;
	}
	return mode;
}

void posix_acl_set_mode(void *acl, size_t len, uint32_t mode)
{
	for (size_t i = 0; i < count_entries(len); i++) {
		struct acl_entry entry = get(acl, i);
		const int shift = shift_of(entry, len);

		entry.rights = shift < 0 ? entry.rights : mode >> shift & S_IRWXO;
		put(acl, i, entry);
	}
}

void posix_acl_of_mode(void *acl, uint32_t mode)
{
	static const uint16_t tags[] = { ACL_USER_OBJ, ACL_GROUP_OBJ, ACL_OTHER };
	const uint32_t version = htole32(POSIX_ACL_XATTR_VERSION);

	memcpy(acl, &version, sizeof(version));
	for (size_t i = 0; i < ARRAY_SIZE(tags); i++)
		put(acl, i, (struct acl_entry){ tags[i], 0, (uint32_t)ACL_UNDEFINED_ID });
	posix_acl_set_mode(acl, PLAIN_ACL_BYTES, mode);
}

uint32_t posix_acl_safe_mode(const void *acl, size_t len, uint32_t mode)
{
	const uint32_t mask = mode >> 3 & S_IRWXO;
	uint32_t group = S_IRWXO, others = S_IRWXO;

	for (size_t i = 0; i < count_entries(len); i++) {
		const struct acl_entry entry = get(acl, i);

		if (entry.tag == ACL_GROUP_OBJ || entry.tag == ACL_USER)
			group &= entry.rights;
		/* The kernel passes over an ACL whose mask is empty. */
		if (mask && (entry.tag == ACL_USER || entry.tag == ACL_GROUP))
			others &= entry.rights & mask;
	}
	return mode & (~(uint32_t)(S_IRWXG | S_IRWXO) | group << 3 | others);
}

size_t posix_acl_drop_unmapped(void *acl, size_t len)
{
	size_t kept = 0;

	for (size_t i = 0; i < count_entries(len); i++) {
		const struct acl_entry entry = get(acl, i);

		if (!(entry.tag & (ACL_USER | ACL_GROUP)) || entry.id != (uint32_t)ACL_UNDEFINED_ID)
			put(acl, kept++, entry);
	}
	return HEAD_BYTES + kept * ENTRY_BYTES;
}

static bool is_hidden(struct acl_entry entry, const struct acl_viewer *viewer)
{
	return (entry.tag == ACL_USER && entry.id != viewer->uid) ||
	       (entry.tag == ACL_GROUP && entry.id != viewer->gid);
}

/* What the viewer's groups may do, if it takes a hidden entry to tell; else -1. */
static int hidden_rights(const void *acl, size_t len, const struct acl_viewer *viewer, uint32_t file_gid)
{
	bool is_needed = false;
	int rights = 0;

	for (size_t i = 0; i < count_entries(len); i++) {
		const struct acl_entry entry = get(acl, i);

		if (entry.tag == ACL_USER && entry.id == viewer->uid)
			return -1;
		if (entry.tag & (ACL_GROUP_OBJ | ACL_GROUP) &&
		    viewer->is_member(entry.tag == ACL_GROUP ? entry.id : file_gid)) {
			rights |= entry.rights;
			is_needed |= is_hidden(entry, viewer);
		}
	}
	return is_needed ? rights : -1;
}

static bool withholds(const void *acl, size_t len, const struct acl_viewer *viewer)
{
	const uint32_t mode = posix_acl_mode(acl, len), mask = mode >> 3 & S_IRWXO;
	uint32_t group = 0;

	for (size_t i = 0; i < count_entries(len); i++)
		group |= get(acl, i).tag == ACL_GROUP_OBJ ? get(acl, i).rights : 0;
	for (size_t i = 0; i < count_entries(len); i++) {
		const struct acl_entry entry = get(acl, i);

		if (is_hidden(entry, viewer) && mask &&
		    ((entry.tag == ACL_USER ? group & mask : 0) | (mode & S_IRWXO)) & ~(entry.rights & mask))
			return true;
	}
	return false;
}

size_t posix_acl_hide(void *acl, size_t len, const struct acl_viewer *viewer, uint32_t file_gid)
{
	const int rights = hidden_rights(acl, len, viewer, file_gid);
	size_t kept = 0;

	if (withholds(acl, len, viewer))
		return len;
	for (size_t i = 0; i < count_entries(len); i++)
		if (!is_hidden(get(acl, i), viewer))
			put(acl, kept++, get(acl, i));
	if (rights >= 0) {
		for (size_t i = kept++; i > 1; i--)
			put(acl, i, get(acl, i - 1));
		put(acl, 1, (struct acl_entry){ ACL_USER, (uint16_t)rights, viewer->uid });
	}
	return HEAD_BYTES + kept * ENTRY_BYTES;
}

size_t posix_acl_keep_common(void *acl, size_t len, const void *other, size_t other_len)
{
	size_t kept = 0;

	for (size_t i = 0; i < count_entries(len); i++) {
		struct acl_entry entry = get(acl, i);
		bool stays = !(entry.tag & (ACL_USER | ACL_GROUP));

		for (size_t k = 0; !stays && k < count_entries(other_len); k++)
			if (get(other, k).tag == entry.tag && get(other, k).id == entry.id) {
				entry.rights &= get(other, k).rights;
				stays = true;
			}
		if (stays)
			put(acl, kept++, entry);
	}
	return HEAD_BYTES + kept * ENTRY_BYTES;
}

size_t posix_acl_unhide(void *merged, const void *acl, size_t len, const void *old, size_t old_len,
			const struct acl_viewer *viewer)
{
	size_t count = 0, k = 0;

	memcpy(merged, acl, HEAD_BYTES);
	for (size_t i = 0; i < count_entries(len); i++) {
		for (; k < count_entries(old_len) && get(old, k).tag < get(acl, i).tag; k++)
			if (is_hidden(get(old, k), viewer))
				put(merged, count++, get(old, k));
		put(merged, count++, get(acl, i));
	}
	return HEAD_BYTES + count * ENTRY_BYTES;
}
