"""Bad input and failing file systems: a clear error, status 1, the rest copied, and nothing lost or left behind."""

import errno
import os
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness.disks import Ext4
from harness.files import KIB, MIB, assert_same, meanwhile, opened
from harness.host import HERE, run, stagectl, wait_until
from harness.namespaces import Namespace
from harness.staging import (PIECE, big, causes, describe, progress, stage, start, temps, texts, wait_for_bytes,
                             worker_of, write)


def test_the_order_is_write_flush_rename_flush(pfs, bb):
    write(bb, {"d/large": big(PIECE + MIB), **{f"d/{number}": "x" for number in range(50)}})
    pfs.start_log()
    stage("out", bb, pfs.path / "new/top")
    log = [entry[1:] for entry in pfs.log()]
    renames = [(at, entry) for at, entry in enumerate(log) if entry[0] == "rename"]
    assert len(renames) == 51
    for at, (_, temp, name) in renames:
        assert [entry[0] for entry in log[:at] if entry[1] == temp][-1] == "fsync"
        assert ("fsyncdir", os.path.dirname(name)) in log[at:]
    for made in ("/new", "/new/top", "/new/top/d"):
        assert ("fsyncdir", os.path.dirname(made)) in log[log.index(("mkdir", made)):renames[0][0]]


def without_conflicts(described):
    return {name: entry for name, entry in described.items() if ".conflict-" not in name}


@pytest.mark.parametrize("fault, code", [("create", errno.EDQUOT), ("write", errno.EDQUOT), ("fsync", errno.ENOSPC),
                                         ("close", errno.EDQUOT), ("close", errno.EIO), ("rename", errno.EXDEV),
                                         ("fsyncdir", errno.EIO)])
def test_an_error_at_any_step_fails_the_file_and_keeps_both_ends(pfs, bb, fault, code):
    write(pfs.backing, {"small": "old", "large": "old"})
    wanted = describe(write(bb, {"small": "new", "large": big(3 * MIB)}))
    pfs.set(**{fault: code})
    result = stage("out", "--remove", bb, pfs.path, status=1)
    assert causes(result)["small"] == causes(result)["large"] == os.strerror(code)
    assert describe(bb) == wanted and not temps(pfs.backing)
    if fault != "fsyncdir":
        assert texts(pfs.backing) == {"small": "old", "large": "old"}
    pfs.clear()
    result = stage("out", bb, pfs.path)
    assert result["files"] + result["unchanged"] == 2
    assert [path.read_text() for path in pfs.backing.glob("*.conflict-*")] == ["old", "old"]
    assert without_conflicts(describe(pfs.backing)) == wanted


def test_verify_finds_what_the_target_spoils(pfs, bb):
    write(bb, {"small": "abc", "large": big(3 * MIB)})
    pfs.set(corrupt=1)
    result = stage("out", "--verify", "--remove", bb, pfs.path, status=1)
    assert causes(result) == dict.fromkeys(["small", "large"], "The copy differs from what was written")
    assert not os.listdir(pfs.backing)
    stage("out", bb, pfs.path)
    pfs.clear()
    assert stage("out", "--verify", bb, pfs.path)["files"] == 2
    assert describe(pfs.backing) == describe(bb)


def test_a_target_that_keeps_little_gets_one_warning_for_each_thing(pfs, bb):
    write(bb, {f"{top}/{name}": name for top in "abc" for name in "xy"})
    for top in "abc":
        (bb / top / "link").symlink_to("x")
        os.link(bb / top / "y", bb / top / "twin")
        os.setxattr(bb / top / "x", "user.a", b"b")
        (bb / top / "x").chmod(0o400)
    pfs.set(symlink=errno.EPERM, link=errno.EPERM, setxattr=errno.EOPNOTSUPP, chmod=errno.EPERM)
    result = stage("out", "--remove", bb, pfs.path)
    assert sorted(warning.split(" cannot keep ")[1].split(",")[0] for warning in result["warnings"]) == [
        "extended attributes", "hard links", "modes", "symbolic links"]
    assert len(texts(pfs.backing)) == 9 and [path.name for path in bb.glob("*/*")] == ["link"] * 3


