"""`stagectl run` from start to end: its words, its exit status, and what becomes of the results."""

import json
import os

import pytest
from harness.runs import Place, finish

from harness.host import stagectl, wait_until


@pytest.fixture
def place(scratch):
    return Place(scratch)


@pytest.mark.parametrize("words, message", [
    ("--in a bb", "the command is missing"),
    ("true", "put the command after '--'"),
    ("--in a -- true", "needs a target"),
    ("--out --verify a b -- true", "needs a source and a target"),
    ("--verify --out a b -- true", "there is none"),
    ("--in a b --remove -- true", "--remove goes after --out"),
    ("--out a b --place cyclic -- true", "--place goes after --in"),
    ("--out a b --bwlimit fast -- true", "--bwlimit takes"),
    ("--out a b --dry-run -- true", "lose its results"),
    ("--out a b --manifest m -- true", "takes the place of"),
    ("--out --manifest m a -- true", "give no others"),
    ("--in --manifest - -- true", "needs a file"),
    ("--capacity much -- true", "bad --capacity"),
    ("--signal TERMINATE -- true", "bad --signal"),
    ("--signal 0 -- true", "bad --signal"),
    ("--grace -1 -- true", "bad --grace"),
    ("--time-limit 10:30 -- true", "bad --time-limit"),
    ("--time-limit 0:61:00 -- true", "bad --time-limit"),
    ("--time-limit 1-0:00:00 --reserve 24h -- true", "leaves nothing"),
    ("--chdir= -- true", "is empty"),
])
def test_wrong_words_start_nothing(place, words, message):
    assert message in place.run(*words.split(), status=2).stderr
    place.assert_stopped()


def test_the_command_has_the_mount_its_input_and_our_streams(place):
    script = 'echo "$STAGEFS_MOUNT $PWD $(stat -f -c %T .) $(cat input -) $0"; echo new >input'
    done = place.run("--in", "case", "bb", "--chdir", "bb", "--out", "bb", "case", "--", "sh", "-c", script, "--help",
                     input="typed")
    assert done.stdout == f"{place.mount} {place.mount} fuseblk oldtyped --help\n"
    assert {path.name: path.read_text() for path in place.case.iterdir()} == {"input": "new\n"}
    place.assert_stopped()


@pytest.mark.parametrize("ending, status", [("exit 7", 7), ("kill -KILL $$", 137)])
def test_after_a_failure_the_good_copy_is_kept(place, ending, status):
    done = place.run(*place.whole, "--", "sh", "-c", f"printf torn >input; {ending}", status=status)
    assert f"ended with status {status}; files that the stage-out replaces are kept as NAME.prev" in done.stderr
    assert {path.name: path.read_text() for path in place.case.iterdir()} == {"input": "torn", "input.prev": "old"}
    place.assert_stopped()


def test_options_belong_to_the_pair_before_them_and_pairs_keep_their_order(place):
    done = place.run("--chdir", "bb/new/work", "--out", "bb/new/work", "first", "--exclude", "*.tmp", "--remove",
                     "--out", "bb/new/work", "second", "--json", "--async", "--out", "bb/new/work/*.tmp", "third",
                     "--", "touch", "a.dat", "b.tmp")
    found = [os.listdir(place.directory / name) for name in ("first", "second", "third")]
    assert found == [["a.dat"], ["b.tmp"], ["b.tmp"]]
    assert json.loads(done.stdout)["files"] == 1


def test_manifests_and_the_batch_jobs_id(place):
    (place.directory / "in.txt").write_text("case/input bb/copy\n")
    (place.directory / "out.txt").write_text("bb/copy by-manifest\n")
    place.run("--nodes", 1, "--in", "--manifest", "in.txt", "--out", "--manifest=out.txt", "--out", "bb/copy",
              "result-{job}", "--", "true", env={"PBS_JOBID": "42"})
    assert [(place.directory / name).read_text() for name in ("by-manifest", "result-42")] == ["old", "old"]


