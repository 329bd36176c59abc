"""How many calls between nodes an operation costs, recalls aside. A call is a request and its reply."""

import json
import os
import time
from contextlib import contextmanager

import pytest

from harness.files import opened
from harness.host import HERE, SOURCE, run

NAMES = [f"f{number}" for number in range(200)]
# Renewing leases on the directory and the root costs a few calls a second, however many operations there are.
RENEWALS = 5
LEASE_S = 2


def calls(job):
    return sum(node["network"]["calls_sent"] - node["network"]["recalls_sent"] for node in job.status()["nodes"])


@contextmanager
def costs(job, most, least=0):
    """Judges the calls of all nodes, for each name. Asking for the counts costs some too."""
    start, first, before = time.monotonic(), calls(job), calls(job)
    yield
    spent = calls(job) - before - (before - first)
    renewals = RENEWALS * (4 + time.monotonic() - start)
    assert least * len(NAMES) <= spent <= most * len(NAMES) + renewals, f"{spent / len(NAMES)} calls each"


def create(directory):
    for name in NAMES:
        with opened(directory / name) as fd:
            os.write(fd, b"x")


def each(function, directory):
    for name in NAMES:
        function(directory / name)


@pytest.fixture(params=[3, 8])
def seen(request, start_job):
    """A job, and a directory that node 1 made as each node names it."""
    job = start_job(request.param)
    (job.mounts[1] / "d").mkdir()
    return job, [mount / "d" for mount in job.mounts]


def test_a_nodes_own_directory_costs_nothing(seen):
    job, dirs = seen
    with costs(job, 0):
        create(dirs[1])
        each(os.stat, dirs[1])
        assert len(os.listdir(dirs[1])) == len(NAMES)
        each(lambda path: path.rename(path.with_suffix(".new")).rename(path), dirs[1])
        each(os.unlink, dirs[1])
        each(os.mkdir, dirs[1])
        each(os.rmdir, dirs[1])


def test_another_nodes_directory(seen):
    job, dirs = seen
    with costs(job, 2, least=1):
        create(dirs[2])
    with costs(job, 2):
        each(os.stat, dirs[0])
    with costs(job, 3, least=1):
        each(os.unlink, dirs[2])


def test_nodes_that_change_one_directory_side_by_side(seen):
    """Keeping its times true costs each node a few calls at the start, and none for each name."""
    job, dirs = seen
    with costs(job, 2 * (2 + 0.2), least=2):
        for name in NAMES:
            for node in (0, 2):
                os.mknod(dirs[node] / f"{name}.{node}")


def test_stat_in_a_directory_that_others_fill_leaves_little_to_recall(seen):
    def recalls():
        return sum(node["network"]["recalls_sent"] for node in job.status()["nodes"])

    job, dirs = seen
    for name in NAMES:
        last_change = time.monotonic()
        os.mknod(dirs[2] / name)
    for name in NAMES[:12]:
        os.stat(dirs[0] / name)
    before = recalls()
    is_being_filled = time.monotonic() < last_change + LEASE_S
    each(os.unlink, dirs[2])
    assert recalls() - before < len(NAMES) / 2 or not is_being_filled


def test_removing_a_third_nodes_file(seen):
    """The kernel looks a name up before it removes it."""
    job, dirs = seen
    create(dirs[2])
    with costs(job, 2 + 3, least=3):
        each(os.unlink, dirs[0])


def measure(script, scratch, *words):
    build = HERE.programs["stagectl"].parents[1]
    done = run(SOURCE / "bench/measure" / script, "--build", build, "--dir", scratch, "--json", *words)
    assert not list(scratch.iterdir())
    return json.loads(done.stdout)


@pytest.mark.slow
def test_measure_scale_counts_and_predicts(scratch):
    result = measure("scale", scratch, "--nodes", "2,3,4", "--ranks", 2)
    assert [each["nodes"] for each in result["runs"]] == [2, 3, 4]
    assert sum(result["runs"][-1]["loads"]["one directory"]["sent"]) >= 3 * 2 * 8 / 2
    assert all(figure["value"] > 0 and figure["error"] >= 1 for figure in result["predictions"]["3400"].values())


@pytest.mark.slow
def test_measure_hotspots_finds_the_home_of_a_small_directory(scratch):
    creates, *_ = measure("hotspots", scratch, "directory", "--nodes", 3, "--files", 10)
    assert creates["by_node"]["served"][1] == creates["most_served"] >= 2 * 10
    assert creates["calls_ratio"] == pytest.approx(3 * creates["most_served"] / sum(creates["by_node"]["served"]))
