"""A directory splits, or is split, while nodes die, stop or are full."""

import os
import time

import pytest

from harness import crowd, leftovers
from harness.faults import SHORT, once_back, resume
from harness.files import RENAME_EXCHANGE, error_of, opened, renameat2
from harness.host import HERE, wait_until
from harness.signals import kill, stopped
from harness.splits import count_splits, logs, make_split

FILES = [f"f{number}" for number in range(40)]
SUBDIRECTORIES = [f"s{number}" for number in range(8)]
NAMES = FILES + SUBDIRECTORIES
HOME, SHARD = 1, 2


@pytest.fixture
def ready(start_job, monkeypatch):
    """ready(*options): a job in which the next change of "d" splits it."""
    def start(*options):
        monkeypatch.setenv("STAGEFS_TEST_SPLIT", str(len(NAMES) + 1))
        job = start_job(3, *SHORT, *options)
        (job.mounts[HOME] / "d").mkdir()
        for name in FILES:
            (job.mounts[0] / "d" / name).write_text(name)
        for name in SUBDIRECTORIES:
            (job.mounts[0] / "d" / name).mkdir()
        return job

    return start


def assert_holds(job, files):
    for directory in (mount / "d" for mount in job.mounts):
        assert sorted(once_back(os.listdir, directory)) == sorted(files + SUBDIRECTORIES)
        assert [(directory / name).read_text() for name in files] == files
        wait_until(lambda: directory.stat().st_nlink == 2 + len(SUBDIRECTORIES), "all shards have been counted")


def assert_splits_and_goes(job, files):
    """Copies from an attempt that failed must not bring back a name that has been removed since."""
    for name in files[::2]:
        once_back(os.unlink, job.mounts[0] / "d" / name)
    make_split(job, job.mounts[HOME] / "d")
    assert_holds(job, files[1::2])
    HERE.run("rm", "-r", job.mounts[SHARD] / "d")
    assert not os.listdir(job.mounts[0])


def crash(job, point, victim, action):
    kill(job.pids[victim])
    resume(job, env={"STAGEFS_TEST_CRASH": point})

    def has_died():
        error_of(action)
        return not leftovers.alive(job.pids[victim])

    wait_until(has_died, "the daemon has died", 60)
    assert f"crash point {point}" in logs(job)
    kill(job.pids[victim])
    resume(job)


@pytest.mark.parametrize("point, victim", [
    pytest.param("split-recorded", HOME, marks=pytest.mark.medium),
    *(pytest.param(point, HOME, marks=pytest.mark.slow) for point in ("split-begun", "split-sent", "split-announced")),
    *(pytest.param(point, SHARD, marks=pytest.mark.slow) for point in ("split-taking", "split-taken", "split-told"))])
def test_a_crash_at_any_step_loses_nothing(ready, point, victim):
    job = ready()
    moved = [job.mounts[0] / "d" / name for name in (FILES[0], FILES[1])]
    crash(job, point, victim, lambda: renameat2(*moved, RENAME_EXCHANGE))
    if once_back(moved[0].read_text) != FILES[0]:
        renameat2(*moved, RENAME_EXCHANGE)
    assert_holds(job, FILES)
    assert_splits_and_goes(job, FILES)


@pytest.mark.slow
def test_a_removed_directory_stays_removed_if_a_shard_dies_while_it_goes(ready):
    job = ready()
    make_split(job, job.mounts[HOME] / "d")
    HERE.run("find", job.mounts[0] / "d", "-mindepth", 1, "-delete")
    with opened(job.mounts[0] / "d", os.O_RDONLY) as fd:
        crash(job, "split-dropping", SHARD, (job.mounts[HOME] / "d").rmdir)
        assert {once_back(refused_mkdir, name, fd) for name in FILES} == {"ENOENT"}


def refused_mkdir(name, fd):
    try:
        os.mkdir(name, dir_fd=fd)
    except FileNotFoundError:
        return "ENOENT"


@pytest.mark.medium
def test_a_stopped_node_only_puts_the_split_off(ready):
    job = ready()
    more = [f"more{number}" for number in range(20)]
    with stopped(job.pids[SHARD]):
        for name in more:
            (job.mounts[0] / "d" / name).write_text(name)
        assert len(os.listdir(job.mounts[0] / "d")) == len(NAMES + more) and not count_splits(job)
    assert_splits_and_goes(job, FILES + more)


@pytest.mark.slow
def test_a_lost_shard_takes_only_its_own_names_with_it(ready):
    job = ready()
    directory = job.mounts[0] / "d"
    make_split(job, job.mounts[HOME] / "d")
    for name in FILES:
        (directory / name).rename(directory / "moved")
        (directory / "moved").rename(directory / name)
    kill(job.pids[SHARD])
    errors = [error_of(os.mkdir, directory / f"new{name}") for name in FILES]
    assert set(errors) == {None, "EIO"} and error_of(os.listdir, directory) == "EIO"
    # Home may have asked the shard just before it died. If not, the links are not counted.
    assert directory.stat().st_nlink in (1, 2 + len(SUBDIRECTORIES) + errors.count(None))
    assert error_of(os.rmdir, directory) in ("EIO", "ENOTEMPTY")
    resume(job)
    once_back(os.listdir, directory)
    for path in directory.glob("new*"):
        path.rmdir()
    assert_holds(job, FILES)


@pytest.mark.medium
def test_a_shard_that_returns_to_a_restarted_home_puts_no_time_back(ready):
    job = ready()
    directory = job.mounts[0] / "d"
    make_split(job, job.mounts[HOME] / "d")
    for name in FILES:
        (directory / name).unlink()
    directory.stat()
    began_ns = time.time_ns()
    kill(job.pids[HOME])
    resume(job)
    kill(job.pids[SHARD])
    wait_until(lambda: any(not error_of(os.mknod, directory / name) for name in FILES), "a name has been made", 60)
    once_back(directory.stat)
    resume(job)
    wait_until(lambda: once_back(directory.stat).st_nlink > 1, "all shards have been counted")
    assert directory.stat().st_mtime_ns > began_ns


@pytest.mark.medium
def test_programs_find_whole_files_whose_names_a_lost_shard_had(start_job, monkeypatch):
    """No name that has gone comes back, and a name that cannot be known is not said to be missing."""
    crowd.split_early(monkeypatch)
    job = start_job(3, *SHORT)
    makers = crowd.fill(job, "d")
    tops = [mount / "d" for mount in job.mounts[:2]]
    whole = [name for name, node in makers.items() if node != SHARD and not name.startswith("single")]
    for turn in range(2):
        for number in range(crowd.MANY):
            name = f"turn{turn}.{number}"
            once_back((tops[number % 2] / f"gone{number}").write_text, name)
            once_back(os.rename, tops[0] / f"gone{number}", tops[0] / name)
            whole.append(name)
        kill(job.pids[SHARD])
        for top in tops:
            wait_until(lambda: "EIO" in {error_of(os.stat, top / f"never{n}") for n in range(crowd.MANY)},
                       "the shard is missed")
            assert [(top / name).read_text() for name in whole] == whole
            for kind in "stale", "gone":
                assert {error_of(os.stat, top / f"{kind}{n}") for n in range(crowd.MANY)} <= {"ENOENT", "EIO"}
        resume(job)
        for top in tops:
            wait_until(lambda: not any(error_of(os.stat, top / f"third{n}") for n in range(crowd.MANY)),
                       "the shard is back")
