"""A job whose processes are all stopped for longer than its timeouts, as by `scontrol suspend`, goes on afterwards."""

import fcntl
import json
import os
import random
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from harness import leftovers
from harness.host import Host, wait_until

pytestmark = pytest.mark.slow

CONTENT = random.Random(1).randbytes(3 << 20)


class Allocation(Host):
    """Its processes, and all that they start, can be suspended."""

    def __init__(self, scratch, cleanup):
        super().__init__()
        self.mark = f"ALLOCATION={scratch}"
        self.prefix = ["env", self.mark]
        self.cleanup = cleanup

    def begin(self, *words):
        process = self.start(self.programs["stagectl"], *words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                             text=True)
        self.cleanup.callback(process.wait)
        self.cleanup.callback(process.kill)
        return process

    def pids(self):
        return {pid for pid in leftovers.processes(os.environ[leftovers.MARK])
                if self.mark in leftovers.proc_file(pid, "environ").split("\0")}

    def suspend(self, seconds, meanwhile=lambda: None):
        stopped = set()
        try:
            while running := self.pids() - stopped:
                stopped |= running
                send(running, signal.SIGSTOP)
            time.sleep(seconds)
            meanwhile()
            # The hardest order: whoever waits wakes first, and finds that nothing has come.
            send([pid for pid in stopped if leftovers.proc_file(pid, "comm").strip() == "stagectl"], signal.SIGCONT)
            time.sleep(0.2)
        finally:
            send(stopped, signal.SIGCONT)


def send(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def succeeds(process):
    said = process.communicate()[0]
    assert process.returncode == 0, f"{process.args}\n{said}"
    return said


def has_connected(process):
    with suppress(OSError):
        return any("socket" in os.readlink(entry.path) for entry in os.scandir(f"/proc/{process.pid}/fd"))


@pytest.fixture
def allocation(scratch, cleanup):
    return Allocation(scratch, cleanup)


def test_commands_that_wait_go_on_and_locks_are_kept(allocation, start_job, start_agent, pfs):
    (pfs.backing / "home").mkdir()
    job, ending = (start_job(2, "--timeout", "1500ms", host=allocation) for _ in range(2))
    cache = start_job(2, "--timeout", "1500ms", "--backing", pfs.path / "home", host=allocation)
    for mount in (job.mounts[1], ending.mounts[1]):
        (mount / "result").write_bytes(CONTENT)
    (job.mounts[0] / "lock").write_text("held")
    holder = start_agent(job.mounts[1] / "lock")
    holder.do("lockf(fd, LOCK_EX)")

    pfs.set(hang=1)
    ending.stagectl("out", "--async", ending.mounts[0] / "result", pfs.path / "last")
    commands = [allocation.begin("out", job.mounts[0] / "result", pfs.path / "result")]
    wait_until(lambda: job.status()["transfers"], "the transfer has begun")
    commands += [allocation.begin("wait", "--mount", job.mounts[1]), allocation.begin("down", ending.mounts[1])]
    (cache.mounts[1] / "result").write_bytes(CONTENT)
    commands.append(allocation.begin("flush", cache.mounts[1]))
    wait_until(lambda: all(map(has_connected, commands)), "all wait for their daemons")
    allocation.suspend(4, pfs.clear)

    for command in commands:
        succeeds(command)
    assert [(pfs.backing / name).read_bytes() == CONTENT for name in ("result", "last", "home/result")] == [True] * 3
    assert holder.do("os.pread(fd, 4, 0)") == b"held"
    with open(job.mounts[0] / "lock", "r+") as rival, pytest.raises(BlockingIOError):
        fcntl.lockf(rival, fcntl.LOCK_EX | fcntl.LOCK_NB)
    holder.kill()
    assert "cannot reach" not in job.log_tails() + cache.log_tails()


def test_a_transfer_counts_each_file_once_across_a_pause(allocation, start_job, scratch):
    job = start_job(2, "--timeout", "1s", host=allocation)
    (job.mounts[0] / "d").mkdir()
    (job.mounts[0] / "d/large").write_bytes(CONTENT * 6)
    command = allocation.begin("out", "--json", "--bwlimit", "12M", job.mounts[0] / "d", scratch / "out")
    wait_until(lambda: any(transfer["bytes"] for transfer in job.status()["transfers"]), "some has been copied")
    allocation.suspend(1)
    result = json.loads(succeeds(command))
    assert [result[key] for key in ("total_files", "total_bytes", "done_bytes")] == [1] + [len(CONTENT) * 6] * 2


def gate(scratch, name):
    """Shell words that say that they have been reached, and wait until the gate is opened."""
    return f"true >{scratch}/at-{name}; until [ -e {scratch}/{name} ]; do sleep 0.02; done"


def test_up_and_run_count_no_pause_against_their_limits(allocation, scratch):
    launcher = scratch / "launcher"
    launcher.write_text(f'#!/bin/sh\n{gate(scratch, "launch")}\nshift\nexec "$@"\n')
    launcher.chmod(0o755)

    def run(name, *options, script):
        return allocation.begin("run", "--mount", scratch / f"m-{name}", "--store", scratch, "--out",
                                scratch / f"m-{name}", scratch / name, *options, "--", "sh", "-c",
                                f'{script}; echo done >"$STAGEFS_MOUNT/f"')

    runs = {"starting": run("starting", "--launcher", f"{launcher} {{host}}", "--start-timeout", "4s", script=":"),
            "limited": run("limited", "--time-limit", "1h", "--reserve", "3596s", script=gate(scratch, "work")),
            "ending": run("ending", "--grace", "4s",
                          script="trap told=1 TERM; kill $PPID; until [ $told ]; do sleep 0.02; done; "
                                 + gate(scratch, "save"))}
    gates = ("launch", "work", "save")
    wait_until(lambda: all((scratch / f"at-{name}").exists() for name in gates), "all have reached their gates")
    allocation.suspend(4.2)
    for name in gates:
        (scratch / name).touch()
    for name, process in runs.items():
        succeeds(process)
        assert (scratch / name / "f").read_text() == "done\n"
