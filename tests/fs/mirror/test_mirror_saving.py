"""With two copies and a node lost, `out`, `flush`, `down` and `rescue` save everything under its own name."""

import os
import signal
from pathlib import Path

import pytest

from harness import leftovers, rescue
from harness.disks import Tmpfs
from harness.faults import SHORT
from harness.files import CHUNK, error_of, noise, opened
from harness.host import wait_until
from harness.job import Job
from harness.lost_node import assert_saved, assert_tree, filled, lose, node_status, rebuild, settle, up, wipe
from harness.namespaces import Namespace
from harness.second_copy import COPIES, await_protected, kill, second_folder
from harness.second_data import copied, copy_file, folders, objects_in, sums_of
from harness.staging import big, causes, stage, start, texts, wait_for_bytes


@pytest.mark.medium
def test_out_and_down_do_without_node_0(start_job, scratch):
    job = start_job(3, *COPIES)
    wanted = filled(job)
    lose(job, 0)
    assert stage("out", job.mounts[1], scratch / "saved")["errors"] == []
    assert_saved(scratch / "saved", wanted)
    row = node_status(job, 0, 1)
    assert (row["state"], row["stand_in"]) == ("down", True)
    assert "its second copy took its place" in job.down().stderr
    assert not [path for store in job.stores for path in store.iterdir()]


@pytest.mark.slow
def test_a_node_that_only_died_loses_nothing_by_an_out(start_job, scratch):
    """Its store is changed here as by a write under way, and by a mapping of the store's own file."""
    job = start_job(3, *COPIES)
    top, unflushed = job.mounts[0], noise(CHUNK + 5)
    (job.mounts[1] / "d").mkdir()
    inos = {}
    for name in ("closed", "removed", "uncopied", "rotten", "mapped"):
        (job.mounts[1] / "d" / name).write_text(name)
        inos[name] = (job.mounts[1] / "d" / name).stat().st_ino
    settle(job)
    gone = copy_file(job, 1, inos["uncopied"]), sums_of(copy_file(job, 1, inos["uncopied"]))
    longer, mapped = (objects_in(folders(job, 1)[0])[inos[name]] for name in ("rotten", "mapped"))
    rotten = copy_file(job, 1, inos["rotten"])
    fd = os.open(job.mounts[1] / "d/open", os.O_WRONLY | os.O_CREAT)
    os.write(fd, unflushed)
    kill(job, 1)
    error_of(os.close, fd)
    for path in gone:
        path.unlink()
    os.truncate(rotten, 1)
    with open(longer, "ab") as own:
        own.write(b" and never acknowledged")
    with open(mapped, "r+b") as own:
        own.write(b"MAP")
    failed = causes(stage("out", top, scratch / "saved", status=1))
    assert "incomplete" in failed["open"] and set(failed) == {"open", "uncopied", "rotten"}
    assert texts(scratch / "saved") == {"d/closed": "closed", "d/removed": "removed", "d/mapped": "mapped"}
    (top / "d/removed").unlink()
    (top / "d/closed").rename(top / "d/renamed")
    up(job)
    for mount in job.mounts:
        assert {path.name: path.read_bytes() for path in (mount / "d").iterdir()} == {
            "renamed": b"closed", "open": unflushed, "uncopied": b"uncopied", "rotten": b"rotten", "mapped": b"MAPped"}
    await_protected(job)
    assert copied(job, 1, inos["uncopied"]).content == b"uncopied"
    assert not list(job.stores[2].glob("*/stand-in"))
    wait_until(lambda: not list(job.stores[1].glob("*/unlisted")), "what was set aside has gone")


@pytest.mark.slow
@pytest.mark.root("to mount a small disk")
def test_a_job_that_has_filled_its_disks_is_saved_too(scratch, cleanup):
    host = Namespace()
    cleanup.callback(host.close)
    job = Job(scratch / "job", 3, COPIES, host)
    cleanup.callback(job.close)
    Tmpfs(host, job.stores[2], "size=64m")
    job.up()
    (host.path(job.mounts[1]) / "d").mkdir()
    for number in range(150):
        (host.path(job.mounts[1]) / f"d/{number}").mkdir()
        os.setxattr(host.path(job.mounts[1]) / f"d/{number}", "user.large", noise(50_000))
    (host.path(job.mounts[1]) / "result").write_text("result")
    (host.path(job.mounts[2]) / "full").mkdir()
    job.stagectl("layout", job.mounts[2] / "full", "local")
    assert error_of((host.path(job.mounts[2]) / "full/ballast").write_bytes, big(64 * CHUNK)) == "ENOSPC"
    assert error_of((host.path(job.mounts[1]) / "ballast").write_bytes, big(64 * CHUNK)) in (None, "ENOSPC")
    settle(job)
    kill(job, 1)
    stage("out", job.mounts[0] / "result", scratch / "saved", host=host)
    assert (scratch / "saved").read_text() == "result"


