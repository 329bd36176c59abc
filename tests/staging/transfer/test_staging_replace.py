"""A file is replaced without a copy only by its own, whole successor."""

import json
import os
import re
import time

import pytest

from harness import signals
from harness.files import MIB, opened
from harness.host import stagectl, wait_until
from harness.staging import big, kept, kill, stage, start, texts, worker_of, write


@pytest.fixture(params=["in", "out"])
def way(request, scratch, bb):
    """The command, its source and its target."""
    return ("in", scratch, bb) if request.param == "in" else ("out", bb, scratch)


def test_a_target_that_the_job_never_saw_is_kept(way):
    command, source, target = way
    write(source, {"history": "step 101\n", "link": "a file"})
    write(target, {"history": "steps 1 to 100\n"})
    (target / "link").symlink_to("nowhere")
    result = stage(*way)
    assert kept(target) == {**texts(source), "history.conflict": {"steps 1 to 100\n"}}
    assert [os.readlink(path) for path in target.glob("link.conflict-*")] == ["nowhere"]
    assert result["conflicts"] == 2 and all("neither read nor written" in line for line in result["warnings"])


def test_a_target_that_was_edited_since_the_last_copy_is_kept(way):
    command, source, target = way
    write(source, {"file": "ours"})
    for edit in ("theirs", "theirs again"):
        stage(*way)
        write(target, {"file": edit})
    assert "was changed since the last copy" in stage(*way)["warnings"][0]
    assert kept(target) == {"file": "ours", "file.conflict": {"theirs", "theirs again"}}


def test_a_link_that_a_directory_replaces_is_kept(way):
    command, source, target = way
    write(source, {"output/file": "new"})
    (target / "output").symlink_to("elsewhere")
    assert "replaces a symbolic link" in stage(*way)["warnings"][0]
    assert [os.readlink(path) for path in target.glob("output.conflict-*")] == ["elsewhere"]
    assert (target / "output/file").read_text() == "new"


def test_overwrite_keeps_nothing(way):
    command, source, target = way
    stage(command, write(source, {"edited": "ours"}), target)
    write(source, {"unseen": "ours", "dir/file": "ours"})
    write(target, {"edited": "theirs", "unseen": "theirs"})
    (target / "dir").symlink_to("elsewhere")
    assert not stage(*way, "--overwrite")["warnings"]
    assert texts(target) == texts(source) and len(os.listdir(target)) == 3


def test_overwrite_sends_an_input_back_and_saves_an_open_file(scratch, bb):
    stage("in", write(scratch, {"input": "old", "ck": "whole"}), bb)
    write(scratch, {"input": "theirs"})
    with opened(bb / "ck") as fd:
        os.write(fd, b"HA")
        stage("out", "--overwrite", bb, scratch)
    assert texts(scratch) == {"input": "old", "ck": "HAole"}


@pytest.mark.parametrize("options", [[], ["--backup"]])
def test_equal_content_leaves_no_copy(way, options):
    command, source, target = way
    for top in (source, target):
        write(top, {"small": "same", "large": "x" * (MIB + 1), "empty": ""})
        (top / "link").symlink_to("small")
        for path in top.iterdir():
            os.utime(path, ns=(5, 5), follow_symlinks=False)
    result = stage(*way, *options)
    assert sorted(os.listdir(target)) == sorted(os.listdir(source)) and not result["warnings"]


def test_a_target_that_only_looks_equal_is_kept(way):
    command, source, target = way
    write(target, {"small": "a", "large": "a" * (MIB + 1), "holes": "a" * (3 * MIB)})
    write(source, {"small": "b", "large": "a" * MIB + "b", "holes": "a"})
    os.truncate(source / "holes", 3 * MIB)
    before = texts(target)
    for path in (*source.iterdir(), *target.iterdir()):
        os.utime(path, ns=(5, 5))
    stage(*way)
    assert kept(target) == {**texts(source), **{f"{name}.conflict": {text} for name, text in before.items()}}


