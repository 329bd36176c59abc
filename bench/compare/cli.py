"""The command line of stagecompare, and the order of its runs. Everything is checked before the first run."""
from __future__ import annotations

import argparse
import json
import math
import os
import re
import shlex
import shutil
import signal
import sys
import time

from . import chart, table
from .runner import Job, RunFailed, Target, default_launcher, measure, try_words
from .table import Record

RECORD_FORMAT = 1
DEFAULT_WORKLOADS = [
    "ior, 1 MiB=ior -F -C -e -b 256m -t 1m",
    "ior, 4 KiB=ior -F -C -e -b 16m -t 4k",
    "ior, shared=ior --preset io500-hard -s 500",
    "mdtest=mdtest -F -u -w 3901 -e 3901 -n 1000 --shift",
    "athena=athena --preset reference --fsync --shift",
    "nicam=nicam --fsync --shift",
    "r2d2=r2d2 --fsync --shift",
    "r2d2, shared=r2d2 --shared --no-remap --fsync",
    "argot=argot --cells 120 --fsync --shift",
    "dl=dl --files 1000",
]
# These would leave files behind, or take a run out of its scratch directory.
OUR_OPTIONS = ("--dir", "--file", "--nodes", "--keep", "--read-only")
EPILOG = "Default workloads:\n" + "".join(f"  {workload}\n" for workload in DEFAULT_WORKLOADS) + """
Example:
  stagecompare --nodes 2 --chart speed.svg disk=/nvme/tmp 'StageFS=/tmp/bb{node}'

Exit status: 0 if every run gave a result, 1 if not, 2 for a wrong command line.
"""


def count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,7}", text) or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1 to 9999999")
    return int(text)


def seconds(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]*)?)([smh]?)", text)
    value = float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1) if match else 0
    if not 0 < value <= 1e6:
        raise argparse.ArgumentTypeError(f"'{text}' is not a time such as 90s or 5m, up to 1000000s")
    return value


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"'{text}' is not a regular expression: {error}") from None


def make_parser(version: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stagecompare", epilog=EPILOG, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False,
        description="Runs stagebench on several directories in turn, and prints their speeds as ratios to the first.")
    add = parser.add_argument
    add("targets", nargs="*", metavar="[NAME=]DIR", help="two or more directories; {node} and {rank} are filled in")
    add("--workload", action="append", metavar="[LABEL=]WORDS", help="stagebench's arguments; repeat it for several")
    add("--prefix", action="append", default=[], metavar="NAME=WORDS",
        help="start that target's ranks through this command; {node} is filled in")
    add("--ranks", type=count, metavar="N", help="MPI ranks (one for each of --nodes, or 1)")
    add("--nodes", type=count, default=0, metavar="N", help="a rank's node is its number modulo N, not its host")
    add("--rounds", type=count, default=3, metavar="N", help="times to run everything; the median counts (3)")
    add("--launcher", metavar="WORDS", help="starts the ranks; '-n N' is appended (the mpiexec of stagebench's MPI)")
    add("--timeout", type=seconds, default=600.0, metavar="TIME", help="a run that takes longer has failed (10m)")
    add("--time-limit", type=seconds, default=math.inf, metavar="TIME",
        help="start no further round that would end after this time")
    add("--rows", type=pattern, metavar="REGEX", help="show the rows whose 'LABEL: PHASE' matches (all but minor ones)")
    add("--table", metavar="FILE", help="also write the Markdown table here")
    add("--chart", metavar="FILE", help="write an SVG chart")
    add("--json", metavar="FILE", help="write every run's result")
    add("--from", dest="source", metavar="FILE", help="run nothing; take the results from a file of --json")
    add("--stagebench", metavar="PATH", help="the program (the one beside stagecompare, or on PATH)")
    add("--version", action="version", version=f"stagecompare {version}")
    return parser


