"""The library asks the daemon nothing that it, or the kernel's cache, can answer."""

import errno

import pytest
from harness.preload import own_descriptors

from harness.files import KIB, MIB, noise
from harness.report import report_of


def questions(job):
    """Among them is every ioctl."""
    return report_of(job)["total"]["io"]["metadata"]["other"]["calls"]


def test_a_file_is_no_terminal(job, preloaded):
    path = job.mounts[0] / "no-terminal"
    path.write_text("x")
    agent = preloaded()
    before = questions(job)
    agent.do("fd = os.open(path, os.O_RDONLY)\nopen(path).read()", path=str(path))
    for call, result in ("isatty(fd)", 0), ("tcgetattr(fd, bytes(256))", -1), ("ioctl(fd, 0x5413, bytes(8))", -1):
        assert tuple(agent.do(f"ctypes.set_errno(0)\nlibc.{call}, ctypes.get_errno()")) == (result, errno.ENOTTY)
    assert questions(job) == before
    assert agent.do("libc.isatty(os.open(path, os.O_PATH)) or ctypes.get_errno()", path=str(path)) == errno.EBADF
    assert agent.do("os.dup2(os.openpty()[1], fd)\nos.isatty(fd)")


@pytest.mark.parametrize("size", [108 * KIB, MIB])
def test_a_small_file_is_read_without_a_grant(job, preloaded, size):
    path = job.mounts[0] / f"small{size}"
    path.write_bytes(noise(size))
    agent = preloaded()
    before = questions(job)
    assert agent.do("file = open(path, 'rb')\nlen(file.read())", path=str(path)) == size
    assert (questions(job), own_descriptors(agent.process.pid)) == (before, [])


def test_a_large_file_is_left_to_the_cache_only_if_that_holds_it(job, preloaded):
    path = job.mounts[0] / "large"
    path.write_bytes(noise(4 * MIB))
    agent = preloaded()
    agent.do("fd = os.open(path, os.O_RDONLY)\nlen(os.read(fd, 1 << 20))", path=str(path))
    assert own_descriptors(agent.process.pid)
    has_cachestat = agent.do("libc.syscall(451, fd, bytes(16), ctypes.create_string_buffer(40), 0)") == 0
    agent.do("os.close(fd)")
    if not has_cachestat:
        pytest.skip("this kernel has no cachestat")
    path.read_bytes()
    before = questions(job)
    agent.do("fd = os.open(path, os.O_RDONLY)\n[len(os.read(fd, 4096)) for _ in range(1024)]", path=str(path))
    assert (questions(job), own_descriptors(agent.process.pid)) == (before, [])
