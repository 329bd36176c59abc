"""The method of the published tables: each workload gets a new job of two nodes, and takes turns with the raw disk."""
from __future__ import annotations

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from helpers import PROGRAM, Word, make_parser, run, work_directory

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from compare import chart, runner, table  # noqa: E402

NODES = 2
COLUMNS = {"plain": "StageFS", "exec": "With exec", "passthrough": "Passthrough"}


@dataclass
class Place:
    """Where one column is measured."""

    top: Path  # on the raw disk, for the workload's sources
    template: str  # a directory, with {node} for the node's number
    store: Path  # what holds its data on the disk
    stagectl: Path | None = None  # None on the raw disk
    prefix: tuple[str, ...] = ()  # starts each program

    def on(self, node: int) -> Path:
        return Path(self.template.replace("{node}", str(node)))

    def stage(self, source: Path, name: str, *options: str) -> None:
        if self.stagectl:
            run(self.stagectl, "in", *options, source, self.on(0) / name)
        else:
            run("cp", "-R", "--preserve=mode,timestamps", "--reflink=never", source, self.on(0) / name)


@dataclass
class Line:
    """A row of the table. `name` chooses it on the command line, and `phase` is its key in a sample."""

    name: str
    label: str
    unit: str
    phase: str = ""


@dataclass
class Workload:
    group: str
    lines: list[Line]
    sample: Callable[[Place], dict[str, float]]
    prepare: Callable[[Place], object] = lambda place: None  # once on the raw disk, and then once in each job
    warm_up: bool = False  # each column's first sample does not count
    new_job: bool = False  # for every sample
    backing: bool = False  # the jobs show the raw disk's directory, and need no preparing


def make_table_parser(description: str | None, rounds: int, columns: str) -> argparse.ArgumentParser:
    parser = make_parser(description)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="all by default; --list names them")
    add("--list", action="store_true", help="print the rows' names, and measure nothing")
    add("--rounds", type=int, default=os.environ.get("ROUNDS") or rounds, help=f"$ROUNDS, or else {rounds}")
    add("--columns", type=lambda text: list(dict.fromkeys(text.split(","))), default=columns, metavar="LIST",
        help=f"of {', '.join(COLUMNS)}; the last needs root ({columns})")
    add("--in-place", action="store_true", help="start the jobs with 'stagectl run --backing', and measure inside")
    add("--table", type=Path, metavar="FILE", help="also write the Markdown table here")
    add("--chart", type=Path, metavar="FILE", help="write an SVG chart")
    add("--verbose", action="store_true", help="print every round's rate")
    return parser


def choose(parser: argparse.ArgumentParser, options: argparse.Namespace, workloads: list[Workload]) -> list[Workload]:
    """Checks the command line, and keeps the lines that it names."""
    lines = {line.name: f"{workload.group}: {line.label}" for workload in workloads for line in workload.lines}
    if options.list:
        print("\n".join(f"{name:<20}{label}" for name, label in lines.items()))
        sys.exit()
    for name in set(options.rows) - set(lines):
        parser.error(f"there is no row '{name}'; --list names them")
    if set(options.columns) - set(COLUMNS):
        parser.error(f"the columns are {', '.join(COLUMNS)}")
    if "passthrough" in options.columns and os.geteuid():
        parser.error("passthrough needs root")
    if options.rounds < 1:
        parser.error("--rounds starts at 1")
    for path in options.table, options.chart:
        if path and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
            parser.error(f"cannot write {path}")
    if not shutil.which(options.build / "tools/stagectl"):
        sys.exit(f"{PROGRAM}: there is no {options.build}/tools/stagectl; build first, or give --build")
    for workload in workloads:
        workload.lines = [line for line in workload.lines if line.name in (options.rows or lines)]
    return [workload for workload in workloads if workload.lines]


