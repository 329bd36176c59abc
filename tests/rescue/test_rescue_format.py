"""Stores that the first release wrote (see make_format1.py), and those of a job with a backing directory."""

import json
import os
from pathlib import Path

import pytest

from harness.files import CHUNK, noise, opened
from harness.host import HERE, run, stagectl
from harness.job import Job
from rescue_kit import describe, edit, folder, rescue


@pytest.fixture
def old(scratch, cleanup):
    """A job that has not been resumed yet. Only what names the user and the mount point is adjusted."""
    job = Job(scratch / "old", 3)
    cleanup.callback(job.close)
    run("tar", "--no-same-owner", "-C", job.directory, "-xf", Path(__file__).with_name("format1.tar.xz"))
    for store in job.stores:
        edit(folder(store) / "origin", b"/mnt", os.fsencode(job.directory))
        folder(store).rename(store / folder(store).name.replace("stagefs-0-", f"stagefs-{os.geteuid()}-"))
    job.wanted = json.loads((job.directory / "wanted.json").read_text())
    return job


def assert_whole(top, wanted):
    """The rename's directories have no time in `wanted`."""
    assert {name: {key: entry[key] for key in wanted[name]} for name, entry in describe(top).items()} == wanted
    assert (top / "d2/moved").read_text() == "renamed as the job stopped"
    assert (top / "d1/growing").stat().st_size == 2 * CHUNK + len("unsettled")


@pytest.mark.root("to read the files in those stores, which are root's")
def test_rescue_and_resume_open_format_1_whole(old, scratch):
    rescue(*old.stores, scratch / "out")
    assert_whole(scratch / "out", old.wanted)
    old.up("--resume")
    assert describe(old.mounts[1]) == describe(scratch / "out")
    assert "/mnt/results" in stagectl("wait", "--mount", old.mounts[0], "--json", 1).stdout
    assert stagectl("out", "--async", old.mounts[0] / "d2", scratch / "again").stdout == "2\n"
    old.down("--keep")
    assert all("format 1\n" in (folder(store) / "identity").read_text() for store in old.stores)


def test_a_rename_whose_decision_is_lost_keeps_the_old_name(old, scratch):
    rescue(*old.stores[:2], scratch / "out", status=1)
    assert (scratch / "out/d1/moving").read_text() == "renamed as the job stopped"
    assert [path.read_text() for path in scratch.glob("out/lost+found/*/moved")] == ["replaced"]
    assert not list(scratch.glob("out/**/orphan*"))


def test_a_cache_is_format_2_and_opens_only_with_its_directory(start_job, scratch):
    backing, other = HERE.mkdir(scratch / "back%\ning"), HERE.mkdir(scratch / "other")
    (backing / "input").write_bytes(noise(3 * CHUNK))
    job = start_job(1, "--backing", backing, "--exclude", "scratch")
    with opened(job.mounts[0] / "input", os.O_RDONLY) as fd:
        os.fstat(fd)
    (job.mounts[0] / "scratch").write_text("only here")
    job.down("--keep")
    assert "format 2\n" in (folder(job.stores[0]) / "identity").read_text()
    for options in ([], ["--backing", other]):
        assert "back%" in stagectl("up", *job.options[:6], *options, "--resume", status=1).stderr
    result = rescue(job.stores[0], scratch / "out")
    assert result["backed"] == 1 and "a cache of" in result["said"]
    assert os.listdir(scratch / "out") == ["scratch"]
    job.up("--resume")
    assert (job.mounts[0] / "scratch").read_text() == "only here"


def test_a_plain_store_is_refused_with_a_backing_directory(old, scratch):
    refusal = stagectl("up", *old.options, "--backing", HERE.mkdir(scratch / "dir"), "--resume", status=1)
    assert "without --backing" in refusal.stderr
