"""What a node reads again from others, it keeps."""

import json
import os
import sys

import pytest
from harness.files import KIB, MIB, assert_same, noise, opened
from harness.host import run, wait_until
from harness.prefetch import await_no_copies, bytes_read, copy_bytes, remote_reads
from harness.staging import big, stage, write


@pytest.fixture
def on_disk(scratch):
    if run("stat", "-f", "-c", "%T", scratch).stdout.strip() in ("tmpfs", "ramfs"):
        pytest.skip("a store in memory keeps nothing unasked")


def read_cold(path, step=MIB):
    """As after the kernel has dropped the file's pages."""
    with opened(path, os.O_RDONLY) as fd:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        return b"".join(iter(lambda: os.read(fd, step), b""))


def keep(job, name, content, step=MIB):
    """On node 1. A round may keep nothing, if the file's writer has only just closed it."""
    def is_kept():
        assert_same(read_cold(job.mounts[1] / name, step), content)
        return job.where(job.mounts[0] / name).get(1) == len(content)

    wait_until(is_kept, "node 1 has a replica")


@pytest.mark.parametrize("backing", [False, True], ids=["staged", "backing"])
def test_a_second_read_is_the_last_to_cross_the_network(start_job, on_disk, pfs, backing):
    files = {"tiny": noise(100), "small": noise(108 * KIB), "large": big(5 * MIB + 7)}
    total = sum(map(len, files.values()))
    write(pfs.backing, files)
    job = start_job(2, "--no-passthrough", *["--backing", pfs.path] * backing)
    pfs.start_log()
    if not backing:
        stage("in", "--place", "node:0", pfs.path, job.mounts[0])
    for name, content in files.items():
        for _ in range(3):
            assert_same(read_cold(job.mounts[0] / name), content)
        assert_same(read_cold(job.mounts[1] / name, 5000), content)
    assert copy_bytes(job) == [0, 0], "nothing is kept of own data, or of a first read"
    for name, content in files.items():
        assert_same(read_cold(job.mounts[1] / name), content)
    wait_until(lambda: job.where(job.mounts[0]).get(1, 0) > MIB, "the second read has left replicas")
    # A first read does not count if it came between two leases.
    for name, content in files.items():
        keep(job, name, content)
    assert job.where(job.mounts[0]) == {0: total, 1: total}
    before = remote_reads(job)
    for name, content in files.items():
        assert_same(read_cold(job.mounts[1] / name), content)
    assert (remote_reads(job), bytes_read(pfs)) == (before, total)
    job.stagectl("down", job.mounts[0])


def test_a_change_is_seen_at_once_and_frees_the_room(start_job, on_disk):
    job = start_job(2, "--no-passthrough", "--layout", "local")
    content = noise(2 * MIB + 5)
    write(job.mounts[0], {"f": content})
    for node in 0, 1:
        keep(job, "f", content)
        with opened(job.mounts[1] / "f", os.O_RDONLY) as reader, opened(job.mounts[node] / "f") as writer:
            assert_same(os.pread(reader, 3 * MIB, 0), content)
            os.pwrite(writer, b"new%d" % node, MIB)
            content = content[:MIB] + b"new%d" % node + content[MIB + 4:]
            assert_same(os.pread(reader, 3 * MIB, 0), content)
        await_no_copies(job)
    keep(job, "f", content)
    (job.mounts[0] / "f").unlink()
    await_no_copies(job)


def test_they_take_only_spare_room_and_give_way_first(start_job, scratch):
    job = start_job(2, "--no-passthrough", "--layout", "local", "--capacity", "16M")
    write(scratch, {"asked": noise(2 * MIB)})
    stage("in", "--replicate", "--place", "node:0", scratch / "asked", job.mounts[0] / "asked")
    files = {str(number): noise(MIB, number) for number in range(13)}
    write(job.mounts[0], files)
    for name in list(files)[:9]:
        keep(job, name, files[name])
    for name in list(files)[9:] * 2:
        assert_same(read_cold(job.mounts[1] / name), files[name])
        assert copy_bytes(job)[1] <= 13 * MIB
    write(job.mounts[1], {"own": big(12 * MIB)})
    assert job.where(job.mounts[0] / "own") == {1: 12 * MIB}
    assert job.where(job.mounts[0] / "asked") == {0: 2 * MIB, 1: 2 * MIB}


