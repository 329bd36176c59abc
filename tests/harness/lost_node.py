"""Loses a node of a job with two copies, and brings it back."""

import json
import os
import shutil

from harness import rescue
from harness.host import wait_until
from harness.second_copy import kill


def settle(job):
    """A file counts as closed in good order only once the kernel has released it, which `statvfs` waits for."""
    for mount in job.mounts:
        os.statvfs(job.host.path(mount))


def filled(job):
    """Returns the tree, as rescue.describe() gives it. Every node has names and data, and others' below its own."""
    rescue.fill(job.mounts)
    settle(job)
    return rescue.describe(job.mounts[0])


def wipe(job, *nodes):
    for node in nodes:
        for folder in job.stores[node].iterdir():
            shutil.rmtree(folder)


def lose(job, *nodes):
    kill(job, *nodes)
    wipe(job, *nodes)


def up(job, *words, status=0, **options):
    """`up --resume`. Returns what it printed to standard error."""
    done = job.stagectl("up", *job.options, "--log", job.logs, "--resume", *words, status=status, **options)
    if not done.returncode:
        job.pids = [node["pid"] for node in job.status()["nodes"]]
    return done.stderr


def rebuild(job, *words, **options):
    return up(job, "--rebuild", *words, **options)


def node_status(job, node, asked):
    return json.loads(job.stagectl("status", job.mounts[asked], "--json", status=None).stdout)["nodes"][node]


def assert_tree(top, wanted):
    """A node may show a directory's old time until its lease ends."""
    try:
        wait_until(lambda: rescue.describe(top) == wanted, "the tree is as it was", seconds=5)
    except AssertionError:
        assert rescue.describe(top) == wanted


def assert_saved(target, wanted):
    """`out` leaves FIFOs out."""
    assert rescue.describe(target) == {name: entry for name, entry in wanted.items() if entry["mode"][0] != "p"}
