"""--backing: data comes when it is first read, once, and is right whatever is done to a file that never came."""

import os

import pytest

from harness.files import (KIB, MIB, PUNCH_HOLE, ZERO_RANGE, assert_everywhere, assert_same, error_of, fallocate,
                           noise, opened, together)
from harness.host import wait_until
from harness.staging import big


def bytes_read(pfs):
    return sum(int(entry[-1]) for entry in pfs.log() if entry[1] == "read")


@pytest.mark.medium
@pytest.mark.concurrent
def test_all_nodes_together_read_a_file_from_the_backing_directory_once(pfs, start_job):
    data = big(24 * MIB + 4096)
    (pfs.backing / "f").write_bytes(data)
    job = start_job(3, "--backing", pfs.path)
    pfs.start_log()
    assert (job.mounts[1] / "f").stat().st_size == len(data)
    assert bytes_read(pfs) == 0
    for got in together(lambda _, mount: (mount / "f").read_bytes(), job.mounts * 2):
        assert_same(got, data)
    assert len(data) <= bytes_read(pfs) < len(data) + MIB
    pfs.set(read=5)
    assert_everywhere(job.mounts, "f", data)


def test_a_header_brings_one_chunk_and_a_sequential_reader_gets_more(home, start_job):
    (home / "f").write_bytes(big(64 * MIB))
    job = start_job(2, "--backing", home)
    with opened(job.mounts[1] / "f", os.O_RDONLY) as fd:
        os.read(fd, 4096)
        assert job.where(job.mounts[0] / "f") == {1: MIB}
        for _ in range(4):
            os.read(fd, MIB)
        wait_until(lambda: job.where(job.mounts[0] / "f")[1] >= 12 * MIB, "the reader has been overtaken")
    assert job.where(job.mounts[0] / "f")[1] < 32 * MIB


def append(fd):
    with opened(f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_APPEND) as tail:
        os.write(tail, noise(900 * KIB, 3))


