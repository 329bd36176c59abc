"""Files that change in place in the backing directory: appends, open logs, hard links, and a colleague's files."""

import errno
import os

import pytest

from harness import files
from harness.backing import assert_current, backing, flush, names, shell, unmarked
from harness.files import MIB, noise
from harness.host import wait_until
from harness.staging import kill, texts, write

OLD = noise(5 * MIB + 77)


def append(path, data):
    with open(path, "ab") as file:
        file.write(data)


@pytest.mark.parametrize("origin", ["found", "read", "written"])
def test_appending_costs_what_was_appended(start_on_pfs, pfs, origin):
    job = start_on_pfs(2, "--layout", "stripe")
    write(job.mounts[0] if origin == "written" else pfs.backing, {"f": OLD})
    assert origin == "found" or (job.mounts[1] / "f").read_bytes() == OLD
    flush(job)
    pfs.start_log()
    before, inode, added = backing(job)["written_bytes"], (pfs.backing / "f").stat().st_ino, b""
    for number in range(4):
        append(job.mounts[number % 2] / "f", more := noise(1024 if number else MIB, number + 1))
        added += more
        assert flush(job) == ""
    assert backing(job)["written_bytes"] - before == len(added) and (pfs.backing / "f").stat().st_ino == inode
    read = sum(int(entry[-1]) for entry in pfs.log() if entry[1] == "read")
    assert read <= {"found": MIB, "read": len(OLD) + MIB, "written": 0}[origin]
    assert (pfs.backing / "f").read_bytes() == OLD + added
    assert (pfs.backing / "f").stat().st_mtime_ns == (job.mounts[0] / "f").stat().st_mtime_ns


@pytest.mark.parametrize("script", [
    "printf X 1<> f", "printf X | dd of=f bs=1 seek=5242890 conv=notrunc", "fallocate -p -o 1M -l 1M f",
    "truncate -s 2M f; truncate -s 5242957 f", "cp f g; cat g > f; rm g"])
def test_a_file_that_has_not_only_grown_is_replaced_whole(start_job, home, script):
    write(home, {"f": OLD})
    job = start_job(2, "--backing", home)
    with open(home / "f", "rb") as before:
        shell(job, f"{script}; echo more >> f", 1)
        assert flush(job) == "" and before.read() == OLD
    assert (home / "f").read_bytes() == (job.mounts[0] / "f").read_bytes() and names(home) == ["f"]


@pytest.mark.parametrize("script, on_theirs", [("printf ours > f", None), ("printf ours 1<> f", "oursrs"),
                                               ("printf our >> f; printf ours 1<> f", "oursrsour")])
def test_only_the_jobs_appends_go_after_someone_elses_part(start_job, home, seen_or_not, script, on_theirs):
    write(home, {"f": ""})
    job = start_job(2, "--backing", home)
    shell(job, "cat f", 1)
    write(home, {"f": "theirs"})
    shell(job, f"exec 3>> f; {script}", 1)
    flush(job)
    assert unmarked(home) == ({"f": on_theirs} if seen_or_not and on_theirs else {"f": "ours", "f.conflict": "theirs"})


def test_an_append_that_fails_leaves_no_part_and_holds_up_its_marker(start_on_pfs, pfs):
    write(pfs.backing, {"f": OLD})
    job = start_on_pfs(1)
    pfs.set(fsync=errno.EDQUOT)
    shell(job, "echo more >> f; touch DONE")
    assert "quota" in flush(job, status=1)
    assert (pfs.backing / "f").read_bytes() == OLD and not (pfs.backing / "DONE").exists()
    assert (job.mounts[0] / "f").read_bytes() == OLD + b"more\n"
    pfs.clear()
    assert flush(job) == "" and names(pfs.backing) == ["DONE", "f"]
    assert (pfs.backing / "f").read_bytes() == OLD + b"more\n"


@pytest.mark.parametrize("linked", [False, True])
def test_a_crash_in_mid_change_is_no_conflict_and_loses_nothing(start_job, home, scratch, monkeypatch, linked):
    write(home, {"f": OLD})
    if linked:
        os.link(home / "f", scratch / "link")
    monkeypatch.setenv("STAGEFS_TEST_CRASH", "backing-in-place:2")
    job = start_job(2, "--backing", home)
    monkeypatch.delenv("STAGEFS_TEST_CRASH")
    with open(job.mounts[1] / "f", "r+b") as file:
        file.write(start := b"new start" * linked)
        file.seek(0, os.SEEK_END)
        file.write(more := noise(3 * MIB, 1))
    flush(job, status=1)
    kill(job, 0, 1)
    job.up("--resume")
    assert flush(job) == "" and names(home) == ["f"] and (home / "f").stat().st_nlink == 1 + linked
    assert (home / "f").read_bytes() == (job.mounts[1] / "f").read_bytes() == start + OLD[len(start):] + more