@pytest.mark.slow
def test_a_stage_out_outlives_the_loss_of_a_node(start_job, scratch):
    job = start_job(3, *COPIES)
    content = big(12 * CHUNK)
    (job.mounts[2] / "d").mkdir()
    for number in range(3):
        (job.mounts[2] / f"d/{number}").write_bytes(content)
    settle(job)
    number = start("out", "--bwlimit", "24M", job.mounts[0], scratch / "saved")
    wait_for_bytes(job, number, 1)
    lose(job, 2)
    job.stagectl("wait", number, "--mount", job.mounts[0])
    assert {path.name: path.read_bytes() == content for path in (scratch / "saved/d").iterdir()} == dict.fromkeys(
        "012", True)


@pytest.mark.slow
def test_flush_does_without_the_node_that_writes_back(start_job, home):
    (home / "old").write_text("old")
    job = start_job(3, *COPIES, "--backing", home)
    assert (job.mounts[0] / "old").read_text() == "old"
    (job.mounts[0] / "d").mkdir()
    for node, mount in enumerate(job.mounts):
        (mount / f"d/{node}").write_text(str(node))
    (job.mounts[1] / "old").rename(job.mounts[1] / "d/old")
    settle(job)
    lose(job, 0)
    job.stagectl("flush", job.mounts[1] / "d")
    job.stagectl("flush", "--mount", job.mounts[1])
    assert texts(home) == {"d/0": "0", "d/1": "1", "d/2": "2", "d/old": "old"}
    job.down()


@pytest.mark.slow
def test_a_stopped_daemon_that_was_given_up_ends_when_it_goes_on(start_job, scratch):
    job = start_job(3, *COPIES, *SHORT)
    (job.mounts[1] / "d").mkdir()
    (job.mounts[1] / "d/f").write_text("before")
    settle(job)
    await_protected(job)
    os.kill(job.pids[1], signal.SIGSTOP)
    stage("out", "--remove", job.mounts[0] / "d", scratch / "saved")
    assert texts(scratch / "saved") == {"f": "before"}
    os.kill(job.pids[1], signal.SIGCONT)
    assert error_of((job.mounts[1] / "d/f").read_text) in ("ENOTCONN", "ECONNABORTED")
    wait_until(lambda: not leftovers.alive(job.pids[1]), "the old daemon has ended")
    job.down("--keep", status=0)
    up(job)
    assert texts(job.mounts[1]) == {}


@pytest.mark.slow
def test_nor_does_it_serve_if_all_others_have_died_meanwhile(start_job, start_agent, scratch):
    job = start_job(2, *COPIES, *SHORT, "--no-passthrough")
    (job.mounts[1] / "d").mkdir()
    (job.mounts[1] / "d/f").write_text("old")
    settle(job)
    await_protected(job)
    reader = start_agent(job.mounts[1] / "d/f")
    reader.do("os.close(fd) or (fd := os.open(path, os.O_RDONLY))", path=str(job.mounts[1] / "d/f"))
    os.kill(job.pids[1], signal.SIGSTOP)
    try:
        stage("out", job.mounts[0] / "d", scratch / "saved")
        helpers = [int(pid) for path in Path(f"/proc/{job.pids[0]}/task").glob("*/children")
                   for pid in path.read_text().split()]
        kill(job, 0)
        wait_until(lambda: not any(map(leftovers.alive, helpers)), "the stand-in has ended")
    finally:
        os.kill(job.pids[1], signal.SIGCONT)
    assert error_of(reader.do, "os.pread(fd, 3, 0).decode()") == "EIO"


@pytest.mark.slow
def test_losing_a_node_with_its_partner_leaves_errors_and_salvage(start_job, scratch):
    job = start_job(4, *COPIES)
    wanted = filled(job)
    lose(job, 1, 3)
    said = job.stagectl("out", job.mounts[0], scratch / "saved", status=1).stderr
    assert "no second copy can take the place of node 1" in said
    assert (scratch / "saved/d2/own2").exists() and not (scratch / "saved/spanning").exists()
    rescue.assert_nothing_wrong(scratch / "saved", wanted)
    assert "its partner's store, which kept its second copy, is missing too" in rebuild(job, status=1)
    job.down("--keep", status=None)
    assert len(rescue.rescue(*job.stores, scratch / "rescued", status=1)["missing_stores"]) == 2
    rescue.assert_nothing_wrong(scratch / "rescued", wanted)


def test_a_copy_that_has_fallen_behind_is_never_used(start_job, scratch):
    job = start_job(3, *COPIES)
    (job.mounts[0] / "f").write_text("old")
    kill(job, 1)
    (job.mounts[0] / "f").write_text("new")
    kill(job, 0, 2)
    wipe(job, 0)
    assert "its second copy is out of date" in rebuild(job, status=1)
    result = rescue.rescue(*job.stores, scratch / "rescued", status=1)
    assert result["missing_stores"] == [{"node": 0}] and "so it is not used" in result["said"]
    assert texts(scratch / "rescued") == {}


