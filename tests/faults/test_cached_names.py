"""A node that cannot be told of a change no longer believes its caches, or its kernel's, once that has returned."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import trees
from harness.faults import SHORT, once_back, resume
from harness.files import error_of
from harness.signals import kill, stopped


def plant_and_warm(model, here, there):
    for top in (model, here):
        trees.plant(top)
    trees.warm(there)
    trees.change(model)


@pytest.mark.slow
def test_the_kernel_of_a_stopped_daemon_answers_nothing_stale(start_job, scratch):
    job = start_job(2, "--timeout", "4s")
    plant_and_warm(scratch / "model", *job.mounts)
    paths = [f"{name}/{below}" for name in trees.CHANGES for below in trees.LOOKED_AT]
    with ThreadPoolExecutor(len(paths)) as pool, stopped(job.pids[1]):
        trees.change(job.mounts[0])
        # Whatever the kernel answers by itself, it answers now.
        seen = {path: pool.submit(once_back, trees.facts, job.mounts[1] / path) for path in paths}
        trees.warm(job.mounts[0], ["create"])
    assert {path: answer.result() for path, answer in seen.items()} == trees.look(scratch / "model")


@pytest.mark.slow
def test_a_node_that_is_cut_off_knows_no_name_and_no_absence(make_cluster, start_job, scratch):
    cluster = make_cluster(2)
    job = start_job(cluster, *SHORT)
    here, there = (node.path(job.mounts[0]) for node in cluster.nodes)
    plant_and_warm(scratch / "model", here, there)
    inside = {name: os.open(there / name / "d", os.O_RDONLY) for name in ("create", "remove")}
    cluster.set_link("n2", False)
    trees.change(here)
    assert error_of(lambda: os.lstat("new", dir_fd=inside["create"])) == "EIO"
    assert error_of(lambda: os.lstat("file", dir_fd=inside["remove"])) == "EIO"
    assert error_of(os.listdir, inside["create"]) == "EIO"
    cluster.set_link("n2", True)
    for fd in inside.values():
        os.close(fd)
    assert once_back(trees.look, there) == trees.look(scratch / "model")


@pytest.mark.slow
def test_a_restarted_home_extends_none_of_its_predecessors_leases(start_job, scratch):
    job = start_job(2, "--timeout", "4s")
    plant_and_warm(scratch / "model", *job.mounts)
    kill(job.pids[0])
    resume(job)
    trees.change(job.mounts[0])
    assert once_back(trees.look, job.mounts[1]) == trees.look(scratch / "model")
