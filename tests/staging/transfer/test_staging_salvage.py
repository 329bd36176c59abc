"""Stage-outs with nodes that are dead, stopped or cut off: all that is whole is saved, and the rest is named."""

import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
from harness import leftovers, signals
from harness.files import CHUNK, MIB, assert_same, opened
from harness.host import HERE, stagectl, wait_until
from harness.staging import PIECE, big, causes, describe, kill, stage, start, temps, texts, write

LOST = "Some or all of the file is on a node that does not answer"
LOST_DIRECTORY = "The directory is on a node that does not answer"


def make(job, things):
    """{name: node}, in order. Names that end in a slash are directories; a file holds its own name."""
    for name, node in things.items():
        if name.endswith("/"):
            (job.mounts[node] / name).mkdir()
        else:
            (job.mounts[node] / name).write_text(name)


def unnumbered(files):
    """A directory whose name is lost is called by its inode number."""
    return {"/".join("#" if part.startswith("#") else part for part in name.split("/")): text
            for name, text in files.items()}


@pytest.mark.medium
def test_what_is_whole_is_saved_and_the_rest_is_named(scratch, start_job):
    job = start_job(3)
    make(job, {"d/": 0, "d/a": 0, "d/b": 1, "d/homeless": 2, "d/gone/": 2, "d/gone/c": 1, "d/gone/unknown": 2,
               "d/gone/kept/": 0, "d/gone/kept/e": 1, "d/gone/kept/homeless2": 2, "d/gone/nameless/": 2,
               "d/gone/nameless/f": 0, "other/": 2, "other/g": 1, "d/torn": 1, "d/once": 1})
    for name in ("torn", "once"):
        with opened(job.mounts[2] / "d" / name) as fd:
            os.pwrite(fd, b"far", 3 * CHUNK)
    os.truncate(job.mounts[1] / "d/once", len("d/once"))
    target = write(scratch / "out", {"torn": "good", "homeless": "good"})
    kill(job, 2)
    result = stage("out", "--remove", job.mounts[1] / "d", target, status=1)
    assert causes(result) == {"homeless": LOST, "homeless2": LOST, "torn": LOST, "gone": LOST_DIRECTORY}
    assert unnumbered(texts(target)) == {
        "a": "d/a", "b": "d/b", "once": "d/once", "torn": "good", "homeless": "good", "lost+found/gone/c": "d/gone/c",
        "lost+found/gone/kept/e": "d/gone/kept/e", "lost+found/#/f": "d/gone/nameless/f"}
    assert (result["files"], result["salvaged"], result["failed"], result["removed"]) == (6, 3, 4, 3)
    job.up("--resume")
    assert "not staged out" in job.down(status=1).stderr
    job.up("--resume")
    stage("out", job.mounts[0] / "d", scratch / "whole")
    assert texts(scratch / "whole/gone")["kept/e"] == "d/gone/kept/e"
    job.down("--discard")


