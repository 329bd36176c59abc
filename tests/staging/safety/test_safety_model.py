"""No order of commands, edits and kills loses, replaces or exposes a file. A failure prints its steps."""

import itertools
import os
import time
from contextlib import closing

import pytest
from safety_machine import Machine

from harness.host import run

SECONDS = int(os.environ.get("STAGEFS_TEST_MODEL_SECONDS", 0))
FIRST_SEED = int(os.environ.get("STAGEFS_TEST_SEED", time.time() if SECONDS else 1))
SEEDS = 1 if SECONDS else int(os.environ.get("STAGEFS_TEST_SEEDS", 8))
STEPS = 60


@pytest.mark.slow
@pytest.mark.timeout(SECONDS + 300)
@pytest.mark.parametrize("first", range(FIRST_SEED, FIRST_SEED + SEEDS), ids=["new"] if SECONDS else None)
def test_no_sequence_loses_replaces_or_exposes_a_file(scratch, capsys, monkeypatch, first):
    end = time.monotonic() + SECONDS
    for seed in itertools.count(first):
        capsys.readouterr()
        print(f"STAGEFS_TEST_SEED={seed} STAGEFS_TEST_SEEDS=1")
        # With an odd seed, directories split almost at once.
        monkeypatch.setenv("STAGEFS_TEST_SPLIT", str(3 * (seed % 2)))
        (scratch / "m").mkdir()
        with closing(Machine(scratch / "m", seed)) as machine:
            for _ in range(STEPS):
                machine.take_step()
            machine.finish()
        run("rm", "-r", scratch / "m")
        if time.monotonic() >= end:
            break
