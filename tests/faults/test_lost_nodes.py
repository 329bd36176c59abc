"""Calls that need a dead or stopped node fail, and everything else goes on."""

import os
import time

import pytest

from harness.faults import ENDLESS, SHORT, TIMEOUT, once_back, resume, seconds_for
from harness.files import CHUNK, assert_same, error_of, noise, opened
from harness.host import wait_until
from harness.signals import kill, stopped


def write_on(job, node, name, data, offset):
    with opened(job.mounts[node] / name) as fd:
        os.pwrite(fd, data, offset)


@pytest.mark.medium
def test_a_stopped_node_costs_one_timeout_and_is_taken_back(start_job):
    job = start_job(3, *SHORT)
    data = noise(3 * CHUNK)
    for node in range(3):
        write_on(job, node, "f", data[node * CHUNK:][:CHUNK], node * CHUNK)
    (job.mounts[1] / "d").mkdir()
    (job.mounts[1] / "d/x").touch()
    with opened(job.mounts[0] / "f", os.O_RDONLY) as fd:
        with stopped(job.pids[1]):
            def fail_often():
                for _ in range(20):
                    assert error_of(os.pread, fd, CHUNK, CHUNK) == "EIO"
                    assert error_of(os.listdir, job.mounts[0] / "d") == "EIO"

            assert seconds_for(fail_often) < 5 * TIMEOUT
            assert_same(os.pread(fd, CHUNK, 2 * CHUNK), data[2 * CHUNK:])
            assert sorted(os.listdir(job.mounts[0])) == ["d", "f"]
        assert_same(once_back(os.pread, fd, CHUNK, CHUNK), data[CHUNK:][:CHUNK])
    assert os.listdir(job.mounts[0] / "d") == ["x"]


@pytest.mark.slow
def test_a_lost_chunk_is_never_taken_for_the_end(start_job):
    job = start_job(2, "--no-passthrough")
    write_on(job, 0, "f", noise(3 * CHUNK), 0)
    os.truncate(job.mounts[0] / "f", CHUNK)
    write_on(job, 1, "f", noise(CHUNK), CHUNK)
    write_on(job, 0, "f", noise(CHUNK), 2 * CHUNK)
    os.statvfs(job.mounts[0])
    kill(job.pids[1])
    with pytest.raises(OSError):
        (job.mounts[0] / "f").read_bytes()
    # Through the kernel's cache, as at a disk's bad sector, the pages before it are handed back first.
    with opened(job.mounts[0] / "f", os.O_RDONLY) as fd:
        assert os.pread(fd, 20, CHUNK - 10) == noise(3 * CHUNK)[CHUNK - 10:CHUNK]
        assert error_of(os.pread, fd, 10, CHUNK) == "EIO"
        assert os.fstat(fd).st_size == 3 * CHUNK
    with opened(job.mounts[0] / "f") as fd:
        assert error_of(os.pread, fd, 20, CHUNK - 10) == "EIO"
    job.destroy()


@pytest.mark.slow
def test_neither_a_brief_pause_nor_this_nodes_own_makes_a_node_lost(start_job, start_agent):
    job = start_job(2, "--timeout", "4s")
    write_on(job, 1, "f", b"data", 0)
    reader = start_agent(job.mounts[0] / "f")
    with stopped(job.pids[1]):
        reader.begin("os.pread(fd, 4, 0)")
        time.sleep(1)
        with stopped(job.pids[0]):
            time.sleep(4.5)
    assert reader.finish() == b"data"
    assert "cannot reach" not in job.log_tails()


@pytest.mark.slow
def test_a_write_that_failed_does_not_land_on_a_later_one(start_job):
    job = start_job(2, *SHORT, "--no-passthrough")
    write_on(job, 0, "f", b"", 0)
    write_on(job, 1, "f", b"first", 0)
    with opened(job.mounts[0] / "f") as fd:
        os.pwrite(fd, b"early", 0)
        with stopped(job.pids[1]):
            assert error_of(os.pwrite, fd, b"stale", 0) == "EIO"
        # Had it been carried out, it could as well have come after the next one.
        assert once_back(os.pread, fd, 5, 0) == b"early"
        os.pwrite(fd, b"later", 0)
    assert (job.mounts[1] / "f").read_bytes() == b"later"


@pytest.mark.medium
def test_stripes_and_statfs_go_round_dead_nodes(start_job):
    job = start_job(4, "--layout", "stripe", *ENDLESS)
    (job.mounts[1] / "d").mkdir()
    whole = os.statvfs(job.mounts[1]).f_blocks
    with opened(job.mounts[1] / "d/f") as fd:
        kill(job.pids[0], job.pids[2])
        data = noise(8 * CHUNK)
        assert os.pwrite(fd, data, 0) == len(data)
        assert_same(os.pread(fd, len(data) + 1, 0), data)
        assert 0 < os.fstatvfs(fd).f_blocks < whole
    resume(job)
    assert set(job.where(job.mounts[0] / "d/f")) == {1, 3}


@pytest.mark.slow
def test_a_stopped_holder_of_a_lease_is_only_outwaited(start_job):
    job = start_job(2, *ENDLESS)
    (job.mounts[0] / "f").touch()
    assert (job.mounts[1] / "f").stat().st_mode & 0o777 == 0o644
    with stopped(job.pids[1]):
        (job.mounts[0] / "f").chmod(0o600)
        (job.mounts[0] / "f").rename(job.mounts[0] / "g")
    assert not (job.mounts[1] / "f").exists()
    assert (job.mounts[1] / "g").stat().st_mode & 0o777 == 0o600


@pytest.mark.slow
def test_purges_pass_a_stopped_owner_by_and_reach_it_later(start_job):
    job = start_job(3, *ENDLESS)
    for name, node in (("stuck", 1), ("free", 2)):
        write_on(job, 0, name, b"", 0)
        write_on(job, node, name, noise(CHUNK), 0)
    os.statvfs(job.mounts[0])
    with stopped(job.pids[1]):
        (job.mounts[0] / "stuck").unlink()
        time.sleep(0.3)
        (job.mounts[0] / "free").unlink()
        wait_until(lambda: all(path.stat().st_size != CHUNK for path in job.stores[2].rglob("*")), "node 2 has room")
        kill(job.pids[1])
    resume(job)
    wait_until(lambda: job.used_bytes() == [0, 0, 0], "all space has come back")


@pytest.mark.slow
def test_what_can_be_done_with_a_file_whose_writer_died(start_job, start_agent):
    job = start_job(2, *SHORT, "--no-passthrough")
    for name, offset in (("middle", 0), ("end", 2 * CHUNK)):
        write_on(job, 0, name, b"kept", CHUNK)
        start_agent(job.mounts[1] / name).do("os.pwrite(fd, b'lost', offset)", offset=offset)
    kill(job.pids[1])
    for _ in range(2):
        assert (job.mounts[0] / "middle").stat().st_size == CHUNK + 4
        assert error_of(os.stat, job.mounts[0] / "end") == "EIO"
        assert error_of(os.open, job.mounts[0] / "end", os.O_RDONLY) == "EIO"
        wait_until(lambda: "lost its locks" in job.log_tails(), "the session has ended")
    assert error_of(os.truncate, job.mounts[0] / "middle", 1) == "EIO"
    (job.mounts[0] / "end").unlink()
    resume(job)
    assert_same((job.mounts[0] / "middle").read_bytes(), b"lost".ljust(CHUNK, b"\0") + b"kept")
    assert os.listdir(job.mounts[1]) == ["middle"]
