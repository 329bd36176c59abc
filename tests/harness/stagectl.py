"""What the tests of stagectl share."""

import json
import os
from pathlib import Path

from harness import leftovers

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


def states(job, host=None, node=0):
    done = (host or job.host).stagectl("status", job.mounts[node], "--json", status=None)
    found = [row["state"] for row in json.loads(done.stdout)["nodes"]]
    assert done.returncode == (set(found) != {"up"})
    return found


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
