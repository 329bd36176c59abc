"""What users type with a shell's or rsync's habits is understood or refused."""

import os

import pytest
from harness.staging import texts, write

from harness.host import stagectl
from harness.job import Job


@pytest.fixture(scope="module")
def top(pytestconfig, nothing_left_behind):
    job = Job(pytestconfig.run_root / "habits", 1)
    try:
        yield write(job.up().mounts[0], {"a.h5": "a", "b.nc": "b", "c.log": "c", "Main$Inner.class": "d"})
    finally:
        job.close()


@pytest.mark.parametrize("target, cause", [
    ("$SCRATCH/e", "variable"), ("out/${USER}/e", "variable"), ("run_$SLURM_JOB_ID", "variable"),
    ("$(pwd)/e", "variable"), ("`pwd`/e", "variable"), ("~/e", "'~'"), ("~me/e", "'~'"), ("host:/e", "host"),
    ("host:e", "host"), ("node17:e/f", "host"), ("login:2024", "host"),
    ("me@host:e", "host"), ("out/*", "wildcard"), ("out-{job}/e", "braces"), ("'out/e'", "quotes"),
    ("\u201cout/e\u201d", "quotes"), ("#results", "comment"), ("out/e;", "separator"), ("out/e\\", "backslash"),
    ('"out/e "', "blank"), ("out/e\u00a0", "invisible")])
def test_a_manifests_target_is_refused(top, scratch, target, cause):
    lines = f"{top}/b.nc fine\n{top}/a.h5 {target}\n"
    said = stagectl("out", "--manifest", "-", input=lines, cwd=scratch, status=1).stderr
    assert "line 2" in said and cause in said and not os.listdir(scratch)


@pytest.mark.parametrize("source, cause", [("*.h5", "wildcard"), ("{a.h5,b.nc}", "braces"), ("a.h5,", "separator")])
def test_a_manifests_source_is_refused(top, scratch, source, cause):
    assert cause in stagectl("out", "--manifest", "-", input=f"{top}/{source} out/\n", cwd=scratch, status=1).stderr


@pytest.mark.parametrize("target, cause", [("$SCRATCH/e", "variable"), ("out/${USER}", "variable"), ("~/e", "'~'"),
                                           ("run_$SLURM_JOB_ID", "variable"), ("run_${n}/e", "variable"),
                                           ("login:e", "host"), ("login:/e", "host"), ("out\r", "carriage return")])
def test_a_target_that_the_shell_has_not_expanded_is_refused(top, scratch, target, cause):
    assert cause in stagectl("out", top, target, cwd=scratch, status=1).stderr
    assert cause in stagectl("up", "--mount", target, cwd=scratch, status=1).stderr
    assert not os.listdir(scratch)


def test_such_names_pass_if_they_exist_or_are_the_sources_own(top, scratch):
    (scratch / "$DIR").mkdir()
    stagectl("out", "--manifest", "-", input=f"{top}/a.h5 $DIR/a\n{top}/Main$Inner.class new/Main$Inner.class\n",
             cwd=scratch)
    stagectl("out", top / "b.nc", "it's *{a,b}$x", cwd=scratch)
    assert texts(scratch) == {"$DIR/a": "a", "new/Main$Inner.class": "d", "it's *{a,b}$x": "b"}


@pytest.mark.parametrize("target", ["run-2024-05-01T10:30:00", "./host:e"])
def test_a_colon_that_follows_no_host_passes(top, scratch, target):
    stagectl("out", top / "a.h5", target, cwd=scratch)
    assert (scratch / target).read_text() == "a"


@pytest.mark.parametrize("text", ["", "\n", "# nothing yet\r\n", "\ufeff"])
def test_an_empty_manifest_is_no_stage_out(top, text):
    assert "names no files" in stagectl("out", "--manifest", "-", input=text, status=1).stderr
    assert "names no files" in stagectl("in", "--manifest", "-", input=text).stderr


@pytest.mark.parametrize("words", [
    ["--include", "+ *.h5", "--exclude", "+ *.nc", "--include", "- *"],
    ["--exclude", "- *.log", "--exclude", "Main[$]*", "--exclude", "lr=0.1,a.b=[|]", "--exclude", ".*.swp"]])
def test_rsyncs_signs_decide(top, scratch, words):
    stagectl("out", *words, top, scratch)
    assert sorted(os.listdir(scratch)) == ["a.h5", "b.nc"]


@pytest.mark.parametrize("pattern, cause", [
    ("*.{nc,h5}", "braces"), ("'*.nc'", "quotes"), ('"*.nc"', "quotes"), ("./b.nc", "top"), ("~/b.nc", "top"),
    ("$NAME.nc", "variable"), ("*.nc ", "blank"), ("+  *.nc", "blank"), ("*.nc\r", "carriage return"),
    ("!*.nc", "negates"), ("*.nc,*.log", "several"), ("*.nc *.log", "several"), ("+ ", "empty"),
    ("b.nc,c.log", "several"), ("b.nc c.log", "several"), ("b.nc|c.log", "several"), ("*.@(nc|log)", "several"),
    (r".*\.nc$", "regular"), ("^b", "regular"), (r".*\.nc", "regular")])
def test_a_pattern_that_would_miss_its_files_is_refused(top, scratch, pattern, cause):
    words = ["--include", "a.h5", "--include", pattern, "--exclude", "*"]
    assert cause in stagectl("out", *words, top, scratch, status=2).stderr
    assert cause in stagectl("up", "--mount", scratch / "m", "--exclude", pattern, status=2).stderr
    assert not os.listdir(scratch)


def test_a_pattern_with_the_mount_point_is_refused(top, scratch):
    words = ["--include", "a.h5", "--include", top / "b.nc", "--exclude", "*"]
    assert "mount point" in stagectl("out", *words, top, scratch, status=1).stderr
