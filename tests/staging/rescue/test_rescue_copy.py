"""stagectl rescue on sound stores: all of them, some of them, and targets that are in its way."""

import os
import shutil
import signal
import subprocess

import pytest

from harness.files import CHUNK, assert_same, noise, opened
from harness.host import HERE, run, stagectl, wait_until
from harness.job import Job
from harness.namespaces import Namespace
from harness.rescue import SPANNING, assert_nothing_wrong, describe, edit, fill, folder, rescue, stop_cleanly
from harness.signals import kill


@pytest.fixture(scope="module")
def kept(pytestconfig, nothing_left_behind):
    """The stores of a job of three nodes, which no test changes."""
    job = Job(pytestconfig.run_root / "rescue-kept", 3)
    try:
        fill(job.up().mounts)
        job.wanted, job.inodes = stop_cleanly(job)
        before = list(map(describe, job.stores))
        yield job
        assert list(map(describe, job.stores)) == before
    finally:
        job.destroy()


def test_all_stores_give_the_whole_tree(kept, scratch):
    result = rescue(*kept.stores, scratch / "new/out")
    assert describe(scratch / "new/out") == kept.wanted
    assert (scratch / "new/out/sparse").stat().st_blocks < 1000
    assert result["complete"] and not result["problems"] and not result["said"]
    assert result["files"] + result["directories"] == len(kept.wanted)


def test_stores_may_be_named_in_any_way_and_twice(kept, scratch):
    stagectl("rescue", folder(kept.stores[2]), kept.directory / "s{node}", "s1", scratch / "out", cwd=kept.directory)
    assert describe(scratch / "out") == kept.wanted


def test_without_one_store_whole_files_are_saved_and_the_rest_listed(kept, scratch):
    out = scratch / "out"
    result = rescue(kept.stores[0], kept.stores[2], out, status=1)
    assert_nothing_wrong(out, kept.wanted)
    assert result["missing_stores"] == [{"node": 1}]
    assert {path: problem["kind"] for path, problem in result["problems"].items()} == {
        "d1": "directory", "spanning": "incomplete", "visitor": "incomplete"}
    assert set(kept.wanted) - set(describe(out)) == {
        "spanning", "visitor", *(name for name in kept.wanted if name.startswith("d1"))}
    found = out / f"lost+found/{kept.inodes['d1']:x}"
    assert (found / "guest").read_text().startswith("made on node 0")
    assert (found / "below/deep").read_text() == "deep"
    spanning = result["problems"]["spanning"]
    assert spanning["size"] == len(SPANNING)
    assert spanning["missing"] == [{"offset": CHUNK, "length": CHUNK, "node": 1, "disk": 0, "cause": "store missing"}]
    assert spanning["saved_as"].endswith(".incomplete")
    assert_same((out / spanning["saved_as"]).read_bytes(), SPANNING[:CHUNK] + bytes(CHUNK) + SPANNING[2 * CHUNK:])
    listed = stagectl("rescue", kept.stores[0], kept.stores[2], out, status=1).stdout
    assert f"incomplete: spanning: {CHUNK} of its {len(SPANNING)} bytes are missing: {CHUNK}-{2 * CHUNK - 1}" in listed


def test_without_the_roots_store_files_are_saved_by_name(kept, scratch):
    out = scratch / "out"
    result = rescue(*kept.stores[1:], out, status=1)
    assert os.listdir(out) == ["lost+found"]
    for name in ("d1/own1", "d2/own2", "visitor"):
        assert describe(out / "lost+found/1")[name] == kept.wanted[name]
    assert {".", "lost+found/1/d1/guest"} <= set(result["problems"])
    [left] = (out / "lost+found/incomplete").iterdir()
    assert_same(left.read_bytes(), bytes(CHUNK) + SPANNING[CHUNK:])


def test_a_target_keeps_its_other_files_and_no_link_in_it_is_followed(kept, scratch):
    out, outside = HERE.mkdir(scratch / "out"), HERE.mkdir(scratch / "outside")
    (outside / "victim").write_text("untouched")
    for name in ("other", "linked", "spanning"):
        (out / name).write_text("old")
    (out / "d2").symlink_to(outside)
    (out / "empty").symlink_to(outside / "victim")
    (out / "sparse").mkdir()
    result = rescue(kept.stores[0], kept.stores[2], out, status=1)
    assert {path for path, problem in result["problems"].items() if problem["kind"] == "failed"} == {
        "d2", "d2/own2", "sparse"}
    assert os.listdir(outside) == ["victim"] and (outside / "victim").read_text() == "untouched"
    assert [(out / name).read_text() for name in ("other", "linked", "spanning")] == ["old", "two names", "old"]


