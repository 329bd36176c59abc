"""StageFS at a site: the example job scripts, the prolog and epilog, and ranks that only the daemons can see."""

import json
import os
import shlex
import signal
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest
from harness.runs import RANK, await_ranks, checkpoints, finish, write_script

from harness import leftovers, mpi
from harness.host import BUILD, SOURCE, run, wait_until
from harness.namespaces import Cluster
from harness.site import SlurmSite, SshSite

PROGRAM = ["sh", "-c", 'hostname >"part.$SLURM_PROCID"']
PARTS = {"part.0": "n1\n", "part.1": "n2\n", "part.2": "n3\n"}


def parts(directory):
    return {path.name: path.read_text() for path in directory.glob("part.*")}


@pytest.mark.slow
def test_the_example_job_scripts(make_site):
    """All three at once, on the same nodes."""
    site = make_site("slurm")
    boxed = ["sh", "-c", f"grep -q stagefs-preload /proc/self/maps && test ! -e {site.home} && {PROGRAM[2]}"]
    jobs = {}
    for name, program in {"one-line": PROGRAM, "steps": PROGRAM, "container": boxed}.items():
        script = (SOURCE / f"tools/examples/{name}.sh").read_text()
        words = shlex.join([str(site.login.mkdir(site.home / name)), *program])
        jobs[name] = site.submit(f"export TMPDIR={site.cluster.disk}; set -- {words}\n{script}", "--ntasks-per-node=1")
    assert {name: job.wait() for name, job in jobs.items()} == dict.fromkeys(jobs, ("COMPLETED", 0))
    for results in ("one-line", "steps/step1", "steps/step2", "container"):
        assert parts(site.home / results) == PARTS
    assert (site.home / "one-line/io-report.html").stat().st_size
    site.assert_clean()


def test_in_a_container_without_the_stores_the_preload_library_uses_the_mount(scratch, plain_user):
    home = plain_user.home
    store = plain_user.mkdir(home / "store")
    (home / "input").write_bytes(os.urandom(3 << 20))
    script = """eval "$(stagectl exec --print "$STAGEFS_MOUNT")"
        bwrap --unshare-all --dev /dev --proc /proc --ro-bind /usr /usr --symlink usr/lib /lib \
            --symlink usr/lib64 /lib64 --bind "$STAGEFS_MOUNT" /work --ro-bind "$STAGEFS_PRELOAD" /preload.so \
            --setenv LD_PRELOAD /preload.so /usr/bin/sh -ec \
            'grep -q preload.so /proc/self/maps; dd if=/work/input of=/work/copy bs=4k'"""
    plain_user.stagectl("run", "--mount", "bb", "--store", store, "--no-passthrough", "--in", "input", "bb", "--out",
                        "bb/copy", "copy", "--", "sh", "-ec", script, cwd=home,
                        env={"PATH": f"{plain_user.programs['stagectl'].parent}:/usr/bin:/bin"})
    assert (home / "copy").read_bytes() == (home / "input").read_bytes()


