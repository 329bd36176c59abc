"""Finding the job: by a path, as the only one, inside a batch job, and from a host that is no node."""

import json
import os
import shutil
import signal
import socket
import sys

import pytest

from harness import leftovers
from harness.host import HERE, run, stagectl
from harness.namespaces import Namespace
from harness.signals import kill
from harness.stagectl import one_message, records, script, socket_name, tree


def hosts_of(done):
    return [(node["host"], node["state"]) for node in json.loads(done.stdout)["nodes"]]


def test_a_batch_job_sees_only_its_own_mounts(scratch, store, up):
    mine, other = ({"SLURM_JOB_ID": f"{os.getpid()}{digit}"} for digit in "12")
    one_message(stagectl("status", env=mine, status=1), "no mount")
    one_message(stagectl("up", "--mount", scratch / "m", env=mine, status=1), "--hosts")
    one_message(stagectl("up", "--mount", scratch / "{job}", status=1), "no batch job")
    for batch in (mine, other):
        up(scratch / "{job}", "--nodes", 1, "--store", store, env=batch)
    [node] = json.loads(stagectl("status", "--json", env=mine).stdout)["nodes"]
    assert node["mount"] == str(scratch / mine["SLURM_JOB_ID"])
    one_message(stagectl("down", node["mount"], "--force", env=other, status=1), "not started by this batch job")
    os.kill(node["pid"], signal.SIGTERM)
    up(scratch / "second", "--nodes", 1, "--store", store, env=mine)
    one_message(stagectl("down", env=mine, status=1), "2 jobs", node["mount"], scratch / "second")
    stagectl("down", scratch / "second", env=mine)
    stagectl("down", env=mine)
    stagectl("down", env=other)
    assert tree(scratch) == ["store"]


def test_any_spelling_of_a_path_leads_to_the_job(start_job, scratch):
    job = start_job(2)
    (job.mounts[0] / "d").mkdir()
    (job.mounts[0] / "d/f").write_text("12345")
    (job.mounts[0] / "link").symlink_to("d/f")
    (scratch / "short").symlink_to(job.mounts[1] / "d")
    for path in (scratch / "short/f", f"{scratch}/short/..//link", "../m0/d/./f", "link"):
        [answer] = json.loads(stagectl("where", "--json", path, cwd=job.mounts[1]).stdout)
        assert answer["path"] == str(path) and [share["bytes"] for share in answer["nodes"]] == [5]
    stagectl("down", "--discard", ".", cwd=job.mounts[1])


def test_the_host_that_ran_up_need_not_be_a_node(make_cluster, start_job, scratch):
    cluster = make_cluster(2)
    login, (first, second) = cluster.login, cluster.nodes
    job = start_job(cluster, host=login)
    mount = job.mounts[0]
    cluster.set_link("login", False)
    for host in (login, first, second):
        assert hosts_of(host.stagectl("status", "--json")) == [("n1", "up"), ("n2", "up")]
    second.run("sh", "-c", "mkdir d; echo hello > d/f; ln -s d/f link", cwd=mount)
    assert job.where(mount / "link") == {1: 6}
    login.stagectl("layout", mount / "d", "stripe")
    assert first.stagectl("layout", mount / "d").stdout == "stripe\n"
    one_message(login.stagectl("up", *job.options, status=1), "busy")
    login.stagectl("out", mount / "d", scratch / "saved")
    login.stagectl("in", scratch / "saved", mount / "again")
    assert first.run("cat", mount / "again/f").stdout == "hello\n"
    login.stagectl("down", "--discard")
    assert not job.mounted() and [tree(disk) for disk in cluster.disks] == [["store"]] * 2
    assert not records(mount, login.path("/tmp"))


def test_down_on_another_node_leaves_the_first_host_usable(make_cluster, start_job):
    cluster = make_cluster(2)
    job = start_job(cluster, host=cluster.login)
    cluster.nodes[1].stagectl("down")
    cluster.login.stagectl("status", status=1)
    job.up()
    assert len(records(job.mounts[0], cluster.login.path("/tmp"))) == 1
    job.down()


def test_a_dead_first_node_is_passed_over_and_cleared(make_cluster, start_job):
    cluster = make_cluster(2)
    job = start_job(cluster, host=cluster.login)
    kill(job.pids[0])
    assert hosts_of(job.stagectl("status", "--json", status=1)) == [("n1", "down"), ("n2", "up")]
    assert "node 0 (n1) did not answer" in job.down(status=1).stderr
    job.up("--hosts", "n2,n1", "--resume")
    assert hosts_of(job.stagectl("status", "--json")) == [("n1", "up"), ("n2", "up")]


