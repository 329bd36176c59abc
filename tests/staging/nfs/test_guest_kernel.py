"""The file system's own tests on the guest's kernel, which is older than 6.6, as the README's line runs programs."""

import os
import shlex

import pytest

# All of tests/fs/posix takes the emulator too long for every run.
CHOSEN = os.environ.get("STAGEFS_TEST_IN_GUEST") or (
    "test_mappings.py test_old_kernel.py -k 'not stripe and not nodes1 and not nodes2 and not 1-0 and not 1-2'")


@pytest.mark.slow
@pytest.mark.timeout(3600 if "STAGEFS_TEST_IN_GUEST" in os.environ else 600)
def test_the_file_system_on_an_old_kernel(guest):
    assert tuple(map(int, guest.sh("n1", "uname -r").stdout.split(".")[:2])) < (6, 6)
    guest.sh("n1", f"""
        cd /source/tests/fs/posix
        stagectl exec python3 -m pytest -q -m 'not slow and not root' {shlex.join(shlex.split(CHOSEN))}""",
             STAGEFS_TEST_JOBS="auto-daemon", PYTHONPYCACHEPREFIX="/tmp/pycache")
