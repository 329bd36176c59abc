"""The last copy of a file, or its last whole version, is not lost unless the user said so."""

import errno
import os
import shutil
import subprocess

import pytest

from harness.backing import flush, names, shell, unmarked
from harness.files import MIB, noise
from harness.host import HERE
from harness.namespaces import Namespace
from harness.staging import big, kill, stage, temps, texts, write


def write_results(start_job, home):
    write(home, {"run/input": "input"})
    job = start_job(2, "--backing", home)
    shell(job, "cat run/input; mkdir run/sub; echo result > run/sub/result; ln -s input run/link", 1)
    flush(job)
    return job


def test_a_stage_out_writes_again_what_someone_has_removed(start_job, home):
    job = write_results(start_job, home)
    shutil.rmtree(home / "run")
    stage("out", job.mounts[1] / "run", home / "run")
    assert texts(home) == {"run/input": "input", "run/sub/result": "result\n"} and (home / "run/link").is_symlink()
    write(home, {"run/sub/result": "theirs"})
    stage("out", job.mounts[1] / "run/sub/result", home / "run/sub/result")
    job.down()
    assert unmarked(home / "run/sub") == {"result": "result\n", "result.conflict": "theirs"}


def test_a_stage_out_fails_for_a_file_that_is_nowhere(start_job, home):
    write(home, {"run/input": "input"})
    job = start_job(1, "--backing", home)
    shell(job, "ls -l run")
    (home / "run/input").unlink()
    assert "input" in job.stagectl("out", job.mounts[0] / "run", home / "run", status=1).stderr


def test_down_writes_again_what_the_job_wrote_and_someone_has_removed(start_job, home, seen_or_not):
    job = write_results(start_job, home)
    mode = (home / "run/sub/result").stat().st_mode
    shutil.rmtree(home / "run")
    list(os.walk(job.mounts[0]))
    assert "result; it is written again" in job.down().stderr
    assert names(home) == ["run", "run/link", "run/sub", "run/sub/result"]
    assert texts(home) == {"run/sub/result": "result\n"} and (home / "run/sub/result").stat().st_mode == mode


def test_down_keeps_the_jobs_version_beside_a_later_one(start_job, home):
    job = write_results(start_job, home)
    write(home, {"run/sub/result": "theirs", "run/input": "edited"})
    assert "the mount's version is kept" in job.down("--keep").stderr
    job.up("--resume")
    job.down()
    assert unmarked(home / "run") == {"input": "edited", "sub/result": "theirs", "sub/result.conflict": "result\n"}
    assert len(list(home.rglob("*.conflict-*"))) == 1


@pytest.mark.parametrize("script, after", [
    ("mv result moved", {"moved": "result\n", "result.conflict": "theirs"}),
    ("chmod 600 result", {"result": "theirs", "result.conflict": "result\n"}),
])
def test_their_version_does_not_push_the_jobs_out_of_the_stores(start_job, home, seen_or_not, script, after):
    job = write_results(start_job, home)
    write(home, {"run/sub/result": "theirs"})
    shell(job, f"cd run/sub; {script}")
    assert "someone else changed" in flush(job)
    job.down()
    # Once the job sees their version, that is the one that it renames.
    assert unmarked(home / "run/sub") == ({"moved": "theirs", "result.conflict": "result\n"}
                                          if seen_or_not and "moved" in after else after)


def test_down_keeps_the_stores_if_that_fails(start_on_pfs, pfs):
    job = start_on_pfs(1)
    write(job.mounts[0], {"result": "precious"})
    flush(job)
    (pfs.backing / "result").unlink()
    pfs.set(create=errno.EDQUOT)
    assert "result: Disk quota exceeded" in job.down(status=1).stderr
    pfs.clear()
    job.up("--resume")
    job.down()
    assert texts(pfs.backing) == {"result": "precious"}


@pytest.mark.parametrize("script, after", [
    ("mv run run.tmp", {"run.tmp/data": "old\n"}),
    ("mv run run.tmp; mkdir run; echo new > run/data", {"run.tmp/data": "old\n", "run/data": "new\n"}),
    ("echo more >> run/data; $FLUSH; mv run/data run/a.tmp", {"run/a.tmp": "old\nmore\n"}),
    ("mkdir all.tmp; mv run/data all.tmp", {"run/data": "old\n"}),
    ("mkdir new; mv run/data new; $FLUSH; mv new new.tmp", {"new.tmp/data": "old\n"}),
    ("mv run/data taken.tmp; $FLUSH; mv taken.tmp run/taken.tmp", {"run/taken.tmp.conflict": "old\n"}),
    ("mv run/data run/a.tmp; $FLUSH; rm run/a.tmp", {}),
], ids=["directory", "name used again", "changed", "into scratch", "in a new directory", "name taken", "removed"])
def test_what_was_there_before_the_job_outlasts_an_excluded_name(start_job, home, script, after):
    others = {"run/taken.tmp": "taken"} if "taken" in script else {}
    write(home, {"run/data": "old\n", **others})
    job = start_job(2, "--backing", home, "--exclude", "*.tmp")
    for step in script.split("$FLUSH;"):
        shell(job, step, 1)
        flush(job)
    job.down()
    assert unmarked(home) == {**after, **others} and not temps(home)


