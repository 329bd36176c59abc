"""What someone else does in the backing directory shows on the mount, cheaply, and never costs the job its work."""

import errno
import os
import time

import pytest

from harness import files
from harness.backing import backing, flush, names, shell, unmarked, wait_until_drained
from harness.files import MIB, noise
from harness.host import wait_until
from harness.staging import kill, texts, write

# Leases, and with them what the kernel keeps, then last half a second.
BRIEF = ("--timeout", "2")


def content(path):
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def listing(top):
    """As names(), where a directory may go while it is read."""
    return sorted(os.path.relpath(f"{path}/{name}", top) for path, dirs, rest in os.walk(top) for name in dirs + rest)


def wait_for(job, name, wanted):
    for mount in job.mounts:
        wait_until(lambda: content(mount / name) == wanted, f"{mount / name} is {wanted and wanted[:20]}")


def replace(path, data):
    write(path.parent, {"editor.swap": data})
    (path.parent / "editor.swap").rename(path)


@pytest.mark.medium
def test_a_job_is_steered_with_the_default_settings_and_leaves_no_trace(start_job, home):
    write(home, {"control": "dt = 1\n", "PAUSE": "", "system/dict": "end = 1\n"})
    job = start_job(2, "--backing", home)
    shell(job, "mkdir run", 1)
    flush(job)
    for node in (0, 1):
        shell(job, "ls -lR; cat control system/dict; test ! -e STOP; test ! -e run/STOP", node)
    write(home, {"STOP": "now\n", "run/STOP": "", "control": "dt = 2\n"})
    replace(home / "system/dict", "end = 22\n")
    (home / "PAUSE").unlink()
    for name, wanted in {"STOP": b"now\n", "run/STOP": b"", "control": b"dt = 2\n", "system/dict": b"end = 22\n",
                         "PAUSE": None}.items():
        wait_for(job, name, wanted)
    shell(job, "rm STOP run/STOP; echo 'dt = 3' > control", 1)
    assert "conflict" not in job.down().stderr
    assert texts(home) == {"control": "dt = 3\n", "system/dict": "end = 22\n"}


def test_a_listing_gains_and_loses_what_the_directory_does(start_job, home, eager):
    write(home, {"gone/deep/f": "f", "stays": "", "was_file": "x"})
    job = start_job(2, "--backing", home)
    shell(job, "ls -R; mkdir made", 1)
    flush(job)
    shell(job, f"cd {home}; rm -r gone was_file; mkdir -p made/new was_file; echo 1 > made/new/f; ln -s stays link")
    changed = {name: (home / name).stat().st_ctime_ns for name in (".", "made")}
    for mount in job.mounts:
        wait_until(lambda: listing(mount) == names(home), "the listings agree")
    assert (job.mounts[0] / "made/new/f").read_text() == "1\n" and os.readlink(job.mounts[1] / "link") == "stays"
    assert flush(job) == "" and changed == {name: (home / name).stat().st_ctime_ns for name in changed}


def test_a_descriptor_follows_an_edit_in_place_but_not_a_replacement(start_job, home, eager):
    write(home, {"edited": "one", "replaced": "one"})
    job = start_job(2, "--backing", home, *BRIEF)
    with files.opened(job.mounts[1] / "edited", os.O_RDONLY) as edited, \
            files.opened(job.mounts[1] / "replaced", os.O_RDONLY) as replaced:
        assert os.pread(edited, 9, 0) == os.pread(replaced, 9, 0) == b"one"
        write(home, {"edited": "22"})
        replace(home / "replaced", "three")
        wait_until(lambda: os.fstat(edited).st_size == 2 and os.pread(edited, 9, 0) == b"22", "the edit shows")
        wait_for(job, "replaced", b"three")
        assert os.pread(replaced, 9, 0) == b"one"
    assert flush(job) == ""


