"""Layouts decide where data goes; --capacity, ENOSPC and df tell the truth about room."""

import os
import shutil

import pytest

from harness.files import CHUNK, KIB, MIB, PUNCH_HOLE, assert_everywhere, error_of, fallocate, noise, opened, together
from harness.host import wait_until

CAPACITY = 8 * MIB
# What a job may keep for itself, or lose to rounding, on each node.
SLACK = MIB


def free_bytes(path):
    return shutil.disk_usage(path).free


def fill(path, piece=256 * KIB):
    """Writes until the job is full, and returns what the writes said they took."""
    taken = bytearray()
    with opened(path) as fd:
        for number in range(4 * CAPACITY // piece):
            data = noise(piece, number)
            try:
                taken += data[:os.write(fd, data)]
            except OSError as error:
                assert error.strerror == "No space left on device"
                return bytes(taken)
    pytest.fail("more was written than the job can hold")


@pytest.mark.parametrize("layout, shares", [("auto", {0: 3, 1: 3}), ("local", {0: 6}), ("stripe", {0: 2, 1: 2, 2: 2})])
def test_a_layout_picks_the_nodes(start_job, data_path, layout, shares):
    job = start_job(3, "--layout", layout, *data_path)
    data = noise(6 * CHUNK)
    (job.mounts[0] / "f").write_bytes(data[:3 * CHUNK])
    with opened(job.mounts[1] / "f") as fd:
        os.pwrite(fd, data[3 * CHUNK:], 3 * CHUNK)
    wanted = {node: chunks * CHUNK for node, chunks in shares.items()}
    assert job.where(job.mounts[2] / "f") == wanted

    # A chunk stays where it is, whoever overwrites it; and the stores really hold what `where` says.
    with opened(job.mounts[2] / "f") as fd:
        os.write(fd, data[::-1])
    assert job.where(job.mounts[0] / "f") == wanted
    assert_everywhere(job.mounts, "f", data[::-1])
    for node, store in enumerate(job.stores):
        stored = b"".join(path.read_bytes() for path in store.rglob("*")
                          if path.is_file() and path.stat().st_size <= len(data))
        held = sum(data[::-1][at:at + 64] in stored for at in range(0, len(data), CHUNK))
        assert held == shares.get(node, 0)


def test_a_directorys_layout_is_inherited_and_leaves_older_files_alone(start_job, data_path):
    job = start_job(3, *data_path)
    first, second, third = job.mounts

    def layout(path):
        return job.stagectl("layout", path).stdout.strip()

    (first / "d").mkdir()
    (first / "d/before").touch()
    assert layout(third) == layout(third / "d") == "auto"
    job.stagectl("layout", second / "d", "stripe")
    (third / "d/sub").mkdir()
    assert (layout(first), layout(first / "d"), layout(first / "d/sub")) == ("auto", "stripe", "stripe")
    for name in ("d/before", "d/sub/after"):
        (first / name).write_bytes(noise(3 * CHUNK))
    assert job.where(first / "d/before") == {0: 3 * CHUNK}
    assert job.where(first / "d/sub/after") == {0: CHUNK, 1: CHUNK, 2: CHUNK}


@pytest.mark.parametrize("layout, nodes", [("auto", 3), ("local", 1), ("stripe", 3)])
def test_a_full_job_keeps_what_was_written_and_works_again_after_a_removal(start_job, data_path, layout, nodes):
    job = start_job(3, "--layout", layout, "--capacity", "8M", *data_path)
    (job.mounts[1] / "early").write_text("kept")
    data = fill(job.mounts[1] / "big")
    assert nodes * (CAPACITY - SLACK) <= len(data) <= nodes * CAPACITY
    assert_everywhere(job.mounts, "big", data)
    assert max(job.used_bytes()) <= CAPACITY
    assert len(job.where(job.mounts[0] / "big")) == nodes
    assert free_bytes(job.mounts[2]) <= (3 - nodes) * CAPACITY + nodes * SLACK

    with opened(job.mounts[0] / "big") as fd:
        assert os.pwrite(fd, b"overwriting takes no room", CHUNK - 3) == 25
    os.unlink(job.mounts[2] / "big")
    (job.mounts[1] / "again").write_bytes(data[:-nodes * SLACK])
    assert_everywhere(job.mounts, "again", data[:-nodes * SLACK])
    assert_everywhere(job.mounts, "early", b"kept")


def test_auto_fills_the_writers_node_before_it_spills(start_job, data_path):
    job = start_job(3, "--capacity", "8M", *data_path)
    (job.mounts[2] / "f").write_bytes(noise(12 * MIB))
    shares = job.where(job.mounts[0] / "f")
    assert shares[2] >= CAPACITY - SLACK and sum(shares.values()) == 12 * MIB
    assert_everywhere(job.mounts, "f", noise(12 * MIB))


@pytest.mark.concurrent
def test_nodes_that_fill_the_job_at_once_each_keep_what_they_wrote(start_job):
    job = start_job(3, "--capacity", "8M")
    written = together(lambda node, mount: fill(mount / str(node), 100 * KIB + 1), job.mounts)
    assert 3 * (CAPACITY - 2 * SLACK) <= sum(map(len, written)) <= 3 * CAPACITY
    for node, data in enumerate(written):
        assert_everywhere(job.mounts, str(node), data)


def test_small_files_take_small_room(start_job):
    job = start_job(2, "--capacity", "8M")
    for number in range(300):
        (job.mounts[number % 2] / str(number)).write_bytes(noise(1000, number))
    assert free_bytes(job.mounts[0]) >= 2 * (CAPACITY - SLACK) - 300 * 4 * KIB


def test_fallocate_holds_its_room_or_fails_without_taking_any(start_job, data_path):
    job = start_job(2, "--capacity", "8M", *data_path)
    with opened(job.mounts[0] / "reserved") as fd:
        assert error_of(fallocate, fd, 0, 0, 3 * CAPACITY) == "ENOSPC"
        os.ftruncate(fd, 0)
        fallocate(fd, 0, 0, 10 * MIB)
        assert 4 * MIB <= len(fill(job.mounts[1] / "rest")) <= 6 * MIB
        assert os.write(fd, noise(10 * MIB)) == 10 * MIB
    assert_everywhere(job.mounts, "reserved", noise(10 * MIB))


def punch_all(path):
    with opened(path) as fd:
        fallocate(fd, PUNCH_HOLE, 0, 6 * MIB)


def rename_over(path):
    path.with_name("empty").touch()
    path.with_name("empty").rename(path)


@pytest.mark.parametrize("layout", ["auto", "stripe"])
def test_df_follows_writes_and_every_way_of_freeing(start_job, layout):
    job = start_job(3, "--layout", layout, "--capacity", "8M")
    assert [shutil.disk_usage(mount).total for mount in job.mounts] == [3 * CAPACITY] * 3
    empty = free_bytes(job.mounts[0])
    assert empty >= 3 * (CAPACITY - SLACK)
    for free in (os.unlink, lambda path: os.truncate(path, 0), punch_all, rename_over):
        (job.mounts[0] / "f").write_bytes(noise(6 * MIB))
        assert abs(empty - free_bytes(job.mounts[1]) - 6 * MIB) <= 256 * KIB
        assert abs(sum(job.used_bytes()) - shutil.disk_usage(job.mounts[1]).used) <= 256 * KIB
        free(job.mounts[2] / "f")
        assert abs(empty - free_bytes(job.mounts[1])) <= 256 * KIB


@pytest.mark.parametrize("layout", ["auto", "local", "stripe"])
def test_an_unlinked_files_room_comes_back_at_the_last_close_or_death(start_job, start_agent, data_path, layout):
    job = start_job(3, "--layout", layout, *data_path)

    def on_disk():
        return sum(path.lstat().st_blocks * 512 for store in job.stores for path in store.rglob("*"))

    empty = on_disk()
    (job.mounts[0] / "f").write_bytes(noise(6 * MIB))
    closer, victim = start_agent(job.mounts[0] / "f"), start_agent(job.mounts[1] / "f")
    os.unlink(job.mounts[2] / "f")
    closer.do("os.close(fd)")
    assert sum(job.used_bytes()) >= 6 * MIB
    assert victim.do("os.pread(fd, 9, 5 << 20)") == noise(6 * MIB)[5 * MIB:][:9]
    victim.kill()
    wait_until(lambda: sum(job.used_bytes()) < MIB, "status shows the room as free")
    assert on_disk() < empty + MIB


@pytest.mark.root("to mount small disks")
def test_disks_that_really_fill_up_spill_and_then_give_enospc(make_cluster, start_job, data_path):
    cluster = make_cluster(2)
    for node in cluster.nodes:
        node.run("mount", "-t", "tmpfs", "-o", "size=96m", "none", node.mkdir(cluster.disk / "store"))
    job = start_job(cluster, *data_path)
    mounts = [node.path(job.mounts[0]) for node in cluster.nodes]
    assert shutil.disk_usage(mounts[1]).total <= 192 * MIB
    room, block = free_bytes(mounts[1]), noise(MIB)
    with opened(mounts[0] / "f") as fd:
        count = next(count for count in range(200) if error_of(os.write, fd, block))
        assert error_of(os.write, fd, block) == "ENOSPC"
    size = (mounts[1] / "f").stat().st_size
    assert max(room - 8 * MIB, 96 * MIB) < size <= count * MIB
    with open(mounts[1] / "f", "rb") as file:
        assert all(block.startswith(piece) for piece in iter(lambda: file.read(MIB), b""))
    os.unlink(mounts[1] / "f")
    (mounts[0] / "again").write_bytes(block * 8)
    assert_everywhere(mounts, "again", block * 8)


@pytest.mark.medium
def test_df_on_one_node_of_a_large_job_is_exact(start_job):
    job = start_job(17, "--capacity", "8M")
    before = os.statvfs(job.mounts[5])
    (job.mounts[9] / "f").write_bytes(noise(2 * MIB))
    assert (before.f_bfree - os.statvfs(job.mounts[5]).f_bfree) * before.f_frsize >= 2 * MIB