def test_a_file_that_only_grew_replaces_its_own_beginning(scratch, bb):
    write(scratch, {"log": "one\n"})
    with opened(bb / "log") as fd:
        for line in (b"one\ntwo\n", b"three\n"):
            os.write(fd, line)
            stage("out", bb, scratch)
    assert texts(scratch) == {"log": "one\ntwo\nthree\n"}


def test_what_the_job_has_copied_makes_way_for_another_of_its_files(scratch, bb):
    for name in ("ck.100", "ck.200"):
        write(bb, {name: name})
        assert not stage("out", bb / name, scratch / "out/ck")["warnings"]
    assert texts(scratch / "out") == {"ck": "ck.200"}
    for name in "aba":
        write(scratch, {} if (scratch / name).exists() else {name: name})
        assert not stage("in", scratch / name, bb / "in/input")["warnings"]
        assert texts(bb / "in") == {"input": name}


@pytest.mark.parametrize("options", [[], ["--atomic"], ["--backup"], ["--atomic", "--backup"]])
@pytest.mark.parametrize("size", [4, MIB + 4])
def test_no_open_file_pushes_out_the_last_whole_one(scratch, bb, options, size):
    stage("out", write(bb, {"ck": "w" * size}), scratch)
    with opened(bb / "ck") as fd:
        for letter in b"abc":
            os.pwrite(fd, bytes([letter]), 0)
            stage("out", *options, bb, scratch)
            assert (scratch / "ck.prev").read_text() == "w" * size
    whole = (bb / "ck").read_text()
    stage("out", bb, scratch)
    with opened(bb / "ck") as fd:
        os.write(fd, b"d")
        stage("out", *options, bb, scratch)
    assert (scratch / "ck.prev").read_text() == whole


@pytest.mark.parametrize("options", [[], ["--backup"]])
def test_someone_elses_prev_is_kept_too(scratch, bb, options):
    stage("out", write(bb, {"ck": "whole"}), scratch)
    write(scratch, {"ck.prev": "theirs"})
    with opened(bb / "ck") as fd:
        os.write(fd, b"HA")
        assert "as ck.prev.conflict-" in str(stage("out", *options, bb, scratch)["warnings"])
    assert kept(scratch) == {"ck": "HAole", "ck.prev": "whole", "ck.prev.conflict": {"theirs"}}


@pytest.mark.parametrize("options", [[], ["--verify"]])
def test_a_stage_in_of_the_jobs_own_copy_does_not_make_a_result_an_input(scratch, bb, options):
    stage("out", write(bb, {"f": "result"}), scratch)
    stage("in", *options, scratch, bb)
    write(scratch, {"f": "someone else's"})
    stage("out", bb, scratch)
    assert kept(scratch) == {"f": "result", "f.conflict": {"someone else's"}}


@pytest.mark.parametrize("between", [[], ["plain"]])
def test_the_jobs_backups_do_not_push_out_a_version_that_it_never_saw(scratch, bb, between):
    write(scratch, {"ck": "earlier job"})
    for text in ["first", *between, "second", "third"]:
        stage("out", *([] if text == "plain" else ["--backup"]), write(bb, {"ck": text}), scratch)
    assert kept(scratch) == {"ck": "third", "ck.prev": "second", "ck.prev.conflict": {"earlier job"}}


def test_a_backup_does_not_push_out_what_was_kept_of_an_earlier_target(scratch, bb):
    write(scratch, {"case/f": "last whole"})
    os.utime(scratch / "case/f", (1, 1))
    os.rename(scratch / "case/f", scratch / "case/f.prev")
    time.sleep(1.1)
    write(scratch, {"case/f": "later"})
    stage("in", scratch / "case/f", bb / "f")
    (bb / "f").write_text("new")
    stage("out", bb / "f", scratch / "case/f", "--backup")
    assert sorted(texts(scratch / "case").values()) == ["last whole", "later", "new"]


