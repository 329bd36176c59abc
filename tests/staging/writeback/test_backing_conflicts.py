"""Someone else changes the backing directory: both versions are kept, and the user is told."""

import errno
import os
import shutil

import pytest

from harness import files
from harness.backing import backing, flush, names, shell, unmarked
from harness.files import MIB, noise
from harness.staging import big, kill, temps, texts, write


@pytest.mark.parametrize("ours, theirs, after", [
    ("echo ours > f", "f", {"f": "ours\n", "f.conflict": "new"}),
    ("rm f", "f", {"f.conflict": "new"}),
    ("echo ours > tmp; mv tmp f", "f", {"f": "ours\n", "f.conflict": "new"}),
    ("echo ours > g", "g", {"f": "old", "g": "ours\n", "g.conflict": "new"}),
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


@pytest.mark.parametrize("ours, theirs, unseen, seen", [
    ("mv f g", "g/in", {"g": "old", "g.conflict/in": "new"}, {"g/f": "old", "g/in": "new"}),
    ("! mkdir g || echo ours > g/in", "g", {"f": "old", "g/in": "ours\n", "g.conflict": "new"},
     {"f": "old", "g": "new"}),
])
def test_so_is_their_name_of_another_kind(start_job, home, seen_or_not, ours, theirs, unseen, seen):
    write(home, {"f": "old"})
    job = start_job(1, "--backing", home)
    shell(job, "ls -R; cat f")
    write(home, {theirs: "new"})
    shell(job, ours)
    assert ("conflict" in flush(job)) != seen_or_not and unmarked(home) == (seen if seen_or_not else unseen)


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


def test_a_directory_that_both_made_is_shared(start_job, home, seen_or_not):
    job = start_job(1, "--backing", home)
    shell(job, "ls")
    write(home, {"out/theirs": "theirs"})
    shell(job, "mkdir -p out; echo ours > out/ours")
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


@pytest.mark.parametrize("ours, after", [
    ("echo ours >> f", {"f": "theirs\nours\n"}),
    ("printf T 1<> f", {"f": "Theirs\n"}),
    ("echo ours > f", {"f": "ours\n", "f.conflict": "theirs\n"}),
])
def test_a_file_that_was_only_listed_is_written_as_it_is_now(start_job, home, ours, after):
    write(home, {"f": "old"})
    job = start_job(2, "--backing", home)
    shell(job, "ls -l", 1)
    write(home, {"f": "theirs\n"})
    shell(job, ours, 1)
    flush(job)
    assert unmarked(home) == after and (job.mounts[0] / "f").read_text() == after["f"]


@pytest.mark.parametrize("harm", ["remove", "shorten", "shorten and resume"])
def test_a_draft_that_they_removed_or_shortened_is_named_as_a_loss(start_job, home, harm):
    job = start_job(1, "--backing", home, "--capacity", "4M")
    with files.opened(job.mounts[0] / "f") as fd:
        assert os.write(fd, big(12 * MIB)) == 12 * MIB
        flush(job)
        [draft] = temps(home)
        os.unlink(draft) if harm == "remove" else os.truncate(draft, 100)
        assert files.error_of(os.pread, fd, MIB, 0) == "EIO"
    if harm == "shorten and resume":
        kill(job, 0)
        job.up("--resume")
    assert "temporary file, which held the only copy" in flush(job, status=1)
    assert files.error_of((job.mounts[0] / "f").read_bytes) == "EIO"
    (job.mounts[0] / "f").unlink()
    assert flush(job) == "" and names(home) == []


def test_an_open_shows_the_size_of_the_version_that_is_read(start_job, home):
    write(home, {"f": "old"})
    job = start_job(2, "--backing", home)
    shell(job, "ls -l", 1)
    write(home, {"f": "much longer"})
    with files.opened(job.mounts[1] / "f", os.O_RDONLY) as fd:
        assert os.read(fd, os.fstat(fd).st_size) == b"much longer"


def test_a_mode_that_their_version_does_not_get_is_a_conflict(start_job, home, seen_or_not):
    write(home, {"f": "old"})
    job = start_job(1, "--backing", home)
    shell(job, "cat f")
    write(home, {"f": "newer"})
    shell(job, "chmod 600 f")
    assert ("keeps its own mode" in flush(job)) != seen_or_not and (job.mounts[0] / "f").read_text() == "newer"
    assert ((home / "f").stat().st_mode & 0o777 == 0o600) == seen_or_not


def test_nothing_counts_as_removed_while_the_whole_directory_is_away(start_job, home, scratch):
    write(home, {"d/f": "here", "e/gone": "x", "e/mode": "x", "e/log": "x"})
    job = start_job(1, "--backing", home, "--capacity", "4M")
    shell(job, "ls -d d; cat e/gone e/mode")
    with files.opened(job.mounts[0] / "large") as fd:
        assert os.write(fd, big(12 * MIB)) == 12 * MIB
        flush(job)
        home.rename(scratch / "away")
    try:
        assert files.error_of(os.listdir, job.mounts[0] / "d") == "EIO"
        assert files.error_of(os.stat, job.mounts[0] / "e/log") == "EIO"
        shell(job, "rm e/gone; chmod 600 e/mode")
        assert "Someone else" not in flush(job, status=1)
    finally:
        (scratch / "away").rename(home)
    assert flush(job) == "" and os.listdir(job.mounts[0] / "d") == ["f"]
    assert names(home) == ["d", "d/f", "e", "e/log", "e/mode", "large"]
    assert (home / "e/mode").stat().st_mode & 0o777 == 0o600 and (home / "large").read_bytes() == big(12 * MIB)
