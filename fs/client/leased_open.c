#include "fs/client/leased_open.h"

#include <stdlib.h>

#include "fs/client/growth.h"
#include "fs/client/session.h"
#include "fs/proto/backing.h"
#include "fs/proto/timing.h"

/* An open that lasts this long is reported, and a report must be answered this long before the lease ends. */
#define UNREPORTED_NS (LEASE_NS / 16)
#define LEAST_LEASE_NS (4 * UNREPORTED_NS)
#define REPORT_WIDTH 16
/* Inodes share these, so a bar may needlessly send another's open to home. */
#define NR_BARS 256

static void on_old(struct expiry_link *link);

static struct expiry ages = { .expire = on_old };
static unsigned int bars[NR_BARS];
static int64_t (*extend_lease)(struct open_file *file);

static unsigned int *bars_of(uint64_t ino)
{
	return &bars[table_hash(ino, 0) % NR_BARS];
}

bool leased_open_begin(struct open_file *file, const struct found *found)
{
	if (!file->session || file->session->in_doubt || *bars_of(file->ino) ||
	    found->attr_until_ns < monotonic_ns() + LEAST_LEASE_NS)
		return false;
	file->leased.until_ns = found->attr_until_ns;
	file->leased.is_listed = false;
	file->caches_pages = file->is_known_reader = true;
	expiry_renew(&ages, &file->leased.age);
	map_learn(&file->map, found->attr.generation, NULL, 0, false);
	growth_learn(file, found->attr.generation, found->attr.size);
	return true;
}

static void stop_relying(struct open_file *file)
{
	file->leased.until_ns = 0;
	expiry_remove(&file->leased.age);
	timer_cancel(&file->leased.renewal);
}

bool leased_open_end(struct open_file *file)
{
	bool is_unknown;

	mutex_lock(&file->leased.reporting);
	is_unknown = file->leased.until_ns && !file->leased.is_listed;
	stop_relying(file);
	mutex_unlock(&file->leased.reporting);
	file->caches_pages &= !is_unknown;
	return is_unknown;
}

/* Home may go on without us. */
static void on_overdue(struct timer *timer)
{
	struct open_file *file = container_of(timer, struct open_file, leased.overdue);

	stop_relying(file);
	session_doubt(file);
}

static int report(struct open_file *file)
{
	const int64_t due_ns = file->leased.until_ns - UNREPORTED_NS;
	int err;

	timer_set(&file->leased.overdue, due_ns, on_overdue);
	file->nr_watching++;
	err = session_report(file);
	file->nr_watching--;
	timer_cancel(&file->leased.overdue);
	if (file->leased.until_ns && (err || monotonic_ns() > due_ns))
		on_overdue(&file->leased.overdue);
	stop_relying(file);
	/* It may have taken chunks from a lost owner, and told only the nodes that it knew of. */
	if (has_backing())
		map_forget(&file->map);
	/* Home notes the open of a suspended session too. */
	return err == -ENOLINK ? 0 : err;
}

static bool is_unreported(const struct open_file *file)
{
	return file->leased.until_ns || file->leased.reporting.held;
}

int leased_open_report(uint64_t ino)
{
	struct open_file *file = open_file_find(ino);
	int err;

	if (!file || !is_unreported(file))
		return 0;
	file->refs++;
	mutex_lock(&file->leased.reporting);
	if (file->leased.until_ns)
		file->leased.report_err = report(file);
	err = file->leased.report_err;
	mutex_unlock(&file->leased.reporting);
	open_file_put(file);
	return err;
}

void leased_open_report_old(struct open_file *file)
{
	if (timer_is_set(&file->leased.renewal))
		leased_open_report(file->ino);
}

void leased_open_bar(uint64_t ino)
{
	++*bars_of(ino);
	leased_open_report(ino);
}

void leased_open_unbar(uint64_t ino)
{
	--*bars_of(ino);
}

static void on_renewal(struct timer *timer);

static void report_and_put(void *arg)
{
	struct open_file *file = arg;

	leased_open_report(file->ino);
	open_file_put(file);
}

/* The lease must not run out while its renewal waits for a silent node. */
static void on_renewal_late(struct timer *timer)
{
	struct open_file *file = container_of(timer, struct open_file, leased.renewal);

	file->refs++;
	fiber_spawn(report_and_put, file);
}

static bool still_relies(const struct open_file *file)
{
	return file->leased.until_ns > monotonic_ns() && !file->leased.reporting.held;
}

/*
 * A recall would have had the open reported. So any lease that begins before the open's own has ended carries that on.
 * Grants last only as long as a session.
 */
static bool renew(struct open_file *file)
{
	int64_t until_ns, left_ns;

	if (!still_relies(file) || file->grants || file->session->in_doubt)
		return false;
	timer_set(&file->leased.renewal, file->leased.until_ns - LEAST_LEASE_NS + UNREPORTED_NS, on_renewal_late);
	until_ns = extend_lease(file);
	if (!until_ns || !still_relies(file))
		return false;
	file->leased.until_ns = MAX(file->leased.until_ns, until_ns);
	left_ns = file->leased.until_ns - monotonic_ns();
	if (left_ns < LEAST_LEASE_NS)
		return false;
	timer_set(&file->leased.renewal, monotonic_ns() + MAX(left_ns - LEASE_NS / 2, UNREPORTED_NS / 2), on_renewal);
	return true;
}

static void renew_or_report(void *arg)
{
	struct open_file *file = arg;

	if (renew(file))
		open_file_put(file);
	else
		report_and_put(file);
}

static void on_renewal(struct timer *timer)
{
	struct open_file *file = container_of(timer, struct open_file, leased.renewal);

	file->refs++;
	fiber_spawn(renew_or_report, file);
}

static void on_old(struct expiry_link *link)
{
	on_renewal(&container_of(link, struct open_file, leased.age)->leased.renewal);
}

static int report_one(void *inos, size_t i)
{
	return leased_open_report(((const uint64_t *)inos)[i]);
}

static int serve_report_all(struct rpc *call)
{
	const uint64_t home = ((const struct number_rep *)call->req)->value;
	uint64_t *inos = NULL;
	size_t count = 0;
	int err;

	if (home >= job.nr_nodes)
		return -EPROTO;
	list_for_each(file, &session_get((uint32_t)home)->files, struct open_file, session_link) {
		if (is_unreported(file)) {
			inos = xrealloc(inos, (count + 1) * sizeof(*inos));
			inos[count++] = file->ino;
		}
	}
	err = fiber_each(count, REPORT_WIDTH, report_one, inos);
	free(inos);
	return err;
}

void leased_open_serve(int64_t (*extend)(struct open_file *file))
{
	extend_lease = extend;
	ages.life_ns = UNREPORTED_NS;
	rpc_serve(OP_REPORT_OPENS, serve_report_all);
}
