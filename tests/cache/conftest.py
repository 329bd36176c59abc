import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "staging"))
from staging_kit import FaultFs  # noqa: E402


@pytest.fixture
def pfs(scratch, cleanup):
    faulty = FaultFs(scratch / "faulty")
    cleanup.callback(faulty.close)
    return faulty


@pytest.fixture
def home(scratch):
    """A plain backing directory."""
    (scratch / "home").mkdir()
    return scratch / "home"
