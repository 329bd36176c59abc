"""Every node sees a change in the times at once, and times are in the order of the changes."""

import os
import platform
import shutil
import time
from contextlib import ExitStack

import pytest

from harness.files import CHUNK, noise, opened, together
from harness.host import run

LONG_AGO = 10**18
ROLES = pytest.mark.parametrize("changer, viewer", [(0, 1), (1, 0), (1, 2)])
# Before that, a store file's time is known only to a tick or two.
HAS_EXACT_TIMES = tuple(map(int, platform.release().split(".")[:2])) >= (6, 13)


def times(path):
    info = os.stat(path)
    return info.st_mtime_ns, info.st_ctime_ns


@ROLES
def test_a_write_moves_mtime_everywhere_while_the_file_is_open(dirs, changer, viewer):
    (dirs[0] / "f").write_text("some content")
    with opened(dirs[changer] / "f") as fd:
        for _ in range(3):
            os.utime(dirs[2] / "f", ns=(LONG_AGO, LONG_AGO))
            assert os.fstat(fd).st_mtime_ns == times(dirs[viewer] / "f")[0] == LONG_AGO
            os.write(fd, b"x")
            seen = times(dirs[viewer] / "f")
            assert abs(seen[0] / 1e9 - time.time()) < 60
            assert times(fd) == seen
            time.sleep(0 if HAS_EXACT_TIMES else 0.02)
    assert [times(directory / "f") for directory in dirs] == [seen] * 3


@ROLES
def test_a_directorys_times_follow_its_entries(dirs, changer, viewer):
    here = dirs[changer]
    for _ in range(8):
        for change in (lambda: os.mknod(here / "f"), lambda: os.link(here / "f", here / "g"),
                       lambda: os.rename(here / "g", here / "h"), (here / "h").unlink, (here / "f").unlink):
            before = times(dirs[viewer])
            change()
            after = times(dirs[viewer])
            assert after == times(here) and (after > before or not HAS_EXACT_TIMES)


@ROLES
def test_a_node_that_is_busy_in_a_directory_sees_another_s_change_in_its_times(dirs, changer, viewer):
    for number in range(30):
        os.mknod(dirs[viewer] / f"own{number}")
        os.mknod(dirs[changer] / f"other{number}")
        assert times(dirs[viewer]) == times(dirs[changer])


def test_a_program_starts_from_a_changing_directory_beside_a_mapping(dirs, start_agent):
    """Both make the daemon look at the caller in /proc, which execve() locks for a while."""
    shutil.copy(shutil.which("true"), dirs[0] / "program")
    start_agent(dirs[1] / "mapped").do("os.write(fd, b'x'), (pages := mmap.mmap(fd, 0))[0]")
    for number in range(10):
        os.mknod(dirs[2] / f"f{number}")
        assert run(dirs[1] / "program", status=None).returncode == 0


def test_a_directorys_times_follow_what_is_staged_into_it(start_job, scratch):
    job = start_job(2)
    (scratch / "f").touch()
    before = [times(mount) for mount in job.mounts]
    job.stagectl("in", scratch / "f", job.mounts[0] / "f")
    after = [times(mount) for mount in job.mounts]
    assert after[0] == after[1] > before[0] == before[1]


@pytest.mark.concurrent
def test_tar_finds_a_directory_unchanged_that_all_nodes_have_just_filled(dirs):
    (dirs[0] / "d").mkdir()
    together(lambda node, here: [(here / f"d/{node}.{number}").write_text("x") for number in range(30)], dirs)
    listed = []
    for directory in dirs:
        with opened(directory / "d", os.O_RDONLY) as fd:
            listed.append(times(fd))
    assert listed == [listed[0]] * 3
    (dirs[1] / "d/last").touch()
    run("tar", "-cf", dirs[2] / "all.tar", "-C", dirs[2], "d")


@pytest.mark.parametrize("change", [os.utime, lambda path: path.write_text("new"), lambda path: os.truncate(path, 1)],
                         ids=["touch", "write", "truncate"])
@pytest.mark.parametrize("node", [0, 1])
def test_an_open_output_is_dated_between_the_changes_around_it(dirs, node, change):
    for name in ("before", "after"):
        (dirs[1] / name).write_text("old")
    with opened(dirs[0] / "output") as fd:
        for _ in range(10):
            change(dirs[node] / "before")
            os.pwrite(fd, b"x", 0)
            os.pwrite(fd, b"y", 0)
            change(dirs[node] / "after")
            before, output, after = (times(dirs[0] / name)[0] for name in ("before", "output", "after"))
            assert before <= output and (output <= after or not HAS_EXACT_TIMES)
            time.sleep(0 if HAS_EXACT_TIMES else 0.02)


def test_blocks_are_counted_while_many_nodes_write(start_job):
    job = start_job(6)
    with ExitStack() as stack:
        for node, mount in enumerate(job.mounts):
            os.pwrite(stack.enter_context(opened(mount / "f")), noise(CHUNK), node * CHUNK)
        assert (job.mounts[3] / "f").stat().st_blocks * 512 >= 6 * CHUNK
