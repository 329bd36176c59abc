import pytest


@pytest.fixture
def start_on_pfs(pfs, start_job, cleanup):
    """start_on_pfs(N, *options): a job that is backed by `pfs`, whose faults end before it does."""
    def start(nodes, *options):
        job = start_job(nodes, "--backing", pfs.path, *options)
        cleanup.callback(pfs.clear)
        return job

    return start


@pytest.fixture
def eager(monkeypatch):
    """Each use of the mount that reaches a daemon looks at the backing directory."""
    monkeypatch.setenv("STAGEFS_TEST_WATCH_MS", "0")


@pytest.fixture
def unwatched(monkeypatch):
    """The job acts as in the moment before it sees what someone else has changed, however long the test takes."""
    monkeypatch.setenv("STAGEFS_TEST_WATCH_MS", "-1")


@pytest.fixture(params=["unwatched", "eager"])
def seen_or_not(request):
    """For what must hold whether or not the job has seen what someone else has changed. Says which."""
    request.getfixturevalue(request.param)
    return request.param == "eager"