def test_the_batch_systems_output_grows_under_its_readers_and_takes_the_jobs_lines(start_job, home, eager):
    start = noise(3 * MIB + 5)
    job = start_job(2, "--backing", home, *BRIEF)
    with open(home / "slurm-1.out", "ab", buffering=0) as batch:
        batch.write(start)
        with files.opened(job.mounts[1] / "slurm-1.out", os.O_RDONLY) as fd:
            for at in range(0, 3 * MIB, MIB):
                assert os.pread(fd, MIB, at) == start[at:at + MIB]
                batch.write(b"x")
            wait_until(lambda: os.fstat(fd).st_size == len(start) + 3 and os.pread(fd, 9, len(start)) == b"xxx",
                       "the reader gets the rest")
        with open(job.mounts[0] / "slurm-1.out", "ab", buffering=0) as ours:
            ours.write(b"\nours 1\n")
            batch.write(b"theirs 1\n")
            flush(job)
            batch.write(b"theirs 2\n")
            ours.write(b"ours 2\n")
        assert flush(job) == ""
        batch.write(b"theirs 3\n")
        whole = (home / "slurm-1.out").read_bytes()
        assert whole.startswith(start + b"xxx") and names(home) == ["slurm-1.out"]
        assert sorted(whole[len(start) + 3:].split(b"\n")) == [
            b"", b"", b"ours 1", b"ours 2", b"theirs 1", b"theirs 2", b"theirs 3"]
        wait_for(job, "slurm-1.out", whole)
        assert "conflict" not in job.down().stderr
        assert os.fstat(batch.fileno()).st_nlink == 1 and names(home) == ["slurm-1.out"]


def test_what_the_job_has_not_saved_never_gives_way(start_on_pfs, pfs, eager):
    write(pfs.backing, {"changed": "old", "removed": "old", "open": "old"})
    job = start_on_pfs(2, *BRIEF)
    shell(job, "cat *")
    pfs.set(create=errno.EDQUOT, write=errno.EDQUOT)
    with open(job.mounts[1] / "open", "wb", buffering=0) as held:
        held.write(b"ours")
        shell(job, "printf ours > changed; printf ours > removed; printf ours > new", 1)
        write(pfs.backing, {"changed": "theirs", "open": "theirs", "new": "theirs", "STOP": ""})
        (pfs.backing / "removed").unlink()
        for mount in job.mounts:
            wait_until(lambda: "STOP" in os.listdir(mount), "the directory has been looked at")
            assert texts(mount) == {"changed": "ours", "removed": "ours", "open": "ours", "new": "ours", "STOP": ""}
    pfs.clear()
    flush(job)
    assert unmarked(pfs.backing) == {"removed": "ours", "STOP": "", **dict.fromkeys(["changed", "open", "new"], "ours"),
                                     **{f"{name}.conflict": "theirs" for name in ("changed", "open", "new")}}


def test_what_the_job_has_saved_is_kept_when_they_edit_or_remove_it(start_job, home, eager):
    job = start_job(2, "--backing", home, *BRIEF)
    shell(job, "printf ours > edited; printf ours > longer; printf ours > removed; touch RUNNING", 1)
    flush(job)
    write(home, {"edited": "theirs", "longer": "ours and theirs"})
    (home / "removed").unlink()
    (home / "RUNNING").unlink()
    shown = {"edited": b"theirs", "longer": b"ours and theirs", "RUNNING": None, "removed": b"ours"}
    for name, wanted in shown.items():
        wait_for(job, name, wanted)
    assert "the job's version is kept" in job.down().stderr
    assert unmarked(home) == {"edited": "theirs", "edited.conflict": "ours", "longer": "ours and theirs",
                              "removed": "ours"}


@pytest.mark.parametrize("script, shows", [("touch -d @5 f", lambda stat: stat.st_mtime == 5),
                                           ("chmod 400 f", lambda stat: stat.st_mode & 0o777 == 0o400)])
def test_the_stores_keep_a_result_of_which_they_change_only_the_attributes(start_job, home, eager, script, shows):
    job = start_job(2, "--backing", home, *BRIEF)
    shell(job, "printf ours > f", 1)
    flush(job)
    shell(job, f"cd {home}; {script}")
    wait_until(lambda: shows((job.mounts[0] / "f").stat()), "that shows")
    (home / "f").unlink()
    assert "written again" in job.down().stderr and texts(home) == {"f": "ours"}


def test_what_the_job_has_appended_to_an_uncached_file_is_kept_when_they_replace_it(start_job, home, eager):
    write(home, {"f": noise(2 * MIB)})
    job = start_job(2, "--backing", home, *BRIEF)
    shell(job, "printf ours >> f", 1)
    flush(job)
    replace(home / "f", "theirs")
    wait_until(lambda: (job.mounts[0] / "f").stat().st_size == 6, "theirs shows")
    job.down()
    [kept] = home.glob("f.conflict-*")
    assert (home / "f").read_text() == "theirs" and kept.read_bytes()[2 * MIB:] == b"ours"


