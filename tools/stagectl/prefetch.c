#include "tools/stagectl/command.h"

static int run(int argc, char **argv)
{
	(void)argc;
	(void)argv;
	return failure("prefetch is not built yet");
}

const struct command prefetch_command = { .name = "prefetch",
					  .operands = "",
					  .summary = "Brings files to this node ahead of their use.",
					  .examples = "",
					  .run = run };