@pytest.mark.medium
def test_without_node_0(scratch, start_job):
    job = start_job(3)
    make(job, {"top": 1, "d/": 1, "d/a": 2, "d/homeless": 0, "d/gone/": 0, "d/gone/b": 2, "e/": 0, "e/c": 1})
    bb = job.mounts[2]
    kill(job, 0)
    result = stage("out", bb, scratch / "all", status=1)
    assert unnumbered(texts(scratch / "all/lost+found")) == {"top": "top", "d/a": "d/a", "d/gone/b": "d/gone/b",
                                                             "#/c": "e/c"}
    assert causes(result) == {bb.name: LOST_DIRECTORY, "homeless": LOST, "gone": LOST_DIRECTORY}
    again = stage("out", "--backup", bb, scratch / "all", status=1)
    assert (again["files"], again["unchanged"]) == (0, 4) and len(texts(scratch / "all")) == 4

    stage("out", bb / "d", scratch / "d", status=1)
    assert unnumbered(texts(scratch / "d")) == {"a": "d/a", "lost+found/gone/b": "d/gone/b", "lost+found/#/c": "e/c"}
    stage("out", bb / "e", scratch / "e", status=1)
    assert unnumbered(texts(scratch / "e")) == {"lost+found/#/c": "e/c"}
    stage("out", bb / "d/a", f"{scratch}/one/", status=1)
    stage("out", bb / "top", scratch / "one", status=1)
    assert causes(stage("out", bb / "d/typo", scratch / "one", status=1)) == {"typo": "No such file or directory"}
    assert texts(scratch / "one") == {"a": "d/a", "lost+found/top": "top"}

    number = start("out", "--exclude", "gone/", "--exclude", "c", bb, scratch / "some")
    waited = stagectl("wait", "--json", "--mount", bb, status=1)
    assert [result["id"] for result in json.loads(waited.stdout)] == [number] and "node 0 does not" in waited.stderr
    assert texts(scratch / "some/lost+found") == {"top": "top", "d/a": "d/a"}
    assert len(stage("out", "--dry-run", bb, scratch / "none", status=1)["plan"]) == 4
    assert "leave it out" in stagectl("out", "--atomic", bb, scratch / "none", status=1).stderr
    assert not texts(scratch / "none")
    assert "does not answer" in stagectl("in", scratch / "one", bb / "new", status=1).stderr

    job.up("--resume")
    assert "not staged out" in job.down(status=1).stderr
    job.up("--resume")
    stage("out", job.mounts[0], scratch / "whole")
    job.down()


def test_what_a_lost_directory_held_is_shown_to_nobody(scratch, start_job):
    job = start_job(2)
    make(job, {"d/": 0, "d/private/": 1, "d/private/secret": 0})
    (job.mounts[0] / "d/private").chmod(0o700)
    kill(job, 1)
    stage("out", job.mounts[0] / "d", scratch / "all", status=1)
    stage("out", job.mounts[0] / "d/private", scratch / "above/one", status=1)
    assert texts(scratch / "all") == {"lost+found/private/secret": "d/private/secret"}
    closed = {name: not (scratch / name).stat().st_mode & 0o077
              for name in ("all", "all/lost+found", "above", "above/one")}
    assert closed == {"all": False, "all/lost+found": True, "above": False, "above/one": True}


def test_hard_links_whose_names_are_lost(scratch, start_job):
    job = start_job(2)
    bb = job.mounts[0]
    make(job, {"d/": 0, "elsewhere/": 0, "d/gone/": 1, "d/gone/old": 0, "d/gone/shared": 0, "d/twin": 0,
               "elsewhere/x": 0, "d/gone/y": 0})
    os.link(bb / "d/gone/old", bb / "d/brief")
    os.unlink(bb / "d/brief")
    os.link(bb / "d/gone/shared", bb / "elsewhere/shared")
    os.link(bb / "d/twin", bb / "d/gone/twin")
    os.link(bb / "elsewhere/x", bb / "elsewhere/z")
    os.link(bb / "d/gone/y", bb / "d/gone/name")
    os.unlink(bb / "d/gone/name")
    make(job, {"d/gone/name": 0})
    kill(job, 1)
    stage("out", bb / "d", scratch / "out", status=1)
    assert sorted(texts(scratch / "out").values()) == [
        "d/gone/name", "d/gone/old", "d/gone/shared", "d/gone/y", "d/twin", "d/twin"]
    assert (scratch / "out/twin").samefile(scratch / "out/lost+found/gone/twin")