@pytest.mark.medium
def test_a_purge_takes_nothing_of_the_jobs_with_it(start_job, home, eager):
    write(home, {"saved/input": "input", "open/input": "input", "scratch/input": "input", "read/input": "input"})
    job = start_job(2, "--backing", home, "--exclude", "*.tmp", *BRIEF)
    shell(job, "cat */input; mkdir -p made/sub; printf 1 > made/sub/f; printf 2 > saved/f; printf 3 > scratch/f.tmp", 1)
    flush(job)
    ours = {"made/sub/f": "1", "saved/f": "2", "open/f": "4"}
    left = sorted([*ours, "made", "made/sub", "open", "saved", "scratch", "scratch/f.tmp"])
    with open(job.mounts[1] / "open/f", "wb", buffering=0) as held:
        held.write(b"4")
        shell(job, f"cd {home}; mkdir ../trash; mv * ../trash")
        for mount in job.mounts:
            wait_until(lambda: listing(mount) == left, "the inputs have gone")
            assert texts(mount) == {**ours, "scratch/f.tmp": "3"}
    job.down()
    assert texts(home) == ours


@pytest.mark.parametrize("script, after", [
    ("printf ours > f; printf ours > new", {"f": "ours", "new": "ours", "new.conflict": "new"}),
    ("rm f new", {})])
def test_a_version_that_the_job_has_seen_but_not_read_is_kept(start_job, home, eager, script, after):
    write(home, {"f": "old"})
    job = start_job(1, "--backing", home, *BRIEF)
    shell(job, "ls; cat f")
    write(home, {"f": "theirs", "new": "new"})
    wait_until(lambda: (job.mounts[0] / "f").stat().st_size == 6 and (job.mounts[0] / "new").exists(), "they show")
    shell(job, script)
    flush(job)
    assert unmarked(home) == {"f.conflict": "theirs", **after}


@pytest.mark.parametrize("point", ["backing-before-adopting", "backing-adopted"])
def test_a_crash_while_a_name_is_taken_in_loses_neither_version(start_job, home, monkeypatch, eager, point):
    monkeypatch.setenv("STAGEFS_TEST_CRASH", point)
    job = start_job(2, "--backing", home, *BRIEF)
    monkeypatch.delenv("STAGEFS_TEST_CRASH")
    shell(job, "mkdir d; printf ours > d/f", 1)
    flush(job)
    write(home, {"d/f": "theirs"})
    wait_until(lambda: files.error_of((job.mounts[0] / "d/f").read_bytes), "node 0 has died")
    kill(job, 0, 1)
    job.up("--resume")
    flush(job)
    wait_for(job, "d/f", b"theirs")
    job.down()
    assert unmarked(home) == {"d/f": "theirs", "d/f.conflict": "ours"}


@pytest.mark.medium
def test_polling_and_reading_again_cost_little_and_idling_nothing(start_on_pfs, pfs, monkeypatch):
    monkeypatch.setenv("STAGEFS_TEST_WATCH_MS", "500")
    data = {f"data/{number}": "x" for number in range(400)}
    write(pfs.backing, {"control": "old", "unlisted/f": "", **data})
    job = start_on_pfs(2, *BRIEF)
    shell(job, "ls; cat control data/*")
    pfs.set(lookups=1, log="")
    began = time.monotonic()
    while time.monotonic() < began + 1.5:
        for mount in job.mounts:
            for name in data:
                os.stat(mount / name)
                assert not (mount / "STOP").exists() and not (mount / "unlisted/STOP").exists()
    seconds, looks = time.monotonic() - began, [entry[2] for entry in pfs.log()]
    # The kernel asks faultfs twice for each look.
    assert sum(path.startswith("/data/") for path in looks) <= 2 * (2 * 64 + 8 * seconds) < 2 * len(data) + 16 * seconds
    assert 0 < looks.count("/STOP") <= 2 * (2 + 2 * seconds) and looks.count("/unlisted/STOP") <= 2 * (5 + seconds)
    write(pfs.backing, {"control": "new"})
    mount = job.mounts[1]
    wait_until(lambda: [os.stat(mount / name) for name in data] and content(mount / "control") == b"new",
               "the control file has had its turn")
    wait_until_drained(job)

    def is_quiet():
        pfs.start_log()
        time.sleep(1.2)
        return not pfs.log()

    wait_until(is_quiet, "nothing is asked any more")
    assert backing(job)["conflict_count"] == 0
