"""A job of many daemons on this host, and what each of them has done: for `hotspots` and `scale`."""
from __future__ import annotations

import argparse
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Optional

from helpers import PROGRAM, make_parser, run

COUNTERS = "calls_sent", "calls_served", "connections_opened", "connections"
NODE_STATUS = json.dumps({"version": 1, "command": "node-status", "args": {}}).encode() + b"\n"


@dataclass
class Load:
    """Each list has a number for each node. Calls are those between nodes, without the ones that only keep in touch."""

    sent: list[int]
    served: list[int]
    cpu_ms: list[float]
    opened: list[int]  # connections, in either direction
    connections: list[int]  # that are open at the end

    def since(self, before: Load) -> Load:
        def less(now: Sequence[Any], then: Sequence[Any]) -> list[Any]:
            return [a - b for a, b in zip(now, then)]

        return Load(less(self.sent, before.sent), less(self.served, before.served), less(self.cpu_ms, before.cpu_ms),
                    less(self.opened, before.opened), self.connections)


def ask_daemon(name: str) -> Any:
    """`stagectl status` would itself make calls between the nodes."""
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(f"\0{name}")
        control.sendall(NODE_STATUS)
        with control.makefile() as lines:
            return json.loads(next(line for line in lines if line.strip()))["reply"]


def cpu_ms(pid: int) -> float:
    """Of all its threads, those that have ended too. The number is that of clock_getcpuclockid()."""
    return time.clock_gettime(~pid << 3 | 2) * 1e3


def memory_mib(pid: int) -> float:
    """Resident memory that belongs to no file: neither the mapped database nor program text."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return (int(fields["RssAnon"].split()[0]) + int(fields["RssShmem"].split()[0])) / 1024


class Job:
    def __init__(self, stagectl: Path, top: Path, nodes: int) -> None:
        self.stagectl, self.top, self.nodes = stagectl, top, nodes
        self.mounts = [top / f"m{node}" for node in range(nodes)]
        self.daemons: list[str] = []
        self.pids: list[int] = []

    def find_daemons(self) -> None:
        """A mount's source is the name of its daemon's socket, which ends with the node's number."""
        device = os.stat(self.mounts[0]).st_dev
        mounts = (line.split() for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines())
        source = next(words[-2] for words in mounts if words[2] == f"{os.major(device)}:{os.minor(device)}")
        self.daemons = [f"{source[:-1]}{node}" for node in range(self.nodes)]
        self.pids = [ask_daemon(name)["pid"] for name in self.daemons]

    def load(self) -> Load:
        """Since the job began."""
        cpu = list(map(cpu_ms, self.pids))
        networks = [ask_daemon(name)["network"] for name in self.daemons]
        sent, served, opened, connections = ([network[key] for network in networks] for key in COUNTERS)
        return Load(sent, served, cpu, opened, connections)

    def cost(self, work: Callable[[], object]) -> Load:
        before = self.load()
        before.cpu_ms = list(map(cpu_ms, self.pids))
        work()
        return self.load().since(before)

    def ranks(self, work: Callable[[int, Path], object], per_node: int = 1) -> None:
        """Calls work(rank, its node's mount) for all ranks at once: a process for each node, and a thread a rank."""
        (all_ready, ready), (go, say_go) = os.pipe(), os.pipe()

        def run_rank(rank: int) -> None:
            os.read(go, 1)
            work(rank, self.mounts[rank // per_node])

        def run_node(node: int) -> None:
            os.close(say_go)
            with ThreadPoolExecutor(per_node) as pool:
                try:
                    results = pool.map(run_rank, range(node * per_node, (node + 1) * per_node))
                finally:
                    os.close(ready)
                list(results)

        processes = [get_context("fork").Process(target=run_node, args=[node]) for node in range(self.nodes)]
        try:
            for process in processes:
                process.start()
        finally:
            os.close(ready)
            os.read(all_ready, 1)
            for fd in all_ready, go, say_go:
                os.close(fd)
        for process in processes:
            process.join()
        if any(process.exitcode for process in processes):
            sys.exit(f"{PROGRAM}: a rank has failed")


@contextmanager
def started(options: argparse.Namespace, top: Path, nodes: int, *words: object) -> Iterator[Job]:
    """`top` is new."""
    job = Job(options.build / "tools/stagectl", top, nodes)
    (top / "store").mkdir(parents=True)
    run(job.stagectl, "up", "--nodes", nodes, "--mount", top / "m{node}", "--store", top / "store",
        "--no-passthrough", "--transport", options.transport, "--start-timeout", "120s", *words)
    try:
        job.find_daemons()
        yield job
    finally:
        run(job.stagectl, "down", job.mounts[0], "--discard", "--force")


def touch(path: Path) -> None:
    os.close(os.open(path, os.O_CREAT | os.O_WRONLY))


def save(path: Path, data: bytes) -> None:
    with path.open("wb", buffering=0) as file:
        file.write(data)
        os.fsync(file)


def print_row(row: Iterable[object]) -> None:
    print("|", " | ".join(map(str, row)), "|", flush=True)


def print_table(head: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    print_row(head)
    print_row(["---"] * len(head))
    for row in rows:
        print_row(row)
    print()


def job_sizes(text: str) -> list[int]:
    words = text.split(",")
    if not all(word.isdecimal() and 2 <= int(word) <= 1000 for word in words):
        raise argparse.ArgumentTypeError("give numbers from 2 to 1000, with commas")
    return sorted(set(map(int, words)))


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("give a whole number above 0")
    return int(text)


def make_job_parser(description: Optional[str], nodes: str, parts: Iterable[str] = ()) -> argparse.ArgumentParser:
    parser = make_parser(description, parts)
    parser.add_argument("--nodes", type=job_sizes, default=nodes, help="the jobs' sizes (%(default)s)")
    parser.add_argument("--transport", choices=("tcp", "fabric"), default="tcp")
    parser.add_argument("--json", action="store_true", help="print JSON in place of Markdown")
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_intermixed_args()
    if not (options.build / "tools/stagectl").exists():
        sys.exit(f"{PROGRAM}: {options.build} holds no tools/stagectl; build first, or give --build")
    if options.dir and not options.dir.is_dir():
        sys.exit(f"{PROGRAM}: --dir {options.dir} is not a directory")
    return options
