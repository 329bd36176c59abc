"""Once a call has returned on one node, every later call on any node sees it. Each test warms the caches first."""

import os
import stat
import time
from contextlib import ExitStack
from itertools import permutations

import pytest

from harness.files import CHUNK, KIB, assert_everywhere, assert_same, error_of, noise, opened

# Node 0 makes the directory and the file. So the change comes from home, goes to home, or passes it by.
ROLES = pytest.mark.parametrize("writer, reader", [(0, 1), (1, 0), (1, 2)])


@ROLES
@pytest.mark.parametrize("reader_opens", ["first", "second"])
def test_an_open_descriptor_sees_overwrites_growth_and_truncation(dirs, writer, reader, reader_opens):
    wanted = bytearray(noise(CHUNK + 9000))
    (dirs[0] / "f").write_bytes(wanted)
    with ExitStack() as stack:
        opens = [(reader, os.O_RDONLY), (writer, os.O_RDWR)][::1 if reader_opens == "first" else -1]
        fds = {node: stack.enter_context(opened(dirs[node] / "f", flags)) for node, flags in opens}

        def check():
            assert_same(os.pread(fds[reader], 4 * CHUNK, 0), wanted)
            assert os.fstat(fds[reader]).st_size == os.lseek(fds[reader], 0, os.SEEK_END) == len(wanted)

        check()
        for offset, length in [(5, 3), (CHUNK - 2, 4), (CHUNK + 8990, 50), (2 * CHUNK + 7, 1), (0, 64 * KIB)]:
            data = noise(length, offset + 1)
            os.pwrite(fds[writer], data, offset)
            wanted.extend(bytes(max(0, offset - len(wanted))))
            wanted[offset:offset + length] = data
            check()
        for size in (CHUNK + 1, 100, 2 * CHUNK, 0, 10):
            os.ftruncate(fds[writer], size)
            wanted = wanted[:size].ljust(size, b"\0")
            check()


@ROLES
def test_a_reader_at_the_end_gets_what_is_added(dirs, writer, reader):
    (dirs[0] / "log").touch()
    with opened(dirs[reader] / "log", os.O_RDONLY) as tail, opened(dirs[writer] / "log", os.O_WRONLY) as out:
        for number in range(20):
            assert os.read(tail, 100) == b""
            os.write(out, b"line %d\n" % number)
            assert os.read(tail, 100) == b"line %d\n" % number


@ROLES
def test_a_hole_that_was_read_shows_the_data_that_fills_it(dirs, writer, reader):
    with opened(dirs[0] / "f") as fd:
        os.ftruncate(fd, 3 * CHUNK)
    with opened(dirs[reader] / "f", os.O_RDONLY) as source:
        assert os.pread(source, 4, CHUNK + 5) == bytes(4)
        with opened(dirs[writer] / "f") as target:
            for offset in (CHUNK + 5, 2 * CHUNK + 5, 5):
                assert os.pread(source, 4, offset) == bytes(4)
                os.pwrite(target, b"data", offset)
                assert os.pread(source, 4, offset) == b"data"


def test_stat_shows_the_size_of_a_file_that_all_nodes_are_extending(dirs):
    with ExitStack() as stack:
        fds = [stack.enter_context(opened(directory / "f")) for directory in dirs]
        for step in range(15):
            size = step * 300 * KIB + 1
            os.pwrite(fds[step % 3], b"x", size - 1)
            assert [(directory / "f").stat().st_size for directory in dirs] == [size] * 3
            assert [os.fstat(fd).st_size for fd in fds] == [size] * 3


def test_nodes_take_turns_on_the_same_bytes(dirs):
    with ExitStack() as stack:
        fds = [stack.enter_context(opened(directory / "f")) for directory in dirs]
        for turn, (writer, reader) in enumerate(list(permutations(fds, 2)) * 5):
            os.pwrite(writer, b"%08d" % turn, CHUNK - 4)
            assert os.pread(reader, 100, CHUNK - 4) == b"%08d" % turn


