"""Transfers whose daemons are killed, at any moment or at each step: `up --resume` completes them."""

import json
import os
import random
import signal
import subprocess
import time

import pytest
from harness.files import MIB, assert_same
from harness.host import HERE, stagectl, wait_until
from harness.leftovers import alive
from harness.staging import PIECE, big, kept, kill, progress, stage, start, temps, texts, wait_for_bytes, write

# The last piece is short, and so is flushed long before the other.
TWO_PIECES = big(PIECE + 2 * MIB)


def wait(job, *ids, status=0):
    return json.loads(stagectl("wait", "--json", "--mount", job.mounts[0], *ids, status=status).stdout)


def contents(top):
    return {str(path.relative_to(top)): path.read_bytes() for path in top.rglob("*") if path.is_file()}


@pytest.mark.medium
@pytest.mark.parametrize("dead", [[0, 1], [0]])
def test_transfers_go_on_in_their_order(scratch, pfs, start_job, dead):
    job = start_job(2)
    bb = write(job.mounts[1], {"first/file": "first", "first/only": "x", "second": "second", "never": "never"})
    first = pfs.start_and_hang("out", bb / "first", pfs.path)
    second, third = (start("out", bb / name, pfs.path / "file") for name in ("second", "never"))
    stagectl("cancel", "--mount", bb, third)
    kill(job, *dead)
    job.up("--resume")
    assert [progress(job, number)["state"] for number in (second, third)] == ["queued", "cancelled"]
    pfs.clear()
    assert [(result["id"], result["state"]) for result in wait(job, status=1)] == [
        (first, "done"), (second, "done"), (third, "cancelled")]
    assert texts(pfs.backing) == {"file": "second", "only": "x"}
    stage("out", bb / "never", bb / "first/file", scratch / "rest")
    job.down()


@pytest.mark.medium
def test_down_waits_for_them(scratch, start_job):
    job = start_job(2)
    write(job.mounts[1], {"d/file": big(2 * MIB)})
    start("out", "--bwlimit", "2M", job.mounts[1] / "d", scratch / "out")
    kill(job, 0, 1)
    assert not (scratch / "out/file").exists()
    job.up("--resume").down()
    assert contents(scratch / "out") == {"file": big(2 * MIB)}


def test_one_that_was_told_to_stop_does_not_go_on(pfs, start_job):
    job = start_job(1)
    write(job.mounts[0], {"file": "x"})
    pfs.set(hang=1, log="")
    process = HERE.start(HERE.programs["stagectl"], "out", job.mounts[0], pfs.path)
    wait_until(lambda: any(entry[1] == "write" for entry in pfs.log()), "the transfer hangs")
    process.kill()
    process.wait()
    wait_until(lambda: "transfer 1: stopping" in job.log_tails(), "the daemon has noticed")
    kill(job, 0)
    pfs.clear()
    job.up("--resume")
    assert wait(job, status=1)[0]["state"] == "killed" and not (pfs.backing / "file").exists()
    assert "(killed)" in job.down(status=1).stderr


@pytest.mark.slow
def test_a_repeated_command_sets_the_pace_and_flushed_pieces_are_kept(scratch, start_job):
    job = start_job(2)
    write(job.mounts[1], {"d/file": TWO_PIECES})
    process = HERE.start(HERE.programs["stagectl"], "out", "--bwlimit", "5M", job.mounts[1] / "d", scratch / "out",
                         stderr=subprocess.DEVNULL)
    wait_for_bytes(job, 1, 8 * MIB)
    for pid in job.pids:
        os.kill(pid, signal.SIGSTOP)
    kill(job, 0, 1)
    assert process.wait() == 1
    job.up("--resume")
    assert stage("out", job.mounts[0] / "d", scratch / "out")["unchanged"] == 1
    assert wait(job, 1)[0]["reused_bytes"] >= 2 * MIB and not temps(scratch / "out")
    assert_same((scratch / "out/file").read_bytes(), TWO_PIECES)
    write(job.mounts[1], {"d/file": big(MIB)})
    start("out", "--bwlimit", "1", job.mounts[1] / "d", scratch / "out")
    kill(job, 0, 1)
    job.up("--resume")
    stage("out", job.mounts[0] / "d", scratch / "out")
    assert contents(scratch / "out") == {"file": big(MIB)}
    job.down()