def split_words(text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise ValueError(f"cannot split '{text}' into words: {error}") from None
    if not words:
        raise ValueError("--workload, --prefix and --launcher need at least one word")
    return words


def split_name(text: str, not_in_name: str) -> tuple[str, str]:
    """NAME=VALUE; or VALUE, named after itself, if what stands before '=' cannot be a name."""
    name, equals, value = text.partition("=")
    return (name, value) if equals and name and not re.search(not_in_name, name) else (text, text)


def check_distinct(what: str, names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two {what} are called '{name}'; name them with NAME=")


def read_targets(args: argparse.Namespace) -> list[Target]:
    targets = [Target(*split_name(text, "/"), []) for text in args.targets]
    if len(targets) < 2:
        raise ValueError("name at least two directories; the first is the one to compare with")
    check_distinct("targets", [target.name for target in targets])
    for text in args.prefix:
        name, _, words = text.partition("=")
        if name not in (target.name for target in targets):
            raise ValueError(f"--prefix: there is no target '{name}'")
        next(target for target in targets if target.name == name).prefix = split_words(words)
    for target in targets:
        if not target.directory:
            raise ValueError(f"the target '{target.name}' has no directory")
        if not args.nodes and any("{node}" in word for word in [target.directory, *target.prefix]):
            raise ValueError(f"{{node}} in the target '{target.name}' needs --nodes N")
    return targets


def read_workloads(args: argparse.Namespace) -> list[dict[str, str]]:
    pairs = [split_name(text, r"\s-") for text in args.workload or DEFAULT_WORKLOADS]
    check_distinct("workloads", [label for label, _ in pairs])
    for label, arguments in pairs:
        words = split_words(arguments)
        letters = {"ior": ("-o", "-k"), "mdtest": ("-d",)}.get(words[0], ())
        for word in words:
            if word.partition("=")[0] in OUR_OPTIONS or word[:2] in letters:
                raise ValueError(f"'{label}' cannot take {word}: stagecompare places and removes the files")
    return [{"label": label, "arguments": arguments} for label, arguments in pairs]


def check_places(args: argparse.Namespace, targets: list[Target]) -> None:
    """A mistake here would otherwise show only after hours of runs."""
    for path in [path for path in (args.table, args.chart, args.json) if path]:
        folder = os.path.dirname(path) or "."
        if os.path.isdir(path) or not os.access(path if os.path.exists(path) else folder, os.W_OK):
            raise RunFailed(f"cannot write {path}")
    for target in targets:
        first = target.directory.replace("{node}", "0").replace("{rank}", "0")
        if not target.prefix and not args.launcher and not os.path.isdir(first):  # else ranks may see other places
            raise RunFailed(f"{first} is not a directory")


def make_job(args: argparse.Namespace) -> Job:
    beside = os.path.join(os.path.dirname(os.path.realpath(sys.argv[0])), "stagebench")
    program = shutil.which(args.stagebench) if args.stagebench else shutil.which(beside) or shutil.which("stagebench")
    if not program:
        raise RunFailed(f"cannot find {args.stagebench or 'stagebench'}; name it with --stagebench")
    launcher = default_launcher(program) if args.launcher is None else split_words(args.launcher)
    return Job(os.path.abspath(program), launcher, args.ranks or args.nodes or 1, args.nodes, args.timeout)


def check_workloads(job: Job, workloads: list[dict[str, str]]) -> None:
    for workload in workloads:
        try:
            try_words(job, split_words(workload["arguments"]))
        except RunFailed as error:
            raise (ValueError if error.status == 2 else RunFailed)(f"workload '{workload['label']}': {error}") from None


def run_round(job: Job, targets: list[Target], record: Record, number: int) -> None:
    """Targets follow each other closely, so that they meet the same noise; a different one leads in each round."""
    failed = {(run["workload"], run["target"]) for run in record["runs"] if "error" in run}
    turn = number % len(targets)
    for workload in record["workloads"]:
        for target in targets[turn:] + targets[:turn]:
            if (workload["label"], target.name) in failed:
                continue
            what = workload["label"]
            run = {"workload": what, "target": target.name, "round": number}
            if sys.stderr.isatty():
                print(f"round {number + 1}: {what} on {target.name}", file=sys.stderr)
            started = time.monotonic()
            try:
                run["result"] = measure(job, target, split_words(workload["arguments"]))
            except RunFailed as error:
                run["error"] = str(error)
                print(f"stagecompare: {what} on {target.name}: {error}", file=sys.stderr)
            record["runs"].append({**run, "seconds": round(time.monotonic() - started, 3)})


def compare(args: argparse.Namespace, version: str) -> Record:
    targets, workloads = read_targets(args), read_workloads(args)
    check_places(args, targets)
    job, started = make_job(args), time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a batch job's time limit keeps the results so far
    check_workloads(job, workloads)
    record: Record = {
        "format": RECORD_FORMAT, "version": version, "interrupted": False, "workloads": workloads,
        "targets": [{"name": t.name, "directory": t.directory, "prefix": t.prefix} for t in targets], "runs": []}
    try:
        for number in range(args.rounds):
            if number and (time.monotonic() - started) * (number + 1) / number > args.time_limit:
                print(f"stagecompare: --time-limit leaves no room for round {number + 1}", file=sys.stderr)
                break
            run_round(job, targets, record, number)
    except KeyboardInterrupt:
        record["interrupted"] = True
    return record


def draw(record: Record, rows: list[table.Row]) -> str:
    return chart.svg(table.target_names(record), rows, table.method(record))


def load(args: argparse.Namespace) -> Record:
    if args.targets:
        raise ValueError("--from runs nothing, so it takes no directories")
    with open(args.source, encoding="utf-8-sig") as file:
        try:
            record: Record = json.load(file)
            if record["format"] != RECORD_FORMAT:
                raise RunFailed(f"{args.source} has format {record['format']}; use the release that wrote it")
            rows = table.make_rows(record, None)
            table.markdown(record, rows)
            draw(record, rows)
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError):
            raise RunFailed(f"{args.source} was not written by stagecompare --json") from None
    return record


def write_results(args: argparse.Namespace, record: Record) -> None:
    rows = table.make_rows(record, args.rows)
    text = table.markdown(record, rows)
    sys.stdout.buffer.write(text.encode(errors="replace"))
    sys.stdout.flush()
    saved = json.dumps(record, indent=1) + "\n"
    for path, content in (args.json, saved), (args.table, text), (args.chart, draw(record, rows)):
        if path:
            with open(path, "w", encoding="utf-8", errors="replace") as file:
                file.write(content)
    if args.rows and not rows:
        print("stagecompare: --rows matches no row", file=sys.stderr)


def main(version: str) -> int:
    parser = make_parser(version)
    args = parser.parse_intermixed_args()
    try:
        record = load(args) if args.source else compare(args, version)
        write_results(args, record)
    except ValueError as error:
        parser.error(str(error))
    except (RunFailed, OSError) as error:
        print(f"stagecompare: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 1
    return int(record["interrupted"] or any("error" in run for run in record["runs"]))
