"""Someone else changes the backing directory: both versions are kept, and the user is told."""

import errno
import os
import re
import shutil

import pytest

from backing_kit import backing, flush, names, shell
from harness import files
from harness.files import MIB, noise
from staging_kit import texts, write


def unmarked(top):
    return {re.sub(r"\.conflict-[0-9a-f]{8}", ".conflict", name): text for name, text in texts(top).items()}


@pytest.mark.parametrize("ours, theirs, after", [
    ("echo ours > f", "f", {"f": "ours\n", "f.conflict": "new"}),
    ("rm f", "f", {"f.conflict": "new"}),
    ("echo ours > tmp; mv tmp f", "f", {"f": "ours\n", "f.conflict": "new"}),
    ("echo ours > g", "g", {"f": "old", "g": "ours\n", "g.conflict": "new"}),
    ("mv f g", "g/in", {"g": "old", "g.conflict/in": "new"}),
    ("mkdir g; echo ours > g/in", "g", {"f": "old", "g/in": "ours\n", "g.conflict": "new"}),
    ("rmdir d", "d/in", {"f": "old", "d/in": "new"}),
])
def test_their_version_is_kept(start_job, home, ours, theirs, after):
    write(home, {"f": "old"})
    (home / "d").mkdir()
    job = start_job(1, "--backing", home)
    shell(job, "ls -R; cat f")
    write(home, {theirs: "new"})
    shell(job, ours)
    assert "conflict" in flush(job)
    assert unmarked(home) == after and backing(job)["conflict_count"] == 1
    assert "conflict" in job.down().stderr and "conflict" in job.log_tails()


@pytest.mark.medium
def test_a_rewrite_within_the_same_second_is_seen(start_on_pfs, pfs):
    pfs.set(seconds=1)
    job = start_on_pfs(1)
    write(job.mounts[0], {"f": "one"})
    flush(job)
    write(pfs.backing, {"f": "two"})
    write(job.mounts[0], {"f": "six"})
    flush(job)
    assert unmarked(pfs.backing) == {"f": "six", "f.conflict": "two"}


def test_a_rename_takes_their_version_along(start_job, home):
    write(home, {"f": "old"})
    job = start_job(2, "--backing", home)
    shell(job, "cat f", 1)
    write(home, {"f": "newer"})
    shell(job, "mv f g", 1)
    flush(job)
    assert texts(home) == texts(job.mounts[1]) == {"g": "newer"}


def test_a_partial_write_is_not_mixed_with_their_version(start_job, home):
    old, new = noise(3 * MIB, 1), noise(3 * MIB, 2)
    write(home, {"f": old})
    job = start_job(2, "--backing", home)
    with files.opened(job.mounts[1] / "f") as fd:
        os.pwrite(fd, b"ours", 0)
        write(home, {"f": new})
    assert "with holes" in flush(job)
    [aside] = home.glob("f.conflict-*")
    assert (home / "f").read_bytes() == new
    assert aside.read_bytes() == b"ours" + old[4:MIB] + bytes(2 * MIB)
    assert files.error_of((job.mounts[0] / "f").read_bytes) == "EIO"
    job.down()
    assert names(home) == ["f", aside.name]


def test_a_directory_that_they_removed_is_made_again_and_no_link_is_followed(start_job, home, scratch):
    (home / "a/b").mkdir(parents=True)
    (scratch / "elsewhere/b").mkdir(parents=True)
    job = start_job(1, "--backing", home)
    shell(job, "ls -R")
    shutil.rmtree(home / "a")
    (home / "a").symlink_to(scratch / "elsewhere")
    shell(job, "echo ours > a/b/f")
    assert "made again" in flush(job)
    assert (home / "a/b/f").read_text() == "ours\n" and names(scratch / "elsewhere") == ["b"]


def test_a_directory_that_both_made_is_shared(start_job, home):
    job = start_job(1, "--backing", home)
    shell(job, "ls")
    write(home, {"out/theirs": "theirs"})
    shell(job, "mkdir out; echo ours > out/ours")
    assert flush(job) == ""
    assert texts(home) == {"out/theirs": "theirs", "out/ours": "ours\n"}


def test_a_link_that_failed_halfway_is_no_change_of_theirs(start_on_pfs, pfs):
    write(pfs.backing, {"f": "old"})
    job = start_on_pfs(1)
    pfs.set(rename=errno.EDQUOT)
    shell(job, "ln f g")
    flush(job, status=1)
    pfs.clear()
    shell(job, "rm f g")
    assert flush(job) == "" and names(pfs.backing) == []
