"""`run` saves what its --out missed."""

import errno
import os
import re
import signal

import pytest
from harness.runs import Place, await_ranks, finish

from harness.files import snapshot
from harness.host import HERE, stagectl
from harness.staging import texts, write


@pytest.fixture
def place(scratch, cleanup):
    cleanup.callback(stagectl, "down", scratch / "bb", "--force", "--discard", status=None)
    return Place(scratch)


def inside(script):
    return ["--", "sh", "-c", f'cd "$STAGEFS_MOUNT" && {script}']


def saved_in(directory):
    [path] = directory.glob("stagefs-unsaved-*")
    assert re.fullmatch(r"stagefs-unsaved-\w{8}", path.name) and path.stat().st_mode & 0o777 == 0o700
    return path


def test_only_what_no_out_took_goes_beside_the_first_target(place):
    script = """mkdir -p res/sub other/private scratch no/files && chmod 700 other/private && mkfifo fifo &&
        for name in res/a res/a.log res/sub/b.log other/private/c other/d.tmp scratch/e second "$0"; do
            echo x >"$name"; done; touch empty; ln -s res/a link; exit 3"""
    odd = 'new\nline "$x"'
    said = place.run("--exclude", "*.tmp", "--exclude", "/scratch", "--in", place.case, place.mount / "case",
                     "--out", "bb/res", "far/away/res/", "--exclude", "*.log", "--out", "bb/second", "near",
                     *inside(script), odd, status=3).stderr
    saved = saved_in(place.directory / "far/away")
    assert sorted(snapshot(saved)) == ["empty", "link", odd, "other", "other/private", "other/private/c"]
    assert (saved / "other/private/c").read_text() == "x\n" and os.readlink(saved / "link") == "res/a"
    assert (saved / "other/private").stat().st_mode & 0o777 == 0o700
    assert "warning: 4 written files" in said and str(saved) in said and "staged out 4 files" in said
    place.assert_stopped()


def test_with_no_out_all_goes_to_where_it_started(place):
    place.run("--chdir", place.mount / "work", "--", "sh", "-c", "echo x >result; chmod 755 ..")
    assert texts(saved_in(place.directory)) == {"work/result": "x\n"}
    place.assert_stopped()


def test_a_manifests_first_stage_out_gives_the_place(place):
    (place.directory / "list").write_text("case bb/case\nbb/a results/a\n")
    place.run("--out", "--manifest", "list", *inside("touch a b"))
    assert os.listdir(saved_in(place.directory / "results")) == ["b"]


@pytest.mark.parametrize("words", [["--discard"], ["--exclude", "*"], ["--out", "bb", "all"]])
def test_nothing_is_made_without_need(place, words):
    assert "warning" not in place.run(*words, *inside("touch a")).stderr
    assert not list(place.directory.glob("stagefs-unsaved-*"))
    place.assert_stopped()


@pytest.mark.parametrize("words, status", [(["$SCRATCH/out"], 125), (["out", "--include", "{mount}/a"], 2)])
def test_what_would_be_misread_is_refused_before_the_command(place, words, status):
    place.run("--out", "bb", *(word.format(mount=place.mount) for word in words), "--", "touch", "ran", status=status)
    assert sorted(os.listdir(place.directory)) == ["case", "rank", "store"]


def test_discard_does_not_drop_what_a_stage_out_failed_for(place):
    out = f"{HERE.programs['stagectl']} out a {place.case}/input/a"
    place.run("--discard", *inside(f"touch a; {out}; true"), status=125)
    place.assert_stopped(kept=True)


def test_what_a_failed_out_was_for_is_saved_though_another_left_it_out(place):
    block = f"mkdir -p {place.directory}/logs/a.log"
    place.run("--out", "bb", "data", "--exclude", "*.log", "--out", "bb", "logs", "--exclude", "*.h5",
              *inside(f"echo x | tee a.h5 >a.log; {block}"), status=125)
    assert texts(saved_in(place.directory)) == {"a.log": "x\n"}
    place.assert_stopped(kept=True)


def test_a_transfer_that_the_command_left_running_comes_first(place):
    out = f"{HERE.programs['stagectl']} out --async --bwlimit 4M a {place.case}/a"
    place.run(*inside(f"head -c 2M /dev/urandom >a; touch b; {out}"))
    assert os.listdir(saved_in(place.directory)) == ["b"] and (place.case / "a").exists()


def test_after_a_signal_too(place):
    process = place.start("--chdir", place.mount, "--", *place.rank)
    await_ranks(place.directory, 1)
    process.send_signal(signal.SIGTERM)
    finish(process, 0)
    assert texts(saved_in(place.directory)) == {"checkpoint.0": "1\n"}


def test_if_that_fails_the_stores_are_kept_and_a_run_that_cannot_start_saves_them(place):
    (place.directory / "start").mkdir()
    said = place.run(*inside(f"echo x >a; rmdir {place.directory}/start"), cwd=place.directory / "start", status=125)
    assert "--resume" in said.stderr
    place.assert_stopped(kept=True)
    place.run("--resume", "--", "./misspelt", status=127)
    assert texts(saved_in(place.directory)) == {"a": "x\n"}
    place.assert_stopped(kept=True)


def test_what_write_back_takes_needs_no_copy(place):
    place.run("--backing", place.case, *inside("echo x >a; ln -s a link; exit 3"), status=3)
    assert (place.case / "link").read_text() == "x\n" and not list(place.directory.glob("stagefs-unsaved-*"))
    place.assert_stopped()


def test_what_write_back_fails_for_is_saved_too(place, pfs):
    write(pfs.backing, {"run/input": "x", "other/deep/input": "x"})
    pfs.set(write=errno.EDQUOT)
    said = place.run("--backing", pfs.path, "--exclude", "*.tmp", status=125,
                     *inside("cat run/input >run/result; mkdir new; echo y | tee new/a >new/a.tmp")).stderr
    assert texts(saved_in(place.directory)) == {"run/result": "x", "new/a": "y\n"} and "quota" in said
    place.assert_stopped(kept=True)
    pfs.clear()
    write(pfs.backing, {"other/deep/late": "shows, since the search has not listed its directory"})
    place.run("--resume", "--backing", pfs.path, "--exclude", "*.tmp", *inside("cat other/deep/late"))
    assert texts(pfs.backing / "run") == {"input": "x", "result": "x"}


def test_what_survives_a_lost_node_is_saved_once(scratch, cleanup):
    cleanup.callback(stagectl, "down", scratch / "m0", "--force", "--discard", status=None)
    (scratch / "store").mkdir()
    pid = f"$({HERE.programs['stagectl']} status m0 | awk '$1 == 1 {{print $4}}')"
    stagectl("run", "--nodes", 2, "--mount", scratch / "m{node}", "--store", "store", "--out", "m0/a", "a", "--", "sh",
             "-c", f"mkdir m1/lost; echo x | tee m0/a m0/b m0/lost/c >m1/d; kill -9 {pid}", cwd=scratch, status=125)
    assert texts(saved_in(scratch)) == {"b": "x\n", "lost+found/lost/c": "x\n"}


def test_a_last_copy_that_failed_is_not_owed_once_write_back_has_the_files(place, pfs):
    pfs.set(write=errno.EDQUOT)
    place.run("--backing", pfs.path, *inside("echo x >a"), cwd=pfs.path, status=125)
    pfs.clear()
    place.run("--resume", "--backing", pfs.path, "--", "true")
    assert texts(pfs.backing) == {"a": "x\n"}
    place.assert_stopped()
