"""The order in which changes reach the backing directory, and what happens while it fails."""

import errno
import itertools
import os
import time

import pytest

from harness import files
from harness.backing import backing, flush, names, renames, shell, wait_until_drained
from harness.files import MIB, noise
from harness.host import HERE, wait_until
from harness.signals import stopped
from harness.staging import kill, temps, texts, write


def wait_for_error(job, text):
    wait_until(lambda: any(text in line for line in backing(job)["errors"]), f"status shows {text!r}")


@pytest.mark.medium
def test_files_land_in_the_order_of_their_closing(start_on_pfs, pfs):
    job = start_on_pfs(3)
    pfs.set(log="", rate=8192)
    order = ["data", *(f"part{number}" for number in range(20)), "DONE"]
    for number, name in enumerate(order):
        (job.mounts[number % 3] / name).write_bytes({"data": noise(9 * MIB), "DONE": b""}.get(name, b"part"))
    flush(job)
    assert renames(pfs) == order


@pytest.mark.medium
def test_a_file_that_is_removed_before_its_turn_is_never_written(start_on_pfs, pfs):
    job = start_on_pfs(1)
    pfs.set(hang=1, log="")
    write(job.mounts[0], {"first": noise(17 * MIB)})
    wait_until(lambda: pfs.log(), "the first file is under way")
    write(job.mounts[0], {"sub/scratch": "x"})
    (job.mounts[0] / "sub/scratch").unlink()
    pfs.set(hang=0)
    flush(job)
    assert names(pfs.backing) == ["first", "sub"]
    assert not [entry for entry in pfs.log() if entry[1] == "write" and entry[2].startswith("/sub/")]


def test_a_directory_is_closed_before_its_files_arrive(start_on_pfs, pfs):
    HERE.mkdir(pfs.backing / "run").chmod(0o705)
    job = start_on_pfs(1)
    pfs.set(hang=1, log="")
    shell(job, "chmod 750 run; echo secret > run/f")
    wait_until(lambda: any(entry[1] == "write" for entry in pfs.log()), "the file is under way")
    meanwhile = (pfs.backing / "run").stat().st_mode & 0o777
    pfs.set(hang=0)
    flush(job)
    assert not meanwhile & 0o007 and (pfs.backing / "run").stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize("script, after", [
    ("echo 2 > a/new; rm ckpt", {"a/new": "2\n"}),
    ("echo 2 > a/new; rm ckpt; echo 3 > newer; rm a/new", {"newer": "3\n"}),
    ("mv ckpt ckpt.old; echo 2 > ckpt; rm ckpt.old", {"ckpt": "2\n"}),
    ("echo 2 > a/tmp; mv a/tmp ckpt", {"ckpt": "2\n"}),
], ids=["remove", "chain", "rotate", "replace"])
def test_the_last_good_checkpoint_stays_while_its_successor_fails(start_on_pfs, pfs, script, after):
    write(pfs.backing, {"ckpt": "1"})
    job = start_on_pfs(2)
    (job.mounts[1] / "a").mkdir()
    pfs.set(write=errno.EDQUOT)
    shell(job, script, 1)
    said = flush(job, status=1)
    assert f"{pfs.path}/{next(iter(after))}: Disk quota exceeded" in said
    assert (pfs.backing / "ckpt").read_text() == "1" and backing(job)["error_count"] == 1
    pfs.clear()
    assert flush(job) == ""
    assert texts(pfs.backing) == after and backing(job)["errors"] == []


