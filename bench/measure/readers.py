"""Processes that read together, for the rows that stagebench cannot time: mappings, and many more readers than cores.

Reads {"way": NAME, "seconds": S, "shares": [[PATH, ...], ...]} from standard input, starts a process for each share,
and prints what they did a second. Each goes through its share once, and again until S seconds have passed.
"""
from __future__ import annotations

import contextlib
import json
import mmap
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable

BLOCK, MIB = 4096, 1 << 20
RANDOM_READS = 1000
TOUCHED_MIB = 384


class Reader:
    """Each way of reading returns its amount, in the unit of its row."""

    def __init__(self, number: int, readers: int, paths: list[str]) -> None:
        self.paths, self.size = paths, os.stat(paths[0]).st_size
        self.buffer = memoryview(bytearray(b"x" * MIB))
        own_blocks = range(number, self.size // BLOCK, readers)  # none is read twice, so none comes from the cache
        self.blocks = random.sample(own_blocks, min(RANDOM_READS, len(own_blocks)))

    def check(self, got: int, wanted: int) -> None:
        if got != wanted:
            sys.exit(f"readers: got {got} bytes in place of {wanted}, near {self.paths[0]}")

    def files(self) -> float:
        """As a data loader in Python does."""
        for path in self.paths:
            with open(path, "rb") as file:
                self.check(len(file.read()), self.size)
        return len(self.paths)

    def calls(self) -> float:
        with open(self.paths[0], "rb", buffering=0) as file:
            self.check(sum(file.readinto(self.buffer) or 0 for _ in range(0, self.size, MIB)), self.size)
        return self.size / MIB

    def mapping(self) -> float:
        with open(self.paths[0], "rb", buffering=0) as file:
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped, memoryview(mapped) as view:
                for offset in range(0, self.size, MIB):
                    self.buffer[:] = view[offset:offset + MIB]
        return self.size / MIB

    def scattered(self) -> float:
        with open(self.paths[0], "rb", buffering=0) as file:
            fd = file.fileno()
            self.check(sum(len(os.pread(fd, BLOCK, block * BLOCK)) for block in self.blocks), len(self.blocks) * BLOCK)
        return len(self.blocks)


def touch_memory() -> None:
    """As stagebench --touch-memory does, for the pages that a single pass brings into the cache."""
    with mmap.mmap(-1, TOUCHED_MIB * MIB, mmap.MAP_PRIVATE) as memory:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        memory[::BLOCK] = bytes(len(memory) // BLOCK)


def rate(ways: list[Callable[[], float]], seconds: float) -> float:
    context = multiprocessing.get_context("fork")
    barrier, results = context.Barrier(len(ways)), context.SimpleQueue()

    def work(way: Callable[[], float]) -> None:
        barrier.wait()
        began, amount = time.monotonic(), way()
        while time.monotonic() < began + seconds:
            amount += way()
        results.put((amount, began, time.monotonic()))

    processes = [context.Process(target=work, args=(way,), daemon=True) for way in ways]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit(1)
    amounts, beginnings, ends = zip(*(results.get() for _ in processes))
    return float(sum(amounts) / (max(ends) - min(beginnings)))


if __name__ == "__main__":
    order = json.load(sys.stdin)
    readers = [Reader(number, len(order["shares"]), share) for number, share in enumerate(order["shares"])]
    if not order["seconds"]:
        touch_memory()
    print(rate([getattr(reader, order["way"]) for reader in readers], order["seconds"]))
