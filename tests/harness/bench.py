"""Runs stagebench for the tests in this folder, plainly or under strace."""

import json
import re
from collections import namedtuple
from functools import lru_cache

from harness import mpi
from harness.host import BUILD, HERE

STAGEBENCH = BUILD / "bench/stagebench"
STAGECOMPARE = BUILD / "bench/stagecompare"

# The smallest case of each workload that still has all of its files.
TINY = {
    "ior": "ior -b 16k -t 4k -s 2",
    "mdtest": "mdtest -n 3 -w 3901 -e 3901",
    "athena": "athena --block-size 4 --blocks 3",
    "nicam": "nicam --glevel 2 --layers 3",
    "r2d2": "r2d2 --cells 24,4,4",
    "argot": "argot --cells 8",
    "dl": "dl --files 4 --samples-per-file 2 --sample-size 5000 --batch 3",
}

Call = namedtuple("Call", "name path arguments result")


@lru_cache
def its_mpi():
    return mpi.for_program(STAGEBENCH)


def bench(words, *more, ranks=1, prefix=(), **options):
    """`words` is split at spaces, and `more` is passed as it is."""
    command = [*prefix, STAGEBENCH, *words.split(), *more]
    if ranks == 1:
        return HERE.run(*command, env=its_mpi().environment, **options)
    return its_mpi().run([options.pop("cwd", "/")] * ranks, *command, **options)


def result(words, directory, *more, **options):
    return json.loads(bench(words, "--dir", directory, "--json", *more, **options).stdout)


def phases(report):
    return {phase["name"]: phase for phase in report["phases"]}


def speed_rows(text):
    """The cells of a table that bench/measure/speed or training printed, without its head."""
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line[:2] == "| "][1:]


def sizes(directory):
    return {str(path.relative_to(directory)): path.stat().st_size for path in directory.rglob("*") if path.is_file()}


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def trace(words, tmp_path, ranks=1):
    """For each rank, its calls on files below tmp_path/d, where the workload runs and leaves them."""
    directory = tmp_path / "d"
    script = 'exec strace -y -s0 -o "$0.${PMI_RANK:-${OMPI_COMM_WORLD_RANK:-0}}" "$@"'
    bench(words, "--dir", directory, ranks=ranks, prefix=["sh", "-c", script, tmp_path / "trace"])
    form = re.compile(rf'(\w+)\(.*?["<]{re.escape(str(directory))}/([^">]+)[">](?:, )?(.*)\) += (-?\d+)')
    traces = [map(form.match, (tmp_path / f"trace.{rank}").read_text().splitlines()) for rank in range(ranks)]
    return [[Call(m[1].replace("64", ""), m[2], m[3], int(m[4])) for m in matches if m] for matches in traces]


def only(calls, name, path=""):
    """Leaves out the files with which Open MPI tries out locks."""
    return [call for call in calls if call.name in name.split() and path in call.path and "locktest" not in call.path]


def moved(calls, name, path=""):
    return [call.result for call in only(calls, name, path)]


def extents(calls, name, path=""):
    """(offset, bytes) of each pread or pwrite."""
    return [(int(call.arguments.split()[-1]), call.result) for call in only(calls, name, path)]
