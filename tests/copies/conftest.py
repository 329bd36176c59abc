import sys
from pathlib import Path

import pytest

# For its file system with faults, and its helpers.
sys.path.append(str(Path(__file__).parents[1] / "staging"))
pytest.register_assert_rewrite("copies_kit", "staging_kit")

from staging_kit import FaultFs  # noqa: E402


@pytest.fixture
def pfs(scratch, cleanup):
    faulty = FaultFs(scratch / "faulty")
    cleanup.callback(faulty.close)
    return faulty
