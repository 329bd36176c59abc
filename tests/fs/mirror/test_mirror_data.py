"""With --copies 2, the partner has what close or fsync has acknowledged, and knows where more may be missing."""

import json
import mmap
import os
import random
import shutil
import threading
from pathlib import Path

import pytest

from harness import rescue
from harness.agent import Agent
from harness.backing import flush
from harness.disks import Ext4, Tmpfs
from harness.faults import SHORT, once_back, resume
from harness.files import MIB, assert_same, error_of, fallocate, noise, opened, together
from harness.host import wait_until
from harness.job import Job
from harness.namespaces import Namespace
from harness.preload import LIBRARY, own_descriptors
from harness.second_copy import COPIES, await_protected, kill, protection
from harness.second_data import BLOCK, assert_data_copied, copied, copy_file, folders, objects_in, sums_of

KEEP_SIZE, PUNCH_HOLE, ZERO_RANGE = 1, 2, 16


@pytest.fixture
def agent(cleanup):
    """Any child of this process would close a descriptor that it held, and so secure the file."""
    def start(**options):
        started = Agent(**options)
        cleanup.callback(started.kill)
        return started

    return start


def second_bytes(job, path):
    [answer] = json.loads(job.stagectl("where", path, "--json").stdout)
    return {share["node"]: share["second_bytes"] for share in answer["nodes"] if share["second_bytes"]}


def change_at_random(fd, dice):
    offset = dice.choice([dice.randrange(9000), dice.randrange(3 * MIB)])
    length = dice.choice([dice.randrange(1, 9000), dice.randrange(1, 2 * MIB)])
    dice.choice([
        lambda: os.pwrite(fd, noise(length, offset), offset),
        lambda: os.pwrite(fd, noise(length, offset), offset),
        lambda: os.pwrite(fd, bytes(length), offset),
        lambda: os.pwritev(fd, [noise(length % 9000 + 1)], 0, os.RWF_APPEND),
        lambda: os.ftruncate(fd, offset),
        lambda: fallocate(fd, dice.choice([0, KEEP_SIZE, PUNCH_HOLE | KEEP_SIZE, ZERO_RANGE]), offset, length),
    ])()


@pytest.mark.concurrent
def test_every_kind_of_change_is_at_the_partner_after_close(start_job, scratch):
    def churn(number, mount):
        dice = random.Random(number)
        for _ in range(4):
            with opened(mount / name) as fd:
                for _ in range(4):
                    change_at_random(fd, dice)

    disks = [scratch / f"more{node}" for node in range(3)]
    for disk in disks:
        disk.mkdir()
    job = start_job(3, *COPIES, "--store", scratch / "more{node}")
    for layout in ("auto", "local", "stripe"):
        (job.mounts[1] / layout).mkdir()
        job.stagectl("layout", job.mounts[1] / layout, layout)
        name = f"{layout}/shared"
        together(churn, job.mounts * 2)
        with open(job.mounts[2] / name, "ab") as log:
            log.write(noise(MIB + 5))
        with opened(job.mounts[0] / name) as fd, mmap.mmap(fd, 0) as mapping:
            mapping[5:9] = mapping[-4:] = b"mmap"
        for stores in (job.stores, disks):
            assert_data_copied(job, stores)
    (scratch / "case").mkdir()
    for size in (0, 1, BLOCK, 100_000, 3 * MIB + 1):
        (scratch / "case" / str(size)).write_bytes(noise(size))
    job.stagectl("in", scratch / "case", job.mounts[0] / "case")
    os.truncate(job.mounts[1] / "case/100000", 50_001)
    for stores in (job.stores, disks):
        assert_data_copied(job, stores)
    for name in os.listdir(job.mounts[0]):
        shutil.rmtree(job.mounts[0] / name)
    os.statvfs(job.mounts[0])
    assert not [path for stores in (job.stores, disks) for node in range(3)
                for path in folders(job, node, stores)[1].glob("*/*/*")]
    assert [node["second_bytes"] for node in job.status()["nodes"]] == [0] * 3
    assert "unprotected" not in job.log_tails()


