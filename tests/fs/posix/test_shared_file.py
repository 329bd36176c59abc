"""One file that many nodes write: where its chunks go, and what it costs its home."""

import os

import pytest

from harness.agent import Agent
from harness.faults import once_back
from harness.files import CHUNK, KIB, MIB, assert_everywhere, error_of, noise, opened, together
from harness.host import wait_until
from harness.kernel_io import kept_size
from harness.lost_node import lose, settle
from harness.preload import LIBRARY, own_descriptors
from harness.signals import kill, stopped

NODES = 4
IOR_HARD = 47_008


@pytest.fixture(params=["daemon", "preload"])
def ranks(request, start_job, monkeypatch, cleanup):
    """A job, and write(rank, [(offset, length), ...]). There are two ranks a node, and all have "f" open."""
    job = start_job(NODES)
    (job.mounts[1] / "f").touch()
    with monkeypatch.context() as patch:
        if request.param == "preload":
            patch.setenv("LD_PRELOAD", str(LIBRARY))
        else:
            patch.delenv("LD_PRELOAD", raising=False)
        agents = [Agent() for _ in range(2 * NODES)]
    for rank, agent in enumerate(agents):
        cleanup.callback(agent.kill)
        agent.do("(fd := os.open(path, os.O_RDWR))", path=str(job.mounts[rank // 2] / "f"))

    def write(rank, data, pieces):
        agents[rank].do("[os.pwrite(fd, piece, at) for at, piece in pieces]",
                        pieces=[(at, data[at:at + length]) for at, length in pieces])
        assert rank or bool(own_descriptors(agents[0].process.pid)) == (request.param == "preload")

    return job, write


def strided(rank, nr_ranks, record, length):
    return [(at, record) for at in range(rank * record, length, nr_ranks * record)]


@pytest.mark.parametrize("record, writers", [(IOR_HARD, range(8)), (64 * KIB, range(0, 8, 2))])
def test_interleaved_writes_spread_though_one_node_is_far_ahead(ranks, record, writers):
    job, write = ranks
    data = noise(24 * MIB)
    for place, rank in enumerate(writers):
        write(rank, data, strided(place, len(writers), record, len(data)))
    shares = job.where(job.mounts[0] / "f")
    assert len(shares) == NODES and max(shares.values()) <= 1.5 * len(data) / NODES, shares
    assert_everywhere(job.mounts[2:3], "f", data)


@pytest.mark.parametrize("layout", ["a part each", "a part for two", "whole chunks in turn"])
def test_large_parts_stay_with_their_writers(ranks, layout):
    """Each node in turn writes small arrays in a header as HDF5 does, and then its 4 MiB."""
    job, write = ranks
    header, part = CHUNK if layout == "whole chunks in turn" else 13_376, 4 * MIB
    data = bytearray(header) + noise(NODES * part)
    for node in range(NODES):
        rank, first = 2 * node, header + node * part
        write(rank, data, [(array * KIB + node * 260, 260) for array in range(8)])
        if layout == "a part each":
            write(rank, data, [(at, 32 * KIB) for at in range(first, first + part, 32 * KIB)])
        elif layout == "a part for two":
            for place in range(2):
                write(rank + place, data, [(first + at, size) for at, size in strided(place, 2, 32 * KIB, part)])
        else:
            write(rank, data, [(header + at, size) for at, size in strided(node, NODES, CHUNK, NODES * part)])
    shares = job.where(job.mounts[0] / "f")
    assert all(part - CHUNK <= shares[node] <= part + CHUNK + 8 * KIB for node in range(NODES)), shares
    assert_everywhere(job.mounts[3:], "f", data)


def write_strided(agent, rank, nr_ranks, length):
    agent.do("[os.pwrite(fd, b'x' * size, at) for at, size in pieces]",
             pieces=strided(rank, nr_ranks, IOR_HARD, length))


def assert_even(job):
    shares = job.where(job.mounts[0] / "f")
    assert len(shares) == len(job.mounts) and max(shares.values()) <= 2 * sum(shares.values()) / len(shares), shares


def test_nodes_that_open_the_file_late_get_their_share(start_job, start_agent):
    job = start_job(8)
    start_agent(job.mounts[0] / "f")
    write_strided(start_agent(job.mounts[1] / "f"), 1, 9, 32 * MIB)
    assert_even(job)


@pytest.mark.parametrize("maker, nr_ranks", [(1, NODES), (0, 3 * NODES)])
def test_a_rank_that_is_done_before_any_other_opens_the_file_keeps_only_its_share(start_job, start_agent, maker,
                                                                                  nr_ranks):
    job = start_job(NODES, "--no-passthrough")
    (job.mounts[maker] / "f").touch()
    write_strided(start_agent(job.mounts[1] / "f"), 1, nr_ranks, 16 * MIB)
    assert_even(job)


@pytest.mark.medium
@pytest.mark.parametrize("layout", ["auto", "stripe"])
def test_no_chunk_is_dealt_to_a_stand_in(start_job, start_agent, scratch, layout):
    job = start_job(NODES, "--copies", 2)
    job.stagectl("layout", job.mounts[0], layout)
    lose(job, 3)
    job.stagectl("out", job.mounts[0], scratch / "out")
    write_strided(start_agent(job.mounts[1] / "f"), 1, NODES, 16 * MIB)
    assert set(job.where(job.mounts[0] / "f")) == {0, 1, 2}


@pytest.mark.parametrize("nodes, nr_places", [(2, 2), (NODES, 2 * NODES)])
def test_a_file_that_one_node_writes_with_gaps_stays_there(start_job, start_agent, nodes, nr_places):
    job = start_job(nodes, "--no-passthrough")
    writer = start_agent(job.mounts[1] / "f")
    with opened(job.mounts[0] / "f", os.O_RDONLY):
        write_strided(writer, 0, nr_places, 16 * MIB)
    assert list(job.where(job.mounts[0] / "f")) == [1]


def test_gaps_that_no_job_would_fill_do_not_spread_a_file_made_elsewhere(start_job):
    job = start_job(NODES)
    (job.mounts[0] / "f").touch()
    with opened(job.mounts[1] / "f") as fd:
        for chunk in range(16):
            os.pwrite(fd, b"x", chunk * CHUNK)
    assert list(job.where(job.mounts[0] / "f")) == [1]


class Crowd:
    """Node 0 is the home of "f", and talks to nodes 1 and 2. Node 1 relays for 3 and 4, and node 2 for 5 and 6."""

    def __init__(self, job, nodes, cleanup):
        self.job, self.fds = job, {}
        cleanup.callback(self.close_all)
        for node in nodes:
            self.open(node)

    def open(self, node, flags=os.O_RDWR | os.O_CREAT):
        self.fds[node] = os.open(self.job.mounts[node] / "f", flags)

    def close(self, node):
        os.close(self.fds.pop(node))
        os.statvfs(self.job.mounts[node])

    def close_all(self):
        for node in list(self.fds):
            error_of(os.close, self.fds.pop(node))

    def kernel_sizes(self):
        return {kept_size(f"/proc/self/fd/{fd}") for fd in self.fds.values()}

    def calls_of_home(self):
        network = self.job.status()["nodes"][0]["network"]
        return network["calls_sent"] - network["recalls_sent"]


@pytest.fixture
def start_crowd(start_job, cleanup):
    return lambda size, nodes, *options: Crowd(start_job(size, "--fan-out", 2, *options), nodes, cleanup)


def test_a_home_asks_many_writers_through_a_few(start_crowd):
    """A round of calls costs home four, or eight if it is a relay too. Without relays it would cost 15."""
    size, repeats = 16, 20
    crowd = start_crowd(size, range(size))
    for node, fd in crowd.fds.items():
        os.pwrite(fd, b"x", node * CHUNK)
    last, end = crowd.fds[size - 1], (size - 1) * CHUNK + 1
    for rounds, work in (1, lambda n: os.pwrite(last, b"x", end + n)), (1, lambda _: os.fsync(last)), \
            (2, lambda _: os.fstat(last)):
        before = crowd.calls_of_home()
        for n in range(repeats):
            work(n)
        assert crowd.calls_of_home() - before < repeats * rounds * 10
        assert crowd.kernel_sizes() == {end + repeats}
    assert os.fstat(crowd.fds[3]).st_blocks >= size * 8


def test_a_size_that_every_node_sets_is_told_to_each_once(start_job, cleanup):
    size = 12
    crowd = Crowd(start_job(size), range(size), cleanup)
    before = crowd.calls_of_home()
    for fd in crowd.fds.values():
        os.ftruncate(fd, MIB)
        assert crowd.kernel_sizes() == {MIB}
    assert crowd.calls_of_home() - before < size * size / 2
    for length in 5, MIB:
        os.ftruncate(crowd.fds[1], length)
        assert crowd.kernel_sizes() == {length}


@pytest.mark.parametrize("options", [[], ["--copies", 2]])
def test_a_checkpoint_that_all_write_through_relays_is_whole(start_crowd, scratch, options):
    crowd, data = start_crowd(7, [0], *options), noise(14 * MIB)

    def write(_, node):
        crowd.open(node)
        for at, size in strided(node - 1, 6, 5 * IOR_HARD, len(data)):
            os.pwrite(crowd.fds[node], data[at:at + size], at)
            assert os.fstat(crowd.fds[node]).st_size >= min(at + size, len(data))
        os.fsync(crowd.fds[node])

    together(write, range(1, 7))
    assert crowd.kernel_sizes() == {len(data)}
    together(lambda node, _: crowd.close(node), range(7))
    assert "good order" not in crowd.job.stagectl("out", crowd.job.mounts[0] / "f", scratch / "f").stderr
    assert (scratch / "f").read_bytes() == data


def test_opens_and_closes_of_a_file_that_many_write_take_relays(start_crowd):
    def calls_of_relay():
        return crowd.job.status()["nodes"][1]["network"]["calls_served"]

    crowd, repeats = start_crowd(7, [0, 2, 5, 3], "--timeout", "10m"), 20
    before = calls_of_relay()
    for _ in range(repeats):
        os.close(crowd.fds.pop(3))
        crowd.open(3)
    assert calls_of_relay() - before > repeats


@pytest.mark.medium
@pytest.mark.parametrize("late", ["close", "open"])
def test_what_a_stopped_relay_passes_on_late_changes_nothing(start_crowd, scratch, late):
    crowd = start_crowd(7, [0, 2, 5, 6, 3], "--timeout", "8s")
    job = crowd.job
    os.write(crowd.fds[3], b"first")
    if late == "open":
        crowd.close(3)
    with stopped(job.pids[1]):
        if late == "open":
            crowd.open(3)
        os.close(crowd.fds.pop(3))
        # This waits for the close. statvfs would wait for the stopped node too.
        crowd.open(3, os.O_RDONLY)
    wait_until(lambda: job.status(None)["nodes"][1]["state"] == "up", "the relay is back")
    once_back(settle, job)
    os.pwrite(crowd.fds[0], b"second", 5)
    assert crowd.kernel_sizes() == {11}
    for node in 0, 2, 5, 6:
        crowd.close(node)
    assert job.stagectl("out", job.mounts[0] / "f", scratch / "f").stderr == ""


@pytest.mark.medium
def test_news_goes_past_a_dead_relay(start_crowd):
    """When all have the file open, node 3 passes home's news on to nodes 4 to 6."""
    crowd = start_crowd(7, range(7), "--timeout", "3s")
    os.write(crowd.fds[6], b"first")
    kill(crowd.job.pids[1], crowd.job.pids[3])
    for node in 1, 3:
        error_of(os.close, crowd.fds.pop(node))
    os.write(crowd.fds[6], b"second")
    assert crowd.kernel_sizes() == {11}
    os.fsync(crowd.fds[4])
    crowd.job.destroy()