@ROLES
def test_a_rewrite_that_keeps_size_and_time_is_seen(dirs, writer, reader):
    (dirs[0] / "f").touch()
    for version in range(4):
        (dirs[writer] / "f").write_bytes(noise(20 * KIB, version))
        os.utime(dirs[writer] / "f", ns=(10**18, 10**18))
        assert_same((dirs[reader] / "f").read_bytes(), noise(20 * KIB, version))


@pytest.mark.parametrize("how", ["truncate", "O_TRUNC"])
def test_a_writer_goes_on_after_another_node_truncates(dirs, how):
    with opened(dirs[0] / "f") as first, opened(dirs[1] / "f") as second:
        os.write(first, noise(2 * CHUNK))
        os.pwrite(second, noise(CHUNK), 2 * CHUNK)
        if how == "truncate":
            os.truncate(dirs[2] / "f", 0)
        else:
            os.close(os.open(dirs[2] / "f", os.O_WRONLY | os.O_TRUNC))
        assert os.fstat(first).st_size == os.fstat(second).st_size == 0
        os.pwrite(second, b"b", 2 * CHUNK + 9)
        os.pwrite(first, b"a", 7)
        assert_everywhere(dirs, "f", bytes(7) + b"a" + bytes(2 * CHUNK + 1) + b"b")


MAKERS = {
    "file": (lambda path: path.touch(), os.unlink, stat.S_IFREG),
    "directory": (os.mkdir, os.rmdir, stat.S_IFDIR),
    "symlink": (lambda path: path.symlink_to("nowhere"), os.unlink, stat.S_IFLNK),
    "fifo": (os.mkfifo, os.unlink, stat.S_IFIFO),
}


@ROLES
def test_one_name_comes_and_goes_as_every_type(dirs, writer, reader):
    for make, remove, kind in [*MAKERS.values()] * 2:
        assert error_of(os.lstat, dirs[reader] / "x") == "ENOENT"
        assert os.listdir(dirs[reader]) == []
        make(dirs[writer] / "x")
        assert stat.S_IFMT(os.lstat(dirs[reader] / "x").st_mode) == kind
        assert os.listdir(dirs[reader]) == ["x"]
        remove(dirs[writer] / "x")


@ROLES
def test_a_name_that_another_node_removed_can_be_made_at_once(dirs, writer, reader):
    for make, remove, _ in MAKERS.values():
        for _ in range(2):
            make(dirs[reader] / "x")
            os.lstat(dirs[reader] / "x")
            remove(dirs[writer] / "x")


@ROLES
def test_a_replaced_file_is_new_by_name_and_old_by_descriptor(dirs, writer, reader):
    (dirs[0] / "f").write_text("0")
    for version in range(1, 6):
        with open(dirs[reader] / "f") as old:
            (dirs[writer] / "new").write_text(str(version))
            assert (dirs[reader] / "new").exists()
            os.rename(dirs[writer] / "new", dirs[writer] / "f")
            assert not (dirs[reader] / "new").exists()
            assert (dirs[reader] / "f").read_text() == str(version)
            assert (os.fstat(old.fileno()).st_nlink, old.read()) == (0, str(version - 1))


@ROLES
def test_a_moved_directory_takes_its_tree_along(dirs, writer, reader):
    (dirs[0] / "a/b").mkdir(parents=True)
    (dirs[2] / "other").mkdir()
    (dirs[0] / "a/b/f").write_text("deep")
    assert (dirs[reader] / "a/b/f").read_text() == "deep"
    with opened(dirs[reader] / "a/b", os.O_RDONLY) as inside:
        os.rename(dirs[writer] / "a", dirs[writer] / "other/z")
        assert error_of(os.stat, dirs[reader] / "a/b/f") == "ENOENT"
        assert os.stat("f", dir_fd=inside).st_size == 4
        assert (dirs[reader] / "other/z/b/f").read_text() == "deep"
        assert os.stat("../..", dir_fd=inside).st_ino == (dirs[0] / "other").stat().st_ino