@pytest.mark.parametrize("script, after", [
    ("mv ck.tmp ck2; rm -r ck1", "ck2/sub/data"),
    ("mv ck1 old; mv ck.tmp ck1; rm -r old", "ck1/sub/data"),
    ("rm -r ck1; mv ck.tmp ck1", "ck1/sub/data"),
    ("rm -r ck1; mv ck.tmp/sub/data ck2", "ck2"),
], ids=["remove", "swap", "replace", "file"])
def test_what_was_filled_under_an_excluded_name_lands_before_the_old_checkpoint_goes(start_on_pfs, pfs, script, after):
    write(pfs.backing, {"ck1/data": "1"})
    job = start_on_pfs(2, "--exclude", "*.tmp")
    shell(job, "ls -R; mkdir -p ck.tmp/sub; echo 2 > ck.tmp/sub/data", 1)
    flush(job)
    # So that one round sees all of the script.
    pfs.set(hang=1, log="")
    shell(job, "echo 0 > first")
    wait_until(lambda: pfs.log(), "the drain hangs")
    shell(job, script, 1)
    pfs.set(create=errno.EDQUOT, hang=0)
    flush(job, status=1)
    assert "1" in texts(pfs.backing).values() and not (pfs.backing / "ck2").exists()
    pfs.clear()
    assert flush(job) == ""
    assert texts(pfs.backing) == {after: "2\n", "first": "0\n"}


@pytest.mark.parametrize("cause", ["failure", pytest.param("lost node", marks=pytest.mark.slow)])
def test_a_chain_of_checkpoints_outlasts_another_cause_to_wait(start_on_pfs, pfs, cause):
    write(pfs.backing, {"ckpt1": "1"})
    job = start_on_pfs(2)
    pfs.set(write=errno.EDQUOT, symlink=errno.EIO)
    shell(job, "mkdir a; ln -s x a/link" if cause == "failure" else "true")
    shell(job, "echo 2 > ckpt2; rm ckpt1; sleep 0.01")
    shell(job, "echo 3 > ckpt3", 1)
    shell(job, "rm ckpt2")
    if cause == "lost node":
        kill(job, 1)
    flush(job, status=1)
    if cause == "lost node":
        job.up("--resume")
    pfs.set(symlink=0)
    flush(job, status=1)
    assert (pfs.backing / "ckpt1").exists()


def close_slowly(job, stopped_node, script):
    """Node 1 closes `new`, whose home is node 2, while a node is stopped; and node 0 then runs the script."""
    (job.mounts[2] / "new").touch()
    with open(job.mounts[1] / "new", "r+b", buffering=0) as new:
        new.write(noise(4 * MIB))
        os.fsync(new.fileno())
        with stopped(job.pids[stopped_node]):
            new.close()
            shell(job, f"{script}; sleep 0.3")


def test_a_close_that_reaches_its_home_late_holds_up_a_removal(start_on_pfs, pfs):
    write(pfs.backing, {"old": "1"})
    job = start_on_pfs(3)
    pfs.set(write=errno.EDQUOT)
    close_slowly(job, 2, "rm old")
    flush(job, status=1)
    assert (pfs.backing / "old").exists()


@pytest.mark.slow
def test_a_slow_owner_does_not_put_a_marker_before_its_data(start_on_pfs, pfs):
    job = start_on_pfs(4, "--layout", "stripe")
    pfs.set(write=errno.EDQUOT)
    close_slowly(job, 3, "sleep 0.4; touch DONE")
    flush(job, status=1)
    assert not (pfs.backing / "DONE").exists()


def test_a_directory_checkpoint_appears_in_one_step(start_on_pfs, pfs):
    write(pfs.backing, {"ckpt/a": "1", "ckpt/b": "1"})
    job = start_on_pfs(2)
    pfs.set(write=errno.EIO)
    shell(job, "mkdir tmp; echo 2 > tmp/a; echo 2 > tmp/b; mv ckpt old; mv tmp ckpt; rm -r old", 1)
    flush(job, status=1)
    assert {name: text for name, text in texts(pfs.backing).items() if name[0] != "."} == {"ckpt/a": "1", "ckpt/b": "1"}
    pfs.clear()
    flush(job)
    assert texts(pfs.backing) == {"ckpt/a": "2\n", "ckpt/b": "2\n"} and not temps(pfs.backing)


