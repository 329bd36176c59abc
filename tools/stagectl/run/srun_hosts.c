/* Keeps the command's srun on the hosts in use. No variable of Slurm's does that, so our stand-in adds options. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/text.h"
#include "fs/cluster/hosts.h"
#include "fs/control/names.h"
#include "tools/stagectl/run/run.h"

/* Each takes a descriptor. */
#define MOST_SEATS 512

/* The value of the last option with that letter or name, or NULL. */
static const char *value_of(char *const *words, char letter, const char *name)
{
	const size_t len = strlen(name);
	const char *value = NULL;

	for (; *words; words++) {
		const char *word = *words;

		if (letter && word[0] == '-' && word[1] == letter)
			value = word[2] ? word + 2 : words[1];
		else if (strncmp(word, name, len) == 0 && (!word[len] || word[len] == '='))
			value = word[len] ? word + len + 1 : words[1];
	}
	return value;
}

static bool has_word(char *const *words, const char *start)
{
	while (*words && strncmp(*words, start, strlen(start)) != 0)
		words++;
	return *words;
}

/* srun heeds only the last --exclude, and reads a file if that has a slash. */
static void add_exclude(struct word_list *words, const char *unused, const char *users)
{
	struct host_list in_file = { 0 };
	struct reason why;
	char *theirs =
		users && strchr(users, '/') && !hosts_read_file(users, &in_file, &why) ? hosts_join(&in_file) : NULL;
	char *list = users ? xasprintf("%s,%s", unused, theirs ? theirs : users) : xstrdup(unused);

	word_add_option(words, "exclude", list);
	hosts_free(&in_file);
	free(list);
	free(theirs);
}

/* How many hosts the step takes, if it says so and leaves their choice to Slurm. */
static uint64_t hosts_wanted(char *const *words)
{
	const char *nodes = value_of(words, 'N', "--nodes"), *tasks = value_of(words, 'n', "--ntasks");
	const char *layout = value_of(words, 'm', "--distribution");
	uint64_t nr_nodes = UINT64_MAX, nr_tasks = UINT64_MAX;

	if (value_of(words, 'w', "--nodelist") || value_of(words, 'x', "--exclude") ||
	    value_of(words, 'F', "--nodefile") || value_of(words, 'r', "--relative") ||
	    (layout && strstr(layout, "arbitrary")) || getenv("SLURM_HOSTFILE") ||
	    (nodes && parse_count(nodes, UINT32_MAX, &nr_nodes)) ||
	    (tasks && parse_count(tasks, UINT32_MAX, &nr_tasks)))
		return UINT64_MAX;
	return MIN(nr_nodes, nr_tasks);
}

/* A seat is the name of a socket that srun inherits, so it is free again when srun ends. Returns 0 or -errno. */
static int take_seat(size_t host, unsigned int row)
{
	char *name = xasprintf("srun-seat-%.40s-%zu-%u", getenv("SLURM_JOB_ID"), host, row);
	const int fd = socket_listen(name);

	free(name);
	return fd < 0 ? fd : fcntl(fd, F_SETFD, 0);
}

/*
 * With --exclude, srun would put every small step on the first hosts. These get the ones that have fewest steps.
 * Returns whether the step is the first on its hosts; the others count as having one host in common.
 */
static bool add_choice(struct word_list *words, uint64_t wanted)
{
	const char *list = getenv(HOSTS_VARIABLE);
	struct host_list used = { 0 };
	struct word_list chosen = { 0 };
	struct reason why;
	bool *is_chosen, is_first = true;
	int err = 0;

	if (!list || !wanted || wanted > MOST_SEATS || hosts_parse(list, &used, &why) != 0)
		return !take_seat(SIZE_MAX, 0);
	is_chosen = xcalloc(used.count, sizeof(*is_chosen));
	for (size_t i = 0; wanted < used.count && chosen.count < wanted && (!err || err == -EADDRINUSE); i++) {
		const size_t host = i % used.count;

		if (is_chosen[host] || (err = take_seat(host, (unsigned int)(i / used.count))))
			continue;
		is_chosen[host] = true;
		is_first &= i < used.count;
		word_add(&chosen, used.names[host]);
	}
	if (chosen.count == wanted) {
		char *names = hosts_join(&(struct host_list){ chosen.words, (uint32_t)chosen.count });

		word_add_option(words, "nodelist", names);
		free(names);
	} else {
		is_first = !take_seat(SIZE_MAX, 0);
	}
	word_list_clear(&chosen);
	free(is_chosen);
	hosts_free(&used);
	return is_first;
}

/*
 * A step that has lost a host keeps its CPUs on the others until Slurm has noticed, which takes minutes. But steps that
 * ask for a share of their own, or that come while another has their hosts, are meant to wait for each other.
 */
static bool is_to_overlap(char *const *words)
{
	const char *restart = getenv(RESTART_VARIABLE);

	return restart && strcmp(restart, "0") != 0 && !getenv("SLURM_EXACT") && !getenv("SLURM_EXCLUSIVE") &&
	       !has_word(words, "--exact") && !has_word(words, "--exclusive") && !has_word(words, "--mem-per-cpu");
}

bool srun_hosts_add(struct word_list *words, size_t first)
{
	const char *unused = getenv(UNUSED_VARIABLE);

	if (!unused || !getenv("SLURM_JOB_ID"))
		return false;
	if (add_choice(words, hosts_wanted(words->words + first)) && is_to_overlap(words->words + first)) {
		word_add(words, "--overlap");
		/* Else Slurm 22.05 still counts the old step's memory, and refuses. */
		if (!value_of(words->words + first, 0, "--mem") && !has_word(words->words + first, "--mem-per-gpu"))
			word_add(words, "--mem=0");
	}
	add_exclude(words, unused, value_of(words->words + first, 'x', "--exclude"));
	return true;
}
