"""--backing when the node that has cached a file is lost, and what a lost job has left in the directory."""

import os
from contextlib import suppress

import pytest
from harness.agent import Agent
from harness.backing import flush
from harness.faults import SHORT, once_back, resume
from harness.files import error_of
from harness.host import wait_until
from harness.preload import LIBRARY
from harness.second_copy import COPIES
from harness.staging import kill

from harness import lost_node, signals

MIB = 1 << 20
DATA = os.urandom(3 * MIB + 5)


def cached_on_node_2(start_job, home, *names):
    for name in names:
        (home / name).write_bytes(DATA)
    job = start_job(3, "--backing", home, *SHORT)
    for name in names:
        assert (job.mounts[2] / name).read_bytes() == DATA
        assert list(job.where(job.mounts[0] / name)) == [2]
    return job


@pytest.mark.medium
def test_files_are_read_and_changed_without_the_node_and_its_old_bytes_never_return(start_job, home, scratch):
    job = cached_on_node_2(start_job, home, "read", "patched", "replaced", "appended")
    here, back = job.mounts[0], job.mounts[2]
    patched = DATA[:MIB] + b"new" + DATA[MIB + 3:]
    # Such a descriptor bypasses the kernel's cache, and keeps its node's map of the file.
    with open(job.mounts[1] / "patched", "r+b", buffering=0) as early:
        assert os.pread(early.fileno(), 1, MIB + 9) == DATA[MIB + 9:][:1]
        kill(job, 2)
        with open(here / "read", "rb") as file:
            assert os.lseek(file.fileno(), 0, os.SEEK_DATA) == 0 and file.read() == DATA
            os.fsync(file.fileno())
        job.stagectl("out", here / "read", scratch / "copy")
        assert (scratch / "copy").read_bytes() == DATA

        with open(here / "patched", "r+b") as file:
            os.pwrite(file.fileno(), b"new", MIB)
        (here / "replaced").write_text("short")
        with open(here / "appended", "ab") as file:
            file.write(b"more")
        expected = {"read": DATA, "patched": patched, "replaced": b"short", "appended": DATA + b"more"}
        assert {name: (here / name).read_bytes() for name in expected} == expected

        resume(job)
        assert once_back(os.pread, early.fileno(), 3, MIB) == b"new"
    with open(back / "replaced", "r+b") as file:
        os.pwrite(file.fileno(), b"far", 2 * MIB + 9)
    expected["replaced"] = b"short".ljust(2 * MIB + 9, b"\0") + b"far"
    flush(job)
    for top in back, home:
        assert {name: (top / name).read_bytes() for name in expected} == expected


@pytest.mark.medium
def test_a_silent_node_holds_up_no_change_and_its_readers_see_it(start_job, home, cleanup):
    job = cached_on_node_2(start_job, home, "changed", "held")
    lost_node.settle(job)
    readers = [Agent(env={**os.environ, "LD_PRELOAD": library}) for library in ("", str(LIBRARY))]
    for reader in readers:
        cleanup.callback(reader.kill)
        assert reader.do("fd = os.open(path, os.O_RDWR)\nos.pread(fd, 3, 0)",
                         path=str(job.mounts[2] / "held")) == DATA[:3]
    with open(job.mounts[2] / "changed", "r+b", buffering=0) as changed:
        changed.write(b"new")
        with signals.stopped(job.pids[2]):
            assert (job.mounts[1] / "held").read_bytes() == DATA
            assert error_of((job.mounts[1] / "changed").read_bytes) == "EIO"
            with open(job.mounts[1] / "held", "r+b") as held:
                held.write(b"new")
            for reader in readers:
                reader.begin("os.pread(fd, 3, 0)")
                assert reader.is_waiting()
        for reader in readers:
            with suppress(OSError):
                assert reader.finish() == b"new"
            assert once_back(reader.do, "os.pread(fd, 4, 0)") == b"new" + DATA[3:4]


@pytest.mark.medium
def test_what_someone_else_has_changed_is_read_without_the_node(start_job, home):
    job = cached_on_node_2(start_job, home, "file")
    lost_node.settle(job)
    kill(job, 2)
    (home / "file").write_bytes(b"new")
    wait_until(lambda: once_back((job.mounts[0] / "file").read_bytes) == b"new", "the change shows")


@pytest.mark.medium
def test_a_rebuilt_home_writes_anew_what_it_had_cached_itself(start_job, home):
    (home / "replaced").write_bytes(DATA)
    (home / "extended").write_bytes(DATA)
    job = start_job(3, "--backing", home, *COPIES, *SHORT)
    top = job.mounts[0]
    assert (top / "replaced").read_bytes() == (top / "extended").read_bytes() == DATA
    lost_node.settle(job)
    lost_node.lose(job, 0)
    lost_node.rebuild(job)
    once_back((top / "replaced").write_bytes, b"short")
    with open(top / "extended", "r+b") as file:
        os.pwrite(file.fileno(), b"far", 5 * MIB + 9)
    assert (top / "replaced").read_bytes() == b"short"
    assert (top / "extended").read_bytes() == DATA.ljust(5 * MIB + 9, b"\0") + b"far"


def test_another_jobs_temporary_files_are_named_and_left_alone(start_job, home):
    deep = home.joinpath(*["d"] * 260)
    deep.mkdir(parents=True)
    left = [home / "d/d/.stagefs-0123abcd-0123456789abcdef.tmp", home / ".stagefs-0123abcd-11-0.kept",
            deep / ".stagefs-0123abcd-fedcba9876543210.tmp"]
    passing = deep / ".stagefs-0123abcd-0000000000000000.tmp"
    for path in *left, passing, home / ".stagefs-notes":
        path.write_text("only copy")
    job = start_job(1, "--backing", home)
    assert os.listdir(job.mounts[0] / deep.relative_to(home)) == []
    passing.unlink()
    said = job.down().stderr
    assert said.count("another job's temporary file") == len(left)
    assert all(str(path) in said and path.read_text() == "only copy" for path in left)