def test_they_go_before_what_was_loaded_from_the_backing_directory(start_job, pfs):
    files = {"shared": big(6 * MIB), "early": big(4 * MIB, 1), "late": big(9 * MIB, 2)}
    write(pfs.backing, files)
    job = start_job(2, "--no-passthrough", "--backing", pfs.path, "--capacity", "16M")
    pfs.start_log()
    read_cold(job.mounts[1] / "early")
    read_cold(job.mounts[0] / "shared")
    keep(job, "shared", files["shared"])
    for name in "late", "early":
        assert_same(read_cold(job.mounts[1] / name), files[name])
    assert bytes_read(pfs) == 19 * MIB


@pytest.mark.root("to mount a tmpfs")
@pytest.mark.parametrize("capacity", [[], ["--capacity", "32M"]], ids=["unbounded", "bounded"])
def test_a_store_in_memory_keeps_them_only_within_a_capacity(start_job, scratch, cleanup, capacity):
    disk = scratch / "job0/s1"
    disk.mkdir(parents=True)
    run("mount", "-t", "tmpfs", "-o", "size=64M", "none", disk)
    cleanup.callback(run, "umount", "--lazy", disk)
    job = start_job(2, "--no-passthrough", "--layout", "local", *capacity)
    content = noise(2 * MIB)
    write(job.mounts[0], {"f": content})
    if capacity:
        keep(job, "f", content)
    for _ in range(5):
        assert_same(read_cold(job.mounts[1] / "f"), content)
    assert copy_bytes(job) == [0, len(content) if capacity else 0]


@pytest.mark.root("for FUSE passthrough")
def test_passthrough_writes_find_none_in_their_way(start_job, on_disk):
    job = start_job(2, "--layout", "local")
    if job.status()["nodes"][0]["data_path"] != "passthrough":
        pytest.skip("this kernel has no passthrough")
    content = noise(MIB)
    write(job.mounts[0], {"f": content})
    keep(job, "f", content)
    with opened(job.mounts[1] / "own") as fd:
        os.write(fd, content)
        for _ in range(3):
            assert copy_bytes(job) == [0, 0]
            assert_same(read_cold(job.mounts[1] / "f"), content)
    report = json.loads(job.stagectl("report", job.mounts[0], "--json").stdout)
    assert report["total"]["io"]["write"]["daemon"]["bytes"] == 0
    keep(job, "f", content)


STORE_INTO_MAPPING = """
import mmap, os, sys
reader = os.open(sys.argv[1], os.O_RDONLY)  # puts the file into passthrough
fd = os.open(sys.argv[1], os.O_RDWR)
os.ftruncate(fd, 32 << 20)
with mmap.mmap(fd, 0) as mapped:
    mapped[:] = b"x" * len(mapped)
    mapped.flush()
"""


@pytest.mark.root("for FUSE passthrough, and to mount a tmpfs")
def test_they_give_way_to_a_passthrough_mapping(start_job, scratch, cleanup):
    disk = scratch / "job0/s1"
    disk.mkdir(parents=True)
    run("mount", "-t", "tmpfs", "-o", "size=48M", "none", disk)
    cleanup.callback(run, "umount", "--lazy", disk)
    job = start_job(2, "--layout", "local", "--capacity", "48M")
    if job.status()["nodes"][0]["data_path"] != "passthrough":
        pytest.skip("this kernel has no passthrough")
    content = big(20 * MIB)
    write(job.mounts[1], {"own": b"old"})
    write(job.mounts[0], {"f": content})
    keep(job, "f", content)
    run(sys.executable, "-c", STORE_INTO_MAPPING, job.mounts[1] / "own")
    assert_same((job.mounts[0] / "own").read_bytes(), b"x" * (32 * MIB))
