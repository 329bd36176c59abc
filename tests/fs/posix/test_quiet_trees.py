"""Nodes and their kernels cache the names, absent names, listings and attributes of what nobody is changing."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness import trees
from harness.files import error_of
from harness.report import report_of

LEASE_S = 1
BRIEF_LEASES = ("--timeout", f"{4 * LEASE_S}s")
NAMES = [f"f{number}" for number in range(400)]


def calls_sent(job):
    return job.status()["nodes"][1]["network"]["calls_sent"]


def requests(job, kind):
    return report_of(job)["nodes"][1]["io"]["metadata"][kind]["calls"]


@contextmanager
def at_most(count, most, each_second):
    began, before = time.monotonic(), count()
    yield
    assert count() - before <= most + each_second * (time.monotonic() - began)


def fill(directory):
    directory.mkdir()
    for name in NAMES:
        (directory / name).touch()


@pytest.fixture(params=["made", "backing"])
def filled(request, start_job, scratch):
    """A job whose directory `d` is at node 0."""
    if request.param == "backing":
        (scratch / "backing").mkdir()
        fill(scratch / "backing/d")
        return start_job(2, *BRIEF_LEASES, "--backing", scratch / "backing")
    job = start_job(2, *BRIEF_LEASES)
    fill(job.mounts[0] / "d")
    return job


@pytest.mark.medium
def test_a_second_walk_long_after_the_first_costs_no_call_for_each_file(filled):
    def walk(directory):
        for name in NAMES:
            assert sorted(os.listdir(directory)) == sorted(NAMES)
            os.stat(directory / name)
            assert error_of(os.stat, directory / f"{name}.so") == "ENOENT"

    time.sleep(trees.QUIET_S)
    walk(filled.mounts[1] / "d")
    time.sleep(1.2 * LEASE_S)
    with at_most(lambda: calls_sent(filled), 20, 10):
        walk(filled.mounts[1] / "d")


def test_attributes_are_fetched_ahead_of_stat(start_job):
    job = start_job(2)
    fill(job.mounts[0] / "d")
    with at_most(lambda: calls_sent(job), len(NAMES) / 2, 0):
        for name in NAMES:
            os.stat(job.mounts[1] / "d" / name)


@pytest.mark.medium
@pytest.mark.parametrize("old_kernel", [False, True])
def test_the_kernel_keeps_names_absence_attributes_and_targets(start_job, monkeypatch, old_kernel):
    if old_kernel:
        monkeypatch.setenv("STAGEFS_TEST_OLD_KERNEL", "1")
    job = start_job(2)
    (job.mounts[0] / "d").mkdir()
    for name in NAMES[:50]:
        (job.mounts[0] / "d" / name).symlink_to("target")

    def look():
        for name in NAMES[:50]:
            assert os.lstat(job.mounts[1] / "d" / name).st_size == len(os.readlink(job.mounts[1] / "d" / name))
            assert error_of(os.stat, job.mounts[1] / "d" / f"{name}.so") == "ENOENT"

    for _ in range(2):
        look()
        time.sleep(0.3)
    with at_most(lambda: sum(requests(job, kind) for kind in ("lookup", "stat", "other")), 250, 250):
        for _ in range(10):
            look()
            time.sleep(0.06)


@pytest.mark.parametrize("writer, reader", [(0, 1), (1, 0), (1, 2), (1, 1)])
def test_every_change_to_a_cached_tree_is_seen_by_the_next_call(dirs, scratch, writer, reader):
    for top in (scratch, dirs[0]):
        trees.plant(top)
    trees.warm(dirs[reader])
    for name in trees.CHANGES:
        trees.look(dirs[reader], [name])
        trees.change(scratch, dirs[writer], names=[name])
        assert trees.look(dirs[reader], [name]) == trees.look(scratch, [name])


@pytest.mark.medium
@pytest.mark.parametrize("reader", ["idle", "busy"])
@pytest.mark.parametrize("backed", [False, True])
def test_a_change_long_after_the_last_look_is_seen(start_job, scratch, reader, backed):
    """An idle holder is not called, and hears of the change when it next wants its leases."""
    for name in ("model", "backing"):
        trees.plant(scratch / name)
    job = start_job(2, *BRIEF_LEASES, *(["--backing", scratch / "backing"] if backed else []))
    if not backed:
        trees.plant(job.mounts[0])
    trees.warm(job.mounts[1])
    for _ in range(12):
        time.sleep(LEASE_S / 10)
        if reader == "busy":
            os.lstat(job.mounts[1] / "create/d/file")
    trees.change(scratch / "model", job.mounts[0])
    assert trees.look(job.mounts[1]) == trees.look(scratch / "model")


def test_a_name_that_the_kernel_has_carried_through_a_rename_is_recalled(start_job):
    job = start_job(2)
    (job.mounts[0] / "old").touch()
    (job.mounts[0] / "busy").mkdir()
    time.sleep(0.3)
    (job.mounts[1] / "old").stat()
    # So that the new name's absence gets no lease.
    (job.mounts[0] / "busy/other").touch()
    (job.mounts[1] / "old").rename(job.mounts[1] / "busy/new")
    time.sleep(0.2)
    (job.mounts[0] / "busy/new").rename(job.mounts[0] / "busy/newer")
    assert not (job.mounts[1] / "busy/new").exists()


@pytest.mark.medium
def test_nodes_that_remove_each_others_cached_names_at_once_both_finish(start_job):
    """Each holds the directory's lock, which the other's recall needs."""
    def remove(node):
        for name in NAMES[node:40:2]:
            os.unlink(job.mounts[node] / "d" / name)
            assert not (job.mounts[1 - node] / "d" / name).exists()

    job = start_job(2, *BRIEF_LEASES)
    fill(job.mounts[0] / "d")
    time.sleep(0.3)
    for mount in job.mounts:
        assert all((mount / "d" / name).exists() for name in NAMES[:40])
    with ThreadPoolExecutor() as pool:
        list(pool.map(remove, [0, 1]))


def test_a_name_may_appear_in_a_backing_directory_that_has_not_been_listed(start_job, scratch):
    (scratch / "backing/d").mkdir(parents=True)
    job = start_job(2, "--backing", scratch / "backing")
    time.sleep(trees.QUIET_S)
    assert not (job.mounts[1] / "d/late").exists()
    (scratch / "backing/d/late").touch()
    assert (job.mounts[1] / "d/late").exists()


SLOW_LOOKUPS = """
import os, sys
print(flush=True)
os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
while True:
    os.makedirs(sys.argv[1], exist_ok=True)
"""


def test_a_slow_lookup_does_not_undo_this_nodes_change_to_a_directory(dirs):
    """Making a directory that exists has the kernel look it up, and take in its attributes when it next runs."""
    top = dirs[0] / "top"
    top.mkdir()
    with subprocess.Popen([sys.executable, "-c", SLOW_LOOKUPS, top], stdout=subprocess.PIPE) as looker:
        try:
            looker.stdout.readline()
            for change, links in [(os.mkdir, 3), (os.rmdir, 2)] * 200:
                change(top / "sub")
                time.sleep(0.002)
                assert top.stat().st_nlink == links
        finally:
            looker.kill()