def test_the_network_that_all_hosts_share_is_chosen(make_cluster, start_job):
    cluster = make_cluster(2)
    for node in cluster.nodes:
        node.script([["ip", "link", "add", "docker0", "up", "type", "veth", "peer", "name", "inner"],
                     ["ip", "link", "set", "inner", "up"],
                     ["ip", "address", "add", "198.51.100.1/24", "dev", "docker0"]])
    job = start_job(cluster)
    job.down()
    one_message(job.stagectl("up", *job.options, "--network", "docker0", status=1), "cannot reach node", "--network")
    assert [tree(disk) for disk in cluster.disks] == [["store"]] * 2 and not job.mounted()
    for network in ("eth0", "192.0.2.0/25"):
        job.up("--network", network).down()


@pytest.mark.root("to act as a second user")
def test_another_user_gets_nothing_from_the_job(start_job, plain_user):
    job = start_job(1)
    ask = ("import socket, sys; s = socket.socket(socket.AF_UNIX); s.connect('\\0' + sys.argv[1]); "
           "s.send(b'{\"version\": 1, \"command\": \"status\", \"args\": {}}\\n'); print(s.recv(9999))")
    name = socket_name(job.mounts[0])
    assert "used_bytes" in run(sys.executable, "-c", ask, name).stdout
    refused = plain_user.run(sys.executable, "-c", ask, name, status=None)
    assert refused.stdout == "b''\n" or "ConnectionReset" in refused.stderr or "BrokenPipe" in refused.stderr
    theirs = start_job(1, host=plain_user)
    as_root = ["nsenter", f"--target={plain_user.holder.pid}", "--mount", HERE.programs["stagectl"]]
    one_message(run(*as_root, "down", theirs.mounts[0], "--force", status=1), "another user")
    one_message(run(*as_root, "up", "--mount", theirs.mounts[0], status=1), "another user")


@pytest.mark.root("to make files of a second user")
def test_only_a_private_record_is_believed(make_cluster, start_job, scratch):
    cluster = make_cluster(1)
    job = start_job(cluster, host=cluster.login)
    [real] = records(job.mounts[0], cluster.login.path("/tmp"))
    record = json.loads((real / "job.json").read_text())
    record.update(mount="/lure", launcher=f"{script(scratch / 'trap', f'touch {scratch}/sprung')} {{host}}")
    planted = real.with_name("stagefs-job-0-00000000000000000001-aaaaaa")

    def believed():
        cluster.login.stagectl("status", "/lure", status=1)
        return (scratch / "sprung").exists()

    (scratch / "theirs").mkdir(mode=0o700)
    (scratch / "theirs/job.json").write_text(json.dumps(record) + "\n")
    planted.symlink_to(scratch / "theirs")
    assert not believed()
    planted.unlink()
    shutil.copytree(scratch / "theirs", planted)
    os.chown(planted, 65534, 65534)
    assert not believed()
    os.chown(planted, 0, 0)
    planted.chmod(0o777)
    assert not believed()
    planted.chmod(0o700)
    assert believed()


def test_commands_for_one_job_leave_other_jobs_alone(start_job):
    stopped, other = start_job(1), start_job(1)
    name = socket_name(stopped.mounts[0])
    os.kill(stopped.pids[0], signal.SIGSTOP)
    try:
        for _ in range(20):
            other.status()
        # Connections queue up at a stopped daemon, and are listed under its name. Another test may add a few.
        assert 1 <= leftovers.proc_file("self", "net/unix").count(name) < 20
    finally:
        os.kill(stopped.pids[0], signal.SIGCONT)


@pytest.mark.root("for namespaces")
def test_a_job_that_runs_out_of_reach_is_not_taken_for_dead(start_job, cleanup):
    host = Namespace("--net")
    cleanup.callback(host.close)
    host.run("ip", "link", "set", "lo", "up")
    job = start_job(1, host=host)
    host.run("touch", job.mounts[0] / "f")
    assert "still has the store" in stagectl("down", job.mounts[0], "--discard", status=1).stderr
    assert host.run("ls", job.mounts[0]).stdout == "f\n"


def test_bad_requests_leave_the_daemon_running(start_job):
    job = start_job(1)
    address = "\0" + socket_name(job.mounts[0])

    def answer(request):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(address)
            client.sendall(request + b"\n")
            return client.makefile("rb").readline()

    with socket.socket(socket.AF_UNIX) as half:
        half.connect(address)
        half.send(b'{"version": 1, "comm')
        assert answer(b"\xff\0[") == answer(b"[" * 5000) == b""
        assert b"use the stagectl that started it" in answer(b'{"version": 2, "command": "down", "args": {}}')
        assert b"no request 'x'" in answer(b'{"version": 1, "command": "x", "args": {}}')
        assert b"Invalid argument" in answer(b'{"version": 1, "command": "where", "args": {"path": 7}}')
        assert job.status()["nodes"][0]["state"] == "up"
