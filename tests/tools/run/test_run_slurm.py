"""The one-line job under real Slurm, as a plain user: however it ends, the results arrive and nothing is left."""

import shlex

import pytest
from harness.runs import RANK, await_ranks, checkpoints, write_script

from harness.host import run

pytestmark = pytest.mark.slow

# A test's jobs share the nodes, so each has its own mount.
LINE = ("stagectl run {options} --mount /tmp/{name} --in {case} /tmp/{name} --chdir /tmp/{name} "
        "--out /tmp/{name} {case} -- {command}")
ATHENA = "stagebench athena --preset blast --formats athdf,rst --keep --dir"
FILES = ["Blast.00000.rst", "Blast.out2.00000.athdf"]


def submit(site, name, command, *sbatch_options, options="", before="exec"):
    case = site.login.mkdir(site.home / name)
    site.login.run("sh", "-c", f"printf old >{case}/input")
    line = LINE.format(options=options, name=name, case=case, command=command)
    return case, site.submit(f"export TMPDIR={site.cluster.disk}\n{before} {line}", *sbatch_options)


def rank(site, name):
    directory = site.login.mkdir(site.home / name)
    return f"{write_script(directory / 'rank', RANK)} {directory}"


SCRIPT = """#!/bin/sh -e
printf '#!/bin/sh\\ntouch "$1"\\n' >sim; chmod +x sim; mkdir sub
srun -l --nodes 1 -vn 1 --exact -o log.%t sim by-name
stagectl exec "$(PATH=/usr/bin:/usr/local/bin command -v srun)" -N1 -n1 -D sub -- ../sim by-option
srun -N1 -n1 --chdir ~ touch outside
echo '0 ./sim by-list' >list; srun -N1 -n1 --multi-prog list
srun --bcast sim || touch refused
"""


def test_a_normal_end_a_failure_and_a_script_that_calls_srun(make_site, bench_mpi):
    site = make_site("slurm")
    mpiexec = shlex.join(map(str, bench_mpi.mpiexec()))
    good, good_job = submit(site, "good", f"{mpiexec} -n 3 {ATHENA} . --shift", "--ntasks=3", before="")
    bad, bad_job = submit(site, "bad", "srun sh -c 'hostname >part.$SLURM_PROCID; printf torn >input; exit 3'")
    scripted, scripted_job = submit(site, "scripted", write_script(site.home / "script", SCRIPT))
    reference = site.login.mkdir(site.home / "reference")
    site.login.run("sh", "-c", f"{ATHENA} {reference} --write-only", env=bench_mpi.environment)

    assert good_job.wait() == ("COMPLETED", 0)
    assert "write 'exec stagectl run'" in good_job.output()
    assert sorted(path.name for path in good.iterdir()) == [*FILES, "input"]
    run("cmp", good / FILES[0], reference / FILES[0])
    run("h5diff", good / FILES[1], reference / FILES[1])

    assert bad_job.wait() == ("FAILED", 3)
    assert "exec stagectl" not in bad_job.output()
    assert {path.name: path.read_text() for path in bad.iterdir()} == {
        "input": "torn", "input.prev": "old", "part.0": "n1\n", "part.1": "n2\n", "part.2": "n3\n"}

    assert scripted_job.wait() == ("COMPLETED", 0)
    assert "couldn't chdir" not in scripted_job.output()
    assert "--bcast cannot start its tasks" in scripted_job.output()
    made = ("by-name", "by-list", "sub/by-option", "refused", "../outside", "../log.0")
    assert [name for name in made if not (scripted / name).exists()] == []
    site.assert_clean()


def test_scancel_the_warning_signal_and_the_time_limit(make_site):
    site = make_site("slurm", "KillWait=30")
    timed, timed_job = submit(site, "timed", f"srun {rank(site, 'a')}", "--time=1", options="--reserve 46s")
    await_ranks(site.home / "a", 3)
    cancelled, cancelled_job = submit(site, "cancelled", f"srun {rank(site, 'b')} TERM 2")
    warned, warned_job = submit(site, "warned", f"srun --export=NONE {rank(site, 'c')}")

    await_ranks(site.home / "b", 3)
    site.login.run("scancel", cancelled_job.id)
    await_ranks(site.home / "c", 3)
    site.login.run("scancel", "--batch", "--signal=USR1", warned_job.id)

    assert cancelled_job.wait()[0] == "CANCELLED"
    assert sorted(checkpoints(cancelled)) == [0, 1, 2]
    assert warned_job.wait() == timed_job.wait() == ("COMPLETED", 0)
    assert "the time limit is near" in timed_job.output()
    assert checkpoints(warned) == checkpoints(timed) == {0: 1, 1: 1, 2: 1}
    site.assert_clean()