@ROLES
def test_modes_link_counts_and_set_times_are_seen(dirs, writer, reader):
    (dirs[0] / "f").write_text("x")
    with opened(dirs[reader] / "f", os.O_RDONLY) as fd:
        def seen(field):
            by_name, by_descriptor = getattr(os.stat(dirs[reader] / "f"), field), getattr(os.fstat(fd), field)
            assert by_name == by_descriptor
            return by_name

        for step in range(1, 5):
            assert seen("st_nlink") == step
            os.chmod(dirs[writer] / "f", 0o600 + step)
            assert seen("st_mode") == stat.S_IFREG | 0o600 + step
            os.utime(dirs[writer] / "f", ns=(step, step * 10**17 + 1))
            assert (seen("st_atime_ns"), seen("st_mtime_ns")) == (step, step * 10**17 + 1)
            os.link(dirs[writer] / "f", dirs[writer] / f"link{step}")
        for step in range(4, 0, -1):
            os.unlink(dirs[writer] / f"link{step}")
            assert seen("st_nlink") == step


@ROLES
def test_a_directorys_mode_and_link_count_are_seen(dirs, writer, reader):
    for step in range(3):
        assert dirs[reader].stat().st_nlink == 2 + step
        (dirs[writer] / f"d{step}").mkdir()
        dirs[writer].chmod(0o750 + step)
        assert stat.S_IMODE(dirs[reader].stat().st_mode) == 0o750 + step
    (dirs[writer] / "d0").rmdir()
    assert dirs[reader].stat().st_nlink == 4
    (dirs[writer] / "d1").rename(dirs[writer] / "d2/d1")
    assert (dirs[reader].stat().st_nlink, (dirs[reader] / "d2").stat().st_nlink) == (3, 3)


@ROLES
def test_a_rewound_listing_is_fresh(dirs, writer, reader):
    with opened(dirs[reader], os.O_RDONLY) as fd:
        for count in range(4):
            assert sorted(os.listdir(fd)) == list("abc"[:count])
            (dirs[writer] / "abcd"[count]).touch()


@ROLES
def test_sendfile_sees_an_overwrite_of_pages_that_it_has_cached(dirs, writer, reader, scratch):
    (dirs[0] / "f").write_bytes(noise(64 * KIB))
    for version in range(3):
        with opened(dirs[reader] / "f", os.O_RDONLY) as source, opened(scratch / "copy") as copy:
            assert os.sendfile(copy, source, 0, 64 * KIB) == 64 * KIB
        assert_same((scratch / "copy").read_bytes(), noise(64 * KIB, version))
        with opened(dirs[writer] / "f") as fd:
            os.write(fd, noise(64 * KIB, version + 1))


@pytest.mark.parametrize("in_use", [False, True])
def test_a_directory_that_another_node_moved_can_be_moved_on_without_a_look(dirs, in_use):
    """The kernel still has it in the old place, and cannot move its record while it holds the lock for a rename."""
    for name in ("a/moved/below", "b", "c"):
        (dirs[0] / name).mkdir(parents=True)
    inside = os.open(dirs[0] / "a/moved", os.O_RDONLY)
    if not in_use:
        os.close(inside)
    for there, back in (("b", "a"), ("c", "b"), ("a", "c")):
        time.sleep(0.12)  # so that node 0's kernel is not told
        os.rename(next(dirs[1].glob("*/moved")), dirs[1] / there / "moved")
        os.rename(dirs[0] / there / "moved", dirs[0] / back / "moved")
        assert os.listdir(dirs[2] / back / "moved") == ["below"]
    if in_use:
        os.mkdir("made", dir_fd=inside)
        assert (dirs[0] / "c/moved/made").is_dir()
        os.rmdir("made", dir_fd=inside)
        assert not (dirs[0] / "c/moved/made").exists()
        os.close(inside)
