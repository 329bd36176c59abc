#include "fs/fsck/btree.h"

#include <fcntl.h>
#include <lmdb.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

_Static_assert(MDB_VERSION_MAJOR == 0, "stores are in the file format of LMDB 0.9");

#define MAGIC 0xBEEFC0DE
#define MIN_PAGE_BYTES 4096U
#define MAX_PAGE_BYTES 32768U
#define NR_HEADS 2
#define MAX_DEPTH 32
#define MAX_KEY_BYTES 511
#define NO_PAGE SIZE_MAX
#define TREE_FLAGS 0x7f

enum {
	PAGE_BRANCH = 1,
	PAGE_LEAF = 2,
	PAGE_OVERFLOW = 4,
	PAGE_HEAD = 8,
};

enum {
	NODE_BIG = 1,  /* its value is on overflow pages */
	NODE_TREE = 2, /* its value is a struct db_tree */
};

struct page {
	size_t number;
	uint16_t unused, flags;
	union {
		struct {
			uint16_t lower, upper; /* the free space, between the nodes' offsets and the nodes */
		};
		uint32_t nr_overflow;
	};
	uint16_t offsets[];
};

/* The key follows, and in a leaf the value. */
struct node_head {
	uint32_t number; /* in a leaf the value's length; in a branch the child page, with `flags` as its high bits */
	uint16_t flags, key_len;
};

struct btree_node {
	struct node_head head;
	struct db_bytes key;
	size_t bytes;
};

/* Keys from `low` on, and below `high`. One without data is no limit. */
struct bounds {
	struct db_bytes low, high;
};

struct walk {
	struct btree_file *db;
	const struct db_visitor *visitor;
	size_t page_bytes, nr_records;
	bool of_tables, of_free_pages;
};

static bool read_at(int fd, void *data, size_t len, uint64_t offset)
{
	return pread(fd, data, len, (off_t)offset) == (ssize_t)len;
}

bool btree_head_is_valid(const struct db_head *head)
{
	uint32_t bytes = head->free.page_bytes;

	return head->magic == MAGIC && head->version == 1 && !head->address && powerof2(bytes) &&
	       bytes >= MIN_PAGE_BYTES && bytes <= MAX_PAGE_BYTES && !head->main.flags &&
	       (head->free.flags & TREE_FLAGS) == MDB_INTEGERKEY && head->last_page >= NR_HEADS - 1 &&
	       head->last_page < head->map_bytes / bytes;
}

static bool read_head(struct btree_file *db, size_t number, size_t page_bytes)
{
	struct db_head head;
	struct page page;

	if (!read_at(db->fd, &page, sizeof(page), number * page_bytes) || page.number != number ||
	    page.flags != PAGE_HEAD || !read_at(db->fd, &head, sizeof(head), number * page_bytes + sizeof(page)) ||
	    !btree_head_is_valid(&head) || (number && head.free.page_bytes != page_bytes))
		return false;
	db->heads[number] = head;
	return true;
}

int btree_open(struct btree_file *db, int fd)
{
	struct stat file;

	*db = (struct btree_file){ .fd = fd };
	if (fstat(fd, &file))
		return -errno;
	if (!S_ISREG(file.st_mode))
		return -EINVAL;
	db->file_bytes = (uint64_t)file.st_size;
	read_head(db, 0, 0);
	for (size_t bytes = MIN_PAGE_BYTES; bytes <= MAX_PAGE_BYTES && !read_head(db, 1, bytes);)
		bytes *= 2;
	return 0;
}

const struct db_head *btree_newest(const struct btree_file *db)
{
	const struct db_head *head = &db->heads[!db->heads[0].magic || db->heads[1].txn > db->heads[0].txn];

	return head->magic ? head : NULL;
}

bool btree_heads_agree(const struct btree_file *db)
{
	const struct db_head *even = &db->heads[0], *odd = &db->heads[1];

	return even->magic && even->free.page_bytes == odd->free.page_bytes && even->txn % 2 == 0 &&
	       (odd->txn == even->txn + 1 || odd->txn + 1 == even->txn);
}

void btree_use(struct btree_file *db, const struct db_head *head)
{
	db->head = *head;
	db->nr_pages = MIN(head->last_page + 1, db->file_bytes / head->free.page_bytes);
	db->seen = xcalloc(howmany(db->nr_pages, NBBY), 1);
	posix_fadvise(db->fd, 0, (off_t)(db->nr_pages * head->free.page_bytes), POSIX_FADV_WILLNEED);
}

void btree_close(struct btree_file *db)
{
	free(db->seen);
	free(db->sums);
}

/* Returns false, so that a check can end in one statement. */
static bool fault(const struct walk *walk, size_t page, const char *what)
{
	walk->visitor->fault(walk->visitor->arg, page, what);
	return false;
}

