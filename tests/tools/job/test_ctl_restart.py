"""`up --resume` on a job that runs: dead nodes come back, and no others are touched."""

import json
import os
import signal

import pytest

from harness.host import wait_until
from harness.signals import kill, stopped
from harness.stagectl import MIB, one_message, states

TIMEOUT = ("--timeout", "2s")


def restart(job, *options, host=None, status=0):
    """Returns what it printed, and notes the new daemons for the clean-up."""
    host = host or job.host
    done = host.stagectl("up", *job.options, "--log", job.logs, "--resume", *options, status=status)
    nodes = json.loads(host.stagectl("status", job.mounts[0], "--json", status=None).stdout)["nodes"]
    job.pids = [node["pid"] for node in nodes]
    return done


def on(job, node, name):
    host = job.cluster.nodes[node] if hasattr(job, "cluster") else job.host
    return host.path(job.mounts[node] / name)


def fill(job):
    data = os.urandom(len(job.mounts) * MIB)
    on(job, 1, "f").write_bytes(data)
    assert len(job.where(job.mounts[0] / "f")) == len(job.mounts)
    return data


def assert_whole(job, data):
    wait_until(lambda: set(states(job)) == {"up"}, "every node is up")
    for node in range(len(job.mounts)):
        assert on(job, node, "f").read_bytes() == data
        on(job, node, f"new{node}").write_bytes(data)
    assert on(job, 0, "new1").read_bytes() == data


@pytest.mark.medium
@pytest.mark.parametrize("dead", [[1], pytest.param([0], marks=pytest.mark.slow),
                                  pytest.param([0, 2], marks=pytest.mark.slow)])
def test_only_dead_nodes_are_restarted(dead, start_job):
    job = start_job(3, "--layout", "stripe")
    data, before = fill(job), job.pids
    kill(*(before[node] for node in dead))
    done = restart(job)
    assert [line.split()[3] for line in done.stderr.splitlines()] == list(map(str, dead))
    assert [node for node in range(3) if job.pids[node] != before[node]] == dead
    assert_whole(job, data)
    assert len(job.mounted()) == 3
    one_message(restart(job, status=1), "busy", "a running job")
    job.down("--discard")


@pytest.mark.slow
def test_a_node_that_returns_keeps_the_jobs_settings(start_job):
    job = start_job(2, "--layout", "stripe", *TIMEOUT)
    job.stagectl("layout", job.mounts[0], "local")
    kill(job.pids[0])
    restart(job)
    assert job.stagectl("layout", job.mounts[1]).stdout == "local\n"


@pytest.mark.slow
def test_a_stopped_node_is_not_restarted_and_hears_of_those_that_are(start_job):
    job = start_job(3, "--layout", "stripe", *TIMEOUT)
    data, before = fill(job), job.pids
    with stopped(before[2]):
        done = restart(job, status=1)
        assert "node 2" in done.stderr and "not dead" in done.stderr and job.pids == before
        kill(before[1])
        restart(job)
        assert job.pids[1] != before[1] and job.pids[2] == before[2]
    assert_whole(job, data)
    nodes = json.loads(job.stagectl("status", job.mounts[2], "--json").stdout)["nodes"]
    assert [node["pid"] for node in nodes] == job.pids


@pytest.mark.slow
def test_no_store_is_opened_while_every_live_daemon_is_stopped(start_job):
    job = start_job(2, *TIMEOUT)
    kill(job.pids[1])
    with stopped(job.pids[0]):
        one_message(job.stagectl("up", *job.options, "--resume", status=1), "node 0", "in use", "stopped")
    restart(job)
    assert states(job) == ["up", "up"]


@pytest.mark.slow
def test_nodes_that_cannot_return_do_not_hold_back_the_others(start_job, scratch):
    job = start_job(4, "--layout", "stripe", *TIMEOUT)
    data = fill(job)
    kill(*job.pids[1:])
    # One is seen to lack its store, and one fails only once it starts.
    [folder] = job.stores[1].iterdir()
    folder.rename(scratch / "away")
    job.host.run("fusermount3", "-u", "-z", job.mounts[2])
    (job.mounts[2] / "stray").touch()
    said = restart(job, status=1).stderr
    assert "restarted node 3" in said and "its store is missing" in said and "is not empty" in said
    assert states(job) == ["up", "down", "down", "up"]
    (scratch / "away").rename(folder)
    (job.mounts[2] / "stray").unlink()
    restart(job)
    assert_whole(job, data)


@pytest.mark.slow
def test_a_restart_that_is_killed_leaves_the_job_and_the_store(start_job):
    job = start_job(2, "--layout", "stripe", *TIMEOUT)
    data = fill(job)
    kill(job.pids[1])
    for point in ("start-opened", "start-commit"):
        job.stagectl("up", *job.options, "--resume", env={"STAGEFS_TEST_CRASH": point}, status=1)
        assert states(job) == ["up", "down"]
    restart(job)
    assert_whole(job, data)


@pytest.mark.slow
def test_from_any_host_in_any_order_with_a_node_cut_off(make_cluster, start_job):
    cluster = make_cluster(4)
    job = start_job(cluster, "--layout", "stripe", "--fan-out", 2, *TIMEOUT)
    data, before = fill(job), job.pids
    cluster.set_link("n3", False)
    kill(before[0])
    # The host that ran `up` is the dead one, and the login host has never heard of the job.
    restart(job, "--hosts", "n4,n3,n2,n1", host=cluster.login)
    assert job.pids[0] != before[0] and job.pids[1:] == before[1:]
    cluster.set_link("n3", True)
    assert_whole(job, data)
    kill(job.pids[3])
    assert states(job, cluster.nodes[3]) == ["up", "up", "up", "down"]
    restart(job, host=cluster.nodes[3])
    assert_whole(job, data)


@pytest.mark.slow
def test_while_the_only_survivor_is_cut_off(make_cluster, start_job):
    cluster = make_cluster(2)
    job = start_job(cluster, "--layout", "stripe", *TIMEOUT)
    data = fill(job)
    cluster.set_link("n2", False)
    kill(job.pids[0])
    assert "reaches none of the running nodes" in restart(job).stderr
    cluster.set_link("n2", True)
    assert_whole(job, data)


@pytest.mark.slow
def test_a_host_that_cannot_be_reached_does_not_hold_back_the_others(make_cluster, start_job):
    cluster = make_cluster(3)
    job = start_job(cluster, *TIMEOUT)
    kill(*job.pids[1:])
    deaf = f"""sh -c 'test "$0" != n2 || exec sleep 100; exec {cluster.launcher.split()[0]} "$0" "$@"' {{host}}"""
    done = restart(job, "--launcher", deaf, "--start-timeout", "3s", status=1)
    assert "node 1 (n2) was not restarted" in done.stderr and "restarted node 2" in done.stderr
    restart(job)
    assert states(job) == ["up"] * 3


@pytest.mark.slow
def test_another_host_stands_in_with_the_dead_nodes_store(make_cluster, start_job):
    cluster = make_cluster(3)
    job = start_job(cluster, "--hosts", "n1,n2", "--layout", "stripe", *TIMEOUT)
    data = os.urandom(2 * MIB)
    on(job, 0, "f").write_bytes(data)
    kill(job.pids[1], number=signal.SIGTERM)
    [folder] = job.stores[1].iterdir()
    folder.rename(job.stores[2] / folder.name)
    restart(job, "--hosts", "n1,n3")
    assert [node["host"] for node in job.status()["nodes"]] == ["n1", "n3"]
    assert on(job, 2, "f").read_bytes() == data
