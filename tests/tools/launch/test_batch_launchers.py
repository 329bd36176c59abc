"""Other schedulers' host files, real ssh, and mpiexec as the launcher."""

import json
import os
import signal

import pytest

from harness import leftovers, mpi
from harness.host import stagectl, wait_until


def running():
    return set(leftovers.processes(os.environ[leftovers.MARK]))


def hosts_of(host, **how):
    return [node["host"] for node in json.loads(host.stagectl("status", "--json", **how).stdout)["nodes"]]


@pytest.mark.slow
def test_pbs_over_real_ssh_with_noisy_shells_from_a_host_that_is_no_node(make_site):
    site = make_site("ssh")
    (site.home / ".bashrc").write_text("echo 'Disk quota: 93%'; echo 'module: not found' >&2; printf 'no line feed'\n")
    (site.home / "nodes").write_text("n2\nn2\nn1\nn1\nn3\nn3\n")
    env = {"PBS_JOBID": "7.server", "PBS_NODEFILE": site.home / "nodes"}
    words = ["up", "--mount", "/tmp/bb", "--store", site.cluster.disk, "--fan-out", 2]
    assert site.login.stagectl(*words, env=env).stderr == ""
    site.nodes[0].run("sh", "-c", "echo shared > /tmp/bb/f")
    assert site.nodes[2].run("cat", "/tmp/bb/f").stdout == "shared\n"
    assert hosts_of(site.login, env=env) == ["n2", "n1", "n3"]
    site.login.stagectl("down", "--discard", env=env)
    site.assert_clean()


@pytest.mark.slow
def test_over_real_ssh_the_host_that_ran_up_is_restarted_from_another(make_site):
    site = make_site("ssh")
    first, second, third = site.nodes
    words = ["up", "--hosts", "n[1-3]", "--mount", "/tmp/bb", "--store", site.cluster.disk]
    first.stagectl(*words)
    third.run("sh", "-c", "echo shared > /tmp/bb/f")
    pids = [node["pid"] for node in json.loads(first.stagectl("status", "--json").stdout)["nodes"]]
    first.run("sh", "-c", f"kill -9 {pids[0]}")
    assert "restarted node 0 (n1)" in second.stagectl(*words, "--resume").stderr
    assert first.run("cat", "/tmp/bb/f").stdout == "shared\n"
    third.run("sh", "-c", f"kill -9 {pids[2]}")
    third.stagectl("down", "--discard")
    site.assert_clean()


@pytest.mark.parametrize("env, text, shell, hosts", [
    ({"LSB_JOBID": 1, "LSB_DJOB_HOSTFILE": "{file}", "LSB_HOSTS": "other"}, "n1\nn1\nn2\n", "ssh", ["n1", "n2"]),
    ({"LSB_JOBID": 1, "LSB_MCPU_HOSTS": "n2 4 n1 4 "}, "", "ssh", ["n2", "n1"]),
    ({"PJM_JOBID": 1, "PJM_O_NODEINF": "{file}"}, "192.0.2.2\n192.0.2.1\n", "pjrsh", ["192.0.2.2", "192.0.2.1"]),
    ({"SLURM_JOB_ID": 1, "SLURM_JOB_NODELIST": "n[1-2]"}, "", "ssh", ["n1", "n2"]),  # in a container without srun
])
def test_the_schedulers_nodes_and_remote_shell(env, text, shell, hosts, make_cluster, scratch, cleanup):
    cluster = make_cluster(2)
    (scratch / "nodes").write_text(text)
    (scratch / shell).write_text(f"""#!/bin/sh
        [ "$1" = -o ] && shift 2
        host=n${{1##*[.n]}}; shift
        PATH=/usr/bin:/bin exec {cluster.rsh} $host "$@"\n""")
    (scratch / shell).chmod(0o755)
    env = {"PATH": scratch, **{name: str(value).format(file=scratch / "nodes") for name, value in env.items()}}
    host = cluster.nodes[0]
    cleanup.callback(host.stagectl, "down", env=env)
    host.stagectl("up", "--mount", "/tmp/bb", "--store", cluster.disk, env=env)
    assert hosts_of(host, env=env) == hosts
    assert all(leftovers.mounts("/tmp/bb", node.holder.pid) for node in cluster.nodes)


@pytest.mark.parametrize("env, cause", [
    ({"PBS_JOBID": 1}, "$PBS_NODEFILE is not set"),
    ({"PJM_JOBID": 1, "PJM_O_NODEINF": "/nonexistent"}, "No such file"),
    ({"SLURM_JOB_ID": 1, "SLURM_JOB_NODELIST": "n[2-1]"}, "bad range"),
    ({"SLURM_JOB_ID": 1, "SLURM_JOB_NODELIST": "n1", "SLURM_HET_SIZE": 2}, "heterogeneous"),
])
def test_a_batch_job_whose_nodes_are_unknown(env, cause, scratch):
    errors = stagectl("up", "--mount", scratch / "m", env=env, status=1).stderr
    assert cause in errors and "--hosts" in errors and not list(scratch.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("kind", [mpi.MPICH, mpi.OPENMPI], ids=lambda kind: kind.name)
def test_mpiexec_as_the_launcher(kind, make_cluster, cleanup):
    cluster = make_cluster(3)
    before = running()
    login, launcher = cluster.login, " ".join(map(str, kind.mpiexec_on(cluster)))
    words = ["up", "--hosts", "n3,n1,n2", "--mount", "/tmp/bb", "--store", cluster.disk, "--fan-out", 2, "--launcher"]
    assert "starts 2 processes, but the job has 3" in login.stagectl(*words, f"{launcher} -n 2", status=1).stderr
    cleanup.callback(login.stagectl, "down", "--force", "--discard", status=None)
    login.stagectl(*words, f"{launcher} -n 3")
    nodes = json.loads(login.stagectl("status", "--json").stdout)["nodes"]
    for node, disk in zip(nodes, [cluster.disks[2], *cluster.disks[:2]]):
        assert [path.name.split("-")[2] for path in disk.iterdir()] == [f"node{node['node']}"]
    cluster.nodes[0].run("sh", "-c", "echo shared > /tmp/bb/f")
    # Most launchers of this kind end all daemons when one is killed, but not when one leaves in good order.
    os.kill(nodes[0]["pid"], signal.SIGTERM)
    wait_until(lambda: not leftovers.alive(nodes[0]["pid"]), "the daemon has ended")
    assert "restarted node 0 (n3)" in login.stagectl(*words, f"{launcher} -n 3", "--resume").stderr
    assert cluster.nodes[2].run("cat", "/tmp/bb/f").stdout == "shared\n"
    login.stagectl("down", "--discard")
    wait_until(lambda: running() <= before, "the daemons and their launcher have ended")
    assert not [path for disk in cluster.disks for path in disk.iterdir()]