@pytest.mark.parametrize("script, after", [
    ("mv link link.tmp", ["link.tmp"]), ("mv link a.tmp; $FLUSH; mv a.tmp back", ["back"]),
    ("mv link a.tmp; $FLUSH; rm a.tmp", []), ("mv link a.tmp; echo new > link", ["a.tmp", "link"])])
def test_so_does_a_link(start_job, home, script, after):
    (home / "link").symlink_to("/far/away")
    job = start_job(2, "--backing", home, "--exclude", "*.tmp")
    for step in script.split("$FLUSH;"):
        shell(job, step, 1)
        flush(job)
    job.down()
    assert names(home) == after and [os.readlink(home / name) for name in after[:1]] == ["/far/away"][:len(after)]


def test_an_outdated_version_of_an_open_file_replaces_nothing_without_a_copy(start_job, home):
    write(home, {"ck": "whole", "next": "begun"})
    job = start_job(2, "--backing", home)
    with open(job.mounts[1] / "next", "ab", buffering=0) as file:
        file.write(b" and finished")
        os.rename(job.mounts[1] / "next", job.mounts[1] / "ck")
        flush(job)
        assert "whole" in texts(home).values()
    job.down()
    assert (home / "ck").read_text() == "begun and finished"


@pytest.mark.parametrize("name", ["ck", "new", "d/new"])
@pytest.mark.parametrize("opening", ["1<>", ">"], ids=["in place", "emptied"])
def test_a_file_that_is_renamed_and_then_torn_keeps_its_whole_version(start_job, home, name, opening):
    write(home, {"ck": "older", "next": "whole", "d/other": ""})
    job = start_job(2, "--backing", home)
    script = f"mv next {name}; exec {opening}{name}; printf XX; kill -9 $$"
    assert subprocess.run(["sh", "-c", script], cwd=job.mounts[1]).returncode == -9
    job.down()
    assert (home / name).read_text().startswith("XX") and "whole" in texts(home).values()
    assert not (home / "next").exists()


@pytest.mark.parametrize("source, target", [("other", "run"), ("other", ".")])
def test_a_stage_out_into_the_directory_leaves_write_backs_files_alone(start_job, home, source, target):
    content = noise(24 * MIB)
    write(home, {"run/data": "old\n", "other/run/f": "f"})
    job = start_job(1, "--backing", home, "--exclude", "*.tmp", "--capacity", "8M", "--no-passthrough")
    shell(job, "mv run/data run/a.tmp", 0)
    flush(job)
    with open(job.mounts[0] / "run/open", "wb", buffering=0) as file:
        file.write(content)
        stage("out", job.mounts[0] / source, home / target)
    assert (job.mounts[0] / "run/a.tmp").read_text() == "old\n"
    job.down()
    assert (home / "run/open").read_bytes() == content and (home / "run/a.tmp").read_text() == "old\n"


@pytest.mark.parametrize("script", ["mv run/data run/a.tmp", "mv run run.tmp", "mv run/data a.tmp; echo 1 > run/data",
                                    "mkdir new; mv run/data new; $FLUSH; mv new new.tmp"])
def test_what_was_there_before_the_job_never_passes_for_a_temporary_file(start_job, home, script):
    write(home, {"run/data": "old\n"})
    job = start_job(2, "--backing", home, "--exclude", "*.tmp")
    for step in script.split("$FLUSH;"):
        shell(job, step, 1)
        flush(job)
    assert not list(job.mounts[0].rglob(".stagefs-*"))
    kill(job, 0, 1)
    job.destroy()
    later = start_job(1, "--backing", home)
    [kept] = [name for name, text in texts(later.mounts[0]).items() if text == "old\n"]
    assert ".kept" in kept


@pytest.mark.parametrize("script, source, target, after", [
    ("echo new > a; rm run/old", "a", "run/old", {"run/old": "new\n"}),
    ("echo new > run/a; mv run moved", "moved", "run", {"run/a": "new\n", "run/old": "old"})])
def test_write_back_does_not_undo_a_stage_out_to_a_name_just_given_up(start_job, home, script, source, target, after):
    write(home, {"run/old": "old"})
    job = start_job(2, "--backing", home)
    shell(job, script, 1)
    stage("out", "--remove", job.mounts[1] / source, home / target)
    job.down()
    assert texts(home) == after


