"""`in` and `out` in a job with a backing directory, above all between a path and its own place there."""

import errno
import os
import re

import pytest

from harness.backing import flush, shell, unmarked
from harness.files import MIB, noise, opened
from harness.host import wait_until
from harness.staging import describe, kill, stage, temps, texts, write


@pytest.mark.parametrize("options", [[], ["--replicate"], ["--replicate", "--verify"]])
def test_staging_a_tree_in_to_its_own_place_changes_nothing(start_job, home, options):
    write(home, {"env/large": noise(9 * MIB), "env/lib/small": "small", "env/empty": "", "env/grows": "short"})
    os.link(home / "env/large", home / "env/lib/twin")
    (home / "env/link").symlink_to("large")
    job = start_job(3, "--backing", home)
    if options == ["--replicate"]:
        assert (job.mounts[0] / "env/grows").stat().st_size == 5
    write(home, {"env/grows": noise(2 * MIB)})
    before = describe(home), {path: path.lstat().st_ino for path in home.rglob("*")}
    assert stage("in", *options, home / "env", job.mounts[1] / "env")["files"] == 0
    if options:
        assert job.where(job.mounts[0] / "env/large") == dict.fromkeys(range(3), 9 * MIB)
        assert job.where(job.mounts[0] / "env/grows") == dict.fromkeys(range(3), 2 * MIB)
        assert max(job.used_bytes()) < 12 * MIB
    assert describe(job.mounts[2]) == before[0] and flush(job) == ""
    assert (describe(home), {path: path.lstat().st_ino for path in home.rglob("*")}) == before


@pytest.mark.parametrize("options", [[], ["--remove"], ["--verify"]])
def test_staging_a_tree_out_to_its_own_place_loses_nothing(start_job, home, seen_or_not, options):
    write(home, {"d/input": "input", "d/edited": "old", "d/same.tmp": "AAAA"})
    job = start_job(2, "--backing", home, "--exclude", "*.tmp")
    stage("in", home / "d", job.mounts[0] / "d")
    assert (job.mounts[0] / "d/edited").read_text() == "old"
    write(home, {"d/edited": "theirs"})
    write(job.mounts[1], {"d/result": "result", "d/wanted.tmp": "excluded", "d/same.tmp": "BBBB"})
    os.utime(job.mounts[1] / "d/same.tmp", ns=(0, (home / "d/same.tmp").stat().st_mtime_ns))
    assert "edited" in job.stagectl("out", *options, job.mounts[1] / "d", home / "d").stderr
    wanted = {"input": "input", "result": "result", "wanted.tmp": "excluded", "same.tmp": "BBBB"}
    for _ in range(2):
        assert {re.sub("-[0-9a-f]{8}$", "", name): text for name, text in texts(home / "d").items()} == {
            **wanted, "edited": "theirs", "same.tmp.conflict": "AAAA"}
        assert flush(job) == ""
    seen = {"edited": "theirs", "same.tmp.conflict": "AAAA"} if seen_or_not else {"edited": "old"}
    assert unmarked(job.mounts[0] / "d") == wanted | seen


def test_such_a_stage_out_saves_exactly_what_is_excluded(start_job, home, scratch):
    write(home, {"a.tmp": "old", "b.tmp": "old"})
    job = start_job(2, "--backing", home, "--exclude", "*.tmp")
    shell(job, "echo a > a.tmp; echo b > b; ln -s b link")
    flush(job)
    shell(job, "ln -f b b.tmp")
    stage("out", job.mounts[0] / "a.tmp", scratch / "elsewhere")
    with opened(job.mounts[1] / "open") as fd:
        os.write(fd, b"half")
        assert "when it is closed" in job.stagectl("out", "--dereference", job.mounts[0], home).stderr
        assert not (home / "open").exists()
    assert flush(job) == "" and (home / "link").is_symlink()
    assert [(home / name).read_text() for name in ("a.tmp", "b.tmp", "open")] == ["a\n", "b\n", "half"]


def test_such_a_stage_out_saves_what_it_can_while_write_back_fails(start_on_pfs, pfs):
    job = start_on_pfs(1, "--exclude", "*.tmp")
    pfs.set(symlink=errno.EIO)
    shell(job, "ln -s x link; echo a > a.tmp")
    assert "stagectl flush" in job.stagectl("out", job.mounts[0], pfs.path, status=1).stderr
    assert (pfs.backing / "a.tmp").read_text() == "a\n"
    pfs.clear()
    stage("out", job.mounts[0], pfs.path)
    job.down()


def test_a_resumed_stage_in_spares_newer_work_that_has_drained(start_job, home, pfs):
    write(pfs.backing, {"restart": "input"})
    job = start_job(1, "--backing", home)
    (job.mounts[0] / "case").mkdir()
    pfs.start_and_hang("in", pfs.path, job.mounts[0] / "case")
    write(job.mounts[0], {"case/restart": "newer"})
    wait_until(lambda: not job.status()["backing"]["dirty_files"], "it has drained")
    kill(job, 0)
    pfs.clear()
    job.up("--resume")
    assert "left alone" in job.stagectl("wait", "--mount", job.mounts[0]).stderr
    job.down()
    assert texts(home) == {"case/restart": "newer"}


@pytest.mark.parametrize("inside", [False, True])
def test_a_stage_out_clears_its_own_temporary_files_and_none_of_write_backs(start_job, home, scratch, inside):
    job = start_job(1, "--backing", home, "--exclude", "*.h5")
    source, target = job.mounts[0] / "results", (home if inside else scratch) / "target"
    write(source, {"f.h5": noise(4 * MIB)})
    shell(job, "mkdir target")
    with opened(job.mounts[0] / "target/open") as fd:
        os.write(fd, bytes(MIB))
        flush(job)
        drafts = set(temps(home))
        process = job.host.start(job.host.programs["stagectl"], "out", "--bwlimit", "1K", source, target)
        [own] = wait_until(lambda: set(temps(target)) - drafts, "the copy has begun")
        process.terminate()
        process.wait()
        wait_until(lambda: all(each["state"] != "running" for each in job.status()["transfers"]), "it has ended")
        own.write_text("as a killed daemon leaves it")
        (source / "f.h5").unlink()
        stage("out", source, target)
        assert drafts and set(temps(home)) == drafts and set(temps(target)) <= drafts
