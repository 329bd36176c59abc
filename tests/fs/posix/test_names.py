"""POSIX on names and attributes: odd names, inode numbers, listings, special files, times, extended attributes."""

import ctypes
import os
import socket
import stat
import time

import pytest

from harness.files import error_of, libc, noise, opened

LONG_AGO = 10**18


def test_a_name_may_be_any_255_bytes(dirs):
    allowed = bytes(byte for byte in range(1, 256) if byte != ord("/"))
    names = {allowed + b"x", allowed + b"y", b"\xff" * 255, b" ", b"-", b"...", b"a", b"A", b"\n", "é".encode(),
             "e\u0301".encode()}
    tops = [os.fsencode(directory) + b"/" for directory in dirs]
    for name in names:
        with open(tops[1] + name, "xb") as file:
            file.write(name)
    assert set(os.listdir(tops[2])) == names
    for name in names:
        with open(tops[0] + name, "rb") as file:
            assert file.read() == name


def test_a_longer_name_is_refused_by_every_call(dirs):
    long, short = dirs[1] / ("x" * 256), dirs[1] / "f"
    short.touch()
    calls = [(os.stat, long), (os.mkdir, long), (os.open, long, os.O_CREAT), (os.unlink, long), (os.mkfifo, long),
             (os.rename, short, long), (os.link, short, long), (os.symlink, "f", long)]
    assert [error_of(*call) for call in calls] == ["ENAMETOOLONG"] * len(calls)
    assert os.statvfs(dirs[1]).f_namemax == 255


@pytest.mark.parametrize("target", ["f", "/no/such/\udcff place", "x/" * 2047 + "y"], ids=["short", "odd", "longest"])
def test_a_symbolic_link_keeps_its_target(dirs, target):
    os.symlink(target, dirs[1] / "link")
    for directory in dirs:
        assert os.readlink(directory / "link") == target
        assert os.lstat(directory / "link").st_size == len(os.fsencode(target))


def test_inode_numbers_are_unique_the_same_everywhere_and_survive_renames(dirs):
    for number in range(30):
        (os.mkdir if number % 2 else os.mknod)(dirs[number % 3] / str(number))
    numbers = {entry.name: entry.inode() for entry in os.scandir(dirs[0])}
    assert len(set(numbers.values())) == 30
    (dirs[2] / "moved").mkdir()
    for name in numbers:
        os.rename(dirs[1] / name, dirs[1] / "moved" / name)
    for directory in dirs:
        assert {name: (directory / "moved" / name).stat().st_ino for name in numbers} == numbers


class Dirent(ctypes.Structure):
    _fields_ = [("ino", ctypes.c_uint64), ("next", ctypes.c_int64), ("length", ctypes.c_ushort),
                ("type", ctypes.c_ubyte), ("name", ctypes.c_char * 256)]


def raw_listing(path, position=0):
    """[(name, inode, type, position after it)] from readdir(3), which unlike Python shows "." and ".."."""
    libc.opendir.restype, libc.readdir64.restype = ctypes.c_void_p, ctypes.POINTER(Dirent)
    stream = ctypes.c_void_p(libc.opendir(os.fsencode(path)))
    assert stream
    libc.seekdir(stream, ctypes.c_long(position))
    entries = []
    while entry := libc.readdir64(stream):
        entries.append((entry[0].name.decode(), entry[0].ino, entry[0].type, entry[0].next))
    libc.closedir(stream)
    return entries


def test_a_listing_has_dots_types_and_positions_that_can_be_returned_to(dirs):
    (dirs[1] / "d").mkdir()
    for number, make in enumerate([os.mknod, os.mkdir, os.mkfifo, lambda path: os.symlink("x", path)] * 3):
        make(dirs[number % 3] / "d" / str(number))
    entries = raw_listing(dirs[2] / "d")
    assert sorted(entry[0] for entry in entries) == sorted([".", "..", *map(str, range(12))])
    for index, (name, inode, kind, position) in enumerate(entries):
        info = os.lstat(f"{dirs[2]}/d/{name}")
        assert (name, inode, kind << 12) == (name, info.st_ino, stat.S_IFMT(info.st_mode))
        assert raw_listing(dirs[2] / "d", position) == entries[index + 1:]


def test_removing_each_entry_as_it_is_listed_empties_a_large_directory(dirs):
    for number in range(700):
        os.mknod(dirs[0] / f"{number:0100}")
    assert sum(os.unlink(entry.path) is None for entry in os.scandir(dirs[1])) == 700
    assert os.listdir(dirs[2]) == []


