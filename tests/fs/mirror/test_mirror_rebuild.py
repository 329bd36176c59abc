"""`up --resume --rebuild` remakes a store that is gone, and the node's old daemon and store are refused."""

import json
import os
import shutil

import pytest

from harness import leftovers, rescue
from harness.faults import SHORT
from harness.files import CHUNK, error_of, noise, opened
from harness.host import wait_until
from harness.lost_node import assert_tree, filled, lose, rebuild, settle, up, wipe
from harness.second_copy import COPIES, await_protected, kill, protection, second_folder
from harness.staging import stage, texts

CRASH_POINTS = ["opened", "lending", "fetching", "loaded", "noted", "installed", "identified", "finished"]


def stop(job, *lost):
    """A node that outlived its partner would go on without it, so the lost ones die first."""
    lose(job, *lost)
    kill(job, *(node for node in range(len(job.pids)) if node not in lost))


def test_a_stopped_job_survives_the_loss_of_each_node_in_turn(start_job):
    job = start_job(2, *COPIES)
    wanted = filled(job)
    for node in range(2):
        stop(job, node)
        assert "--rebuild" in up(job, status=1)
        assert f"rebuilt the store of node {node}" in rebuild(job)
        assert protection(job)[0]
        assert_tree(job.mounts[node], wanted)


@pytest.mark.medium
def test_a_running_job_gets_two_nodes_back_at_once(start_job):
    job = start_job(4, *COPIES)
    wanted = filled(job)
    with opened(job.mounts[2] / "d1/own1", os.O_RDONLY) as fd:
        lose(job, 0, 1)
        shutil.rmtree(job.stores[1])
        rebuild(job)
        assert os.pread(fd, 5000, 0) == noise(5000, 1)
    assert protection(job)[0]
    assert_tree(job.mounts[1], wanted)
    assert "already mounted" in rebuild(job, status=1)


@pytest.mark.medium
def test_every_disk_is_rebuilt_when_one_is_gone(start_job, scratch):
    for node in range(3):
        (scratch / f"more{node}").mkdir()
    job = start_job(3, *COPIES, "--store", scratch / "more{node}")
    for number in range(4):
        (job.mounts[1] / str(number)).write_bytes(noise(2 * CHUNK, number))
    assert list((scratch / "more1").glob("*/data/*/*"))
    job.down("--keep")
    old = rescue.folder(job.stores[1])
    shutil.rmtree(rescue.folder(scratch / "more1"))
    rebuild(job)
    for number in range(4):
        assert (job.mounts[0] / str(number)).read_bytes() == noise(2 * CHUNK, number)
    shutil.rmtree(old)


def test_a_store_that_was_given_up_is_refused_and_never_removed(start_job, scratch):
    job = start_job(3, *COPIES)
    (job.mounts[1] / "f").write_text("old")
    settle(job)
    kill(job, 1)
    kill(job, 0, 2)
    old = rescue.folder(job.stores[1])
    with open("/proc/sys/kernel/random/boot_id", "rb") as boot:
        boots = boot.read().strip(), b"00000000-0000-0000-0000-000000000001"
    rescue.edit(old / "identity", *boots)
    rebuild(job)
    (job.mounts[1] / "f").write_text("new")
    job.down("--keep")
    rescue.edit(old / "identity", *reversed(boots))
    assert "was given up" in rescue.rescue(*job.stores, scratch / "rescued")["said"]
    assert texts(scratch / "rescued") == {"f": "new"}
    [new] = set(job.stores[1].iterdir()) - {old}
    new.rename(scratch / "away")
    assert "was given up" in up(job, status=1)
    (scratch / "away").rename(new)
    up(job)
    assert texts(job.mounts[2]) == {"f": "new"}
    job.down("--discard")
    assert list(job.stores[1].iterdir()) == [old]


@pytest.mark.medium
def test_a_rebuild_checks_the_sums(start_job):
    job = start_job(3, *COPIES)
    content = noise(2 * CHUNK)
    (job.mounts[1] / "f").write_bytes(content)
    ino = (job.mounts[1] / "f").stat().st_ino
    job.down("--keep")
    wipe(job, 1)
    [copy] = second_folder(job, 1).glob(f"data/*/{ino:x}")
    rescue.flip(copy, CHUNK + 5)
    rescue.flip(second_folder(job, 1) / "journal", 40)
    assert "its second copy is damaged" in rebuild(job, status=1)
    assert not list(job.stores[1].iterdir())
    rescue.flip(second_folder(job, 1) / "journal", 40)
    rebuild(job)
    with opened(job.mounts[0] / "f", os.O_RDONLY) as fd:
        assert error_of(os.pread, fd, 10, CHUNK) == "EIO"
        assert os.pread(fd, 4096, 0) + os.pread(fd, 4096, 2 * CHUNK - 4096) == content[:4096] + content[-4096:]


