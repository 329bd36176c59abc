"""No sequence of killed runs pushes out the last whole checkpoint, and a resumed run goes on from where it was."""

import os
import time

import pytest

from harness.files import MIB
from harness.host import wait_until
from harness.runs import Place, await_ranks, finish
from harness.staging import kept, texts

KILLED = {"open": "exec 3>ck; printf $0 >&3; kill -9 $$", "closed": "printf $0 >ck; kill -9 $$"}


@pytest.fixture
def place(scratch):
    return Place(scratch)


@pytest.mark.medium
@pytest.mark.parametrize("how, scope, options", [
    ("open", "file", []), ("open", "file", ["--atomic", "--backup"]), ("open", "directory", []),
    ("closed", "file", []), ("closed", "unstaged", [])])
def test_killed_runs_leave_the_last_whole_checkpoint(place, how, scope, options):
    (place.case / "ck").write_text("whole")
    outside, inside = (place.case, place.mount) if scope == "directory" else (place.case / "ck", place.mount / "ck")
    pairs = [*([] if scope == "unstaged" else ["--in", outside, inside]), "--out", inside, outside, *options]
    for text in ("torn1", "torn2", "torn3"):
        place.run(*pairs, "--chdir", place.mount, "--", "sh", "-c", KILLED[how], text, status=137)
    assert kept(place.case) == {"input": "old", "ck": "torn3", "ck.prev": "whole", "ck.conflict": {"torn1", "torn2"}}


@pytest.mark.medium
@pytest.mark.parametrize("options, into, end, status, size", [
    (["--backup"], ">", "true", 0, 1), ([], ">", "kill $$", 143, MIB),
    (["--no-passthrough"], "1<>", "kill $$", 143, MIB)])
def test_a_chain_of_runs_with_whole_checkpoints_keeps_two(place, options, into, end, status, size):
    (place.case / "ck").write_text("0" * size)
    for step in "123":
        place.run("--in", "case/ck", "bb/ck", "--out", "bb/ck", "case/ck", *options, "--", "sh", "-c",
                  f"head -c {size} /dev/zero | tr '\\0' {step} {into}bb/ck; {end}", status=status)
    assert texts(place.case) == {"input": "old", "ck": "3" * size, "ck.prev": "2" * size}


def run_on_checkpoint(place, script, status):
    place.run("--in", "case/ck", "bb/ck", "--out", "bb/ck", "case/ck", "--", "sh", "-c", script, status=status)
    return {path.read_text() for path in place.case.glob("ck*")}


@pytest.mark.medium
@pytest.mark.parametrize("script", ["printf x 1<>bb/ck", "echo more >>bb/ck", "echo x >bb/ck; truncate -s 1M bb/ck"],
                         ids=["patched", "appended to", "only sized"])
def test_a_failed_run_that_closes_what_it_has_not_filled_leaves_the_last_whole_checkpoint(place, script):
    (place.case / "ck").write_text("w" * MIB)
    run_on_checkpoint(place, "exec 3<>bb/ck; printf torn >&3; kill -9 $$", 137)
    assert "w" * MIB in run_on_checkpoint(place, f"{script}; exit 1", 1)


@pytest.mark.medium
@pytest.mark.parametrize("then", ["written in its place", "copied there later"])
def test_a_failed_run_keeps_a_prev_that_the_user_has_put_there(place, then):
    ck, prev = place.case / "ck", place.case / "ck.prev"
    ck.write_text("theirs")
    os.utime(ck, (5, 5))
    ck.rename(prev)
    ck.write_text("whole")
    if "later" in then:
        wait_until(lambda: time.time() > prev.stat().st_ctime + 1.1, "the rename is a while ago")
        os.utime(ck, (6, 6))
    assert run_on_checkpoint(place, f"head -c {MIB} /dev/zero >bb/ck; exit 1", 1) == {"theirs", "whole", "\0" * MIB}


def test_overwrite_keeps_nothing_after_a_failure(place):
    place.run(*place.whole, "--overwrite", "--", "sh", "-c", "printf torn >input; exit 3", status=3)
    assert texts(place.case) == {"input": "torn"}


@pytest.mark.parametrize("status", [0, 1])
def test_what_is_closed_during_a_stop_is_whole_only_if_the_command_ends_well(place, status):
    """The look at the file would leave in the node's cache what was so before the command had ended."""
    script = (f"trap 'printf half >input; sleep 0.2; ls -l input; exit {status}' TERM; "
              f"echo >{place.directory}/ready.0; while :; do sleep 0.02; done")
    process = place.start(*place.whole, "--", "sh", "-c", script)
    await_ranks(place.directory, 1)
    process.terminate()
    assert ("input was not closed in good order" in finish(process, status)) == bool(status)


@pytest.mark.medium
@pytest.mark.parametrize("touched", [False, True])
def test_a_resumed_run_goes_on_from_its_own_work(place, touched):
    (place.case / "ck").write_text("step 0")
    place.run(*place.whole[:5], "--out", place.mount / "missing", place.case, "--", "sh", "-c",
              "printf 'step 900' >ck", status=125)
    (place.case / "input").write_text("corrected")
    if touched:
        (place.case / "ck").touch()
    done = place.run("--resume", *place.whole, "--", "sh", "-c", "cat ck input >seen; printf 'step 1000' >ck")
    assert "before it was resumed: left alone" in done.stderr
    assert kept(place.case) == {"ck": "step 1000", "input": "corrected", "seen": "step 900corrected",
                                **({"ck.conflict": {"step 0"}} if touched else {})}