@pytest.mark.root("to mount")
@pytest.mark.parametrize("bound, target", [(".", "run"), ("run", "."), (".", "link")])
def test_a_stage_out_knows_the_backing_directory_by_another_path(start_job, home, scratch, cleanup, bound, target):
    host, other = Namespace(), HERE.mkdir(scratch / "other")
    cleanup.callback(host.close)
    write(home, {"run/input": "input"})
    (home / "link").symlink_to("run")
    host.run("mount", "--bind", home / bound, other)
    job = start_job(2, "--backing", home, host=host)
    shell(job, "mkdir run/sub; echo 1 > run/sub/result; echo 2 > run/result", 1)
    job.stagectl("out", "--remove", job.mounts[1] / "run", other / target)
    job.down()
    assert texts(home) == {"run/input": "input", "run/result": "2\n", "run/sub/result": "1\n"}


def write_and_die(job, redirection, content, how="program"):
    """A program has written `content` to `ckpt`, and is killed; or the daemons are, and the job is resumed."""
    script = f"exec 3{redirection} ckpt; head -c {len(content)} >&3; echo; exec sleep 600"
    with subprocess.Popen(["sh", "-c", script], cwd=job.mounts[1], stdin=subprocess.PIPE,
                          stdout=subprocess.PIPE) as program:
        program.stdin.write(content)
        program.stdin.flush()
        program.stdout.readline()
        if how == "daemons":
            kill(job, 0, 1)
        program.kill()
    if how == "daemons":
        job.up("--resume")


@pytest.mark.parametrize("how, size", [("program", 0), ("program", 2 * MIB), ("daemons", 100)])
def test_no_row_of_killed_jobs_pushes_out_the_last_whole_version(start_job, home, how, size):
    write(home, {"ckpt": big(3 * MIB)})
    for number in range(2):
        job = start_job(2, "--backing", home)
        write_and_die(job, ">", noise(size, number + 1), how)
        said = job.down().stderr
        assert number or "ckpt was not closed in good order" in said
        assert (home / "ckpt").read_bytes() == noise(size, number + 1)
        assert (home / "ckpt.prev").read_bytes() == big(3 * MIB)


def test_a_log_that_only_grew_needs_no_copy_until_it_is_cut(start_job, home):
    write(home, {"ckpt": "one\n"})
    job = start_job(2, "--backing", home)
    write_and_die(job, ">>", b"two\n")
    assert flush(job) == "" and texts(home) == {"ckpt": "one\ntwo\n"}
    write_and_die(job, ">", b"half")
    flush(job)
    assert texts(home) == {"ckpt": "half", "ckpt.prev": "one\ntwo\n"}


def test_after_a_kill_only_the_next_kill_makes_another_copy(start_job, home):
    write(home, {"ckpt": "whole"})
    job = start_job(2, "--backing", home)
    write_and_die(job, "<>", b"1")
    for text in "23":
        flush(job)
        shell(job, f"printf {text} 1<> ckpt")
    flush(job)
    assert texts(home) == {"ckpt": "3hole", "ckpt.prev": "whole"}
    write_and_die(job, "<>", b"44")
    shell(job, "printf 5 1<> ckpt")
    flush(job)
    assert unmarked(home) == {"ckpt": "54ole", "ckpt.prev": "whole", "ckpt.conflict": "3hole"}


def test_a_half_written_file_keeps_what_it_is_renamed_over(start_job, home):
    write(home, {"good": "whole"})
    job = start_job(2, "--backing", home)
    write_and_die(job, ">", b"half")
    flush(job)
    with open(job.mounts[0] / "good") as reader:
        os.rename(job.mounts[0] / "ckpt", job.mounts[0] / "good")
        flush(job)
        assert reader.read() == "whole"
    job.down()
    assert texts(home) == {"good": "half", "good.prev": "whole"}


def test_a_link_into_the_mount_is_named(start_job, home):
    job = start_job(1, "--backing", home)
    shell(job, "ln -s $PWD/f inward; ln -s f relative")
    assert [line.split()[3] for line in flush(job).splitlines()] == [f"{home}/inward"]


@pytest.mark.root("to mount")
@pytest.mark.parametrize("bound, target", [(".", "run/old"), ("run", "old")])
def test_write_back_does_not_undo_a_stage_out_by_another_path(start_job, home, scratch, cleanup, bound, target):
    host, other = Namespace(), HERE.mkdir(scratch / "other")
    cleanup.callback(host.close)
    write(home, {"run/old": "old"})
    host.run("mount", "--bind", home / bound, other)
    job = start_job(2, "--backing", home, host=host)
    shell(job, "echo new > a; mv run/old run/moved", 1)
    job.stagectl("out", "--remove", job.mounts[1] / "a", other / target)
    job.down()
    assert texts(home) == {"run/old": "new\n", "run/moved": "old"}
