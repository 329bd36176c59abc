"""In place on several hosts, as a plain user: under real Slurm with XFS stores, and with MPI over ssh."""

import os
import shlex
import shutil

import pytest
from harness.runs import write_script

from harness import mpi
from harness.disks import Xfs
from harness.files import snapshot
from harness.host import run, wait_until

pytestmark = pytest.mark.slow

# As pip writes an environment's programs, with its interpreter's full path.
SIMULATION = """#!{case}/env/bin/python
import os, sys, time
rank = os.environ["SLURM_PROCID"]
assert sys.prefix == "{case}/env" and os.getcwd() == "{case}/work"
assert not os.path.exists("{case}/STOP") and "STOP" not in os.listdir("{case}")
print("rank", rank, "has", open("{case}/link/input").read())
with open("{case}/link/result." + rank, "w") as result:
    result.write(os.uname().nodename * 500000)
open("{home}/ready." + rank, "w").close()
while not os.path.exists("{case}/STOP"):
    time.sleep(0.05)
"""
SCRIPT = """#!/bin/bash -ex
cd {case}/work
echo new >input; rm {case}/obsolete; mkdir logs
srun -N3 -n3 -o logs/out.%2t {case}/env/bin/simulation
cat logs/* >summary
# Every task says where it is: however srun is called, each must have what the script has.
kind() {{ test "$("$@" | xargs)" = "$(stat -f -c %T . . . | xargs)"; }}
printf '#!/bin/sh\\nstat -f -c %%T $1' >kind; chmod +x kind
printf '0 ./kind {case}\\n# the rest\\n1-2 ./kind .\\n' >programs
kind srun -N3 -n3 --multi-prog programs
kind /usr/bin/srun -N3 -n3 --export=NONE -D /tmp /usr/bin/stat -f -c %T {case}
echo stale >node.n1; srun -N1 -n2 -w n1 --output=node.%N echo task
echo "the script has ended"
"""


def make_case(site):
    case = site.login.mkdir(site.home / "case")
    site.login.run("sh", "-ec", f"""/usr/bin/python3 -m venv --without-pip env; mkdir work; ln -s {case}/work link
        echo old >work/input; touch obsolete""", cwd=case)
    for name, text in {"env/bin/simulation": SIMULATION, "script": SCRIPT}.items():
        shutil.chown(write_script(case / name, text.format(case=case, home=site.home)), "nobody")
    return case


def run_case(site, before):
    """Runs the script in a fresh case, stops it from outside, and returns what that leaves."""
    case = make_case(site)
    job = site.submit(f"exec {before.format(case=case)} {case}/script", f"--chdir={case}", "--output=log",
                      "--ntasks=6")
    wait_until(lambda: len(list(site.home.glob("ready.*"))) == 3 or job.show()["JobState"] == "FAILED", "it runs", 60)
    # Another user and another job are on the node.
    assert site.cluster.nodes[1].run("cat", case / "script").stdout == (case / "script").read_text()
    site.nodes[1].run("touch", case / "STOP")
    state = job.wait()
    log = (case / "log").read_text()
    assert state == ("COMPLETED", 0) and log.endswith("the script has ended\n"), log
    assert ("fuseblk fuseblk fuseblk" in log) == bool(before)
    (case / "log").unlink()
    left = snapshot(case)
    run("rm", "-r", case, *site.home.glob("ready.*"))
    return left


@pytest.mark.timeout(300)
def test_an_unedited_script_leaves_what_it_would_without_stagefs(make_site):
    site = make_site("slurm")
    store = site.cluster.directory / "xfs"
    for node in site.cluster.nodes:
        Xfs(node, store).outside.chmod(0o1777)
    line = f"env TMPDIR={store} stagectl run --backing {{case}} -- stagectl exec"
    wanted = run_case(site, "")
    assert run_case(site, line) == wanted
    for node in site.cluster.nodes:
        node.run("mount", "--bind", "/dev/null", shutil.which("fusermount3"))
    assert run_case(site, line) == wanted
    assert not any(os.listdir(node.path(store)) for node in site.cluster.nodes)
    site.assert_clean()


def test_ranks_that_ssh_starts_have_the_cache_and_share_memory_and_other_hosts_are_left_alone(make_site):
    site = make_site("ssh")
    case = site.login.mkdir(site.home / "case")
    rank = f"cat {case}/a.tmp; echo $(hostname) $(readlink /proc/self/ns/user) >$(mktemp {case}/rank.XXXXXX)"
    mpich = [mpi.MPICH.tool("mpiexec"), "-launcher", "ssh", "-hosts", "n2:2", "-n", "2", "sh", "-c", rank]
    line = ["stagectl", "run", "--hosts", "n1,n2", "--store", site.cluster.disk, "--backing", case, "--exclude=*.tmp"]
    site.cluster.nodes[1].run("ip", "address", "add", "198.51.100.2/32", "dev", "lo")
    site.cluster.nodes[0].run("ip", "route", "add", "198.51.100.2", "via", site.cluster.addresses["n2"])
    done = site.nodes[0].run(*line, "--", "sh", "-ec", f"""echo cached >{case}/a.tmp
        {shlex.join(mpich)}
        echo {shlex.quote(rank)} | LD_PRELOAD= ssh -o BatchMode=yes {site.cluster.addresses['n2']} -q
        ssh -o HostName=198.51.100.2 alias cat {case}/a.tmp; scp n2:{case}/a.tmp {case}/b.tmp; cat {case}/b.tmp
        echo flushed >{case}/new; ssh n3 test ! -e {case}/a.tmp '&&' cat {case}/new; rm {case}/new""")
    assert done.stdout == "cached\n" * 5 + "flushed\n" and "n3 is none of the job's nodes" in done.stderr
    [place] = {path.read_text() for path in case.iterdir()}
    assert place.startswith("n2 ") and len(os.listdir(case)) == 3
    refusal = site.login.run(*line, "--", "touch", case / "ran", status=125).stderr
    assert "this host is none of the job's nodes" in refusal
    site.assert_clean()