@pytest.mark.parametrize("preloaded", [False, True])
def test_a_copy_is_right_below_its_length_and_follows_the_writer(start_job, agent, preloaded):
    job = start_job(2, *COPIES, "--no-passthrough")
    writer = agent(env={**os.environ, "LD_PRELOAD": str(LIBRARY) if preloaded else ""})
    content = bytearray(noise(MIB + 100))
    ino = writer.do("fd = os.open(path, os.O_RDWR | os.O_CREAT)\nos.write(fd, data)\nos.fsync(fd)\nos.fstat(fd).st_ino",
                    path=str(job.mounts[0] / "f"), data=content)
    assert copied(job, 0, ino) == (content, False)
    content[7:200_007] = noise(200_000, 1)
    writer.do("os.pwrite(fd, data, 7)", data=content[7:200_007])
    assert copied(job, 0, ino) == (content, True)
    more = noise(MIB, 2)
    writer.do("[os.write(fd, data) for _ in range(24)]", data=more)
    assert bool(own_descriptors(writer.process.pid)) == preloaded
    wait_until(lambda: copy_file(job, 0, ino).stat().st_size > 16 * MIB, "the copy follows")
    content += more * 24
    content[9 * MIB:9 * MIB + 200_000] = noise(200_000, 3)
    writer.do("os.pwrite(fd, data, at)\nos.close(os.dup(fd))", data=noise(200_000, 3), at=9 * MIB)
    assert copied(job, 0, ino) == (content, False)
    # Only what changes is sent: the rest of the copy is not even looked at.
    with opened(copy_file(job, 0, ino)) as fd:
        os.pwrite(fd, b"mark", 3 * MIB)
        writer.do("os.pwrite(fd, data, 0)\nos.write(fd, data)\nos.close(fd)", data=more)
        assert os.pread(fd, 4, 3 * MIB) == b"mark"
        os.pwrite(fd, content[3 * MIB:3 * MIB + 4], 3 * MIB)
    assert copied(job, 0, ino) == (more + content[MIB:] + more, False)
    assert job.where(job.mounts[1] / "f") == {0: len(content) + MIB}
    assert second_bytes(job, job.mounts[1] / "f") == {1: len(content) + MIB}
    assert "a second copy" in job.stagectl("where", job.mounts[1] / "f").stdout


@pytest.mark.concurrent
def test_ranks_close_a_shared_file_while_others_write_under_grants(start_job, agent):
    job = start_job(2, *COPIES, "--no-passthrough")
    path, block, rounds = job.mounts[0] / "f", 300_001, 12
    path.touch()
    ranks = [agent(env={**os.environ, "LD_PRELOAD": str(LIBRARY)}) for _ in range(3)]
    for rank, writer in enumerate(ranks):
        writer.begin("""
fd = os.open(path, os.O_WRONLY)
for turn in range(rounds):
    os.pwrite(fd, data, (3 * turn + rank) * len(data))
    if turn % 3 == rank:
        os.close(os.dup(fd))
os.utime(fd, ns=(5, 5))
os.close(fd)""", path=str(path), rank=rank, rounds=rounds, data=noise(block, rank))
    for writer in ranks:
        writer.finish()
    assert copied(job, 0, path.stat().st_ino) == (b"".join(noise(block, rank) for rank in range(3)) * rounds, False)
    os.statvfs(path)
    assert path.stat().st_mtime_ns == 5, "securing is not taken for a write"


@pytest.mark.root("for FUSE passthrough")
def test_stores_to_a_passthrough_mapping_are_found(start_job):
    job = start_job(2, *COPIES)
    path = job.mounts[0] / "f"
    path.write_bytes(noise(3 * MIB))
    os.statvfs(path)
    with opened(path, os.O_RDONLY), opened(path) as fd, mmap.mmap(fd, 0) as mapping:
        for turn, secure in enumerate([os.fsync, lambda fd: os.close(os.dup(fd))]):
            mapping[2 * MIB] = turn
            assert objects_in(folders(job, 0)[0])[path.stat().st_ino].read_bytes()[2 * MIB] == turn
            secure(fd)
            assert_data_copied(job)


