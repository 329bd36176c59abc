"""Before Linux 6.6 a direct_io handle cannot be mapped, so read-only handles use the page cache. They stay exact."""

import os

import pytest

from harness.files import CHUNK, assert_same, error_of, meanwhile, noise, opened

ROLES = pytest.mark.parametrize("writer, reader", [(0, 0), (0, 1), (1, 0), (1, 2)])


@pytest.fixture(params=["auto", "stripe"])
def mounts(request, start_job, monkeypatch):
    monkeypatch.setenv("STAGEFS_TEST_OLD_KERNEL", "1")
    job = start_job(3, "--layout", request.param)
    assert job.status()["nodes"][0]["data_path"] == "direct_io"
    return job.mounts


def test_only_a_read_only_handle_can_be_mapped_shared(mounts, start_agent):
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
