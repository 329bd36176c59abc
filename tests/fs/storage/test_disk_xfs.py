"""On XFS a file takes what was written to it. Other tests run there through tests/on-xfs."""

import os

import pytest

from harness.disks import Xfs
from harness.files import CHUNK, KIB, MIB, assert_same, noise, opened
from harness.namespaces import Namespace

pytestmark = pytest.mark.root("to mount XFS")

# Writes every other chunk of the file, from chunk argv[2] on, in several calls each.
WRITER = f"""import os, sys
fd = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)
for chunk in range(int(sys.argv[2]), 16, 2):
    for part in range(4):
        os.pwrite(fd, bytes([chunk + 1]) * {CHUNK // 4}, chunk * {CHUNK} + part * {CHUNK // 4})
"""


@pytest.fixture
def start_on_xfs(scratch, cleanup, start_job):
    host = Namespace()
    cleanup.callback(host.close)
    cleanup.callback(Xfs(host, scratch / "job0").close)

    def start(*words):
        job = start_job(*words, host=host)
        job.stores = list(map(host.path, job.stores))
        return host, job

    return start


@pytest.mark.parametrize("preload", [False, True])
def test_a_shared_file_takes_its_length_and_again_after_a_truncation(start_on_xfs, preload):
    host, job = start_on_xfs(2, "--no-passthrough")
    prefix = [host.programs["stagectl"], "exec"] * preload
    path = host.path(job.mounts[0] / "f")
    for _ in range(2):
        for node, mount in enumerate(job.mounts):
            host.run(*prefix, "/usr/bin/python3", "-c", WRITER, mount / "f", node)
        assert_same(path.read_bytes(), b"".join(bytes([chunk + 1]) * CHUNK for chunk in range(16)))
        stored = sum(part.stat().st_blocks * 512 for store in job.stores for part in store.glob("*/data/*/*"))
        assert 16 * MIB <= stored <= 16 * MIB + 64 * KIB
        assert 16 * MIB <= sum(job.used_bytes()) <= 16 * MIB + 64 * KIB
        path.write_bytes(b"")
        assert sum(job.used_bytes()) == 0


def test_a_growing_file_and_small_ones_fit_a_capacity(start_on_xfs):
    host, job = start_on_xfs(1, "--capacity", "8M")
    top = host.path(job.mounts[0])
    for number in range(100):
        (top / str(number)).write_bytes(noise(1000, number))
    with opened(top / "f") as fd:
        for _ in range(7 * 16):
            assert os.write(fd, bytes(64 * KIB)) == 64 * KIB
    assert sum(job.used_bytes()) <= 7 * MIB + 102 * 4 * KIB


def test_a_second_copy_takes_its_length(start_on_xfs):
    host, job = start_on_xfs(2, "--copies", 2)
    for node, mount in enumerate(job.mounts):
        host.run("/usr/bin/python3", "-c", WRITER, mount / "f", node)
    stored = [part.stat().st_blocks * 512 for store in job.stores for part in store.glob("*/**/data/*/*")]
    assert 32 * MIB <= sum(stored) <= 32 * MIB + 128 * KIB