def test_a_full_target(tmpfs, bb):
    target = write(tmpfs("size=2M"), {"large": "old"})
    write(bb, {"large": big(3 * MIB)})
    result = stage("out", "--remove", bb, target, status=1)
    assert causes(result) == {"large": "No space left on device"} and "free space" in result["errors"][0]["message"]
    assert texts(target) == {"large": "old"} and (bb / "large").exists()


def test_a_read_only_target_gets_one_message(tmpfs, bb):
    write(bb, {"a": "a", "d/b": "b"})
    assert causes(stage("out", bb, tmpfs("ro") / "out", status=1)) == {bb.name: "Read-only file system"}


def test_atomic_replaces_all_or_nothing(scratch, bb):
    write(bb, {f"{number % 3}/{number}": "new" for number in range(60)})
    target = write(scratch / "out", {**dict.fromkeys(texts(bb), "old"), "2/blocked/x": "x"})
    write(bb, {"2/blocked": "new"})
    before = texts(target)
    result = stage("out", "--atomic", "--remove", bb, target, status=1)
    assert causes(result) == {"blocked": "Is a directory"} and (result["files"], result["failed"]) == (0, 1)
    assert texts(target) == before and len(texts(bb)) == 61
    (bb / "2/blocked").unlink()
    stage("out", "--atomic", "--remove", "--overwrite", bb, target)
    assert texts(target) == {**dict.fromkeys(before, "new"), "2/blocked/x": "x"} and not texts(bb)


def test_unreadable_sources_are_named_and_the_rest_is_copied(start_job, plain_user):
    job = start_job(2, host=plain_user)
    plain_user.run("sh", "-ec", "mkdir -p in/shut; cd in; echo >good; echo >bad; truncate -s 2M large; "
                   "chmod 0 bad large shut", cwd=plain_user.home)
    result = stage("in", plain_user.home / "in", job.mounts[0], host=plain_user, status=1)
    assert causes(result) == dict.fromkeys(["bad", "large", "shut"], "Permission denied")
    assert plain_user.run("ls", "-A", job.mounts[0]).stdout == "good\n"
    plain_user.run("chmod", "700", plain_user.home / "in/shut")


@pytest.mark.parametrize("direction", ["in", "out"])
def test_a_missing_source_makes_nothing(scratch, bb, direction):
    here, there = (scratch, bb) if direction == "in" else (bb, scratch)
    done = stagectl(direction, here / "missing", there / "a/b", status=1)
    assert done.stderr.count("\n") == 1 and f"{here}/missing to {there}/a/b: No such file" in done.stderr
    assert not os.listdir(there)


@pytest.mark.parametrize("direction", ["in", "out"])
def test_a_source_that_vanishes(pfs, bb, direction):
    here, there = (pfs.path, bb) if direction == "in" else (bb, pfs.path)
    source = write(pfs.backing if direction == "in" else bb, {"going": big(4 * MIB)})
    number = pfs.start_and_hang(direction, here, there)
    (source / "going").unlink()
    pfs.clear()
    assert "going: No such file" in stagectl("wait", "--mount", bb, number, status=1).stderr
    assert not os.listdir(there)


@pytest.mark.parametrize("direction, size", [("in", 100), ("in", 4 * MIB), ("out", 4 * MIB)])
def test_a_source_that_changes_once_is_copied_again(pfs, bb, direction, size):
    here, there = (pfs.path, bb) if direction == "in" else (bb, pfs.path)
    source = write(pfs.backing if direction == "in" else bb, {"file": big(size)})
    number = pfs.start_and_hang(direction, here, there)
    with opened(source / "file") as fd:
        os.pwrite(fd, b"once", 0)
    pfs.clear()
    stagectl("wait", "--mount", bb, number)
    assert_same((there / "file").read_bytes(), b"once" + big(size)[4:])