@pytest.mark.parametrize("early", ["a", "d/b"])
def test_a_copy_that_is_only_linked_again_gets_no_backup(scratch, bb, early):
    os.link(write(bb, {"d/b": "new"}) / "d/b", bb / "a")
    stage("out", "--backup", bb / early, scratch / early)
    stage("out", "--backup", bb, scratch)
    assert texts(scratch) == {"a": "new", "d/b": "new"}
    assert (scratch / "a").samefile(scratch / "d/b")


def test_backups_on_the_mount_lose_no_work(scratch, bb):
    write(scratch, {"file": "input"})
    for work in ("first", "second"):
        stage("in", "--backup", scratch, write(bb, {"file": work}))
    assert kept(bb) == {"file": "input", "file.prev": "second", "file.prev.conflict": {"first"}}


@pytest.mark.parametrize("command", ["in", "out"])
def test_a_target_that_is_written_during_the_copy_is_kept(pfs, bb, command):
    source, target = (pfs.path, bb) if command == "in" else (bb, pfs.path)
    stage(command, write(source, {"old": "old"}), target)
    write(source, {"old": "ours", "new": "ours"})
    number = pfs.start_and_hang(command, source, target)
    write(pfs.backing if command == "out" else bb, {"old": "theirs", "new": "theirs"})
    pfs.clear()
    assert stagectl("wait", "--mount", bb, number).stderr.count("changed during the copy") == 2
    assert kept(target) == {"old": "ours", "new": "ours", "old.conflict": {"theirs"}, "new.conflict": {"theirs"}}


def test_an_edit_just_before_a_new_time_is_passed_on_does_not_pass_for_the_copy(pfs, bb):
    """Verifying the empty file takes no read, so the transfer hangs after that."""
    stage("out", write(bb, {"empty": "", "full": "full"}), pfs.path)
    os.utime(bb / "empty", (5, 5))
    number = pfs.start_and_hang("out", "--verify", bb, pfs.path)
    write(pfs.backing, {"empty": "theirs"})
    pfs.clear()
    assert "is left alone" in stagectl("wait", "--mount", bb, number, status=1).stderr
    stage("out", write(bb, {"empty": "ours"}), pfs.path)
    assert kept(pfs.backing) == {"empty": "ours", "empty.conflict": {"theirs"}, "full": "full"}


def test_a_write_that_found_no_room_tears_the_file(scratch, start_job):
    bb = start_job(1, "--capacity", "8M").mounts[0]
    stage("out", write(bb, {"ck": "whole"}), scratch / "out")
    with pytest.raises(OSError):
        write(bb, {"ck": big(16 * MIB)})
    stage("out", bb, scratch / "out")
    assert (scratch / "out/ck.prev").read_text() == "whole"


@pytest.mark.medium
@pytest.mark.parametrize("dying", [[0], [1]], ids=["home", "writer"])
def test_what_was_open_when_a_daemon_died_is_torn(scratch, start_job, cleanup, dying):
    job = start_job(2)
    stage("out", write(job.mounts[0], dict.fromkeys(["written", "emptied", "closed"], "whole")), scratch / "out")
    write(job.mounts[1], {"closed": "newer"})
    fds = [os.open(job.mounts[dying[0]] / name, os.O_WRONLY | os.O_TRUNC) for name in ("written", "emptied")]
    os.write(fds[0], b"half")
    stage("out", "--dry-run", job.mounts[0], scratch / "out")
    kill(job, *dying)
    for fd in fds:
        with pytest.raises(OSError):
            os.close(fd)
    job.up("--resume")
    stage("out", job.mounts[0], scratch / "out")
    assert texts(scratch / "out") == {"closed": "newer", "written": "half", "written.prev": "whole",
                                      "emptied": "", "emptied.prev": "whole"}


