"""Hosts that see different files at one path, and limits on how many of them write."""

from pathlib import Path

import pytest
from harness.files import MIB, noise
from harness.staging import PIECE, big, describe, stage, texts, write


@pytest.mark.slow
def test_paths_that_only_the_calling_node_sees(make_cluster, start_job):
    cluster = make_cluster(3)
    job, caller, local = start_job(cluster), cluster.nodes[1], cluster.disk
    files = {"large": big(2 * PIECE + MIB), **{f"{number % 4}/{number}": noise(50_000, number) for number in range(24)}}
    wanted = describe(write(cluster.disks[1] / "in", files))
    write(cluster.disks[2] / "in", dict.fromkeys(files, "an impostor"))
    for disk in cluster.disks:
        (disk / "out").mkdir()

    assert len(stage("in", local / "in", job.mounts[0] / "d", host=caller)["nodes"]) == 3
    stage("out", "--verify", job.mounts[0] / "d", local / "out", host=caller)
    assert describe(cluster.disks[1] / "out") == wanted
    assert not [*(cluster.disks[0] / "out").iterdir(), *(cluster.disks[2] / "out").iterdir()]


@pytest.mark.medium
@pytest.mark.parametrize("limit", [[], ["--max-writers", "4"]])
def test_nodes_that_agree_on_another_directory_do_not_vouch_for_each_other(limit, scratch, make_cluster, start_job):
    cluster = make_cluster(6)
    job, caller = start_job(cluster, "--fan-out", 2), cluster.nodes[1]
    files = {f"{number}/file": str(number) for number in range(12)}
    top = write(scratch / "top", {f"in/{name}": "an impostor" for name in files})
    caller.run("mount", "-t", "tmpfs", "none", top)
    write(caller.path(top / "in"), files)

    assert len(stage("in", top / "in", job.mounts[0] / "d", host=caller)["nodes"]) > 3
    stage("out", *limit, job.mounts[0] / "d", top / "out", host=caller)
    assert texts(caller.path(top / "out")) == files
    assert [path.name for path in top.iterdir()] == ["in"]


def test_a_mount_below_a_shared_source_that_only_the_caller_has(scratch, make_cluster, start_job):
    cluster = make_cluster(2)
    job, caller = start_job(cluster), cluster.nodes[1]
    names = [f"{number}/private/file" for number in range(4)]
    for name in names:
        (scratch / "in" / name).parent.mkdir(parents=True)
        caller.run("mount", "-t", "tmpfs", "none", (scratch / "in" / name).parent)
        caller.path(scratch / "in" / name).write_text("x")
    stage("in", scratch / "in", job.mounts[0] / "d", host=caller)
    assert texts(cluster.nodes[0].path(job.mounts[0] / "d")) == dict.fromkeys(names, "x")


def test_from_a_host_that_is_no_node(scratch, make_cluster, start_job):
    cluster = make_cluster(2)
    job = start_job(cluster, host=cluster.login)
    write(scratch, {"file": "x"})
    stage("in", scratch / "file", job.mounts[0], host=cluster.login)
    stage("out", job.mounts[0] / "file", f"{scratch}/out/", host=cluster.login)
    assert texts(scratch / "out") == {"file": "x"}
    refused = cluster.login.stagectl("out", job.mounts[0] / "file", cluster.disk / "copy", status=1)
    assert "use a file system that both see" in refused.stderr
    assert not any((disk / "copy").exists() for disk in cluster.disks)


@pytest.mark.parametrize("limit, writers", [([], 3), (["--max-writers", "2"], 2), (["--max-writers", "1"], 1)])
def test_max_writers(pfs, trio, bbs, limit, writers):
    for node, top in enumerate(bbs):
        write(top, {f"{node}/small": "x", f"{node}/large": big(2 * MIB)})
    pfs.start_log()
    stage("out", *limit, bbs[1], pfs.path)
    threads = {entry[0] for entry in pfs.log() if entry[1] == "write"}
    assert describe(pfs.backing) == describe(bbs[0])
    assert len({process_of(thread) for thread in threads} - {None}) == writers


def process_of(thread):
    try:
        return next(line for line in Path(f"/proc/{thread}/status").read_text().splitlines() if line.startswith("Tgid"))
    except OSError:
        return None


def test_bwlimit_is_for_all_nodes_together(scratch, bbs):
    for node, top in enumerate(bbs):
        write(top, {f"{node}/small": big(MIB), f"{node}/large": big(2 * MIB)})
    result = stage("out", "--bwlimit", "12M", bbs[0], scratch)
    assert len(result["nodes"]) == 3 and result["seconds"] >= 9 / 12
