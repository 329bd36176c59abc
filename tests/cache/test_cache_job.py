"""--backing at `up` and `down`, and through a crash at each step of moving content."""

import errno
import os

import pytest

from harness.files import MIB, assert_everywhere, assert_same, error_of, opened
from harness.host import stagectl, wait_until
from harness.job import Job
from staging_kit import big, temps


def test_up_says_that_removals_reach_the_directory(home, scratch, cleanup):
    job = Job(scratch / "job", 1, ["--backing", home])
    cleanup.callback(job.destroy)
    said = job.stagectl("up", *job.options).stderr
    assert f"cache of {home}" in said and "removed" in said


@pytest.mark.parametrize("words, status, message", [
    (["--backing", "{scratch}/missing"], 1, "No such file"),
    (["--backing", "{scratch}"], 1, "within each other"),
    (["--backing", "/etc/passwd"], 1, "Not a directory"),
    (["--backing", "{scratch}/home{node}"], 2, "one directory for all nodes"),
    (["--backing", "{scratch}/home", "--exclude", "[a"], 2, "without its ']'"),
])
def test_up_refuses(home, scratch, words, status, message):
    words = [word.replace("{scratch}", str(scratch)) for word in words]
    assert message in stagectl("up", "--mount", scratch / "m", "--store", scratch, *words, status=status).stderr
    assert os.listdir(scratch) == ["home"]


@pytest.mark.slow
def test_up_refuses_a_directory_that_each_node_has_for_itself(make_cluster, start_job):
    cluster = make_cluster(2)
    for node in cluster.nodes:
        node.mkdir(cluster.disk / "own")
    with pytest.raises(AssertionError, match="that all nodes share"):
        start_job(cluster, "--backing", cluster.disk / "own")


@pytest.mark.medium
@pytest.mark.parametrize("how", [[], ["--keep"], ["--force"]], ids=str)
def test_down_that_cannot_drain_keeps_the_stores_and_resume_goes_on(pfs, start_job, how):
    job = start_job(2, "--backing", pfs.path)
    pfs.set(write=errno.EDQUOT)
    (job.mounts[1] / "result").write_bytes(big(3 * MIB))
    assert job.status()["backing"]["dirty_bytes"] == 3 * MIB
    assert "3.0 MiB in 1 file still to drain" in job.stagectl("status", job.mounts[0]).stdout
    said = job.down(*how, status=1).stderr
    assert "not everything was written back" in said and "--resume" in said and f"--backing {pfs.path}" in said
    assert not (pfs.backing / "result").exists()
    pfs.clear()
    job.up("--resume")
    wait_until((pfs.backing / "result").exists, "the drain has gone on by itself")
    job.down()
    assert_same((pfs.backing / "result").read_bytes(), big(3 * MIB))
    assert not temps(pfs.backing)


@pytest.mark.slow
@pytest.mark.parametrize("point", ["load-written", "evict-fenced", "evict-mapped", "evict-drafted", "evict-drafted:3",
                                   "draft-piece", "draft-piece:3", "draft-whole"])
def test_a_crash_while_content_moves_loses_nothing(home, start_job, monkeypatch, point):
    old, new = big(9 * MIB, 1), big(14 * MIB, 2)
    (home / "input").write_bytes(old)
    (home / "f").write_bytes(old)
    monkeypatch.setenv("STAGEFS_TEST_CRASH", point)
    job = start_job(1, "--backing", home, "--capacity", "4M", "--no-passthrough")
    monkeypatch.delenv("STAGEFS_TEST_CRASH")
    [mount], written = job.mounts, 0

    def work():
        nonlocal written
        (mount / "input").read_bytes()
        with opened(mount / "f") as fd:
            while written < len(new):
                written += os.write(fd, new[written:written + MIB])
        job.stagectl("flush", mount, status=None)

    error_of(work)
    wait_until(lambda: not job.running(), f"the daemon has died at {point}")
    assert (home / "f").read_bytes() == old
    job.up("--resume")
    assert_same((mount / "input").read_bytes(), old)
    now = (mount / "f").read_bytes()
    assert now in [new[:length] + old[length:] for length in (written, written + MIB)]
    job.stagectl("flush", mount)
    assert_everywhere([home, mount], "f", now)
    assert not temps(home)
