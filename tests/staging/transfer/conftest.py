import tempfile
import uuid
from pathlib import Path

import pytest

from harness.host import run
from harness.job import Job


@pytest.fixture(scope="module")
def trio(pytestconfig, nothing_left_behind):
    """A three-node job that the tests of one file share."""
    job = Job(Path(tempfile.mkdtemp(prefix="", dir=pytestconfig.run_root)), 3)
    try:
        yield job.up()
    finally:
        job.close()


@pytest.fixture
def bbs(trio):
    """A new directory on the shared job's mount, as each node names it."""
    name = uuid.uuid4().hex[:8]
    (trio.mounts[0] / name).mkdir()
    return [mount / name for mount in trio.mounts]


@pytest.fixture
def bb(bbs):
    """The same, on a node that is not the one that keeps the transfers."""
    return bbs[1]


@pytest.fixture
def tmpfs(scratch, cleanup):
    """tmpfs(options): a small file system of the test's own."""
    def mount(options):
        path = Path(tempfile.mkdtemp(prefix="tmpfs", dir=scratch))
        run("mount", "-t", "tmpfs", "-o", options, "none", path)
        cleanup.callback(run, "umount", "--lazy", path)
        return path

    return mount