def test_a_file_is_closed_to_others_before_a_secret_is_appended(start_on_pfs, pfs):
    write(pfs.backing, {"f": "public\n"})
    job = start_on_pfs(1)
    pfs.set(attributes=1, log="")
    shell(job, "chmod 400 f; chmod u+w f; echo secret >> f; chmod 400 f")
    flush(job)
    done = [entry[1] for entry in pfs.log() if entry[2] == "/f" and entry[1] in ("chmod", "write")]
    assert done[0] == "chmod" and "write" in done and (pfs.backing / "f").stat().st_mode & 0o777 == 0o400


@pytest.mark.medium
def test_logs_grow_under_their_names_unasked_and_checkpoints_do_not(start_job, home, cleanup):
    write(home, {"run.log": "last run\n", "ckpt.txt": "whole\n", "history": "earlier\n"})
    job = start_job(2, "--backing", home)
    modes = {"run.log": "wb", "history": "ab", "slow.dat": "wb", "ckpt.txt": "wb", "restart.5": "ab", "field.out": "wb"}
    held = {name: cleanup.enter_context(open(job.mounts[1] / name, mode, buffering=0)) for name, mode in modes.items()}
    held["field.out"].write(bytes(8))
    lines = []

    def grow():
        lines.append(line := b"step %d\n" % len(lines))
        for file in held.values():
            file.write(line)
        return (home / "slow.dat").exists()

    grow()
    wait_until(lambda: (home / "run.log").read_bytes() == lines[0], "the log shows")
    wait_until(lambda: flush(job) and grow(), "what grows slowly shows")
    whole = b"".join(lines)
    wait_until(lambda: [(home / name).read_bytes() for name in ("run.log", "slow.dat", "history")] == [
        whole, whole, b"earlier\n" + whole], "they have grown")
    assert (home / "ckpt.txt").read_text() == "whole\n" and (home / "run.log.prev").read_text() == "last run\n"
    assert not (home / "restart.5").exists() and not (home / "field.out").exists()
    inode = (home / "run.log").stat().st_ino
    for file in held.values():
        file.close()
    assert flush(job) == "" and (home / "run.log").stat().st_ino == inode
    assert_current(job, home)


def test_a_log_that_is_never_closed_well_keeps_the_one_before_it(start_job, home, start_agent):
    write(home, {"log": "last run\n"})
    job = start_job(1, "--backing", home)
    agent = start_agent(job.mounts[0] / "log")
    agent.do("os.ftruncate(fd, 0) or os.write(fd, b'first\\n')")
    flush(job)
    assert texts(home) == {"log": "first\n", "log.prev": "last run\n"}
    agent.do("os.write(fd, b'second\\n')")
    kill(job, 0)
    agent.kill()
    job.up("--resume")
    assert "not closed in good order" in job.down().stderr
    assert texts(home) == {"log": "first\nsecond\n", "log.prev": "last run\n"}


def test_a_log_may_be_renamed_and_rewritten_while_it_is_open(start_job, home):
    job = start_job(2, "--backing", home)
    with open(job.mounts[1] / "a.log", "wb", buffering=0) as log:
        log.write(b"first\n")
        flush(job)
        shell(job, "mv a.log b.log")
        log.write(b"second\n")
        flush(job)
        assert texts(home) == {"b.log": "first\nsecond\n"}
        log.seek(0)
        log.write(b"a heading that is longer\n")
        flush(job)
        assert (home / "b.log").read_text() == "first\nsecond\n"
    assert flush(job) == "" and texts(home) == {"b.log": "a heading that is longer\n"}


@pytest.mark.parametrize("script", [
    "echo new > f", "printf X 1<> f", "echo more >> f", "truncate -s 1500000 f", "truncate -s 9M f",
    "fallocate -p -o 1M -l 2M f; ln f g", ": > f; truncate -s 7M f; echo end >> f; chmod 444 f"])
def test_hard_links_that_the_mount_has_never_seen_stay_together(start_job, home, script):
    write(home, {"f": OLD, "elsewhere/other": ""})
    os.link(home / "f", home / "elsewhere/link")
    job = start_job(2, "--backing", home)
    shell(job, script, 1)
    assert flush(job) == "" and (home / "f").samefile(home / "elsewhere/link")
    assert set(os.listdir(home)) <= {"elsewhere", "f", "g"}
    assert (home / "f").read_bytes() == (job.mounts[0] / "f").read_bytes()
    assert (job.mounts[1] / "elsewhere/link").read_bytes() == (home / "f").read_bytes()


def test_a_copy_of_a_tree_that_was_never_listed_keeps_its_hard_links(start_job, home):
    write(home, {"tree/a/f": "f", "tree/b/g": "g"})
    os.link(home / "tree/a/f", home / "tree/b/f")
    job = start_job(1, "--backing", home)
    assert (job.mounts[0] / "tree/a/f").stat().st_nlink == 2
    shell(job, "cp -a tree copy")
    flush(job)
    assert (job.mounts[0] / "tree/a/f").stat().st_nlink == 2 and (home / "copy/a/f").samefile(home / "copy/b/f")


