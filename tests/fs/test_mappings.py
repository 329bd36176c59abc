"""Shared mappings on several nodes lose no byte; and as shared memory, they serve one node at a time."""

import mmap
import os
import sqlite3
from contextlib import closing

import pytest

from harness import leftovers
from harness.agent import may_see_calls
from harness.files import KIB, MIB, assert_everywhere, assert_same, error_of, meanwhile, noise, opened, together

PAIRS = pytest.mark.parametrize("first, second", [(0, 1), (1, 0), (1, 2)])


@pytest.fixture
def mapper(start_agent):
    """mapper(path): an Agent that has read all of the file through its mapping, `pages`."""
    def start(path):
        agent = start_agent(path)
        agent.do("pages = mmap.mmap(fd, 0)\npages.find(b'not there')")
        return agent

    return start


@PAIRS
@pytest.mark.parametrize("shares", [(slice(0, 8000), slice(8000, None)), (slice(0, None, 2), slice(1, None, 2))],
                         ids=["halves", "every other byte"])
def test_two_mappings_fill_one_page(dirs, mapper, first, second, shares):
    with opened(dirs[0] / "f") as fd:
        os.ftruncate(fd, 16000)
    agents = [mapper(dirs[node] / "f") for node in (first, second)]
    for wanted in (noise(16000, 1), noise(16000, 2), bytes(16000)):
        for agent, share in zip(agents, shares):
            agent.do("pages[share] = data\n0", share=share, data=wanted[share])
        for agent in agents:
            agent.do("pages.flush(), os.fsync(fd)")
        assert_everywhere(dirs, "f", wanted)
        for agent in agents:
            assert_same(agent.do("pages[:]"), wanted)


@PAIRS
def test_a_dirty_page_undoes_no_write_append_or_truncation(dirs, mapper, first, second):
    (dirs[0] / "f").write_bytes(b"." * 10)
    agent = mapper(dirs[first] / "f")
    with opened(dirs[second] / "f") as fd, opened(dirs[second] / "f", os.O_WRONLY | os.O_APPEND) as end:
        for at, change in enumerate([lambda: os.pwrite(fd, b"w", 5), lambda: os.ftruncate(fd, 7),
                                     lambda: os.write(end, b"end")]):
            agent.do("pages[at] = ord('m')\n0", at=at)
            change()
    agent.kill()
    assert_everywhere(dirs, "f", b"mmm..w.end")


@pytest.mark.concurrent
@pytest.mark.parametrize("nodes", [(1, 1, 1), (0, 1, 2), (2, 0, 1)])
def test_stores_and_writes_race_in_one_page(dirs, start_agent, nodes):
    (dirs[0] / "f").write_bytes(bytes(600))
    store = "pages = mmap.mmap(fd, 0)\nfor at in range(start, 600, 3): pages[at] = 1; time.sleep(0.0002)\npages.close()"
    write = "[os.pwrite(fd, b'\\1', at) for at in range(start, 600, 3)]"
    agents = [start_agent(dirs[node] / "f") for node in nodes]
    together(lambda start, agent: agent.do(store if start else write, start=start), agents)
    for agent in agents:
        agent.kill()
    assert_everywhere(dirs, "f", b"\1" * 600)


@pytest.mark.concurrent
@pytest.mark.parametrize("call", ["os.lseek(source, 5, 0); open(source, 'rb', 0, closefd=False).readinto(view[3:])",
                                  "os.preadv(source, [view[3:5000], bytearray(), view[5000:]], 5)"],
                         ids=["read", "preadv"])
def test_a_read_into_a_mapping_outlasts_the_dropping_of_its_pages(dirs, mapper, call):
    """Each open() has the kernel drop them, also those that a read is about to fill."""
    data = noise(3 * MIB)
    (dirs[1] / "source").write_bytes(b"skip." + data)
    (dirs[0] / "f").write_bytes(b"." * (len(data) + 10))
    agent = mapper(dirs[0] / "f")
    if not may_see_calls(agent):
        pytest.skip("this host hides a process's system calls from the daemon")
    agent.do("source, view = os.open(path, os.O_RDONLY), memoryview(pages)\npages[:9] = b'older one'\n0",
             path=str(dirs[0] / "source"))
    with meanwhile(lambda: os.close(os.open(dirs[0] / "f", os.O_RDONLY))):
        agent.do(f"{call}\npages.flush()")
    assert_everywhere(dirs, "f", b"old" + data + b"." * 7)


