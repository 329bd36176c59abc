"""Transfers in the background, interrupted, killed and resumed; and what `down` makes of those that failed."""

import json
import os
import signal
import subprocess

import pytest
from harness.files import MIB, assert_same
from harness.host import HERE, stagectl, wait_until
from harness.staging import PIECE, big, progress, stage, start, temps, texts, wait_for_bytes, write

# The last piece is short, and so is flushed long before the other.
TWO_PIECES = big(PIECE + 2 * MIB)


def test_wait_covers_each_transfer_once_from_any_node(scratch, pfs, start_job):
    job = start_job(2)
    write(job.mounts[0], {"a": big(2 * MIB)})
    slow = pfs.start_and_hang("out", job.mounts[1] / "a", pfs.path)
    assert progress(job, slow)["state"] == "running" and f"{slow}: out " in job.stagectl("status", job.mounts[0]).stdout
    pfs.clear()
    failing = start("out", job.mounts[0] / "missing", scratch / "b")
    results = json.loads(stagectl("wait", "--json", "--mount", job.mounts[0], status=1).stdout)
    assert [(result["id"], result["state"]) for result in results] == [(slow, "done"), (failing, "failed")]
    assert stagectl("wait", "--mount", job.mounts[1]).stdout == "" and job.status()["transfers"] == []
    assert "staged out 1 file" in stagectl("wait", "--mount", job.mounts[1], slow).stdout
    assert "missing" in stagectl("wait", "--mount", job.mounts[1], failing, status=1).stderr
    assert "had already ended" in stagectl("cancel", "--mount", job.mounts[1], slow).stderr
    for command in ("wait", "cancel"):
        assert "no transfer 99" in stagectl(command, "--mount", job.mounts[1], 99, status=1).stderr


def test_transfers_to_one_target_land_in_order_and_others_pass(scratch, trio, bbs):
    write(bbs[0], {"first/ckpt": big(2 * MIB), "second": "second"})
    first = start("out", "--bwlimit", "1K", bbs[0] / "first", scratch / "out")
    second = start("out", bbs[2] / "second", scratch / "out/ckpt")
    stage("out", bbs[1] / "second", scratch / "elsewhere")
    assert [progress(trio, number)["state"] for number in (first, second)] == ["running", "queued"]
    stagectl("cancel", "--mount", bbs[0], first)
    third = start("out", "--bwlimit", "8M", bbs[0] / "first", scratch / "out")
    stage("out", bbs[2] / "second", scratch / "out/ckpt")
    assert progress(trio, third)["state"] == "done" and texts(scratch / "out") == {"ckpt": "second"}


def test_a_stage_out_waits_for_the_stage_in_of_its_source(scratch, bb):
    start("in", "--bwlimit", "1M", write(scratch, {"file": "x" * 200_000}) / "file", bb / "file")
    stage("out", bb / "file", f"{scratch}/out/")
    assert texts(scratch / "out") == {"file": "x" * 200_000}


@pytest.mark.parametrize("direction", ["in", "out"])
def test_cancel_leaves_the_old_target_and_no_temporary_file(scratch, trio, bb, direction):
    here, there = (scratch, bb) if direction == "in" else (bb, scratch)
    write(here, {"file": TWO_PIECES})
    write(there, {"file": "old"})
    number = start(direction, "--bwlimit", "6M", here, there)
    wait_for_bytes(trio, number, MIB)
    stagectl("cancel", "--mount", bb, number)
    assert texts(there) == {"file": "old"}
    assert "was cancelled" in stagectl("wait", "--mount", bb, number, status=1).stderr


def start_slowly(job, *words):
    """Returns stagectl and its transfer's ID, once the short piece is safe."""
    known = {transfer["id"] for transfer in job.status()["transfers"]}
    process = HERE.start(HERE.programs["stagectl"], *words, "--bwlimit", "5M", stdout=subprocess.DEVNULL,
                         stderr=subprocess.PIPE, text=True)
    [number] = wait_until(lambda: {transfer["id"] for transfer in job.status()["transfers"]} - known, "it has started")
    wait_for_bytes(job, number, 8 * MIB)
    return process, number


@pytest.mark.slow
@pytest.mark.parametrize("direction, signal_number", [("in", signal.SIGINT), ("out", signal.SIGINT),
                                                      ("out", signal.SIGKILL)])
def test_an_interrupted_transfer_resumes_within_a_file(scratch, trio, bb, direction, signal_number):
    here, there = (scratch, bb) if direction == "in" else (bb, scratch)
    write(here, {"file": TWO_PIECES})
    write(there, {"file": "old"})
    process, number = start_slowly(trio, direction, here, there)
    process.send_signal(signal_number)
    errors = process.communicate()[1]
    if signal_number == signal.SIGINT:
        assert process.returncode == 1 and "was interrupted; repeat the command" in errors
        assert "interrupt again to leave at once" in errors
    assert "was interrupted" in stagectl("wait", "--mount", bb, number, status=1).stderr
    assert (there / "file").read_text() == "old" and len(temps(there)) == 1
    result = stage(direction, here, there)
    assert (result["bytes"], result["reused_bytes"]) == (PIECE, 2 * MIB) and not temps(there)
    assert_same((there / "file").read_bytes(), TWO_PIECES)