def test_a_file_that_was_emptied_after_its_last_write_has_lost_nothing(start_job):
    job = start_job(3, *COPIES, "--no-passthrough")
    (job.mounts[0] / "f").touch()
    fd = os.open(job.mounts[1] / "f", os.O_WRONLY)
    os.write(fd, b"gone")
    os.ftruncate(fd, 0)
    stop(job, 1)
    error_of(os.close, fd)
    rebuild(job)
    with opened(job.mounts[1] / "f") as fd:
        os.write(fd, b"new")
    assert (job.mounts[0] / "f").read_text() == "new"


def test_only_a_job_with_two_copies_can_be_rebuilt(start_job):
    job = start_job(2)
    assert "--rebuild needs --resume" in job.stagectl("up", *job.options, "--rebuild", status=2).stderr
    job.down("--keep")
    wipe(job, 1)
    assert "the job has no second copies" in rebuild(job, status=1)


@pytest.mark.slow
def test_a_rebuild_that_crashes_anywhere_can_be_repeated(start_job):
    job = start_job(3, *COPIES)
    wanted = filled(job)
    for point in CRASH_POINTS:
        stop(job, 1)
        rebuild(job, status=1, env={"STAGEFS_TEST_CRASH": f"rebuild-{point}"})
        rebuild(job)
        assert_tree(job.mounts[1], wanted)
        assert len(list(job.stores[1].iterdir())) == 1


@pytest.mark.slow
def test_crashes_on_the_way_to_a_stand_in_and_back_lose_nothing(start_job, scratch):
    job = start_job(3, *COPIES)
    wanted = filled(job)
    for point in ["rebuild-fencing", "stand-in-opened", "stand-in-recorded"]:
        job.down("--keep")
        up(job, env={"STAGEFS_TEST_CRASH": point})
        await_protected(job)
        kill(job, 1)
        job.stagectl("out", job.mounts[0] / "empty", scratch / "saved", status=None)
        wait_until(lambda: not leftovers.alive(job.pids[2]), "the partner has crashed")
        kill(job, 0)
        for later in ["loaded", "installed"] if point == "stand-in-recorded" else []:
            up(job, status=1, env={"STAGEFS_TEST_CRASH": f"rebuild-{later}"})
        up(job)
        assert_tree(job.mounts[1], wanted)


@pytest.mark.slow
@pytest.mark.parametrize("point, victim, name", [("prepare-recorded", 1, "d1/own1"), ("change-decided", 0, "d2/own1")])
def test_a_rename_is_whole_or_absent_when_a_node_is_lost_in_it(start_job, point, victim, name):
    job = start_job(3, *COPIES)
    filled(job)
    job.down("--keep")
    up(job, env={"STAGEFS_TEST_CRASH": point})
    await_protected(job)
    error_of(os.rename, job.mounts[0] / "d1/own1", job.mounts[0] / "d2/own1")
    wait_until(lambda: not leftovers.alive(job.pids[victim]), "the daemon has died")
    stop(job, victim)
    rebuild(job)
    top = job.mounts[victim]
    wait_until(lambda: [str(path.relative_to(top)) for path in top.glob("*/own1")] == [name], "it has one name")
    assert (top / name).read_bytes() == noise(5000, 1)


@pytest.mark.slow
def test_a_spare_host_takes_the_place_of_one_that_is_cut_off(make_cluster, start_job, scratch):
    cluster = make_cluster(4)
    job = start_job(cluster, *COPIES, *SHORT, "--hosts", "n1,n2,n3")
    mount = job.mounts[0]
    old, spare = cluster.nodes[1].path(mount), cluster.nodes[3].path(mount)
    (old / "d").mkdir()
    (old / "d/f").write_text("acknowledged")
    os.statvfs(old)
    await_protected(job)
    cluster.set_link("n2", False)
    old_pid = job.pids[1]
    rebuild(job, "--hosts", "n1,n4,n3")
    (spare / "d/f").write_text("rewritten")
    assert error_of((old / "d/f").read_text) == error_of((old / "d/late").write_text, "late") == "EIO"
    cluster.set_link("n2", True)
    wait_until(lambda: not leftovers.alive(old_pid), "the old daemon has ended")
    assert texts(cluster.nodes[0].path(mount)) == {"d/f": "rewritten"}
    assert [row["host"] for row in json.loads(job.stagectl("status", "--json").stdout)["nodes"]] == ["n1", "n4", "n3"]
    cluster.nodes[1].run("umount", "--lazy", mount)
    assert "--hosts n1,n4,n3" in job.down("--keep").stderr
    assert "was given up" in up(job, status=1)
    up(job, "--hosts", "n1,n4,n3")
    stage("out", mount, scratch / "saved", host=job.host)
    assert texts(scratch / "saved") == {"d/f": "rewritten"}
    job.down()
    assert [len(list(store.iterdir())) for store in job.stores] == [0, 1, 0, 0]
