"""`up --resume` on a job that is down: stores in any order, stores that are wrong, and what killed commands leave."""

import os
import shutil
import socket

import pytest

from harness.host import wait_until
from harness.signals import kill
from harness.stagectl import MIB, one_message, socket_name, states, tree


def kept_job(start_job, nodes=2, *options):
    job = start_job(nodes, "--layout", "stripe", *options)
    data = os.urandom(4 * MIB)
    (job.mounts[0] / "f").write_bytes(data)
    job.down("--keep")
    return job, data


def folder_of(store):
    [folder] = store.iterdir()
    return folder


def crash(point):
    return {"STAGEFS_TEST_CRASH": point}


@pytest.mark.medium
def test_stores_that_have_changed_places(start_job):
    job, data = kept_job(start_job, 3)
    folders = [folder_of(store) for store in job.stores]
    for folder, store in zip(folders, job.stores[1:] + job.stores[:1]):
        folder.rename(store / folder.name)
    job.up("--resume")
    nodes = job.status()["nodes"]
    assert [node["mount"] for node in nodes] == list(map(str, job.mounts))
    assert nodes[0]["store"] == str(job.stores[1] / folders[0].name)
    assert (job.mounts[2] / "f").read_bytes() == data
    # Where they lie now, they are found for a restart and for clearing up too.
    kill(job.pids[1])
    job.up("--resume")
    kill(job.pids[2])
    job.down("--discard")
    assert [tree(store) for store in job.stores] == [[]] * 3


@pytest.mark.slow
def test_hosts_in_another_order_with_node_in_every_path(make_cluster, cleanup):
    cluster = make_cluster(3)
    for node, host in enumerate(cluster.nodes):
        host.mkdir(cluster.disk / f"s{node}")
    options = ["--launcher", cluster.launcher, "--mount", cluster.disk / "m{node}", "--store", cluster.disk / "s{node}"]
    cleanup.callback(cluster.login.stagectl, "down", "--force", "--discard", status=None)
    cluster.login.stagectl("up", *options, "--hosts", "n1,n2,n3", "--layout", "stripe")
    data = os.urandom(3 * MIB)
    cluster.nodes[0].path(cluster.disk / "m0/f").write_bytes(data)
    cluster.login.stagectl("down", "--keep")
    cluster.login.stagectl("up", *options, "--hosts", "n3,n1,n2", "--resume")
    assert cluster.nodes[2].path(cluster.disk / "m2/f").read_bytes() == data


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("spoil, words", [
    (lambda folder, other: shutil.rmtree(folder), ["is missing", "stagectl rescue"]),
    (lambda folder, other: shutil.rmtree(folder.parent), ["is missing", "stagectl rescue"]),
    (lambda folder, other: (folder / "identity").unlink(), ["damaged", "stagectl rescue"]),
    (lambda folder, other: (folder / "identity").write_text("noise"), ["damaged", "stagectl rescue"]),
    (lambda folder, other: (folder / "meta.db").unlink(), ["damaged", "database"]),
    (lambda folder, other: replace_in(folder / "identity", "format 4", "format 99"), ["newer StageFS"]),
    (lambda folder, other: shutil.copy(other / "identity", folder), ["another job or node"]),
    (lambda folder, other: shutil.copytree(folder, f"{folder}copy"), ["twice"]),
])
def test_a_store_that_is_wrong_is_named_and_the_others_stay(spoil, words, start_job):
    job, _ = kept_job(start_job)
    before = tree(job.stores[0])
    spoil(folder_of(job.stores[1]), folder_of(job.stores[0]))
    one_message(job.stagectl("up", *job.options, "--resume", status=1), "node 1", *words)
    assert tree(job.stores[0]) == before and not job.mounted()


@pytest.mark.parametrize("point", ["start-folders", "start-opened", "start-commit"])
def test_a_start_that_was_killed_hides_no_kept_job(point, start_job):
    job, data = kept_job(start_job)
    job.stagectl("up", *job.options, env=crash(point), status=1)
    assert len(os.listdir(job.stores[0]) + os.listdir(job.stores[1])) > 2
    assert "killed while it started" in job.stagectl("up", *job.options, "--resume").stderr
    assert (job.mounts[1] / "f").read_bytes() == data
    job.stagectl("down", "--discard", job.mounts[0])
    one_message(job.stagectl("up", *job.options, "--resume", status=1), "nothing to resume")


@pytest.mark.parametrize("point", ["start-folders", "start-opened", "start-commit"])
def test_a_resume_that_was_killed_can_be_repeated(point, start_job):
    job, data = kept_job(start_job)
    job.stagectl("up", *job.options, "--resume", env=crash(point), status=1)
    job.up("--resume")
    assert (job.mounts[1] / "f").read_bytes() == data and len(job.mounted()) == 2


def resume_with_a_crash(job, node, point):
    """Resumes the job, and then replaces one daemon by one that has a crash point."""
    job.up("--resume")
    kill(job.pids[node])
    job.stagectl("up", *job.options, "--resume", env=crash(point))
    job.pids = [row["pid"] for row in job.status()["nodes"]]


@pytest.mark.slow
@pytest.mark.parametrize("node", [0, 1])
@pytest.mark.parametrize("point", ["down-unmounted", "down-doom"])
def test_a_daemon_that_dies_before_the_stores_are_doomed_keeps_them_all(point, node, start_job, scratch):
    job, data = kept_job(start_job, 3)
    resume_with_a_crash(job, node, point)
    job.stagectl("out", job.mounts[0], scratch / "out")
    said = job.down(status=1).stderr
    assert "the stores are kept" in said and "'stagectl rescue' copies out what the others hold" in said
    job.up("--resume")
    assert (job.mounts[1] / "f").read_bytes() == data


def bare_down(job, node=0):
    """A node's reply to a client that, unlike stagectl, neither turns to another daemon nor clears up."""
    with socket.socket(socket.AF_UNIX) as client:
        client.connect("\0" + socket_name(job.mounts[node]))
        client.sendall(b'{"version": 1, "command": "down", "args": {}}\n')
        return client.makefile().read().strip()


@pytest.mark.slow
def test_a_half_removed_job_hides_no_kept_job(start_job):
    job, data = kept_job(start_job)
    job.up()
    kill(job.pids[1])
    job.stagectl("up", *job.options, "--resume", env=crash("down-close"))
    job.pids = [row["pid"] for row in job.status()["nodes"]]
    assert '"kept":false' in bare_down(job).replace(" ", "")
    wait_until(lambda: not job.running(), "the daemons have ended")
    assert len(os.listdir(job.stores[0])) == 1 and len(os.listdir(job.stores[1])) == 2
    assert "'down' removed it" in job.stagectl("up", *job.options, "--resume").stderr
    assert (job.mounts[1] / "f").read_bytes() == data
    job.stagectl("down", "--discard", job.mounts[0])


@pytest.mark.slow
def test_a_leader_that_died_and_was_restarted_holds_no_claim(start_job):
    job, _ = kept_job(start_job)
    resume_with_a_crash(job, 1, "down-claimed")
    assert bare_down(job, 1) == ""
    job.up("--resume").down("--discard")


@pytest.mark.slow
def test_a_down_that_died_with_its_leader_is_finished_first(start_job):
    job, data = kept_job(start_job, 3)
    resume_with_a_crash(job, 0, "down-unmounted")
    assert bare_down(job) == ""
    assert states(job, node=1)[0] == "down"
    job.up("--resume")
    assert (job.mounts[1] / "f").read_bytes() == data
