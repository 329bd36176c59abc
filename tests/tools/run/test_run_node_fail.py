"""`stagectl run` under real Slurm, as a plain user, when a host goes down with its disk."""

import os
import shutil
import signal
from contextlib import suppress

import pytest
from harness.mpi import yielding
from harness.runs import write_script

from harness import leftovers
from harness.host import run, wait_until

pytestmark = pytest.mark.slow


def lose(site, name):
    """Nothing of it says goodbye: its cable goes first."""
    cluster, holder = site.cluster, site.cluster.hosts[name].holder.pid
    cluster.set_link(name, False)

    def processes():
        found = []
        for pid in site.processes():
            with suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/net") == os.readlink(f"/proc/{holder}/ns/net"):
                    found.append(pid)
        return found

    while pids := processes():
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not any(map(leftovers.alive, pids)), "the host's processes have ended")
    for store in cluster.disks[cluster.names.index(name)].iterdir():
        shutil.rmtree(store)


def tell_slurm(site, name):
    site.cluster.login.run("scontrol", "update", f"NodeName={name}", "State=DOWN", "Reason=test",
                           env=site.settings())


ATHENA = "stagebench athena --block-size 16 --blocks 6 --formats athdf,rst,hst --outputs 4 --keep --dir"
# In the first turn, the rank on n2 stops between two blocks of the third checkpoint.
RANK = """#!/bin/bash
echo $STAGEFS_RESTART $SLURM_PROCID $SLURMD_NODENAME $STAGEFS_HOSTS >>~/ranks.$SLURMD_NODENAME
[ $STAGEFS_RESTART$SLURMD_NODENAME = 0n2 ] || exec "$@"
exec strace -o ~/trace -P /tmp/bb/Blast.00002.rst -e pwrite64 -e inject=pwrite64:signal=STOP:when=2 "$@"
"""
# Three small steps that wait for each other come first. The newest checkpoint may be half written.
SCRIPT = f"""#!/bin/bash
[ $STAGEFS_RESTART != 0 ] || for step in 1 2 3; do
    srun -N1 -n1 --exact sh -c 'hostname >>~/small; until [ $(wc -l <~/small) = 3 ]; do sleep 0.05; done' &
done
wait
whole=$(($(ls | grep -c rst$) - 1))
exec srun ~/rank {ATHENA} . --restart $((whole > 0 ? whole : 0))
"""


def test_athena_loses_a_node_in_a_checkpoint_and_ends_on_a_spare_as_if_undisturbed(make_site, bench_mpi):
    site = make_site("slurm", f"MpiDefault={'pmi2' if bench_mpi.name == 'mpich' else 'pmix'}", nodes=4)
    case, reference = site.home / "case", site.login.mkdir(site.home / "reference")
    write_script(site.home / "rank", RANK)
    write_script(site.home / "script", SCRIPT)
    settings = " ".join(f"{name}='{value}'" for name, value in {**bench_mpi.environment, **yielding()}.items())
    job = site.submit(f"""export TMPDIR={site.cluster.disk}
        exec stagectl run --spares 1 --timeout 3s --grace 0.5 --mount /tmp/bb --chdir /tmp/bb --out /tmp/bb {case} \\
            -- env {settings} ~/script""", "--no-kill", "--ntasks-per-node=1")
    site.login.run("sh", "-c", f"{ATHENA} {reference} --write-only", env=bench_mpi.environment)
    trace = site.home / "trace"
    wait_until(lambda: trace.exists() and "stopped by SIGSTOP" in trace.read_text(), "a rank has stopped", 60)
    lose(site, "n2")

    # Slurm would take minutes to notice, and the job does not wait for that.
    wait_until(lambda: (site.home / "ranks.n4").exists(), "a rank runs on the spare", 60)
    tell_slurm(site, "n2")
    assert job.wait() == ("COMPLETED", 0)
    assert "node 1 (n2) is lost" in job.output()
    assert sorted((site.home / "small").read_text().split()) == ["n1", "n2", "n3"]
    assert sorted(line for path in site.home.glob("ranks.*") for line in path.read_text().splitlines()) == [
        "0 0 n1 n1,n2,n3", "0 1 n2 n1,n2,n3", "0 2 n3 n1,n2,n3",
        "1 0 n1 n1,n4,n3", "1 1 n3 n1,n4,n3", "1 2 n4 n1,n4,n3"]
    before, after = (path.stat().st_mtime_ns for path in (case / "Blast.00001.rst", case / "Blast.00002.rst"))
    assert before <= trace.stat().st_mtime_ns < after
    assert sorted(os.listdir(case)) == sorted(os.listdir(reference))
    for name in os.listdir(reference):
        run("h5diff" if name.endswith(".athdf") else "cmp", case / name, reference / name)
    assert [path for disk in site.cluster.disks for path in disk.iterdir()] == []


def test_a_job_that_slurm_ends_for_a_failed_node_saves_its_files_within_kill_wait(make_site):
    """Neither the timeout nor the grace would be over by then."""
    site = make_site("slurm", "KillWait=10")
    case = site.home / "case"
    job = site.submit(f"""export TMPDIR={site.cluster.disk}
        exec stagectl run --timeout 5m --grace 5m --mount /tmp/bb --chdir /tmp/bb --out /tmp/bb {case} -- bash -c '
            trap "" TERM
            srun sh -c "hostname >closed.\\$SLURM_PROCID"
            exec 3>open; echo begun >&3; echo ready; sleep 1000'""", "--no-requeue")
    job.await_output("ready")
    lose(site, "n2")
    tell_slurm(site, "n2")
    job.await_output("never staged out")
    assert "closed.1" in job.output()
    assert {path.name: path.read_text() for path in case.glob("[co]*")} == {
        "closed.0": "n1\n", "closed.2": "n3\n", "open": "begun\n"}
    assert job.show()["JobState"] in ("NODE_FAIL", "COMPLETING") and "node 1 (n2) is lost" in job.output()
