/* ssh passes no environment on. So the command that it takes to one of the job's nodes is started through --enter. */
#include <fcntl.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/text.h"
#include "fs/cluster/job.h"
#include "fs/control/jobs.h"
#include "fs/control/namespace.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/exec/enter.h"
#include "tools/stagectl/run/run.h"

#define LETTERS_WITH_VALUE "BDEFIJLOPQRSWbceilmopw"
/* With these, ssh runs no command. */
#define LETTERS_WITHOUT_COMMAND "GNOQVWs"

/* sshd would start the server of scp and sftp outside. */
#define SFTP_SERVER                                                                                                 \
	"exec sh -c 'PATH=/usr/libexec/openssh:/usr/lib/openssh:/usr/libexec/ssh:/usr/lib/ssh:/usr/libexec:$PATH; " \
	"exec sftp-server'"

/* Copies the options and the host to `words`, and returns the command; NULL if there will be none, not even a shell. */
static char **read_options(char **argv, struct word_list *words)
{
	bool has_host = false, runs = true, ended = false;

	for (; *argv && (!has_host || (!ended && **argv == '-')); argv++) {
		const char *letters = *argv + 1;
		size_t count;

		word_add(words, *argv);
		if (ended || **argv != '-') {
			has_host = true;
			continue;
		}
		ended = strcmp(*argv, "--") == 0;
		count = strcspn(letters, LETTERS_WITH_VALUE);
		runs &= strcspn(letters, LETTERS_WITHOUT_COMMAND) >= count + (letters[count] != '\0');
		if (letters[count] && !letters[count + 1] && argv[1])
			word_add(words, *++argv);
	}
	return has_host && runs ? argv : NULL;
}

static int print_settings(const void *words)
{
	dup2(STDERR_FILENO, STDOUT_FILENO);
	dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
	execv(*(char *const *)words, words);
	return EXIT_NOT_FOUND;
}

static void take_host(const char *line, void *state)
{
	const size_t len = strlen("hostname ");
	char **host = state;

	if (!*host && strncmp(line, "hostname ", len) == 0)
		*host = xasprintf("%.*s", (int)strcspn(line + len, "\n"), line + len);
}

/* The host that ssh's own settings make of these words, which the caller frees; NULL if it refuses them. */
static char *ask_host(const char *ssh, const char *settings, const struct word_list *options)
{
	struct word_list words = { 0 };
	char *host = NULL;

	word_add(&words, ssh);
	word_add(&words, "-G");
	if (settings)
		word_add(&words, settings);
	word_add_all(&words, options);
	child_hear(print_settings, words.words, take_host, &host);
	word_list_clear(&words);
	return host;
}

/* In a user namespace root's files seem a stranger's, and ssh refuses those that the site's settings include. */
static char *own_settings(void)
{
	char *option = xasprintf("-F%s/.ssh/config", getenv("HOME") ? getenv("HOME") : "");

	if (access(option + strlen("-F"), R_OK) == 0)
		return option;
	free(option);
	return xstrdup("-F/dev/null");
}

static bool daemon_knows(const struct tag *tag, json_t *names)
{
	json_t *args = json_pack("{s:o}", "hosts", names), *reply = NULL;
	struct reason why;
	/* With nobody to ask, it is safer to fail there than to run outside. */
	const bool is = namespace_find(tag, args, false, &reply, &why) != 0 || json_get_bool(reply, "is_node");

	json_decref(reply);
	json_decref(args);
	return is;
}

static bool is_node(const struct tag *tag, const char *host)
{
	struct addrinfo *found = NULL;
	json_t *addresses;

	if (strcmp(host, "localhost") == 0 || daemon_knows(tag, json_pack("[o]", json_bytes(host))))
		return true;
	if (getaddrinfo(host, NULL, &(struct addrinfo){ .ai_socktype = SOCK_STREAM }, &found) != 0)
		return false;
	addresses = json_array();
	for (const struct addrinfo *at = found; at; at = at->ai_next) {
		char text[NI_MAXHOST];

		if (getnameinfo(at->ai_addr, at->ai_addrlen, text, sizeof(text), NULL, 0, NI_NUMERICHOST) == 0)
			json_array_append_new(addresses, json_string(text));
	}
	freeaddrinfo(found);
	return daemon_knows(tag, addresses);
}