@pytest.mark.slow
@pytest.mark.parametrize("looks", ["before the cut", "after it"])
def test_a_leader_that_is_cut_off_leaves_later_results_alone(scratch, make_cluster, start_job, looks):
    cluster = make_cluster(3)
    job = start_job(cluster, "--timeout", "2s")
    bb, names = job.mounts[0], [f"f{number}" for number in range(12)]
    leader, other = cluster.nodes[:2]
    write(leader.path(bb), {"first": "x" * 1000, **{f"old/{name}": "old" for name in names}})
    write(other.path(bb), {f"new/{name}": "new" for name in names})
    # With the root's node lost, that is where the later command puts the directory.
    target = scratch / "out/lost+found/new"
    if looks == "after it":
        first = start("out", "--bwlimit", "1", bb / "first", target / "f0", host=leader)
    number = start("out", "--bwlimit", "8" if looks == "before the cut" else "1M", bb / "old", target, host=leader)
    wait_until(lambda: any(t["total_files"] for t in json.loads(leader.stagectl("status", "--json", bb).stdout)[
        "transfers"]), "it has looked at its targets")
    try:
        with signals.stopped(*([worker_of(job.pids[0])] if looks == "before the cut" else [])):
            cluster.set_link(cluster.names[0], False)
            stage("out", bb, scratch / "out", host=other, status=1)
        if looks == "after it":
            leader.stagectl("cancel", "--mount", bb, first)
        said = leader.stagectl("wait", "--mount", bb, number, status=1).stderr
    finally:
        cluster.set_link(cluster.names[0], True)
    assert said.count("is left alone") == len(names)
    assert texts(target) == dict.fromkeys(names, "new")


def test_a_file_whose_copy_was_replaced_is_unsaved_again(scratch, start_job):
    job = start_job(2)
    bb = write(job.mounts[1], {"first": "1", "second": "2", "rotated/now/ck": "3"})
    for name in ("first", "second"):
        stage("out", bb / name, scratch / "latest")
    stage("out", bb / "rotated", scratch / "rotated")
    (bb / "rotated/now").rename(bb / "rotated/before")
    write(bb, {"rotated/now/ck": "4"})
    stage("out", bb / "rotated", scratch / "rotated")
    said = job.down(status=1).stderr
    assert "/first" in said and "/second" not in said and "/ck" not in said


def test_a_resumed_job_takes_new_input_but_keeps_its_saved_work(scratch, start_job):
    job = start_job(1)
    bb = write(job.mounts[0], {"ck": "step 900"})
    stage("in", write(scratch / "first", {"input": "first"}), bb)
    stage("out", bb / "ck", scratch / "saved")
    job.down("--keep")
    job.up("--resume")
    assert stage("in", write(scratch / "second", {"input": "second", "ck": "step 0"}), bb)["skipped"] == 1
    assert texts(bb) == {"input": "second", "ck": "step 900"}


@pytest.mark.parametrize("steps, unsaved", [
    ("out --backup M/a T; out --backup M/b T; out M/c c", ""),
    ("out --backup M/a T; out --backup M/b T; out --backup M/c T", "a"),
    ("out M/a T; chmod; out --backup M/b T; out --backup M/c T", ""),
    ("out M/a T; chmod; out --overwrite M/b T; out M/c c", "a"),
    ("out M/a T.prev; out M/b T; out --backup M/c T", "a"),
    ("in T M/input; out --backup M/a T; out --backup M/b T; out M/c c", "input"),
], ids=["kept as backup", "pushed out", "touched", "overwritten", "under the backup's name", "original"])
def test_a_file_whose_copy_the_job_has_displaced_is_unsaved(start_job, scratch, steps, unsaved):
    job = start_job(2)
    mount = write(job.mounts[1], {"a": "first", "b": "second", "c": "third"})
    write(scratch, {"T": "original"} if steps.startswith("in") else {})
    for step in steps.split("; "):
        if step == "chmod":
            (scratch / "T").chmod(0o600)
        else:
            stagectl(*(word.replace("M/", f"{mount}/") for word in step.split()), cwd=scratch)
    said = job.stagectl("down", mount, status=1 if unsaved else 0).stderr
    assert "".join(re.findall(r"/(a|b|c|input)\b", said)) == unsaved, said
    outside = {path.read_text() for path in scratch.glob("[Tc]*")}
    assert outside >= {text for name, text in {"a": "first", "b": "second", "c": "third"}.items() if name != unsaved}
