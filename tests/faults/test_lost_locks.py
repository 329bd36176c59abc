"""A passthrough reader that has lost its lock does not read what the next holder writes."""

import os
from fcntl import LOCK_EX, flock

import pytest
from harness.faults import once_back, refusal, resume

from harness.files import opened
from harness.host import wait_until
from harness.signals import kill, stopped

pytestmark = [pytest.mark.root("for FUSE passthrough"), pytest.mark.slow]


@pytest.fixture
def job(start_job):
    """Node 0 is the file's home, and node 1 holds its data."""
    job = start_job(2, "--timeout", "1s")
    (job.mounts[0] / "f").touch()
    (job.mounts[1] / "f").write_bytes(b"old old")
    os.statvfs(job.mounts[0])  # waits for the close
    return job


@pytest.fixture
def reader(job, start_agent):
    agent = start_agent(job.mounts[1] / "other")
    agent.do("fd = os.open(path, os.O_RDONLY)\nflock(fd, LOCK_SH)", path=str(job.mounts[1] / "f"))
    return agent


@pytest.mark.parametrize("change", [lambda fd: os.pwrite(fd, b"new", 0), lambda fd: os.ftruncate(fd, 3), None],
                         ids=["write", "truncate", "nothing"])
def test_after_its_daemon_was_stopped(job, reader, change):
    with opened(job.mounts[0] / "f") as fd:
        with stopped(job.pids[1]):
            flock(fd, LOCK_EX)
            assert reader.do("os.pread(fd, 9, 0)") == b"old old"
        if change:
            once_back(lambda: change(fd))
        else:
            wait_until(lambda: refusal(reader, "os.pread(fd, 9, 0)"), "the descriptor is revoked")
        assert refusal(reader, "os.pread(fd, 9, 0)") == "EIO"
        assert once_back((job.mounts[1] / "f").read_bytes) == once_back(lambda: os.pread(fd, 9, 0))


@pytest.mark.parametrize("unlocks", [False, True])
def test_after_its_daemon_was_killed(job, reader, unlocks):
    if unlocks:
        reader.do("flock(fd, LOCK_UN)")
    kill(job.pids[1])
    resume(job)
    with opened(job.mounts[0] / "f") as fd:
        flock(fd, LOCK_EX)
        if not unlocks:
            with pytest.raises(OSError, match="Input/output"):
                os.pwrite(fd, b"new", 0)
            assert reader.do("os.pread(fd, 9, 0)") == b"old old"
            reader.kill()
        once_back(lambda: os.pwrite(fd, b"new", 0))
    assert (job.mounts[1] / "f").read_bytes() == b"new old"
