"""Before Linux 6.6 a direct_io handle cannot be mapped. So read-only handles use the page cache, and the preload
library maps a writable file through a handle of its own. Both stay exact."""

import os
import sys
from fcntl import LOCK_EX, LOCK_NB, lockf

import pytest

from harness.faults import once_back
from harness.files import CHUNK, assert_same, error_of, meanwhile, noise, opened
from harness.host import run
from harness.preload import LIBRARY
from harness.signals import stopped

ROLES = pytest.mark.parametrize("writer, reader", [(0, 0), (0, 1), (1, 0), (1, 2)])


@pytest.fixture(params=["auto", "stripe"])
def mounts(request, start_job, monkeypatch):
    monkeypatch.setenv("STAGEFS_TEST_OLD_KERNEL", "1")
    job = start_job(3, "--layout", request.param)
    assert job.status()["nodes"][0]["data_path"] == "direct_io"
    return job.mounts


@pytest.fixture
def mapper(start_agent, monkeypatch):
    """mapper(path): an Agent that has the library, and will map the file at `pages = mmap.mmap(fd, 0)`."""
    def start(path):
        with monkeypatch.context() as patch:
            patch.setenv("LD_PRELOAD", str(LIBRARY))
            return start_agent(path)

    return start


@pytest.mark.parametrize("node", [0, 1])
def test_stores_reads_and_writes_keep_their_order(mounts, mapper, node):
    (mounts[0] / "f").write_bytes(b"." * 9000)
    agent = mapper(mounts[node] / "f")
    assert agent.do("pages = mmap.mmap(fd, 0)\npages[:3] = b'map'\nos.pread(fd, 4, 0)") == b"map."
    assert agent.do("pages[:3] = b'old'\nos.pwrite(fd, b'new', 1)\npages[:5]") == b"onew."
    with opened(mounts[2] / "f") as fd:
        agent.do("pages[5000] = ord('a')\n0")
        os.pwrite(fd, b"b", 5001)
        assert agent.do("pages.flush()\npages[5000:5003]") == os.pread(fd, 3, 5000) == b"ab."


def test_mapping_a_file_ends_no_lock_and_leaves_no_descriptor(mounts, mapper):
    (mounts[0] / "f").write_bytes(b"data")
    agent = mapper(mounts[1] / "f")
    agent.do("lockf(fd, LOCK_EX)\ncount = len(os.listdir('/proc/self/fd'))\npages = mmap.mmap(fd, 0)\n0")
    assert agent.do("len(os.listdir('/proc/self/fd')) - count") == 1, "Python keeps a copy of `fd`"
    with opened(mounts[2] / "f") as fd:
        assert error_of(lockf, fd, LOCK_EX | LOCK_NB) == "EAGAIN"


def test_a_fixed_address_is_never_left_free_for_another_thread(start_job, monkeypatch, scratch):
    """The kernel unmaps what is there before it finds that it must refuse a descriptor. This file has no name."""
    monkeypatch.setenv("STAGEFS_TEST_OLD_KERNEL", "1")
    script = """import ctypes as c, mmap, os, sys
fd = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)
os.unlink(sys.argv[1])
os.write(fd, b"data")
call, MAP_FIXED = c.CDLL(None).mmap, 0x10
call.restype, call.argtypes = c.c_void_p, [c.c_void_p, c.c_size_t, c.c_int, c.c_int, c.c_int, c.c_long]
room = call(None, 4096, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
assert call(room, 4096, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | MAP_FIXED, fd, 0) == room
c.memmove(room, b"d4", 2)
assert os.pread(fd, 9, 0) == b"d4ta"
"""
    run("strace", "-o", scratch / "trace", "-e", "trace=mmap", "-E", f"LD_PRELOAD={LIBRARY}", sys.executable, "-IS",
        "-c", script, start_job(1).mounts[0] / "f")
    refused = [line for line in (scratch / "trace").read_text().splitlines() if "ENODEV" in line]
    assert refused and not any("MAP_FIXED" in line for line in refused)


@pytest.mark.slow
def test_a_mapping_is_lost_with_its_descriptors_lock(start_job, monkeypatch, mapper):
    monkeypatch.setenv("STAGEFS_TEST_OLD_KERNEL", "1")
    job = start_job(2, "--timeout", "2s")
    (job.mounts[0] / "f").write_bytes(b"old")
    agent = mapper(job.mounts[1] / "f")
    agent.do("lockf(fd, LOCK_EX)\npages = mmap.mmap(fd, 0)\nout, into = os.pipe()\n0")
    with opened(job.mounts[0] / "f") as fd:
        with stopped(job.pids[1]):
            lockf(fd, LOCK_EX)
        once_back(os.pwrite, fd, b"new", 0)
        assert once_back((job.mounts[1] / "f").stat).st_size == 3
        assert error_of(agent.do, "os.write(into, pages)") == "EFAULT"


def test_without_the_library_only_a_read_only_handle_can_be_mapped_shared(mounts, start_agent, monkeypatch):
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    (mounts[0] / "f").write_bytes(noise(CHUNK + 5))
    agent = start_agent(mounts[1] / "f")
    assert error_of(agent.do, "mmap.mmap(fd, 0)") == "ENODEV"
    assert_same(agent.do("mmap.mmap(os.open(path, os.O_RDONLY), 0, prot=mmap.PROT_READ)[:]"), noise(CHUNK + 5))


@ROLES
def test_a_cached_handle_sees_overwrites_growth_and_truncation(mounts, writer, reader):
    wanted = bytearray(noise(CHUNK + 9000))
    (mounts[0] / "f").write_bytes(wanted)
    with opened(mounts[reader] / "f", os.O_RDONLY) as source:
        assert_same(os.pread(source, 3 * CHUNK, 0), wanted)
        with opened(mounts[writer] / "f") as target:
            for offset in (5, 6, CHUNK - 2, len(wanted) - 1, len(wanted) + 3):
                os.pwrite(target, b"%04d" % (offset % 9973), offset)
                wanted[offset:offset + 4] = b"%04d" % (offset % 9973)
                assert_same(os.pread(source, 3 * CHUNK, 0), wanted)
            for size in (100, 5000):
                os.ftruncate(target, size)
                assert_same(os.pread(source, 3 * CHUNK, 0), wanted[:100].ljust(size, b"\0"))


@pytest.mark.concurrent
def test_cached_readers_never_see_an_older_value_than_was_written(mounts):
    written = 0

    def follow(fd):
        at_least = written
        assert int(os.pread(fd, 8, 0)) >= at_least

    (mounts[0] / "f").write_bytes(b"0" * 8)
    with opened(mounts[0] / "f", os.O_RDONLY) as home, opened(mounts[2] / "f", os.O_RDONLY) as away:
        with meanwhile(lambda: follow(home), lambda: follow(away)):
            for number in range(1, 40):
                with opened(mounts[1] / "f") as fd:
                    os.pwrite(fd, b"%08d" % number, 0)
                    written = number