def test_rescue_takes_the_second_copy_of_any_node_that_is_missing(start_job, scratch):
    job = start_job(3, *COPIES)
    wanted = filled(job)
    job.down("--keep")
    for node in range(3):
        target = scratch / f"without{node}"
        assert rescue.rescue(*job.stores[:node], *job.stores[node + 1:], target)["complete"]
        assert rescue.describe(target) == wanted
    up(job)
    assert_tree(job.mounts[0], wanted)


def test_rescue_names_what_a_second_copy_lacks_or_has_wrong(start_job, scratch):
    job = start_job(3, *COPIES)
    for name in ("whole", "changed"):
        (job.mounts[1] / name).write_bytes(noise(CHUNK))
    changed = (job.mounts[1] / "changed").stat().st_ino
    settle(job)
    fd = os.open(job.mounts[1] / "open", os.O_WRONLY | os.O_CREAT)
    os.write(fd, b"flushed")
    os.fsync(fd)
    os.write(fd, b" and more")
    lose(job, 1)
    error_of(os.close, fd)
    job.down("--keep", status=None)
    [copy] = second_folder(job, 1).glob(f"data/*/{changed:x}")
    rescue.flip(copy, 70000)
    problems = rescue.rescue(*job.stores, scratch / "rescued", status=1)["problems"]
    assert {name: problem["kind"] for name, problem in problems.items()} == dict.fromkeys(["changed", "open"],
                                                                                          "incomplete")
    assert sorted(path.name for path in (scratch / "rescued").iterdir()) == ["lost+found", "whole"]
    with opened(scratch / "rescued" / problems["open"]["saved_as"], os.O_RDONLY) as saved:
        assert os.read(saved, 100) == b"flushed"


@pytest.mark.slow
def test_a_node_that_is_cut_off_writes_nothing_back(make_cluster, start_job, home):
    cluster = make_cluster(2)
    job = start_job(cluster, *COPIES, *SHORT, "--backing", home)
    top = cluster.nodes[0].path(job.mounts[0])
    assert os.listdir(top) == []
    cluster.set_link("n1", False)
    assert error_of((top / "in doubt").mkdir) == "EIO"
    wait_until(lambda: job.status(None)["backing"]["error_count"], "write-back has been tried")
    assert os.listdir(home) == []
    cluster.set_link("n1", True)
    wait_until(lambda: os.listdir(home) == ["in doubt"], "it has been written back")


@pytest.mark.slow
def test_one_of_two_that_was_given_up_reads_nothing_old(make_cluster, start_job, scratch):
    """Nor does it once it finds its partner dead, which may have given it up before that."""
    cluster = make_cluster(2)
    job = start_job(cluster, *COPIES, *SHORT, "--no-passthrough")
    mount = job.mounts[0]
    old = cluster.nodes[1].path(mount)
    (old / "d").mkdir()
    (old / "d/f").write_text("old")
    os.statvfs(old)
    await_protected(job)
    fd = os.open(old / "d/f", os.O_RDONLY)
    cluster.set_link("n2", False)
    stage("out", mount, scratch / "saved", host=job.host)
    assert texts(scratch / "saved") == {"d/f": "old"} == texts(cluster.nodes[0].path(mount))
    errors = [error_of(os.pread, fd, 3, 0)]
    kill(job, 0)
    cluster.set_link("n2", True)
    wait_until(lambda: "refused" in "".join(log.read_text() for log in job.logs.glob("stagefsd-1-*")), "it knows")
    errors.append(error_of(os.pread, fd, 3, 0))
    error_of(os.close, fd)
    assert errors == ["EIO", "EIO"]
    kill(job, 1)
    up(job)


@pytest.mark.slow
def test_down_and_rescue_do_without_a_host_that_cannot_be_reached(make_cluster, start_job, scratch):
    cluster = make_cluster(3)
    job = start_job(cluster, *COPIES)
    mount = job.mounts[0]
    (cluster.nodes[1].path(mount) / "f").write_text("made on n2")
    os.statvfs(cluster.nodes[1].path(mount))
    kill(job, 1)
    cluster.nodes[1].run("umount", "--lazy", mount)
    rescue.edit(cluster.directory / "enter", b"\nn2)", b"\ngone)")
    said = job.down(status=1).stderr
    assert "1 written file was never staged out" in said and "warning: node 1 (n2): cannot clear up" in said
    assert rescue.rescue("--hosts", "n1,n2,n3", "--launcher", cluster.launcher, cluster.disk / "store",
                         scratch / "rescued", host=job.host)["complete"]
    assert texts(scratch / "rescued") == {"f": "made on n2"}
