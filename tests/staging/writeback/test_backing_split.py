"""Write-back of split directories, whose entries are noted at their shards."""

import os
from contextlib import ExitStack

import pytest
from harness import crowd
from harness.backing import assert_current, flush, wait_until_drained
from harness.faults import SHORT, resume
from harness.files import error_of
from harness.host import wait_until
from harness.splits import make_split
from harness.staging import kill, texts, write


@pytest.mark.medium
def test_what_was_noted_before_the_split_arrives_after_it(start_job, monkeypatch, home):
    crowd.split_early(monkeypatch, 2 * crowd.MANY)
    write(home, {f"d/old{number}": "old" for number in range(crowd.MANY)})
    job = start_job(3, "--backing", home)
    tops = [mount / "d" for mount in job.mounts]
    # An open file is not written back, so the note of its name stays.
    with ExitStack() as files:
        for number in range(crowd.MANY):
            files.enter_context(open(tops[1] / f"open{number}", "w")).write(f"open{number}")
        for number in range(2 * crowd.MANY):
            (tops[number % 3] / f"new{number}").write_text("new")
        make_split(job, tops[1])
        for number in range(0, crowd.MANY, 2):
            os.rename(tops[2] / f"open{number}", tops[2] / f"old{number}")
    for number in range(crowd.MANY):
        os.rename(tops[2] / f"new{number}", tops[2] / f"new{crowd.MANY + number}")
    flush(job)
    assert_current(job, home)
    assert len(texts(home)) == 5 * crowd.MANY // 2
    wait_until_drained(job)
    for name in os.listdir(tops[1]):
        (tops[1] / name).unlink()
    tops[2].rmdir()
    flush(job)
    assert not os.listdir(home)


@pytest.mark.medium
def test_an_excluded_directory_that_is_renamed_arrives_from_every_shard(start_job, monkeypatch, home):
    crowd.split_early(monkeypatch)
    job = start_job(3, "--backing", home, "--exclude", "*.tmp")
    (job.mounts[1] / "d.tmp").mkdir()
    crowd.fill(job, "d.tmp")
    flush(job)
    assert not os.listdir(home)
    os.rename(job.mounts[2] / "d.tmp", job.mounts[2] / "d")
    flush(job)
    assert_current(job, home)


@pytest.mark.medium
def test_what_someone_else_changes_shows_in_a_split_directory(start_job, monkeypatch, eager, home):
    crowd.split_early(monkeypatch)
    write(home, {f"old{number}": "old" for number in range(crowd.MANY)})
    job = start_job(3, "--backing", home)
    write(job.mounts[1], {f"new{number}": "new" for number in range(crowd.MANY)})
    make_split(job, job.mounts[1])
    wait_until_drained(job)
    for number in range(crowd.MANY):
        (home / f"old{number}").rename(home / f"theirs{number}")
    wait_until(lambda: sorted(os.listdir(job.mounts[2])) == sorted(os.listdir(home)), "the mount has followed")
    flush(job)
    assert texts(job.mounts[2]) == texts(home) and len(texts(home)) == 2 * crowd.MANY


@pytest.mark.slow
def test_files_whose_names_were_in_a_lost_shard_are_written_back(start_job, monkeypatch, home):
    crowd.split_early(monkeypatch)
    job = start_job(3, "--backing", home, *SHORT)
    top, wanted = job.mounts[1] / "d", {}
    make_split(job, top)
    with ExitStack() as files:
        for number in range(crowd.MANY):
            (top / f"sub{number}").mkdir()
            for name in (f"file{number}", f"sub{number}/inner"):
                files.enter_context(open(top / name, "w")).write(name)
                wanted[f"d/{name}"] = name
        kill(job, 2)
    assert "node 2" in flush(job, status=1)
    assert texts(home) == wanted and error_of(os.listdir, top) == "EIO"
    resume(job)
    flush(job)
    assert_current(job, home)
