"""What the tests of `stagectl run` share: a place to run in, and a rank that writes a checkpoint when signalled."""

import os
import signal
import subprocess
from pathlib import Path

from harness import leftovers
from harness.host import HERE, wait_until

# Arguments: where to say that it is ready, and the signal. The checkpoint takes a moment, and counts the signals.
RANK = """#!/bin/bash
rank=${SLURM_PROCID:-0}
rank=${PMI_RANK:-${OMPI_COMM_WORLD_RANK:-$rank}}
count=0
trap 'count=$((count + 1))' "${2:-TERM}"
mkfifo "$1/never.$rank" && exec 3<>"$1/never.$rank"
echo >"$1/ready.$rank"
while ((!count)); do read -rt 0.1 -u 3; done
read -rt "${3:-0.3}" -u 3
echo "$count" >"checkpoint.$rank"
"""


def write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def await_ranks(directory, count, seconds=30):
    wait_until(lambda: len(list(directory.glob("ready.*"))) == count, "the ranks are ready", seconds)


def checkpoints(directory):
    """{rank: how many signals it got}"""
    return {int(path.suffix[1:]): int(path.read_text()) for path in directory.glob("checkpoint.[0-9]")}


class Place:
    """`case` has an input, and is staged in to the mount and out again by `whole`."""

    def __init__(self, directory):
        self.directory = directory
        self.mount, self.store, self.case = directory / "bb", directory / "store", directory / "case"
        self.store.mkdir()
        self.case.mkdir()
        (self.case / "input").write_text("old")
        self.up = ["--mount", self.mount, "--store", self.store]
        self.whole = ["--in", self.case, self.mount, "--chdir", self.mount, "--out", self.mount, self.case]
        self.rank = [write_script(directory / "rank", RANK), directory]

    def run(self, *words, **options):
        return HERE.stagectl("run", *self.up, *words, **{"cwd": self.directory, **options})

    def start(self, *words):
        return HERE.start(HERE.programs["stagectl"], "run", *self.up, *words, cwd=self.directory, text=True,
                          stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, start_new_session=True)

    def assert_stopped(self, kept=False):
        assert not leftovers.mounts(self.directory)
        assert not self.mount.exists()
        assert bool(os.listdir(self.store)) == kept


class Passes:
    """The early passes of a `run`, which are paused at first."""

    def __init__(self, run_pid):
        [self.pid] = wait_until(lambda: [pid for pid in self._children(run_pid) if Path(f"/proc/{pid}/comm").read_text()
                                         == "stagectl-every\n"], "the passes have begun")
        self.pause()

    @staticmethod
    def _children(pid):
        return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]

    @staticmethod
    def _stat(pid):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()

    def pause(self):
        os.kill(self.pid, signal.SIGSTOP)
        wait_until(lambda: self._stat(self.pid)[0] == "T" and all(
            self._stat(pid)[0] == "Z" for pid in self._children(self.pid)), "no pass is running")

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def run(self, count):
        """The page faults of its children grow with each that has ended."""
        self.resume()
        for _ in range(count):
            faults = self._stat(self.pid)[8]
            wait_until(lambda: self._stat(self.pid)[8] != faults, "a pass has ended")
        self.pause()


def finish(process, status):
    message = process.communicate(timeout=40)[1]
    assert process.returncode == status, message
    return message
