"""What the mount shows of the backing directory, and that every kind of change gets there."""

import os
import struct
import time

import pytest

from harness import files
from harness.backing import assert_current, backing, flush, names, shell, wait_until_drained
from harness.files import MIB, noise
from harness.host import HERE, wait_until
from harness.job import Job
from harness.staging import describe, temps, texts, write


def test_the_mount_shows_the_directory_and_reading_changes_nothing(start_job, home):
    write(home, {"a/b/deep": "deep", "a/data": noise(MIB + 5), "empty": "", "\udcff \n": "odd"})
    (home / "link").symlink_to("/nowhere")
    os.link(home / "a/data", home / "twin")
    os.mkfifo(home / "a/pipe")
    os.setxattr(home / "a/data", "user.k", b"v")
    os.setxattr(home / "a", "user.d", b"")
    (home / "a/b").chmod(0o1750)
    before, ctime = describe(home), (home / "a/data").stat().st_ctime_ns
    job = start_job(2, "--backing", home)
    assert (job.mounts[1] / "a").stat().st_nlink == 3
    assert describe(job.mounts[1]) == before
    assert (job.mounts[0] / "twin").stat().st_nlink == 2
    job.down()
    assert describe(home) == before and (home / "a/data").stat().st_ctime_ns == ctime


def test_names_are_read_when_first_needed(start_job, home, seen_or_not):
    write(home, {"d/one": "1", ".stagefs-00000000-0000000000000000.tmp": "half"})
    job = start_job(2, "--backing", home)
    mount = job.mounts[1]
    assert (mount / "d/one").read_text() == "1" and not (mount / "d/two").exists()
    write(home, {"d/two": "2"})
    assert (mount / "d/two").read_text() == "2", "a lookup must not have listed the directory"
    assert files.error_of(os.rmdir, mount / "d") == "ENOTEMPTY"
    (mount / "d/one").unlink()
    assert os.listdir(mount / "d") == ["two"] and os.listdir(mount) == ["d"]
    write(home, {"late/x": ""})
    assert (mount / "late").exists() == seen_or_not


def test_every_kind_of_change_follows(start_job, home):
    write(home, {"old/f": "f", "old/g": "g", "gone/sub/x": "x", "keep": noise(2 * MIB), "file": "", "dir/y": "y"})
    os.setxattr(home / "keep", "user.old", b"1")
    inode = (home / "keep").stat().st_ino
    job = start_job(3, "--backing", home)
    shell(job, "mkdir -p new/sub; echo n > new/sub/n; ln new/sub/n n2; ln -s sub/n new/l; mkfifo p; rm -r gone", 1)
    shell(job, "mv old/f new/; mv old moved; echo more >> moved/g; mv keep kept; chmod 600 kept; touch -d @5 kept", 2)
    shell(job, "rm file; mkdir file; rm -r dir; echo d > dir; chmod 555 new/sub; touch -d @7 new")
    os.removexattr(job.mounts[1] / "kept", "user.old")
    os.setxattr(job.mounts[1] / "new", "user.new", b"2")
    assert flush(job) == ""
    assert_current(job, home)
    assert (home / "kept").stat().st_ino == inode, "a rename must not copy"
    shell(job, "chmod 755 new/sub; echo again > n2; echo z > new/sub/z; chmod 555 new/sub; ln -sf n2 new/l", 2)
    files.renameat2(job.mounts[0] / "kept", job.mounts[0] / "dir", files.RENAME_EXCHANGE)
    files.renameat2(job.mounts[0] / "file", job.mounts[0] / "moved", files.RENAME_EXCHANGE)
    wait_until_drained(job)
    assert_current(job, home)
    shell(job, "mkdir -p a/b/c; echo 1 > a/b/c/f")
    flush(job)
    shell(job, "mv a/b/c c; mv a/b c/b; mv a c/b/a; mv c a", 1)
    assert flush(job) == ""
    assert_current(job, home)


def test_a_plain_user_gets_into_read_only_directories(start_job, plain_user):
    home = plain_user.mkdir(plain_user.home / "home")
    plain_user.run("sh", "-ec", "mkdir -p ro/in; echo 1 > ro/in/f; chmod 444 ro/in/f; chmod 555 ro/in ro", cwd=home)
    job = Job(plain_user.home / "job", 2, ["--backing", home], host=plain_user)
    try:
        job.up()
        shell(job, "chmod 755 ro ro/in; echo 2 > ro/in/g; mv ro/in out; chmod 555 ro out; chmod 400 out/g", 1)
        shell(job, "mkdir new; echo 3 > new/h; chmod 0 new/h new")
        job.down()
    finally:
        job.close()
    modes = plain_user.run("stat", "-c", "%n %a", "ro", "out", "out/f", "out/g", "new", cwd=home).stdout
    assert modes.split("\n")[:-1] == ["ro 555", "out 555", "out/f 444", "out/g 400", "new 0"]
    plain_user.run("chmod", "-R", "u+rwX", home)
    assert texts(home) == {"out/f": "1\n", "out/g": "2\n", "new/h": "3\n"}