@pytest.mark.parametrize("direction", ["in", "out"])
def test_a_source_that_changes_is_tried_three_times(scratch, bb, direction):
    here, there = (scratch, bb) if direction == "in" else (bb, scratch)
    write(here, {"file": big(2 * MIB)})
    write(there, {"file": "old"})
    with opened(here / "file") as fd, meanwhile(lambda: os.pwrite(fd, os.urandom(8), 0)):
        result = stage(direction, "--bwlimit", "10M", here, there, status=1)
    assert causes(result) == {"file": "It kept changing, in 3 tries"} and result["bytes"] <= 6 * MIB
    assert texts(there) == {"file": "old"}


@pytest.mark.parametrize("direction", ["in", "out"])
def test_a_file_where_a_directory_is_needed_and_the_reverse(scratch, bb, direction):
    here, there = (scratch, bb) if direction == "in" else (bb, scratch)
    write(here, {"dir/a": "a", "dir/b": "b", "file": "f", "fifo": "f", "fine": "fine"})
    os.mkfifo(write(there, {"dir": "in the way", "file/kept": "kept"}) / "fifo")
    assert causes(stage(direction, here, there, status=1)) == {
        "dir": "Not a directory", "file": "Is a directory", "fifo": "The target is a device, a socket or a FIFO"}
    assert texts(there) == {"dir": "in the way", "file/kept": "kept", "fine": "fine"}
    assert "not a directory" in stagectl(direction, here / "dir", there / "dir/below/it", status=1).stderr.lower()


def test_paths_that_cannot_be_meant_are_refused(scratch, trio, bb):
    write(scratch, {"x/a": "1", "y/a": "2"})
    write(bb, {"d/f": "f"})
    (scratch / "loop").symlink_to("loop")
    for words, message in [
        (["out", bb / "d", bb / "d/again"], "into itself"),
        (["in", trio.directory, bb], "into itself"),
        (["in", scratch / "x", scratch / "z"], "neither"),
        (["in", bb / "d", scratch / "z"], "did you mean 'stagectl out'"),
        (["in", scratch / "x/a", scratch / "y/a", bb], "would both be copied to"),
        (["in", scratch / "loop", bb], "Too many levels of symbolic links"),
        (["in", "--place", "node:3", scratch / "x", bb], "numbered 0 to 2"),
        (["in", "--manifest", scratch / "none"], "cannot read the manifest"),
        (["out", bb / "d", next(trio.stores[1].iterdir()) / "results"], "store"),
    ]:
        errors = stagectl(*words, status=1).stderr
        assert message in errors and errors.count("\n") == 1
    manifest = f"{scratch}/x {bb}/t\n{scratch}/x/a {bb}/t.1\n{scratch}/y/a {bb}/t/a\n"
    assert "lines 1 and 3" in stagectl("in", "--manifest", "-", input=manifest, status=1).stderr
    assert texts(bb) == {"d/f": "f"} and not (scratch / "z").exists()


def test_the_jobs_own_mounts_and_stores_are_skipped(scratch, start_job):
    job = start_job(2)
    write(job.stores[0], {"beside": "x"})
    result = stage("in", job.stores[0], job.mounts[0] / "a")
    assert texts(job.mounts[0]) == {"a/beside": "x"} and "stores: skipped" in result["warnings"][0]
    (job.stores[0] / "beside").unlink()
    (write(scratch / "in", {"file": "y"}) / "link").symlink_to(job.mounts[1])
    assert "StageFS mount: skipped" in stage("in", "--dereference", scratch / "in", job.mounts[0] / "b")["warnings"][0]
    write(job.mounts[0], {"c/m1/file": "z"})
    result = stage("out", job.mounts[0] / "c", job.directory, status=1)
    assert causes(result) == {"m1": "A StageFS mount or store is in the way"}