def test_a_plain_user_can_repeat_a_rescue_from_closed_stores(kept, scratch, plain_user):
    copy, out = plain_user.home / "stores", plain_user.home / "out"
    run("cp", "-r", *map(folder, kept.stores), HERE.mkdir(copy))
    run("chown", "-R", f"--reference={plain_user.home}", copy)
    run("chmod", "-R", "a-w", copy)
    for _ in range(2):
        rescue(copy, out, host=plain_user)
        assert describe(out) == kept.wanted
    run("chmod", "-R", "u+w", plain_user.home)


def test_a_target_in_a_store_is_refused(kept, scratch):
    (scratch / "link").symlink_to(folder(kept.stores[1]) / "data")
    for target in (folder(kept.stores[0]), scratch / "link/new/out"):
        assert "is a store" in rescue(kept.stores[0], target, status=1)["said"]
    assert "the last word" in rescue(*kept.stores, status=1)["said"]


@pytest.mark.root("to mount")
def test_read_only_stores_and_a_full_target(kept, scratch, cleanup):
    host, small = Namespace(), HERE.mkdir(scratch / "small")
    cleanup.callback(host.close)
    host.script([["mount", "--bind", "-o", "ro", kept.directory, kept.directory],
                 ["mount", "-t", "tmpfs", "-o", "size=2m", "none", small]])
    rescue(*kept.stores, scratch / "out", host=host)
    assert describe(scratch / "out") == kept.wanted
    result = rescue(*kept.stores, small, host=host, status=1)
    assert "No space left" in result["problems"]["spanning"]["reason"]
    assert_nothing_wrong(host.path(small), kept.wanted)
    assert set(describe(host.path(small))) | set(result["problems"]) == set(kept.wanted)


def test_newer_foreign_doubled_and_busy_stores_are_refused(kept, scratch, start_job):
    out, other = scratch / "out", start_job(1)
    (other.mounts[0] / "f").write_text("other job")
    assert "in use" in rescue(other.stores[0], out, status=1)["said"]
    other.down("--keep")
    assert "another job" in rescue(*kept.stores, other.stores[0], out, status=1)["said"]
    copy = shutil.copytree(folder(kept.stores[1]), scratch / "copy")
    assert "copies of one" in rescue(*kept.stores, copy, out, status=1)["said"]
    edit(copy / "identity", b"format 4", b"format 5")
    assert "newer StageFS" in rescue(kept.stores[0], copy, out, status=1)["said"]
    assert "no store" in rescue(scratch / "nowhere", out, status=1)["said"]
    stagectl("rescue", out, status=2)
    assert not out.exists()
    job_id = (folder(other.stores[0]) / "identity").read_text().split("job ")[1][:8]
    rescue("--job", job_id, *kept.stores, other.stores[0], out)
    assert os.listdir(out) == ["f"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["auto", "local", "stripe"])
def test_killed_daemons_stores_give_what_a_resume_gives(start_job, scratch, start_agent, data_path, layout):
    second = HERE.mkdir(scratch / "second")
    job = start_job(3, "--layout", layout, "--store", second, *data_path)
    fill(job.mounts)
    writer, reader = start_agent(job.mounts[1] / "growing"), start_agent(job.mounts[2] / "orphan")
    writer.do("os.pwrite(fd, b'w' * 100, 3 << 20)")
    reader.do("os.write(fd, b'gone')")
    (job.mounts[0] / "orphan").unlink()
    with opened(job.mounts[2] / "spanning") as fd:
        os.ftruncate(fd, CHUNK + 9)
        os.ftruncate(fd, 3 * CHUNK)
    kill(*job.pids)
    writer.kill()
    reader.kill()
    rescue(*job.stores, second, scratch / "out")
    assert (scratch / "out/growing").stat().st_size == 3 * CHUNK + 100
    result = rescue(*job.stores, scratch / "some", status=1)
    assert {"node": 1, "disk": 0} in result["missing_stores"] or {"node": 1, "disk": 1} in result["missing_stores"]
    job.up("--resume")
    wanted = describe(job.mounts[0])
    assert describe(scratch / "out") == wanted
    assert_nothing_wrong(scratch / "some", wanted)


