"""The stores of a job with a split directory: all of them, all but one, and as a crash in the split has left them."""

import pytest

from harness import crowd, leftovers
from harness.faults import SHORT, resume
from harness.files import error_of
from harness.host import wait_until
from harness.lost_node import assert_saved, assert_tree, lose, rebuild
from harness.rescue import describe, rescue, stop_cleanly
from harness.second_copy import COPIES, await_protected, kill
from harness.staging import stage, texts


def without(job, node):
    return [store for other, store in enumerate(job.stores) if other != node]


@pytest.mark.medium
def test_a_lost_store_hides_no_whole_file(start_job, monkeypatch, scratch):
    crowd.split_early(monkeypatch)
    job = start_job(3)
    for name, node in (("d", 1), ("homeless", 2)):
        (job.mounts[node] / name).mkdir()
    makers, _ = crowd.fill(job, "d"), crowd.fill(job, "homeless")
    wanted, inodes = stop_cleanly(job)
    rescue(*job.stores, scratch / "all")
    assert describe(scratch / "all") == wanted

    result = rescue(*without(job, 2), scratch / "most", status=1)
    for name in ("d", "homeless"):
        found = texts(scratch / f"most/lost+found/{inodes[name]:x}")
        files = texts(scratch / "most" / name) | {f"lost+found/{path}": text for path, text in found.items()}
        crowd.assert_survivors(files, makers, lost=2)
        assert "some of its names" in result["problems"][name]["reason"]
    job.up("--resume")
    assert describe(job.mounts[2]) == wanted


@pytest.mark.medium
@pytest.mark.parametrize("point", ["split-taken", "split-sent", "split-recorded", "split-told", "split-announced"])
def test_a_split_that_was_cut_short_is_read_as_done_or_not_begun(start_job, monkeypatch, scratch, point):
    crowd.split_early(monkeypatch, crowd.MANY)
    monkeypatch.setenv("STAGEFS_TEST_CRASH", point)
    job = start_job(3, *SHORT)
    top, names = job.mounts[1] / "d", []
    (job.mounts[2] / "d").mkdir()
    while all(map(leftovers.alive, job.pids)):
        if error_of((top / str(len(names))).mkdir):
            break
        names.append(str(len(names)))
    wait_until(lambda: f"crash point {point}" in job.log_tails(), "a daemon has crashed")
    kill(job, 0, 1, 2)

    rescue(*job.stores, scratch / "all")
    saved = {path.name for path in (scratch / "all/d").iterdir()}
    assert saved - {str(len(names))} == set(names) and not (scratch / "all/lost+found").exists()
    rescue(*without(job, 2), scratch / "most", status=1)
    assert {path.name for path in scratch.glob("most/**/*")} >= set(names)
    monkeypatch.delenv("STAGEFS_TEST_CRASH")
    resume(job)
    assert {path.name for path in top.iterdir()} == saved


@pytest.mark.slow
def test_with_two_copies_a_lost_shard_is_saved_and_rebuilt(start_job, monkeypatch, scratch):
    crowd.split_early(monkeypatch)
    job = start_job(3, *COPIES)
    (job.mounts[1] / "d").mkdir()
    crowd.fill(job, "d")
    wanted = describe(job.mounts[1])
    await_protected(job)
    lose(job, 2)
    assert stage("out", job.mounts[0], scratch / "out")["errors"] == []
    assert_saved(scratch / "out", wanted)
    rebuild(job)
    assert_tree(job.mounts[2], wanted)
    await_protected(job)
    job.down("--keep")
    rescue(*without(job, 1), scratch / "rescued")
    assert describe(scratch / "rescued") == wanted