@pytest.mark.slow
def test_every_lost_file_is_named_and_none_is_waited_for(scratch, start_job):
    """One timeout for each would take an hour."""
    job = start_job(3, "--timeout", "3s")
    names = {f"{number:0200}" for number in range(1500)}
    make(job, {"d/": 0, "d/fine": 1, **{f"d/{name}": 2 for name in names}})
    os.kill(job.pids[2], signal.SIGSTOP)
    try:
        done = stagectl("out", "--json", job.mounts[1] / "d", scratch / "out", status=1)
    finally:
        os.kill(job.pids[2], signal.SIGCONT)
    assert set(causes(json.loads(done.stdout))) == names and done.stderr.count(LOST) == len(names)
    assert texts(scratch / "out") == {"fine": "d/fine"}
    wait_until(lambda: stagectl("out", job.mounts[1] / "d", scratch / "out", status=None).returncode == 0, "it is back")
    assert len(texts(scratch / "out")) == len(names) + 1


@pytest.mark.slow
@pytest.mark.parametrize("victim, asked, how", [(2, 1, signal.SIGKILL), (1, 1, signal.SIGKILL), (0, 1, signal.SIGKILL),
                                                (0, 0, signal.SIGKILL), (2, 1, signal.SIGSTOP), (0, 1, signal.SIGSTOP)])
def test_a_node_that_is_lost_during_the_transfer(pfs, start_job, victim, asked, how):
    job = start_job(3, "--timeout", "3s")
    living = [node for node in range(3) if node != victim]
    make(job, {"d/": living[0], "d/sub/": victim, "d/sub/own": victim, "d/mine": victim,
               **{f"d/{folder}{number}": living[number % 2] for folder in ("", "sub/") for number in range(20)}})
    write(job.mounts[living[1]], {"d/large": big(PIECE + MIB)})
    pfs.set(hang=1, log="")
    process = HERE.start(HERE.programs["stagectl"], "out", "--json", job.mounts[asked] / "d", pfs.path,
                         stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: any(entry[1] == "write" for entry in pfs.log()), "the transfer hangs")
    os.kill(job.pids[victim], how)
    try:
        wait_until(lambda: how == signal.SIGSTOP or not leftovers.alive(job.pids[victim]), "it has died")
        pfs.clear()
        output, errors = process.communicate()
        assert process.returncode == 1 and causes(json.loads(output)) == {"mine": LOST, "sub": LOST_DIRECTORY}, errors
        assert_same((pfs.backing / "large").read_bytes(), big(PIECE + MIB))
        for number in range(20):
            assert (pfs.backing / str(number)).read_text() == f"d/{number}"
            assert (pfs.backing / f"lost+found/sub/{number}").read_text() == f"d/sub/{number}"
        assert not temps(pfs.backing) and not list(pfs.backing.rglob("*.conflict-*"))
    finally:
        if how == signal.SIGSTOP:
            os.kill(job.pids[victim], signal.SIGCONT)
    if how == signal.SIGKILL:
        job.up("--resume")
    wait_until(lambda: stagectl("out", job.mounts[1] / "d", pfs.path, status=None).returncode == 0, "it is back")
    assert (pfs.backing / "mine").read_text() == "d/mine" and len(texts(pfs.backing / "sub")) == 21
    job.down()


@pytest.mark.medium
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])
def test_a_leader_that_returns_replaces_nothing_that_was_saved_meanwhile(pfs, start_job, how):
    job = start_job(3, "--timeout", "2s")
    bb = write(job.mounts[2], {"1/a": "first", "1/b": "first", "2/a": "second", "2/own": "second",
                               "3/a": "third", "3/b": "third"})
    pfs.start_and_hang("out", bb / "1", pfs.path)
    start("out", bb / "2", pfs.path)
    try:
        signals.kill(job.pids[0]) if how == signal.SIGKILL else signals.stop(job.pids[0])
        pfs.clear()
        stagectl("out", "--remove", bb / "3", pfs.path, status=None)
        assert [(pfs.backing / name).read_text() for name in "ab"] == ["third", "third"]
    finally:
        job.up("--resume") if how == signal.SIGKILL else os.kill(job.pids[0], signal.SIGCONT)
    assert "is left alone" in stagectl("wait", "--mount", job.mounts[0], status=1).stderr
    saved = texts(pfs.backing)
    assert (saved["a"], saved["b"], saved["own"]) == ("third", "third", "second")
    stage("out", bb / "2", pfs.path)
    assert (pfs.backing / "a").read_text() == "second"


