"""O_TMPFILE: a file with no name, which linkat can give one, and which else leaves nothing behind."""

import os
import platform
import stat

import pytest

from harness.files import CHUNK, assert_everywhere, assert_same, error_of, noise, opened
from harness.host import wait_until
from harness.signals import kill

pytestmark = pytest.mark.skipif(tuple(map(int, platform.release().split(".")[:2])) < (6, 1),
                                reason="FUSE has O_TMPFILE from Linux 6.1 on")
UNNAMED = os.O_TMPFILE | os.O_RDWR
DATA = noise(CHUNK + 5)


def give_name(fd, path):
    # Only with a directory's descriptor does Python call linkat, which can follow the link.
    os.link(f"/proc/self/fd/{fd}", path, src_dir_fd=fd)


@pytest.mark.parametrize("node", [0, 1])
def test_it_has_no_name_until_it_is_linked(dirs, node):
    (dirs[2] / "other").mkdir()
    (dirs[2] / "other/taken").touch()
    with opened(dirs[node], UNNAMED, 0o666) as fd:
        os.write(fd, DATA[:-5])
        os.fsync(fd)
        assert (os.fstat(fd).st_mode, os.fstat(fd).st_nlink) == (stat.S_IFREG | 0o644, 0)
        assert os.listdir(dirs[2]) == ["other"]
        assert error_of(give_name, fd, dirs[node] / "other/taken") == "EEXIST"
        give_name(fd, dirs[node] / "other/f")
        os.write(fd, DATA[-5:])
        os.fsync(fd)
        assert os.fstat(fd).st_nlink == 1
    os.statvfs(dirs[0])  # frees whatever counts as removed
    assert_everywhere(dirs, "other/f", DATA)


def test_it_cannot_be_linked_with_o_excl_nor_after_it_lost_its_name(dirs):
    with opened(dirs[1], UNNAMED | os.O_EXCL) as fd:
        assert error_of(give_name, fd, dirs[1] / "f") == "ENOENT"
    with opened(dirs[1], UNNAMED) as fd:
        give_name(fd, dirs[1] / "f")
        os.unlink(dirs[2] / "f")
        assert error_of(give_name, fd, dirs[1] / "g") == "ENOENT"
    assert os.listdir(dirs[0]) == []


def test_it_does_not_keep_its_directory_from_being_removed(dirs):
    (dirs[0] / "d").mkdir()
    with opened(dirs[1] / "d", UNNAMED) as fd:
        os.write(fd, DATA)
        (dirs[2] / "d").rmdir()
        give_name(fd, dirs[1] / "f")
    assert_everywhere(dirs, "f", DATA)


def test_only_a_linked_one_is_written_back(start_job, home):
    job = start_job(2, "--backing", home)
    with opened(job.mounts[1], UNNAMED) as kept, opened(job.mounts[1], UNNAMED) as dropped:
        for fd in (kept, dropped):
            os.write(fd, DATA)
        job.stagectl("flush", job.mounts[0])
        assert os.listdir(home) == []
        give_name(kept, job.mounts[1] / "f")
    job.down()
    assert os.listdir(home) == ["f"]
    assert_same((home / "f").read_bytes(), DATA)


@pytest.mark.slow
@pytest.mark.parametrize("point, named", [("prepare-begun", False), ("change-prepared", False),
                                          ("change-decided", True), ("finish-recorded", True)])
def test_a_crash_leaves_it_named_and_whole_or_gone(start_job, monkeypatch, point, named):
    job = start_job(2, "--timeout", "1s", "--no-passthrough")
    kill(job.pids[1])
    with monkeypatch.context() as patch:
        patch.setenv("STAGEFS_TEST_CRASH", point)
        job.up("--resume")
    fd = os.open(job.mounts[1], UNNAMED)
    os.write(fd, DATA)
    assert error_of(give_name, fd, job.mounts[1] / "f")
    error_of(os.close, fd)
    job.up("--resume")
    wait_until(lambda: os.statvfs(job.mounts[0]) and (sum(job.used_bytes()) >= CHUNK) == named, "the space is right")
    assert os.listdir(job.mounts[0]) == ["f"] * named
    if named:
        assert_everywhere(job.mounts, "f", DATA)
