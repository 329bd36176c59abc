import os

import pytest


@pytest.fixture(autouse=True)
def outside_batch_jobs(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SLURM_", "PBS_", "LSB_", "PJM_", "FLUX_"))]:
        monkeypatch.delenv(name)
