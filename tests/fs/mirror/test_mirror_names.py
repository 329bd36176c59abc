"""With --copies 2, the partner has every name that was acknowledged, or the stores know that it has not."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import leftovers
from harness.disks import Ext4, Tmpfs
from harness.faults import ENDLESS, SHORT, once_back, resume
from harness.files import MIB, error_of, noise, opened, together
from harness.host import HERE, stagectl, wait_until
from harness.job import Job
from harness.lost_node import rebuild, settle, up, wipe
from harness.namespaces import Namespace
from harness.rescue import fill, folder
from harness.second_copy import (BACKING, COPIES, assert_copied, await_protected, copied_names, copied_records,
                                 is_current, kill, protection, second_folder)
from harness.signals import stopped
from harness.stagectl import one_message, script
from harness.staging import stage, texts


def test_bad_uses_of_the_option_are_refused(scratch, start_job):
    mount = ("--mount", scratch / "m{node}")
    one_message(stagectl("up", *mount, "--nodes", 2, "--copies", 3, status=2), "give 1 or 2")
    for nodes in ((), ("--nodes", 1), ("--hosts", "localhost,localhost")):
        one_message(stagectl("up", *mount, *nodes, *COPIES, status=2), "only one")
    assert "only one" in stagectl("run", "--mount", scratch / "m", *COPIES, "--", "true", status=None).stderr
    job = start_job(2, "--copies", 1)
    assert protection(job) == (False, [None, None]) and job.status()["copies"] == 1
    job.down("--keep")
    assert "\ncopy " not in (folder(job.stores[0]) / "identity").read_text()
    assert not {"second", "editions"} & set(os.listdir(folder(job.stores[0])))
    assert "--copies 1" in stagectl("up", *job.options, *COPIES, "--resume", status=1).stderr


@pytest.mark.concurrent
def test_the_partner_has_every_record_through_renewals_and_restarts(start_job, scratch):
    def churn(number, mount):
        path = mount / f"d{number % 3}/churn{number}"
        path.touch()
        for turn in range(20):
            os.setxattr(path, "user.large", noise(60_000, turn))
            path = path.rename(mount / f"d{turn % 3}/churn{number}-{turn}")

    job = start_job(3, *COPIES)
    assert protection(job) == (True, ["current"] * 3)
    assert "is protected" in job.stagectl("status", job.mounts[0]).stdout
    fill(job.mounts)
    (job.mounts[0] / "d0").chmod(0o750)
    together(churn, job.mounts * 4)
    job.stagectl("out", job.mounts[0] / "d2", scratch / "out")
    for node in range(3):
        assert_copied(job, node)
        wait_until(lambda: (second_folder(job, node) / "journal").stat().st_size < 3 * MIB, "the journal is renewed")
    job.down("--keep")
    assert all(is_current(job, node) for node in range(3))
    assert "state stopped\ncopy 2\n" in (second_folder(job, 0) / "identity").read_text()
    assert "--copies 2" in stagectl("up", *job.options, "--copies", 1, "--resume", status=1).stderr
    shutil.rmtree(second_folder(job, 1))
    del job.options[-2:]
    job.up("--resume")
    await_protected(job)
    for node in range(3):
        assert_copied(job, node)


def test_nothing_shows_before_the_partner_has_it(start_job):
    job = start_job(3, *COPIES, *ENDLESS)
    own = folder(job.stores[0]) / "journal"
    assert_copied(job, 0)
    with ThreadPoolExecutor() as pool:
        with stopped(job.pids[1]):
            made = pool.submit(os.mkdir, job.mounts[0] / "held")
            wait_until(lambda: b"held" in own.read_bytes(), "node 0 has committed the name")
            seen = pool.submit(os.listdir, job.mounts[2])
            with pytest.raises(TimeoutError):
                seen.result(0.3)
            assert not made.done() and "held" not in copied_names(job, 0)
        made.result()
        assert "held" in seen.result() and "held" in copied_names(job, 0)
    assert protection(job)[0]


@pytest.mark.parametrize("fault", ["dead", pytest.param("silent", marks=pytest.mark.medium)])
def test_a_copy_that_fell_behind_is_on_record_until_it_has_caught_up(start_job, fault):
    def go_on():
        assert protection(job) == (False, ["behind", None, "current"]) and is_current(job, 0)
        (job.mounts[0] / "unprotected").mkdir()
        assert not is_current(job, 0) and is_current(job, 1) and is_current(job, 2)
        said = job.stagectl("status", job.mounts[2], status=1).stdout
        assert "NOT PROTECTED" in said and "node 0 cannot keep its second copy on node 1" in said

    job = start_job(3, *COPIES, *SHORT)
    if fault == "dead":
        kill(job, 1)
        go_on()
        resume(job)
    else:
        with stopped(job.pids[1]):
            go_on()
    await_protected(job)
    assert is_current(job, 0) and "unprotected" in copied_names(job, 0)


@pytest.mark.medium
def test_a_copy_stays_behind_when_its_node_dies_before_the_partner_is_back(start_job):
    job = start_job(3, *COPIES, *SHORT)
    with stopped(job.pids[1]):
        (job.mounts[0] / "unprotected").mkdir()
        kill(job, 0)
    wait_until(lambda: protection(job, 1)[1][:2] == [None, "current"], "node 1 is back")
    assert not is_current(job, 0)
    resume(job)
    await_protected(job)
    assert is_current(job, 0) and "unprotected" in copied_names(job, 0)


@pytest.mark.medium
def test_without_a_witness_no_change_is_acknowledged_and_all_can_be_saved(start_job, scratch):
    job = start_job(2, *COPIES)
    top = job.mounts[0]
    (top / "results").mkdir()
    (top / "results/f").write_text("kept")
    kill(job, 1)
    for change in (lambda: (top / "new").mkdir(), lambda: (top / "results/f").write_text("lost"),
                   lambda: (top / "results/f").unlink(), lambda: (top / "file").touch()):
        assert error_of(change) == "EIO"
    assert "changes are refused" in job.stagectl("status", top, status=1).stdout
    job.stagectl("out", top / "results", scratch / "out")
    assert (scratch / "out/f").read_text() == "kept" and is_current(job, 0)
    resume(job)
    once_back((top / "later").mkdir)
    await_protected(job)
    assert_copied(job, 0)


@pytest.mark.medium
def test_a_node_that_is_cut_off_acknowledges_nothing(start_job, make_cluster):
    cluster = make_cluster(3)
    job = start_job(cluster, *COPIES, *SHORT)
    top = cluster.nodes[0].path(job.mounts[0])
    with opened(top, os.O_RDONLY) as fd:
        cluster.set_link("n1", False)
        # It needs no lookup, which would be refused first.
        assert error_of(os.fchmod, fd, 0o750) == "EIO"
    assert error_of((top / "refused").mkdir) == "EIO"
    assert is_current(job, 0)
    cluster.set_link("n1", True)
    await_protected(job)
    assert "refused" not in os.listdir(top) and copied_names(job, 0) == set(os.listdir(top))


@pytest.mark.medium
def test_a_node_without_a_witness_refuses_other_nodes_too(start_job):
    job = start_job(6, *COPIES)
    (job.mounts[0] / "file").touch()
    (job.mounts[4] / "own").mkdir()
    settle(job)
    top = job.mounts[4]
    kill(job, 1, 2, 3, 5)
    for change in (lambda: os.setxattr(top, "user.in-doubt", b""), (top / "new").mkdir, lambda: top.chmod(0o711),
                   lambda: (top / "file").write_text("lost"), lambda: (top / "file").rename(top / "own/file")):
        assert error_of(change) == "EIO"
    (top / "own/unprotected").mkdir()
    assert is_current(job, 0) and not is_current(job, 4)
    resume(job)
    await_protected(job)
    assert set(once_back(os.listdir, top)) == {"file", "own"} == copied_names(job, 0)
    assert top.stat().st_mode & 0o777 != 0o711 and (top / "file").read_text() == ""


@pytest.mark.slow
def test_a_job_of_two_is_saved_and_rebuilt_after_a_loss_in_a_rename(start_job, scratch):
    job = start_job(2, *COPIES)
    for node, mount in enumerate(job.mounts):
        (mount / f"d{node}").mkdir()
        (mount / f"d{node}/own{node}").write_text(f"of {node}")
    settle(job)
    kill(job, 1)
    up(job, env={"STAGEFS_TEST_CRASH": "finish-begun"})
    await_protected(job)
    top = job.mounts[0]
    error_of(os.rename, top / "d1/own1", top / "d0/own1")
    wait_until(lambda: not leftovers.alive(job.pids[1]), "the daemon has died")
    wipe(job, 1)
    assert error_of((top / "refused").mkdir) == "EIO"
    assert stage("out", top, scratch / "saved")["errors"] == []
    assert texts(scratch / "saved") == {"d0/own0": "of 0", "d0/own1": "of 1"}
    rebuild(job)
    assert protection(job)[0] and texts(job.mounts[1]) == texts(scratch / "saved")
    (top / "later").mkdir()


@pytest.mark.root("to mount a small disk")
def test_a_partner_whose_disk_is_full_is_its_own_witness(start_job, scratch, cleanup):
    host = Namespace()
    cleanup.callback(host.close)
    job = Job(scratch / "job", 2, [*COPIES, *SHORT], host)
    cleanup.callback(job.close)
    disk = Tmpfs(host, job.stores[1], "size=32m")
    job.up()
    top = host.path(job.mounts[0])
    disk.fill()
    (top / "reserved").mkdir()
    assert protection(job)[0] and "reserved" in copied_names(job, 0)
    for turn in range(50):
        os.setxattr(top / "reserved", "user.large", noise(60_000, turn))
    assert not protection(job)[0] and not is_current(job, 0)
    wait_until(lambda: "No space left" in job.stagectl("status", job.mounts[0]).stdout, "status names the cause")
    disk.unfill()
    await_protected(job)
    assert is_current(job, 0)
    assert_copied(job, 0)


def job_with_a_disk_that_fails(nodes, scratch, cleanup):
    """It is node 1's."""
    host = Namespace()
    cleanup.callback(host.close)
    disk = Ext4(host, scratch / "disk")
    cleanup.callback(disk.close)
    job = Job(scratch / "job", nodes, COPIES, host)
    cleanup.callback(job.destroy)
    job.stores[1].rmdir()
    job.stores[1].symlink_to(disk.path)
    job.up()
    return job, disk