CHANGES = {
    "one byte": lambda fd: os.pwrite(fd, b"x", MIB + 17),
    "across chunks": lambda fd: os.pwrite(fd, noise(MIB, 1), 3 * MIB // 2),
    "beyond the end": lambda fd: os.pwrite(fd, b"far", 7 * MIB),
    "append": append,
    "cut within a chunk": lambda fd: os.ftruncate(fd, 2 * MIB + 5),
    "cut and grow": lambda fd: [os.ftruncate(fd, size) for size in (MIB + 5, 6 * MIB)],
    "cut at a chunk and grow": lambda fd: [os.ftruncate(fd, size) for size in (MIB, 6 * MIB)],
    "grow": lambda fd: os.ftruncate(fd, 6 * MIB),
    "punch": lambda fd: fallocate(fd, PUNCH_HOLE, 100, 2 * MIB),
    "zero": lambda fd: fallocate(fd, ZERO_RANGE, MIB - 100, 200),
    "allocate": lambda fd: fallocate(fd, 0, 0, 5 * MIB),
}


@pytest.mark.medium
@pytest.mark.parametrize("layout", ["auto", "local", "stripe"])
def test_changes_to_a_file_that_was_never_read(home, scratch, start_job, layout):
    data = noise(4 * MIB + 500 * KIB)
    for name in CHANGES:
        (home / name).write_bytes(data)
        (scratch / name).write_bytes(data)
    job = start_job(2, "--backing", home, "--layout", layout)
    for name, change in CHANGES.items():
        for directory in (job.mounts[1], scratch):
            with opened(directory / name) as fd:
                change(fd)
    job.stagectl("flush", job.mounts[0])
    for name in CHANGES:
        assert_everywhere([home, *job.mounts], name, (scratch / name).read_bytes())


def test_a_sparse_terabyte_stays_sparse_and_quick(home, start_job):
    with opened(home / "f") as fd:
        os.pwrite(fd, b"middle", 1 << 39)
        os.ftruncate(fd, 1 << 40)
    job = start_job(2, "--backing", home)
    with opened(job.mounts[1] / "f") as fd:
        assert os.lseek(fd, 0, os.SEEK_DATA) == 1 << 39
        assert os.lseek(fd, 1 << 39, os.SEEK_HOLE) == (1 << 39) + 4096
        os.pwrite(fd, b"start", 5)
    job.stagectl("flush", job.mounts[0])
    with opened(home / "f") as fd:
        assert (os.pread(fd, 10, 0), os.pread(fd, 7, 1 << 39)) == (b"\0" * 5 + b"start", b"middle\0")
        assert os.fstat(fd).st_size == 1 << 40 and os.fstat(fd).st_blocks * 512 < MIB


def test_a_file_that_was_never_read_does_not_look_like_a_hole(home, start_job):
    """tar and cp take a file without blocks for one."""
    (home / "f").write_bytes(noise(3 * MIB))
    job = start_job(2, "--backing", home)
    assert (job.mounts[1] / "f").stat().st_blocks * 512 >= 3 * MIB
    with opened(job.mounts[1] / "f") as fd:
        os.pwrite(fd, b"x", 0)
    assert (job.mounts[0] / "f").stat().st_blocks * 512 >= 3 * MIB


def test_a_read_that_fails_in_the_backing_directory_fails_and_can_be_repeated(pfs, start_job):
    data = noise(2 * MIB)
    (pfs.backing / "f").write_bytes(data)
    job = start_job(2, "--backing", pfs.path)
    pfs.set(read=5)
    assert error_of((job.mounts[1] / "f").read_bytes) == "EIO"
    with opened(job.mounts[0] / "f") as fd:
        assert error_of(os.pwrite, fd, b"x", 5) == "EIO"
    pfs.clear()
    assert_everywhere(job.mounts, "f", data)


def test_a_file_that_changed_before_any_of_it_was_read_is_the_new_one(home, start_job):
    (home / "f").write_bytes(noise(3 * MIB, 1))
    job = start_job(2, "--backing", home)
    assert (job.mounts[1] / "f").stat().st_size == 3 * MIB
    (home / "f").write_bytes(noise(4 * MIB, 2))
    assert_same((job.mounts[1] / "f").read_bytes(), noise(4 * MIB, 2))
    assert_everywhere(job.mounts, "f", noise(4 * MIB, 2))


def test_a_file_that_changed_after_its_eviction_is_the_new_one_though_the_kernel_kept_it(home, start_job):
    (home / "f").write_bytes(b"old" * 1000)
    (home / "filler").write_bytes(bytes(12 * MIB))
    job = start_job(2, "--backing", home, "--capacity", "4M", "--no-passthrough")
    for _ in range(3):
        assert (job.mounts[1] / "f").read_bytes() == b"old" * 1000
    (job.mounts[1] / "filler").read_bytes()
    assert not job.where(job.mounts[1] / "f").get(1)
    (home / "f").write_bytes(b"newer" * 1000)
    assert (job.mounts[1] / "f").read_bytes() == b"newer" * 1000


def test_a_reader_never_gets_a_mix_of_two_versions(home, start_job, seen_or_not):
    old, new = noise(3 * MIB, 1), noise(3 * MIB, 2)
    (home / "f").write_bytes(old)
    job = start_job(2, "--backing", home)
    with opened(job.mounts[1] / "f", os.O_RDONLY) as fd:
        assert os.pread(fd, 100, 0) == old[:100]
        before = (home / "f").stat()
        with opened(home / "f") as theirs:
            os.write(theirs, new)
        os.utime(home / "f", ns=(before.st_atime_ns, before.st_mtime_ns))
        assert error_of(os.pread, fd, 100, 2 * MIB) == "EIO"
        assert os.pread(fd, 100, 100) == old[100:200]
    assert job.status()["backing"]["conflict_count"] == 1
    assert_everywhere(job.mounts, "f", new)
