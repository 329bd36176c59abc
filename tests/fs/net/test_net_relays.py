"""What many nodes ask of one home is answered by relays, and what few ask goes straight there."""

import os
import time

import pytest

from harness import trees
from harness.files import error_of
from harness.host import wait_until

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
    plant(home / "shared")
    plant(home / "private")
    job = start_job(NODES, "--backing", home)
    time.sleep(trees.QUIET_S)
    for mount in job.mounts[1:4]:
        walk(mount / "shared")
    served, leases = cost(lambda: counts(job, "calls_served")[0], lambda: [walk(m / "shared") for m in job.mounts[4:]])
    # Each of the four has five questions for each name.
    assert served <= 3 * len(NAMES) + 4 * leases

    def relayed():
        return sum(counts(job, "calls_served")[1:])

    served, leases = cost(relayed, lambda: walk(job.mounts[-1] / "private"))
    assert served <= len(NAMES) + 4 * NODES * leases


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
