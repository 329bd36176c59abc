"""`stagectl run --every`: closed files leave while the command runs, and the end is as if they had not."""

import errno
import itertools
import json
import os
import re
import shutil
import time
from contextlib import closing, suppress

import pytest

from harness import leftovers, signals
from harness.agent import Agent
from harness.host import HERE, run, stagectl, wait_until
from harness.job import Job
from harness.runs import Passes
from harness.staging import PIECE, FaultFs, big, describe, kept, temps, texts, write


class Run:
    """`work` on the mount is staged in from `case`, and out again. The test itself stands in for the command."""

    def __init__(self, directory, cleanup):
        self.job, self.cleanup, self.ticks = Job(directory / "job", 2), cleanup, itertools.count()
        self.directory, self.case, self.log = directory, directory / "case", directory / "run.log"
        self.work, self.other = (mount / "work" for mount in self.job.mounts)
        self.case.mkdir()

    def start(self, *options, out=None, every="50ms", patience=3600, crash=None):
        """`patience` is how many seconds a pass waits for what may be a log."""
        self.every = every
        env = {**os.environ, "STAGEFS_TEST_PATIENCE_MS": str(int(patience * 1000))}
        env.update({"STAGEFS_TEST_CRASH": crash} if crash else {})
        words = [*self.job.options, "--log", self.job.logs, "--timeout", "5s", "--in", self.case, self.work,
                 "--out", *(out or [self.work, self.case]), "--every", every, *options,
                 "--out", self.job.mounts[0] / "ticks", self.directory / "ticks", "--every", every]
        self.cleanup.callback(self.job.destroy)
        with self.log.open("w") as log:
            self.command = Agent(map(str, [HERE.programs["stagectl"], "run", *words, "--"]), stderr=log,
                                 cwd=self.directory, env=env)
        self.cleanup.callback(self.command.kill)
        self.command.do("0")
        self.job.pids = [node["pid"] for node in self.job.status()["nodes"]]
        (self.job.mounts[0] / "ticks").mkdir()
        return self

    def passes(self, count=1):
        """Returns after so many passes that have seen all that was done so far. The pairs take turns."""
        for _ in range(count if self.every != "never" else 0):
            tick = f"ticks/{next(self.ticks)}"
            (self.job.mounts[0] / tick).write_text("tick")
            wait_until((self.directory / tick).exists, f"a pass has run\n{self.log.read_text()}")

    def arrives(self, name):
        wait_until((self.case / name).exists, f"{name} has arrived")

    def passes_after(self, seconds):
        """The same, for a pass that finds all of it so old."""
        time.sleep(seconds)
        self.passes()

    def hold(self, name, text="half", mode="w"):
        self.command.do("globals()[name] = open(name, mode)\n(globals()[name].write(text), globals()[name].flush())",
                        name=str(self.work / name), text=text, mode=mode)

    def close(self, name):
        self.command.do("globals()[name].close()", name=str(self.work / name))

    def end(self, status=0, expected=None):
        """A status other than 0 leaves the files that are held torn."""
        self.command.begin("os._exit(status)", status=status)
        assert self.command.process.wait(60) == (status if expected is None else expected), self.log.read_text()
        assert not leftovers.mounts(self.job.directory)
        return self.log.read_text()

    def shown(self):
        while True:
            with suppress(FileNotFoundError):
                return {name: text for name, text in texts(self.case).items() if ".stagefs-" not in name}


@pytest.fixture
def job(scratch, cleanup):
    return Run(scratch, cleanup)