@pytest.mark.slow
def test_many_files_and_a_rescue_that_is_stopped_or_killed(start_job, scratch):
    def content(number):
        return b"" if number % 20 else noise(10, number)

    job, out = start_job(1), scratch / "out"
    fd = os.open(job.mounts[0], os.O_RDONLY)
    for _ in range(300):
        os.mkdir("x" * 50, dir_fd=fd)
        below = os.open("x" * 50, os.O_RDONLY, dir_fd=fd)
        os.close(fd)
        fd = below
    os.close(os.open("bottom", os.O_CREAT, dir_fd=fd))
    os.close(fd)
    for number in range(9000):
        (job.mounts[0] / f"f{number}").write_bytes(content(number))
    job.down("--keep")
    for number in (signal.SIGTERM, signal.SIGKILL):
        process = HERE.start(HERE.programs["stagectl"], "rescue", job.stores[0], out, stdout=subprocess.DEVNULL)
        wait_until(lambda: process.poll() is not None or next(out.glob(".stagefs-rescue-*/*"), None), "it copies")
        process.send_signal(number)
        process.wait()
        assert number == signal.SIGKILL or not list(out.glob(".stagefs-rescue-*"))
        assert all(path.read_bytes() == content(int(path.name[1:])) for path in out.glob("f*"))
    assert rescue(job.stores[0], out)["files"] == 9001
    assert len(os.listdir(out)) == 9001
    assert run("find", out, "-name", "bottom", "-printf", "%d").stdout == "301"


@pytest.mark.slow
def test_stores_on_the_local_disks_of_many_hosts(start_job, make_cluster, scratch):
    cluster = make_cluster(3)
    job = start_job(cluster)
    mounts = [node.path(job.mounts[0]) for node in cluster.nodes]
    fill(mounts)
    wanted = describe(mounts[0])
    store, launcher = cluster.disk / "store", ["--launcher", cluster.launcher]
    enter = cluster.launcher.removesuffix(" {host}")

    def on(hosts, target, *options, status):
        return rescue("--hosts", hosts, *launcher, *options, store, target, host=cluster.login, status=status)

    assert "in use" in on("n[1-3]", scratch / "out", status=1)["said"]
    job.down("--keep")
    before = list(map(describe, job.stores))
    on("n3,n1,n2", scratch / "out", status=0)
    assert describe(scratch / "out") == wanted
    on("n[1-3],login", scratch / "tree", "--fan-out", "2", status=0)
    assert describe(scratch / "tree") == wanted
    result = on("n1,dead,n3", scratch / "some", status=1)
    assert "dead: " in result["said"] and result["missing_stores"] == [{"node": 1}]
    assert set(result["problems"]) == {"d1", "spanning", "visitor"}
    assert_nothing_wrong(scratch / "some", wanted)
    (scratch / "fails").write_text(f'''case $1 in n2) sed -nu '/"do":"copy"/q;p' | {enter} "$@" ;;
                                      *) exec {enter} "$@" ;; esac''')
    result = on("n[1-3]", scratch / "cut", "--launcher", f"sh {scratch}/fails {{host}}", status=1)
    assert "n2: " in result["said"] and set(result["problems"]) == {"d1/own1", "spanning", "visitor"}
    assert_nothing_wrong(scratch / "cut", wanted)
    (scratch / "all").write_text(f'for host in n1 n2 n3; do {enter} $host "$@" & done; wait')
    on("n[1-3]", scratch / "at once", "--launcher", f"sh {scratch}/all", status=0)
    assert describe(scratch / "at once") == wanted
    assert "that all hosts share" in on("n[1-3]", "/run/private", status=1)["said"]
    assert list(map(describe, job.stores)) == before


def test_a_name_that_several_files_have_had_goes_to_the_latest(start_job, scratch):
    job = start_job(2)
    (job.mounts[1] / "d").mkdir()
    run("sh", "-ec", "for n in 1 2 3; do echo $n > ck$n; touch -d @$n ck$n; ln -f ck$n latest; done",
        cwd=job.mounts[0] / "d")
    job.down("--keep")
    rescue(job.stores[0], scratch / "out", status=1)
    found = {path.name: path.read_text() for path in scratch.glob("out/lost+found/*/latest*")}
    assert found["latest"] == "3\n" and len(found) == 3
