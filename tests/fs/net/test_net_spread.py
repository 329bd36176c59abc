"""What many nodes read passes from node to node. With node 0 as its home, node n gets it from node n // 2."""

import json
import mmap
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

import pytest

from harness.faults import ENDLESS
from harness.files import MIB, assert_everywhere, assert_same, noise, opened, together
from harness.host import wait_until
from harness.prefetch import await_no_copies, bytes_read, copy_bytes
from harness.signals import stopped

NODES = 12
# So large that it is judged by itself, whatever a node has read before.
CONTENT = noise(8 * MIB + 5)
LEASE_S = 2


def served(job):
    """The bytes that each node has given to others."""
    return [node["io"]["read"]["served_bytes"]
            for node in json.loads(job.stagectl("report", job.mounts[0], "--json").stdout)["nodes"]]


def calls_served(job):
    return [node["network"]["calls_served"] for node in job.status()["nodes"]]


def put(job, name, content):
    """Node 0 makes the file. Its release may still be on the way when close() returns, but comes before an open."""
    (job.mounts[0] / name).write_bytes(content)
    (job.mounts[0] / name).open().close()
    return [mount / name for mount in job.mounts]


def in_turn(function, arguments):
    return [function(number, argument) for number, argument in enumerate(arguments)]


def read_all(_, path):
    assert_same(path.read_bytes(), CONTENT, path)


@pytest.mark.medium
def test_only_what_many_read_is_spread(start_job):
    job = start_job(NODES, "--no-passthrough")
    paths = put(job, "pair", CONTENT)
    in_turn(lambda _, path: path.stat(), paths)
    in_turn(read_all, [paths[7], paths[11]])
    for node, path in enumerate(put(job, "restart", bytes(3 * NODES * MIB))):
        with opened(path, os.O_RDONLY) as fd:
            assert os.pread(fd, 4096, 3 * node * MIB) == bytes(4096)
    assert not any(served(job)[1:]) and not any(copy_bytes(job))

    for order in in_turn, together:
        before = served(job)
        order(read_all, put(job, order.__name__, CONTENT))
        assert max(now - then for now, then in zip(served(job), before)) <= NODES // 2 * len(CONTENT)

    with opened(job.mounts[9] / "together") as fd:
        os.pwrite(fd, b"new", 3 * MIB)
        assert_everywhere(job.mounts, "together", CONTENT[:3 * MIB] + b"new" + CONTENT[3 * MIB + 3:])
    for name in "pair", "restart", "in_turn", "together":
        (job.mounts[0] / name).unlink()
    await_no_copies(job)


@pytest.mark.medium
def test_a_node_in_between_may_be_full_stopped_or_dead(start_job, relays):
    job = start_job(5, "--capacity", "48M", "--no-passthrough", *ENDLESS)
    paths = {name: put(job, name, CONTENT)[4] for name in ("full", "stopped", "dead")}
    (job.mounts[2] / "ballast").write_bytes(bytes(47 * MIB))
    read_all(4, paths["full"])
    assert served(job)[2] and copy_bytes(job)[2] < len(CONTENT)
    os.kill(job.pids[2], signal.SIGSTOP)
    try:
        read_all(4, paths["stopped"])
    finally:
        os.kill(job.pids[2], signal.SIGCONT)
    os.kill(job.pids[1], signal.SIGKILL)
    read_all(4, paths["dead"])
    job.destroy()


@pytest.mark.medium
def test_a_silent_home_does_not_multiply_the_tries_at_each_level(start_job, relays):
    job = start_job(9, "--no-passthrough", *ENDLESS)
    paths = put(job, "input", b"")
    paths[3].write_bytes(CONTENT)
    paths[3].open().close()
    with opened(paths[8], os.O_RDONLY) as fd, ThreadPoolExecutor() as pool:
        before = calls_served(job)[1]
        os.fstat(fd)
        with stopped(job.pids[0]):
            reading = pool.submit(os.pread, fd, 100, 0)
            wait([reading], LEASE_S)
        assert reading.result() == CONTENT[:100]
    assert calls_served(job)[1] - before < 300


@pytest.mark.medium
def test_a_long_open_that_home_has_not_heard_of_sees_a_write_and_outlives_the_name(start_job, relays):
    job = start_job(5, "--no-passthrough")
    changed, removed = put(job, "changed", CONTENT)[4], put(job, "removed", CONTENT)[4]
    with ExitStack() as stack:
        view = stack.enter_context(mmap.mmap(stack.enter_context(opened(changed, os.O_RDONLY)), 0, prot=mmap.PROT_READ))
        fd = stack.enter_context(opened(removed, os.O_RDONLY))
        assert view[:3] == CONTENT[:3]
        time.sleep(1.25 * LEASE_S)
        with opened(job.mounts[3] / "changed") as writer:
            os.pwrite(writer, b"new", 0)
            assert view[:3] == b"new"
        (job.mounts[3] / "removed").unlink()
        wait_until(lambda: not any(copy_bytes(job)), "no replica is left")
        assert_same(os.pread(fd, 2 * len(CONTENT), 0), CONTENT)


def test_a_tree_in_the_backing_directory_is_read_once(start_job, pfs):
    files = {f"module{number}": noise(number * 3000, number) for number in range(40)} | {"library": CONTENT}
    for name, content in files.items():
        (pfs.backing / name).write_bytes(content)
    job = start_job(NODES, "--backing", pfs.path)
    pfs.start_log()
    together(lambda _, mount: [assert_same((mount / name).read_bytes(), files[name], name) for name in files],
             job.mounts)
    total = sum(map(len, files.values()))
    assert bytes_read(pfs) == total
    assert max(served(job)) <= NODES // 2 * total


def test_a_map_from_before_an_eviction_does_not_spare_an_open_its_look(start_job, relays, home, monkeypatch):
    monkeypatch.setenv("STAGEFS_TEST_WATCH_MS", "-1")
    (home / "f").write_bytes(b"old" * 1000)
    (home / "filler").write_bytes(bytes(12 * MIB))
    job = start_job(4, "--backing", home, "--capacity", "4M", "--no-passthrough")
    for node in 0, 2:
        assert (job.mounts[node] / "f").read_bytes() == b"old" * 1000
    (job.mounts[0] / "filler").read_bytes()
    assert not job.where(job.mounts[0] / "f").get(0)
    (home / "f").write_bytes(b"newer" * 1000)
    assert (job.mounts[3] / "f").read_bytes() == b"newer" * 1000