@pytest.mark.medium
def test_a_failure_holds_up_only_what_may_depend_on_it(start_on_pfs, pfs):
    write(pfs.backing, {"earlier": "", "later": ""})
    job = start_on_pfs(1)
    pfs.set(symlink=errno.EIO)
    shell(job, "rm earlier; mkdir a b; ln -s x a/link; rm later; echo b > b/b; echo c > c; touch DONE")
    wait_for_error(job, "a/link: Input/output error")
    wait_until(lambda: (pfs.backing / "b/b").exists(), "another directory's file lands")
    assert flush(job, job.mounts[0] / "b") == ""
    assert "a/link" in flush(job, job.mounts[0] / "later", status=1)
    assert "a/link" in job.down(status=1).stderr
    assert [name for name in names(pfs.backing) if name[0] != "."] == ["a", "b", "b/b", "c", "later"]
    pfs.clear()
    job.up("--resume")
    wait_until_drained(job)
    assert names(pfs.backing) == ["DONE", "a", "a/link", "b", "b/b", "c"]


@pytest.mark.parametrize("fault", ["create", "fsync", "rename", "fsyncdir"])
def test_flush_fails_until_the_file_is_durable(start_on_pfs, pfs, fault):
    job = start_on_pfs(1)
    pfs.set(**{fault: errno.EIO})
    write(job.mounts[0], {"result": "precious"})
    for _ in range(2):
        assert "Input/output error" in flush(job, status=1)
    assert backing(job)["dirty_bytes"] == 8
    pfs.clear()
    flush(job)
    assert texts(pfs.backing) == {"result": "precious"} and backing(job)["dirty_bytes"] == 0


@pytest.mark.parametrize("size", [100, 9 * MIB])
def test_a_closed_file_lands_although_it_is_open_again(start_on_pfs, pfs, size):
    write(pfs.backing, {"old": "1"})
    job = start_on_pfs(2)
    data, path = noise(size), job.mounts[1] / "f"
    pfs.set(rename=errno.EDQUOT)
    path.write_bytes(data)
    shell(job, "touch DONE; rm old")
    flush(job, status=1)
    with open(path, "r+b", buffering=0) as again:
        pfs.clear()
        assert flush(job) == ""
        assert names(pfs.backing) == ["DONE", "f"] and (pfs.backing / "f").read_bytes() == data
        again.write(b"new")
        assert "is being written" in flush(job) and (pfs.backing / "f").read_bytes() == data
    assert flush(job) == "" and (pfs.backing / "f").read_bytes() == b"new" + data[3:]


def test_a_file_that_is_made_and_then_opened_again_replaces_nothing_until_it_is_closed(start_on_pfs, pfs):
    write(pfs.backing, {"ckpt": "good"})
    job = start_on_pfs(2)
    pfs.set(create=errno.EDQUOT)
    write(job.mounts[0], {"ckpt": "head"})
    with files.opened(job.mounts[1] / "ckpt") as fd:
        flush(job, status=None)
        pfs.clear()
        for _ in range(2):
            assert "is being written" in flush(job) and (pfs.backing / "ckpt").read_text() == "good"
        os.pwrite(fd, b"body", 4)
    assert flush(job) == "" and texts(pfs.backing) == {"ckpt": "headbody"}


@pytest.mark.parametrize("first", ["write", "truncate"])
def test_a_shared_file_does_not_land_between_its_writers(start_on_pfs, pfs, first):
    job = start_on_pfs(2)
    with files.opened(job.mounts[0] / "f") as late:
        with files.opened(job.mounts[1] / "f") as early:
            assert os.write(early, b"head") if first == "write" else not os.ftruncate(early, 4)
        assert "is being written" in flush(job) and not (pfs.backing / "f").exists()
        os.pwrite(late, b"tail", 4)
    assert flush(job) == "" and (pfs.backing / "f").read_bytes()[4:] == b"tail"


