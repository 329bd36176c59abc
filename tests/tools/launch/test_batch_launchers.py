"""Other schedulers' host files, real ssh, and mpiexec as the launcher."""

import json
import os
import signal

import pytest

from harness import leftovers, mpi
from harness.files import MIB, noise
from harness.host import stagectl, wait_until
from harness.namespaces import Namespace
from harness.staging import write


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
    ({"LSB_JOBID": 1, "LSB_MCPU_HOSTS": "batch3 1 n1 42 n2 42"}, "", "ssh", ["n1", "n2"]),
    ({"LSB_JOBID": 1, "LSB_MCPU_HOSTS": "batch1 42 n2 42"}, "", "ssh", ["batch1", "n2"]),
    ({"LSB_JOBID": 1, "CSM_ALLOCATION_ID": 9, "LSB_DJOB_HOSTFILE": "{file}"}, "n708\nn1\nn2\n", "ssh", ["n1", "n2"]),
    ({"PJM_JOBID": 1, "PJM_O_NODEINF": "{file}"}, "192.0.2.2\n192.0.2.1\n", "pjrsh", ["192.0.2.2", "192.0.2.1"]),
    ({"SLURM_JOB_ID": 1, "SLURM_JOB_NODELIST": "n[1-2]"}, "", "ssh", ["n1", "n2"]),  # in a container without srun
])
def test_the_schedulers_nodes_and_remote_shell(env, text, shell, hosts, make_cluster, scratch, cleanup):
    cluster = make_cluster(2)
    (scratch / "nodes").write_text(text)
    (scratch / shell).write_text(f"""#!/bin/sh
        [ "$1" = -o ] && shift 2
        host=n${{1##*[.nh]}}; shift
        PATH=/usr/bin:/bin exec {cluster.rsh} $host "$@"\n""")
    (scratch / shell).chmod(0o755)
    env = {"PATH": scratch, **{name: str(value).format(file=scratch / "nodes") for name, value in env.items()}}
    host = cluster.nodes[0]
    cleanup.callback(host.stagectl, "down", env=env)
    host.stagectl("up", "--mount", "/tmp/bb", "--store", cluster.disk, env=env)
    assert hosts_of(host, env=env) == hosts
    assert all(leftovers.mounts("/tmp/bb", node.holder.pid) for node in cluster.nodes)


def write_program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_nodes_store_in_the_jobs_directory_although_ssh_drops_its_name(make_cluster, scratch, cleanup):
    cluster = make_cluster(4)
    wanted = cluster.disk / "jobs/pbs.7.server"
    for node, path in zip(cluster.nodes, [wanted, wanted, wanted.parent]):
        node.run("mkdir", "-p", path)
    write_program(scratch / "ssh", f'shift 2; exec env -u TMPDIR -u PBS_JOBID {cluster.rsh} "$@"')
    (scratch / "nodes").write_text("\n".join(cluster.names))
    env = {"PATH": f"{scratch}:{os.environ['PATH']}", "PBS_JOBID": "7.server", "PBS_NODEFILE": scratch / "nodes",
           "TMPDIR": wanted}
    host = cluster.nodes[0]
    cleanup.callback(host.stagectl, "down", env=env)
    errors = host.stagectl("up", "--mount", "/tmp/bb", env=env).stderr
    assert f"node 3 (n4): it cannot use the job's directory {wanted}, and stores in /tmp" in errors
    nodes = json.loads(host.stagectl("status", "--json", env=env).stdout)["nodes"]
    assert [os.path.dirname(node["store"]) for node in nodes] == [*map(str, [wanted, wanted, wanted.parent]), "/tmp"]