@pytest.mark.parametrize("direction", ["in", "out"])
def test_links_below_the_target_are_replaced_and_never_followed(scratch, bb, direction):
    here, there = (scratch / "d", bb) if direction == "in" else (bb, scratch / "d")
    victim = write(scratch / "victim", {"file": "precious"})
    write(here, {"dir/file": "new", "small": "new", "large": big(2 * MIB)})
    there.mkdir(exist_ok=True)
    for name, target in {"dir": victim, "small": victim / "file", "large": victim / "file"}.items():
        (there / name).symlink_to(target)
    stage(direction, here, there)
    assert without_conflicts(describe(there)) == describe(here) and texts(victim) == {"file": "precious"}


@pytest.mark.parametrize("direction", ["in", "out"])
def test_link_loops_end(scratch, bb, direction):
    here, there = (scratch, bb) if direction == "in" else (bb, scratch)
    write(here, {"d/file": "x"})
    for name, target in {"d/up": "..", "ping": "pong", "pong": "ping", "dangling": "none"}.items():
        (here / name).symlink_to(target)
    assert causes(stage(direction, "--dereference", here, there, status=1), "target") == {
        **dict.fromkeys(["up", "ping", "pong"], os.strerror(errno.ELOOP)), "dangling": os.strerror(errno.ENOENT)}
    assert texts(there) == {"d/file": "x"}


def test_a_link_to_a_tree_that_holds_the_target_ends(scratch, bb):
    (bb / "all").symlink_to(scratch)
    result = stage("out", "--dereference", bb, scratch / "out", status=1)
    assert set(causes(result).values()) == {os.strerror(errno.ELOOP)}


def test_a_stage_in_larger_than_the_job(scratch, start_job):
    job = start_job(2, "--capacity", "4M")
    write(scratch / "in", {"large": big(PIECE + MIB)})
    with open(scratch / "in/huge", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, 128 * MIB)
    result = stage("in", scratch / "in", job.mounts[0], status=1)
    assert causes(result) == {"large": "No space left on device", "huge": "No space left in the job's stores"}
    assert not os.listdir(job.mounts[0])
    wait_until(lambda: sum(job.used_bytes()) == 0, "the space is back")


@contextmanager
def descent(top, levels, make=False):
    """A short name for a directory that lies so many names of 250 bytes below `top`."""
    fd = os.open(top, os.O_RDONLY)
    try:
        for _ in range(levels):
            if make:
                os.mkdir("d" * 250, dir_fd=fd)
            above, fd = fd, os.open("d" * 250, os.O_RDONLY, dir_fd=fd)
            os.close(above)
        yield Path(f"/proc/self/fd/{fd}")
    finally:
        os.close(fd)


@pytest.mark.medium
def test_paths_longer_than_path_max(scratch, start_job):
    """So many long paths also overflow the memory in which directories wait for their times."""
    bb = start_job(1).mounts[0]
    (scratch / "in").mkdir()
    with descent(scratch / "in", 120, make=True) as deep:
        write(deep, {"top/large": big(2 * MIB), **{f"top/{number}/small": "deep" for number in range(100)}})
        wanted = describe(deep / "top")
        with descent(deep, 15, make=True):
            pass
    assert [*causes(stage("in", scratch / "in", bb, status=1)).values()] == [
        "The path has more than 32768 bytes, or 4096 levels"]
    stage("out", "--verify", bb, scratch / "to")
    with descent(scratch / "to", 120) as deep:
        assert describe(deep / "top") == wanted


@pytest.mark.slow
def test_a_disk_that_fails_under_a_flush_of_many_files(scratch, tmpfs, cleanup, bb):
    """The file system thinks that it has room, so the error comes only when the pages are written."""
    image, target = tmpfs("size=8M") / "image", scratch / "disk"
    target.mkdir()
    run("truncate", "--size=64M", image)
    run("mkfs.ext4", "-q", image)
    run("mount", "-o", "loop", image, target)
    cleanup.callback(run, "umount", "--lazy", target)
    write(bb, {str(number): big(256 * KIB, number) for number in range(48)})
    result = stage("out", "--remove", bb, target / "out", status=1)
    # After one failed flush, ext4 may refuse other files at an earlier step.
    assert f"to {target}/out/" in result["errors"][0]["message"]
    assert len(os.listdir(bb)) == 48 - result["files"] >= 16


