"""Descriptors that bypass the daemon outlive it. What they write after its restart is kept, or refused."""

import os
import signal

import pytest

from harness import leftovers
from harness.files import CHUNK, assert_everywhere, noise, opened
from harness.host import wait_until


def restart(job, node):
    os.kill(job.pids[node], signal.SIGKILL)
    wait_until(lambda: not leftovers.alive(job.pids[node]), "the daemon has died")
    job.up("--resume")


def need_passthrough(job):
    if job.status()["nodes"][1]["data_path"] != "passthrough":
        pytest.skip("passthrough is not to be had")


@pytest.mark.root("for FUSE passthrough")
def test_a_write_that_passes_through_a_dead_mount_is_kept(start_job, start_agent):
    job = start_job(2, "--layout", "local", "--timeout", "2s")
    need_passthrough(job)
    writer = start_agent(job.mounts[1] / "f")
    writer.do("os.write(fd, b'before')")
    restart(job, 1)
    assert_everywhere(job.mounts, "f", b"before")
    writer.do("os.write(fd, b', after')")
    assert_everywhere(job.mounts, "f", b"before, after")
    writer.kill()
    (job.mounts[0] / "f").unlink()
    wait_until(lambda: not any(job.used_bytes()), "the file's room is free")


@pytest.mark.root("for FUSE passthrough")
def test_a_read_that_passes_through_a_dead_mount_sees_later_writes(start_job, start_agent):
    job = start_job(2, "--timeout", "2s")
    need_passthrough(job)
    (job.mounts[1] / "f").write_bytes(noise(CHUNK))
    reader = start_agent(job.mounts[0] / "other")
    reader.do("(fd := os.open(path, os.O_RDONLY))", path=str(job.mounts[1] / "f"))
    restart(job, 1)
    with opened(job.mounts[0] / "f") as fd:
        os.pwrite(fd, b"more", CHUNK)
    assert reader.do("os.pread(fd, 9, at)", at=CHUNK) == b"more"


@pytest.mark.root("for FUSE passthrough")
@pytest.mark.parametrize("made_on", [0, 1])
def test_what_a_dead_mount_still_reads_is_not_evicted(start_job, start_agent, home, made_on):
    job = start_job(2, "--timeout", "2s", "--backing", home, "--capacity", "8M")
    need_passthrough(job)
    (job.mounts[made_on] / "f").touch()
    (job.mounts[1] / "f").write_bytes(noise(CHUNK))
    os.statvfs(job.mounts[1])
    reader = start_agent(job.mounts[0] / "other")
    reader.do("(fd := os.open(path, os.O_RDONLY))", path=str(job.mounts[1] / "f"))
    # With a writer, the new daemon cannot pin the file again.
    with opened(job.mounts[0] / "f") as fd:
        os.pwrite(fd, b"new", 0)
        restart(job, 1)
    job.stagectl("flush", job.mounts[0] / "f")
    for number in range(20):
        (job.mounts[1] / f"filler{number}").write_bytes(noise(CHUNK))
    assert reader.do("os.pread(fd, 9, 0)") == b"new" + noise(CHUNK)[3:9]


def test_a_grant_ends_with_the_restart_of_its_daemon(start_job, start_agent, monkeypatch):
    job = start_job(2, "--no-passthrough", "--timeout", "2s")
    library = job.stagectl("exec", "printenv", "LD_PRELOAD").stdout.strip()
    with monkeypatch.context() as patch:
        patch.setenv("LD_PRELOAD", library)
        patch.setenv("STAGEFS_TEST_PRELOAD_EAGER", "1")
        writer = start_agent(job.mounts[1] / "f")
    writer.do("os.write(fd, b'before')")
    os.kill(job.pids[1], signal.SIGSTOP)
    assert writer.do("os.pwrite(fd, b'granted', 6)") == 7
    restart(job, 1)
    assert_everywhere(job.mounts, "f", b"beforegranted")
    with pytest.raises(OSError):
        writer.do("os.pwrite(fd, b'after', 13)")
