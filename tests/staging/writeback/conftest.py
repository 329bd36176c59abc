import pytest


@pytest.fixture
def start_on_pfs(pfs, start_job, cleanup):
    """start_on_pfs(N, *options): a job that is backed by `pfs`, whose faults end before it does."""
    def start(nodes, *options):
        job = start_job(nodes, "--backing", pfs.path, *options)
        cleanup.callback(pfs.clear)
        return job

    return start
