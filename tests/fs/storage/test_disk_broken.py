"""A device that has gone read-only, or gives EIO: ext4 on a loop device."""

import os
from functools import partial

import pytest

from harness import leftovers
from harness.disks import Ext4, evict, set_immutable
from harness.failing_disks import RESULTS, write_durably
from harness.files import MIB, assert_same, error_of, noise, opened
from harness.host import wait_until

pytestmark = pytest.mark.root("to mount disks")

forgiving_ext4 = partial(Ext4, journal=False)


def sync_directory(path):
    with opened(path, os.O_RDONLY) as fd:
        os.fsync(fd)


def test_a_read_only_disk_gives_erofs_and_lets_files_out(make_rig, data_path):
    rig = make_rig(Ext4, *data_path)
    rig.write_results()
    # More files than a node keeps open, so that the results must be opened again.
    for number in range(300):
        (rig.mounts[0] / str(number)).write_text("x")
    rig.disk.flush()
    with opened(rig.mounts[1] / "doomed") as fd:
        rig.disk.go_read_only()
        assert error_of(os.write, fd, b"new") == "EROFS"
        assert error_of(write_durably, rig.mounts[0] / "results/new", b"new") == "EROFS"
        wait_until(lambda: rig.disk_state()["names_in_memory"], "the node has noticed")
        assert error_of(os.mkdir, rig.mounts[1] / "d") == "EROFS"
    assert rig.disk_state()["error"] == "Read-only file system"
    assert "Read-only file system" in rig.job.stagectl("status", rig.job.mounts[0], status=None).stdout
    rig.check_removal_and_stage_out()
    assert [error_of(sync_directory, rig.mounts[1]) for _ in range(2)] == ["EROFS"] * 2
    assert "fails (Read-only file system)" in rig.job.log_tails()


def test_a_disk_that_is_shut_down_gives_eio_and_other_nodes_data_gets_out(make_rig):
    rig = make_rig(Ext4, "--no-passthrough")
    rig.write_results()
    (rig.mounts[1] / "results/elsewhere").write_bytes(noise(MIB))
    rig.disk.flush()
    rig.disk.shut_down()
    assert error_of(write_durably, rig.mounts[0] / "new", b"new") == "EIO"
    assert error_of((rig.mounts[1] / "results/large").read_bytes) == "EIO"
    (rig.mounts[1] / "doomed").unlink()
    done = rig.job.stagectl("out", rig.job.mounts[1] / "results", rig.target, status=1)
    assert all(name in done.stderr for name in RESULTS)
    assert [path.name for path in rig.target.rglob("*") if path.is_file()] == ["elsewhere"]
    assert_same((rig.target / "elsewhere").read_bytes(), noise(MIB))


@pytest.mark.parametrize("killed", [False, True], ids=["running", "killed"])
def test_a_bus_error_in_the_database_loses_no_change(make_rig, killed):
    rig = make_rig(Ext4)
    rig.write_results()
    (rig.mounts[0] / "interrupted").touch()
    database = rig.store / "meta.db"
    set_immutable(database, True)
    (rig.mounts[0] / "interrupted").unlink()
    assert rig.refuges()
    assert error_of(os.mkdir, rig.mounts[0] / "refused") and error_of(sync_directory, rig.mounts[0])
    rig.check_removal_and_stage_out()
    if killed:
        rig.kill()
    set_immutable(database, False)
    if killed:
        rig.job.up("--resume")
    rig.check_recovery()
    rig.job.down("--keep")
    rig.job.up("--resume")
    assert sorted(os.listdir(rig.mounts[1])) == ["later", "results"]
    rig.check_results(rig.mounts[1] / "results")


@pytest.mark.slow
def test_a_store_is_refused_once_its_failed_disk_has_been_mounted_anew(make_rig):
    rig = make_rig(Ext4)
    rig.write_results()
    rig.disk.flush()
    (rig.mounts[0] / "unflushed").write_bytes(noise(MIB))
    rig.disk.shut_down()
    assert error_of(sync_directory, rig.mounts[0]) == "EIO"
    assert rig.refuges()
    rig.kill()
    rig.disk.mount_anew()
    assert "may be damaged" in rig.job.stagectl("up", *rig.job.options, "--resume", status=1).stderr
    rig.job.stagectl("rescue", rig.disk.path, rig.job.stores[1], rig.target, status=1)
    rig.check_results(rig.target / "results")
    assert not (rig.target / "unflushed").exists()
    rig.job.destroy()
    assert not any(path.exists() for path in rig.seen_refuges)


@pytest.mark.medium
def test_what_was_flushed_is_rescued_after_a_power_cut_in_the_first_seconds(make_rig):
    rig = make_rig(Ext4)
    write_durably(rig.mounts[0] / "f", noise(MIB))
    rig.disk.shut_down()
    rig.kill()
    rig.disk.mount_anew()
    rig.job.stagectl("rescue", rig.disk.path, rig.job.stores[1], rig.target, status=None)
    assert_same((rig.target / "f").read_bytes(), noise(MIB))
    rig.job.destroy()


