"""--backing when the node that has cached a file is lost, and what a lost job has left in the directory."""

import errno
import os

import pytest
from harness.backing import flush
from harness.faults import SHORT, once_back, resume
from harness.staging import kill

from harness import signals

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


def test_a_changed_file_is_not_read_from_the_directory_nor_is_one_changed_under_a_silent_reader(start_job, home):
    job = cached_on_node_2(start_job, home, "changed", "held")
    with open(job.mounts[2] / "changed", "r+b", buffering=0) as changed, open(job.mounts[2] / "held", "r+b") as held:
        changed.write(b"new")
        with signals.stopped(job.pids[2]):
            assert (job.mounts[1] / "held").read_bytes() == DATA
            for action in (job.mounts[1] / "changed").read_bytes, lambda: os.truncate(job.mounts[1] / "held", 0):
                with pytest.raises(OSError) as caught:
                    action()
                assert caught.value.errno == errno.EIO
        assert once_back(os.pread, held.fileno(), MIB, 0) == DATA[:MIB]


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
