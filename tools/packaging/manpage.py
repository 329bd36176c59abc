#!/usr/bin/env python3
"""Writes a program's man page from its --help, and from that of each of its commands, so the two cannot differ.

Usage: manpage.py PROGRAM NOTES VERSION OUTPUT. NOTES is roff: the NAME section, then sections that come last.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Iterator, List, Tuple

PROGRAMS = ("stagectl", "stagefsd", "stagebench", "stagecompare")


def escape(text: str) -> str:
    for plain, roff in (("\\", r"\e"), ("-", r"\-"), ("'", r"\(aq"), ("`", r"\(ga"), ("^", r"\(ha"), ("~", r"\(ti")):
        text = text.replace(plain, roff)
    return rf"\&{text}" if text.startswith(".") else text


def help_of(*words: str) -> str:
    # The build may have a sanitizer, whose leak check fails under a debugger or in a container.
    environment = {**os.environ, "COLUMNS": "100", "LC_ALL": "C", "LSAN_OPTIONS": "detect_leaks=0"}
    return subprocess.run([*words, "--help"], check=True, stdout=subprocess.PIPE, env=environment,
                          universal_newlines=True).stdout


def split_row(line: str) -> Tuple[str, str]:
    """A row of a list: its term and the start of its text, which one space may be all that parts."""
    match = re.match(r" +(.+?)(?: {2,}(.*))?$", line)
    assert match
    term, text = match[1], match[2] or ""
    if not text:
        tight = re.match(r"((?:-\w, )?\S+(?: [A-Z\[][^ a-z]*| \S+\|\S+)?) (.+ .+)", term)
        if tight:
            return tight[1], tight[2]
    return term, text


def rows(lines: List[str]) -> Iterator[str]:
    for line in lines:
        if re.match(r" {1,6}\S", line):
            term, line = split_row(line)
            yield f".TP\n\\fB{escape(term)}\\fR"
        if line.strip():
            yield escape(line.strip())


def block(lines: List[str]) -> Iterator[str]:
    """One paragraph of help: prose, a list under a heading, or examples."""
    if len(lines) < 2 or not lines[1].startswith(" "):
        yield from (".PP", *(escape(line.strip()) for line in lines))
        return
    yield f".PP\n\\fI{escape(lines[0])}\\fR"
    if re.match("Example|Default workloads", lines[0]):
        yield from (".PP", ".EX", *map(escape, lines[1:]), ".EE")
    else:
        yield from rows(lines[1:])


def split_usage(text: str) -> Tuple[str, str]:
    match = re.match(r"[Uu]sage: (.*(?:\n .*)*)\n", text)
    assert match, "--help does not start with its usage"
    return escape(" ".join(match[1].split())), text[match.end():]


def body(text: str) -> Iterator[str]:
    for paragraph in text.strip("\n").split("\n\n"):
        yield from block(paragraph.split("\n"))


def page(program: str, notes: str, version: str) -> Iterator[str]:
    name, overview = Path(program).name, help_of(program)
    usage, rest = split_usage(overview)
    title, _, ending = notes.partition("\n.SH ")
    yield from (f'.TH {name.upper()} 1 "" "StageFS {version}" "StageFS Manual"', ".nh", ".ad l", title.rstrip("\n"))
    yield from (".SH SYNOPSIS", usage, ".SH DESCRIPTION", *list(body(rest))[1:])
    yield from (".PP", r"\fB\-\-help\fR prints a summary, and \fB\-\-version\fR the version.")
    listing = re.search(r"^(Commands|Workloads).*\n((?:  .*\n)+)", overview, re.MULTILINE)
    if listing:
        yield f".SH {listing[1].upper()}"
        for command in (line.split()[0] for line in listing[2].splitlines()):
            usage, rest = split_usage(help_of(program, command))
            shared = re.compile(r"\nOptions of every workload:\n(?:  .*\n)+")
            yield from (f".SS {command}", f"\\fB{usage}\\fR", *body(shared.sub("", rest)))
    if ending:
        yield f".SH {ending}".rstrip("\n")
    yield from (".SH SEE ALSO", ",\n".join(f"\\fB{other}\\fR(1)" for other in PROGRAMS if other != name))
    yield from (".PP", r"The manual starts at \fIshare/doc/stagefs/README.md\fR, under the installation's prefix.")


def main() -> None:
    program, notes, version, output = sys.argv[1:]
    lines = list(page(os.path.abspath(program), Path(notes).read_text(), version))
    Path(output).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