@pytest.mark.medium
@pytest.mark.parametrize("deputy", ["lives", "dies"])
def test_a_leader_that_returns_keeps_what_may_have_been_saved_meanwhile(pfs, start_job, deputy):
    job = start_job(3, "--timeout", "2s")
    # The ledger has each name on one node, which may be the silent one.
    names = [f"f{number}" for number in range(12)]
    bb = write(job.mounts[2], {f"{age}/{name}": age for age in ("old", "new") for name in names})
    if deputy == "lives":
        # So the later command finds them in place, and leaves no mark on them.
        stage("out", bb / "new", pfs.path)
    pfs.start_and_hang("out", "--atomic", bb / "old", pfs.path)
    kill(job, 0)
    pfs.clear()
    stagectl("out", "--remove", bb / "new", pfs.path, status=None)
    with signals.stopped(*([job.pids[1]] if deputy == "dies" else [])):
        stagectl("up", *job.options, "--log", job.logs, "--resume", status=None)
        stagectl("wait", "--mount", job.mounts[0], status=None)
    kept = {name.partition(".")[0] for name, text in texts(pfs.backing).items() if text == "new"}
    assert kept == set(names)


def test_an_atomic_stage_out_says_when_a_node_was_lost_among_its_renames(scratch, start_job, monkeypatch):
    job = start_job(2)
    kill(job, 1)
    monkeypatch.setenv("STAGEFS_TEST_CRASH", "stage-commit")
    job.up("--resume")
    monkeypatch.delenv("STAGEFS_TEST_CRASH")
    make(job, {"d/": 0})
    for node in range(2):
        write(job.mounts[node], {f"d/{node}": big(2 * MIB)})
    said = stagectl("out", "--atomic", job.mounts[0] / "d", scratch / "out", status=1).stderr
    assert (scratch / "out/0").exists() and "mixture" in said and "no file was replaced" not in said
    job.up("--resume")
    stage("out", "--atomic", job.mounts[0] / "d", scratch / "out")


@pytest.mark.slow
def test_a_node_that_is_cut_off(scratch, make_cluster, start_job):
    cluster = make_cluster(3)
    job = start_job(cluster, "--timeout", "3s")
    bb, caller = job.mounts[0], cluster.nodes[1]
    for node, host in enumerate(cluster.nodes):
        write(host.path(bb), {f"{node}/file": str(node)})
    cluster.set_link(cluster.names[0], False)
    try:
        stage("out", bb, scratch / "out", host=caller, status=1)
    finally:
        cluster.set_link(cluster.names[0], True)
    assert texts(scratch / "out") == {"lost+found/1/file": "1", "lost+found/2/file": "2"}
    wait_until(lambda: caller.stagectl("out", bb, scratch / "whole", status=None).returncode == 0, "it is back")
    assert (scratch / "whole/0/file").read_text() == "0"
    job.down()


@pytest.mark.medium
def test_a_stage_in_uses_the_other_nodes(scratch, start_job):
    job = start_job(3)
    bb = job.mounts[0]
    wanted = describe(write(scratch / "in", {f"{number % 4}/pe{number}": big(100_000, number) for number in range(24)}))
    stage("in", "--place", "node:2", scratch / "in/0", bb / "before")
    kill(job, 2)
    result = stage("in", "--place", "cyclic", scratch / "in", bb / "d")
    assert describe(bb / "d") == wanted and "node 2" in result["warnings"][0]
    assert {node["node"] for node in result["nodes"]} == {0, 1}
    assert causes(stage("in", scratch / "in/0", bb / "before", status=1), "target") == {"before": LOST_DIRECTORY}
    assert stage("out", bb / "d", scratch / "out")["files"] == 24
    assert stage("out", bb / "d", scratch / "out")["unchanged"] == 24 and describe(scratch / "out") == wanted
    job.up("--resume")