@pytest.mark.concurrent
def test_a_copy_into_a_page_undoes_no_store_beside_it(dirs, mapper):
    (dirs[0] / "f").write_bytes(bytes(4000))
    agent = mapper(dirs[0] / "f")
    with opened(dirs[0] / "source") as source, opened(dirs[0] / "f") as fd:
        os.write(source, b"\1")
        with meanwhile(lambda: os.copy_file_range(source, fd, 1, 0, 0)):
            agent.do("for at in range(4000): pages[at] = 1; time.sleep(0.00001)\npages.flush()")
    assert_everywhere(dirs, "f", b"\1" * 4000)


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--capacity", "1G"]], ids=["in the store", "dropped"])
def test_the_twins_of_a_large_mapping_take_little_memory(start_job, options):
    job = start_job(2, "--no-passthrough", *options)
    size, data = 160 * MIB, noise(MIB)
    with opened(job.mounts[0] / "f") as fd, opened(job.mounts[1] / "f") as other:
        for _ in range(size // MIB):
            os.write(fd, data)
        with mmap.mmap(fd, 0) as pages:
            for at in range(0, size, 64 * KIB):
                pages[at + 1] ^= 255
                pages[at] ^= 255
            for at in range(0, size, 8 * MIB):
                os.pwrite(other, b"other", at + 2)
            [used_kib] = [line.split()[1] for line in leftovers.proc_file(job.pids[0], "status").splitlines()
                          if line.startswith("RssAnon")]
        for at in range(0, size, MIB):
            assert os.pread(other, 7, at) == bytes([data[0] ^ 255, data[1] ^ 255]) + (
                data[2:7] if at % (8 * MIB) else b"other")
    assert int(used_kib) * KIB < 128 * MIB or "libasan" in leftovers.proc_file(job.pids[0], "maps")


@pytest.mark.concurrent
@pytest.mark.parametrize("take, look, end", [
    ("flock(fd, LOCK_EX)", "flock(fd, LOCK_SH)", "flock(fd, LOCK_UN)"),
    ("lockf(fd, LOCK_EX)", "lockf(fd, LOCK_SH)", "lockf(fd, LOCK_UN)"),
    ("lockf(fd, LOCK_EX, 1)", "lockf(fd, LOCK_SH, 1)", "lockf(fd, LOCK_UN, 1)")], ids=["flock", "all", "one byte"])
def test_a_lock_brings_the_stores_of_its_last_holder(dirs, mapper, take, look, end):
    (dirs[0] / "f").write_bytes(bytes(100))
    agents = [mapper(directory / "f") for directory in dirs]
    together(lambda _, agent: agent.do(f"for _ in range(20): {take}; pages[50] += 1; time.sleep(0.0002); {end}\n0"),
             agents)
    assert [agent.do(f"{look}\npages[50]") for agent in agents] == [60] * 3


def test_nodes_that_lock_what_they_fill_are_not_refused(dirs, mapper):
    (dirs[0] / "f").write_bytes(bytes(9))
    agents = [mapper(directory / "f") for directory in dirs]
    for node, agent in enumerate(agents):
        agent.do("flock(fd, LOCK_SH)\nlockf(fd, LOCK_EX, 3, at)\npages[at:at + 3] = b'abc'\n0", at=3 * node)
    for agent in agents:
        agent.kill()
    assert_everywhere(dirs, "f", b"abc" * 3)


CONNECT = """import sqlite3
def commit(count):
    for _ in range(count):
        database.execute("INSERT INTO ledger VALUES (zeroblob(3000))")
database = sqlite3.connect(path, timeout=100, isolation_level=None)
0"""


@pytest.mark.concurrent
@pytest.mark.parametrize("nodes", [(1, 1), (0, 1), (1, 2)])
def test_sqlite_in_wal_mode_keeps_every_commit(dirs, start_agent, nodes):
    """A second node is refused the WAL index while the first has it, and SQLite tries again."""
    with closing(sqlite3.connect(dirs[0] / "bank.db")) as database:
        database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE ledger (padding)")
    agents = [start_agent(dirs[node] / "other") for node in nodes]
    for node, agent in zip(nodes, agents):
        agent.do(CONNECT, path=str(dirs[node] / "bank.db"))
    agents[0].do("commit(1)")
    agents[1].begin("commit(20), database.close()")
    assert agents[1].is_waiting() or nodes[0] == nodes[1]
    agents[0].do("commit(19), database.close()")
    agents[1].finish()
    with closing(sqlite3.connect(dirs[2] / "bank.db")) as database:
        assert database.execute("SELECT count(*) FROM ledger").fetchall() == [(40,)]
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


OPEN_LMDB = """import ctypes
lmdb, env = ctypes.CDLL("liblmdb.so.0"), ctypes.c_void_p()
lmdb.mdb_env_create(ctypes.byref(env))
if error := lmdb.mdb_env_open(env, path, 0, 0o644): lmdb.mdb_env_close(env); raise OSError(error, "refused")
0"""


@PAIRS
def test_lmdb_serves_one_node_at_a_time(job, dirs, start_agent, first, second):
    (dirs[0] / "lock.mdb").touch()
    nodes = (first, first, second)
    agents = [start_agent(dirs[node] / "other") for node in nodes]
    errors = [error_of(agent.do, OPEN_LMDB, path=bytes(dirs[node])) for node, agent in zip(nodes, agents)]
    assert errors == [None, None, None if job.kind == "disk" else "ENOLCK"]
    for agent in agents[:2]:
        agent.kill()
    agents[2].do(OPEN_LMDB)
