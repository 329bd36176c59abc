"""What goes to all nodes, or comes from all, takes relays; and a relay's trouble is nobody else's."""

import fcntl
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from harness.backing import flush
from harness.connections import peers
from harness.files import MIB, opened
from harness.host import wait_until
from harness.job import TRANSPORT
from harness.signals import kill, stopped
from harness.staging import big, stage, start, temps, texts, write

pytestmark = pytest.mark.skipif(TRANSPORT != "tcp", reason="a provider has connections of its own")

# With these, node 5 calls node 0 through node 2, and node 0 calls it through node 3.
SMALL_TREE = (6, "--fan-out", 2)
LEAF, RELAY = 5, 2
# No caller runs out of patience with its relay.
PATIENT = ("--timeout", "10m")


def network(job, node=0):
    return job.status()["nodes"][node]["network"]


def calls_sent_by_node_0(job, action):
    """Asking for the count costs some too."""
    first, before = network(job)["calls_sent"], network(job)["calls_sent"]
    action()
    return network(job)["calls_sent"] - before - (before - first)


@pytest.mark.medium
def test_node_0_of_a_large_job_talks_to_few_for_statfs_reports_and_phases(start_job, scratch):
    def ask_and_count_peers():
        with ThreadPoolExecutor(32) as pool:
            sizes = {space.f_blocks * space.f_frsize for space in pool.map(os.statvfs, job.mounts * 3)}
        assert {round(size / (64 * MIB)) for size in sizes} == {32}
        job.stagectl("report", job.mounts[0])
        return len(peers(job, 0))

    job = start_job(32, "--capacity", "64M", *PATIENT)
    # A call that is held up has all nodes pinged.
    wait_until(lambda: ask_and_count_peers() < 16, "node 0 has few peers", seconds=60)

    (job.mounts[9] / "d").mkdir()
    for node, mount in enumerate(job.mounts):
        (mount / f"d/{node}").write_text(str(node))
    sent = calls_sent_by_node_0(job, lambda: stage("out", job.mounts[9] / "d", scratch / "out"))
    assert texts(scratch / "out") == {str(node): str(node) for node in range(32)}
    assert sent < 5 * 31, "each of five phases has called each node"
    assert network(job, 9)["connections"] < 2.5 * 31, "each node has had the one that was asked make a probe"


def test_a_flush_calls_only_the_nodes_that_have_changes(start_job, scratch):
    top = write(scratch / "backing", {"old": "old"})
    job = start_job(*SMALL_TREE, "--backing", top, *PATIENT)
    for node in LEAF, 1, LEAF:
        (job.mounts[node] / "new").write_text(str(node))
        flush(job)
        assert texts(top) == {"old": "old", "new": str(node)}
    wait_until(lambda: flush(job) == "" and 4 not in peers(job, 0), "the flusher leaves node 4 to its relay")
    # A node that was found clean wakes the flusher again.
    (job.mounts[4] / "new").write_text("unasked")
    wait_until(lambda: texts(top).get("new") == "unasked", "it has been written back")


@pytest.mark.medium
def test_idle_connections_are_closed_and_opened_again(start_job):
    job = start_job(*SMALL_TREE, "--timeout", "3s")
    (job.mounts[0] / "f").write_bytes(big(MIB))
    assert all((mount / "f").read_bytes() == big(MIB) for mount in job.mounts)
    wait_until(lambda: not any(peers(job, node) for node in range(6)), "all connections are closed")
    (job.mounts[LEAF] / "f").write_text("new")
    assert (job.mounts[1] / "f").read_text() == "new"


@pytest.mark.medium
def test_a_transfer_goes_round_a_stopped_relay_and_counts_nothing_twice(start_job, scratch):
    """The relay passes on what it holds once it runs again."""
    job, data = start_job(*SMALL_TREE), big(12 * MIB)
    (job.mounts[LEAF] / "f").write_bytes(data)
    (scratch / "out").mkdir()

    def copied():
        with suppress(FileNotFoundError):
            return max(path.stat().st_blocks * 512 for path in [scratch / "out", *temps(scratch / "out")])
        return len(data)

    def has_copied(count):
        return lambda: (scratch / "out/f").exists() or copied() >= count

    number = start("out", "--bwlimit", "6M", job.mounts[0] / "f", scratch / "out/f")
    wait_until(has_copied(MIB), "the copy has begun")
    with stopped(job.pids[RELAY]):
        wait_until(has_copied(copied() + 3 * MIB), "it has gone on")
    [result] = json.loads(job.stagectl("wait", "--json", "--mount", job.mounts[0], number).stdout)
    assert (result["state"], result["files"], result["bytes"]) == ("done", 1, len(data))
    assert (scratch / "out/f").read_bytes() == data


@pytest.mark.medium
def test_sessions_outlast_their_relay(start_job):
    job = start_job(*SMALL_TREE, "--timeout", "4s")
    (job.mounts[0] / "f").touch()
    with ExitStack() as stack:
        fds = {node: stack.enter_context(opened(job.mounts[node] / "f")) for node in (1, 3, 4, LEAF)}
        for node, fd in fds.items():
            fcntl.lockf(fd, fcntl.LOCK_EX, 1, node)
        wait_until(lambda: peers(job, 0) <= {1, RELAY}, "they renew through relays")
        kill(job.pids[RELAY])
        wait_until(lambda: "cannot reach node 2" in job.log_tails(), "a renewal has missed its relay")
        with opened(job.mounts[0] / "f") as rival, pytest.raises(BlockingIOError):
            fcntl.lockf(rival, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, LEAF)
        assert os.pwrite(fds[LEAF], b"x", 0) == 1