@pytest.mark.medium
def test_a_file_that_is_opened_again_in_vain_leaves_no_draft(start_on_pfs, pfs):
    job = start_on_pfs(2, "--capacity", "4M")
    data, path = noise(3 * MIB), job.mounts[1] / "f"
    pfs.set(rename=errno.EDQUOT)
    path.write_bytes(data)
    flush(job, status=1)
    with open(job.mounts[0] / "f", "r+b"):
        # Its new daemon cannot know that the file is still as it was closed.
        kill(job, 1)
        job.up("--resume")
        pfs.clear()
        (job.mounts[1] / "filler").write_bytes(noise(16 * MIB))
        assert "is being written" in flush(job) and temps(pfs.backing)
    assert flush(job) == "" and not temps(pfs.backing)
    assert (pfs.backing / "f").read_bytes() == data == (job.mounts[0] / "f").read_bytes()


@pytest.mark.medium
def test_flushing_one_path_does_not_wait_for_a_large_file(start_on_pfs, pfs):
    job = start_on_pfs(1)
    pfs.set(rate=2048, log="")
    write(job.mounts[0], {"large": noise(40 * MIB)})
    wait_until(lambda: pfs.log(), "the large file is under way")
    (job.mounts[0] / "small").touch()
    flush(job, job.mounts[0] / "small")
    assert (pfs.backing / "small").exists() and not (pfs.backing / "large").exists()
    pfs.clear()
    flush(job)
    assert (pfs.backing / "large").read_bytes() == noise(40 * MIB)


@pytest.mark.slow
@pytest.mark.concurrent
def test_writers_that_outrun_the_drain_starve_neither_flush_nor_removals(start_on_pfs, pfs):
    write(pfs.backing, {"ckpt0": "0"})
    job = start_on_pfs(2)
    pfs.set(delay=20000)
    numbers, latest = itertools.count(1), [0]

    def checkpoint():
        number = next(numbers)
        (job.mounts[1] / f"ckpt{number}").write_text(str(number))
        (job.mounts[0] / f"ckpt{number - 1}").unlink()
        latest[0] = number
        time.sleep(0.002)

    def saved():
        """A listing that is made while names come and go may miss them all, so nothing changes them meanwhile."""
        with stopped(pfs.process.pid):
            found = [int(name[4:]) for name in os.listdir(pfs.backing) if name.startswith("ckpt")]
        assert found, "no checkpoint is left"
        return found

    with files.meanwhile(checkpoint):
        wait_until(lambda: 0 not in saved(), "a later checkpoint replaces the first", seconds=60)
        for _ in range(3):
            number = latest[0]
            flush(job)
            assert max(saved()) >= number
    flush(job)
    assert names(pfs.backing) == [f"ckpt{latest[0]}"]


@pytest.mark.slow
def test_a_hung_directory_shows_in_status_and_fails_flush(start_on_pfs, pfs):
    job = start_on_pfs(1, "--timeout", "1s")
    pfs.set(hang=1)
    write(job.mounts[0], {"result": "precious"})
    wait_for_error(job, "has not answered")
    assert "result: The backing directory has not answered" in flush(job, status=1)
    pfs.clear()
    wait_until_drained(job)
    assert texts(pfs.backing) == {"result": "precious"}


@pytest.mark.root("to mount a small backing directory")
def test_a_file_that_does_not_fit_leaves_the_quota_to_those_that_do(start_job, home, cleanup):
    HERE.run("mount", "-t", "tmpfs", "-o", "size=12M", "none", home)
    cleanup.callback(HERE.run, "umount", "--lazy", home)
    job = start_job(1, "--backing", home)
    write(job.mounts[0], {"a/large": noise(16 * MIB)})
    assert "No space" in flush(job, status=1)
    write(job.mounts[0], {"b/small": noise(MIB)})
    wait_until(lambda: not job.stagectl("flush", job.mounts[0] / "b/small", status=None).returncode, "it has room")
    assert (home / "b/small").read_bytes() == noise(MIB)
    HERE.run("mount", "-o", "remount,size=20M", home)
    assert flush(job) == "" and (home / "a/large").read_bytes() == noise(16 * MIB)
