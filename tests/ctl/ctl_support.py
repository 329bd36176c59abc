"""What the tests of stagectl share."""

import json
import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

from harness import leftovers
from harness.host import wait_until

MIB = 1 << 20


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def one_message(done, *parts):
    """Checks that a command printed nothing but one message, with these parts, warnings aside."""
    lines = [line for line in done.stderr.splitlines() if not line.startswith(("stagectl: warning:", "See '"))]
    assert done.stdout == "" and len(lines) == 1, done.stderr
    for part in parts:
        assert str(part) in lines[0]


def tree(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def run_processes():
    """The command lines of what this test run has running."""
    pids = leftovers.processes(os.environ[leftovers.MARK])
    return {pid: leftovers.proc_file(pid, "cmdline") for pid in pids}


def daemons():
    return [pid for pid, command in run_processes().items() if "stagefsd\0" in command]


def kill(*pids, number=signal.SIGKILL):
    for pid in pids:
        os.kill(pid, number)
    # The last thread to go closes the descriptors.
    wait_until(lambda: not any(leftovers.alive(pid) or threads(pid) > 1 for pid in pids), "the daemons have ended")


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: "State:\tT" in leftovers.proc_file(pid, "status"), "the daemon has stopped")
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def states(job, host=None, node=0):
    done = (host or job.host).stagectl("status", job.mounts[node], "--json", status=None)
    found = [row["state"] for row in json.loads(done.stdout)["nodes"]]
    assert done.returncode == (set(found) != {"up"})
    return found


def threads(pid):
    status = leftovers.proc_file(pid, "status")
    return int(status.partition("Threads:")[2].split()[0]) if status else 0


def socket_name(mount):
    """A mount's source is the name of its daemon's control socket."""
    [line] = [line for line in Path("/proc/self/mountinfo").read_text().splitlines() if f" {mount} " in line]
    return line.partition(" - ")[2].split()[1]


def records(mount, tmp=Path("/tmp")):
    """The folders in which `up` has noted a job with a mount at or below this path."""
    found = []
    for path in tmp.glob(f"stagefs-job-{os.geteuid()}-*/job.json"):
        try:
            if json.loads(path.read_text())["mount"].startswith(str(mount)):
                found.append(path.parent)
        except (OSError, ValueError):
            pass  # another test's, coming or going
    return found
