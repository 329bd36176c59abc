"""A change is seen by the next call of a node that has borrowed its leases, whatever becomes of the relays between.

Node 0 is home. It lends to node 1, that to nodes 2 and 3, and node 2 to node 4.
"""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import trees
from harness.faults import once_back, resume
from harness.signals import kill, stopped

LEASE_S = 1
BRIEF_LEASES = ("--timeout", f"{4 * LEASE_S}s")
LEAF = 4

pytestmark = pytest.mark.usefixtures("relays")


@pytest.fixture
def model(scratch):
    """The tree as it is once it has been changed."""
    trees.plant(scratch / "model")
    trees.change(scratch / "model")
    return trees.look(scratch / "model")


@pytest.fixture
def warm_job(start_job):
    job = start_job(5, *BRIEF_LEASES)
    trees.plant(job.mounts[0])
    trees.warm(job.mounts[LEAF])
    return job


@pytest.mark.medium
def test_a_relay_sees_its_own_changes_and_passes_their_recalls_on(warm_job, model):
    trees.warm(warm_job.mounts[2])
    trees.warm(warm_job.mounts[LEAF])
    trees.change(warm_job.mounts[2])
    for node in (LEAF, 2, 1):
        assert trees.look(warm_job.mounts[node]) == model


@pytest.mark.medium
def test_a_node_that_was_idle_hears_of_changes_with_its_next_term(warm_job, model):
    idle_until = time.monotonic() + 1.2 * LEASE_S
    while time.monotonic() < idle_until:
        trees.look(warm_job.mounts[2])
    trees.change(warm_job.mounts[0])
    assert trees.look(warm_job.mounts[LEAF]) == model


@pytest.mark.slow
@pytest.mark.parametrize("relay", [1, 2])
def test_a_stopped_relay_is_outwaited_and_passed_over(warm_job, model, relay):
    with stopped(warm_job.pids[relay]):
        trees.change(warm_job.mounts[0], names=["remove"])
        assert not os.path.lexists(warm_job.mounts[LEAF] / "remove/d/file")
        trees.warm(warm_job.mounts[LEAF])
    # Its late answers must not extend what the others have borrowed since.
    trees.change(warm_job.mounts[0], names=trees.CHANGES.keys() - {"remove"})
    for node in (LEAF, relay):
        assert once_back(trees.look, warm_job.mounts[node]) == model


@pytest.mark.slow
def test_a_dead_relay_fails_no_call_and_its_successor_extends_nothing_old(warm_job, model):
    early = ["create", "chmod", "retarget"]
    kill(warm_job.pids[2])
    trees.change(warm_job.mounts[0], names=early)
    assert trees.look(warm_job.mounts[LEAF], early).items() <= model.items()
    resume(warm_job)
    trees.warm(warm_job.mounts[LEAF])
    kill(warm_job.pids[1])
    resume(warm_job)
    trees.change(warm_job.mounts[0], names=trees.CHANGES.keys() - early)
    assert once_back(trees.look, warm_job.mounts[LEAF]) == model


@pytest.mark.slow
def test_a_relay_that_is_cut_off_leaves_no_node_below_it_behind(make_cluster, start_job, model):
    cluster = make_cluster(3)
    job = start_job(cluster, *BRIEF_LEASES)
    here, relay, leaf = (node.path(job.mounts[0]) for node in cluster.nodes)
    trees.plant(here)
    trees.warm(leaf)
    cluster.set_link("n2", False)
    trees.change(here, names=["rename", "retarget"])
    assert trees.look(leaf, ["rename", "retarget"]).items() <= model.items()
    cluster.set_link("n2", True)
    assert once_back(trees.look, relay, ["rename", "retarget"]).items() <= model.items()


@pytest.mark.slow
def test_a_stopped_borrowers_kernel_answers_nothing_stale_and_its_open_file_outlives_its_name(warm_job, model):
    leaf = warm_job.mounts[LEAF]
    paths = [f"{name}/{below}" for name in trees.CHANGES for below in trees.LOOKED_AT]
    (warm_job.mounts[0] / "doomed").write_text("still here")
    assert (leaf / "doomed").read_text() == "still here"
    with (leaf / "doomed").open() as doomed, ThreadPoolExecutor(len(paths)) as pool:
        trees.look(leaf)
        with stopped(warm_job.pids[LEAF]):
            (warm_job.mounts[0] / "doomed").unlink()
            trees.change(warm_job.mounts[0])
            seen = {path: pool.submit(once_back, trees.facts, leaf / path) for path in paths}
            trees.warm(warm_job.mounts[0], ["create"])
        assert {path: answer.result() for path, answer in seen.items()} == model
        assert once_back(os.fstat, doomed.fileno()).st_nlink == 0
        assert once_back(doomed.read) == "still here"
