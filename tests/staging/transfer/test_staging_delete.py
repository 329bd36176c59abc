"""`out --delete` removes what the job had at the target and has given up, and nothing else."""

import os

import pytest

from harness.host import run, stagectl
from harness.staging import stage, texts, write


def test_only_what_the_job_had_and_gave_up_goes(bbs, scratch):
    bb = bbs[1]
    case = write(scratch / "case", dict.fromkeys(["stays", "removed", "renamed", "edited", "old/deep/a", "shared/a",
                                                  "a.log"], "input"))
    stage("in", case, bb)
    write(bbs[2], {"made": "made", "freed": "freed"})
    stage("out", bb, case)
    stage("out", "--remove", bb / "freed", case)
    write(case, {"edited": "edited", "foreign": "foreign", "shared/foreign": "foreign"})
    (case / "empty").mkdir()
    run("rm", "-r", "removed", "edited", "old", "shared", "made", "a.log", cwd=bb)
    (bb / "renamed").rename(bb / "new")
    words, before = ["out", "--delete", "--exclude=*.log", bb, case], texts(case)

    listed = stagectl(*words, "--dry-run").stdout
    assert {line.removeprefix(f"delete {case}/") for line in listed.splitlines() if line.startswith("delete")} == {
        "removed", "renamed", "made", "old/deep/a", "shared/a"} and texts(case) == before
    result = stage(*words)
    assert result["deleted"] == 5 and ["edited" in warning for warning in result["warnings"]] == [True]
    assert texts(case) == {"stays": "input", "new": "input", "a.log": "input", "freed": "freed", "edited": "edited",
                           "foreign": "foreign", "shared/foreign": "foreign"}
    assert (case / "empty").exists() and not (case / "old").exists()
    assert case.stat().st_mtime_ns == bb.stat().st_mtime_ns


def test_the_input_of_another_directory_stays(bb, scratch):
    case = write(scratch / "case", {"input": "input"})
    stage("in", case, bb / "in")
    stage("out", "--delete", write(bb / "out", {"result": "result"}), case)
    assert texts(case) == {"input": "input", "result": "result"}


@pytest.mark.parametrize("name, deletes", [("log", True), ("step10", False)])
def test_a_checkpoint_stays_while_its_successor_is_open(bb, scratch, name, deletes):
    case = write(scratch / "case", {"step9": "whole"})
    stage("in", case, bb)
    (bb / "step9").unlink()
    with open(bb / name, "wb", buffering=0) as file:
        file.write(b"half")
        assert "not whole" in stagectl("out", "--delete", bb, case).stderr and (case / "step9").exists()
        write(bb, {"result": "whole"})
        assert stage("out", "--delete", bb, case)["deleted"] == deletes
    stage("out", "--delete", bb, case)
    assert sorted(os.listdir(case)) == sorted([name, "result"])


def test_nothing_goes_after_a_failure(bb, scratch):
    case = write(scratch / "case", {"old": "whole"})
    stage("in", case, bb)
    (bb / "old").rename(bb / "new")
    (case / "new").mkdir()
    assert "nothing was deleted" in stagectl("out", "--delete", bb, case, status=1).stderr
    assert texts(case) == {"old": "whole"}


def test_a_file_whose_original_is_deleted_is_unsaved(start_job, scratch):
    job = start_job(1)
    case, top = write(scratch / "case", {"dir/input": "input"}), job.mounts[0]
    stage("in", case, top / "case")
    (top / "case/dir").rename(top / "elsewhere")
    assert stage("out", "--delete", top / "case", case)["deleted"] == 1
    assert "elsewhere/input" in job.down(status=1).stderr


def test_a_later_job_names_and_spares_what_a_killed_one_has_set_aside(bb, scratch):
    aside = ".stagefs-0123abcd.restart.kept"
    case = write(scratch / "case", {"old/restart": "early", f"old/{aside}": "original"})
    assert f"{case}/old/{aside} is not staged in" in stagectl("in", case, bb).stderr
    run("rm", "-r", bb / "old")
    stagectl("out", "--delete", bb, case)
    assert texts(case) == {f"old/{aside}": "original"}


def test_a_stage_in_deletes_nothing(scratch):
    assert "deletes nothing" in stagectl("in", "--delete", "a", "b", cwd=scratch, status=2).stderr
