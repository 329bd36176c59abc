"""Many processes of one node keep several of its daemon's threads at work, and each finds its own calls in order."""

import fcntl
import os
import random

import pytest

from harness.files import CHUNK, KIB, meanwhile, noise, opened, together
from harness.host import HERE
from harness.kernel_io import aio_write
from harness.rescue import data_file

pytestmark = pytest.mark.concurrent


@pytest.fixture
def job(start_job, monkeypatch):
    monkeypatch.setenv("STAGEFS_TEST_CORES", "8")
    return start_job(2, "--no-passthrough")


def run_beside_large_writes(job, script, paths):
    """A large write takes long to read from the kernel, so that other threads read beside it."""
    def write():
        HERE.run("dd", "if=/dev/zero", f"of={job.mounts[0] / 'large'}", "bs=1M", "count=32", "conv=notrunc")

    with meanwhile(write, write):
        together(lambda number, path: HERE.run("/usr/bin/python3", "-IS", "-c", script, path), paths)


LOCK_AFTER_CLOSE = """
import fcntl, os, sys
held = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)
for turn in range(300):
    fd = os.open(sys.argv[1], os.O_RDWR)
    os.close(held)
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    held = fd
"""


def test_a_close_comes_before_the_next_call(job):
    run_beside_large_writes(job, LOCK_AFTER_CLOSE, [job.mounts[0] / str(number) for number in range(8)])


# The kernel tells only of the first signal in a call. The later ones are for a first that came before the call.
INTERRUPTED_LOCKS = """
import ctypes, errno, fcntl, os, signal, sys
libc = ctypes.CDLL(None, use_errno=True)
fd = os.open(sys.argv[1], os.O_RDWR)
signal.signal(signal.SIGALRM, lambda *_: None)
for microseconds in range(5, 300, 5):
    signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6, 0.005)
    assert libc.flock(fd, fcntl.LOCK_EX) == -1 and ctypes.get_errno() == errno.EINTR
    signal.setitimer(signal.ITIMER_REAL, 0)
"""


def test_no_interrupt_overtakes_its_request(job):
    with open(job.mounts[1] / "f", "wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        run_beside_large_writes(job, INTERRUPTED_LOCKS, [job.mounts[0] / "f"] * 8)


@pytest.mark.parametrize("node", [0, 1])
def test_readers_of_a_partly_cached_store_get_every_byte(job, node):
    content = noise(8 * CHUNK + 5)
    (job.mounts[0] / "f").write_bytes(content)
    stored = data_file(job.stores[0], (job.mounts[0] / "f").stat().st_ino)

    def read(number, path):
        chance = random.Random(number)
        with opened(stored, os.O_RDONLY) as behind, opened(path, os.O_RDONLY) as fd:
            os.fsync(behind)
            for _ in range(20):
                offset, size = chance.randrange(len(content)), chance.choice([1, 4 * KIB, 100 * KIB, 2 * CHUNK])
                for cache in behind, fd:
                    os.posix_fadvise(cache, 0, 0, os.POSIX_FADV_DONTNEED)
                os.posix_fadvise(behind, 0, 0, os.POSIX_FADV_RANDOM)
                os.pread(behind, size // 2, offset)
                assert os.pread(fd, size, offset) == content[offset:offset + size]

    together(read, [job.mounts[node] / "f"] * 8)


@pytest.mark.parametrize("node", [0, 1])
def test_the_pieces_of_an_asynchronous_append_keep_their_order(job, node):
    """The kernel queues them all at once."""
    content = noise(16 * CHUNK + 5)
    for _ in range(8):
        (job.mounts[0] / "f").write_bytes(b"")
        with opened(job.mounts[node] / "f", os.O_WRONLY | os.O_APPEND | os.O_DIRECT) as fd:
            assert aio_write(fd, content, 0) == len(content)
        is_in_order = (job.mounts[0] / "f").read_bytes() == content
        assert is_in_order
