/* stagectl's main: the list of commands, their options and help, and the one form that all messages take. */
#include <fcntl.h>
#include <getopt.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/text.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/exec/enter.h"
#include "tools/stagectl/exec/srun.h"

#define HELP_COLUMN 26
#define FIRST_OPTION 256 /* above every short option */

static const struct command *const commands[] = {
	&run_job_command, &up_command,	   &down_command,     &in_command,     &out_command,  &wait_command,
	&cancel_command,  &status_command, &where_command,    &layout_command, &exec_command, &report_command,
	&doctor_command,  &rescue_command, &prefetch_command, &flush_command,
};

static const struct command *current;

__attribute__((format(printf, 2, 0))) static void say(const char *kind, const char *format, va_list args)
{
	char *text, *safe;

	if (vasprintf(&text, format, args) < 0)
		abort();
	safe = printable(text);
	fflush(stdout);
	fprintf(stderr, "stagectl: %s%s\n", kind, safe);
	free(safe);
	free(text);
}

void notice(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	say("", format, args);
	va_end(args);
}

void warning(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	say("warning: ", format, args);
	va_end(args);
}

int failure(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	say("", format, args);
	va_end(args);
	return EXIT_FAILED;
}

int usage_error(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	say("", format, args);
	va_end(args);
	fprintf(stderr, "See 'stagectl %s%s--help'.\n", current ? current->name : "", current ? " " : "");
	return EXIT_USAGE;
}

char *daemon_path(void)
{
	char self[PATH_MAX] = "";
	const char *slash = readlink("/proc/self/exe", self, sizeof(self) - 1) < 0 ? NULL : strrchr(self, '/');

	if (slash)
		return xasprintf("%.*s/stagefsd", (int)(slash - self), self);
	failure("cannot find stagefsd, since /proc/self/exe cannot be read; mount /proc");
	return NULL;
}

static void print_overview(FILE *stream)
{
	fputs("Usage: stagectl COMMAND [OPTION]...\n"
	      "Joins the local disks of a job's nodes into one file system, and moves files in and out of it.\n\n"
	      "Commands:\n",
	      stream);
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		fprintf(stream, "  %-8s %s\n", commands[i]->name, commands[i]->summary);
	fputs("\n'stagectl COMMAND --help' tells more of each; 'stagectl --version' prints the version.\n"
	      "Exit status: 0 if all was done, 1 if anything was not, 2 if the command line is wrong.\n\n"
	      "Example:\n"
	      "  stagectl up --hosts 'n[1-4]' --mount /tmp/bb --store /nvme\n"
	      "  stagectl in /lustre/case1 /tmp/bb/case1\n"
	      "  mpiexec -n 8 ./simulation /tmp/bb/case1\n"
	      "  stagectl out /tmp/bb/case1 /lustre/results\n"
	      "  stagectl down\n",
	      stream);
}

static void print_option(const struct command_option *option)
{
	int width = printf("  --%s %s", option->name, option->value ? option->value : "");

	for (const char *line = option->help; *line; width = 0) {
		int len = (int)strcspn(line, "\n");

		printf("%*s%.*s\n", MAX(HELP_COLUMN - width, 1), "", len, line);
		line += len + (line[len] == '\n');
	}
}

static int print_help(const struct command *command)
{
	printf("Usage: stagectl %s %s\n%s\n", command->name, command->operands, command->summary);
	if (command->details)
		printf("\n%s", command->details);
	puts("\nOptions:");
	for (size_t i = 0; command->options && command->options[i].name; i++)
		if (!command->hides_option || !command->hides_option(i))
			print_option(&command->options[i]);
	print_option(&(struct command_option){ "help", NULL, "print this" });
	printf("\nExamples:\n%s", command->examples);
	return EXIT_DONE;
}

static struct option *getopt_table(const struct command *command)
{
	struct option *table;
	size_t count = 0;

	while (command->options && command->options[count].name)
		count++;
	table = xcalloc(count + 2, sizeof(*table));
	for (size_t i = 0; i < count; i++)
		table[i] = (struct option){ command->options[i].name,
					    command->options[i].value ? required_argument : no_argument, NULL,
					    FIRST_OPTION + (int)i };
	table[count] = (struct option){ "help", no_argument, NULL, 'h' };
	return table;
}

/* getopt takes any unique beginning of a name, which a later option could make ambiguous in someone's job script. */
static bool is_spelt_out(const char *word, const char *name)
{
	return strcspn(word + 2, "=") == strlen(name);
}

