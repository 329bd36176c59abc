"""A daemon dies between two steps of an operation. After a resume the operation is all there, or not at all."""

import os

import pytest

from harness import leftovers
from harness.faults import SHORT, resume
from harness.files import CHUNK, assert_everywhere, assert_same, error_of, noise, opened, renameat2
from harness.host import wait_until
from harness.signals import kill

RENAME_EXCHANGE = 2
ALL = None
UNDECIDED = ["prepare-begun", "prepare-recorded", "change-prepared", "decide-begun"]
DECIDED = ["decide-recorded", "change-decided", "finish-begun", "finish-recorded", "change-finishing"]

# Node 0 asks, and directory dN lies at node N. So for the first, node 1 prepares and node 2 decides.
CHANGES = {
    "rename": (lambda top: os.rename(top / "d1/old", top / "d2/new"), {"d1/old": None, "d2/new": b"old"}),
    "exchange": (lambda top: renameat2(top / "d1/old", top / "d2/new", RENAME_EXCHANGE),
                 {"d1/old": b"new", "d2/new": b"old"}),
    "move": (lambda top: os.rename(top / "d1/sub", top / "d2/sub"), {"d1/sub": None, "d2/sub": "directory"}),
    "link": (lambda top: os.link(top / "d1/old", top / "d2/more"), {"d2/more": b"old"}),
    "unlink": (lambda top: os.unlink(top / "d2/new"), {"d2/new": None}),
    "mkdir": (lambda top: os.mkdir(top / "d2/made"), {"d2/made": "directory"}),
}


def cases(quick, *rows):
    return [pytest.param(*row, marks=[] if row in quick else pytest.mark.slow) for row in rows]


def crash(job, point, victim, action):
    """Arms one node and restarts only it; or arms ALL, and kills the rest after the first has crashed."""
    kill(*(job.pids if victim is ALL else [job.pids[victim]]))
    resume(job, env={"STAGEFS_TEST_CRASH": point})
    error_of(action)
    wait_until(lambda: not all(map(leftovers.alive, job.pids)), "a daemon has died")
    assert f"crash point {point}" in job.log_tails()
    kill(*(job.pids if victim is ALL else [job.pids[victim]]))
    resume(job)


def assert_tree(top, wanted):
    paths = {str(path.relative_to(top)): path for path in top.rglob("*")}
    assert {name: "directory" if path.is_dir() else path.read_bytes() for name, path in paths.items()} == wanted
    for name, path in paths.items():
        if path.is_dir():
            links = 2 + sum(child.is_dir() for child in path.iterdir())
        else:
            links = list(wanted.values()).count(wanted[name])
        assert path.stat().st_nlink == links, name


def assert_all_can_go(job):
    for path in sorted(job.mounts[1].rglob("*"), reverse=True):
        path.rmdir() if path.is_dir() else path.unlink()
    wait_until(lambda: not any(job.used_bytes()), "all space has come back")


@pytest.mark.parametrize("change, point, victim", cases(
    [("rename", "prepare-recorded", ALL), ("rename", "decide-recorded", ALL)],
    *(("rename", point, ALL) for point in UNDECIDED + DECIDED),
    *((change, point, ALL) for change in list(CHANGES)[1:] for point in ("decide-begun", "decide-recorded")),
    ("rename", "change-prepared", 0), ("rename", "change-decided", 0), ("rename", "prepare-recorded", 1),
    ("rename", "finish-begun", 1), ("move", "decide-begun", 2), ("move", "decide-recorded", 2)))
def test_a_change_of_names_is_all_or_nothing(start_job, change, point, victim):
    job = start_job(3, *SHORT)
    for node in (1, 2):
        (job.mounts[node] / f"d{node}").mkdir()
    (job.mounts[1] / "d1/old").write_text("old")
    (job.mounts[1] / "d1/sub").mkdir()
    (job.mounts[0] / "d2/new").write_text("new")
    tree = {"d1": "directory", "d2": "directory", "d1/sub": "directory", "d1/old": b"old", "d2/new": b"new"}
    action, effect = CHANGES[change]
    crash(job, point, victim, lambda: action(job.mounts[0]))
    if point in DECIDED:
        tree = {name: what for name, what in {**tree, **effect}.items() if what}
    for mount in job.mounts:
        assert_tree(mount, tree)
    assert_all_can_go(job)


def write(path, data, offset):
    with opened(path) as fd:
        os.pwrite(fd, data, offset)