def test_a_partner_that_was_away_gets_what_it_lacks_and_no_more(start_job):
    job = start_job(3, *COPIES, *SHORT, "--no-passthrough")
    top = job.mounts[0]
    names = "same", "overwritten", "cut", "removed", "rotten", "deleted"
    for name in reversed(names):
        (top / name).write_bytes(noise(2 * MIB + 3))
    copies = {name: copy_file(job, 0, (top / name).stat().st_ino) for name in names}
    with opened(top / "sparse") as fd:
        os.pwrite(fd, b"far", 20 * MIB)
    written_ns = copies["same"].stat().st_mtime_ns
    kill(job, 1)
    with opened(top / "overwritten") as fd:
        once_back(os.pwrite, fd, b"new", MIB)
    os.truncate(top / "cut", MIB + 5)
    (top / "removed").unlink()
    (top / "new").write_bytes(noise(MIB + 1))
    with opened(top / "sparse") as fd:
        fallocate(fd, PUNCH_HOLE | KEEP_SIZE, 0, 30 * MIB)
    os.statvfs(top)
    os.truncate(copies["rotten"], 5000)
    sums_of(copies["deleted"]).unlink()
    assert second_bytes(job, top / "new") == {}
    resume(job)
    await_protected(job)
    assert_data_copied(job)
    assert copies["same"].stat().st_mtime_ns == written_ns
    # A copy that is removed under a running job is not taken for an empty one.
    for path in (copies["same"], sums_of(copies["same"])):
        path.unlink()
    with opened(top / "same") as fd:
        os.pwrite(fd, b"one block", 0)
    await_protected(job)
    assert_data_copied(job)


@pytest.mark.concurrent
def test_writers_go_on_through_restarts_of_the_partner_and_the_owner(start_job, agent):
    job = start_job(3, *COPIES, *SHORT, "--no-passthrough")
    writers = [agent(env={**os.environ, "LD_PRELOAD": library}) for library in ("", str(LIBRARY))]
    for number, writer in enumerate(writers):
        writer.begin("""
while not os.path.exists(stop):
    with open(path, "r+b" if os.path.exists(path) else "wb", 0) as file:
        for at in os.urandom(4):
            os.pwrite(file.fileno(), os.urandom(70_000), at * 9001)
        file.truncate(os.urandom(1)[0] * 9001)
    time.sleep(0.005)
None""", path=str(job.mounts[0] / f"f{number}"), stop=str(job.directory / "stop"))
    wait_until(lambda: len(objects_in(folders(job, 0)[1])) == 2, "both write")
    kill(job, 1)
    resume(job)
    await_protected(job)
    (job.directory / "stop").touch()
    for writer in writers:
        writer.finish()
    assert_data_copied(job)
    writers[0].do("fd = os.open(path, os.O_WRONLY | os.O_APPEND)\nos.write(fd, b'a')\nos.write(fd, b'b')")
    kill(job, 0)
    resume(job)
    await_protected(job)
    assert_data_copied(job)


def test_an_overwrite_in_the_tick_of_a_close_is_found_after_a_kill(start_job, agent):
    job = start_job(3, *COPIES, *SHORT, "--no-passthrough")
    writer = agent()
    ino = writer.do("fd = os.open(path, os.O_WRONLY | os.O_CREAT)\nos.write(fd, b'old')\nos.fstat(fd).st_ino",
                    path=str(job.mounts[0] / "f"))
    own = objects_in(folders(job, 0)[0])[ino]
    written = own.stat()
    while not copied(job, 0, ino).is_open:  # this test has stalled, and the file was secured without a close
        writer.do("os.pwrite(fd, b'old', 0)")
        written = own.stat()
    writer.do("os.close(fd)")
    os.statvfs(job.mounts[0])
    kill(job, 0)
    # What a write leaves that the daemon has not lived to send, where the disk's clock had not yet moved.
    own.write_bytes(b"new")
    os.utime(own, ns=(written.st_atime_ns, written.st_mtime_ns))
    resume(job)
    await_protected(job)
    assert copied(job, 0, ino) == (b"new", False)


