#include "tools/stagectl/command.h"

static int run(int argc, char **argv)
{
	(void)argc;
	(void)argv;
	return failure("flush is not built yet");
}

const struct command flush_command = { .name = "flush",
				       .operands = "",
				       .summary = "Waits until the backing directory is current.",
				       .examples = "",
				       .run = run };