@pytest.mark.slow
@pytest.mark.parametrize("then", ["cancel", "change", "delete"])
def test_what_an_interruption_leaves_is_cleared(scratch, trio, bb, then):
    write(bb, {"d/file": TWO_PIECES})
    process, number = start_slowly(trio, "out", bb, scratch)
    process.terminate()
    process.communicate()
    assert temps(scratch)
    if then == "cancel":
        stagectl("cancel", "--mount", bb, number)
    elif then == "change":
        write(bb, {"d/file": TWO_PIECES[::-1]})
        assert stage("out", bb, scratch)["reused_bytes"] == 0
        assert_same((scratch / "d/file").read_bytes(), TWO_PIECES[::-1])
    else:
        (bb / "d/file").unlink()
        stage("out", bb, scratch)
    assert not temps(scratch)


@pytest.mark.parametrize("source", ["d", "d/file"])
def test_another_jobs_leftover_goes_only_with_its_file(scratch, pfs, start_job, bb, source):
    write(start_job(1).mounts[0], {"d/file": "x", "d/other": "y"})
    pfs.start_log()
    stage("out", scratch / "job0/m0/d", pfs.path)
    left = {name[1:]: temp[1:] for _, _, temp, name in (entry for entry in pfs.log() if entry[1] == "rename")}
    write(scratch / "out", dict.fromkeys(left.values(), "half"))
    stage("out", write(bb, {"d/file": "new"}) / source, scratch / "out")
    assert texts(scratch / "out") == {"file": "new", left["other"]: "half"}


def test_down_waits_for_transfers(scratch, start_job):
    job = start_job(2)
    start("out", "--bwlimit", "4M", write(job.mounts[1], {"file": big(2 * MIB)}), scratch / "out")
    job.down()
    assert (scratch / "out/file").read_bytes() == big(2 * MIB)


def refuses_down(job):
    refused = job.down(status=None).returncode
    if refused:
        job.up("--resume")
    return bool(refused)


@pytest.mark.slow
def test_down_keeps_the_stores_until_each_failed_file_is_out(scratch, start_job):
    job = start_job(2)
    top = write(job.mounts[0] / "d", dict.fromkeys(["a", "b", "fine"], "x"))
    write(scratch / "out", {"a/in the way": "", "b/in the way": ""})
    stage("out", top, scratch / "out", status=1)
    stage("out", top / "a", scratch / "a")
    stage("out", "--exclude", "b", top, scratch / "filtered")
    stage("out", "--dry-run", top, scratch / "dry")
    assert f"{top}/b was not staged out" in job.down(status=1).stderr
    job.up("--resume")
    stage("out", "--exclude", "a", top, scratch / "filtered")
    job.down()


@pytest.mark.parametrize("how", ["missing", "cancelled", "refused", "unset", "patterns", "links"])
def test_each_kind_of_failed_stage_out_keeps_the_stores(scratch, start_job, how):
    job = start_job(1)
    top = write(job.mounts[0], {"d/file": "x" * 10000})
    if how == "missing":
        stagectl("out", top / "typo", scratch / "out", status=1)
    elif how == "cancelled":
        stagectl("cancel", "--mount", top, start("out", "--bwlimit", "1", top / "d", scratch / "out"))
    elif how == "refused":
        stagectl("out", top / "d", top / "e", status=1)
    elif how == "unset":
        stagectl("out", top / "d", "", status=2)
    elif how == "patterns":
        stagectl("out", "--include", "file", "--exclude", "*", top / "d", "/dev/null/x", status=1)
        stagectl("out", "--include", "file", "--exclude", "*", top, scratch / "nothing", status=1)
    else:
        (top / "links").mkdir()
        (top / "links/link").symlink_to("../d/file")
        stagectl("out", "--dereference", top / "links", "/dev/null/x", status=1)
        stagectl("out", top / "links", scratch / "links")
    assert refuses_down(job) and texts(top) == {"d/file": "x" * 10000}
    stage("out", top, scratch / "all")
    assert not refuses_down(job)


def test_a_manifest_that_cannot_be_read_keeps_the_stores(scratch, start_job, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", str(os.getpid()))  # so that this is the only job
    job = start_job(1)
    top = write(job.mounts[0], {"file": "x"})
    stagectl("out", "--manifest", "-", input=f"{top}/file {scratch}/my results\n", status=1)
    assert "what its manifest names was not staged out" in job.down(status=1).stderr
    job.up("--resume")
    stagectl("out", "--manifest", "-", input=f'{top}/file "{scratch}/my results"\n')
    job.down()


def test_a_failed_stage_in_does_not(scratch, start_job):
    job = start_job(1)
    stagectl("in", scratch / "missing", job.mounts[0], status=1)
    assert not refuses_down(job)
