"""What the tests of --backing share."""

import os
import re
from contextlib import suppress

from harness.host import wait_until
from harness.staging import describe, texts


def flush(job, *paths, status=0):
    """Returns what it printed to standard error."""
    return job.stagectl("flush", *(paths or ["--mount", job.mounts[0]]), status=status).stderr


def backing(job):
    return job.status(status=None)["backing"]


def wait_until_drained(job):
    """Without asking for it."""
    wait_until(lambda: not backing(job)["pending_changes"], "all has been written back", seconds=40)


def names(top):
    return sorted(str(path.relative_to(top)) for path in top.rglob("*"))


def unmarked(top):
    """As texts(), without the number in conflict names."""
    return {re.sub(r"\.conflict-[0-9a-f]{8}", ".conflict", name): text for name, text in texts(top).items()}


def assert_current(job, top):
    """The directory is exactly the mount, with no temporary file."""
    found = describe(top)
    # A node may show a directory's old time until its lease ends.
    with suppress(AssertionError):
        wait_until(lambda: found == describe(job.mounts[-1]), "they are equal", seconds=5)
    assert found == describe(job.mounts[-1])


def shell(job, script, node=0):
    job.host.run("sh", "-ec", script, cwd=job.mounts[node])


def renames(pfs):
    """The new names that files were given, in order, bar temporary ones."""
    new = [entry[3].lstrip("/") for entry in pfs.log() if entry[1] == "rename"]
    # The first is tried with a flag that faultfs refuses, and so is logged twice.
    return [name for name in dict.fromkeys(new) if not os.path.basename(name).startswith(".stagefs-")]
