"""What a node may use: several disks, and some of the cores."""

import json
import os
import shlex
from pathlib import Path

import pytest

from harness import leftovers
from harness.host import stagectl, wait_until
from harness.signals import kill
from harness.stagectl import MIB, one_message, tree


def stores(*paths):
    return [word for path in paths for word in ("--store", path)]


def test_two_disks_hold_a_file_larger_than_either_and_resume_in_any_order(make_cluster, cleanup):
    cluster = make_cluster(1)
    host, mount, a, b, c = cluster.nodes[0], *(cluster.disk / name for name in "mabc")
    host.script([line for disk in (a, b, c)
                 for line in (["mkdir", disk], ["mount", "-t", "tmpfs", "-o", "size=96m", "none", disk])])
    cleanup.callback(host.stagectl, "down", "--force", "--discard", status=None)
    host.stagectl("up", "--mount", mount, *stores(a, b))
    [node] = json.loads(host.stagectl("status", "--json").stdout)["nodes"]
    assert [Path(path).parent for path in node["stores"]] == [a, b] and node["store"] == node["stores"][0]
    data = os.urandom(MIB + 1) * 110
    host.path(mount / "f").write_bytes(data)
    command = shlex.split(host.stagectl("down", "--keep").stderr.partition("run:\n")[2])
    assert command[-4:] == list(map(str, stores(a, b)))

    for wrong in ([a], [b], [a, c], [a, b, c]):
        one_message(host.stagectl("up", "--resume", "--mount", mount, *stores(*wrong), status=1), "had 2 stores")
    host.stagectl("up", "--resume", "--mount", mount, *stores(b, a))
    assert host.path(mount / "f").read_bytes() == data
    host.stagectl("down", "--discard")
    assert tree(host.path(cluster.disk)) == ["a", "b", "c"]


def test_every_folder_goes_after_a_failed_start_and_after_a_crash(up, scratch, store):
    other = scratch / "other"
    one_message(up(scratch / "m", *stores(store, other), status=1), other, "make that directory")
    other.symlink_to(store)
    one_message(up(scratch / "m", *stores(store, other), status=1), "name each disk once")
    other.unlink()
    other.mkdir()
    assert "same file system" in up(scratch / "m", *stores(store, other)).stderr
    kill(json.loads(stagectl("status", scratch / "m", "--json").stdout)["nodes"][0]["pid"])
    stagectl("down", scratch / "m", "--discard")
    assert tree(scratch) == ["other", "store"]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_cpus_binds_every_thread_and_the_staging_worker(start_job, scratch):
    core = max(os.sched_getaffinity(0))
    job = start_job(1, "--cpus", core)
    (scratch / "slow").write_bytes(os.urandom(4 * MIB))
    job.stagectl("in", "--async", "--bwlimit", "8M", scratch / "slow", job.mounts[0] / "f")
    tasks = Path(f"/proc/{job.pids[0]}/task")
    workers = wait_until(lambda: [pid for task in tasks.iterdir()
                                  for pid in leftovers.proc_file(job.pids[0], f"task/{task.name}/children").split()],
                         "a worker runs")
    threads = [int(name) for pid in (job.pids[0], *workers) for name in os.listdir(f"/proc/{pid}/task")]
    assert len(threads) > 2 and all(os.sched_getaffinity(thread) == {core} for thread in threads)


def test_cores_that_the_node_lacks(up, scratch, store):
    one_message(up(scratch / "m", "--store", store, "--cpus", "8190-8191", status=1), "node 0", "none of them")
    assert "only 1 of the 2" in up(scratch / "m", "--store", store, "--cpus",
                                   f"{min(os.sched_getaffinity(0))},8191").stderr