def outcome(directory, cleanup, every, options, status):
    directory.mkdir()
    job = Run(directory, cleanup)
    work, case = job.work, job.case
    write(case, dict.fromkeys(["kept", "rewritten", "removed", "both", "moved", "twice", "twice.prev"], "input"))
    (case / "both").chmod(0o640)
    job.start(*options, every=every)
    write(case, dict.fromkeys(["foreign", "foreign-both", "equal"], "a colleague's"))

    write(work, dict.fromkeys(["rewritten", "both", "twice", "foreign", "foreign-both", "new", "passing", "draft",
                               "to-dir", "to-file/x", "old/step/x", "private", "closed"], "first"))
    write(job.other, {"equal": "a colleague's", "scratch": "first"})
    (work / "private").chmod(0o600)
    (work / "removed").unlink()
    (work / "moved").rename(work / "arrived")
    (work / "link").symlink_to("new")
    os.link(work / "new", work / "twin")
    if every != "never":
        job.arrives("old/step/x")
        job.passes()
        assert job.shown()["rewritten"] == job.shown()["foreign"] == "first"

    run("rm", "-r", "both", "foreign-both", "passing", "to-dir", "to-file", "old", "private", cwd=work)
    write(work, dict.fromkeys(["twice", "foreign", "to-file", "private"], "second"))
    (work / "closed").chmod(0o600)
    (work / "draft").rename(work / "final")
    job.passes()

    write(work, {"twice": "the third", "to-dir/x": "the third"})
    (work / "scratch").rename(job.job.mounts[0] / "scratch")
    job.end(status)
    found = {re.sub(r"-[0-9a-f]{8}$", "", name): {**entry, "mtime": None, "same as": entry["same as"].split(".")[0]}
             for name, entry in describe(case).items()}
    assert len(found) == len(describe(case))
    return found, [texts(path) for path in directory.glob("stagefs-unsaved-*")]


@pytest.mark.medium
@pytest.mark.parametrize("options, status", [([], 0), ([], 3), (["--backup", "--remove"], 0),
                                             (["--overwrite", "--delete"], 0)], ids=str)
def test_the_end_is_what_it_is_without_early_passes(scratch, cleanup, options, status):
    early, late = (outcome(scratch / every, cleanup, every, options, status) for every in ("50ms", "never"))
    assert early == late and late[1] == [{"scratch": "first"}]


def test_closed_files_outlive_their_node_and_open_ones_wait(job):
    write(job.case, {"restart": "input"})
    job.start()
    job.hold("log")
    (job.other / "big").write_bytes(content := big(PIECE + 1))
    write(job.other, {"restart": "newer"})
    job.passes()
    assert (job.case / "restart").read_text() == "newer"
    assert not (job.case / "log").exists() and not job.job.status()["transfers"]
    assert json.loads(stagectl("report", job.work, "--json").stdout)["transfers"]["count"] == 1
    signals.kill(job.job.pids[1])
    job.end(1, expected=125)
    assert (job.case / "big").read_bytes() == content
    assert [(job.case / name).read_text() for name in ("restart", "restart.prev")] == ["newer", "input"]


@pytest.mark.medium
def test_an_old_checkpoint_goes_only_after_the_next_is_whole(job):
    job.start()
    job.hold("log")
    write(job.work, {"old": "whole"})
    job.passes()
    (job.work / "old").unlink()
    job.passes(2)
    job.hold("new")
    write(job.work, {"history": "later"})
    job.passes(2)
    assert job.shown() == {"old": "whole", "history": "later"}
    job.close("new")
    job.passes()
    assert job.shown() == {"new": "half", "history": "later"}

    job.hold("newest")
    (job.work / "new").unlink()
    assert "stay at the target" in job.end(1)
    assert texts(job.case) == {"new": "half", "newest": "half", "history": "later", "log": "half"}


@pytest.mark.parametrize("closes", [False, True], ids=["torn", "cut short"])
def test_a_failure_keeps_the_last_whole_version_and_the_original(job, closes):
    write(job.case, {"restart": "input"})
    job.start()
    write(job.work, {"restart": "the last whole one"})
    job.passes()
    Passes(job.command.process.pid)
    job.hold("restart")
    if closes:
        job.close("restart")
    job.end(1)
    assert kept(job.case) == {"restart": "half", "restart.prev": "the last whole one", "restart.conflict": {"input"}}


def test_a_torn_checkpoint_leaves_all_of_the_one_before(job):
    job.start()
    write(job.work, {"rank0": "step 1", "rank1": "step 1"})
    job.passes()
    job.hold("rank1")
    write(job.work, {"rank0": "step 2"})
    job.end(1)
    assert texts(job.case) == {"rank0": "step 2", "rank1": "half", "rank0.prev": "step 1", "rank1.prev": "step 1"}


@pytest.mark.parametrize("options", [[], ["--restarts", 1, "--copies", 1]], ids=str)
def test_what_is_left_after_a_loss_leaves_during_the_grace(job, options):
    job.start("--grace", "1h", *options, out=[job.job.mounts[0] / "own", job.case / "own"], every="1h")
    (job.job.mounts[0] / "own").mkdir()
    write(job.job.mounts[1] / "own", {"lost": "lost"})
    write(job.job.mounts[0] / "own", {"whole": "whole"})
    wait_until(lambda: time.time() > (job.job.mounts[0] / "own/whole").stat().st_ctime + 0.3, "it has been at rest")
    signals.kill(job.job.pids[1])
    job.arrives("own/whole")
    if options:
        job.command.process.terminate()
        assert job.command.process.wait(60) == 125
        return
    assert "--every" not in job.end(1, expected=125)


