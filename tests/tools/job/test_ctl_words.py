"""Help, versions, and command lines that are wrong in their words alone."""

import re
import shutil

import pytest

from harness.host import HERE, SOURCE, run, stagectl
from harness.stagectl import one_message

COMMANDS = ["up", "down", "status", "where", "layout"]


@pytest.mark.parametrize("program", ["stagectl", "stagefsd"])
def test_help_and_version(program):
    assert re.fullmatch(rf"{program} \d+\.\d+\.\d+\n", run(HERE.programs[program], "--version").stdout)
    assert f"Usage: {program}" in run(HERE.programs[program], "--help").stdout
    assert run(HERE.programs[program], status=2).stdout == ""


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_and_its_options_are_in_the_manual(command):
    text = stagectl(command, "--help").stdout
    assert f"Examples:\n  stagectl {command}" in text
    assert stagectl("help", command).stdout == text
    manual = (SOURCE / "docs/reference/commands.md").read_text()
    assert not [option for option in re.findall(r"^  (--[a-z-]+)", text, re.M) if option not in manual]


@pytest.mark.parametrize("command, listed, left_out", [
    ("in", {"--place", "--replicate"}, {"--remove", "--max-writers"}),
    ("out", {"--remove", "--max-writers"}, {"--place", "--replicate"}),
    ("run", {"--exclude", "--place", "--remove"}, {"--dry-run"}),
])
def test_help_lists_the_commands_own_options_once(command, listed, left_out):
    options = re.findall(r"^  (--[a-z-]+)", stagectl(command, "--help").stdout, re.M)
    assert len(options) == len(set(options))
    assert listed <= set(options) and not left_out & set(options)


@pytest.mark.parametrize("line, cause", [
    ("upp", "'upp' is not a command"),
    ("up", "--mount is missing"),
    ("up --mount", "--mount needs a value"),
    ("up --mount=", "give a directory"),
    ("up --mou m", "'--mou' is not an option"),
    ("up -xy", "'-xy' is not an option"),
    ("up --mount m extra", "'extra'"),
    ("up --mount m --resume=yes", "--resume takes no value"),
    ("up --mount m --nodes 0", "1 to 1000"),
    ("up --mount m --nodes 2x", "1 to 1000"),
    ("up --mount m --nodes 2", "{node}"),
    ("up --mount m --nodes 1 --hosts a", "not both"),
    ("up --mount m --hosts n[1-", "bad range"),
    ("up --mount m --hosts n[1-999999999]", "at most 65536"),
    ("up --mount m --hosts a --launcher rsh", "{host}"),
    ("up --mount m --hosts a --launcher '{host}", "quote"),
    ("up --mount m --network 10.0.0.0/40", "subnet"),
    ("up --mount m --layout raid", "auto, local or stripe"),
    ("up --mount m --capacity 0", "above 0"),
    ("up --mount m --capacity 101%", "100%"),
    ("up --mount m --store a --store a", "twice"),
    ("up --mount m" + "".join(f" --store s{disk}" for disk in range(17)), "at most 16"),
    ("up --mount m --cpus 3-1", "--cpus"),
    ("up --mount m --cpus 0,", "--cpus"),
    ("up --mount m --fan-out 1", "--fan-out"),
    ("up --mount m --cpus 8192", "--cpus"),
    ("up --mount m --start-timeout soon", "30s"),
    ("down m --keep --discard", "not both"),
    ("down a b", "'b'"),
    ("status a b", "'b'"),
    ("where", "needs a path"),
    ("layout", "takes a path"),
    ("layout m raid", "auto, local or stripe"),
])
def test_wrong_words(line, cause, tmp_path):
    one_message(stagectl(*line.split(), status=2, cwd=tmp_path), cause)
    assert not list(tmp_path.iterdir())


def test_a_name_cannot_forge_a_line_or_steer_the_terminal(tmp_path):
    one_message(stagectl("status", tmp_path / "a\nb\x1b[2J", status=1), r"a\nb\x1b[2J")


def test_output_that_cannot_be_written_is_a_failure():
    assert "No space" in run("sh", "-c", '"$0" --version > /dev/full', HERE.programs["stagectl"], status=1).stderr


def test_a_missing_daemon_is_named(tmp_path):
    alone = shutil.copy(HERE.programs["stagectl"], tmp_path)
    one_message(run(alone, "up", "--mount", tmp_path / "m", status=1), tmp_path / "stagefsd")
