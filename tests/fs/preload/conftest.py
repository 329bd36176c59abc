"""Fixtures for the preload library's tests."""

import tempfile
from pathlib import Path

import pytest
from harness.preload import LIBRARY, PRELUDE

from harness.agent import Agent
from harness.job import Job


@pytest.fixture(scope="module")
def job(pytestconfig, nothing_left_behind):
    """Two nodes without passthrough, which would leave the library nothing to do."""
    job = Job(Path(tempfile.mkdtemp(dir=pytestconfig.run_root)), 2, ["--no-passthrough"])
    try:
        yield job.up()
    finally:
        job.close()


@pytest.fixture
def preloaded(monkeypatch, cleanup):
    """preloaded(path): an Agent that has the library, and holds a grant for the file's first chunk through `fd`."""
    def start(path=None):
        with monkeypatch.context() as patch:
            patch.setenv("LD_PRELOAD", str(LIBRARY))
            patch.delenv("STAGEFS_TEST_PRELOAD_EAGER", raising=False)
            agent = Agent()
        cleanup.callback(agent.kill)
        agent.do(PRELUDE)
        if path:
            agent.do("fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)\nwarm(fd)", path=str(path))
        return agent

    return start