/* As sshd, it gives the words to the user's shell. The caller frees it. */
static char *entrance(const struct tag *tag, char **command)
{
	char *self = realpath("/proc/self/exe", NULL), *program = shell_quote(self ? self : "stagectl");
	char *script = NULL, *quoted, *line;

	for (; *command; command++) {
		char *longer = script ? xasprintf("%s %s", script, *command) : xstrdup(*command);

		free(script);
		script = longer;
	}
	quoted = script ? shell_quote(script) : NULL;
	line = xasprintf("exec %s " ARGUMENT_ENTER " " ENTER_JOB "%s . \"$SHELL\" %s %s", program, tag->text,
			 script ? "-c" : "-l", script ? quoted : "");
	free(quoted);
	free(script);
	free(program);
	free(self);
	return line;
}

/* Another host may have the directory too, and must find there what the job has done so far. */
static void prepare_for_outsider(const struct tag *tag, const char *place, const char *host, char **command)
{
	struct job_handle *handle = jobs_list() ? job_with_tag(tag) : NULL;
	struct reason why = { "'stagectl flush' says why" };
	json_t *reply = NULL;

	if (!handle || job_request(handle, "flush", json_pack("{s:[]}", "paths"), &reply, &why) ||
	    json_array_size(json_object_get(reply, "failures")))
		warning("%s is none of the job's nodes, and may find old files in %s, which cannot be flushed: %s",
			host, place, why.text);
	json_decref(reply);
	while (*command && !strstr(*command, place))
		command++;
	if (*command)
		warning("%s is none of the job's nodes, so it uses %s itself; it finds all closed files there, and the "
			"job "
			"sees its changes after a few seconds",
			host, place);
}

/* If the words ask for that subsystem as scp and sftp do, takes -s out of `options` and returns a command; else NULL.
 */
static char **sftp_as_command(char **argv, struct word_list *options)
{
	static char *server[] = { SFTP_SERVER, NULL };
	char **rest = argv + options->count;
	struct word_list others = { 0 };
	bool runs;

	if (!rest[0] || strcmp(rest[0], "sftp") != 0 || rest[1])
		return NULL;
	for (; *argv && argv < rest; argv++)
		if (strcmp(*argv, "-s") != 0)
			word_add(&others, *argv);
	word_list_clear(options);
	runs = others.count && read_options(others.words, options);
	word_list_clear(&others);
	return runs ? server : NULL;
}

int ssh_exec(const char *ssh, char **argv)
{
	struct word_list options = { 0 }, words = { 0 };
	char **command = read_options(argv + 1, &options), *settings = NULL, *host, *line = NULL;
	const char *place;
	struct tag tag;

	setenv(REWRITTEN_VARIABLE, "1", 1);
	if (!enter_is_needed(&tag, &place))
		return execv(ssh, argv);
	if (!(host = ask_host(ssh, NULL, &options)))
		host = ask_host(ssh, settings = own_settings(), &options);
	if (!command)
		command = sftp_as_command(argv + 1, &options);
	if (command && (!host || is_node(&tag, host)))
		line = entrance(&tag, command);
	else if (command && *place)
		prepare_for_outsider(&tag, place, host, command);
	word_add(&words, argv[0]);
	if (host && settings)
		word_add(&words, settings);
	if (line && !*command && isatty(STDIN_FILENO))
		word_add(&words, "-t");
	if (line)
		word_add_all(&words, &options);
	for (size_t i = 1; !line && argv[i]; i++)
		word_add(&words, argv[i]);
	if (line)
		word_add(&words, line);
	return execv(ssh, words.words);
}

int ssh_main(char **argv)
{
	char *ssh = real_program("ssh");

	argv[0] = "ssh";
	errno = ENOENT;
	if (ssh)
		ssh_exec(ssh, argv);
	return cannot_run("ssh");
}