/* Moves the operands to the front of argv. Returns -1 to go on, or the exit status. */
static int read_options(const struct command *command, const struct option *table, int argc, char **argv,
			int *nr_operands)
{
	opterr = 0;
	for (;;) {
		const char *word = optind < argc ? argv[optind] : "";
		int status, found = getopt_long(argc, argv, "-:h", table, NULL);

		if (found == -1)
			break;
		if (found == 1 && command->take_operand) {
			if ((status = command->take_operand(optarg)))
				return status;
			continue;
		}
		if (found == 1) {
			argv[(*nr_operands)++] = optarg;
			if (command->runs_operands)
				break;
			continue;
		}
		if (found == 'h')
			return print_help(command);
		if (found == ':')
			return usage_error("%s needs a value", word);
		if (found == '?' && optopt >= FIRST_OPTION)
			return usage_error("--%s takes no value", table[optopt - FIRST_OPTION].name);
		if (found == '?' || !is_spelt_out(word, table[found - FIRST_OPTION].name))
			return usage_error("'%s' is not an option of '%s'", word, command->name);
		status = command->take_option((size_t)(found - FIRST_OPTION), optarg);
		if (status)
			return status;
	}
	while (optind < argc)
		argv[(*nr_operands)++] = argv[optind++];
	argv[*nr_operands] = NULL;
	return -1;
}

static int run_command(const struct command *command, int argc, char **argv)
{
	struct option *table = getopt_table(command);
	int nr_operands = 0, status;

	current = command;
	status = read_options(command, table, argc, argv, &nr_operands);
	free(table);
	return status < 0 ? command->run(nr_operands, argv) : status;
}

static int dispatch(int argc, char **argv)
{
	bool help = argc > 1 &&
		    (strcmp(argv[1], "help") == 0 || strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0);

	if (argc < 2 || (help && argc == 2)) {
		print_overview(help ? stdout : stderr);
		return help ? EXIT_DONE : EXIT_USAGE;
	}
	if (strcmp(argv[1], ARGUMENT_SRUN) == 0)
		return srun_main(argv + 1);
	if (strcmp(argv[1], ARGUMENT_ENTER) == 0)
		return enter_main(argv + 1);
	if (strcmp(argv[1], ARGUMENT_ADOPT) == 0)
		return adopt_main(argv + 1);
	if (strcmp(argv[1], ARGUMENT_SSH) == 0)
		return ssh_main(argv + 1);
	if (strcmp(argv[1], STEP_SAVE_UNSAVED) == 0)
		return run_command(&save_unsaved_step, argc - 1, argv + 1);
	if (strcmp(argv[1], STEP_DROP_UNSAVED) == 0)
		return run_command(&drop_unsaved_step, argc - 1, argv + 1);
	if (strcmp(argv[1], STEP_WATCH) == 0)
		return run_command(&watch_step, argc - 1, argv + 1);
	if (strcmp(argv[1], "--version") == 0) {
		puts("stagectl " STAGEFS_VERSION);
		return EXIT_DONE;
	}
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		if (commands[i]->fill_options)
			commands[i]->fill_options();
	for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
		if (strcmp(argv[1 + help], commands[i]->name) == 0)
			return help ? print_help(commands[i]) : run_command(commands[i], argc - 1, argv + 1);
	return usage_error("'%s' is not a command", argv[1 + help]);
}

/* Were one of the standard three closed, a pipe or socket would take its number and get our messages. */
static void fill_standard_fds(void)
{
	int fd;

	do
		fd = open("/dev/null", O_RDWR);
	while (fd >= 0 && fd <= STDERR_FILENO);
	if (fd >= 0)
		close(fd);
}

static void take_no_notice(int number)
{
	(void)number;
}

/* A write past `ulimit -f` is then an error like any other. Unlike SIG_IGN, a handler does not pass to a command. */
static void survive_file_limit(void)
{
	if (signal(SIGXFSZ, take_no_notice) == SIG_IGN)
		signal(SIGXFSZ, SIG_IGN);
}

int main(int argc, char **argv)
{
	int status;

	fill_standard_fds();
	signal(SIGCHLD, SIG_DFL);
	survive_file_limit();
	status = dispatch(argc, argv);
	if (fflush(stdout) != 0 || ferror(stdout))
		return failure("cannot write to standard output: %s", strerror(errno));
	return status;
}
