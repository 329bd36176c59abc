import pytest

pytest.register_assert_rewrite("backing_kit")

from staging.staging_kit import FaultFs  # noqa: E402


@pytest.fixture
def home(scratch):
    """An empty backing directory on the local disk."""
    (scratch / "home").mkdir()
    return scratch / "home"


@pytest.fixture
def pfs(scratch, cleanup):
    """A backing directory with faults on demand: jobs get `path`, and tests look at `backing`."""
    faulty = FaultFs(scratch / "faulty")
    cleanup.callback(faulty.close)
    return faulty


@pytest.fixture
def start_on_pfs(pfs, start_job, cleanup):
    """start_on_pfs(N, *options): a job that is backed by `pfs`, whose faults end before it does."""
    def start(nodes, *options):
        job = start_job(nodes, "--backing", pfs.path, *options)
        cleanup.callback(pfs.clear)
        return job

    return start