def test_removing_a_tree_with_hard_links_is_no_conflict(start_job, home):
    write(home, {"t/a/f": "f"})
    (home / "t/b").mkdir()
    os.link(home / "t/a/f", home / "t/b/f")
    job = start_job(1, "--backing", home)
    shell(job, "rm -r t/a; rm -r t")
    assert flush(job) == "" and names(home) == []


@pytest.mark.parametrize("script, after", [("rm a; mv b a", ["a"]), ("rm a; ln b a", ["a", "b"])])
def test_a_hard_link_takes_the_name_of_its_removed_twin(start_job, home, script, after):
    write(home, {"a": "data"})
    os.link(home / "a", home / "b")
    job = start_job(1, "--backing", home)
    shell(job, script)
    assert flush(job) == "" and names(home) == after


@pytest.mark.parametrize("change, name", [("chmod 600 b", "b"), ("mv b c", "c")])
def test_a_change_to_a_hard_link_is_no_conflict_with_its_removed_twin(start_job, home, change, name):
    write(home, {"a": "data\n"})
    os.link(home / "a", home / "b")
    job = start_job(1, "--backing", home)
    shell(job, f"rm a; {change}")
    assert flush(job) == ""
    shell(job, f"echo more >> {name}")
    assert flush(job) == "" and texts(home) == {name: "data\nmore\n"}


@pytest.mark.root("to give a plain user a second group")
def test_a_plain_users_files_keep_their_group(start_job, plain_user):
    plain_user.prefix[plain_user.prefix.index("--clear-groups")] = "--groups=4242"
    home = plain_user.mkdir(plain_user.home / "home")
    write(home, {"theirs": "old"})
    os.chown(home / "theirs", 4343, 4242)
    (home / "theirs").chmod(0o660)
    job = start_job(1, "--backing", home, host=plain_user)
    shell(job, "echo more >> theirs; echo 1 > f; mkdir d; ln -s f l; mkfifo p; chgrp -h 4242 f d l p")
    job.down()
    assert {path.name: path.lstat().st_gid for path in home.iterdir()} == dict.fromkeys(["theirs", *"fdlp"], 4242)


@pytest.mark.root("to make files of another user")
def test_a_plain_user_gets_into_what_an_acl_opens_to_them(start_job, plain_user):
    rows = [(1, 7, -1), (2, 7, plain_user.uid), (4, 0, -1), (16, 7, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *row) for row in rows)
    home = write(plain_user.home / "project", {"f": "f", "d/g": "g", "closed": "closed"})
    (home / "closed").chmod(0o600)
    (home / "d").chmod(0o1700)
    for path in (home, home / "f", home / "d"):
        os.setxattr(path, "system.posix_acl_access", acl)
    job = start_job(1, "--backing", home, host=plain_user)
    shell(job, "cat f d/g > d/both; echo new > new; if cat closed || rm -f d/g; then exit 1; fi")
    job.down()
    assert texts(home) == {"f": "f", "d/g": "g", "d/both": "fg", "new": "new\n", "closed": "closed"}
    for path in (home, home / "f", home / "d"):
        assert path.stat().st_uid == 0 and os.getxattr(path, "system.posix_acl_access") == acl


def test_a_file_that_is_open_outlives_its_name(start_job, home):
    data = noise(3 * MIB)
    write(home, {"d/removed": data, "replaced": data})
    job = start_job(2, "--backing", home)
    with open(job.mounts[1] / "d/removed", "rb") as removed, open(job.mounts[1] / "replaced", "rb") as replaced:
        shell(job, "rm -r d; echo new > tmp; mv tmp replaced")
        flush(job)
        assert [name for name in names(home) if name[0] != "."] == ["replaced"]
        assert removed.read() == data and replaced.read() == data
    flush(job)
    assert texts(home) == {"replaced": "new\n"}


@pytest.mark.medium
def test_an_open_file_drains_under_a_temporary_name(start_job, home):
    write(home, {"log": "old"})
    job = start_job(2, "--backing", home)
    with open(job.mounts[1] / "log", "wb", buffering=0) as log:
        log.write(b"first")
        wait_until(lambda: [path.read_bytes() for path in temps(home)] == [b"first"], "it has a draft")
        log.write(b" second")
        assert "log is being written" in flush(job)
        assert (home / "log").read_text() == "old" and temps(home)[0].read_text() == "first second"
        assert backing(job)["dirty_bytes"] == 12
    wait_until_drained(job)
    assert texts(home) == {"log": "first second"} and backing(job)["dirty_bytes"] == 0


