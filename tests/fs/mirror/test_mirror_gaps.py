"""After a rebuild, a file that was being written keeps what was acknowledged, and the rest gives EIO."""

import os

import pytest

from harness import lost_node
from harness.agent import Agent
from harness.backing import flush
from harness.faults import SHORT, once_back, refusal
from harness.files import MIB, assert_same, error_of, noise, opened
from harness.preload import LIBRARY
from harness.second_copy import COPIES
from harness.second_data import BLOCK, assert_data_copied, copied, copy_file
from harness.staging import causes, stage

# So that no pause of the test lets the daemon secure the file by itself.
KEEP_WRITING = """
import threading
def keep_writing(fd):
    while go_on and os.write(fd, b"m" * 100):
        time.sleep(0.02)
go_on = True
threading.excepthook = lambda error: None
os.write(fd, data)
threading.Thread(target=keep_writing, args=[fd], daemon=True).start()"""


@pytest.fixture
def writer(cleanup):
    def start(path, library=""):
        agent = Agent(env={**os.environ, "LD_PRELOAD": str(library)})
        cleanup.callback(agent.kill)
        agent.do("fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)\nNone", path=str(path))
        return agent

    return start


def read_until_error(path):
    content = b""
    with opened(path, os.O_RDONLY) as fd:
        while not (error := error_of(os.pread, fd, MIB, len(content))):
            more = os.pread(fd, MIB, len(content))
            if not more:
                break
            content += more
    return content, error


@pytest.mark.medium
def test_what_was_acknowledged_stays_and_the_rest_is_a_gap(start_job, writer):
    job = start_job(3, *COPIES, *SHORT, "--no-passthrough")
    synced, later = noise(2 * MIB + 100), noise(6 * MIB, 1)
    kept = {"plain": synced, "preloaded": synced, "foreign": synced, "new": b"", "flushed": synced}
    (job.mounts[0] / "foreign").touch()
    agents = {name: writer(job.mounts[1] / name, LIBRARY if name == "preloaded" else "") for name in kept}
    for name, agent in agents.items():
        if kept[name]:
            agent.do("os.write(fd, data)\nos.fsync(fd)", data=synced)
        if name in ("plain", "preloaded"):
            kept[name] = synced[:9] + later[:100_000] + synced[100_009:]
            agent.do("os.pwrite(fd, data, 9)", data=later[:100_000])
        if name != "flushed":
            agent.do(KEEP_WRITING, data=later)
    for node in (1, 2, 1):
        lost_node.lose(job, node)
        for agent in agents.values():
            agent.kill()
        lost_node.rebuild(job)
        for name, content in kept.items():
            got, error = once_back(read_until_error, job.mounts[node] / name)
            assert_same(got, content, name)
            size = (job.mounts[0] / name).stat().st_size
            assert (size, error) == ((len(content), None) if name == "flushed" else (len(content) + 1, "EIO")), name
    top = job.mounts[2]
    with open(top / "plain", "ab") as log:
        log.write(b"goes on")
    assert read_until_error(top / "plain") == (kept["plain"], "EIO")
    with opened(top / "plain") as fd:
        os.pwrite(fd, b"!", len(synced))
    os.truncate(top / "preloaded", len(synced))
    (top / "new").write_bytes(b"again")
    (top / "foreign").unlink()
    lost_node.settle(job)
    assert_data_copied(job)
    lost_node.lose(job, 1)
    lost_node.rebuild(job)
    assert [read_until_error(top / name) for name in ("plain", "preloaded", "new")] == [
        (kept["plain"] + b"!goes on", None), (kept["preloaded"], None), (b"again", None)]


@pytest.mark.slow
def test_out_saves_what_is_left_of_a_file_but_not_under_its_name(start_job, scratch, writer):
    def save(target, *words):
        result = stage("out", *words, top, target, status=1)
        assert {name for name, cause in causes(result).items() if "incomplete" in cause} == {*left, "new"}
        assert sorted(str(path.relative_to(target)) for path in target.rglob("*") if path.is_file()) == sorted(
            ["whole", *(f"lost+found/incomplete/{name}" for name in names.values())])
        for name, content in left.items():
            assert_same((target / "lost+found/incomplete" / names[name]).read_bytes(), content, name)
        assert (target / "lost+found").stat().st_mode & 0o77 == 0

    job = start_job(3, *COPIES, *SHORT, "--no-passthrough")
    top, data = job.mounts[0], noise(MIB + 100)
    left = {"log": b"a week", "shared": data + bytes(16 * MIB - 100) + b"by node 0",
            "rotten": bytes(BLOCK) + data[BLOCK:2 * BLOCK] + bytes(BLOCK) + data[3 * BLOCK:]}
    (top / "d").mkdir()
    for name, content in {"whole": data, "d/log": left["log"], "shared": data, "rotten": data}.items():
        (job.mounts[1] / name).write_bytes(content)
    with opened(top / "shared") as fd:
        os.pwrite(fd, b"by node 0", 17 * MIB)
    inos = {name: next(top.rglob(name)).stat().st_ino for name in left}
    names = {name: f"{name}.{ino:x}.incomplete" for name, ino in inos.items()}
    os.link(top / "d/log", top / "log")
    lost_node.settle(job)
    for name, offset in ("d/log", len(left["log"])), ("shared", len(data)), ("new", 0), ("rotten", len(data)):
        writer(job.mounts[1] / name).do("os.lseek(fd, at, os.SEEK_SET)" + KEEP_WRITING, at=offset, data=b"lost")
    rotten = copy_file(job, 1, inos["rotten"])
    lost_node.lose(job, 1)
    with opened(rotten) as fd:
        for block in (0, 2):
            os.pwrite(fd, b"rot", block * BLOCK + 9)
    for _ in range(2):
        save(scratch / "by a stand-in")
    lost_node.rebuild(job)
    assert (top / "rotten").stat().st_size == len(data) + 1
    save(scratch / "rebuilt", "--verify", "--remove")
    assert (top / "shared").exists() and not (top / "whole").exists()


