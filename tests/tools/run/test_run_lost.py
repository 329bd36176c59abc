"""`stagectl run` when a node dies or stops under it."""

import os

import pytest
from harness.runs import write_script

from harness import crowd, leftovers
from harness.host import HERE, run, stagectl
from harness.staging import texts

# Arguments: the directory of the mounts, the signal, and the node that gets it.
COMMAND = f"""
    mkdir $0/m1/safe $0/m2/lost
    echo saved > $0/m1/safe/a.h5
    echo stored > $0/m2/lost/b.h5
    kill -$1 $({HERE.programs['stagectl']} status $0/m0 | awk -v node=$2 '$1 == node {{print $4}}')"""


@pytest.fixture
def options(scratch, cleanup):
    (scratch / "store").mkdir()
    cleanup.callback(stagectl, "down", scratch / "m0", "--force", "--discard", status=None)
    return ["--nodes", 3, "--mount", scratch / "m{node}", "--store", scratch / "store", "--timeout", "2s"]


@pytest.mark.parametrize("signal", ["KILL", pytest.param("STOP", marks=pytest.mark.slow)])
def test_what_can_be_saved_is_and_the_stores_are_kept(signal, options, scratch):
    done = stagectl("run", *options, "--out", scratch / "m2/safe/*.h5", scratch / "first",
                    "--out", scratch / "m0/*/b.h5", scratch / "second", "--", "sh", "-c", COMMAND, scratch, signal, 2,
                    status=125)
    assert (scratch / "first/a.h5").read_text() == "saved\n"
    assert "cannot list" in done.stderr and "--resume" in done.stderr
    assert not leftovers.mounts(scratch) and len(os.listdir(scratch / "store")) == 3
    stagectl("up", *options, "--resume")
    assert (scratch / "m0/lost/b.h5").read_text() == "stored\n"


def test_a_pattern_in_a_lost_directory_saves_what_is_whole(options, scratch):
    command = COMMAND.replace("    kill", "    echo whole | tee $0/m1/lost/c.h5 > $0/m1/lost/c.log\n    kill")
    stagectl("run", *options, "--out", scratch / "m0/lost/*.h5", scratch / "out", "--", "sh", "-c", command, scratch,
             "KILL", 2, status=125)
    assert [(path.name, path.read_text()) for path in scratch.glob("out/**/*.*")] == [("c.h5", "whole\n")]


def test_a_pattern_in_a_split_directory_finds_the_names_of_a_lost_shard(options, scratch, monkeypatch):
    crowd.split_early(monkeypatch)
    names = [f"{number}.h5" for number in range(crowd.MANY)]
    command = COMMAND.replace("    kill", f"    cd $0/m1/safe && echo saved | tee {' '.join(names)} >log\n    kill")
    stagectl("run", *options, "--out", scratch / "m0/safe/*.h5", scratch / "out", "--", "sh", "-c", command, scratch,
             "KILL", 2, status=125)
    assert texts(scratch / "out") == dict.fromkeys(["a.h5", *names], "saved\n")
    assert [texts(path) for path in scratch.glob("stagefs-unsaved-*")] == [{"safe/log": "saved\n"}]


def test_the_patterns_that_run_makes_up_give_no_file_up(start_job, scratch):
    """As when a node that was lost at the match has returned for the stage-out that stands in for it."""
    job = start_job(1)
    for name in ("a.h5", "a.log"):
        (job.mounts[0] / name).write_text(name)
    run("env", "STAGEFS_PATTERNS_MADE_UP=1", HERE.programs["stagectl"], "out", "--include=*.h5", "--exclude=*",
        job.mounts[0], scratch / "out")
    assert "a.log" in job.stagectl("down", job.mounts[0], status=1).stderr


def test_what_a_pattern_in_a_lost_directory_misses_is_saved_too(options, scratch):
    stagectl("run", *options, "--out", scratch / "m0/*/b.h5", scratch / "out", "--", "sh", "-c", COMMAND, scratch,
             "KILL", 2, status=125)
    assert [path.read_text() for path in scratch.glob("stagefs-unsaved-*/safe/a.h5")] == ["saved\n"]


def test_a_dead_node_fails_the_run_though_all_was_saved(options, scratch):
    stagectl("run", *options, "--out", scratch / "m0/safe", scratch / "safe", "--", "sh", "-c", COMMAND, scratch,
             "KILL", 2, status=125)
    assert (scratch / "safe/a.h5").read_text() == "saved\n" and len(os.listdir(scratch / "store")) == 3


def test_patterns_match_as_in_a_shell(options, scratch):
    names = ["a1/x", "a1/.hidden", "a2/y", "b/z", "odd[1]", *(f"many/{number}" for number in range(300))]
    script = f'cd $STAGEFS_MOUNT && mkdir a1 a2 b many && touch a3 {" ".join(names)} && ln -s b latest'
    patterns = {"m0/a?/*": ["x", "y"], "m0/a*/": ["a1", "a2"], "m0/latest/*": ["z"], "m0/[b]/./z": ["z"],
                "m0/many/*": sorted(map(str, range(300)))}
    pairs = [word for number, pattern in enumerate(patterns) for word in ("--out", pattern, f"out{number}")]
    stagectl("run", *options, "--discard", *pairs, "--out", "m0/odd[1]", "odd", "--", "sh", "-fc", script, cwd=scratch)
    assert [sorted(os.listdir(scratch / f"out{number}")) for number in range(len(patterns))] == list(patterns.values())
    assert (scratch / "odd").is_file()


def test_exclude_is_ups_only_before_any_pair(options, scratch):
    stagectl("run", *options, "--exclude", "a", "--out", scratch / "m0", scratch / "out", "--exclude", "*.tmp", "--",
             "touch", scratch / "m0/a", scratch / "m0/a.tmp")
    assert os.listdir(scratch / "out") == ["a"] and not list(scratch.glob("stagefs-unsaved-*"))


def test_the_advice_comes_once_and_saves_the_rest_without_the_dead_host(scratch, cleanup):
    (scratch / "store").mkdir()
    launcher = write_script(scratch / "launch", f'#!/bin/sh\ntest -e {scratch}/dead.$1 && exit 255\nshift; exec "$@"')
    cleanup.callback(stagectl, "down", scratch / "m0", "--force", "--discard", status=None)
    said = stagectl("run", "--hosts", "a,b,c", "--launcher", f"{launcher} {{host}}", "--mount", scratch / "m{node}",
                    "--store", scratch / "store", "--timeout", "2s", "--", "sh", "-c", f"touch dead.c {COMMAND}",
                    scratch, "KILL", 2, status=125, cwd=scratch).stderr
    assert said.count("up --resume") == 1 and "once c is back" in said
    [rescue] = [line for line in said.splitlines() if line.startswith("  stagectl rescue --hosts a,b ")]
    run("sh", "-c", f"{HERE.programs['stagectl'].parent}/{rescue.strip()}", cwd=scratch, status=None)
    assert (scratch / "rescued/safe/a.h5").read_text() == "saved\n"
