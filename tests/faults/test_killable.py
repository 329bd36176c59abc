"""A process that waits for a silent node can be killed, and so can a daemon that waits for its kernel."""

import os
import signal
import time
from pathlib import Path

import pytest

from harness import leftovers
from harness.faults import ENDLESS, in_the_kernel
from harness.files import error_of
from harness.host import wait_until
from harness.signals import kill, stopped, threads

CALLS = ["os.pread(fd, 1, 0)", "os.fsync(fd)", "os.fchmod(fd, 0o600)", "flock(fd, LOCK_EX)", "os.close(fd)",
         "os.stat(top + '/absent')", "os.listdir(top)", "os.mkdir(top + '/d')", "os.statvfs(top)", "os._exit(0)"]


def begin(agent, code, **values):
    agent.begin(code, **values)
    wait_until(lambda: in_the_kernel(agent.process.pid), "the call waits")


@pytest.fixture
def far(start_job):
    """A job whose node 1 made, and holds, the files of directories 0 to 9."""
    job = start_job(2, *ENDLESS)
    for number in range(len(CALLS)):
        (job.mounts[1] / str(number)).mkdir()
        (job.mounts[1] / f"{number}/f").write_text("data")
    return job


@pytest.mark.medium
def test_every_kind_of_call_can_be_killed(far, start_agent):
    agents = [start_agent(far.mounts[0] / f"{number}/f") for number in range(len(CALLS))]
    for agent in agents:
        agent.do("signal.signal(signal.SIGALRM, lambda *_: None)\nos.pwrite(fd, b'D', 0)")
    with stopped(far.pids[1]):
        for number, (agent, call) in enumerate(zip(agents, CALLS)):
            begin(agent, call, top=str(far.mounts[0] / str(number)))
            # The kernel tells the daemon of the first signal only.
            agent.process.send_signal(signal.SIGALRM)
        time.sleep(0.3)
        for number, agent in enumerate(agents):
            agent.process.send_signal(signal.SIGTERM if number % 2 else signal.SIGKILL)
        wait_until(lambda: all(agent.process.poll() is not None for agent in agents), "all have ended")
    assert [(far.mounts[0] / f"{number}/f").read_text() for number in range(len(CALLS))] == ["Data"] * len(CALLS)
    # The killed fsync goes on, and keeps its file open until the disk is done.
    wait_until(lambda: not far.stagectl("down", far.mounts[0], "--discard", status=None).returncode, "all is closed")
    wait_until(lambda: not far.running(), "the daemons have ended")


@pytest.mark.slow
def test_a_handled_signal_interrupts_no_read(far, start_agent):
    reader = start_agent(far.mounts[0] / "0/f")
    # Python would repeat a call of its own after EINTR.
    reader.do("import ctypes\nsignal.signal(signal.SIGALRM, lambda *_: None)\nNone")
    with stopped(far.pids[1]):
        begin(reader, "ctypes.CDLL(None).read(fd, ctypes.create_string_buffer(9), 9)")
        reader.process.send_signal(signal.SIGALRM)
        time.sleep(1.5)
    assert reader.finish() == 4


@pytest.mark.slow
def test_a_killed_writers_data_does_not_follow_a_later_truncation(start_job, start_agent):
    job = start_job(2, *ENDLESS, "--no-passthrough")
    path = job.mounts[0] / "f"
    path.touch()
    (job.mounts[1] / "f").write_text("data")
    writer, cutter = start_agent(path), start_agent(path)
    os.statvfs(path)
    with stopped(job.pids[1]):
        begin(writer, "os.pwrite(fd, bytes(1 << 20), 0)")
        writer.kill()
        begin(cutter, "os.ftruncate(fd, 0)")
    cutter.finish()
    os.statvfs(path)
    assert path.read_bytes() == b""


def test_a_daemon_that_is_killed_during_a_blocked_invalidation_ends(start_job, start_agent):
    job = start_job(3, *ENDLESS)
    (job.mounts[2] / "far").touch()
    blocker, looker = start_agent(job.mounts[2] / "agent"), start_agent(job.mounts[0] / "agent")
    (job.mounts[0] / "near").touch()
    near, top = job.mounts[1] / "near", str(job.mounts[1])
    looker.do("(near := os.open(name, os.O_PATH))", name=str(near))

    def is_blocked():
        children = [int(pid) for path in Path(f"/proc/{job.pids[1]}/task").glob("*/children")
                    for pid in path.read_text().split()]
        # Not in the daemon itself, which only some kernels would let die.
        return any("D" in threads(pid) for pid in children)

    # One process holds the root's lock on node 1, and waits for node 2. Another has just been given a name in it.
    assert (job.mounts[1] / "far").exists()
    with stopped(job.pids[2]):
        blocker.begin("os.stat(top + '/far'), os.stat(top + '/near'), os.unlink(top + '/far')", top=top)
        wait_until(lambda: in_the_kernel(blocker.process.pid), "the lock is held")
        os.rename(job.mounts[0] / "near", job.mounts[0] / "moved")
        wait_until(is_blocked, "the invalidation is blocked")
        looker.begin("os.mkdir(top + '/next')", top=top)
        kill(job.pids[1])
        for agent in (blocker, looker):
            with pytest.raises(OSError):
                agent.finish()
        wait_until(lambda: error_of(os.listdir, top) == "ENOTCONN", "the mount is dead")
    assert leftovers.alive(job.pids[0])
    job.destroy()
