#!/usr/bin/env python3
"""Reads the files below a directory of the mount in shuffled epochs, with `stagectl prefetch` ahead of it."""

import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def prefetching(paths: Sequence[Path]) -> Iterator[None]:
    """While the block runs, these files come to this node in this order. Any process here may read them."""
    with tempfile.TemporaryFile() as names:
        names.writelines(os.fsencode(path) + b"\n" for path in paths)
        names.seek(0)
        with subprocess.Popen(["stagectl", "prefetch", "--list", "-"], stdin=names) as prefetch:
            try:
                yield
            finally:
                prefetch.terminate()


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("usage: data_loader.py DIRECTORY")
    paths = sorted(Path(top, name) for top, _, names in os.walk(sys.argv[1]) for name in names)
    for epoch in range(3):
        # With PyTorch: order = list(sampler), and below DataLoader(dataset, sampler=order, num_workers=8).
        order = random.Random(epoch).sample(range(len(paths)), len(paths))
        with prefetching([paths[index] for index in order]):
            sizes = [len(paths[index].read_bytes()) for index in order]
        print(f"epoch {epoch}: {len(sizes)} samples, {sum(sizes)} bytes")


if __name__ == "__main__":
    main()