def test_a_stage_in_spares_newer_work(pfs, start_job):
    job = start_job(1)
    write(pfs.backing, dict.fromkeys(["absent", "older", "before", "during"], "input"))
    bb = write(job.mounts[0], {"older": "to be replaced"})
    pfs.start_and_hang("in", pfs.path, bb)
    write(bb, {"before": "newer"})
    kill(job, 0)
    pfs.start_log()
    job.up("--resume")
    wait_until(lambda: any(entry[1] == "read" for entry in pfs.log()), "the transfer hangs again")
    write(bb, {"during": "newer"})
    pfs.clear()
    assert sorted(warning.endswith("left alone") for warning in wait(job)[0]["warnings"]) == [False, True, True]
    assert kept(bb) == {"absent": "input", "older": "input", "older.conflict": {"to be replaced"}, "before": "newer",
                        "during": "newer"}


def test_a_stage_out_spares_the_results_of_a_later_job(scratch, start_job, monkeypatch):
    monkeypatch.setenv("STAGEFS_TEST_CRASH", "stage-queued")
    job = start_job(1)
    monkeypatch.delenv("STAGEFS_TEST_CRASH")
    source = write(job.mounts[0] / "d", dict.fromkeys(["absent", "older", "newer"], "crashed run"))
    target = write(scratch / "out", {"older": "earlier run"})
    stagectl("out", source, target, status=1)
    wait_until(lambda: not alive(job.pids[0]), "the daemon has died")
    time.sleep(0.02)  # the tick of file times
    write(target, {"newer": "later run"})
    job.up("--resume")
    assert "d/newer was not staged out" in job.down(status=1).stderr
    assert kept(target) == {"absent": "crashed run", "older": "crashed run", "older.conflict": {"earlier run"},
                            "newer": "later run"}
    job.up("--resume")
    assert stage("out", source, target)["files"] == 1
    job.down()


STEPS = ["queued", "written", "created", "piece", "piece-recorded", "pieces", "flushed", "commit", "renamed",
         "renamed:2", "named", "recorded", "recorded:2", "removed", "removed:2", "ending", "ended"]
OLD = {"small": b"old", "sub/large": b"old too"}
NEW = {"small": b"new", "sub/large": TWO_PIECES, "sub/twin": b"new"}


@pytest.mark.parametrize("step, options", [
    pytest.param(step, options, marks=[] if (step, options) == ("renamed", "--atomic") else [pytest.mark.slow])
    for options in ("--verify", "--atomic") for step in STEPS
    if step in ("flushed", "commit", "renamed", "renamed:2", "removed") or options == "--verify"
    if step != "commit" or options == "--atomic"])
def test_a_crash_at_each_step(scratch, start_job, monkeypatch, step, options):
    monkeypatch.setenv("STAGEFS_TEST_CRASH", f"stage-{step}")
    job = start_job(1)
    monkeypatch.delenv("STAGEFS_TEST_CRASH")
    source = write(job.mounts[0] / "d", {name: NEW[name] for name in OLD})
    os.link(source / "small", source / "sub/twin")
    target = write(scratch / "out", OLD)
    words = ["out", options, "--remove", "--backup", source, target]
    stagectl(*words, status=1)
    wait_until(lambda: not alive(job.pids[0]), "the daemon has died")
    assert f"crash point stage-{step.partition(':')[0]}" in job.log_tails()
    left = contents(target)
    assert all(left.get(name) in (OLD.get(name), NEW[name]) for name in NEW)
    if step in ("flushed", "commit") and options == "--atomic":
        assert all(left.get(name) == OLD.get(name) for name in NEW)
    job.up("--resume")
    assert wait(job)[0]["state"] == "done"
    wanted = {**NEW, **{f"{name}.prev": old for name, old in OLD.items()}}
    assert contents(target) == wanted and not contents(source) and (target / "small").samefile(target / "sub/twin")
    stagectl(*words)
    assert contents(target) == wanted
    job.down()