@pytest.mark.root("to mount a disk that fails")
def test_a_partner_whose_disk_fails_is_given_up_before_a_witness(scratch, cleanup):
    job, disk = job_with_a_disk_that_fails(3, scratch, cleanup)
    job.stores[1] = disk.path
    disk.go_read_only()
    (job.host.path(job.mounts[0]) / "unprotected").mkdir()
    assert protection(job)[1][0] == "behind" and not is_current(job, 0)
    assert "on node 1: Read-only file system" in job.stagectl("status", job.mounts[0]).stdout


@pytest.mark.root("to mount a disk that fails")
def test_a_node_whose_only_witness_has_a_failed_disk_is_still_saved(scratch, cleanup):
    job, disk = job_with_a_disk_that_fails(2, scratch, cleanup)
    tops = [job.host.path(mount) for mount in job.mounts]
    (tops[0] / "result").touch()
    (tops[1] / "result").write_text("kept")
    settle(job)
    disk.go_read_only()
    assert error_of(tops[1].chmod, 0o750) == "EIO" and protection(job)[1][0] == "behind"
    job.stagectl("out", job.mounts[1], scratch / "out")
    assert texts(scratch / "out") == {"result": "kept"}
    one_message(job.down(status=1), "cannot remove the store", "Read-only file system")


