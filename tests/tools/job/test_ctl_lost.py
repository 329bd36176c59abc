"""status, down and the other commands while nodes are dead, stopped or cut off."""

import json
import os
import signal

import pytest

from harness import leftovers
from harness.host import run, stagectl, wait_until
from harness.signals import kill, stopped
from harness.stagectl import MIB, one_message, records, states, tree

TIMEOUT = ("--timeout", "2s")


def causes(done):
    return [node["cause"] for node in json.loads(done.stdout)["nodes"]]


def assert_commands_work(job, node, scratch):
    """Through the mount of a node that does not answer."""
    mount = job.mounts[node]
    assert job.where(mount / "link/f") == {1: len("precious")}
    assert stagectl("layout", mount / "d").stdout == "auto\n"
    stagectl("out", mount / "link/f", scratch / "copy")
    assert (scratch / "copy").read_text() == "precious"


def job_with_a_file(start_job, *options):
    job = start_job(3, *options)
    (job.mounts[1] / "d").mkdir()
    (job.mounts[1] / "d/f").write_text("precious")
    (job.mounts[1] / "link").symlink_to("d")
    return job


def test_commands_on_a_dead_daemons_mount(start_job, scratch):
    job = job_with_a_file(start_job)
    kill(job.pids[2])
    done = stagectl("status", job.mounts[2] / "d", "--json", status=1)
    assert causes(done) == [None, None, "dead"] and "--resume" in done.stderr
    assert_commands_work(job, 2, scratch)


@pytest.mark.slow
def test_commands_on_a_stopped_daemons_mount(start_job, scratch):
    job = job_with_a_file(start_job, *TIMEOUT)
    with stopped(job.pids[2]):
        assert causes(stagectl("status", job.mounts[2] / "d", "--json", status=1)) == [None, None, "silent"]
        assert_commands_work(job, 2, scratch)
        one_message(stagectl("up", "--mount", job.mounts[2] / "d/m", status=1), "inside the StageFS mount")
    wait_until(lambda: states(job) == ["up"] * 3, "the node is back")


@pytest.mark.slow
def test_down_leaves_a_stopped_daemon_and_tells_how_to_go_on(start_job, scratch):
    job = start_job(2, "--layout", "stripe", *TIMEOUT)
    data = os.urandom(8 * MIB)
    (job.mounts[1] / "f").write_bytes(data)
    stagectl("out", "--async", "--bwlimit", "4M", job.mounts[0] / "f", scratch / "f")
    with stopped(job.pids[1]):
        said = stagectl("down", job.mounts[1], status=1).stderr
        assert "node 1" in said and "--force" in said and "--resume" in said
        assert leftovers.alive(job.pids[1]) and job.mounted() == [job.mounts[1]]
    # The one node that is left is a running job, to which the other returns.
    job.up("--resume")
    assert (job.mounts[0] / "f").read_bytes() == data


@pytest.mark.slow
@pytest.mark.timeout(90)
def test_force_does_not_wait_out_a_long_timeout(start_job):
    job = start_job(3, "--timeout", "1h")
    (job.mounts[1] / "f").write_text("precious")
    with stopped(job.pids[0]):
        job.down("--force", status=1)
    assert not records(job.directory)
    job.up("--resume")
    assert (job.mounts[0] / "f").read_text() == "precious"


@pytest.mark.slow
def test_down_on_a_dead_nodes_host_clears_every_host(make_cluster, start_job):
    cluster = make_cluster(4)
    job = start_job(cluster, *TIMEOUT)
    cluster.nodes[1].path(job.mounts[1] / "f").write_text("precious")
    kill(job.pids[0], job.pids[3])
    cluster.set_link("n3", False)
    said = cluster.nodes[3].stagectl("down", status=1).stderr
    assert "node 0 (n1) did not answer" in said and "cannot clear up" not in said
    wait_until(lambda: not job.running(), "the daemons have ended")
    assert not job.mounted() and not [host for host in cluster.nodes if records("/", host.path("/tmp"))]
    # The one that was cut off has stopped in good order, so its store outlasts a restart of its host.
    assert "state stopped" in next(job.stores[2].glob("*/identity")).read_text()
    cluster.set_link("n3", True)
    job.up("--resume")
    assert cluster.nodes[0].path(job.mounts[0] / "f").read_text() == "precious"


@pytest.mark.slow
def test_a_launcher_that_hangs_for_one_host_does_not_hold_status_up(make_cluster, start_job, scratch):
    cluster = make_cluster(2)
    enter = cluster.launcher.split()[0]
    launcher = f"""sh -c 'test ! -e {scratch}/$0 || exec sleep 1000; exec {enter} $0 "$@"' {{host}}"""
    job = start_job(cluster, "--launcher", launcher, "--start-timeout", "1h", *TIMEOUT, host=cluster.login)
    (scratch / "n1").touch()
    assert states(job) == ["up", "up"]


@pytest.mark.slow
@pytest.mark.root("for a network namespace")
def test_a_stopped_daemon_in_another_network_namespace_hangs_nothing(start_job, store):
    job = start_job(1)
    with stopped(job.pids[0]):
        done = run("unshare", "--net", job.host.programs["stagectl"], "up", "--mount", job.mounts[0], "--store", store,
                   "--start-timeout", "1h", status=1)
    one_message(done, "a running job is already mounted")
    assert tree(store) == []


@pytest.mark.slow
@pytest.mark.root("for mount namespaces")
def test_a_node_that_is_told_to_stop_leaves_a_shared_mount_point(scratch, store, up):
    up(scratch / "m", "--nodes", 2, "--store", store, "--launcher", """unshare --mount sh -c 'exec "$@"' {host}""")
    pids = [node["pid"] for node in json.loads(stagectl("status", scratch / "m", "--json").stdout)["nodes"]]
    kill(pids[1], number=signal.SIGTERM)
    assert list(leftovers.mounts(scratch, pids[0]))