@pytest.mark.medium
def test_stores_in_tmp_and_on_the_launch_node_are_resumed_and_removed_by_default(make_cluster, scratch, cleanup):
    """That is where version 0.3 put them."""
    cluster = make_cluster(3)
    write_program(scratch / "ssh", f"""host=n${{3##*[nh]}}; shift 3
        exec env -u TMPDIR -u LSB_JOBID {cluster.rsh} $host "$@" """)
    outside = {"PATH": f"{scratch}:{os.environ['PATH']}"}
    env = outside | {"LSB_JOBID": 7, "LSB_MCPU_HOSTS": "batch1 1 n2 42 n3 42", "TMPDIR": cluster.disk}
    host = cluster.nodes[0]
    host.stagectl("up", "--mount", "/tmp/bb", "--hosts", "batch1,n2,n3", env=outside)
    cluster.nodes[2].run("sh", "-c", "echo kept > /tmp/bb/f")
    host.stagectl("down", "--keep", env=outside)
    assert all(list(node.path("/tmp").glob("stagefs-*-node*")) for node in cluster.nodes)
    cleanup.callback(host.stagectl, "down", "--discard", env=env, status=None)
    host.stagectl("up", "--mount", "/tmp/bb", "--resume", env=env)
    assert hosts_of(host, env=env) == ["batch1", "n2", "n3"]
    assert cluster.nodes[1].run("cat", "/tmp/bb/f").stdout == "kept\n"
    pid = json.loads(host.stagectl("status", "--json", env=env).stdout)["nodes"][2]["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not leftovers.alive(pid), "the daemon has died")
    host.stagectl("down", "--discard", env=env)
    assert [path for node in cluster.nodes for path in node.path("/tmp").glob("stagefs-*-node*")] == []


def test_flux_names_the_nodes_starts_the_daemons_and_tells_the_time_left(make_cluster, scratch):
    """Debian has no Flux. This stand-in answers the three commands as version 0.88 does, and buffers its output too."""
    cluster = make_cluster(3)
    write_program(scratch / "flux", f"""case $* in
        "hostlist local") echo 'n[1-3]' ;;
        "hostlist --find=n"?" local") echo $((${{2#*=n}} - 1)) ;;
        "job timeleft") echo 0 ;;
        "exec --quiet --dir=/ --rank="*) host=n$((${{4#*=}} + 1)); shift 4
            {cluster.directory}/enter $host "$@" | cut -b 1- ;;
        *) exit 1 ;;
        esac""")
    env = {"PATH": f"{scratch}:{os.environ['PATH']}", "FLUX_URI": "local:///run/flux", "FLUX_ENCLOSING_ID": "ƒD2e",
           "LSB_JOBID": 1}
    host, place = cluster.nodes[0], ["--mount", "/tmp/bb-{job}", "--store", cluster.disk]
    host.stagectl("up", *place, env=env)
    try:
        assert hosts_of(host, env=env | {"FLUX_ENCLOSING_ID": "fD2e"}) == cluster.names
        assert all(list(leftovers.mounts("/tmp/bb-fD2e", node.holder.pid)) for node in cluster.nodes)
    finally:
        host.stagectl("down", env=env)
    assert "time limit" in host.stagectl("run", *place, "--", "sleep", 60, env=env, status=None).stderr


def test_srun_gets_the_job_but_not_the_options_of_its_application(scratch):
    write_program(scratch / "srun", f"env > {scratch}/seen")
    kept = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_CONF": "/c", "SLURM_NETWORK": "job_vni",
            "SLURM_STEPMGR": "n1", "SLURM_TMPDIR": "/nvme"}
    dropped = dict.fromkeys(["SRUN_OUTPUT", "SRUN_ERROR", "SRUN_INPUT", "SRUN_SEGMENT_SIZE", "SLURM_NTASKS_PER_TRES",
                             "SLURM_TRES_BIND", "SLURM_MEM_BIND", "SLURM_OOM_KILL_STEP"], "1")
    stagectl("up", "--mount", scratch / "m", env={"PATH": f"{scratch}:{os.environ['PATH']}", **kept, **dropped},
             status=1)
    seen = dict(line.split("=", 1) for line in (scratch / "seen").read_text().splitlines()
                if line.startswith(("SLURM_", "SRUN_")))
    assert seen == kept | {"SLURM_OOM_KILL_STEP": "0"}


@pytest.mark.root("to put files in place of the cgroups")
@pytest.mark.parametrize("settings, limit, empties", [
    ("OverMemoryKill", "max", True), ("OverMemoryKill,no_file_cache", "max", False), ("OverMemoryKill", 1 << 29, False),
    ("(null)", "max", False)])
def test_the_stores_cache_is_emptied_where_slurm_would_kill_for_it(scratch, cleanup, settings, limit, empties):
    host, mount = Namespace(), scratch / "m"
    cleanup.callback(host.close)
    host.run("mount", "-t", "tmpfs", "none", "/sys/fs/cgroup")
    groups = write(host.path("/sys/fs/cgroup"), {"memory.max": f"{limit}\n", "job_1/memory.current": "0\n"})
    write_program(scratch / "srun", "exit 1")
    write_program(scratch / "scontrol",
                  f"echo 'JobAcctGatherType = jobacct_gather/cgroup\nJobAcctGatherParams = {settings}'")
    (scratch / "groups").write_text("0::/job_1/step_batch\n")
    env = {"PATH": f"{scratch}:{os.environ['PATH']}", "SLURM_JOB_ID": 1, "SLURM_MEM_PER_CPU": 250,
           "SLURM_JOB_CPUS_PER_NODE": "8(x2),4"}
    cleanup.callback(host.stagectl, "down", "--discard", mount, env=env)
    host.run("sh", "-ec", 'mount --bind "$0" /proc/$$/cgroup; exec "$@"', scratch / "groups",
             host.programs["stagectl"], "up", "--nodes", 1, "--mount", mount, "--store", scratch, env=env)
    [node] = json.loads(host.stagectl("status", mount, "--json", env=env).stdout)["nodes"]
    host.run("mount", "--bind", scratch / "groups", f"/proc/{node['pid']}/cgroup")
    host.path(mount / "f").write_bytes(content := noise(4 * MIB))
    [stored] = scratch.glob("stagefs-*/data/*/*")

    def is_cached():
        return int(host.run("fincore", "--noheadings", "--output", "PAGES", stored).stdout) > 0

    (groups / "job_1/memory.current").write_text(f"{800 * MIB}\n")
    if empties:
        wait_until(lambda: not is_cached(), "the cache is empty")
    assert is_cached() != empties and host.path(mount / "f").read_bytes() == content


@pytest.mark.parametrize("env, cause", [
    ({"FLUX_URI": "local:///nonexistent", "PATH": "/nonexistent"}, "flux failed"),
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
