"""Help, man pages and completion: each has every command and option, whichever were added last."""

import re
import shlex
from functools import cache

import pytest

from harness.host import BUILD, HERE, SOURCE, run

PROGRAMS = {**HERE.programs, "stagecompare": BUILD / "bench/stagecompare"}
# Some of each program's, so that a list which comes out empty fails.
KNOWN = {
    "stagectl": {"run": "--grace", "up": "--mount", "cancel": "--mount", "out": "--backup"},
    "stagebench": {"ior": "--posix.odirect", "athena": "--preset", "": "--dir"},
    "stagecompare": {"": "--chart"},
    "stagefsd": {"": "--help"},
}


@cache
def helps(name):
    """{command, or "" for the program itself: its help}"""
    overview = run(PROGRAMS[name], "--help").stdout
    listed = re.search(r"^(?:Commands|Workloads).*\n((?: .*\n)+)", overview, re.MULTILINE)
    commands = [line.split()[0] for line in listed[1].splitlines()] if listed else []
    return {"": overview, **{command: run(PROGRAMS[name], command, "--help").stdout for command in commands}}


def options(text):
    return {"--help", *re.findall(r"^ {0,6}(?:-\w, )?(--[a-z][\w.-]*)", text.partition("\nExample")[0], re.MULTILINE)}


def complete(*words):
    script = (f". {SOURCE}/tools/packaging/stagefs.bash; COMP_WORDS=({shlex.join(map(str, words))}); "
              f"COMP_CWORD={len(words) - 1}; _stagefs; echo ${{COMPREPLY[*]}}")
    return set(run("bash", "-c", script).stdout.split())


@pytest.fixture(params=PROGRAMS)
def name(request):
    if not PROGRAMS[request.param].exists():
        pytest.skip(f"{request.param} was not built")
    assert all(option in options(helps(request.param)[command]) for command, option in KNOWN[request.param].items())
    return request.param


def test_every_help_has_an_example(name):
    for command, text in helps(name).items():
        example = text.partition("\nExample")[2]
        assert ("stagectl" if name == "stagefsd" else f"{name} {command}") in example, command


def test_the_man_page_has_every_command_and_option(name):
    done = run("man", "--warnings", "--local-file", BUILD / f"tools/packaging/{name}.1",
               env={"MANWIDTH": 200, "LC_ALL": "C"})
    assert done.stderr == ""
    assert run(PROGRAMS[name], "--version").stdout.split()[1].rstrip(",") in done.stdout.splitlines()[-1]
    overview, *rest = re.split(r"^   ([a-z0-9]+)\n", done.stdout, flags=re.MULTILINE)
    sections = {"": overview, **dict(zip(rest[::2], rest[1::2]))}
    assert list(sections) == list(helps(name))
    for command, text in helps(name).items():
        described = set(re.findall(r"^ {7}(?:-\w, )?(--[\w.-]+)", overview + sections[command], re.MULTILINE))
        assert options(text) <= described, command


def test_completion_offers_every_command_and_option(name):
    assert complete(PROGRAMS[name], "") == set(helps(name)) - {""}
    for command, text in helps(name).items():
        wanted = options(text) | (set() if command else {"--version"})
        assert complete(PROGRAMS[name], *command.split(), "--") == wanted, command


def test_completion_of_values_and_of_the_users_command():
    stagectl = PROGRAMS["stagectl"]
    assert complete(stagectl, "up", "--layout", "s") == {"stripe"}
    assert complete(stagectl, "help", "ru") == {"run"}
    assert "sleep" in complete(stagectl, "run", "--", "slee")
    assert complete(stagectl, "run", "--", "sleep", "--") == set()
