"""Stores that earlier releases wrote (see make_format.py), and those of a job with a backing directory."""

import json
import os
from pathlib import Path

import pytest

from harness import crowd
from harness.files import CHUNK, noise, opened
from harness.host import BUILD, HERE, run, stagectl
from harness.job import Job
from harness.lost_node import rebuild, wipe
from harness.namespaces import Namespace
from harness.rescue import describe, edit, folder, rescue
from harness.second_copy import await_protected
from harness.splits import make_split

# What the mount showed when the job of format 2 was stopped.
CACHED = {"loaded": b"loaded", "saved": b"written back", "replaced": b"its successor",
          "new/result": b"r" * CHUNK + b"end", "scratch.tmp": b"never written back"}
UNCACHED = {"unread": b"unread", "private": b"private", "new/moved": b"moving",
            "patched": b"p" * (CHUNK + 5) + b"patch" + b"p" * (CHUNK - 10)}


def unpack(job, name):
    """The job has not been resumed yet. Only what names the user and the mount point is adjusted."""
    run("tar", "--no-same-owner", "-C", job.directory, "-xf", Path(__file__).with_name(name))
    for store in job.stores:
        edit(folder(store) / "origin", b"/mnt", os.fsencode(job.directory))
        folder(store).rename(store / folder(store).name.replace("stagefs-0-", f"stagefs-{os.geteuid()}-"))
    job.wanted = json.loads((job.directory / "wanted.json").read_text())
    return job


@pytest.fixture
def old(scratch, cleanup):
    job = Job(scratch / "old", 3)
    cleanup.callback(job.close)
    return unpack(job, "format1.tar.xz")


def contents(top):
    return {str(path.relative_to(top)): path.read_bytes() for path in top.rglob("*")
            if path.is_file() and not path.is_symlink()}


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
    assert all("format 4\n" in (folder(store) / "identity").read_text() for store in old.stores)


@pytest.mark.root("to read the files in those stores, which are root's")
def test_a_name_that_an_earlier_release_recorded_does_not_stand_in_for_a_lost_one(old, monkeypatch, scratch):
    """That release did not note when a file lost the name that it records."""
    crowd.split_early(monkeypatch)
    old.up("--resume")
    make_split(old, old.mounts[0])
    old.down("--keep")
    rescue(old.stores[0], scratch / "out", status=1)
    names = {"empty", "link", "n" * 255, "sparse"}
    placed, found = (names & set(os.listdir(scratch / top)) for top in ("out", "out/lost+found/1"))
    assert found and found == names - placed


def test_a_rename_whose_decision_is_lost_keeps_the_old_name(old, scratch):
    rescue(*old.stores[:2], scratch / "out", status=1)
    assert (scratch / "out/d1/moving").read_text() == "renamed as the job stopped"
    assert [path.read_text() for path in scratch.glob("out/lost+found/*/moved")] == ["replaced"]
    assert not list(scratch.glob("out/**/orphan*"))


@pytest.mark.root("to mount the image of the backing directory")
def test_a_resume_of_format_2_writes_its_changes_back(scratch, cleanup):
    host = Namespace(build=scratch / "build")
    cleanup.callback(host.close)
    job = Job(scratch / "old", 3, ["--backing", "/mnt/dir", "--exclude", "*.tmp"], host)
    cleanup.callback(job.close)
    unpack(job, "format2.tar.xz")
    host.script([["mkdir", scratch / "build"], ["mount", "--bind", BUILD, scratch / "build"],
                 ["mount", "-t", "tmpfs", "none", "/mnt"], ["mkdir", "/mnt/dir"],
                 ["mount", "-o", "loop", job.directory / "dir.ext4", "/mnt/dir"]])
    backing = host.path("/mnt/dir")
    assert describe(backing) == job.wanted
    job.up("--resume")
    job.stagectl("flush", job.mounts[0])
    wanted = {**CACHED, **UNCACHED}
    assert contents(host.path(job.mounts[2])) == wanted
    job.down()
    del wanted["scratch.tmp"]
    assert contents(backing) == wanted
    assert os.readlink(backing / "new/link") == "result" and (backing / "private").stat().st_mode & 0o777 == 0o600


def test_a_rescue_of_format_2_saves_what_was_not_written_back(scratch):
    job = unpack(Job(scratch / "old", 3), "format2.tar.xz")
    result = rescue(*job.stores, scratch / "out", status=1)
    assert list(result["problems"]) == ["patched"] and result["backed"] == 2
    saved = contents(scratch / "out")
    assert saved.pop(result["problems"]["patched"]["saved_as"]) == bytes(CHUNK) + UNCACHED["patched"][CHUNK:]
    assert saved == CACHED and os.readlink(scratch / "out/new/link") == "result"


@pytest.mark.root("to read the files in those stores, which are root's")
@pytest.mark.parametrize("lost", [None, 1, 2])
def test_format_3_opens_whole_without_any_one_store(scratch, cleanup, lost):
    job = Job(scratch / "old", 3)
    cleanup.callback(job.close)
    unpack(job, "format3.tar.xz")
    if lost is not None:
        wipe(job, lost)
    rescue(*(store for node, store in enumerate(job.stores) if node != lost), scratch / "out")
    assert describe(scratch / "out") == job.wanted
    if lost is None:
        job.up("--resume")
    else:
        rebuild(job)
    assert describe(job.mounts[0]) == job.wanted
    await_protected(job)


@pytest.mark.root("to read the files in those stores, which are root's")
def test_format_4_opens_whole_with_its_split_directories(scratch, cleanup):
    job = Job(scratch / "old", 3)
    cleanup.callback(job.close)
    unpack(job, "format4.tar.xz")
    rescue(*job.stores, scratch / "out")
    assert describe(scratch / "out") == job.wanted
    assert {".", "d1"} <= set(rescue(*job.stores[:2], scratch / "most", status=1)["problems"])
    assert all((scratch / "most/d1" / f"file{number}").exists() for number in range(30) if number % 5 and number % 3)
    job.up("--resume")
    assert describe(job.mounts[0]) == job.wanted


def test_a_cache_opens_only_with_its_directory(start_job, scratch):
    backing, other = HERE.mkdir(scratch / "back%\ning"), HERE.mkdir(scratch / "other")
    (backing / "input").write_bytes(noise(3 * CHUNK))
    job = start_job(1, "--backing", backing, "--exclude", "scratch")
    with opened(job.mounts[0] / "input", os.O_RDONLY) as fd:
        os.fstat(fd)
    (job.mounts[0] / "scratch").write_text("only here")
    job.down("--keep")
    assert "\nbacking " in (folder(job.stores[0]) / "identity").read_text()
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
