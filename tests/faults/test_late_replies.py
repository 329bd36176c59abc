"""The kernel counts a reply's timeouts from when the asking thread goes on, which may be long after the lease.

Here it is held up by a page whose read waits for a stopped node: a reply with a new time has the kernel drop all pages.
"""

import os
import subprocess
import time
from contextlib import contextmanager

import pytest

from harness import leftovers
from harness.agent import Agent
from harness.faults import ENDLESS
from harness.files import CHUNK, opened
from harness.host import wait_until
from harness.kernel_io import kept_mtime
from harness.signals import stopped

# After a lease's 2 s, and the time allowed beyond them, nothing is recalled.
LAPSE = 2.2
LOOK = """
def look(path):
    try:
        found = os.stat(path)
        return found.st_ino, found.st_mode
    except FileNotFoundError:
        return None
"""


def look(path):
    return (path.stat().st_ino, path.stat().st_mode) if path.exists() else None


def spread(job, path):
    """Gives the file a chunk on the third node."""
    with opened(job.mounts[2] / path) as fd:
        os.pwrite(fd, b"far", CHUNK)
    os.statvfs(job.mounts[2])


@contextmanager
def locked_pages(job, paths):
    fds = [os.open(job.mounts[1] / path, os.O_RDONLY) for path in paths]
    try:
        with stopped(job.pids[2]):
            for fd in fds:
                os.posix_fadvise(fd, CHUNK, 3, os.POSIX_FADV_WILLNEED)
            yield fds
    finally:
        for fd in fds:
            os.close(fd)


@pytest.mark.medium
def test_a_thread_that_is_late_with_a_reply_leaves_nothing_stale(start_job, start_agent, scratch):
    job = start_job(3, *ENDLESS, "--no-passthrough")
    here, there = job.mounts[:2]
    kinds = "moved", "carried", "kept", "listed"
    for kind in kinds:
        (here / kind).mkdir()
        for name in "abc":
            (here / kind / name).touch()
    # The rest of a listing comes after its first file.
    held, removed, changed = (f"listed/{name}" for name in os.listdir(here / "listed"))
    paths = ["moved/a", "carried/a", "kept/a", held]
    for path in paths:
        spread(job, path)
    agents = [start_agent(scratch / "unused") for _ in kinds]
    watched = [["moved/a"], ["carried/z"], ["kept/a"], [removed, changed]]

    with locked_pages(job, paths) as fds:
        time.sleep(LAPSE)
        for path in paths:
            os.utime(here / path, (1, 1))
        for agent, path, names in zip(agents, paths, watched):
            first = "os.listdir(os.path.dirname(path))" if path == held else "look(path)"
            agent.begin(f"{LOOK}\n{first}\n[look(name) for name in names]", path=str(there / path),
                        names=[str(there / name) for name in names])
        wait_until(lambda: all(kept_mtime(fd) == 1 for fd in fds), "all have the new time, and wait for their pages")
        os.rename(there / "carried/a", there / "carried/z")
        time.sleep(LAPSE)
        os.rename(here / "moved/a", here / "moved/z")
        os.rename(here / "carried/z", here / "carried/y")
        os.unlink(here / removed)
        os.chmod(here / changed, 0o400)
        kept = os.dup(fds[2])
    with open(kept, "rb"):
        assert [agent.finish() for agent in agents] == [[look(here / name) for name in names] for names in watched]
        # A name that is still true is not taken from those who use it.
        assert os.readlink(f"/proc/self/fd/{kept}") == str(there / "kept/a")


@pytest.mark.medium
@pytest.mark.root("to mount /proc")
def test_a_thread_that_hidepid_hides_is_not_followed_for_ever(start_job, plain_user, cleanup):
    def turns():
        threads = os.listdir(f"/proc/{job.pids[0]}/task")
        return [leftovers.proc_file(job.pids[0], f"task/{thread}/schedstat") for thread in threads]

    def is_asleep():
        before = turns()
        time.sleep(0.3)
        return turns() == before

    subprocess.run(["nsenter", f"--target={plain_user.holder.pid}", "--mount",
                    "mount", "-t", "proc", "-o", "hidepid=1", "proc", "/proc"], check=True)
    job = start_job(1, "--timeout", "4s", host=plain_user)
    plain_user.run("mkdir", job.mounts[0] / "d")
    hidden = Agent(plain_user.prefix)
    cleanup.callback(hidden.kill)
    hidden.do("import ctypes\nctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)", PR_SET_DUMPABLE=4)
    hidden.do("os.stat(path).st_ino", path=str(job.mounts[0] / "d"))
    wait_until(is_asleep, "the daemon sleeps")
