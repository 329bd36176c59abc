"""A device that is really full, of blocks or of inodes, by our doing or another user's."""

import os
import shutil
from functools import partial

import pytest

from harness.disks import Ext4, Tmpfs
from harness.failing_disks import write_durably
from harness.files import MIB, assert_same, error_of, noise, opened
from harness.host import wait_until
from harness.splits import logs
from harness.namespaces import Namespace

pytestmark = pytest.mark.root("to mount disks")

small_tmpfs = partial(Tmpfs, options="size=32m,nr_inodes=200")


def make_names(directory):
    """Makes long names until the database is full too, and returns how many."""
    directory.mkdir()
    for count in range(50_000):
        error = error_of(os.symlink, "x" * 1500, directory / f"{count:0200}")
        if error:
            assert error == "ENOSPC"
            return count
    pytest.fail("a full disk took names without end")


@pytest.mark.parametrize("make_disk", [small_tmpfs, pytest.param(Ext4, marks=pytest.mark.slow)], ids=["tmpfs", "ext4"])
@pytest.mark.parametrize("culprit", ["us", "another user"])
def test_a_full_disk_gives_enospc_and_lets_files_out(make_rig, data_path, make_disk, culprit):
    rig = make_rig(make_disk, "--layout", "local", *data_path)
    rig.write_results()
    if culprit == "another user":
        rig.disk.fill()
    assert error_of(write_durably, rig.mounts[0] / "hog", bytes(80 * MIB)) == "ENOSPC"
    count = make_names(rig.mounts[0] / "names")
    assert len(os.listdir(rig.mounts[1] / "names")) == count
    for mount in rig.mounts:
        with opened(mount / "doomed", os.O_WRONLY | os.O_APPEND) as fd:
            assert error_of(os.write, fd, bytes(MIB)) == "ENOSPC"
    rig.check_removal_and_stage_out()
    shutil.rmtree(rig.mounts[1] / "names")
    (rig.mounts[1] / "hog").unlink()
    rig.disk.unfill()
    rig.check_recovery()


@pytest.mark.slow
def test_a_directory_stays_whole_while_a_node_has_no_room_for_names(make_rig, monkeypatch):
    monkeypatch.setenv("STAGEFS_TEST_SPLIT", "50")
    rig = make_rig(small_tmpfs)
    (rig.mounts[1] / "d").mkdir()
    rig.disk.fill()
    make_names(rig.mounts[0] / "names")
    names = sorted(map(str, range(100)))
    for name in names:
        (rig.mounts[1] / "d" / name).touch()
    refusal = f"directory {(rig.mounts[1] / 'd').stat().st_ino} stays whole for now: No space"
    wait_until(lambda: refusal in logs(rig.job), "the split has been refused")
    assert sorted(os.listdir(rig.mounts[0] / "d")) == names


def test_a_disk_with_no_inode_left_gives_enospc_and_lets_files_out(make_rig, data_path):
    rig = make_rig(small_tmpfs, "--layout", "local", *data_path)
    rig.write_results()
    rig.disk.fill_inodes()
    assert error_of(write_durably, rig.mounts[0] / "new", b"data") == "ENOSPC"
    rig.check_removal_and_stage_out()
    rig.disk.unfill()
    rig.check_recovery()


@pytest.mark.parametrize("fill", ["fill", "fill_inodes"])
@pytest.mark.parametrize("flags", [0, os.O_APPEND], ids=["write", "append"])
def test_data_goes_to_a_node_that_has_room(make_rig, fill, flags):
    rig = make_rig(small_tmpfs)
    (rig.mounts[0] / "early").write_text("so that the node remembers having had room")
    getattr(rig.disk, fill)()
    data = noise(3 * MIB)
    with opened(rig.mounts[0] / "f", os.O_WRONLY | os.O_CREAT | flags) as fd:
        for at in range(0, len(data), MIB // 2):
            assert os.write(fd, data[at:at + MIB // 2]) == MIB // 2
    assert rig.job.where(rig.job.mounts[0] / "f") == {1: len(data)}
    assert_same((rig.mounts[1] / "f").read_bytes(), data)


@pytest.mark.slow
def test_a_stage_out_whose_records_outgrow_a_full_disk_works_and_outlives_the_daemon(make_rig):
    rig = make_rig(partial(Tmpfs, options="size=32m"))
    names = {f"{number:0100}" for number in range(6000)}
    (rig.mounts[0] / "many").mkdir()
    for name in names:
        (rig.mounts[0] / "many" / name).touch()
    rig.disk.fill()
    make_names(rig.mounts[0] / "names")
    for number in range(2):
        rig.job.stagectl("out", rig.job.mounts[0] / "many", rig.target / str(number))
        assert set(os.listdir(rig.target / str(number))) == names
    shutil.rmtree(rig.mounts[0] / "many")
    rig.kill()
    rig.job.up("--resume")
    assert os.listdir(rig.mounts[1]) == ["names"]
    rig.disk.unfill()
    rig.check_recovery()


def test_a_store_in_memory_ends_below_the_jobs_memory_limit(scratch, cleanup, start_job):
    host = Namespace()
    cleanup.callback(host.close)
    for path in "/sys/fs/cgroup", host.mkdir(scratch / "job0"):
        host.run("mount", "-t", "tmpfs", "-o", "size=1G", "none", path)
    groups = host.path("/sys/fs/cgroup")
    (groups / "memory").mkdir()
    for name in "memory.max", "memory/memory.limit_in_bytes":
        (groups / name).write_text(f"{64 * MIB}\n")

    def take(used):
        (groups / "memory.stat").write_text(f"anon {used}\n")
        (groups / "memory/memory.stat").write_text(f"total_rss {used}\n")

    take(16 * MIB)
    job = start_job(1, "--no-passthrough", host=host)
    job.stores = [host.path(job.stores[0])]
    top = host.path(job.mounts[0])
    assert 24 * MIB < shutil.disk_usage(top).free < 48 * MIB
    take(60 * MIB)
    wait_until(lambda: shutil.disk_usage(top).free == 0, "df shows no room")
    assert error_of((top / "f").write_bytes, bytes(32 * MIB)) == "ENOSPC"
    take(60 << 30)
    for name in "memory.max", "memory/memory.limit_in_bytes":
        (groups / "new").write_text(f"{64 << 30}\n")
        (groups / "new").rename(groups / name)
    wait_until(lambda: shutil.disk_usage(top).free > 512 * MIB, "a job that uses most of much memory has room")
