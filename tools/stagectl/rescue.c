#include "tools/stagectl/command.h"

static int run(int argc, char **argv)
{
	(void)argc;
	(void)argv;
	return failure("rescue is not built yet");
}

const struct command rescue_command = { .name = "rescue",
					.operands = "",
					.summary = "Copies files out of stores, with no daemon and no mount.",
					.examples = "",
					.run = run };