@pytest.mark.parametrize("point, victim", cases(
    [], ("claim-begun", ALL), ("claim-recorded", ALL), ("claim-recorded", 0)))
def test_a_claim_that_was_cut_short_leaves_a_hole(start_job, point, victim):
    job = start_job(2, *SHORT)
    (job.mounts[0] / "f").write_text("kept")
    crash(job, point, victim, lambda: write(job.mounts[1] / "f", b"never", 2 * CHUNK))
    assert_everywhere(job.mounts, "f", b"kept")
    write(job.mounts[0] / "f", b"!", 2 * CHUNK + 9)
    assert_everywhere(job.mounts, "f", b"kept".ljust(2 * CHUNK + 9, b"\0") + b"!")
    assert_all_can_go(job)


@pytest.mark.parametrize("point, victim", cases(
    [("truncate-recorded", ALL)], ("truncate-begun", ALL), ("truncate-recorded", ALL), ("truncate-cut", ALL),
    ("truncate-unmapped", ALL), ("truncate-recorded", 0)))
def test_a_truncation_is_all_or_nothing(start_job, point, victim):
    job = start_job(3, *SHORT, "--layout", "stripe")
    data = noise(4 * CHUNK)
    (job.mounts[0] / "f").write_bytes(data)
    crash(job, point, victim, lambda: os.truncate(job.mounts[1] / "f", CHUNK + 7))
    data = data if point == "truncate-begun" else data[:CHUNK + 7]
    assert_everywhere(job.mounts, "f", data)
    os.truncate(job.mounts[2] / "f", 5 * CHUNK)
    assert_everywhere(job.mounts, "f", data.ljust(5 * CHUNK, b"\0"))
    assert_all_can_go(job)


@pytest.mark.slow
@pytest.mark.parametrize("point", ["spill-begun", "spill-fenced", "spill-copied", "spill-recorded"])
def test_a_chunk_that_was_moving_keeps_its_bytes(start_job, point):
    job = start_job(2, *SHORT, "--capacity", "4M")
    data = noise(CHUNK // 4)
    (job.mounts[0] / "f").write_bytes(data)
    (job.mounts[0] / "filler").touch()
    for chunk in range(4):
        write(job.mounts[0] / "filler", noise(CHUNK * 7 // 8), chunk * CHUNK)
    crash(job, point, ALL, lambda: write(job.mounts[0] / "f", noise(CHUNK // 2, 1), len(data)))
    assert_everywhere(job.mounts, "f", data)
    write(job.mounts[0] / "f", data * 3, len(data))
    assert_same((job.mounts[1] / "f").read_bytes(), data * 4)
    assert_all_can_go(job)


@pytest.mark.slow
@pytest.mark.parametrize("point", ["purge-deleted", "purge-dropped"])
def test_a_purge_that_was_cut_short_is_completed(start_job, point):
    job = start_job(3, *SHORT, "--layout", "stripe")
    (job.mounts[0] / "f").write_bytes(noise(3 * CHUNK))
    crash(job, point, ALL, (job.mounts[1] / "f").unlink)
    assert not os.listdir(job.mounts[2])
    assert_all_can_go(job)


@pytest.mark.slow
def test_what_only_a_dead_decider_knows_is_not_guessed(start_job):
    job = start_job(2, *SHORT)
    (job.mounts[1] / "d").mkdir()
    for name in ("linked", "moved", "other"):
        (job.mounts[0] / name).write_text(name)
    os.link(job.mounts[0] / "linked", job.mounts[0] / "d/link")
    kill(job.pids[1])
    resume(job, env={"STAGEFS_TEST_CRASH": "decide-recorded"})
    with opened(job.mounts[0] / "linked") as fd:
        assert error_of(os.rename, job.mounts[0] / "moved", job.mounts[0] / "d/link") == "EIO"
        wait_until(lambda: error_of(os.fstat, fd) == "EIO", "the link count is in doubt")
        wait_until(lambda: error_of(os.stat, job.mounts[0] / "moved") == "EIO", "the kernel has let go of the name")
        assert os.pread(fd, 9, 0) == b"linked"
    assert {"linked", "other"} < set(os.listdir(job.mounts[0]))
    (job.mounts[0] / "other").unlink()
    kill(job.pids[1])
    resume(job)
    assert_tree(job.mounts[0], {"d": "directory", "d/link": b"moved", "linked": b"linked"})