@pytest.mark.parametrize("words, message", [
    ("--in missing bb/x", "missing"),
    ("--in missing bb/x --async --in case bb/y", "missing"),
    ("--out bb case/input", "Not a directory"),
    ("--out bb/x case/input/below/it", "Not a directory"),
    ("--out bb /proc/results", "cannot stage out to /proc/results"),
    ("--out case bb", "did you mean"),
    ("--out typo/x results", "neither"),
    ("--out --manifest case/input", "line 1"),
    ("--report bb/report.txt", "removed with the mount"),
    ("--report /proc/report.txt", "cannot write the report"),
    ("--chdir missing", "cannot enter"),
    ("--network nosuch0", "nosuch0"),
])
def test_what_would_fail_never_starts_the_command(place, words, message):
    done = place.run("--out", "bb", "new/results", *words.split(), "--", "touch", place.directory / "ran", status=125)
    assert message in done.stderr
    assert sorted(os.listdir(place.directory)) == ["case", "rank", "store"]
    place.assert_stopped()


@pytest.mark.parametrize("command, status", [("./missing", 127), ("./input", 126)])
def test_a_command_that_cannot_run(place, command, status):
    assert f"cannot run {command}" in place.run(*place.whole, "--", command, status=status).stderr
    place.assert_stopped()


def test_a_failed_stage_out_keeps_the_stores_until_a_later_run_saves_them(place):
    done = place.run("--out", "bb/a", "gone/a", "--out", "bb/b", "b", "--", "sh", "-c",
                     "echo a >bb/a; echo b >bb/b; touch gone", status=125)
    assert "stagectl up --resume" in done.stderr
    assert (place.directory / "b").read_text() == "b\n"
    place.assert_stopped(kept=True)
    place.run("--resume", "--out", "bb/a", "a", "--", "true")
    assert (place.directory / "a").read_text() == "a\n"
    place.assert_stopped()


def test_stores_are_kept_after_a_missing_manifest_and_its_files_can_be_saved_later(place):
    place.run("--out", "--manifest", "never-written", "--", "touch", "bb/result", status=125)
    place.assert_stopped(kept=True)
    place.run("--resume", "--in", "missing", "bb/x", "--", "true", status=125)
    place.assert_stopped(kept=True)
    (place.directory / "list").write_text(f"{place.directory}/bb/result {place.directory}/saved\n")
    place.run("--resume", "--out", "--manifest", "list", "--", "true")
    assert (place.directory / "saved").exists()
    place.assert_stopped()


def test_someone_elses_open_file_does_not_leave_the_job_running(place):
    process = place.start(*place.whole, "--", "sh", "-c", f"until [ -e {place.directory}/go ]; do sleep 0.05; done")
    wait_until((place.mount / "input").exists, "the input is there")
    reader = os.open(place.mount / "input", os.O_RDONLY)
    (place.directory / "go").touch()
    try:
        assert "by force" in finish(process, 0)
    finally:
        os.closerange(reader, reader + 1)
    place.assert_stopped()


@pytest.mark.parametrize("name, start", [("r.json", "{"), ("r.html", "<!doctype html"), ("r.txt", "")])
def test_the_report_takes_its_form_from_its_name(place, name, start):
    done = place.run("--discard", "--report", f"new/{name}", "--", "sh", "-c", "echo data >bb/telltale")
    assert "telltale" not in done.stdout + done.stderr
    text = (place.directory / "new" / name).read_text()
    assert "telltale" in text and text.lower().startswith(start) and (start or text[0] not in "{<")


@pytest.mark.parametrize("saved", [True, False])
def test_down_can_keep_just_the_stores_that_are_unsaved(place, saved):
    stagectl("up", *place.up)
    (place.mount / "result").write_text("x")
    if saved:
        stagectl("out", place.mount, place.case)
    stagectl("down", place.mount, "--keep-unsaved", status=0 if saved else 1)
    place.assert_stopped(kept=not saved)