@pytest.mark.slow
def test_ranks_that_run_cannot_see_are_signalled_once_by_the_daemons(make_site):
    site = make_site("ssh")
    rank, case = write_script(site.home / "rank", RANK), site.login.mkdir(site.home / "case")
    node, enter = site.nodes[0], site.cluster.nodes[0].prefix
    node.prefix = [*enter, "unshare", "--pid", "--fork", "--mount-proc", "--propagation=unchanged",
                   *node.prefix[len(enter):]]
    mount = site.cluster.disk / "bb"
    process = node.start(
        "sh", "-c", '"$@" & read -r go; kill $!; wait $!', "sh", "stagectl", "run", "--hosts", "n[1-3]",
        "--mount", mount, "--store", site.cluster.disk, "--chdir", mount, "--out", mount, case, "--",
        mpi.MPICH.tool("mpiexec"), "-launcher", "ssh", "-hosts", "n2,n3", "-n", 2, rank, case,
        stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    await_ranks(case, 2)
    finish(process, 0)
    assert checkpoints(case) == {0: 1, 1: 1}
    site.assert_clean()


def install_scripts(directory, **settings):
    """Returns commands that run the prolog and the epilog with these settings."""
    run("cp", "-r", SOURCE / "tools/slurm", directory)
    (directory / "settings").write_text("".join(f"{name}={value}\n" for name, value in {
        "LOG": directory / "scripts.log", "MOUNT_PARENT": directory / "mnt", **settings}.items()))
    kept = " ".join(shlex.quote(f"{name}={os.environ[name]}") for name in (leftovers.MARK, "ASAN_OPTIONS"))
    return [write_script(directory / name, f"#!/bin/sh\nexec /usr/bin/env {kept} STAGEFS_SLURM_SETTINGS="
                         f"{directory}/settings {directory}/slurm/{name}\n") for name in ("prolog", "epilog")]


@pytest.mark.slow
def test_the_prolog_mounts_on_request_and_the_epilog_spares_what_is_unsaved(make_site, scratch):
    site = make_site("slurm", f"Prolog={scratch}/prolog", f"Epilog={scratch}/epilog", "PrologFlags=Alloc")
    disk = site.cluster.disk
    install_scripts(scratch, STAGECTL=site.build / "tools/stagectl", STORES=f"({disk})", MOUNT_PARENT="/run/stagefs")
    SshSite.start(site)
    site.cluster.login.run("scontrol", "update", "NodeName=n[1-3]", "AvailableFeatures=stagefs",
                           "ActiveFeatures=stagefs", env=site.settings())

    assert site.submit("srun test ! -e /run/stagefs/$SLURM_JOB_ID").wait() == ("COMPLETED", 0)

    work = f"cd /run/stagefs/$SLURM_JOB_ID && stagectl exec srun {shlex.join(PROGRAM)}"
    job = site.submit(f"{work} && stagectl status --json >~/status && stat -c %U /proc/$(grep -om1 '\"pid\": *[0-9]*' "
                      "~/status | head -n1 | tr -dc 0-9) && stagectl out . ~/saved", "--constraint=stagefs")
    assert job.wait() == ("COMPLETED", 0), (scratch / "scripts.log").read_text()
    assert parts(site.home / "saved") == PARTS and "nobody" in job.output(), job.output()
    site.assert_clean()

    job = site.submit(f"{work}; kill -KILL $$", "--constraint=stagefs")
    assert job.wait()[0] == "FAILED"
    assert sorted(path.parent for path in site.left_behind()) == site.cluster.disks
    assert not any(os.listdir(node.path("/run/stagefs")) for node in site.cluster.nodes)
    mount = f"/run/stagefs/{job.id}"
    for node in site.cluster.nodes:
        node.run("install", "-d", "-o", "nobody", mount)
    site.nodes[0].run("stagectl", "run", "--resume", "--hosts", "n[1-3]", "--store", disk, "--mount", mount, "--out",
                      mount, "rescued", "--", "true")
    assert parts(site.home / "rescued") == PARTS
    site.assert_clean()


@pytest.mark.slow
@pytest.mark.root("to make network namespaces")
def test_where_each_job_has_its_own_mounts_every_node_has_the_prologs(cleanup, scratch, request):
    # The job's own /tmp would hide the site.
    top = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="sfs-", dir="/var/tmp")))
    top.chmod(0o755)
    site = SlurmSite(cleanup.enter_context(closing(Cluster(top, 2, request.config.run_root))))
    request.node.sites = [cleanup.enter_context(closing(site))]
    (site.directory / "job_container.conf").write_text("AutoBasePath=true\nBasePath=/run/jobs\n")
    install_scripts(scratch, STAGECTL=site.build / "tools/stagectl", STORES=f"({site.cluster.disk})",
                    MOUNT_PARENT="/run/stagefs")
    site.start(f"Prolog={scratch}/prolog", f"Epilog={scratch}/epilog", "PrologFlags=Contain",
               "JobContainerType=job_container/tmpfs")
    SshSite.start(site)
    site.cluster.login.run("scontrol", "update", "NodeName=n[1-2]", "AvailableFeatures=stagefs",
                           "ActiveFeatures=stagefs", env=site.settings())
    case = site.login.mkdir(site.home / "case")
    job = site.submit(f"""set -e; bb=/run/stagefs/$SLURM_JOB_ID
        srun env -C $bb {shlex.join(PROGRAM)}
        stagectl out $bb ~/saved
        stagectl run --backing {case} --store {site.cluster.disk} -- srun stat -f -c %T {case}""",
                      "--constraint=stagefs")
    assert job.wait() == ("COMPLETED", 0), job.output() + (scratch / "scripts.log").read_text()
    assert parts(site.home / "saved") == {"part.0": "n1\n", "part.1": "n2\n"}
    assert job.output().count("fuseblk\n") == 2


@pytest.mark.medium
def test_the_epilog_clears_a_killed_job_and_leaves_a_running_one(scratch, make_cluster, cleanup):
    host = make_cluster(1).nodes[0]  # it has no other test's dead mounts
    store, precious = host.mkdir(scratch / "store"), host.mkdir(scratch / "precious")
    (precious / "file").touch()
    (store / "stagefs-0-node0-abcdef").symlink_to(precious)
    _, epilog = install_scripts(scratch, STAGECTL=BUILD / "tools/stagectl", STORES=f"({store})", KEEP_MINUTES=60)

    def up(name, job_id, *options):
        host.stagectl("up", "--nodes", 1, "--mount", scratch / name, "--store", store, *options,
                      env={"SLURM_JOB_ID": job_id})
        cleanup.callback(host.stagectl, "down", scratch / name, "--force", "--discard", status=None)
        return json.loads(host.stagectl("status", scratch / name, "--json").stdout)["nodes"][0]

    def kill(node):
        os.kill(node["pid"], signal.SIGKILL)
        wait_until(lambda: not leftovers.alive(node["pid"]), "the daemon is dead")

    def age(minutes):
        then = time.time() - 60 * minutes
        for path in store.glob("*/*"):
            os.utime(path, (then, then))

    def end_job():
        host.run(epilog, env={"SLURM_JOB_UID": 0, "SLURM_JOB_ID": 1})

    dead, live = up("dead one", 1), up("live", 11)
    kill(dead)
    age(600)
    end_job()
    assert list(leftovers.mounts(scratch, host.holder.pid)) == [scratch / "live"]
    assert len(list(host.path("/tmp").glob("stagefs-job-*"))) == 1
    age(59)
    end_job()
    age(61)
    kill(up("dead one", 1, "--resume"))
    end_job()
    assert os.path.exists(dead["store"]), "a store that was used again gets its whole time again"
    age(61)
    host.run(epilog)
    assert not os.path.exists(dead["store"])
    assert os.path.exists(f"{live['store']}/identity") and os.listdir(precious) == ["file"]
    host.run("touch", scratch / "live/still-works")