@pytest.mark.slow
def test_files_that_were_open_when_a_node_died(scratch, start_job):
    job = start_job(2, "--timeout", "3s")
    make(job, {"d/": 0, "d/held": 0, "d/written": 0, "d/cut": 0})
    with opened(job.mounts[1] / "d/cut") as fd:
        os.pwrite(fd, b"far", 3 * CHUNK)
    os.truncate(job.mounts[0] / "d/cut", len("d/cut"))
    with opened(job.mounts[1] / "d/held") as held, opened(job.mounts[1] / "d/written") as written, \
            open(os.devnull) as nothing:
        os.pwrite(written, b"more", CHUNK)
        kill(job, 1)
        for fd in (held, written):
            os.dup2(nothing.fileno(), fd)  # closes it without reporting that the mount is dead
    with opened(job.mounts[0] / "d/cut") as fd:
        os.pwrite(fd, b"D", 0)
    assert causes(stage("out", job.mounts[0] / "d", scratch / "out", status=1)) == {"written": LOST}
    assert texts(scratch / "out") == {"held": "d/held", "cut": "D/cut"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("STAGEFS_TEST_SEEDS", 2))))
def test_any_nodes_lost_at_any_moment(scratch, start_job, seed):
    job, chance = start_job(5, "--timeout", "3s"), random.Random(seed)
    victims = chance.sample(range(5), chance.choice([1, 2]))
    directories, files, whole = {"": 0}, {}, set()
    for number in range(25):
        name, node = f"{chance.choice(list(directories))}d{number}/", chance.randrange(5)
        (job.mounts[node] / name).mkdir()
        directories[name] = node
    for number in range(120):
        name, nodes = f"{chance.choice(list(directories))}f{number}", chance.choices(range(5), k=1 + (number < 12))
        files[name] = big(CHUNK * (len(nodes) - 1) + chance.randrange(1, 50_000), number)
        for index, node in enumerate(nodes):
            with opened(job.mounts[node] / name) as fd:
                os.pwrite(fd, files[name][index * CHUNK:][:CHUNK], index * CHUNK)
        if not {nodes[0], *job.where(job.mounts[0] / name)} & set(victims):
            whole.add(Path(name).name)
    asked = chance.choice([node for node in range(5) if node not in victims])
    process = HERE.start(HERE.programs["stagectl"], "out", "--bwlimit", "20M", job.mounts[asked], scratch / "out",
                         stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    how = chance.choice([signal.SIGKILL, signal.SIGSTOP])
    try:
        for node in victims:
            time.sleep(chance.random() / 4)
            os.kill(job.pids[node], how)
        said = process.communicate()[0]
    finally:
        for node in victims if how == signal.SIGSTOP else []:
            os.kill(job.pids[node], signal.SIGCONT)
    by_name = {Path(name).name: content for name, content in files.items()}
    saved = [path for path in (scratch / "out").rglob("f*") if path.is_file()]
    assert all(path.read_bytes() == by_name[path.name] for path in saved), said
    assert whole <= {path.name for path in saved}, said
    for name in files:
        if not (scratch / "out" / name).exists() and Path(name).name not in {path.name for path in saved}:
            assert process.returncode == 1
            assert directories[name.rpartition("f")[0]] in victims or f"/{Path(name).name} to " in said, said
    if how == signal.SIGKILL:
        assert not temps(scratch / "out"), said
        job.up("--resume")
    wait_until(lambda: stagectl("out", job.mounts[0], scratch / "out", status=None).returncode == 0, "they are back")
    assert all((scratch / "out" / name).read_bytes() == content for name, content in files.items())
    assert not temps(scratch / "out")
    job.down()
