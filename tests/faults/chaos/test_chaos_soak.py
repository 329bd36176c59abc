"""tools/soak, for a few seconds."""

import runpy
import shutil
from types import SimpleNamespace

import pytest

from harness.host import BUILD, SOURCE, run

SOAK = SOURCE / "tools/soak"


@pytest.fixture
def soak():
    return SimpleNamespace(**runpy.run_path(str(SOAK)))


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_stress_ng_and_dbench_meet_no_error(scratch, soak):
    if not shutil.which("stress-ng") or not shutil.which("dbench"):
        pytest.skip("needs stress-ng and dbench")
    # These take seconds to clear up, however short their run.
    skips = [f"--skip={name}" for name in ("dentry", "filename", "link", "symlink")]
    said = run(SOAK, BUILD, scratch, "--seconds=1", f"--together={len(soak.STRESSORS)}", *skips,
               "--up=--no-passthrough").stdout
    assert "by thirds of 3 cycles" in said and said.endswith("no error, flat\n")
    assert not list(scratch.iterdir())


def test_a_leak_is_not_flat_but_warming_up_is(soak):
    assert not soak.growth([soak.Sample(min(3000 * cycle, 20_000), min(10 + cycle, 17)) for cycle in range(30)])
    assert "memory" in soak.growth([soak.Sample(4000 + 500 * cycle, 17) for cycle in range(30)])[0]
    assert "descriptors" in soak.growth([soak.Sample(4000, 17 + cycle) for cycle in range(30)])[0]


def test_a_complaint_is_an_error_whatever_the_exit_status(soak):
    assert not soak.run(["echo", "fine"], 1, ("ERROR",))
    assert soak.run(["echo", "an ERROR"], 1, ("ERROR",)) and soak.run(["false"], 1, ("ERROR",))