@pytest.mark.medium
def test_a_checkpoint_that_is_being_written_does_not_show(job):
    write(job.case, dict.fromkeys(["in place/mesh", "in place/state"], "input"))
    job.start()
    (job.work / "step").mkdir()
    held = ["step/particles", "rank1", "in place/state"]
    for name in held:
        job.hold(name)
    write(job.work, dict.fromkeys(["rank0", "step/fields", "in place/mesh", "latest"], "half"))
    job.passes()
    assert os.listdir(job.case) == ["in place"] and set(job.shown().values()) == {"input"}
    for name in held:
        job.close(name)
    wait_until(lambda: list(job.shown().values()) == ["half"] * 7, "all has arrived")
    job.end()
    assert not temps(job.case)


@pytest.mark.medium
def test_a_slow_checkpoint_does_not_show_but_a_log_hides_nothing(job):
    write(job.case, dict.fromkeys(["rank0", "rank1"], "input"))
    job.start(patience=2)
    passes = Passes(job.command.process.pid)
    write(job.work, dict.fromkeys(["step1/fields", "large/fields", "rank0", "results/first", "run1/first"], "half"))
    held = ["step1/particles", "large/particles", "rank1"]
    for name in [*held, "results/log", "run1/log"]:
        job.hold(name)
    os.truncate(job.work / "large/particles", 1 << 20)
    passes.resume()
    job.passes_after(2)
    job.arrives("results/first")
    write(job.work, {"run1/later": "half"})
    job.arrives("run1/later")
    assert job.shown() == {"rank0": "input", "rank1": "input",
                           **dict.fromkeys(["results/first", "run1/first", "run1/later"], "half")}
    for name in held:
        job.close(name)
    for name in "step1", "large":
        job.arrives(name)
        assert sorted(os.listdir(job.case / name)) == ["fields", "particles"]
    job.end()


@pytest.mark.medium
def test_a_pause_ends_no_checkpoint(job):
    write(job.case, dict.fromkeys(["step1/a", "step1/b", "step1/c"], "input"))
    job.start()
    write(job.work, {"restart": "the last whole one"})
    job.passes()
    write(job.work, {"step2/a": "new"})
    job.passes_after(1)
    assert not (job.case / "step2").exists()
    write(job.work, {"step2/b": "new", "latest": "step2", "restart": ""})
    job.arrives("latest")
    job.passes()
    assert len(os.listdir(job.case / "step2")) == 2 and job.shown()["restart"] == "the last whole one"
    job.end()
    assert (job.case / "restart").read_text() == ""


@pytest.mark.medium
def test_a_pause_ends_no_first_checkpoint_and_a_later_one_need_not_wait(job):
    job.start()
    write(job.work, {"first/step1/a": "new", "first/step1/b": "new"})
    write(job.work, {"ckpt/mesh": "new"})
    job.arrives("first/step1")
    write(job.work, {"first/step2/fields/a": "new"})
    job.passes_after(1)
    assert not (job.case / "ckpt").exists() and not (job.case / "first/step2").exists()
    write(job.work, {"ckpt/state": "new", "first/step2/fields/b": "new"})
    job.arrives("first/step2")
    assert sorted(os.listdir(job.case / "first/step2/fields")) == ["a", "b"] and not (job.case / "ckpt").exists()
    job.end()


def test_a_torn_checkpoint_holds_no_later_one_back(job):
    job.start()
    run("sh", "-c", "exec >step1; echo half; kill -9 $$", cwd=job.work, status=-9)
    write(job.work, {"step2": "whole"})
    job.arrives("step2")
    assert job.shown() == {"step2": "whole"}
    job.end()


@pytest.mark.parametrize("successor, stays", [(None, True), ("cut", True), ("no less whole", False)])
def test_a_failure_leaves_a_removed_checkpoint_that_nothing_replaces(job, successor, stays):
    write(job.case, {"step0": "input"})
    job.start("--delete")
    write(job.work, {"step1": "whole"})
    job.passes()
    Passes(job.command.process.pid)
    run("rm", "step0", "step1", cwd=job.work)
    write(job.work, {"step2": successor} if successor else {})
    assert job.end(1).count("stay at the target") == 2 * stays
    assert (job.case / "step0").exists() == (job.case / "step1").exists() == stays


