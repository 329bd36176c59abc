"""The job that StageFS is for, as a user would script it: up, in, a parallel HDF5 code, out, down."""

import json
import os
import shlex

import pytest

from harness.files import assert_same, noise, snapshot
from harness.host import run

ATHENA = ["athena", "--preset", "blast", "--formats", "athdf,rst"]
ATHDF, RST = "Blast.out2.00000.athdf", "Blast.00000.rst"

SCRIPT = """
set -eu
stagectl up {up}
trap 'stagectl down {mount} --force --discard' EXIT
stagectl in {lustre}/case1 {mount}/case1
{mpiexec} stagebench {athena} --dir {rank_mount}/case1/restart --read-only
{mpiexec} stagebench {athena} --dir {rank_mount}/case1 --keep --shift
stagectl where {mount}/case1/{rst} --json > {lustre}/where.json
stagectl out {mount}/case1 {lustre}/results
stagectl down {down}
trap - EXIT
"""


def quoted(words):
    return shlex.join(map(str, words))


def run_script(host, lustre, mpiexec, **words):
    """Writes the inputs and the reference on the raw disk, runs the script, and compares."""
    stagebench, case = host.programs["stagebench"], lustre / "case1"
    host.mkdir(case / "restart")
    (case / "athinput").write_bytes(noise(5000))
    (case / "latest").symlink_to(f"restart/{RST}")
    host.run(*mpiexec, stagebench, *ATHENA, "--dir", case / "restart", "--keep", "--write-only")

    script = SCRIPT.format(athena=quoted(ATHENA), lustre=lustre, rst=RST, mpiexec=quoted(mpiexec), **words)
    path = f"{host.programs['stagectl'].parent}:{stagebench.parent}:{os.environ['PATH']}"
    host.run("bash", "-c", script, env={"PATH": path}, cwd=lustre)

    results, inputs = snapshot(lustre / "results", times=True), snapshot(case, times=True)
    assert sorted(results) == sorted([*inputs, ATHDF, RST])
    assert {name: results[name] for name in inputs} == inputs
    run("h5diff", lustre / "results" / ATHDF, case / "restart" / ATHDF)
    assert_same((lustre / "results" / RST).read_bytes(), (case / "restart" / RST).read_bytes())
    [where] = json.loads((lustre / "where.json").read_text())
    assert sum(share["bytes"] > 0 for share in where["nodes"]) > 1, "only one node held data"


@pytest.mark.medium
def test_on_four_hosts(make_cluster, scratch, data_path, bench_mpi):
    cluster = make_cluster(4)
    mount = cluster.disk / "bb"
    up = ["--hosts", "n[1-4]", "--launcher", cluster.launcher, "--mount", mount, "--store", cluster.disk, *data_path]
    run_script(cluster.nodes[0], scratch / "lustre", [*bench_mpi.mpiexec_on(cluster), "-n", 8],
               up=quoted(up), mount=mount, rank_mount=mount, down="")
    assert [os.listdir(disk) for disk in cluster.disks] == [[]] * 4


def test_as_a_plain_user(plain_user, bench_mpi):
    home = plain_user.home
    store, lustre = plain_user.mkdir(home / "nvme"), plain_user.mkdir(home / "lustre")
    run_script(plain_user, lustre, [*bench_mpi.mpiexec(), "-n", 2],
               up=quoted(["--nodes", 2, "--mount", home / "bb{node}", "--store", store]), mount=home / "bb0",
               rank_mount=home / "bb{rank}", down=home / "bb0")
    assert os.listdir(store) == []