static bool claim(const struct walk *walk, size_t number)
{
	if (number < NR_HEADS || number > walk->db->head.last_page)
		return fault(walk, number, "does not exist");
	if (number >= walk->db->nr_pages)
		return fault(walk, number, "is cut off");
	if (isset(walk->db->seen, number))
		return fault(walk, number, "is used twice");
	setbit(walk->db->seen, number);
	return true;
}

static uint64_t sum_of(const void *data, size_t len)
{
	static const uint8_t key[crypto_shorthash_siphash24_KEYBYTES];
	uint64_t sum;

	crypto_shorthash_siphash24((uint8_t *)&sum, data, len, key);
	return sum;
}

/* The sum is of the bytes in use: those before `lower`, and from `upper` to `end`. */
static bool check_sum(const struct walk *walk, const struct page *page, size_t lower, size_t upper, size_t end)
{
	struct btree_file *db = walk->db;
	uint64_t sum;

	if (!db->sums)
		return true;
	sum = sum_of(page, lower) + sum_of((const char *)page + upper, end - upper);
	if (db->fills_sums)
		db->sums[page->number] = sum;
	return db->sums[page->number] == sum || fault(walk, page->number, "has changed since the store was stopped");
}

static bool read_pages(const struct walk *walk, size_t number, uint16_t kind, struct page *page, size_t bytes)
{
	if (!read_at(walk->db->fd, page, bytes, (uint64_t)number * walk->page_bytes))
		return fault(walk, number, "cannot be read");
	return (page->number == number && page->flags == kind) || fault(walk, number, "is overwritten");
}

static size_t nr_nodes(const struct page *page)
{
	return (page->lower - sizeof(*page)) / sizeof(page->offsets[0]);
}

/* Returns whether it lies within the page. */
static bool get_node(const struct walk *walk, const struct page *page, size_t i, struct btree_node *node)
{
	size_t at = page->offsets[i];

	if (at < page->upper || at % 2 || at + sizeof(node->head) > walk->page_bytes)
		return false;
	memcpy(&node->head, (const char *)page + at, sizeof(node->head));
	node->key = (struct db_bytes){ (const char *)page + at + sizeof(node->head), node->head.key_len };
	node->bytes = sizeof(node->head) + node->key.len;
	if (page->flags == PAGE_LEAF)
		node->bytes += node->head.flags == NODE_BIG ? sizeof(size_t) : MIN(node->head.number, MAX_PAGE_BYTES);
	return node->key.len <= MAX_KEY_BYTES && node->bytes <= walk->page_bytes - at;
}

static int compare(const struct walk *walk, struct db_bytes a, struct db_bytes b)
{
	int order = memcmp(a.data, b.data, MIN(a.len, b.len));
	size_t first, second;

	if (!walk->of_free_pages || a.len != sizeof(first) || b.len != sizeof(second))
		return order ? order : (a.len > b.len) - (a.len < b.len);
	memcpy(&first, a.data, sizeof(first));
	memcpy(&second, b.data, sizeof(second));
	return (first > second) - (first < second);
}

static bool key_fits(const struct walk *walk, struct db_bytes key, struct db_bytes last, struct bounds bounds)
{
	return key.len && (!walk->of_free_pages || key.len == sizeof(size_t)) &&
	       (!last.data || compare(walk, last, key) < 0) &&
	       (!bounds.low.data || compare(walk, bounds.low, key) <= 0) &&
	       (!bounds.high.data || compare(walk, key, bounds.high) < 0);
}

/* LMDB leaves no room between nodes, and ignores the first key of a branch. */
static bool nodes_are_sound(const struct walk *walk, const struct page *page, struct bounds bounds)
{
	bool is_branch = page->flags == PAGE_BRANCH;
	struct db_bytes last = { 0 };
	size_t bytes = page->upper;
	struct btree_node node;

	for (size_t i = 0; i < nr_nodes(page); i++) {
		if (!get_node(walk, page, i, &node))
			return false;
		bytes += roundup(node.bytes, 2);
		if (is_branch && !i)
			continue;
		if (!key_fits(walk, node.key, last, bounds) ||
		    (!is_branch && (walk->of_tables ? node.head.flags != NODE_TREE : node.head.flags > NODE_BIG)))
			return false;
		last = node.key;
	}
	return bytes == walk->page_bytes && nr_nodes(page) >= 1U + (is_branch && !walk->of_free_pages);
}

/* Returns the pages, which the caller frees, or NULL. */
static struct page *read_overflow(const struct walk *walk, size_t number, size_t len)
{
	struct page first, *page;

	if (!claim(walk, number) || !read_pages(walk, number, PAGE_OVERFLOW, &first, sizeof(first)))
		return NULL;
	if (sizeof(first) + (uint64_t)len > (uint64_t)first.nr_overflow * walk->page_bytes) {
		fault(walk, number, "is too short for its record");
		return NULL;
	}
	for (size_t i = 1; i < first.nr_overflow; i++)
		if (!claim(walk, number + i))
			return NULL;
	page = xmalloc(sizeof(first) + len);
	if (read_pages(walk, number, PAGE_OVERFLOW, page, sizeof(first) + len))
		return page;
	free(page);
	return NULL;
}