def test_a_copy_that_was_not_flushed_before_a_power_cut_is_sent_again(start_job):
    job = start_job(3, *COPIES, *SHORT, "--no-passthrough")
    (job.mounts[0] / "f").write_bytes(noise(MIB))
    copy = copy_file(job, 0, (job.mounts[0] / "f").stat().st_ino)
    os.statvfs(job.mounts[0])
    kill(job, 1)
    rescue.edit(folders(job, 0)[1] / "identity", Path("/proc/sys/kernel/random/boot_id").read_bytes().strip(),
                b"00000000-0000-0000-0000-000000000001")
    copy.write_bytes(bytes(MIB))
    resume(job)
    await_protected(job)
    assert_data_copied(job)


def fill_up(path):
    with opened(path) as fd:
        while not (error := error_of(os.write, fd, noise(MIB // 4))):
            pass
    assert error == "ENOSPC"
    return path.stat().st_size


def test_half_of_the_capacity_is_for_the_second_copy(start_job):
    half = 4 * MIB + 16 * BLOCK  # a disk may add blocks of its own to four chunks
    job = start_job(3, *COPIES, "--capacity", 2 * half)
    space = os.statvfs(job.mounts[0])
    assert space.f_blocks * space.f_frsize == space.f_bavail * space.f_frsize == 3 * half
    assert fill_up(job.mounts[0] / "spilt") == 12 * MIB
    assert os.statvfs(job.mounts[0]).f_bavail * space.f_frsize < MIB
    assert_data_copied(job)
    assert all(node["used_bytes"] + node["second_bytes"] <= 2 * half for node in job.status()["nodes"])
    assert sum(second_bytes(job, job.mounts[0] / "spilt").values()) == (job.mounts[0] / "spilt").stat().st_size


@pytest.mark.root("to mount a small disk")
def test_a_small_or_full_partner_refuses_writes_and_keeps_the_job_protected(scratch, cleanup, agent):
    host = Namespace()
    cleanup.callback(host.close)
    job = Job(scratch / "job", 2, [*COPIES, "--layout", "local"], host)
    cleanup.callback(job.close)
    disk = Tmpfs(host, job.stores[1], "size=32m")
    job.up()
    top = host.path(job.mounts[0])
    assert 8 * MIB < fill_up(top / "large") < 16 * MIB
    assert_data_copied(job)
    (top / "large").unlink()
    os.statvfs(top)
    writer = agent()
    writer.do("fd = os.open(path, os.O_WRONLY | os.O_CREAT)\nos.write(fd, b'a')\nos.write(fd, data)",
              path=str(top / "late"), data=noise(2 * MIB))
    disk.fill()
    # The file is secured without an fsync if this test has stalled.
    was_refused = error_of(writer.do, "os.fsync(fd)") == "ENOSPC"
    assert was_refused == copied(job, 0, (top / "late").stat().st_ino).is_open
    assert protection(job)[0]
    disk.unfill()
    writer.do("os.fsync(fd)")
    assert_data_copied(job)


def test_what_the_backing_directory_holds_has_no_second_copy(start_job, scratch):
    content = noise(3 * MIB)
    (scratch / "dir").mkdir()
    (scratch / "dir/f").write_bytes(content)
    job = start_job(2, *COPIES, "--backing", scratch / "dir", "--capacity", "16M", "--no-passthrough")
    path = job.mounts[1] / "f"
    assert_same(path.read_bytes(), content)
    ino = path.stat().st_ino
    assert job.where(path) == {1: 3 * MIB} and not copy_file(job, 1, ino) and not second_bytes(job, path)
    with opened(job.mounts[0] / "f") as fd:
        os.pwrite(fd, b"dirty", 5)
    assert copied(job, 1, ino) == (content[:5] + b"dirty" + content[10:], False)
    flush(job)
    (job.mounts[1] / "other").write_bytes(noise(7 * MIB))
    flush(job)
    assert job.where(path).get(1, 0) < 3 * MIB
    (job.mounts[1] / "other").unlink()
    os.statvfs(path)
    assert_same(path.read_bytes(), content[:5] + b"dirty" + content[10:])
    assert not copy_file(job, 1, ino)
    # It gets one again as soon as the backing directory is found to lack the file.
    (scratch / "dir/f").unlink()
    job.stagectl("out", path, scratch / "dir/f")
    assert copied(job, 1, ino).content == (scratch / "dir/f").read_bytes() == content[:5] + b"dirty" + content[10:]


@pytest.mark.root("to mount a disk that fails")
def test_a_copy_whose_disk_has_lost_writes_is_sent_again(scratch, cleanup):
    host = Namespace()
    cleanup.callback(host.close)
    disk = Ext4(host, scratch / "disk", journal=False)
    cleanup.callback(disk.close)
    job = Job(scratch / "job", 3, [*COPIES, *SHORT], host)
    cleanup.callback(job.destroy)
    job.stores[1].rmdir()
    job.stores[1].symlink_to(disk.path)
    job.up()
    job.stores[1] = disk.path
    path = host.path(job.mounts[0]) / "f"
    path.write_bytes(noise(MIB))
    disk.fail("write")
    disk.flush()
    disk.fail()
    with opened(path) as fd:
        os.pwrite(fd, b"one block", 0)
    await_protected(job)
    disk.flush()
    with opened(copy_file(job, 0, path.stat().st_ino)) as fd:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    assert_data_copied(job)


def test_a_deleted_store_file_leaves_the_rest_protected(start_job):
    job = start_job(3, *COPIES, *SHORT, "--no-passthrough")
    for name in ("deleted", "kept"):
        (job.mounts[0] / name).write_bytes(noise(BLOCK))
    ino = (job.mounts[0] / "deleted").stat().st_ino
    os.statvfs(job.mounts[0])
    kill(job, 0)
    resume(job)
    await_protected(job)
    objects_in(folders(job, 0)[0])[ino].unlink()
    kill(job, 1)
    resume(job)
    await_protected(job)
    assert error_of((job.mounts[0] / "deleted").read_bytes) == "EIO"
    assert copied(job, 0, ino) == (noise(BLOCK), False)


def test_what_is_loaded_of_a_changed_file_is_copied(start_job, scratch, agent):
    content = noise(3 * MIB)
    (scratch / "dir").mkdir()
    (scratch / "dir/f").write_bytes(content)
    job = start_job(2, *COPIES, "--backing", scratch / "dir", "--no-passthrough")
    agent().do("fd = os.open(path, os.O_WRONLY)\nos.write(fd, b'dirty')", path=str(job.mounts[0] / "f"))
    assert_same((job.mounts[1] / "f").read_bytes(), b"dirty" + content[5:])
    copy = copied(job, 1, (job.mounts[1] / "f").stat().st_ino)
    assert copy == (bytes(MIB) + content[MIB:], False)


def test_a_node_without_a_witness_still_reads_the_backing_directory(start_job, scratch):
    content = noise(24 * MIB)
    (scratch / "dir").mkdir()
    (scratch / "dir/f").write_bytes(content)
    job = start_job(2, *COPIES, *SHORT, "--backing", scratch / "dir", "--no-passthrough")
    with opened(job.mounts[0] / "f", os.O_RDONLY) as fd:
        assert os.pread(fd, 5, 0) == content[:5]
    kill(job, 1)
    wait_until(lambda: error_of(os.utime, job.mounts[0]) == "EIO", "node 0 refuses changes")
    assert_same((job.mounts[0] / "f").read_bytes(), content)


@pytest.mark.concurrent
def test_a_look_at_a_file_during_its_first_write_costs_no_protection(start_job):
    def write_or_look(number, _):
        if number:
            while not done.is_set():
                os.stat(paths[-1])
            return
        try:
            for turn in range(20):
                with opened(job.mounts[0] / str(turn)) as fd:
                    paths.append(job.mounts[0] / str(turn))
                    os.write(fd, data)
        finally:
            done.set()

    job = start_job(2, *COPIES, "--no-passthrough")
    paths, done, data = [job.mounts[0]], threading.Event(), noise(MIB)
    together(write_or_look, range(2))
    assert not [path for path in job.logs.iterdir() if "second copy" in path.read_text()]