def test_files_get_out_of_a_store_that_is_full(scratch, tmpfs):
    store, mount = tmpfs("size=16M"), scratch / "mount"
    stagectl("up", "--mount", mount, "--store", store)
    try:
        wanted = describe(write(mount / "d", {"large": big(3 * MIB), "small": "x"}))
        assert "No space left" in run("dd", "if=/dev/zero", f"of={store}/filler", "bs=64K", status=1).stderr
        assert stage("out", "--remove", mount / "d", scratch / "out")["removed"] == 2
        assert describe(scratch / "out") == wanted
    finally:
        stagectl("down", "--discard", mount)


@pytest.mark.slow
def test_256_descriptors_are_enough(scratch, pfs, start_job):
    class Limited(type(HERE)):
        def command(self, *words, **options):
            return ["prlimit", "--nofile=256:256", *super().command(*words, **options)]

    job = start_job(1, host=Limited())
    assert resource.prlimit(job.pids[0], resource.RLIMIT_NOFILE) == (256, 256)
    files = {f"{number % 40}/{number}": big(MIB + 1) if number < 40 else b"x" for number in range(800)}
    wanted = describe(write(scratch / "in", files))
    stage("in", scratch / "in", job.mounts[0] / "d", host=job.host)
    stage("out", job.mounts[0] / "d", pfs.path / "d", host=job.host)
    assert describe(pfs.backing / "d") == wanted


@pytest.mark.medium
def test_the_worker_holds_no_mount_and_its_death_is_an_error(scratch, start_job):
    job = start_job(1)
    write(job.mounts[0], {"file": big(8 * MIB)})
    number = start("out", "--bwlimit", "3M", job.mounts[0] / "file", scratch / "out")
    wait_for_bytes(job, number, MIB)
    worker = worker_of(job.pids[0])
    assert "/dev/fuse" not in run("ls", "-l", f"/proc/{worker}/fd", status=None).stdout
    os.kill(worker, signal.SIGKILL)
    assert "worker process ended" in stagectl("wait", "--mount", job.mounts[0], status=1).stderr
    assert not temps(scratch) and not (scratch / "out").exists()
    stage("out", job.mounts[0] / "file", scratch / "out")
    wait_until(lambda: not worker_of(job.pids[0]), "the idle worker has gone")


@pytest.mark.slow
def test_a_target_that_hangs_holds_up_neither_the_mount_nor_cancel(pfs, start_job):
    job = start_job(1)
    write(job.mounts[0], {"file": "x"})
    number = pfs.start_and_hang("out", job.mounts[0], pfs.path)
    assert texts(write(job.mounts[0], {"other": "y"})) == {"file": "x", "other": "y"}
    stagectl("cancel", "--mount", job.mounts[0], number)
    assert progress(job, number)["state"] == "cancelled"
    pfs.clear()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["fill", "go_read_only"])
@pytest.mark.root("to mount a loop device")
def test_files_get_out_when_the_store_can_record_nothing(scratch, cleanup, fault):
    host = Namespace()
    cleanup.callback(host.close)
    disk = Ext4(host, scratch / "disk")
    cleanup.callback(disk.close)
    mount = scratch / "mount"
    host.stagectl("up", "--mount", mount, "--store", disk.path)
    cleanup.callback(host.stagectl, "down", "--discard", "--force", mount, status=None)
    top = write(host.path(mount) / "d", {"large": big(PIECE + MIB), **{f"sub/{number}": "x" for number in range(500)}})
    os.link(top / "sub/0", top / "twin")
    wanted = describe(top)
    getattr(disk, fault)()
    stage("out", mount / "missing", scratch / "none", host=host, status=1)
    number = start("out", mount / "d", scratch / "out", host=host)
    host.stagectl("wait", "--mount", mount, number)
    assert describe(scratch / "out") == wanted
    assert stage("out", "--remove", mount / "d", scratch / "out", host=host)["unchanged"] == 502
    assert "missing was not staged out" in host.stagectl("down", mount, status=1).stderr