static void visit_record(struct walk *walk, const struct btree_node *node, bool doubtful)
{
	struct db_bytes value = { (const char *)node->key.data + node->key.len, node->head.number };
	struct page *overflow = NULL;
	size_t number;

	if (node->head.flags == NODE_BIG) {
		memcpy(&number, value.data, sizeof(number));
		overflow = read_overflow(walk, number, value.len);
		if (!overflow)
			return;
		doubtful |= !check_sum(walk, overflow, 0, 0, sizeof(*overflow) + value.len);
		value.data = overflow->offsets;
	}
	walk->nr_records++;
	walk->visitor->record(walk->visitor->arg, node->key, value, doubtful);
	free(overflow);
}

static void visit_page(struct walk *walk, size_t number, unsigned int depth, struct bounds bounds, bool doubtful);

/* NOLINTNEXTLINE(misc-no-recursion): at most MAX_DEPTH deep */
static void visit_nodes(struct walk *walk, const struct page *page, unsigned int depth, struct bounds bounds,
			bool doubtful)
{
	struct btree_node node, next;

	for (size_t i = 0; i < nr_nodes(page); i++) {
		struct bounds below = bounds;

		if (!get_node(walk, page, i, &node))
			continue;
		if (page->flags == PAGE_LEAF) {
			visit_record(walk, &node, doubtful);
			continue;
		}
		if (i)
			below.low = node.key;
		if (i + 1 < nr_nodes(page) && get_node(walk, page, i + 1, &next))
			below.high = next.key;
		visit_page(walk, (size_t)((uint64_t)node.head.flags << 32 | node.head.number), depth - 1, below,
			   doubtful);
	}
}

static bool read_page(const struct walk *walk, size_t number, uint16_t kind, struct page *page)
{
	if (!claim(walk, number) || !read_pages(walk, number, kind, page, walk->page_bytes))
		return false;
	return (page->lower >= sizeof(*page) && page->lower % 2 == 0 && page->lower <= page->upper &&
		page->upper <= walk->page_bytes) ||
	       fault(walk, number, "is malformed");
}

/* NOLINTNEXTLINE(misc-no-recursion): likewise */
static void visit_page(struct walk *walk, size_t number, unsigned int depth, struct bounds bounds, bool doubtful)
{
	struct page *page = xmalloc(walk->page_bytes);

	if (read_page(walk, number, depth > 1 ? PAGE_BRANCH : PAGE_LEAF, page)) {
		bool sound = check_sum(walk, page, page->lower, page->upper, walk->page_bytes) &&
			     (nodes_are_sound(walk, page, bounds) || fault(walk, number, "is malformed"));

		visit_nodes(walk, page, depth, bounds, doubtful || !sound);
	}
	free(page);
}

static size_t visit_tree(struct walk walk, const struct db_tree *tree)
{
	walk.page_bytes = walk.db->head.free.page_bytes;
	if (tree->root == NO_PAGE && !tree->depth)
		return 0;
	if (!tree->depth || tree->depth > MAX_DEPTH)
		fault(&walk, tree->root, "has an impossible depth");
	else
		visit_page(&walk, tree->root, tree->depth, (struct bounds){ 0 }, false);
	return walk.nr_records;
}

void btree_walk_tables(struct btree_file *db, const struct db_visitor *visitor)
{
	visit_tree((struct walk){ .db = db, .visitor = visitor, .of_tables = true }, &db->head.main);
}

size_t btree_walk(struct btree_file *db, const struct db_tree *tree, const struct db_visitor *visitor)
{
	return visit_tree((struct walk){ .db = db, .visitor = visitor }, tree);
}

/* The value is a count, and then that many page numbers. */
static void claim_free(void *arg, struct db_bytes key, struct db_bytes value, bool doubtful)
{
	const struct walk *walk = arg;
	size_t count = SIZE_MAX, number;

	(void)key;
	if (value.len >= sizeof(count))
		memcpy(&count, value.data, sizeof(count));
	if (count >= value.len / sizeof(count)) {
		fault(walk, walk->db->head.free.root, "leads to a malformed list");
		return;
	}
	for (size_t i = 1; i <= count && !doubtful; i++) {
		memcpy(&number, (const char *)value.data + i * sizeof(number), sizeof(number));
		doubtful = !claim(walk, number);
	}
}

static void pass_fault(void *arg, size_t page, const char *what)
{
	fault(arg, page, what);
}

void btree_walk_free(struct btree_file *db, const struct db_visitor *visitor)
{
	struct walk outer = { .db = db, .visitor = visitor };
	const struct db_visitor inner = { claim_free, pass_fault, &outer };

	visit_tree((struct walk){ .db = db, .visitor = &inner, .of_free_pages = true }, &db->head.free);
}