def test_excluded_names_stay_on_the_mount(start_job, home):
    write(home, {"was.tmp": "theirs", "also.tmp": "also", "result": noise(2 * MIB), "d/in": "in", "d/out": "out"})
    job = start_job(2, "--backing", home, "--exclude", "*.tmp", "--exclude", "scratch/")
    shell(job, "echo ours > was.tmp; mv also.tmp also; echo 1 > a.tmp; mkdir -p scratch/sub; echo 2 > scratch/sub/b", 1)
    shell(job, "mv result result.tmp; mv d d.tmp")
    assert "a.tmp is excluded" in flush(job, job.mounts[0] / "a.tmp", job.mounts[0])
    assert [name for name in names(home) if name[0] != "."] == ["also", "also.tmp", "was.tmp"]
    assert backing(job)["dirty_bytes"] == 0
    assert (job.mounts[1] / "result.tmp").read_bytes() == noise(2 * MIB)
    shell(job, "mv a.tmp a; mv scratch kept; rm was.tmp d.tmp/out; echo 3 > d.tmp/new")
    flush(job)
    shell(job, "mv d.tmp d; mkdir e; echo 4 > e/e")
    flush(job)
    shell(job, "mv e e.tmp")
    assert "result.tmp was there before the job" in job.down().stderr
    assert (home / "result.tmp").read_bytes() == noise(2 * MIB)
    (home / "result.tmp").unlink()
    assert texts(home) == {"was.tmp": "theirs", "also.tmp": "also", "also": "also", "a": "1\n", "kept/sub/b": "2\n",
                           "d/in": "in", "d/new": "3\n"}
    assert not temps(home)


@pytest.mark.parametrize("between", [flush, backing], ids=["flushed", "at once"])
def test_what_was_removed_from_an_excluded_directory_does_not_come_back(start_job, home, between):
    write(home, {"d.tmp/stale": "", "d.tmp/sub/stale": "", "d.tmp/gone/stale": "", "d.tmp/kept": "", "d.tmp/x.tmp": ""})
    job = start_job(2, "--backing", home, "--exclude", "*.tmp")
    shell(job, "cd d.tmp; rm -r stale sub/stale gone x.tmp; touch new", 1)
    between(job)
    shell(job, "mv d.tmp d", 1)
    assert flush(job) == ""
    assert names(home) == ["d", "d/kept", "d/new", "d/sub", "d/x.tmp"]


def test_a_resume_with_other_patterns_writes_what_they_admit(start_job, home):
    job = start_job(2, "--backing", home)
    job.down("--keep")
    job.up("--resume", "--exclude", "*.tmp")
    shell(job, "echo 1 > a.tmp; mkdir d.tmp; echo 2 > d.tmp/b", 1)
    job.down("--keep")
    assert names(home) == []
    job.up("--resume")
    job.down()
    assert texts(home) == {"a.tmp": "1\n", "d.tmp/b": "2\n"}


def test_flushing_a_path_flushes_the_links_on_its_way(start_job, home):
    job = start_job(1, "--backing", home)
    shell(job, "mkdir d; echo 1 > d/f; ln -s f d/link; ln -s d latest")
    assert flush(job, job.mounts[0] / "latest/link") == ""
    assert (home / "latest/link").read_text() == "1\n"


@pytest.mark.root("to mount a second file system within the backing directory")
def test_what_cannot_be_renamed_there_is_copied(start_job, home, cleanup):
    write(home, {"d/sub/f": noise(MIB + 1), "d/g": "g", "h": "h"})
    (home / "other").mkdir()
    HERE.run("mount", "-t", "tmpfs", "none", home / "other")
    cleanup.callback(HERE.run, "umount", "--lazy", home / "other")
    job = start_job(2, "--backing", home)
    shell(job, "mv d h other/", 1)
    assert flush(job) == ""
    assert_current(job, home)
    assert (home / "other/d/sub/f").read_bytes() == noise(MIB + 1)


def test_flush_says_what_is_wrong_with_its_words(start_job, home, scratch):
    plain, job = start_job(1), start_job(1, "--backing", home)
    assert "no backing directory" in flush(plain, status=1)
    assert "not in the mount" in flush(job, scratch, status=1)
    assert "another job" in flush(job, job.mounts[0], plain.mounts[0], status=1)
    assert "typo is not on the mount" in flush(job, job.mounts[0] / "typo")


@pytest.mark.slow
def test_many_small_files_drain_and_then_the_job_is_idle(start_job, home):
    job = start_job(2, "--backing", home)
    wanted = {f"d{number % 7}/f{number}": str(number) for number in range(1500)}
    write(job.mounts[1], wanted)
    wait_until_drained(job)
    assert texts(home) == wanted

    def wake_ups():
        return sum(int(line.split()[1]) for pid in job.pids for task in os.listdir(f"/proc/{pid}/task")
                   for line in open(f"/proc/{pid}/task/{task}/status") if line.startswith("voluntary"))

    def is_idle():
        before = wake_ups()
        time.sleep(2)
        return wake_ups() == before

    wait_until(is_idle, "the daemons sleep", seconds=40)
