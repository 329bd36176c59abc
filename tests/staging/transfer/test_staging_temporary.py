"""A temporary file that someone else tampers with never becomes the target."""

import os

import pytest

from harness.files import MIB
from harness.host import HERE, wait_until
from harness.staging import big, start, temps, write

pytestmark = pytest.mark.medium


def has_data(temp):
    """One may go between the listing and this look."""
    try:
        return temp.stat().st_blocks
    except FileNotFoundError:
        return False


@pytest.mark.parametrize("size", [6 * MIB, 20 * MIB], ids=["one piece", "two pieces"])
@pytest.mark.parametrize("harm", ["shortened", "replaced"])
def test_a_temporary_file_that_is_harmed_during_out_fails_it(bb, scratch, size, harm):
    write(bb, {"f": big(size)})
    write(scratch, {"out/f": "old"})
    number = start("out", "--bwlimit", size // 2, bb, scratch / "out")
    wait_until(lambda: any(map(has_data, temps(scratch / "out"))), "it is being written")
    [temp] = temps(scratch / "out")
    if harm == "shortened":
        os.truncate(temp, 1000)
    else:
        write(scratch, {"other": bytes(size)})
        (scratch / "other").rename(temp)
    assert "shortened or replaced" in HERE.stagectl("wait", "--mount", bb, number, status=1).stderr
    assert [(path.name, path.read_text()) for path in (scratch / "out").iterdir()] == [("f", "old")]
    HERE.stagectl("out", bb, scratch / "out")
    assert (scratch / "out/f").read_bytes() == big(size)
