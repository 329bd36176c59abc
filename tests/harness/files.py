"""File operations that Python lacks, and small tools for judging their results."""

import ctypes
import errno
import os
import random
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

KIB = 1024
MIB = 1024 * KIB
CHUNK = MIB

RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2
KEEP_SIZE, PUNCH_HOLE, ZERO_RANGE = 0x01, 0x03, 0x10  # the kernel takes no punching without KEEP_SIZE
_AT_FDCWD = -100

libc = ctypes.CDLL(None, use_errno=True)


def _checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def renameat2(old, new, flags):
    _checked(libc.renameat2(_AT_FDCWD, os.fsencode(old), _AT_FDCWD, os.fsencode(new), flags))


def fallocate(fd, mode, offset, length):
    _checked(libc.fallocate64(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(length)))


def error_of(function, *arguments, **options):
    """The name of the errno with which a call fails, or None."""
    try:
        function(*arguments, **options)
    except OSError as error:
        return errno.errorcode[error.errno].replace("ENOTSUP", "EOPNOTSUPP")
    return None


@contextmanager
def opened(path, flags=os.O_RDWR | os.O_CREAT, mode=0o644):
    fd = os.open(path, flags, mode)
    try:
        yield fd
    finally:
        os.close(fd)


def noise(length, seed=0):
    return random.Random(seed).randbytes(length)


def assert_same(got, wanted, what="the content"):
    """Like ==, but says where megabytes differ instead of printing them."""
    if got != wanted:
        wrong = [at for at, (a, b) in enumerate(zip(got, wanted)) if a != b]
        detail = f"{len(wrong)} bytes differ, from {wrong[0]} to {wrong[-1]}: {got[wrong[0]:][:16]!r} for " \
                 f"{wanted[wrong[0]:][:16]!r}" if wrong else "one is the start of the other"
        raise AssertionError(f"{what} has {len(got)} bytes, and should have {len(wanted)}; {detail}")


def assert_everywhere(dirs, name, wanted):
    for node, directory in enumerate(dirs):
        assert (directory / name).stat().st_size == len(wanted), f"the size on node {node}"
        assert_same((directory / name).read_bytes(), wanted, f"{name} on node {node}")


def together(function, arguments):
    """Calls function(number, argument) for each argument, in threads that start at once. Returns the results."""
    arguments = list(arguments)
    gate = threading.Barrier(len(arguments))

    def start(number):
        gate.wait()
        return function(number, arguments[number])

    pool = ThreadPoolExecutor(len(arguments))
    try:
        return list(pool.map(start, range(len(arguments))))
    finally:
        pool.shutdown(wait=False)


@contextmanager
def meanwhile(*actions):
    """Repeats each action in a thread of its own, at least once, until the block ends; then raises what they raised."""
    stop = threading.Event()

    def repeat(action):
        action()
        while not stop.is_set():
            action()

    with ThreadPoolExecutor(len(actions)) as pool:
        results = [pool.submit(repeat, action) for action in actions]
        try:
            yield
        finally:
            stop.set()
        for result in results:
            result.result()


def snapshot(top, times=False):
    """{relative name: what it is} for a whole tree. Files with one inode share the first of their names."""
    found, first_names = {}, {}
    for path in sorted(top.rglob("*")):
        info, name = path.lstat(), str(path.relative_to(top))
        entry = {"mode": stat.filemode(info.st_mode), "same as": first_names.setdefault(info.st_ino, name)}
        found[name] = entry
        if stat.S_ISREG(info.st_mode):
            entry.update(size=info.st_size, links=info.st_nlink, content=hash(path.read_bytes()))
            entry.update({"mtime": info.st_mtime_ns} if times else {})
        elif stat.S_ISLNK(info.st_mode):
            entry["target"] = os.readlink(path)
    return found