def test_the_partner_has_all_that_was_acknowledged_when_the_daemons_are_killed(start_job):
    def make_until_killed(node):
        made = []
        while not error_of((job.mounts[node] / f"d{node}/{len(made)}").mkdir):
            made.append(str(len(made)))
        return made

    job = start_job(2, *COPIES)
    for node, mount in enumerate(job.mounts):
        (mount / f"d{node}").mkdir()
    with ThreadPoolExecutor() as pool:
        results = [pool.submit(make_until_killed, node) for node in range(2)]
        try:
            wait_until(lambda: all("50" in copied_names(job, node) for node in range(2)), "both are at work")
        finally:
            kill(job, 0, 1)
    for node, result in enumerate(results):
        assert is_current(job, node) and set(result.result()) <= copied_names(job, node)
    resume(job)
    await_protected(job)
    for node, result in enumerate(results):
        assert set(result.result()) <= set(os.listdir(job.mounts[1 - node] / f"d{node}"))
        assert_copied(job, node)


def test_a_partner_on_the_same_host_is_refused(make_cluster, scratch):
    cluster = make_cluster(2)
    enter = cluster.launcher.replace("{host}", '"$host"')
    launcher = script(scratch / "alias", f'host=${{1%-*}}; shift; exec {enter} "$@"')
    done = cluster.nodes[0].stagectl("up", "--hosts", "n1-a,n2-a,n1-b,n2-b", "--launcher", f"{launcher} {{host}}",
                                     *COPIES, "--mount", cluster.disk / "m{node}", "--store", cluster.disk, status=1)
    one_message(done, "node 0 (n1-a) and node 2 (n1-b)", "one host")


@pytest.mark.parametrize("later", [[], ["later"]])
def test_a_journal_that_someone_cut_is_sent_again(start_job, later):
    job = start_job(2, *COPIES)
    (job.mounts[0] / "name").mkdir()
    os.truncate(second_folder(job, 0) / "journal", 100)
    for name in later:
        (job.mounts[0] / name).mkdir()
    await_protected(job)
    assert copied_names(job, 0) == {"name", *later}


def test_the_tables_of_a_backing_directory_and_each_disk_have_their_copy(start_job, scratch, home):
    for node in range(2):
        HERE.mkdir(scratch / f"more{node}")
    job = start_job(2, *COPIES, "--backing", home, "--store", scratch / "more{node}")
    (job.mounts[1] / "result").write_text("written back")
    job.stagectl("flush", job.mounts[0])
    assert any(table == BACKING and b"result" in value for (table, _), value in copied_records(job, 0).items())
    identity = (folder(scratch / "more1") / "second/identity").read_text()
    assert "\ncopy 2\n" in identity and "node 0\nnodes 2\ndisk 1\ndisks 2\n" in identity and str(home) in identity