def test_a_stage_out_that_fails_leaves_the_early_copies_and_says_so(job):
    job.start()
    write(job.work, {"step1": "whole"})
    job.passes()
    Passes(job.command.process.pid)
    (job.case / "step2").mkdir()
    (job.work / "step1").rename(job.work / "step2")
    assert f"while the command ran; the first is {job.case}/step1" in job.end(expected=125)
    assert texts(job.case) == {"step1": "whole"}


@pytest.fixture
def pfs(scratch):
    with closing(FaultFs(scratch / "faults")) as made:
        yield made


@pytest.mark.medium
def test_markers_follow_their_data_and_trouble_is_told_once(pfs, job):
    job.start(out=[job.work, pfs.path])
    pfs.set(write=errno.EDQUOT)
    write(job.other, {"step/data": "data"})
    write(job.work, {"flat": "data", "step/DONE": "", "DONE": ""})
    wait_until(lambda: job.log.read_text().count("Disk quota exceeded") == 2, "the failures are told")
    job.passes(2)
    assert not [name for name in os.listdir(pfs.backing) if not name.startswith(".stagefs-")]
    pfs.start_log()
    (pfs.control / "write").unlink()
    wait_until((pfs.backing / "DONE").exists, "the marker has arrived")
    renamed = [os.path.basename(line[-1]) for line in pfs.log() if line[1] == "rename"]
    assert renamed == ["data", "DONE", "step", "flat", "DONE"]

    job.passes()
    pfs.set(log="", attributes=1)
    job.passes()
    assert pfs.log() == []
    pfs.clear()
    assert job.end().count("Disk quota exceeded") == 2
    assert "quota" not in job.job.log_tails() and not temps(pfs.backing)


def test_patterns_and_manifests_may_change_their_minds(job):
    manifest, target = job.directory / "manifest", job.directory / "listed"
    job.start("--out", "--manifest", manifest, "--every", "50ms", out=[job.work / "*.h5", job.case])
    job.passes()
    write(job.work, {"a.h5": "a", "b.h5": "b", "c": "c", "d": "d"})
    manifest.write_text(f"{job.work}/c {target}/c\n{job.work}/d {target}/d\n{job.work}/later {target}/later\n")
    job.passes()
    assert texts(job.case) == {"a.h5": "a", "b.h5": "b"} and texts(target) == {"c": "c", "d": "d"}
    (job.work / "a.h5").unlink()
    (job.directory / "draft").write_text(f"{job.work}/d {target}/d\n")
    shutil.move(job.directory / "draft", manifest)
    assert "--every" not in job.end()
    assert texts(job.case) == {"b.h5": "b"} and texts(target) == {"d": "d"}
    assert [texts(path) for path in job.directory.glob("stagefs-unsaved-*")] == [{"work/c": "c"}]


def test_what_someone_has_changed_or_the_job_has_staged_out_stays(job):
    job.start()
    write(job.work, dict.fromkeys(["edited", "asked for"], "first"))
    job.passes()
    write(job.case, {"edited": "a colleague's"})
    stagectl("out", "--remove", job.work / "asked for", job.case)
    (job.work / "edited").unlink()
    job.end()
    assert texts(job.case) == {"edited": "a colleague's", "asked for": "first"}


def test_a_pass_that_is_killed_among_its_renames_loses_nothing(job):
    write(job.case, {"restart": "input"})
    job.start(crash="early-renamed")
    write(job.work, {"restart": "newer"})
    wait_until(lambda: not leftovers.alive(job.job.pids[0]), "node 0 has died")
    assert ".stagefs-*.kept" in job.end(expected=125)
    assert {"input", "newer"} <= set(texts(job.case).values())
    job.job.up("--resume")
    stagectl("out", job.work, job.case)
    assert (job.case / "restart").read_text() == "newer" and not temps(job.case)


@pytest.mark.parametrize("line, cause", [
    ("--every 1m --out m/a b", "goes after the --out"), ("--in a m/b --every 1m", "goes after the --out"),
    ("--out m/a b --every 0", "above 0"), ("--out m/a b --every often", "or never"),
    ("--in a m/b --delete", "deletes nothing"),
])
def test_bad_words(scratch, line, cause):
    assert cause in stagectl("run", "--mount", "m", *line.split(), "--", "true", cwd=scratch, status=2).stderr