@pytest.mark.medium
@pytest.mark.parametrize("change", ["replaced", "cut"])
def test_flushed_data_is_not_freed_ahead_of_its_records(make_rig, change):
    rig = make_rig(Ext4)
    write_durably(rig.mounts[0] / "f", noise(MIB) * 2)
    if change == "replaced":
        write_durably(rig.mounts[0] / "new", noise(MIB))
        (rig.mounts[0] / "new").rename(rig.mounts[0] / "f")
    else:
        os.truncate(rig.mounts[0] / "f", MIB)
    os.statvfs(rig.mounts[0])
    # This commits the disk's own journal, with the freeing in it.
    write_durably(rig.disk.outside / "unrelated", b"x")
    rig.disk.shut_down()
    rig.kill()
    rig.disk.mount_anew()
    rig.job.stagectl("rescue", rig.disk.path, rig.job.stores[1], rig.target, status=None)
    assert_same((rig.target / "f").read_bytes(), noise(MIB))
    rig.job.destroy()


@pytest.mark.parametrize("kind", ["write", "fsync"])
def test_a_failed_fsync_is_never_a_success_later(make_rig, data_path, kind):
    rig = make_rig(forgiving_ext4, "--layout", "local", *data_path)
    rig.write_results()
    with opened(rig.mounts[0] / "results/large") as fd:
        rig.disk.fail(kind)
        assert error_of(os.fsync, fd) == "EIO"
        rig.check_removal_and_stage_out()
        rig.disk.fail()
        rig.check_recovery()
        assert error_of(os.fsync, fd) == "EIO"
    assert rig.disk_state()["flawed_files"] == 1
    rig.kill()
    rig.job.up("--resume")
    with opened(rig.mounts[1] / "results/large") as fd:
        assert error_of(os.fsync, fd) == "EIO"
    write_durably(rig.mounts[0] / "results/large", RESULTS["large"])
    assert rig.disk_state()["flawed_files"] == 0


def test_data_that_never_reached_the_disk_is_not_read_as_zeros(make_rig, data_path):
    rig = make_rig(forgiving_ext4, *data_path)
    rig.write_results()
    rig.disk.flush()
    (rig.mounts[0] / "results/lost").write_bytes(noise(2 * MIB))
    part = rig.part_of("results/lost")
    rig.disk.fail("write")
    rig.disk.flush()
    rig.disk.fail()
    evict(part)
    assert [error_of((mount / "results/lost").read_bytes) for mount in rig.mounts] == ["EIO"] * 2
    assert "lost" in rig.job.stagectl("out", rig.job.mounts[1] / "results", rig.target, status=1).stderr
    assert not (rig.target / "lost").exists()
    rig.check_results(rig.target)


def test_data_that_cannot_be_read_gives_eio_until_it_can(make_rig, data_path):
    rig = make_rig(forgiving_ext4, *data_path)
    rig.write_results()
    rig.disk.flush()
    evict(rig.part_of("results/large"))
    evict(rig.store / "meta.db", rig.job.pids[0])
    rig.disk.fail("read")
    assert [error_of((mount / "results/large").read_bytes) for mount in rig.mounts] == ["EIO"] * 2
    assert_same((rig.mounts[1] / "results/small").read_bytes(), RESULTS["small"])
    rig.disk.fail()
    rig.check_recovery()
    rig.check_removal_and_stage_out()


@pytest.mark.medium
@pytest.mark.parametrize("first", [os.listdir, lambda path: os.mkdir(path / "new")], ids=["read", "change"])
def test_names_that_cannot_be_read_give_eio_until_they_can(make_rig, first):
    rig = make_rig(forgiving_ext4, locks_pages=False)
    rig.write_results()
    names = {f"{number:0200}" for number in range(200)}
    (rig.mounts[0] / "many").mkdir()
    for name in names:
        (rig.mounts[0] / "many" / name).touch()
    rig.disk.flush()
    evict(rig.store / "meta.db", rig.job.pids[0])
    os.stat(rig.mounts[1] / "many" / min(names))
    rig.disk.fail("read")
    assert error_of(first, rig.mounts[1] / "many") in ("EIO", None)
    assert error_of(os.listdir, rig.mounts[1] / "many") == "EIO"
    assert {error_of(os.stat, rig.mounts[1] / "many" / name) for name in names} <= {"EIO", None}
    assert all(map(leftovers.alive, rig.job.pids)) and rig.disk_state()["error"]
    rig.disk.fail()
    rig.check_recovery()
    assert set(os.listdir(rig.mounts[1] / "many")) - {"new"} == names
    rig.check_removal_and_stage_out()


def test_the_daemon_lives_when_grants_cannot_be_revoked(make_rig):
    rig = make_rig(Ext4, "--no-passthrough")
    rig.job.stagectl("exec", "dd", "if=/dev/zero", f"of={rig.job.mounts[0]}/f", "bs=64k", "count=4",
                     env={"STAGEFS_TEST_PRELOAD_EAGER": "1"})
    set_immutable(rig.store / "epochs", True)
    with opened(rig.mounts[0] / "f") as fd:
        os.ftruncate(fd, 5)
    set_immutable(rig.store / "epochs", False)
    assert (rig.mounts[1] / "f").read_bytes() == bytes(5)


def test_new_chunks_avoid_the_one_disk_of_a_node_that_has_failed(make_rig, scratch):
    rig = make_rig(Ext4, "--no-passthrough")
    rig.job.down()
    (scratch / "first").mkdir()
    rig.job.options = ["--store", scratch / "first", *rig.job.options]
    rig.job.up()
    rig.disk.go_read_only()
    errors = [error_of(write_durably, rig.mounts[0] / str(number), b"data") for number in range(8)]
    assert errors.count("EROFS") == 1 and errors.count(None) == 7
    assert rig.disk_state()["store"].startswith(str(rig.disk.path)) and not rig.disk_state()["names_in_memory"]