def test_a_named_source_that_was_removed_is_not_missing(scratch, start_job, monkeypatch):
    monkeypatch.setenv("STAGEFS_TEST_CRASH", "stage-removed")
    job = start_job(1)
    monkeypatch.delenv("STAGEFS_TEST_CRASH")
    words = ["out", "--remove", write(job.mounts[0], {"file": "x"}) / "file", f"{scratch}/out/"]
    stagectl(*words, status=1)
    job.up("--resume")
    stagectl(*words)
    assert wait(job)[0]["state"] == "done" and texts(scratch / "out") == {"file": "x"}
    assert "No such file" in stagectl(*words, status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize("step", ["backup", "rename", "created", "piece", "flushed", "renamed", "recorded", "removed"])
def test_a_crash_of_a_node_that_does_not_lead_or_of_its_worker(scratch, start_job, monkeypatch, step):
    monkeypatch.setenv("STAGEFS_TEST_CRASH", f"stage-{step}")
    job = start_job(2)
    monkeypatch.delenv("STAGEFS_TEST_CRASH")
    source, new = job.mounts[0] / "file", big(2 * MIB)
    (job.mounts[1] / "file").write_bytes(new)
    target = write(scratch / "out", {"file": "old"})
    words = ["out", "--remove", "--backup", source, target]
    first = stagectl(*words, status=None)
    assert f"crash point stage-{step}" in job.log_tails() and (first.returncode == 1 or step == "removed")
    assert (target / "file").read_bytes() in (b"old", new)
    job.stagectl("down", "--keep", job.mounts[0], status=None)
    job.up("--resume")
    if first.returncode:
        stagectl(*words)
    assert contents(target) == {"file": new, "file.prev": b"old"} and not source.exists()
    job.down()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("STAGEFS_TEST_SEEDS", 2))))
def test_all_daemons_killed_at_any_moment(scratch, start_job, seed):
    job, chance = start_job(3), random.Random(seed)
    files = {f"{number % 7}/{number}": big(chance.choice([10, 5000, 300_000]), number) for number in range(150)}
    files["large"] = TWO_PIECES
    old = {name: b"old" for name in files if chance.random() < 0.3}
    for name, content in files.items():
        write(chance.choice(job.mounts) / "d", {name: content})
    target = write(scratch / "out", old)
    start("out", "--remove", "--backup", *chance.choice([[], ["--atomic"]]), job.mounts[1] / "d", target)
    for _ in range(3):
        time.sleep(chance.random() / 8)
        kill(job, 0, 1, 2)
        assert all((target / name).read_bytes() in (files[name], old.get(name))
                   for name in files if name in old or (target / name).exists())
        job.up("--resume")
    assert wait(job)[0]["state"] == "done" and not contents(job.mounts[0] / "d")
    assert contents(target) == {**files, **{f"{name}.prev": content for name, content in old.items()}}
    job.down()


@pytest.mark.slow
def test_pieces_are_not_believed_of_a_temporary_file_that_lacks_them(scratch, start_job):
    job = start_job(1)
    write(job.mounts[0], {"file": TWO_PIECES})
    wait_for_bytes(job, start("out", "--bwlimit", "8M", job.mounts[0], scratch / "out"), 8 * MIB)
    kill(job, 0)
    [temp] = temps(scratch / "out")
    os.truncate(temp, 0)
    os.truncate(temp, len(TWO_PIECES))
    job.up("--resume")
    stage("out", job.mounts[0], scratch / "out")
    assert_same((scratch / "out/file").read_bytes(), TWO_PIECES)
