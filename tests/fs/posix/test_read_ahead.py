"""A sequential reader of other nodes' chunks is read ahead of, and never gets old bytes for it."""

import os
import signal

import pytest

from harness.files import CHUNK, KIB, assert_same, noise, opened


@pytest.mark.parametrize("size", [4 * KIB, 47008, CHUNK, CHUNK + 1])
def test_calls_of_any_size_read_data_holes_and_the_end(dirs, size):
    wanted = noise(2 * CHUNK + 9) + bytes(2 * CHUNK - 9) + noise(CHUNK + 77, seed=1)
    with opened(dirs[0] / "f") as first, opened(dirs[2] / "f") as second:
        os.pwrite(first, wanted[:2 * CHUNK + 9], 0)
        os.pwrite(second, wanted[4 * CHUNK:], 4 * CHUNK)
    with opened(dirs[1] / "f", os.O_RDONLY) as fd:
        assert_same(b"".join(iter(lambda: os.read(fd, size), b"")), wanted)


@pytest.mark.parametrize("change", ["write", "write and close", "truncate"])
def test_a_change_just_ahead_of_the_reader_is_seen(dirs, change):
    (dirs[0] / "f").write_bytes(b"a" * 6 * CHUNK)
    os.statvfs(dirs[0])  # works off the close
    with opened(dirs[1] / "f", os.O_RDONLY) as reader, open(dirs[2] / "f", "r+b", buffering=0) as writer:
        for _ in range(3):
            assert os.read(reader, CHUNK) == b"a" * CHUNK
        if change == "truncate":
            writer.truncate(3 * CHUNK + 1)
            writer.truncate(6 * CHUNK)
        else:
            os.pwrite(writer.fileno(), bytes(3), 3 * CHUNK + 1)
        if change == "write and close":
            writer.close()
            os.statvfs(dirs[0])
        assert os.read(reader, 4) == b"a\0\0\0"


def test_the_next_chunks_are_here_before_they_are_asked_for(start_job):
    job = start_job(2, "--no-passthrough")
    wanted = noise(8 * CHUNK)
    (job.mounts[1] / "f").touch()
    (job.mounts[0] / "f").write_bytes(wanted)
    os.statvfs(job.mounts[0])
    with opened(job.mounts[1] / "f", os.O_RDONLY) as fd, opened(job.mounts[1] / "f", os.O_RDONLY) as other:
        for _ in range(3):
            os.read(fd, CHUNK)
        os.pread(other, 1, 7 * CHUNK)  # answered after what was asked for earlier
        os.kill(job.pids[0], signal.SIGSTOP)
        try:
            assert_same(os.read(fd, CHUNK), wanted[3 * CHUNK:4 * CHUNK])
        finally:
            os.kill(job.pids[0], signal.SIGCONT)