def test_a_whole_version_outlasts_a_job_that_is_lost_while_it_overwrites(start_job, home, scratch, monkeypatch):
    write(home, {"f": OLD})
    os.truncate(home / "f", 9 * MIB)
    os.link(home / "f", scratch / "link")
    monkeypatch.setenv("STAGEFS_TEST_CRASH", "backing-in-place:2")
    job = start_job(1, "--backing", home)
    monkeypatch.delenv("STAGEFS_TEST_CRASH")
    write(job.mounts[0], {"f": noise(4 * MIB, 1)})
    flush(job, status=1)
    kill(job, 0)
    [kept] = home.glob("f.conflict-*")
    assert kept.read_bytes() == OLD.ljust(9 * MIB, b"\0") != (home / "f").read_bytes()
    assert kept.stat().st_blocks * 512 < 7 * MIB and kept.stat().st_mode & 0o077 == 0


def test_a_half_written_file_does_not_reach_its_other_links(start_job, home, scratch):
    write(home, {"f": "whole"})
    os.link(home / "f", scratch / "link")
    job = start_job(1, "--backing", home)
    fd = os.open(job.mounts[0] / "f", os.O_WRONLY | os.O_TRUNC)
    os.write(fd, b"half")
    kill(job, 0)
    files.error_of(os.close, fd)
    job.up("--resume")
    flush(job)
    assert unmarked(home) == {"f": "half", "f.prev": "whole"} and (scratch / "link").read_text() == "whole"


@pytest.mark.root("to make another user's files")
@pytest.mark.parametrize("mode", [0o755, 0o1777])
def test_a_writable_file_in_a_colleagues_directory_drains(start_job, plain_user, mode):
    home = write(plain_user.home / "project", {"shorter": OLD, "longer": "old\n", "table": "old\n"})
    for name in names(home):
        (home / name).chmod(0o666)
    home.chmod(mode)
    job = start_job(2, "--backing", home, host=plain_user)
    shell(job, f"""exec 3> shorter; echo new >&3; {job.host.programs["stagectl"]} flush .; exec 3>&-
                   seq 400000 > longer; echo row >> table""", 1)
    assert "cannot" not in job.down().stderr
    assert texts(home) == {"shorter": "new\n", "longer": "".join(f"{n}\n" for n in range(1, 400001)),
                           "table": "old\nrow\n"}
    assert {(home / name).stat().st_uid for name in names(home)} == {0}


@pytest.mark.root("to make another user's files")
@pytest.mark.parametrize("open_above", [False, True])
def test_a_colleagues_bytes_outlast_a_crash_in_their_closed_directory(start_job, plain_user, monkeypatch, open_above):
    top = write(plain_user.home / "project", {"theirs/deep/f": OLD})
    (top / "theirs/deep/f").chmod(0o666)
    top.chmod(0o777 if open_above else 0o755)
    monkeypatch.setenv("STAGEFS_TEST_CRASH", "backing-in-place:2")
    job = start_job(1, "--backing", top, host=plain_user)
    monkeypatch.delenv("STAGEFS_TEST_CRASH")
    shell(job, "seq 600000 > theirs/deep/f")
    flush(job, status=1)
    kill(job, 0)
    [kept] = (top if open_above else plain_user.home).glob("f.conflict-*")
    assert kept.read_bytes() == OLD != (top / "theirs/deep/f").read_bytes() and kept.stat().st_mode & 0o077 == 0
    job.up("--resume")
    assert "conflict" not in job.down().stderr and not kept.exists()
    assert texts(top) == {"theirs/deep/f": "".join(f"{n}\n" for n in range(1, 600001))}


@pytest.mark.root("to make another user's files")
def test_a_file_is_not_overwritten_while_its_copy_has_no_place(start_job, plain_user):
    top = write(plain_user.home / "project", {"f": "theirs"})
    (top / "f").chmod(0o666)
    job = start_job(1, "--backing", top, host=plain_user)
    plain_user.home.chmod(0o555)
    shell(job, "printf mine > f")
    assert "Permission denied" in flush(job, status=1) and texts(top) == {"f": "theirs"}
    plain_user.home.chmod(0o755)
    assert flush(job) == "" and texts(top) == {"f": "mine"} and not list(plain_user.home.glob("f.*"))


def test_a_text_checkpoint_that_looks_like_a_log_leaves_the_older_one_alone(start_job, home, cleanup):
    older = dict.fromkeys(["fields.out", "walkers", "log_posterior.txt", "step1.dat", "t1/mesh"], "whole\n")
    write(home, older)
    job = start_job(1, "--backing", home)
    shell(job, "mkdir t2")
    held = [cleanup.enter_context(open(os.open(job.mounts[0] / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | flags),
                                       "wb", buffering=0))
            for name, flags in {"fields.out": 0, "walkers": os.O_APPEND, "log_posterior.txt": 0, "step2.dat": 0,
                                "t2/mesh": 0, "history": 0}.items()]
    wait_until(lambda: [file.write(b"row\n") for file in held] and flush(job) and (home / "history").exists(),
               "the log shows")
    assert {name: text for name, text in texts(home).items() if ".stagefs-" not in name and name != "history"} == older
