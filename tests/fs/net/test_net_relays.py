"""What many nodes ask of one home is answered by relays, and what few ask goes straight there."""

import operator
import os
import time

import pytest

from harness import trees
from harness.files import error_of
from harness.host import wait_until
from harness.splits import make_split

NODES = 8
LEASE_S = 1
NAMES = [f"n{number}" for number in range(60)]


def counts(job, name):
    return [node["network"][name] for node in job.status()["nodes"]]


def cost(count, work):
    """What `work` adds to a count, beyond what asking for that does; and how many leases' time it has taken."""
    began, first, before = time.monotonic(), count(), count()
    work()
    return count() - before - (before - first), (time.monotonic() - began) / LEASE_S


def plant(top):
    for name in NAMES:
        (top / name).mkdir(parents=True)
        (top / name / "link").symlink_to(name)


def walk(top):
    for name in NAMES:
        assert error_of(os.stat, top / name / "absent") == "ENOENT"
        assert os.readlink(top / name / "link") == name
        assert os.listdir(top / name) == ["link"]
        assert os.listxattr(top / name) == []


@pytest.mark.medium
def test_a_tree_that_all_nodes_walk_costs_its_home_little_and_a_private_one_no_detour(start_job, home, monkeypatch):
    monkeypatch.setenv("STAGEFS_TEST_WATCH_MS", "600000")
    tops = ["first", "second", "third"]
    for top in tops:
        plant(home / top / "shared")
        plant(home / top / "private")
    job = start_job(NODES, "--backing", home)
    time.sleep(trees.QUIET_S)

    def excess_calls(top):
        for mount in job.mounts[1:4]:
            walk(mount / top / "shared")
        served, leases = cost(lambda: counts(job, "calls_served")[0],
                              lambda: [walk(mount / top / "shared") for mount in job.mounts[4:]])
        # Each of the four has five questions for each name.
        at_home = served - 3 * len(NAMES) - 4 * leases
        served, leases = cost(lambda: sum(counts(job, "calls_served")[1:]),
                              lambda: walk(job.mounts[-1] / top / "private"))
        return max(at_home, served - len(NAMES) - 4 * NODES * leases)

    # A relay that gets no CPU for a second is passed over, and all that it has lent is asked for again.
    assert any(excess_calls(top) <= 0 for top in tops)


@pytest.mark.medium
def test_paths_in_steady_use_have_their_leases_extended_by_relays(start_job):
    job = start_job(2 * NODES, "--timeout", f"{4 * LEASE_S}s")
    (job.mounts[0] / "run/config").mkdir(parents=True)
    for node, mount in enumerate(job.mounts):
        (mount / f"run/{node}").mkdir()
    time.sleep(trees.QUIET_S)
    # After names that no other node asks for, each goes straight to node 0 for its own directory too.
    for node, mount in enumerate(job.mounts):
        os.stat(mount / "run/config")
        assert not any((mount / f"run/{node}.{name}").exists() for name in NAMES[:20])

    def use_for_a_lease():
        end = time.monotonic() + LEASE_S
        while time.monotonic() < end:
            for node, mount in enumerate(job.mounts):
                os.stat(mount / "run/config")
                os.stat(mount / f"run/{node}")
            time.sleep(LEASE_S / 20)

    def calls_a_lease():
        served, leases = cost(lambda: counts(job, "calls_served")[0], use_for_a_lease)
        return served / leases

    # By itself, each node would ask twice.
    wait_until(lambda: calls_a_lease() < len(job.mounts), "few nodes call node 0")


class SplitDirectory:
    """One of node 0's, with `count` files that `maker` has made."""

    def __init__(self, job, maker, count):
        self.paths = [mount / "d" for mount in job.mounts]
        self.names = {str(number) for number in range(count)}
        make_split(job, self.paths[0])
        for name in self.names:
            os.mknod(self.paths[maker] / name)

    def add_a_name(self, node):
        name = str(len(self.names))
        os.mknod(self.paths[node] / name)
        self.names.add(name)

    def let_it_be_quiet(self):
        os.stat(self.paths[0])
        time.sleep(trees.QUIET_S)

    def list_on(self, node):
        assert sorted(os.listdir(self.paths[node])) == sorted(self.names)


@pytest.mark.medium
def test_a_listing_of_a_split_directory_costs_its_home_no_call_for_each_piece_and_is_cached(start_job, monkeypatch):
    monkeypatch.setenv("STAGEFS_TEST_SPLIT", "5")
    job = start_job(3)
    directory = SplitDirectory(job, maker=2, count=1500)

    def is_cheap():
        directory.add_a_name(2)
        directory.let_it_be_quiet()
        beyond_a_shards, _ = cost(lambda: operator.sub(*counts(job, "calls_served")[:2]), lambda: directory.list_on(2))
        again, _ = cost(lambda: counts(job, "calls_served")[1], lambda: directory.list_on(2))
        return beyond_a_shards <= 3 and not again

    wait_until(is_cheap, "home serves about as many calls as the other shard, and that none for a second listing")
    directory.add_a_name(1)
    directory.list_on(2)


@pytest.mark.medium
def test_relays_pass_on_the_listing_of_a_split_directory_and_its_recall(start_job, relays, monkeypatch):
    """Node 4 borrows from node 2. Node 3 lends to nobody, and its shard lies beyond the first piece."""
    monkeypatch.setenv("STAGEFS_TEST_SPLIT", "5")
    job = start_job(5)
    directory = SplitDirectory(job, maker=0, count=1200)

    def spares_the_shard():
        directory.add_a_name(0)
        directory.let_it_be_quiet()
        directory.list_on(2)
        return not cost(lambda: counts(job, "calls_served")[3], lambda: directory.list_on(4))[0]

    wait_until(spares_the_shard, "node 4 lists the directory without a call to node 3")
    for node in range(len(job.mounts)):
        directory.add_a_name(node)
        directory.list_on(4)
        directory.let_it_be_quiet()
        directory.list_on(4)
