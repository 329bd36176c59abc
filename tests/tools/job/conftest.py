import os

import pytest

from harness.host import stagectl


@pytest.fixture(autouse=True)
def outside_batch_jobs(monkeypatch):
    for name in ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PJM_JOBID", "SLURM_TMPDIR", "PJM_LOCALTMP"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def store(scratch):
    (scratch / "store").mkdir()
    return scratch / "store"


@pytest.fixture
def up(cleanup):
    """up(mount, *options): runs `stagectl up` with just these words, and clears the job after the test."""
    def start(mount, *options, **how):
        first = os.fspath(mount).replace("{node}", "0").replace("{job}", how.get("env", {}).get("SLURM_JOB_ID", ""))
        cleanup.callback(stagectl, "down", first, "--force", "--discard", status=None, cwd=how.get("cwd"))
        return stagectl("up", "--mount", mount, *options, **how)

    return start
