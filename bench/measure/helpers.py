"""What the scripts in this folder share: commands, files, a slow file system, and a directory to work in."""
from __future__ import annotations

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Optional, Union

KIB = 1 << 10
MIB = 1 << 20
PROGRAM = f"measure-{Path(sys.argv[0]).name}"
Word = Union[str, int, Path]


def run(*words: object, given: str | None = None) -> str:
    """Returns the command's output, and ends the script if it fails."""
    command = list(map(str, words))
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            output, errors = process.communicate(given)
        except (KeyboardInterrupt, SystemExit):
            # A `stagectl up` that was killed as it cleans up would leave daemons that `down` cannot find yet.
            process.terminate()
            process.wait()
            raise
    if process.returncode:
        sys.exit(f"{errors}{PROGRAM}: {shlex.join(command)} exited with {process.returncode}")
    return output


def verdict(what: str, value: float, target: float, most: bool = True) -> None:
    met = value <= target if most else value >= target
    print(f"  {what}: {value:.3f} (target: at {'most' if most else 'least'} {target}; {'met' if met else 'MISSED'})",
          flush=True)


def forget(*paths: Path) -> None:
    """Drops the files below each path from the page cache."""
    run("sync", "--file-system", *paths)
    for path in paths:
        for file in [path] if path.is_file() else filter(Path.is_file, path.rglob("*")):
            fd = os.open(file, os.O_RDONLY)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(fd)


def make_file(path: Path, mib: int) -> None:
    block = os.urandom(MIB)
    with path.open("wb") as file:
        for _ in range(mib):
            file.write(block)


def make_tree(top: Path, files: int, size: int, per_directory: int) -> None:
    data = os.urandom(size)
    for number in range(files):
        directory = f"{top}/d{number // per_directory}"
        if number % per_directory == 0:
            os.makedirs(directory)
        fd = os.open(f"{directory}/f{number}", os.O_WRONLY | os.O_CREAT, 0o644)
        os.write(fd, data)
        os.close(fd)


def start_faultfs(stack: ExitStack, build: Path, real: Path, view: Path, control: Path) -> None:
    """Until `stack` ends, `view` shows `real`, as slowly as the files in `control` say."""
    words = [build / "tests/harness/faultfs", real, view, control]
    faultfs = stack.enter_context(subprocess.Popen(words, stdout=subprocess.PIPE))
    stack.callback(faultfs.terminate)
    if not faultfs.stdout or not faultfs.stdout.readline():
        sys.exit(f"{PROGRAM}: faultfs did not start")


def make_parser(description: Optional[str], parts: Iterable[str] = ()) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    if parts:
        parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; all by default")
    parser.add_argument("--build", type=Path, help="the programs' build directory; $STAGEFS_BUILD, or else build",
                        default=os.environ.get("STAGEFS_BUILD") or Path(__file__).resolve().parents[2] / "build")
    parser.add_argument("--dir", type=Path, help="a directory on the disk to measure; by default the temporary one")
    return parser


@contextmanager
def work_directory(parent: Optional[Path]) -> Iterator[Path]:
    """A new directory, which is removed at the end, after SIGTERM too."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    top = Path(tempfile.mkdtemp(prefix=f"{PROGRAM}-", dir=parent)).resolve()
    try:
        yield top
    finally:
        run("rm", "-rf", "--one-file-system", top)