def test_a_survivor_learns_that_its_writes_were_lost(start_job, writer):
    job = start_job(3, *COPIES, *SHORT, "--no-passthrough")
    path = job.mounts[0] / "f"
    path.touch()
    (job.mounts[1] / "f").write_bytes(b"closed")
    survivor = writer(path)
    survivor.do("os.lseek(fd, 0, os.SEEK_END)" + KEEP_WRITING, data=b"lost")
    lost_node.lose(job, 1)
    survivor.do("None", go_on=False)
    lost_node.rebuild(job)
    assert read_until_error(path) == (b"closed", "EIO")
    assert refusal(survivor, "os.fsync(fd)") == refusal(survivor, "os.close(fd)") == "EIO"
    assert read_until_error(path) == (b"closed", "EIO")


def test_a_wrong_sum_costs_one_block_and_a_missing_copy_one_file(start_job):
    job = start_job(3, *COPIES, *SHORT)
    content = noise(MIB + 5 * BLOCK)
    for name in ("rotten", "missing", "sound"):
        (job.mounts[1] / name).write_bytes(content)
    rotten, missing = (copy_file(job, 1, (job.mounts[1] / name).stat().st_ino) for name in ("rotten", "missing"))
    lost_node.settle(job)
    lost_node.lose(job, 1)
    with opened(rotten) as fd:
        os.pwrite(fd, b"rot", MIB + BLOCK + 9)
    missing.unlink()
    lost_node.rebuild(job)
    for mount in job.mounts[:2]:
        assert read_until_error(mount / "rotten") == (content[:MIB + BLOCK], "EIO")
        with opened(mount / "rotten", os.O_RDONLY) as fd:
            assert os.pread(fd, MIB, MIB + 2 * BLOCK) == content[MIB + 2 * BLOCK:]
        assert read_until_error(mount / "missing") == (b"", "EIO")
        assert read_until_error(mount / "sound") == (content, None)


def test_a_rebuilt_cache_takes_from_the_backing_directory_again(start_job, scratch):
    content = noise(2 * MIB + 5)
    (scratch / "dir").mkdir()
    for name in ("read", "written", "dirty"):
        (scratch / "dir" / name).write_bytes(content)
    job = start_job(3, *COPIES, *SHORT, "--backing", scratch / "dir", "--exclude", "scratch")
    top = job.mounts[1]
    for name in ("read", "written", "dirty"):
        assert_same((top / name).read_bytes(), content)
    (top / "scratch").write_bytes(content)
    with opened(top / "dirty") as fd:
        os.pwrite(fd, b"dirty", 0)
    assert copied(job, 1, (top / "dirty").stat().st_ino).content == b"dirty" + content[5:]
    lost_node.settle(job)
    lost_node.lose(job, 1)
    lost_node.rebuild(job)
    with opened(job.mounts[2] / "written") as fd:
        once_back(os.pwrite, fd, b"dirty", 0)
    for mount in job.mounts:
        for name in ("read", "scratch", "written", "dirty"):
            assert_same((mount / name).read_bytes(), content if name in ("read", "scratch") else b"dirty" + content[5:])
    assert sum(job.where(top / "read").values()) >= MIB, "it is cached again"
    flush(job)
    assert_same((scratch / "dir/written").read_bytes(), b"dirty" + content[5:])


@pytest.mark.slow
def test_a_stand_in_saves_what_only_the_backing_directory_holds(start_job, scratch):
    content = noise(3 * MIB + 5)
    wanted = {"cached": content, "small": content[:9000], "dirty": b"dirty" + content[5:], "unread": content}
    (scratch / "dir").mkdir()
    for name in wanted:
        (scratch / "dir" / name).write_bytes(content[:len(wanted[name])])
    job = start_job(3, *COPIES, *SHORT, "--backing", scratch / "dir")
    top = job.mounts[1]
    for name in ("cached", "small"):
        assert_same((top / name).read_bytes(), wanted[name])
    with opened(top / "dirty") as fd:
        os.pwrite(fd, b"dirty", 0)
    lost_node.settle(job)
    lost_node.lose(job, 1)
    stage("out", job.mounts[0], scratch / "saved")
    for name in wanted:
        assert_same((scratch / "saved" / name).read_bytes(), wanted[name], name)
    job.stagectl("flush", "--mount", job.mounts[0])
    assert_same((scratch / "dir/dirty").read_bytes(), wanted["dirty"])