@contextmanager
def job_in_place(place: Place, directory: Path, words: list[Word]) -> Iterator[Place]:
    """Programs join the command's namespace. One path cannot show both nodes, so they use each one's own mount."""
    stagectl = str(place.stagectl)
    line = [stagectl, "run", "--nodes", NODES, "--store", place.store, "--backing", directory, *words, "--",
            "sh", "-c", "echo $STAGEFS_NAMESPACE; exec cat"]
    with subprocess.Popen(list(map(str, line)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as command:
        tag = command.stdout.readline().partition(":")[0] if command.stdout else ""
        if not tag:
            sys.exit(f"{PROGRAM}: the job did not start")
        mount = json.loads(run(stagectl, "status", directory, "--json"))["nodes"][0]["mount"]
        yield replace(place, template=f"{mount[:-1]}{{node}}", prefix=(stagectl, "--enter", f"--job={tag}", "."))


@contextmanager
def job(options: argparse.Namespace, workload: Workload, raw: Place, passthrough: bool) -> Iterator[Place]:
    stagectl, top = options.build.resolve() / "tools/stagectl", raw.top / ("passthrough" if passthrough else "job")
    place = Place(raw.top, str(top / "node{node}"), top / "store", stagectl)
    words: list[Word] = ["--layout", "local"] if passthrough else [] if os.geteuid() else ["--no-passthrough"]
    place.store.mkdir(parents=True, exist_ok=True)
    if options.in_place:
        with job_in_place(place, raw.store if workload.backing else Path(tempfile.mkdtemp(dir=top)), words) as place:
            if not workload.backing:
                workload.prepare(place)
            yield place
        return
    words += ["--backing", raw.store] if workload.backing else []
    try:
        run(stagectl, "up", "--nodes", NODES, "--mount", place.template, "--store", place.store, *words)
        if not workload.backing:
            workload.prepare(place)
        yield place
    finally:
        subprocess.run([stagectl, "down", "--discard", "--force", place.on(0)], capture_output=True)


def turns(columns: int, rounds: int) -> Iterator[int]:
    """Each round has another order, so that no column always leads, or always inherits what one other left behind."""
    for order in itertools.islice(itertools.cycle(itertools.permutations(range(columns))), rounds):
        yield from order


def measure(options: argparse.Namespace, workload: Workload) -> list[table.Row]:
    """With and without `exec`, it is the same job and the same files."""
    columns = ["raw", *options.columns]
    samples: list[list[dict[str, float]]] = [[] for _ in columns]
    jobs: dict[bool, Place] = {}

    def place_of(column: str) -> Place:
        passthrough = column == "passthrough"
        if column == "raw":
            return raw
        if passthrough not in jobs:
            jobs[passthrough] = stack.enter_context(job(options, workload, raw, passthrough))
        place = jobs[passthrough]
        return replace(place, prefix=(*place.prefix, str(place.stagectl), "exec")) if column == "exec" else place

    def sample(column: str) -> dict[str, float]:
        place = place_of(column)
        # Write-back would otherwise take its time from the next column.
        for cache in jobs.values() if options.in_place else ():
            run(cache.stagectl, "flush", cache.on(0))
        run("sync", "--file-system", raw.top)
        rates = workload.sample(place)
        if workload.new_job:
            stack.close()
            jobs.clear()
        return rates

    with work_directory(options.dir) as top, ExitStack() as stack:
        raw = Place(top, str(top / "raw"), top / "raw")
        raw.store.mkdir()
        workload.prepare(raw)
        for column in columns if workload.warm_up else []:
            sample(column)
        for number in turns(len(columns), options.rounds):
            samples[number].append(sample(columns[number]))
    return [table.Row(workload.group, line.label, line.unit,
                      [table.Cell([sample[line.phase] for sample in column], False) for column in samples])
            for line in workload.lines]


def row_line(row: table.Row, group: str) -> str:
    cells = [table.cell_text(row, cell, i == 0).strip("*") for i, cell in enumerate(row.cells)]
    return f"| {group:<14} | {row.phase:<48} | {cells[0]:>16} |" + "".join(f" {cell:>11} |" for cell in cells[1:])


def publish(options: argparse.Namespace, workloads: list[Workload]) -> None:
    """Prints each row as soon as it is known."""
    names = ["Raw disk", *(COLUMNS[column] for column in options.columns)]
    method = (f"Medians of {options.rounds} alternating round{'s' * (options.rounds != 1)}; {NODES} nodes on "
              f"{len(os.sched_getaffinity(0))} cores; Linux {os.uname().release.partition('-')[0]}; "
              f"{'a plain user' if os.geteuid() else 'root'}{', in place' * options.in_place}.")
    rows: list[table.Row] = []
    shown: list[str] = []

    def show(text: str) -> None:
        print(text, flush=True)
        shown.append(f"{text}\n")

    show(f"| {'':<14} | {'Work':<48} | {names[0]:>16} |" + "".join(f" {name:>11} |" for name in names[1:]))
    show(f"|{'-' * 16}|{'-' * 50}|{'-' * 17}:|" + f"{'-' * 12}:|" * len(options.columns))
    try:
        for row in (row for workload in workloads for row in measure(options, workload)):
            show(row_line(row, "" if rows and rows[-1].workload == row.workload else row.workload))
            rows.append(row)
            for name, cell in zip(names, row.cells) if options.verbose else ():
                print(f"{name:>16}:", *map(table.figure, cell.rates), file=sys.stderr)
    except runner.RunFailed as error:
        sys.exit(f"{PROGRAM}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    show(f"\n{method}")
    if options.table:
        options.table.write_text("".join(shown))
    if options.chart:
        options.chart.write_text(chart.svg(["the raw disk", *names[1:]], rows, method))
