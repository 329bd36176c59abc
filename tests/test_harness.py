"""The harness's own promises: its hosts are really apart, and its deadline and checks really fail a run."""

import os
import shutil
import sys

import pytest

from harness import leftovers, mpi
from harness.host import SOURCE, run


def test_cluster_nodes_share_a_network_and_the_run_directory_but_no_local_disk(make_cluster, scratch):
    cluster = make_cluster(2)
    first, second = cluster.nodes
    first.run("touch", scratch / "shared", cluster.disk / "own", "/tmp/own")
    assert second.path(scratch / "shared").exists()
    assert os.listdir(cluster.disks[0]) == ["own"]
    assert os.listdir(second.path(cluster.disk)) == []
    assert not second.path("/tmp/own").exists()
    names = cluster.login.run(*mpi.MPICH.mpiexec_on(cluster), "-n", 4, "hostname").stdout.split()
    assert sorted(names) == ["n1", "n1", "n2", "n2"]


def test_the_plain_user_has_no_privilege_but_may_open_the_fuse_device(plain_user):
    assert plain_user.run("id", "-u").stdout != "0\n"
    assert "CapEff:\t0000000000000000" in plain_user.run("cat", "/proc/self/status").stdout
    plain_user.run("sh", "-c", ": <> /dev/fuse && touch file", cwd=plain_user.home)


BAD_TESTS = {
    "hang": ("the deadline passed", """
@pytest.mark.timeout(1)
def test_it(start_job):
    job = start_job(1)
    os.kill(job.pids[0], signal.SIGSTOP)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    os.mkdir(job.mounts[0] / "never")
"""),
    "skip": ("in CI a skip is a failure", """
def test_it():
    pytest.skip("no reason")
"""),
    "sanitizer": ("ERROR: AddressSanitizer: made up", """
def test_it(start_job):
    (start_job(1).logs / "extra").write_text("==1==ERROR: Address" + "Sanitizer: made up")
"""),
    "leftover": ("left processes or mounts behind", """
def test_it():
    # In the middle of an exec, a process shows no environment.
    left = subprocess.Popen([sys.executable, "-uc", "import time; print(); time.sleep(100)"], stdout=subprocess.PIPE)
    left.stdout.readline()
"""),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", BAD_TESTS)
def test_a_run_with_a_fault_fails_and_still_cleans_up(fault, scratch):
    message, source = BAD_TESTS[fault]
    for name in ("conftest.py", "pytest.ini"):
        shutil.copy(SOURCE / "tests" / name, scratch)
    (scratch / "harness").symlink_to(SOURCE / "tests/harness")
    (scratch / "tmp").mkdir()
    (scratch / "test_bad.py").write_text(f"import os, signal, subprocess, sys, pytest\n{source}")
    done = run("env", "--unset=STAGEFS_TEST_KEEP", sys.executable, "-m", "pytest", scratch, status=1,
               env={"CI": "true", "TMPDIR": scratch / "tmp"})
    assert message in done.stdout
    assert not leftovers.mounts(scratch)
    assert not list((scratch / "tmp").glob("sfs-*"))