def test_a_removed_directory_is_empty_and_takes_no_names(dirs):
    (dirs[0] / "d").mkdir()
    with opened(dirs[1] / "d", os.O_RDONLY) as fd:
        os.fsync(fd)
        (dirs[2] / "d").rmdir()
        assert error_of(os.mkdir, "x", dir_fd=fd) == error_of(os.open, "x", os.O_CREAT, dir_fd=fd) == "ENOENT"
        assert os.listdir(fd) == []
        assert os.fstat(fd).st_nlink == 0


def test_a_fifo_and_a_socket_carry_data_within_a_node(dirs):
    os.mkfifo(dirs[0] / "fifo", 0o640)
    with opened(dirs[1] / "fifo", os.O_RDONLY | os.O_NONBLOCK) as out, opened(dirs[1] / "fifo", os.O_WRONLY) as into:
        os.write(into, b"through")
        assert os.read(out, 10) == b"through"
    with opened(dirs[1], os.O_RDONLY) as here, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as ends:
        ends.bind(f"/proc/self/fd/{here}/socket")
        ends.sendto(b"across", f"/proc/self/fd/{here}/socket")
        assert ends.recv(10) == b"across"
    assert (dirs[2] / "fifo").stat().st_mode == stat.S_IFIFO | 0o640
    assert (dirs[2] / "socket").is_socket()


@pytest.mark.parametrize("time_ns", [0, 1, 1_234_567_890_123_456_789, -1_000_000_001, 2**33 * 10**9 + 999_999_999])
def test_times_keep_their_nanoseconds(dirs, time_ns):
    (dirs[0] / "file").write_text("x")
    (dirs[0] / "directory").mkdir()
    (dirs[0] / "link").symlink_to("file")
    for name in os.listdir(dirs[0]):
        os.utime(dirs[1] / name, ns=(time_ns + 7, time_ns), follow_symlinks=False)
        info = os.lstat(dirs[2] / name)
        assert (info.st_atime_ns, info.st_mtime_ns) == (time_ns + 7, time_ns)


@pytest.mark.parametrize("writer, setter", [(0, 0), (1, 1), (0, 1), (1, 2)])
def test_close_leaves_a_time_that_was_set_after_the_last_write(dirs, writer, setter):
    (dirs[0] / "f").touch()
    with opened(dirs[writer] / "f") as fd:
        os.write(fd, noise(5000))
        os.utime(dirs[setter] / "f", ns=(LONG_AGO, LONG_AGO))
    assert [(directory / "f").stat().st_mtime_ns for directory in dirs] == [LONG_AGO] * 3


CHANGES = {
    "chmod": (lambda path: path.chmod(0o600), False),
    "link": (lambda path: os.link(path, f"{path}2"), False),
    "setxattr": (lambda path: os.setxattr(path, "user.a", b"b"), False),
    "truncate": (lambda path: os.truncate(path, 1), True),
    "O_TRUNC": (lambda path: path.write_text(""), True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_moves_ctime_and_only_one_of_content_moves_mtime(dirs, name):
    change, moves_mtime = CHANGES[name]
    (dirs[0] / "f").write_text("content")
    os.utime(dirs[0] / "f", ns=(LONG_AGO, LONG_AGO))
    before = (dirs[2] / "f").stat()
    time.sleep(0.02)  # longer than a tick of the kernel's coarse clock
    change(dirs[1] / "f")
    after = (dirs[2] / "f").stat()
    assert after.st_ctime_ns > before.st_ctime_ns
    assert (after.st_mtime_ns != LONG_AGO) == moves_mtime


@pytest.mark.parametrize("make", [os.mknod, os.mkdir])
def test_extended_attributes(dirs, make):
    make(dirs[0] / "x")
    first, second, third = (directory / "x" for directory in dirs)
    assert (os.listxattr(third), error_of(os.getxattr, third, "user.a")) == ([], "ENODATA")
    assert error_of(os.setxattr, second, "user.a", b"", os.XATTR_REPLACE) == "ENODATA"
    values = {"user.a": b"\0\xff", "user.empty": b"", "user." + "n" * 250: noise(2000)}
    for name, value in values.items():
        os.setxattr(second, name, value, os.XATTR_CREATE)
    assert error_of(os.setxattr, first, "user.a", b"", os.XATTR_CREATE) == "EEXIST"
    assert {name: os.getxattr(third, name) for name in os.listxattr(third)} == values
    assert libc.getxattr(bytes(third), b"user.a", None, 0) == 2
    assert libc.getxattr(bytes(third), b"user.a", ctypes.create_string_buffer(1), 1) == -1
    os.setxattr(first, "user.a", b"new", os.XATTR_REPLACE)
    assert os.getxattr(third, "user.a") == b"new"
    os.removexattr(second, "user.a")
    assert error_of(os.getxattr, third, "user.a") == error_of(os.removexattr, first, "user.a") == "ENODATA"
    assert error_of(os.setxattr, first, "unknown.a", b"") == "EOPNOTSUPP"
